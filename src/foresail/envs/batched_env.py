"""A simulator that steps all its environments in one call, with Isaac Lab's interface."""

import sys
from typing import Any

import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict
from gymnasium.vector import AutoresetMode, VectorEnv

from foresail.backend.runtime import take

_POLICY_GROUP = "policy"


def is_batched(env: object) -> bool:
    core = getattr(env, "unwrapped", env)
    return not isinstance(core, VectorEnv) and getattr(core, "is_vector_env", False) is True


class BatchedEnv(VectorEnv):
    """It resets an environment within the step that ends its episode, and reuses its tensors."""

    def __init__(self, env: Any) -> None:
        self._env, self._core = env, getattr(env, "unwrapped", env)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = self._core.num_envs
        self.single_observation_space = space = self._core.single_observation_space
        self.single_action_space = self._core.single_action_space
        limit = getattr(self._core, "max_episode_length", None)
        self.spec = EnvSpec("Batched", max_episode_steps=limit and int(limit))
        groups = set(space.keys()) if isinstance(space, Dict) else set()
        self.privileged_keys = tuple(sorted(groups - {_POLICY_GROUP})) * (_POLICY_GROUP in groups)
        if hasattr(getattr(self._core, "cfg", None), "compute_final_obs"):
            self._core.cfg.compute_final_obs = True

    def __getattr__(self, name: str) -> Any:
        """Give `call_envs` the simulator's own methods."""
        return getattr(self._core, name)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, dict]:
        observation, _ = self._env.reset(seed=seed)
        self._uses_torch = any(hasattr(x, "cpu") for x in jax.tree.leaves(observation))
        self._observation = _copy_to_host(observation)
        return self._observation, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if self._uses_torch:
            as_tensor = sys.modules["torch"].as_tensor
            actions = jax.tree.map(lambda x: as_tensor(x, device=self._core.device), actions)
        *results, extras = self._env.step(actions)
        observation, reward, terminated, truncated = _copy_to_host(results)
        info = {
            key: _copy_to_host(value)
            for key, value in extras.items()
            if tuple(getattr(value, "shape", ()))[:1] == (self.num_envs,)
        }
        if (ended := np.logical_or(terminated, truncated)).any():
            # Without a final observation, the one before it is the closest state to bootstrap from.
            final = _copy_to_host(extras.get("final_obs", self._observation))
            finals = [take(final, i) if is_last else None for i, is_last in enumerate(ended)]
            info |= {"final_obs": finals, "final_info": dict(info)}
        self._observation = observation
        return observation, reward, terminated, truncated, info


def _copy_to_host(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.array(x.cpu().numpy() if hasattr(x, "cpu") else x), tree)
