"""Runs that start from logs, a controller or an earlier run, or that keep a cost limit.

    taskset -c 0 python benchmarks/warm_starts.py CASE [--seed 0] [--set NAME=JSON]

Each case prints one line. Source runs and recordings are kept in `--out`, and are not repeated.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import gymnasium
import numpy as np
import plants
from peers import run_script

import foresail
from foresail.agents import AGENTS

PLANT_AGENTS = {"Building": "sac", "Motor": "sac", "Dosing": "sac"}
PLANT_AGENTS |= {"Battery": "dqn", "Inventory": "dqn", "Maintenance": "dqn"}
ROBOTS = ("HalfCheetah", "Hopper", "Walker2d")


def train(name, env, steps, settings, **options):
    """Those of `settings` that are no fields of the agent are options of the run."""
    agent_class = AGENTS[settings.get("agent", name)]
    fields = {k: x for k, x in settings.items() if k in agent_class.get_field_types()}
    options |= {k: x for k, x in settings.items() if k not in {"agent", *fields}}
    return foresail.train(agent_class(**fields), env, **{"steps": steps} | options)


def learn_plant_offline(name, seed, directory, settings):
    plant, log = getattr(plants, name), directory / f"{name}-{seed}.parquet"
    controller = plants.CONTROLLERS[plant]
    if not log.exists():
        foresail.record_dataset(
            plant, 50_000, log, controller=controller, action_noise=0.2, seed=seed
        )
    run = train(PLANT_AGENTS[name], plant, 0, settings, data=log, seed=seed)
    baseline = plants.evaluate_controller(plant(), controller)
    return {"return": plants.score_policy(plant, run.policy), "controller": baseline}


def record_medium_dataset(name, seed, directory):
    """Record the first evaluated `sac` policy above half of its run's final score."""
    env, log, policies = f"{name}-v5", directory / f"{name}-{seed}-medium.parquet", []

    class Collector(foresail.Callback):
        def on_evaluation(self, context, result):
            policies.append((result.mean_return, context.policy))

    if not log.exists():
        options = {"eval_every": 2500, "eval_episodes": 2, "callback": Collector()}
        run = foresail.train("sac", env, 100_000, seed=seed, **options)
        policy = next(x for score, x in policies if score > run.delivery["eval_return"] / 2)
        scores = [foresail.evaluate(x, env, episodes=20).mean_return for x in (policy, run.policy)]
        log.with_suffix(".json").write_text(json.dumps(scores))
        foresail.record_dataset(env, 200_000, log, run=policy.with_sampling(True))
    return log, json.loads(log.with_suffix(".json").read_text())


def learn_locomotion_offline(name, seed, directory, settings):
    log, (recorded, source) = record_medium_dataset(name, seed, directory)
    start = time.process_time()
    run = train("sac", f"{name}-v5", 0, settings, data=log, seed=seed)
    seconds, score = time.process_time() - start, foresail.evaluate(run, episodes=20).mean_return
    return {"return": score, "recorded": recorded, "source run": source, "training": seconds}


def learn_with_d3rlpy(agent, name, seed, directory, settings):
    log, _ = record_medium_dataset(name, seed, directory)
    case = {"agent": agent, "env": f"{name}-v5", "log": str(log), "seed": seed}
    *_, score, seconds = run_script("d3rlpy", "offline_d3rlpy", case)[0]
    return {"return": float(score), "training": float(seconds)}


class EpisodeComparison(gymnasium.Wrapper):
    """Appends each episode's return, divided by the thermostat's from the same reset."""

    def __init__(self, ratios):
        super().__init__(plants.Building())
        self.ratios, self.seed = ratios, 0

    def reset(self, *, seed=None, options=None):
        self.seed, self.total = self.seed + 1 if seed is None else seed, 0.0
        return self.env.reset(seed=self.seed)

    def step(self, action):
        result = self.env.step(action)
        self.total += result[1]
        if result[3]:
            baseline = plants.evaluate_controller(plants.Building(), plants.Thermostat, [self.seed])
            self.ratios.append(self.total / baseline)
        return result


def find_passing_step(seed, settings, **options):
    """Return the first step at which a policy beats the thermostat, in a run of 30k."""
    baseline, ratios = plants.evaluate_controller(plants.Building(), plants.Thermostat), []
    steps = []

    class Scorer(foresail.Callback):
        def on_evaluation(self, context, result):
            if not steps and plants.score_policy(plants.Building, context.policy) > baseline:
                steps.append(context.step)

    options |= {"eval_env": plants.Building, "eval_every": 1000, "eval_episodes": 1, "seed": seed}
    run = train("sac", EpisodeComparison(ratios), 30_000, settings, callback=Scorer(), **options)
    score = plants.score_policy(plants.Building, run.policy)
    return {"passes at": min(steps, default=np.inf), "worst": max(ratios), "return": score}


def make_heavy_cheetah():
    env = gymnasium.make("HalfCheetah-v5")
    env.unwrapped.model.body("torso").mass[:] *= 1.5
    return env


def score_heavy_cheetah(run):
    """One episode in which the robot overturns would move a mean of five by over 1,000."""
    return foresail.evaluate(run, make_heavy_cheetah, episodes=50).mean_return


def transfer_cheetah(seed, directory, settings):
    if not (source := directory / f"HalfCheetah-{seed}").exists():
        foresail.train("sac", "HalfCheetah-v5", 50_000, seed=seed, out=source)
    run = train("sac", make_heavy_cheetah, 10_000, settings, init_from=source, seed=seed)
    curve = [row["eval_return"] for row in run.metrics if "eval_return" in row]
    return {"return": score_heavy_cheetah(run), "initial": curve[0], "lowest": min(curve)}


def learn_heavy_cheetah(seed, directory, settings):
    run = train("sac", make_heavy_cheetah, 50_000, settings, seed=seed)
    return {"return": score_heavy_cheetah(run)}


class SpeedLimit(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("HalfCheetah-v5"))

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": float(info["x_velocity"] > 3.2)}


def keep_speed_limit(seed, directory, settings):
    run = train("sac", SpeedLimit, 200_000, settings, cost_limit=25, seed=seed)
    result = foresail.evaluate(run, episodes=20)
    return {"return": result.mean_return, "cost": result.mean_cost}


CASES = {
    **{f"offline-{x}": functools.partial(learn_plant_offline, x) for x in PLANT_AGENTS},
    **{f"offline-{x}": functools.partial(learn_locomotion_offline, x) for x in ROBOTS},
    **{
        f"{agent}-{x}": functools.partial(learn_with_d3rlpy, agent, x)
        for agent in ("IQL", "TD3PlusBC")
        for x in ROBOTS
    },
    "controller": lambda seed, directory, settings: find_passing_step(
        seed, settings, controller=plants.Thermostat
    ),
    "no-controller": lambda seed, directory, settings: find_passing_step(seed, settings),
    "init-from": transfer_cheetah,
    "no-init-from": learn_heavy_cheetah,
    "cost-limit": keep_speed_limit,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=JSON")
    parser.add_argument("--out", type=Path, default=Path("runs/warm-starts"))
    arguments = parser.parse_args()
    settings = {name: json.loads(value) for name, value in (x.split("=", 1) for x in arguments.set)}
    result = CASES[arguments.case](arguments.seed, arguments.out, settings)
    result["seconds"] = time.process_time()
    print(", ".join(f"{name} {value:.5g}" for name, value in result.items()))


if __name__ == "__main__":
    main()
