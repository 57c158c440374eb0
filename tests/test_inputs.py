"""How observations become network inputs, and actions reach the environment."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tiny import UNIT, make_single_rollout

from foresail.core.spaces import Spec
from foresail.networks.normalizer import Normalizer

SPEC = Spec.of(spaces.Box(-np.inf, np.inf, (1,)), UNIT)
update_statistics = jax.jit(Normalizer.update_statistics)


def fit_normalizer(values, spec=SPEC, rollout_length=50):
    normalizer = Normalizer.start(spec.observations)
    for chunk in np.split(np.asarray(values), len(values) // rollout_length):
        batch = make_single_rollout(spec, np.concatenate([chunk, chunk[:1]]), first=[0])
        normalizer = update_statistics(normalizer, batch)
    return lambda x: np.asarray(normalizer({"observation": np.float32(x)})["observation"])


@given(
    st.sampled_from([0.0, -40.0, 256.0, 1e5]),
    st.sampled_from([0.5, 30.0]),
    st.sampled_from([None, -999_999.0, 3e7, 1e30]),
    st.integers(0, 490),
)
def test_a_few_outliers_do_not_set_the_scale(mean, deviation, sentinel, position):
    values = inliers = np.random.default_rng(0).normal(mean, deviation, 500)
    if sentinel is not None:
        values, inliers = values.copy(), np.delete(values, np.s_[position : position + 3])
        values[position : position + 3] = sentinel
    expected = inliers.mean() + inliers.std() * np.array([[-1], [2]])
    np.testing.assert_allclose(fit_normalizer(values)(expected), [[-1], [2]], atol=0.06)


def test_a_rare_value_beside_a_constant_is_the_signal():
    values = np.where(np.arange(500) % 100 == 0, 5000.0, 0.0)
    assert fit_normalizer(values)([[2500.0]]) == pytest.approx(2450 / values.std(), rel=1e-3)


@pytest.mark.parametrize("constant", [0.0, 0.87, -3e4])
def test_an_input_that_never_varied_has_no_effect(constant):
    assert not fit_normalizer([constant] * 100)([[constant + 0.001], [constant + 50]]).any()


@pytest.mark.parametrize(
    ("space", "layout", "expected"),
    [
        (spaces.Box(-1e9, 1e9, (6, 10, 5)), "auto", None),
        (spaces.Box(-1e9, 1e9, (6, 10, 5)), "channels_first", (10, 5, 6)),
        (spaces.Box(0, 255, (7, 7, 20), np.uint8), "auto", (7, 7, 20)),
        (spaces.Box(0, 255, (20, 7, 7), np.uint8), "auto", (7, 7, 20)),
        (spaces.Box(0, 255, (7, 7, 20), np.uint8), "none", None),
        (spaces.Box(0, 1, (6, 9, 12)), "channels_last", (6, 9, 12)),
        (spaces.Box(0, 255, (4, 48, 40, 3), np.uint8), "auto", (48, 40, 12)),
        (spaces.Box(0, 255, (4, 3, 48, 40), np.uint8), "auto", (48, 40, 12)),
    ],
)
def test_image_axes_are_inferred_or_set(space, layout, expected):
    (leaf,) = Spec.of(space, UNIT, image_layout=layout).observations
    assert (leaf.image_shape if leaf.kind == "image" else None) == expected


def test_stacked_colour_frames_become_channels():
    spec = Spec.of(spaces.Box(0, 255, (2, 32, 33, 3), np.uint8), UNIT)
    frames = np.random.default_rng(0).integers(256, size=(2, 32, 33, 3), dtype=np.uint8)
    image = Normalizer.start(spec.observations)({"observation": frames})["observation"]
    np.testing.assert_allclose(image, np.concatenate(frames, axis=-1) / 255, atol=1e-6)


@pytest.mark.parametrize("side", [7, 40])
def test_small_codes_in_a_byte_grid_are_standardised(side):
    grids = np.random.default_rng(0).integers([11, 6, 3], size=(50, side, side, 3))
    spec = Spec.of(spaces.Box(0, 255, (side, side, 3), np.uint8), UNIT, example=grids[0])
    inputs = fit_normalizer(grids, spec)(grids)
    np.testing.assert_allclose(inputs.std(axis=(0, 1, 2)), 1, atol=0.01)


@given(st.integers(-50, 50), st.integers(0, 9))
def test_a_rounded_integer_box_gives_each_value_an_equal_interval(low, width):
    space = spaces.Box(low, low + width, (1,), np.int64)
    actions = Spec.of(UNIT, space, rounds_integers=True).actions
    centres = (np.arange(10 * (width + 1), dtype="f4") + 0.5) / (5 * (width + 1)) - 1
    decoded = actions.decode(np.float32([-1, *centres, 1])[:, None])
    assert all(map(space.contains, decoded))
    assert np.bincount(decoded[1:-1, 0] - low).tolist() == [10] * (width + 1)
