"""A user's Equinox module as the encoder."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from foresail.backend.runtime import wrap_key_data
from foresail.core.errors import UsageError
from foresail.core.leaves import Leaf
from foresail.core.stored_names import stored_as
from foresail.networks.normalizer import Inputs


@stored_as("arrays")
class CustomEncoder(eqx.Module):
    """A user's Equinox module, called on one normalised observation at a time.

    It gets an array if there is one leaf, and otherwise a dictionary of them.
    """

    arrays: eqx.Module
    static_part: Callable[[], eqx.Module] = eqx.field(static=True)
    leaves: tuple[Leaf, ...] = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, leaves: tuple[Leaf, ...], module: eqx.Module, template: eqx.Module) -> None:
        """Take the floating-point arrays from `module`, and all else from `template`."""
        self.arrays = eqx.filter(module, eqx.is_inexact_array)
        static_part = eqx.filter(template, eqx.is_inexact_array, inverse=True)
        # Functions and other leaves that cannot be trained stay out of the compiled arguments.
        self.static_part = lambda: static_part
        self.leaves = leaves
        example = {leaf.name: jnp.zeros(_get_input_shape(leaf), "f4") for leaf in leaves}
        try:
            self.width = jax.eval_shape(lambda: _encode_one(module, example)).size
        except (TypeError, ValueError) as error:
            shapes = {name: value.shape for name, value in example.items()}
            raise UsageError(f"The encoder fails on an input of {shapes}: {error}") from error

    def __call__(self, inputs: Inputs) -> jax.Array:
        first = self.leaves[0]
        leading = inputs[first.name].shape[: -len(_get_input_shape(first))]
        batch = {
            leaf.name: inputs[leaf.name].reshape(-1, *_get_input_shape(leaf))
            for leaf in self.leaves
        }
        return _encode_batch(self.static_part, self.arrays, batch).reshape(*leading, self.width)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _encode_batch(
    static_part: Callable[[], eqx.Module], arrays: eqx.Module, batch: Inputs
) -> jax.Array:
    module = eqx.combine(arrays, static_part())
    return jax.vmap(lambda sample: _encode_one(module, sample))(batch)


@functools.partial(_encode_batch.defjvp, symbolic_zeros=True)
def _differentiate_encoding(
    static_part: Callable[[], eqx.Module], primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    """Dropout is active exactly where the weights are differentiated, which is in a loss.

    Its key follows from the weights and the inputs, so each gradient step has another.
    """
    is_training = any(not isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents[0]))
    has_dropout = not eqx.tree_equal(static_part(), eqx.nn.inference_mode(static_part()))
    keys = None
    if is_training and has_dropout:
        sums = jnp.stack([sum(x.sum() for x in jax.tree.leaves(part)) for part in primals])
        key = wrap_key_data(jax.lax.bitcast_convert_type(sums.astype(jnp.float32), jnp.uint32))
        keys = jax.random.split(key, len(next(iter(primals[1].values()))))

    def encode(arrays: eqx.Module, batch: Inputs) -> jax.Array:
        module = eqx.combine(arrays, static_part())
        return jax.vmap(lambda sample, key: _encode_one(module, sample, key))(batch, keys)

    def instantiate(tangent: jax.Array | SymbolicZero) -> jax.Array:
        return (
            jnp.zeros(tangent.shape, tangent.dtype)
            if isinstance(tangent, SymbolicZero)
            else tangent
        )

    return jax.jvp(encode, primals, jax.tree.map(instantiate, tangents))


def _encode_one(module: Any, inputs: Inputs, key: jax.Array | None = None) -> jax.Array:
    argument = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    if key is None:
        return eqx.nn.inference_mode(module)(argument).ravel()
    if "key" not in inspect.signature(module).parameters:
        raise UsageError("An encoder with dropout needs the keyword key in its __call__.")
    return module(argument, key=key).ravel()


class Frozen(eqx.Module):
    """A module whose weights training leaves unchanged, and whose dropout is off."""

    module: Any

    def __init__(self, module: eqx.Module) -> None:
        self.module = eqx.nn.inference_mode(module)

    def __call__(self, x: Any, *, key: jax.Array | None = None) -> jax.Array:
        arrays, static_part = eqx.partition(self.module, eqx.is_inexact_array)
        return eqx.combine(jax.lax.stop_gradient(arrays), static_part)(x)


def _get_input_shape(leaf: Leaf) -> tuple[int, ...]:
    return leaf.image_shape if leaf.kind == "image" else (leaf.width,)


def make_custom_encoder(
    leaves: tuple[Leaf, ...], encoder: eqx.Module | Callable[..., eqx.Module], key: jax.Array
) -> CustomEncoder:
    if isinstance(encoder, eqx.Module):
        return CustomEncoder(leaves, encoder, encoder)
    takes_keyword = "key" in inspect.signature(encoder).parameters

    def build_module(key: jax.Array) -> eqx.Module:
        module = encoder(key=key) if takes_keyword else encoder(key)
        if not isinstance(module, eqx.Module):
            raise UsageError(f"encoder must return an Equinox module; got {type(module).__name__}.")
        return module

    module = template = build_module(key)
    if any(eqx.is_array(x) and not eqx.is_inexact_array(x) for x in jax.tree.leaves(module)):
        with jax.ensure_compile_time_eval():  # Integer arrays are static, so must not be tracers.
            template = build_module(jax.random.key(0))
    return CustomEncoder(leaves, module, template)
