"""The stages of an off-policy actor-critic's gradient step, given the algorithm's losses."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from foresail.agents.components import actor_critic, penalties
from foresail.agents.components.actor_critic import ActorParameters, State
from foresail.agents.components.exploration import compute_novelty_weight
from foresail.agents.components.horizon import get_gamma
from foresail.agents.components.model_gradients import compute_lookahead_value
from foresail.agents.components.optimizer import compute_gradient_norms, make_optimizer
from foresail.agents.components.settings import ActorCriticSettings, unwrap
from foresail.agents.components.transitions import Transitions
from foresail.agents.components.value_expansion import ExpansionStep, Targets, expand_targets
from foresail.backend.runtime import compute_weighted_mean, run_if, take
from foresail.core.timestep import Batch, Metrics
from foresail.models.network import Network
from foresail.ops.expansion import compute_lower_bound

type TargetPolicy = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""Maps the actor's outputs and standard normal noise to the action a′ and a bonus on its value."""
type ActorLoss = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array, Metrics]]
"""Maps the actor's outputs and the log-temperature to a loss, the action and metrics."""


class GradientStep:
    """What the stages share: the state from before the step, the transitions and the noise."""

    def __init__(
        self, settings: ActorCriticSettings, state: State, batch: Batch, key: jax.Array
    ) -> None:
        self._settings, self._state, self._progress = settings, state, batch.progress
        policy, self._pessimism = state.policy, actor_critic.get_pessimism(settings, state)
        self._gamma, scale = get_gamma(settings.gamma, state.episodes), state.reward_scale.value
        self.transitions = Transitions(settings, batch, policy.normalizer, scale, self._gamma)
        # One call samples the noise of the actor's loss and of each action in a target.
        self._expands_targets = settings.expansion not in ("none", "rollouts")
        count = 2 + unwrap(settings.horizon) * self._expands_targets
        noise = jax.random.normal(key, (count, *self.transitions.action.shape), jnp.float32)
        self.actor_noise, self._target_noise = noise[0], noise[1:]
        # One unroll of the actor's trunk serves both the critics' target and the actor's loss.
        self._features, self._backpropagate, self._next_features = jax.vjp(
            lambda x: self.transitions.compute_features(x.trunk), policy.network, has_aux=True
        )

    def compute_targets(self, target_policy: TargetPolicy) -> Targets:
        """Return y = r + γⁿ·(Q̄(s′, a′) + bonus), or its expansion through the world model."""
        state, transitions, noise = self._state, self.transitions, self._target_noise
        actor, critic = state.policy.network, state.target_critic
        next_features = self._next_features
        if state.target_actor is not None:
            actor = state.target_actor
            _, next_features = transitions.compute_features(actor.trunk)
        action, bonus = target_policy(actor.head(next_features), noise[0])
        inputs, reward = transitions.get_next_inputs(), transitions.reward
        if self._settings.novelty_bonus:
            novelty = state.policy.normalizer.compute_novelty(inputs)
            step_reward = reward / unwrap(self._settings.n_step)
            weight = compute_novelty_weight(step_reward, transitions.weight, self._progress)
            reward += self._settings.novelty_bonus * weight * transitions.discount * novelty
        if not self._expands_targets:
            values = critic.compute_values(transitions.compute_features(critic.trunk)[1], action)
            value = compute_lower_bound(values, self._pessimism) + bonus
            return Targets(reward + transitions.discount * value, None, {})
        return expand_targets(
            self._settings,
            unwrap(state.model),
            ExpansionStep(reward, transitions.discount, inputs, action, bonus),
            self._gamma,
            self._pessimism,
            lambda inputs, step: target_policy(actor.head(actor.trunk(inputs)), noise[step]),
            lambda index, inputs, action: critic.heads[index](critic.trunk(inputs), action)[..., 0],
        )

    def update_critics(
        self, targets: Targets, compute_error: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> tuple[State, Callable[[jax.Array], jax.Array], Metrics]:
        """Minimise the mean of `compute_error(q_value, target)`; also return Q(s, ·) for the actor.

        That function uses the critics from before this step, which saves an unroll of their trunk.
        """
        settings, state, transitions = self._settings, self._state, self.transitions

        def compute_loss(critic: Network) -> tuple[jax.Array, jax.Array]:
            features, _ = transitions.compute_features(critic.trunk)
            losses = []
            for index, head in enumerate(critic.heads):
                shard = jnp.s_[index :: settings.critics] if settings.split_batch else jnp.s_[:]
                q_value = head(features[shard], transitions.action[shard])[:, 0]
                errors = compute_error(q_value, targets.value[shard])
                losses.append(compute_weighted_mean(errors, transitions.weight[shard]))
            loss = jnp.stack(losses).mean()
            if (td_k := targets.td_k) is not None:
                q_values = critic.compute_values(critic.trunk(td_k.inputs), td_k.action)
                errors = compute_error(q_values, jnp.broadcast_to(td_k.value, q_values.shape))
                td_k_loss = compute_weighted_mean(td_k.weight * errors, transitions.weight)
                loss = (loss + len(td_k.value) * td_k_loss) / (len(td_k.value) + 1)
            return loss, features

        (loss, features), gradients = jax.value_and_grad(compute_loss, has_aux=True)(state.critic)
        critic, optimizer = make_optimizer(settings).step(
            state.critic, gradients, state.critic_optimizer, self._progress
        )

        compute_q_value = functools.partial(self._compute_action_value, features)
        metrics = targets.metrics | compute_gradient_norms(settings, gradients, "critic_")
        metrics |= make_optimizer(settings).get_rate_metrics(state.critic_optimizer, self._progress)
        value = compute_weighted_mean(targets.value, transitions.weight) * state.reward_scale.value
        metrics |= {"critic_loss": loss, "value": value}
        return state._replace(critic=critic, critic_optimizer=optimizer), compute_q_value, metrics

    def _compute_critic_value(self, features: jax.Array, action: jax.Array) -> jax.Array:
        values = self._state.critic.compute_values(features, action)
        if self._settings.ascend_first_critic:
            return values[0]
        return compute_lower_bound(values, self._pessimism)

    def _compute_action_value(self, features: jax.Array, action: jax.Array) -> jax.Array:
        """Return the critics' value, replaced by a model's lookahead as far as that is accurate."""
        settings, state = self._settings, self._state
        q_value = self._compute_critic_value(features, action)
        if settings.expansion != "rollouts" or settings.memory != "none":
            return q_value
        real = jnp.s_[: settings.batch_size]  # Predicted transitions follow the real ones.
        lookahead_value, weight = compute_lookahead_value(
            unwrap(state.model),
            state.update_count // unwrap(settings.policy_delay),
            state.policy.network,
            lambda inputs, action: self._compute_critic_value(state.critic.trunk(inputs), action),
            self._gamma,
            *take((self.transitions.get_inputs(), action), real),
        )
        mixed_value = q_value[real] + weight * (lookahead_value - q_value[real])
        return jnp.concatenate([mixed_value, q_value[len(mixed_value) :]])

    def update_actor(
        self,
        state: State,
        compute_loss: ActorLoss,
        compute_q_value: Callable[[jax.Array], jax.Array],
    ) -> tuple[State, Metrics]:
        """Every `policy_delay` updates, step the actor and the temperature; average the actor."""
        settings, delay = self._settings, unwrap(self._settings.policy_delay)
        count = actor_critic.count_critic_updates(settings, state)

        def compute_total_loss(
            parameters: ActorParameters, features: jax.Array
        ) -> tuple[jax.Array, Metrics]:
            outputs, weight = parameters.network.head(features), self.transitions.weight
            loss, action, metrics = compute_loss(outputs, parameters.log_temperature)
            if settings.imitation or settings.smoothing:
                mode = jnp.tanh(outputs[:, : action.shape[-1]])
                q_value, pull_back = jax.vjp(compute_q_value, jax.lax.stop_gradient(action))
                (q_gradient,) = pull_back(jnp.ones_like(q_value))
            if settings.imitation:
                can_terminate = unwrap(state.episodes).terminations > 0
                value_at_risk = can_terminate * compute_weighted_mean(abs(q_value), weight)
                metrics["imitation_loss"] = penalty = penalties.compute_continuous_penalty(
                    mode, action, self.transitions.action, q_gradient, value_at_risk, weight
                )
                loss += penalty * penalties.compute_imitation_weight(
                    settings, self.transitions.batch
                )
            if settings.smoothing:
                next_outputs = parameters.network.head(self._next_features)
                next_mode = jnp.tanh(next_outputs[:, : action.shape[-1]])
                metrics["smoothing_loss"] = penalty = penalties.compute_smoothing_penalty(
                    mode, next_mode, q_gradient, weight
                )
                loss += settings.smoothing * penalty
            return loss, metrics

        def run_step(carry: tuple) -> tuple[tuple, Metrics]:
            parameters, optimizer, average = carry
            (gradients, feature_gradients), metrics = jax.grad(
                compute_total_loss,
                argnums=(0, 1),
                has_aux=True,
            )(parameters, self._features)
            (trunk_gradients,) = self._backpropagate(feature_gradients)
            network_gradients = optax.tree.add(gradients.network, trunk_gradients)
            parameters, optimizer = make_optimizer(settings, delay).step(
                parameters, gradients._replace(network=network_gradients), optimizer, self._progress
            )
            if settings.averaging:
                span = jnp.maximum(settings.averaging * count / delay, 1)
                average = optax.incremental_update(parameters.network, average, 1 / span)
            metrics |= compute_gradient_norms(settings, network_gradients, "actor_")
            return (parameters, optimizer, average), metrics

        parameters = ActorParameters(state.policy.network, state.log_temperature)
        carry = (parameters, state.actor_optimizer, state.policy.average)
        carry, metrics = run_if(delay == 1 or count % delay == 0, run_step, carry)
        (network, log_temperature), optimizer, average = carry
        policy = state.policy._replace(network=network, average=average)
        state = state._replace(policy=policy, log_temperature=log_temperature)
        return state._replace(actor_optimizer=optimizer), metrics

    def update_target_networks(self, state: State) -> State:
        """θ̄ ← θ̄ + τ·(θ − θ̄), every `target_period` updates."""
        settings, count = self._settings, actor_critic.count_critic_updates(self._settings, state)
        is_due = (count + 1) % settings.target_period == 0
        move = functools.partial(optax.incremental_update, step_size=unwrap(settings.tau) * is_due)
        actor = move(state.policy.network, state.target_actor) if settings.target_actor else None
        critic = move(state.critic, state.target_critic)
        return state._replace(target_critic=critic, target_actor=actor)
