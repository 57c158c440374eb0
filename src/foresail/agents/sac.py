"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905).

    Critics:      ½·(Q_i(s, a) − y)², y = r + γ·(min_i Q̄_i(s′, a′) − α·log π(a′|s′)), a′ ~ π
    Actor:        α·log π(a|s) − min_i Q_i(s, a), a ~ π
    Temperature:  log α·(H(π) − H̄)

Any actor-critic with `stochastic=True` makes this update.
"""

import dataclasses
import functools
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import optax

from foresail.agents import defaults, td3
from foresail.agents.base import Agent
from foresail.agents.components import actor_critic, exploration
from foresail.agents.components.actor_critic import State
from foresail.agents.components.gradient_step import GradientStep
from foresail.agents.components.presets import ACTOR_CRITIC_PAPER
from foresail.agents.components.settings import (
    ActorCriticSettings,
    OptimizerChoice,
    Pessimism,
    Presets,
    unwrap,
)
from foresail.backend.runtime import compute_weighted_mean
from foresail.core.timestep import Batch, Metrics
from foresail.models.distributions import sample_squashed_gaussian


def sample_target_action(
    temperature: jax.Array, outputs: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return a′ ~ π(·|s′) and the soft value's entropy term, −α·log π(a′|s′)."""
    action, log_probability = sample_squashed_gaussian(outputs, noise)
    return action, -temperature * log_probability


def compute_actor_loss(
    q_value: jax.Array, log_probability: jax.Array, temperature: jax.Array, weight: jax.Array
) -> jax.Array:
    """Return the mean of α·log π(a|s) − Q(s, a), with α held constant."""
    entropy_cost = jax.lax.stop_gradient(temperature) * log_probability
    return compute_weighted_mean(entropy_cost - q_value, weight)


def compute_temperature_loss(
    log_temperature: jax.Array, entropy: jax.Array, target_entropy: float
) -> jax.Array:
    """Return log α·(H − H̄), with H held constant: α rises while the entropy is below its target."""
    return log_temperature * (jax.lax.stop_gradient(entropy) - target_entropy)


def run_gradient_step(
    settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
) -> tuple[State, Metrics]:
    step = GradientStep(settings, state, batch, key)
    target_policy = functools.partial(sample_target_action, jnp.exp(state.log_temperature))
    targets = step.compute_targets(target_policy)
    state, compute_q_value, critic_metrics = step.update_critics(targets, optax.l2_loss)
    weight = step.transitions.weight

    def compute_loss(outputs: jax.Array, log_temperature: jax.Array) -> tuple:
        action, log_probability = sample_squashed_gaussian(outputs, step.actor_noise)
        temperature = jnp.exp(log_temperature)
        loss = compute_actor_loss(compute_q_value(action), log_probability, temperature, weight)
        entropy = -compute_weighted_mean(log_probability, weight)
        target_entropy = unwrap(settings.entropy_target) * action.shape[-1]
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": temperature}
        loss += compute_temperature_loss(log_temperature, entropy, target_entropy)
        return loss, action, metrics

    state, actor_metrics = step.update_actor(state, compute_loss, compute_q_value)
    return step.update_target_networks(state), critic_metrics | actor_metrics


def update_actor_critic(
    settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
) -> tuple[State, Metrics]:
    step = run_gradient_step if settings.stochastic else td3.run_gradient_step
    return actor_critic.run_after_pretraining(step, settings, state, batch, key)


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(ActorCriticSettings, Agent):
    """Soft actor-critic: the first choice for continuous actions."""

    name: ClassVar[str] = "sac"
    default_rules = defaults.SAC
    presets: ClassVar[Presets] = {
        "paper": ACTOR_CRITIC_PAPER
        | {
            "hidden": (256, 256),
            "batch_size": 256,
            "learning_rate": 3e-4,
            "tau": 0.005,
            "entropy_target": -1.0,
            "optimizer": "adam",
            "pessimism": 1.0,
        }
    }

    optimizer: OptimizerChoice = "soap"
    pessimism: Pessimism = "auto"
    stochastic: bool = True

    validate_spec = actor_critic.validate_spec
    replay_plan = actor_critic.plan_replay
    init = actor_critic.init_state
    observe = actor_critic.observe
    act = exploration.act
    act_with_noise = exploration.act_with_noise
    get_noise_size = exploration.get_noise_size
    memory_width = exploration.get_memory_width
    value = actor_critic.compute_value
    has_world_model = property(actor_critic.has_world_model)
    extend_block = actor_critic.extend_block
    update = actor_critic.update
    update_world_model = actor_critic.update_world_model
    update_actor_critic = update_actor_critic
