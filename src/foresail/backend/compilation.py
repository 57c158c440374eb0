"""Compilation on background threads.

XLA does not return to Python while it compiles, so on the main thread it would delay Ctrl-C. The
threads are daemons, unlike an executor's, so that an interrupted program need not join them.
"""

import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax

type _Compilation = concurrent.futures.Future[jax.stages.Compiled]

_pending: set[_Compilation] = set()
_abandoned: set[_Compilation] = set()
"""The compilations that were pending when an interrupt ended a wait."""


def wait_for_compilation() -> None:
    """Block until every compilation that `Compiled.prepare` started has finished.

    A compilation error is raised by the call of its own function, not here.
    """
    _wait(_pending.copy())


def _wait(compilations: set[_Compilation]) -> None:
    try:
        concurrent.futures.wait(compilations)
    except KeyboardInterrupt:
        _abandoned.update(_pending.copy())
        raise


class _ExitGuard:
    """Exits the process when `sys` is finalised, after `atexit` handlers and other modules."""

    def __del__(self, exit_process: Callable[[int], object] = os._exit) -> None:
        exit_process(130)


@atexit.register
def _finish_compilations() -> None:
    """XLA's static destructors crash while it compiles, so wait, or skip them after Ctrl-C."""
    if not isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt):
        with contextlib.suppress(KeyboardInterrupt):
            _wait(_pending - _abandoned)
    if not all(future.done() for future in _pending.copy()):
        vars(sys)["_foresail_exit_guard"] = _ExitGuard()


def _start_compilation(lowered: jax.stages.Lowered) -> _Compilation:
    future: _Compilation = concurrent.futures.Future()

    def compile_function() -> None:
        try:
            future.set_result(lowered.compile())
        except Exception as error:
            future.set_exception(error)
        _pending.discard(future)

    _pending.add(future)
    try:
        threading.Thread(target=compile_function, daemon=True).start()
    except RuntimeError:  # The limit on threads or on address space is reached.
        compile_function()
    return future


class Compiled[Result]:
    """`jax.jit` that compiles on another thread, and can start before the first call."""

    def __init__(self, function: Callable[..., Result], **jit_options: Any) -> None:
        self._jitted = jax.jit(function, **jit_options)
        self._compilation: _Compilation | None = None
        self._is_compiled = False

    def shapes(self, *examples: object) -> Result:
        """Return the result's shapes for arguments with the shapes of `examples`."""
        return self._jitted.eval_shape(*examples)

    def prepare(self, *examples: object) -> Result:
        """Start compiling, and return `shapes`. Under a mesh, the shardings are not yet known."""
        if jax.sharding.get_abstract_mesh().empty:
            self._compilation = _start_compilation(self._jitted.lower(*examples))
        return self.shapes(*examples)

    def __call__(self, *arguments: object) -> Result:
        if not self._is_compiled:
            self._compilation = self._compilation or _start_compilation(
                self._jitted.lower(*arguments)
            )
            _wait({self._compilation})
            self._compilation.result()
            self._is_compiled = True
        return self._jitted(*arguments)
