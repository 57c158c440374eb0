"""The TOML file that lists the randomised parameters and their ranges."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.settings import PositiveInt, Rate, Settings, read_toml

MUJOCO_FIELDS = {
    "body": ("mass", "push", "center_of_mass_x", "center_of_mass_y", "center_of_mass_z"),
    "geom": ("friction",),
    "joint": ("damping", "armature", "frictionloss"),
    "actuator": ("gain", "torque_limit"),
}
LATENCY, NOISE, SENSOR = "latency", "observation_noise", "sensor"
_FIELDS = MUJOCO_FIELDS | {SENSOR: ("noise", "bias", "delay")}
_REQUIRED_MODES = dict.fromkeys(
    (LATENCY, NOISE, "push", "noise", "delay"), "value"
) | dict.fromkeys(("bias", *MUJOCO_FIELDS["body"][2:]), "offset")
MAX_LATENCY = 100
_KINDS = (*_FIELDS, "gravity", "attribute", LATENCY, NOISE)

type Table = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParameterTable(Settings):
    """The keys of one parameter's table."""

    scale: tuple[float, float] | None = None
    offset: tuple[float, float] | None = None
    value: tuple[float, float] | None = None
    log: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adaptation(Settings):
    """Automatic domain randomisation (OpenAI 2019, arXiv 1910.07113): the table `[adapt]`."""

    widen_above: float
    narrow_below: float
    score: Literal["success", "return"] = "success"
    episodes: PositiveInt = 20
    step: Rate = 0.1


@dataclasses.dataclass(frozen=True)
class Parameter:
    path: tuple[str, ...]
    mode: str
    low: float
    high: float
    log: bool
    is_recorded: bool = False
    """It belongs to an existing run, which has to stay usable even if it has no effect."""

    def reject_without_effect(self, reason: str) -> None:
        if not self.is_recorded:
            raise UsageError(f"{self.name} cannot affect the trajectory: {reason}")

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_effect(self) -> bool:
        """Whether it acts on actions or observations, and sets nothing in the environment."""
        return self.path[0] in (LATENCY, NOISE, SENSOR)

    @property
    def counts_steps(self) -> bool:
        return self.is_effect and self.path[-1] in (LATENCY, "delay")

    @property
    def is_signed(self) -> bool:
        """Whether a negative sample is valid."""
        return self.mode == "offset" or (
            self.mode == "value" and self.path[0] in ("attribute", "gravity")
        )

    def apply[T: (np.ndarray, jax.Array)](self, nominal: T, sample: float | T) -> T:
        """Return the value that `sample` gives to a quantity. An integer is rounded."""
        if self.mode == "scale":
            value = nominal * sample
        else:
            value = (nominal if self.mode == "offset" else 0 * nominal) + sample
        if nominal.dtype.kind == "f":
            return value
        # Limited to the integers that float32 holds, so that the cast cannot overflow.
        limits = np.iinfo(nominal.dtype)
        upper = float(limits.max - (limits.max >> 24))
        return value.round().clip(float(limits.min), upper).astype(nominal.dtype)

    def require_nonzero(self, nominal: np.ndarray) -> None:
        if self.mode == "scale" and not nominal.any():
            raise UsageError(f"{self.name} is zero, so scale has no effect. Use offset or value.")


@dataclasses.dataclass(frozen=True)
class Randomization:
    parameters: tuple[Parameter, ...]
    adaptation: Adaptation | None

    @classmethod
    def of(cls, source: str | os.PathLike[str] | Table | Self) -> Self:
        """Read a TOML file, or its tables."""
        if isinstance(source, cls):
            return source
        is_file = isinstance(source, str | os.PathLike)
        tables = dict(read_toml(source) if is_file else source)  # type: ignore[arg-type]
        try:
            adapt = tables.pop("adapt", None)
            if adapt is not None and not (
                isinstance(adapt, Mapping) and {"widen_above", "narrow_below"} <= adapt.keys()
            ):
                raise UsageError("[adapt] needs the scores widen_above and narrow_below.")
            parameters = tuple(_parse_tables(tables, ()))
            if not parameters:
                raise UsageError("there is nothing to randomise.")
            return cls(parameters, Adaptation(**adapt) if adapt else None)
        except UsageError as error:
            raise UsageError(f"{source if is_file else 'randomize'}: {error}") from None

    def find_index(self, kind: str) -> int | None:
        return next((i for i, p in enumerate(self.parameters) if p.path == (kind,)), None)

    def find_parameter(self, name: str) -> Parameter:
        """Return the parameter called `name`, or the only one whose name ends in it."""
        matches = [p for p in self.parameters if p.name == name]
        matches = matches or [p for p in self.parameters if p.name.endswith(f".{name}")]
        if len(matches) != 1:
            names = (p.name for p in self.parameters)
            raise make_unknown_name_error("randomised parameter", name, names)
        return matches[0]

    def with_constant(self, parameter: Parameter, value: float) -> Randomization:
        constant = dataclasses.replace(parameter, low=value, high=value, log=False)
        parameters = tuple(constant if p == parameter else p for p in self.parameters)
        return Randomization(parameters, None)


def _parse_tables(table: Table, path: tuple[str, ...]) -> Iterator[Parameter]:
    if path and not any(isinstance(value, Mapping) for value in table.values()):
        yield _parse_parameter(table, path)
        return
    for key in sorted(table):
        if not path and key not in _KINDS:
            raise make_unknown_name_error("table", key, (*_KINDS, "adapt"))
        if not isinstance(table[key], Mapping):
            name = ".".join((*path, key))
            raise UsageError(f"{name} must be a table, such as {{scale = [0.5, 2]}}.")
        yield from _parse_tables(table[key], (*path, key))


def _parse_parameter(table: Table, path: tuple[str, ...]) -> Parameter:
    name, kind = ".".join(path), path[0]
    if kind in _FIELDS:
        if len(path) != 3:
            raise UsageError(f"write [{name}] as [{kind}.NAME.{_FIELDS[kind][0]}].")
        if path[2] not in _FIELDS[kind]:
            raise make_unknown_name_error(f"field of a {kind}", path[2], _FIELDS[kind])
    elif (kind == "attribute") != (len(path) > 1):
        raise UsageError(f"write [{name}] as [{kind}{'.NAME' * (kind == 'attribute')}].")
    try:
        keys = ParameterTable(**table)
    except UsageError as error:
        raise UsageError(f"[{name}]: {error}") from None
    ranges = {mode: x for mode in ("scale", "offset", "value") if (x := getattr(keys, mode))}
    required = None if kind == "attribute" else _REQUIRED_MODES.get(path[-1])
    if len(ranges) != 1 or required not in (None, *ranges):
        modes = required or "one of scale, offset and value"
        raise UsageError(f"[{name}] needs {modes}, as [low, high].")
    ((mode, (low, high)),) = ranges.items()
    parameter = Parameter(path, mode, low, high, keys.log)
    if low > high or (keys.log and low <= 0) or (low < 0 and not parameter.is_signed):
        lower_limit = "0 < " if keys.log else "" if parameter.is_signed else "0 ≤ "
        raise UsageError(f"[{name}] needs {lower_limit}low ≤ high; got [{low}, {high}].")
    if parameter.counts_steps and high > MAX_LATENCY:
        raise UsageError(f"[{name}] counts steps, and the limit is {MAX_LATENCY}.")
    return parameter
