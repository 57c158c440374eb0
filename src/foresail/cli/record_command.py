"""`foresail record`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from foresail.cli.parsing import parse, wrap_api_call
from foresail.evaluation.recording import record_dataset


@dataclasses.dataclass(frozen=True)
class Call:
    """Log a controller's or a run's steps as the table that train --data reads."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A Gymnasium id, or path/to/file.py:Name."""
    steps: int
    """The number of actions."""
    out: Path
    """A new .csv or .parquet file."""
    controller: Annotated[str | None, tyro.conf.arg(metavar="FILE.py:NAME")] = None
    """A class, made anew for each episode, or a function from an observation to an action."""
    run: Path | None = None
    """A run directory, whose policy acts in place of a controller."""
    action_noise: float = 0.0
    """A standard deviation in half-ranges; if discrete, the probability of a random action."""
    seed: int = 0
    """The seed of the episodes and the noise."""
    env_kwargs: dict[str, object] | None = None
    """Keywords for the environment, as a JSON object."""
    max_episode_steps: int | None = None
    """Truncate episodes after this many steps."""
    action_repeat: int | None = None
    """Take each action for this many steps; by default as the run does."""
    ignore_keys: tuple[str, ...] = ()
    """Observation keys to omit, such as text."""


def main(arguments: list[str]) -> None:
    call = parse(Call, "record", arguments)
    with wrap_api_call("record", arguments):
        out = record_dataset(**vars(call))
    print(f"Wrote {call.steps:,} steps to {out}")
