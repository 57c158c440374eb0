"""Compilation, its cache, signals and resource limits."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from compression import zstd
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import numpy as np
import psutil
import pytest
from tiny import Counter, Idle

import foresail
from foresail.backend import resources
from foresail.backend.compilation import Compiled, wait_for_compilation
from foresail.backend.compile_cache import use_compile_cache
from foresail.backend.interrupts import defer_interrupts
from foresail.backend.runtime import require_memory
from foresail.distributed.connection import make_session_directory
from foresail.runs.layout import list_checkpoints


def test_wait_for_compilation_blocks_until_prepared_functions_are_compiled(monkeypatch):
    release, compiled = threading.Event(), []
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _: compiled.append(release.wait()))
    for function in (jax.lax.sin, jax.lax.cos):
        Compiled(function).prepare(np.float32(0))
    threading.Timer(0.05, release.set).start()
    wait_for_compilation()
    assert compiled == [True, True]


def test_importing_foresail_changes_no_jax_setting():
    script = """
import jax
before = dict(jax.config.values)
import foresail, foresail.cli.train_command
[getattr(foresail, name) for name in foresail.__all__]
assert {name: jax.config.values[name] for name in before} == before
try:
    foresail.load("missing")
except foresail.UsageError:
    assert not jax.config.values["jax_cpu_enable_async_dispatch"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_an_interrupt_does_not_wait_for_a_compilation(is_prepared, monkeypatch):
    release, threads = threading.Event(), []

    def block(lowered):
        threads.append(threading.current_thread())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait()

    monkeypatch.setattr(jax.stages.Lowered, "compile", block)
    function = Compiled(lambda x: x + 1)
    with pytest.raises(KeyboardInterrupt), defer_interrupts():
        signal.raise_signal(signal.SIGINT)
        if is_prepared:
            function.prepare(np.float32(0))
        function(np.float32(0))
    assert threads[0].is_alive() and threads[0].daemon  # The interpreter will not join it.
    release.set()


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(2)", 2), ("interrupt()", 130)])
def test_exit_waits_for_a_compilation_unless_interrupted(ending, status):
    script = f"""
import atexit, signal, sys, threading, time
atexit.register(print, "handler")
import jax
from foresail.backend.compilation import Compiled, wait_for_compilation
def interrupt():
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    try:
        wait_for_compilation()
    except KeyboardInterrupt:
        pass
signal.signal(signal.SIGINT, signal.default_int_handler)
seconds = {0.3 if status == 2 else 999}
jax.stages.Lowered.compile = lambda _: time.sleep(seconds) or print("compiled")
Compiled(jax.lax.sin).prepare(0.0)
{ending}
"""
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60)
    assert result.returncode == status
    assert result.stdout.split() == [b"compiled"] * (status == 2) + [b"handler"]


@pytest.mark.parametrize("is_ignored", [False, True])
def test_sighup_saves_a_checkpoint_unless_it_is_ignored(is_ignored, tmp_path, request):
    def hang_up(row):
        for _ in range(2):  # From the shell and from the kernel.
            signal.raise_signal(signal.SIGHUP)

    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous))
    with contextlib.nullcontext() if is_ignored else pytest.raises(KeyboardInterrupt):
        foresail.train(Idle(), Counter, 1000, num_envs=2, out=tmp_path, callback=hang_up)
    last_step = max(list_checkpoints(tmp_path))
    assert last_step > 0 and (last_step >= 1000) == is_ignored


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


def compile_with_cache(function_count=1):
    with use_compile_cache():
        for index in range(function_count):
            Compiled(lambda x, index=index: x * 3 + index)(np.float32(0))


def test_the_cache_is_private_and_repairs_a_corrupt_entry(cache_directory):
    cache_directory.mkdir(0o755)
    compile_with_cache()
    (entry,) = cache_directory.iterdir()
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    entry.write_bytes(entry.read_bytes()[:100])
    compile_with_cache()
    repaired = entry.stat()
    compile_with_cache()  # A hit, which does not replace the file.
    assert repaired.st_size > 100 and entry.stat().st_ino == repaired.st_ino


def test_the_cache_is_scanned_once_for_all_writes_and_evicts_the_oldest(cache_directory):
    cache_directory.mkdir()
    with (cache_directory / "old-cache").open("wb") as file:
        file.truncate(2**28)
    os.utime(cache_directory / "old-cache", (0, 0))
    with mock.patch.object(Path, "iterdir", autospec=True, side_effect=Path.iterdir) as scan:
        compile_with_cache(3)
        compile_with_cache(3)
    assert scan.call_count == 1
    assert [path.name[:4] for path in cache_directory.iterdir()] == ["jit_"] * 3


def test_constants_of_user_code_never_reach_the_cache(cache_directory, tmp_path):
    weights = np.linspace(1.234, 5.678, 16, dtype=np.float32)

    class Opponent(Counter):
        def step(self, action):
            multiply(np.ones(16, np.float32))
            return super().step(action)

    class Encoder(eqx.Module):
        def __call__(self, observation):
            return observation[0] * weights

    def contains_weights(path):
        return weights.tobytes() in zstd.decompress(path.read_bytes()[4:])

    multiply = jax.jit(lambda x: x * weights)
    agent = foresail.Reinforce(hidden=(), encoder=Encoder(), rollout_length=4)
    foresail.train(agent, Counter, 4, num_envs=1, eval_every=0, out=tmp_path / "encoder")
    foresail.train(foresail.Reinforce(hidden=()), Opponent, 4, eval_every=0, out=tmp_path / "env")
    assert (entries := list(cache_directory.iterdir())) and not any(map(contains_weights, entries))
    with use_compile_cache():  # The check does find constants.
        Compiled(lambda x: x * weights)(weights)
    assert any(map(contains_weights, cache_directory.iterdir()))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/cpu.max": "max 100000",
                "pod/job/memory.max": "max",
                "pod/cpu.max": "250000 100000",
                "pod/memory.max": "5000",
                "pod/memory.current": "3000",
                "pod/memory.stat": "anon 2000\ninactive_file 1000",
            },
        ),
        (
            "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "250000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "3000",
                "memory/memory.stat": "total_inactive_file 1000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_apply(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert (resources.count_usable_cores(), resources.get_available_memory()) == (3, 3000)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_the_address_space_limit_applies(request):
    require_memory(6 * 10**8, "Replay", "", on_device=False)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_AS, limits))
    address_space = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (address_space + 5 * 10**8, limits[1]))
    with pytest.raises(foresail.UsageError, match=r"Replay would take 0\.60 GB"):
        require_memory(6 * 10**8, "Replay", "", on_device=False)
    with (
        mock.patch("ctypes.CDLL"),
        mock.patch.object(resources, "count_usable_cores", lambda: 8),
        pytest.raises(foresail.UsageError, match="ulimit -v allows"),
    ):
        resources.require_address_space()


def test_rays_socket_path_fits_under_a_long_tmpdir(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("x" * 100)))
    with make_session_directory() as directory:
        socket_path = f"{directory}/session_2027-01-07_15-33-50_123456_4194304/sockets/plasma_store"
        assert len(socket_path) <= 103 and Path(directory).stat().st_mode & 0o777 == 0o700
