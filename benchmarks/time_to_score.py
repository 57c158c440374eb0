"""Time whole processes, imports and compilation included, until an evaluation reaches a score.

    python benchmarks/time_to_score.py [TASK...] [--seeds 0 1 2] [--limit 240]

foresail has its defaults, and runs twice: with an empty cache of compiled code, and again. Peers
have the settings of rl-baselines3-zoo, with updates in batches of 32. A peer is stopped at the
limit or at a better peer's median, and its time is then a lower bound. On HalfCheetah and Hopper,
SB3's SAC is left out: it is SBX's at under half the speed. So is its PPO on HalfCheetah. Use an
idle machine.
"""

import argparse
import math
import os
import statistics
import subprocess
import tempfile
from typing import NamedTuple

from peers import BENCHMARK_DIRECTORY, run_script


class AgentConfig(NamedTuple):
    agent: str
    steps: int
    eval_every: int
    settings: dict = {}  # noqa: RUF012


class Task(NamedTuple):
    env: str
    score: float
    foresail: AgentConfig
    peers: list[AgentConfig]
    episodes: int = 5


def make_peer_configs(algorithm, *config):
    return [
        AgentConfig(f"{module}.{algorithm}", *config) for module in ("sbx", "stable_baselines3")
    ]


BATCHED = {"train_freq": 32, "gradient_steps": 32}
RELU = {"activation_fn": "relu", "ortho_init": False}
CARTPOLE = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98}
CARTPOLE |= {"n_epochs": 20, "learning_rate": "lin_0.001", "clip_range": "lin_0.2"}
HIDDEN_CARTPOLE = CARTPOLE | {"policy": "MlpLstmPolicy", "normalize": True}
HIDDEN_CARTPOLE |= {"policy_kwargs": RELU | {"lstm_hidden_size": 64, "net_arch": [64]}}
# CrossQ has its paper's settings, but for a critic of 256 units: its fastest on a CPU.
CROSSQ = BATCHED | {"policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [256, 256]}}}
MUJOCO = {"normalize": True, "n_steps": 512}
MUJOCO |= {"policy_kwargs": RELU | {"log_std_init": -2, "net_arch": [256, 256]}}
CHEETAH = MUJOCO | {"batch_size": 64, "gamma": 0.98, "learning_rate": 2.0633e-5, "n_epochs": 20}
CHEETAH |= {"ent_coef": 4.01762e-4, "clip_range": 0.1, "gae_lambda": 0.92}
CHEETAH |= {"max_grad_norm": 0.8, "vf_coef": 0.58096}
HOPPER = MUJOCO | {"batch_size": 32, "gamma": 0.999, "learning_rate": 9.80828e-5, "n_epochs": 5}
HOPPER |= {"ent_coef": 2.29519e-3, "gae_lambda": 0.99, "max_grad_norm": 0.7, "vf_coef": 0.835671}
REACH = BATCHED | {"policy": "MultiInputPolicy", "gamma": 0.95, "learning_rate": 1e-3}
REACH |= {"learning_starts": 1000, "normalize": True, "policy_kwargs": {"net_arch": [64, 64]}}


def make_off_policy_configs(steps, eval_every, learning_starts):
    """SBX's CrossQ, TQC and SAC, which are faster than those of sb3-contrib and SB3."""
    settings = {"CrossQ": CROSSQ, "TQC": BATCHED, "SAC": BATCHED}
    return [
        AgentConfig(f"sbx.{name}", steps, eval_every, x | {"learning_starts": learning_starts})
        for name, x in settings.items()
    ]


MUJOCO_PEERS = make_off_policy_configs(10**6, 5000, 5000)
TASKS = {
    "cartpole": Task(
        "CartPole-v1",
        475,
        AgentConfig("ppo", 10**5, 2500),
        make_peer_configs("PPO", 10**5, 2500, CARTPOLE)[::-1],
    ),
    "pendulum": Task(
        "Pendulum-v1",
        -200,
        AgentConfig("sac", 10**4, 500),
        make_peer_configs("SAC", 20_000, 500, BATCHED | {"learning_rate": 1e-3})
        + make_off_policy_configs(20_000, 500, 100)[:2],
        episodes=20,
    ),
    "hidden-cartpole": Task(
        f"{BENCHMARK_DIRECTORY.parent}/examples/hidden_velocity.py:cartpole",
        475,
        AgentConfig("ppo", 2 * 10**5, 2500, {"memory": "gru"}),
        [AgentConfig("sb3_contrib.RecurrentPPO", 10**5, 2500, HIDDEN_CARTPOLE)],
    ),
    "halfcheetah": Task(
        "HalfCheetah-v5",
        4500,
        AgentConfig("sac", 10**5, 5000),
        [*MUJOCO_PEERS, AgentConfig("sbx.PPO", 10**6, 10_000, CHEETAH)],
    ),
    "hopper": Task(
        "Hopper-v5",
        2000,
        AgentConfig("sac", 10**5, 5000),
        [*make_peer_configs("PPO", 10**6, 10_000, HOPPER), *MUJOCO_PEERS],
    ),
    "fetch-reach": Task(
        "FetchReach-v4",
        0.95,
        AgentConfig("sac", 10**4, 1000, {"hindsight": True}),
        make_peer_configs("SAC", 20_000, 1000, REACH),
        episodes=20,
    ),
}
# These were chosen after the defaults were fixed. Thresholds are Gymnasium's, where it has one.
PPO_PEERS = {"normalize": True, "n_envs": 16, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}
TASKS |= {
    "inverted-pendulum": Task(
        "InvertedPendulum-v5",
        950,
        AgentConfig("sac", 30_000, 1000),
        make_off_policy_configs(10**5, 1000, 1000),
    ),
    "double-pendulum": Task(
        "InvertedDoublePendulum-v5",
        9100,
        AgentConfig("sac", 30_000, 1000),
        make_off_policy_configs(10**5, 1000, 1000),
    ),
    "pusher": Task(
        "Pusher-v5",
        -40,
        AgentConfig("sac", 50_000, 1000),
        make_off_policy_configs(10**5, 1000, 1000),
    ),
    "swimmer": Task(
        "Swimmer-v5",
        80,
        AgentConfig("ppo", 500_000, 10_000),
        make_peer_configs("PPO", 10**6, 10_000, PPO_PEERS | {"gamma": 0.9999}),
    ),
    "frozen-lake": Task(
        "FrozenLake-v1",
        0.7,
        AgentConfig("ppo", 200_000, 5000),
        make_peer_configs("PPO", 10**6, 5000, {"n_envs": 8, "n_steps": 128})[::-1],
        episodes=100,
    ),
    "acrobot": Task(
        "Acrobot-v1",
        -100,
        AgentConfig("ppo", 200_000, 5000),
        make_peer_configs("PPO", 10**6, 5000, PPO_PEERS)[::-1],
        episodes=10,
    ),
}
NAMED_TASKS = {  # These run only when named.
    "playground": Task(
        "playground/CartpoleBalance",
        900,
        AgentConfig("ppo", 500_000, 25_000),
        [AgentConfig("brax.PPO", 0, 0)],
    )
}


def time_to_score(task, config, seed, timeout, variables=None):
    """Return the seconds until the score is reached, or infinity after `timeout`."""
    library = {"sbx": "sbx", "stable_baselines3": "sb3", "sb3_contrib": "sb3", "brax": "brax"}
    library = library.get(config.agent.partition(".")[0], "foresail")
    case = config._asdict() | {"env": task.env, "score": task.score, "episodes": task.episodes}
    runner = "score_sb3" if library == "sbx" else f"score_{library}"
    try:
        output, seconds = run_script(library, runner, case | {"seed": seed}, timeout, variables)
    except subprocess.TimeoutExpired:
        return math.inf
    return seconds if float(output[-1]) >= task.score else math.inf


def compare_on_task(name, task, arguments):
    starts = {"first start": [], "later start": []}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as cache:
            variables = os.environ | {"XDG_CACHE_HOME": cache}
            for times in starts.values():
                times.append(time_to_score(task, task.foresail, seed, arguments.timeout, variables))
    for start, times in starts.items():
        print_times(name, f"foresail, {start}", times, arguments.timeout)
    best = arguments.timeout
    for peer in task.peers[: arguments.peers]:
        times = []
        for seed in arguments.seeds:
            if times.count(math.inf) <= len(arguments.seeds) / 2:
                times.append(time_to_score(task, peer, seed, best))
        print_times(name, peer.agent, times, best)
        best = min(best, statistics.median(times))
    return [best / statistics.median(times) for times in starts.values()]


def print_times(name, label, times, timeout):
    cells = [f"{x:.1f}" if x < math.inf else f">{timeout:.1f}" for x in times]
    print(f"{name:<17}{label:<27}{' '.join(cells)} s", flush=True)


def main():
    tasks = TASKS | NAMED_TASKS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(tasks))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--limit", dest="timeout", type=float, default=240, help="the timeout of a run, in seconds"
    )
    parser.add_argument("--peers", type=int, help="run only this many peers, quickest first")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - tasks.keys():
        parser.error(f"unknown task {unknown.pop()}; choose from {', '.join(tasks)}")
    ratios = {
        name: compare_on_task(name, tasks[name], arguments) for name in arguments.tasks or TASKS
    }
    ratios["geometric mean"] = [
        math.prod(x) ** (1 / len(x)) for x in zip(*ratios.values(), strict=True)
    ]
    for name, (first, later) in ratios.items():
        print(f"{name:<17}{first:.2f}x sooner at a first start, {later:.2f}x at a later one")


if __name__ == "__main__":
    main()
