"""PuckPush with an episode that ends at success."""

from foresail.envs.tasks.puck_push import PuckPush


class TerminatingPuckPush(PuckPush):
    def step(self, key, state, action, params):
        state, observation, reward, _, info = super().step(key, state, action, params)
        return state, observation, reward, info["is_success"], info

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.compute_reward(achieved_goal, desired_goal, info) == 0
