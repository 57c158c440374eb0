"""Randomisation of a JAX environment's parameters."""

import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.stored_names import stored_as
from foresail.envs.jax_env import JaxEnv, ResetResult, StepResult
from foresail.envs.randomization.config import Randomization
from foresail.envs.randomization.effects import Effects
from foresail.envs.randomization.parameter_setters import (
    list_numeric_attributes,
    validate_attribute,
)
from foresail.envs.randomization.ranges import AdaptiveRangeState, Ranges
from foresail.envs.randomization.sensors import History


@stored_as("inner values pinned queue total_reward history")
class State(NamedTuple):
    inner: object
    values: jax.Array
    pinned: jax.Array
    queue: jax.Array | None
    total_reward: jax.Array
    history: History


class RandomizedJaxEnv(JaxEnv[State, object, AdaptiveRangeState]):
    """Its own `params` are the state of its adaptive ranges."""

    def __init__(self, env: JaxEnv, config: Randomization) -> None:
        self.env, self.config, self._is_training = env, config, True
        self._field_names: dict[int, str] = {}
        nominals = [0.0] * len(config.parameters)
        names = getattr(env.params, "_fields", None) or getattr(env.params, "__dict__", ())
        for index, parameter in enumerate(config.parameters):
            if parameter.is_effect:
                continue
            if parameter.path[0] != "attribute":
                raise UsageError(
                    f"{parameter.name} needs a MuJoCo environment that is not compiled. Use "
                    "[attribute.NAME], or for MJX a randomizer of foresail.PlaygroundEnv."
                )
            self._field_names[index] = name = ".".join(parameter.path[1:])
            if name not in (known := list_numeric_attributes(env.params, names)):
                raise make_unknown_name_error("field of the environment's parameters", name, known)
            validate_attribute(parameter, nominal := np.asarray(getattr(env.params, name)))
            nominals[index] = float(nominal.mean())
        if self._field_names:
            self._require_used_fields()
        self._ranges = Ranges(config, nominals)
        self._effects = Effects(config, env.observation_space, env.action_space)
        self.observation_space = self._effects.observation_space
        self.action_space, self.params = env.action_space, self._ranges.make_state()
        self.episode_limit, self.costly_reset = env.episode_limit, env.costly_reset
        for name in ("compute_reward", "compute_terminated", "privileged_keys", "metadata"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))

    def _require_used_fields(self) -> None:
        """Raise `UsageError` for a field on which no output of `reset` or `step` depends."""

        def run_step(samples: dict[int, jax.Array], action: object) -> object:
            key, params = jax.random.PRNGKey(0), self._make_params(samples)
            initial = self.env.reset(key, params)
            return initial, self.env.step(key, initial[0], action, params)

        samples = dict.fromkeys(self._field_names, np.float32(1))
        jaxpr = jax.make_jaxpr(run_step)(samples, copy.deepcopy(self.env.action_space).sample())
        is_used = dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))[1]
        for (index, name), is_field_used in zip(self._field_names.items(), is_used, strict=False):
            if not is_field_used:
                self.config.parameters[index].reject_without_effect(
                    f"no result of reset or step depends on params.{name}. Read it from their "
                    "params argument, or randomise the fields that are derived from it."
                )

    def held_out(self) -> JaxEnv:
        env = copy.copy(self)
        env.env, env.params = self.env.held_out(), self._ranges.make_state(is_full=True)
        env._is_training = False
        return env

    def _make_params(self, samples: jax.Array | dict[int, jax.Array]) -> object:
        nominal, parameters = self.env.params, self.config.parameters
        changes = {
            name: parameters[index].apply(jnp.asarray(getattr(nominal, name)), samples[index])
            for index, name in self._field_names.items()
        }
        return copy.replace(nominal, **changes) if changes else nominal

    def reset(self, key: jax.Array, params: AdaptiveRangeState) -> ResetResult[State]:
        sample_key, reset_key, noise_key = jax.random.split(key, 3)
        uniform = jax.random.uniform(sample_key, (self._ranges.size + 1,), jnp.float32)
        values, pinned = self._ranges.sample(params, uniform, self._is_training)
        values = jnp.asarray(values, jnp.float32)
        inner, observation, info = self.env.reset(reset_key, self._make_params(values))
        queue = jax.tree.map(jnp.asarray, self._effects.initial_queue)
        observed, history = self._transform_observation(observation, values, noise_key, None)
        return (
            State(inner, values, jnp.asarray(pinned), queue, jnp.float32(0), history),
            observed,
            info,
        )

    def step(
        self, key: jax.Array, state: State, action: object, params: AdaptiveRangeState
    ) -> StepResult[State]:
        step_key, noise_key = jax.random.split(key)
        action, queue = self._effects.delay_action(action, state.queue, state.values)
        inner, observation, reward, terminated, info = self.env.step(
            step_key, state.inner, action, self._make_params(state.values)
        )
        # The keys of a JAX environment's info are static, so a missing one never appears.
        rule = self.config.adaptation
        if rule and rule.score == "success" and not {"is_success", "success"} & info.keys():
            raise UsageError('[adapt]: the environment has no is_success. Set score = "return".')
        state = state._replace(inner=inner, queue=queue, total_reward=state.total_reward + reward)
        observation, history = self._transform_observation(
            observation, state.values, noise_key, state.history
        )
        return state._replace(history=history), observation, reward, terminated, info

    def adapt(
        self, params: AdaptiveRangeState, states: State, last: jax.Array, success: jax.Array
    ) -> AdaptiveRangeState:
        if not self._is_training:
            return params
        finished = states.pinned & last[:, None]
        return self._ranges.adapt(params, finished, states.total_reward, jnp.nan_to_num(success))

    def _transform_observation(
        self, observation: object, values: jax.Array, key: jax.Array, history: History
    ) -> tuple[object, History]:
        def sample_noise(index: int, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.normal(jax.random.fold_in(key, index), shape, jnp.float32)

        return self._effects.transform_observation(observation, values, sample_noise, history)

    def render(self, state: State) -> np.ndarray:
        return self.env.render(state.inner)
