"""A driver for a system that does not wait: a thread steps it at a fixed period."""

import contextlib
import gc
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from foresail.backend.runtime import FlatPyTree
from foresail.core.timestep import Batch
from foresail.envs.info_totals import InfoSums
from foresail.envs.vector import EnvCall
from foresail.training.host_driver import HostDriver

_LATE_FACTOR = 1.5  # A step is late if it follows the previous one by more than this many periods.
_SWITCH_SECONDS = 2e-4  # How long the learner's Python code may keep the acting thread waiting.


class RealTimeDriver(HostDriver):
    """`collect` publishes the learner's policy, and returns the oldest finished rollout."""

    def __init__(self, period: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._period, self._late_count, self._previous_time, self._deadline = period, 0, 0.0, 0.0
        self._rollouts: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
        self._env_lock, self._is_stopping = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def has_backlog(self) -> bool:
        return not self._rollouts.empty()

    def take_metrics(self) -> dict[str, float]:
        return super().take_metrics() | {"late_steps": self._late_count}

    def take_info_sums(self) -> InfoSums:
        with self._env_lock:
            return super().take_info_sums()

    def call_envs(self, call: EnvCall) -> list[object]:
        with self._env_lock:
            return super().call_envs(call)

    def collect(
        self, policy: FlatPyTree, step: int, budget: int, stop: Callable[[int], bool]
    ) -> Batch:
        # The learner's arrays are donated to its next update.
        self._policy = jax.device_put(jax.tree.map(np.array, policy))
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._act_until, args=(step, step + budget, stop)
            )
            self._thread.start()
        if isinstance(result := self._rollouts.get(), BaseException):
            raise result
        return result

    def stop(self) -> None:
        self._is_stopping.set()
        if self._thread is not None:
            self._thread.join()

    def _act_until(self, step: int, end: int, stop: Callable[[int], bool]) -> None:
        def wait_for_next_step(step: int) -> bool:
            self._env_lock.release()
            self._wait_for_deadline()
            self._env_lock.acquire()
            return self._is_stopping.is_set() or stop(step)

        try:
            with _prefer_acting(), self._env_lock:
                _ = self.timestep  # The first reset.
                self._previous_time = self._deadline = time.monotonic() + self._period
                while True:
                    rollout = super().collect(self._policy, step, end - step, wait_for_next_step)
                    step += int(rollout.valid.sum())
                    self._rollouts.put(rollout)
                    if step >= end or self._is_stopping.is_set() or stop(step):
                        return
        except BaseException as error:
            self._rollouts.put(error)

    def _wait_for_deadline(self) -> None:
        time.sleep(max(self._deadline - time.monotonic(), 0))
        now, is_reset = time.monotonic(), bool(self.timestep.first.any())
        self._late_count += not is_reset and now - self._previous_time > _LATE_FACTOR * self._period
        # After a delay the schedule starts anew, so that no burst of steps follows.
        is_behind = now - self._deadline > self._period / 2
        self._previous_time, self._deadline = (
            now,
            (now if is_behind else self._deadline) + self._period,
        )


@contextlib.contextmanager
def _prefer_acting() -> Iterator[None]:
    """A full garbage collection over JAX's objects would hold the GIL for many periods."""
    interval, is_frozen = sys.getswitchinterval(), gc.get_freeze_count() > 0
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if not is_frozen:
            gc.unfreeze()
