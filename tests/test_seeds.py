import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from tiny import Counter, Idle

import foresail
from foresail.runs.layout import list_checkpoints, read_metrics


def test_seeds_are_complete_runs_and_resume_together(tmp_path):
    runs = foresail.train_seeds(Idle(), lambda: Counter(2), 40, seeds=2, seed=5, out=tmp_path)
    assert [(run.path.name, run.run_config.options.seed) for run in runs] == [
        ("seed-0", 5),
        ("seed-1", 6),
    ]
    runs = foresail.resume_seeds(tmp_path, 80, env=lambda: Counter(2), agent=Idle)
    assert [(run.metrics[-1]["step"], run.metrics[-1]["eval_return"]) for run in runs] == [
        (80, 3)
    ] * 2
    with pytest.raises(foresail.UsageError, match="Name one of its seeds"):
        foresail.load(tmp_path)


def test_an_interrupt_saves_the_seeds_and_leaves_no_process(tmp_path):
    command = "-m foresail train reinforce CartPole-v1 --steps 1e7 --eval-every 2k --seeds 1"
    with subprocess.Popen(
        [sys.executable, *command.split(), "--out", tmp_path], stderr=subprocess.PIPE, text=True
    ) as parent:
        while not read_metrics(tmp_path / "seed-0") and parent.poll() is None:
            time.sleep(0.05)
        (child,) = psutil.Process(parent.pid).children()
        os.kill(parent.pid, signal.SIGINT)
        assert "To go on: foresail resume" in parent.stderr.read()
    assert (parent.returncode, child.is_running()) == (130, False)
    assert max(list_checkpoints(tmp_path / "seed-0")) >= 2000
