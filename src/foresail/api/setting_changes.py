"""New settings for a run that resumes. Those that its stored arrays depend on are refused."""

import dataclasses

import jax

from foresail.agents import Agent
from foresail.agents.components.features import ARRAY_SETTINGS
from foresail.agents.components.optimizer import validate_schedules
from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.spaces import Spec
from foresail.core.stored_names import list_stored_names
from foresail.runs.options import RunOptions
from foresail.runs.run_config import RunConfig, is_placeholder, serialize_value
from foresail.training.state_layout import StateLayout

CHANGEABLE_OPTIONS = (
    *("eval_every", "eval_episodes", "eval_env", "eval_env_kwargs", "stop_at_return"),
    *(
        "checkpoint_seconds",
        "keep_checkpoints",
        "env_processes",
        "cost_limit",
        "controller",
        "init_from",
    ),
)
_REPLAY_SETTINGS = ("replay_size", "rollout_length", "hindsight")


def apply_changes(run_config: RunConfig, changes: dict[str, object], step: int) -> RunConfig:
    """Return the run with `changes`, and with a record of them at `step`."""
    agent, options, spec = run_config.agent, run_config.options, run_config.spec
    current, record = agent.values() | options.values(), dict[str, object]()
    for name, value in changes.items():
        if name not in current:
            raise make_unknown_name_error(f"{agent.name} option", name, current)
        is_option = name in RunOptions.get_field_types()
        changed = dataclasses.replace(options if is_option else agent, **{name: value})  # type: ignore[arg-type]
        old, new = current[name], getattr(changed, name)
        if new is old or new == old:
            continue
        if isinstance(changed, RunOptions):
            changes_layout = name == "cost_limit" and None in (old, new)
            is_allowed, options = name in CHANGEABLE_OPTIONS and not changes_layout, changed
        else:
            validate_schedules(changed := changed.resolve(spec))
            is_allowed, agent = _keeps_arrays(agent, changed, name, spec), changed
        if not is_allowed:
            raise UsageError(
                f"The run's stored arrays depend on {name}, so it cannot change from {old!r} to "
                f"{new!r}. To start a new run from this one's weights, use init_from."
            )
        if not (is_placeholder(old) and is_placeholder(serialize_value(new))):
            record[name] = serialize_value([old, new])
    options.validate_stop_condition()
    return dataclasses.replace(
        run_config,
        agent=agent,
        options=options,
        spec=dataclasses.replace(spec, cost_limit=options.cost_limit),
        defaulted_options=tuple(x for x in run_config.defaulted_options if x not in changes),
        setting_changes=(*run_config.setting_changes, *[{"step": step} | record] * bool(record)),
    )


def _keeps_arrays(old: Agent, new: Agent, name: str, spec: Spec) -> bool:
    def describe_arrays(agent: Agent) -> object:
        state, plan = StateLayout(agent, spec).shapes.tree, agent.replay_plan(spec)
        shapes = [x.shape for x in jax.tree.leaves(state)]
        return list(list_stored_names(state)), shapes, bool(plan and plan.prioritization)

    if name in ("preset", "optimizer", *ARRAY_SETTINGS) or (
        old.uses_replay and name in _REPLAY_SETTINGS
    ):
        return False
    return describe_arrays(old) == describe_arrays(new)
