"""A run is never lost, and a good file is never replaced by a bad one."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from tiny import Counter, Idle, Scripted, Walk

import foresail
from foresail import RunError, UsageError
from foresail.runs import checksummed_files
from foresail.runs.directory import RunDirectory
from foresail.runs.layout import list_checkpoints

AGENT = Idle(rollout_length=8)


def resume_to_end(directory, agent=AGENT, **keywords):
    """Resume, and check that the run ends with no step logged twice."""
    foresail.resume(directory, env=Counter, agent=agent, **keywords)
    steps = [row["step"] for row in foresail.open_run(directory, agent=agent).metrics]
    return steps == sorted(set(steps)) and steps[-1] == keywords.get("steps", 100)


def train(directory, env=Counter, agent=AGENT, **options):
    return foresail.train(agent, env, 100, out=directory, eval_every=0, **options)


def raise_os_error(*result):
    raise OSError("the cable came loose")


def send(number):
    return lambda *result: (os.kill(os.getpid(), number), result)[1]


@pytest.mark.parametrize(
    ("fault", "error", "message", "saved"),
    [
        (lambda o, *rest: (o * np.nan, *rest), RunError, "Environment 0.*observation.*step 50", 49),
        (lambda o, r, *rest: (o, np.inf, *rest), RunError, "Environment 0.*reward.*step 50", 49),
        (raise_os_error, OSError, "cable", 49),
        (send(signal.SIGINT), KeyboardInterrupt, None, 50),
        (send(signal.SIGTERM), KeyboardInterrupt, None, 50),
    ],
)
def test_a_stopped_run_is_saved_and_resumes(tmp_path, fault, error, message, saved):
    with pytest.raises(error, match=message):
        train(tmp_path, lambda: Scripted(Counter(), 50, fault))
    assert saved - 8 < max(list_checkpoints(tmp_path)) <= saved
    assert resume_to_end(tmp_path)


def test_nan_from_a_jax_environment_is_named():
    class Broken(Walk):
        def step(self, *arguments):
            state, observation, reward, *rest = super().step(*arguments)
            return state, observation, reward * np.nan, *rest

    with pytest.raises(RunError, match="Environment 0 gave a NaN or infinite reward at step 1"):
        train(None, Broken())


def test_divergence_keeps_the_last_good_policy(tmp_path):
    agent = Idle(rollout_length=8, growth=1e10)
    with pytest.raises(RunError, match="diverged"):
        train(tmp_path, agent=agent, checkpoint_seconds=1e-9)
    assert foresail.load(tmp_path, agent=agent).parameters == pytest.approx(1e30)


def test_a_full_disk_leaves_the_last_checkpoint_complete(tmp_path, monkeypatch):
    def raise_disk_full(row):
        if row["step"] > 50:
            monkeypatch.setattr(checksummed_files, "save_file", write_half)

    def write_half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(RunError, match="No space left"):
        train(tmp_path, checkpoint_seconds=1e-9, keep_checkpoints=1, callback=raise_disk_full)
    monkeypatch.undo()
    assert list(list_checkpoints(tmp_path)) == [48]
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6')
    assert resume_to_end(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), checkpoint_seconds=1e-9, keep_checkpoints=3).path


@pytest.fixture
def directory(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_truncated_checkpoint_is_named_and_an_earlier_one_resumes(directory):
    *_, earlier, last = list_checkpoints(directory).items()
    last[1].write_bytes(last[1].read_bytes()[:-9])
    with pytest.raises(UsageError, match=f"{last[1].name} is corrupt"):
        resume_to_end(directory, from_step=last[0])
    with pytest.raises(UsageError, match="It has: 90, 96, 100"):
        resume_to_end(directory, from_step=5)
    assert resume_to_end(directory, from_step=earlier[0])
    assert (directory / "superseded/0" / last[1].name).exists()


def test_more_steps_continue_and_fewer_are_rejected(directory):
    assert resume_to_end(directory, steps=150)
    assert foresail.open_run(directory, agent=AGENT).run_config.spec.steps == 150
    with pytest.raises(UsageError, match="already taken 150"):
        resume_to_end(directory, steps=100)


def test_one_process_at_a_time(directory):
    with RunDirectory(directory, 1), pytest.raises(UsageError, match="Another process"):
        resume_to_end(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format=99), "format 99.*Upgrade"),
        (lambda data: data.pop("spaces"), "run.json is corrupt"),
        (
            lambda data: data["spaces"]["observations"][0].update(shape=[10**9] * 2),
            "run.json.*limit",
        ),
        (lambda data: data["spaces"].update(num_envs=10**12), "run.json.*num_envs"),
        (
            lambda data: data["spaces"]["actions"][0].update(shape=[4]),
            "policy.safetensors does not fit",
        ),
    ],
)
def test_a_corrupt_config_is_named(directory, change, message):
    data = json.loads((directory / "run.json").read_text())
    change(data)
    (directory / "run.json").write_text(json.dumps(data))
    with pytest.raises(UsageError, match=message):
        foresail.load(directory, agent=AGENT)


def test_untrusted_run_executes_no_code(directory, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    data = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(data | {"env": f"{tmp_path / 'trap.py'}:Env"}))
    with pytest.raises(UsageError, match="never imported"):
        foresail.evaluate(foresail.load(directory, agent=AGENT))
    with pytest.raises(UsageError, match="never imported"):
        foresail.resume(directory, agent=AGENT)
    assert not (tmp_path / "sprung").exists()


def test_a_callback_or_a_score_stops_the_run():
    assert train(None, callback=lambda row: row["step"] > 20).metrics[-1]["step"] == 24
    run = foresail.train(AGENT, Counter, 100, eval_every=30, stop_at_return=6)
    assert (run.metrics[-1]["step"], run.metrics[-1]["eval_return"]) == (30, 6)
