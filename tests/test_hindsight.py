import dataclasses
import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from replay_agent import IdleWithReplay
from tiny import UNIT, Idle

import foresail
from foresail import DQN, RDPG, STEVE, ReplayPlan
from foresail.backend.runtime import FlatPyTree, make_key_data, take, wrap_key_data
from foresail.data.hindsight import relabel
from foresail.data.replay import Replay
from foresail.envs.factory import EnvFactory
from foresail.envs.goals import HostGoalReward
from foresail.training.components import make_driver

LINE = spaces.Box(0, 99, (1,))
GOALS = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], LINE))


class LineEnv(gymnasium.Env):
    """Advances by one at each step, for six steps. Every other episode's goal is unreachable."""

    observation_space, action_space, terminates, episode = GOALS, UNIT, False, 0

    def get_observation(self):
        position, goal = np.float32([self.position]), np.float32([4 if self.episode % 2 else 50])
        return {"observation": position, "achieved_goal": position, "desired_goal": goal}

    def reset(self, *, seed=None, options=None):
        self.position, self.episode = 0, self.episode + 1
        return self.get_observation(), {}

    def step(self, action):
        self.position += 1
        observation, info = self.get_observation(), {"effort": self.position / 8, "note": "text"}
        reward = self.compute_reward(
            observation["achieved_goal"], observation["desired_goal"], info
        )
        return (
            observation,
            reward,
            self.terminates and self.position == observation["desired_goal"][0],
            self.position == 6,
            info,
        )

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(axis=-1)


class UnbatchedReward(LineEnv):
    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > 0)


class ReadsInfo(LineEnv):
    def compute_reward(self, achieved, desired, info):
        return -float(achieved[0] != desired[0]) - info["effort"]


class TerminatesAtGoal(LineEnv):
    terminates = True


class HasComputeTerminated(TerminatesAtGoal):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1)


def collect_rollout(env):
    with EnvFactory(env) as factory:
        vector, spec = factory.make_vector(1, 0), dataclasses.replace(factory.spec, steps=99)
        goal_reward = HostGoalReward(factory, vector)
        driver = make_driver(Idle(rollout_length=35), spec, factory, vector, 0, 0)
        rollout = driver.collect(FlatPyTree.of(np.ones(1)), 0, 99, lambda step: False)
    return spec, goal_reward, rollout


@functools.partial(jax.jit, static_argnums=0)
def store_and_sample(replay, rollout):
    storage = replay.add(replay.init(take(rollout.timestep, 0)), rollout)
    return replay.sample(storage, 1, 0.0, wrap_key_data(make_key_data(0)))


def sample_windows(spec, rollout, strategy):
    replay = Replay(ReplayPlan(size=99, batch_size=400, window=3, hindsight=strategy), spec, 35)
    return jax.tree.map(np.asarray, store_and_sample(replay, rollout))


@pytest.mark.parametrize(
    ("env", "strategy"),
    [
        (LineEnv, "future"),
        (UnbatchedReward, "final"),
        (ReadsInfo, "episode"),
        (TerminatesAtGoal, "future"),
        (HasComputeTerminated, "episode"),
    ],
)
def test_relabelled_windows_match_the_environment(env, strategy):
    spec, goal_reward, rollout = collect_rollout(env)
    sample = sample_windows(spec, rollout, strategy)
    batch = relabel(sample.batch, sample.goal, sample.is_relabelled, goal_reward)
    rows, valid = batch.timestep, batch.valid
    position, goal = (rows.observation[key][..., 0] for key in ("achieved_goal", "desired_goal"))
    assert (goal == goal[0])[1:][valid].all()
    expected = -1.0 * (position != goal) - position / 8 * (env is ReadsInfo)
    np.testing.assert_array_equal(rows.reward[1:][valid], expected[1:][valid])
    np.testing.assert_array_equal(
        rows.terminated[1:][valid], (env.terminates & (position == goal))[1:][valid]
    )
    assert not (valid[1:] & rows.terminated[1:-1]).any()
    assert sample.is_relabelled.mean() == pytest.approx(0.8, abs=0.06)
    goal_offsets = (goal[0] - position[0])[sample.is_relabelled & valid[0]]
    assert (goal_offsets.min() > 0) == (strategy != "episode")
    assert strategy != "final" or np.mean(goal[0][sample.is_relabelled] == 6) > 0.9


class BitFlip(gymnasium.Env):
    """Flip one of ten bits at a time to match a goal. A random policy rarely succeeds."""

    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], spaces.MultiBinary(10))
    )
    action_space = spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, 10), dtype=np.int8)
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        reward = self.compute_reward(self.bits, self.goal, {})
        observation = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return observation, reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(axis=-1)


class PointGoal(foresail.JaxEnv):
    """A point has to stop within 0.2 of a goal in the plane."""

    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], spaces.Box(-9, 9, (2,)))
    )
    action_space, episode_limit = spaces.Box(-1, 1, (2,)), 8

    def reset(self, key, params):
        observation = dict(
            zip(self.observation_space, jax.random.uniform(key, (2, 2), minval=-1), strict=True)
        )
        return observation, observation, {}

    def step(self, key, state, action, params):
        observation = state | {"achieved_goal": state["achieved_goal"] + 0.5 * action}
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {})
        return observation, observation, reward, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (((achieved - desired) ** 2).sum() > 0.2**2)


class NestedGoalEnv(LineEnv):
    """The goal is a Dict with a Tuple in it."""

    goal_space = spaces.Dict(position=LINE, parts=spaces.Tuple([LINE, spaces.Discrete(99)]))
    observation_space = spaces.Dict(achieved_goal=goal_space, desired_goal=goal_space)

    def get_observation(self):
        observation = super().get_observation()
        goals = {key: observation[key] for key in self.observation_space}
        return {key: {"position": x, "parts": (x + 1, int(x[0]))} for key, x in goals.items()}

    def step(self, action):
        self.position += 1
        observation = self.get_observation()
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {})
        return observation, reward, False, self.position == 6, {}

    def compute_reward(self, achieved, desired, info):
        offset = (desired["parts"][0] - achieved["position"])[..., 0]
        return -abs(offset) - (achieved["parts"][1] != desired["parts"][1])


class Grid(LineEnv):
    """Moves in float64 steps of 0.1, so rounding decides whether it is within 0.1 of the goal."""

    def get_observation(self):
        goal = np.array([(self.episode + 3) * 0.1])
        return dict.fromkeys(GOALS, np.array([(self.episode + self.position) * 0.1])) | {
            "desired_goal": goal
        }

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (abs(achieved - desired)[..., 0] > 0.1)


class ReplacesGoal(LineEnv):
    """The observation already has the next goal when the reward is for the previous one."""

    def step(self, action):
        _, reward, *rest = super().step(action)
        self.episode += reward == 0
        return self.get_observation(), reward, *rest


class MisreadsBatches(LineEnv):
    """Accepts any batch, but on a batch its reward is wrong for one pair of goals."""

    def compute_reward(self, achieved, desired, info):
        is_wrong = (achieved.ndim == 2) & (achieved == 2) & (desired == 4)
        return super().compute_reward(achieved, desired, info) + is_wrong[..., 0]


@pytest.mark.parametrize(
    "env",
    [LineEnv, UnbatchedReward, ReadsInfo, HasComputeTerminated, NestedGoalEnv, MisreadsBatches],
)
def test_relabelling_with_the_true_goal_gives_the_real_reward(env):
    spec, goal_reward, rollout = collect_rollout(env)
    assert not goal_reward.find_mismatch(rollout).any()
    sample = sample_windows(spec, rollout, "future")
    real = sample.batch.timestep
    assert sample.goal.keys() == {desired.name for _, desired in spec.goal_pairs}
    true_goal = {name: real.observation[name][0] for name in sample.goal}
    blank = sample.batch._replace(timestep=real._replace(reward=np.full_like(real.reward, np.nan)))
    relabelled = relabel(blank, true_goal, np.ones_like(sample.is_relabelled), goal_reward).timestep
    valid = sample.batch.valid
    np.testing.assert_array_equal(relabelled.reward[1:][valid], real.reward[1:][valid])
    np.testing.assert_array_equal(relabelled.terminated[1:][valid], real.terminated[1:][valid])


@pytest.mark.parametrize("env", [Grid, ReplacesGoal])
def test_rounding_and_a_replaced_goal_are_not_a_mismatch(env):
    _, goal_reward, rollout = collect_rollout(env)
    rows = rollout.timestep
    computed = env().compute_reward(*(rows.observation[key] for key in list(GOALS)[:2]), {})
    assert (computed != rows.reward)[1:][rollout.valid].any()
    assert not goal_reward.find_mismatch(rollout).any()


class ScaledPointGoal(PointGoal):
    def step(self, key, state, action, params):
        state, observation, reward, *rest = super().step(key, state, action, params)
        return state, observation, 100 * (reward + 1), *rest


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: TransformReward(LineEnv(), lambda x: 100 * (x + 1)), "returned 0 where .* -1"),
        (lambda: TransformReward(LineEnv(), lambda x: x or 5), "returned 5 where .* -?0"),
        (ScaledPointGoal, "returned 0 where .* -1"),
    ],
    ids=["affine", "only_at_the_goal", "jax"],
)
def test_a_reward_that_compute_reward_does_not_reproduce_raises_usage_error(env, message):
    with pytest.raises(foresail.UsageError, match=message):
        foresail.train(IdleWithReplay(hindsight="future"), env, 64, eval_every=0)


def test_rdpg_keeps_hindsight_on_nested_goals():
    spec = foresail.Spec.of(NestedGoalEnv.observation_space, UNIT, steps=100)
    assert RDPG().resolve(spec).replay_plan(spec).hindsight


SMALL = {"gamma": 0.9, "hidden": (64, 64), "learning_rate": 3e-3}


@pytest.mark.parametrize(
    ("agent", "env", "steps"),
    [
        (DQN(hindsight=True, updates_per_step=0.5, **SMALL), BitFlip, 20_000),
        (
            RDPG(memory_size=16, updates_per_step=0.5, log_tensor_norms=True, **SMALL),
            PointGoal,
            6000,
        ),
        (
            STEVE(
                hindsight=True,
                n_step=2,
                horizon=1,
                model_hidden=(32,),
                updates_per_step=0.5,
                **SMALL,
            ),
            PointGoal,
            6000,
        ),
    ],
    ids=["dqn", "rdpg", "steve"],
)
@pytest.mark.extended(always=["dqn"])
def test_hindsight_solves_sparse_goals(agent, env, steps):
    run = foresail.train(
        agent, env, steps, max_episode_steps=10, eval_every=steps, eval_episodes=40
    )
    assert run.metrics[-1]["eval_success_rate"] >= 0.8
    assert (
        "critic_gradient_norm/trunk.layers.0.weight" in run.metrics[-1]
    ) == agent.log_tensor_norms
