"""Pendulum with its observations shifted by 1,000 and its rewards multiplied."""

import gymnasium
import numpy as np
from gymnasium import wrappers


def make_pendulum(factor):
    env = wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: factor * reward)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    return wrappers.TransformObservation(env, lambda observation: observation + 1000, space)
