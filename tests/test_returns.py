import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from foresail.ops.returns import compute_lambda_returns, compute_n_step_returns


def make_column(*values, dtype="f4"):
    return np.array(values, dtype)[:, None]


# Transition 1 is truncated, time step 2 is that episode's last, and transition 4 terminates.
REWARDS, VALID = make_column(1, 2, 0, 3, 4), make_column(1, 1, 0, 1, 1, dtype=bool)
DISCOUNTS = make_column(0.5, 0.5, 0.5, 0.25, 0)


def test_lambda_returns_on_paper():
    returns = compute_lambda_returns(REWARDS, DISCOUNTS, make_column(10, 20, 99, 8, 99), VALID, 0.5)
    # G1 = 2 + 20/2 = 12; G0 = 1 + (10/2 + 12/2)/2 = 6.5; G4 = 4; G3 = 3 + (8/2 + 4/2)/4 = 4.5
    assert np.asarray(returns)[VALID].tolist() == [6.5, 12, 4.5, 4]


def test_n_step_on_paper():
    reward, discount, bootstrap_index = (
        np.asarray(x)[VALID] for x in compute_n_step_returns(REWARDS, DISCOUNTS, VALID, 3)
    )
    assert reward.tolist() == [2, 2, 4, 4]
    assert discount.tolist() == [0.25, 0.5, 0, 0]
    assert bootstrap_index.tolist() == [2, 2, 5, 5]


@given(st.integers(0, 999))
def test_lambda_one_is_the_longest_n_step_return(seed):
    generator = np.random.default_rng(seed)
    rewards, discounts, values = generator.random((3, 6, 1), "f4")
    valid = generator.random((6, 1)) < 0.7
    n_step = compute_n_step_returns(rewards, discounts, valid, 6)
    expected = (
        n_step.reward + n_step.discount * values[np.asarray(n_step.bootstrap_index)[:, 0] - 1]
    )
    np.testing.assert_allclose(
        compute_lambda_returns(rewards, discounts, values, valid, 1.0), expected, 1e-5
    )
