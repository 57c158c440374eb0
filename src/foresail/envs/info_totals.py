"""Each episode's sums of the numbers in `info`, such as a cost, a bill or lost sales."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from foresail.core.spaces import MASK_KEYS
from foresail.core.timestep import COST, Array

INFO_FIELDS = {
    **dict.fromkeys(MASK_KEYS, "action_mask"),
    "duration": "duration",
    "success": "success",
    "is_success": "success",
}
"""The keys of `info` that foresail reads, and the fields of a time step that they fill."""

# The bookkeeping of Gymnasium, gymnax, EnvPool and ALE.
_UNSUMMED_KEYS = INFO_FIELDS.keys() | {
    *("truncated", "TimeLimit.truncated", "final_obs", "discount", "env_id", "elapsed_step"),
    *("lives", "frame_number", "episode_frame_number"),
}
_MAX_KEY_COUNT = 32
_NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)

type InfoSums = collections.Counter[Any]
"""Sums by key over some episodes. The key `None` holds the number of episodes."""


def select_numbers(info: Mapping[Any, Any], count: int) -> dict[str, Any]:
    """Return the entries of a batched `info` that hold one number for each environment."""
    return {
        key: values.reshape(count)
        for key, values in info.items()
        if _is_summed(key) and getattr(values, "size", 0) == count and values.dtype.kind in "biuf"
    }


def _is_summed(key: object) -> bool:
    return isinstance(key, str) and key not in _UNSUMMED_KEYS and not key.startswith("_")


class InfoTotals:
    def __init__(self, env_count: int) -> None:
        self.open_sums: dict[str, np.ndarray] = {}
        """By key, each environment's sum over its latest episode."""
        self._has_started = np.zeros(env_count, bool)
        self._finished: InfoSums = collections.Counter()

    def start_episodes(self, index: int | np.ndarray) -> None:
        self._has_started[index] = True
        for sums in self.open_sums.values():
            sums[index] = 0

    def add_step(self, index: int, info: Mapping[Any, Any]) -> None:
        """Add the `info` of one environment."""
        for key, value in info.items():
            if isinstance(value, np.ndarray) and value.size == 1:
                value = value.item()
            if isinstance(value, _NUMBER_TYPES) and (key in self.open_sums or self._add_key(key)):
                self.open_sums[key][index] += value

    def add_steps(self, numbers: Mapping[str, Any], has_stepped: Array) -> None:
        """Add the result of `select_numbers`, in the environments that `has_stepped` selects."""
        for key, values in numbers.items():
            if key in self.open_sums or self._add_key(key):
                self.open_sums[key] += np.where(has_stepped, values, 0)

    def add_timestep(
        self, numbers: Mapping[str, Any], is_first: np.ndarray, is_last: np.ndarray
    ) -> None:
        """Add a time step of environments whose reset is a step of its own."""
        self.start_episodes(is_first)
        self.add_steps(numbers, ~is_first)
        self.end_episodes(is_last)

    def end_episodes(self, index: int | np.ndarray) -> None:
        """An episode that started before a resume is omitted, because its sums are incomplete."""
        is_complete = self._has_started[index]
        self._finished[None] += int(np.count_nonzero(is_complete))
        for key, sums in self.open_sums.items():
            self._finished[key] += (sums[index] * is_complete).sum()

    def take_sums(self) -> InfoSums:
        """Return the sums over the episodes that ended since the last call."""
        finished, self._finished = self._finished, collections.Counter()
        return finished

    def _add_key(self, key: Any) -> bool:
        if is_added := _is_summed(key) and (len(self.open_sums) < _MAX_KEY_COUNT or key == COST):
            self.open_sums[key] = np.zeros(len(self._has_started))
        return is_added


def compute_episode_means(sums: InfoSums) -> dict[str, float]:
    means = {key: x / sums[None] for key, x in sums.items() if key is not None and sums[None]}
    return {key: float(mean) for key, mean in means.items() if math.isfinite(mean)}
