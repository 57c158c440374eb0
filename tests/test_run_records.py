"""What a run records about itself, and what happens when its files are corrupt or untrusted."""

import dataclasses
import json
import os
import pickle
import shutil
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import UNIT, Constant, Idle

import foresail
from foresail import RunError, UsageError
from foresail.cli import main
from foresail.cli.parsing import format_command
from foresail.cli.train_command import _reserve_directory
from foresail.runs.array_files import TreeFile, save_tree
from foresail.runs.layout import list_checkpoints

STORED_PPO = Path(__file__).parent / "stored/format-1/ppo"
PLANT = """
import tiny
class Plant(tiny.Constant):
    def __init__(self, limit=4):
        super().__init__(limit=limit)
        self.gain = 1.0
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.gain, *rest
"""


def edit_config(directory, edit):
    config = json.loads((directory / "run.json").read_text())
    edit(config)
    (directory / "run.json").write_text(json.dumps(config))


@pytest.fixture
def stored_run(tmp_path):
    return shutil.copytree(STORED_PPO, tmp_path / "run")


@pytest.fixture(scope="module")
def array_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "intact.safetensors"
    save_tree(path, {"weight": np.arange(6, dtype="f4"), "count": np.int32(3)}, {"step": 12})
    return path


@given(position=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_flipped_bit_is_detected(array_file, position, bit):
    data = bytearray(array_file.read_bytes())
    data[int(position * len(data))] ^= 1 << bit
    (corrupt := array_file.with_name("corrupt.safetensors")).write_bytes(data)
    with pytest.raises(UsageError, match="is corrupt"):
        TreeFile.open(corrupt)


def test_files_follow_the_umask(array_file):
    os.umask(umask := os.umask(0))
    assert array_file.stat().st_mode & 0o777 == 0o666 & ~umask


def test_resume_uses_the_newest_intact_checkpoint(tmp_path, caplog):
    foresail.train(Idle(), Constant, 64, out=tmp_path)
    foresail.resume(tmp_path, 128, env=Constant, agent=Idle)
    list_checkpoints(tmp_path)[128].write_bytes(b"corrupt")
    (tmp_path / "best.safetensors").write_bytes(b"corrupt")
    run = foresail.resume(tmp_path, env=Constant, agent=Idle)
    assert "Using the previous checkpoint" in caplog.text
    assert [row["step"] for row in run.metrics] == [26, 52, 64, 90, 116, 128]


class Improving(Constant):
    """Its reward is the class's `reward`, which a test changes."""

    reward = 1.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest


def test_the_best_policy_and_the_config_describe_the_resumed_history(tmp_path, monkeypatch):
    def resume(steps, reward, **keywords):
        monkeypatch.setattr(Improving, "reward", reward)
        foresail.resume(tmp_path, steps, env=Improving, agent=Idle, **keywords)
        notes = TreeFile.open(tmp_path / "best.safetensors").notes
        return notes["step"], notes["eval_return"]

    foresail.train(Idle(), Improving, 64, out=tmp_path, keep_checkpoints=9)
    assert resume(128, 5.0) == (128, 20)
    assert resume(128, 0.5, from_step=64) == (64, 4)
    assert resume(192, 1.0, env_kwargs={"limit": 2}) == (192, 2)
    assert json.loads((tmp_path / "run.json").read_text())["options"]["env_kwargs"] == {"limit": 2}


@pytest.mark.parametrize(("eval_every", "expected"), [(None, 200), (10, 10)])
def test_only_a_default_interval_follows_a_new_total(eval_every, expected, tmp_path):
    foresail.train(Idle(), Constant, 100, out=tmp_path, eval_every=eval_every)
    run = foresail.resume(tmp_path, 2000, env=Constant, agent=Idle, callback=lambda row: True)
    assert run.run_config.options.eval_every == expected


@pytest.mark.parametrize(
    "keywords", [{"agent": foresail.PPO(learning_rate=1e-7)}, {"layer_norm": True}]
)
def test_resume_names_a_setting_that_it_cannot_change(keywords, stored_run):
    with pytest.raises(UsageError, match=r"has learning_rate=|layer_norm, so it cannot"):
        foresail.resume(stored_run, 99, **keywords)


def test_only_true_stops_a_run_and_the_run_says_so(tmp_path, caplog):
    assert foresail.train(Idle(), Constant, 99, callback=lambda row: 7).stop_reason == "steps"
    foresail.train(Idle(), Constant, 99, callback=lambda row: True, out=tmp_path)
    assert foresail.open_run(tmp_path, agent=Idle).stop_reason == "callback"
    assert "The callback returned True" in caplog.text


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeverWarm(Idle):
    def replay_plan(self, spec):
        return foresail.ReplayPlan(size=64, batch_size=1, warmup_steps=1000)


def test_a_run_without_an_update_says_so(caplog):
    foresail.train(NeverWarm(), Constant, 8, eval_every=0)
    assert "before its first update" in caplog.text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config["settings"].pop("activation"), "lacks 'activation'"),
        (lambda config: config["options"].pop("seed"), "lacks 'seed'"),
        (lambda config: config["spaces"].pop("compiled"), "lacks 'compiled'"),
        (lambda config: config["settings"].update(hidden=[9] * 10**5), "size of hidden"),
        (lambda config: config["settings"].update(hidden=[2**16] * 2), "has shape|lacks"),
        (
            lambda config: config["spaces"]["observations"][0].update(
                shape=[2**24], low=[0], high=[1]
            ),
            "size of spaces",
        ),
    ],
)
def test_an_incomplete_or_implausible_config_is_named(edit, message, stored_run):
    edit_config(stored_run, edit)
    with pytest.raises(UsageError, match=message):
        foresail.load(stored_run)


@pytest.mark.parametrize("name", [".lock", "checkpoint", "tensorboard", "superseded"])
def test_a_link_out_of_the_run_directory_is_rejected(name, stored_run, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    shutil.rmtree(stored_run / name, ignore_errors=True)
    (stored_run / name).symlink_to(outside)
    with pytest.raises(UsageError, match="symbolic link"):
        foresail.resume(stored_run, 99)
    assert not list(outside.iterdir())


def test_a_link_in_place_of_a_file_is_replaced(tmp_path):
    foresail.train(Idle(), Constant, 32, out=tmp_path / "run")
    (victim := tmp_path / "victim").write_text("kept")
    for name in ("metrics.jsonl", "policy.safetensors", ".partial-run.json"):
        (tmp_path / "run" / name).unlink(missing_ok=True)
        (tmp_path / "run" / name).symlink_to(victim)
    foresail.resume(tmp_path / "run", 64, env=Constant, agent=Idle)
    assert victim.read_text() == "kept"


def test_terminal_escapes_in_a_run_directory_are_escaped(stored_run, capsys):
    edit_config(stored_run, lambda config: config.update(env="\x1b[2Jplant.py:Plant"))
    assert main(["eval", str(stored_run)]) == 2
    assert "\\x1b[2J" in (message := capsys.readouterr().err) and "\x1b" not in message


def test_another_environment_runs_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("sim", "real"):
        Path(directory).mkdir()
        Path(directory, "plant.py").write_text(f"{PLANT}# {directory}")
    options = {"env_kwargs": {"limit": 2}, "randomize": {"attribute": {"gain": {"value": [3, 3]}}}}
    policy = foresail.train(Idle(), "sim/plant.py:Plant", 32, eval_every=0, **options).policy

    def evaluate(env, **keywords):
        result = foresail.evaluate(policy, env, episodes=1, **keywords)
        return result.mean_return, result.to_json()["randomized"]

    assert evaluate(f"{tmp_path}/real/../sim/plant.py:Plant") == (6, True)
    assert evaluate("sim.plant:Plant") == (6, True)
    assert evaluate("sim/plant.py:Plant", randomize="none") == (2, False)
    assert evaluate("real/plant.py:Plant") == (4, False)


def test_an_id_from_another_package_is_printed_with_its_module(tmp_path):
    gymnasium.register("ConstantPlant-v0", "tiny:Constant")
    policy = foresail.train(Idle(), "ConstantPlant-v0", 32, eval_every=0).policy
    del gymnasium.registry["ConstantPlant-v0"]
    with pytest.raises(UsageError, match="tiny:ConstantPlant-v0"):
        foresail.evaluate(policy)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadsTimeStep(Idle):
    def act(self, policy, memory, timestep, key):
        return (0.5 * timestep.first + 0.25 * jnp.asarray(timestep.reward))[:, None], memory, {}


def test_an_agent_gets_the_same_inputs_in_training_and_in_deployment():
    actions = set()

    class Recording(Constant):
        def step(self, action):
            actions.add(action.item())
            return super().step(action)

    policy = foresail.train(ReadsTimeStep(), Recording, 32).policy
    assert actions == {policy.act(0.0)[0].item()}


def test_a_policy_pickles_after_acting(stored_run):
    policy = foresail.load(stored_run)
    action, _ = policy.act(np.ones(3), policy.initial_memory())
    copy = pickle.loads(pickle.dumps(policy))
    assert copy.act(np.ones(3), copy.initial_memory())[0] == action


def test_replace_applies_a_preset_beneath_the_changed_settings():
    replaced = dataclasses.replace(foresail.SAC(gamma=0.9), preset="paper")
    assert replaced == foresail.SAC(preset="paper", gamma=0.9)
    assert dataclasses.replace(replaced, preset=None) == foresail.SAC(gamma=0.9)
    assert dataclasses.replace(replaced, layer_norm=True).layer_norm


def test_simultaneous_commands_reserve_different_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with _reserve_directory("sac") as one, _reserve_directory("sac") as other:
        assert one != other and one.is_dir() and other.is_dir()


def test_an_unwritable_output_is_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises((UsageError, RunError), match=r"Cannot write to .*file/run"):
        foresail.train(Idle(), Constant, 8, out=tmp_path / "file/run")


def test_a_printed_path_is_not_read_as_an_option():
    assert format_command("eval", Path("./-lr3")) == "foresail eval ./-lr3"


def test_a_randomised_tuple_observation_is_read_without_its_randomisation():
    def make_env():
        space = gymnasium.spaces.Tuple([UNIT, UNIT])
        return gymnasium.wrappers.TransformObservation(Constant(), lambda x: (x, x), space)

    randomize = {"latency": {"value": [0, 1]}}
    policy = foresail.train(Idle(), make_env, 32, eval_every=0, randomize=randomize).policy
    assert foresail.evaluate(policy, make_env(), episodes=1).mean_return == 4
    assert policy.act((np.zeros(1), np.zeros(1)))[0] == 0


def test_a_recorded_parameter_without_effect_does_not_block_its_run(tmp_path):
    foresail.train(
        Idle(),
        "CartPole-v1",
        32,
        out=tmp_path,
        randomize={"attribute": {"length": {"scale": [1, 2]}}},
    )
    tables = {"attribute": {"masscart": {"scale": [1, 2]}}}
    edit_config(tmp_path, lambda config: config["options"].update(randomize=tables))
    policy = foresail.resume(tmp_path, 64, agent=Idle).policy
    assert foresail.evaluate(policy, episodes=1).randomized
    with pytest.raises(UsageError, match="masscart cannot affect"):
        foresail.sweep(policy, "masscart")
