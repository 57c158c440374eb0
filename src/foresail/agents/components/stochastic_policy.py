"""Acting for the policy gradients, whose network outputs an `ActionDistribution`."""

import jax
import jax.numpy as jnp

from foresail.agents.components.settings import SmoothingSettings
from foresail.backend.runtime import compute_weighted_mean
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, TimeStep
from foresail.models.distributions import ActionDistribution, StochasticNetwork
from foresail.models.network import PolicyState

type Policy = PolicyState[StochasticNetwork]

_SMOOTHING_SCALE = 0.2  # So that `smoothing` has about the same effect as in an actor-critic.


def get_memory_width(settings: object, policy: Policy, exploring: bool) -> int:
    return policy.network.trunk.memory_width


def _compute_distribution(
    policy: Policy, memory: jax.Array, timestep: TimeStep
) -> tuple[ActionDistribution, list[jax.Array]]:
    """Also return the memory's states."""
    features, states = policy.network.trunk.step(policy.normalizer(timestep.observation), memory)
    return policy.network.compute_distribution(features, timestep.action_mask), states


def act(
    settings: object, policy: Policy, memory: jax.Array, timestep: TimeStep, key: jax.Array | None
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    distribution, states = _compute_distribution(policy, memory, timestep)
    action = distribution.sample(key)
    extras = {"log_probability": distribution.compute_log_probability(action)}
    return action, policy.network.trunk.pack_memory(states, action), extras


def compute_probabilities(
    settings: object, policy: Policy, memory: jax.Array, timestep: TimeStep
) -> jax.Array:
    return _compute_distribution(policy, memory, timestep)[0].compute_probabilities()


def get_previous_actions(settings: SmoothingSettings, rollout: Batch) -> jax.Array | None:
    """With `smoothing`, return the action before each one, or itself where that is unknown."""
    if not settings.smoothing:
        return None
    follows = ~rollout.timestep.first[:-1] & (jnp.arange(len(rollout.valid)) > 0)[:, None]
    return jnp.where(follows[..., None], jnp.roll(rollout.action, 1, axis=0), rollout.action)


def compute_smoothing_penalty(
    distribution: ActionDistribution, previous_action: jax.Array, weight: jax.Array
) -> jax.Array:
    """Return the mean of ‖μ(s) − a_{t−1}‖²; the previous sample stands for its mean."""
    previous = previous_action[..., : distribution.mean.shape[-1]]
    distances = ((distribution.mean - previous) ** 2).sum(axis=-1)
    return _SMOOTHING_SCALE * compute_weighted_mean(distances, weight)


def get_noise_size(settings: object, spec: Spec) -> int:
    return 2 * spec.actions.continuous + spec.actions.mask_size


def act_with_noise(
    settings: object, policy: Policy, memory: jax.Array, timestep: TimeStep, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    distribution, states = _compute_distribution(policy, memory, timestep)
    action = distribution.sample_from_uniform(noise)
    return action, policy.network.trunk.pack_memory(states, action)
