"""What the episodes so far say about a task's time scale, for `gamma="auto"`."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch

_MIN_GAMMA, _MAX_GAMMA = 0.97, 0.99
_HORIZONS_PER_EPISODE = 5


@stored_as("duration rewarded_duration truncations terminations")
class EpisodeCounts(NamedTuple):
    duration: jax.Array
    rewarded_duration: jax.Array
    """The part of `duration` in steps whose reward is not zero."""
    truncations: jax.Array
    terminations: jax.Array

    @classmethod
    def start(cls) -> EpisodeCounts:
        return cls(*jnp.zeros(4, jnp.float32))

    def add(self, rollout: Batch) -> EpisodeCounts:
        arrival = rollout.timestep
        rewarded_duration = arrival.duration * (arrival.reward != 0)
        added = (arrival.duration, rewarded_duration, arrival.truncated, arrival.terminated)
        sums = (jnp.stack(added)[:, 1:] * rollout.valid).sum(axis=(1, 2))
        return EpisodeCounts(*jnp.stack(self) + sums)


def get_gamma(
    gamma: float | Literal["auto"] | None, counts: EpisodeCounts | None
) -> float | jax.Array:
    """Return `gamma`, or for "auto" a horizon of a fifth of an episode, as in TD-MPC2.

    A longer one only adds the noise of later rewards to each action's value. A task that can
    terminate, or whose rewards are sparse, keeps the longest, because its outcome may be distant.
    """
    assert gamma is not None
    if gamma != "auto":
        return gamma
    assert counts is not None
    is_continuing = (counts.terminations == 0) & (2 * counts.rewarded_duration > counts.duration)
    rate = _HORIZONS_PER_EPISODE * counts.truncations / jnp.maximum(counts.duration, 1)
    return jnp.clip(1 - rate * is_continuing, _MIN_GAMMA, _MAX_GAMMA)
