"""Sampling parameters, from ranges that may widen as the policy succeeds. For NumPy and JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foresail.core.stored_names import stored_as
from foresail.core.timestep import Array
from foresail.envs.randomization.config import Randomization


@stored_as("share score episodes")
class AdaptiveRangeState(NamedTuple):
    """Each field is [2 · parameters]: all lower bounds, then all upper bounds."""

    fraction: Array
    """The position of each bound, from 0 at the nominal value to 1 at the file's bound."""
    score: Array
    episodes: Array
    """The sum and the number of the scores since the bound last moved."""


class Ranges:
    def __init__(self, randomization: Randomization, nominals: Sequence[float]) -> None:
        parameters, self._adaptation = randomization.parameters, randomization.adaptation
        self.size, self._is_log = len(parameters), np.array([p.log for p in parameters])
        self._low, self._high = np.array([(p.low, p.high) for p in parameters], float).T
        pairs = zip(parameters, nominals, strict=True)
        neutral = np.array([{"scale": 1, "offset": 0}.get(p.mode, x) for p, x in pairs])
        points = np.stack([self._low, self._high, neutral.clip(self._low, self._high)])
        # A nominal value outside the range may have no logarithm, so that gap closes linearly.
        self._gap = neutral - points[2]
        points = np.log(points, out=points, where=self._is_log)
        self._limits, self._centre = points[:2].ravel(), np.tile(points[2], 2)

    def make_state(self, is_full: bool = False) -> AdaptiveRangeState:
        zeros = np.zeros(2 * self.size, np.float32)
        return AdaptiveRangeState(zeros + (is_full or self._adaptation is None), zeros, zeros)

    def sample(
        self, state: AdaptiveRangeState, uniform: Array, is_training: bool
    ) -> tuple[Array, Array]:
        """Map `size + 1` uniform numbers to values, and to a mask of the bound under test.

        With adaptation, half of the training episodes pin one parameter to one of its bounds.
        """
        xp, size = uniform.__array_namespace__(), self.size
        pinned = np.arange(2 * size) == xp.floor(uniform[-1] * 4 * size)
        pinned &= is_training and self._adaptation is not None
        position = xp.where(pinned[:size], 0, xp.where(pinned[size:], 1, uniform[:-1]))

        def interpolate(bounds: Array) -> Array:
            return bounds[:size] + position * (bounds[size:] - bounds[:size])

        values = interpolate(self._centre + state.fraction * (self._limits - self._centre))
        values = xp.where(self._is_log, xp.exp(values * self._is_log), values)
        values = xp.clip(values, self._low, self._high)
        return values + self._gap * (1 - interpolate(state.fraction)), pinned

    def adapt(
        self, state: AdaptiveRangeState, pinned: Array, total_reward: Array, success: Array
    ) -> AdaptiveRangeState:
        """Add the scores of finished episodes [N], and move each bound that has enough scores."""
        if (rule := self._adaptation) is None:
            return state
        xp = pinned.__array_namespace__()
        scores = success if rule.score == "success" else total_reward
        score = state.score + (pinned * scores[:, None]).sum(axis=0).astype(np.float32)
        episodes = state.episodes + pinned.sum(axis=0).astype(np.float32)
        is_full, mean = episodes >= rule.episodes, score / xp.maximum(episodes, 1)
        direction = (mean >= rule.widen_above).astype(np.float32) - (mean < rule.narrow_below)
        fraction = state.fraction + rule.step * is_full * direction
        fraction = xp.clip(fraction, 0, 1).astype(np.float32)
        return AdaptiveRangeState(fraction, score * ~is_full, episodes * ~is_full)
