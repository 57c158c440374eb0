"""Gymnasium vector environments, in any of the three autoreset modes."""

import functools
import multiprocessing.connection
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from foresail.backend.runtime import take
from foresail.core.errors import RunError
from foresail.core.spaces import MASK_KEYS, Spec
from foresail.core.timestep import COST, Array, TimeStep, apply_observed_mask, make_blank_timestep
from foresail.envs.action_repeat import merge_timesteps, repeat_action
from foresail.envs.compatibility import iterate_layers
from foresail.envs.envpool import is_envpool
from foresail.envs.info_totals import INFO_FIELDS, InfoTotals, select_numbers
from foresail.envs.validation import convert_values
from foresail.envs.vector import (
    MASK_METHOD,
    EnvCall,
    Vector,
    make_reward_error,
    write_info_field,
)

type Info = dict[str, Any]


class GymVector(Vector):
    """If an environment cannot spend a step on its reset, one step gives it two time steps.

    The step returns its last observation. The next call, which does not step, returns its first
    observation, and repeats the time steps of the other environments.
    """

    def __init__(self, env: VectorEnv, spec: Spec) -> None:
        self.env, self.spec, self.count = env, spec, env.num_envs
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._blank = make_blank_timestep(spec, self.count)
        self._last = np.zeros(self.count, bool)
        self._pending: TimeStep | None = None
        self._get_masks = _find_mask_method(env) if spec.actions.mask_size else None
        self.info_totals = InfoTotals(self.count)
        self._has_ended: np.ndarray | None = None

    def call_envs(self, call: EnvCall) -> list[object]:
        """A vector that has no separate environments is called once."""
        if isinstance(core := self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return list(core.call(call.name, *call.arguments, **call.keywords))
        return [call.apply(self.env)]

    def reset(self, seed: int) -> TimeStep:
        # EnvPool is seeded when made, and warns if it is given a seed here.
        observation, info = self._call(self.env.reset, seed=None if is_envpool(self.env) else seed)
        self._last, self._pending, self.repeated = np.zeros(self.count, bool), None, None
        self.info_totals.start_episodes(first := np.ones(self.count, bool))
        return self._make_timestep(observation, info, first=first)

    def step(self, action: np.ndarray, active: np.ndarray | None = None) -> TimeStep:
        if self._pending is not None:
            timestep, self._pending, self.repeated = self._pending, None, None
            return timestep
        observation, reward, terminated, truncated, info = self._call(
            self.env.step, self.spec.actions.decode(action)
        )
        if np.size(reward) != self.count:
            raise make_reward_error(reward[0])
        if self.precision_check is not None:
            self.precision_check = self.precision_check.add(observation)
        outcome = {
            "reward": np.array(reward, np.float32).reshape(self.count),
            "terminated": np.array(terminated, bool).reshape(self.count),
            "truncated": np.array(truncated, bool).reshape(self.count),
        }
        timestep = self._make_timestep(observation, info, first=self._last, **outcome)
        if self._has_ended is not None:
            self.info_totals.start_episodes(self._has_ended)
        if self._mode is AutoresetMode.SAME_STEP:  # Where an episode ended, `info` is the reset's.
            self._add_numbers(info, ~timestep.last)
        else:
            self._add_numbers(info, ~self._last)
        if self.spec.action_repeat > 1:
            step_subset = functools.partial(self._step_pool_subset, action)
            timestep = repeat_action(self.spec, action, timestep, step_subset)
        ended = np.asarray(timestep.last)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._last = ended
        elif ended.any():
            if self._mode is AutoresetMode.DISABLED:
                observation, info = self._call(self.env.reset, options={"reset_mask": ended})
            else:
                final_info = _stack_infos(info.get("final_info", {}))
                final = self._make_timestep(observation, final_info, info["final_obs"], **outcome)
                timestep = merge_timesteps(ended, final, timestep)
                self._add_numbers(final_info, ended)
            initial = self._make_timestep(observation, info, first=ended)
            self._pending, self.repeated = merge_timesteps(ended, initial, timestep), ~ended
        self._has_ended = ended if ended.any() else None
        if self._has_ended is not None:
            self.info_totals.end_episodes(ended)
        return timestep

    def _add_numbers(self, info: Info, has_stepped: Array) -> None:
        if info:
            self.info_totals.add_steps(select_numbers(info, self.count), has_stepped)

    def _step_pool_subset(self, action: np.ndarray, selected: np.ndarray) -> TimeStep:
        """Step some environments of an EnvPool. The other rows repeat one of theirs."""
        indices = np.flatnonzero(selected).astype(np.int32)
        results = self._call(self.env.step, self.spec.actions.decode(action[indices]), indices)
        if len(indices) < self.count:
            results = take(results, np.cumsum(selected) - 1)
        observation, reward, terminated, truncated, info = results
        self._add_numbers(info, selected)
        outcome = {"reward": np.float32(reward), "terminated": terminated, "truncated": truncated}
        return self._make_timestep(observation, info, **outcome)

    def _call(self, method: Callable[..., tuple], *arguments: object, **keywords: object) -> tuple:
        """Call `reset` or `step`, and return its results with `info` as a dictionary."""
        try:
            *results, info = method(*arguments, **keywords)
            masks = {} if self._get_masks is None else {"action_mask": self._get_masks()}
        except EOFError, ConnectionError:
            _raise_for_dead_worker(self.env.unwrapped)
            raise
        info = _stack_infos(info)
        return *results, info | masks | {"_action_mask": np.ones(self.count)} if masks else info

    def _make_timestep(
        self, observation: object, info: Info, final_observations: Any = (), **fields: Any
    ) -> TimeStep:
        for key, field in INFO_FIELDS.items():
            if key in info and (self.spec.actions.mask_size or key not in MASK_KEYS):
                column = fields.setdefault(field, getattr(self._blank, field).copy())
                for i in np.flatnonzero(info.get(f"_{key}", np.ones(self.count))).tolist():
                    write_info_field(column, i, key, info[key][i])
        if self._blank.info and COST in info:
            fields["info"] = {COST: np.array(info[COST], np.float32).reshape(self.count)}
        columns: dict = {}
        for leaf in self.spec.observations:
            values = np.array(convert_values(leaf, leaf.pick(observation)), leaf.stored_dtype)
            columns[leaf.name] = values = values.reshape(-1, *leaf.shape)
            for i, final in enumerate(final_observations):
                if final is not None:
                    values[i, ...] = convert_values(leaf, leaf.pick(final))
        return apply_observed_mask(self.spec, self._blank._replace(observation=columns, **fields))


def _find_mask_method(env: VectorEnv) -> Callable[[], object] | None:
    for layer in iterate_layers(env):
        if hasattr(layer, MASK_METHOD):
            return getattr(layer, MASK_METHOD)
    core = env.unwrapped
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv) and all(
        core.call("has_wrapper_attr", MASK_METHOD)
    ):
        return lambda: core.call(MASK_METHOD)
    return None


def _stack_infos(info: Any) -> Info:
    """Return a list with an `info` for each environment in Gymnasium's dictionary form."""
    if isinstance(info, dict):
        return info
    infos = [entry or {} for entry in info]
    keys = {key for entry in infos for key in entry}
    stacked: Info = {f"_{key}": [key in entry for entry in infos] for key in keys}
    for key in keys:
        values = [entry.get(key, 0) for entry in infos]
        stacked[key] = np.array(values) if all(map(np.isscalar, values)) else values
    return stacked


def _raise_for_dead_worker(env: VectorEnv) -> None:
    """Stop the other workers too, because `close` would wait for replies that were consumed."""
    if not isinstance(env, AsyncVectorEnv) or None in env.parent_pipes:
        return
    multiprocessing.connection.wait([process.sentinel for process in env.processes], timeout=5)
    time.sleep(0.05)  # The exit code follows the sentinel.
    exit_codes = [process.exitcode for process in env.processes]
    for process in env.processes:
        process.kill()
        process.join()
    env.closed = True
    dead = [f"{i} (exit status {code})" for i, code in enumerate(exit_codes) if code is not None]
    raise RunError(f"The process of environment {', '.join(dead)} died.") from None
