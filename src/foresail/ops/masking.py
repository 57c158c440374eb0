"""Action masks."""

import jax
import jax.numpy as jnp

ILLEGAL = -1e30
"""The score of a masked action. It is finite, so that 0 × ILLEGAL is zero."""


def mask_scores(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Set illegal scores to `ILLEGAL`. An empty mask, as in a terminal state, allows all."""
    return jnp.where(mask | ~mask.any(axis=-1, keepdims=True), scores, ILLEGAL)
