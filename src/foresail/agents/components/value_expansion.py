"""Rolling a world model out into critic targets. `ops/expansion.py` has the equations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from foresail.agents.components.model_training import ModelState
from foresail.agents.components.settings import ActorCriticSettings, unwrap
from foresail.backend.runtime import take
from foresail.core.timestep import Metrics
from foresail.networks.normalizer import Inputs
from foresail.ops.expansion import (
    compute_candidate_targets,
    compute_horizon_weights,
    compute_lower_bound,
    compute_td_k_targets,
)


class ExpansionStep(NamedTuple):
    """A real or predicted transition, and the policy's action in the state that it reaches."""

    reward: jax.Array
    discount: jax.Array
    inputs: Inputs
    action: jax.Array
    bonus: jax.Array


class TdKTargets(NamedTuple):
    """[H, models, B, ...]: TD-k's additional regressions, on predicted states."""

    inputs: Inputs
    action: jax.Array
    value: jax.Array
    weight: jax.Array


class Targets(NamedTuple):
    value: jax.Array
    """[B]"""
    td_k: TdKTargets | None
    metrics: Metrics


def expand_targets(
    settings: ActorCriticSettings,
    model: ModelState,
    real_step: ExpansionStep,
    gamma: float | jax.Array,
    pessimism: float | jax.Array,
    select_action: Callable[[Inputs, int], tuple[jax.Array, jax.Array]],
    compute_q_value: Callable[[int, Inputs, jax.Array], jax.Array],
) -> Targets:
    """Continue each real step for `horizon` model steps, and weight the horizons' targets.

    `select_action(inputs, j)` returns the policy's action and entropy bonus in s_j, and
    `compute_q_value(i, inputs, action)` the value of target critic i.
    """
    assert settings.expansion != "none" and settings.expansion != "rollouts"
    network = model.network if model.target_model is None else model.target_model
    members = range(len(network.dynamics))
    steps = [jax.tree.map(lambda x: jnp.broadcast_to(x, (len(members), *x.shape)), real_step)]
    for j in range(1, unwrap(settings.horizon) + 1):
        inputs, action = steps[-1].inputs, steps[-1].action
        predictions = [network.predict(m, model.delta, take(inputs, m), action[m]) for m in members]
        step = jax.tree.map(lambda *parts: jnp.stack(parts), *predictions)
        discount = gamma**step.duration * (1 - step.termination)
        steps.append(
            ExpansionStep(step.rewards, discount, step.inputs, *select_action(step.inputs, j))
        )
    steps[0] = steps[0]._replace(reward=jnp.broadcast_to(real_step.reward, steps[1].reward.shape))
    path = jax.tree.map(lambda *parts: jnp.stack(parts), *steps)

    # From here the axes are: horizon, dynamics member, reward member, critic, batch.
    rewards, pairs = path.reward[:, :, :, None], (path.inputs, path.action)
    if settings.candidates == "paired":
        q_values = [compute_q_value(m, *take(pairs, jnp.s_[:, m])) for m in members]
        values = jnp.stack(q_values, axis=1)[:, :, None, None]
        if settings.reward_models:
            rewards = jnp.stack([rewards[:, m, m : m + 1] for m in members], axis=1)
    else:
        q_values = [compute_q_value(index, *pairs) for index in range(settings.critics)]
        values = jnp.stack(q_values, axis=2)[:, :, None]
    terms = (rewards, path.discount[:, :, None, None], values, path.bonus[:, :, None, None])
    candidates = compute_candidate_targets(*terms).reshape(len(steps), -1, len(real_step.reward))
    weights = compute_horizon_weights(
        candidates, settings.expansion, settings.expansion_decay, settings.variance_pooling
    )
    target = (weights * compute_lower_bound(candidates, pessimism, axis=1)).sum(axis=0)
    mean_weights = weights.mean(axis=1)
    metrics = {f"horizon_weight_{h}": mean_weights[h] for h in range(len(steps))}
    metrics["model_usage"] = 1 - mean_weights[0]
    if not settings.td_k:
        return Targets(target, None, metrics)
    survival = jnp.cumprod(jnp.minimum(path.discount / jnp.maximum(gamma, 1e-8), 1), axis=0)
    inputs, action, survival = take((*pairs, survival), jnp.s_[:-1])
    td_k_values = compute_td_k_targets(*terms).mean(axis=(2, 3))
    return Targets(target, TdKTargets(inputs, action, td_k_values, survival), metrics)
