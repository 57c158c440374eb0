"""Each loss against a case worked out on paper.

The networks are linear with chosen weights, and the optimiser is SGD at rate 1, so that an update
subtracts exactly the gradient.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from tiny import UNIT, make_single_rollout

from foresail import DQN, MVE, PPO, SAC, TD3, VPN, NStepQ, Reinforce, Spec
from foresail.agents import sac, td3, vpn
from foresail.agents.components.random_replay import Segments
from foresail.backend.runtime import make_key_data, wrap_key_data
from foresail.models.world_model import Experience
from foresail.networks.moments import Moments

KEY = wrap_key_data(make_key_data(0))
CONTINUOUS, DISCRETE = Spec.of(UNIT, UNIT), Spec.of(UNIT, spaces.Discrete(2))
LINEAR = {"hidden": (), "gamma": 0.5, "optimizer": "sgd", "learning_rate": 1, "gradient_clip": 0}
LINEAR |= {"weight_decay": 0}
NO_NOVELTY = {"n_step": 1, "novelty_bonus": 0}


def make_zero_state(agent, spec):
    shapes = jax.eval_shape(lambda: agent.init(KEY, spec))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def get_bias(network, head_index=0):
    return network.heads[head_index].mlp.layers[-1].bias


def make_transition(spec, reward):
    return make_single_rollout(spec, [0, 0], first=[0], rewards=[0, reward])


def assert_metrics(metrics, **expected):
    assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_td3():
    agent = TD3(tau=0.25, **NO_NOVELTY, **LINEAR).resolve(CONTINUOUS)
    state = make_zero_state(agent, CONTINUOUS)
    for index, (online, target) in enumerate([(3, 6), (0, 2)]):
        get_bias(state.critic, index)[:], get_bias(state.target_critic, index)[:] = online, target
    state.critic.head.mlp.layers[0].weight[0] = 5  # Q1 = 3 + 5a.
    state, metrics = jax.jit(agent.update)(state, make_transition(CONTINUOUS, 1), KEY)
    # y = 1 + min(6, 2)/2 = 2, so the loss is (½·1² + ½·2²)/2. The actor's is −Q1(s, 0).
    assert_metrics(metrics, value=2, critic_loss=1.25, actor_loss=-3)
    assert get_bias(state.critic) == pytest.approx(3 - 1 / 2)
    assert get_bias(state.target_critic) == pytest.approx(6 + 0.25 * (2.5 - 6))
    assert get_bias(state.policy.network) == pytest.approx(5)  # ∂Q1/∂a·tanh′(0)


def test_novelty_bonus():
    agent = TD3(n_step=1, novelty_bonus=0.1, **LINEAR).resolve(CONTINUOUS)
    state, batch = make_zero_state(agent, CONTINUOUS), make_transition(CONTINUOUS, 1)
    _, metrics = jax.jit(agent.update)(state, batch, KEY)
    assert_metrics(metrics, value=1 + 0.5 * 0.1 * (0 - 1))  # s′ is at the mean.


def test_td3_target_noise_is_clipped_and_saturation_is_penalised():
    action, _ = td3.smooth_target_action(0.2, np.zeros((2, 1)), np.float32([[1], [-9]]))
    np.testing.assert_allclose(action[:, 0], [0.2, -0.5], rtol=1e-6)
    assert td3.compute_actor_loss(np.ones(1), np.float32([[2, 4]]), 0.5, np.ones(1)) == 5 - 1


def test_sac():
    agent = SAC(entropy_target=-2, pessimism=1, **NO_NOVELTY, **LINEAR).resolve(CONTINUOUS)
    state = make_zero_state(agent, CONTINUOUS)._replace(log_temperature=np.log(np.float32(0.5)))
    for index, (online, target) in enumerate([(3, 6), (1, 2)]):
        get_bias(state.critic, index)[:], get_bias(state.target_critic, index)[:] = online, target
    get_bias(state.policy.network)[1] = -99  # log σ = −5, where tanh is linear.
    state, metrics = jax.jit(agent.update)(state, make_transition(CONTINUOUS, 1), KEY)
    noise = np.asarray(jax.random.normal(KEY, (2,)))
    log_probability, next_log_probability = 5 - 0.5 * noise**2 - 0.5 * np.log(2 * np.pi)
    target = 1 + 0.5 * (min(6, 2) - 0.5 * next_log_probability)
    assert metrics["value"] == pytest.approx(target, abs=1e-3)
    assert metrics["critic_loss"] == pytest.approx(
        ((3 - target) ** 2 + (1 - target) ** 2) / 4, 1e-3
    )
    assert metrics["actor_loss"] == pytest.approx(0.5 * log_probability - min(3, 1), abs=1e-3)
    # The temperature's gradient is H − H̄.
    assert state.log_temperature == pytest.approx(np.log(0.5) - (2 - log_probability), abs=1e-3)
    assert sac.compute_temperature_loss(3.0, 1.0, -1.0) == 6


def test_mve_with_td_k_and_the_world_model():
    agent = MVE(
        stochastic=False, critics=1, horizon=1, td_k=True, model_hidden=(), **NO_NOVELTY, **LINEAR
    ).resolve(CONTINUOUS)
    state = make_zero_state(agent, CONTINUOUS)._replace(update_count=np.int32(1000))
    # The standardised step is 1, the reward 20/10, the termination probability ½, the duration 1.
    state.model.network.dynamics[0].layers[0].bias[:] = [1, 20, 3, 0]
    get_bias(state.target_critic)[:] = 8
    _, metrics = jax.jit(agent.update_actor_critic)(state, make_transition(CONTINUOUS, 1), KEY)
    # T_{1,1} = 2 + ½·½·8 = 4 and T_{0,1} = 1 + 4/2 = 3, against Q = 0.
    assert_metrics(metrics, value=3, critic_loss=(4.5 + 8) / 2)

    one, inputs = np.ones(1, "f4"), {"observation": np.ones((1, 1), "f4")}
    experience = Experience(
        inputs, one[None], {"observation": 8 * one[None]}, one, one, 4 * one, one
    )
    losses = jax.jit(lambda x: x.compute_losses(Moments(one, one, 4 * one), experience))
    # The target step is (8 − 1 − 1)/2 = 3; the duration's Huber loss is 3 − ½.
    expected = {"dynamics": 2**2, "reward": 10**2, "termination": np.log(2), "duration": 2.5}
    assert_metrics(losses(state.model.network), **expected)


@pytest.mark.parametrize(("double", "next_value"), [(True, 2), (False, 8)])
def test_dqn(double, next_value):
    agent = DQN(double=double, dueling=False, n_step=1, **LINEAR).resolve(DISCRETE)
    state = make_zero_state(agent, DISCRETE)
    get_bias(state.policy.network)[:], get_bias(state.target)[:] = [0, 1], [8, 2]
    state, metrics = jax.jit(agent.update)(state, make_transition(DISCRETE, 1), KEY)
    # The error is 0 − (1 + next_value/2), in the linear part of the Huber loss.
    assert_metrics(metrics, bootstrap_value=next_value, q_loss=1 + next_value / 2 - 0.5)
    assert get_bias(state.policy.network).tolist() == [1, 1]


def test_n_step_q():
    settings = {"trace_decay": 0.5, "target_steps": 9, "normalize_rewards": False, "epochs": 1}
    agent = NStepQ(dueling=False, **settings, **LINEAR).resolve(DISCRETE)
    state = make_zero_state(agent, DISCRETE)
    get_bias(state.policy.network)[:], get_bias(state.target)[:] = [2, 0], [1, 4]
    batch = make_single_rollout(DISCRETE, [0, 0, 0], first=[0], rewards=[0, 0.5, 2])
    _, metrics = jax.jit(agent.update)(state, batch._replace(step=np.int32(2)), KEY)
    # R1 = 2 + 4/2 = 4 and R0 = ½ + (4/2 + 4/2)/2 = 2½, against Q = 2.
    assert_metrics(metrics, q_loss=(0.5 * 0.5**2 + 1.5) / 2)


def test_vpn():
    agent = VPN(latent_size=1, hidden=(), random_replay=0).resolve(DISCRETE)
    network = make_zero_state(agent, DISCRETE).policy.network
    # The reward is 1, the duration 2, the termination probability ½ and the value 8.
    network.outcome_head.layers[-1].bias[:] = [1, 1 + np.log(np.e - 1), 3]
    network.value_head.layers[-1].bias[:] = 8
    ones = np.ones((1, 2), "f4")
    segments = Segments(np.int32([[0, 1]]), 4 * ones, 4 * ones, np.array([[False, True]]), ones > 0)
    targets = vpn.Targets(5 * ones, 2.5 * ones, np.float32([[[0, 0], [4, 2]]]), ones > 0)
    losses = eqx.filter_jit(vpn.compute_losses)(
        network, jnp.zeros((1, 1, 1, 1)), segments, targets, 0.5
    )
    # Q = 1 + ¼·½·8 = 2. A terminal state has no value loss, and a real state no consistency loss.
    expected = {
        "value_loss": [2.5, 0],
        "q_loss": [0.125, 0.125],
        "consistency_loss": [0, (1.5 + 0) / 2],
        "reward_loss": [2.5, 2.5],
        "duration_loss": [1.5, 1.5],
        "termination_loss": [np.log(2), np.log(2)],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(losses[name][0], values, atol=1e-5, err_msg=name)


def make_two_episodes():
    """Return one-step episodes with the actions 0 and 1 and the rewards 3 and 1."""
    batch = make_single_rollout(
        DISCRETE, np.zeros(4), first=[0, 2], terminated=[1, 3], rewards=[0, 3, 0, 1]
    )
    return batch._replace(action=np.float32([0, 0, 1]).reshape(3, 1, 1))


ENTROPY = -(0.75 * np.log(0.75) + 0.25 * np.log(0.25))


def test_ppo():
    agent = PPO(epochs=1, entropy_bonus=0.1, clip_range=0.2, **LINEAR).resolve(DISCRETE)
    state = make_zero_state(agent, DISCRETE)
    get_bias(state.policy.network.network)[:] = np.log([3, 1])
    log_probability = np.log(np.float32([[0.5], [1], [0.25]]))
    batch = make_two_episodes()._replace(extras={"log_probability": log_probability})
    state, metrics = jax.jit(agent.update)(state, batch, KEY)
    # Advantages and value targets are ±1. The ratios are 1.5, clipped to 1.2, and 1.
    assert_metrics(metrics, policy_loss=(-1.2 + 1) / 2, value_loss=0.5, entropy=ENTROPY)
    # For the first logit, the clipped term has no gradient, the other has −¾, and ∂H = −3/16·log 3.
    gradient = (-0.75 + 2 * 0.1 * 3 / 16 * np.log(3)) / 3
    assert get_bias(state.policy.network.network)[0] == pytest.approx(np.log(3) - gradient, 1e-4)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("cross_entropy", (np.log(0.25) - np.log(0.75)) / 2), ("l2", (0.25**2 - 0.75**2) / 2)],
)
def test_reinforce(loss, expected):
    agent = Reinforce(loss=loss, rollout_length=3, **LINEAR).resolve(DISCRETE)
    state = make_zero_state(agent, DISCRETE)
    get_bias(state.policy.network.network)[:] = np.log([3, 1])
    _, metrics = jax.jit(agent.update)(state, make_two_episodes(), KEY)
    assert_metrics(metrics, policy_loss=expected, entropy=ENTROPY)  # The scores are ±1.
