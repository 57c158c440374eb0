"""The learner: it owns an agent's state and replay buffer, and updates them from each rollout."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from foresail.agents import Agent
from foresail.backend.compilation import Compiled
from foresail.backend.runtime import FlatPyTree, make_key_data, take
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, TimeStep
from foresail.data.hindsight import GoalReward, relabel, require_matching_rewards
from foresail.data.replay import Replay, Storage
from foresail.runs.array_files import TreeFile
from foresail.training.packed_metrics import MetricAverages, PackedMetrics
from foresail.training.state_layout import StateLayout
from foresail.training.update_steps import ReplaySteps, RolloutSteps, RoundResult, Update
from foresail.training.warm_start import WarmStart, transfer_state

RolloutCollector = Callable[[FlatPyTree], None]
"""Receives a copy of the policy. It must not raise."""


class ModelUpdater(Protocol):
    """Updates `state.model` in another process, on the blocks that the learner samples."""

    local_update: Update
    """The part of the agent's update that remains for the learner."""

    def prepare(self, *arguments: object) -> None:
        """Start compiling for these arguments of `ReplaySteps.update_on_block`."""

    def submit(self, *arguments: object) -> None:
        """Start an update, from the arguments of `ReplaySteps.update_on_block`."""

    def receive(self) -> tuple[dict[int, jax.Array], PackedMetrics]:
        """Wait for the model's new leaves, by their index in the flat state."""


class Learner:
    """One compiled call consumes a rollout and normally makes all updates that are due.

    Where Python must handle each block of batches, for a NumPy `goal_reward` or a `model_updater`,
    that call only stores the rollout, and `learn` runs the blocks.
    """

    def __init__(
        self,
        agent: Agent,
        spec: Spec,
        seed: int,
        goal_reward: GoalReward | None = None,
        model_updater: ModelUpdater | None = None,
        controller_updates: int = 0,
    ) -> None:
        """`controller_updates` are made when the warm-up ends, on a controller's steps."""
        self._spec, self._controller_updates = spec, controller_updates
        self._update_offset = 0  # From offline updates, and from settings that changed.
        self.layout, self.averages, self.updates = StateLayout(agent, spec), MetricAverages(), 0
        self.memory_width = self.layout.memory_width
        self.replay: Replay | None = None
        self.storage: Storage | None = None
        self._state = self.layout.shapes  # Until `start` or `restore`.
        self._key_data: jax.Array | np.ndarray = make_key_data(seed)
        self._acting_policy: FlatPyTree | None = None
        self._example_rollout: Batch | None = None
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        is_traceable = goal_reward is None or goal_reward.is_traceable
        self._host_goal_reward = None if is_traceable else goal_reward
        self._compares_rewards = spec.action_repeat == 1  # Otherwise a real reward is a sum.
        self._model_updater = model_updater
        self._is_staged = not is_traceable or model_updater is not None
        if agent.replay_plan(spec) is None:
            self._run_round = Compiled(RolloutSteps(agent.update).run_round, donate_argnums=0)
            return
        update = model_updater.local_update if model_updater else agent.update
        steps = ReplaySteps(agent, spec, self.layout, update, goal_reward if is_traceable else None)
        self.replay, self._block_size = steps.replay, steps.block_size
        run_round = steps.store_rollout if self._is_staged else steps.run_round
        self._run_round = Compiled(run_round, donate_argnums=(0, 1))
        self._observe_dataset = Compiled(steps.observe_dataset, donate_argnums=0)
        self._sample_block = Compiled(steps.sample_block)
        self._update_on_block = Compiled(steps.update_on_block, donate_argnums=0)
        self._prioritize = Compiled(steps.replay.prioritize, donate_argnums=0)

    def prepare_start(self) -> None:
        """Start compiling `start`."""
        self.layout.init.prepare(self._key_data)

    def prepare(self, rollout: Batch) -> None:
        """Start compiling every function that `learn` calls, for rollouts like this one."""
        self._example_rollout = rollout
        state, storage, key_data, count = self._state, self.storage, self._key_data, np.int32(0)
        if self.replay is not None and storage is None:
            example = jax.eval_shape(lambda rows: take(rows, 0), rollout.timestep)
            storage = self.replay.get_storage_shapes(example)
        if self._is_staged:
            sample = self._sample_block.shapes(storage, key_data, rollout.progress)[0]
            arguments = (state, key_data, sample.batch, count, rollout.step, rollout.progress)
            if self._model_updater is not None:
                self._model_updater.prepare(*arguments)
            # The update takes longest to compile, so it starts first.
            errors = self._update_on_block.prepare(*arguments)[2]
            self._sample_block.prepare(storage, key_data, rollout.progress)
            if errors is not None:
                self._prioritize.prepare(storage, sample.slot, errors)
        self._run_round.prepare(state, storage, key_data, rollout, count)

    def start(self, example: TimeStep, warm_start: WarmStart | None = None) -> None:
        """Allocate a new state, for time steps like `example`."""
        if self.replay is not None:
            self.replay.get_storage_shapes(example)  # Raises if the buffer exceeds free memory.
            self.storage = jax.jit(self.replay.init)(example)
        self._state = self.layout.init(self._key_data + np.array([1, 0], np.uint32))
        dataset, _, initial_run = warm_start or WarmStart()
        if initial_run is not None:
            self._set_state(transfer_state(self.state, self._spec, initial_run))
        if dataset is not None and self.storage is not None:
            self.storage = self.storage._replace(dataset=jax.tree.map(jax.numpy.array, dataset))
            self._state = self._observe_dataset(self._state, self.storage.dataset)

    def _set_state(self, state: object) -> None:
        self._state = FlatPyTree.of(jax.tree.map(jax.numpy.array, state))

    def restore(self, file: TreeFile, example: TimeStep, continuous: bool) -> None:
        """Load a checkpoint. `continuous` is whether the environments' states are restored too."""
        self._set_state(file.read(self.layout.shapes.tree, "agent"))
        self._key_data, self.updates = file.read(self._key_data, "key"), int(file.notes["updates"])
        if self.replay is not None:
            step = int(file.notes["step"])
            self._update_offset = self.updates - (
                self._count_scheduled_updates(step) if step else 0
            )
            shapes = self.replay.get_storage_shapes(example)
            slot_count = file.shape("replay.rows.action")[0]
            rows = jax.tree.map(lambda x: x.update(shape=(slot_count, *x.shape[1:])), shapes.rows)
            stored = file.read(shapes._replace(rows=rows), "replay")
            self.storage = self.replay.restore(stored, continuous)
            # A buffer that has wrapped around keeps its size, for which nothing is compiled yet.
            if self._example_rollout and len(self.storage.rows.action) != self.replay.capacity:
                self.prepare(self._example_rollout)

    @property
    def saved(self) -> dict[str, object]:
        """The learner's part of a checkpoint."""
        saved = {"agent": self.state, "key": self._key_data}
        if self.replay is not None and self.storage is not None:
            saved["replay"] = self.replay.drop_unused_slots(self.storage)
        return saved

    @property
    def state(self) -> Any:
        """The agent's state. Its arrays are valid only until the next call of `learn`."""
        return self._state.tree

    @property
    def policy(self) -> FlatPyTree:
        return self.layout.select_policy(self._state)

    def _count_scheduled_updates(self, step: int) -> int:
        assert self.replay is not None
        plan = self.replay.plan
        return plan.count_due_updates(step) + self._controller_updates * (step >= plan.warmup_steps)

    def learn(self, rollout: Batch, collect_next_rollout: RolloutCollector | None = None) -> None:
        """With replay, `collect_next_rollout` may run on this thread during the last updates."""
        due = self.updates + 1
        if self.replay is not None:
            due = self._update_offset + self._count_scheduled_updates(int(rollout.step))
        self._run_updates(rollout, due, collect_next_rollout)

    def skip_updates(self, step: int) -> int:
        """Skip the updates for the steps up to `step`, except the initial ones. Return how many."""
        if self.replay is None or self.updates == 0:
            return 0
        count = self._update_offset + self._count_scheduled_updates(step) - self.updates
        self._update_offset -= count
        return count

    def learn_offline(self, empty_rollout: Batch, count: int) -> None:
        """Make `count` updates on the dataset, before the first step."""
        self._run_updates(empty_rollout, self.updates + count, None)
        self._update_offset += count

    def _run_updates(
        self, rollout: Batch, due: int, collect_next_rollout: RolloutCollector | None
    ) -> None:
        step = int(rollout.step)
        count = 0 if self._is_staged else due - self.updates
        result: RoundResult = self._call_during_rollout(
            None if self._is_staged else collect_next_rollout,
            self._run_round,
            *(self._state, self.storage, self._key_data, rollout, np.int32(count)),
        )
        self._state, self.storage, self._key_data, self._acting_policy = result[:4]
        self.updates += count
        if self._compares_rewards and self._host_goal_reward is not None:
            require_matching_rewards(self._host_goal_reward.find_mismatch(rollout), step)
        elif self._compares_rewards and result.reward_mismatch is not None:
            require_matching_rewards(result.reward_mismatch, step)
        for metrics in result.metrics:
            self.averages.add(metrics, step)
        while self.updates < due:
            count = min(due - self.updates, self._block_size)
            is_last = self.updates + count == due
            self._run_block(rollout, count, collect_next_rollout if is_last else None)
            self.updates += count

    def _run_block(self, rollout: Batch, count: int, collect: RolloutCollector | None) -> None:
        sample, key_data = self._sample_block(self.storage, self._key_data, rollout.progress)
        block = sample.batch
        if self._host_goal_reward is not None:
            block, goal, mask = jax.tree.map(np.asarray, (block, sample.goal, sample.is_relabelled))
            block = relabel(block, goal, mask, self._host_goal_reward)
        block = block.subtract_costs(rollout.cost_weight)
        arguments = (self._state, key_data, block, np.int32(count), rollout.step, rollout.progress)
        if self._model_updater is not None:
            self._model_updater.submit(*arguments)
        state, self._key_data, errors, metrics = self._call_during_rollout(
            collect, self._update_on_block, *arguments
        )
        self._state = state
        self.averages.add(metrics, int(rollout.step))
        if self._model_updater is not None:
            model, metrics = self._model_updater.receive()
            leaves = [model.get(index, leaf) for index, leaf in enumerate(state.leaves)]
            self._state = FlatPyTree(leaves, state.structure)
            self.averages.add(metrics, int(rollout.step))
        if errors is not None:
            self.storage = self._prioritize(self.storage, sample.slot, errors)

    def _call_during_rollout[Result](
        self, collect: RolloutCollector | None, function: Callable[..., Result], *arguments: object
    ) -> Result:
        """Start `function` on another thread, then run `collect` on this one.

        `function` must be a single compiled call: while this thread steps an environment, the other
        rarely acquires the GIL.
        """
        if collect is None or self._acting_policy is None:
            return function(*arguments)
        started = threading.Event()
        settings = (jax.default_device, jax.default_matmul_precision, jax.enable_x64)
        contexts = [setting(setting.value) for setting in settings]  # They are thread-local.

        def call_with_settings() -> Result:
            with contexts[0], contexts[1], contexts[2]:
                started.set()
                return function(*arguments)

        future = self._executor.submit(call_with_settings)
        started.wait()
        collect(self._acting_policy)
        return future.result()
