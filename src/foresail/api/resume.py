"""Continuing a run."""

import contextlib
import dataclasses
from pathlib import Path

from foresail.api.run_setup import set_env, set_total_steps
from foresail.api.setting_changes import apply_changes
from foresail.api.train import Steps, finish_run, open_trainer
from foresail.api.warm_start import open_warm_start
from foresail.backend.runtime import configure_jax, derive_seed
from foresail.core.errors import UsageError
from foresail.core.settings import NonNegativeInt, PositiveInt, validate_value
from foresail.envs.global_random import isolate_global_generators
from foresail.envs.registry import names_code
from foresail.evaluation.run_env import (
    UnconfirmedEnvError,
    get_source_env,
    is_run_env,
    open_run_env,
)
from foresail.runs.array_files import TreeFile
from foresail.runs.directory import RunDirectory, open_checkpoint
from foresail.runs.layout import list_checkpoints, read_json, read_metrics
from foresail.runs.options import CODE_OPTIONS, OBJECT_OPTIONS
from foresail.runs.run import Run, RunPath, require_plausible_sizes
from foresail.runs.run_config import RunConfig, is_placeholder, serialize_value
from foresail.training.callbacks import Callbacks, list_callbacks


def resume(
    path: Run | RunPath,
    steps: Steps = None,
    *,
    env: object = None,
    env_kwargs: dict[str, object] | None = None,
    from_step: int | None = None,
    address: str | None = None,
    callback: Callbacks = None,
    progress: bool | None = None,
    **changes: object,
) -> Run:
    """Continue a run from its newest intact checkpoint, or from the one at `from_step`.

    A run with no directory stays as it is, and the result is a new one.

    Args:
        steps: a new total.
        env: needed for a run from its directory, unless the environment is a registered id.
        **changes: new settings, such as `learning_rate`. A run from its directory also needs its
            Python objects again: a custom `agent`, `encoder` or `optimizer`, schedules, and an
            `eval_env` or `controller`.
    """
    configure_jax()
    from_step = validate_value("from_step", from_step, NonNegativeInt | None)
    callbacks, (env, is_own) = list_callbacks(callback), get_source_env(path, env)
    source = path if isinstance(path, Run) else None
    location = source.path if source else Path(path).absolute()  # type: ignore[arg-type]
    with contextlib.ExitStack() as stack:
        recorded = read_resumed_config(path, changes)
        run_config = recorded if steps is None else set_total_steps(recorded, steps)
        directory = None
        if location is not None:
            keep_count = validate_value(
                "keep_checkpoints",
                changes.get("keep_checkpoints", recorded.options.keep_checkpoints),
                PositiveInt,
            )
            directory = stack.enter_context(RunDirectory(location, keep_count))
        checkpoint = _open_start(source, location, from_step)
        step = checkpoint.notes["step"] if checkpoint else 0
        if checkpoint is not None:
            require_plausible_sizes(run_config, checkpoint)
        if step >= run_config.spec.steps + run_config.spec.num_envs:
            raise UsageError(f"steps is the run's total, and it has already taken {step:,}.")
        run_config = apply_changes(run_config, changes, step)
        run_config.require_training_parts()
        if source is None or source.env is None:
            _require_confirmed_code(run_config, changes)
        stack.enter_context(isolate_global_generators(derive_seed(run_config.options.seed, 3)))
        is_other_env = bool(isinstance(env, str) and recorded.env and not is_run_env(recorded, env))
        factory = stack.enter_context(
            open_run_env(run_config, env, env_kwargs, for_training=True, is_own=is_own)
        )
        run_config = set_env(run_config, factory, is_other_env)
        warm_start = open_warm_start(run_config, step if checkpoint else None)
        trainer = stack.enter_context(
            open_trainer(
                run_config,
                factory,
                checkpoint,
                warm_start,
                address,
                location is not None,
                callbacks,
            )
        )
        has_new_task = is_other_env or _describe_task(run_config) != _describe_task(recorded)
        if has_new_task:
            trainer.best = None  # Its score was measured on another task.
        if directory is not None:
            if has_new_task or step < max(list_checkpoints(directory.path), default=0):
                directory.archive_history(step)
            run_config.write(directory.path)
        rows = source.metrics if source and location is None else ()
        return finish_run(trainer, factory, directory, callbacks, progress, rows)


def read_resumed_config(source: Run | RunPath, changes: dict[str, object]) -> RunConfig:
    """Return a run's record. Those of `changes` that supply its Python objects are removed."""
    if not isinstance(source, Run):
        directory, parts = Path(source), {}
    elif source.path is None:
        return source.run_config
    else:  # The directory may have been resumed since.
        directory, parts = source.path, {"agent": source.agent}
    settings = read_json(directory)["settings"]
    names = [x for x in changes if x == "agent" or is_placeholder(settings.get(x))]
    objects = {
        name: changes.pop(name)
        for name in names
        if not isinstance(changes[name], float | int | str)
    }
    if "agent" in parts:
        known = {
            k: x for k, x in parts["agent"].values().items() if is_placeholder(settings.get(k))
        }
        objects = {"agent": type(parts["agent"]), **known} | objects
    run_config = RunConfig.read(directory, **objects)
    if isinstance(source, Run) and source.env is not None:
        options = {
            x: getattr(source.run_config.options, x)
            for x in (*OBJECT_OPTIONS, "env_kwargs", "eval_env_kwargs")
        }
        run_config = dataclasses.replace(
            run_config, options=dataclasses.replace(run_config.options, **options)
        )
    return run_config


def _open_start(source: Run | None, directory: Path | None, step: int | None) -> TreeFile | None:
    """Return the checkpoint. A run killed before its first loses nothing by starting again."""
    if directory is not None:
        has_started = step is not None or list_checkpoints(directory) or read_metrics(directory)
        return open_checkpoint(directory, step) if has_started else None
    assert source is not None
    checkpoint = source.open_checkpoint()
    if step not in (None, last_step := checkpoint.notes["step"]):
        raise UsageError(f"A run with no directory has only the checkpoint at step {last_step}.")
    return checkpoint


def _require_confirmed_code(run_config: RunConfig, given: dict[str, object]) -> None:
    """A run directory never decides what code runs."""
    for name in (x for x in CODE_OPTIONS if x not in given):
        value = getattr(run_config.options, name)
        if isinstance(value, str) and names_code(value):
            raise UnconfirmedEnvError(value, name)
        if not isinstance(value, str | None):
            raise UsageError(f"This run's {name} was a Python object. Pass it again as {name}.")


def _describe_task(run_config: RunConfig) -> object:
    """Return what an evaluation's score depends on, besides the training environment's name."""
    options = run_config.options
    keywords = options.env_kwargs or {}, options.eval_env_kwargs or {}
    return serialize_value([keywords, options.eval_env, options.cost_limit])
