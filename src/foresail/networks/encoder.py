"""From normalised observations to one vector."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp

from foresail.core.leaves import Leaf
from foresail.core.stored_names import stored_as
from foresail.networks.convolution import Convolution
from foresail.networks.custom_encoder import CustomEncoder, make_custom_encoder
from foresail.networks.layers import ACTIVATIONS, Activation
from foresail.networks.normalizer import Inputs

EncoderChoice = eqx.Module | Callable[..., eqx.Module] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The resolved settings that shape a network."""

    hidden: tuple[int, ...]
    activation: Activation
    layer_norm: bool
    convolutions: tuple[tuple[int, int, int], ...]
    encoder: EncoderChoice
    goal_features: bool
    memory: Literal["none", "gru", "lstm"]
    memory_size: int
    memory_layers: int
    memory_wiring: Literal["beside", "through", "branches"]
    memory_shortcut: bool


@stored_as("layers")
class ImageEncoder(eqx.Module):
    """A stack of convolutions. Small grids are padded, since their border cells matter."""

    layers: tuple[Convolution, ...]
    activation: Activation = eqx.field(static=True)
    output_shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, leaf: Leaf, architecture: Architecture, key: jax.Array) -> None:
        shape, layers = leaf.image_shape, []
        padded = min(shape[:2]) < 32
        for i, layer in enumerate(architecture.convolutions):
            layers.append(Convolution(shape, *layer, jax.random.fold_in(key, i), padded=padded))
            shape = layers[-1].output_shape
        self.layers, self.output_shape = tuple(layers), shape
        self.activation = "relu" if architecture.activation == "tanh" else architecture.activation

    def __call__(self, image: jax.Array) -> jax.Array:
        for layer in self.layers:
            image = ACTIVATIONS[self.activation](layer(image))
        return image


@stored_as("images")
class Encoder(eqx.Module):
    """Concatenates the flattened convolutional features of each image with the other leaves."""

    images: dict[str, ImageEncoder]
    names: tuple[str, ...] = eqx.field(static=True)
    width: int = eqx.field(static=True)
    vector_gain: float = eqx.field(static=True)

    def __init__(self, leaves: tuple[Leaf, ...], architecture: Architecture, key: jax.Array):
        self.images = {
            leaf.name: ImageEncoder(leaf, architecture, jax.random.fold_in(key, i))
            for i, leaf in enumerate(leaves)
            if leaf.kind == "image"
        }
        self.names = tuple(leaf.name for leaf in leaves)
        vector_width = sum(leaf.width for leaf in leaves if leaf.kind != "image")
        image_width = sum(math.prod(image.output_shape) for image in self.images.values())
        self.width = vector_width + image_width
        # Without a gain, hundreds of image features would dominate a few vector inputs.
        self.vector_gain = min(max(math.sqrt(image_width / max(4 * vector_width, 1)), 1), 4)

    def __call__(self, inputs: Inputs) -> jax.Array:
        parts = []
        for name in self.names:
            part = inputs[name]
            if name in self.images:
                part = self.images[name](part)
                part = part.reshape(*part.shape[:-3], math.prod(part.shape[-3:]))
            elif self.images:
                part = part * self.vector_gain
            parts.append(part)
        return jnp.concatenate(parts, axis=-1)


def make_encoder(
    leaves: tuple[Leaf, ...], architecture: Architecture, key: jax.Array
) -> Encoder | CustomEncoder:
    if architecture.encoder is None:
        return Encoder(leaves, architecture, key)
    return make_custom_encoder(leaves, architecture.encoder, key)
