"""Environments that are stepped in other processes."""

import functools
import os
import time

import jax
import numpy as np
import psutil
import pytest
from tiny import Counter, Idle, Tank

import foresail
from foresail.envs.factory import EnvFactory
from foresail.envs.subprocess_vector import SubprocessVectorEnv
from foresail.envs.vector import EnvList

SPEC = foresail.Spec.of(Counter.observation_space, Counter.action_space)


class SlowTank(Tank):
    def step(self, action):
        time.sleep(0.001)
        return super().step(action)

    def get_pid(self):
        return os.getpid()


class GloballyRandomTank(SlowTank):
    def step(self, action):
        return super().step(action + np.random.random())


def test_time_steps_do_not_depend_on_the_number_of_processes():
    actions = np.random.default_rng(0).uniform(-1, 1, (40, 13, 3)).astype(np.float32)
    with EnvFactory("Hopper-v5", {"reset_noise_scale": 0.02}, max_episode_steps=25) as factory:
        vectors = [factory.make_vector(13, 0, cores, 10**9) for cores in (1, 3)]
        expected, actual = ([x.reset(5), *map(x.step, actions)] for x in vectors)
        sums = [x.take_info_sums() for x in vectors]
    assert sums[0] == pytest.approx(sums[1])
    assert isinstance(vectors[1], SubprocessVectorEnv)
    assert any(timestep.terminated.any() for timestep in expected) and any(
        timestep.truncated.any() for timestep in expected
    )
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), expected, actual)


@pytest.mark.parametrize(
    ("env", "options", "process_count"),
    [
        (f"{__file__}:SlowTank", {}, 2),
        (SlowTank, {"env_processes": 1}, 1),
        (SlowTank, {"callback": [print]}, 1),
        (functools.partial(SlowTank, target=1), {}, 1),
        (GloballyRandomTank, {}, 1),
    ],
)
def test_a_slow_environment_that_shares_nothing_gets_the_cores(
    env, options, process_count, monkeypatch
):
    monkeypatch.setattr("foresail.training.components.count_usable_cores", lambda: 2)
    previous, pids = set(psutil.Process().children()), set()

    class Probe(foresail.Callback):
        def on_metrics(self, context, metrics):
            pids.update(context.call_envs("get_pid"))
            context.stop_training()

    options = options | {"callback": [Probe(), *options.get("callback", [])], "cost_limit": 1}
    run = foresail.train(Idle(), env, 10_000, num_envs=4, eval_every=0, **options)
    assert len(pids) == process_count and run.metrics[0]["episode_info/bill"] > 0
    assert set(psutil.Process().children()) <= previous


@pytest.mark.parametrize(
    ("fail", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "status 7")]
)
def test_a_failure_in_a_subprocess_is_reported(fail, message):
    vector = SubprocessVectorEnv(lambda n: EnvList([Counter()] * n, SPEC), lambda n: fail(), 4, 2)
    with pytest.raises(foresail.RunError, match=message):
        vector.reset(0)
    vector.close()
