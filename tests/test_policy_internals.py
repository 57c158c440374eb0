"""Action probabilities, seeded samples, and custom encoders that are frozen or use dropout."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from gymnasium import spaces
from tiny import UNIT, Constant, Tank, have_same_weights

import foresail
from foresail.networks.custom_encoder import CustomEncoder


@pytest.mark.parametrize("agent_class", [foresail.PPO, foresail.NStepQ])
def test_probabilities_are_the_frequencies_of_seeded_samples(agent_class, tmp_path):
    agent = agent_class(hidden=(4,), optimizer=optax.sgd(0.1), memory="gru", memory_size=2)
    env = Constant(spaces.MultiDiscrete([2, 3]))
    policy = foresail.load(foresail.train(agent, env, 8, out=tmp_path).path)
    inputs, mask = (np.zeros((4000, 1)), policy.initial_memory()), np.array([1, 1, 0, 1, 1])
    probabilities = policy.get_action_probabilities([0], inputs[1], action_mask=mask)
    samples = [
        policy.act(*inputs, action_mask=mask, deterministic=False, seed=x)[0] for x in (1, 1, 2)
    ]
    assert (samples[0] == samples[1]).all() and (samples[0] != samples[2]).any()
    frequencies = np.bincount((samples[0] + [0, 2]).ravel()) / 4000
    assert probabilities[2] == 0
    np.testing.assert_allclose(probabilities, frequencies, atol=0.03)
    if agent_class is foresail.PPO:
        path = foresail.export(policy, tmp_path / "a.onnx", probabilities=True)
        feeds = {"observation": np.zeros((1, 1), "f4"), "memory": policy.initial_memory(1)}
        (actual,) = onnxruntime.InferenceSession(path).run(["action_probabilities"], feeds)
        np.testing.assert_allclose(actual, policy.get_action_probabilities(*feeds.values()), 1e-5)


def test_dropout_is_active_only_where_the_weights_are_trained():
    linear = eqx.nn.Linear(1, 200, key=jax.random.key(0))
    module = eqx.nn.Sequential([linear, eqx.nn.Dropout(0.5)])
    encoder = CustomEncoder(foresail.Spec.of(UNIT, UNIT).observations, module, module)
    inputs = {"observation": jnp.ones((2, 1))}
    assert (encoder(inputs) != 0).all()
    assert (jax.vjp(encoder, inputs)[0] != 0).all()
    trained = jax.vjp(lambda x: x(inputs), encoder)[0]
    assert (trained == 0).mean() == pytest.approx(0.5, abs=0.1)
    assert (trained[0] != trained[1]).any()


def test_a_frozen_part_keeps_its_weights_while_the_rest_trains():
    first, second = (eqx.nn.Linear(2, 2, key=jax.random.key(i)) for i in range(2))
    module = eqx.nn.Sequential([foresail.Frozen(first), eqx.nn.Dropout(0.2), second])
    agent = foresail.SAC(encoder=module, hidden=(4,), batch_size=4, optimizer="adam")
    run = foresail.train(agent, Tank, 40, eval_every=0)
    for network in (run.state.critic, run.state.policy.network):
        assert have_same_weights(network.trunk.encoder.arrays[0], first)
        assert not have_same_weights(network.trunk.encoder.arrays[2], second)
