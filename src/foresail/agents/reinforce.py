"""The recurrent policy gradient (REINFORCE, Williams 1992), after github.com/abhishm/pg_rnn.

There is no critic: each action is weighted by its return-to-go, standardised over the batch. A
batch is the episodes that ended in a rollout. Time steps of an unfinished episode stay pending for
one rollout; after that their return-to-go is truncated. Chunks are aligned with the rollout, and
memory is reset inside a chunk where an episode starts.
"""

import dataclasses
from typing import ClassVar, Literal, NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from foresail.agents import defaults
from foresail.agents.base import Agent
from foresail.agents.components import stochastic_policy
from foresail.agents.components.features import (
    make_architecture,
    make_normalizer,
    validate_policy_inputs,
)
from foresail.agents.components.minibatches import get_rollout_normalizer, split_into_chunks
from foresail.agents.components.optimizer import compute_gradient_norms, make_optimizer
from foresail.agents.components.settings import (
    Presets,
    RolloutSettings,
    Schedule,
    SmoothingSettings,
    unwrap,
)
from foresail.backend.runtime import compute_norm, compute_weighted_mean, take
from foresail.core.errors import UsageError
from foresail.core.settings import NonNegativeFloat, PositiveFloat, Size
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch, Metrics, make_blank_timestep
from foresail.models.distributions import ActionDistribution, StochasticNetwork
from foresail.models.network import PolicyState
from foresail.networks.layers import Activation
from foresail.networks.moments import Moments
from foresail.networks.normalizer import Normalizer
from foresail.ops.returns import compute_lambda_returns

Loss = Literal["cross_entropy", "l2"]


@stored_as("observation action_mask first action memory weight return_to_go previous_action")
class Samples(NamedTuple):
    observation: dict[str, jax.Array]
    action_mask: jax.Array
    first: jax.Array
    action: jax.Array
    memory: jax.Array
    weight: jax.Array
    return_to_go: jax.Array
    previous_action: jax.Array | None = None


@stored_as("policy optimizer waiting cumulative_discount")
class State(NamedTuple):
    policy: PolicyState[StochasticNetwork]
    optimizer: optax.OptState
    pending: Samples
    """The previous rollout, with weight only where the episode was unfinished at its end."""
    cumulative_discount: jax.Array
    """The discount from each of those time steps to that end."""


def estimate_tail_values(batch: Batch, gamma: float) -> jax.Array:
    """Return [T, B]: at a time limit, the value of the truncated episodes' mean reward, else 0.

    Without it, a constant reward gives returns that vary with the time left, and that noise makes
    the policy deterministic before it has found a better reward.
    """
    timestep = batch.timestep
    is_truncated = (timestep.truncated[1:] & ~timestep.terminated[1:]).astype(jnp.float32)
    zero = jnp.zeros_like(is_truncated)
    if gamma == 1:
        return zero
    ends_truncated = compute_lambda_returns(zero, zero + 1, is_truncated, batch.valid, 1)
    mean_reward = compute_weighted_mean(timestep.reward[1:], ends_truncated * batch.weight)
    return is_truncated * mean_reward / (1 - gamma)


def compute_policy_loss(
    loss: Loss,
    distribution: ActionDistribution,
    action: jax.Array,
    return_to_go: jax.Array,
    weight: jax.Array,
) -> jax.Array:
    """Return the mean of w·ℓ: the standardised return-to-go, times −log π(a) or mean (π − 1_a)²."""
    if loss == "l2":
        cost = distribution.compute_squared_error(action)
    else:
        cost = -distribution.compute_log_probability(action)
    scores = Moments.start().update_statistics(return_to_go, weight).standardize(return_to_go)
    return compute_weighted_mean(jnp.where(weight > 0, scores, 0) * cost, weight)


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class Reinforce(SmoothingSettings, RolloutSettings, Agent):
    """The plain policy gradient on complete episodes: any action space, no critic."""

    name: ClassVar[str] = "reinforce"
    default_steps: ClassVar[int] = 500_000
    default_rules = defaults.REINFORCE
    tolerates_policy_lag: ClassVar[bool] = False
    # Departures: the GRU also reads the previous action, as every agent's memory does, so that all
    # share one memory layout. A batch is a rollout's episodes, not one: returns are standardised
    # over the batch, and within one episode that would erase how good the episode was.
    presets: ClassVar[Presets] = {
        "paper": {
            "memory": "gru",
            "memory_size": 16,
            "memory_wiring": "through",
            "memory_shortcut": False,
            "hidden": (),
            "chunk_length": 10,
            "gamma": 1.0,
            "entropy_bonus": 0.01,
            "optimizer": "rmsprop",
            "learning_rate": 0.01,
            "learning_rate_decay": 0.41,
            "gradient_clip": 5.0,
            "clip_per_tensor": True,
        }
    }

    activation: Activation = "tanh"
    memory_size: Size = 32
    gradient_clip: NonNegativeFloat = 1.0
    loss: Loss = "cross_entropy"
    """-log π(a), which gives the policy gradient, or the squared distance of π from a."""
    entropy_bonus: NonNegativeFloat | Schedule = 0.005
    """The weight of the policy's entropy."""
    initial_deviation: PositiveFloat = 0.5
    """The initial standard deviation of continuous actions, where their bounds are ±1."""

    act = stochastic_policy.act
    act_with_noise = stochastic_policy.act_with_noise
    compute_probabilities = stochastic_policy.compute_probabilities
    get_noise_size = stochastic_policy.get_noise_size
    memory_width = stochastic_policy.get_memory_width

    def validate_spec(self, spec: Spec) -> None:
        if self.loss == "l2" and spec.actions.continuous:
            raise UsageError("loss='l2' needs discrete actions. Use loss='cross_entropy'.")
        validate_policy_inputs(spec)

    def init(self, key: jax.Array, spec: Spec) -> State:
        network = StochasticNetwork(
            spec.visible(), spec.actions, make_architecture(self), self.initial_deviation, key
        )
        blank = make_blank_timestep(spec, spec.num_envs)
        shapes = [(spec.actions.size,), (network.trunk.memory_width,), (), ()]
        zeros = (jnp.zeros((spec.num_envs, *shape), jnp.float32) for shape in shapes)
        step = Samples(blank.observation, blank.action_mask, blank.first, *zeros)
        step = step._replace(previous_action=step.action if self.smoothing else None)
        pending = jax.tree.map(lambda x: jnp.repeat(x[None], unwrap(self.rollout_length), 0), step)
        policy = PolicyState(make_normalizer(self, spec), network)
        return State(policy, make_optimizer(self).init(network), pending, pending.weight)

    def update(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        state, chunks = self.complete_episodes(state, batch)
        normalizer = get_rollout_normalizer(state.policy.normalizer, batch)
        network, optimizer = state.policy.network, make_optimizer(self)
        entropy_bonus = optimizer.evaluate_setting(self.entropy_bonus, state.optimizer)
        gradients, metrics = jax.grad(self.compute_loss, has_aux=True)(
            network, normalizer, chunks, entropy_bonus
        )
        metrics |= optimizer.get_rate_metrics(state.optimizer, batch.progress)
        metrics["entropy_bonus"] = jnp.float32(entropy_bonus)
        network, optimizer = optimizer.step(network, gradients, state.optimizer, batch.progress)
        metrics |= compute_gradient_norms(self, gradients)
        metrics["parameter_norm"] = compute_norm(network)
        policy = PolicyState(state.policy.normalizer.update_statistics(batch), network)
        return state._replace(policy=policy, optimizer=optimizer), metrics

    def complete_episodes(self, state: State, batch: Batch) -> tuple[State, Samples]:
        """Return the state with the new pending time steps, and the chunks to learn from now."""
        timestep, discounts = batch.timestep, batch.discounts(self.gamma)
        is_final = jnp.arange(len(discounts))[:, None] == batch.length - 1
        is_cut_off = (is_final & ~timestep.last[1:]).astype(jnp.float32)
        zero = jnp.zeros_like(discounts)
        rewards, tail_values = timestep.reward[1:], estimate_tail_values(batch, self.gamma)
        return_to_go = compute_lambda_returns(rewards, discounts, tail_values, batch.valid, 1)
        cumulative_discount = compute_lambda_returns(zero, discounts, is_cut_off, batch.valid, 1)
        is_pending = compute_lambda_returns(zero, zero + 1, is_cut_off, batch.valid, 1)
        samples = Samples(
            *take((timestep.observation, timestep.action_mask, timestep.first), jnp.s_[:-1]),
            batch.action,
            batch.memory,
            batch.weight * (1 - is_pending),
            return_to_go,
            stochastic_policy.get_previous_actions(self, batch),
        )
        # After a resume the environment is reset, and the pending episode does not continue.
        continuation = return_to_go[0] * batch.valid[0] * ~timestep.first[0]
        previous = state.pending._replace(
            return_to_go=state.pending.return_to_go + state.cumulative_discount * continuation
        )
        chunks = jax.tree.map(
            lambda *parts: jnp.concatenate(parts, axis=1),
            *split_into_chunks(self, (previous, samples)),
        )
        pending = samples._replace(weight=batch.weight * is_pending)
        return state._replace(pending=pending, cumulative_discount=cumulative_discount), chunks

    def compute_loss(
        self,
        network: StochasticNetwork,
        normalizer: Normalizer,
        chunks: Samples,
        entropy_bonus: ArrayLike,
    ) -> tuple[jax.Array, Metrics]:
        inputs = normalizer(chunks.observation)
        features, _ = network.trunk.unroll(inputs, chunks.action, chunks.first, chunks.memory[0])
        distribution = network.compute_distribution(features, chunks.action_mask)
        policy_loss = compute_policy_loss(
            self.loss, distribution, chunks.action, chunks.return_to_go, chunks.weight
        )
        entropy = compute_weighted_mean(distribution.compute_entropy(), chunks.weight)
        metrics = {"policy_loss": policy_loss, "entropy": entropy}
        loss = policy_loss - entropy_bonus * entropy
        if (previous := chunks.previous_action) is not None:
            penalty = stochastic_policy.compute_smoothing_penalty(
                distribution, previous, chunks.weight
            )
            loss, metrics["smoothing_loss"] = loss + self.smoothing * penalty, penalty
        return loss, metrics
