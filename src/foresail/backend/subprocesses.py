"""Subprocesses that exchange pickled messages over their standard streams.

Unlike with `multiprocessing`, nothing is forked and the user's script is not imported again. A
subprocess reads end-of-file when its parent closes the connection or dies.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any

_BOOTSTRAP = (
    f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import {__name__} as m; m._serve()"
)


class Connection:
    """One end of a pair of pipes."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The peer has exited, which `receive` reports.
            pickle.dump(message, self._writer)
            self._writer.flush()

    def receive(self) -> Any:
        """Return the next message, or raise `EOFError` if the peer has closed its end."""
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:
            raise EOFError from error

    def close(self) -> None:
        """Send end-of-file. Messages can still be received."""
        with contextlib.suppress(OSError):
            self._writer.close()


class Subprocess(Connection):
    """Runs `serve(connection)` with this process's import path, out of reach of Ctrl-C."""

    def __init__(self, serve: Callable[[Connection], None], **variables: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=dict(os.environ) | variables,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self.process.stdout is not None and self.process.stdin is not None
        super().__init__(self.process.stdout, self.process.stdin)
        self.send(serve)

    def join(self, kill: bool = False) -> None:
        """Close the connection and wait for the process to exit."""
        if kill:
            self.process.kill()
        self.close()
        self.process.wait()
        self._reader.close()


def _serve() -> None:
    # The pipes move to other descriptors, so that user code cannot read or write them.
    connection = Connection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError):
        connection.receive()(connection)
