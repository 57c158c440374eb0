"""Several environments that Python steps together."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.spaces import MASK_KEYS, Spec
from foresail.core.timestep import COST, TimeStep, apply_observed_mask, make_blank_timestep
from foresail.envs.action_repeat import repeat_action
from foresail.envs.compatibility import iterate_layers, make_old_interface_error
from foresail.envs.info_totals import INFO_FIELDS, InfoSums, InfoTotals
from foresail.envs.validation import PrecisionCheck, convert_values, require_declared_shapes

MASK_METHOD = "action_masks"
"""The method by which an environment written for sb3-contrib gives its legal actions."""


class EnvCall(NamedTuple):
    """A call of a method, on the outermost wrapper that has it."""

    name: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]

    def apply(self, env: object) -> object:
        """An attribute that is not callable is returned."""
        layers = list(iterate_layers(env))
        for layer in layers:
            if hasattr(layer, self.name):
                value = getattr(layer, self.name)
                if callable(value):
                    return value(*self.arguments, **self.keywords)
                if self.arguments or self.keywords:
                    raise UsageError(f"The environment's {self.name} is not a method.")
                return value
        names = (x for x in dir(layers[-1]) if not x.startswith("_"))
        raise make_unknown_name_error("method of the environment:", self.name, names)


class Vector(ABC):
    """The time steps of `count` environments. A reset takes the step after an episode's last."""

    spec: Spec
    count: int
    repeated: np.ndarray | None = None
    """The environments whose newest time step the next `step` returns again, without acting."""
    precision_check: PrecisionCheck | None = None
    info_totals: InfoTotals

    def take_info_sums(self) -> InfoSums:
        return self.info_totals.take_sums()

    def call_envs(self, call: EnvCall) -> list[object]:
        """Return the result of `call` on each environment."""
        raise NotImplementedError

    @abstractmethod
    def reset(self, seed: int) -> TimeStep:
        """Start an episode in every environment."""

    @abstractmethod
    def step(self, action: np.ndarray, active: np.ndarray | None = None) -> TimeStep:
        """Take normalised actions [count, size]. Results are undefined where not `active`."""


def flatten_mask(mask: Any, size: int) -> np.ndarray:
    """Return an environment's action mask as one flag for each option of each choice."""
    if isinstance(mask, Mapping):
        mask = tuple(mask.values())
    if isinstance(mask, tuple | list) and len(mask) != size:
        mask = np.concatenate([np.ravel(part) for part in mask])
    flags = np.ravel(mask)
    if len(flags) != size:
        raise UsageError(
            f"action_mask has {len(flags)} values, but the action space has {size} options."
        )
    return flags


def write_info_field(column: np.ndarray, index: int, key: str, value: object) -> None:
    """Assign `info[key]` of environment `index` to the column of its field."""
    try:
        column[index, ...] = flatten_mask(value, column.shape[1]) if key in MASK_KEYS else value
    except UsageError:
        raise
    except TypeError, ValueError:
        raise UsageError(
            f"info[{key!r}] is {value!r}, and foresail reads that key as a number. Rename the key "
            "if it means something else."
        ) from None


def make_reward_error(reward: object) -> UsageError:
    return UsageError(
        f"The reward must be one number; got {reward!r}. Combine several objectives into one, for "
        "example with gymnasium.wrappers.TransformReward."
    )


def reset_env(env: gymnasium.Env, seed: int | None) -> tuple[object, dict[str, object]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "keys")):
        raise make_old_interface_error()
    return result


class EnvList(Vector):
    """Gymnasium environments, stepped in turn. Values are copied on receipt."""

    def __init__(self, envs: Sequence[gymnasium.Env], spec: Spec) -> None:
        self.envs, self.spec, self.count = envs, spec, len(envs)
        self.reward_keys: dict[str, tuple[int, ...]] = {}
        """The shapes of further entries of `info` to keep."""
        self._blank = make_blank_timestep(spec, self.count)
        self._observation, self.info_totals = self._blank.observation, InfoTotals(self.count)
        self._needs_reset = [True] * self.count
        self._seeds: list[int | None] = [None] * self.count
        self._info_keys = [x for x in INFO_FIELDS if spec.actions.mask_size or x not in MASK_KEYS]
        self._mask_providers = [
            next((x for x in iterate_layers(env) if hasattr(x, MASK_METHOD)), None)
            if spec.actions.mask_size
            else None
            for env in envs
        ]

    @property
    def between_episodes(self) -> bool:
        return all(self._needs_reset)

    def call_envs(self, call: EnvCall) -> list[object]:
        return list(map(call.apply, self.envs))

    def reseed(self, seed: int) -> None:
        """End every episode. The next step starts new ones from this seed."""
        self._needs_reset = [True] * self.count
        self._seeds = [seed + i for i in range(self.count)]

    def reset(self, seed: int) -> TimeStep:
        self.reseed(seed)
        return self.step(np.zeros((self.count, self.spec.actions.size), np.float32))

    def step(self, action: np.ndarray, active: np.ndarray | None = None) -> TimeStep:
        timestep = self._step_once(action, active)
        if self.spec.action_repeat == 1:
            return timestep
        step_subset = functools.partial(self._step_once, action)
        return repeat_action(self.spec, action, timestep, step_subset, active)

    def _step_once(self, action: np.ndarray, active: np.ndarray | None) -> TimeStep:
        count, actions, needs_reset = self.count, self.spec.actions, self._needs_reset
        arrays, blank = actions.arrays(action), self._blank
        columns = {name: column.copy() for name, column in self._observation.items()}
        first, reward = np.array(needs_reset), np.zeros(count, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        extra = {key: np.full((count, *s), np.nan, "f4") for key, s in self.reward_keys.items()}
        if blank.info:
            extra[COST] = np.zeros(count, np.float32)
        fields: dict[str, Any] = {}
        for i, env in enumerate(self.envs):
            if active is not None and not active[i]:
                continue
            if needs_reset[i]:
                observation, info = self._reset(i)
            else:
                try:
                    observation, value, ended, cut, info = env.step(
                        actions.nest([array[i] for array in arrays])
                    )
                except ValueError as error:
                    if "expected 5, got 4" in str(error):
                        raise make_old_interface_error() from error
                    raise
                try:
                    reward[i : i + 1] = value
                except TypeError, ValueError:
                    raise make_reward_error(value) from None
                if info:
                    self.info_totals.add_step(i, info)
                if ended or cut:
                    terminated[i : i + 1], truncated[i : i + 1] = ended, cut
                    needs_reset[i] = bool(terminated[i] or truncated[i])
                    self.info_totals.end_episodes(i)
            if observation is not None:
                for leaf in self.spec.observations:
                    columns[leaf.name][i, ...] = convert_values(leaf, leaf.pick(observation))
                if self.precision_check is not None:
                    self.precision_check = self.precision_check.add(observation)
            elif not terminated[i]:  # No target reads a terminal observation.
                raise UsageError(f"Environment {i} returned None as a non-terminal observation.")
            if (provider := self._mask_providers[i]) is not None and not terminated[i]:
                mask = getattr(provider, MASK_METHOD)
                info = {**info, "action_mask": mask() if callable(mask) else mask}
            if info and not INFO_FIELDS.keys().isdisjoint(info):
                self._read_info(info, i, fields)
            for key, column in extra.items():
                if key in info:
                    write_info_field(column, i, key, info[key])
        self._observation = columns
        mask, duration, success = blank.action_mask, blank.duration, blank.success
        result = TimeStep._make(
            (columns, mask, reward, duration, first, terminated, truncated, success, extra)
        )
        return apply_observed_mask(self.spec, result._replace(**fields) if fields else result)

    def _reset(self, index: int) -> tuple[object, dict[str, Any]]:
        seed, self._seeds[index], self._needs_reset[index] = self._seeds[index], None, False
        observation, info = reset_env(self.envs[index], seed)
        self.info_totals.start_episodes(index)
        if seed is not None:
            require_declared_shapes(observation, self.spec)
        return observation, info

    def _read_info(
        self, info: dict[str, object], index: int, fields: dict[str, np.ndarray]
    ) -> None:
        for key in self._info_keys:
            if (value := info.get(key)) is not None:
                if (field := INFO_FIELDS[key]) not in fields:
                    fields[field] = getattr(self._blank, field).copy()
                write_info_field(fields[field], index, key, value)
