"""Defaults against Stable-Baselines3's on third-party environments, with no adapter for foresail.

    python benchmarks/third_party.py foresail|sb3 highway|minigrid ppo|dqn SEED

Run it in an environment that has that library, highway-env and minigrid. It prints the mean return
of fresh episodes, and the seconds of training, with imports and foresail's evaluations.
"""

import importlib
import sys
import time

import gymnasium
import numpy as np

TASKS = {
    "highway": ("highway_env", "highway-fast-v0", 20_000, 30),
    "minigrid": ("minigrid", "MiniGrid-DoorKey-5x5-v0", 100_000, 100),
}


def train_foresail(agent, env_id, steps, seed):
    import foresail

    ignore_keys = ["mission"] * env_id.startswith("MiniGrid")
    policy = foresail.train(agent, env_id, steps, seed=seed, ignore_keys=ignore_keys).policy
    return gymnasium.make(env_id), lambda observation: policy.act(observation)[0]


def train_sb3(agent, env_id, steps, seed):
    import stable_baselines3

    env = gymnasium.make(env_id)
    if env_id.startswith("MiniGrid"):
        env = importlib.import_module("minigrid.wrappers").FlatObsWrapper(env)
    model = getattr(stable_baselines3, agent.upper())("MlpPolicy", env, seed=seed).learn(steps)
    return env, lambda observation: model.predict(observation, deterministic=True)[0]


def run_episode(env, act, seed):
    (observation, _), total, ends = env.reset(seed=seed), 0.0, ()
    while not any(ends):
        observation, reward, *ends, _ = env.step(int(act(observation)))
        total += reward
    return total


if __name__ == "__main__":
    library, task, agent, seed = sys.argv[1:]
    start = time.perf_counter()
    module, env_id, steps, episode_count = TASKS[task]
    importlib.import_module(module)
    train = {"foresail": train_foresail, "sb3": train_sb3}[library]
    env, act = train(agent, env_id, steps, int(seed))
    seconds = time.perf_counter() - start
    returns = [run_episode(env, act, 9000 + index) for index in range(episode_count)]
    print(f"return {np.mean(returns):.4g} in {seconds:.0f} s")
