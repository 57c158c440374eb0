import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tiny import UNIT

from foresail import Spec, UsageError

ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
    spaces.MultiBinary(3),
    spaces.Box(0, 10, (5, 5)),
    spaces.Box(np.array([-0.1, 3.3]), np.array([0.7, 1e3]), dtype=np.float64),
    spaces.Box(np.float32([0, -np.inf]), np.inf),
    spaces.Box(-2, 2, (2,), np.int16),
    spaces.Dict({"gear": spaces.Discrete(4), "arm": spaces.Tuple([UNIT, spaces.MultiBinary(2)])}),
]


@given(st.sampled_from(ACTION_SPACES), st.integers(0, 999))
def test_every_normalised_action_lands_inside_the_space(space, seed):
    actions, generator = Spec.of(UNIT, space).actions, np.random.default_rng(seed)
    parts = [
        generator.normal(0, 2, actions.continuous),
        generator.integers(actions.choices or 1, size=len(actions.choices)),
    ]
    arrays = actions.arrays(np.concatenate(parts, dtype="f4")[None])
    assert space.contains(actions.nest([array[0] for array in arrays]))


def test_bounds_map_to_one_normalised_scale():
    actions = Spec.of(UNIT, spaces.Box(np.float32([0, -4]), np.float32([10, -2]))).actions
    inner = np.float32([[-1, 1], [0, 0.5]])
    assert actions.decode(inner).tolist() == [[0, -2], [5, -2.5]]
    assert actions.unscale(actions.decode(inner)).tolist() == inner.tolist()


@pytest.mark.parametrize("space", ACTION_SPACES)
def test_a_spec_survives_strict_json(space):
    spec = Spec.of(spaces.Dict({"a": space, "b": spaces.Box(0, 255, (3, 8, 9), np.uint8)}), space)
    assert Spec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False))) == spec


def test_images_are_recognised_with_channels_first_or_last():
    for shape in [(3, 20, 30), (20, 30, 3)]:
        (leaf,) = Spec.of(spaces.Box(0, 255, shape, np.uint8), UNIT).images
        assert (leaf.image_shape, leaf.stored_dtype) == ((20, 30, 3), np.uint8)


@pytest.mark.parametrize("part", [spaces.Text(5), spaces.Sequence(UNIT), spaces.Graph(UNIT, None)])
def test_unsupported_spaces_are_rejected_by_name(part):
    with pytest.raises(UsageError, match=f"'robot/1'.*{type(part).__name__}"):
        Spec.of(spaces.Dict({"robot": spaces.Tuple([UNIT, part])}), UNIT)


def test_excessive_sizes_are_rejected():
    with pytest.raises(UsageError, match="limit"):
        Spec.of(spaces.Discrete(10**12), UNIT)
