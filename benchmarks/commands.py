"""Time each operation on a small and a large run, as a command and as a call after imports.

    python benchmarks/commands.py

A command's lower bound is a process that only imports JAX and Gymnasium. The cache of compiled code
starts empty. Each agent is also started twice, on a run that ends soon after its first update.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import foresail
from foresail.agents import AGENTS

ENV = f"{Path(__file__).resolve().parent}/noise.py:Noise"
STEPS = 20_000
SIZES = {
    "small": ("--hidden 64 64", {}),
    "large": ("--memory gru", {"shape": [64, 64, 3]}),
}


def time_call(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def time_python(*arguments):
    return time_call(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True)


def time_command(*arguments):
    return time_python("-m", "foresail", *map(str, arguments))


def time_operations(run, flags, keywords):
    """The run takes 20,000 steps into replay, and 32 more when it is resumed."""
    yield (
        "train",
        time_command(
            *f"train sac {ENV} --steps {STEPS} --warmup-steps {STEPS - 64} --eval-every 0".split(),
            *["--out", run, "--env-kwargs", json.dumps(keywords), *flags.split()],
        ),
        None,
    )
    yield (
        "resume",
        time_command("resume", run, "--env", ENV, "--steps", STEPS + 32),
        time_call(foresail.resume, run, STEPS + 64, env=ENV),
    )
    yield "load", None, time_call(foresail.load, run)
    yield "eval", time_command("eval", run, "--env", ENV), time_call(foresail.evaluate, run, ENV)
    for name, file in {"report": f"{run}.html", "export": f"{run}.onnx"}.items():
        function, argument = getattr(foresail, name), [run] if name == "report" else run
        function(argument, file)  # The timed call excludes imports.
        yield name, time_command(name, run, "--out", file), time_call(function, argument, file)


def time_starts(name, directory):
    env = "CartPole-v1" if name in ("nstep-q", "dqn", "vpn") else "Pendulum-v1"
    arguments = ["train", name, env, "--steps", 100, "--out"]
    return [time_command(*arguments, Path(directory, f"{name}-{i}")) for i in range(2)]


if __name__ == "__main__":
    import_seconds = time_python("-c", "import jax, gymnasium")
    print(f"imports {import_seconds:.2f} s; --help {time_command('--help'):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        for name in AGENTS:
            print(
                "{:<10}first start {:.1f} s, second {:.1f} s".format(
                    name, *time_starts(name, directory)
                )
            )
        for size, (flags, keywords) in SIZES.items():
            for name, *times in time_operations(Path(directory, size), flags, keywords):
                command_time, call_time = (f"{x:.2f} s" if x else "" for x in times)
                print(f"{size:<7}{name:<8}command {command_time:<9}call {call_time}", flush=True)
