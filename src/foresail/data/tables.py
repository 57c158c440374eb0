"""CSV and Parquet files as people save them, with errors that name the row and the column."""

import csv
import itertools
from collections.abc import Collection
from pathlib import Path

import numpy as np
import polars as pl

from foresail.core.errors import UsageError, make_unknown_name_error

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 100
_ROW_NUMBER = "\0row"
_DATE_FORMATS: tuple[str, ...] = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
)
_DATE_FORMATS += (
    "%d-%b-%Y",
    "%d %b %Y",
    "%b %d, %Y",
    "%d.%m.%y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d-%b-%y",
)
_TIME_FORMATS = (
    " %H:%M:%S%.f",
    " %H:%M",
    " %I:%M:%S%.f %p",
    " %I:%M %p",
    "T%H:%M:%S%.f",
    "T%H:%M",
    "",
)
_ZONE_FORMATS = ("", "%#z", " %#z")


class Table:
    """The non-empty rows of a file. The cells of a CSV file are text until they are read."""

    def __init__(self, path: Path, expected_names: Collection[str]) -> None:
        """The header is the row that has most of `expected_names`."""
        self.path, self._separator, first_row = path, ",", 1
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                frame = pl.scan_parquet(path, glob=False)
            else:
                title_rows, self._separator, header = _find_header(path, expected_names)
                self._require_unique(header, expected_names)
                frame = pl.scan_csv(
                    path,
                    separator=self._separator,
                    skip_lines=title_rows,
                    infer_schema=False,
                    glob=False,
                )
                frame = frame.select(pl.all().str.strip_chars().replace("", None))
                first_row = title_rows + 2
            names = frame.collect_schema().names()
        except UnicodeDecodeError:
            raise UsageError(
                f"{path} is not UTF-8 text. Save it as CSV UTF-8, or Parquet."
            ) from None
        except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
            raise UsageError(f"Cannot read {path}: {error}") from None
        self._names = {name.strip(): name for name in names}
        is_filled = pl.any_horizontal(pl.exclude(_ROW_NUMBER).is_not_null())
        self._frame = frame.with_row_index(_ROW_NUMBER, first_row).filter(is_filled)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    def _require_unique(self, header: list[str], names: Collection[str]) -> None:
        if repeated := [name for name in names if header.count(name) > 1]:
            raise UsageError(f"{self.path} has several columns named {repeated[0]!r}.")

    def select_column(self, name: str) -> pl.Expr:
        if name.strip() not in self._names:
            raise UsageError(f"{self.path}: {make_unknown_name_error('column', name, self._names)}")
        return pl.col(self._names[name.strip()]).alias(name)

    def select_numbers(self, name: str) -> pl.Expr:
        """Return the column as floats, which are null where a cell is empty or no number."""
        column = self.select_column(name)
        if self._frame.collect_schema()[self._names[name.strip()]] == pl.String:
            column = column.str.to_lowercase().replace({"true": "1", "false": "0"})
            column = (
                column.str.replace(",", ".", literal=True) if self._separator != "," else column
            )
        return column.cast(pl.Float64, strict=False)

    def collect(self, *columns: pl.Expr) -> pl.DataFrame:
        try:
            return self._frame.select(*columns).collect(engine="streaming")
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"Cannot read {self.path}: {str(error).splitlines()[0]}") from None

    def require_one_decimal_mark(self, names: Collection[str]) -> None:
        """With both marks in use, one may separate thousands."""
        if self._separator == "," or not names:
            return
        cells = [self.select_column(name) for name in names]
        uses = (
            pl.any_horizontal(x.str.contains(mark, literal=True) for x in cells) for mark in ".,"
        )
        if all(self.collect(*(x.any().alias(str(i)) for i, x in enumerate(uses))).row(0)):
            raise UsageError(
                f"{self.path} has both '.' and ',' in its numbers, so the decimal mark is "
                "ambiguous. Save it with one decimal mark and no thousands separator."
            )

    def make_cell_error(self, index: int, name: str, expectation: str) -> UsageError:
        """`index` counts the non-empty rows."""
        row = self._frame.slice(index, 1).select(_ROW_NUMBER, self.select_column(name))
        number, value = row.collect().row(0)
        found = "is empty" if value is None else f"holds {value!r}"
        return UsageError(f"{self.path}, row {number}, column {name!r} {found}, not {expectation}.")

    def read_times(self, name: str) -> list[np.ndarray]:
        """Return the column as seconds, or as its own numbers, in each spelling that fits it."""
        cells = self.collect(self.select_column(name)).to_series()
        if cells.dtype != pl.String:
            candidates = [cells.to_physical().cast(pl.Float64, strict=False)]
        else:
            formats = map("".join, itertools.product(_DATE_FORMATS, _TIME_FORMATS, _ZONE_FORMATS))
            first = cells.head(1).str.replace("Z$", "+00")
            fitting = [x for x in formats if _parse_times(first, x).null_count() == 0]
            cells = cells.str.replace("Z$", "+00")
            candidates = [_parse_times(cells, x) for x in fitting]
            candidates = candidates or [self.collect(self.select_numbers(name)).to_series()]
        if complete := [x.to_numpy() for x in candidates if not x.null_count()]:
            return complete
        index = max(x.is_null().arg_max() or 0 for x in candidates)
        raise self.make_cell_error(index, name, "a time in a known and consistent spelling")


def _parse_times(cells: pl.Series, time_format: str) -> pl.Series:
    times = cells.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    is_plausible = times.dt.year() >= 1900  # %Y also accepts two digits.
    return times.dt.epoch("us").set(~is_plausible.fill_null(False), None) / 1e6


def _find_header(path: Path, names: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, the separator, and the header's cells."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _MAX_TITLE_ROWS))
        if file.newlines == "\r":
            raise UsageError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
    candidates = [
        (index, separator, [x.strip() for x in next(csv.reader([line], delimiter=separator), [])])
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    if not candidates:
        raise UsageError(f"{path} is empty.")
    expected = {name.strip() for name in names}
    return max(candidates, key=lambda x: (len(expected.intersection(x[2])), len(x[2])))
