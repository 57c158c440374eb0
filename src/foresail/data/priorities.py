"""Sampling rows in proportion to their priorities."""

import jax
import jax.numpy as jnp
import numpy as np

_FAN_OUT = 32
_EXCLUSIVE_SUM = np.triu(np.ones((_FAN_OUT, _FAN_OUT), "f4"), 1)


def sample_proportionally(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """Return the inverse of the cumulative distribution of `weights` at each of `uniform`.

    The sum tree is rebuilt for each call, which takes one pass and keeps no second state.
    """
    levels: list[jax.Array] = []
    while len(weights) > 1 or not levels:
        levels.append(jnp.pad(weights, (0, -len(weights) % _FAN_OUT)).reshape(-1, _FAN_OUT))
        weights = levels[-1].sum(axis=1)
    remaining, index = uniform * weights[0], jnp.zeros(len(uniform), jnp.int32)
    for level in reversed(levels):
        children = level[index]
        offsets = jnp.matmul(children, _EXCLUSIVE_SUM, precision="highest")
        # The last child with any weight that starts at or before the point; safe under rounding.
        reached = (offsets <= remaining[:, None]) & (children > 0)
        child = jnp.where(reached, np.arange(_FAN_OUT, dtype=np.int32), 0).max(axis=1)
        remaining -= jnp.take_along_axis(offsets, child[:, None], axis=1)[:, 0]
        index = index * _FAN_OUT + child
    return index
