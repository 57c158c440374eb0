"""Tests that need the gymnax extra. It installs the oldest supported JAX and Gymnasium."""

import numpy as np

import foresail
from foresail.envs.factory import EnvFactory
from foresail.envs.jax_vector import JaxVector


def test_gymnax_keeps_time_limits_apart_from_termination():
    with EnvFactory("gymnax/Pendulum-v1", {"max_steps_in_episode": 2}) as source:
        vector = JaxVector(source.first, source.spec, 1)
    rows = [vector.reset(0)] + [vector.step(np.zeros((1, 1), "f4")) for _ in range(3)]
    assert [(row.first[0], row.terminated[0], row.truncated[0]) for row in rows] == [
        (True, False, False),
        (False, False, False),
        (False, False, True),
        (True, False, False),
    ]


def test_a_randomized_gymnax_run_trains_resumes_and_evaluates(tmp_path):
    randomize = {"attribute": {"gravity": {"scale": [0.5, 2]}}}
    agent = foresail.PPO(hidden=[4], rollout_length=8)
    first = foresail.train(
        agent, "gymnax/CartPole-v1", 64, num_envs=2, randomize=randomize, out=tmp_path, eval_every=0
    )
    resumed = foresail.resume(tmp_path, 128)
    assert resumed.metrics[-1]["updates"] > first.metrics[-1]["updates"] > 0
    evaluation = foresail.evaluate(resumed.policy, episodes=2)
    assert evaluation.mean_return == evaluation.mean_length > 1
