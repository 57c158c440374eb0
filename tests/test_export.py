"""ONNX Runtime, with nothing of JAX or foresail, acts as the policy does."""

import ctypes
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import UNIT

import foresail
from foresail import DDPG, DQN, MVE, PPO, RDPG, SAC, STEVE, TD3, VPN, NStepQ, Reinforce
from foresail.exporting import graph
from foresail.runs.policy import PolicyNotes
from foresail.runs.run_config import RunConfig

IMAGE = spaces.Box(0, 255, (2, 9, 8), np.uint8)
VECTOR = spaces.Box(900, 1100, (3,), np.float64)
NESTED = spaces.Dict({"camera": IMAGE, "arm": spaces.Tuple([VECTOR, spaces.Discrete(3, start=2)])})
GOALS = spaces.Dict(
    dict.fromkeys(["observation", "achieved_goal", "desired_goal", "secret"], VECTOR)
)
TORQUES = spaces.Box(np.array([-0.1, 3.3]), np.array([0.7, 1e3]), dtype=np.float64)
CHOICE, CHOICES = spaces.Discrete(5, start=-1), spaces.MultiDiscrete([2, 3])
MIXED = spaces.Dict({"gear": CHOICE, "pedal": spaces.Tuple([UNIT, spaces.MultiBinary(2)])})
QUANTITY = spaces.Box(-5, 5, (1,), np.int64)
FRAMES = spaces.Box(0, 255, (2, 9, 8, 3), np.uint8)
MASKED = spaces.Dict(position=VECTOR, action_mask=spaces.MultiBinary(5))
CONVOLUTIONS = {"convolutions": [(3, 4, 2), (2, 3, 1)]}

CASES = [
    (Reinforce(memory="gru"), VECTOR, CHOICE),
    (PPO(memory="lstm", memory_layers=2, **CONVOLUTIONS), NESTED, MIXED),
    (DDPG(exploration="ou"), VECTOR, TORQUES),
    (TD3(**CONVOLUTIONS), IMAGE, spaces.Box(0, 10, (2, 2))),
    (SAC(memory="gru"), NESTED, TORQUES),
    (MVE(), VECTOR, spaces.Dict(left=UNIT, right=spaces.Tuple([TORQUES, QUANTITY]))),
    (STEVE(critic_only=["secret"]), GOALS, TORQUES),
    (RDPG(critic_only=["secret"]), GOALS, TORQUES),
    (NStepQ(memory="lstm"), spaces.Discrete(7), CHOICES),
    (DQN(), FRAMES, spaces.Dict(gear=CHOICE, valves=CHOICES)),
    (VPN(widths=[3, 2]), MASKED, CHOICE),
    (VPN(latent="spatial", latent_size=4, depth=2, **CONVOLUTIONS), NESTED, CHOICES),
]


def make_random_policy(agent, observations, actions, hidden=(8,)):
    """A policy with random weights and statistics, so that every part of it matters."""
    spec = foresail.Spec.of(
        observations, actions, steps=1000, rounds_integers=agent.requires_continuous_actions
    )
    agent = dataclasses.replace(agent, hidden=hidden, memory_size=4).resolve(spec)
    generator = np.random.default_rng(0)

    def fill(path, like):
        name = jax.tree_util.keystr(path)
        centre = 1000 if name.endswith("mean") else 3000 if name.endswith("variance") else 0
        return np.asarray(generator.normal(centre, 0.4, like.shape), like.dtype)

    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec).policy)
    run_config = RunConfig(agent, foresail.RunOptions(), spec, None, {"frameskip": 4})
    notes = PolicyNotes(uses_mask=bool(spec.actions.choices))
    return foresail.Policy(run_config, jax.tree.map_with_path(fill, shapes), notes)


@pytest.mark.parametrize(
    ("agent", "observations", "actions"), CASES, ids=[c[0].name for c in CASES]
)
def test_the_file_matches_the_policy_over_an_episode(agent, observations, actions, tmp_path):
    assert_file_matches_policy(agent, observations, actions, tmp_path)


def make_nested_spaces(*leaves):
    return st.recursive(
        st.sampled_from(leaves),
        lambda part: (
            st.lists(part, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from(["b", "action", "memory"]), part, min_size=1).map(
                spaces.Dict
            )
        ),
        max_leaves=4,
    )


@settings(max_examples=4)
@given(
    make_nested_spaces(VECTOR, CHOICE, CHOICES, spaces.MultiBinary((2, 2)), spaces.Box(0, 1, ())),
    make_nested_spaces(TORQUES, CHOICE, CHOICES, QUANTITY, spaces.Box(0, 1, ())),
)
def test_any_nested_space_exports(tmp_path_factory, observations, actions):
    assert_file_matches_policy(PPO(), observations, actions, tmp_path_factory.mktemp("export"))


def assert_file_matches_policy(agent, observations, actions, directory):
    policy = make_random_policy(agent, observations, actions)
    session = onnxruntime.InferenceSession(foresail.export(policy, directory / "policy.onnx"))
    inputs, outputs = (
        [end.name for end in ends] for ends in (session.get_inputs(), session.get_outputs())
    )
    assert "secret" not in inputs
    assert (
        ("memory" in inputs[len(policy.inputs) :])
        == ("next_memory" in outputs)
        == (agent.memory != "none")
    )
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["preprocessing"]) == {"frameskip": 4}
    assert json.loads(metadata["action_space"])[0]["shape"] == list(
        policy.spec.actions.leaves[0].shape
    )

    observations.seed(0)
    generator, codec = np.random.default_rng(0), policy.spec.actions
    memory, file_memory = policy.initial_memory(), policy.initial_memory(1)
    for _ in range(50):
        observation, mask = observations.sample(), generator.random(codec.mask_size) < 0.7
        mask[np.cumsum(codec.choices, dtype=int) - 1] = True
        if policy.observes_mask:
            observation["action_mask"] = mask
        action, memory = policy.act(observation, memory, action_mask=mask)
        feed = {"memory": file_memory, "action_mask": mask[None]}
        for name, leaf in zip(inputs, policy.inputs, strict=False):
            dtype = np.int64 if leaf.kind == "categorical" else leaf.stored_dtype
            feed[name] = np.asarray(
                leaf.pick(observation), bool if name == "action_mask" else dtype
            )[None]
        results = session.run(None, {name: feed[name] for name in inputs})
        assert actions.contains(codec.nest([result[0] for result in results[: len(codec.leaves)]]))
        for leaf, result in zip(codec.leaves, results, strict=False):
            span = (leaf.bounds[1] - leaf.bounds[0]) * (leaf.kind == "continuous")
            assert (np.abs(np.ravel(result - leaf.pick(action))) <= 1e-4 * span).all()
        file_memory = results[-1]


def test_a_file_that_differs_is_not_written(tmp_path, monkeypatch):
    other = graph.build_model(make_random_policy(SAC(activation="tanh"), VECTOR, UNIT))
    monkeypatch.setattr(graph, "build_model", lambda *arguments: other)
    with pytest.raises(foresail.RunError, match="differs from the policy"):
        foresail.export(make_random_policy(SAC(), VECTOR, UNIT), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


class AliasedCorridor(gymnasium.Env):
    """All states look alike and the second reverses the actions, so the optimum is stochastic."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.position = max(0, self.position + (1 if action != (self.position == 1) else -1))
        return np.zeros(1, "f4"), -1.0, self.position == 3, False, {}


def test_a_run_delivers_a_sampling_policy_where_that_scores_better(tmp_path):
    agent, options = PPO(hidden=(4,)), {"max_episode_steps": 100, "eval_every": 1000}
    last = foresail.train(agent, AliasedCorridor, 1000, out=tmp_path, **options).metrics[-1]
    assert last["eval_mode_return"] == -100 and last["eval_return"] > -20
    assert foresail.evaluate(tmp_path, AliasedCorridor).mean_return > -20
    assert foresail.evaluate(tmp_path, AliasedCorridor, sample=False).mean_return == -100
    observations = np.zeros((4000, 1), "f4")
    expected = foresail.load(tmp_path).act(observations)[0].mean()
    session = onnxruntime.InferenceSession(foresail.export(tmp_path, tmp_path / "policy.onnx"))
    noise = np.random.default_rng(0).random((4000, session.get_inputs()[1].shape[1]), "f4")
    (actions,) = session.run(None, {"observation": observations, "noise": noise})
    assert 0.3 < expected < 0.8 and actions.mean() == pytest.approx(expected, abs=0.04)


def test_a_recurrent_policy_has_plain_operators_and_compiles_to_c(tmp_path):
    agent = SAC(memory="gru")
    policy = make_random_policy(agent, spaces.Box(-9, 9, (3,)), spaces.Box(0, 4, (2,)), (8, 8))
    path = foresail.export(policy, tmp_path / "policy.onnx")
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert len(operators) <= 80
    assert not {"Einsum", "Loop", "Scan", "If", "Shape"} & set(operators)
    generator = Path(sys.executable).with_name("emx-onnx-cgen")
    arguments = ["compile", "--input-dim", "batch=1", "--model-name", "act", path, "policy.c"]
    subprocess.run([generator, *arguments], cwd=tmp_path, check=True)
    subprocess.run(["cc", "-shared", "-fPIC", "policy.c", "-lm"], cwd=tmp_path, check=True)
    observation = np.float32([0.5, -1, 2])
    expected = policy.act(
        observation, memory := policy.act(-observation, policy.initial_memory())[1]
    )
    actual = [np.zeros_like(x) for x in expected]
    ctypes.CDLL(tmp_path / "a.out").act(*(x.ctypes for x in (observation, memory, *actual)))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
