"""Penalties that hold an off-policy agent to the actions in its data, or to its previous one."""

import jax
import jax.numpy as jnp

from foresail.agents.components.settings import ReplaySettings, unwrap
from foresail.backend.runtime import compute_weighted_mean
from foresail.core.timestep import Batch

_TEMPERATURE, _DISCRETE_SCALE = 0.003, 0.00125  # In units of the reward scale.
_RISK_WEIGHT = 0.01
_FREE_SPREAD = 0.15  # Above the spread at the entropy target, or the temperature would rise.
_BOUND_MARGIN = 0.3  # Within it, a gradient towards an action's bound moves the action less.


def compute_imitation_weight(settings: ReplaySettings, batch: Batch) -> jax.Array:
    """The weight falls with the policy's own steps, from which the critic corrects itself."""
    own_fraction = jnp.maximum(1 - unwrap(settings.warmup_steps) / jnp.maximum(batch.step, 1), 0)
    elapsed = jnp.where(batch.step > 0, own_fraction * batch.progress, 0)
    return unwrap(settings.imitation) * jnp.maximum(1 - 2 * elapsed, 0)


def compute_rms(vectors: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.sqrt(compute_weighted_mean((vectors**2).sum(axis=-1), weight) + 1e-12)


def compute_continuous_penalty(
    action: jax.Array,
    sample: jax.Array,
    data_action: jax.Array,
    q_gradient: jax.Array,
    value_at_risk: jax.typing.ArrayLike,
    weight: jax.Array,
) -> jax.Array:
    """Return (RMS‖∂Q/∂a‖ + 0.01·`value_at_risk`) · RMS‖π(s) − a‖, with the first factor constant.

    It is TD3+BC's penalty (Fujimoto and Gu 2021) in a form without units. With a weight w above 1,
    the policy settles σ / √(w² − 1) from the data's mean action, where σ is the data's own spread.
    `value_at_risk` is what a termination loses: the data shows few of the ways to terminate, so a
    gain that is small beside it hardly moves the policy. π(s) is the mode, `action`. A `sample` far
    from it adds to the distance, or a wide policy could leave the data without a penalty.
    """
    headroom = jnp.minimum((1 - jnp.sign(q_gradient) * action) / _BOUND_MARGIN, 1)
    slope = compute_rms(q_gradient * headroom, weight) + _RISK_WEIGHT * value_at_risk
    excess_spread = compute_rms(sample - action, weight) - _FREE_SPREAD * action.shape[-1] ** 0.5
    distance = compute_rms(action - data_action, weight) + jax.nn.relu(excess_spread)
    return jax.lax.stop_gradient(slope) * distance


def compute_smoothing_penalty(
    action: jax.Array, next_action: jax.Array, q_gradient: jax.Array, weight: jax.Array
) -> jax.Array:
    """Return the temporal term of CAPS (Mysore et al. 2021), in units of RMS‖∂Q/∂a‖."""
    slope = jax.lax.stop_gradient(compute_rms(q_gradient, weight))
    return slope * compute_rms(action - next_action, weight)


def compute_discrete_penalty(
    q_values: jax.Array, data_q_value: jax.Array, weight: jax.Array
) -> jax.Array:
    """Return CQL's penalty (Kumar et al. 2020): a soft maximum of Q, minus Q of the data's action.

    It lowers an action's value by how much rarer that action is in the data than in the policy.
    """
    soft_maximum = _TEMPERATURE * jax.nn.logsumexp(q_values / _TEMPERATURE, axis=-1)
    return _DISCRETE_SCALE * compute_weighted_mean(soft_maximum - data_q_value, weight)
