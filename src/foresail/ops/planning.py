"""Lookahead in a value prediction network (Oh, Singh and Lee 2017), batched.

Q^d(s, o) = r + γ·V^d(s′), where V¹ = V and V^d(s) = V(s)/d + (d − 1)/d · max_o Q^{d−1}(s, o).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foresail.ops.masking import ILLEGAL, mask_scores


class Outcomes(NamedTuple):
    """[B, options, ...]: the result of each option in each of B states."""

    reward: jax.Array
    discount: jax.Array
    """γ^duration, times the probability that the episode continues."""
    state: jax.Array
    value: jax.Array

    @property
    def q_value(self) -> jax.Array:
        return self.reward + self.discount * self.value


def plan_q_values(
    predict: Callable[[jax.Array], Outcomes],
    state: jax.Array,
    widths: Sequence[int],
    mask: jax.Array | None = None,
) -> jax.Array:
    """Q^d [B, options] for d = len(widths). Options that were not expanded are `ILLEGAL`.

    A node at level i scores all options by one-step Q, and expands its best `widths[i]`.
    """
    step = predict(state)
    one_step = step.q_value if mask is None else mask_scores(step.q_value, mask)
    (batch_size, options), depth = one_step.shape, len(widths)
    if depth == 1:
        return one_step
    width, children = min(widths[0], options), step.state
    if width < options:
        best = jax.lax.top_k(one_step, width)[1]
        children = jnp.take_along_axis(
            children, best.reshape(batch_size, width, *[1] * (state.ndim - 1)), 1
        )
    child_values = plan_q_values(
        predict, children.reshape(batch_size * width, *state.shape[1:]), widths[1:]
    )
    child_values = child_values.max(axis=-1).reshape(batch_size, width)
    is_expanded = one_step > ILLEGAL
    if width < options:
        is_selected = best[..., None] == np.arange(options)
        child_values = (is_selected * child_values[..., None]).sum(axis=1)
        is_expanded &= is_selected.any(axis=1)
    value = step.value / depth + (depth - 1) / depth * child_values
    return jnp.where(is_expanded, step._replace(value=value).q_value, ILLEGAL)
