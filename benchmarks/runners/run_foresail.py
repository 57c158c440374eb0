"""foresail, through its public API, with the peers' networks and a run directory."""

import tempfile

import numpy as np
from stopwatch import CASE, Stopwatch, measure_call_rate

import foresail
from foresail.agents import AGENTS

settings = {"hidden": CASE["hidden"], "batch_size": CASE["batch"], "rollout_length": CASE["every"]}
settings |= {"optimizer": "adam", "layer_norm": False, "weight_decay": 0}
if CASE["agent"] == "ppo":
    settings |= {"epochs": CASE["epochs"], "activation": "tanh"}
else:
    settings |= {"updates_per_step": CASE["updates"] / CASE["every"], "n_step": 1}
    settings |= {"warmup_steps": CASE["warmup"], "learning_rate": 3e-4}
    settings |= {"hindsight": CASE.get("hindsight", False), "recency": 0}
if CASE["agent"] in ("sac", "td3"):
    settings |= {"exploration": "gaussian", "novelty_bonus": 0, "pessimism": 1}
if CASE["agent"] == "sac":
    settings |= {"policy_delay": 1, "averaging": 0}
if CASE["agent"] == "dqn":
    settings |= {"double": False, "dueling": False, "prioritization": 0, "exploration_steps": 1}
if "lstm" in CASE:
    settings |= {"memory": "lstm", "memory_size": CASE["lstm"]}
if CASE["env"].startswith("ALE"):
    settings |= {"convolutions": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}

# A run has 200 rows of metrics, so its length sets the interval between timings.
log_interval = 40_960 if CASE["agent"] == "ppo" else 2048 if CASE["env"].endswith("-v1") else 256
steps = 200 * CASE.get("log_interval", log_interval)
stopwatch = Stopwatch()
with tempfile.TemporaryDirectory() as directory:
    run = foresail.train(
        AGENTS[CASE["agent"]](**settings),
        CASE["env"],
        CASE["untimed_steps"] if "act" in CASE else steps,
        num_envs=CASE["num_envs"],
        eval_every=0,
        out=directory,
        callback=lambda row: stopwatch.record(row["step"]),
    )
if "act" in CASE:
    observation, memory = np.zeros(3, np.float32), run.policy.initial_memory()
    print(measure_call_rate(lambda: run.policy.act(observation, memory)))
else:
    print(stopwatch.rate)
