"""foresail with its defaults and a run directory. Prints its last score."""

import math
import tempfile

from stopwatch import CASE

import foresail
from foresail.agents import AGENTS


def get_score(row):
    return row.get("eval_success_rate", row.get("eval_return", -math.inf))


with tempfile.TemporaryDirectory() as directory:
    run = foresail.train(
        AGENTS[CASE["agent"]](**CASE["settings"]),
        CASE["env"],
        CASE["steps"],
        seed=CASE["seed"],
        eval_every=CASE["eval_every"],
        eval_episodes=CASE["episodes"],
        out=directory,
        callback=lambda row: get_score(row) >= CASE["score"],
    )
print(get_score(run.metrics[-1]))
