"""Workers, on a real Ray that the tests start on loopback."""

import contextlib
import ipaddress
import operator
import os
import signal
import socket
import subprocess
import sys
import time
import types

import gymnasium
import jax
import numpy as np
import optax
import psutil
import pytest
from replay_agent import IdleWithReplay, ModelAgent
from safetensors.numpy import load_file
from tiny import UNIT, Counter, Scripted, Walk, have_same_weights, make_single_rollout

import foresail
from foresail.core.timestep import make_blank_timestep
from foresail.distributed.connection import connect_to_ray
from foresail.envs.descriptor import EnvDescriptor
from foresail.envs.factory import EnvFactory
from foresail.runs.layout import list_checkpoints, read_metrics
from foresail.training.learner import Learner


def make_env_that_dies_once(marker_path):
    def kill_process(*result):
        try:
            marker_path.touch(exist_ok=False)
        except FileExistsError:
            return result
        os.kill(os.getpid(), signal.SIGKILL)

    return Scripted(Counter(5), 23, kill_process)


class PlatformProbe:
    """Unpickles as the platforms that JAX may initialise at that moment."""

    def __reduce__(self):
        return operator.call, (lambda: jax.config.jax_platforms,)


def test_runs_on_a_private_ray(tmp_path, monkeypatch):
    """All checks share one Ray instance, because it takes seconds to start."""
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    before = set(psutil.Process().children(recursive=True))
    with connect_to_ray(None, 3):
        check_worker_replacement(tmp_path)
        check_exact_resume_with_remote_model(tmp_path)
        check_worker_platform_and_failure()
        started = set(psutil.Process().children(recursive=True)) - before
        check_loopback_only(started)
    assert not wait_for_exit(started)


def check_worker_replacement(directory):
    agent = IdleWithReplay(rollout_length=8, updates_per_step=0.5, replay_size=400)
    factory = lambda: make_env_that_dies_once(directory / "died")  # noqa: E731
    run = foresail.train(agent, factory, 200, workers=2, out=directory / "a")
    last = run.metrics[-1]
    assert (last["workers_replaced"], last["eval_return"]) == (1, 15)
    assert 200 <= last["step"] < 202 and last["updates"] == last["step"] // 2
    assert 0 < max(row.get("policy_lag", 0) for row in run.metrics) <= 8
    assert {row["episode_return"] for row in run.metrics if "episode_return" in row} == {15}
    # In replay, no transition leads from the lost episode into its successor.
    names = ["observation.observation", "first", "terminated", "truncated"]
    arrays = load_file(max((directory / "a").glob("checkpoint/*.safetensors")))
    observations, first, *ends = (arrays[f"replay.rows.timestep.{name}"][:100] for name in names)
    assert (first[1:] == np.logical_or(*ends)[:-1]).all()
    assert (first[1:] | (np.diff(observations[..., 1], axis=0) == 1)).all()


def check_exact_resume_with_remote_model(directory):
    options = {"workers": 1, "eval_every": 0, "checkpoint_seconds": 1e-9, "keep_checkpoints": 99}
    complete = foresail.train(ModelAgent(), Walk(), 60, out=directory / "b", **options)
    assert complete.state.model[0] == complete.metrics[-1]["updates"] == 60
    assert complete.metrics[-1]["model_loss"] < 0
    step = list(list_checkpoints(directory / "b"))[4]
    resumed = foresail.resume(directory / "b", env=Walk(), from_step=step, agent=ModelAgent)
    assert step < 60 and have_same_weights(resumed.state, complete.state)


def check_worker_platform_and_failure():
    from foresail.distributed.actor import Actor

    with contextlib.closing(Actor("worker 0", list, [PlatformProbe()])) as actor:
        actor.send("pop")
        assert actor.receive() == "cpu"
        actor.send("pop")
        with pytest.raises(foresail.RunError, match=r"(?s)worker 0 failed.*IndexError"):
            actor.receive()


class LocalActor:
    """Calls a worker in this process."""

    def __init__(self, worker):
        self.worker = worker

    def send(self, method, *arguments):
        self.result = getattr(self.worker, method)(*arguments)

    def receive(self):
        return self.result


def test_steve_splits_its_updates_between_the_learner_and_the_model_worker():
    from foresail.distributed.components import RemoteModelUpdater
    from foresail.distributed.workers import WorldModelWorker

    spec = foresail.Spec.of(UNIT, UNIT, steps=100)
    sizes = {"hidden": (4,), "model_hidden": (4,), "batch_size": 4, "horizon": 1}
    agent = foresail.STEVE(
        expansion="steve",
        optimizer="adam",
        **sizes,
        model_pretraining=20,
        warmup_steps=0,
        rollout_length=16,
    )
    agent = agent.resolve(spec)
    worker = WorldModelWorker(types.SimpleNamespace(agent=agent, spec=spec))
    updater = RemoteModelUpdater(LocalActor(worker), agent.update_actor_critic)
    learner = Learner(agent, spec, 0, model_updater=updater)
    rollout = make_single_rollout(spec, np.linspace(-1, 1, 17), [0])._replace(step=np.int32(16))
    learner.prepare(rollout)
    learner.start(make_blank_timestep(spec, 1))
    learner.learn(rollout)
    # After its 20 updates of pre-training, the model takes one for every two of the critic.
    model_counts, counts = (
        {int(count) for _, count in optax.tree.get_all_with_path(tree, "count")}
        for tree in (learner.state.model, learner.state)
    )
    assert model_counts == {20 + (learner.updates - 20) // 2}
    assert max(counts - model_counts) == learner.updates - 20 > 0


def check_loopback_only(processes):
    addresses = []
    for process in processes:
        # The workers of a run that has just ended may exit at any moment.
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline()[:3])
            addresses += [ipaddress.ip_address(x.laddr.ip) for x in process.net_connections()]
    assert addresses
    assert all((getattr(x, "ipv4_mapped", None) or x).is_loopback for x in addresses)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(processes):
    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_alive, processes))


@pytest.mark.extended
def test_an_interrupt_saves_the_run_and_leaves_no_process(tmp_path):
    command = "-m foresail train ppo CartPole-v1 --steps 1e6 --eval-every 0 --workers 1 --epochs 1"
    with subprocess.Popen(
        [sys.executable, *command.split(), "--out", tmp_path], start_new_session=True
    ) as learner:
        while not read_metrics(tmp_path) and learner.poll() is None:
            time.sleep(0.05)
        started = psutil.Process(learner.pid).children(recursive=True)
        os.killpg(learner.pid, signal.SIGINT)
    assert (learner.returncode, wait_for_exit(started)) == (130, [])
    assert max(list_checkpoints(tmp_path)) >= 5000


@pytest.mark.parametrize(
    ("agent", "env", "keywords", "message"),
    [
        ("reinforce", Counter, {"workers": 2}, "With workers, use ppo"),
        ("ppo", Counter(), {"workers": 2}, "an environment of its own"),
        ("ppo", Counter, {"workers": 2, "num_envs": 1}, "2 workers need one each"),
        ("ppo", Counter, {"workers": 2000}, "at most 1,024"),
        ("ppo", Counter, {"address": "127.0.0.1:1"}, "this run has none"),
        ("ppo", Counter, {"workers": 1, "address": "head"}, "HOST:PORT"),
    ],
)
def test_invalid_worker_options_raise_usage_error(agent, env, keywords, message, tmp_path):
    with pytest.raises(foresail.UsageError, match=message):
        foresail.train(agent, env, 100, out=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_an_unreachable_head_raises_usage_error():
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unconnected.getsockname()[1]}"
        with pytest.raises(foresail.UsageError, match=f"No Ray head answers at {address}"):
            foresail.train("ppo", Counter, 100, workers=1, address=address)


def test_a_descriptor_includes_the_modules_that_a_file_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {
        "task.py": "import task_constants, tiny\nmake = lambda: tiny.Counter(task_constants.N)",
        "task_constants.py": "N = 9",
        "private.py": "",
    }
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    with EnvFactory(f"{tmp_path}/task.py:make") as factory:
        env_descriptor = EnvDescriptor.of(factory)
    assert env_descriptor.sources.keys() == {"task.py", "task_constants.py"}
    with env_descriptor.unpack() as env:
        assert env == f"{tmp_path.resolve()}/task.py:make"
    for name in files:
        (tmp_path / name).unlink()
    del sys.modules["task_constants"]
    with env_descriptor.unpack() as env, EnvFactory(env) as factory:
        assert factory.first.length == 9


def test_a_descriptor_includes_the_registration_of_an_id():
    gymnasium.register("OnlyHere-v0", Counter, kwargs={"length": 6})
    with EnvFactory("OnlyHere-v0") as factory:
        env_descriptor = EnvDescriptor.of(factory)
    del gymnasium.registry["OnlyHere-v0"]
    with env_descriptor.unpack() as env:
        assert gymnasium.make(env).unwrapped.length == 6
