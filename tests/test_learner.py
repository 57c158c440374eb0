import contextlib
import gc
import logging
import weakref

import jax
import numpy as np
import pytest
from replay_agent import IdleWithReplay
from test_hindsight import LineEnv, PointGoal
from tiny import RANDOMIZATION_EXAMPLES, Counter, Idle

import foresail
from foresail.training.learner import Learner

STAGED = IdleWithReplay(hindsight="future", prioritization=0.5)


@pytest.mark.parametrize(
    ("agent", "env"),
    [(IdleWithReplay(), Counter), (STAGED, LineEnv), (STAGED, PointGoal)],
    ids=["fused", "staged", "jax"],
)
def test_replay_is_freed_without_garbage_collection(agent, env, monkeypatch):
    references, learn = [], Learner.learn

    def learn_and_record(learner, *arguments):
        learn(learner, *arguments)
        references.append(weakref.ref(learner.storage.rows.action))

    monkeypatch.setattr(Learner, "learn", learn_and_record)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        foresail.train(agent, env, 40, eval_every=0)
        assert references and not any(reference() is not None for reference in references)


@pytest.mark.parametrize("agent", [Idle(), IdleWithReplay(prioritization=0.5), STAGED])
def test_learn_compiles_nothing(agent, monkeypatch, caplog, tmp_path):
    """The resumed run has a replay buffer that has wrapped around."""
    messages, learn = [], Learner.learn

    def learn_and_record(*arguments):
        caplog.clear()
        jax.config.update("jax_log_compiles", True)  # Unlike the context, it covers every thread.
        try:
            learn(*arguments)
        finally:
            jax.config.update("jax_log_compiles", False)
        messages.extend(message for message in caplog.messages if "Compiling" in message)

    monkeypatch.setattr(Learner, "learn", learn_and_record)
    with caplog.at_level(logging.WARNING):
        foresail.train(agent, LineEnv, 80, eval_every=0, out=tmp_path)
        run = foresail.resume(tmp_path, 100, env=LineEnv, agent=type(agent))
    assert run.metrics[-1]["updates"] > 0 and messages == []


@pytest.mark.parametrize(
    ("agent", "env", "randomize"),
    [
        (STAGED, LineEnv, None),
        (IdleWithReplay(), "foresail/Collect-v0", None),
        (IdleWithReplay(hindsight="final", focus=0.5), "foresail/PuckPush-v0", "puck_push"),
    ],
    ids=["staged", "collect", "puck_push"],
)
@pytest.mark.filterwarnings("error")
def test_training_works_with_64_bit_types(agent, env, randomize):
    randomize = randomize and RANDOMIZATION_EXAMPLES / f"{randomize}.toml"
    with jax.enable_x64(True):
        run = foresail.train(agent, env, 40, eval_every=0, randomize=randomize)
    np.testing.assert_array_equal(run.state.policy, 1 + run.metrics[-1]["updates"])
    assert run.metrics[-1]["updates"] == 40
