"""An object in a Ray process that is replaced when the process dies."""

import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import ray

from foresail.backend.runtime import configure_jax
from foresail.core.errors import RunError, UsageError

_MAX_ATTEMPTS = 3
_POLL_SECONDS, _CLOSE_TIMEOUT_SECONDS = 0.1, 2.0

logger = logging.getLogger("foresail")


@ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
class _Host:
    def __init__(self) -> None:
        """Leave the accelerator to the learner: Ray does not hide it from an actor.

        This takes no arguments, because unpickling a JAX array or importing an environment's
        module can initialise JAX's backends. The variable covers subprocesses too.
        """
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
        configure_jax()

    def create_worker(self, worker_class: type, *arguments: object) -> None:
        self._worker = worker_class(*arguments)

    def call_method(self, method: str, *arguments: object) -> object:
        return getattr(self._worker, method)(*arguments)


class Actor:
    """Tracks the latest call, and repeats it on the replacement if the process dies."""

    def __init__(self, name: str, worker_class: type, *arguments: object) -> None:
        self.name, self._constructor_arguments = name, (worker_class, *arguments)
        self.replacement_count = 0
        self._method: str
        self._arguments: tuple
        self._result: Any
        self._configuration: dict[str, tuple] = {}
        self._spawn()

    def _spawn(self) -> None:
        self._host = _Host.remote()  # type: ignore[attr-defined]
        self._creation = self._host.create_worker.remote(*self._constructor_arguments)
        for call in self._configuration.values():
            self._host.call_method.remote(*call)

    def configure(self, key: str, method: str, *arguments: object) -> Any:
        """Call `method` after the pending call. A replacement repeats each `key`'s latest."""
        self.receive()
        pending = self._method, self._arguments, self._result
        replacement_count = self.replacement_count
        self.send(method, *arguments)
        result = self.receive()
        self._method, self._arguments, self._result = pending
        if self.replacement_count != replacement_count:
            self.send(self._method, *self._arguments)
        self._configuration[key] = (method, *arguments)
        return result

    def close(self) -> None:
        """Let the worker close its environments, and kill it after a timeout."""
        self.send("close")
        self.is_ready(_CLOSE_TIMEOUT_SECONDS)
        ray.kill(self._host)

    def send(self, method: str, *arguments: object) -> None:
        self._method, self._arguments = method, arguments
        self._result = self._host.call_method.remote(method, *arguments)

    def is_ready(self, timeout: float = 0.0) -> bool:
        return bool(ray.wait([self._result], timeout=timeout)[0])

    def receive(self, should_stop: Callable[[], bool] = lambda: False) -> Any:
        """Return the result of the last `send`, or `None` once `should_stop` returns True."""
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            while not self.is_ready(_POLL_SECONDS):
                if should_stop():
                    return None
            try:
                creation, self._creation = self._creation, None
                if creation is not None:
                    ray.get(creation)
                return ray.get(self._result)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, UsageError | RunError):
                    raise error.cause from None
                raise RunError(f"The {self.name} failed:\n{error}") from None
            except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError) as error:
                if should_stop():
                    return None
                if attempt == _MAX_ATTEMPTS:
                    raise RunError(
                        f"The {self.name} died {_MAX_ATTEMPTS} times in a row: {error}"
                    ) from None
                logger.warning(f"The {self.name} died, and is being replaced.")
                self.replacement_count += 1
                self._spawn()
                self.send(self._method, *self._arguments)
