"""A circular buffer of time steps for each environment, on the device.

Each time step is a row with an absolute number, and row i is in slot i mod capacity. Row
`written` is the newest observation, whose action is not known yet.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.runtime import count_bytes, require_memory, select, take
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Array, Batch, TimeStep
from foresail.data.hindsight import Goal
from foresail.data.priorities import sample_proportionally
from foresail.data.replay_plan import ReplayPlan

_BALANCED_SIZE = 2000


@stored_as("timestep action episode_start priority")
class Rows(NamedTuple):
    """[capacity, environments, ...]"""

    timestep: TimeStep
    action: jax.Array
    episode_start: jax.Array
    priority: jax.Array | None


@stored_as("rows written top_priority dataset")
class Storage(NamedTuple):
    rows: Rows
    written: jax.Array
    top_priority: jax.Array
    dataset: Storage | None = None
    """Logged time steps, as one environment's. They never change."""


class Sample(NamedTuple):
    batch: Batch
    slot: jax.Array
    """[B]: the index of each window's priority in the flattened rows."""
    goal: Goal
    """[B, ...]: the goal that hindsight proposes for each window."""
    is_relabelled: jax.Array
    """[B]: whether to use it."""


@dataclasses.dataclass(frozen=True)
class Replay:
    """Pure functions over a `Storage`."""

    plan: ReplayPlan
    spec: Spec
    rollout_length: int

    @property
    def margin(self) -> int:
        """Slots that cannot start a window: a rollout's padding may have overwritten them."""
        return self.rollout_length + 1 + self.spec.stack

    @property
    def capacity(self) -> int:
        """Slots per environment. A short run cannot fill more than two for each step."""
        rows = min(self.plan.size, 2 * self.spec.steps + 64 * self.spec.num_envs)
        return -(-rows // self.spec.num_envs) + self.margin

    def init(self, example: TimeStep) -> Storage:
        """Return empty storage for time steps like `example`, one row per environment."""
        count = self.spec.num_envs
        row = Rows(
            take(self._select_newest_frames(take(example, None)), 0),
            jnp.zeros((count, self.spec.actions.size), jnp.float32),
            jnp.zeros(count, jnp.int32),
            jnp.zeros(count, jnp.float32) if self.plan.prioritization else None,
        )
        rows = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype), row)
        return Storage(rows, jnp.zeros(count, jnp.int32), jnp.ones((), jnp.float32))

    def get_storage_shapes(self, example: TimeStep) -> Storage:
        """Return the shapes of `init(example)`. Raise `UsageError` if they exceed free memory."""
        shapes = jax.eval_shape(self.init, example)
        if size := self.spec.dataset_size:
            rows = jax.tree.map(lambda x: x.update(shape=(size, 1, *x.shape[2:])), shapes.rows)
            written = shapes.written.update(shape=(1,))
            shapes = shapes._replace(dataset=Storage(rows, written, shapes.top_priority))
        description = f"A replay buffer of {self.plan.size:,} time steps"
        require_memory(count_bytes(shapes), description, "Lower replay_size.")
        return shapes

    def drop_unused_slots(self, storage: Storage) -> Storage:
        """Return NumPy views of the slots that a checkpoint needs."""
        storage = jax.tree.map(np.asarray, storage)
        slot_count = storage.written.max() + self.margin
        return storage._replace(rows=take(storage.rows, np.s_[:slot_count]))

    def restore(self, stored: Storage, continuous: bool) -> Storage:
        """Invert `drop_unused_slots`. Unless `continuous`, truncate the open episodes."""
        # A longer run gets a larger buffer, unless this one has wrapped around.
        slot_count = len(stored.rows.action)
        has_wrapped = stored.written.max() + self.margin > slot_count
        padding = [(0, 0 if has_wrapped else max(self.capacity - slot_count, 0))]

        def pad_storage(storage: Storage) -> Storage:
            rows = jax.tree.map(
                lambda x: jnp.pad(x, padding + [(0, 0)] * (x.ndim - 1)), storage.rows
            )
            storage = storage._replace(rows=rows)
            return storage if continuous else self.end_episodes(storage)

        return jax.jit(pad_storage)(stored)

    def _select_newest_frames(self, timestep: TimeStep) -> TimeStep:
        if not self.spec.stack:
            return timestep
        return timestep._replace(observation=take(timestep.observation, jnp.s_[:, :, -1]))

    def add(self, storage: Storage, rollout: Batch) -> Storage:
        capacity, env_index = len(storage.rows.action), jnp.arange(self.spec.num_envs)
        numbers = storage.written + jnp.arange(len(rollout.action) + 1, dtype=jnp.int32)[:, None]
        open_start = storage.rows.episode_start[storage.written % capacity, env_index]
        priority = jnp.pad(rollout.weight * storage.top_priority, [(0, 1), (0, 0)])
        new = Rows(
            self._select_newest_frames(rollout.timestep),
            jnp.pad(rollout.action, [(0, 1), (0, 0), (0, 0)]),
            jax.lax.cummax(jnp.where(rollout.timestep.first, numbers, open_start)),
            priority if self.plan.prioritization else None,
        )
        rows = jax.tree.map(
            lambda old, new: old.at[numbers % capacity, env_index].set(new), storage.rows, new
        )
        written = storage.written + rollout.length.astype(jnp.int32)
        return storage._replace(rows=rows, written=written)

    def end_episodes(self, storage: Storage) -> Storage:
        """Truncate the open episodes, because their environments are about to be reset."""
        rows = storage.rows
        newest = (storage.written % len(rows.action), jnp.arange(self.spec.num_envs))
        truncated = jnp.asarray(rows.timestep.truncated).at[newest].set(True)
        timestep = rows.timestep._replace(truncated=truncated)
        written = storage.written + (storage.written > 0)
        return storage._replace(rows=rows._replace(timestep=timestep), written=written)

    def sample(self, storage: Storage, batch_count: int, progress: Array, key: jax.Array) -> Sample:
        """Sample concatenated batches. Windows stop at episode ends and at the newest row.

        A dataset gives all windows at first, and half once replay has enough of its own (RLPD,
        Ball et al. 2023).
        """
        sample = self._sample_windows(storage, batch_count, progress, key)
        if storage.dataset is None:
            return sample
        dataset_key, choice_key = jax.random.split(jax.random.fold_in(key, 2))
        plan, spec = (
            dataclasses.replace(self.plan, recency=0),
            dataclasses.replace(self.spec, num_envs=1),
        )
        logged = Replay(plan, spec, 0)._sample_windows(
            storage.dataset, batch_count, progress, dataset_key
        )
        fraction = jnp.minimum(storage.written.sum() / _BALANCED_SIZE, 1) / 2
        is_new = jax.random.uniform(choice_key, sample.slot.shape, jnp.float32) < fraction

        def mix_windows(new: jax.Array, old: jax.Array) -> jax.Array:
            return select(is_new if new.ndim == 1 else is_new[None], new, old)

        return sample._replace(batch=jax.tree.map(mix_windows, sample.batch, logged.batch))

    def _sample_windows(
        self, storage: Storage, batch_count: int, progress: Array, key: jax.Array
    ) -> Sample:
        plan, rows, count = self.plan, storage.rows, batch_count * self.plan.batch_size
        capacity, env_count = rows.episode_start.shape
        uniform = jax.random.uniform(key, (5, count), jnp.float32)
        importance = motion_weight = jnp.ones(count, jnp.float32)
        if rows.priority is not None:
            slot = sample_proportionally(rows.priority.ravel(), uniform[0])
            row_slot, env_index = divmod(slot, env_count)
            ratio = rows.priority.ravel()[slot].reshape(batch_count, -1) + 1e-30
            exponent = 0.4 + 0.6 * progress
            importance = ((ratio.min(axis=1, keepdims=True) / ratio) ** exponent).ravel()
            start = storage.written[env_index] - (storage.written[env_index] - row_slot) % capacity
        elif plan.hindsight_focus:
            env_index, start, motion_weight = self._sample_by_goal_motion(
                storage, count, jax.random.fold_in(key, 1)
            )
        else:
            env_index, start = self._sample_rows(storage, uniform)
        oldest, newest = self._get_row_range(storage, env_index)
        slot = start % capacity * env_count + env_index

        episode_start = rows.episode_start[start % capacity, env_index]
        earliest = jnp.maximum(episode_start, oldest)
        burn_in, span = jnp.zeros_like(start), plan.window
        if plan.sequences or plan.hindsight:
            end = _find_episode_end(rows.episode_start, env_index, start, newest)
        if plan.sequences:
            # Place the window at random around the sampled row, but inside its episode.
            span = plan.window - plan.burn_in
            start = _scale_to_range(start - span + 1, start, uniform[2])
            start = jnp.maximum(jnp.minimum(start, end - span), earliest)
            burn_in = jnp.minimum(start - earliest, plan.burn_in)
            start -= burn_in

        offsets = jnp.arange(plan.window + 1)[:, None]
        numbers = start + offsets
        timestep, action = take((rows.timestep, rows.action), (numbers % capacity, env_index))
        if self.spec.stack:
            frames = self._stack_frames(rows, numbers, env_index, episode_start)
            timestep = timestep._replace(observation=frames)
        stops = timestep.last[:-1] | (numbers[:-1] >= newest) | (start < oldest)
        valid = offsets[:-1] < jnp.where(stops, offsets[:-1], plan.window).min(axis=0)
        is_trained = valid & (offsets[:-1] >= burn_in) & (offsets[:-1] < burn_in + span)
        weight = is_trained.astype(jnp.float32) * importance
        memory = jnp.zeros((plan.window, count, 0), jnp.float32)
        batch = Batch(timestep, action[:-1], valid, weight, valid.sum(0), memory, {}, None, None)  # type: ignore[arg-type, unused-ignore]
        if not plan.hindsight:
            return Sample(batch, slot, {}, jnp.zeros(0, bool))

        lowest = {"future": start + burn_in + 1, "final": end, "episode": earliest}[plan.hindsight]
        source = _scale_to_range(lowest, end, uniform[3])
        goal = self._get_achieved_goals(rows, source, env_index)
        is_relabelled = uniform[4] < plan.hindsight_share * motion_weight
        if self.spec.action_repeat > 1:
            # A stored reward is a sum that no other goal's can match, so all are computed anew.
            own_goal: Goal = {name: timestep.observation[name][0] for name in goal}
            goal, is_relabelled = select(is_relabelled, goal, own_goal), jnp.ones(count, bool)
        return Sample(batch, slot, goal, is_relabelled)

    def _get_achieved_goals(self, rows: Rows, numbers: jax.Array, env_index: jax.Array) -> Goal:
        index, observation = (numbers % len(rows.action), env_index), rows.timestep.observation
        return {desired.name: observation[x.name][index] for x, desired in self.spec.goal_pairs}

    def _get_row_range(self, storage: Storage, env_index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the oldest row that can start a window, and the newest row."""
        newest = storage.written[env_index]
        return jnp.maximum(newest - len(storage.rows.action) + self.margin, 0), newest

    def _sample_rows(self, storage: Storage, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
        env_index = _scale_to_range(0, self.spec.num_envs - 1, uniform[0])
        oldest, newest = self._get_row_range(storage, env_index)
        position = uniform[1] ** (1 / (1 + self.plan.recency))
        return env_index, _scale_to_range(oldest, newest - 1, position)

    def _sample_by_goal_motion(
        self, storage: Storage, count: int, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Sample rows, weighted by how far the achieved goal moves after them, and their weights.

        If it does not move, every relabelled goal is reached from the start, which only teaches
        the policy to avoid contact.
        """
        rows, uniform = storage.rows, jax.random.uniform(key, (3, count), jnp.float32)
        env_index, row = self._sample_rows(storage, uniform)
        end = _find_episode_end(rows.episode_start, env_index, row, storage.written[env_index])
        parts = self._get_achieved_goals(rows, jnp.stack([row, end]), env_index).values()
        goals = jnp.concatenate([x.reshape(2, count, -1) for x in parts], -1, jnp.float32)
        distance = jnp.linalg.norm(goals[1] - goals[0], axis=-1)
        typical = (distance.sum() / (jnp.sqrt(distance).sum() + 1e-15)) ** 2  # Ignores zeros.
        idle = 1 - jnp.minimum(4 * distance / (typical + 1e-30), 1)
        weights = 1 - self.plan.hindsight_focus * idle
        return take((env_index, row, weights), sample_proportionally(weights, uniform[2]))

    def _stack_frames(
        self, rows: Rows, numbers: jax.Array, env_index: jax.Array, episode_start: jax.Array
    ) -> dict[str, jax.Array]:
        ((name, frames),) = rows.timestep.observation.items()
        history = numbers[..., None] + jnp.arange(1 - self.spec.stack, 1)
        inside = history >= episode_start[:, None]
        inside = inside.reshape(*history.shape, *[1] * (frames.ndim - 2))
        return {name: jnp.where(inside, frames[history % len(frames), env_index[:, None]], 0)}

    def prioritize(self, storage: Storage, slot: jax.Array, error: jax.Array) -> Storage:
        """Set p = (error + ε)^α (Schaul et al. 2016). An error of NaN leaves its row unchanged."""
        assert storage.rows.priority is not None
        flat = storage.rows.priority.ravel()
        priority = (error + 1e-3) ** self.plan.prioritization
        flat = flat.at[jnp.where(jnp.isnan(error), len(flat), slot)].set(priority, mode="drop")
        rows = storage.rows._replace(priority=flat.reshape(storage.rows.priority.shape))
        top = jnp.fmax(0.999 * storage.top_priority, jnp.nanmax(priority))
        return storage._replace(rows=rows, top_priority=top)


def _scale_to_range(low: jax.Array | int, high: jax.Array | int, uniform: jax.Array) -> jax.Array:
    return jnp.minimum(low + (uniform * (high - low + 1)).astype(jnp.int32), high)


def _find_episode_end(
    episode_start: jax.Array, env_index: jax.Array, row: jax.Array, newest: jax.Array
) -> jax.Array:
    """Return the last stored row of each `row`'s episode, by binary search."""
    capacity = len(episode_start)
    episode, bit_count = episode_start[row % capacity, env_index], capacity.bit_length()

    def advance(i: jax.Array, row: jax.Array) -> jax.Array:
        candidate = row + (1 << (bit_count - 1 - i))
        same = (candidate <= newest) & (episode_start[candidate % capacity, env_index] == episode)
        return jnp.where(same, candidate, row)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(bit_count), advance, row)


def select_windows(batch: Batch, index: slice) -> Batch:
    return jax.tree.map(lambda x: x[:, index] if x.ndim > 1 else x[index] if x.ndim else x, batch)


def get_batch(block: Batch, index: jax.Array, size: int) -> Batch:
    """Return batch `index` of those that `Replay.sample` concatenated."""

    def slice_array(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=min(array.ndim - 1, 1))

    return jax.tree.map(slice_array, block)
