"""The balancing robot of examples/balancer.py: transfer to its twin, smoothing and real time.

taskset -c 0 python benchmarks/sim_to_real.py transfer fitted|nominal|wide|twin [--seed 0]
taskset -c 0 python benchmarks/sim_to_real.py smoothing AGENT [--env ID] [--smoothing 0.5]
python benchmarks/sim_to_real.py real-time AGENT
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import foresail
from foresail.agents import AGENTS

EXAMPLES = Path(__file__).parents[1] / "examples"
BALANCER = runpy.run_path(EXAMPLES / "balancer.py")
SIMULATOR, TWIN, CONTROLLER = (BALANCER[name] for name in ("Balancer", "make_twin", "balance"))
WIDE = EXAMPLES / "randomize/balancer.toml"


def measure_transfer(arguments):
    """Train as the manual does, and score the policy and the controller on the twin."""
    source, seed = arguments.name, arguments.seed
    with tempfile.TemporaryDirectory() as directory:
        ranges = {"wide": WIDE, "fitted": Path(directory, "fitted.toml")}.get(source)
        if source == "fitted":
            options = {"controller": CONTROLLER, "seed": seed}
            log = Path(directory, "real.csv")
            foresail.record_dataset(TWIN, 2000, log, action_noise=0.2, **options)
            print(foresail.fit_dynamics(SIMULATOR, log, WIDE, ranges, **options).ranges)
        agent, env = (
            foresail.PPO(memory="gru", **arguments.settings),
            TWIN if source == "twin" else SIMULATOR,
        )
        run = foresail.train(agent, env, 300_000, randomize=ranges, seed=seed)
    result = foresail.evaluate(run.policy, TWIN, episodes=50, baseline=CONTROLLER)
    baseline = result.mean_return - result.difference
    return {"return": result.mean_return, "controller": baseline, "change": result.action_change}


def measure_smoothing(arguments):
    agent = AGENTS[arguments.name](**arguments.settings)
    steps = 15_000 if agent.uses_replay else 150_000
    run = foresail.train(agent, arguments.env or TWIN, steps, seed=arguments.seed)
    result = foresail.evaluate(run.policy, arguments.env or TWIN, episodes=30)
    return {"return": result.mean_return, "change": result.action_change}


def count_late_steps(arguments):
    """Take 5,000 steps at 100 Hz, with a checkpoint every ten seconds."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"control_period": 0.01, "checkpoint_seconds": 10, "out": directory}
        row = foresail.train(arguments.name, TWIN(), 5000, **options).metrics[-1]
    return {key: row[key] for key in ("step", "late_steps", "updates", "skipped_updates")}


CASES = {
    "transfer": measure_transfer,
    "smoothing": measure_smoothing,
    "real-time": count_late_steps,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=CASES)
    parser.add_argument("name")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env")
    parser.add_argument("--smoothing", type=float)
    arguments = parser.parse_args()
    arguments.settings = {} if arguments.smoothing is None else {"smoothing": arguments.smoothing}
    result = CASES[arguments.case](arguments) | {"seconds": time.process_time()}
    print(", ".join(f"{name} {value:.5g}" for name, value in result.items()))
