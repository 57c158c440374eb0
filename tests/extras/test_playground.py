"""Tests that need the playground extra."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State, wrapper

import foresail
from foresail.envs.factory import EnvFactory
from foresail.envs.jax_vector import JaxVector

XML = """<mujoco><option timestep="0.1"/><worldbody><body>
<joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="2" contype="0"/>
</body></worldbody><actuator><motor joint="x"/></actuator></mujoco>"""


class Slider(MjxEnv):
    """A force accelerates a mass, which only the critic sees. A negative force diverges."""

    xml_path, action_size = "", 1
    mj_model = mujoco.MjModel.from_xml_string(XML)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self):
        super().__init__(config_dict.create(ctrl_dt=0.1, sim_dt=0.1, episode_length=2))
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, rng):
        return self.make_state(mjx.make_data(self.mj_model, impl="jax"), rng)

    def step(self, state, action):
        data = mjx.step(self.mjx_model, state.data.replace(ctrl=action))
        data = data.replace(qvel=jnp.where(action < 0, jnp.nan, data.qvel))
        return self.make_state(data, state.info["rng"])

    def make_state(self, data, rng):
        observation = {"state": data.qvel, "privileged_state": self.mjx_model.body_mass[1:]}
        speed, done = data.qvel[0], jnp.isnan(data.qvel[0]).astype(float)
        return State(data, observation, speed, done, {"speed": speed}, {"rng": rng})


def randomize_mass(model, keys):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, (), float, 1, 2))(keys)
    in_axes = jax.tree.map(lambda x: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), in_axes


@pytest.fixture(scope="module")
def randomized_slider():
    return foresail.PlaygroundEnv(wrapper.Wrapper(Slider()), randomize_mass)


def test_each_episode_has_its_own_model_and_keeps_its_final_observation(randomized_slider):
    with EnvFactory(randomized_slider) as factory:
        vector = JaxVector(factory.first, factory.spec, 2)
    rows = [vector.reset(0)] + [vector.step(np.float32([[1], [-1]])) for _ in range(3)]
    masses = [row.observation["privileged_state"][0, 0] for row in rows]
    assert 2 < masses[0] == masses[2] != masses[3]
    assert rows[2].observation["state"][0, 0] == pytest.approx(0.2 / masses[0])
    assert (rows[2].truncated[0], rows[2].terminated[0], rows[3].first[0]) == (True, False, True)
    assert (rows[1].terminated[1], rows[1].reward[1], rows[2].first[1]) == (True, 0, True)


def test_a_run_resumes_and_its_policy_needs_no_privileged_state(randomized_slider, tmp_path):
    agent = foresail.PPO(hidden=[4], rollout_length=8, optimizer="adam")
    foresail.train(agent, randomized_slider, 32, num_envs=2, out=tmp_path, eval_every=0)
    run = foresail.resume(tmp_path, 64, env=randomized_slider)
    assert run.metrics[-1]["step"] >= 64
    assert any("speed" in key for key in run.metrics[-1])
    assert foresail.load(tmp_path).act({"state": np.zeros(1, "f4")})[0].shape == (1,)


def test_an_environment_that_is_already_batched_is_rejected():
    with pytest.raises(foresail.UsageError, match="before wrap_for_brax_training"):
        EnvFactory(wrapper.wrap_for_brax_training(Slider()))


def test_a_name_loads_the_task_with_its_overrides(capsys):
    with EnvFactory("playground/PendulumSwingup", {"episode_length": 7}) as factory:
        assert (factory.spec.episode_limit, factory.spec.compiled) == (7, True)
    assert capsys.readouterr().out == ""
    with pytest.raises(foresail.UsageError, match="episode_lenght"):
        EnvFactory("playground/PendulumSwingup", {"episode_lenght": 7})
