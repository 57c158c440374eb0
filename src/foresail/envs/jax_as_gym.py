"""A JAX environment behind Gymnasium's interface, for other libraries and for rendering."""

from typing import Any

import gymnasium
import jax
import numpy as np

from foresail.backend.runtime import make_key_data, wrap_key_data
from foresail.envs.jax_env import JaxEnv
from foresail.envs.tasks import make_task


class JaxAsGym(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, env: JaxEnv, render_mode: str | None = None) -> None:
        self.task, self.render_mode, self.params = env, render_mode, env.params
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = jax.jit(lambda key_data, params: env.reset(wrap_key_data(key_data), params))
        self._step = jax.jit(lambda key_data, *rest: env.step(wrap_key_data(key_data), *rest))
        if hasattr(env, "compute_reward"):
            reward = jax.numpy.vectorize(
                lambda a, b: env.compute_reward(a, b, {}), signature="(n),(n)->()"
            )
            self.compute_reward = lambda achieved, desired, info: np.array(
                reward(achieved, desired)
            )

    def _sample_key_data(self) -> np.ndarray:
        return make_key_data(int(self.np_random.integers(2**32)))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[object, dict]:
        super().reset(seed=seed)
        self.state, *outputs = self._reset(self._sample_key_data(), self.params)
        self._age = 0
        return jax.tree.map(np.array, tuple(outputs))

    def step(self, action: object) -> tuple[object, float, bool, bool, dict]:
        self.state, *outputs = self._step(
            self._sample_key_data(), self.state, np.asarray(action), self.params
        )
        observation, reward, terminated, info = jax.tree.map(np.array, outputs)
        self._age += 1
        truncated = self._age == self.task.episode_limit and not terminated
        return observation, float(reward), bool(terminated), truncated, info

    def render(self) -> Any:
        return self.task.render(self.state) if self.render_mode else None


def make_gym_task(task: str, render_mode: str | None = None, **kwargs: object) -> JaxAsGym:
    return JaxAsGym(make_task(task, **kwargs), render_mode)
