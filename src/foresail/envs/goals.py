"""The reward and termination of a transition under another goal, by the environment's own code."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.runtime import take
from foresail.core.actions import Actions
from foresail.core.errors import UsageError
from foresail.core.leaves import ACHIEVED_GOAL, GOAL
from foresail.core.spaces import Spec
from foresail.core.timestep import Array, Batch, TimeStep
from foresail.envs.factory import EnvFactory
from foresail.envs.goal_function import GoalFunction
from foresail.envs.jax_env import JaxEnv
from foresail.envs.vector import EnvList, Vector

type Goal = Mapping[str, Any]
"""NumPy or JAX arrays, by the names of the observation's desired leaves."""

_NO_REWARD = "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)"
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class _GoalLayout:
    """Converts between observations and the goals that an environment's functions take."""

    def __init__(self, spec: Spec) -> None:
        self._pairs = spec.goal_pairs
        self._desired = Actions(tuple(desired for _, desired in self._pairs))

    def select_goals(self, observation: Goal, index: object = ...) -> tuple[Goal, Goal]:
        """Return the achieved and the desired goal, with `index` applied to each array."""
        achieved = {desired.name: observation[x.name][index] for x, desired in self._pairs}
        return achieved, {name: observation[name][index] for name in achieved}

    def nest(self, goal: Goal) -> object:
        arrays = []
        for leaf in self._desired.leaves:
            array, dtype = goal[leaf.name], np.dtype(leaf.dtype)
            is_jax = isinstance(array, jax.Array)
            arrays.append(array.astype(jax.dtypes.canonicalize_dtype(dtype) if is_jax else dtype))
        return self._desired.nest(arrays)[GOAL]

    def find_mismatch(
        self,
        compute_reward: Callable[[Goal, Goal], Array],
        rollout: Batch,
        index: Array | EllipsisType,
    ) -> Array:
        """Implement `GoalReward.find_mismatch`, on the transitions that `index` selects.

        A reward matches if it is between those for slightly perturbed goals: replay holds float32
        values, which may be on the other side of a threshold. The desired goal may be that from
        before the step, because an environment may replace a goal as soon as it is reached.
        """
        observation, xp = rollout.timestep.observation, rollout.valid.__array_namespace__()
        achieved, after = self.select_goals({k: x[1:] for k, x in observation.items()}, index)
        before = self.select_goals({k: x[:-1] for k, x in observation.items()}, index)[1]
        variants: list[tuple[Goal, Goal]] = [(achieved, after), (achieved, before)]
        for desired, sign in ((after, 1), (after, -1), (before, 1), (before, -1)):
            perturbed = dict(achieved)
            for leaf in self._desired.leaves:
                if np.dtype(leaf.dtype).kind == "f":
                    x, y = achieved[leaf.name], desired[leaf.name]
                    shift = sign * _ROUNDING * xp.maximum(abs(x), abs(y))
                    perturbed[leaf.name] = x + xp.where(x < y, -shift, shift)
            variants.append((perturbed, desired))
        computed = compute_reward(*jax.tree.map(lambda *x: xp.stack(x), *variants))
        real = rollout.timestep.reward[1:][index]
        nearest = xp.clip(real, computed.min(axis=0), computed.max(axis=0))
        is_wrong = (rollout.valid[index] & ~_is_close(nearest, real)).ravel()
        pairs = xp.stack([real.ravel(), computed[0].ravel()], axis=1)
        return xp.where(is_wrong.any(), pairs[is_wrong.argmax()], 0)


def _is_close(computed: Array, real: Array) -> Array:
    return real.__array_namespace__().isclose(computed, real, rtol=1e-3, atol=1e-5)


class JaxGoalReward:
    is_traceable = True

    def __init__(self, env: JaxEnv) -> None:
        if not hasattr(env, "compute_reward"):
            raise UsageError(f"{_NO_REWARD}.")
        goal_space = _copy_goal_space(env)
        self._env, self._layout = env, _GoalLayout(Spec.of(goal_space, env.action_space))

    def _call(self, name: str, achieved: Goal, desired: Goal, batch_ndim: int = 2) -> jax.Array:
        def call_on_pair(*goals: Goal) -> jax.Array:
            try:
                return jnp.reshape(getattr(self._env, name)(*map(self._layout.nest, goals), {}), ())
            except KeyError as error:
                raise UsageError(
                    f"{name} of a JAX environment cannot read info: {error!r}"
                ) from error

        function = call_on_pair
        for _ in range(batch_ndim):
            function = jax.vmap(function)
        return function(achieved, desired)

    def __call__(self, rows: TimeStep, goal: Goal, mask: Array) -> tuple[Array, Array]:
        achieved, original = self._layout.select_goals(rows.observation)
        terminated = rows.terminated
        if hasattr(self._env, "compute_terminated"):
            was_reached = self._call("compute_terminated", achieved, original) > 0
            is_reached = self._call("compute_terminated", achieved, goal) > 0
            terminated = (terminated & ~was_reached) | is_reached
        return self._call("compute_reward", achieved, goal), terminated

    def find_mismatch(self, rollout: Batch) -> Array:
        def compute_reward(achieved: Goal, desired: Goal) -> jax.Array:
            return self._call("compute_reward", achieved, desired, batch_ndim=3)

        return self._layout.find_mismatch(compute_reward, rollout, ...)


class HostGoalReward:
    """Calls the NumPy functions of the factory's first environment.

    Without `compute_terminated`, a goal counts as reached if its reward equals that of an exact
    match, or that of a real success. Reaching it terminates if it did so in the real episodes.
    """

    is_traceable = False

    def __init__(self, factory: EnvFactory, vector: Vector) -> None:
        env, spec = getattr(factory.first.unwrapped, "envs", [factory.first])[0], factory.spec
        if not hasattr(env, "get_wrapper_attr") or not env.has_wrapper_attr("compute_reward"):
            raise UsageError(
                f"{_NO_REWARD}. EnvPool and AsyncVectorEnv do not expose it: pass a Gymnasium id "
                "or a factory."
            )
        self._layout = _GoalLayout(spec)
        self._termination_votes, self._tolerance = 0, 0.0
        self._reward = GoalFunction(env.get_wrapper_attr("compute_reward"), self._layout.nest)
        self._terminated: GoalFunction | None = None
        if env.has_wrapper_attr("compute_terminated"):
            function = env.get_wrapper_attr("compute_terminated")
            # Gymnasium-Robotics' base class declares functions that its tasks may omit.
            if not getattr(function, "__isabstractmethod__", False):
                self._terminated = GoalFunction(function, self._layout.nest)
        functions = [x for x in (self._reward, self._terminated) if x is not None]
        goals = _sample_goals(env, spec)
        if any(function.find_info_keys(*goals, {}) for function in functions):
            _store_info_keys(env, vector, functions, goals)
        elif self._terminated is not None and _is_always_false(self._terminated, goals):
            self._terminated = None

    def find_mismatch(self, rollout: Batch) -> Array:
        rollout = jax.tree.map(np.asarray, rollout)
        rows, mask = rollout.timestep, np.pad(rollout.valid, [(1, 0), (0, 0)])
        if mask.any():
            info = {key: values[mask] for key, values in rows.info.items()}
            computed = self._reward(*self._layout.select_goals(rows.observation, mask), info)
            mask[mask] = ~_is_close(computed, rows.reward[mask])
        if not mask.any():
            return np.zeros(2)
        info = {key: values[mask] for key, values in rows.info.items()}

        def compute_reward(achieved: Goal, desired: Goal) -> np.ndarray:
            variant_count = len(next(iter(achieved.values())))
            variants = (take((achieved, desired), i) for i in range(variant_count))
            return np.stack([self._reward(*goals, info) for goals in variants])

        return self._layout.find_mismatch(compute_reward, rollout, mask[1:])

    def __call__(self, rows: TimeStep, goal: Goal, mask: Array) -> tuple[Array, Array]:
        reward, terminated = np.array(rows.reward), np.array(rows.terminated)
        if not mask.any():
            return reward, terminated
        achieved, original = self._layout.select_goals(rows.observation, mask)
        (goal, info), ended = take((goal, rows.info), mask), terminated[mask]
        reward[mask] = self._reward(achieved, goal, info)
        if self._terminated is not None:
            was_reached = self._terminated(achieved, original, info) > 0
            is_reached = self._terminated(achieved, goal, info) > 0
            terminated[mask] = (ended & ~was_reached) | is_reached
        elif ended.any() or self._termination_votes:
            best = self._reward(achieved, achieved, info) - 1e-6
            shortfall = best - self._reward(achieved, original, info)
            succeeded = ended & (rows.success[mask] > 0)
            self._tolerance = shortfall[succeeded].max(initial=self._tolerance)
            was_reached = shortfall <= self._tolerance
            self._termination_votes += int(np.where(ended, 1, -1)[was_reached].sum())
            if self._termination_votes > 0:
                terminated[mask] = (ended & ~was_reached) | (best - reward[mask] <= self._tolerance)
        return reward, terminated


def _copy_goal_space(env: gymnasium.Env | JaxEnv) -> gymnasium.spaces.Dict:
    space = env.observation_space
    assert isinstance(space, gymnasium.spaces.Dict)
    return gymnasium.spaces.Dict({key: copy.deepcopy(space[key]) for key in (ACHIEVED_GOAL, GOAL)})


def _sample_goals(env: gymnasium.Env, spec: Spec) -> tuple[Goal, Goal]:
    """Return two pairs of goals from the declared space: one different, one equal."""
    space = _copy_goal_space(env)
    space.seed(0)
    samples = [space.sample() for _ in range(2)]
    desired = {x.name: np.stack([x.pick(y) for y in samples]) for _, x in spec.goal_pairs}
    return take(desired, [1, 1]), desired


def _is_always_false(function: GoalFunction, goals: tuple[Goal, Goal]) -> bool:
    """Gymnasium-Robotics' continuing tasks return one False for any batch, even at the goal."""
    if any(function.call_on_rows(*goals, index, {}).any() for index in range(2)):
        return False
    with contextlib.suppress(Exception):
        return function.call_on_rows(*goals, slice(None), {}).ndim == 0
    return False


def _store_info_keys(
    env: gymnasium.Env, vector: Vector, functions: list[GoalFunction], goals: tuple[Goal, Goal]
) -> None:
    """Make `vector` keep the numbers in `info`. Only a real step shows which there are."""
    if not isinstance(vector, EnvList):
        raise UsageError("compute_reward reads info, so hindsight needs an id or a factory.")
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    env.reset(seed=0)
    info, keys = env.step(space.sample())[4], set[str]()
    for function in functions:
        function.is_batched = False
        keys |= function.find_info_keys(*goals, info)
    numeric = {key for key, value in info.items() if np.asarray(value).dtype.kind in "biuf"}
    if unstorable := (keys & info.keys()) - numeric:
        raise UsageError(f"compute_reward reads info[{min(unstorable)!r}], which is not numeric.")
    vector.reward_keys = {key: np.shape(info.get(key, 0)) for key in sorted(keys | numeric)}
