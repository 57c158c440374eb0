"""Time foresail and its peers on the same work, one after another, and print the ratios.

    python benchmarks/speed.py [CASE...] [--seconds 6] [--repeats 3]

Each peer is installed into an environment of its own under benchmarks/.peers. A figure is steps
per second once compilation and warm-up are over, without evaluation. Use an idle machine.
RLtools needs a C++ compiler and OpenBLAS (libopenblas-dev); without OpenBLAS it is far slower.
"""

import argparse
import statistics

from peers import run_script

# Off-policy peers make `every` steps, then their updates in one call.
REPLAY = {"num_envs": 1, "every": 32, "updates": 32, "warmup": 256, "untimed_steps": 512}
LARGE = REPLAY | {"env": "HalfCheetah-v5", "hidden": [256, 256], "batch": 256}
SMALL = REPLAY | {"agent": "sac", "env": "Pendulum-v1", "hidden": [64, 64]}
PPO = {
    "agent": "ppo",
    "num_envs": 16,
    "every": 128,
    "epochs": 4,
    "batch": 512,
    "untimed_steps": 6000,
}
PPO |= {"hidden": [64, 64]}
DQN = REPLAY | {"agent": "dqn", "every": 64, "updates": 16, "untimed_steps": 1024}
CASES = {
    "sac": (LARGE | {"agent": "sac"}, ["sb3", "sbx"]),
    "sac-small": (SMALL | {"batch": 100}, ["rltools"]),
    "td3": (LARGE | {"agent": "td3"}, ["sb3", "sbx"]),
    "ppo-cartpole": (PPO | {"env": "CartPole-v1"}, ["sb3", "sbx"]),
    "ppo-halfcheetah": (PPO | {"env": "HalfCheetah-v5"}, ["sb3", "sbx"]),
    "ppo-jax-cartpole": (PPO | {"env": "gymnax/CartPole-v1"}, ["rejax"]),
    "ppo-lstm": (
        PPO | {"env": "CartPole-v1", "hidden": [64], "lstm": 64, "untimed_steps": 2048},
        ["sb3"],
    ),
    "dqn-cartpole": (
        DQN | {"env": "CartPole-v1", "hidden": [128, 128], "batch": 64},
        ["sb3", "sbx"],
    ),
    "dqn-atari": (
        DQN | {"env": "ALE/Pong-v5", "hidden": [512], "batch": 32, "untimed_steps": 512},
        ["sb3"],
    ),
    "hindsight": (
        LARGE | {"agent": "sac", "env": "FetchReach-v4", "hidden": [64, 64], "hindsight": True},
        ["sb3"],
    ),
    "act": (SMALL | {"batch": 64, "act": True}, ["sb3", "sbx"]),
}
# These are sized for a GPU, and run only when named.
WIDE = {
    "env": "foresail/PuckPush-v0",
    "hidden": [512] * 3,
    "batch": 8192,
    "num_envs": 4096,
    "untimed_steps": 10**6,
    "log_interval": 2**18,
}
LARGE_BATCH = {
    "gpu-ppo": (PPO | WIDE | {"every": 32}, []),
    "gpu-sac": (SMALL | WIDE | {"every": 8, "updates": 1 / 128}, []),
}


def measure_step_rate(library, case, seconds, **options):
    runner = "run_sb3" if library == "sbx" else f"run_{library}"
    return float(run_script(library, runner, case | {"seconds": seconds}, **options)[0][-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | LARGE_BATCH))
    parser.add_argument("--seconds", type=float, default=6, help="the length of each timing")
    parser.add_argument(
        "--repeats", type=int, default=3, help="timings, of which the median is reported"
    )
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys() - LARGE_BATCH.keys():
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(CASES)}")
    for name in arguments.cases or CASES:
        case, peers = (CASES | LARGE_BATCH)[name]
        timings = {library: [] for library in ["foresail", *([] if arguments.alone else peers)]}
        for _ in range(arguments.repeats):
            for library, rates in timings.items():
                rates.append(measure_step_rate(library, case, arguments.seconds))
        rates = {library: statistics.median(rates) for library, rates in timings.items()}
        line = f"{name:<18}" + "".join(f"{x} {rate:,.0f}/s".ljust(21) for x, rate in rates.items())
        foresail_rate = rates.pop("foresail")
        print(
            line
            + (f"{foresail_rate / max(rates.values()):.2f}x the fastest peer" if rates else ""),
            flush=True,
        )


if __name__ == "__main__":
    main()
