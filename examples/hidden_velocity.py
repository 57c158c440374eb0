"""Classic tasks with their velocities hidden, which only a policy with memory can solve.

foresail train ppo examples/hidden_velocity.py:cartpole --memory gru
foresail train sac examples/hidden_velocity.py:pendulum --memory gru --steps 30k
"""

import gymnasium
import numpy as np


def mask_observation(env_id, indices, **kwargs):
    env = gymnasium.make(env_id, **kwargs)
    mask = np.ones(env.observation_space.shape, np.float32)
    mask[indices] = 0
    return gymnasium.wrappers.TransformObservation(env, lambda x: x * mask, env.observation_space)


def cartpole(**kwargs):
    return mask_observation("CartPole-v1", [1, 3], **kwargs)


def pendulum(**kwargs):
    return mask_observation("Pendulum-v1", [2], **kwargs)
