"""How foresail uses JAX: dispatch, random keys, and functions on pytrees."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from foresail.backend.resources import (
    count_usable_cores,
    get_available_memory,
    require_address_space,
)
from foresail.core.errors import UsageError
from foresail.core.timestep import Metrics

# On a CPU, Philox compiles faster than JAX's default generator, and runs as fast.
_GENERATOR = "philox4x32"

_MIN_UNCOPIED_SIZE = 2**14  # From this size, copying an array costs more than a kernel of its own.


@functools.cache
def configure_jax() -> None:
    """Apply foresail's global JAX settings. They take effect if no backend is initialised yet."""
    # Acting needs each result immediately, so asynchronous dispatch only adds latency to a step.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    # XLA sizes its thread pools from the CPU affinity, and ignores a cgroup's quota.
    if (core_count := count_usable_cores()) != os.process_cpu_count():
        os.environ.setdefault("PJRT_NPROC", str(core_count))
    require_address_space()


def wrap_key_data(data: ArrayLike) -> jax.Array:
    """Return the key for two uint32 values, the form in which keys are stored."""
    return jax.random.wrap_key_data(jnp.asarray(data), impl=_GENERATOR)


def split_key(data: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Return the key data to store, and a key to use."""
    next_key, subkey = jax.random.split(wrap_key_data(data))
    return jax.random.key_data(next_key), subkey


def derive_seed(seed: int, *purpose: int) -> int:
    """Return an independent seed for each `purpose`. It is below 2**30, to allow an offset."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0]) % 2**30


def make_key_data(seed: int, count: int = 0) -> np.ndarray:
    """Return key data. Philox gives independent samples for each `seed` and `count`."""
    return np.array([count % 2**32, seed], np.uint32)


@jax.tree_util.register_pytree_node_class
class FlatPyTree:
    """A pytree stored as its leaves, since flattening modules would dominate a small call."""

    def __init__(self, leaves: Sequence[Any], structure: jax.tree_util.PyTreeDef) -> None:
        self.leaves, self.structure = leaves, structure

    @classmethod
    def of(cls, tree: object) -> FlatPyTree:
        return cls(*jax.tree.flatten(tree))

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def tree_flatten(self) -> tuple[Sequence[object], jax.tree_util.PyTreeDef]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(
        cls, structure: jax.tree_util.PyTreeDef, leaves: Sequence[object]
    ) -> FlatPyTree:
        return cls(leaves, structure)


def select[Tree](condition: jax.Array, on_true: Tree, on_false: Tree) -> Tree:
    """Apply `jnp.where` to two pytrees; `condition` has their leading axes."""

    def select_leaf(a: jax.Array, b: jax.Array) -> jax.Array:
        trailing_axes = (1,) * (max(jnp.ndim(a), jnp.ndim(b)) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing_axes), a, b)

    return jax.tree.map(select_leaf, on_true, on_false)


def run_if[Tree](
    condition: jax.Array | bool, step: Callable[[Tree], tuple[Tree, Metrics]], carry: Tree
) -> tuple[Tree, Metrics]:
    """Return `step(carry)` if `condition` is true, else `carry` and NaN metrics."""
    if condition is True:
        return step(carry)
    traced = jax.jit(step)  # Traced once, for the metric names and for the branch.
    nan_metrics = dict.fromkeys(traced.eval_shape(carry)[1], jnp.float32("nan"))
    return jax.lax.cond(condition, traced, lambda carry: (carry, nan_metrics), carry)


def take[Tree](tree: Tree, index: object) -> Tree:
    """Return `array[index]` for every array of `tree`."""
    return jax.tree.map(lambda array: array[index], tree)


def compute_weighted_mean(values: jax.Array, weight: jax.Array) -> jax.Array:
    """Return sum(values * weight) / sum(weight), or 0 if every weight is 0."""
    weight = jnp.broadcast_to(weight, values.shape)
    return (values * weight).sum() / jnp.maximum(weight.sum(), 1e-8)


def flatten_to_vectors(tree: object) -> list[jax.Array]:
    """Return the leaves as vectors, concatenating small ones to save reduction kernels."""
    arrays = [jnp.ravel(array) for array in jax.tree.leaves(tree)]
    large = [array for array in arrays if array.size >= _MIN_UNCOPIED_SIZE]
    small = [array for array in arrays if array.size < _MIN_UNCOPIED_SIZE]
    return large + ([jax.lax.optimization_barrier(jnp.concatenate(small))] if small else [])


def compute_norm(tree: object) -> jax.Array:
    """Return the Euclidean norm over all arrays of `tree`."""
    return jnp.sqrt(sum(jnp.vdot(vector, vector) for vector in flatten_to_vectors(tree)))


def count_bytes(shapes: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def require_memory(byte_count: int, description: str, remedy: str, on_device: bool = True) -> None:
    """Raise `UsageError` if `byte_count` exceeds the memory that the process can allocate."""
    memory_stats = (on_device and jax.devices()[0].memory_stats()) or {}
    available = memory_stats.get("bytes_limit") or get_available_memory()
    if byte_count > available:
        raise UsageError(
            f"{description} would take {byte_count / 1e9:,.2f} GB, "
            f"but {available / 1e9:,.2f} GB of memory is available. {remedy}"
        )
