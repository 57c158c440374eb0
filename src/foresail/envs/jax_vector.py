"""Several instances of a JAX environment: mapped, reset and truncated."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.compilation import Compiled
from foresail.backend.runtime import FlatPyTree, make_key_data, select, split_key, take
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import COST, Metrics, TimeStep, apply_observed_mask, make_blank_timestep
from foresail.envs.action_repeat import add_outcomes, can_repeat
from foresail.envs.info_totals import INFO_FIELDS, InfoTotals, select_numbers
from foresail.envs.jax_env import JaxEnv
from foresail.envs.vector import Vector, make_reward_error


@stored_as("state age timestep")
class EpisodeStates(NamedTuple):
    state: object
    age: jax.Array
    timestep: TimeStep


@stored_as("current spare used params")
class VectorEnvState(NamedTuple):
    current: EpisodeStates
    spare: EpisodeStates | None
    """Initial states computed in advance, of which the first `used` are consumed."""
    used: jax.Array
    params: object
    """The environment's parameters if it adapts them. Otherwise they are constants."""


class JaxVectorFunctions:
    """Pure functions that step `count` instances of a `JaxEnv`."""

    def __init__(self, env: JaxEnv, spec: Spec, count: int) -> None:
        self.env, self.spec, self.count = env, spec, count

    def reset(self, key: jax.Array) -> VectorEnvState:
        env, initial = self.env, self._start_episodes(key, self.env.params)
        params = None if type(env).adapt is JaxEnv.adapt else env.params
        spare = initial if env.costly_reset else None
        return VectorEnvState(initial, spare, jnp.int32(self.count), params)

    def step(
        self, envs: VectorEnvState, action: jax.Array, key: jax.Array, resets: bool = True
    ) -> tuple[VectorEnvState, Metrics]:
        """Also return the numbers in `info`, which are undefined where an episode starts.

        Without `resets`, an environment stays at its episode's last time step.
        """
        (_, _, previous), spare, used, adapted = envs
        params = self.env.params if adapted is None else adapted
        step_key, reset_key = jax.random.split(key)
        stepped, numbers = self._step_once(envs.current, action, step_key, params)
        if self.spec.action_repeat > 1:

            def repeat_step(index: jax.Array, carry: tuple) -> tuple:
                (states, numbers), key = carry, jax.random.fold_in(step_key, index)
                following, added = self._step_once(states, action, key, params)
                timestep = add_outcomes(states.timestep, following.timestep)
                sums = jax.tree.map(jnp.add, numbers, added)
                repeats = jnp.asarray(can_repeat(self.spec, action, states.timestep))
                return select(repeats, (following._replace(timestep=timestep), sums), carry)

            repeat = self.spec.action_repeat
            stepped, numbers = jax.lax.fori_loop(1, repeat, repeat_step, (stepped, numbers))
            duration = jnp.ones_like(previous.duration)
            stepped = stepped._replace(timestep=stepped.timestep._replace(duration=duration))
        if not resets:
            initial = envs.current
        elif spare is None:
            initial = self._start_episodes(reset_key, params)
        else:
            reset_count = previous.last.sum(dtype=jnp.int32)
            spare, used = jax.lax.cond(
                used + reset_count > self.count,
                lambda: (self._start_episodes(reset_key, params), jnp.int32(0)),
                lambda: (spare, used),
            )
            initial, used = take(spare, used + jnp.cumsum(previous.last) - 1), used + reset_count
        current = select(previous.last, initial, stepped)
        if adapted is not None:
            timestep = current.timestep
            adapted = self.env.adapt(adapted, current.state, timestep.last, timestep.success)
        return VectorEnvState(current, spare, used, adapted), numbers

    def _step_once(
        self, states: EpisodeStates, action: jax.Array, key: jax.Array, params: object
    ) -> tuple[EpisodeStates, Metrics]:
        step_each, age = jax.vmap(self.env.step, (0, 0, 0, None)), states.age + 1
        state, observation, reward, terminated, info = self._call_with_keys(
            step_each, key, states.state, self.spec.actions.decode(action), params
        )
        limit = self.env.episode_limit or np.iinfo(np.int32).max
        truncated = (age >= limit) | jnp.asarray(info.get("truncated", False), bool)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        # An environment's step may return a wider type or shape than its reset does.
        state = jax.tree.map(lambda x, y: x.astype(y.dtype).reshape(y.shape), state, states.state)
        numbers = {key: x.astype("f4") for key, x in select_numbers(info, self.count).items()}
        return EpisodeStates(state, age, self._make_timestep(observation, info, outcome)), numbers

    def _start_episodes(self, key: jax.Array, params: object) -> EpisodeStates:
        reset_each = jax.vmap(self.env.reset, (0, None))
        state, observation, info = self._call_with_keys(reset_each, key, params)
        state = jax.tree.map(lambda x: x.astype(x.dtype), state)  # Drops weak types.
        timestep = self._make_timestep(observation, info, {"first": jnp.ones(self.count, bool)})
        return EpisodeStates(state, jnp.zeros(self.count, jnp.int32), timestep)

    def _call_with_keys(
        self, function: Callable[..., tuple], key: jax.Array, *arguments: object
    ) -> tuple:
        """Call `function` with a key for each instance.

        foresail's own keys are faster, but `jax.random.poisson` rejects them and a checkpoint
        cannot hold them. An environment that needs either gets those of `jax.random.PRNGKey`.
        """
        keys = jax.random.split(key, self.count)
        with contextlib.suppress(NotImplementedError):
            results = function(keys, *arguments)
            if all(getattr(x, "dtype", None) != keys.dtype for x in jax.tree.leaves(results)):
                return results
        return function(jax.random.key_data(keys), *arguments)

    def _make_timestep(self, observation: object, info: dict, fields: dict) -> TimeStep:
        blank = make_blank_timestep(self.spec, self.count)
        fields |= {field: info[key] for key, field in INFO_FIELDS.items() if key in info}
        if blank.info and COST in info:
            fields["info"] = {COST: info[COST]}
        leaves = {leaf.name: leaf.pick(observation) for leaf in self.spec.observations}
        for leaf in self.spec.images:
            if leaf.stored_dtype is np.uint8 and jnp.result_type(leaves[leaf.name]).kind == "f":
                raise UsageError(f"The observation {leaf.name!r} has floats, not {leaf.dtype}.")
        if "reward" in fields and jnp.size(fields["reward"]) != self.count:
            raise make_reward_error(jax.typeof(fields["reward"][0]))
        timestep = jax.tree.map(
            lambda value, template: jnp.asarray(value, template.dtype).reshape(template.shape),
            blank._replace(observation=leaves, **fields),
            blank,
        )
        return apply_observed_mask(self.spec, timestep)


class JaxVector(Vector):
    """A JAX environment stepped from Python, as evaluation does."""

    def __init__(self, env: JaxEnv, spec: Spec, count: int) -> None:
        self.env, self.spec, self.count = env.held_out(), spec, count
        functions = JaxVectorFunctions(self.env, spec, count)

        def reset_vector(key_data: jax.Array) -> tuple[FlatPyTree, TimeStep]:
            key_data, key = split_key(key_data)
            state = functions.reset(key)
            return FlatPyTree.of((state, key_data)), state.current.timestep

        def step_envs(
            resets: bool, carry: FlatPyTree, action: jax.Array
        ) -> tuple[FlatPyTree, TimeStep, Metrics]:
            key_data, key = split_key(carry.tree[1])
            state, numbers = functions.step(carry.tree[0], action, key, resets)
            leaves = jax.tree.leaves((state, key_data))
            return FlatPyTree(leaves, carry.structure), state.current.timestep, numbers

        # Evaluation never needs the step that resets, which takes longer to compile.
        self._step = {x: Compiled(functools.partial(step_envs, x)) for x in (False, True)}
        self._reset, self.info_totals = Compiled(reset_vector), InfoTotals(count)
        carry, _ = self._reset.prepare(make_key_data(0))
        self._step[False].prepare(carry, np.zeros((count, spec.actions.size), np.float32))

    @property
    def state(self) -> VectorEnvState:
        return self._carry.tree[0]

    def reset(self, seed: int) -> TimeStep:
        self._carry, timestep = self._reset(make_key_data(seed))
        self._is_last = np.zeros(self.count, bool)
        self.info_totals.start_episodes(~self._is_last)
        return jax.device_get(timestep)

    def step(self, action: np.ndarray, active: np.ndarray | None = None) -> TimeStep:
        resets = bool((self._is_last if active is None else self._is_last & active).any())
        self._carry, *results = self._step[resets](self._carry, action)
        timestep, numbers = jax.tree.map(np.asarray, results)
        self._is_last = timestep.last
        if numbers:
            self.info_totals.add_timestep(numbers, timestep.first, timestep.last)
        return timestep
