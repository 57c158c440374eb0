import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from tiny import UNIT

from foresail import VPN, Spec, UsageError
from foresail.ops.planning import Outcomes, plan_q_values


def plan_all_states(tables, widths, legal=None):
    """Plan from every state of a tabular model: rewards, discounts, next states and values."""
    reward, discount, successor, value = map(jnp.asarray, tables)

    def predict(state):
        return Outcomes(reward[state], discount[state], successor[state], value[successor[state]])

    return np.asarray(
        jax.jit(lambda: plan_q_values(predict, jnp.arange(len(value)), widths, legal))()
    )


def plan_recursively(tables, state, widths, options):
    """Q^d of the options that are expanded."""
    reward, discount, successor, value = tables
    depth = len(widths)

    def compute_q(option, depth):
        next_state, estimate = successor[state, option], value[successor[state, option]]
        if depth > 1:
            best = max(
                plan_recursively(tables, next_state, widths[1:], range(reward.shape[1])).values()
            )
            estimate = estimate / depth + (depth - 1) / depth * best
        return reward[state, option] + discount[state, option] * estimate

    ranked = sorted(options, key=lambda option: -compute_q(option, 1))
    return {
        option: compute_q(option, depth) for option in ranked[: widths[0] if depth > 1 else None]
    }


@pytest.mark.parametrize("widths", [(4,), (4, 4, 4), (2, 3, 1), (4, 4, 4, 1, 1)])
def test_the_planner_matches_plain_recursion(widths):
    generator = np.random.default_rng(0)
    reward, discount = generator.random((2, 6, 4), "f4")
    tables = (reward, discount, generator.integers(6, size=(6, 4)), generator.random(6, "f4"))
    legal = (generator.random((6, 4)) < 0.6) | (np.arange(4) == 2)
    for state, values in enumerate(plan_all_states(tables, widths, legal)):
        actual = {option: value for option, value in enumerate(values) if value > -1e9}
        assert actual == pytest.approx(
            plan_recursively(tables, state, widths, np.flatnonzero(legal[state])), 1e-5
        )


def test_an_exact_model_finds_the_best_first_option():
    # Option 0 ends the episode with reward 1. Option 1 has reward 9 at its third step.
    reward = np.float32([[1, 0], [0, 0], [0, 9], [0, 0]])
    discount = np.float32([[0, 1], [0, 1], [0, 0], [0, 0]])
    tables = (reward, discount, np.array([[3, 1], [3, 2], [3, 3], [3, 3]]), np.zeros(4, "f4"))
    assert plan_all_states(tables, (2,))[0].tolist() == [1, 0]
    np.testing.assert_allclose(plan_all_states(tables, (2, 2, 2))[0], [1, 9 * 2 / 3 / 2], 1e-6)


def test_a_plan_above_the_limit_raises():
    with pytest.raises(UsageError, match="limit is 20,000"):
        VPN(depth=12, widths=[4]).resolve(Spec.of(UNIT, spaces.Discrete(4), steps=1000))
