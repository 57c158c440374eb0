"""The pure functions that a learner compiles.

They hold no arrays and no reference to the learner, so neither JAX's caches nor a reference cycle
can keep a replay buffer alive.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from foresail.agents import Agent
from foresail.backend.precision import allow_bfloat16
from foresail.backend.runtime import FlatPyTree, require_memory, split_key, take, wrap_key_data
from foresail.backend.sharding import replicate_arrays, shard_arrays
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.timestep import Array, Batch, Metrics, make_rollout
from foresail.data.hindsight import GoalReward, relabel
from foresail.data.replay import Replay, Sample, Storage, get_batch
from foresail.training.packed_metrics import PackedMetrics, append_checksum, pack_metrics
from foresail.training.state_layout import StateLayout

_BLOCK_BYTES = 8 * 2**20  # A block of batches stays in the CPU cache.
_MAX_BLOCK_SIZE = 64
_OBSERVED_BYTES = 2**16

Update = Callable[[Any, Batch, jax.Array], tuple[Any, Metrics]]


class RoundResult(NamedTuple):
    """The result of the compiled call that consumes one rollout."""

    state: FlatPyTree
    storage: Storage | None
    key_data: jax.Array
    acting_policy: FlatPyTree | None
    """A copy that stays valid while the next updates run on the donated state."""
    metrics: tuple[PackedMetrics, ...]
    reward_mismatch: Array | None = None
    """The result of `GoalReward.find_mismatch`."""


class RolloutSteps(NamedTuple):
    """On-policy learning: one update for each rollout."""

    update: Update

    def run_round(
        self, state: FlatPyTree, storage: None, key_data: jax.Array, rollout: Batch, count: object
    ) -> RoundResult:
        key_data, key = split_key(key_data)
        updated, metrics = self.update(state.tree, rollout.subtract_costs(rollout.cost_weight), key)
        packed = append_checksum(pack_metrics(metrics), updated.policy)
        return RoundResult(_flatten_like(updated, state), None, key_data, None, (packed,))


class ReplaySteps:
    """Off-policy learning: store a rollout, sample a block of batches, update on each batch."""

    def __init__(
        self,
        agent: Agent,
        spec: Spec,
        layout: StateLayout,
        update: Update,
        goal_reward: GoalReward | None = None,
        extends_blocks: bool = True,
    ) -> None:
        """`update` is `agent.update` or a part of it. `goal_reward` must be traceable."""
        plan = agent.replay_plan(spec)
        assert plan is not None and agent.rollout_length is not None
        self.replay = Replay(plan, spec, agent.rollout_length)
        self._observe, self._update = agent.observe, update
        self._extend_block = agent.extend_block if extends_blocks else None
        self._layout, self._goal_reward = layout, goal_reward
        batch_bytes = spec.observation_bytes * plan.batch_size * (plan.window + 1)
        require_memory(batch_bytes, "A batch", "Lower batch_size, window or burn_in.")
        size_limit = max(min(_BLOCK_BYTES // batch_bytes, _MAX_BLOCK_SIZE), 1)
        round_updates = math.ceil(agent.rollout_length * spec.num_envs * plan.updates_per_step)
        self.block_size = math.ceil(round_updates / math.ceil(round_updates / size_limit))

    def store_rollout(
        self,
        state: FlatPyTree,
        storage: Storage,
        key_data: jax.Array,
        rollout: Batch,
        count: object,
    ) -> RoundResult:
        """A round without updates, for a learner that runs each block from Python."""
        observed, metrics = self._observe(state.tree, rollout)
        state = _flatten_like(observed, state)
        storage = replicate_arrays(self.replay.add(storage, rollout))
        packed = append_checksum(pack_metrics(metrics), observed.policy)
        mismatch = self._goal_reward.find_mismatch(rollout) if self._goal_reward else None
        return RoundResult(state, storage, key_data, self._copy_policy(state), (packed,), mismatch)

    def observe_dataset(self, state: FlatPyTree, dataset: Storage) -> FlatPyTree:
        """Update the agent's statistics from all of `dataset`, in rollouts that fit the cache."""
        size = len(dataset.rows.action)
        length = min(max(_OBSERVED_BYTES // self.replay.spec.observation_bytes, 1), size - 1)

        def observe_chunk(index: jax.Array, state: FlatPyTree) -> FlatPyTree:
            indices = jnp.minimum(index * length + jnp.arange(length + 1), size - 1)
            timestep, action = take((dataset.rows.timestep, dataset.rows.action), indices)
            lengths = (indices[-1] - indices[0])[None]
            rollout = make_rollout(timestep, action[:-1], action[:-1, :, :0], {}, lengths)
            return _flatten_like(self._observe(state.tree, rollout.at_step(0, 0))[0], state)

        return jax.lax.fori_loop(0, math.ceil((size - 1) / length), observe_chunk, state)

    def run_round(
        self,
        state: FlatPyTree,
        storage: Storage,
        key_data: jax.Array,
        rollout: Batch,
        count: jax.Array,
    ) -> RoundResult:
        """Store `rollout` and make `count` updates."""
        stored = self.store_rollout(state, storage, key_data, rollout, count)

        def run_block(index: jax.Array, carry: tuple) -> tuple[tuple, PackedMetrics]:
            state, storage, key_data = carry
            sample, key_data = self.sample_block(storage, key_data, rollout.progress)
            update_count = jnp.minimum(count - index * self.block_size, self.block_size)
            block = sample.batch.subtract_costs(rollout.cost_weight)
            state, key_data, errors, metrics = self.update_on_block(
                state, key_data, block, update_count, rollout.step, rollout.progress
            )
            if errors is not None:
                storage = self.replay.prioritize(storage, sample.slot, errors)
            return (state, storage, key_data), metrics

        block_count = -(-count // self.block_size)
        (state, storage, key_data), metrics = _loop_with_metrics(run_block, block_count, stored[:3])
        policy, all_metrics = self._copy_policy(state), (*stored.metrics, metrics)
        return RoundResult(state, storage, key_data, policy, all_metrics, stored.reward_mismatch)

    def sample_block(
        self, storage: Storage, key_data: jax.Array, progress: Array
    ) -> tuple[Sample, jax.Array]:
        key_data, key = split_key(key_data)
        sample = self.replay.sample(storage, self.block_size, progress, key)
        if self._goal_reward is not None:
            batch = relabel(sample.batch, sample.goal, sample.is_relabelled, self._goal_reward)
            sample = sample._replace(batch=batch)
        return sample, key_data

    def update_on_block(
        self,
        state: FlatPyTree,
        key_data: jax.Array,
        block: Batch,
        count: jax.Array,
        step: jax.Array,
        progress: jax.Array,
    ) -> tuple[FlatPyTree, jax.Array, jax.Array | None, PackedMetrics]:
        """Update on the first `count` batches. With prioritization, return their errors too."""
        key_data, key = split_key(key_data)
        keys, plan = jax.random.key_data(jax.random.split(key, self.block_size)), self.replay.plan
        block_metrics: Metrics = {}
        if self._extend_block is not None:
            block, block_metrics = self._extend_block(state.tree, block, jax.random.fold_in(key, 1))
        batch_size = len(block.length) // self.block_size

        def update_on_batch(index: jax.Array, carry: tuple) -> tuple[tuple, PackedMetrics]:
            state, errors = carry
            batch = shard_arrays(get_batch(block, index, batch_size), axis=1)
            batch = batch._replace(step=step, progress=progress)
            with allow_bfloat16():
                updated, metrics = self._update(state.tree, batch, wrap_key_data(keys[index]))
            error = metrics.pop("priority", None)
            if errors is not None and error is not None:
                errors = errors.at[index].set(error.astype(errors.dtype))
            return (_flatten_like(updated, state), errors), pack_metrics(metrics | block_metrics)

        shape = (self.block_size, plan.batch_size)
        errors = jnp.full(shape, jnp.nan, jnp.float32) if plan.prioritization else None
        (state, errors), metrics = _loop_with_metrics(update_on_batch, count, (state, errors))
        errors = None if errors is None else errors.ravel()
        return state, key_data, errors, append_checksum(metrics, state.tree.policy)

    def _copy_policy(self, state: FlatPyTree) -> FlatPyTree:
        return jax.tree.map(jnp.copy, self._layout.select_policy(state))


def _loop_with_metrics(
    function: Callable[[jax.Array, tuple], tuple[tuple, PackedMetrics]],
    count: jax.Array,
    carry: tuple,
) -> tuple[tuple, PackedMetrics]:
    """Apply `function(index, carry)` `count` times, and sum the metrics that it returns."""
    traced = jax.jit(function)  # Traced once, for the names of the metrics and for the loop.

    def accumulate(index: jax.Array, loop_state: tuple) -> tuple:
        carry, metrics = traced(index, loop_state[0])
        return carry, jax.tree.map(jnp.add, loop_state[1], metrics)

    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(count, carry)[1])
    return jax.lax.fori_loop(jnp.int32(0), count, accumulate, (carry, zeros))


def _flatten_like(state: object, previous: FlatPyTree) -> FlatPyTree:
    """Flatten `state`, with the dtypes of `previous`."""
    leaves, structure = jax.tree.flatten(state)
    if structure != previous.structure:
        raise UsageError("The agent's update changed the structure of its state.")
    leaves = [jnp.asarray(x).astype(y.dtype) for x, y in zip(leaves, previous.leaves, strict=True)]
    return FlatPyTree(replicate_arrays(leaves), previous.structure)
