"""Metrics as TensorBoard events."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from foresail.runs.layout import Row

if TYPE_CHECKING:
    from tensorboardX.event_file_writer import EventsWriter


class TensorBoardWriter:
    """tensorboardX's own writer uses a thread and a queue, which block forever on a full disk."""

    def __init__(self, directory: Path, start_step: int) -> None:
        self._directory, self._start_step = directory, start_step
        self._writer: EventsWriter | None = None

    def write_row(self, row: Row) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        if self._writer is None:
            self._directory.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(self._directory / "events"), f".{self._start_step}")
            # This makes TensorBoard discard what a killed run logged after its checkpoint.
            restart = SessionLog(status=SessionLog.START)
            self._writer.write_event(Event(step=self._start_step + 1, session_log=restart))
        event = Event(step=row["step"] or row.get("updates", 0), wall_time=time.time())
        prefix = "" if row["step"] else "offline/"
        for name, value in row.items():
            if name != "step":
                event.summary.value.add(tag=prefix + name, simple_value=value)
        self._writer.write_event(event)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
