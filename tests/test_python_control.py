"""Callbacks, a separate evaluation environment, runs as values, and notebooks."""

import json
import pickle
import runpy
import signal
import sys
import types
from pathlib import Path

import gymnasium
import pytest
import tiny
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from tiny import Idle, Tank, Walk, have_same_weights

import foresail
from foresail import UsageError
from foresail.cli import main
from foresail.runs.layout import read_metrics

TANK = f"{tiny.__file__}:Tank"


class Curriculum(foresail.Callback):
    """`Idle` pumps 5, so an episode's return is −4·|5 − target|."""

    def __init__(self):
        self.events = []

    def on_start(self, context):
        self.events.append(context.call_envs("set_target", 7))

    def on_evaluation(self, context, result):
        self.events.append((context.step, result.mean_return))

    def on_metrics(self, context, metrics):
        context.log_metric("stage", context.config.options.seed + 2)
        return True  # Stable-Baselines3's way to continue.

    def on_end(self, context):
        context.log_metric("pump", context.policy.act([0, 0])[0])


def test_a_curriculum_reaches_the_training_environments_alone(tmp_path):
    curriculum, rows = Curriculum(), []
    options = {
        "num_envs": 2,
        "eval_every": 64,
        "out": tmp_path,
        "callback": [curriculum, rows.append],
    }
    run = foresail.train(Idle(rollout_length=5), Tank, 128, **options)
    assert curriculum.events == [[7, 7], (64, -4), (128, -4)]
    assert {row["episode_return"] for row in run.metrics} == {-8}
    assert {row["stage"] for row in rows} == {2}
    assert read_metrics(tmp_path) == run.metrics and run.metrics[-1]["pump"] == 5
    assert "Other metrics" in foresail.report(run, tmp_path / "report.html").read_text()


def test_each_seed_gets_the_callback_and_the_evaluation_environment(tmp_path):
    class Seeded(foresail.Callback):
        def on_metrics(self, context, metrics):
            context.log_metric("seed", context.config.options.seed)

    options = {"seeds": 2, "out": tmp_path, "callback": Seeded(), "eval_env": lambda: Tank(8)}
    runs = foresail.train_seeds(Idle(), TANK, 8, **options)
    assert [(x.metrics[-1]["seed"], x.delivery["eval_return"]) for x in runs] == [
        (0, -12),
        (1, -12),
    ]


@pytest.mark.parametrize(
    ("env", "action", "message"),
    [
        (Tank, lambda x: x.call_envs("set_targt", 1), "Did you mean 'set_target'"),
        (Walk(), lambda x: x.call_envs("set_level", 1), "JaxEnv.adapt"),
        (Tank, lambda x: x.log_metric("step", 1), "own metrics"),
        (Tank, lambda x: x.log_metric("seen", 1), "own metrics"),
        (Tank, lambda x: x.log_metric("level", "high"), "a name and a number"),
    ],
)
def test_a_wrong_use_of_the_context_names_the_cause(env, action, message):
    callback = foresail.Callback()
    callback.on_start = action
    with pytest.raises(UsageError, match=message):
        foresail.train(Idle(), env, 8, callback=callback, eval_every=0)


def test_the_evaluation_environment_decides_when_to_stop_and_is_recorded(tmp_path, capsys):
    plant = Tank()
    run = foresail.train(Idle(), plant, 1000, eval_env=Tank(5), stop_at_return=0)
    assert run.stop_reason == "stop_at_return" and plant.steps == run.metrics[-1]["step"] < 200
    assert pickle.loads(pickle.dumps(run.policy)).act([0, 0])[0] == 5
    arguments = ["train", "ppo", TANK, "--steps", "8", "--hidden", "4", "--optimizer", "adam"]
    arguments += [
        "--eval-env",
        TANK,
        "--eval-env-kwargs",
        '{"target": 100}',
        "--out",
        str(tmp_path),
    ]
    assert main(arguments) == 0
    assert foresail.open_run(tmp_path).delivery["eval_return"] < -350
    assert main(["resume", str(tmp_path), "--env", TANK]) == 2
    assert f"--eval-env {TANK}" in capsys.readouterr().err
    changes = ["--learning-rate", "1e-5", "--eval-env", TANK]
    assert main(["resume", str(tmp_path), *changes, "--env", TANK, "--steps", "40"]) == 0
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["setting_changes"] == [{"step": 8, "learning_rate": [1e-3, 1e-5]}]
    assert read_metrics(tmp_path)[-1]["learning_rate"] < 1e-5


def test_a_run_in_memory_continues_as_its_saved_copy_does(tmp_path):
    agent = foresail.DQN(hidden=(4,), batch_size=4, warmup_steps=0, updates_per_step=1)
    run = foresail.train(agent, Walk(discrete=True), 64)
    path, rows = run.save(tmp_path / "a"), list(run.metrics)
    assert have_same_weights(foresail.load(path).parameters, run.policy.parameters)
    changes = {"learning_rate": 1e-4, "updates_per_step": 2}
    continued = foresail.resume(run, 96, **changes)
    saved = foresail.resume(path, 96, env=Walk(discrete=True), **changes)
    assert have_same_weights(continued.state, saved.state)
    assert continued.path is None and continued.metrics[: len(rows)] == rows == run.metrics
    assert continued.metrics[-1]["updates"] == 64 + 2 * 32
    assert foresail.open_run(saved.save(tmp_path / "b")).agent.learning_rate == 1e-4
    for name, value in [("hidden", (8,)), ("activation", "tanh"), ("target_steps", 0), ("seed", 1)]:
        with pytest.raises(UsageError, match=f"{name}.*cannot change"):
            foresail.resume(run, 96, **{name: value})
    with pytest.raises(UsageError, match="already holds a run"):
        run.save(path)


def interrupt(row):
    signal.raise_signal(signal.SIGINT)


def test_an_interrupt_ends_a_script_and_carries_the_run():
    with pytest.raises(KeyboardInterrupt) as caught:
        foresail.train(Idle(), Tank, 1000, callback=interrupt, eval_every=0)
    assert foresail.resume(caught.value.run).metrics[-1]["step"] == 1000


def test_a_notebook_shows_progress_and_a_curve_and_gets_an_interrupted_run(monkeypatch):
    shell = InteractiveShell.instance()
    monkeypatch.setattr(shell, "kernel", types.SimpleNamespace(), raising=False)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    try:
        with capture_output() as output:
            run = foresail.train(Idle(), gymnasium.make("CartPole-v1"), 1000, callback=interrupt)
        assert "<progress" in output.outputs[0].data["text/html"]
        assert 0 < run.metrics[-1]["step"] < 1000
        assert "image/png" in shell.display_formatter.format(run)[0]["text/html"]
    finally:
        InteractiveShell.clear_instance()


def test_the_mlflow_example_fills_a_local_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/mlflow_logging.py"))
    run_id = example["train_with_mlflow"](Idle(), Tank, 64)
    client = example["mlflow"].MlflowClient()
    assert client.get_run(run_id).data.params["growth"] == "1.0"
    history = client.get_metric_history(run_id, "eval_return")
    assert (history[-1].step, history[-1].value) == (64, -4)
    assert "run/run.json" in {file.path for file in client.list_artifacts(run_id, "run")}
