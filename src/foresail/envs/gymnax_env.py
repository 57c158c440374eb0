"""gymnax environments as `JaxEnv`."""

from typing import Any

import gymnasium
import jax
import numpy as np

from foresail.envs.jax_env import JaxEnv, ResetResult, StepResult


def is_gymnax(env: object) -> bool:
    return hasattr(env, "default_params") and hasattr(env, "step_env")


class GymnaxEnv(JaxEnv[object, object, object]):
    def __init__(self, env: Any, params: object = None) -> None:
        from gymnax.environments.environment import Environment

        self.env, self.params = env, env.default_params if params is None else params
        self.observation_space = _convert_space(env.observation_space(self.params))
        self.action_space = _convert_space(env.action_space(self.params))
        self.episode_limit = int(self.params.max_steps_in_episode)
        # The default `step` prepares a reset that we would discard. A wrapper's may do more.
        self._has_default_step = getattr(type(env), "step", None) is Environment.step

    def reset(self, key: jax.Array, params: object) -> ResetResult[object]:
        observation, state = self.env.reset(key, params)
        return state, observation, {}

    def step(
        self, key: jax.Array, state: object, action: object, params: object
    ) -> StepResult[object]:
        if self._has_default_step:
            observation, state, reward, terminated, info = self.env.step_env(
                key, state, action, params
            )
            info = {**info, "truncated": self.env.is_truncated(state, params)}
        else:
            _, state, reward, terminated, _, info = self.env.step(key, state, action, params)
            observation = info["final_observation"]
        return state, observation, reward, terminated, info


def _convert_space(space: Any) -> gymnasium.Space:
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, dict):
            return gymnasium.spaces.Dict(
                {k: _convert_space(part) for k, part in space.spaces.items()}
            )
        return gymnasium.spaces.Tuple([_convert_space(part) for part in space.spaces])
    if hasattr(space, "n"):
        return gymnasium.spaces.Discrete(space.n)
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high)
