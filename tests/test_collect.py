"""Collect against figures measured on the original environment."""

import runpy
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import foresail
from foresail.backend.runtime import make_key_data, wrap_key_data
from foresail.envs.tasks.maze import make_maze

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("stochastic", "published"), [(False, [-3.29, 8.59, 9.73]), (True, [-2.58, 7.53, 8.11])]
)
@pytest.mark.extended
def test_baseline_scores(stochastic, published):
    script = runpy.run_path(EXAMPLES / "collect_baselines.py")
    scores = script["run_episodes"](500, stochastic=stochastic)
    for (returns, _), expected in zip(scores.values(), published, strict=True):
        assert abs(returns.mean() - expected) < 3 * returns.std() / np.sqrt(len(returns))


def test_wall_count_and_held_out_mazes():
    keys = jax.random.split(wrap_key_data(make_key_data(0)), 4000)
    make = jax.jit(jax.vmap(make_maze, (0, None, None)), static_argnums=1)
    training, held_out = (np.asarray(make(keys, 5, flag)) for flag in (False, True))
    walls = training.sum(axis=1) - 36
    assert walls.mean() == pytest.approx(19.45, abs=3 * 1.48 / np.sqrt(len(walls)))
    assert walls.std() == pytest.approx(1.48, abs=0.06)
    assert not {maze.tobytes() for maze in training} & {maze.tobytes() for maze in held_out}


def test_both_views_observe_the_same_state_through_gymnasium():
    fixed = gymnasium.make("foresail/Collect-v0", goals=3, render_mode="rgb_array")
    centred = gymnasium.make("foresail/CollectCentered-v0", goals=3)
    check_env(fixed.unwrapped, skip_render_check=True)
    full_view, centred_view = (env.reset(seed=1)[0]["image"] for env in (fixed, centred))
    agent = np.argwhere(full_view[..., 1])
    assert (np.argwhere(full_view[..., 2]) - agent).tolist() == (
        np.argwhere(centred_view[..., 1]) - 7
    ).tolist()
    assert (full_view[..., 2].sum(), fixed.render().shape) == (3, (320, 320, 3))
    move_count, terminated = 0, False
    while not terminated:
        observation, _, terminated, _, info = fixed.step(move_count % 4)
        move_count += info["duration"]
        assert observation["time_left"] == pytest.approx(1 - move_count / 20)


def test_invalid_keywords_raise_usage_error():
    with pytest.raises(foresail.UsageError, match="goals must be"):
        foresail.train("nstep-q", "foresail/Collect-v0", env_kwargs={"goals": 99})
