"""Starting a run."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from foresail.agents import Agent
from foresail.api.run_setup import as_agent, plan_run
from foresail.api.warm_start import (
    describe_missing_simulator,
    load_dataset,
    open_initial_run,
    open_warm_start,
    validate_start,
)
from foresail.backend.compile_cache import use_compile_cache
from foresail.backend.notebooks import is_interactive, is_notebook
from foresail.backend.runtime import configure_jax, derive_seed
from foresail.backend.sharding import use_all_devices
from foresail.core.errors import UsageError
from foresail.core.extras import require_extra
from foresail.core.settings import validate_value
from foresail.envs.factory import EnvFactory
from foresail.envs.global_random import isolate_global_generators
from foresail.envs.no_simulator import NO_SIMULATOR
from foresail.evaluation.run_env import (
    open_eval_env,
)
from foresail.runs.array_files import TreeFile
from foresail.runs.directory import RunDirectory, require_unused
from foresail.runs.layout import Row, list_checkpoints, read_metrics
from foresail.runs.options import RunOptions
from foresail.runs.run import Run, RunPath
from foresail.runs.run_config import RunConfig
from foresail.training.callbacks import Callback, Callbacks, FunctionCallback, list_callbacks
from foresail.training.components import make_local_components
from foresail.training.outcome import RunInterrupted
from foresail.training.trainer import Trainer
from foresail.training.warm_start import WarmStart

type Steps = int | float | str | None

logger = logging.getLogger("foresail")


class PreparedRun(NamedTuple):
    run_config: RunConfig
    factory: EnvFactory
    warm_start: WarmStart


def train(
    agent: Agent | str,
    env: object,
    steps: Steps = None,
    *,
    out: RunPath | None = None,
    address: str | None = None,
    callback: Callbacks = None,
    progress: bool | None = None,
    explain: bool = False,
    **options: object,
) -> Run:
    """Train an agent on an environment.

    Args:
        agent: such as `SAC(memory="gru")`, or a name for its defaults.
        env: a name, a `gymnasium.Env`, a `VectorEnv`, a JAX environment, or a factory of one.
        steps: actions over all environments.
        out: the run directory to make. With `None`, nothing is written.
        address: the Ray cluster for `workers`. With `None`, they get a private one.
        callback: a `Callback`, a function that receives each row of metrics and stops the run by
            returning True, or a list of those.
        progress: show progress; by default only in a notebook.
        explain: print each of the agent's resolved defaults, with its reason, on standard error.
        **options: the fields of `RunOptions`, such as `seed`, `num_envs` and `eval_every`.
    """
    path = None if out is None else Path(out).absolute()  # The environment may change directory.
    callbacks = list_callbacks(callback)
    with (
        prepare_run(agent, env, steps, path, options, explain) as (run_config, factory, start),
        open_trainer(
            run_config, factory, None, start, address, path is not None, callbacks
        ) as trainer,
    ):
        if path is None:
            return finish_run(trainer, factory, None, callbacks, progress)
        with RunDirectory(path, run_config.options.keep_checkpoints) as directory:
            require_unused(path)  # Again, now that no other process can be starting.
            run_config.write(path)
            try:
                return finish_run(trainer, factory, directory, callbacks, progress)
            except UsageError:
                if not (any(list_checkpoints(path)) or read_metrics(path)):  # No progress is saved.
                    directory.discard()
                raise


@contextlib.contextmanager
def prepare_run(
    agent: Agent | str,
    env: object,
    steps: Any,
    out: Path | None,
    keywords: dict[str, Any],
    explain: bool = False,
) -> Iterator[PreparedRun]:
    """Validate a call of `train` and resolve its defaults, without writing anything."""
    configure_jax()
    agent, options = as_agent(agent), RunOptions(steps=steps, **keywords)
    if out is not None:
        require_unused(out)
    validate_start(agent, options, env)
    if options.control_period is not None:
        options = options.with_defaults(num_envs=1)
    if env == NO_SIMULATOR:
        options = describe_missing_simulator(agent, options)
    with (
        isolate_global_generators(derive_seed(options.seed, 3)),
        options.open_env(
            env,
            single_instance=options.num_envs == 1 and not options.workers,
            may_reset=options.steps != 0,
            rounds_integers=agent.requires_continuous_actions,
        ) as factory,
    ):
        start = WarmStart(
            load_dataset(options, factory.spec), None, open_initial_run(agent, options)
        )
        run_config = plan_run(agent, options, factory, explain, start)
        yield PreparedRun(run_config, factory, open_warm_start(run_config, None, start))


def finish_run(
    trainer: Trainer,
    factory: EnvFactory,
    directory: RunDirectory | None,
    callbacks: list[Callback],
    progress: bool | None,
    rows: Sequence[Row] = (),
) -> Run:
    """An interrupt returns the run so far to an interactive caller, and ends a script."""
    try:
        run = trainer.run(
            directory, callbacks, is_notebook() if progress is None else progress, rows
        )
    except RunInterrupted as interrupt:
        run = interrupt.run
        run.env = factory.env
        if not is_interactive():
            raise
        logger.warning(f"Interrupted at step {trainer.step:,}. foresail.resume(run) continues it.")
    run.env = factory.env
    return run


@contextlib.contextmanager
def open_trainer(
    run_config: RunConfig,
    factory: EnvFactory,
    checkpoint: TreeFile | None,
    warm_start: WarmStart,
    address: str | None,
    has_directory: bool,
    callbacks: list[Callback],
) -> Iterator[Trainer]:
    step, workers = checkpoint.notes["step"] if checkpoint else 0, run_config.options.workers
    require_workers(run_config, address)
    with contextlib.ExitStack() as stack:
        eval_factory = open_eval_env(run_config, factory)
        factories = [factory, stack.enter_context(eval_factory)] if eval_factory else [factory]
        # Compiled code contains the arrays that traced user code closes over, such as weights.
        traces_user_code = run_config.has_custom_parts or any(
            x.is_custom_jax_env for x in factories
        )
        stack.enter_context(use_compile_cache(has_directory and not traces_user_code))
        if workers:
            from foresail.distributed.connection import connect_to_ray

            actors = workers + bool(run_config.options.eval_every) + run_config.has_world_model
            stack.enter_context(connect_to_ray(address, actors))
            from foresail.distributed.components import open_remote_components

            components = stack.enter_context(
                open_remote_components(run_config, factory, eval_factory, step)
            )
        else:
            stack.enter_context(use_all_devices(run_config.spec.compiled))
            # A function has no `call_envs`, and may steer the environments through variables.
            is_local = not factory.is_from_library and any(
                isinstance(x, FunctionCallback) for x in callbacks
            )
            components = make_local_components(run_config, factory, eval_factory, step, is_local)
        trainer = Trainer(run_config, components, checkpoint, warm_start)
        if checkpoint is not None:
            checkpoint.arrays.clear()  # The trainer has its own copy.
        yield trainer


def require_workers(run_config: RunConfig, address: str | None) -> None:
    if run_config.options.workers:
        require_extra("ray", "ray")
    elif validate_value("address", address, str | None) is not None:
        raise UsageError("address names the Ray cluster for workers, and this run has none.")
