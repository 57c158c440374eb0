"""Train named cases with their defaults, score the delivered policy, and print a table.

    taskset -c 0 python benchmarks/learning.py CASE... [--seeds 0 1 2] [--out runs/learning]

A CASE may be a pattern such as 'steve-*'. Each run has a process and a directory of its own, and a
finished one is not repeated. Seconds include imports, compilation and periodic evaluation.
"""

import argparse
import concurrent.futures
import dataclasses
import fnmatch
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import time
import types
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
HIDDEN_VELOCITY, RESCALED = (
    BENCHMARK_DIRECTORY.parent / "examples/hidden_velocity.py",
    BENCHMARK_DIRECTORY / "rescaled_pendulum.py",
)
RANDOMIZATION_DIRECTORY = BENCHMARK_DIRECTORY.parent / "examples/randomize"
PUCK, RANDOMIZED = "foresail/PuckPush-v0", {"randomize": RANDOMIZATION_DIRECTORY / "puck_push.toml"}
CENTRED = "foresail/CollectCentered-v0"


@dataclasses.dataclass
class Case:
    agent: str
    env: str
    steps: float
    settings: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    seeds: int = 5
    episodes: int = 20
    depths: tuple = ()
    eval_options: dict = dataclasses.field(default_factory=dict)
    score_policy: object = None
    """A function from a policy to its return, in place of `foresail.evaluate`."""


HINDSIGHT, FETCH = {"hindsight": True}, {"eval_episodes": 16}
GRU = {"memory": "gru"}
TARGETS = {
    "one-step": {"expansion": "none", "n_step": 1},
    "n-step": {"expansion": "none", "n_step": 4},
    "mve": {"expansion": "mve"},
    "steve": {},
}
COLLECT = {"options": {"eval_episodes": 200}, "seeds": 2, "episodes": 2000}
CASES = {
    "ppo-cartpole": Case("ppo", "CartPole-v1", 1e5),
    "ppo-halfcheetah": Case("ppo", "HalfCheetah-v5", 1e6),
    **{f"{x}-pendulum": Case(x, "Pendulum-v1", 1e4, episodes=50) for x in ("sac", "td3", "ddpg")},
    "reinforce-acrobot": Case("reinforce", "Acrobot-v1", 5e5, GRU),
    "ppo-hidden-cartpole": Case("ppo", f"{HIDDEN_VELOCITY}:cartpole", 2e5, GRU),
    **{
        f"ppo-repeat-{task.lower()}-{memory}": Case(
            "ppo", f"popgym-Repeat{task}Easy-v0", 3e5, {"memory": memory}, episodes=50
        )
        for task in ("Previous", "First")
        for memory in ("gru", "none")
    },
    "steve-pendulum": Case("steve", "Pendulum-v1", 3e3, episodes=50),
    **{
        f"steve-{task.lower()}": Case("steve", f"{task}-v5", 1e5, seeds=3)
        for task in ("HalfCheetah", "Hopper", "Walker2d")
    },
    **{
        f"targets-{name}": Case("steve", "HalfCheetah-v5", 3e4, settings, {"eval_every": 2500})
        for name, settings in TARGETS.items()
    },
    **{
        f"sac-units-{factor:g}": Case(
            "sac",
            f"{RESCALED}:make_pendulum",
            1e4,
            {},
            {"env_kwargs": {"factor": factor}},
            seeds=3,
            episodes=50,
        )
        for factor in (1e4, 1e-4)
    },
    **{
        f"hopper-targets-{name}": Case(
            "steve", "Hopper-v5", 3e4, TARGETS[name], {"eval_every": 2500}, 3
        )
        for name in ("one-step", "n-step", "steve")
    },
    "dqn-taxi": Case("dqn", "Taxi-v4", 1e5, seeds=3, episodes=200),
    "dqn-cartpole": Case("dqn", "CartPole-v1", 5e4),
    "nstep-q-cartpole": Case("nstep-q", "CartPole-v1", 5e5),
    "nstep-q-collect": Case("nstep-q", CENTRED, 5e6, **COLLECT),
    "nstep-q-collect-fixed-view": Case("nstep-q", "foresail/Collect-v0", 4e6, **COLLECT),
    "nstep-q-collect-stochastic": Case(
        "nstep-q", CENTRED, 6e6, {}, {"env_kwargs": {"stochastic": True}}, 2, 2000
    ),
    "vpn-collect": Case("vpn", CENTRED, 5e6, depths=(1, 2, 3, 5), **COLLECT),
    "nstep-q-breakout": Case("nstep-q", "gymnax/Breakout-MinAtar", 6e6, seeds=1, episodes=200),
    "dqn-pong": Case("dqn", "ALE/Pong-v5", 5e5, {}, {"num_envs": 8, "eval_episodes": 2}, 1, 8),
    "sac-fetch-push": Case("sac", "FetchPush-v4", 2e5, HINDSIGHT, FETCH, 1, 100),
    "sac-hidden-pendulum": Case(
        "sac", f"{HIDDEN_VELOCITY}:pendulum", 3e4, GRU, seeds=3, episodes=50
    ),
    "sac-fetch-reach": Case("sac", "FetchReach-v4", 1e4, {"hindsight": True}, seeds=3, episodes=50),
    **{
        f"rdpg-fetch-{task}": Case(
            "rdpg",
            f"Fetch{task.title()}-v4",
            steps,
            options=FETCH | {"randomize": RANDOMIZATION_DIRECTORY / f"fetch_{task}.toml"},
            seeds=1,
            episodes=200,
        )
        for task, steps in [("push", 3e5), ("slide", 1.5e5)]
    },
    **{
        f"puck-{name}": Case(
            "rdpg", env, 1.5e5, settings, options, seeds=3, episodes=500, eval_options=RANDOMIZED
        )
        for name, env, settings, options in [
            ("memory", PUCK, {}, RANDOMIZED),
            (
                "history",
                f"{BENCHMARK_DIRECTORY}/history.py:PuckPushWithHistory",
                {"memory": "none"},
                RANDOMIZED,
            ),
            ("feed-forward", PUCK, {"memory": "none"}, RANDOMIZED),
            ("no-randomisation", PUCK, {"memory": "none"}, {}),
        ]
    },
}


def run_seed(case, seed, directory):
    import foresail
    from foresail.agents import AGENTS

    def evaluate(policy, depth=None):
        if case.score_policy:
            return types.SimpleNamespace(mean_return=case.score_policy(policy), success_rate=None)
        options = {"episodes": case.episodes, "seed": seed, "depth": depth} | case.eval_options
        return foresail.evaluate(policy, case.env, **options)

    agent = AGENTS[case.agent](**case.settings)
    run = foresail.train(agent, case.env, case.steps, seed=seed, out=directory, **case.options)
    result = {"seconds": time.process_time()}
    result["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    score = evaluate(run.policy)
    result["return"] = score.mean_return
    result |= {f"depth {x}": evaluate(run.policy, x).mean_return for x in case.depths}
    if score.success_rate is not None:
        result["success"] = score.success_rate
    rows = [row for row in run.metrics if "eval_return" in row]
    has_alternative = max(row["eval_return"] for row in rows) > rows[-1]["eval_return"]
    other = run.last_policy if run.delivery["policy"] == "best" else run.best_policy
    result["alternative"] = evaluate(other).mean_return if has_alternative else score.mean_return
    result["initial"] = next(x["episode_return"] for x in run.metrics if "episode_return" in x)
    (directory / "result.json").write_text(json.dumps(result))


def load_result(case, seed, directory, core=None):
    """Return a run's result. If there is none yet, train in a new process, on `core` if given."""
    if not (directory / "result.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        context = multiprocessing.get_context("spawn")
        pinning = () if core is None else (os.sched_setaffinity, (0, {core}))
        with concurrent.futures.ProcessPoolExecutor(1, context, *pinning) as pool:
            pool.submit(run_seed, case, seed, directory).result()
    return json.loads((directory / "result.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, the case's own")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    for pattern in arguments.cases:
        for name in fnmatch.filter(CASES, pattern) or parser.error(f"no case matches {pattern}"):
            results = [
                load_result(CASES[name], seed, arguments.out / name / f"seed-{seed}")
                for seed in arguments.seeds or range(CASES[name].seeds)
            ]
            print(format_summary(name, results), flush=True)


def format_summary(name, results):
    columns = {key: [result[key] for result in results] for key in results[0]}
    seconds, megabytes = max(columns.pop("seconds")), max(columns.pop("megabytes"))
    del columns["alternative"], columns["initial"]
    scores = [
        f"{key} median {statistics.median(values):.4g}, mean {statistics.mean(values):.4g} "
        f"({' '.join(f'{value:.4g}' for value in values)})"
        for key, values in columns.items()
    ]
    return f"{name}: {'; '.join(scores)}; at most {seconds:.0f} s of CPU and {megabytes:.0f} MB"


if __name__ == "__main__":
    main()
