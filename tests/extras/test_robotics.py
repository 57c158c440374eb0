"""Tests that need the robotics extra, and so run on the oldest supported MuJoCo."""

import numpy as np
import pytest
from gymnasium_robotics.utils.rotations import euler2quat
from tiny import sample_example_dynamics

import foresail
from foresail.core.timestep import make_blank_timestep
from foresail.envs.factory import EnvFactory
from foresail.envs.goals import HostGoalReward


@pytest.mark.parametrize(
    ("env", "example_name"), [("FetchPush-v4", "fetch_push"), ("FetchSlide-v4", "fetch_slide")]
)
def test_the_example_files_randomize_the_fetch_tasks(env, example_name):
    first, second = sample_example_dynamics(env, example_name)
    assert (first != second).all()


def test_hindsight_trains_on_fetch_and_reports_success():
    agent = foresail.SAC(hidden=[4], hindsight=True, batch_size=8, warmup_steps=20)
    run = foresail.train(agent, "FetchReach-v4", 40, max_episode_steps=5, eval_episodes=1)
    assert run.metrics[-1]["updates"] > 0
    assert run.metrics[-1]["eval_length"] == 5 and "eval_success_rate" in run.metrics[-1]


def test_relabelled_rewards_of_the_pen_task_equal_those_of_single_goals():
    """Its compute_reward accepts a batch, but then does not ignore the rotation about z."""
    with EnvFactory("HandManipulatePen-v1") as factory:
        vector, env = factory.make_vector(1, 0), factory.first.unwrapped
        goal_reward, generator = HostGoalReward(factory, vector), np.random.default_rng(0)
        angles = generator.normal(size=(2, 50, 3)) * [0.03, 0.03, 1]
        achieved, desired = np.float32(np.dstack([np.zeros((2, 50, 3)), euler2quat(angles)]))
        goals = {"achieved_goal": achieved, "desired_goal": 0 * desired}
        rows = make_blank_timestep(factory.spec, 50)._replace(observation=goals)
        rewards = goal_reward(rows, {"desired_goal": desired}, np.ones(50, bool))[0]
        expected = [env.compute_reward(x, y, {}) for x, y in zip(achieved, desired, strict=True)]
        assert rewards.tolist() == expected != env.compute_reward(achieved, desired, {}).tolist()
