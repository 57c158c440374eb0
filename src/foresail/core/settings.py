"""Validated settings: one definition serves Python, the command line and TOML files."""

import dataclasses
import functools
import math
import numbers
import os
import sys
import tomllib
import types
import typing
from abc import ABCMeta
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from foresail.core.errors import UsageError, make_unknown_name_error


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may take; both bounds are included, unless `is_low_exclusive`."""

    low: float
    high: float = math.inf
    is_low_exclusive: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.is_low_exclusive and value == self.low)

    def __str__(self) -> str:
        low = f"above {self.low:,}" if self.is_low_exclusive else f"at least {self.low:,}"
        return low if self.high == math.inf else f"{low} and at most {self.high:,}"


Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, 1, is_low_exclusive=True)]
PositiveFloat = Annotated[float, Range(0, is_low_exclusive=True)]
NonNegativeFloat = Annotated[float, Range(0)]
PositiveInt = Annotated[int, Range(1, 10**9)]
NonNegativeInt = Annotated[int, Range(0, 10**9)]
Size = Annotated[int, Range(1, 2**16)]
SmallPositiveInt = Annotated[int, Range(1, 64)]
Widths = tuple[Size, ...]

_SUFFIXES = {"k": 10**3, "m": 10**6}


def parse_count(text: str) -> int:
    """Read an integer written as `1000`, `1_000_000`, `1e6`, `200k` or `1.5M`."""
    digits = text.strip().lower()
    factor = _SUFFIXES.get(digits[-1:], 1)
    try:
        value = Decimal(digits[:-1] if factor > 1 else digits)
        if value.is_finite() and value.adjusted() < 30 and (value * factor) % 1 == 0:
            return int(value * factor)
    except InvalidOperation:
        pass
    raise UsageError(f"{text!r} is not an integer such as 5000, 1e6 or 200k.")


def validate_value(name: str, value: object, kind: object) -> Any:
    """Return `value` in the canonical form of the annotation `kind`, or raise `UsageError`."""
    try:
        return _convert_value(value, kind)
    except TypeError, ValueError, OverflowError:
        raise UsageError(f"{name} must be {_describe_type(kind)}; got {value!r}.") from None


def _convert_value(value: Any, kind: Any) -> object:
    if isinstance(kind, typing.TypeAliasType):
        return _convert_value(value, kind.__value__)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = _convert_value(value, parts[0])
        if value in parts[1]:
            return value
    elif origin in (typing.Union, types.UnionType):
        for part in parts:
            try:
                return _convert_value(value, part)
            except TypeError, ValueError:
                continue
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        kinds = parts[:1] * len(items) if parts[-1] is ... else parts
        return tuple(_convert_value(item, part) for item, part in zip(items, kinds, strict=True))
    elif kind is int and isinstance(value, str):
        return parse_count(value)
    elif kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and math.isfinite(value) and (kind is float or int(value) == value):
            return kind(value)
    elif kind is Any or isinstance(value, origin or kind):
        return value
    raise ValueError


def _describe_type(kind: Any) -> str:
    if isinstance(kind, typing.TypeAliasType):
        return _describe_type(kind.__value__)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return f"{_describe_type(parts[0])}, {parts[1]}"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe_type(part) for part in parts if part is not types.NoneType)
    if origin is Literal:
        return "one of " * (len(parts) > 1) + ", ".join(map(str, parts))
    if origin is tuple:
        count = "" if parts[-1] is ... else f" {len(parts)}"
        return f"a list of{count} values (each {_describe_type(parts[0])})"
    descriptions: dict[object, str] = {
        int: "an integer",
        float: "a number",
        bool: "true or false",
        str: "text",
    }
    return (descriptions | {dict: "a table", Callable: "a function"}).get(
        origin or kind
    ) or f"a {kind.__name__}"


class _SettingsType(ABCMeta):
    """Rejects unknown keywords by name, and applies a preset's values beneath the given ones."""

    def __call__(cls: Any, *arguments: object, **given: Any) -> Any:
        if arguments:
            raise UsageError(
                f"{cls.__name__} takes only keywords. The network follows from the spaces, and the "
                "environment goes to foresail.train(agent, env, steps)."
            )
        for name in given.keys() - cls.get_field_types().keys():
            raise make_unknown_name_error(f"{cls.__name__} option", name, cls.get_field_types())
        preset = given.get("preset")
        if preset is not None and preset not in list(cls.presets):
            raise make_unknown_name_error("preset", preset, cls.presets)
        caller = sys._getframe(1)
        if caller.f_globals is vars(dataclasses):
            # `dataclasses.replace` passes every field, and has no hook that tells which changed.
            original = next(x for x in caller.f_locals.values() if isinstance(x, cls))
        else:
            original = None
        if original is not None and preset != getattr(original, "preset", None):
            defaults = cls(preset=original.preset).values()
            given = {k: x for k, x in given.items() if x is not defaults[k] and x != defaults[k]}
        return ABCMeta.__call__(cls, **{**cls.presets.get(preset, {}), **given})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(metaclass=_SettingsType):
    """A frozen dataclass whose fields are checked against their annotations."""

    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {}

    def __post_init__(self) -> None:
        for name, kind in self.get_field_types().items():
            object.__setattr__(self, name, validate_value(name, getattr(self, name), kind))

    @classmethod
    @functools.cache
    def get_field_types(cls) -> dict[str, object]:
        """Each field's annotation, by name."""
        hints = typing.get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}

    def values(self) -> dict[str, Any]:
        """Each field's value, by name."""
        return {name: getattr(self, name) for name in self.get_field_types()}

    def with_defaults(self, **defaults: object) -> Self:
        """Return a copy in which the fields that were left at `None` take these values."""
        missing: dict = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return dataclasses.replace(self, **missing)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The tables of a TOML file."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as a UTF-8 TOML file: {error}") from None
