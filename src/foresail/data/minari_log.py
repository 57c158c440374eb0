"""A Minari dataset as a log. Its files are read as data, because Minari's loader can run code."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from foresail.core.errors import UsageError
from foresail.core.extras import import_extra
from foresail.core.leaves import Leaf
from foresail.core.spaces import Spec
from foresail.data.log import Log, find_invalid_cell


def read_minari_log(directory: Path, spec: Spec) -> Log:
    directory = directory / "data" if (directory / "data").is_dir() else directory
    try:
        logs = [_convert_episode(*x, spec) for x in _iterate_episodes(directory)]
    except UsageError:
        raise
    except (OSError, LookupError, TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"{directory} does not fit the environment's spaces: {error!r}") from None
    if not logs:
        raise UsageError(f"{directory} is a directory, but holds no episodes of a Minari dataset.")
    return Log.concatenate(logs)


def _iterate_episodes(directory: Path) -> Iterator[tuple[str, Any]]:
    """Yield each episode's name and its arrays, which are nested as its spaces are."""
    if (path := directory / "main_data.hdf5").is_file():
        with import_extra("h5py", "minari").File(path) as file:
            for name in sorted(file, key=lambda name: (len(name), name)):
                yield f"{path}, {name}", file[name]
        return
    paths = [*directory.glob("*/part-0.arrow"), *directory.glob("*/part-0.parquet")]
    for path in sorted(paths, key=lambda path: (len(str(path)), path)):
        yield str(path), (pl.read_ipc if path.suffix == ".arrow" else pl.read_parquet)(path)


def _flatten_leaves(values: Any, leaves: Sequence[Leaf], row_count: int) -> np.ndarray:
    parts = []
    for leaf in leaves:
        part = values
        for key, is_index in zip(leaf.path, leaf.in_tuple, strict=True):
            if isinstance(part, pl.Series):
                part = part.struct.field(str(key))
            else:
                part = part[f"_index_{key}" if is_index else key]
        parts.append(np.asarray(part[:row_count]).astype("f4").reshape(row_count, leaf.size))
    return np.concatenate(parts, axis=1)


def _convert_episode(name: str, episode: Any, spec: Spec) -> Log:
    # An Arrow table pads the columns of its steps to the length of its observations.
    count = len(episode["rewards"]) - isinstance(episode, pl.DataFrame)
    observation = _flatten_leaves(episode["observations"], spec.observations, count + 1)
    action = _flatten_leaves(episode["actions"], spec.actions.leaves, count)
    reward = np.asarray(episode["rewards"][:count], np.float32).reshape(count)
    for key, values, leaves in [
        ("observations", observation, spec.observations),
        ("actions", action, spec.actions.leaves),
    ]:
        if invalid := find_invalid_cell(values, leaves, values is action):
            row, column, expectation = invalid
            raise UsageError(f"{name}: {key}[{row}, {column}] is not {expectation}.")
    if not np.isfinite(reward).all():
        raise UsageError(f"{name}: rewards[{np.isfinite(reward).argmin()}] is not finite.")
    is_last, ones = np.arange(count + 1) == count, np.ones(count + 1, np.float32)
    return Log(
        observation,
        np.concatenate([action, action[-1:]]),
        np.append(reward, np.float32(0)),
        is_last,
        is_last & bool(episode["terminations"][count - 1]),
        0 * ones,
        ones,
        np.ones((count + 1, spec.actions.mask_size), bool),
    )
