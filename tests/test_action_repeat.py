import gymnasium
import jax
import numpy as np
import pytest
from tiny import Constant, Counter, Idle, Walk

import foresail
from foresail import UsageError
from foresail.envs.factory import EnvFactory


def collect_timesteps(vector, action, count):
    timesteps = [vector.reset(0), *(vector.step(np.float32(action)) for _ in range(count))]
    return jax.tree.map(lambda *x: np.stack(x), *timesteps)


def test_rewards_are_summed_until_each_episode_ends():
    lengths = iter([5, 2])
    with EnvFactory(lambda: Counter(next(lengths)), action_repeat=3) as factory:
        timesteps = collect_timesteps(factory.make_vector(2, 0), [[0], [0]], 3)
    assert timesteps.reward.T.tolist() == [[0, 1 + 2 + 3, 4 + 5, 0], [0, 1 + 2, 0, 1 + 2]]
    assert timesteps.observation["observation"][..., 1].T.tolist() == [[0, 3, 5, 0], [0, 2, 0, 2]]
    assert timesteps.last.T.tolist() == [[0, 0, 1, 0], [0, 1, 0, 1]]
    assert (timesteps.duration == 1).all()


def test_an_action_is_not_repeated_once_it_is_illegal():
    with EnvFactory(lambda: Counter(9), action_repeat=4) as factory:
        timesteps = collect_timesteps(factory.make_vector(2, 0), [[0], [1]], 1)
    assert timesteps.observation["observation"][1, :, 1].tolist() == [4, 2]


class Clock(Walk):
    def step(self, key, state, action, params):
        return state + 1, state + 1, 1.0, False, {}


def test_a_jax_environment_repeats_up_to_its_time_limit():
    with EnvFactory(Clock, action_repeat=3) as factory:
        timesteps = collect_timesteps(factory.make_vector(1, 0), [[0]], 4)
        assert factory.spec.episode_limit == 3
    assert timesteps.reward[:, 0].tolist() == [0, 3, 3, 1, 0]
    assert timesteps.truncated[:, 0].tolist() == [0, 0, 0, 1, 0]


def test_a_pool_steps_only_the_environments_whose_episodes_continue():
    pytest.importorskip("envpool")
    with EnvFactory("envpool/CartPole-v1", action_repeat=4) as factory:
        timesteps = collect_timesteps(factory.make_vector(6, 0), [[1]] * 6, 4)
    with EnvFactory("envpool/CartPole-v1") as factory:
        single_steps = collect_timesteps(factory.make_vector(6, 0), [[1]] * 6, 12)
    lengths, env_indices = single_steps.last.argmax(axis=0), np.arange(6)
    assert len(set(lengths)) > 1
    ends = timesteps.last.argmax(axis=0)
    assert timesteps.reward.cumsum(axis=0)[ends, env_indices].tolist() == lengths.tolist()
    np.testing.assert_array_equal(
        timesteps.observation["observation"][ends, env_indices],
        single_steps.observation["observation"][lengths, env_indices],
    )


def test_steps_count_actions_and_the_policy_records_the_repeat(tmp_path):
    env = Counter(6)
    foresail.train(Idle(), env, 12, action_repeat=2, out=tmp_path)
    assert env.steps == 24
    policy = foresail.load(tmp_path, agent=Idle)
    result = foresail.evaluate(policy, lambda: Counter(6), episodes=1)
    assert (policy.action_repeat, result.returns, result.lengths) == (2, (21,), (3,))


@pytest.mark.extended
def test_hindsight_trains_with_a_repeat():
    agent = foresail.SAC(hindsight=True, hidden=(8,), batch_size=8, warmup_steps=40)
    run = foresail.train(agent, "foresail/PuckPush-v0", 100, action_repeat=2, eval_every=0)
    assert run.metrics[-1]["updates"] > 0
    assert {row["episode_length"] for row in run.metrics if "episode_length" in row} == {20}


def test_a_vector_environment_is_refused():
    with pytest.raises(UsageError, match="action_repeat=2 cannot step"):
        EnvFactory(lambda: gymnasium.vector.SyncVectorEnv([Constant]), action_repeat=2)
