"""The effects of randomisation on actions and observations, for NumPy and JAX alike."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium import Space, spaces

from foresail.core.errors import UsageError
from foresail.core.leaves import ACHIEVED_GOAL, GOAL, DynamicsBox
from foresail.core.spaces import MASK_KEYS
from foresail.core.timestep import Array
from foresail.envs.randomization.config import LATENCY, NOISE, SENSOR, Randomization
from foresail.envs.randomization.sensors import History, Sensors

_EXACT_KEYS = (GOAL, ACHIEVED_GOAL, *MASK_KEYS)


class Effects:
    def __init__(self, config: Randomization, observation_space: Space, actions: Space) -> None:
        self._latency_index = config.find_index(LATENCY)
        self._is_dict = isinstance(observation_space, spaces.Dict)
        parts = self._as_dict(observation_space)
        boxes = {key: x for key, x in parts.items() if key not in _EXACT_KEYS and _is_float_box(x)}
        for parameter in config.parameters:
            if parameter.path[0] in (NOISE, SENSOR) and not boxes:
                raise UsageError(f"{parameter.name} needs an observation that is a Box of floats.")
        self._sensors = Sensors(config, boxes, self._is_dict)
        self._dynamics_key = "dynamics"
        while self._dynamics_key in parts:
            self._dynamics_key = f"randomized_{self._dynamics_key}"
        dynamics = {self._dynamics_key: DynamicsBox(-np.inf, np.inf, (len(config.parameters),))}
        self.observation_space = spaces.Dict(parts | self._sensors.spaces | dynamics)
        self._interpolates = _is_float_box(actions)
        self.initial_queue: np.ndarray | None = None
        """The pending actions at the start of an episode, newest first."""
        if self._latency_index is not None:
            if actions.shape is None:
                raise UsageError(
                    f"{LATENCY} needs actions that are one array, not a Dict or Tuple."
                )
            idle_action = getattr(actions, "start", 0)
            if isinstance(actions, spaces.Box):
                idle_action = np.clip(0, actions.low, actions.high)
            length = math.ceil(config.parameters[self._latency_index].high) + 1
            self.initial_queue = np.full((length, *actions.shape), idle_action, actions.dtype)

    def _as_dict(self, observation: Any) -> dict[str, Any]:
        return dict(observation.items()) if self._is_dict else {"observation": observation}

    def delay_action[T: (np.ndarray, jax.Array)](
        self, action: object, queue: T | None, values: T
    ) -> tuple[object, T | None]:
        """Return the delayed action and the new queue. A fractional latency interpolates."""
        if queue is None:
            return action, None
        xp, latency = queue.__array_namespace__(), values[self._latency_index]
        newest = xp.asarray(action, dtype=queue.dtype).reshape(1, *queue.shape[1:])
        queue = xp.concat([newest, queue[:-1]])
        if not self._interpolates:
            return queue[xp.round(latency).astype(np.int32)], queue
        weights = xp.maximum(1 - abs(np.arange(len(queue), dtype=np.float32) - latency), 0)
        blend = xp.clip(xp.tensordot(weights, queue, axes=1), queue.min(axis=0), queue.max(axis=0))
        return blend.astype(queue.dtype), queue

    def transform_observation(
        self,
        observation: object,
        values: Array,
        sample_noise: Callable[[int, tuple[int, ...]], Array],
        history: History,
    ) -> tuple[dict[str, object] | None, History]:
        """Apply `Sensors.read`, and add `values` under their own key."""
        if observation is None:  # Some environments have no terminal observation.
            return None, history
        parts = self._as_dict(observation)
        readings, history = self._sensors.read(parts, values, sample_noise, history)
        return parts | readings | {self._dynamics_key: values}, history


def _is_float_box(space: Space) -> bool:
    is_box = isinstance(space, spaces.Box) and not isinstance(space, DynamicsBox)
    return is_box and np.dtype(space.dtype).kind == "f"
