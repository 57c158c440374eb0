"""Value expansion: MVE (Feinberg et al. 2018) and STEVE (Buckman et al. 2018, arXiv 1807.01675).

Step 0 is real and steps 1..H are predicted. Step j has the reward `rewards[j]` and the discount
`discounts[j]` = γ·(1 − d_j), and ends in s_j. There `values[j]` is Q̄(s_j, π(s_j)), and
`bonuses[j]` is the entropy term −α·log π, or zero. The axes after the first run over ensemble
members and the batch, and broadcast against each other.
"""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

Weighting = Literal["mve", "mean", "lambda", "steve", "covariance"]

_RIDGE = 1e-3  # A fraction of the mean variance, so it is independent of the scale of values.


def compute_candidate_targets(
    rewards: jax.Array, discounts: jax.Array, values: jax.Array, bonuses: jax.Array
) -> jax.Array:
    """T_{0,h} = Σ_{j≤h} γ^j·c_{j−1}·r_j + γ^{h+1}·c_h·Q̄(s_h, π(s_h)) for h = 0..H."""
    reward_sum, cumulative_discount, targets = jnp.float32(0), jnp.float32(1), []
    for j in range(len(rewards)):
        reward_sum = reward_sum + cumulative_discount * (rewards[j] + discounts[j] * bonuses[j])
        cumulative_discount = cumulative_discount * discounts[j]
        targets.append(reward_sum + cumulative_discount * values[j])
    return jnp.stack(targets)


def compute_td_k_targets(
    rewards: jax.Array, discounts: jax.Array, values: jax.Array, bonuses: jax.Array
) -> jax.Array:
    """T_{k,H} for k = 1..H, which TD-k sets as the target of Q(s_{k−1}, a_{k−1})."""
    next_target, targets = values[-1], []
    for k in range(len(rewards) - 1, 0, -1):
        next_target = rewards[k] + discounts[k] * (bonuses[k] + next_target)
        targets.append(next_target)
    return jnp.stack(targets[::-1])


def compute_horizon_weights(
    candidates: jax.Array, weighting: Weighting, trace_decay: float = 0.25, pooling: float = 0.0
) -> jax.Array:
    """Return horizon weights [H + 1, B], which sum to 1, from candidates [H + 1, members, B].

    A few members give a poor estimate of a variance, so `pooling` adds that fraction of the
    horizon's mean variance over the batch to each transition's own. The paper has none.
    """
    count, member_count, batch_size = candidates.shape
    if weighting in ("mve", "mean", "lambda"):
        decayed = trace_decay ** np.arange(count)
        fixed = {
            "mve": np.eye(count)[-1],
            "mean": np.full(count, 1 / count),
            "lambda": np.append((1 - trace_decay) * decayed[:-1], decayed[-1]),
        }[weighting]
        return jnp.broadcast_to(jnp.asarray(fixed, candidates.dtype)[:, None], (count, batch_size))
    if weighting == "steve":
        variance = candidates.var(axis=1)
        weights = 1 / (variance + pooling * variance.mean(axis=1, keepdims=True) + 1e-8)
    else:
        centered = candidates - candidates.mean(axis=1, keepdims=True)
        covariance = jnp.einsum("hmb,kmb->bhk", centered, centered) / member_count
        covariance += pooling * covariance.mean(axis=0)
        ridge = _RIDGE * jnp.trace(covariance, axis1=1, axis2=2) / count + 1e-8
        regularized = covariance + ridge[:, None, None] * jnp.eye(count, dtype=ridge.dtype)
        ones = jnp.ones((batch_size, count, 1), ridge.dtype)
        weights = jnp.linalg.solve(regularized, ones)[..., 0].T
    return weights / weights.sum(axis=0)


def compute_lower_bound(
    estimates: jax.Array, pessimism: float | jax.Array, axis: int = 0
) -> jax.Array:
    """Return mean − `pessimism` × standard deviation. For two estimates, 1 gives the minimum."""
    if (isinstance(pessimism, float | int) and pessimism == 0) or estimates.shape[axis] == 1:
        return estimates.mean(axis)
    return estimates.mean(axis) - pessimism * jnp.sqrt(estimates.var(axis) + 1e-14)
