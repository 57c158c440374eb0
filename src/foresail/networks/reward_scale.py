"""The running scale by which critics divide rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch
from foresail.networks.moments import Moments


@stored_as("moments largest")
class RewardScale(NamedTuple):
    """The statistics of rewards, so that their magnitude needs no tuning."""

    moments: Moments
    max_magnitude: jax.Array

    @classmethod
    def start(cls) -> RewardScale:
        return cls(Moments.start(), jnp.zeros((), jnp.float32))

    @property
    def value(self) -> jax.Array:
        """Return max(10 * RMS(reward), max(abs(reward))), or 1 until a reward is nonzero."""
        rms = jnp.sqrt(self.moments.variance + self.moments.mean**2)
        return jnp.where(self.max_magnitude > 0, jnp.maximum(10 * rms, self.max_magnitude), 1.0)

    def update_statistics(self, rollout: Batch, recency: float = 0.0) -> RewardScale:
        """Add a rollout. A reward's weight in the moments is its step to the power `recency`."""
        rewards, moments = rollout.timestep.reward[1:] * rollout.weight, self.moments
        if recency:
            previous_fraction = 1 - rollout.weight.sum() / jnp.maximum(rollout.step, 1)
            decay = jnp.maximum(previous_fraction, 0) ** recency
            moments = moments._replace(total=moments.total * decay)
        max_magnitude = jnp.maximum(self.max_magnitude, jnp.abs(rewards).max())
        return RewardScale(moments.update_statistics(rewards, rollout.weight), max_magnitude)

    def include_relabelled(self, batch: Batch) -> RewardScale:
        """Cover a replayed batch's rewards. They are resampled, so the moments omit them."""
        magnitude = jnp.abs(batch.timestep.reward[1:] * batch.valid).max()
        return self._replace(max_magnitude=jnp.maximum(self.max_magnitude, magnitude))
