"""Sums of `info`, cost limits, and comparisons with a baseline."""

import base64
import functools
import json
import re

import gymnasium
import numpy as np
import pytest
import tiny
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tiny import Idle, Tank, Walk, pump_four

import foresail
from foresail.cli import main
from foresail.evaluation.results import Evaluation
from foresail.training.delivery import compute_excess_cost


class FixedBill(Tank):
    def step(self, action):
        return *super().step(action)[:4], {"bill": self.time, "cost": np.float32([0.5])[0]}


class BilledWalk(Walk):
    episode_limit = 4

    def step(self, key, state, action, params):
        return state, state, state[0], False, {"bill": 2.5, "cost": 0.5}


def make_vector(mode):
    return SyncVectorEnv([FixedBill] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "repeat"),
    [(FixedBill, 1), (FixedBill, 3), (BilledWalk(), 3)]
    + [(functools.partial(make_vector, mode), 1) for mode in AutoresetMode],
)
def test_numbers_in_info_are_summed_for_each_episode(env, repeat):
    run = foresail.train(Idle(), env, 40, action_repeat=repeat, cost_limit=3, eval_every=40)
    expected = {"episode_info/bill": 10, "episode_cost": 2, "eval_info/bill": 10, "eval_cost": 2}
    assert run.metrics[-1].items() >= expected.items()
    assert run.metrics[-1]["cost_weight"] > 0 and run.delivery["keeps_cost_limit"]


@pytest.mark.parametrize("agent_class", [foresail.PPO, foresail.SAC])
@pytest.mark.extended(always=["PPO"])
def test_the_delivered_policy_keeps_the_limit(agent_class):
    """Without a limit the best pump is 6, which costs 4 an episode. At 5, the return is −4."""
    agent = agent_class(hidden=(16,), batch_size=64, optimizer="adam", learning_rate=5e-3)
    run = foresail.train(agent, Tank, 3000 if agent.uses_replay else 12_000, cost_limit=1)
    result = foresail.evaluate(run, episodes=20)
    assert result.mean_cost <= 1 and result.mean_return > -12


def test_a_run_says_when_no_policy_keeps_the_limit(caplog, tmp_path):
    run = foresail.train(Idle(), FixedBill, 40, cost_limit=1)
    assert "No policy kept cost_limit=1" in caplog.text
    assert "1 above the cost limit" in foresail.report(run, tmp_path / "report.html").read_text()
    foresail.train(Idle(), tiny.Counter, 10, cost_limit=1)
    assert "cost_limit had no effect" in caplog.text


def test_the_interval_and_the_excess_cost_match_numbers_worked_out_on_paper():
    baseline = Evaluation((10, 20, 30), (1, 1, 1), None, 0)
    result = Evaluation(
        (11, 22, 33), (1, 1, 1), None, 0, baseline=baseline, info={"cost": (1, 2, 3)}
    )
    radius = 4.3027 / 3**0.5  # Student's t with two degrees of freedom; the deviation is 1.
    assert result.difference_interval == pytest.approx((2 - radius, 2 + radius), abs=1e-3)
    assert compute_excess_cost(result, 2) == pytest.approx(3**-0.5)
    assert compute_excess_cost(result, 3) == 0


def test_a_baseline_runs_the_same_episodes_and_the_report_draws_one(tmp_path):
    run = foresail.train(Idle(), Tank, 8, eval_every=0)  # Its action is the centre, 5.
    result = foresail.evaluate(run, baseline=pump_four, episodes=9)
    assert result.difference == pytest.approx(4)
    assert np.divide(result.info["bill"], result.baseline.info["bill"]) == pytest.approx(5 / 4)
    page = foresail.report(run, tmp_path / "report.html").read_text()
    assert "against pump_four" in page and "the policy is better" in page
    images = "".join(base64.b64decode(x).decode() for x in re.findall(r'base64,([^"]+)', page))
    assert all(name in images for name in ("action[0]", "observation[1]", "episode info/bill"))
    assert foresail.evaluate(run, baseline=run).difference_interval == (0, 0)


def test_the_command_compares_with_a_controller_file(tmp_path, capsys):
    (file := tmp_path / "rules.py").write_text("def lean(x):\n    return int(x[2] + x[3] > 0)\n")
    agent = foresail.PPO(hidden=(4,), optimizer="adam")
    foresail.train(agent, "CartPole-v1", 32, out=tmp_path / "run", eval_every=0)
    command = ["eval", str(tmp_path / "run"), "--episodes", "3", "--baseline", f"{file}:lean"]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["difference"] == result["mean_return"] - result["baseline"]["mean_return"] < 0
    assert result["baseline"]["mean_return"] > 0.8 * gymnasium.spec("CartPole-v1").max_episode_steps
    assert (tmp_path / "run/comparison.json").exists()
