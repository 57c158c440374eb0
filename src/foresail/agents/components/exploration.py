"""Acting for the off-policy actor-critics, whose normalised actions lie within ±1."""

import jax
import jax.numpy as jnp
import numpy as np

from foresail.agents.components.settings import ActorCriticSettings, unwrap
from foresail.backend.runtime import compute_weighted_mean
from foresail.core.spaces import Spec
from foresail.core.timestep import TimeStep
from foresail.models.distributions import convert_to_normal, sample_squashed_gaussian
from foresail.models.network import Network, PolicyState

type Policy = PolicyState[Network]

_MEAN_REVERSION = 0.15  # θ of the Ornstein-Uhlenbeck process.
_PINK_CORRELATIONS = np.exp(-1 / np.array([[2], [8], [32], [128]], np.float32))
_INFORMATIVE_REWARD_SPREAD = 0.03  # Dense rewards have a magnitude of 0.1 after scaling.


def sample_pink_noise(state: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return noise [B, actions] with unit variance, and the next `state`.

    The pink part, with a 1/f spectrum, sums white noise and autoregressive processes whose time
    constants are evenly spaced on a log scale. With n actions it has 1/n of the variance and the
    rest is white, because several actuators move a system far by their combinations alone. A
    `state` of zero, as in an episode's first step, starts the processes in equilibrium.
    """
    count = len(_PINK_CORRELATIONS)
    processes = state.reshape(len(state), count, -1)
    white = jax.random.normal(key, (len(state), count + 1, processes.shape[2]), state.dtype)
    stepped = _PINK_CORRELATIONS * processes + np.sqrt(1 - _PINK_CORRELATIONS**2) * white[:, 1:]
    processes = jnp.where(processes == 0, white[:, 1:], stepped)
    variance = 1 / ((count + 1) * processes.shape[2])  # Of each process.
    noise = (1 - count * variance) ** 0.5 * white[:, 0] + variance**0.5 * processes.sum(axis=1)
    return noise, processes.reshape(state.shape)


def compute_novelty_weight(reward: jax.Array, weight: jax.Array, progress: jax.Array) -> jax.Array:
    """Return a factor that falls from 1 to 0 as a batch's rewards spread, and as the run proceeds.

    The spread is the mean absolute deviation, which a few rewarded transitions hardly raise.
    """
    spread = compute_weighted_mean(abs(reward - compute_weighted_mean(reward, weight)), weight)
    shortfall = jnp.maximum(1 - spread / _INFORMATIVE_REWARD_SPREAD, 0)
    return shortfall**2 * jnp.maximum(1 - 2 * progress, 0)


def compute_epsilon(settings: ActorCriticSettings, step: jax.typing.ArrayLike) -> jax.Array:
    """Return the probability of a random action."""
    is_warming_up = jnp.less(step, unwrap(settings.warmup_steps)) & unwrap(settings.random_start)
    return jnp.where(is_warming_up, 1, settings.random_actions).astype(jnp.float32)


def get_memory_width(settings: ActorCriticSettings, policy: Policy, exploring: bool) -> int:
    process_counts = {"pink": len(_PINK_CORRELATIONS), "ou": int(not settings.stochastic)}
    process_count = exploring * process_counts.get(unwrap(settings.exploration), 0)
    return policy.network.trunk.memory_width + process_count * policy.network.trunk.actions.size


def act(
    settings: ActorCriticSettings,
    policy: Policy,
    memory: jax.Array,
    timestep: TimeStep,
    key: jax.Array | None,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    network, trunk = policy.network, policy.network.trunk
    features, states = trunk.step(policy.normalizer(timestep.observation), memory)
    outputs, noise_state = network.head(features), memory[:, trunk.memory_width :]
    action = jnp.tanh(outputs[:, : trunk.actions.size])
    if key is not None:
        noise_key, uniform_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, action.shape, action.dtype)
        epsilon_sample, random_action, sparse_sample = jax.random.uniform(
            uniform_key, (3, *action.shape), action.dtype
        )
        random_action = 2 * random_action - 1
        if settings.exploration == "pink" and noise_state.shape[1]:
            noise, noise_state = sample_pink_noise(noise_state, noise_key)
            # One actuator often needs its full range; many at full effort overturn a robot.
            random_action = jnp.tanh((0.6 + 0.9 / action.shape[1]) * noise)
        if settings.stochastic:
            action, _ = sample_squashed_gaussian(outputs, noise)
        elif settings.exploration == "sparse":
            action = jnp.tanh(outputs + noise * (sparse_sample < settings.exploration_noise))
        else:
            noise *= settings.exploration_noise
            if settings.exploration == "ou" and noise_state.shape[1]:
                noise = noise_state = (1 - _MEAN_REVERSION) * noise_state + noise
            action = jnp.clip(action + noise, -1, 1)
        is_random = epsilon_sample[:, :1] < unwrap(policy.epsilon)
        action = jnp.where(is_random, random_action, action)
    return action, jnp.concatenate([trunk.pack_memory(states, action), noise_state], axis=-1), {}


def get_noise_size(settings: ActorCriticSettings, spec: Spec) -> int:
    return 2 * spec.actions.size * settings.stochastic


def act_with_noise(
    settings: object, policy: Policy, memory: jax.Array, timestep: TimeStep, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    network = policy.network
    features, states = network.trunk.step(policy.normalizer(timestep.observation), memory)
    action, _ = sample_squashed_gaussian(network.head(features), convert_to_normal(noise))
    return action, network.trunk.pack_memory(states, action)
