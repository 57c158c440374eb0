"""PuckPush with its last 8 observations and actions as input: the paper's baseline for memory."""

import gymnasium
import jax.numpy as jnp

from foresail.envs.tasks.puck_push import PuckPush

HISTORY_LENGTH, STEP_WIDTH = 8, 6 + 2


class PuckPushWithHistory(PuckPush):
    def __init__(self):
        super().__init__()
        self.observation_space["history"] = gymnasium.spaces.Box(
            -1, 1, (HISTORY_LENGTH, STEP_WIDTH)
        )

    def reset(self, key, params):
        state, observation, info = super().reset(key, params)
        history = jnp.tile(jnp.pad(observation["observation"], (0, 2)), (HISTORY_LENGTH, 1))
        return (state, history), observation | {"history": history}, info

    def step(self, key, state, action, params):
        state, history = state
        newest = jnp.concatenate([self._observe(state)["observation"], action])
        history = jnp.concatenate([newest[None], history[:-1]])
        state, observation, *outcome = super().step(key, state, action, params)
        return (state, history), observation | {"history": history}, *outcome
