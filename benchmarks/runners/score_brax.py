"""Brax's PPO with Playground's settings, evaluated after each iteration. Prints its last score."""

import os

from brax.training.agents.ppo import train
from mujoco_playground import registry, wrapper
from mujoco_playground.config import dm_control_suite_params
from stopwatch import CASE


def stop_at_score(step, metrics):
    print(score := float(metrics["eval/episode_reward"]), flush=True)
    if score >= CASE["score"]:
        os._exit(0)


name = CASE["env"].removeprefix("playground/")
settings = dm_control_suite_params.brax_ppo_config(name).to_dict()
iteration_steps = settings["batch_size"] * settings["num_minibatches"] * settings["unroll_length"]
settings |= {"num_evals": settings["num_timesteps"] // iteration_steps, "num_resets_per_eval": 0}
train.train(
    registry.load(name, config_overrides={"impl": "jax"}),
    wrap_env_fn=wrapper.wrap_for_brax_training,
    num_eval_envs=CASE["episodes"],
    deterministic_eval=True,
    seed=CASE["seed"],
    progress_fn=stop_at_score,
    **settings,
)
