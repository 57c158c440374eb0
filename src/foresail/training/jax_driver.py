"""Collecting rollouts from a JAX environment, in one compiled loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foresail.agents import Agent
from foresail.backend.compilation import Compiled
from foresail.backend.runtime import FlatPyTree, make_key_data, split_key, take, wrap_key_data
from foresail.backend.sharding import replicate_arrays, shard_arrays
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch, Metrics, TimeStep, make_rollout
from foresail.envs.info_totals import InfoSums, InfoTotals
from foresail.envs.jax_env import JaxEnv
from foresail.envs.jax_vector import JaxVectorFunctions, VectorEnvState
from foresail.envs.validation import find_invalid_values, require_valid_timestep
from foresail.envs.vector import EnvCall
from foresail.training.driver import Driver


@stored_as("lanes memory key")
class DriverState(NamedTuple):
    envs: VectorEnvState
    memory: jax.Array
    key: jax.Array

    def shard(self) -> DriverState:
        """Give each device a shard of the environments."""
        current, memory = shard_arrays((self.envs.current, self.memory), axis=0)
        replicated = replicate_arrays(self)
        return DriverState(replicated.envs._replace(current=current), memory, replicated.key)


class JaxDriver(Driver):
    continuous = True

    def __init__(self, agent: Agent, env: JaxEnv, spec: Spec, memory_width: int, seed: int) -> None:
        super().__init__(agent, spec)
        self._functions = JaxVectorFunctions(env, spec, spec.num_envs)

        def reset_envs(key_data: jax.Array) -> DriverState:
            key_data, key = split_key(key_data)
            memory = jnp.zeros((spec.num_envs, memory_width), jnp.float32)
            return DriverState(self._functions.reset(key), memory, key_data).shard()

        self._state = FlatPyTree.of(Compiled(reset_envs)(make_key_data(seed)))
        self._compiled_collect = Compiled(self._collect_rollout)
        self._compiled_shard = jax.jit(DriverState.shard)
        self._info_totals = InfoTotals(spec.num_envs)

    def take_info_sums(self) -> InfoSums:
        return self._info_totals.take_sums()

    def call_envs(self, call: EnvCall) -> list[object]:
        raise UsageError(
            f"A JAX environment is compiled, so a call of {call.name} could not change it. For a "
            "curriculum, override JaxEnv.adapt."
        )

    def prepare(self, policy: FlatPyTree) -> Batch:
        return self._compiled_collect.prepare(policy, self._state, np.int32(0))[1]

    @property
    def timestep(self) -> TimeStep:
        return self.saved.envs.current.timestep

    @property
    def saved(self) -> DriverState:
        return self._state.tree

    def restore(self, saved: DriverState) -> None:
        self._state = FlatPyTree.of(self._compiled_shard(saved))

    def collect(
        self, policy: FlatPyTree, step: int, budget: int, stop: Callable[[int], bool]
    ) -> Batch:
        state, rollout, is_valid, numbers = self._compiled_collect(
            policy, self._state, np.int32(budget)
        )
        if not np.asarray(is_valid):
            timesteps = jax.tree.map(np.asarray, rollout.timestep)
            for t in range(self.length + 1):
                step_count = int(rollout.valid[:t].sum())
                require_valid_timestep(self.spec, take(timesteps, t), step + step_count)
        self._state = state
        if numbers:
            numbers, first, last = jax.device_get(
                (numbers, rollout.timestep.first, rollout.timestep.last)
            )
            self._info_totals.start_episodes(first[0])
            for t in range(int(rollout.length[0])):
                self._info_totals.add_timestep(take(numbers, t), first[t + 1], last[t + 1])
        return rollout

    def _collect_rollout(
        self, policy: FlatPyTree, state: FlatPyTree, budget: jax.Array
    ) -> tuple[FlatPyTree, Batch, jax.Array, Metrics]:
        envs, memory, key_data = state.tree
        key_data, key = split_key(key_data)
        keys = jax.random.key_data(jax.random.split(key, (self.length, 2)))

        @jax.jit  # Traced once, for its shapes and for the loop.
        def step_envs(envs: VectorEnvState, memory: jax.Array, keys: jax.Array) -> tuple:
            act_key, step_key = wrap_key_data(keys[0]), wrap_key_data(keys[1])
            timestep = envs.current.timestep
            action, next_memory, extras = self._act(
                policy, memory, timestep[:2], timestep.last, act_key
            )
            envs, numbers = self._functions.step(envs, action, step_key)
            return envs, next_memory, (action, memory, extras, numbers)

        def record_step(carry: tuple) -> tuple:
            t, step_count, envs, memory, timesteps, outputs = carry
            step_count += (~envs.current.timestep.last).sum(dtype=jnp.int32)
            envs, memory, output = step_envs(envs, memory, keys[t])
            timesteps = _write_at(timesteps, t + 1, envs.current.timestep)
            return t + 1, step_count, envs, memory, timesteps, _write_at(outputs, t, output)

        first = envs.current.timestep
        timesteps = jax.tree.map(lambda x: jnp.repeat(x[None], self.length + 1, 0), first)
        shapes = step_envs.eval_shape(envs, memory, keys[0])[2]
        outputs = jax.tree.map(lambda x: jnp.zeros((self.length, *x.shape), x.dtype), shapes)
        length, _, envs, memory, timesteps, (action, memories, extras, info) = jax.lax.while_loop(
            lambda carry: (carry[0] < self.length) & (carry[1] < budget),
            record_step,
            (jnp.int32(0), jnp.int32(0), envs, memory, timesteps, outputs),
        )
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), timesteps)
        numbers = jax.tree.leaves((flat.observation, flat.reward, flat.duration, flat.info))
        checks = [jnp.isfinite(values).all() for values in numbers]
        checks += [~jnp.any(flags) for flags, _ in find_invalid_values(self.spec, flat)]
        rollout = make_rollout(timesteps, action, memories, extras, jnp.full(len(memory), length))
        state = FlatPyTree.of(DriverState(envs, memory, key_data).shard())
        return state, rollout, jnp.stack(checks).all(), info


def _write_at[Tree](arrays: Tree, index: jax.Array, values: Tree) -> Tree:
    return jax.tree.map(
        lambda array, value: jax.lax.dynamic_update_index_in_dim(array, value, index, 0),
        arrays,
        values,
    )
