"""Dense layers and multi-layer perceptrons."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp

from foresail.backend.precision import multiply
from foresail.core.stored_names import stored_as

Activation = Literal["relu", "tanh", "elu", "silu"]
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
}


@stored_as("weight bias")
class Dense(eqx.Module):
    """x·W + b. Weights are initialised uniformly, with variance gain² / inputs."""

    weight: jax.Array
    bias: jax.Array

    def __init__(self, inputs: int, outputs: int, key: jax.Array, gain: float = 1.0) -> None:
        limit = gain * (3 / inputs) ** 0.5
        self.weight = jax.random.uniform(key, (inputs, outputs), jnp.float32, -limit, limit)
        self.bias = jnp.zeros(outputs, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return multiply(x, self.weight) + self.bias


def rms_norm(x: jax.Array) -> jax.Array:
    """RMSNorm (Zhang and Sennrich 2019) over the last axis, without a learnt gain."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)


@stored_as("layers")
class MLP(eqx.Module):
    """Hidden layers of the given widths, then a linear output."""

    layers: tuple[Dense, ...]
    activation: Activation = eqx.field(static=True)
    has_rms_norm: bool = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        key: jax.Array,
        *,
        activation: Activation = "relu",
        has_rms_norm: bool = False,
        output_gain: float = 1.0,
    ) -> None:
        shapes = itertools.pairwise([inputs, *hidden, outputs])
        gains = [1.0] * len(hidden) + [output_gain]
        keys = jax.random.split(key, len(gains))
        self.layers = tuple(Dense(*shape, keys[i], gains[i]) for i, shape in enumerate(shapes))
        if has_rms_norm and hidden:
            # With a zero bias, RMSNorm would discard the magnitude of the input.
            bias = jax.random.uniform(jax.random.fold_in(key, 7), (hidden[0],), jnp.float32, -1, 1)
            first = eqx.tree_at(lambda x: x.bias, self.layers[0], 3**0.5 * bias)
            self.layers = (first, *self.layers[1:])
        self.activation = activation
        self.has_rms_norm = has_rms_norm

    def __call__(self, x: jax.Array) -> jax.Array:
        leading = x.shape[:-1]
        x = x.reshape(-1, x.shape[-1])
        for layer in self.layers[:-1]:
            x = layer(x)
            x = ACTIVATIONS[self.activation](rms_norm(x) if self.has_rms_norm else x)
        x = self.layers[-1](x)
        return x.reshape(*leading, x.shape[-1])
