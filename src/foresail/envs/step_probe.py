"""Whether subprocesses would step an environment faster, with the same results."""

import json
import math
import pickle
import random
import statistics
import time

import numpy as np

from foresail.envs.global_random import isolate_global_generators
from foresail.envs.vector import Vector

_PROBE_STEPS = 8
_MESSAGE_SECONDS = 1e-4  # For each step of all environments.
_START_SECONDS = 1.5
MIN_PROBED_STEPS = 2000


def is_self_contained(env: object, kwargs: dict[str, object]) -> bool:
    """Whether another process can make `env` without losing an object that it shares with this."""
    try:
        json.dumps(kwargs)
    except TypeError, ValueError:
        return False
    return isinstance(env, str | type) or getattr(env, "__closure__", ()) is None


def measure_step_seconds(vector: Vector) -> float | None:
    """Return the median time of a step, or `None` if steps use the process's global generators."""

    def get_generator_states() -> object:
        return random.getstate(), pickle.dumps(np.random.get_state())

    actions, durations = vector.spec.actions, []
    starts = np.cumsum([0, *actions.choices], dtype=int)
    with isolate_global_generators(0):
        states, timestep = get_generator_states(), vector.reset(0)
        for _ in range(_PROBE_STEPS):
            masks = np.split(np.asarray(timestep.action_mask[0]), starts[1:])[:-1]
            action = np.array([[0] * actions.continuous + [x.argmax() for x in masks]], np.float32)
            start = time.perf_counter()
            timestep = vector.step(action)
            durations.append(time.perf_counter() - start)
        return statistics.median(durations) if get_generator_states() == states else None


def is_pool_faster(step_seconds: float, env_count: int, process_count: int, steps: int) -> bool:
    saved_seconds = step_seconds * (env_count - math.ceil(env_count / process_count))
    return (saved_seconds - _MESSAGE_SECONDS) * steps / env_count > _START_SECONDS
