"""What a run starts from: a dataset, a controller or an earlier run."""

import dataclasses

from foresail.agents import Agent
from foresail.agents.components.features import ARRAY_SETTINGS
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec, Start
from foresail.data.log import make_storage
from foresail.data.replay import Storage
from foresail.envs.no_simulator import NO_SIMULATOR
from foresail.evaluation.controllers import make_controller_factory
from foresail.runs.options import RunOptions
from foresail.runs.run import Run, open_run
from foresail.runs.run_config import RunConfig, is_placeholder
from foresail.training.warm_start import WarmStart

_REPLAY_AGENTS = "Use sac, td3, steve or dqn."


def get_start(options: RunOptions) -> Start:
    if options.controller is not None:
        return "controller"
    return "data" if options.data else "random" if options.init_from is None else "run"


def validate_start(agent: Agent, options: RunOptions, env: object) -> None:
    """Make the checks that need neither the environment nor the files."""
    is_offline, has_controller = options.steps == 0, options.controller is not None
    conflicts = {
        "steps=0 needs data to learn from.": is_offline and not options.data,
        "columns describes the files of data, and there are none.": options.columns
        and not options.data,
        "offline_updates needs data or a controller.": options.offline_updates
        and not (options.data or has_controller),
        f"{agent.name} learns only from its own latest steps, so it cannot use data or "
        f"offline_updates. {_REPLAY_AGENTS}": (options.data or options.offline_updates)
        and not agent.uses_replay,
        f"{agent.name} cannot learn from a controller. Use ppo, sac, td3, steve or dqn.": (
            has_controller and not (agent.uses_replay or hasattr(agent, "warmup_steps"))
        ),
        "A controller acts in the environment, so it needs steps above 0. To learn from it "
        "offline, record it first.": has_controller and is_offline,
        "A controller runs in this process, not on workers. Record it, and pass the table as "
        "data.": has_controller and options.workers,
        "data holds no sampled dynamics, so it cannot be combined with randomize.": options.data
        and options.randomize,
        "cost_limit is kept by feedback from new episodes, so it needs steps above 0.": is_offline
        and options.cost_limit is not None,
        "With no simulator, a run needs steps=0, data, and columns with action_bounds.": env
        == NO_SIMULATOR
        and not (is_offline and options.columns),
        "steps=0 never steps the environment, so evaluation needs eval_env.": is_offline
        and not options.has_eval_env
        and (options.eval_every or options.eval_episodes),
    }
    for message, applies in conflicts.items():
        if applies:
            raise UsageError(message)


def describe_missing_simulator(agent: Agent, options: RunOptions) -> RunOptions:
    """Return `options` with the spaces of the environment `none` as its keywords."""
    from foresail.data.columns import Columns

    columns = Columns.of(options.columns or {})
    if len(columns.action_bounds) != len(columns.action):
        raise UsageError(
            f"With no simulator, columns needs action_bounds: {len(columns.action)} pair(s) of "
            "[low, high], one for each action column."
        )
    spaces: dict[str, object] = {
        "observation_size": len(columns.observation),
        "action_bounds": list(map(list, columns.action_bounds)),
        "is_discrete": not agent.requires_continuous_actions,
    }
    return dataclasses.replace(options, env_kwargs=spaces)


def load_dataset(options: RunOptions, spec: Spec) -> Storage | None:
    if not options.data:
        return None
    from foresail.data.columns import Columns
    from foresail.data.dataset import read_logs

    if spec.stack:
        raise UsageError("data does not support stacked Atari frames.")
    columns = Columns.of(options.columns) if options.columns else None
    return make_storage(read_logs(options.data, columns, spec), spec)


def open_initial_run(agent: Agent, options: RunOptions) -> Run | None:
    if options.init_from is None or isinstance(options.init_from, Run):
        return options.init_from
    if not isinstance(options.init_from, str):
        raise UsageError(f"init_from must be a Run or its directory; got {options.init_from!r}.")
    parts = {"encoder": getattr(agent, "encoder", None)}
    return open_run(
        options.init_from, **parts if agent.name != Agent.name else {"agent": type(agent)}
    )


def inherit_architecture(agent: Agent, initial: Run, spec: Spec) -> Agent:
    """Take the settings that shape the weights from `initial`, unless they are set otherwise."""
    earlier, defaults = initial.agent.values(), type(agent)().values()
    visible = dataclasses.replace(
        initial.run_config.spec, observations=initial.run_config.spec.visible()
    )
    try:
        if len(spec.interpret_as(visible).observations) != len(spec.visible()):
            raise UsageError("This environment's observation has more parts.")
    except UsageError as error:
        raise UsageError(f"init_from needs the same spaces. {error}") from None
    names = [name for name in ARRAY_SETTINGS if name in earlier and name in defaults]
    for name in names:
        if (value := getattr(agent, name)) not in (defaults[name], earlier[name]):
            raise UsageError(f"init_from has {name}={earlier[name]!r}, so it cannot be {value!r}.")
    return dataclasses.replace(agent, **{name: earlier[name] for name in names})


def open_warm_start(
    run_config: RunConfig, step: int | None, known: WarmStart | None = None
) -> WarmStart:
    """Return what a run still needs at a checkpoint's `step`, or with `None` at its start."""
    options, agent, spec = run_config.options, run_config.agent, run_config.spec
    plan, start = agent.replay_plan(spec), known or WarmStart()
    if plan and options.data and (plan.hindsight or plan.prioritization):
        raise UsageError("data cannot be combined with hindsight or prioritization.")
    if options.controller is not None:
        if spec.compiled:
            raise UsageError(
                "A JAX environment's steps are compiled, so a controller cannot take them. Record "
                "it, and pass the table as data."
            )
        start = start._replace(controller=make_controller_factory(options.controller))
    if step is None and known is None:
        if is_placeholder(options.init_from):
            raise UsageError("This run's init_from was a Run object. Pass it again.")
        start = start._replace(
            dataset=load_dataset(options, spec), run=open_initial_run(agent, options)
        )
    return start
