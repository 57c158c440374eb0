"""The interface of an environment written in JAX."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium
import jax
import numpy as np

type ResetResult[State] = tuple[State, object, dict[str, Any]]
type StepResult[State] = tuple[State, object, jax.Array, jax.Array, dict[str, Any]]


class JaxEnv[State, Action, Params](ABC):
    """One environment as pure functions. foresail maps, resets and truncates it.

    `info` may hold `action_mask`, `duration`, `is_success` and `truncated`. A goal environment
    adds `compute_reward(achieved_goal, desired_goal, info)` for a single pair of goals and, if
    reaching the goal ends the episode, `compute_terminated`.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    episode_limit: int | None = None
    params: Any = None
    """A dataclass or named tuple of the numbers that `randomize` may change."""
    privileged_keys: tuple[str, ...] = ()
    """The keys of the observation that only a critic may read."""
    costly_reset: bool = False
    """Compute initial states in bulk, instead of one at every step in case it is needed."""

    @abstractmethod
    def reset(self, key: jax.Array, params: Params) -> ResetResult[State]:
        """Return the state, the observation and `info`."""

    @abstractmethod
    def step(
        self, key: jax.Array, state: State, action: Action, params: Params
    ) -> StepResult[State]:
        """Return the state, the observation, the reward, whether it terminated, and `info`."""

    def adapt(self, params: Params, states: State, last: jax.Array, success: jax.Array) -> Params:
        """Return the parameters for the next step, from all instances [N], as for a curriculum."""
        return params

    def held_out(self) -> JaxEnv:
        """Return the version to evaluate, for a task that keeps some levels out of training."""
        return self

    def render(self, state: State) -> np.ndarray:
        """Return an RGB image of a state."""
        raise NotImplementedError
