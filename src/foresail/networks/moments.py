"""Running mean and variance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from foresail.core.stored_names import stored_as


@stored_as("total mean variance")
class Moments(NamedTuple):
    """A running mean and variance (Chan et al. 1979)."""

    total: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def start(cls, shape: tuple[int, ...] = ()) -> Moments:
        return cls(*(jnp.full(s, v, jnp.float32) for s, v in [((), 0), (shape, 0), (shape, 1)]))

    @property
    def deviation(self) -> jax.Array:
        # The floor keeps the rounding error of a constant from being scaled up.
        return jnp.sqrt(self.variance) + 1e-5 * jnp.abs(self.mean) + 1e-8

    def update_statistics(self, values: jax.Array, weight: jax.Array) -> Moments:
        """Add `values`, whose leading axes are those of `weight`."""
        values = values.reshape(-1, *self.mean.shape)
        weight = weight.reshape(-1, *(1,) * self.mean.ndim)
        added_weight = weight.sum()
        sample_fractions = weight / jnp.maximum(added_weight, 1e-8)
        shift = (sample_fractions * (values - self.mean)).sum(0)
        variance = (sample_fractions * (values - self.mean - shift) ** 2).sum(0)
        return self._add_group(added_weight, shift, variance)

    def merge(self, other: Moments) -> Moments:
        return self._add_group(other.total, other.mean - self.mean, other.variance)

    def _add_group(self, added_weight: jax.Array, shift: jax.Array, variance: jax.Array) -> Moments:
        fraction = added_weight / jnp.maximum(self.total + added_weight, 1e-8)
        return Moments(
            self.total + added_weight,
            self.mean + fraction * shift,
            (1 - fraction) * (self.variance + fraction * shift**2) + fraction * variance,
        )

    def standardize(self, values: jax.Array) -> jax.Array:
        return (values - self.mean) / self.deviation

    def restore(self, values: jax.Array) -> jax.Array:
        return values * self.deviation + self.mean
