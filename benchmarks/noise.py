"""An environment with negligible step time, for measuring foresail's overhead."""

import gymnasium
import numpy as np


class Noise(gymnasium.Env):
    def __init__(self, shape=(4,), discrete=False):
        box_options = {"dtype": np.uint8, "low": 0} if len(shape) > 1 else {"low": -1}
        self.observation_space = gymnasium.spaces.Box(high=255, shape=shape, **box_options)
        self.action_space = (
            gymnasium.spaces.Discrete(4) if discrete else gymnasium.spaces.Box(-1, 1, (2,))
        )
        self._observations = [self.observation_space.sample() for _ in range(7)]

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._observations[0], {}

    def step(self, action):
        self._time += 1
        return self._observations[self._time % 7], self._time % 3, False, self._time == 200, {}
