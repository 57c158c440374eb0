"""Turning SIGINT, SIGTERM and SIGHUP into a request to stop at the next safe point."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second one raises `KeyboardInterrupt`."""
    requested = threading.Event()
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def handle_interrupt(number: int, frame: FrameType | None) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    def handle_hangup(number: int, frame: FrameType | None) -> None:
        # Both the shell and the kernel send SIGHUP, so a second one must not abort the checkpoint.
        requested.set()
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            for descriptor in terminals:
                if not os.isatty(descriptor):  # The terminal is closed, and writes would fail.
                    os.dup2(null.fileno(), descriptor)

    handlers = {signal.SIGINT: handle_interrupt, signal.SIGTERM: handle_interrupt}
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        handlers[signal.SIGHUP] = handle_hangup
    if threading.current_thread() is not threading.main_thread():
        handlers.clear()
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
