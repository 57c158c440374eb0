"""Making the environment for an existing run."""

import dataclasses
import logging
import os
import shlex
from typing import Literal

import gymnasium

from foresail.core.errors import UsageError
from foresail.envs import registry
from foresail.envs.factory import EnvFactory
from foresail.envs.no_simulator import NO_SIMULATOR
from foresail.envs.randomization.config import Randomization
from foresail.runs.run import Run
from foresail.runs.run_config import RunConfig, is_placeholder

logger = logging.getLogger("foresail")


class UnconfirmedEnvError(UsageError):
    """The run's environment or controller is code, which only the caller may ask to run."""

    def __init__(self, env: str, option: str = "env") -> None:
        self.env, self.option = env, option
        self.role = "environment" if option == "env" else option
        super().__init__(
            f"This run's {self.role} is the code {shlex.quote(env)}, which is never imported "
            f"because a run directory names it. If you trust it, pass it as {option}."
        )


def get_env_argument(run_config: RunConfig) -> str | None:
    """Return the name that makes the run's environment in a new process."""
    name, module = run_config.env, run_config.env_module
    return f"{module}:{name}" if name and module and not registry.names_code(name) else name


def is_run_env(run_config: RunConfig, env: object) -> bool:
    """Whether `env` names or makes the environment of the run. An object may have been changed."""
    env = os.fspath(env) if isinstance(env, os.PathLike) else env
    if env is None or not (isinstance(env, str) or callable(env)):
        return env is None
    recorded = run_config.env_identity
    return recorded is None or registry.identify_env(env).matches(recorded)


def open_run_env(
    run_config: RunConfig,
    env: object,
    env_kwargs: dict[str, object] | None = None,
    max_episode_steps: int | None = None,
    randomization: Randomization | Literal[False] | None = None,
    *,
    for_training: bool = False,
    is_own: bool = False,
) -> EnvFactory:
    """Make `env` or, if that is `None`, the run's own environment, unless that would run code.

    Another environment may be a real system: it is evaluated on one instance, without the run's
    `env_kwargs` and randomisation. `is_own` states that an object is the run's environment.
    """
    options, spec = run_config.options, run_config.spec
    is_own = is_own or is_run_env(run_config, env)
    if env is None:
        if (name := get_env_argument(run_config)) is None:
            raise UsageError("This run's environment was a Python object. Pass it again as env.")
        if registry.names_code(name) and run_config.env not in gymnasium.registry:
            raise UnconfirmedEnvError(name)
        env = run_config.env
    kwargs = dict(env_kwargs or {})
    if is_own or (for_training and callable(env) and run_config.env is None):
        kwargs = (options.env_kwargs or {}) | kwargs
    elif run_config.env != NO_SIMULATOR and (
        omitted := sorted((options.env_kwargs or {}).keys() - kwargs.keys())
    ):
        logger.warning(f"This is not the run's environment, so it gets no env_kwargs {omitted}.")
    if lost := [key for key, value in kwargs.items() if is_placeholder(value)]:
        raise UsageError(
            f"The keyword {lost[0]!r} was a Python object. Pass it again in env_kwargs."
        )
    if randomization is None and (is_own or for_training):
        randomization = run_config.randomization
    if not for_training:
        inputs = run_config.agent.policy_inputs(spec)
        required = tuple(x for x in spec.observations if x in inputs or x.name in spec.mask_leaves)
        spec = dataclasses.replace(spec, observations=required)
    return EnvFactory(
        env,
        kwargs,
        max_episode_steps or options.max_episode_steps,
        randomization or None,
        single_instance=spec.single_instance or not (is_own or for_training),
        action_repeat=spec.action_repeat,
        run_spec=spec,
        may_reset=spec.steps > 0 or not for_training,
    )


def open_eval_env(run_config: RunConfig, training: EnvFactory) -> EnvFactory | None:
    """Make the run's `eval_env`, unless it evaluates on the `training` environment."""
    env, kwargs = run_config.options.eval_env, run_config.options.eval_env_kwargs
    if not run_config.options.has_eval_env or (training.is_object and env is training.env):
        return None
    try:
        return open_run_env(run_config, training.env if env is None else env, kwargs)
    except UsageError as error:
        raise UsageError(f"eval_env: {error}") from None


def get_source_env(source: object, env: object) -> tuple[object, bool]:
    """Return `env`, or else that of a `Run` fresh from training; and whether it is the latter."""
    is_own = env is None and isinstance(source, Run) and source.env is not None
    return getattr(source, "env") if is_own else env, is_own  # noqa: B009
