"""Several categorical values at once, in a number of operations independent of their count."""

import jax
import jax.numpy as jnp
import numpy as np


def get_choice_mask(choices: tuple[int, ...]) -> np.ndarray:
    """Return [K, max(choices)]: which entries of a padded block for each value exist."""
    return np.arange(max(choices)) < np.array(choices)[:, None]


def one_hot(indices: jax.Array, choices: tuple[int, ...]) -> jax.Array:
    """Return indices [..., K] as K concatenated one-hot blocks, [..., sum(choices)]."""
    block, position = (x.astype(np.int32) for x in np.nonzero(get_choice_mask(choices)))
    repeated = indices if len(choices) == 1 else jnp.take(indices, block, axis=-1, mode="clip")
    return (repeated == position).astype(jnp.float32)


def split_into_blocks(values: jax.Array, choices: tuple[int, ...]) -> jax.Array:
    """Reshape [..., sum(choices)] to [..., K, max(choices)], padded with arbitrary values."""
    exists = get_choice_mask(choices)
    if not exists.all():
        values = jnp.take(values, exists.cumsum(dtype=np.int32) - 1, axis=-1, mode="clip")
    return values.reshape(*values.shape[:-1], *exists.shape)
