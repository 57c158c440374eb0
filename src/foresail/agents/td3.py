"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477).

    Critics:  ½·(Q_i(s, a) − y)², y = r + γ·min_i Q̄_i(s′, π̄(s′) + clipped noise)
    Actor:    −Q_1(s, π(s)), every `policy_delay` updates

Any actor-critic with `stochastic=False` makes this update.
"""

import dataclasses
import functools
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import optax

from foresail.agents import defaults, sac
from foresail.agents.base import Agent
from foresail.agents.components import actor_critic, exploration
from foresail.agents.components.actor_critic import State
from foresail.agents.components.gradient_step import GradientStep
from foresail.agents.components.presets import ACTOR_CRITIC_PAPER
from foresail.agents.components.settings import ActorCriticSettings, Presets
from foresail.backend.runtime import compute_weighted_mean
from foresail.core.settings import NonNegativeFloat, SmallPositiveInt
from foresail.core.timestep import Batch, Metrics

_NOISE_CLIP = 2.5  # In standard deviations: the paper clips noise of 0.2 at 0.5.


def smooth_target_action(
    noise_scale: float, outputs: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return a′ = π̄(s′) + clipped noise, and a bonus of zero on its value."""
    action = jnp.tanh(outputs) + noise_scale * jnp.clip(noise, -_NOISE_CLIP, _NOISE_CLIP)
    return jnp.clip(action, -1, 1), jnp.zeros_like(outputs[..., 0])


def compute_actor_loss(
    q_value: jax.Array, outputs: jax.Array, action_penalty: float, weight: jax.Array
) -> jax.Array:
    """Return the mean of −Q(s, tanh u) + penalty·mean(u²). The penalty keeps tanh unsaturated."""
    return compute_weighted_mean(action_penalty * (outputs**2).mean(axis=-1) - q_value, weight)


def run_gradient_step(
    settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
) -> tuple[State, Metrics]:
    step = GradientStep(settings, state, batch, key)
    target_policy = functools.partial(smooth_target_action, settings.target_noise)
    targets = step.compute_targets(target_policy)
    state, compute_q_value, critic_metrics = step.update_critics(targets, optax.l2_loss)
    weight = step.transitions.weight

    def compute_loss(outputs: jax.Array, log_temperature: jax.Array) -> tuple:
        q_value = compute_q_value(action := jnp.tanh(outputs))
        loss = compute_actor_loss(q_value, outputs, settings.action_penalty, weight)
        return loss, action, {"actor_loss": loss}

    state, actor_metrics = step.update_actor(state, compute_loss, compute_q_value)
    return step.update_target_networks(state), critic_metrics | actor_metrics


def update_actor_critic(
    settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
) -> tuple[State, Metrics]:
    step = sac.run_gradient_step if settings.stochastic else run_gradient_step
    return actor_critic.run_after_pretraining(step, settings, state, batch, key)


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(ActorCriticSettings, Agent):
    """Twin delayed DDPG: continuous actions, two critics and smoothed targets."""

    name: ClassVar[str] = "td3"
    default_rules = defaults.ACTOR_CRITIC
    presets: ClassVar[Presets] = {
        "paper": ACTOR_CRITIC_PAPER
        | {
            "hidden": (400, 300),
            "batch_size": 100,
            "learning_rate": 1e-3,
            "tau": 0.005,
            "target_period": 2,
            "policy_delay": 2,
            "exploration_noise": 0.1,
            "warmup_steps": 10_000,
            "action_penalty": 0.0,
        }
    }

    target_actor: bool = True
    target_noise: NonNegativeFloat = 0.2
    policy_delay: SmallPositiveInt | None = 2
    ascend_first_critic: bool = True
    action_penalty: NonNegativeFloat = 1e-3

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
