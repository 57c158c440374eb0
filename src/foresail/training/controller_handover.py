"""Which steps of a run a user's controller takes: the warm-up, and episodes that go wrong."""

import math

import numpy as np

from foresail.core.timestep import TimeStep
from foresail.evaluation.controllers import Controllers

_FALLBACK_LENGTH = 200
# A fraction of all steps, so that a poor controller cannot keep the policy from acting.
_MAX_FALLBACK_FRACTION = 0.3


class ControllerHandover:
    """After the warm-up, the controller takes over at a reward below the warm-up's lowest.

    An imitating policy errs in states that the controller never visited. The controller's
    recovery limits the loss, and is the data that the policy lacks.
    """

    def __init__(self, controllers: Controllers, warmup_steps: int, env_count: int) -> None:
        self._controllers, self._warmup_steps = controllers, warmup_steps
        self._lowest_reward, self._remaining = math.inf, np.zeros(env_count, int)
        self.fallback_steps = 0

    @property
    def saved(self) -> list[float]:
        return [float(self._lowest_reward), self.fallback_steps]

    def restore(self, saved: list[float]) -> None:
        self._lowest_reward, self.fallback_steps = saved[0], int(saved[1])

    def choose_actions(
        self, step: int, timestep: TimeStep, policy_action: np.ndarray, active: np.ndarray
    ) -> np.ndarray:
        # It sees every observation, so that its state is current when it takes over.
        action, has_reward = self._controllers.act(timestep, active), active & ~timestep.first
        if step < self._warmup_steps:
            self._lowest_reward = np.min(timestep.reward[has_reward], initial=self._lowest_reward)
            return action
        is_allowed = self.fallback_steps <= _MAX_FALLBACK_FRACTION * step
        if is_allowed and math.isfinite(self._lowest_reward):
            starts = has_reward & (timestep.reward < self._lowest_reward) & (self._remaining == 0)
            self._remaining[starts] = _FALLBACK_LENGTH
        self._remaining[np.asarray(timestep.last)] = 0
        falls_back = active & (self._remaining > 0)
        self._remaining -= falls_back
        self.fallback_steps += int(falls_back.sum())
        return np.where(falls_back[:, None], action, policy_action)
