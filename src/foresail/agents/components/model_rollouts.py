"""Training data from the world model: the policy's own continuations of real time steps.

The result is ordinary replay windows, so every agent with replay learns from it unchanged. A
transition's weight is exp(−e / κ), where e is the squared error that the rollout has accumulated
by the end of it. That is the predicted variance which is not noise, plus the ensemble's
disagreement, calibrated on fresh data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foresail.agents.components.model_training import Calibration, ModelState
from foresail.agents.components.settings import ModelSettings, unwrap
from foresail.backend.runtime import select, take
from foresail.core.leaves import Leaf
from foresail.core.timestep import Batch, Metrics, TimeStep
from foresail.data.priorities import sample_proportionally
from foresail.data.replay import select_windows
from foresail.models.network import PolicyState, encode_action
from foresail.networks.normalizer import Normalizer
from foresail.ops.one_hot import get_choice_mask, split_into_blocks

_ERROR_SCALE = 0.5  # κ, in units of the variance of s′ − s.
# An untrained model explains everything as noise, and all members agree.
_MATURE_UPDATE_COUNT = 500

type Act = Callable[[PolicyState, jax.Array, TimeStep, jax.Array], tuple]


class _Carry(NamedTuple):
    timestep: TimeStep
    policy_memory: jax.Array
    model_memory: jax.Array
    error: jax.Array


def compute_trust(calibration: Calibration, error: jax.Array) -> jax.Array:
    """Return the weight, from 0 to 1, of a prediction with the accumulated squared `error`."""
    maturity = jnp.minimum(calibration.update_count / _MATURE_UPDATE_COUNT, 1)
    return maturity * jnp.exp(-error / _ERROR_SCALE)


def extend_block(
    settings: ModelSettings,
    act: Act,
    policy: PolicyState,
    model: ModelState,
    reward_scale: jax.Array,
    block: Batch,
    key: jax.Array,
) -> tuple[Batch, Metrics]:
    """Return `block` with as many predicted windows after the real ones of each batch."""
    window_length, count = block.valid.shape
    rollout_key, choice_key = jax.random.split(key)
    reward_bounds = block.timestep.reward[1:].min(), block.timestep.reward[1:].max()
    roll_out = _Rollouts(act, policy, model, reward_scale, reward_bounds)
    if settings.memory != "none":
        predicted = roll_out(block, window_length, rollout_key)
        metrics = {"model_horizon": predicted.weight.sum(axis=0).mean()}
    else:
        horizon = unwrap(settings.horizon)
        starts = select_windows(block, jnp.s_[: -(-count // horizon)])
        rollouts = roll_out(starts, horizon + window_length - 1, rollout_key)
        metrics = {"model_horizon": rollouts.weight[:horizon].sum(axis=0).mean()}
        predicted = _sample_windows(rollouts, window_length, count, choice_key)
    metrics["model_usage"] = predicted.weight.sum() / (predicted.weight + block.weight).sum()
    batch_count = count // unwrap(settings.batch_size)

    def interleave(real: jax.Array, new: jax.Array) -> jax.Array:
        axis = min(real.ndim - 1, 1)
        shape = (*real.shape[:axis], batch_count, count // batch_count, *real.shape[axis + 1 :])
        joined = jnp.concatenate([real.reshape(shape), new.reshape(shape)], axis + 1)
        return jax.lax.collapse(joined, axis, axis + 2)

    return jax.tree.map(interleave, block, predicted), metrics


def _sample_windows(rollouts: Batch, length: int, count: int, key: jax.Array) -> Batch:
    """Sample in proportion to the weights, so that little work goes into doubtful windows."""
    weights = rollouts.weight[: len(rollouts.weight) - length + 1]
    index = sample_proportionally(weights.ravel(), jax.random.uniform(key, (count,), jnp.float32))
    start, column = divmod(index, weights.shape[1])
    rows = (start + jnp.arange(length + 1)[:, None], column)
    timestep = take(rollouts.timestep, rows)
    action, valid = take((rollouts.action, rollouts.valid), (rows[0][:-1], column))
    return _make_windows(timestep, action, valid, valid * weights[0].mean(), rollouts)


def _make_windows(
    timestep: TimeStep, action: jax.Array, valid: jax.Array, weight: jax.Array, real: Batch
) -> Batch:
    return Batch(
        timestep, action, valid, weight, valid.sum(0), action[..., :0], {}, real.step, real.progress
    )


class _Rollouts(NamedTuple):
    act: Act
    policy: PolicyState
    model: ModelState
    reward_scale: jax.Array
    reward_bounds: tuple[jax.Array, jax.Array]

    def __call__(self, real: Batch, length: int, key: jax.Array) -> Batch:
        """Replay each window's burn-in, and then continue it for up to `length` steps in all."""
        count, offsets = len(real.length), jnp.arange(length)
        is_real = offsets[:, None] < (real.weight > 0).argmax(axis=0)
        known = take(
            (real.action, take(real.timestep, jnp.s_[1:])),
            jnp.minimum(offsets, len(real.action) - 1),
        )
        widths = (self.policy.network.trunk.memory_width, self.model.network.memory_width)
        start = take(real.timestep, 0)
        policy_memory, model_memory = (jnp.zeros((count, x), jnp.float32) for x in widths)
        carry = _Carry(start, policy_memory, model_memory, jnp.zeros(count, jnp.float32))
        steps = (*known, is_real, jax.random.split(key, length))
        _, (action, arrivals, error) = jax.lax.scan(self._step, carry, steps)
        timestep = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), start, arrivals)
        valid = (jnp.cumsum(timestep.last[:-1], axis=0) == 0) & real.valid[0]
        weight = (valid & ~is_real) * compute_trust(unwrap(self.model.calibration), error)
        return _make_windows(timestep, action, valid, weight, real)

    def _step(self, carry: _Carry, inputs: tuple) -> tuple[_Carry, tuple]:
        real_action, real_arrival, is_real, key = inputs
        action_key, model_key = jax.random.split(key)
        action, policy_memory, _ = self.act(
            self.policy, carry.policy_memory, carry.timestep, action_key
        )
        action = select(is_real, real_action, action)
        if policy_memory.shape[1]:  # It ends with the previous action.
            encoded = encode_action(action, self.policy.network.trunk.actions)
            policy_memory = policy_memory.at[:, -encoded.shape[1] :].set(encoded)
        arrival, model_memory, error = self._predict(carry, action, model_key)
        arrival, error = select(is_real, real_arrival, arrival), (carry.error + error) * ~is_real
        return _Carry(arrival, policy_memory, model_memory, error), (action, arrival, error)

    def _predict(
        self, carry: _Carry, action: jax.Array, key: jax.Array
    ) -> tuple[TimeStep, jax.Array, jax.Array]:
        """Sample the next time step from a random member; also return the memory and the error."""
        network, normalizer, current = self.model.network, self.policy.normalizer, carry.timestep
        inputs = normalizer(current.observation)
        noise_key, choice_key, category_key = jax.random.split(key, 3)
        features, memory = network.step_memory(inputs, action, carry.model_memory)
        noise = jax.random.normal(noise_key, (len(action), network.width), jnp.float32)
        sample = network.sample(self.model.delta, inputs, action, features, noise)
        members = [member._replace(rewards=member.rewards[0]) for member in sample.members]
        member_sample, end_sample = jax.random.uniform(choice_key, (2, len(action)), jnp.float32)
        chosen = members[0]
        for index, member in enumerate(members[1:], start=1):
            chosen = select(member_sample * len(members) >= index, member, chosen)
        observation = {
            leaf.name: current.observation[leaf.name]
            if leaf.is_fixed
            else _decode_leaf(
                normalizer, leaf, chosen.inputs[leaf.name], jax.random.fold_in(category_key, i)
            )
            for i, leaf in enumerate(normalizer.leaves)
        }
        arrival = current._replace(
            observation=observation,
            action_mask=unwrap(chosen.action_mask) > 0.5,
            reward=jnp.clip(chosen.rewards * self.reward_scale, *self.reward_bounds),
            duration=chosen.duration,
            first=jnp.zeros_like(current.first),
            terminated=end_sample < chosen.termination,
            truncated=jnp.zeros_like(current.truncated),
        )
        error = sample.misfit + unwrap(self.model.calibration).factor * sample.disagreement
        return arrival, memory, error


def _decode_leaf(
    normalizer: Normalizer, leaf: Leaf, values: jax.Array, key: jax.Array
) -> jax.Array:
    """Return a raw observation, inside the range that the real ones have covered."""
    if leaf.kind == "continuous":
        low, high = unwrap(normalizer.get_range(leaf)).reshape(2, *leaf.shape)
        return jnp.clip(normalizer.restore(leaf, values), low, high)
    # The regression of a one-hot vector estimates probabilities.
    probabilities = split_into_blocks(values, leaf.choices) * get_choice_mask(leaf.choices)
    logits = jnp.log(
        jnp.where(probabilities > 0.02, probabilities, 1e-20 * get_choice_mask(leaf.choices))
    )
    choices = jax.random.categorical(key, logits).astype(jnp.int32) + leaf.bounds[0].astype(
        np.int32
    )
    return choices.reshape(-1, *leaf.shape)
