"""The action space, and its map from normalised actions.

A normalised action is one float32 vector: the continuous coordinates first (bounded ones on the
scale -1 to 1), then the zero-based index of each discrete choice.
"""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from foresail.core.leaves import Leaf

_UNBOUNDED = 1e30  # Environments often write "no bound" as the largest float32.


@dataclasses.dataclass(frozen=True)
class Actions:
    """The action space, and the map from normalised action vectors to it."""

    leaves: tuple[Leaf, ...]

    @cached_property
    def continuous(self) -> int:
        """The number of continuous coordinates."""
        return sum(leaf.size for leaf in self.leaves if leaf.kind == "continuous")

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of options in each discrete choice."""
        discrete = (leaf for leaf in self.leaves if leaf.kind == "categorical")
        return tuple(count for leaf in discrete for count in leaf.choices)

    @property
    def size(self) -> int:
        """The length of a normalised action."""
        return self.continuous + len(self.choices)

    @cached_property
    def mask_size(self) -> int:
        return sum(self.choices)

    def find_empty_masks(self, mask: Any) -> Any:
        """Return whether each mask [..., mask_size] allows no option of some choice."""
        choice_of_option = np.repeat(np.arange(len(self.choices)), self.choices)
        membership = choice_of_option[:, None] == np.arange(len(self.choices))
        return ~(mask @ membership).all(axis=-1)

    @property
    def width(self) -> int:
        """The length of an action with its choices one-hot."""
        return self.continuous + self.mask_size

    @cached_property
    def bounded(self) -> np.ndarray:
        """Which continuous coordinates have both bounds."""
        flags = [_find_bounded(leaf) for leaf in self.leaves if leaf.kind == "continuous"]
        return np.concatenate([np.zeros(0, bool), *flags])

    @cached_property
    def _limits(self) -> np.ndarray:
        return np.append(np.where(self.bounded, 1, np.inf), [np.inf] * len(self.choices)).astype(
            "f4"
        )

    def clip(self, normalized: np.ndarray) -> np.ndarray:
        """Return normalised actions as the environment receives them."""
        return np.minimum(np.maximum(normalized, -self._limits), self._limits)

    @cached_property
    def _maps(self) -> list[tuple[Leaf, slice, np.ndarray, np.ndarray]]:
        maps, starts = [], {"continuous": 0, "categorical": self.continuous}
        for leaf in self.leaves:
            columns = slice(starts[leaf.kind], starts[leaf.kind] + leaf.size)
            starts[leaf.kind] += leaf.size
            if leaf.kind == "categorical":
                maps.append((leaf, columns, leaf.bounds[0], np.ones(leaf.size)))
                continue
            low = np.where(_find_bounded(leaf), leaf.bounds[0], -1.0)
            high = np.where(_find_bounded(leaf), leaf.bounds[1], 1.0)
            # Each integer gets an equally wide interval, the two ends included.
            maps.append((leaf, columns, (high + low) / 2, (high - low + leaf.is_integer) / 2))
        return maps

    def _scale(self, normalized: Any) -> list[Any]:
        """Normalised actions [B, size] as one flat array per leaf, in the environment's units."""
        parts = []
        for leaf, columns, centre, radius in self._maps:
            part = normalized[:, columns]
            if leaf.kind == "categorical":
                parts.append(part + centre if any(leaf.low) else part)
            else:
                xp = normalized.__array_namespace__()
                low, high = leaf.bounds if xp is np else _round_inward(*leaf.bounds)
                values = part * radius + centre
                values = xp.floor(values + 0.5) if leaf.is_integer else values
                parts.append(xp.minimum(xp.maximum(values, low), high))
        return parts

    def unscale(self, action: Any) -> Any:
        """The inverse of `decode`, for JAX or NumPy arrays with a batch axis."""
        parts = {}
        for leaf, columns, centre, radius in self._maps:
            flat = leaf.pick(action).reshape(-1, leaf.size)
            parts[columns.start] = (flat - centre) / np.where(radius > 0, radius, 1.0)
        ordered = [parts[start] for start in sorted(parts)]
        return ordered[0].__array_namespace__().concat(ordered, axis=-1)

    def arrays(self, normalized: Any) -> list[Any]:
        """Normalised actions [B, size] as one array per leaf, with its declared shape and type."""
        # JAX has no 64-bit types by default, and warns when asked for one.
        is_numpy, arrays = isinstance(normalized, np.ndarray), []
        for leaf, part in zip(self.leaves, self._scale(normalized), strict=True):
            dtype = leaf.dtype if is_numpy else "i4" if leaf.is_integer else "f4"
            arrays.append(part.astype(dtype).reshape(-1, *leaf.shape))
        return arrays

    def decode(self, normalized: Any) -> Any:
        """Normalised actions [B, size] as the environment's own batch of actions."""
        return self.nest(self.arrays(normalized))

    def nest(self, arrays: list[Any]) -> Any:
        """One value per leaf, put back in the space's dictionaries and tuples."""
        if not self.leaves[0].path:
            return arrays[0]
        return nest_leaves(list(zip(self.leaves, arrays, strict=True)), 0)


@np.errstate(over="ignore")
def _round_inward(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 bounds that lie inside the float64 ones."""
    low32, high32 = low.astype(np.float32), high.astype(np.float32)
    return (
        np.where(low32 < low, np.nextafter(low32, np.inf), low32),
        np.where(high32 > high, np.nextafter(high32, -np.inf), high32),
    )


def _find_bounded(leaf: Leaf) -> np.ndarray:
    return (leaf.bounds[0] > -_UNBOUNDED) & (leaf.bounds[1] < _UNBOUNDED)


def nest_leaves(items: list[tuple[Leaf, Any]], depth: int) -> Any:
    """Put each leaf's value at its path, without the first `depth` keys."""
    first, value = items[0]
    if len(first.path) == depth:
        return value
    children = {
        key: nest_leaves([item for item in items if item[0].path[depth] == key], depth + 1)
        for key in dict.fromkeys(leaf.path[depth] for leaf, _ in items)
    }
    return tuple(children.values()) if first.in_tuple[depth] else children
