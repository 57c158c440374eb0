"""Whether `fit`'s ranges hold the truth, from 2,000 real steps and ranges ten times wide.

    taskset -c 0 python benchmarks/fits.py Pendulum|Hopper|Balancer [--trials 20] [--method NAME]

Each trial samples its own truth from the middle of the wide ranges. The method open-loop
leaves out the controller, and sysid is mujoco.sysid, for Hopper only.
"""

import argparse
import importlib
import runpy
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

import foresail
from foresail.envs.randomization.config import Randomization

EXAMPLES = Path(__file__).parents[1] / "examples"
BALANCER = runpy.run_path(EXAMPLES / "balancer.py")
WIDE, LATENCY = {"scale": [0.3, 3], "log": True}, {"value": [0, 3]}
METHODS = ("closed-loop", "open-loop", "sysid")
SYSTEMS = {
    "Pendulum": (
        lambda: gymnasium.make("Pendulum-v1"),
        {"attribute": {"m": WIDE, "g": WIDE}, "latency": LATENCY},
        lambda x: [-8 * x[1] - 2 * x[2] if x[0] > 0.8 else np.sign(x[2])],
    ),
    "Hopper": (
        lambda: gymnasium.make("Hopper-v5"),
        {
            "body": {"torso": {"mass": WIDE}},
            "geom": {"foot_geom": {"friction": WIDE}},
            "actuator": {"*": {"gain": WIDE}},
        },
        lambda x: -2 * x[2:5] - 0.05 * x[8:11],
    ),
    "Balancer": (BALANCER["Balancer"], EXAMPLES / "randomize/balancer.toml", BALANCER["balance"]),
}


def run_trial(system, seed, method, directory):
    make_env, tables, controller = SYSTEMS[system]
    config, generator, truth = Randomization.of(tables), np.random.default_rng(seed), {}
    for x in config.parameters:
        fraction = generator.uniform(0.2, 0.8)
        value = (
            x.low * (x.high / x.low) ** fraction if x.log else x.low + (x.high - x.low) * fraction
        )
        config, truth[x.name] = config.with_constant(x, value), value

    def make_real():
        env = foresail.Randomize(make_env(), config)
        space = env.observation_space["observation"]
        return gymnasium.wrappers.TransformObservation(env, lambda x: x["observation"], space)

    options = {"controller": controller, "seed": 1000 + seed}
    log = foresail.record_dataset(
        make_real, 2000, directory / f"{seed}.csv", action_noise=0.2, **options
    )
    start, policy = time.process_time(), controller if method == "closed-loop" else None
    if method == "sysid":
        ranges = importlib.import_module("hopper_sysid").fit_hopper(log, Randomization.of(tables))
    else:
        ranges = foresail.fit_dynamics(
            make_env, log, tables, directory / "fit.toml", controller=policy, seed=seed
        ).ranges
    listing = "; ".join(f"{k} {truth[k]:.6g} in {x[0]:.6g}..{x[1]:.6g}" for k, x in ranges.items())
    print(f"{listing}; {time.process_time() - start:.0f} s", flush=True)
    return [low <= truth[name] <= high for name, (low, high) in ranges.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--method", choices=METHODS, default=METHODS[0])
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.trials)
    with tempfile.TemporaryDirectory() as directory:
        hits = [run_trial(arguments.system, x, arguments.method, Path(directory)) for x in seeds]
    print(f"Coverage of each parameter: {np.mean(hits, axis=0).round(2).tolist()}")


if __name__ == "__main__":
    main()
