"""Logged steps in the environment's own units, and their conversion to rows of replay."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foresail.backend.runtime import take
from foresail.core.leaves import Leaf
from foresail.core.spaces import Spec
from foresail.core.timestep import COST, TimeStep, apply_observed_mask, make_blank_timestep
from foresail.data.replay import Rows, Storage

_BOUND_TOLERANCE = 0.01  # A fraction of the range. Sensors read slightly beyond an actuator's.


class Log(NamedTuple):
    """Each row has an observation, the action taken on it, and the outcome that followed.

    In an episode's last row only the observation and `terminated` count.
    """

    observation: np.ndarray
    """[rows, size]: the flattened space."""
    action: np.ndarray
    reward: np.ndarray
    is_last: np.ndarray
    terminated: np.ndarray
    cost: np.ndarray
    duration: np.ndarray
    action_mask: np.ndarray

    @classmethod
    def concatenate(cls, logs: Sequence[Log]) -> Log:
        return logs[0] if len(logs) == 1 else cls(*map(np.concatenate, zip(*logs, strict=True)))


def split_leaves(values: np.ndarray, leaves: Sequence[Leaf]) -> list[np.ndarray]:
    """Return flat `values` [rows, size] as one array [rows, *shape] for each leaf."""
    parts = np.split(values, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int), axis=1)
    return [x.reshape(len(x), *leaf.shape) for leaf, x in zip(leaves, parts, strict=True)]


def find_invalid_cell(
    values: np.ndarray, leaves: Sequence[Leaf], is_action: bool
) -> tuple[int, int, str] | None:
    """Return the row and column of a value that its space cannot hold, and what was expected."""
    bounds = ((x, low, high) for x in leaves for low, high in zip(*x.bounds, strict=True))
    for index, (leaf, low, high) in enumerate(bounds):
        column, expectation = values[:, index], "a finite number"
        is_valid = np.isfinite(column)
        if leaf.kind == "categorical":
            is_valid &= (column == np.round(column)) & (column >= low) & (column <= high)
            expectation = f"an integer from {low:g} to {high:g}"
        elif is_action:
            margin = _BOUND_TOLERANCE * (high - low)
            is_valid &= (column >= low - margin) & (column <= high + margin)
            expectation = f"an action from {low:g} to {high:g}"
        if not is_valid.all():
            return int(is_valid.argmin()), index, expectation
    return None


def make_storage(log: Log, spec: Spec) -> Storage:
    """Return `log` as the full replay buffer of one environment."""
    count, actions = len(log.reward), spec.actions
    first = np.roll(log.is_last, 1)

    def on_arrival(outcome: np.ndarray, initial: float) -> np.ndarray:
        return np.where(first, initial, np.roll(outcome, 1)).astype(np.float32, copy=False)

    parts = zip(spec.observations, split_leaves(log.observation, spec.observations), strict=True)
    blank, terminated = make_blank_timestep(spec, 1), log.terminated & log.is_last
    timestep = TimeStep._make(
        (
            {leaf.name: np.ascontiguousarray(x, leaf.stored_dtype) for leaf, x in parts},
            log.action_mask | log.is_last[:, None] & ~log.action_mask.any(axis=1, keepdims=True),
            *(on_arrival(log.reward, 0), on_arrival(log.duration, 1)),
            *(first, terminated, log.is_last & ~terminated),
            blank.success.repeat(count),
            {COST: on_arrival(log.cost, 0)} if blank.info else {},
        )
    )
    action = actions.unscale(actions.nest(split_leaves(log.action, actions.leaves)))
    action = actions.clip(action.astype("f4"))
    episode_start = np.maximum.accumulate(first * np.arange(count, dtype=np.int32))
    rows = Rows(apply_observed_mask(spec, timestep), action, episode_start, None)  # type: ignore[arg-type]
    return Storage(take(rows, np.s_[:, None]), np.int32([count - 1]), np.float32(1))  # type: ignore[arg-type]
