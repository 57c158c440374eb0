"""The actor's gradient through the world model."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import foresail
from foresail.agents.components import model_training
from foresail.agents.components.model_gradients import compute_lookahead_value
from foresail.models.world_model import Prediction


class IntegratorModel:
    """s′ = s + a and r = s′. A step terminates with probability ½, and has a variance of 0.05."""

    def select_member(self, index):
        return self

    def predict(self, member, delta, inputs, action):
        state, ones = inputs["state"] + action, jnp.ones(1)
        return Prediction({"state": state}, state.T, ones / 2, ones, variance=0.05 * ones)


def compute_lookahead(action, fresh_error=0.05, update_count=1000):
    """Start at s = 1, with γ = 1, a policy that always gives 0, and Q = 10·s."""
    calibration = model_training.Calibration(*np.float32([fresh_error, 0, update_count]))
    value, weight = compute_lookahead_value(
        SimpleNamespace(network=IntegratorModel(), delta=None, calibration=calibration),
        0,
        SimpleNamespace(trunk=lambda inputs: inputs["state"], head=jnp.zeros_like),
        lambda inputs, action: 10 * inputs["state"][:, 0],
        1.0,
        {"state": jnp.ones((1, 1))},
        jnp.full((1, 1), action),
    )
    return value[0], weight[0]


def test_lookahead_value_and_its_gradient_match_a_manual_calculation():
    """s = 2 after the action, so the value is 2·(1 + ½ + ¼) + 20/8, and its slope half of that."""
    (value, weight), slope = jax.value_and_grad(compute_lookahead, has_aux=True)(1.0)
    assert (value, slope) == pytest.approx((6, 3))
    assert weight == pytest.approx(np.exp(-2 * 3 * (0.05 + 0.05)))


def test_an_untrained_or_inaccurate_model_has_no_weight():
    assert compute_lookahead(1.0, update_count=0)[1] == 0
    assert compute_lookahead(1.0, fresh_error=2)[1] < 1e-5


def test_select_member_cycles_through_the_ensemble():
    box = spaces.Box(-1, 1, (2,))
    spec = foresail.Spec.of(box, box, steps=100)
    agent = foresail.STEVE(models=3, model_hidden=()).resolve(spec)
    network = model_training.init_state(agent, jax.random.key(0), spec).network
    (member,) = network.select_member(jnp.int32(5)).dynamics
    np.testing.assert_array_equal(member.layers[0].weight, network.dynamics[2].layers[0].weight)
