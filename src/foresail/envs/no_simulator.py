"""The environment `none`: the spaces of a plant that is known only by its logs."""

from typing import Any, Never

import gymnasium
import numpy as np
from gymnasium import spaces

from foresail.core.errors import UsageError

NO_SIMULATOR = "none"


class NoSimulator(gymnasium.Env):
    def __init__(self, observation_size: int, action_bounds: list, is_discrete: bool) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (observation_size,))
        low, high = np.array(action_bounds, np.float32).T
        if not is_discrete:
            self.action_space = spaces.Box(low, high)
        elif (low % 1).any() or (high % 1).any():
            raise UsageError(f"Discrete actions need integer action_bounds; got {action_bounds}.")
        elif len(low) == 1:
            self.action_space = spaces.Discrete(int(high[0] - low[0]) + 1, start=int(low[0]))
        else:
            self.action_space = spaces.MultiDiscrete(high - low + 1, start=low)

    def reset(self, **keywords: Any) -> Never:
        raise UsageError("This run has no simulator. Name an environment with env.")
