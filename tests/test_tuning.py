import dataclasses
import os

import optuna
import pytest
from tiny import Constant, Counter, Cue, Idle

import foresail
from foresail.agents import AGENTS
from foresail.api.run_setup import plan_run
from foresail.envs.descriptor import EnvDescriptor
from foresail.envs.factory import EnvFactory
from foresail.runs.options import RunOptions
from foresail.runs.settings_file import read_config
from foresail.tuning.ranges import LogUniform, get_search_ranges
from foresail.tuning.search import Search


@pytest.mark.parametrize("name", AGENTS)
def test_every_value_in_a_range_is_a_valid_setting(name):
    discrete = name in ("nstep-q", "dqn", "vpn")
    with EnvFactory(Counter if discrete else Constant) as factory:
        agent = plan_run(AGENTS[name](), RunOptions(), factory).agent
    for setting, values in get_search_ranges(agent).items():
        default = getattr(agent, setting)
        assert (
            values.low < default < values.high
            if isinstance(values, LogUniform)
            else default in values
        )
        for value in values:
            assert getattr(dataclasses.replace(agent, **{setting: value}), setting) == value


def test_a_search_continues_and_overwrites_only_its_own_config(tmp_path, monkeypatch):
    def make_env(delay):
        os.chdir(tmp_path / "simulator")
        return Cue(delay)

    def tune(steps, trials, out="search"):
        monkeypatch.chdir(tmp_path)
        keywords = {"seeds": 1, "fixed": ["gamma"], "env_kwargs": {"delay": 0}, "num_envs": 1}
        return foresail.tune(agent, make_env, steps, trials=trials, out=out, **keywords)

    (tmp_path / "simulator").mkdir()
    agent = foresail.Reinforce(hidden=(4,), rollout_length=25)
    tune(100, 1)
    tuned = tune(100, 2)
    journal = (tmp_path / "search/trials.jsonl").read_text()
    assert journal.count('"op_code":4') == 2  # Optuna's code for a new trial.
    settings, options = read_config(tuned.config, foresail.Reinforce)
    assert foresail.Reinforce(**settings) == tuned.agent
    assert options == {"steps": 100, "env_kwargs": {"delay": 0}, "num_envs": 1}
    assert "learning_rate" in settings and "gamma" not in settings
    assert len(tuned.returns) == len(tuned.baseline_returns) == 1
    with pytest.raises(foresail.UsageError, match="holds a search with other settings"):
        tune(300, 2)
    for path in (tuned.config, tmp_path / "best.toml"):
        path.write_text("gamma = 0.5")
        with pytest.raises(foresail.UsageError, match=r"best\.toml (was edited|is not from)"):
            tune(100, 3, out=path.parent)
        assert path.read_text() == "gamma = 0.5"


def test_a_pruned_trial_logs_nothing_and_needs_no_symlink(tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(os, "symlink")
    monkeypatch.setattr(optuna.Trial, "should_prune", lambda trial: True)
    ranges, options = {"growth": LogUniform(0.1, 1)}, RunOptions(steps=1000, num_envs=2)
    search = Search(tmp_path, Idle(), ranges, options, EnvDescriptor(Counter, {}))
    search.run_trial(0)
    (trial,) = search.list_finished_trials()
    assert (trial.state.name, len(trial.intermediate_values), caplog.text) == ("PRUNED", 1, "")
