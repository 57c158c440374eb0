"""What `train` and `resume` print when they end."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from foresail.cli.parsing import format_command
from foresail.core.errors import UsageError, escape_control_characters
from foresail.envs.no_simulator import NO_SIMULATOR
from foresail.evaluation.run_env import get_env_argument
from foresail.reporting.statistics import describe_scores
from foresail.runs.layout import list_checkpoints, list_seed_directories, read_json
from foresail.runs.run import Run


def print_summary(directory: Path, runs: list[Run], env: str | None, address: str | None) -> None:
    paths = list_seed_directories(directory) or [directory]
    for path, run in zip(paths, runs, strict=True):
        print(escape_control_characters(f"{path}: {_describe_run(run)}"))
    if len(scores := [run.delivery["eval_return"] for run in runs if run.delivery]) > 1:
        print(f"Over {len(scores)} seeds: {describe_scores(scores)}")
    run_config = runs[0].run_config
    env, total = env or run_config.env, 2 * run_config.spec.steps
    if run_config.env_module and env == run_config.env:
        env = get_env_argument(run_config)
    resume = format_command("resume", directory, env, address, run_config.options.values())
    commands = [
        format_command("eval", paths[0], env),
        format_command("report", directory),
        format_command("video", paths[0], env),
        format_command("export", paths[0]),
        f"{resume} --steps {total or runs[0].agent.default_steps // 10}",
    ]
    print("Next:", *commands[1::2] if env == NO_SIMULATOR else commands, sep="\n  ")


def _describe_run(run: Run) -> str:
    last, delivery = run.metrics[-1], run.delivery or {}
    work = f"{last['step']:,} steps" if last["step"] else f"{last['updates']:,} offline updates"
    text = f"{work} in {last['seconds']:,.1f} s"
    if eval_steps := sum(row.get("eval_steps", 0) for row in [*run.metrics, delivery]):
        text += f", and {eval_steps:,} steps of evaluation on the same instance"
    if not last.get("updates") and run.run_config.spec.start != "run":
        text += "; no update was made, so the policy is untrained"
    if delivery.get("policy") == "best":
        text += f"; it delivers the policy of step {delivery['step']:,}"
    if delivery:
        text += f"; evaluation return {delivery['eval_return']:.5g}"
    elif (
        last["step"]
        and run.run_config.spec.single_instance
        and not run.run_config.options.eval_every
    ):
        text += "; a single instance is evaluated only with --eval-every or --eval-episodes"
    if "eval_success_rate" in delivery:
        text += f", success rate {delivery['eval_success_rate']:.2f}"
    if "eval_cost" in delivery:
        text += f", cost {delivery['eval_cost']:.5g}"
    if delivery.get("keeps_cost_limit") is False:
        text += f"; no policy kept the cost limit of {run.run_config.spec.cost_limit:g}"
    if "eval_mode_return" in last and delivery.get("policy") == "last":
        text += (
            f"; the policy samples its actions, as its mode scores {last['eval_mode_return']:.5g}"
        )
    return text


@contextlib.contextmanager
def print_resume_hint(run: Path, env: str | None, address: str | None) -> Iterator[None]:
    """If the run stops early, print the command that resumes it."""
    try:
        yield
    except UsageError:
        raise
    except BaseException:
        saved, seeds = list_checkpoints(run), list_seed_directories(run)
        if saved or seeds:
            at = f" at step {max(saved):,}" if saved else ""
            options = None
            with contextlib.suppress(UsageError):  # A corrupt seed must not hide the first error.
                options = read_json((seeds or [run])[0])["options"]
            command = format_command("resume", run, env, address, options)
            print(f"The run is saved{at}. To go on: {command}", file=sys.stderr)
        raise
