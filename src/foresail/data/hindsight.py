"""Hindsight (Andrychowicz et al. 2017): replay a window as if another goal had been set."""

from typing import Protocol

import numpy as np

from foresail.core.errors import UsageError
from foresail.core.timestep import Array, Batch, TimeStep

type Goal = dict[str, Array]
"""The arrays of a possibly nested goal, by the names of the observation's desired leaves."""


class GoalReward(Protocol):
    """An environment's reward and termination as functions of the goal."""

    is_traceable: bool
    """Whether it runs under `jax.jit`. Otherwise it takes NumPy arrays."""

    def __call__(self, rows: TimeStep, goal: Goal, mask: Array) -> tuple[Array, Array]:
        """Return the rewards and terminations of `rows` [T, B] under `goal`, at least in `mask`."""

    def find_mismatch(self, rollout: Batch) -> Array:
        """Return a real reward and the different one that is computed for it, or two zeros."""


def require_matching_rewards(mismatch: Array, step: int) -> None:
    """Raise `UsageError` if `GoalReward.find_mismatch` has found one."""
    real, computed = np.asarray(mismatch)
    if real != computed:
        raise UsageError(
            f"hindsight needs compute_reward to reproduce the environment's rewards, but by step "
            f"{step:,} step returned {real:g} where compute_reward returns {computed:g}. If a "
            "wrapper changes the reward, define compute_reward on that wrapper too; if the reward "
            "has other terms, pass them in info. Or set hindsight=False (--no-hindsight)."
        )


def relabel(batch: Batch, goal: Goal, is_relabelled: Array, goal_reward: GoalReward) -> Batch:
    """Give windows [B] their new `goal`, and cut each at its first termination.

    Works on NumPy and on JAX arrays, because the environment's own code may need either.
    """
    xp, original = is_relabelled.__array_namespace__(), batch.timestep
    mask = xp.concat([xp.zeros_like(batch.valid[:1]), batch.valid & is_relabelled])
    goals: dict = {
        name: xp.where(
            is_relabelled.reshape(-1, *[1] * (values.ndim - 1)),
            values.astype(original.observation[name].dtype),
            original.observation[name],
        )
        for name, values in goal.items()
    }
    reward, terminated = goal_reward(original, goals, mask)
    terminated = xp.where(mask, terminated, original.terminated)
    timestep = original._replace(
        observation=original.observation | goals,
        reward=xp.where(mask, reward, original.reward).astype(original.reward.dtype),
        terminated=terminated,
        # An episode that no longer terminates in its last time step is truncated there.
        truncated=original.truncated | (original.terminated & ~terminated),
    )
    valid = batch.valid & (xp.cumsum(terminated[:-1], axis=0) == 0)
    length = valid.sum(axis=0).astype(batch.length.dtype)
    return batch._replace(
        timestep=timestep, valid=valid, weight=batch.weight * valid, length=length
    )
