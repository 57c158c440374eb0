"""What `nstep-q`, `dqn` and `vpn` share: Q-values, ε-greedy acting, targets and schedules."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from foresail.agents.components.features import (
    compute_query_features,
    make_architecture,
    make_normalizer,
    validate_policy_inputs,
)
from foresail.agents.components.minibatches import run_minibatch_epochs
from foresail.agents.components.model_training import ModelState
from foresail.agents.components.optimizer import compute_gradient_norms, make_optimizer
from foresail.agents.components.options import Options, select_option
from foresail.agents.components.random_replay import RandomReplay
from foresail.agents.components.settings import QLearningSettings, QRolloutSettings, unwrap
from foresail.backend.runtime import compute_norm, compute_weighted_mean, select, take
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch, Metrics, TimeStep
from foresail.models.network import HasTrunk, Network, PolicyState
from foresail.networks.normalizer import Normalizer
from foresail.networks.reward_scale import RewardScale
from foresail.ops.masking import mask_scores
from foresail.ops.returns import compute_lambda_returns, shift_left

MAX_OPTIONS = 4096


@stored_as(
    "policy target target_step optimizer rewards target_memory random_replay model update_count"
)
class State[QNetwork: HasTrunk](NamedTuple):
    policy: PolicyState[QNetwork]
    target: QNetwork | None
    """The target network, or `None` to bootstrap from the online one."""
    target_step: jax.Array
    optimizer: optax.OptState
    reward_scale: RewardScale
    target_memory: jax.Array | None = None
    """In `nstep-q`, the memory of the bootstrapping network, from one rollout to the next."""
    random_replay: RandomReplay | None = None
    model: ModelState | None = None
    update_count: jax.Array | None = None
    """With a world model, the number of updates so far."""


def validate_spec(settings: QLearningSettings, spec: Spec) -> None:
    if spec.actions.continuous:
        others = "ppo or reinforce" if spec.actions.choices else "sac, steve or ppo"
        raise UsageError(
            f"{settings.name} needs discrete actions, and this environment has continuous ones. "
            f"Use {others}."
        )
    if Options(spec.actions).count > MAX_OPTIONS:
        raise UsageError(
            f"{settings.name} has an output for every combination of discrete choices, and there "
            f"are more than {MAX_OPTIONS:,}. Use ppo."
        )
    shares = unwrap(settings.epsilon_shares)
    if not shares or len(shares) != len(settings.final_epsilon):
        raise UsageError(
            "final_epsilon and epsilon_shares must have the same nonzero length; got "
            f"final_epsilon={list(settings.final_epsilon)}, epsilon_shares={list(shares)}."
        )
    validate_policy_inputs(spec)


def make_network(settings: QLearningSettings, key: jax.Array, spec: Spec) -> Network:
    architecture = make_architecture(settings)
    outputs = Options(spec.actions).count + settings.dueling
    return Network(spec.visible(), spec.actions, architecture, key, outputs=outputs, gain=0.1)


def init_state[Q: HasTrunk](settings: QLearningSettings, network: Q, spec: Spec) -> State[Q]:
    epsilon = jnp.maximum(jnp.asarray(settings.final_epsilon, "f4"), unwrap(settings.random_start))
    policy = PolicyState(make_normalizer(settings, spec), network, epsilon)
    target = network if settings.target_steps else None
    optimizer = make_optimizer(settings).init(network)
    return State(policy, target, jnp.int32(0), optimizer, RewardScale.start())


def compute_q_values(
    settings: QLearningSettings,
    network: Network,
    features: jax.Array,
    mask: jax.Array | None = None,
    is_training: bool = True,
) -> jax.Array:
    """Return [..., options], lowest for illegal options. Only `vpn` reads `is_training`."""
    values = network.head(features)
    if settings.dueling:
        advantages = values[..., 1:]
        values = values[..., :1] + advantages - advantages.mean(axis=-1, keepdims=True)
    if mask is None:
        return values
    return mask_scores(values, Options(network.trunk.actions).compute_mask(mask))


def get_memory_width(settings: QLearningSettings, policy: PolicyState, exploring: bool) -> int:
    """With several ε schedules, the last value of the memory selects the episode's schedule."""
    return policy.network.trunk.memory_width + (exploring and len(settings.final_epsilon) > 1)


def act(
    settings: QLearningSettings,
    policy: PolicyState,
    memory: jax.Array,
    timestep: TimeStep,
    key: jax.Array | None,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Act ε-greedily, or without a key greedily."""
    trunk, options = policy.network.trunk, Options(policy.network.trunk.actions)
    features, states = trunk.step(policy.normalizer(timestep.observation), memory)
    is_training = key is not None
    values = settings.compute_q_values(policy.network, features, timestep.action_mask, is_training)
    scores, schedule = values, memory[:, trunk.memory_width :]
    if key is not None:
        uniform = jax.random.uniform(key, (len(values), 2 + options.count), values.dtype)
        epsilon, shares = unwrap(policy.epsilon), unwrap(settings.epsilon_shares)
        if schedule.shape[1]:
            # Memory is zero only at the start of an episode.
            schedule = jnp.where(schedule == 0, jnp.maximum(uniform[:, 1:2], 1e-20), schedule)
            bounds = np.cumsum(shares[:-1], dtype=np.float32) / sum(shares)
            epsilon = epsilon[(schedule >= bounds).sum(axis=-1, keepdims=True)]
        random_scores = mask_scores(uniform[:, 2:], options.compute_mask(timestep.action_mask))
        scores = jnp.where(uniform[:, :1] < epsilon, random_scores, values)
    action = options.to_action(scores.argmax(axis=-1))
    extras = {"values": values} if reuses_values(settings) else {}
    return action, jnp.concatenate([trunk.pack_memory(states, action), schedule], axis=-1), extras


def compute_probabilities(
    settings: QLearningSettings, policy: PolicyState, memory: jax.Array, timestep: TimeStep
) -> jax.Array:
    """Return the ε-greedy probabilities of `act` with a key, for the first ε schedule."""
    trunk, options = policy.network.trunk, Options(policy.network.trunk.actions)
    features, _ = trunk.step(policy.normalizer(timestep.observation), memory)
    values = settings.compute_q_values(policy.network, features, timestep.action_mask)
    is_greedy = values.argmax(axis=-1)[:, None] == np.arange(options.count)
    is_legal = options.compute_mask(timestep.action_mask).astype(jnp.float32)
    uniform, epsilon = is_legal / is_legal.sum(-1, keepdims=True), unwrap(policy.epsilon)[0]
    return options.marginalize(epsilon * uniform + (1 - epsilon) * is_greedy.astype(jnp.float32))


def update_reward_scale[Q: HasTrunk](
    settings: QLearningSettings, state: State[Q], rollout: Batch, recency: float = 0.0
) -> State[Q]:
    if not settings.normalize_rewards:
        return state
    return state._replace(reward_scale=state.reward_scale.update_statistics(rollout, recency))


def advance_schedules[Q: HasTrunk](
    settings: QLearningSettings,
    state: State[Q],
    rollout: Batch,
    warmup_steps: int = 0,
    decay_start: int = 0,
) -> tuple[State[Q], Metrics]:
    """Update the observation statistics, ε and the target network for the rollout's step count."""
    elapsed = (rollout.step - decay_start) / unwrap(settings.exploration_steps)
    remaining = jnp.where(rollout.step < warmup_steps, 1, jnp.maximum(1 - elapsed, 0))
    remaining *= unwrap(settings.random_start)
    epsilon = remaining + (1 - remaining) * jnp.asarray(settings.final_epsilon, jnp.float32)
    network, target, target_step = state.policy.network, state.target, state.target_step
    if settings.target_steps:
        is_due = rollout.step // settings.target_steps > target_step // settings.target_steps
        target, target_step = select(is_due, (network, rollout.step), (target, target_step))
    policy = PolicyState(state.policy.normalizer.update_statistics(rollout), network, epsilon)
    metrics = {
        "epsilon": jnp.average(epsilon, weights=jnp.asarray(settings.epsilon_shares, jnp.float32)),
        "parameter_norm": compute_norm(network),
        "target_norm": compute_norm(network if target is None else target),
    }
    return state._replace(policy=policy, target=target, target_step=target_step), metrics


def compute_value(
    settings: QLearningSettings,
    state: State,
    observation: dict[str, jax.Array],
    action: jax.Array | None,
) -> jax.Array:
    """Return the value of `action`, or without one the value of every option."""
    network = state.policy.network
    features = compute_query_features(network.trunk, state.policy.normalizer(observation), action)
    values = settings.compute_q_values(network, features, is_training=False)
    values *= state.reward_scale.value
    if action is None:
        return values
    return select_option(values, Options(network.trunk.actions).from_action(action))


def reuses_values(settings: QLearningSettings) -> bool:
    """Return whether targets bootstrap from the values that acting has already computed."""
    is_on_rollouts = isinstance(settings, QRolloutSettings)
    return is_on_rollouts and not settings.target_steps and settings.memory == "none"


def compute_returns[Q: HasTrunk](
    settings: QRolloutSettings, state: State[Q], batch: Batch, normalizer: Normalizer
) -> tuple[State[Q], jax.Array, jax.Array, Metrics]:
    """Return each transition's Q(λ) return and max Q(s′, ·) [T, B]; advance `target_memory`."""
    timestep, final_index = batch.timestep, (batch.length, jnp.arange(len(batch.length)))
    target = state.policy.network if state.target is None else state.target
    if reuses_values(settings):
        observation, mask = take((timestep.observation, timestep.action_mask), final_index)
        features = target.trunk(normalizer(observation))
        final_value = settings.compute_q_values(target, features, mask).max(axis=-1)
        has_value = jnp.arange(1, len(batch.action) + 1)[:, None] < batch.length
        values = shift_left(batch.extras["values"].max(axis=-1), 1)
        values = jnp.where(has_value, values, final_value)
    else:
        features, memories = target.trunk.unroll(
            normalizer(timestep.observation), batch.action, timestep.first, state.target_memory
        )
        mask = timestep.action_mask[1:]
        values = settings.compute_q_values(target, features[1:], mask).max(axis=-1)
        if state.target_memory is not None:
            state = state._replace(target_memory=memories[final_index])
    scale, discounts = state.reward_scale.value, batch.discounts(settings.gamma)
    rewards = timestep.reward[1:] / scale
    returns = compute_lambda_returns(rewards, discounts, values, batch.valid, settings.trace_decay)
    metrics = {"bootstrap_value": compute_weighted_mean(values, batch.weight) * scale}
    return state, returns, values, metrics


def minimize_loss[Q: HasTrunk, Samples](
    settings: QRolloutSettings,
    compute_loss: Callable[[Q, Samples], tuple[jax.Array, Metrics]],
    state: State[Q],
    samples: Samples,
    progress: jax.Array,
    key: jax.Array,
) -> tuple[State[Q], Metrics]:
    """Take a gradient step on each minibatch of `samples` [T, B, ...], in each epoch."""

    def run_step(carry: tuple, minibatch: Samples) -> tuple[tuple, Metrics]:
        gradients, metrics = jax.grad(compute_loss, has_aux=True)(carry[0], minibatch)
        metrics |= make_optimizer(settings).get_rate_metrics(carry[1], progress)
        carry = make_optimizer(settings).step(carry[0], gradients, carry[1], progress)
        return carry, metrics | compute_gradient_norms(settings, gradients)

    carry = (state.policy.network, state.optimizer)
    (network, optimizer), metrics = run_minibatch_epochs(settings, run_step, carry, samples, key)
    policy = state.policy._replace(network=network)
    return state._replace(policy=policy, optimizer=optimizer), metrics
