"""The files of `data`, as one log."""

from collections.abc import Iterable
from pathlib import Path

from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.data.columns import Columns
from foresail.data.log import Log
from foresail.data.minari_log import read_minari_log
from foresail.data.table_log import read_table_log


def read_logs(paths: Iterable[str], columns: Columns | None, spec: Spec) -> Log:
    """Read CSV and Parquet files and Minari directories. No episode spans two of them."""
    logs = []
    for path in map(Path, paths):
        if not path.exists():
            raise UsageError(f"There is no file or directory {path}.")
        is_minari = path.is_dir()
        logs.append(
            read_minari_log(path, spec) if is_minari else read_table_log(path, columns, spec)
        )
    return Log.concatenate(logs)
