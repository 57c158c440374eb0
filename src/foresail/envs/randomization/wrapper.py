"""Randomisation as a Gymnasium wrapper, which works with any library."""

import dataclasses
import logging
import os
from typing import Any

import gymnasium
import numpy as np

from foresail.core.errors import UsageError
from foresail.envs.randomization.config import Parameter, Randomization, Table
from foresail.envs.randomization.effects import Effects
from foresail.envs.randomization.parameter_setters import AttributeSetter, ParameterSetter, UndoLog
from foresail.envs.randomization.ranges import AdaptiveRangeState, Ranges
from foresail.envs.randomization.sensors import History

_UNREPORTED_EPISODE_LIMIT = 200

logger = logging.getLogger("foresail")


@dataclasses.dataclass
class Curriculum:
    """The state of adaptive ranges, which the instances of one environment share."""

    range_state: AdaptiveRangeState | None = None
    paused: bool = False
    """Sample from the file's full ranges and do not adapt them, as evaluation needs."""
    unreported_episode_count: int | None = 0
    """The number of scored episodes, or `None` once one has reported `is_success`."""
    min_steps_per_sample: int = 0
    """An episode keeps the previous one's values until they have been used for this many steps."""


class Randomize(gymnasium.Wrapper):
    """Samples new dynamics at each reset, and adds them to the observation as the key `dynamics`.

    If the observation has that key already, the new one is `randomized_dynamics`. An observation
    that is not a Dict moves under the key `observation`. foresail hides the added key from the
    actor; with another library, remove it from the policy's input.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        config: str | os.PathLike[str] | Table | Randomization,
        curriculum: Curriculum | None = None,
    ) -> None:
        super().__init__(env)
        self.config, self._undo_log = Randomization.of(config), UndoLog()
        self._mujoco_workspace: object = None
        self._setters = {
            index: self._make_setter(parameter)
            for index, parameter in enumerate(self.config.parameters)
            if not parameter.is_effect
        }
        self._pushes: list[Any] = [x for x in self._setters.values() if hasattr(x, "start_step")]
        nominals = np.zeros(len(self.config.parameters))
        for index, setter in self._setters.items():
            nominals[index] = setter.nominal.mean()
        self._ranges = Ranges(self.config, nominals.tolist())
        self._effects = Effects(self.config, env.observation_space, env.action_space)
        self.observation_space = self._effects.observation_space
        self.curriculum = curriculum or Curriculum()
        self.curriculum.range_state = self.curriculum.range_state or self._ranges.make_state()
        self._generator, self._held_step_count = np.random.default_rng(), 0
        self._values = np.zeros(len(nominals), np.float32)
        self._history: History = None

    def _make_setter(self, parameter: Parameter) -> ParameterSetter:
        if parameter.path[0] == "attribute":
            return AttributeSetter(self.env, parameter)
        model, data = _find_mujoco_objects(self.unwrapped)
        self._model = model
        if not hasattr(model, "nbody"):
            raise UsageError(
                f"{parameter.name} needs a MuJoCo environment. For another, use [attribute.NAME]."
            )
        import mujoco

        from foresail.envs.randomization.mujoco_setters import make_mujoco_setter

        if parameter.path[0] in ("body", "joint"):
            self._mujoco_workspace = self._mujoco_workspace or mujoco.MjData(model)
        return make_mujoco_setter(model, data, parameter)

    def restore(self) -> None:
        """Restore the nominal values."""
        self._undo_log.revert()
        self._update_mujoco_constants()

    def _update_mujoco_constants(self) -> None:
        if self._mujoco_workspace is not None:
            from foresail.envs.randomization.mujoco_setters import update_constants

            update_constants(self._model, self._mujoco_workspace)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator = np.random.default_rng([seed, 1])
        is_paused, uniform = self.curriculum.paused, self._generator.random(self._ranges.size + 1)
        state = self._ranges.make_state(is_full=True) if is_paused else self.curriculum.range_state
        assert state is not None
        values, self._pinned = self._ranges.sample(state, uniform, is_training=not is_paused)
        if 0 < self._held_step_count < self.curriculum.min_steps_per_sample and seed is None:
            values = self._values
        else:
            self._held_step_count = 0
        self._undo_log.revert()
        for index, setter in self._setters.items():
            setter.apply(float(values[index]), self._undo_log)
        self._update_mujoco_constants()
        self._values, self._queue = np.asarray(values, np.float32), self._effects.initial_queue
        self._total_reward, self._success, self._history = 0.0, None, None
        observation, info = self.env.reset(seed=seed, options=options)
        for setter in self._setters.values():
            if isinstance(setter, AttributeSetter):
                setter.require_not_overwritten()
        return self._transform_observation(observation), info

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        action, self._queue = self._effects.delay_action(action, self._queue, self._values)
        for push in self._pushes:
            push.start_step(self._generator)
        observation, reward, terminated, truncated, info = self.env.step(action)
        for push in self._pushes:
            push.end_step()
        self._held_step_count += 1
        if self.config.adaptation is not None:
            self._total_reward += np.sum(reward)  # type: ignore[call-overload]
            self._success = info.get("is_success", info.get("success", self._success))
            if (terminated or truncated) and self._pinned.any():
                self._adapt_ranges(uses_success=self.config.adaptation.score == "success")
        return self._transform_observation(observation), reward, terminated, truncated, info

    def _adapt_ranges(self, uses_success: bool) -> None:
        curriculum, count = self.curriculum, self.curriculum.unreported_episode_count
        state = curriculum.range_state
        assert state is not None
        scores = np.array([[self._total_reward], [bool(self._success)]], np.float32)
        curriculum.range_state = self._ranges.adapt(state, self._pinned[None], *scores)
        if uses_success and count is not None:
            curriculum.unreported_episode_count = count + 1 if self._success is None else None
            if curriculum.unreported_episode_count == _UNREPORTED_EPISODE_LIMIT:
                logger.warning(
                    f"[adapt]: none of {_UNREPORTED_EPISODE_LIMIT} episodes reported is_success, "
                    'so no range has widened. If the environment never does, set score = "return".'
                )

    def _transform_observation(self, observation: object) -> object:
        observed, self._history = self._effects.transform_observation(
            observation,
            self._values.copy(),
            lambda _, x: self._generator.standard_normal(x),
            self._history,
        )
        return observed


def _find_mujoco_objects(env: object) -> tuple[Any, Any]:
    """Return the MjModel and MjData of `env`, or of a dm_control environment that it holds."""
    if hasattr(model := getattr(env, "model", None), "nbody"):
        return model, getattr(env, "data", None)
    for owner in (env, *vars(env).values()):
        if hasattr(getattr(physics := getattr(owner, "physics", owner), "model", None), "ptr"):
            return physics.model.ptr, physics.data.ptr  # type: ignore[attr-defined]
    return None, None
