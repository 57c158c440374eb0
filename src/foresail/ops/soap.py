"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbasis of Shampoo's preconditioner.

For a matrix with gradient G, the bases are the eigenvectors of the running means of G·Gᵀ and Gᵀ·G.
Any other tensor gets plain Adam.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from foresail.core.stored_names import stored_as

_MOMENTUM_DECAY, _VARIANCE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.97
_COVARIANCE_PERIOD, _BASIS_PERIOD, _FIRST_BASIS_UPDATE = 4, 128, 16
_MAX_AXIS_SIZE = 512  # A longer axis keeps the standard basis, because the cost is cubic.

type AxisMatrices = tuple[jax.Array | None, jax.Array | None]
"""A square matrix for the rows and one for the columns, or `None` for the standard basis."""


@stored_as("momentum variance covariances bases")
class TensorState(NamedTuple):
    momentum: jax.Array
    variance: jax.Array
    """Like `momentum`, it is in the coordinates of `bases`."""
    covariances: AxisMatrices
    bases: AxisMatrices


@stored_as("count tensors")
class SoapState(NamedTuple):
    update_count: jax.Array
    tensors: optax.Params
    """The parameters' pytree, with a `TensorState` at each leaf."""


def make_soap(learning_rate: float) -> optax.GradientTransformation:
    def init_state(parameters: optax.Params) -> SoapState:
        return SoapState(jnp.int32(0), jax.tree.map(_init_tensor_state, parameters))

    def compute_updates(
        gradient_tree: optax.Updates, state: SoapState, parameters: optax.Params | None = None
    ) -> tuple[optax.Updates, SoapState]:
        gradients, structure = jax.tree.flatten(gradient_tree)
        tensors = jax.tree.leaves(state.tensors, is_leaf=lambda x: isinstance(x, TensorState))
        count = state.update_count + 1
        covariances = jax.lax.cond(
            (count % _COVARIANCE_PERIOD == 0) | (count < _FIRST_BASIS_UPDATE),
            lambda old: [_accumulate_covariances(*x) for x in zip(old, gradients, strict=True)],
            lambda old: old,
            [tensor.covariances for tensor in tensors],
        )
        tensors = jax.lax.cond(
            count % _BASIS_PERIOD == _FIRST_BASIS_UPDATE,
            lambda old: list(map(_update_bases, old)),
            lambda old: old,
            [x._replace(covariances=new) for x, new in zip(tensors, covariances, strict=True)],
        )
        tensors = [_accumulate_moments(*x) for x in zip(tensors, gradients, strict=True)]
        steps = count.astype(jnp.float32)
        rate = -learning_rate * jnp.sqrt(1 - _VARIANCE_DECAY**steps) / (1 - _MOMENTUM_DECAY**steps)
        updates = [
            _rotate(rate * x.momentum / (jnp.sqrt(x.variance) + 1e-9), x.bases, inverse=True)
            for x in tensors
        ]
        state = SoapState(count, jax.tree.unflatten(structure, tensors))
        return jax.tree.unflatten(structure, updates), state

    return optax.GradientTransformation(init_state, compute_updates)


def _init_tensor_state(parameter: jax.Array) -> TensorState:
    rows, columns = (
        jnp.eye(size, dtype=parameter.dtype) if 1 < size <= _MAX_AXIS_SIZE else None
        for size in (parameter.shape if parameter.ndim == 2 else (0, 0))
    )
    zeros, bases = jnp.zeros_like(parameter), (rows, columns)
    return TensorState(zeros, zeros, jax.tree.map(jnp.zeros_like, bases), bases)


def _rotate(tensor: jax.Array, bases: AxisMatrices, inverse: bool = False) -> jax.Array:
    """Return the coordinates of `tensor` in `bases`, or with `inverse` in the standard basis."""
    rows, columns = bases
    if rows is not None:
        tensor = (rows if inverse else rows.T) @ tensor
    if columns is not None:
        tensor = tensor @ (columns.T if inverse else columns)
    return tensor


def _accumulate_covariances(covariances: AxisMatrices, gradient: jax.Array) -> AxisMatrices:
    rows, columns = (
        None if old is None else _COVARIANCE_DECAY * old + x @ x.T
        for old, x in zip(covariances, (gradient, gradient.T), strict=True)
    )
    return rows, columns


def _update_bases(state: TensorState) -> TensorState:
    """The moments move to the new bases, the variance as if its coordinates were independent."""
    bases = jax.tree.map(lambda x: jnp.linalg.eigh(x, symmetrize_input=False)[1], state.covariances)
    change = jax.tree.map(lambda old, new: old.T @ new, state.bases, bases)
    variance = _rotate(state.variance, jax.tree.map(jnp.square, change))
    return TensorState(_rotate(state.momentum, change), variance, state.covariances, bases)


def _accumulate_moments(state: TensorState, gradient: jax.Array) -> TensorState:
    rotated = _rotate(gradient, state.bases)
    return state._replace(
        momentum=_MOMENTUM_DECAY * state.momentum + (1 - _MOMENTUM_DECAY) * rotated,
        variance=_VARIANCE_DECAY * state.variance + (1 - _VARIANCE_DECAY) * rotated**2,
    )
