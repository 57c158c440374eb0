"""Random horizontal pushes on MuJoCo bodies."""

import mujoco
import numpy as np

from foresail.envs.randomization.parameter_setters import UndoLog

_MEAN_INTERVAL_SECONDS, _DURATION_SECONDS = 2.0, 0.1


class PushSetter:
    """The episode's sample is the force in newtons. Times and directions are random."""

    def __init__(self, data: mujoco.MjData, ids: np.ndarray) -> None:
        self._data, self._ids, self.nominal = data, ids, np.zeros(len(ids))
        self._force = self._end_time = 0.0
        self._start_time: float | None = None
        self._applied = np.zeros((len(ids), 2))

    def apply(self, sample: float, log: UndoLog) -> None:
        self._force, self._start_time, self._end_time = sample, None, 0.0

    def start_step(self, generator: np.random.Generator) -> None:
        now = self._data.time
        if self._start_time is None or now >= self._start_time:
            if self._start_time is not None:
                angles = generator.uniform(0, 2 * np.pi, len(self._ids))
                self._applied = self._force * np.stack([np.cos(angles), np.sin(angles)], axis=1)
                self._end_time = now + _DURATION_SECONDS
            self._start_time = now + generator.exponential(_MEAN_INTERVAL_SECONDS)
        self._applied *= now < self._end_time
        self._data.xfrc_applied[self._ids, :2] += self._applied

    def end_step(self) -> None:
        """Leave the environment's own external forces as they were."""
        self._data.xfrc_applied[self._ids, :2] -= self._applied
