"""Finding run directories, and grouping the runs that differ only in their seed."""

import array
import collections
import contextlib
import dataclasses
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from foresail.core.errors import UsageError, escape_control_characters
from foresail.reporting.attachments import CONVERTERS
from foresail.runs.layout import (
    CONFIG,
    SWEEPS,
    iterate_metrics,
    read_delivery,
    read_json,
)
from foresail.runs.migrations import Json

if TYPE_CHECKING:  # A report on directories does not import JAX.
    from foresail.runs.run import Run

type RunSource = str | os.PathLike[str] | Run
type Settings = dict[str, str]
"""Values as text, by name. Nested values have dotted names, such as `env_kwargs.robot.mass`."""

_CORRUPTION_ERRORS = (OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError)
_CREDENTIAL_NAME = re.compile(r"api.?key|(access|private).?key|token|secret|passw|credential", re.I)
# Other defaults follow from these settings, so they describe a difference best.
_PRIMARY_SETTINGS = (
    "preset",
    "memory",
    "hindsight",
    "expansion",
    "randomize",
    "env_kwargs",
    "cost_limit",
    "controller",
    "data",
    "init_from",
)
_MAX_LABEL_LENGTH = 48
_UNKNOWN_ENV = "an environment given in Python"

logger = logging.getLogger("foresail")


class Task(NamedTuple):
    name: str
    origin: str
    """What distinguishes tasks of one name: their source file, or else a digest of the spaces."""


@dataclasses.dataclass
class RunRecord:
    path: Path
    task: Task
    settings: Settings
    """Everything that `run.json` records, apart from the task and the seed."""
    seed: int
    curves: dict[str, np.ndarray]
    """For each metric, [3, n]: the step, its value and the seconds."""
    sweeps: list[Json]
    delivery: dict[str, float]
    """The delivered policy's scores."""
    attachments: dict[str, Json] = dataclasses.field(default_factory=dict)

    @property
    def experiment_directory(self) -> Path:
        path = self.path.resolve()
        return path.parent if path.name.startswith("seed-") else path

    def is_replicate_of(self, other: RunRecord) -> bool:
        """Return whether the two runs are known to differ in the seed alone."""
        # run.json cannot tell Python objects apart, so only the directory layout can pool them.
        is_opaque = self.task.name == _UNKNOWN_ENV or any(
            name.endswith(".python_object") for name in self.settings
        )
        return (
            (self.task, self.settings) == (other.task, other.settings)
            and self.seed != other.seed
            and (not is_opaque or self.experiment_directory == other.experiment_directory)
        )

    def is_copy_of(self, other: RunRecord) -> bool:
        return (
            (self.task, self.settings, self.seed) == (other.task, other.settings, other.seed)
            and self.curves.keys() == other.curves.keys()
            and all(x.tobytes() == other.curves[k].tobytes() for k, x in self.curves.items())
        )


@dataclasses.dataclass
class Group:
    task: Task
    settings: Settings
    runs: list[RunRecord]
    label: str = ""

    def get_curves(self, metric: str) -> list[np.ndarray]:
        return [run.curves[metric] for run in self.runs if metric in run.curves]


def read_groups(sources: Iterable[RunSource]) -> tuple[list[Group], list[str]]:
    """Return the groups of some runs, or of those in or below paths; and notes on skipped items."""
    directories: dict[Path, Path] = {}
    in_memory: dict[Path, Run] = {}
    for source in sources:
        if not isinstance(source, str | os.PathLike) and source.path is None:
            path = Path(f"run {len(in_memory) + 1}")
            directories[path], in_memory[path] = path, source
            continue
        path = Path(source if isinstance(source, str | os.PathLike) else source.path or "")
        if not (files := sorted(path.rglob(CONFIG))):
            raise UsageError(f"{path} holds no run directory.")
        directories |= {file.parent.resolve(): file.parent for file in files}
    groups, notes = list[Group](), list[str]()

    def skip(path: Path, reason: str, detail: str = "") -> None:
        # Only the log has the detail, since an error message can quote the file's contents.
        notes.append(f"Skipped {path}, which is {reason}.")
        logger.warning(escape_control_characters(f"{notes[-1]} {detail}".strip()))

    for directory in directories.values():
        try:
            run = _read_run(directory, in_memory.get(directory))
        except _CORRUPTION_ERRORS as error:
            skip(directory, "unreadable", str(error) if type(error) is UsageError else repr(error))
            continue
        if original := next((x for g in groups for x in g.runs if run.is_copy_of(x)), None):
            skip(directory, f"a copy of {original.path}")
            continue
        for file in sorted(directory.glob(f"{SWEEPS}/*.json")):
            try:
                run.sweeps.append(_read_sweep(file))
            except _CORRUPTION_ERRORS as error:
                skip(file, "corrupt", repr(error))
        for name, convert in CONVERTERS.items():
            try:
                if directory in in_memory and name in in_memory[directory].attachments:
                    run.attachments[name] = convert(in_memory[directory].attachments[name])
                elif directory not in in_memory and (directory / name).is_file():
                    run.attachments[name] = convert(json.loads((directory / name).read_bytes()))
            except _CORRUPTION_ERRORS as error:
                skip(directory / name, "corrupt", repr(error))
        if group := next((g for g in groups if all(map(run.is_replicate_of, g.runs))), None):
            group.runs.append(run)
        else:
            groups.append(Group(run.task, run.settings, [run]))
    _assign_labels(groups)
    return groups, notes


def _read_run(directory: Path, run: Run | None) -> RunRecord:
    """`run` is one that has no directory."""
    data = run.run_config.to_json() if run else read_json(directory)
    options, agent, identity = dict(data["options"]), data["agent"], data["env_identity"]
    seed = int(options.pop("seed"))
    layout = {name: x for name, x in data["spaces"].items() if name not in options}
    spaces = f"{zlib.crc32(_format_value(layout).encode(errors='replace')):08x}"
    if identity:
        task = Task(str(identity["name"]), str(identity["file"]))
    else:
        task = Task(str(data["env"]), "") if data["env"] else Task(_UNKNOWN_ENV, spaces)
    settings = flatten_settings(
        {"agent": agent if isinstance(agent, str) else agent["python_object"]}
        | data["settings"]
        | options
        | {"steps": int(options["steps"]), "spaces": spaces}
        | {
            name: data[name]
            for name in ("preprocessing", "env_module", "versions", "setting_changes")
        }
    )
    columns: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    for row in map(dict, run.metrics) if run else iterate_metrics(directory):
        step, seconds = row.pop("step"), row.pop("seconds")
        if not options["steps"]:
            step = row["updates"]
        elif not step:  # Of an offline phase, only the evaluation at its end has a place.
            row = {name: value for name, value in row.items() if name.startswith("eval_")}
        for name, value in row.items():
            if isinstance(value, int | float):
                columns[name].extend((step, value, seconds))
    curves = {name: np.frombuffer(column).reshape(-1, 3).T for name, column in columns.items()}
    scores = {}
    with contextlib.suppress(UsageError):  # The curves need no policy file.
        delivery = (run.delivery if run else read_delivery(directory)) or {}
        scores = {name: float(x) for name, x in delivery.items() if name != "policy"}
    return RunRecord(directory, task, settings, seed, curves, [], scores)


def _read_sweep(path: Path) -> Json:
    """Return the fields that a report plots, converted so that a wrong type raises here."""
    data = json.loads(path.read_bytes())
    names = {"value", "mean_return"} | ({"success_rate"} & data["points"][0].keys())
    return {
        "parameter": str(data["parameter"]),
        "mode": str(data["mode"]),
        "log": bool(data["log"]),
        "range": data["range"] and [float(data["range"][i]) for i in range(2)],
        "options": dict(data.get("options") or {}),
        "points": [{name: float(point[name]) for name in names} for point in data["points"]],
    }


def flatten_settings(values: Json) -> Settings:
    """Give each nested value a name of its own, so that equal ones are never displayed."""

    def flatten(name: str, value: object) -> Iterator[tuple[str, str]]:
        if isinstance(value, list) and "." in name:
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for key, item in value.items():
                yield from flatten(f"{name}.{key}", item)
        elif value is not None or "." in name:
            yield name, _format_value(value)

    return dict(item for name, value in values.items() for item in flatten(name, value))


def _format_value(value: object) -> str:
    return value if type(value) is str else json.dumps(value, sort_keys=True, ensure_ascii=False)


def display_setting(settings: Settings, name: str) -> str:
    """Return the value of `name` for a page that may be shared."""
    if name not in settings:
        return "none"
    return "(hidden)" if _CREDENTIAL_NAME.search(name) else settings[name]


def find_differing_settings(all_settings: Sequence[Settings]) -> list[str]:
    """Return the names whose values differ. One that an agent lacks is no difference."""
    names = dict.fromkeys(name for settings in all_settings for name in settings)

    def differs(name: str) -> bool:
        owners = {x.get("agent") for x in all_settings if name in x}
        compared = [x for x in all_settings if "." in name or x.get("agent") in owners]
        return len({settings.get(name) for settings in compared}) > 1

    return list(filter(differs, names))


def describe_differences(settings: Settings, all_settings: Sequence[Settings]) -> list[str]:
    """Return a few `name=value` terms that distinguish `settings` from the others."""
    terms, names = [], find_differing_settings(all_settings)
    for name in sorted(names, key=lambda name: name.partition(".")[0] not in _PRIMARY_SETTINGS):
        matching = [other for other in all_settings if other.get(name) == settings.get(name)]
        if len(matching) < len(all_settings):
            terms.append(f"{name.removeprefix('env_kwargs.')}={display_setting(settings, name)}")
            all_settings = matching
    return terms


def _assign_labels(groups: list[Group]) -> None:
    """Label each group with its agent, and its differences from that agent's others on the task."""
    for group in groups:
        agent = group.settings["agent"]
        peers = [x.settings for x in groups if (x.task, x.settings["agent"]) == (group.task, agent)]
        group.label = " ".join([agent, *describe_differences(group.settings, peers)])
    label_counts = collections.Counter((group.task, group.label) for group in groups)
    for group in groups:
        if len(group.label) > _MAX_LABEL_LENGTH or label_counts[group.task, group.label] > 1:
            group.label = f"{group.settings['agent']} ({group.runs[0].experiment_directory.name})"
