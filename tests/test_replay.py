import dataclasses
import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tiny import UNIT, make_single_rollout

from foresail import ReplayPlan, Spec
from foresail.backend.runtime import make_key_data, wrap_key_data
from foresail.core.timestep import make_blank_timestep
from foresail.data.priorities import sample_proportionally
from foresail.data.replay import Replay

SPEC = Spec.of(UNIT, UNIT, steps=1000)
KEY = wrap_key_data(make_key_data(0))


@functools.cache
def compile_replay(replay):
    return jax.jit(replay.add), jax.jit(lambda storage: replay.sample(storage, 1, 1.0, KEY))


def fill_storage(replay, ends, lengths, observe=lambda rows: rows):
    """Store rows whose observations are their own numbers, in rollouts of these `lengths`."""
    storage, position = replay.init(make_blank_timestep(replay.spec, 1)), 0
    for length in lengths:
        rows = position + np.minimum(np.arange(replay.rollout_length + 1), length)
        first = np.flatnonzero(np.isin(rows - 1, [-1, *ends]))
        last = np.flatnonzero(np.isin(rows, ends))
        batch = make_single_rollout(
            replay.spec, observe(rows), first, truncated=last, length=length
        )
        storage, position = compile_replay(replay)[0](storage, batch), position + length
    return storage, position


EPISODES = st.lists(st.integers(2, 9), min_size=30, max_size=30).map(lambda x: np.cumsum(x) - 1)
LENGTHS = st.lists(st.integers(1, 4), min_size=1, max_size=14)


@given(EPISODES, LENGTHS, st.booleans())
def test_windows_stop_at_episode_ends_and_at_the_newest_row(ends, lengths, sequences):
    plan = ReplayPlan(size=12, batch_size=256, window=5, sequences=sequences, burn_in=2 * sequences)
    replay = Replay(plan, SPEC, 4)
    storage, newest = fill_storage(replay, ends, lengths)
    batch = compile_replay(replay)[1](storage).batch
    rows, weights = (
        np.asarray(batch.timestep.observation["observation"])[..., 0],
        np.asarray(batch.weight),
    )
    trained_rows = set()
    for window, length, weight in zip(rows.T, np.asarray(batch.length), weights.T, strict=True):
        start = int(window[0])
        assert start >= newest - 12
        assert length == min(5, newest - start, ends[ends >= start][0] - start)
        assert window[: length + 1].tolist() == list(range(start, start + length + 1))
        # The burn-in is shortened only where there are no earlier rows.
        burn_in = int(weight.argmax()) if length else plan.burn_in
        assert burn_in == plan.burn_in or start - 1 in [-1, newest - 13, *ends]
        span = plan.window - plan.burn_in
        assert weight.tolist() == [burn_in <= t < min(length, burn_in + span) for t in range(5)]
        trained_rows |= set(window[:-1][weight > 0].tolist())
    assert trained_rows >= set(range(max(newest - 10, 0), newest)) - set(ends)


def test_open_episodes_count_as_truncated_after_a_reset():
    replay = Replay(ReplayPlan(size=40, batch_size=256, window=5), SPEC, 4)
    storage = replay.end_episodes(fill_storage(replay, [], [3])[0])
    storage = replay.add(storage, make_single_rollout(SPEC, np.arange(100, 105), [0]))
    batch = compile_replay(replay)[1](storage).batch
    rows = np.asarray(batch.timestep.observation["observation"])[..., 0]
    steps = (rows[1:] - rows[:-1])[np.asarray(batch.valid)]
    assert set(steps) == {1}
    assert set(rows[0][np.asarray(batch.valid[0])]) == {0, 1, 2, 100, 101, 102, 103}


def test_frames_are_stored_once_and_stacked_again():
    spec = Spec.of(spaces.Box(0, 255, (3, 5, 5), np.uint8), UNIT, steps=1000, stacked_frames=True)
    replay, ends = Replay(ReplayPlan(size=12, batch_size=64), spec, 4), [14, 18]

    def make_stacks(rows):
        starts = np.array([max([-1] + [end for end in ends if end < row]) + 1 for row in rows])
        history = rows[:, None] + [-2, -1, 0]
        return np.tile(
            np.where(history >= starts[:, None], history + 1, 0)[..., None, None], (5, 5)
        )

    storage, _ = fill_storage(replay, ends, [4] * 6, make_stacks)
    assert storage.rows.timestep.observation["observation"].shape == (replay.capacity, 1, 5, 5)
    sampled = np.asarray(
        compile_replay(replay)[1](storage).batch.timestep.observation["observation"][0]
    )
    assert sampled.dtype == np.uint8
    np.testing.assert_array_equal(sampled, make_stacks(sampled[:, -1, 0, 0].astype(int) - 1))


def test_samples_follow_the_weights():
    weights = np.zeros(2000, "f4")
    weights[[0, 33, 1024, 1999]] = 1, 2, 4, 1
    uniform = np.float32([0, 0.124, 0.126, 0.374, 0.376, 0.874, 0.876, 1 - 1e-7])
    indices = jax.jit(sample_proportionally)(weights, uniform)
    assert indices.tolist() == [0, 0, 33, 33, 1024, 1024, 1999, 1999]


def test_priorities_set_probabilities_and_importance_weights_correct_them():
    replay = Replay(ReplayPlan(size=40, batch_size=4000, prioritization=0.5), SPEC, 4)
    storage, _ = fill_storage(replay, [], [2])
    storage = replay.prioritize(storage, np.array([0, 1]), np.float32([np.nan, 9 - 1e-3]))
    batch = compile_replay(replay)[1](storage).batch
    second = np.asarray(batch.timestep.observation["observation"][0, :, 0]) == 1
    assert second.mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(batch.weight[0], np.where(second, 1 / 3, 1), 1e-4)


def test_a_short_run_allocates_a_small_buffer():
    replay = Replay(ReplayPlan(size=10**6, batch_size=1), SPEC, 4)
    assert replay.capacity < 2100
    assert dataclasses.replace(replay, spec=dataclasses.replace(SPEC, steps=10**7)).capacity > 10**6


def test_hindsight_favours_rows_after_which_the_goal_moves():
    goals = spaces.Dict(dict.fromkeys(["achieved_goal", "desired_goal"], UNIT))
    plan = ReplayPlan(size=99, batch_size=20_000, hindsight="future", hindsight_focus=0.75)
    replay = Replay(plan, Spec.of(goals, UNIT, steps=99), 10)
    # One episode, in which the achieved goal jumps on leaving row 1.
    rollout = make_single_rollout(SPEC, np.arange(11) > 1, first=[0])
    observation = rollout.timestep.observation["observation"]
    rows = rollout.timestep._replace(observation=dict.fromkeys(goals, observation))
    add, sample = compile_replay(replay)
    storage = add(replay.init(make_blank_timestep(replay.spec, 1)), rollout._replace(timestep=rows))
    frequencies = np.bincount(sample(storage).slot) / 20_000
    np.testing.assert_allclose(frequencies, [1 / 4] * 2 + [1 / 16] * 8, atol=0.015)
