"""Calls in subprocesses, one for each core.

A subprocess serves one call after another, so it imports JAX once. It stops at a checkpoint when
its connection closes, which also happens if the parent dies.
"""

import collections
import contextlib
import functools
import importlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

import cloudpickle

from foresail.backend.interrupts import defer_interrupts
from foresail.backend.resources import count_usable_cores
from foresail.backend.subprocesses import Connection, Subprocess
from foresail.core.errors import RunError, UsageError, run_with_exit_status

_POLL_SECONDS = 0.1


class ProcessPool:
    """Its subprocesses import the module `preload` while the caller prepares their calls."""

    def __init__(self, max_size: int, preload: str) -> None:
        self._size = min(count_usable_cores(), max_size)
        self._serve = functools.partial(_serve_calls, preload, Path.cwd())
        self._workers = [self._start_worker(slot) for slot in range(self._size)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._close_connections()
        for worker in self._workers:
            # `run` waits for checkpoints after one interrupt, so a busy worker means a second one.
            worker.join(kill=error_type is KeyboardInterrupt)

    def _start_worker(self, slot: int) -> Subprocess:
        thread_count = str(max(count_usable_cores() // self._size, 1))
        worker = Subprocess(
            self._serve, XLA_PYTHON_CLIENT_PREALLOCATE="false", PJRT_NPROC=thread_count
        )
        if sys.platform == "linux":
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(worker.process.pid, cores[slot :: self._size])
        return worker

    def _close_connections(self) -> None:
        for worker in self._workers:
            worker.close()

    def run(self, calls: Sequence[Callable[[], object]], on_poll: Callable[[], None]) -> list[int]:
        """Run `calls` and return their exit statuses. `on_poll` is called at short intervals."""
        pending = collections.deque(enumerate(map(cloudpickle.dumps, calls)))
        statuses, idle_slots = [0] * len(calls), queue.SimpleQueue[int]()
        busy_count = min(self._size, len(calls))

        def wait_for_status(slot: int, index: int) -> None:
            try:
                statuses[index] = self._workers[slot].receive()
            except EOFError:
                statuses[index] = self._workers[slot].process.wait() or 1
            idle_slots.put(slot)

        def submit_next_call(slot: int) -> None:
            if self._workers[slot].process.poll() is not None:
                self._workers[slot].join()
                self._workers[slot] = self._start_worker(slot)
            index, call = pending.popleft()
            self._workers[slot].send((sys.path, call))
            threading.Thread(target=wait_for_status, args=(slot, index), daemon=True).start()

        with defer_interrupts() as interrupt:
            for slot in range(busy_count):
                submit_next_call(slot)
            while busy_count:
                if interrupt.is_set():
                    self._close_connections()
                on_poll()
                with contextlib.suppress(queue.Empty):
                    slot = idle_slots.get(timeout=_POLL_SECONDS)
                    if pending and not interrupt.is_set():
                        submit_next_call(slot)
                    else:
                        busy_count -= 1
        if interrupt.is_set():
            raise KeyboardInterrupt
        return statuses


def make_exit_error(statuses: Iterable[int], message: str) -> Exception:
    """Return `UsageError` if every failed call had exit status 2, else `RunError`."""
    return (UsageError if set(statuses) - {0} == {2} else RunError)(message)


def _serve_calls(preload: str, working_directory: Path, connection: Connection) -> None:
    calls, is_busy = queue.SimpleQueue[tuple[list[str], bytes]](), threading.Event()

    def receive_calls() -> None:
        with contextlib.suppress(EOFError):
            while True:
                calls.put(connection.receive())
        if not is_busy.is_set():
            os._exit(0)
        signal.raise_signal(signal.SIGTERM)

    receiver = threading.Thread(target=receive_calls, daemon=True)
    receiver.start()
    importlib.import_module(preload)
    import jax

    from foresail.backend.runtime import configure_jax

    # Unpickling a call's arrays would initialise the backend before `train` configures it.
    with contextlib.suppress(UsageError):  # `train` raises it again.
        configure_jax()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    while receiver.is_alive():
        sys.path[:], call = calls.get()
        os.chdir(working_directory)  # The previous call's environment may have changed it.
        is_busy.set()
        status = run_with_exit_status(functools.partial(_run_pickled_call, call))
        is_busy.clear()
        connection.send(status)
        jax.clear_caches()


def _run_pickled_call(call: bytes) -> None:
    try:
        cloudpickle.loads(call)()
    except KeyboardInterrupt:
        sys.exit(130)  # The parent prints one message for all workers.
