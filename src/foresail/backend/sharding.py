"""Data parallelism: environments and batches are sharded over devices, and weights replicated.

Outside `use_all_devices`, and on one device, nothing here has any effect.
"""

import contextlib
from collections.abc import Iterator

import jax
from jax.sharding import AxisType, PartitionSpec

_AXIS = "devices"


@contextlib.contextmanager
def use_all_devices(enabled: bool) -> Iterator[None]:
    """Make compiled functions use every local device."""
    if not enabled or len(devices := jax.local_devices()) == 1:
        yield
        return
    with contextlib.ExitStack() as stack:
        if jax.__version_info__ < (0, 12):
            # The gymnax extra installs JAX 0.11, whose default partitioner cannot compile Philox.
            name = "jax_use_shardy_partitioner"
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, False)
        mesh = jax.make_mesh((len(devices),), (_AXIS,), (AxisType.Auto,), devices=devices)
        with jax.set_mesh(mesh):
            yield


def shard_arrays[Tree](tree: Tree, axis: int) -> Tree:
    """Shard each array along `axis` if the device count divides its size, else replicate it."""
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        return tree

    def shard_array(array: jax.Array) -> jax.Array:
        is_divisible = array.ndim > axis and array.size and array.shape[axis] % mesh.size == 0
        partition = PartitionSpec(*[None] * axis, _AXIS) if is_divisible else PartitionSpec()
        return jax.lax.with_sharding_constraint(array, partition)

    return jax.tree.map(shard_array, tree)


def replicate_arrays[Tree](tree: Tree) -> Tree:
    """Place a full copy of each array on every device."""
    if jax.sharding.get_abstract_mesh().empty:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())
