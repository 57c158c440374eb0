"""`control_period`, and `smoothing`."""

import threading

import gymnasium
import numpy as np
import pytest
from tiny import UNIT, Idle, Scripted, Tank

import foresail


def test_steps_continue_while_the_learner_is_blocked_and_none_is_lost():
    class Signalling(Tank):
        def step(self, action):
            if self.steps == 150:
                has_continued.set()
            return super().step(action)

    def block_learner(row):
        assert has_continued.wait(60)

    plant, has_continued = Signalling(), threading.Event()
    agent = foresail.TD3(hidden=(4,), batch_size=4, warmup_steps=0)
    run = foresail.train(agent, plant, 200, control_period=0.002, callback=block_learner)
    last = run.metrics[-1]
    assert last["step"] == plant.steps == 200 == last["updates"] + last["skipped_updates"]
    assert last["skipped_updates"] > 0 and "late_steps" in last


def test_a_stop_or_a_failure_ends_the_stepping_thread():
    plant = Tank()
    callback = foresail.Callback()
    callback.on_metrics = lambda context, metrics: context.stop_training()
    run = foresail.train(Idle(), plant, 6000, control_period=0.001, callback=callback)
    assert run.checkpoint.notes["step"] == plant.steps < 6000
    with pytest.raises(ZeroDivisionError):
        foresail.train(Idle(), Scripted(Tank(), 40, lambda *_: 1 / 0), 99, control_period=0.001)
    with pytest.raises(foresail.UsageError, match="control_period needs eval_env"):
        foresail.train(Idle(), Tank, 99, control_period=0.001, eval_every=9)


class Tracking(gymnasium.Env):
    """The reward is −(action − target)², for a new random target at each step."""

    observation_space = action_space = UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.8, 0.8, 1)
        return self.target, {}

    def step(self, action):
        reward = -((action[0] - self.target[0]) ** 2)
        return self.reset()[0], reward, False, False, {}


@pytest.mark.parametrize(("agent_class", "steps"), [(foresail.TD3, 1000), (foresail.PPO, 4000)])
@pytest.mark.extended(always=["TD3"])
def test_smoothing_reduces_the_change_of_actions(agent_class, steps):
    """Exact tracking changes the action by 1.6 / 3 in each step."""
    settings = {"hidden": (8,), "optimizer": "adam", "learning_rate": 0.01, "gamma": 0.0}
    run = foresail.train(
        agent_class(
            smoothing=0.5 if agent_class is foresail.TD3 else 40, batch_size=64, **settings
        ),
        Tracking,
        steps,
        max_episode_steps=50,
    )
    assert 0.03 < run.delivery["eval_action_change"] < 0.4


def test_the_change_of_actions_is_measured_within_episodes():
    run = foresail.train(Idle(), Tank, 4, eval_every=0)
    result = foresail.evaluate(run, baseline=lambda observation: np.float32(2 * observation[0]))
    assert (result.action_change, result.baseline.action_change) == pytest.approx((0, 0.4))
