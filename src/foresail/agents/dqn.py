"""Deep Q-learning from replay (Mnih et al. 2015).

With double Q-learning (van Hasselt et al. 2016), a duelling head (Wang et al. 2016), n-step
returns, prioritised sampling (Schaul et al. 2016), and memory with burn-in (Kapturowski et al.
2019), which here starts from zero. Rewards are divided by a running scale instead of being clipped.
"""

import dataclasses
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import optax

from foresail.agents import defaults
from foresail.agents.base import Agent
from foresail.agents.components import model_rollouts, model_training, penalties, q_learning
from foresail.agents.components.optimizer import compute_gradient_norms, make_optimizer
from foresail.agents.components.options import Options, select_option
from foresail.agents.components.settings import ModelSettings, Presets, QLearningSettings, unwrap
from foresail.agents.components.transitions import Transitions, make_replay_plan, validate_replay
from foresail.backend.runtime import compute_weighted_mean
from foresail.core.settings import Fraction, NonNegativeFloat
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, Metrics
from foresail.data.replay_plan import ReplayPlan
from foresail.models.network import Network

type State = q_learning.State[Network]

_MODEL_EPSILON = 0.3  # Random actions cost nothing in the model.


def compute_td_error(
    q_value: jax.Array,
    reward: jax.Array,
    discount: jax.Array,
    target_values: jax.Array,
    selection_values: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return Q(s, a) − (r + γⁿ·Q̄(s′, a′)) and Q̄(s′, a′), where a′ maximises `selection_values`."""
    next_value = select_option(target_values, selection_values.argmax(axis=-1))
    return q_value - (reward + discount * next_value), next_value


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(QLearningSettings, ModelSettings, Agent):
    """Q-learning from replay: discrete actions, when steps are slow."""

    name: ClassVar[str] = "dqn"
    default_rules = defaults.DQN
    presets: ClassVar[Presets] = {
        "paper": {
            "hidden": (512,),
            "convolutions": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
            "layer_norm": False,
            "double": False,
            "dueling": False,
            "n_step": 1,
            "optimizer": "rmsprop",
            "learning_rate": 2.5e-4,
            "learning_rate_decay": 0.0,
            "gradient_clip": 0.0,
            "weight_decay": 0.0,
            "recency": 0.0,
            "batch_size": 32,
            "updates_per_step": 0.25,
            "replay_size": 10**6,
            "warmup_steps": 50_000,
            "target_steps": 40_000,
            "final_epsilon": (0.1,),
            "exploration_steps": 10**6,
        }
    }

    weight_decay: NonNegativeFloat = 0.1
    recency: NonNegativeFloat | None = 2.0
    dueling: bool = True
    final_epsilon: tuple[Fraction, ...] = (0.05,)
    double: bool = True
    """The online network selects the action that the target network evaluates."""
    prioritization: Fraction = 0.0
    """The exponent of a transition's last TD error in its sampling probability; 0 for uniform."""

    compute_q_values = q_learning.compute_q_values
    act = q_learning.act
    compute_probabilities = q_learning.compute_probabilities
    memory_width = q_learning.get_memory_width
    value = q_learning.compute_value

    def validate_spec(self, spec: Spec) -> None:
        q_learning.validate_spec(self, spec)
        validate_replay(self, spec)
        if self.expansion != "none":
            model_training.validate_expansion(self, spec)

    def replay_plan(self, spec: Spec) -> ReplayPlan:
        return make_replay_plan(self, prioritization=self.prioritization)

    def init(self, key: jax.Array, spec: Spec) -> State:
        state = q_learning.init_state(self, q_learning.make_network(self, key, spec), spec)
        if self.expansion == "none":
            return state
        model = model_training.init_state(self, jax.random.fold_in(key, 1), spec)
        return state._replace(model=model, update_count=jnp.int32(0))

    def observe(self, state: State, rollout: Batch) -> tuple[State, Metrics]:
        # The large costs of early random actions would keep the differences between actions small.
        recency = 2 * unwrap(self.recency) * unwrap(self.random_start)
        state = q_learning.update_reward_scale(self, state, rollout, recency)
        state, metrics = q_learning.advance_schedules(
            self, state, rollout, unwrap(self.warmup_steps)
        )
        if state.model is None:
            return state, metrics
        normalizer, scale = state.policy.normalizer, state.reward_scale.value
        model, model_metrics = model_training.observe(state.model, rollout, normalizer, scale)
        return state._replace(model=model), metrics | model_metrics

    def extend_block(self, state: State, block: Batch, key: jax.Array) -> tuple[Batch, Metrics]:
        if state.model is None:
            return block, {}
        epsilon = jnp.maximum(unwrap(state.policy.epsilon), _MODEL_EPSILON)
        policy, scale = state.policy._replace(epsilon=epsilon), state.reward_scale.value
        return model_rollouts.extend_block(self, self.act, policy, state.model, scale, block, key)

    def update(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        if self.hindsight and self.normalize_rewards:
            state = state._replace(reward_scale=state.reward_scale.include_relabelled(batch))
        online, scale = state.policy.network, state.reward_scale.value
        target = online if state.target is None else state.target
        transitions = Transitions(self, batch, state.policy.normalizer, scale, self.gamma)
        mask, weight = transitions.select_next(batch.timestep.action_mask), transitions.weight
        _, target_features = transitions.compute_features(target.trunk)
        target_values = self.compute_q_values(target, target_features, mask)
        option = Options(online.trunk.actions).from_action(transitions.action)

        def compute_loss(network: Network) -> tuple[jax.Array, Metrics]:
            features, next_features = transitions.compute_features(network.trunk)
            q_value = select_option(self.compute_q_values(network, features), option)
            selection_values = target_values
            if self.double:
                selection_values = self.compute_q_values(network, next_features, mask)
            error, next_value = compute_td_error(
                q_value, transitions.reward, transitions.discount, target_values, selection_values
            )
            loss = compute_weighted_mean(optax.huber_loss(error), weight)
            metrics = {"bootstrap_value": compute_weighted_mean(next_value, weight) * scale}
            if self.prioritization:
                errors = jnp.abs(error) * (weight > 0)
                metrics["priority"] = errors.reshape(-1, len(batch.length)).max(axis=0)
            metrics["q_loss"] = loss
            if self.imitation:
                legal = transitions.select_current(batch.timestep.action_mask)
                q_values = self.compute_q_values(network, features, legal)
                penalty = penalties.compute_discrete_penalty(q_values, q_value, weight)
                loss += penalties.compute_imitation_weight(self, batch) * penalty
                metrics["imitation_loss"] = penalty
            return loss, metrics

        gradients, metrics = jax.grad(compute_loss, has_aux=True)(online)
        network, optimizer = make_optimizer(self).step(
            online, gradients, state.optimizer, batch.progress
        )
        metrics |= compute_gradient_norms(self, gradients)
        metrics |= make_optimizer(self).get_rate_metrics(state.optimizer, batch.progress)
        if state.model is not None:
            count = unwrap(state.update_count)
            model, model_metrics = model_training.update(
                self, state.model, batch, state.policy.normalizer, scale, count
            )
            state, metrics = (
                state._replace(model=model, update_count=count + 1),
                metrics | model_metrics,
            )
        if self.target_steps and not self.random_start:  # Offline updates take no steps.
            rate = min(1 / (self.target_steps * unwrap(self.updates_per_step)), 1)
            state = state._replace(target=optax.incremental_update(network, target, rate))
        policy = state.policy._replace(network=network)
        return state._replace(policy=policy, optimizer=optimizer), metrics
