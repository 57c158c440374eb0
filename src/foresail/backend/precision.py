"""Large matrix products in bfloat16, on a processor that has instructions for them."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

_MIN_SIDE = 128
_MIN_WEIGHT_SIZE = 2**15  # Below this, converting the operands costs most of what it saves.

_is_reduced = contextvars.ContextVar("is_reduced", default=False)


@functools.cache
def has_bfloat16_instructions() -> bool:
    """Before 0.12, JAX fails to compile some of these products on a CPU."""
    if jax.default_backend() != "cpu" or jax.__version_info__ < (0, 12):
        return False
    path = Path("/proc/cpuinfo")
    return path.exists() and "avx512_bf16" in path.read_text()


@contextlib.contextmanager
def allow_bfloat16() -> Iterator[None]:
    """Apply to the calls of `multiply` that are traced meanwhile, unless a precision is set."""
    is_default = jax.config.values["jax_default_matmul_precision"] is None
    token = _is_reduced.set(is_default and has_bfloat16_instructions())
    try:
        yield
    finally:
        _is_reduced.reset(token)


def multiply(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    """Return `inputs @ weight`. Sums and the result always have float32's precision."""
    is_large = weight.size >= _MIN_WEIGHT_SIZE and min(inputs.shape + weight.shape) >= _MIN_SIDE
    if _is_reduced.get() and inputs.ndim == 2 and is_large:
        return multiply_in_bfloat16(inputs, weight)
    return inputs @ weight


def _contract(left: jax.Array, right: jax.Array, axes: tuple[int, int]) -> jax.Array:
    """An explicit transposition of an operand would make XLA compute in float32."""
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.tensordot(left, right, axes, preferred_element_type=jnp.float32)


@jax.custom_vjp
def multiply_in_bfloat16(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    """Its gradient rounds the operands of each product too, and not the results."""
    return _contract(inputs, weight, (1, 0))


def _backpropagate(operands: tuple, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs, weight = operands
    return _contract(gradient, weight, (1, 1)), _contract(inputs, gradient, (0, 0))


multiply_in_bfloat16.defvjp(
    lambda *operands: (multiply_in_bfloat16(*operands), operands), _backpropagate
)
