"""Optax schedules as settings, and PPO's limit on the KL divergence."""

import jax.numpy as jnp
import optax
import pytest
from tiny import Tank, have_same_weights

import foresail
from foresail import PPO, UsageError
from foresail.agents.components.optimizer import Optimizer

SMALL = {"hidden": (4,), "optimizer": "adam", "rollout_length": 10, "batch_size": 5, "epochs": 2}


@pytest.mark.parametrize("choice", ["sgd", "adam", "soap"])
def test_a_schedule_counts_gradient_steps_and_replaces_the_decay(choice):
    optimizer = Optimizer(choice, optax.linear_schedule(0.4, 0, 4), 1.0, needs_step_count=True)
    weight = jnp.zeros(1)
    state = optimizer.init(weight)
    for _ in range(3):
        weight, state = optimizer.step(weight, jnp.ones(1), state, jnp.float32(0.9))
    assert weight[0] == pytest.approx(-(0.4 + 0.3 + 0.2), rel=1e-4)


def test_schedules_are_logged_and_only_a_resume_needs_them_again(tmp_path):
    names = ("learning_rate", "clip_range", "entropy_bonus")
    schedules = dict.fromkeys(names, optax.linear_schedule(0.1, 0, 10))
    run = foresail.train(PPO(**SMALL, **schedules), Tank, 16, num_envs=1, out=tmp_path)
    for name in names:  # The means over the gradient steps 0 to 3, and 4 to 7.
        assert [row[name] for row in run.metrics] == pytest.approx([0.085, 0.045])
    assert have_same_weights(foresail.load(tmp_path).parameters, run.policy.parameters)
    with pytest.raises(UsageError, match="learning_rate was a Python object"):
        foresail.resume(tmp_path, 24, env=Tank)
    resumed = foresail.resume(tmp_path, 24, env=Tank, **schedules | {"clip_range": 0.2})
    assert resumed.metrics[-1]["learning_rate"] == pytest.approx(0.0075)
    assert resumed.metrics[-1]["clip_range"] == pytest.approx(0.2)


@pytest.mark.parametrize("schedule", [lambda progress: 3e-4 * progress, lambda x: 1 if x else 0])
def test_a_function_of_the_remaining_progress_is_rejected(schedule):
    with pytest.raises(UsageError, match="step"):
        foresail.train(PPO(learning_rate=schedule), Tank, 8)


def test_target_kl_skips_the_remaining_gradient_steps():
    agent = PPO(**SMALL | {"epochs": 4}, learning_rate=0.1, target_kl=1e-4)
    run = foresail.train(agent, Tank, 8, num_envs=1)
    assert run.metrics[-1]["gradient_step_fraction"] < 0.3
    assert run.state.optimizers[0][0].count == 8 * run.metrics[-1]["gradient_step_fraction"]
