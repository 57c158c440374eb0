"""VPN's fixed buffer of the uniformly random steps at the start of a run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from foresail.backend.runtime import take
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch
from foresail.ops.returns import stack_windows


@stored_as("option reward duration terminated valid")
class Segments(NamedTuple):
    """[..., k]: the k transitions that follow each time step."""

    option: jax.Array
    reward: jax.Array
    duration: jax.Array
    terminated: jax.Array
    valid: jax.Array

    @classmethod
    def from_rollout(cls, rollout: Batch, option: jax.Array, length: int) -> Segments:
        step = take(rollout.timestep, jnp.s_[1:])
        fields = cls(option, step.reward, step.duration, step.terminated, rollout.valid)
        segments = stack_windows(fields, length)
        return segments._replace(valid=jnp.cumprod(segments.valid, axis=-1) > 0)


@stored_as("observation segments filled")
class RandomReplay(NamedTuple):
    observation: dict[str, jax.Array]
    segments: Segments
    size: jax.Array

    @classmethod
    def allocate(cls, spec: Spec, capacity: int, segment_length: int) -> RandomReplay:
        observation = {
            leaf.name: jnp.zeros((capacity, *leaf.shape), leaf.stored_dtype)
            for leaf in spec.observations
        }
        dtypes = (jnp.int32, jnp.float32, jnp.float32, bool, bool)
        segments = Segments(*(jnp.zeros((capacity, segment_length), dtype) for dtype in dtypes))
        return cls(observation, segments, jnp.int32(0))

    def append(self, rollout: Batch, segments: Segments) -> RandomReplay:
        """Add the rollout's transitions until the buffer is full."""
        valid, capacity = rollout.valid.ravel(), len(self.segments.option)
        indices = jnp.where(valid, self.size + jnp.cumsum(valid) - 1, capacity)
        observation, segments = jax.tree.map(
            lambda old, new: old.at[indices].set(new.reshape(-1, *old.shape[1:]), mode="drop"),
            (self.observation, self.segments),
            (take(rollout.timestep.observation, jnp.s_[:-1]), segments),
        )
        size = jnp.minimum(self.size + valid.sum(dtype=jnp.int32), capacity)
        return RandomReplay(observation, segments, size)

    def sample(self, uniform: jax.Array) -> tuple[dict[str, jax.Array], Segments]:
        """Return one entry for each value of `uniform`, which lie in [0, 1)."""
        return take((self.observation, self.segments), (uniform * self.size).astype(jnp.int32))
