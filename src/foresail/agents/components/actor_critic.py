"""The state of an off-policy actor-critic, and the methods that all six of them share."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from foresail.agents.base import Agent
from foresail.agents.components import exploration, model_rollouts, model_training
from foresail.agents.components.features import (
    compute_query_features,
    make_architecture,
    make_normalizer,
    validate_policy_inputs,
)
from foresail.agents.components.horizon import EpisodeCounts, get_gamma
from foresail.agents.components.optimizer import make_optimizer
from foresail.agents.components.settings import ActorCriticSettings, unwrap
from foresail.agents.components.transitions import make_replay_plan, validate_replay
from foresail.backend.runtime import compute_norm, run_if
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch, Metrics
from foresail.data.replay_plan import ReplayPlan
from foresail.models.network import Network, PolicyState
from foresail.networks.reward_scale import RewardScale


@stored_as("0 1")
class ActorParameters(NamedTuple):
    """What `actor_optimizer` trains."""

    network: Network
    log_temperature: jax.Array


@stored_as(
    "policy critic target_critic target_actor log_temperature actor_optimizer "
    "critic_optimizer rewards updates model episodes"
)
class State(NamedTuple):
    policy: PolicyState[Network]
    critic: Network
    target_critic: Network
    target_actor: Network | None
    log_temperature: jax.Array
    actor_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    reward_scale: RewardScale
    update_count: jax.Array
    """It includes the world model's pre-training."""
    model: model_training.ModelState | None
    episodes: EpisodeCounts | None
    """For `imitation`, and for a `gamma` or a `pessimism` of "auto"."""


type Update = Callable[[ActorCriticSettings, State, Batch, jax.Array], tuple[State, Metrics]]


def has_world_model(settings: ActorCriticSettings) -> bool:
    return settings.expansion != "none"


def validate_spec(settings: ActorCriticSettings, spec: Spec) -> None:
    if spec.actions.choices:
        others = "ppo or reinforce" if spec.actions.continuous else "dqn, nstep-q, vpn or ppo"
        raise UsageError(
            f"{settings.name} needs continuous actions, and this environment has discrete ones. "
            f"Use {others}."
        )
    if not spec.actions.bounded.all():
        raise UsageError(
            f"{settings.name} needs finite action bounds. Set them in the action space, or use ppo."
        )
    validate_replay(settings, spec)
    validate_policy_inputs(spec, settings.critic_only)
    if has_world_model(settings):
        model_training.validate_expansion(settings, spec)


def count_pretraining_updates(settings: ActorCriticSettings) -> int:
    return settings.model_pretraining * has_world_model(settings)


def count_critic_updates(settings: ActorCriticSettings, state: State) -> jax.Array:
    """Return the number of critic updates so far, which is negative during pre-training."""
    return state.update_count - count_pretraining_updates(settings)


def get_pessimism(settings: ActorCriticSettings, state: State) -> float | jax.Array:
    """Overestimation costs most where an error can end an episode, or data cannot correct it."""
    if settings.pessimism == "auto":
        return ((unwrap(state.episodes).terminations > 0) | bool(settings.imitation)).astype("f4")
    return settings.pessimism


def plan_replay(settings: ActorCriticSettings, spec: Spec) -> ReplayPlan:
    return make_replay_plan(settings, initial_updates=count_pretraining_updates(settings))


def init_state(settings: ActorCriticSettings, key: jax.Array, spec: Spec) -> State:
    actor_key, critic_key, model_key = jax.random.split(key, 3)
    architecture, actions = make_architecture(settings), spec.actions
    visible, outputs = spec.visible(settings.critic_only), actions.size * (1 + settings.stochastic)
    actor = Network(visible, actions, architecture, actor_key, outputs=outputs, gain=0.02)
    critic = Network(
        spec.observations,
        actions,
        architecture,
        critic_key,
        outputs=1,
        gain=0.02,
        head_count=settings.critics,
        reads_action=True,
    )
    log_temperature = jnp.float32(math.log(settings.initial_temperature))
    epsilon, optimizer = exploration.compute_epsilon(settings, 0), make_optimizer(settings)
    average = actor if settings.averaging else None
    counts_episodes = "auto" in (settings.gamma, settings.pessimism) or settings.imitation
    return State(
        PolicyState(make_normalizer(settings, spec), actor, epsilon, average),
        critic,
        critic,
        actor if settings.target_actor else None,
        log_temperature,
        optimizer.init(ActorParameters(actor, log_temperature)),
        optimizer.init(critic),
        RewardScale.start(),
        jnp.int32(0),
        model_training.init_state(settings, model_key, spec) if has_world_model(settings) else None,
        EpisodeCounts.start() if counts_episodes else None,
    )


def observe(settings: ActorCriticSettings, state: State, rollout: Batch) -> tuple[State, Metrics]:
    normalizer = state.policy.normalizer.update_statistics(rollout)
    epsilon = exploration.compute_epsilon(settings, rollout.step)
    policy = state.policy._replace(normalizer=normalizer, epsilon=epsilon)
    reward_scale, model = state.reward_scale, state.model
    if settings.normalize_rewards:
        reward_scale = reward_scale.update_statistics(rollout)
    if state.episodes is not None:
        state = state._replace(episodes=state.episodes.add(rollout))
    metrics: Metrics = {}
    if model is not None:
        model, metrics = model_training.observe(model, rollout, normalizer, reward_scale.value)
    if settings.gamma == "auto":
        metrics["gamma"] = jnp.asarray(get_gamma(settings.gamma, state.episodes))
    metrics["actor_parameter_norm"] = compute_norm(policy.network)
    metrics["critic_parameter_norm"] = compute_norm(state.critic)
    return state._replace(policy=policy, reward_scale=reward_scale, model=model), metrics


def extend_block(
    settings: ActorCriticSettings, state: State, block: Batch, key: jax.Array
) -> tuple[Batch, Metrics]:
    if settings.expansion != "rollouts":
        return block, {}
    act, model = functools.partial(exploration.act, settings), unwrap(state.model)
    return model_rollouts.extend_block(
        settings, act, state.policy, model, state.reward_scale.value, block, key
    )


def update(agent: Agent, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
    """Update the world model, if there is one, and then the actor and the critics."""
    model_metrics: Metrics = {}
    if state.model is not None:
        updated, model_metrics = agent.update_world_model(state, batch, key)
        state = state._replace(model=updated.model)
    state, metrics = agent.update_actor_critic(state, batch, key)
    return state, metrics | model_metrics


def update_world_model(
    settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
) -> tuple[State, Metrics]:
    if settings.hindsight and settings.normalize_rewards:
        state = state._replace(reward_scale=state.reward_scale.include_relabelled(batch))
    normalizer, count = state.policy.normalizer, count_critic_updates(settings, state)
    model, metrics = model_training.update(
        settings, unwrap(state.model), batch, normalizer, state.reward_scale.value, count
    )
    return state._replace(model=model, update_count=state.update_count + 1), metrics


def run_after_pretraining(
    step: Update, settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
) -> tuple[State, Metrics]:
    """Count an update, and run `step` unless the world model is still in pre-training."""
    if settings.hindsight and settings.normalize_rewards:
        state = state._replace(reward_scale=state.reward_scale.include_relabelled(batch))
    model = state.model

    # The model stays out of the conditional's results, where it would be copied.
    def run_step(state: State) -> tuple[State, Metrics]:
        state, metrics = step(settings, state._replace(model=model), batch, key)
        return state._replace(model=None), metrics

    is_due = model is None or count_critic_updates(settings, state) >= 0
    state, metrics = run_if(is_due, run_step, state._replace(model=None))
    return state._replace(model=model, update_count=state.update_count + 1), metrics


def compute_value(
    settings: ActorCriticSettings,
    state: State,
    observation: dict[str, jax.Array],
    action: jax.Array | None,
) -> jax.Array:
    if action is None:
        raise UsageError(f"The critic of {settings.name} needs an action.")
    inputs = state.policy.normalizer(observation)
    features = compute_query_features(state.critic.trunk, inputs, action)
    return state.critic.compute_values(features, action).mean(axis=0) * state.reward_scale.value
