"""The observations and actions of one episode, for a report to draw."""

from collections.abc import Iterable

import numpy as np

from foresail.core.leaves import Leaf
from foresail.core.spaces import Spec
from foresail.core.timestep import TimeStep

_MAX_SERIES, _MAX_LENGTH = 12, 2000

type Series = dict[str, list[float]]


class EpisodeTrace:
    """The start of the first environment's episode, without images."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._leaves = [leaf for leaf in spec.observations if leaf.kind != "image"]
        self._steps: list[list[np.ndarray]] = []

    def add(self, timestep: TimeStep, action: np.ndarray) -> None:
        if len(self._steps) < _MAX_LENGTH:
            parts = [np.array(timestep.observation[leaf.name][0]) for leaf in self._leaves]
            self._steps.append([action[0].copy(), *parts])

    def get_arrays(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the normalised actions [T, size], and the observations they were taken on."""
        action, *leaves = map(np.stack, zip(*self._steps, strict=True))
        return action, {leaf.name: x for leaf, x in zip(self._leaves, leaves, strict=True)}

    def to_series(self) -> Series:
        """Return values by name, in the environment's own units. `step` counts its steps."""
        (action, observation), actions = self.get_arrays(), self.spec.actions
        series = {"step": [i * float(self.spec.action_repeat) for i in range(len(action))]}
        series |= name_series(zip(actions.leaves, actions.arrays(action), strict=True))
        return series | name_series(
            (x, observation[x.name]) for x in self._leaves if not x.is_dynamics
        )


def name_series(parts: Iterable[tuple[Leaf, np.typing.ArrayLike]]) -> Series:
    """Return the first few elements of the leaves' values [T, ...]."""
    columns = [
        (f"{leaf.name}[{i}]", column)
        for leaf, values in parts
        for i, column in enumerate(np.reshape(values, (-1, leaf.size)).T[:_MAX_SERIES])
    ]
    return {name: column.astype(float).tolist() for name, column in columns[:_MAX_SERIES]}
