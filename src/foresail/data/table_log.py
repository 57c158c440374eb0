"""A table as a log: its numbers, its reward, and where its episodes end."""

from pathlib import Path

import numpy as np
import polars as pl

from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.data.columns import Columns
from foresail.data.log import Log, find_invalid_cell
from foresail.data.tables import Table

_GAP_FACTOR = 1.5  # Of the median interval between rows.


def read_table_log(path: Path, columns: Columns | None, spec: Spec) -> Log:
    """Without `columns`, the table must be one that `record` wrote."""
    expected = (*columns.observation, *columns.action) if columns else ("observation_0", "action_0")
    table = Table(path, expected)
    if columns is None and not set(expected) <= set(table.names):
        raise UsageError(
            f"{path} was not written by foresail record. Name its columns with columns."
        )
    columns = columns or Columns.of_recording(table.names)
    _require_sizes(path, columns, spec)
    formula = _parse_reward(columns)
    terms = formula.meta.root_names()
    optional = [x for x in (columns.terminated, columns.cost, columns.duration) if x]
    names = list(
        dict.fromkeys(
            [*columns.observation, *columns.action, *terms, *optional, *columns.action_mask]
        )
    )
    table.require_one_decimal_mark(names)
    numbers = table.collect(*map(table.select_numbers, names))
    if len(numbers) < 2:
        raise UsageError(f"{path} has {len(numbers)} row(s), and a transition needs two.")

    def get_column(name: str | None, default: float) -> np.ndarray:
        return numbers[name].to_numpy() if name else np.full(len(numbers), default, np.float32)

    def get_columns(names: tuple[str, ...]) -> np.ndarray:
        return (
            numbers.select(pl.col(x).alias(str(i)) for i, x in enumerate(names))
            .cast(pl.Float32)
            .to_numpy(writable=True)
        )

    terminated = get_column(columns.terminated, 0) > 0
    is_last, order = _find_episode_ends(table, columns, terminated)
    observation, action = get_columns(columns.observation), get_columns(columns.action)
    action[is_last] = np.concatenate([leaf.bounds[0] for leaf in spec.actions.leaves])
    for values, cell_names, leaves in [
        (observation, columns.observation, spec.observations),
        (action, columns.action, spec.actions.leaves),
    ]:
        if invalid := find_invalid_cell(values, leaves, values is action):
            raise table.make_cell_error(invalid[0], cell_names[invalid[1]], invalid[2])
    for name in filter(None, [*terms, columns.cost, columns.duration, *columns.action_mask]):
        if (is_invalid := ~np.isfinite(numbers[name].to_numpy()) & ~is_last).any():
            raise table.make_cell_error(int(is_invalid.argmax()), name, "a finite number")
    try:
        reward = numbers.with_columns(formula.cast(pl.Float32).alias("\0"))["\0"].to_numpy()
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"reward_expression fails: {str(error).splitlines()[0]}") from None
    if (is_invalid := ~np.isfinite(reward) & ~is_last).any():
        name = (*terms, *columns.action)[0]
        raise table.make_cell_error(
            int(is_invalid.argmax()), name, "one that gives a finite reward"
        )
    mask = np.ones((len(numbers), spec.actions.mask_size), bool)
    mask = get_columns(columns.action_mask) != 0 if columns.action_mask else mask
    outcomes = get_column(columns.cost, 0), get_column(columns.duration, 1)
    return Log(
        *(x[order] for x in (observation, action, reward, is_last, terminated, *outcomes, mask))
    )


def _require_sizes(path: Path, columns: Columns, spec: Spec) -> None:
    sizes = {
        "observation": sum(leaf.size for leaf in spec.observations),
        "action": spec.actions.size,
        "action_mask": spec.actions.mask_size if columns.action_mask else 0,
    }
    for key, size in sizes.items():
        if (count := len(getattr(columns, key))) != size:
            raise UsageError(
                f"{path} has {count} {key} column(s), but its space has {size} value(s)."
            )


def _parse_reward(columns: Columns) -> pl.Expr:
    if columns.reward:
        return pl.col(columns.reward)
    if not columns.reward_expression:
        raise UsageError("columns needs reward or reward_expression.")
    try:
        return pl.sql_expr(columns.reward_expression)
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"reward_expression is not an SQL expression: {error}") from None


def _find_episode_ends(
    table: Table, columns: Columns, terminated: np.ndarray
) -> tuple[np.ndarray, slice]:
    """Return which rows end an episode, and the slice that puts the rows in time order."""
    is_break, order = np.zeros(len(terminated) - 1, bool), np.s_[:]
    if columns.time:
        readings = list(map(_find_gaps, table.read_times(columns.time)))
        if any(not np.array_equal(x[0], readings[0][0]) for x in readings):
            raise UsageError(
                f"{table.path}: the dates in {columns.time!r} can be read with the day or the "
                "month first, which gives different gaps. Write them as 2026-01-31."
            )
        is_break, order = readings[0]
    if columns.episode:
        labels = table.collect(table.select_column(columns.episode)).to_series()
        if labels.null_count():
            raise table.make_cell_error(labels.is_null().arg_max() or 0, columns.episode, "a label")
        is_break = is_break | (labels[1:] != labels[:-1]).to_numpy()
    is_last = np.append(is_break[order], True)[order] | terminated
    if is_last.all():
        raise UsageError(f"{table.path} has no two consecutive rows of one episode.")
    return is_last, order


def _find_gaps(times: np.ndarray) -> tuple[np.ndarray, slice]:
    """A time that repeats or steps back, as when clocks change, is a gap too."""
    intervals = np.diff(times)
    period = np.median(intervals)
    ratios = intervals / (period or np.inf)
    return (ratios <= 0) | (ratios > _GAP_FACTOR), np.s_[:: -1 if period < 0 else 1]
