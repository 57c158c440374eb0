"""Collecting rollouts from environments that Python steps."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foresail.agents import Agent
from foresail.backend.compilation import Compiled
from foresail.backend.runtime import FlatPyTree, make_key_data, take, wrap_key_data
from foresail.core.timestep import Batch, TimeStep, make_blank_timestep, make_rollout
from foresail.envs.global_random import seed_global_generators
from foresail.envs.info_totals import InfoSums
from foresail.envs.randomization.ranges import AdaptiveRangeState
from foresail.envs.randomization.wrapper import Curriculum
from foresail.envs.validation import PrecisionCheck, require_valid_timestep
from foresail.envs.vector import EnvCall, Vector
from foresail.training.controller_handover import ControllerHandover
from foresail.training.driver import Driver


class HostDriver(Driver):
    def __init__(
        self,
        agent: Agent,
        vector: Vector,
        memory_width: int,
        seed: int,
        curriculum: Curriculum | None = None,
    ) -> None:
        super().__init__(agent, vector.spec)
        self.vector, self._curriculum = vector, curriculum or Curriculum()
        vector.precision_check = PrecisionCheck(vector.spec)
        self._memory = np.zeros((vector.count, memory_width), np.float32)
        self._seed, self._call_count = seed, 0
        self._timestep: TimeStep | None = None
        self.handover: ControllerHandover | None = None

        def act(policy: FlatPyTree, visible: tuple, recurrent: tuple, key_data: jax.Array) -> tuple:
            # Each array that is passed or returned costs microseconds, even an empty one.
            empty = jnp.zeros((vector.count, 0), jnp.float32), jnp.zeros(vector.count, bool)
            (memory, is_last), key = recurrent or empty, wrap_key_data(key_data)
            action, memory, extras = self._act(policy, memory, visible, is_last, key)
            return action, memory if memory_width else None, extras

        self._compiled_act = Compiled(act)

    @property
    def timestep(self) -> TimeStep:
        """The first episode starts on demand, so that it need not wait for compilation."""
        if self._timestep is None:
            seed_global_generators(self._seed)
            self._timestep = self.vector.reset(self._seed)
            require_valid_timestep(self.spec, self._timestep, 0)
        return self._timestep

    @property
    def example(self) -> TimeStep:
        count, shapes = self.vector.count, getattr(self.vector, "reward_keys", {})
        info: dict = {key: np.zeros((count, *shape), np.float32) for key, shape in shapes.items()}
        blank = make_blank_timestep(self.spec, count)
        return blank._replace(info=info | blank.info)

    def take_info_sums(self) -> InfoSums:
        return self.vector.take_info_sums()

    def take_metrics(self) -> dict[str, float]:
        return {"fallback_steps": self.handover.fallback_steps} if self.handover else {}

    def call_envs(self, call: EnvCall) -> list[object]:
        return self.vector.call_envs(call)

    def prepare(self, policy: FlatPyTree) -> Batch:
        example, memory = self.example, self._memory
        recurrent = (memory, example.last) if memory.size else ()
        action, _, extras = self._compiled_act.prepare(
            policy, example[:2], recurrent, make_key_data(0)
        )
        output = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), (action, memory, extras))
        return self._assemble_rollout([example] * 2, [output], {}, np.ones(len(memory), np.int32))

    @property
    def saved(self) -> AdaptiveRangeState | None:
        """The environments are reset on resume, so only their adaptive ranges are saved."""
        return self._curriculum.range_state

    def restore(self, saved: AdaptiveRangeState | None) -> None:
        self._curriculum.range_state = saved

    def collect(
        self, policy: FlatPyTree, step: int, budget: int, stop: Callable[[int], bool]
    ) -> Batch:
        vector, timestep, memory = self.vector, self.timestep, self._memory
        timesteps, outputs, repeats = [timestep], [], {}
        repeat_counts, max_length, end = np.zeros(vector.count, np.int32), 0, step + budget
        while max_length < self.length and step < end:
            self._call_count += 1
            key_data = make_key_data(self._seed, self._call_count)
            is_last = timestep.last
            recurrent = (memory, is_last) if memory.size else ()
            action, next_memory, extras = self._compiled_act(
                policy, timestep[:2], recurrent, key_data
            )
            action, repeated = np.asarray(action), vector.repeated
            next_memory = memory if next_memory is None else np.asarray(next_memory)
            if self.handover is not None:
                active = np.ones(vector.count, bool) if repeated is None else ~repeated
                action = self.handover.choose_actions(step, timestep, action, active)
            extras = extras and {name: np.asarray(x) for name, x in extras.items()}
            outputs.append((action, memory, extras))
            if repeated is None:
                step += vector.count - int(np.count_nonzero(is_last))
                memory = next_memory
                max_length += 1
            else:
                repeats[len(outputs) - 1] = repeated
                memory = np.where(repeated[:, None], memory, next_memory)
                repeat_counts += repeated
                max_length = len(outputs) - int(repeat_counts.min())
            self._timestep = timestep = vector.step(action)
            require_valid_timestep(self.spec, timestep, step)  # Before it can lead to an action.
            timesteps.append(timestep)
            if stop(step):
                break
        self._memory = memory
        return self._assemble_rollout(timesteps, outputs, repeats, len(outputs) - repeat_counts)

    def _assemble_rollout(
        self,
        timesteps: list[TimeStep],
        outputs: list[tuple],
        repeats: dict[int, np.ndarray],
        lengths: np.ndarray,
    ) -> Batch:
        timestep, output = _stack(timesteps), _stack(outputs)
        if repeats or len(outputs) < self.length:
            # Drop the repeated time steps, and pad each environment with its final one.
            is_dropped = np.zeros((len(timesteps), len(lengths)), bool)
            for index, repeated in repeats.items():
                is_dropped[index] = repeated
            positions = np.minimum(np.arange(self.length + 1)[:, None], lengths)
            env_indices = np.arange(len(lengths))
            indices = np.argsort(is_dropped, axis=0, kind="stable")[positions, env_indices]
            timestep = take(timestep, (indices, env_indices))
            output = take(output, (np.minimum(indices[:-1], len(outputs) - 1), env_indices))
        action, memory, extras = output
        return make_rollout(timestep, action, memory, extras, lengths)


def _stack(trees: Sequence[Any]) -> Any:
    """Stack equally nested tuples and dictionaries, faster than `jax.tree.map` does."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: np.array([tree[key] for tree in trees]) for key in first}
    if isinstance(first, tuple):
        fields = map(_stack, zip(*trees, strict=True))
        return TimeStep(*fields) if isinstance(first, TimeStep) else tuple(fields)
    return np.array(trees)
