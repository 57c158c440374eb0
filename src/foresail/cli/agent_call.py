"""The arguments of `train` and `tune`: an agent, an environment, and the options of both."""

import argparse
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Protocol

import tyro

from foresail.agents import AGENTS, Agent, get_agent_class
from foresail.cli.parsing import parse
from foresail.core.errors import UsageError
from foresail.runs.options import RunOptions
from foresail.runs.settings_file import read_config


@dataclasses.dataclass(frozen=True)
class AgentCall:
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A Gymnasium id, path/to/file.py:Name, gymnax/Name, playground/Name or envpool/Name."""
    config: Path | None = None
    """A TOML file of these options. Flags override it, and it overrides the preset."""


class ParsedAgentCall[Call: AgentCall](Protocol):
    call: Call
    run: RunOptions
    agent: Agent


def make_settings_target(command: str, fields: Sequence[tuple] = (), **defaults: object) -> type:
    """Return a dataclass with `fields`, and a field for each group of settings in `defaults`."""
    groups = [(name, type(x), dataclasses.field(default=x)) for name, x in defaults.items()]
    return dataclasses.make_dataclass(command, [*fields, *groups])


def parse_agent_call[Call: AgentCall](
    call: type[Call], command: str, arguments: list[str]
) -> ParsedAgentCall[Call]:
    make_target = functools.partial(make_settings_target, command, [("call", call)])
    if not arguments or arguments[0].startswith("-"):
        advice = f"Agents: {', '.join(AGENTS)}. For the options of one: foresail {command} AGENT -h"
        if {"-h", "--help"}.isdisjoint(arguments):
            raise UsageError(f"{command} takes AGENT and ENV first. {advice}")
        parse(make_target(run=RunOptions()), f"{command} AGENT", ["--help"], description=advice)
    name, kind = arguments[0], get_agent_class(arguments[0])
    # The preset and the file decide the defaults that the other flags override.
    base_parser = argparse.ArgumentParser(f"foresail {command}", add_help=False, allow_abbrev=False)
    base_parser.add_argument("--preset")
    base_parser.add_argument("--config")
    base, _ = base_parser.parse_known_args(arguments[1:])
    settings, options = read_config(base.config, kind) if base.config else ({}, {})
    settings |= {"preset": base.preset} if base.preset else {}
    defaults = make_target(run=RunOptions(**options), agent=kind(**settings))
    return parse(defaults, f"{command} {name}", arguments[1:], description=kind.__doc__)


def make_directory_name(given: ParsedAgentCall) -> str:
    return f"{given.agent.name}-" + re.sub(r"[^\w.-]+", "-", given.call.env.rpartition(":")[2])
