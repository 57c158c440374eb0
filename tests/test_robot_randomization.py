"""Pushes, centres of mass, torque limits, and each sensor's noise, bias and delay."""

import runpy
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tiny import Counter, Walk

import foresail
from foresail.envs.factory import EnvFactory
from foresail.envs.randomization.config import Randomization

Balancer = runpy.run_path(Path(__file__).parents[1] / "examples/balancer.py")["Balancer"]


def make_randomized(env, kind, name, field, mode, value):
    return foresail.Randomize(env, {kind: {name: {field: {mode: [value, value]}}}})


def test_each_sensor_has_its_own_bias_delay_and_noise():
    sensors = {"0": {"bias": {"offset": [-0.5, -0.5]}}, "1": {"delay": {"value": [1.5, 1.5]}}}
    env = foresail.Randomize(Counter(length=4), {"sensor": sensors})
    for episode in (1, 2):
        readings = [env.reset()[0], *(env.step(0)[0] for _ in range(4))]
        expected = [[episode - 0.5, time] for time in (0, 0, 0.5, 1.5, 2.5)]
        assert [x["observation"].tolist() for x in readings] == expected
    env = make_randomized(Counter(length=1000), "sensor", "0", "noise", "value", 0.3)
    env.reset(seed=0)
    errors = [env.step(0)[0]["observation"] - [1, time] for time in range(1, 500)]
    assert np.std(errors, axis=0) == pytest.approx([0.3, 0], abs=0.03)
    with pytest.raises(foresail.UsageError, match="Unknown sensor '2'"):
        make_randomized(Counter(), "sensor", "2", "noise", "value", 0.3)


def test_a_jax_environments_sensor_is_delayed():
    def observe(delay):
        config = Randomization.of({"sensor": {"*": {"delay": {"value": [delay, delay]}}}})
        with EnvFactory(Walk(), randomization=config) as factory:
            vector = factory.make_vector(1, 0)
            steps = [vector.reset(0), *(vector.step(np.float32([[0.1]])) for _ in range(3))]
        return [x.observation["observation"].item() for x in steps]

    assert observe(1)[1:] == pytest.approx(observe(0)[:-1])


def test_a_torque_limit_clips_the_torque_and_is_restored():
    env = make_randomized(Balancer(), "actuator", "drive", "torque_limit", "scale", 0.4)
    env.reset(seed=0)
    env.step([1.0])
    assert env.unwrapped.data.qfrc_actuator[3] == pytest.approx(0.2)
    env.restore()
    env.unwrapped.step([1.0])
    assert env.unwrapped.data.qfrc_actuator[3] == pytest.approx(0.5)


@pytest.mark.parametrize("offset", [-0.02, 0.02])
def test_a_dm_control_body_falls_towards_its_centre_of_mass(offset):
    robot, holder = Balancer(), gymnasium.Env()
    holder.observation_space, holder.action_space = robot.observation_space, robot.action_space
    holder.reset, holder.step = robot.reset, robot.step
    model, data = (types.SimpleNamespace(ptr=x) for x in (robot.model, robot.data))
    holder.inner = types.SimpleNamespace(physics=types.SimpleNamespace(model=model, data=data))
    env = make_randomized(holder, "body", "chassis", "center_of_mass_x", "offset", offset)
    env.reset(seed=0)
    robot.data.qpos[2] = 0
    assert [env.step([0.0]) for _ in range(5)][-1][0]["observation"][0] / offset > 1


def test_pushes_have_the_sampled_force_for_a_twentieth_of_the_time():
    class Recording(Balancer):
        def step(self, action):
            forces.append(np.linalg.norm(self.data.xfrc_applied[1]))
            return super().step(action)

    env, forces = make_randomized(Recording(), "body", "chassis", "push", "value", 3.0), []
    env.reset(seed=0)
    for _ in range(5000):
        env.step([0.0])
    assert set(np.round(forces, 6)) == {0, 3}
    assert np.mean(forces) / 3 == pytest.approx(0.05, abs=0.02)
    assert not env.unwrapped.data.xfrc_applied.any()
