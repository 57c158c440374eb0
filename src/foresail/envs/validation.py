"""Checks of what an environment returns, each made once, where the values enter."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from foresail.core.errors import RunError, UsageError
from foresail.core.leaves import Leaf
from foresail.core.spaces import Spec
from foresail.core.timestep import COST, Array, Batch, TimeStep

_PRECISION_SAMPLE_COUNT = 64
_MIN_OFFSET = 1e4  # Below it, variation that float32 loses is a simulator's numerical noise.
_MIN_DURATION_INCREASES, _MIN_INCREASES_IN_EPISODE = 16, 3


def is_all_finite(values: Array) -> bool:
    """A dot product decides the usual case several times faster than `np.isfinite` does."""
    if values.dtype.kind != "f" or math.isfinite(np.vdot(values, values)):
        return True
    return bool(np.isfinite(np.asarray(values)).all())


def convert_values(leaf: Leaf, values: Any) -> Any:
    """Return `values` for assignment to the leaf's stored type, which must hold them exactly."""
    dtype = leaf.stored_dtype
    if dtype is np.float32 or getattr(values, "dtype", None) == dtype:
        return values
    if dtype is np.int32 and isinstance(values, int | np.integer):
        return values
    values = np.asarray(values)
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype)
    if (is_changed := converted != values).any():
        raise UsageError(
            f"The observation {leaf.name!r} has the value {values[is_changed].flat[0]}, which its "
            f"declared type {leaf.dtype} cannot hold. Correct the value or the observation space."
        )
    return converted


def find_invalid_categories(leaf: Leaf, values: Array) -> Array:
    """Return whether each of the observations [N, ...] has a category outside the leaf's range."""
    flat, (low, high) = values.reshape(-1, leaf.size), leaf.bounds
    return ((flat < low) | (flat > high)).any(axis=-1)


def find_invalid_values(spec: Spec, timestep: TimeStep) -> Iterator[tuple[Array, str]]:
    """Yield flags [N] for each check of finite NumPy or JAX time steps, and what they mean."""
    for leaf in spec.observations:
        if leaf.kind == "categorical":
            flags = find_invalid_categories(leaf, timestep.observation[leaf.name])
            yield flags, f"an observation {leaf.name!r} that is not {leaf.description}"
    mask = timestep.action_mask
    if spec.actions.mask_size and not (
        isinstance(mask, np.ndarray) and np.count_nonzero(mask) == mask.size
    ):
        flags = spec.actions.find_empty_masks(mask) & ~timestep.last
        yield flags, "an action_mask with no legal action, before the end of the episode,"


def require_valid_timestep(
    spec: Spec, timestep: TimeStep, step: int, active: np.ndarray | None = None
) -> None:
    """Raise `RunError` for an invalid time step [N]. Evaluation passes the `active` flags."""
    if not math.isfinite(np.vdot(timestep.reward, timestep.duration)) or not all(
        map(is_all_finite, timestep.observation.values())
    ):
        fields = {
            name if name == "observation" else f"observation {name}": values
            for name, values in timestep.observation.items()
        } | {"reward": timestep.reward, "duration": timestep.duration}
        for name, values in fields.items():
            is_finite = np.isfinite(np.asarray(values)).reshape(len(values), -1).all(axis=1)
            _raise_if_any(~is_finite, f"a NaN or infinite {name}", step, active)
    if spec.cost_limit is not None:
        _raise_if_any(
            ~np.isfinite(np.asarray(timestep.info[COST])), "a NaN or infinite cost", step, active
        )
    for flags, description in find_invalid_values(spec, timestep):
        _raise_if_any(flags, description, step, active)


def _raise_if_any(flags: Array, description: str, step: int, active: np.ndarray | None) -> None:
    if np.count_nonzero(flags := flags if active is None else flags & active):
        consequence = ". Nothing was learnt from it" if active is None else " of an evaluation"
        raise RunError(
            f"Environment {flags.argmax()} gave {description} at step {step:,}{consequence}."
        )


def require_declared_shapes(observation: object, spec: Spec) -> None:
    for leaf in spec.observations:
        try:
            shape = np.shape(leaf.pick(observation))
        except KeyError, IndexError, TypeError:
            raise UsageError(f"The environment's observation lacks {leaf.name!r}.") from None
        if shape != leaf.shape and not leaf.size == math.prod(shape) == 1:
            raise UsageError(
                f"The environment returned {leaf.name!r} with shape {shape}, "
                f"but its observation space declares {leaf.shape}."
            )


class PrecisionCheck:
    """Detects, in the first observations, an input whose variation float32 cannot represent."""

    def __init__(self, spec: Spec) -> None:
        self._samples: dict[Leaf, list[np.ndarray]] = {
            leaf: [] for leaf in spec.observations if leaf.kind == "continuous"
        }

    def add(self, observation: object) -> Self | None:
        """Take an environment's own observation or batch. Return `None` once the check is done."""
        for leaf, samples in list(self._samples.items()):
            samples.extend(np.array(leaf.pick(observation), np.float64).reshape(-1, leaf.size))
            if len(samples) >= _PRECISION_SAMPLE_COUNT:
                del self._samples[leaf]
                self._check(leaf, np.array(samples))
        return self if self._samples else None

    @staticmethod
    @np.errstate(all="ignore")  # Values that are not finite have an error of their own.
    def _check(leaf: Leaf, samples: np.ndarray) -> None:
        offset, deviation = abs(samples.mean(axis=0)), samples.std(axis=0)
        spacing = np.spacing(offset.astype(np.float32))
        is_lost = (offset >= _MIN_OFFSET) & (deviation > 1e-13 * offset) & (deviation < 2 * spacing)
        if is_lost.any():
            i = is_lost.argmax()
            raise UsageError(
                f"Element {i} of the observation {leaf.name!r} varies by {deviation[i]:.3g} around "
                f"{samples[:, i].mean():.9g}, where float32 has a spacing of {spacing[i]:.3g}. "
                "Subtract the offset in the environment."
            )


class DurationCheck:
    """Detects an `info["duration"]` that is not the number of primitive steps of an action."""

    def __init__(self, env_count: int) -> None:
        self._previous = np.full(env_count, np.nan)
        self._episode_increases = np.zeros(env_count, int)
        self._increase_count = self._max_episode_increases = 0
        self._has_decreased = False

    def add(self, rollout: Batch) -> None:
        durations, valid = np.asarray(rollout.timestep.duration)[1:], np.asarray(rollout.valid)
        if not np.count_nonzero(durations != 1):
            return
        if (is_invalid := valid & ((durations % 1 != 0) | (durations < 0))).any():
            self._raise_error(f"is {durations[is_invalid][0]:g}, which is not a count")
        if self._has_decreased:
            return
        starts = np.asarray(rollout.timestep.first)[:-1]
        for duration, is_valid, is_first in zip(durations, valid, starts, strict=True):
            change = np.where(is_valid & ~is_first, duration - self._previous, 0)
            self._previous = np.where(is_valid, duration, self._previous)
            self._episode_increases = self._episode_increases * ~is_first + (change > 0)
            self._has_decreased |= bool((change < 0).any())
            self._increase_count += int((change > 0).sum())
            most = self._episode_increases.max(initial=self._max_episode_increases)
            self._max_episode_increases = int(most)
        if (
            not self._has_decreased
            and self._increase_count >= _MIN_DURATION_INCREASES
            and self._max_episode_increases >= _MIN_INCREASES_IN_EPISODE
        ):
            self._raise_error("only grows within an episode")

    @staticmethod
    def _raise_error(problem: str) -> None:
        raise UsageError(
            f'info["duration"] {problem}. foresail reads that key as the number of primitive steps '
            "that the action took, and discounts by γ^duration. Rename the key if it means "
            "something else."
        )
