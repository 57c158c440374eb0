"""Several seeds of one run, with a process on each core.

Each seed is a complete run. All `run.json` files are written first, so starting is the same as
resuming: a process resumes one directory.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from foresail.agents import Agent
from foresail.api.resume import read_resumed_config, resume
from foresail.api.run_setup import set_total_steps
from foresail.api.train import Steps, prepare_run, require_workers
from foresail.backend.process_pool import ProcessPool, make_exit_error
from foresail.core.errors import UsageError
from foresail.core.settings import Size, validate_value
from foresail.envs.descriptor import EnvDescriptor
from foresail.envs.factory import EnvFactory
from foresail.evaluation.run_env import open_eval_env, open_run_env
from foresail.runs.files import require_no_external_links
from foresail.runs.layout import CONFIG, list_seed_directories, read_metrics
from foresail.runs.options import OBJECT_OPTIONS
from foresail.runs.run import Run, RunPath, open_run
from foresail.runs.run_config import CUSTOM_PARTS, RunConfig
from foresail.training.callbacks import Callbacks, list_callbacks
from foresail.training.components import validate_run
from foresail.training.progress import Progress


def train_seeds(
    agent: Agent | str,
    env: object,
    steps: Steps = None,
    *,
    seeds: int,
    out: RunPath,
    address: str | None = None,
    callback: Callbacks = None,
    progress: bool = False,
    explain: bool = False,
    **options: object,
) -> list[Run]:
    """Train `seeds` runs into `out/seed-0` and so on, with the seeds `seed + k`. See `train`.

    Each seed's process gets a copy of `callback`.
    """
    list_callbacks(callback)
    seeds, path = validate_value("seeds", seeds, Size), Path(out).absolute()
    with ProcessPool(seeds, __name__) as pool:
        with prepare_run(agent, env, steps, path, options, explain) as (run_config, factory, _):
            descriptor = make_env_descriptor(run_config, factory, address)
        directories = write_seeds(run_config, path, seeds)
        keywords = {"address": address, "callback": callback} | get_objects(run_config)
        finish(pool, directories, descriptor, keywords, run_config.spec.steps if progress else None)
    return [open_run(directory, agent=run_config.agent) for directory in directories]


def resume_seeds(
    path: RunPath,
    steps: Steps = None,
    *,
    env: object = None,
    env_kwargs: dict[str, object] | None = None,
    from_step: int | None = None,
    address: str | None = None,
    callback: Callbacks = None,
    progress: bool = False,
    **changes: object,
) -> list[Run]:
    """Continue every seed in a directory. One that fails does not stop the others."""
    path = Path(path).absolute()
    if not (directories := list_seed_directories(path)):
        raise UsageError(f"{path} holds no seeds.")
    for directory in directories:
        require_no_external_links(path, directory.name)
    with ProcessPool(len(directories), __name__) as pool:
        run_config = _read_first_intact_config(directories, changes)
        with open_run_env(run_config, env, env_kwargs, for_training=True) as factory:
            descriptor = EnvDescriptor.of(factory)
        total = (run_config if steps is None else set_total_steps(run_config, steps)).spec.steps
        keywords = {
            "steps": steps,
            "from_step": from_step,
            "address": address,
            "callback": callback,
            **changes,
        }
        finish(pool, directories, descriptor, keywords, total if progress else None)
    custom = {name: x for name, x in changes.items() if name in CUSTOM_PARTS}
    return [open_run(directory, **custom) for directory in directories]


def _read_first_intact_config(directories: list[Path], changes: dict[str, object]) -> RunConfig:
    for directory in directories[:-1]:
        with contextlib.suppress(UsageError):  # That seed's own process reports the error.
            return read_resumed_config(directory, dict(changes))
    return read_resumed_config(directories[-1], dict(changes))


def make_env_descriptor(
    run_config: RunConfig, factory: EnvFactory, address: str | None
) -> EnvDescriptor:
    """Return the environment for other processes, after the checks that all of them would fail."""
    if factory.is_object and factory.is_single_instance:
        raise UsageError("Each run needs an environment of its own. Pass a name or a factory.")
    require_workers(run_config, address)
    validate_run(run_config, factory)
    if (eval_factory := open_eval_env(run_config, factory)) is not None:
        eval_factory.close()
    return EnvDescriptor.of(factory)


def get_objects(run_config: RunConfig) -> dict[str, object]:
    """Return the keywords that `resume` needs again, because `run.json` holds no code."""
    options = {
        name: getattr(run_config.options, name) for name in (*OBJECT_OPTIONS, "eval_env_kwargs")
    }
    return {"agent": run_config.agent} | {k: x for k, x in options.items() if x is not None}


def write_seeds(run_config: RunConfig, out: Path, seed_count: int) -> list[Path]:
    directories = [out / f"seed-{k}" for k in range(seed_count)]
    for k, directory in enumerate(directories):
        if not (directory / CONFIG).exists():
            options = dataclasses.replace(run_config.options, seed=run_config.options.seed + k)
            dataclasses.replace(run_config, options=options).write(directory)
    return directories


def finish(
    pool: ProcessPool,
    directories: list[Path],
    descriptor: EnvDescriptor,
    keywords: dict[str, Any],
    steps_per_run: int | None,
) -> None:
    """Resume each directory. With `steps_per_run`, show progress."""
    with contextlib.ExitStack() as stack:
        total = (steps_per_run or 0) * len(directories)
        display = stack.enter_context(Progress(total)) if total else None

        def show_progress() -> None:
            if display is not None and display.is_due:
                display.show(
                    sum(row["step"] for x in directories for row in read_metrics(x)[-1:]), {}
                )

        calls: list[Callable[[], object]] = [
            functools.partial(_resume_seed, path, descriptor, keywords) for path in directories
        ]
        statuses = pool.run(calls, show_progress)
    if any(statuses):
        pairs = zip(directories, statuses, strict=True)
        message = "; ".join(
            f"{path} ended with status {status}" for path, status in pairs if status
        )
        raise make_exit_error(
            statuses, message + ". The other runs are complete." * (0 in statuses)
        )


def _resume_seed(directory: Path, descriptor: EnvDescriptor, keywords: dict[str, Any]) -> None:
    with descriptor.unpack() as env:
        resume(directory, env=env, env_kwargs=descriptor.kwargs, **keywords)
