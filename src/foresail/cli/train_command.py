"""`foresail train`."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from foresail.api.seeds import train_seeds
from foresail.api.train import train
from foresail.cli.agent_call import AgentCall, make_directory_name, parse_agent_call
from foresail.cli.parsing import wrap_api_call
from foresail.cli.summary import print_resume_hint, print_summary
from foresail.core.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Call(AgentCall):
    out: Path | None = None
    """The run directory; a new one under runs/ by default."""
    seeds: int | None = None
    """Train this many seeds, one on each core at a time, into seed-0/ and so on."""
    address: str | None = None
    """HOST:PORT of the Ray cluster for the workers; a private one by default."""
    explain: bool = False
    """Print each of the agent's resolved defaults, with its reason."""


def main(arguments: list[str]) -> None:
    given = parse_agent_call(Call, "train", arguments)
    call = given.call
    with (
        contextlib.nullcontext(call.out)
        if call.out
        else _reserve_directory(make_directory_name(given)) as out,
        wrap_api_call("train", arguments),
        print_resume_hint(out, call.env, call.address),
    ):
        print(f"Training {given.agent.name} on {call.env} into {out}", file=sys.stderr)
        options: dict = given.run.values() | {
            "out": out,
            "address": call.address,
            "progress": True,
            "explain": call.explain,
        }
        if call.seeds is None:
            runs = [train(given.agent, call.env, **options)]
        else:
            runs = train_seeds(given.agent, call.env, seeds=call.seeds, **options)
    print_summary(out, runs, call.env, call.address)


@contextlib.contextmanager
def _reserve_directory(stem: str) -> Iterator[Path]:
    """Create a directory that no simultaneous command gets, and remove it if it stays empty."""
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists(follow_symlinks=False):
                raise UsageError(f"Cannot write to {path}: {error}") from None
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.rmdir()
            path.parent.rmdir()
