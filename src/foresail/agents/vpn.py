"""The value prediction network (Oh, Singh and Lee 2017, arXiv 1707.03497).

It is `nstep-q` whose action values come from planning (`ops/planning.py`) in a learnt model of
abstract states. Unlike the original it also predicts termination, so plans stop at episode ends.
"""

import dataclasses
import math
from typing import ClassVar, Literal, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import optax

from foresail.agents import defaults
from foresail.agents.base import Agent
from foresail.agents.components import q_learning
from foresail.agents.components.features import make_architecture
from foresail.agents.components.minibatches import get_rollout_normalizer
from foresail.agents.components.options import Options, select_option
from foresail.agents.components.presets import Q_ROLLOUT_PAPER
from foresail.agents.components.random_replay import RandomReplay, Segments
from foresail.agents.components.settings import Presets, QRolloutSettings, unwrap
from foresail.backend.runtime import compute_weighted_mean, take
from foresail.core.errors import UsageError
from foresail.core.settings import NonNegativeFloat, NonNegativeInt, Size, SmallPositiveInt
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, Metrics
from foresail.models.value_prediction import Prediction, ValuePredictionNetwork
from foresail.ops.masking import ILLEGAL
from foresail.ops.planning import Outcomes, plan_q_values
from foresail.ops.returns import shift_left, stack_windows

type State = q_learning.State[ValuePredictionNetwork]

MAX_PLAN_TRANSITIONS = 20_000


class Targets(NamedTuple):
    """[..., k]: the regression targets for the k transitions that follow each time step."""

    next_value: jax.Array
    q_value: jax.Array
    option_values: jax.Array | None
    """[..., k, options]: the values that acting computed in the state where each one starts."""
    valid: jax.Array


def compute_outcomes(prediction: Prediction, gamma: float) -> Outcomes:
    discount = gamma**prediction.duration * jax.nn.sigmoid(-prediction.termination_logit)
    return Outcomes(prediction.reward, discount, prediction.state, prediction.value)


def compute_losses(
    network: ValuePredictionNetwork,
    state: jax.Array,
    segments: Segments,
    targets: Targets,
    gamma: float,
) -> dict[str, jax.Array]:
    """Roll each abstract `state` through its recorded options; return each loss [B, k]."""
    predictions, inconsistencies = [], []
    for j, option in enumerate(segments.option.T):
        if j and targets.option_values is not None:
            all_options, expected = network.predict(state), targets.option_values[:, j]
            predictions.append(select_option(all_options, option))
            q_values, is_legal = compute_outcomes(all_options, gamma).q_value, expected > ILLEGAL
            errors = optax.huber_loss(q_values, expected * is_legal) * is_legal
            inconsistencies.append(errors.mean(axis=-1))
        else:
            predictions.append(network.predict(state, option))
            inconsistencies.append(jnp.zeros(len(state), jnp.float32))
        state = predictions[-1].state
    predicted = jax.tree.map(lambda *parts: jnp.stack(parts, axis=1), *predictions)
    q_value, valid = compute_outcomes(predicted, gamma).q_value, targets.valid
    ended = segments.terminated.astype(jnp.float32)
    return {
        "value_loss": optax.huber_loss(predicted.value, targets.next_value) * valid * (1 - ended),
        "q_loss": optax.huber_loss(q_value, targets.q_value) * valid,
        "consistency_loss": jnp.stack(inconsistencies, axis=1) * valid,
        "reward_loss": optax.huber_loss(predicted.reward, segments.reward),
        "duration_loss": optax.huber_loss(predicted.duration, segments.duration),
        "termination_loss": optax.sigmoid_binary_cross_entropy(predicted.termination_logit, ended),
    }


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class VPN(QRolloutSettings, Agent):
    """Value prediction network: discrete actions chosen by planning in a learnt model."""

    name: ClassVar[str] = "vpn"
    default_steps: ClassVar[int] = 500_000
    default_rules = defaults.VPN
    # Departures: reward, duration and termination share one head of 128 units, not two of 64, so
    # that they take one matrix product. The time input is standardised and amplified like any
    # vector beside an image, since the network cannot tell which input is the time.
    presets: ClassVar[Presets] = {
        "paper": Q_ROLLOUT_PAPER
        | {
            "latent": "spatial",
            "latent_size": 64,
            "hidden": (),
            "prediction_steps": 5,
            "consistency": 0.0,
            "depth": 5,
            "training_depth": 5,
            "random_replay": 10**6,
            "random_batch_size": 10,
        }
    }

    latent: Literal["dense", "spatial"] = "dense"
    """Abstract states are vectors, or feature maps of the one image."""
    latent_size: Size = 96
    """The width of the model's layers."""
    prediction_steps: SmallPositiveInt = 3
    """The options through which the model is unrolled in training."""
    consistency: NonNegativeFloat = 1.0
    """The weight of two losses on r + γ·V: against the return, and for every option of a predicted
    state against its value in the real state."""
    depth: SmallPositiveInt = 3
    """The depth of planning in evaluation and deployment."""
    training_depth: SmallPositiveInt = 1
    """The depth of planning while exploring and in targets."""
    widths: tuple[Size, ...] = (4, 4, 4, 1)
    """The options that a node expands at each level; the last value applies to deeper levels."""
    random_replay: NonNegativeInt | None = None
    """Uniformly random steps at the start, stored to train the outcome model on all options."""
    random_batch_size: Size = 16
    """Segments from those steps in each update."""

    act = q_learning.act
    compute_probabilities = q_learning.compute_probabilities
    memory_width = q_learning.get_memory_width
    value = q_learning.compute_value

    def validate_spec(self, spec: Spec) -> None:
        if self.memory != "none" or self.dueling:
            raise UsageError("vpn supports neither memory nor dueling. Use nstep-q.")
        if self.latent == "spatial" and (len(spec.images) != 1 or self.encoder is not None):
            raise UsageError("latent='spatial' needs exactly one image, and no custom encoder.")
        q_learning.validate_spec(self, spec)
        if not self.widths:
            raise UsageError("widths needs at least one value.")
        option_count, depth = Options(spec.actions).count, max(self.depth, self.training_depth)
        widths = [min(width, option_count) for width in self._get_widths(depth)]
        count = option_count * sum(math.prod(widths[:level]) for level in range(depth))
        if count > MAX_PLAN_TRANSITIONS:
            raise UsageError(
                f"A plan of depth {depth} would have {count:,} transitions; the limit is "
                f"{MAX_PLAN_TRANSITIONS:,}. Lower depth or widths."
            )

    def with_depth(self, depth: int, spec: Spec) -> Self:
        return dataclasses.replace(self, depth=depth).resolve(spec)

    def _get_widths(self, depth: int) -> tuple[int, ...]:
        return (self.widths + self.widths[-1:] * depth)[:depth]

    def compute_q_values(
        self,
        network: ValuePredictionNetwork,
        features: jax.Array,
        mask: jax.Array | None = None,
        is_training: bool = True,
    ) -> jax.Array:
        options = Options(network.trunk.actions)
        values = plan_q_values(
            lambda state: compute_outcomes(network.predict(state), self.gamma),
            network.encode(features.reshape(-1, features.shape[-1])),
            self._get_widths(self.training_depth if is_training else self.depth),
            None if mask is None else options.compute_mask(mask).reshape(-1, options.count),
        )
        return values.reshape(*features.shape[:-1], options.count)

    def init(self, key: jax.Array, spec: Spec) -> State:
        architecture, is_spatial = make_architecture(self), self.latent == "spatial"
        network = ValuePredictionNetwork(spec, architecture, key, self.latent_size, is_spatial)
        capacity = min(unwrap(self.random_replay), spec.steps)
        replay = RandomReplay.allocate(spec, capacity, self.prediction_steps) if capacity else None
        return q_learning.init_state(self, network, spec)._replace(random_replay=replay)

    def update(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        state = q_learning.update_reward_scale(self, state, batch)
        normalizer = get_rollout_normalizer(state.policy.normalizer, batch)
        state, returns, values, metrics = q_learning.compute_returns(self, state, batch, normalizer)
        option = Options(state.policy.network.trunk.actions).from_action(batch.action)
        segments = Segments.from_rollout(batch, option, self.prediction_steps)
        replay = state.random_replay and state.random_replay.append(batch, segments)
        # V(s′) regresses on the next time step's return, or on its value where the rollout ends.
        next_value = jnp.where(shift_left(batch.valid, 1), shift_left(returns, 1), values)
        option_values = batch.extras.get("values") if self.consistency else None
        windows = stack_windows((next_value, returns, option_values), self.prediction_steps)
        # Scaled values are small, so the auxiliary losses would dominate at full weight.
        auxiliary = 0.01 if self.normalize_rewards else 1.0
        weights = (1, self.consistency, 3 * self.consistency, 1, auxiliary, auxiliary)

        def compute_loss(
            network: ValuePredictionNetwork, chunk: tuple
        ) -> tuple[jax.Array, Metrics]:
            observation, segments, targets, uniform = take(chunk, 0)
            if replay is not None:
                # Replayed segments get zero targets, whose `valid` leaves only the outcome losses.
                count = self.random_batch_size
                blank = jax.tree.map(jnp.zeros_like, take(targets, jnp.s_[:count]))
                observation, segments, targets = jax.tree.map(
                    lambda *parts: jnp.concatenate(parts),
                    (observation, segments, targets),
                    (*replay.sample(uniform[:count]), blank),
                )
            root = network.encode(network.trunk(normalizer(observation)))
            segments = segments._replace(reward=segments.reward / state.reward_scale.value)
            losses = compute_losses(network, root, segments, targets, self.gamma)
            terms = zip(weights, losses.values(), strict=True)
            loss = jnp.asarray(sum(weight * (x * segments.valid).mean() for weight, x in terms))
            return loss, {k: compute_weighted_mean(x, segments.valid) for k, x in losses.items()}

        order_key, replay_key = jax.random.split(key)
        uniform = jax.random.uniform(replay_key, batch.valid.shape, jnp.float32)
        observation = take(batch.timestep.observation, jnp.s_[:-1])
        samples = (observation, segments, Targets(*windows, segments.valid), uniform)
        state, loss_metrics = q_learning.minimize_loss(
            self, compute_loss, state, samples, batch.progress, order_key
        )
        state, random_steps = state._replace(random_replay=replay), unwrap(self.random_replay)
        state, schedule_metrics = q_learning.advance_schedules(
            self, state, batch, warmup_steps=random_steps, decay_start=random_steps
        )
        return state, metrics | loss_metrics | schedule_metrics
