import dataclasses
import logging
import re

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from tiny import Counter, Cue, Walk, have_same_weights

import foresail
from foresail import PPO, SAC, Reinforce, UsageError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    agent = Reinforce(memory="gru", memory_size=4, rollout_length=25)
    return foresail.train(
        agent, lambda: Cue(continuous=True), 200, out=tmp_path_factory.mktemp("r")
    )


def test_a_loaded_policy_acts_on_one_observation_or_a_batch(run):
    policy, observations = foresail.load(run.path), np.float32([[1, 0], [-1, 0], [0, 1]])
    actions, memories = policy.act(observations, policy.initial_memory())
    for observation, action, memory in zip(observations, actions, memories, strict=True):
        alone = run.policy.act(observation.tolist(), run.policy.initial_memory())
        np.testing.assert_allclose(
            np.concatenate(alone), np.concatenate([action, memory]), atol=1e-6
        )
    assert (actions.shape, memories.shape, memories.dtype) == ((3, 1), (3, 8), np.float32)
    assert policy.act(observations[2], memories[0])[0] != actions[2]
    draws = {float(policy.act([1, 0], memories[0], deterministic=False)[0][0]) for _ in range(5)}
    assert len(draws) > 2


@pytest.mark.parametrize(
    ("observation", "memory", "message"),
    [
        ([1, 0, 0], np.zeros(8), r"shape \(3,\); expected \(2,\)"),
        ([np.nan, 0], np.zeros(8), "not finite"),
        ([1, 0], None, "initial_memory"),
        ([[1, 0]] * 3, np.zeros((2, 8)), "3 observations but 2 memories"),
    ],
)
def test_bad_calls_of_act(run, observation, memory, message):
    with pytest.raises(UsageError, match=message):
        run.policy.act(observation, memory)


def test_evaluation_is_repeatable_and_changes_nothing(run):
    before = jax.tree.map(np.array, run.policy.parameters)
    scores = [
        foresail.evaluate(run.policy, Cue(continuous=True), episodes=20, seed=s) for s in (1, 1, 2)
    ]
    assert scores[0] == scores[1] != scores[2]
    assert have_same_weights(before, run.policy.parameters)


def test_the_best_policy_is_the_one_that_scored_highest(run):
    assert have_same_weights(
        foresail.load(run.path, best=True).parameters, run.best_policy.parameters
    )
    scores = [row for row in run.metrics if "eval_return" in row]
    best = max(reversed(scores), key=lambda row: row["eval_return"])
    assert f'\\"step\\": {best["step"]},'.encode() in (run.path / "best.safetensors").read_bytes()


def test_a_custom_encoder_and_optimizer_train_and_load_when_passed_again(tmp_path):
    parts = {
        "encoder": eqx.nn.MLP(1, 4, 8, 1, key=jax.random.key(0)),
        "optimizer": optax.lion(1e-3),
    }
    run = foresail.train(PPO(hidden=(), **parts), Walk(), 300, out=tmp_path, eval_every=0)
    trained = run.policy.parameters.network.trunk.encoder.arrays
    assert not np.array_equal(trained.layers[0].weight, parts["encoder"].layers[0].weight)
    with pytest.raises(UsageError, match="custom encoder"):
        foresail.load(tmp_path)
    assert (
        foresail.load(tmp_path, encoder=parts["encoder"]).act([0.5])[0] == run.policy.act([0.5])[0]
    )


@pytest.mark.parametrize("env", [Walk, lambda: Cue(continuous=True)], ids=["jax", "host"])
@pytest.mark.parametrize("kind", [PPO, SAC])
@pytest.mark.extended(always=["PPO-jax", "SAC-host"])
def test_each_function_is_compiled_once(kind, env, caplog, request):
    agent = dataclasses.replace(kind(hidden=(4,)), rollout_length=16)
    jax.config.update("jax_log_compiles", True)  # Its context manager would miss other threads.
    request.addfinalizer(lambda: jax.config.update("jax_log_compiles", False))
    with jax.default_matmul_precision("highest"), caplog.at_level(logging.WARNING):
        foresail.train(agent, env, 1111, num_envs=3, eval_every=300)
    names = re.findall(r"Finished XLA compilation of (\S+)", caplog.text)
    names = [name for name in names if name != "jit(stage)"]  # JAX's own, for constants.
    assert len(names) == len(set(names)) > 3


def test_only_a_run_with_a_directory_keeps_compiled_code(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    foresail.train("reinforce", Counter, 10)
    assert not (tmp_path / "cache").exists()
    run = foresail.train("reinforce", Counter, 10, out=tmp_path / "run")
    stored = set((tmp_path / "cache").iterdir())
    run.policy.act(np.zeros(2), action_mask=[1, 1])
    assert stored and set((tmp_path / "cache").iterdir()) == stored
