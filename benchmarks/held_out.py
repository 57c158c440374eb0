"""Defaults against Stable-Baselines3's, once each, on tasks that no default was tuned on.

python benchmarks/held_out.py
"""

import math

from peers import run_script

TASKS = [
    ("Pusher-v5", "sac", 10_000),
    ("InvertedPendulum-v5", "ppo", 20_000),
    ("Humanoid-v5", "ppo", 100_000),
    ("MountainCar-v0", "dqn", 100_000),
]

if __name__ == "__main__":
    for env, agent, steps in TASKS:
        case = {"env": env, "steps": steps, "eval_every": steps, "episodes": 100, "score": math.inf}
        case |= {"settings": {}, "seed": 0}
        names = {"foresail": agent, "sb3": f"stable_baselines3.{agent.upper()}"}
        line = f"{env:<27}{agent:<5}{steps:>8,} steps"
        for library, name in names.items():
            output, seconds = run_script(library, f"score_{library}", case | {"agent": name})
            line += f"   {library} {float(output[-1]):.4g} in {seconds:.0f} s"
        print(line, flush=True)
