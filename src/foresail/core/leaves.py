"""The arrays in a Gymnasium space, and how each is interpreted."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from gymnasium import Space, spaces

from foresail.core.errors import UsageError, make_unknown_name_error

MAX_LEAF_SIZE = 2**24
"""The maximum number of values, or of one-hot positions, in one leaf."""

GOAL, ACHIEVED_GOAL = "desired_goal", "achieved_goal"

LeafKind = Literal["continuous", "categorical", "image"]
ImageLayout = Literal["auto", "none", "channels_first", "channels_last"]
type LeafPath = tuple[str | int, ...]

_MAX_INTEGER_CHOICES = 4096  # An integer Box action with more values is always continuous.
_MIN_PHOTO_SIDE = 32  # Smaller images are usually grids of codes or counts.


class DynamicsBox(spaces.Box):
    """The space of the parameters that randomisation adds to an observation."""


class UnsupportedKeysError(UsageError):
    """Parts of the observation space have no fixed array form."""

    def __init__(self, message: str, keys: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.keys = keys


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array in a space. `low` and `high` hold a value per element, or one for all."""

    name: str
    path: LeafPath
    in_tuple: tuple[bool, ...]
    kind: LeafKind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    axes: str = ""
    """For an image, one letter per axis: Frame, Height, Width or Channel."""
    is_standardized: bool = False
    """For an image: scale each channel by running statistics, not by the declared bounds."""
    is_dynamics: bool = False
    """Randomisation added this leaf, so only a critic reads it."""

    def __post_init__(self) -> None:
        if (
            min(self.shape, default=1) < 1
            or self.size > MAX_LEAF_SIZE
            or self.width > MAX_LEAF_SIZE
        ):
            raise UsageError(
                f"{self.name!r} with shape {self.shape} is outside the limit of "
                f"1 to {MAX_LEAF_SIZE:,} values or choices."
            )

    @cached_property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The number of network inputs: a category has one per choice."""
        return int(self._choice_counts.sum()) if self.kind == "categorical" else self.size

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat lower and upper bounds."""
        return np.broadcast_to(self.low, self.size), np.broadcast_to(self.high, self.size)

    @property
    def _choice_counts(self) -> np.ndarray:
        return np.broadcast_to(np.subtract(self.high, self.low) + 1, self.size)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        return tuple(self._choice_counts.astype(int).tolist())

    @cached_property
    def stored_dtype(self) -> type[np.generic]:
        if self.kind == "image" and self.dtype in ("uint8", "bool"):
            return np.uint8
        return np.int32 if self.kind == "categorical" else np.float32

    @property
    def is_fixed(self) -> bool:
        """Whether it is constant within an episode. Memory and world models omit such leaves."""
        return self.is_dynamics or self.is_under((GOAL,))

    @property
    def image_shape(self) -> tuple[int, ...]:
        """Height, width and channels. Stacked frames count as channels."""
        height, width = (self.shape[self.axes.index(axis)] for axis in "HW")
        return height, width, self.size // (height * width)

    def is_under(self, keys: tuple[str, ...]) -> bool:
        """Whether this leaf is one of `keys` or is nested in one."""
        return _is_under(self.name, keys)

    def pick(self, value: Any) -> Any:
        """Return this leaf's part of a nested value."""
        for key in self.path:
            value = value[key]
        return value

    @cached_property
    def description(self) -> str:
        bounds = f" from {list(self.low)} to {list(self.high)}" if len(self.low) <= 8 else ""
        return f"{self.kind} of shape {self.shape}{bounds}"

    def to_json(self) -> dict[str, object]:
        bounds = {
            side: [value if math.isfinite(value) else str(value) for value in getattr(self, side)]
            for side in ("low", "high")
        }
        return dataclasses.asdict(self) | bounds

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = {field.name: data[field.name] for field in dataclasses.fields(cls)}
        fields |= {side: tuple(map(float, data[side])) for side in ("low", "high")}
        fields |= {name: tuple(data[name]) for name in ("path", "in_tuple", "shape")}
        return cls(**fields)


def _is_under(name: str, keys: tuple[str, ...]) -> bool:
    return any(f"{name}/".startswith(f"{key}/") for key in keys)


def _iterate_parts(
    space: Space, path: LeafPath = (), in_tuple: tuple[bool, ...] = ()
) -> Iterator[tuple[Space, LeafPath, tuple[bool, ...]]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield space, path, in_tuple
        return
    is_tuple = isinstance(space, spaces.Tuple)
    for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _iterate_parts(child, (*path, key), (*in_tuple, is_tuple))


def _read_leaves(
    space: Space, role: str, ignore_keys: tuple[str, ...] = ()
) -> Iterator[tuple[Leaf, Space]]:
    """Yield each non-empty array of `space`: a Box as continuous, the others as categorical."""
    parts = {"/".join(map(str, part[1])) or role: part for part in _iterate_parts(space)}
    for key in ignore_keys:
        if not any(_is_under(name, (key,)) for name in parts):
            raise make_unknown_name_error("key in ignore_keys:", key, parts)
    unsupported = {}
    for name, (part, path, in_tuple) in parts.items():
        bounds: tuple[np.typing.ArrayLike, np.typing.ArrayLike]
        if _is_under(name, ignore_keys):
            continue
        if isinstance(part, spaces.Discrete):
            bounds = int(part.start), int(part.start) + int(part.n) - 1
        elif isinstance(part, spaces.MultiDiscrete):
            bounds = part.start, part.start + part.nvec - 1
        elif isinstance(part, spaces.MultiBinary):
            bounds = 0, 1
        elif isinstance(part, spaces.Box):
            bounds = part.low, part.high
        else:
            unsupported[name] = type(part).__name__
            continue
        if math.prod(shape := tuple(part.shape or ())):
            is_numeric = isinstance(part, spaces.Box) or (
                isinstance(part, spaces.MultiBinary) and role == "observation"
            )
            kind: LeafKind = "continuous" if is_numeric else "categorical"
            low, high = map(_compact_bound, bounds)
            yield Leaf(name, path, in_tuple, kind, shape, str(part.dtype), low, high), part
    if unsupported:
        listing = ", ".join(f"{name!r} is {kind}" for name, kind in unsupported.items())
        message = (
            f"In the {role} space, {listing}, which has no fixed array form. Convert it to Box, "
            "Discrete, MultiDiscrete or MultiBinary with a wrapper"
        )
        if role == "action" or len(unsupported) == len(parts):
            raise UsageError(f"{message}.")
        keys = (*ignore_keys, *unsupported)
        raise UnsupportedKeysError(f"{message}, or omit it with ignore_keys={list(keys)}.", keys)


def read_action_leaves(space: Space, rounds_integers: bool) -> Iterator[Leaf]:
    """With `rounds_integers`, an integer Box is continuous, and actions are rounded into it."""
    for leaf, _ in _read_leaves(space, "action"):
        is_small = max(np.subtract(leaf.high, leaf.low)) < _MAX_INTEGER_CHOICES
        is_choice = leaf.is_integer and is_small and not rounds_integers
        yield dataclasses.replace(leaf, kind="categorical") if is_choice else leaf


def read_observation_leaves(
    space: Space, ignore_keys: tuple[str, ...], layout: ImageLayout, example: object
) -> Iterator[Leaf]:
    """`example` is a real observation, or None."""
    for leaf, part in _read_leaves(space, "observation", ignore_keys):
        if isinstance(part, spaces.Box) and (axes := _infer_image_axes(leaf, layout)):
            leaf = dataclasses.replace(leaf, kind="image", axes=axes)
            leaf = dataclasses.replace(leaf, is_standardized=not _spans_bounds(leaf, example))
        yield dataclasses.replace(leaf, is_dynamics=isinstance(part, DynamicsBox))


def _infer_image_axes(leaf: Leaf, layout: ImageLayout) -> str:
    """Return the axes of a Box that is an image, and otherwise an empty string."""
    shape = leaf.shape
    if layout == "none" or not 2 <= len(shape) <= 4:
        return ""
    if len(shape) == 2:
        return "HW" if leaf.dtype == "uint8" and min(shape) >= 16 else ""
    first, middle, last = shape[-3:]
    if layout != "auto":
        is_channels_first = layout == "channels_first"
    elif (first == middle) != (middle == last) and middle >= 5:
        is_channels_first = middle == last  # Two equal sides are the height and the width.
    else:
        is_channels_first = first < last
    axes = "F" * (len(shape) - 3) + ("CHW" if is_channels_first else "HWC")
    # Wider bounds on floats are placeholders around features, which have no spatial structure.
    has_pixel_range = min(leaf.low) >= -1 and max(leaf.high) <= 255
    is_image = has_pixel_range or leaf.is_integer
    sides = (middle, last if is_channels_first else first)
    return axes if layout != "auto" or (is_image and min(sides) >= 5) else ""


def _spans_bounds(leaf: Leaf, example: object) -> bool:
    """Whether an image's values can be trusted to have the scale of its declared bounds."""
    declared_range = max(leaf.high) - min(leaf.low)
    if declared_range > 2 and min(leaf.image_shape[:2]) < _MIN_PHOTO_SIDE:
        return False
    if example is None:
        return declared_range <= 255
    largest = np.abs(np.asarray(leaf.pick(example), float)).max()
    return bool(largest <= 2 * declared_range and (declared_range <= max(4 * largest, 2)))


def _compact_bound(bound: np.typing.ArrayLike) -> tuple[float, ...]:
    values = np.ravel(bound).astype(np.float64)
    return tuple((values[:1] if (values == values[0]).all() else values).tolist())
