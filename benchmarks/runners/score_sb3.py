"""Stable-Baselines3, sb3-contrib or SBX with given settings. Prints its last score."""

import importlib
import runpy

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization
from stopwatch import CASE

settings = dict(CASE["settings"])
normalize, policy = settings.pop("normalize", False), settings.pop("policy", "MlpPolicy")
for name, value in settings.items():
    if str(value).startswith("lin_"):
        settings[name] = lambda remaining, start=float(value[4:]): start * remaining
if policy == "MultiInputPolicy":
    importlib.import_module("gymnasium_robotics")
    settings["replay_buffer_class"] = HerReplayBuffer
module, algorithm = CASE["agent"].split(".")
if "activation_fn" in settings.get("policy_kwargs", {}):
    layers = importlib.import_module("flax.linen" if module == "sbx" else "torch.nn")
    settings["policy_kwargs"]["activation_fn"] = layers.relu if module == "sbx" else layers.ReLU


def make_envs(count, seed, training):
    file, _, name = CASE["env"].rpartition(":")
    env = make_vec_env(runpy.run_path(file)[name] if file else name, count, seed)
    return VecNormalize(env, training, norm_reward=training) if normalize else env


class StopAtScore(BaseCallback):
    next_eval_step, score = CASE["eval_every"], -np.inf

    def _on_step(self):
        if self.num_timesteps >= self.next_eval_step:
            self.next_eval_step += CASE["eval_every"]
            sync_envs_normalization(self.training_env, eval_env)
            successes = []

            def record_success(state, _):
                if state["done"] and "is_success" in state["info"]:
                    successes.append(state["info"]["is_success"])

            score, _ = evaluate_policy(
                self.model, eval_env, CASE["episodes"], callback=record_success
            )
            self.score = np.mean(successes) if successes else score
        return bool(self.score < CASE["score"])


training = make_envs(settings.pop("n_envs", 1), CASE["seed"], True)
eval_env = make_envs(min(CASE["episodes"], 5), 1000 + CASE["seed"], False)
model = getattr(importlib.import_module(module), algorithm)(
    policy, training, seed=CASE["seed"], **settings
)
stop_callback = StopAtScore()
model.learn(CASE["steps"], callback=stop_callback)
print(stop_callback.score)
