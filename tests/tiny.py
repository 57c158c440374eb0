"""Tiny environments with known answers, and a tiny agent."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import foresail
from foresail.core.timestep import make_blank_timestep, make_rollout
from foresail.envs.factory import EnvFactory
from foresail.envs.randomization.config import Randomization

UNIT = spaces.Box(-1, 1, (1,))
RANDOMIZATION_EXAMPLES = Path(__file__).parents[1] / "examples" / "randomize"


class Counter(gymnasium.Env):
    """Observes its episode and time, with the time as the reward. Two endings alternate."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.episode, self.steps, self.closed = length, 0, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        over, odd = self.time == self.length, self.episode % 2 == 1
        info = {"duration": 2, "action_mask": [1, 0]} if self.time == 2 else {}
        return (
            np.float32([self.episode, self.time]),
            self.time,
            over and odd,
            over and not odd,
            info,
        )

    def close(self):
        self.closed = True


class Constant(gymnasium.Env):
    """Every reward is 1, and only a time limit ends the episode."""

    observation_space = UNIT

    def __init__(self, action_space=UNIT, limit=4, duration=1):
        self.action_space, self.limit, self.duration = action_space, limit, duration

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return np.zeros(1, "f4"), 1.0, False, self.time == self.limit, {"duration": self.duration}


class Cue(gymnasium.Env):
    """Shows a sign once, and rewards repeating it in the last step with 1. Chance scores 0.5."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, delay=3, continuous=False):
        self.delay, self.action_space = delay, UNIT if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        over, self.time = self.time == self.delay, self.time + 1
        right = (np.ravel(action)[0] > 0) == (self.sign > 0)
        return np.float32([0, self.time == self.delay]), float(over and right), over, False, {}


class Scripted(gymnasium.Wrapper):
    """Passes the result of one step through `fault`."""

    def __init__(self, env, at, fault):
        super().__init__(env)
        self.at, self.fault, self.count = at, fault, 0

    def step(self, action):
        self.count += 1
        result = self.env.step(action)
        return self.fault(*result) if self.count == self.at else result


class Walk(foresail.JaxEnv):
    """A noisy point that is rewarded for staying near zero."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    episode_limit = 7

    def __init__(self, discrete=False):
        self.discrete, self.action_space = discrete, spaces.Discrete(3) if discrete else UNIT

    def reset(self, key, params):
        position = jax.random.uniform(key, (1,), minval=-1)
        return position, position, {}

    def step(self, key, state, action, params):
        push = action - 1 if self.discrete else action
        position = state + 0.5 * push + 0.1 * jax.random.uniform(key, (1,), minval=-1)
        return position, position, -jnp.abs(position[0]), jnp.abs(position[0]) > 2, {}


class CounterState(NamedTuple):
    policy: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Idle(foresail.Agent):
    """A user's own agent, quick to compile. It takes action zero and counts its updates."""

    growth: float = 1.0

    def init(self, key, spec):
        return CounterState(jnp.ones(spec.actions.size))

    def act(self, policy, memory, timestep, key):
        return jnp.zeros((len(memory), len(policy))), memory, {}

    def update(self, state, batch, key):
        return CounterState(state.policy * self.growth + 1), {"seen": batch.weight.sum()}


def make_single_rollout(
    spec, observations, first, terminated=(), truncated=(), rewards=None, length=None
):
    """A rollout of one environment, from its observations and the numbers of its special rows."""
    count = len(observations)
    rows = make_blank_timestep(spec, count)._replace(
        observation={"observation": np.reshape(observations, (count, *spec.observations[0].shape))},
        reward=np.float32(np.zeros(count) if rewards is None else rewards),
        first=np.isin(np.arange(count), first),
        terminated=np.isin(np.arange(count), terminated),
        truncated=np.isin(np.arange(count), truncated),
    )
    rows.observation["observation"] = rows.observation["observation"].astype(
        spec.observations[0].stored_dtype
    )
    rows = jax.tree.map(lambda x: x[:, None], rows)
    action, memory = np.zeros((count - 1, 1, spec.actions.size), "f4"), np.zeros((count - 1, 1, 0))
    return make_rollout(
        rows, action, memory, {}, np.int32([count - 1 if length is None else length])
    )


def sample_example_dynamics(env, example_name):
    """Return the dynamics that two environments sample from a file in examples/randomize."""
    randomization = Randomization.of(RANDOMIZATION_EXAMPLES / f"{example_name}.toml")
    with EnvFactory(env, randomization=randomization) as source:
        return source.make_vector(2, 0).reset(0).observation["dynamics"]


def have_same_weights(one, other):
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


class Tank(gymnasium.Env):
    """Four steps at a random level. The reward is −|pump − 6|, and a pump above 5 costs 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, target=6.0):
        self.target, self.steps = target, 0

    def set_target(self, target):
        self.target = target
        return target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.level = 0, self.np_random.uniform(0, 1)
        return np.float32([self.time, self.level]), {}

    def step(self, action):
        self.time, self.steps, pump = self.time + 1, self.steps + 1, float(action[0])
        info = {"bill": pump * self.level, "cost": float(pump > 5), "note": "text"}
        observation = np.float32([self.time, self.level])
        return observation, -abs(pump - self.target), False, self.time == 4, info


def pump_four(observation):
    return [4.0]
