import json
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from foresail.cli import main

TINY = Path(__file__).with_name("tiny.py")


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty directory, and return its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_train_eval_and_resume(call):
    Path("a.toml").write_text('gamma = 0.5\nepochs = 2\nsteps = 99\nhidden = [8]\npreset = "paper"')
    status, out, err = call(
        f"train ppo {shlex.quote(str(TINY))}:Cue --config a.toml --steps 0.3k --gamma 0.9 "
        "--rollout-length 32 --optimizer rmsprop --env-kwargs '{\"delay\": 1}' --out 'my run'"
    )
    assert status == 0 and "steps/s" in err
    directory = Path("my run")
    assert {"run.json", "metrics.jsonl", "policy.safetensors", "checkpoint", "tensorboard"} <= {
        path.name for path in directory.iterdir()
    }
    settings = json.loads((directory / "run.json").read_text())["settings"]
    # From a flag, the file, the preset, and the defaults.
    assert [settings[x] for x in ("gamma", "epochs", "batch_size", "clip_range")] == [
        0.9,
        2,
        64,
        0.2,
    ]
    last = json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 300
    assert {
        "seconds",
        "eval_return",
        "episode_return",
        "policy_loss",
        "value_loss",
        "entropy",
    } < last.keys()
    assert {"actor_gradient_norm", "critic_parameter_norm"} < last.keys()
    assert b"eval_return" in next((directory / "tensorboard").iterdir()).read_bytes()

    suggested = next(line for line in out.splitlines() if "foresail eval" in line).split(
        maxsplit=1
    )[1]
    status, out, _ = call(f"{suggested} --episodes 3 --json")
    result = json.loads(out)
    assert (status, result["episodes"], len(result["returns"]), result["mean_length"]) == (
        0,
        3,
        3,
        2,
    )

    for command in ("eval", "resume"):
        status, _, err = call(f"{command} 'my run'")
        assert status == 2 and f"foresail {command} 'my run' --env " in err
    status, _, err = call("eval 'my run' --env CartPole-v1")
    assert status == 2 and "shape (2,)" in err and "shape (4,)" in err
    status, _, err = call("train ppo CartPole-v1 --out 'my run'")
    assert status == 2 and "already holds a run" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "AGENT and ENV"),
        ("train sack Pendulum-v1", "Did you mean 'sac'"),
        ("train sac Pendulum-v9", "Did you mean 'Pendulum-v1'"),
        ("train sac missing.py:Env", "missing.py."),
        ("train sac no_such_module:Env-v0", "Cannot import"),
        ("train sac Pendulum-v1 --gama 0.9", "--gamma"),
        ("train sac Pendulum-v1 --gamma 2", "at most 1"),
        ("train sac Pendulum-v1 --steps many", "integer"),
        ("train sac Pendulum-v1 --steps 0", "needs data"),
        ("train sac Pendulum-v1 --env-kwargs '{\"mass\": 1}'", "mass"),
        ("train sac Pendulum-v1 --env-kwargs [1]", "JSON object"),
        ("train sac Pendulum-v1 --config none.toml", "none.toml"),
        ("train sac Pendulum-v1 --hindsight", "goal environment"),
        ("train sac CartPole-v1", "needs continuous actions"),
        ("train dqn Pendulum-v1", "needs discrete actions"),
        ("train ppo CartPole-v1 --hidden 65536 65536 65536 65536", "GB"),
        ("train dqn ALE/Pong-v5 --steps 1e9 --replay-size 1e9", "GB, but"),
        ("eval nowhere", "not a run directory"),
        ("resume nowhere", "not a run directory"),
    ],
)
def test_a_wrong_call_exits_2_and_makes_no_directory(call, line, message):
    status, out, err = call(line)
    assert (status, out) == (2, "")
    assert message in " ".join(err.replace("│", "").split()) and "Traceback" not in err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("env", "module_name", "version", "expected"),
    [
        ("envpool/CartPole-v1", "envpool", (3, 14), "pip install '.[envpool]'"),
        ("envpool/CartPole-v1", "envpool", (3, 15), "EnvPool has no build for Python 3.15"),
        (
            "FetchPush-v4",
            "gymnasium_robotics",
            (3, 15),
            "extra, which needs Python 3.14",
        ),
        ("Hopper-v5", "mujoco", (3, 15), "pip install '.[mujoco]'"),
    ],
)
def test_a_missing_suite_names_its_extra(call, monkeypatch, env, module_name, version, expected):
    monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.setattr("foresail.core.extras.sys", types.SimpleNamespace(version_info=version))
    status, _, err = call(f"train ppo {env}")
    assert status == 2 and expected in err
    assert ("pip install" in err) == ("pip install" in expected)


def test_list_and_help(call):
    assert "nstep-q" in call("list")[1]
    assert "--checkpoint-seconds" in call("train --help")[1]
    assert "Critic updates for each actor update" in " ".join(
        call("train td3 --help")[1].replace("│", "").split()
    )


def test_help_does_not_load_jax():
    code = "import sys, foresail.cli as c; c.main(['--help']); sys.exit('jax' in sys.modules)"
    assert b"train AGENT ENV" in subprocess.check_output([sys.executable, "-c", code])
