"""A simulator with Isaac Lab's interface."""

import types

import gymnasium
import numpy as np
import pytest

import foresail
from foresail.envs.factory import EnvFactory

BOX = gymnasium.spaces.Box(-np.inf, np.inf, (1,))


class BatchedCounter(gymnasium.Env):
    """Environment 0 terminates after two steps, and environment 1 is truncated after three."""

    is_vector_env, num_envs, max_episode_length = True, 2, 3
    single_observation_space = gymnasium.spaces.Dict({"policy": BOX, "critic": BOX})
    single_action_space = BOX
    action_space = gymnasium.vector.utils.batch_space(BOX, 2)

    def __init__(self, has_final_observations=True):
        self.counts, self.extras = np.zeros((2, 1), "f4"), {"log": {}}
        if has_final_observations:
            self.cfg = types.SimpleNamespace(compute_final_obs=False)

    def reset(self, seed=None, options=None):
        self.counts[:] = 0
        return {"policy": self.counts, "critic": -self.counts}, self.extras

    def step(self, action):
        self.counts += 1
        terminated, truncated = self.counts[:, 0] == [2, -1], self.counts[:, 0] == 3
        if (terminated | truncated).any() and hasattr(self, "cfg") and self.cfg.compute_final_obs:
            self.extras["final_obs"] = {"policy": self.counts.copy(), "critic": -self.counts}
        self.counts[terminated | truncated] = 0
        self.extras["energy"] = np.full(2, 2.0)
        observation = {"policy": self.counts, "critic": -self.counts}
        return observation, -abs(action[:, 0] - 1), terminated, truncated, self.extras


@pytest.mark.parametrize(("has_final_observations", "expected"), [(True, [2, 3]), (False, [1, 2])])
def test_an_episode_ends_at_its_own_observation(has_final_observations, expected):
    with EnvFactory(lambda: BatchedCounter(has_final_observations)) as factory:
        vector = factory.make_vector(2, 0)
        rows = [vector.reset(0)] + [vector.step(np.zeros((2, 1), "f4")) for _ in range(5)]
    counts = np.array([row.observation["policy"][:, 0] for row in rows])
    assert (rows[2].terminated[0], rows[4].truncated[1]) == (True, True)
    assert [counts[2, 0], counts[4, 1]] == expected
    assert (rows[3].first[0], counts[3, 0], rows[5].first[1], counts[5, 1]) == (True, 0, True, 0)
    assert vector.take_info_sums() == {None: 2, "energy": 10}


def test_ppo_learns_on_one_instance_and_acts_on_the_policy_group():
    instances = []

    def make_env():
        instances.append(BatchedCounter())
        return instances[-1]

    agent = foresail.PPO(hidden=[8], rollout_length=32, learning_rate=0.01, optimizer="adam")
    run = foresail.train(agent, make_env, 2000)
    assert len(instances) == 1
    assert run.policy.act({"policy": np.ones(1, "f4")})[0] == pytest.approx([1], abs=0.3)
