"""`fit` on a cart whose equation is known."""

import tomllib

import gymnasium
import numpy as np
import pytest
from tiny import UNIT

import foresail
from foresail.cli import main
from foresail.sysid import fit, inference, likelihood

SHORTER_FIT = [
    *[(module, "GROUP_LENGTH", 40) for module in (fit, inference)],
    (fit, "_ROWS_PER_ROUND", 5000),
    (fit, "_ROUND_COUNT", 1),
    (likelihood, "_UPDATE_COUNT", 500),
    (likelihood, "_HIDDEN", (32, 32)),
]
WIDE = """
attribute.gain = {scale = [0.3, 3], log = true}
attribute.wall = {value = [50, 500]}
"""


class Cart(gymnasium.Env):
    """x′ = decay·x + gain·a + noise. The wall is never reached."""

    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,)), UNIT

    def __init__(self, gain=1.0, decay=0.5):
        self.gain, self.decay, self.wall = gain, decay, 100.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.normal(), 0
        return [self.x], {}

    def step(self, action):
        self.x = self.decay * self.x + self.gain * action[0] + self.np_random.normal(0, 0.05)
        self.x, self.time = min(self.x, self.wall), self.time + 1
        return [self.x], 0.0, False, self.time == 20, {}


def steer(observation):
    return -0.2 * observation


@pytest.fixture(autouse=True)
def shorten_fit(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wide.toml").write_text(WIDE)
    for module, name, value in SHORTER_FIT:
        monkeypatch.setattr(module, name, value)


def record_log(**env_kwargs):
    options = {"controller": steer, "action_noise": 0.4, "env_kwargs": env_kwargs}
    return foresail.record_dataset(Cart, 400, "log.csv", **options)


def test_an_identifiable_range_narrows_around_the_truth_and_another_stays(tmp_path):
    result = foresail.fit_dynamics(
        Cart, record_log(gain=1.7), "wide.toml", "fit.toml", controller=steer
    )
    tables = tomllib.loads(result.path.read_text())["attribute"]
    low, high = tables["gain"].pop("scale")
    assert low < 1.7 < high < 1.5 * low
    assert tables == {"gain": {"log": True}, "wall": {"value": [50, 500]}}
    assert result.unidentified == ("attribute.wall",) and result.explains_log
    assert result.plot_path.stat().st_size > 0


@pytest.mark.extended
def test_the_command_says_when_no_setting_explains_the_log(capsys):
    record_log(decay=-0.5)
    arguments = ["--data", "log.csv", "--randomize", "wide.toml", "--out", "fit.toml"]
    assert main(["fit", f"{__file__}:Cart", *arguments]) == 0
    output = capsys.readouterr().out
    assert "No setting within these ranges explains the log" in output and "0.3 to 3" in output
