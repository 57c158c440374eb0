"""Options: the combinations of an action space's discrete choices, which Q-learners enumerate."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.runtime import select
from foresail.core.actions import Actions
from foresail.ops.one_hot import one_hot


class Options:
    def __init__(self, actions: Actions) -> None:
        self._choices = actions.choices
        self.count = math.prod(self._choices)

    @property
    def _strides(self) -> np.ndarray:
        return self.count // np.cumprod(self._choices, dtype=np.int32)

    def to_action(self, option: jax.Array) -> jax.Array:
        if len(self._choices) == 1:
            return option[..., None].astype(jnp.float32)
        return jnp.take(self._get_table(), option, axis=0, mode="clip")

    def from_action(self, action: jax.Array) -> jax.Array:
        return (action.astype(jnp.int32) * self._strides).sum(axis=-1, dtype=jnp.int32)

    def compute_mask(self, action_mask: jax.Array) -> jax.Array:
        """Return [..., count]: whether all of an option's choices are legal."""
        if len(self._choices) == 1:
            return action_mask
        return (~action_mask).astype(jnp.float32) @ one_hot(self._get_table(), self._choices).T == 0

    def marginalize(self, probabilities: jax.Array) -> jax.Array:
        """Sum the options' probabilities [..., count] for each value of each choice."""
        if len(self._choices) == 1:
            return probabilities
        return probabilities @ one_hot(self._get_table(), self._choices)

    def _get_table(self) -> jax.Array:
        return jnp.asarray(np.arange(self.count)[:, None] // self._strides % self._choices, "f4")


def select_option[Tree](outcomes: Tree, option: jax.Array) -> Tree:
    """Index arrays [*batch, options, ...] by `option` [*batch]. The gradient needs no scatter."""

    def select_array(array: jax.Array) -> jax.Array:
        is_selected = option[..., None] == np.arange(array.shape[option.ndim])
        return select(is_selected, array, jnp.zeros_like(array)).sum(axis=option.ndim)

    return jax.tree.map(select_array, outcomes)
