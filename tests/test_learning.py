"""Agents on tiny tasks with known answers."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from tiny import UNIT, Constant, Cue, Walk

import foresail
from foresail import DDPG, DQN, PPO, SAC, TD3, VPN, NStepQ, Reinforce

SMALL = {"hidden": (16,), "learning_rate": 1e-2}


def get_agent_name(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize(
    "agent",
    [
        PPO(gamma=0.8, rollout_length=32, **SMALL),
        DDPG(gamma=0.8, tau=0.2, exploration="ou", **SMALL),
        NStepQ(gamma=0.8, target_steps=64, final_epsilon=(0.1, 0.5), **SMALL),
        DQN(gamma=0.8, target_steps=32, prioritization=0.5, updates_per_step=1, **SMALL),
    ],
    ids=get_agent_name,
)
@pytest.mark.extended(always=["ppo", "dqn"])
def test_values_bootstrap_through_time_limits_and_discount_by_duration(agent):
    space = UNIT if agent.name == "ddpg" else spaces.Discrete(2)
    run = foresail.train(agent, lambda: Constant(space, duration=2), 4000, num_envs=2, eval_every=0)
    value = jax.jit(run.critic)(np.zeros(1), np.zeros(space.shape, space.dtype))
    assert value == pytest.approx(1 / (1 - 0.8**2), rel=0.03)


@pytest.mark.parametrize(
    ("agent", "steps"),
    [
        (
            Reinforce(memory="gru", memory_size=8, rollout_length=50, chunk_length=10, **SMALL),
            12_000,
        ),
        (Reinforce(preset="paper", loss="l2", rollout_length=50, gamma=0.9), 12_000),
        (PPO(memory="lstm", memory_size=8, memory_layers=2, **SMALL), 6000),
        (TD3(memory="gru", memory_size=8, window=4, burn_in=0, batch_size=16, **SMALL), 3000),
        (NStepQ(memory="gru", memory_size=8, **SMALL), 8000),
        (DQN(memory="lstm", memory_size=8, window=4, burn_in=1, batch_size=16, **SMALL), 5000),
    ],
    ids=get_agent_name,
)
@pytest.mark.extended(always=["td3"])
def test_memory_recalls_each_episodes_own_cue(agent, steps):
    env = functools.partial(Cue, continuous=agent.name == "td3")
    run = foresail.train(agent, env, steps, num_envs=2, eval_every=steps, eval_episodes=24)
    assert run.metrics[-1]["eval_return"] == 1


class Match(gymnasium.Env):
    """One step, in which each part of the action should match a part of the observation."""

    observation_space = spaces.Dict(
        {
            "image": spaces.Box(0, 255, (1, 6, 6), np.uint8),
            "more": spaces.Tuple([spaces.Discrete(2, start=5), spaces.Box(999, 1001, ())]),
        }
    )

    def __init__(self, parts, reward_scale=1.0):
        self.reward_scale = reward_scale
        choices = {
            "pick": spaces.MultiDiscrete([3, 2], start=[-1, 0]),
            "push": spaces.Box(0, 10, (1,), np.float64),
        }
        self.action_space = spaces.Dict({part: choices[part] for part in parts})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = bright, which, high = self.np_random.integers(2, size=3)
        self.observation = {
            "image": np.full((1, 6, 6), 255 * bright, "u1"),
            "more": (5 + which, 999.5 + high),
        }
        return self.observation, {"action_mask": ([1, 1, 0], [1, 1])}

    def step(self, action):
        assert self.action_space.contains(action)
        error = 0.0
        if "pick" in action:
            assert action["pick"][0] != 1, "an illegal action"
            error += np.abs(action["pick"] + [1, 0] - self.bits[:2]).sum()
        if "push" in action:
            error += abs(action["push"][0] - 3 - 4 * self.bits[2]) / 4
        return self.observation, self.reward_scale * (1 - error), True, False, {}


@pytest.mark.parametrize(
    ("agent", "parts", "reward_scale", "steps"),
    [
        (PPO(convolutions=[(2, 3, 2)], **SMALL), ["pick", "push"], 1e4, 5000),
        (Reinforce(rollout_length=50, **SMALL), ["pick", "push"], 1e-4, 10_000),
        (SAC(convolutions=[(2, 3, 2)], **SMALL), ["push"], 1e-4, 1500),
        (DQN(**SMALL), ["pick"], 1e4, 1500),
        (
            VPN(latent_size=8, prediction_steps=2, depth=2, random_replay=200, **SMALL),
            ["pick"],
            1,
            3000,
        ),
    ],
    ids=get_agent_name,
)
@pytest.mark.extended(always=["dqn"])
def test_nested_spaces_masks_and_any_scale_of_reward(agent, parts, reward_scale, steps, tmp_path):
    env = Match(parts, reward_scale)
    foresail.train(
        agent, lambda: Match(parts, reward_scale), steps, num_envs=2, eval_every=0, out=tmp_path
    )
    policy, rewards = foresail.load(tmp_path), []
    for seed in range(24):
        observation, info = env.reset(seed=seed)
        rewards.append(env.step(policy.act(observation, action_mask=info["action_mask"])[0])[1])
    assert np.mean(rewards) / reward_scale > 0.85


class RewardedWalk(Walk):
    """With only negative rewards and γ = 0.99, terminating early would be optimal."""

    def step(self, *arguments):
        state, observation, reward, *rest = super().step(*arguments)
        return state, observation, reward + 1, *rest


@pytest.mark.parametrize(("name", "steps"), [("sac", 1500), ("vpn", 24_000)])
@pytest.mark.extended(always=["sac"])
def test_the_defaults_learn(name, steps):
    env = RewardedWalk(discrete=name == "vpn")
    run = foresail.train(name, env, steps, eval_every=steps, eval_episodes=100)
    # Standing still scores 3.5. The optimum is about 6.5, or 6 with discrete actions.
    assert run.metrics[-1]["eval_return"] > (5.7 if name == "vpn" else 6.2)
