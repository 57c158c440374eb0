import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from tiny import make_single_rollout

from foresail import SAC, Spec
from foresail.agents.components.actor_critic import get_pessimism
from foresail.agents.components.exploration import compute_novelty_weight, sample_pink_noise
from foresail.networks.normalizer import Normalizer
from foresail.networks.reward_scale import RewardScale

SPEC = Spec.of(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)), steps=1000)


def make_batch(observations, reward=0.0, is_terminal=False, step=0):
    """Return a rollout of one environment that acts in each of `observations`."""
    rows, terminated = [*observations, observations[-1]], [len(observations)] * is_terminal
    rollout = make_single_rollout(SPEC, rows, [0], terminated, rewards=[reward] * len(rows))
    return rollout._replace(step=step)


def test_pink_noise_is_stationary_and_has_the_expected_autocorrelation():
    def run_step(state, key):
        return sample_pink_noise(state, key)[::-1]

    keys = jax.random.split(jax.random.key(0), 33)
    noise = jax.lax.scan(run_step, jnp.zeros((20_000, 4)), keys)[1][..., 0]
    np.testing.assert_allclose(noise.var(axis=1), 1, atol=0.05)
    # The sum of exp(−lag / τ) over τ = 2, 8, 32 and 128, divided by 5.
    for lag, expected in [(1, 0.690), (8, 0.421), (32, 0.233)]:
        assert (noise[0] * noise[lag]).mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("rewards", "progress", "expected"),
    [
        ([-0.1, -0.1], 0.0, 1.0),
        ([0.0, 0.03], 0.0, 0.25),
        ([0.0, 0.2], 0.0, 0.0),
        ([0.0, 0.0], 0.25, 0.5),
        ([0.0, 0.0], 0.75, 0.0),
    ],
)
def test_novelty_counts_while_rewards_are_flat_early_in_the_run(rewards, progress, expected):
    weight = compute_novelty_weight(jnp.array(rewards), jnp.ones(2), progress)
    assert weight == pytest.approx(expected, abs=1e-5)


def test_novelty_is_the_rms_of_standardised_inputs_minus_one():
    batch = make_batch([[0, 10], [2, 30]])
    normalizer = Normalizer.start(SPEC.observations).update_statistics(batch)
    inputs = normalizer(dict.fromkeys(batch.timestep.observation, jnp.array([2.0, 90.0])))
    assert normalizer.compute_novelty(inputs) == pytest.approx(4, abs=1e-3)  # √((1 + 49) / 2) − 1


def test_frozen_statistics_only_widen_for_a_much_larger_spread():
    first = make_batch([[-1, -1], [1, 1]])
    normalizer = Normalizer.start(SPEC.observations).update_statistics(first, jnp.bool(True))
    normalizer = normalizer.update_statistics(make_batch([[2, -7], [3, 7]]), jnp.bool(True))
    (moments,) = normalizer.moments.values()
    np.testing.assert_allclose(moments.mean, 0, atol=1e-6)
    np.testing.assert_allclose(moments.variance, [1, 25 / 9], rtol=1e-5)


def test_recency_discounts_earlier_rewards_in_the_scale():
    scale = RewardScale.start().update_statistics(make_batch([[0, 0]] * 2, 10.0, step=2), 2.0)
    scale = scale.update_statistics(make_batch([[0, 0]] * 2, 0.0, step=4), 2.0)
    assert scale.moments.mean == pytest.approx(2)  # The weights are (2 / 4)² and 1.


def test_automatic_pessimism_starts_at_the_first_termination():
    agent = SAC(hidden=(4,), optimizer="adam").resolve(SPEC)
    state, observe = jax.jit(lambda: agent.init(jax.random.key(0), SPEC))(), jax.jit(agent.observe)
    for is_terminal, expected in [(False, 0), (True, 1), (False, 1)]:
        state, _ = observe(state, make_batch([[0, 0]], is_terminal=is_terminal))
        assert get_pessimism(agent, state) == expected
