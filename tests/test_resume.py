import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kills import compare_killed_runs
from tiny import Cue, Idle, Walk, have_same_weights

import foresail
from foresail import DQN, PPO, SAC

STORED = sorted(Path(__file__).with_name("stored").glob("format-*/*"))
for_each_stored_run = pytest.mark.parametrize(
    "stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}"
)


@pytest.mark.parametrize("family", ["dqn", "sac gru"])
@pytest.mark.extended(always=["dqn"])
def test_a_killed_run_ends_bit_for_bit_as_an_unbroken_one(family, tmp_path):
    assert compare_killed_runs(family, tmp_path, kills=2)


@pytest.mark.parametrize("agent", [PPO(hidden=[4]), SAC(hidden=[4])], ids=["ppo", "sac"])
@pytest.mark.extended
def test_the_same_seed_gives_the_same_weights_on_a_host_environment(agent):
    env = functools.partial(Cue, continuous=True)
    one, again = (foresail.train(agent, env, 300, seed=3, eval_every=every) for every in (0, 300))
    assert have_same_weights(one.state, again.state)


def test_more_steps_keep_replay_and_exploration_and_learn_on(tmp_path):
    first = foresail.train(DQN(hidden=[4]), Cue, 200, out=tmp_path, eval_every=0)
    later = foresail.resume(tmp_path, 900, env=Cue)
    assert later.agent == first.agent
    assert later.metrics[: len(first.metrics)] == first.metrics
    assert max(row["epsilon"] for row in later.metrics[len(first.metrics) :]) == pytest.approx(0.05)
    assert not have_same_weights(first.policy.parameters.network, later.policy.parameters.network)
    saved = foresail.runs.directory.open_checkpoint(tmp_path)
    last = saved.read(
        dict.fromkeys(
            ["terminated", "truncated"], np.zeros(saved.shape("replay.rows.action")[:2], bool)
        ),
        "replay.rows.timestep",
    )
    assert last["terminated"].sum() >= 900 // 4 - 2  # The buffer grew, and lost no episode.


@for_each_stored_run
def test_runs_of_every_released_format_load_and_resume(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "run")
    before = foresail.open_run(directory)
    rows, score = before.metrics, foresail.evaluate(before.policy, episodes=1)
    assert score.mean_length > 0
    run = foresail.resume(directory, rows[-1]["step"] + 40)
    assert run.metrics[: len(rows)] == rows and run.metrics[-1]["updates"] > rows[-1]["updates"]


@for_each_stored_run
def test_stored_policies_act_as_they_did_in_their_release(stored):
    """actions.json holds what format 2's release computed with JAX 0.10.2."""
    cases = json.loads((stored.parents[1] / "actions.json").read_text())
    policy = foresail.load(stored)
    memory = policy.initial_memory()
    for expected in cases[f"{stored.parent.name}/{stored.name}"]:
        action, memory = policy.act(expected["observation"], memory)
        np.testing.assert_allclose(action, expected["action"], atol=1e-5)
        np.testing.assert_allclose(memory, expected["memory"], atol=1e-5)


class PoissonReward(Walk):
    def step(self, key, state, action, params):
        return state, state, jax.random.poisson(key, 3.0), False, {}


class KeyInState(Walk):
    def reset(self, key, params):
        return key, jnp.zeros(1), {}

    def step(self, key, state, action, params):
        state, key = jax.random.split(state)
        return state, jnp.zeros(1), jax.random.uniform(key, maxval=6), False, {}


@pytest.mark.parametrize("env", [PoissonReward, KeyInState])
def test_a_jax_environment_may_use_its_key_in_any_way(env, tmp_path):
    foresail.train(Idle(), env, 100, out=tmp_path, eval_every=0)
    run = foresail.resume(tmp_path, 200, env=env, agent=Idle)
    score = foresail.evaluate(run.policy, env, episodes=200)
    assert score.mean_return == pytest.approx(7 * 3, abs=1.5) and score.std_return > 2
