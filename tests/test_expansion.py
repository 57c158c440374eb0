"""Value expansion against a slow, literal version of the published formulas."""

import itertools
import runpy
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from tiny import UNIT, Walk

import foresail
from foresail import MVE, STEVE, TD3, UsageError
from foresail.agents.components import model_training
from foresail.agents.components.value_expansion import ExpansionStep, expand_targets
from foresail.models.world_model import Prediction

GAMMA, DECAY, HORIZON, MEMBERS = 0.9, 0.25, 3, 3
# Real transitions: state, reward, termination.
REAL = np.array([[0.3, 1.0, 0], [-0.8, -2.0, 1], [1.4, 0.5, 0], [-0.1, 0.0, 0]])


def compute_action(s, xp):
    return xp.tanh(s)


def compute_bonus(s, xp):
    return 0.1 * xp.cos(s)


def compute_next_state(m, s, a, xp):
    return xp.sin((1 + m) * s) + a


def compute_termination(m, s, xp):
    """Certain in part of the space, so that predicted episodes end."""
    return xp.clip(0.4 * (m + 1) * s - 0.2, 0, 1)


def compute_reward(n, s, a, next_s):
    return (1 + n) * next_s - s * a


def compute_q_value(member, s, a):
    return (2 - member) * s + 3 * a * a + member


class Model(eqx.Module):
    dynamics = (None,) * MEMBERS

    def predict(self, m, delta, inputs, action):
        s, a = inputs["s"][:, 0], action[:, 0]
        next_s = compute_next_state(m, s, a, jnp)
        rewards = jnp.stack([compute_reward(n, s, a, next_s) for n in range(MEMBERS)])
        return Prediction(
            {"s": next_s[:, None]}, rewards, compute_termination(m, next_s, jnp), 1 + 0 * s
        )


def roll_out_reference(transition, m, n):
    s, r, d = ([value] for value in transition)
    for _ in range(HORIZON):
        s.append(compute_next_state(m, s[-1], compute_action(s[-1], np), np))
        r.append(compute_reward(n, s[-2], compute_action(s[-2], np), s[-1]))
        d.append(compute_termination(m, s[-1], np))
    survival = {-1: 1.0} | dict(enumerate(np.cumprod(1 - np.array(d))))
    return s, r, survival


def compute_reference_candidate(transition, m, n, member, k, h):
    """T_{k,h}, with the entropy term of each state that is reached."""
    s, r, c = roll_out_reference(transition, m, n)
    total = sum(
        GAMMA ** (j - k) * (c[j - 1] * r[j] + GAMMA * c[j] * compute_bonus(s[j], np))
        for j in range(k, h + 1)
    )
    total += GAMMA ** (h - k + 1) * c[h] * compute_q_value(member, s[h], compute_action(s[h], np))
    return total / c[k - 1]


def compute_reference_target(transition, variant, combinations):
    table = np.array(
        [
            [compute_reference_candidate(transition, *c, 0, h) for c in combinations]
            for h in range(HORIZON + 1)
        ]
    )
    means, covariance = table.mean(axis=1), np.cov(table, bias=True)
    if variant == "lambda":
        return (1 - DECAY) * sum(
            DECAY**h * means[h] for h in range(HORIZON)
        ) + DECAY**HORIZON * means[-1]
    ridge = 1e-3 * np.diag(covariance).mean() + 1e-8
    weights = {
        "mve": np.eye(HORIZON + 1)[-1],
        "mean": np.ones(HORIZON + 1),
        "steve": 1 / (np.diag(covariance) + 1e-8),
        "covariance": np.linalg.inv(covariance + ridge * np.eye(HORIZON + 1)).sum(axis=1),
    }[variant]
    return weights @ means / weights.sum()


def compute_targets(**settings):
    agent = STEVE(
        gamma=GAMMA,
        critics=MEMBERS,
        reward_models=MEMBERS,
        pessimism=0,
        variance_pooling=0,
        horizon=HORIZON,
        **settings,
    )

    def select_action(inputs, j):
        return compute_action(inputs["s"], jnp), compute_bonus(inputs["s"][..., 0], jnp)

    s, r, d = np.float32(REAL.T)
    inputs = {"s": s[:, None]}
    return jax.jit(
        lambda: expand_targets(
            agent,
            model_training.ModelState(Model(), None, None, None),
            ExpansionStep(r, GAMMA * (1 - d), inputs, *select_action(inputs, 0)),
            GAMMA,
            agent.pessimism,
            select_action,
            lambda member, inputs, a: compute_q_value(member, inputs["s"][..., 0], a[..., 0]),
        )
    )()


@pytest.mark.parametrize("variant", ["mve", "mean", "lambda", "steve", "covariance"])
@pytest.mark.parametrize("candidates", ["all", "paired"])
def test_targets_match_the_formulas(variant, candidates):
    all_combinations = list(itertools.product(range(MEMBERS), repeat=3))
    combinations = all_combinations if candidates == "all" else [(i, i, i) for i in range(MEMBERS)]
    target, _, metrics = compute_targets(expansion=variant, candidates=candidates)
    expected = [compute_reference_target(transition, variant, combinations) for transition in REAL]
    np.testing.assert_allclose(target, expected, rtol=2e-3 if variant == "covariance" else 2e-5)
    weights = [float(metrics[f"horizon_weight_{h}"]) for h in range(HORIZON + 1)]
    assert (sum(weights), float(metrics["model_usage"])) == pytest.approx(
        (1, 1 - weights[0]), abs=1e-4
    )


def test_td_k_matches_the_formulas():
    _, td_k, _ = compute_targets(expansion="mve", candidates="all", td_k=True)
    td_k, ended = jax.tree.map(np.asarray, td_k), 0
    for k, m, (i, transition) in itertools.product(
        range(1, HORIZON + 1), range(MEMBERS), enumerate(REAL)
    ):
        states, _, survival = roll_out_reference(transition, m, 0)
        assert td_k.weight[k - 1, m, i] == pytest.approx(survival[k - 1], abs=1e-5)
        assert td_k.inputs["s"][k - 1, m, i, 0] == pytest.approx(states[k - 1], abs=1e-5)
        if survival[k - 1] == 0:
            ended += not transition[2]
            continue
        pairs = itertools.product(range(MEMBERS), repeat=2)
        mean = np.mean(
            [
                compute_reference_candidate(transition, m, n, member, k, HORIZON)
                for n, member in pairs
            ]
        )
        assert td_k.value[k - 1, m, i] == pytest.approx(mean, rel=1e-4)
    assert ended


@pytest.mark.extended
def test_the_chain():
    chain = runpy.run_path(Path(__file__).parents[1] / "examples/chain.py")

    def count_updates(weighting, noise):
        return chain["count_updates_to_converge"](
            chain["compute_errors"](weighting, noise, trials=3)
        )

    td_updates = count_updates(None, 0)
    assert max(count_updates("mve", 0), count_updates("steve", 0)) <= td_updates / 3
    assert count_updates("steve", 0.1) < td_updates < count_updates("mve", 0.1) == np.inf


SMALL = {
    "hidden": (32,),
    "model_hidden": (32,),
    "batch_size": 64,
    "updates_per_step": 1,
    "n_step": 1,
}


@pytest.mark.extended
def test_steve_ignores_a_corrupted_model_and_mve_does_not(monkeypatch):
    init_state = model_training.init_state

    def init_corrupted_model(*arguments):
        model = init_state(*arguments)
        return model._replace(network=jax.tree.map(lambda x: 12 * x, model.network))

    monkeypatch.setattr(model_training, "init_state", init_corrupted_model)
    monkeypatch.setattr(model_training, "update", lambda settings, model, *_: (model, {}))
    steve, mve = (
        foresail.train(agent, Walk(), 2500, eval_every=2500, eval_episodes=100).metrics[-1]
        for agent in (
            STEVE(expansion="steve", optimizer="adam", model_pretraining=0, **SMALL),
            MVE(model_pretraining=0, **SMALL),
        )
    )
    assert steve["horizon_weight_0"] > 0.95
    assert steve["eval_return"] > -0.8  # The best is about -0.5, and standing still -3.5.
    assert mve["eval_return"] < -2


@pytest.mark.extended
def test_a_saved_world_model_rolls_out_in_the_environments_units(tmp_path):
    agent = TD3(expansion="lambda", td_k=True, model_pretraining=300, **SMALL)
    foresail.train(agent, Walk(), 2500, eval_every=0, out=tmp_path)
    run = foresail.open_run(tmp_path)
    rollout = run.world_model.rollout([0.9], np.float32([[-1], [-0.4]]))
    np.testing.assert_allclose(rollout.observations[..., 0], [[0.4, 0.2]] * 2, atol=0.08)
    np.testing.assert_allclose(rollout.rewards, [[-0.4, -0.2]] * 2, atol=0.12)
    assert rollout.terminations.max() < 0.05
    assert run.metrics[-1]["fresh_dynamics_error"] < 0.2


@pytest.mark.parametrize(
    ("agent", "observations", "actions", "message"),
    [
        (MVE(memory="gru"), UNIT, UNIT, "no memory. Use expansion='rollouts'"),
        (STEVE(), spaces.Box(0, 255, (9, 9, 3), np.uint8), UNIT, "no images"),
        (MVE(), UNIT, spaces.Discrete(2), "continuous actions.*vpn"),
        (STEVE(tau=0.5), UNIT, spaces.Discrete(2), "tau has no meaning"),
        (STEVE(critics=1), UNIT, UNIT, "at least 2"),
        (STEVE(expansion="steve", models=3), UNIT, UNIT, "candidates='all'"),
    ],
)
def test_unsupported_combinations_raise(agent, observations, actions, message):
    with pytest.raises(UsageError, match=message):
        agent.resolve(foresail.Spec.of(observations, actions))
