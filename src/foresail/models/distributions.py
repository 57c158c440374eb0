"""Distributions over normalised actions."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from foresail.core.actions import Actions
from foresail.core.leaves import Leaf
from foresail.core.stored_names import stored_as
from foresail.models.network import Network, Trunk
from foresail.networks.encoder import Architecture
from foresail.ops.masking import ILLEGAL, mask_scores
from foresail.ops.one_hot import get_choice_mask, split_into_blocks

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class ActionDistribution(NamedTuple):
    """Independent Gaussians for continuous coordinates, and a softmax for each discrete choice."""

    mean: jax.Array
    log_deviation: jax.Array
    log_probabilities: jax.Array
    """[..., K, max(choices)], padded with `ILLEGAL`."""
    choices: tuple[int, ...]

    def sample(self, key: jax.Array | None) -> jax.Array:
        """Return a sample, or the mode if there is no key."""
        if key is None:
            return self.reparameterize(0.0, 0.0)
        keys = jax.random.split(key, 1 + bool(self.choices))
        gumbel = jax.random.gumbel(keys[0], self.log_probabilities.shape, jnp.float32)
        return self.reparameterize(jax.random.normal(keys[-1], self.mean.shape, "f4"), gumbel)

    def sample_from_uniform(self, uniform: jax.Array) -> jax.Array:
        """`uniform` has two values for each continuous coordinate, then one for each option."""
        count, normal, gumbel = 2 * self.mean.shape[-1], jnp.float32(0), jnp.float32(0)
        if count:
            normal = convert_to_normal(uniform[..., :count])
        if self.choices:
            blocks = split_into_blocks(uniform[..., count:], self.choices)
            gumbel = -jnp.log(-jnp.log(jnp.clip(blocks, 1e-20, 1 - 1e-7)))
        return self.reparameterize(normal, gumbel)

    def reparameterize(self, normal: jax.Array | float, gumbel: jax.Array | float) -> jax.Array:
        """Return the action for noise of the shapes of `mean` and of `log_probabilities`."""
        parts = [self.mean + jnp.exp(self.log_deviation) * normal] if self.mean.shape[-1] else []
        if self.choices:
            parts.append((self.log_probabilities + gumbel).argmax(axis=-1).astype(jnp.float32))
        return jnp.concatenate(parts, axis=-1)

    def compute_log_probability(self, action: jax.Array) -> jax.Array:
        z = (action[..., : self.mean.shape[-1]] - self.mean) * jnp.exp(-self.log_deviation)
        total = (-0.5 * z * z - self.log_deviation - _LOG_ROOT_TWO_PI).sum(-1)
        return total + (self._encode_choices(action) * self.log_probabilities).sum((-2, -1))

    def compute_probabilities(self) -> jax.Array:
        """Return [..., sum(choices)]: the probability of each option, as in an action mask."""
        rows = (self.log_probabilities[..., i, :count] for i, count in enumerate(self.choices))
        return jnp.exp(jnp.concatenate(list(rows), axis=-1))

    def compute_squared_error(self, action: jax.Array) -> jax.Array:
        """Return the mean squared difference of the probabilities from the one-hot `action`."""
        errors = jnp.exp(self.log_probabilities) - self._encode_choices(action)
        return (errors**2).sum((-2, -1)) / sum(self.choices)

    def _encode_choices(self, action: jax.Array) -> jax.Array:
        positions = np.arange(self.log_probabilities.shape[-1], dtype=np.float32)
        return (action[..., self.mean.shape[-1] :, None] == positions).astype(jnp.float32)

    def compute_entropy(self) -> jax.Array:
        discrete = -(jnp.exp(self.log_probabilities) * self.log_probabilities).sum((-2, -1))
        return discrete + (self.log_deviation + 0.5 + _LOG_ROOT_TWO_PI).sum()


@stored_as("network log_deviation")
class StochasticNetwork(eqx.Module):
    """A network that outputs an `ActionDistribution` with a state-independent variance."""

    network: Network
    log_deviation: jax.Array

    def __init__(
        self,
        leaves: tuple[Leaf, ...],
        actions: Actions,
        architecture: Architecture,
        deviation: float,
        key: jax.Array,
    ) -> None:
        self.network = Network(leaves, actions, architecture, key, outputs=actions.width, gain=0.01)
        self.log_deviation = jnp.full(actions.continuous, math.log(deviation), jnp.float32)

    @property
    def trunk(self) -> Trunk:
        return self.network.trunk

    def compute_distribution(self, features: jax.Array, mask: jax.Array) -> ActionDistribution:
        actions, outputs = self.trunk.actions, self.network.head(features)
        mean, logits = outputs[..., : actions.continuous], outputs[..., actions.continuous :]
        if not actions.choices:
            empty = jnp.zeros((*mean.shape[:-1], 0, 0), jnp.float32)
            return ActionDistribution(mean, self.log_deviation, empty, ())
        exists = get_choice_mask(actions.choices)
        logits, mask = (split_into_blocks(x, actions.choices) for x in (logits, mask))
        logits = jnp.where(exists, mask_scores(logits, mask & exists), ILLEGAL)
        log_probabilities = jax.nn.log_softmax(logits)
        return ActionDistribution(mean, self.log_deviation, log_probabilities, actions.choices)


def convert_to_normal(uniform: jax.Array) -> jax.Array:
    """Map uniform noise [..., 2n] in [0, 1) to standard normal noise [..., n] (Box-Muller)."""
    radius, angle = jnp.split(uniform, 2, axis=-1)
    return jnp.sqrt(-2 * jnp.log(jnp.maximum(1 - radius, 1e-8))) * jnp.cos(2 * math.pi * angle)


def sample_squashed_gaussian(outputs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """a = tanh(μ + σ·noise) and log π(a), from outputs that hold μ and then σ's parameter.

    Haarnoja et al. 2018, appendix C. log σ stays between -5 and 2.
    """
    mean, scale_parameter = jnp.split(outputs, 2, axis=-1)
    log_deviation = -5 + 3.5 * (jnp.tanh(scale_parameter + 0.5) + 1)
    unsquashed = mean + jnp.exp(log_deviation) * noise
    log_slope = 2 * (math.log(2) - unsquashed - jax.nn.softplus(-2 * unsquashed))
    log_density = -0.5 * noise * noise - log_deviation - _LOG_ROOT_TWO_PI - log_slope
    return jnp.tanh(unsquashed), log_density.sum(-1)
