"""Action repeat: one action for several steps of an environment, whose rewards are summed.

The repetition ends early with the episode, or when the action becomes illegal. The discount applies
once for each action, so its duration is 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from foresail.core.spaces import Spec
from foresail.core.timestep import COST, Array, TimeStep


def can_repeat(spec: Spec, action: Array, timestep: TimeStep) -> Array:
    """Return [N]: whether the normalised `action` that led to `timestep` can be taken again."""
    repeats, actions = ~(timestep.first | timestep.last), spec.actions
    if not actions.choices:
        return repeats
    xp, offsets = action.__array_namespace__(), np.cumsum([0, *actions.choices[:-1]])
    indices = (action[:, actions.continuous :] + offsets).astype(np.int32)
    return repeats & xp.take_along_axis(timestep.action_mask, indices, axis=1).all(axis=1)


def add_outcomes(previous: TimeStep, following: TimeStep) -> TimeStep:
    """Return `following`, with the reward and the cost of `previous` added."""
    cost = {COST: previous.info[COST] + following.info[COST]} if COST in following.info else {}
    return following._replace(reward=previous.reward + following.reward, info=following.info | cost)


def repeat_action(
    spec: Spec,
    action: np.ndarray,
    timestep: TimeStep,
    step_subset: Callable[[np.ndarray], TimeStep],
    active: np.ndarray | None = None,
) -> TimeStep:
    """Continue from the `timestep` that `action` first led to, in the `active` environments.

    `step_subset(selected)` steps the selected environments. Its other rows are undefined.
    """
    repeats = np.ones(len(action), bool) if active is None else active
    for _ in range(spec.action_repeat - 1):
        if not (repeats := repeats & can_repeat(spec, action, timestep)).any():
            break
        following = step_subset(repeats)
        following = add_outcomes(timestep, following)
        timestep = following if repeats.all() else merge_timesteps(repeats, following, timestep)
    return TimeStep._make((*timestep[:3], np.ones_like(timestep.duration), *timestep[4:]))


def merge_timesteps(selected: np.ndarray, chosen: TimeStep, others: TimeStep) -> TimeStep:
    """Return the rows of `chosen` where `selected` [N], else those of `others`, without JAX."""

    def merge(a: Any, b: Any) -> object:
        if isinstance(a, dict):
            return {key: merge(a[key], b[key]) for key in a}
        return np.where(selected, a.T, b.T).T

    return TimeStep._make(merge(a, b) for a, b in zip(chosen, others, strict=True))
