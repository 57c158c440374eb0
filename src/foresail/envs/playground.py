"""MuJoCo Playground's environments, and others with Brax's interface, as `JaxEnv`."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.extras import import_extra
from foresail.core.settings import validate_value
from foresail.core.stored_names import stored_as
from foresail.envs.jax_env import JaxEnv, ResetResult, StepResult

_PRIVILEGED_KEY = "privileged_state"
_DEFAULT_EPISODE_LIMIT = 1000  # That of `wrap_for_brax_training`.

type Randomizer = Callable[[Any, jax.Array], tuple[Any, Any]]
"""Maps an MJX model and a batch of keys to a batched model and its `in_axes`."""


@stored_as("inner model")
class State(NamedTuple):
    inner: Any
    model_arrays: dict[str, jax.Array]
    """The arrays of the MJX model that were sampled for this episode, by their path."""


def is_playground(env: object) -> bool:
    return all(hasattr(env, x) for x in ("action_size", "unwrapped")) and not hasattr(
        env, "action_space"
    )


class PlaygroundEnv(JaxEnv[State, jax.Array, None]):
    """An `MjxEnv`. Each episode starts from its `reset`, on a new sample of `randomizer`."""

    costly_reset = True

    def __init__(self, env: Any, randomizer: Randomizer | None = None) -> None:
        _validate_env(env)
        warnings.filterwarnings("ignore", "np.append", FutureWarning, r"mujoco\.mjx")
        self.env, self._randomizer = env, randomizer
        config = getattr(env.unwrapped, "_config", {})
        self.episode_limit = config.get("episode_length", _DEFAULT_EPISODE_LIMIT)
        self.metadata = {"render_fps": 1 / float(env.dt)}
        # Tracing MJX takes seconds, and with `jit` training and evaluation share one trace.
        self._reset, self._step = jax.jit(self._reset_episode), jax.jit(self._step_episode)
        observation = self._reset.eval_shape(np.zeros(2, np.uint32)).inner.obs
        self.observation_space = _make_space(observation)
        self.action_space = gymnasium.spaces.Box(-1, 1, (env.action_size,))
        if isinstance(observation, Mapping) and _PRIVILEGED_KEY in observation:
            self.privileged_keys = (_PRIVILEGED_KEY,)

    def reset(self, key: jax.Array, params: None) -> ResetResult[State]:
        # The state holds its key, and a checkpoint holds only keys of the raw kind.
        state = self._reset(jax.random.bits(key, (2,), jnp.uint32))
        return state, state.inner.obs, {}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: None
    ) -> StepResult[State]:
        state = self._step(state, action)
        done = state.inner.done > 0
        # Playground ends an episode whose simulation diverges, and discards its last observation.
        observation, reward, metrics = jax.tree.map(
            lambda x: jnp.where(done & ~jnp.isfinite(x), 0, x),
            (state.inner.obs, state.inner.reward, dict(state.inner.metrics)),
        )
        return state, observation, reward, done, metrics

    def render(self, state: State) -> np.ndarray:
        return self.env.render([state.inner])[0]

    def _reset_episode(self, key: jax.Array) -> State:
        model_key, reset_key = jax.random.split(key)
        arrays = {}
        if self._randomizer is not None:
            model, in_axes = self._randomizer(self.env.mjx_model, model_key[None])
            leaves = dict(jax.tree.leaves_with_path(model))
            for path, axis in jax.tree.leaves_with_path(in_axes):
                arrays[jax.tree_util.keystr(path)] = leaves[path].squeeze(axis)
        return State(self._replace_model(self.env, arrays).reset(reset_key), arrays)

    def _step_episode(self, state: State, action: jax.Array) -> State:
        env = self._replace_model(self.env, state.model_arrays)
        return state._replace(inner=env.step(state.inner, action))

    def _replace_model(self, env: Any, arrays: dict[str, jax.Array]) -> Any:
        """Return a copy of `env` and its wrappers, whose model has these arrays."""
        if not arrays:
            return env
        env = copy.copy(env)
        if env.unwrapped is not env:
            env.env = self._replace_model(env.env, arrays)
        else:
            env._mjx_model = jax.tree.map_with_path(
                lambda path, x: arrays.get(jax.tree_util.keystr(path), x), env.mjx_model
            )
        return env


def make_playground_env(
    task: str, domain_randomization: bool = True, **overrides: object
) -> PlaygroundEnv:
    """`overrides` change the task's configuration. A nested key is written with dots."""
    registry = import_extra("mujoco_playground", "playground").registry
    if task not in registry.ALL_ENVS:
        raise make_unknown_name_error("Playground environment", task, registry.ALL_ENVS)
    config = registry.get_default_config(task).lock()
    try:
        config.update_from_flattened_dict({"impl": "jax"} | overrides)
    except (KeyError, AttributeError) as error:
        raise UsageError(f"env_kwargs do not fit the environment: {error.args[0]}") from None
    is_randomized = validate_value("domain_randomization", domain_randomization, bool)
    with contextlib.redirect_stdout(None):  # It prints a line if the task has none.
        randomizer = registry.get_domain_randomizer(task) if is_randomized else None
    with contextlib.redirect_stdout(sys.stderr):  # It may download the robots' models.
        return PlaygroundEnv(registry.load(task, config), randomizer)


def _validate_env(env: Any) -> None:
    layer = env
    while layer.unwrapped is not layer:
        if (name := type(layer).__name__).endswith(("VmapWrapper", "AutoResetWrapper")):
            raise UsageError(
                f"foresail batches and resets the environment itself. Pass it without {name}, as "
                "it is before wrap_for_brax_training."
            )
        layer = layer.env
    if hasattr(env, "mjx_model") and (implementation := env.mjx_model.impl.value) != "jax":
        raise UsageError(
            f"The MJX implementation {implementation!r} shares buffers between environments, so "
            "they cannot be reset separately. Load it with config_overrides={'impl': 'jax'}."
        )


def _make_space(observation: Any) -> gymnasium.Space:
    if isinstance(observation, Mapping):
        return gymnasium.spaces.Dict({key: _make_space(x) for key, x in observation.items()})
    return gymnasium.spaces.Box(-np.inf, np.inf, observation.shape)
