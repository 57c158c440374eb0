"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347).

Actor and critic share nothing, memory included. The critic predicts standardised returns, so the
scale of rewards needs no tuning. It runs only in `update`, over the whole rollout at once.
"""

import dataclasses
from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from foresail.agents import defaults
from foresail.agents.base import Agent
from foresail.agents.components import stochastic_policy
from foresail.agents.components.features import (
    compute_query_features,
    make_architecture,
    make_normalizer,
    validate_policy_inputs,
)
from foresail.agents.components.horizon import EpisodeCounts, get_gamma
from foresail.agents.components.minibatches import get_rollout_normalizer, run_minibatch_epochs
from foresail.agents.components.optimizer import compute_gradient_norms, make_optimizer
from foresail.agents.components.settings import (
    CriticSettings,
    Gamma,
    MinibatchSettings,
    OptimizerChoice,
    Presets,
    Schedule,
    SmoothingSettings,
    unwrap,
)
from foresail.backend.runtime import compute_norm, run_if, select, take
from foresail.core.errors import UsageError
from foresail.core.settings import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch, Metrics, TimeStep
from foresail.models.distributions import StochasticNetwork
from foresail.models.network import Network, PolicyState
from foresail.networks.moments import Moments
from foresail.networks.normalizer import Normalizer
from foresail.ops.returns import compute_lambda_returns

_KL_TOLERANCE = 1.5  # As in Spinning Up and Stable-Baselines3, so that their values carry over.


@stored_as("policy critic optimizers returns critic_memory episodes")
class State(NamedTuple):
    policy: PolicyState[StochasticNetwork]
    critic: Network
    optimizers: tuple[optax.OptState, optax.OptState]
    returns: Moments
    critic_memory: jax.Array
    """From before the first time step of the next rollout."""
    episodes: EpisodeCounts | None


class Samples(NamedTuple):
    timestep: TimeStep
    action: jax.Array
    weight: jax.Array
    actor_memory: jax.Array
    critic_memory: jax.Array
    log_probability: jax.Array
    advantage: jax.Array
    value_target: jax.Array
    previous_action: jax.Array | None


def compute_clipped_loss(
    ratio: jax.Array, advantage: jax.Array, clip_range: ArrayLike
) -> jax.Array:
    """Return −min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A), the negative of the paper's equation 7."""
    clipped_ratio = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped_ratio * advantage)


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(CriticSettings, SmoothingSettings, MinibatchSettings, Agent):
    """Proximal policy optimisation: any action space, for environments that step quickly."""

    name: ClassVar[str] = "ppo"
    default_steps: ClassVar[int] = 200_000
    default_rules = defaults.PPO
    presets: ClassVar[Presets] = {
        "paper": {
            "gamma": 0.99,
            "rollout_length": 2048,
            "epochs": 10,
            "batch_size": 64,
            "learning_rate": 3e-4,
            "learning_rate_decay": 0.0,
            "optimizer": "adam",
            "weight_decay": 0.0,
            "hidden": (64, 64),
            "activation": "tanh",
            "layer_norm": False,
            "normalization_span": 1.0,
            "trace_decay": 0.95,
            "clip_range": 0.2,
            "entropy_bonus": 0.0,
            "initial_deviation": 1.0,
        }
    }

    gamma: Gamma = "auto"  # type: ignore[assignment]
    """The discount for each primitive step. auto is 0.99, or down to 0.97 for short episodes that
    never terminate."""
    optimizer: OptimizerChoice = "soap"
    weight_decay: NonNegativeFloat = 0.5
    layer_norm: bool = True
    gradient_clip: NonNegativeFloat = 0.5
    trace_decay: Fraction | None = None
    """λ of generalised advantage estimation."""
    clip_range: PositiveFloat | Schedule = 0.3
    """The distance from 1 at which the probability ratio is clipped."""
    target_kl: PositiveFloat | None = None
    """Skip a rollout's remaining gradient steps once the policy has moved 1.5 times this far from
    the one that collected it, in KL divergence."""
    entropy_bonus: NonNegativeFloat | Schedule | None = None
    """The weight of the policy's entropy."""
    initial_deviation: PositiveFloat | None = None
    """The initial standard deviation of continuous actions, where their bounds are ±1."""
    warmup_steps: NonNegativeInt | None = None
    """The first steps, which a controller takes and the policy learns to imitate."""
    normalization_span: Fraction = 0.1
    """The fraction of the run after which the observation statistics are frozen. Their drift can
    move a precise policy further than a clipped update can move it back."""

    act = stochastic_policy.act
    act_with_noise = stochastic_policy.act_with_noise
    compute_probabilities = stochastic_policy.compute_probabilities
    get_noise_size = stochastic_policy.get_noise_size
    memory_width = stochastic_policy.get_memory_width

    def validate_spec(self, spec: Spec) -> None:
        validate_policy_inputs(spec, self.critic_only)
        if self.warmup_steps and spec.start != "controller":
            raise UsageError("ppo has warmup_steps only for a controller to take.")

    def count_controller_steps(self, spec: Spec) -> int:
        return unwrap(self.warmup_steps)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        architecture, actions = make_architecture(self), spec.actions
        actor = StochasticNetwork(
            self.policy_inputs(spec),
            actions,
            architecture,
            unwrap(self.initial_deviation),
            actor_key,
        )
        critic = Network(spec.observations, actions, architecture, critic_key, outputs=1, gain=0.3)
        return State(
            PolicyState(make_normalizer(self, spec), actor),
            critic,
            (make_optimizer(self).init(actor), make_optimizer(self).init(critic)),
            Moments.start(),
            jnp.zeros((spec.num_envs, critic.trunk.memory_width), jnp.float32),
            EpisodeCounts.start() if self.gamma == "auto" else None,
        )

    def update(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        normalizer = get_rollout_normalizer(state.policy.normalizer, batch)
        timestep = batch.timestep
        features, critic_memory = state.critic.trunk.unroll(
            normalizer(timestep.observation), batch.action, timestep.first, state.critic_memory
        )
        # Before any return is known, an untrained critic's output has no scale.
        values = state.returns.restore(state.critic.compute_values(features)[0])
        values *= state.returns.total > 0
        episodes = state.episodes and state.episodes.add(batch)
        gamma = get_gamma(self.gamma, episodes)
        rewards, discounts = timestep.reward[1:], batch.discounts(gamma)
        returns = compute_lambda_returns(
            rewards, discounts, values[1:], batch.valid, unwrap(self.trace_decay)
        )
        return_moments = state.returns.update_statistics(returns, batch.weight)
        advantage = returns - values[:-1]
        advantage_moments = Moments.start().update_statistics(advantage, batch.weight)
        # Once a task is solved, advantages are mostly noise, which must not be scaled up.
        advantage_scale = jnp.maximum(advantage_moments.deviation, 0.1 * return_moments.deviation)
        samples = Samples(
            take(timestep, jnp.s_[:-1]),
            batch.action,
            batch.weight,
            batch.memory,
            critic_memory[:-1],
            batch.extras["log_probability"],
            (advantage - advantage_moments.mean) / advantage_scale,
            return_moments.standardize(returns),
            stochastic_policy.get_previous_actions(self, batch),
        )

        optimizer = make_optimizer(self)
        imitates = batch.step - batch.valid.sum() < self.warmup_steps if self.warmup_steps else None

        def run_step(carry: tuple, minibatch: Samples) -> tuple[tuple, Metrics]:
            networks, optimizers = carry
            coefficients = {
                name: optimizer.evaluate_setting(unwrap(getattr(self, name)), optimizers[0])
                for name in ("clip_range", "entropy_bonus")
            }
            gradients, metrics = jax.grad(self.compute_loss, has_aux=True)(
                networks, normalizer, minibatch, imitates=imitates, **coefficients
            )
            metrics |= jax.tree.map(jnp.float32, coefficients)
            metrics |= optimizer.get_rate_metrics(optimizers[0], batch.progress)
            metrics |= compute_gradient_norms(self, gradients[0], "actor_")
            metrics |= compute_gradient_norms(self, gradients[1], "critic_")
            parts = zip(networks, gradients, optimizers, strict=True)
            updated = [optimizer.step(*part, batch.progress) for part in parts]
            return tuple(zip(*updated, strict=True)), metrics

        def run_step_within_limit(carry: tuple, minibatch: Samples) -> tuple[tuple, Metrics]:
            previous, is_within = carry
            updated, metrics = run_if(is_within, lambda x: run_step(x, minibatch), previous)
            is_within = metrics["kl_divergence"] <= _KL_TOLERANCE * unwrap(self.target_kl)
            metrics["gradient_step_fraction"] = is_within.astype(jnp.float32)
            return (select(is_within, updated, previous), is_within), metrics

        carry = ((state.policy.network, state.critic), state.optimizers)
        if self.target_kl is None:
            carry, metrics = run_minibatch_epochs(self, run_step, carry, samples, key)
        else:
            (carry, _), metrics = run_minibatch_epochs(
                self, run_step_within_limit, (carry, jnp.bool(True)), samples, key
            )
        (actor, critic), optimizers = carry
        is_frozen = batch.progress > self.normalization_span
        policy = PolicyState(state.policy.normalizer.update_statistics(batch, is_frozen), actor)
        final_memory = critic_memory[batch.length, jnp.arange(len(batch.length))]
        metrics["gamma"] = jnp.asarray(gamma)
        metrics["actor_parameter_norm"] = compute_norm(actor)
        metrics["critic_parameter_norm"] = compute_norm(critic)
        return State(policy, critic, optimizers, return_moments, final_memory, episodes), metrics

    def compute_loss(
        self,
        networks: tuple[StochasticNetwork, Network],
        normalizer: Normalizer,
        samples: Samples,
        clip_range: ArrayLike,
        entropy_bonus: ArrayLike,
        imitates: jax.Array | None = None,
    ) -> tuple[jax.Array, Metrics]:
        """Return the clipped loss + ½·(V − target)² − entropy_bonus·H(π), on chunks [L, B].

        If it `imitates`, −log π(a|s) replaces the clipped loss.
        """
        (actor, critic), timestep, action = networks, samples.timestep, samples.action
        inputs, weight = normalizer(timestep.observation), samples.weight
        features, _ = actor.trunk.unroll(inputs, action, timestep.first, samples.actor_memory[0])
        distribution = actor.compute_distribution(features, timestep.action_mask)
        log_probability = distribution.compute_log_probability(action)
        log_ratio = jnp.minimum((log_probability - samples.log_probability) * weight, 20)
        ratio = jnp.exp(log_ratio)
        features, _ = critic.trunk.unroll(inputs, action, timestep.first, samples.critic_memory[0])
        terms = {
            "policy_loss": compute_clipped_loss(ratio, samples.advantage, clip_range),
            "value_loss": optax.l2_loss(critic.compute_values(features)[0], samples.value_target),
            "entropy": distribution.compute_entropy(),
            "kl_divergence": ratio - 1 - log_ratio,
        }
        if imitates is not None:
            terms["policy_loss"] = jnp.where(imitates, -log_probability, terms["policy_loss"])
            terms["kl_divergence"] *= ~imitates
        sums = {name: (term * weight).sum() for name, term in terms.items()}
        loss = sums["policy_loss"] + sums["value_loss"]
        loss -= entropy_bonus * sums["entropy"]
        count = jnp.maximum(weight.sum(), 1)
        if (previous := samples.previous_action) is not None:
            sums["smoothing_loss"] = count * stochastic_policy.compute_smoothing_penalty(
                distribution, previous, weight
            )
            loss += self.smoothing * sums["smoothing_loss"]
        # Padding counts in the loss's divisor, so a short final rollout takes a small step.
        return loss / weight.size, {name: total / count for name, total in sums.items()}

    def value(
        self, state: State, observation: dict[str, jax.Array], action: jax.Array | None
    ) -> jax.Array:
        inputs = state.policy.normalizer(observation)
        features = compute_query_features(state.critic.trunk, inputs, action)
        return state.returns.restore(state.critic.compute_values(features)[0])
