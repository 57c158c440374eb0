"""Convolution as slices and one matrix product.

On a CPU, XLA's own convolution makes a compiled loop of updates five times slower.
"""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp

from foresail.core.errors import UsageError
from foresail.core.stored_names import stored_as
from foresail.networks.layers import Dense

_MIN_GROUP_ROWS = 256
_MAX_GROUP_COUNT = 32


def _multiply_in_groups(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    """Return `inputs @ weight` as [rows, outputs], with one product per group of images.

    The weight's gradient contracts over the rows. On a CPU, JAX 0.12 computes several short
    contractions and their sum faster than one long contraction.
    """
    row_count = math.prod(inputs.shape[:-1])
    group_count = math.gcd(len(inputs), _MAX_GROUP_COUNT)
    while group_count > 1 and row_count // group_count < _MIN_GROUP_ROWS:
        group_count //= 2
    if group_count == 1:
        return inputs.reshape(row_count, -1) @ weight
    # Without the barrier, XLA merges the groups again.
    weights = jax.lax.optimization_barrier(jnp.broadcast_to(weight, (group_count, *weight.shape)))
    return (inputs.reshape(group_count, -1, len(weight)) @ weights).reshape(row_count, -1)


@stored_as("dense")
class Convolution(eqx.Module):
    """A square kernel over [..., height, width, channels].

    With `padded`, zero padding gives ⌈side / stride⌉ positions.
    """

    dense: Dense
    kernel: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    output_shape: tuple[int, int, int] = eqx.field(static=True)

    def __init__(
        self,
        shape: tuple[int, ...],
        channels: int,
        kernel: int,
        stride: int,
        key: jax.Array,
        *,
        padded: bool = True,
    ) -> None:
        height, width = (
            -(-side // stride) if padded else (side - kernel) // stride + 1 for side in shape[:2]
        )
        if min(height, width) < 1:
            raise UsageError(
                f"convolutions: a kernel of {kernel} does not fit the {shape[0]}×{shape[1]} "
                "image at its input. Use fewer layers or smaller strides."
            )
        self.dense = Dense(kernel * kernel * shape[2], channels, key, gain=2**0.5)
        self.kernel, self.stride = kernel, stride
        self.output_shape = (height, width, channels)

    def __call__(self, image: jax.Array) -> jax.Array:
        grid, kernel, stride = self._align_input(image.reshape(-1, *image.shape[-3:]))
        (height, width, outputs), inputs = self.output_shape, grid.shape[-1]
        offsets = list(itertools.product(range(kernel), repeat=2))

        def slice_at(array: jax.Array, y: int, x: int) -> jax.Array:
            rows = array[:, y : y + (height - 1) * stride + 1 : stride]
            return rows[:, :, x : x + (width - 1) * stride + 1 : stride]

        # Copying costs more than arithmetic, so slice whichever side of the product is narrower.
        if stride == 1 and kernel > 1 and 2 * outputs <= inputs:
            weight = self.dense.weight.reshape(len(offsets), inputs, outputs).swapaxes(0, 1)
            products = _multiply_in_groups(grid, weight.reshape(inputs, -1))
            products = products.reshape(-1, *grid.shape[1:3], len(offsets) * outputs)
            parts = jnp.split(products, len(offsets), axis=-1)
            shifted = (slice_at(part, *offset) for part, offset in zip(parts, offsets, strict=True))
            output = sum(shifted, self.dense.bias)
        else:
            patches = jnp.concatenate([slice_at(grid, y, x) for y, x in offsets], axis=-1)
            output = _multiply_in_groups(patches, self.dense.weight) + self.dense.bias
        return output.reshape(*image.shape[:-3], *self.output_shape)

    def _align_input(self, image: jax.Array) -> tuple[jax.Array, int, int]:
        """Return the pixels that the kernel covers, and the kernel size and stride for them."""
        kernel, stride = self.kernel, self.stride
        height, width, _ = self.output_shape
        spans = [(count - 1) * stride + kernel for count in (height, width)]
        for axis, span in enumerate(spans, start=1):
            if (padding := span - image.shape[axis]) > 0:
                # Not `jnp.pad`, which the ONNX converter cannot give a free batch axis.
                shape = (*image.shape[:axis], padding, *image.shape[axis + 1 :])
                before, after = jnp.split(jnp.zeros(shape, image.dtype), [padding // 2], axis)
                image = jnp.concatenate([before, image, after][padding < 2 :], axis)
        image = image[:, : spans[0], : spans[1]]
        if stride > 1 and kernel % stride == 0:
            # Folding stride × stride blocks into channels leaves a few long slices, not many short.
            rows, columns, channels = spans[0] // stride, spans[1] // stride, image.shape[-1]
            blocks = image.reshape(-1, rows, stride, columns, stride * channels).swapaxes(2, 3)
            image = blocks.reshape(-1, rows, columns, stride * stride * channels)
            kernel, stride = kernel // stride, 1
        return image, kernel, stride
