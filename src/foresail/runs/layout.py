"""The files of a run directory, and the readers that need no JAX."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foresail.core.errors import UsageError, escape_control_characters
from foresail.runs.checksummed_files import read_arrays
from foresail.runs.migrations import FORMAT, Json, migrate_config

Row = dict[str, Any]
"""One line of `metrics.jsonl`."""

CONFIG, METRICS = "run.json", "metrics.jsonl"
POLICY, BEST_POLICY = "policy.safetensors", "best.safetensors"
SWEEPS, COMPARISON, MODEL_CHECK = "sweeps", "comparison.json", "model_check.json"

logger = logging.getLogger("foresail")


def read_delivery(directory: Path) -> Row | None:
    """Return the record of the policy that a run delivers, if it has one."""
    _, notes = read_arrays(directory / POLICY)
    return notes.get("delivery")


def list_checkpoints(directory: Path) -> dict[int, Path]:
    """Return the checkpoints by step, oldest first."""
    paths = (directory / "checkpoint").glob("step-*.safetensors")
    return dict(sorted((int(p.stem[5:]), p) for p in paths if p.stem[5:].isdecimal()))


def list_seed_directories(directory: Path) -> list[Path]:
    """Return the runs of a directory that holds several seeds, in order."""
    paths = (file.parent for file in directory.glob(f"seed-*/{CONFIG}"))
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def iterate_metrics(directory: Path) -> Iterator[Row]:
    """Yield every intact row. A running or killed run may end in an incomplete line."""
    if not (path := directory / METRICS).is_file():
        return
    corrupt_lines = []
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.endswith(b"\n") and line.strip():
                try:
                    row = json.loads(line)
                    row |= {"step": int(row["step"]), "seconds": float(row["seconds"])}
                except ValueError, KeyError, TypeError, OverflowError:
                    corrupt_lines.append(number)
                else:
                    yield row
    if corrupt_lines:
        logger.warning(
            f"{escape_control_characters(str(path))}: skipped {len(corrupt_lines)} corrupt "
            f"line(s), the first at line {corrupt_lines[0]}."
        )


def read_metrics(directory: Path) -> list[Row]:
    return list(iterate_metrics(directory))


def read_json(directory: Path) -> Json:
    """Return the contents of `run.json`, migrated to the current format."""
    path = directory / CONFIG
    if not path.is_file():
        seeds = list_seed_directories(directory)
        advice = f" Name one of its seeds, such as {seeds[0]}." if seeds else ""
        raise UsageError(f"{directory} is not a run directory: it has no {CONFIG}.{advice}")
    try:
        data = json.loads(path.read_bytes())
        if data["format"] <= FORMAT:
            migrate_config(data)
            return data
    except KeyError as error:
        raise UsageError(f"{path} is corrupt: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is corrupt: {error!r}") from None
    raise UsageError(
        f"{path} has format {data['format']}, and this foresail reads up to format {FORMAT}. "
        "Upgrade foresail."
    )
