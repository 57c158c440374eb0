"""`foresail resume`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import tyro

from foresail.api.resume import resume
from foresail.api.seeds import resume_seeds
from foresail.cli.agent_call import make_settings_target
from foresail.cli.parsing import RunArgument, format_flag, parse, wrap_api_call
from foresail.cli.summary import print_resume_hint, print_summary
from foresail.runs.layout import list_seed_directories
from foresail.runs.options import RunOptions
from foresail.runs.run_config import RunConfig


@dataclasses.dataclass(frozen=True)
class Call:
    """Continue a run from its checkpoint. The options of train that leave its arrays alone can
    change too, such as --learning-rate, --eval-every and --eval-env."""

    run: RunArgument
    """The run directory."""
    steps: int | None = None
    """A new total of steps."""
    env: str | None = None
    """The environment, if it was given as a file or module."""
    env_kwargs: dict[str, object] | None = None
    """Keywords for the environment, over the run's own. The run records them."""
    from_step: Annotated[int | None, tyro.conf.arg(name="from")] = None
    """The step of an earlier checkpoint."""
    address: str | None = None
    """HOST:PORT of the Ray cluster for the run's workers; a private one by default."""


def _split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separate the flags of `Call`, with their values, from those of changed settings."""
    own_flags = {"--help", "--from", *(format_flag(x.name) for x in dataclasses.fields(Call))}
    own, others, is_own = list[str](), list[str](), True
    for argument in arguments:
        if argument.startswith("--"):
            is_own = argument.partition("=")[0].replace("_", "-") in own_flags
        (own if is_own else others).append(argument)
    return own, others


def _parse_changes(run: Path, arguments: list[str]) -> dict[str, Any]:
    agent = RunConfig.read((list_seed_directories(run) or [run])[0]).agent
    given: Any = parse(
        make_settings_target("resume", run=RunOptions(), agent=agent), "resume RUN", arguments
    )
    flags = {x.partition("=")[0].replace("_", "-").replace("--no-", "--") for x in arguments}
    values = given.run.values() | given.agent.values()
    return {name: value for name, value in values.items() if format_flag(name) in flags}


def main(arguments: list[str]) -> None:
    own_arguments, other_arguments = _split_arguments(arguments)
    call = parse(Call, "resume", own_arguments)
    changes = _parse_changes(call.run, other_arguments) if other_arguments else {}
    with wrap_api_call("resume", arguments), print_resume_hint(call.run, call.env, call.address):
        resume_function = resume_seeds if list_seed_directories(call.run) else resume
        runs = resume_function(
            call.run,
            call.steps,
            env=call.env,
            env_kwargs=call.env_kwargs,
            from_step=call.from_step,
            address=call.address,
            progress=True,
            **changes,
        )
    print_summary(call.run, runs if isinstance(runs, list) else [runs], call.env, call.address)
