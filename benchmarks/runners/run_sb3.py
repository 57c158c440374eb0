"""Stable-Baselines3 with sb3-contrib, or SBX, which shares its interface."""

import importlib

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from stopwatch import CASE, Stopwatch, measure_call_rate


class TimingCallback(BaseCallback):
    """Records at the start of each rollout, so that it times complete training iterations."""

    stopwatch, done = Stopwatch(), False

    def _on_rollout_start(self):
        self.done = self.done or self.stopwatch.record(self.num_timesteps)

    def _on_step(self):
        return not self.done


library = importlib.import_module("sbx" if CASE["library"] == "sbx" else "stable_baselines3")
algorithm, policy = getattr(library, CASE["agent"].upper()), "MlpPolicy"
network = {"net_arch": CASE["hidden"]}
settings = {"batch_size": CASE["batch"]}
if CASE["agent"] == "ppo":
    settings |= {"n_steps": CASE["every"], "n_epochs": CASE["epochs"]}
else:
    settings |= {"train_freq": CASE["every"], "gradient_steps": CASE["updates"]}
    settings |= {"learning_starts": CASE["warmup"], "buffer_size": 50_000}
if CASE["agent"] == "dqn":
    settings |= {"exploration_fraction": 1e-9}
if "lstm" in CASE:
    algorithm, policy = importlib.import_module("sb3_contrib").RecurrentPPO, "MlpLstmPolicy"
    network |= {"lstm_hidden_size": CASE["lstm"]}
if "hindsight" in CASE:
    importlib.import_module("gymnasium_robotics")
    policy, settings = "MultiInputPolicy", settings | {"replay_buffer_class": HerReplayBuffer}
if CASE["env"].startswith("ALE"):
    importlib.import_module("ale_py")
    env = VecFrameStack(make_atari_env(CASE["env"], env_kwargs={"frameskip": 1}), 4)
    policy, network = "CnnPolicy", {}  # The Nature network ends in its own layer of 512.
else:
    env = make_vec_env(CASE["env"], CASE["num_envs"])

model = algorithm(policy, env, policy_kwargs=network, seed=0, **settings)
if "act" in CASE:
    observation = np.zeros(3, np.float32)
    print(measure_call_rate(lambda: model.predict(observation, deterministic=True)))
else:
    model.learn(10**8, callback=TimingCallback())
    print(TimingCallback.stopwatch.rate)
