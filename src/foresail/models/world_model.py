"""An ensemble that predicts the next observation, the reward and the end of the episode."""

import collections
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from foresail.backend.runtime import compute_weighted_mean, take
from foresail.core.actions import Actions
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.models.network import Trunk, encode_action
from foresail.networks.encoder import Architecture
from foresail.networks.layers import MLP, Activation
from foresail.networks.moments import Moments
from foresail.networks.normalizer import INPUT_LIMIT, Inputs

_TERMINATION_PRIOR = -3.0  # An untrained model's logit: episodes seldom end.
_MIN_LOG_DEVIATION, _LOG_DEVIATION_RANGE = -5.0, 6.0
_MISFIT_DISAGREEMENT = 0.03


class Experience(NamedTuple):
    """Real transitions, flattened and normalised."""

    inputs: Inputs
    action: jax.Array
    next_inputs: Inputs
    reward: jax.Array
    terminated: jax.Array
    duration: jax.Array
    weight: jax.Array
    next_action_mask: jax.Array | None = None
    features: jax.Array | None = None
    """With memory, the trunk's features of `inputs`."""


class Prediction(NamedTuple):
    """One member's prediction for a batch [B]."""

    inputs: Inputs
    rewards: jax.Array
    """[reward members, B]"""
    termination: jax.Array
    """A probability."""
    duration: jax.Array
    action_mask: jax.Array | None = None
    """The probability that each option is legal."""
    variance: jax.Array | None = None
    """The mean predicted variance of the standardised step."""


class EnsembleSample(NamedTuple):
    """The squared errors [B] are in units of the variance of s′ − s."""

    members: list[Prediction]
    disagreement: jax.Array
    misfit: jax.Array
    """The part of the predicted variance that is the model's own error, and was not sampled."""


class _Outputs(NamedTuple):
    step: jax.Array
    reward: jax.Array
    termination_logit: jax.Array
    extra_duration: jax.Array
    log_deviation: jax.Array
    """Like `action_mask`, it is empty unless the model is generative."""
    action_mask: jax.Array


def compute_noise_fraction(disagreement: jax.Array, variance: jax.Array) -> jax.Array:
    """Return [width]: how much of the predicted `variance` [B, width] is the environment's noise.

    Members that face noise converge on one mean, and disagree by about 0.1% of the variance. Those
    that cannot fit a deterministic step, such as a contact, err differently, by 5% or more.
    """
    return jnp.maximum(1 - disagreement.mean(0) / (_MISFIT_DISAGREEMENT * variance.mean(0)), 0)


@stored_as("dynamics[] terminations[] rewards[] trunk")
class WorldModel(eqx.Module):
    """It works on normalised inputs, and leaves goals and dynamics parameters unchanged.

    Its methods take `delta`, the statistics by which s′ − s is standardised. Without reward
    members, each dynamics member also predicts the reward and termination from (s, a).
    """

    dynamics: tuple[MLP, ...]
    terminations: tuple[MLP, ...]
    rewards: tuple[MLP, ...]
    trunk: Trunk | None
    """The memory, which the members share."""
    actions: Actions = eqx.field(static=True)
    is_generative: bool = eqx.field(static=True)
    """It also predicts the noise on s′, and the action mask."""
    is_continuous: tuple[bool, ...] = eqx.field(static=True)
    """For each predicted value, whether it is continuous."""
    state_widths: tuple[tuple[str, int], ...] = eqx.field(static=True)
    """The name and width of each leaf that is predicted."""
    reward_gain: float = eqx.field(static=True)
    """The networks predict the reward times this factor."""

    def __init__(
        self,
        spec: Spec,
        key: jax.Array,
        *,
        member_count: int,
        hidden: tuple[int, ...],
        activation: Activation,
        reward_member_count: int,
        outcome_hidden: tuple[int, ...],
        reward_gain: float,
        is_generative: bool = False,
        memory: Architecture | None = None,
    ) -> None:
        self.reward_gain, self.actions, self.is_generative = (
            reward_gain,
            spec.actions,
            is_generative,
        )
        self.is_continuous = tuple(
            x.kind == "continuous"
            for x in spec.observations
            if not x.is_fixed
            for _ in range(x.width)
        )
        self.trunk = (
            None
            if memory is None
            else Trunk(spec.observations, spec.actions, memory, jax.random.fold_in(key, 3))
        )
        self.state_widths = tuple((x.name, x.width) for x in spec.observations if not x.is_fixed)
        inputs = self.trunk.width if self.trunk else sum(leaf.width for leaf in spec.observations)
        inputs += spec.actions.width
        outputs = self.width + 3 + is_generative * (self.width + spec.actions.mask_size)
        dynamics_key, termination_key, reward_key = jax.random.split(key, 3)

        def make_ensemble(
            count: int, sizes: tuple[int, tuple[int, ...], int], key: jax.Array
        ) -> tuple[MLP, ...]:
            keys = (jax.random.fold_in(key, index) for index in range(count))
            return tuple(MLP(*sizes, key, activation=activation, output_gain=0.1) for key in keys)

        sizes = (inputs + self.width, outcome_hidden, 1)
        self.dynamics = make_ensemble(member_count, (inputs, hidden, outputs), dynamics_key)
        self.rewards = make_ensemble(reward_member_count, sizes, reward_key)
        self.terminations = make_ensemble(member_count * bool(self.rewards), sizes, termination_key)

    @property
    def width(self) -> int:
        return sum(width for _, width in self.state_widths)

    def get_state(self, inputs: Inputs) -> jax.Array:
        """Return the predicted leaves as one vector."""
        return jnp.concatenate([inputs[name] for name, _ in self.state_widths], axis=-1)

    def get_delta(self, experience: Experience) -> jax.Array:
        return self.get_state(experience.next_inputs) - self.get_state(experience.inputs)

    @property
    def memory_width(self) -> int:
        return self.trunk.memory_width if self.trunk else 0

    def step_memory(
        self, inputs: Inputs, action: jax.Array, memory: jax.Array
    ) -> tuple[jax.Array | None, jax.Array]:
        """Return the features for `predict`, and the memory for the next step."""
        if self.trunk is None:
            return None, memory
        features, states = self.trunk.step(inputs, memory)
        return features, self.trunk.pack_memory(states, action)

    def select_member(self, index: jax.Array) -> WorldModel:
        """Return a model with one dynamics member: the one at `index`, modulo their count."""
        index %= len(self.dynamics)
        member = jax.tree.map(lambda *arrays: jax.lax.select_n(index, *arrays), *self.dynamics)
        return eqx.tree_at(lambda model: model.dynamics, self, (member,))

    def predict(
        self,
        member: int,
        delta: Moments,
        inputs: Inputs,
        action: jax.Array,
        features: jax.Array | None = None,
    ) -> Prediction:
        """Return one member's mean."""
        x = self._concatenate_inputs(inputs, action, features)
        return self._decode(member, delta, inputs, x, self._run_dynamics(member, x))

    def sample(
        self,
        delta: Moments,
        inputs: Inputs,
        action: jax.Array,
        features: jax.Array | None,
        noise: jax.Array,
    ) -> EnsembleSample:
        """Sample each member, with standard normal `noise` [B, width]."""
        x = self._concatenate_inputs(inputs, action, features)
        outputs, disagreement, variance = self._run_members(x)
        fraction = compute_noise_fraction(disagreement, variance) * np.array(self.is_continuous)
        steps = (y.step + jnp.exp(y.log_deviation) * jnp.sqrt(fraction) * noise for y in outputs)
        members = [
            self._decode(index, delta, inputs, x, outputs[index]._replace(step=step))
            for index, step in enumerate(steps)
        ]
        misfit = (1 - fraction) * variance * np.array(self.is_continuous)
        return EnsembleSample(members, disagreement.mean(axis=-1), misfit.mean(axis=-1))

    def _decode(
        self, member: int, delta: Moments, inputs: Inputs, x: jax.Array, outputs: _Outputs
    ) -> Prediction:
        step, reward, logit, extra_duration, log_deviation, mask = outputs
        state = jnp.clip(self.get_state(inputs) + delta.restore(step), -INPUT_LIMIT, INPUT_LIMIT)
        rewards = reward[None]
        if self.rewards:
            x = jnp.concatenate([x, state], axis=-1)
            rewards = jnp.stack([network(x)[:, 0] for network in self.rewards])
            logit = self.terminations[member](x)[:, 0]
        names, widths = zip(*self.state_widths, strict=True)
        parts = jnp.split(state, np.cumsum(widths)[:-1].tolist(), axis=-1)
        return Prediction(
            inputs | dict(zip(names, parts, strict=True)),
            rewards / self.reward_gain,
            jax.nn.sigmoid(logit + _TERMINATION_PRIOR),
            1 + jax.nn.relu(extra_duration),
            *(mask, jnp.exp(2 * log_deviation).mean(axis=-1)) if self.is_generative else (),
        )

    def _concatenate_inputs(
        self, inputs: Inputs, action: jax.Array, features: jax.Array | None
    ) -> jax.Array:
        parts = [inputs[name] for name in sorted(inputs)] if features is None else [features]
        return jnp.concatenate([*parts, encode_action(action, self.actions)], axis=-1)

    def _run_dynamics(self, member: int, x: jax.Array) -> _Outputs:
        ends = np.cumsum([self.width, 1, 1, 1, self.width * self.is_generative]).tolist()
        step, reward, logit, duration, scale, mask = jnp.split(
            self.dynamics[member](x), ends, axis=-1
        )
        log_deviation = _MIN_LOG_DEVIATION + _LOG_DEVIATION_RANGE * jax.nn.sigmoid(scale + 1)
        return _Outputs(step, reward[:, 0], logit[:, 0], duration[:, 0], log_deviation, 1 + mask)

    def _run_members(self, x: jax.Array) -> tuple[list[_Outputs], jax.Array, jax.Array]:
        """Also return the variance of their means, and their mean variance, as [B, width]."""
        outputs = [self._run_dynamics(index, x) for index in range(len(self.dynamics))]
        steps = jnp.stack([output.step for output in outputs])
        variances = jnp.exp(2 * jnp.stack([output.log_deviation for output in outputs]))
        return outputs, steps.var(axis=0), variances.mean(axis=0)

    def measure_uncertainty(self, delta: Moments, experience: Experience) -> jax.Array:
        """Return the mean squared error beyond the predicted one, and the mean disagreement."""
        x = self._concatenate_inputs(experience.inputs, experience.action, experience.features)
        outputs, disagreement, variance = self._run_members(x)
        steps = jnp.stack([output.step for output in outputs])
        errors = ((steps - delta.standardize(self.get_delta(experience))) ** 2).mean(axis=0)
        means = (x.mean(axis=-1) for x in (errors - variance, disagreement))
        return jnp.stack([compute_weighted_mean(x, experience.weight) for x in means])

    def compute_losses(
        self, delta: Moments, experience: Experience, split_batch: bool = False
    ) -> dict[str, jax.Array]:
        """Return each loss's mean over members. With `split_batch`, each member gets one shard."""
        losses = collections.defaultdict(list)

        def get_shard(index: int, count: int) -> tuple[Experience, jax.Array, jax.Array]:
            shard = take(experience, jnp.s_[index::count]) if split_batch else experience
            x = self._concatenate_inputs(shard.inputs, shard.action, shard.features)
            return shard, x, jnp.concatenate([x, self.get_state(shard.next_inputs)], axis=-1)

        def add_loss(name: str, errors: jax.Array, shard: Experience) -> None:
            losses[name].append(compute_weighted_mean(errors, shard.weight))

        for index in range(len(self.dynamics)):
            shard, x, transition = get_shard(index, len(self.dynamics))
            step, reward, logit, extra_duration, log_deviation, mask = self._run_dynamics(index, x)
            errors = (step - delta.standardize(self.get_delta(shard))) ** 2
            if self.is_generative:
                add_loss("likelihood", compute_beta_nll(errors, log_deviation).mean(axis=-1), shard)
                errors = jax.lax.stop_gradient(errors)
            if mask.shape[1] and shard.next_action_mask is not None:
                mask_errors = ((mask - shard.next_action_mask) ** 2).mean(axis=-1)
                add_loss("mask", mask_errors * ~shard.terminated, shard)
            add_loss("dynamics", errors.mean(axis=-1), shard)
            add_loss("duration", optax.huber_loss(1 + extra_duration, shard.duration), shard)
            if self.rewards:
                logit = self.terminations[index](transition)[:, 0]
            else:
                add_loss("reward", (reward - self.reward_gain * shard.reward) ** 2, shard)
            labels = shard.terminated.astype(logit.dtype)
            cross_entropy = optax.sigmoid_binary_cross_entropy(logit + _TERMINATION_PRIOR, labels)
            add_loss("termination", cross_entropy, shard)
        for index, network in enumerate(self.rewards):
            shard, _, transition = get_shard(index, len(self.rewards))
            errors = network(transition)[:, 0] - self.reward_gain * shard.reward
            add_loss("reward", errors**2, shard)
        return {name: jnp.stack(values).mean() for name, values in losses.items()}


def compute_beta_nll(squared_error: jax.Array, log_deviation: jax.Array) -> jax.Array:
    """Return σ·(e² / 2σ² + log σ), with the factor σ held constant (Seitzer et al. 2022, β = ½)."""
    likelihood = squared_error * jnp.exp(-2 * log_deviation) / 2 + log_deviation
    return jax.lax.stop_gradient(jnp.exp(log_deviation)) * likelihood
