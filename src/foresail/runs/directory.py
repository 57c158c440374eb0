"""Writing a run directory, and opening its checkpoints."""

import contextlib
import itertools
import json
import logging
import shutil
from pathlib import Path
from typing import Self

import filelock

from foresail.core.errors import RunError, UsageError, escape_control_characters
from foresail.runs.array_files import TreeFile, save_tree
from foresail.runs.checksummed_files import CorruptFileError, save_arrays
from foresail.runs.files import require_no_external_links, write_text_atomically
from foresail.runs.layout import (
    BEST_POLICY,
    CONFIG,
    METRICS,
    POLICY,
    Row,
    list_checkpoints,
    read_metrics,
)
from foresail.runs.policy import Policy
from foresail.runs.tensorboard import TensorBoardWriter

logger = logging.getLogger("foresail")


def open_checkpoint(directory: Path, step: int | None = None, prefix: str = "") -> TreeFile:
    """Open the checkpoint at `step`, or the newest intact one."""
    paths = list_checkpoints(directory)
    if not paths:
        raise UsageError(f"{directory} has no checkpoint.")
    if step is not None and step not in paths:
        steps = ", ".join(map(str, paths))
        raise UsageError(f"{directory} has no checkpoint at step {step}. It has: {steps}.")
    oldest, *newer = paths.values() if step is None else [paths[step]]
    for path in reversed(newer):
        try:
            return TreeFile.open(path, prefix)
        except CorruptFileError as error:
            logger.warning(escape_control_characters(f"{error}. Using the previous checkpoint."))
    return TreeFile.open(oldest, prefix)


def require_unused(path: Path) -> None:
    try:
        names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    except OSError as error:
        raise UsageError(f"Cannot write to {path}: {error}") from None
    if names & {CONFIG, "seed-0"}:
        raise UsageError(f"{path} already holds a run. Resume it, or choose another directory.")
    if names & {METRICS, POLICY, BEST_POLICY, "checkpoint"}:
        raise UsageError(
            f"{path} holds files that a run would overwrite. Choose another directory."
        )


class RunDirectory:
    """The only writer of a run directory. It holds a lock, which ends with its process."""

    def __init__(self, path: Path, keep_checkpoints: int) -> None:
        self.path, self._keep_checkpoints = path, keep_checkpoints
        self._lock = filelock.FileLock(path / ".lock", blocking=False)
        self._tensorboard = TensorBoardWriter(path / "tensorboard", 0)
        try:
            self._is_new = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            for name in (".lock", "checkpoint", "superseded", "tensorboard"):
                require_no_external_links(path, name)
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process is using {path}.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to {path}: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):
            self._tensorboard.close()
        self._lock.release()

    def discard(self) -> None:
        """Remove a run whose call turned out to be wrong before it saved any progress."""
        shutil.rmtree(self.path if self._is_new else self.path / "checkpoint", ignore_errors=True)
        for name in (CONFIG, METRICS, POLICY, ".lock"):
            (self.path / name).unlink(missing_ok=True)

    def archive_history(self, step: int) -> None:
        """Copy the run's files to `superseded/`, and move the checkpoints after `step` there."""
        paths = (self.path / "superseded" / str(index) for index in itertools.count())
        archive = next(path for path in paths if not path.exists(follow_symlinks=False))
        try:
            archive.mkdir(parents=True)
            for name in (CONFIG, METRICS, POLICY, BEST_POLICY):
                if (self.path / name).is_file():
                    shutil.copy(self.path / name, archive, follow_symlinks=False)
            for checkpoint_step, path in list_checkpoints(self.path).items():
                if checkpoint_step > step:
                    path.replace(archive / path.name)
        except OSError as error:
            raise RunError(f"Cannot write {archive}: {error}") from error

    def rewind(self, step: int, updates: int) -> list[Row]:
        """Truncate the metrics to a checkpoint, and return the remaining rows."""
        for temporary in self.path.glob("checkpoint/.*"):
            temporary.unlink()
        # Offline rows all have step 0.
        rows = [
            x
            for x in read_metrics(self.path)
            if x["step"] <= step and (step or x.get("updates", 0) <= updates)
        ]
        self.write_metrics(rows)
        self._tensorboard = TensorBoardWriter(self.path / "tensorboard", step)
        return rows

    def write_metrics(self, rows: list[Row]) -> None:
        write_text_atomically(self.path / METRICS, "".join(f"{json.dumps(x)}\n" for x in rows))

    def append(self, row: Row) -> None:
        try:
            with (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps(row)}\n")
            self._tensorboard.write_row(row)
        except OSError as error:
            raise RunError(f"Cannot write the metrics in {self.path}: {error}") from error

    def save_policy(self, name: str, policy: Policy, **notes: object) -> None:
        save_tree(self.path / name, {"policy": policy.parameters}, notes | policy.notes._asdict())

    def save_checkpoint(self, checkpoint: TreeFile) -> None:
        name = f"step-{checkpoint.notes['step']:010}.safetensors"
        save_arrays(self.path / "checkpoint" / name, checkpoint.arrays, checkpoint.notes)
        for path in list(list_checkpoints(self.path).values())[: -self._keep_checkpoints]:
            path.unlink()
