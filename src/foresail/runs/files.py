"""Writing files atomically, and only inside their directory."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from foresail.core.errors import RunError, UsageError


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Call `write` on a new temporary file, flush it, and rename it to `path`.

    A symbolic link at either name is replaced, not followed.
    """
    temporary = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.unlink(missing_ok=True)
        temporary.touch(exist_ok=False)
        mode = temporary.stat().st_mode
        write(temporary)
        temporary.chmod(mode)  # safetensors replaces the file with one that ignores the umask.
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text_atomically(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write_text(text, "utf-8"))


def require_no_external_links(directory: Path, name: str = "") -> None:
    """Raise `UsageError` if a symbolic link at or below `directory / name` points outside."""
    root = directory.resolve()
    for path in itertools.chain([directory / name], (directory / name).rglob("*")):
        if path.is_symlink() and not path.resolve().is_relative_to(root):
            raise UsageError(
                f"{path} is a symbolic link that points outside {directory}, and foresail writes "
                "only inside a run directory. Remove the link, or replace it with a copy."
            )
