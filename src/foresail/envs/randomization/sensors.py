"""Noise, bias and delay on an observation's values, for NumPy and JAX alike."""

import fnmatch
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from foresail.core.errors import make_unknown_name_error
from foresail.core.timestep import Array
from foresail.envs.randomization.config import NOISE, SENSOR, Parameter, Randomization

type History = dict[str, Any] | None
"""With a delay, each key's latest true values, newest first."""


class Sensors:
    def __init__(
        self, config: Randomization, boxes: Mapping[str, spaces.Box], is_dict: bool
    ) -> None:
        parameters = [
            (i, x) for i, x in enumerate(config.parameters) if x.path[0] in (NOISE, SENSOR)
        ]
        names = {
            key: [f"{key}/{i}" if is_dict else str(i) for i in range(math.prod(box.shape))]
            for key, box in boxes.items()
            if any(x.path[0] == SENSOR for _, x in parameters)
        }
        self._selections: dict[str, dict[str, list[tuple[int, np.ndarray]]]] = {}
        """By key and by field, each parameter's index and the elements that it applies to."""
        for index, parameter in parameters:
            masks = {
                key: _match_elements(parameter, key, names.get(key), box)
                for key, box in boxes.items()
            }
            if not any(mask.any() for mask in masks.values()):
                raise make_unknown_name_error(
                    SENSOR, parameter.path[1], (x for group in names.values() for x in group)
                )
            field = "noise" if parameter.path[0] == NOISE else parameter.path[2]
            for key in (key for key, mask in masks.items() if mask.any()):
                self._selections.setdefault(key, {}).setdefault(field, []).append(
                    (index, masks[key])
                )
        self.spaces = {
            key: spaces.Box(-np.inf, np.inf, box.shape, box.dtype)
            for key, box in boxes.items()
            if key in self._selections
        }
        self._history_length = math.ceil(sum(x.high for _, x in parameters if x.counts_steps)) + 1

    def read(
        self,
        parts: dict[str, Any],
        values: Array,
        sample_noise: Callable[[int, tuple[int, ...]], Array],
        history: History,
    ) -> tuple[dict[str, Any], History]:
        """Return the readings of the true `parts`, and the history, which is `None` at a reset."""
        xp, readings, next_history = values.__array_namespace__(), {}, {}
        for position, (key, space) in enumerate(self.spaces.items()):
            reading = xp.asarray(parts[key])
            amounts = {
                field: sum(values[i] * mask for i, mask in x)
                for field, x in self._selections[key].items()
            }
            if "delay" in amounts:
                earlier = history[key] if history else xp.stack([reading] * self._history_length)
                next_history[key] = queue = xp.concat([reading[None], earlier[:-1]])
                ages = np.arange(len(queue), dtype=np.float32).reshape(-1, *[1] * reading.ndim)
                reading = (xp.maximum(1 - abs(ages - amounts["delay"]), 0) * queue).sum(axis=0)
            if "noise" in amounts:
                reading = reading + amounts["noise"] * sample_noise(position, space.shape)
            reading = reading + amounts["bias"] if "bias" in amounts else reading
            readings[key] = np.asarray(reading, space.dtype) if xp is np else reading
        return readings, next_history or None


def _match_elements(
    parameter: Parameter, key: str, names: list[str] | None, box: spaces.Box
) -> np.ndarray:
    if parameter.path[0] == NOISE or parameter.path[1] == key:
        return np.ones(box.shape, np.float32)
    matches = [fnmatch.fnmatchcase(name, parameter.path[1]) for name in names or ()]
    return np.array(matches, np.float32).reshape(box.shape)
