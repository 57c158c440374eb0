"""Kill runs with SIGKILL, resume them, and compare their weights with those of an unbroken run.

The tests make a few kills. For many: python tests/kills.py 50
"""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file
from tiny import have_same_weights

from foresail.runs.layout import list_checkpoints, read_metrics

TINY = Path(__file__).with_name("tiny.py")
DISCRETE = '--env-kwargs {"discrete":true}'
FAMILIES = {
    "sac gru": "sac --memory gru --memory-size 4",
    "nstep-q": f"nstep-q {DISCRETE}",
    "ppo": "ppo",
    "ppo gru": "ppo --memory gru --memory-size 4",
    "reinforce": "reinforce",
    "reinforce lstm": "reinforce --memory lstm --memory-size 4",
    "td3": "td3 --replay-size 300",
    "steve": "steve --model-hidden 8 --model-pretraining 20 --horizon 1 --updates-per-step 0.5",
    "nstep-q lstm": f"nstep-q --memory lstm --memory-size 4 {DISCRETE}",
    "dqn": f"dqn --prioritization 0.5 {DISCRETE}",
    "dqn gru": f"dqn --memory gru --memory-size 4 {DISCRETE}",
    "vpn": f"vpn --latent-size 4 --depth 1 {DISCRETE}",
}
COMMON = "--hidden 8 --steps 3000 --num-envs 2 --eval-every 1000 --checkpoint-seconds 1e-9"


def compare_killed_runs(family, directory, kills, seed=0):
    """Every other kill comes while a checkpoint is being written."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    agent, *options = f"{FAMILIES[family]} {COMMON}".split()
    uninterrupted, killed, env = directory / "uninterrupted", directory / "killed", f"{TINY}:Walk"

    def start(*arguments):
        command = [sys.executable, "-m", "foresail", *arguments]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, env=os.environ | cache, **quiet)

    assert start("train", agent, env, *options, "--out", uninterrupted).wait() == 0
    generator, process = random.Random(seed), start("train", agent, env, *options, "--out", killed)
    for kill, step in enumerate(sorted(generator.sample(range(1, 2200), kills))):
        past = max(step, max(list_checkpoints(killed), default=0) + 1)
        while max(list_checkpoints(killed), default=0) < past and process.poll() is None:
            time.sleep(0.001)
        if kill % 2:
            time.sleep(generator.random() * 0.01)
        while not (kill % 2 or any(killed.glob("checkpoint/.*")) or process.poll() is not None):
            pass
        process.kill()
        assert process.wait() == -9, "the run ended before its kill"
        process = start("resume", killed, "--env", env)
    assert process.wait() == 0
    ours, theirs = (
        load_file(list_checkpoints(run).popitem()[1]) for run in (killed, uninterrupted)
    )
    rows = [[row["step"] for row in read_metrics(run)] for run in (killed, uninterrupted)]
    return have_same_weights(ours, theirs) and rows[0] == rows[1]


if __name__ == "__main__":
    schedule = list(itertools.islice(itertools.cycle(FAMILIES), int(sys.argv[1])))
    for name in dict.fromkeys(schedule):
        with tempfile.TemporaryDirectory() as scratch:
            match = compare_killed_runs(name, Path(scratch), schedule.count(name), seed=name)
        print(f"{name}: {schedule.count(name)} kills, {'identical' if match else 'DIFFERENT'}")
