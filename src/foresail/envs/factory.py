"""Whatever a user names as the environment, behind one interface."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, cast

import gymnasium
from gymnasium.vector import VectorEnv

from foresail.core.errors import UsageError
from foresail.core.leaves import UnsupportedKeysError
from foresail.core.spaces import MASK_KEYS, Spec
from foresail.envs import compatibility, registry
from foresail.envs.batched_env import BatchedEnv, is_batched
from foresail.envs.descriptor import EnvDescriptor
from foresail.envs.envpool import get_pool_episode_limit, is_bare_pool, is_envpool, reseed_pool
from foresail.envs.gym_vector import GymVector
from foresail.envs.gymnax_env import GymnaxEnv, is_gymnax
from foresail.envs.jax_env import JaxEnv
from foresail.envs.jax_vector import JaxVector
from foresail.envs.playground import PlaygroundEnv, is_playground
from foresail.envs.randomization.compiled import RandomizedJaxEnv
from foresail.envs.randomization.config import Randomization
from foresail.envs.randomization.wrapper import Curriculum, Randomize
from foresail.envs.step_probe import (
    MIN_PROBED_STEPS,
    is_pool_faster,
    is_self_contained,
    measure_step_seconds,
)
from foresail.envs.subprocess_vector import SubprocessVectorEnv
from foresail.envs.validation import require_declared_shapes
from foresail.envs.vector import EnvList, Vector, reset_env

_MIN_VECTORIZED_COUNT = 8  # With fewer environments, NumPy's overhead outweighs a vectorised step.

type Env = gymnasium.Env | VectorEnv | JaxEnv


class EnvFactory:
    """Makes instances of an environment, and closes those that it made."""

    def __init__(
        self,
        env: object,
        kwargs: dict[str, object] | None = None,
        max_episode_steps: int | None = None,
        randomization: Randomization | None = None,
        *,
        single_instance: bool = False,
        action_repeat: int = 1,
        run_spec: Spec | None = None,
        may_reset: bool = True,
        **space_options: object,
    ) -> None:
        """
        Args:
            env: a name, a `gymnasium.Env`, a `VectorEnv`, a JAX environment, or a factory of any.
            single_instance: make only one instance, unless it is a known simulator.
            run_spec: the spaces of an existing run, which the environment has to provide.
            may_reset: whether to read the spaces after a reset, which may change them.
            **space_options: for `Spec.of`, if there is no `run_spec`.
        """
        self._working_directory = Path.cwd()
        self._cleanup, self._last_core = contextlib.ExitStack(), object()
        self._cleanup.callback(os.chdir, self._working_directory)  # A simulator may leave it.
        self._max_episode_steps, self._randomization = max_episode_steps, randomization
        self.curriculum, self._action_repeat = Curriculum(), action_repeat
        env = os.fspath(env) if isinstance(env, os.PathLike) else env
        self.name = env if isinstance(env, str) else None
        self.env = registry.make_name_absolute(env) if isinstance(env, str) else env
        self.kwargs = compatibility.copy_containers(kwargs or {})
        self.is_object = self.name is None and not callable(env)
        self._spaces_change_in_reset, self._may_reset = False, may_reset
        try:
            self._maker = registry.find_maker(self.env, self.kwargs, max_episode_steps)
            self.preprocessing, self.module = self._maker.preprocessing, self._maker.module
            self.first = self._make_first_instance(run_spec, space_options)
            """The instance that was made to read the spaces. It is the first to be used."""
        except BaseException:
            self.close()
            raise
        self._is_first_unused = True
        self.is_custom_jax_env = self.spec.compiled and not self._maker.is_simulator
        self.is_from_library = self._maker.is_simulator or self.module is not None
        self.is_single_instance = not self.spec.compiled and (
            self.is_object
            or isinstance(self.first, BatchedEnv)  # Isaac Lab has one simulation in a process.
            or (single_instance and not self._maker.is_simulator)
        )
        """There is one instance, which training and evaluation have to share."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def fixed_count(self) -> int | None:
        """The number of environments, if it cannot be chosen."""
        if isinstance(self.first, VectorEnv) and self._maker.single:
            return self.first.num_envs
        return 1 if self.is_single_instance else None

    def make_vector(
        self, count: int, seed: int, cores: int = 1, steps: int = 0, min_step_seconds: float = 0.0
    ) -> Vector:
        """Return `count` environments that nothing else uses, unless there is only one instance.

        They are spread over up to `cores` processes, if that shortens a run of `steps`, and a step
        takes at least `min_step_seconds`.
        """
        maker, first = self._maker, self.first
        if isinstance(first, JaxEnv):
            return JaxVector(first, self.spec, count)
        is_faster = count >= _MIN_VECTORIZED_COUNT and self._randomization is None
        is_faster &= self._action_repeat == 1
        if maker.vector and (is_faster or not maker.single):
            return GymVector(self._close_on_exit(maker.vector(count, seed)), self.spec)
        if self._should_use_pool(count, processes := min(cores, count), steps, min_step_seconds):
            make_envs = functools.partial(
                _make_envs, EnvDescriptor.of(self), self._max_episode_steps, self.spec
            )
            return self._close_on_exit(
                SubprocessVectorEnv(self.make_list, make_envs, count, processes)
            )
        if not isinstance(first, VectorEnv):
            return self.make_list(count)
        envs = self._take_instances(1)
        if is_envpool(first) and not self.is_single_instance:
            return GymVector(self._close_on_exit(reseed_pool(envs[0], seed)), self.spec)
        return GymVector(envs[0], self.spec)

    def make_list(self, count: int) -> EnvList:
        return EnvList(self._take_instances(count), self.spec)

    def _take_instances(self, count: int) -> list[Any]:
        envs = [self.first] if self._is_first_unused or self.is_single_instance else []
        self._is_first_unused = False
        return envs + [self._make_another_instance() for _ in range(count - len(envs))]

    def _should_use_pool(
        self, count: int, process_count: int, steps: int, min_step_seconds: float
    ) -> bool:
        is_lone = self.is_single_instance or isinstance(self.first, VectorEnv)
        if process_count < 2 or steps < MIN_PROBED_STEPS or is_lone or self._randomization:
            return False
        if not is_self_contained(self.env, self.kwargs):
            return False
        # The probe has an instance of its own, so the run's are the same with any number of cores.
        seconds = measure_step_seconds(
            EnvList([cast(gymnasium.Env, self._make_another_instance())], self.spec)
        )
        if seconds is None or seconds < min_step_seconds:
            return False
        return is_pool_faster(seconds, count, process_count, steps)

    def _close_on_exit[T](self, env: T) -> T:
        if not self.is_object and hasattr(env, "close"):
            self._cleanup.callback(env.close)
        return env

    def _make_first_instance(self, run_spec: Spec | None, space_options: dict[str, object]) -> Any:
        try:
            env = self._make_instance()
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(str(error)) from None
        except TypeError as error:
            if self.kwargs or "required positional argument" in str(error):
                raise UsageError(f"env_kwargs do not fit the environment: {error}") from error
            raise
        compatibility.require_stateless_wrappers(env)
        is_single = not isinstance(env, JaxEnv | VectorEnv)
        if run_spec is not None and is_single and not self._randomization:
            # If the spaces match, skip the reset, which a dataset of episodes would notice.
            with contextlib.suppress(UsageError, AttributeError):
                self.spec = self._read_spec(env, run_spec)
                return env
        example = None
        if self._may_reset and not isinstance(env, JaxEnv | VectorEnv):
            # `reset` may apply a pending configuration.
            declared = getattr(env, "observation_space", None), env.action_space
            example = reset_env(env, 0)[0]
            self._spaces_change_in_reset = declared != (env.observation_space, env.action_space)
            if self._randomization and not isinstance(example, dict):
                example = {"observation": example}
        env = self._randomize(env)
        self.spec = self._read_spec(env, run_spec, example, **space_options)
        return env

    def _make_another_instance(self) -> Env:
        try:
            env = self._make_instance()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"Making a second instance of the environment failed: {error!r}. If only one can "
                "exist, add --num-envs 1 (num_envs=1)."
            ) from error
        if self._spaces_change_in_reset:
            reset_env(cast(gymnasium.Env, env), 0)
        return self._randomize(env)

    def _make_instance(self) -> Env:
        os.chdir(self._working_directory)  # Relative paths in `kwargs` start there.
        env = self._close_on_exit(self._maker.make_one())
        if isinstance(env, tuple) and len(env) == 2 and is_gymnax(env[0]):
            env = GymnaxEnv(*env)
        elif is_gymnax(env):
            env = GymnaxEnv(env)
        elif is_playground(env):
            env = PlaygroundEnv(env)
        compatibility.require_gymnasium_interface(env)
        env = BatchedEnv(env) if is_batched(env) else env
        if (core := getattr(env, "unwrapped", env)) is self._last_core:
            raise UsageError(
                "The environment factory returns the same instance each time. If only one can "
                "exist, pass that object itself."
            )
        self._last_core = core
        if not isinstance(env, JaxEnv | VectorEnv):
            self._cleanup.enter_context(compatibility.adapt_reset_signatures(env))
        return self._apply_time_limit(env)

    def _apply_time_limit(self, env: Env) -> Env:
        limit = self._max_episode_steps
        if limit is None or self._maker.episode_limit:
            return env
        if isinstance(env, VectorEnv):
            raise UsageError("max_episode_steps: wrap each environment in TimeLimit instead.")
        if not isinstance(env, JaxEnv):
            self._cleanup.enter_context(compatibility.override_time_limits(env, limit))
            return gymnasium.wrappers.TimeLimit(env, limit)
        env = copy.copy(env)
        env.episode_limit = limit
        if isinstance(env, GymnaxEnv):
            env.params = env.params.replace(max_steps_in_episode=limit)
        return env

    def _randomize(self, env: Env) -> Env:
        if self._randomization is None:
            return env
        if isinstance(env, VectorEnv):
            raise UsageError(
                "randomize cannot reach the environments in a VectorEnv. Pass the id or a factory "
                "of a single one."
            )
        if isinstance(env, JaxEnv):
            return RandomizedJaxEnv(env, self._randomization)
        wrapper = Randomize(env, self._randomization, self.curriculum)
        self._cleanup.callback(wrapper.restore)
        return wrapper

    def _read_spec(
        self, env: Env, run_spec: Spec | None, example: object = None, **options: Any
    ) -> Spec:
        if isinstance(env, VectorEnv):
            spaces = env.single_observation_space, env.single_action_space
            core = getattr(env.unwrapped, "envs", [env])[0]
            limit = compatibility.get_episode_limit(core)
            limit = get_pool_episode_limit(env.unwrapped.spec) if is_envpool(env) else limit
        elif isinstance(env, JaxEnv):
            spaces, limit = (env.observation_space, env.action_space), env.episode_limit
        else:
            spaces = env.observation_space, env.action_space
            limit = compatibility.get_episode_limit(env)
        limit, repeat = self._maker.episode_limit or limit, self._action_repeat
        if repeat > 1 and isinstance(env, VectorEnv) and not is_bare_pool(env):
            raise UsageError(
                f"action_repeat={repeat} cannot step the environments of a VectorEnv separately. "
                "Pass a factory of a single one, or for Atari set frameskip in env_kwargs."
            )
        options |= {
            "episode_limit": limit and -(-limit // repeat),
            "action_repeat": repeat,
            "stacked_frames": "stack_num" in self.preprocessing,
            "compiled": isinstance(env, JaxEnv),
            "privileged_keys": env.privileged_keys if isinstance(env, JaxEnv | BatchedEnv) else (),
        }
        try:
            spec = Spec.of(*spaces, **options)
        except UnsupportedKeysError as error:
            if run_spec is None:
                raise
            spec = Spec.of(*spaces, ignore_keys=error.keys, **options)
        if run_spec is not None:
            return spec.interpret_as(run_spec)
        masks = [leaf for leaf in spec.observations if leaf.is_under(MASK_KEYS)]
        if masks and spec.actions.mask_size and not spec.mask_leaves:
            raise UsageError(
                f"The observation's action_mask has {sum(leaf.size for leaf in masks)} values, but "
                f"the action space has {spec.actions.mask_size} options."
            )
        if example is None:
            return spec
        images = dataclasses.replace(spec, observations=spec.images)
        require_declared_shapes(example, images)
        return Spec.of(*spaces, example=example, **options)


@contextlib.contextmanager
def _make_envs(
    descriptor: EnvDescriptor, limit: int | None, spec: Spec, count: int
) -> Iterator[Vector]:
    """Make a pool's environments in a subprocess."""
    options: dict[str, Any] = {"action_repeat": spec.action_repeat, "run_spec": spec}
    with (
        descriptor.unpack() as env,
        EnvFactory(env, descriptor.kwargs, limit, **options) as factory,
    ):
        yield factory.make_list(count)
