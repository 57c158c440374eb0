"""Named arrays and notes as safetensors files with checksums. This module needs no JAX."""

import json
import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from foresail.core.errors import UsageError
from foresail.runs.files import write_atomically
from foresail.runs.migrations import FORMAT, Arrays, Json, migrate_arrays


class CorruptFileError(UsageError):
    """A file cannot be parsed, or fails its checksum."""


def save_arrays(path: Path, arrays: Arrays, notes: Json) -> None:
    text = json.dumps(notes)
    checksums = json.dumps(_compute_checksums(arrays, text))
    metadata = {"format": str(FORMAT), "notes": text, "checksums": checksums}
    write_atomically(path, lambda file: save_file(arrays, file, metadata))


def read_arrays(path: Path, prefix: str = "") -> tuple[Arrays, Json]:
    """Return the arrays whose names start with `prefix`, and the notes, verified and migrated."""
    try:
        with safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            arrays = {x: file.get_tensor(x) for x in names if x.startswith(prefix)}
        notes = json.loads(metadata["notes"])
        version = None if metadata.keys() == {"notes"} else int(metadata["format"])
        if version is not None:
            _verify_contents(arrays, metadata, version)
        migrate_arrays(arrays, notes, version)
    except FileNotFoundError:
        raise UsageError(f"{path} is missing.") from None
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}") from None
    return arrays, notes


def _compute_checksums(arrays: Arrays, notes_text: str) -> dict[str, int]:
    return {
        name: zlib.crc32(array, zlib.crc32(f"{array.dtype}{array.shape}".encode()))
        for name, array in arrays.items()
    } | {"notes": zlib.crc32(notes_text.encode())}


def _verify_contents(arrays: Arrays, metadata: dict[str, str], version: int) -> None:
    if not 3 <= version <= FORMAT:
        raise ValueError(f"it states format {version}")
    expected = json.loads(metadata["checksums"])
    for name, checksum in _compute_checksums(arrays, metadata["notes"]).items():
        if checksum != expected.get(name):
            raise ValueError(f"{name} fails its checksum")
