"""The world model as a source of training data."""

import base64
import re

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import foresail
from foresail.agents.components.model_training import Calibration
from foresail.data.replay import Replay
from foresail.models.world_model import compute_beta_nll, compute_noise_fraction


class NoisyRing(gymnasium.Env):
    """Moves round three cells. Cell 2 allows only action 0; the signal is cell + noise of 0.5."""

    observation_space = spaces.Dict(cell=spaces.Discrete(3), signal=spaces.Box(-9, 9, ()))
    action_space = spaces.Discrete(2)

    def observe(self):
        signal = self.cell + self.np_random.normal(0, 0.5)
        return {"cell": self.cell, "signal": signal}, {"action_mask": [1, self.cell != 2]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.observe()

    def step(self, action):
        self.cell = (self.cell + 1) % 3
        observation, info = self.observe()
        return observation, float(action), False, False, info


@pytest.fixture(scope="module")
def run():
    agent = foresail.STEVE(hidden=(8,), model_hidden=(16,), updates_per_step=1, horizon=3)
    return foresail.train(agent, NoisyRing, 1500, max_episode_steps=30, eval_every=1500)


def predict_windows(run, state):
    """Return the predicted half of a batch."""
    agent, spec, key = run.agent, run.run_config.spec, jax.random.key(0)
    replay = Replay(agent.replay_plan(spec), spec, agent.rollout_length)
    shapes = replay.get_storage_shapes(foresail.core.timestep.make_blank_timestep(spec, 1))
    size = run.checkpoint.shape("replay.rows.action")[0]
    rows = jax.tree.map(lambda x: x.update(shape=(size, *x.shape[1:])), shapes.rows)
    storage = run.checkpoint.read(shapes._replace(rows=rows), "replay")

    @jax.jit
    def extend(state, storage):
        block = agent.extend_block(state, replay.sample(storage, 8, 1.0, key).batch, key)[0]
        windows = (block.timestep, block.action, block.weight)
        return jax.tree.map(lambda x: x.reshape(len(x), 8, 2, -1)[:, :, 1], windows)

    return jax.device_get(extend(state, storage))


def test_rollouts_have_the_real_transitions_masks_and_noise(run):
    timestep, action, weight = predict_windows(run, run.state)
    cell, signal = timestep.observation["cell"], timestep.observation["signal"]
    assert (cell[1] == (cell[0] + 1) % 3).mean() > 0.9
    assert (signal[1] - cell[1]).std() == pytest.approx(0.5, abs=0.15)
    assert (action[0][cell[0] == 2] == 0).mean() > 0.95
    np.testing.assert_allclose(timestep.reward[1].mean(), action.mean(), atol=0.05)
    assert weight.mean() > 0.8  # Noise is not mistaken for error.
    assert run.delivery["eval_return"] == 20


def test_a_model_whose_disagreement_means_large_errors_is_not_used(run):
    model = run.state.model._replace(calibration=Calibration(*np.float32([1, 1e-9, 1000])))
    assert predict_windows(run, run.state._replace(model=model))[2].mean() < 0.01


def test_the_report_shows_the_models_predictions(run, tmp_path):
    check = run.attachments["model_check.json"]
    assert all(np.less(check["errors"], check["constant_errors"])[:2])
    page = foresail.report(run.save(tmp_path / "run"), tmp_path / "report.html").read_text()
    images = "".join(base64.b64decode(x).decode() for x in re.findall(r'base64,([^"]+)', page))
    assert all(text in images for text in ("error by horizon", "signal[0]", "predicted"))


def test_variance_is_noise_only_where_the_members_agree():
    """The disagreements are 0, 1.5% and 10% of the variance."""
    fraction = compute_noise_fraction(np.float32([[0, 0.03, 0.2]]), np.full((1, 3), 2, "f4"))
    np.testing.assert_allclose(fraction, [1, 0.5, 0], atol=1e-6)


def test_the_likelihood_is_lowest_at_the_true_deviation():
    assert jax.grad(compute_beta_nll, 1)(0.25, np.log(0.5)) == pytest.approx(0, abs=1e-6)
    assert jax.grad(compute_beta_nll, 0)(0.25, np.log(0.5)) == pytest.approx(1.0)
