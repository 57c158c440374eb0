import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tiny import UNIT

from foresail import PPO, Spec
from foresail.agents.components.features import make_architecture
from foresail.agents.components.optimizer import Optimizer
from foresail.backend.runtime import compute_norm, make_key_data, wrap_key_data
from foresail.models.distributions import StochasticNetwork, sample_squashed_gaussian
from foresail.models.network import Trunk
from foresail.networks.convolution import Convolution
from foresail.networks.memory import gru, lstm
from foresail.networks.moments import Moments

KEY, RANDOM = wrap_key_data(make_key_data(0)), np.random.default_rng(0)


@pytest.mark.parametrize(
    ("kernel", "stride", "padded", "channels"),
    [(3, 1, True, 5), (3, 1, True, 1), (4, 2, True, 5), (8, 4, False, 5), (3, 2, False, 5)],
)
@pytest.mark.parametrize("batch_size", [3, 96])  # The larger is multiplied in groups.
def test_convolution_matches_xla(kernel, stride, padded, channels, batch_size):
    layer = Convolution((13, 18, 2), channels, kernel, stride, KEY, padded=padded)
    image = RANDOM.random((batch_size, 13, 18, 2), "f4")
    # The same weights on one-hot patches give the kernel.
    probe = Convolution((kernel, kernel, 2), channels, kernel, stride, KEY, padded=False)
    pixels = np.eye(kernel * kernel * 2, dtype="f4").reshape(-1, kernel, kernel, 2)
    weight = jax.jit(lambda: probe(pixels))().reshape(kernel, kernel, 2, channels)
    expected = jax.lax.conv_general_dilated(
        image,
        weight,
        (stride, stride),
        "SAME" if padded else "VALID",
        None,
        None,
        ("NHWC", "HWIO", "NHWC"),
    )
    np.testing.assert_allclose(jax.jit(lambda: layer(image))(), expected, atol=1e-5)


def test_cells_on_paper():
    half, big = np.log(3.0), 50.0  # The sigmoid of log 3 is 3/4.
    state = gru(jnp.array([0, half, 0.2]), jnp.array([0, 0, 0.6]), jnp.array([2.0]))
    np.testing.assert_allclose(state, [0.75 * 2 + 0.25 * np.tanh(0.2 + 0.5 * 0.6)], 1e-6)
    state = lstm(jnp.array([0, half, big, 0]), jnp.zeros(4), jnp.array([9.0, 2.0]))
    np.testing.assert_allclose(state, [0.5 * np.tanh(2), 0.75 * 2 + 0.5], 1e-6)


@pytest.mark.parametrize(("memory", "wiring"), [("gru", "beside"), ("lstm", "branches")])
def test_unrolling_equals_stepping_in_value_and_gradient(memory, wiring):
    spec = Spec.of(spaces.Box(-1, 1, (3,)), spaces.Tuple([UNIT, spaces.Discrete(2)]))
    agent = PPO(memory=memory, memory_size=4, memory_layers=2, memory_wiring=wiring).resolve(spec)
    trunk = jax.jit(lambda: Trunk(spec.observations, spec.actions, make_architecture(agent), KEY))()
    inputs, start = RANDOM.random((5, 2, 3), "f4"), RANDOM.random((2, trunk.memory_width), "f4")
    actions, first = np.round(RANDOM.random((5, 2, 2), "f4")), np.arange(10).reshape(5, 2) == 6

    def run_stepwise(trunk, memory):
        def step(memory, time_step):
            memory = memory * ~time_step[2][:, None]
            features, states = trunk.step({"observation": time_step[0]}, memory)
            return trunk.pack_memory(states, time_step[1]), (features, memory)

        return jax.lax.scan(step, memory, (inputs, actions, first))[1]

    def run_unrolled(trunk, memory):
        return trunk.unroll({"observation": inputs}, actions, first, memory)

    def compute_with_gradient(function):
        outputs, pullback = jax.vjp(function, trunk, start)
        return outputs, pullback(jax.tree.map(jnp.cos, outputs))

    actual, expected = (
        jax.jit(compute_with_gradient, static_argnums=0)(f) for f in (run_unrolled, run_stepwise)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
    assert not np.array_equal(trunk.layers[0].weight, trunk.layers[1].weight)


@given(st.integers(0, 999), st.sampled_from([0, 1000]))
def test_running_moments_equal_those_of_all_the_data(seed, shift):
    generator = np.random.default_rng(seed)
    values = generator.normal(shift, 1, (3, 8, 2)).astype("f4")
    weights, moments = np.float32(generator.random((3, 8)) < 0.7), Moments.start((2,))
    for part, weight in zip(values, weights, strict=True):
        moments = moments.update_statistics(part, weight)
    included = values[weights > 0].astype(float)
    np.testing.assert_allclose(moments.mean, included.mean(0), atol=1e-3)
    np.testing.assert_allclose(moments.variance, included.var(0), rtol=1e-2)


def test_a_mixed_distribution_against_scipy():
    spec = Spec.of(UNIT, spaces.Tuple([UNIT, spaces.MultiDiscrete([3, 2])]))
    architecture = make_architecture(PPO(hidden=()).resolve(spec))
    network = StochasticNetwork(spec.observations, spec.actions, architecture, 2.0, KEY)
    outputs = jnp.array([0.5, *np.log([1, 3, 9, 4, 1])], "f4")
    network = eqx.tree_at(lambda x: x.network.head.mlp.layers[0].bias, network, outputs)
    # The second choice's mask is empty, which allows its two options but not the padding.
    mixed = network.compute_distribution(jnp.zeros(1), np.array([1, 1, 0, 0, 0], bool))
    normal = stats.norm(0.5, 2)
    assert mixed.compute_log_probability(jnp.array([1.5, 1, 1])) == pytest.approx(
        normal.logpdf(1.5) + np.log(0.75 * 0.2)
    )
    assert mixed.compute_entropy() == pytest.approx(
        normal.entropy() + stats.entropy([1, 3]) + stats.entropy([4, 1])
    )
    assert mixed.sample(None).tolist() == [0.5, 1, 0]


def test_the_squashed_density_integrates_to_one():
    noise = np.linspace(-6, 6, 2001, dtype="f4")[:, None]
    action, log_density = sample_squashed_gaussian(jnp.array([0.3, -0.2]), noise)
    assert np.trapezoid(np.exp(log_density), action[:, 0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("per_tensor", "expected"), [(False, [-0.3, -0.4]), (True, [-0.5, -0.5])])
def test_clipping_and_decay_on_paper(per_tensor, expected):
    optimizer = Optimizer(
        "sgd", 1.0, learning_rate_decay=1.0, max_norm=1.0, clip_per_tensor=per_tensor
    )
    start, gradients = [jnp.zeros(())] * 2, [jnp.float32(3), jnp.float32(4)]
    updated, _ = optimizer.step(start, gradients, optimizer.init(start), 0.5)
    np.testing.assert_allclose(updated, expected, 1e-6)


def test_a_norm_counts_small_and_large_arrays():
    tree = {"small": [jnp.array(3.0), jnp.full((2, 2), 2.0)], "large": jnp.full((200, 200), 0.06)}
    assert compute_norm(tree) == pytest.approx(13, rel=1e-4)  # 9 + 16 + 144 = 169
