"""Multi-step returns.

Throughout, transition t has `rewards[t]` and `discounts[t]` (γ^duration, or zero into a terminal
state), and `valid[t]` says whether it exists. A trace stops where the next transition does not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


def shift_left(array: jax.Array, steps: int) -> jax.Array:
    """Return array[t + steps], with zeros past the end."""
    return jnp.concatenate([array[steps:], jnp.zeros_like(array[:steps])])


def stack_windows[Tree](tree: Tree, length: int) -> Tree:
    """Map arrays [T, B, ...] to [T, B, length, ...], where index j holds time step t + j."""
    return jax.tree.map(lambda x: jnp.stack([shift_left(x, j) for j in range(length)], 2), tree)


def compute_lambda_returns(
    rewards: jax.Array,
    discounts: jax.Array,
    next_values: jax.Array,
    valid: jax.Array,
    trace_decay: float,
) -> jax.Array:
    """G_t = r_t + d_t·((1 − λ)·V_{t+1} + λ·G_{t+1}), all [T, B] (Sutton and Barto, eq. 12.18).

    G_t − V_t is the generalised advantage. With V = max Q this is Peng's Q(λ), and λ = 1 gives the
    longest n-step return that the rollout allows.
    """
    traces = trace_decay * shift_left(valid, 1)

    def accumulate(next_return: jax.Array, term: tuple) -> tuple[jax.Array, jax.Array]:
        value = term[0] + term[1] * next_return
        return value, value

    terms = (rewards + discounts * (1 - traces) * next_values, discounts * traces)
    return jax.lax.scan(accumulate, jnp.zeros_like(rewards[0]), terms, reverse=True)[1]


class NStepReturns(NamedTuple):
    """An n-step return is `reward + discount × value[bootstrap_index]`."""

    reward: jax.Array
    discount: jax.Array
    bootstrap_index: jax.Array


def compute_n_step_returns(
    rewards: jax.Array, discounts: jax.Array, valid: jax.Array, steps: int
) -> NStepReturns:
    """Σ_{k<m} (∏_{j<k} d_{t+j})·r_{t+k} for each t, where m ≤ `steps` transitions exist. [T, B]."""
    index = jnp.broadcast_to(jnp.arange(1, len(rewards) + 1)[:, None], rewards.shape)
    total, discount, is_active = rewards, discounts, jnp.ones_like(valid)
    for k in range(1, min(steps, len(rewards))):
        is_active &= shift_left(valid, k)
        total += is_active * discount * shift_left(rewards, k)
        discount = jnp.where(is_active, discount * shift_left(discounts, k), discount)
        index += is_active
    return NStepReturns(total, discount, index)
