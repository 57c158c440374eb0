"""From a call of `train` or `resume` to its `RunConfig`, with every default resolved."""

import dataclasses
import sys

from gymnasium.vector import VectorEnv

from foresail.agents import Agent, get_agent_class
from foresail.agents.components.optimizer import validate_schedules
from foresail.api.warm_start import get_start, inherit_architecture
from foresail.backend.runtime import require_memory
from foresail.core.errors import UsageError
from foresail.core.settings import PositiveInt, validate_value
from foresail.core.spaces import Spec
from foresail.envs.factory import EnvFactory
from foresail.envs.registry import identify_env
from foresail.runs.options import RunOptions
from foresail.runs.run_config import RunConfig
from foresail.training.warm_start import WarmStart

_ROLLOUT_LENGTH, _EVALUATION_COUNT, EVALUATION_EPISODES = 32, 10, 5
_MIN_OFFLINE_UPDATES, _MAX_OFFLINE_UPDATES = 3000, 50_000


def as_agent(agent: object) -> Agent:
    agent = get_agent_class(agent)() if isinstance(agent, str) else agent
    if not isinstance(agent, Agent):
        raise UsageError(f"agent must be an agent, such as foresail.SAC(); got {agent!r}.")
    return agent


def plan_run(
    agent: Agent,
    options: RunOptions,
    factory: EnvFactory,
    explain: bool = False,
    warm_start: WarmStart | None = None,
) -> RunConfig:
    steps = agent.default_steps if options.steps is None else options.steps
    dataset, _, initial_run = warm_start or WarmStart()
    if initial_run is not None:
        agent = inherit_architecture(agent, initial_run, factory.spec)
    spec = dataclasses.replace(
        factory.spec,
        steps=steps,
        workers=options.workers,
        single_instance=factory.is_single_instance,
        start=get_start(options),
        dataset_size=0 if dataset is None else len(dataset.rows.action),
    )
    if options.control_period is not None:
        _validate_real_time(agent, options, factory)
    spec = dataclasses.replace(spec, num_envs=_count_envs(agent, options, factory, spec))
    requests = (options.eval_every, options.eval_episodes, options.stop_at_return)
    is_shared = factory.is_single_instance and not options.has_eval_env
    if is_shared and steps and requests == (None, None, None):
        options = dataclasses.replace(options, eval_every=0)  # `steps` bounds a real system's use.
    defaulted_options = ("eval_every",) * (options.eval_every is None)
    options = options.with_defaults(
        steps=steps,
        num_envs=spec.num_envs,
        eval_every=_compute_eval_interval(steps, options),
        offline_updates=_count_offline_updates(spec) * agent.uses_replay,
        eval_episodes=EVALUATION_EPISODES,
    )
    options.validate_stop_condition()
    if options.stop_at_return is not None and is_shared and isinstance(factory.first, VectorEnv):
        raise UsageError(
            "stop_at_return needs an instance to evaluate. Pass a factory of the VectorEnv."
        )
    if options.workers and not agent.tolerates_policy_lag:
        raise UsageError("reinforce cannot learn from a policy that lags. With workers, use ppo.")
    if explain:
        for name, value, reason in agent.explain_defaults(spec):
            print(f"{name} = {value}: {reason}", file=sys.stderr)
    agent = agent.resolve(spec).with_defaults(rollout_length=_ROLLOUT_LENGTH)
    validate_schedules(agent)
    require_memory(
        (agent.rollout_length or 1) * spec.num_envs * spec.observation_bytes,
        "A rollout",
        "Lower num_envs or rollout_length.",
        on_device=False,
    )
    identity, preprocessing = identify_env(factory.env), factory.preprocessing
    return RunConfig(
        agent,
        options,
        spec,
        factory.name,
        preprocessing,
        identity,
        factory.module,
        defaulted_options,
    )


def set_total_steps(run_config: RunConfig, steps: int | float | str) -> RunConfig:
    """Return the run with a new total, which lifts `stop_at_return`."""
    total = validate_value("steps", steps, PositiveInt)
    options = dataclasses.replace(run_config.options, steps=total, stop_at_return=None)
    spec = dataclasses.replace(run_config.spec, steps=total)
    if "eval_every" in run_config.defaulted_options:
        options = dataclasses.replace(options, eval_every=_compute_eval_interval(total, options))
    return dataclasses.replace(run_config, options=options, spec=spec)


def set_env(run_config: RunConfig, factory: EnvFactory, is_other_env: bool) -> RunConfig:
    """Return the run as it continues in `factory`'s environment, which has to fit it."""
    spec, fixed_count = run_config.spec, _get_fixed_count(factory, run_config.options.workers)
    if fixed_count not in (None, spec.num_envs) or factory.spec.compiled != spec.compiled:
        expected, actual = ("JAX" if x.compiled else "Gymnasium" for x in (spec, factory.spec))
        raise UsageError(
            f"Expected num_envs={spec.num_envs} ({expected}), got "
            f"{fixed_count or spec.num_envs} ({actual})."
        )
    spec = dataclasses.replace(spec, single_instance=factory.is_single_instance)
    if factory.kwargs or is_other_env:
        options = dataclasses.replace(run_config.options, env_kwargs=factory.kwargs or None)
        run_config = dataclasses.replace(run_config, options=options)
    if is_other_env:
        identity, module = identify_env(factory.env), factory.module
        run_config = dataclasses.replace(
            run_config, env=factory.name, env_identity=identity, env_module=module
        )
    return dataclasses.replace(run_config, spec=spec)


def _compute_eval_interval(steps: int, options: RunOptions) -> int:
    return max(steps // _EVALUATION_COUNT, 1) if steps or options.has_eval_env else 0


def _validate_real_time(agent: Agent, options: RunOptions, factory: EnvFactory) -> None:
    requests_evaluation = (
        options.eval_every or options.eval_episodes or options.stop_at_return is not None
    )
    is_shared = factory.is_single_instance and not options.has_eval_env
    conflicts = {
        "a Gymnasium environment, as one instance in this process": factory.spec.compiled
        or options.workers
        or options.num_envs != 1
        or isinstance(factory.first, VectorEnv),
        "another agent than reinforce, since the policy lags": not agent.tolerates_policy_lag,
        "action_repeat=1; lengthen the period instead": options.action_repeat > 1,
        "eval_env to evaluate, since the system never stops": requests_evaluation and is_shared,
    }
    for requirement, is_violated in conflicts.items():
        if is_violated:
            raise UsageError(f"control_period needs {requirement}.")


def _count_offline_updates(spec: Spec) -> int:
    if spec.dataset_size:
        return min(max(spec.dataset_size // 4, _MIN_OFFLINE_UPDATES), _MAX_OFFLINE_UPDATES)
    return _MIN_OFFLINE_UPDATES * (spec.start == "controller")


def _count_envs(agent: Agent, options: RunOptions, factory: EnvFactory, spec: Spec) -> int:
    workers, fixed_count = max(options.workers, 1), _get_fixed_count(factory, options.workers)
    if fixed_count and options.num_envs not in (None, fixed_count):
        raise UsageError(
            f"num_envs is {options.num_envs}, but the environment is an object that gives "
            f"{fixed_count}. Pass a name or a factory, so that more can be made."
        )
    if (options.num_envs or workers) < workers:
        raise UsageError(f"num_envs counts all environments, and {workers} workers need one each.")
    return options.num_envs or fixed_count or -(-agent.default_num_envs(spec) // workers) * workers


def _get_fixed_count(factory: EnvFactory, workers: int) -> int | None:
    """Return the number of environments in the run, if it cannot be chosen."""
    if workers and factory.is_single_instance:
        raise UsageError("Each worker needs an environment of its own. Pass a name or a factory.")
    return factory.fixed_count and factory.fixed_count * max(workers, 1)
