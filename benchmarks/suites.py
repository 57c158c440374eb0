"""Train with the defaults on whole suites of tasks, one run on each core, and print the scores.

    python benchmarks/suites.py SUITE... [--seeds 0] [--final] [--tasks PATTERN] [--set NAME=JSON]

A third of each suite is kept for final figures, and runs only with `--final`. `--set` tries another
setting, and `--budget` a fraction of the steps. A finished run is not repeated.
"""

import argparse
import concurrent.futures
import dataclasses
import fnmatch
import functools
import json
import os
import queue
import statistics
from pathlib import Path

import plants
from learning import BENCHMARK_DIRECTORY, GRU, HIDDEN_VELOCITY, HINDSIGHT, PUCK, Case, load_result


@dataclasses.dataclass
class Task(Case):
    references: dict = dataclasses.field(default_factory=dict)
    """Published scores, or a classical controller's."""
    is_final: bool = False


# At 100k steps, from the result files of dojeon-ai/SimbaV2 and nicklashansen/tdmpc2.
CONTROL_SCORES = {
    "AcrobotSwingup": (107, 103, 179, 8),
    "BallInCupCatch": (977, 979, 981, 958),
    "CartpoleBalance": (995, 1000, 998, 999),
    "CartpoleSwingup": (872, 880, 839, 835),
    "CartpoleSwingupSparse": (797, 558, 0, 0),
    "CheetahRun": (531, 602, 519, 310),
    "FingerSpin": (979, 745, 948, 762),
    "FingerTurnHard": (516, 533, 484, 62),
    "HopperHop": (172, 176, 14, 0),
    "PendulumSwingup": (819, 826, 724, 96),
    "QuadrupedWalk": (810, 906, 487, 55),
    "ReacherHard": (889, 890, 414, 161),
    "WalkerRun": (672, 693, 723, 340),
    "WalkerWalk": (963, 959, 962, 708),
}
# At 100k steps of the v4 tasks. The last is the higher of FlashSAC's and SimbaV2's.
MUJOCO_SCORES = {
    "HalfCheetah": (6156, 8112, 9815),
    "Hopper": (1103, 2764, 3386),
    "Walker2d": (690, 3914, 4488),
    "Ant": (747, 2299, 3942),
    "Humanoid": (632, 2603, 6138),
}
FINAL_TASKS = {
    *("CartpoleSwingup", "FingerTurnHard", "QuadrupedWalk", "WalkerWalk"),
    *("Hopper", "Ant", "Dosing", "Maintenance"),
}


@functools.cache
def compute_controller_score(plant_class):
    return plants.evaluate_controller(plant_class(), plants.CONTROLLERS[plant_class])


def make_plant_task(name, agent, steps, settings=None):
    plant_class = getattr(plants, name)
    return Task(
        agent,
        f"{BENCHMARK_DIRECTORY}/plants.py:{name}",
        steps,
        settings or {},
        score_policy=functools.partial(plants.score_policy, plant_class),
        references={"controller": compute_controller_score(plant_class)},
        is_final=name in FINAL_TASKS,
    )


SUITES = {
    "control": {
        name: Task(
            "sac",
            f"envpool/{name}-v1",
            5e4,
            options={"action_repeat": 2},
            episodes=10,
            references=dict(zip(("BRO", "SimbaV2", "TD-MPC2", "SAC"), scores, strict=True)),
            is_final=name in FINAL_TASKS,
        )
        for name, scores in CONTROL_SCORES.items()
    },
    "mujoco": {
        name: Task(
            "sac",
            f"{name}-v5",
            1e5,
            references=dict(zip(("SAC", "CrossQ", "best"), scores, strict=True)),
            is_final=name in FINAL_TASKS,
        )
        for name, scores in MUJOCO_SCORES.items()
    },
    "plants": {
        f"{name}-{agent}": make_plant_task(name, agent, steps)
        for names, budgets in [
            (("Building", "Motor", "Dosing"), {"sac": 3e4, "ppo": 3e5}),
            (("Battery", "Inventory", "Maintenance"), {"dqn": 1e5, "ppo": 3e5, "nstep-q": 5e5}),
        ]
        for name in names
        for agent, steps in budgets.items()
    },
    "continuous": {
        "MountainCarContinuous-sac": Task("sac", "MountainCarContinuous-v0", 2e4),
        "Pendulum-td3": Task("td3", "Pendulum-v1", 1e4, episodes=100),
        "Hopper-ppo": Task("ppo", "Hopper-v5", 1e6),
        "Pendulum-ppo": Task("ppo", "Pendulum-v1", 2e5, episodes=100),
        "Reacher-sac": Task("sac", "Reacher-v5", 3e4, episodes=100, is_final=True),
        "HalfCheetah-ppo": Task("ppo", "HalfCheetah-v5", 1e6, is_final=True),
    },
    "discrete": {
        "Acrobot-reinforce": Task("reinforce", "Acrobot-v1", 5e5, episodes=100),
        "CartPole-nstep-q": Task("nstep-q", "CartPole-v1", 5e5),
        "CartPole-dqn": Task("dqn", "CartPole-v1", 5e4),
        "Taxi-dqn": Task("dqn", "Taxi-v4", 1e5, episodes=200),
        "Acrobot-ppo": Task("ppo", "Acrobot-v1", 1e5, episodes=100, is_final=True),
        "MountainCar-dqn": Task("dqn", "MountainCar-v0", 1e5, episodes=100, is_final=True),
    },
    "goals": {
        "PuckPush-sac": Task("sac", PUCK, 5e4, HINDSIGHT, episodes=500),
        "TerminatingPuckPush-rdpg": Task(
            "rdpg",
            f"{BENCHMARK_DIRECTORY}/puck_variants.py:TerminatingPuckPush",
            1.5e5,
            episodes=500,
        ),
        "FetchReach-sac": Task("sac", "FetchReach-v4", 1e4, HINDSIGHT, episodes=50, is_final=True),
    },
    "memory": {
        "Building-sac": make_plant_task("Building", "sac", 3e4, GRU),
        "Building-ppo": make_plant_task("Building", "ppo", 3e5, GRU),
        "CartPole-ppo": Task("ppo", f"{HIDDEN_VELOCITY}:cartpole", 2e5, GRU),
        "Pendulum-sac": Task("sac", f"{HIDDEN_VELOCITY}:pendulum", 3e4, GRU, episodes=100),
        "RepeatPrevious-ppo": Task("ppo", "popgym-RepeatPreviousEasy-v0", 3e5, GRU, is_final=True),
        "Dosing-sac": make_plant_task("Dosing", "sac", 3e4, GRU),
    },
}


def run_tasks(tasks, seeds, directory):
    """Return each task's results, one for each seed."""
    free_cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def run_on_free_core(name, seed):
        core = free_cores.get()
        try:
            return load_result(tasks[name], seed, directory / name / f"seed-{seed}", core)
        finally:
            free_cores.put(core)

    with concurrent.futures.ThreadPoolExecutor(free_cores.qsize()) as pool:
        futures = {
            (x, seed): pool.submit(run_on_free_core, x, seed) for seed in seeds for x in tasks
        }
    return {name: [futures[name, seed].result() for seed in seeds] for name in tasks}


def compute_coverage(result):
    """Return the fraction of the way from the initial policy to the better of best and last."""
    top = max(result["return"], result["alternative"])
    return 1 - (top - result["return"]) / max(
        top - result["initial"], top - result["return"], 1e-30
    )


def print_suite(suite, tasks, results):
    def format_row(name, scores, references):
        listing = " ".join(f"{score:.4g}" for score in scores)
        others = ", ".join(f"{key} {value:.4g}" for key, value in references.items())
        return f"{name:<26}{statistics.mean(scores):>10.4g}  ({listing})  {others}"

    print(f"\n{suite}")
    scores = {name: [x.get("success", x["return"]) for x in runs] for name, runs in results.items()}
    for name, task in tasks.items():
        seconds = max(result["seconds"] for result in results[name])
        print(f"{format_row(name, scores[name], task.references)}  {seconds:.0f} s")
    if suite == "control":  # Its tasks share one scale.
        references = [task.references for task in tasks.values()]
        means = {key: statistics.mean(x[key] for x in references) for key in references[0]}
        print(
            format_row(
                "mean", list(map(statistics.mean, zip(*scores.values(), strict=True))), means
            )
        )
    coverage = statistics.mean(compute_coverage(x) for runs in results.values() for x in runs)
    print(f"The delivered policies cover {coverage:.1%} of the way to the best ones.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--final", action="store_true", help="include the tasks kept for that")
    parser.add_argument("--tasks", default="*", help="a pattern of names, such as '*-ppo'")
    parser.add_argument("--agent", help="another agent than each task's own")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=JSON", help="agent settings")
    parser.add_argument("--budget", type=float, default=1.0, help="a factor on each task's steps")
    parser.add_argument("--out", type=Path, default=Path("runs/suites"))
    arguments = parser.parse_args()
    settings = {name: json.loads(value) for name, value in (x.split("=", 1) for x in arguments.set)}
    variant = "-".join([arguments.agent or "default", f"{arguments.budget:g}", *arguments.set])
    for suite in arguments.suites:
        tasks = {
            name: dataclasses.replace(
                task,
                agent=arguments.agent or task.agent,
                steps=round(task.steps * arguments.budget),
                settings=task.settings | settings,
            )
            for name, task in SUITES[suite].items()
            if fnmatch.fnmatch(name, arguments.tasks) and (arguments.final or not task.is_final)
        }
        if tasks:
            directory = arguments.out / variant / suite
            print_suite(suite, tasks, run_tasks(tasks, arguments.seeds, directory))


if __name__ == "__main__":
    main()
