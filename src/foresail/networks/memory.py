"""Stacked GRU and LSTM layers.

Only the product of the hidden state with its weights has to be computed step by step. The
input's product is one matrix product over the whole sequence.
"""

from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp

from foresail.core.stored_names import stored_as
from foresail.networks.layers import Dense

Cell = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def gru(from_input: jax.Array, from_hidden: jax.Array, state: jax.Array) -> jax.Array:
    """Cho et al. 2014, with the reset gate applied after the product. The state is h."""
    reset_x, keep_x, new_x = jnp.split(from_input, 3, axis=-1)
    reset_h, keep_h, new_h = jnp.split(from_hidden, 3, axis=-1)
    keep = _sigmoid(keep_x + keep_h)
    return keep * state + (1 - keep) * jnp.tanh(new_x + _sigmoid(reset_x + reset_h) * new_h)


def lstm(from_input: jax.Array, from_hidden: jax.Array, state: jax.Array) -> jax.Array:
    """Hochreiter and Schmidhuber 1997, with a forget gate. The state is h, then c."""
    input_gate, forget_gate, new, output_gate = jnp.split(from_input + from_hidden, 4, axis=-1)
    previous_cell = state[..., new.shape[-1] :]
    cell = _sigmoid(forget_gate) * previous_cell + _sigmoid(input_gate) * jnp.tanh(new)
    return jnp.concatenate([_sigmoid(output_gate) * jnp.tanh(cell), cell], axis=-1)


def _sigmoid(x: jax.Array) -> jax.Array:
    """On a CPU, updates are about 4% faster than with `jax.nn.sigmoid`."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


@stored_as("input weight")
class Recurrent(eqx.Module):
    """One recurrent layer. Its output is the first `size` values of its state."""

    input: Dense
    weight: jax.Array
    cell: Cell = eqx.field(static=True)

    def __init__(self, kind: Literal["gru", "lstm"], inputs: int, size: int, key: jax.Array):
        self.cell, gates = (gru, 3) if kind == "gru" else (lstm, 4)
        input_key, hidden_key = jax.random.split(key)
        dense = Dense(inputs, gates * size, input_key)
        # Units start by keeping their state for 1 to 50 steps (Tallec and Ollivier 2018).
        keep = jnp.linspace(0.0, 4.0, size, dtype=jnp.float32)
        bias = dense.bias.at[size : 2 * size].set(keep)
        bias = bias.at[:size].set(-keep) if kind == "lstm" else bias
        self.input = eqx.tree_at(lambda layer: layer.bias, dense, bias)
        self.weight = Dense(size, gates * size, hidden_key).weight

    @property
    def size(self) -> int:
        return self.weight.shape[0]

    @property
    def width(self) -> int:
        return self.size * (1 if self.cell is gru else 2)

    def step(self, x: jax.Array, state: jax.Array) -> jax.Array:
        """The state [B, width] after reading x [B, inputs]."""
        return self._apply_cell(self.input(x), state)

    def unroll(self, x: jax.Array, first: jax.Array, state: jax.Array) -> jax.Array:
        """The states [T, B, width] after each step of x, reset before each `first` step."""

        def advance_state(state: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
            from_input, keep_mask = inputs
            state = self._apply_cell(from_input, state * keep_mask)
            return state, state

        keep_masks = (~first)[..., None].astype(x.dtype)
        return jax.lax.scan(advance_state, state, (self.input(x), keep_masks))[1]

    def _apply_cell(self, from_input: jax.Array, state: jax.Array) -> jax.Array:
        return self.cell(from_input, state[:, : self.size] @ self.weight, state)
