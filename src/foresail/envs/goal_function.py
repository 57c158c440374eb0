"""Calling a host environment's `compute_reward` or `compute_terminated` on many goals."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foresail.core.timestep import Array

type Goal = Mapping[str, Array]

_FULLY_VERIFIED_ROWS = 2048
_SPOT_CHECKED_ROWS = 2


class _RecordingInfo(dict[str, object]):
    """An `info` that records which keys are read."""

    def __init__(self, info: Mapping[str, object]) -> None:
        super().__init__(info)
        self.read_keys: set[object] = set()

    def __bool__(self) -> bool:
        return True  # Or `if info and ...` would hide what is read from an empty one.

    def __getitem__(self, key: str) -> object:
        self.read_keys.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: object = None) -> object:
        self.read_keys.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.read_keys.add(key)
        return super().__contains__(key)


class GoalFunction:
    """Passes whole batches for as long as the results equal those of one call per row.

    Code that looks vectorised may not be: Gymnasium-Robotics' `HandManipulatePen` writes
    `euler_a[2] = euler_b[2]`, which on a batch copies a row instead of an angle.
    """

    def __init__(self, function: Callable[..., Any], nest: Callable[[Goal], object]) -> None:
        """`nest` converts a goal to the structure and dtypes that `function` expects."""
        self._function, self._nest = function, nest
        self.is_batched, self._row_count = True, 0

    def find_info_keys(self, achieved: Goal, desired: Goal, info: Mapping[str, object]) -> set[str]:
        """Return the keys of `info` that the function reads for these goals [N]."""
        recorder = _RecordingInfo(info)
        for index in range(_count_rows(achieved)):
            with contextlib.suppress(KeyError):
                self.call_on_rows(achieved, desired, index, recorder)
        return set(map(str, recorder.read_keys))

    def call_on_rows(
        self, achieved: Goal, desired: Goal, index: int | slice, info: object
    ) -> np.ndarray:
        goals = (self._nest({k: x[index] for k, x in goal.items()}) for goal in (achieved, desired))
        return np.asarray(self._function(*goals, info), float)

    def __call__(self, achieved: Goal, desired: Goal, info: Goal) -> np.ndarray:
        count = _count_rows(achieved)

        def call_on_each(indices: np.ndarray) -> np.ndarray:
            results = np.zeros(len(indices))
            for position, i in enumerate(indices):
                entries = {
                    key: x[i] for key, x in info.items() if not np.isnan(np.asarray(x[i])).all()
                }
                results[position] = self.call_on_rows(achieved, desired, i, entries).item()
            return results

        if self.is_batched:
            indices = np.arange(count)
            if self._row_count >= _FULLY_VERIFIED_ROWS:
                indices = (self._row_count + indices[:_SPOT_CHECKED_ROWS]) % count
            expected = call_on_each(indices)
            with contextlib.suppress(Exception):  # The calls on single rows have just succeeded.
                if not self._row_count:  # Code that indexes the batch axis fails on one row.
                    self.call_on_rows(achieved, desired, slice(1), {})
                results = self.call_on_rows(achieved, desired, slice(None), {}).reshape(count)
                if (abs(results[indices] - expected) <= 1e-6 + 1e-5 * abs(expected)).all():
                    self._row_count += count
                    return results
            self.is_batched = False
        return call_on_each(np.arange(count))


def _count_rows(goal: Goal) -> int:
    return len(next(iter(goal.values())))
