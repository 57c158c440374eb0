"""The value prediction network (Oh, Singh and Lee 2017): a model of abstract states.

An abstract state is a feature map [height, width, channels]. The dense version is the same network
on a 1×1 map.
"""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.models.network import Head, Trunk
from foresail.networks.convolution import Convolution
from foresail.networks.encoder import Architecture, Encoder
from foresail.networks.layers import ACTIVATIONS, MLP, Activation, rms_norm

_HEAD_WIDTH = 64


class Prediction(NamedTuple):
    reward: jax.Array
    duration: jax.Array
    """At least 1."""
    termination_logit: jax.Array
    """The logit of the episode's termination."""
    state: jax.Array
    value: jax.Array


@stored_as("trunk projection by_option transition outcome_layer outcome_head value_head")
class ValuePredictionNetwork(eqx.Module):
    trunk: Trunk
    projection: Head | None
    by_option: Convolution
    """The first layers of the transition and the outcome, with weights for each option."""
    transition: tuple[Convolution, ...]
    outcome_layer: Convolution | None
    outcome_head: MLP
    value_head: MLP
    options: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)
    has_rms_norm: bool = eqx.field(static=True)

    def __init__(
        self, spec: Spec, architecture: Architecture, key: jax.Array, width: int, is_spatial: bool
    ) -> None:
        keys = iter(jax.random.split(key, 9))
        leaves = tuple(sorted(spec.visible(), key=lambda leaf: leaf.kind != "image"))
        self.trunk = Trunk(leaves, spec.actions, architecture, next(keys))
        self.options, kernel = math.prod(spec.actions.choices), 3 if is_spatial else 1
        self.activation, self.has_rms_norm = architecture.activation, architecture.layer_norm
        if is_spatial:
            assert isinstance(self.trunk.encoder, Encoder)
            (image,) = self.trunk.encoder.images.values()
            planes = self.trunk.width - math.prod(image.output_shape)
            self.projection = None
            self.shape = (*image.output_shape[:2], image.output_shape[2] + planes)
        else:
            self.projection = Head(self.trunk.width, width, architecture, next(keys), gain=1.0)
            self.shape = (1, 1, width)
        hidden_shape, channels = (*self.shape[:2], width), self.shape[2]
        # In the dense version, outcome and transition share their one hidden layer.
        self.by_option = Convolution(
            self.shape, self.options * width * (1 + is_spatial), kernel, 1, next(keys)
        )
        self.transition = (
            Convolution(hidden_shape, channels, kernel, 1, next(keys)),
            Convolution(hidden_shape, channels, 1, 1, next(keys)),
            *[Convolution(hidden_shape, width, kernel, 1, next(keys)) for _ in range(is_spatial)],
        )
        self.outcome_layer = (
            Convolution(hidden_shape, width, kernel, 1, next(keys)) if is_spatial else None
        )
        make_head = functools.partial(
            MLP, activation=self.activation, has_rms_norm=self.has_rms_norm, output_gain=0.1
        )
        self.outcome_head = make_head(
            math.prod(hidden_shape), (2 * _HEAD_WIDTH,) * is_spatial, 3, next(keys)
        )
        self.value_head = make_head(math.prod(self.shape), (_HEAD_WIDTH,), 1, next(keys))

    def _activate(self, x: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](rms_norm(x) if self.has_rms_norm else x)

    def encode(self, features: jax.Array) -> jax.Array:
        """Return abstract states [B, height, width, channels] of a trunk's features [B, ...]."""
        if self.projection is not None:
            return self._activate(self.projection(features))[:, None, None]
        encoder = self.trunk.encoder
        assert isinstance(encoder, Encoder)
        (image,) = encoder.images.values()
        size = math.prod(image.output_shape)
        planes = jnp.broadcast_to(
            features[:, None, None, size:],
            (len(features), *self.shape[:2], features.shape[1] - size),
        )
        return jnp.concatenate([features[:, :size].reshape(-1, *image.output_shape), planes], -1)

    def predict(self, state: jax.Array, option: jax.Array | None = None) -> Prediction:
        """Predict the result of `option` [B], or without it of every option: [B, options, ...]."""
        hidden = self.by_option(state)
        hidden = hidden.reshape(*hidden.shape[:-1], self.options, hidden.shape[-1] // self.options)
        if option is None:
            hidden, state = jnp.moveaxis(hidden, -2, 1), state[:, None]
        else:
            is_selected = (option[:, None] == np.arange(self.options))[:, None, None, :, None]
            hidden = jnp.where(is_selected, hidden, 0).sum(axis=-2)
        hidden = outcome = self._activate(hidden)
        update, gate, *deeper = self.transition
        if self.outcome_layer is not None:
            hidden, outcome = jnp.split(hidden, 2, axis=-1)
            hidden = self._activate(deeper[0](hidden))
            outcome = self._activate(self.outcome_layer(outcome))
        state = self._activate(state + jax.nn.sigmoid(gate(hidden)) * update(hidden))
        outputs = self.outcome_head(_flatten_maps(outcome))
        value = self.value_head(_flatten_maps(state))[..., 0]
        duration = 1 + jax.nn.softplus(outputs[..., 1] - 1)
        return Prediction(outputs[..., 0], duration, outputs[..., 2] - 3, state, value)


def _flatten_maps(maps: jax.Array) -> jax.Array:
    return maps.reshape(*maps.shape[:-3], math.prod(maps.shape[-3:]))
