"""What the commands share: tyro's rules, and commands printed for the user to paste."""

import contextlib
import dataclasses
import json
import shlex
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from foresail.agents.components.settings import OptimizerChoice, Schedule
from foresail.core.errors import UsageError, escape_control_characters
from foresail.core.leaves import UnsupportedKeysError
from foresail.core.sb3_names import get_sb3_hint
from foresail.core.settings import parse_count
from foresail.envs.registry import names_code
from foresail.evaluation.run_env import UnconfirmedEnvError
from foresail.runs.options import CODE_OPTIONS, NameOrObject, Tables
from foresail.runs.policy import Policy
from foresail.runs.run import load

RunArgument = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]

_OPTIMIZERS = typing.get_args(typing.get_args(OptimizerChoice.__value__)[0])
_RULES = ConstructorRegistry()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyCall:
    run: RunArgument
    """The run directory."""
    best: bool = False
    """Use the policy with the highest periodic evaluation, not the one that the run delivers."""
    last: bool = False
    """Use the last policy, not the one that the run delivers."""

    def load_policy(self) -> Policy:
        return load(self.run, best=self.best, last=self.last)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeCall(PolicyCall):
    env: str | None = None
    """Another environment, which runs as it is, or the run's own if that is a file or module."""
    seed: int = 0
    """The seed of the episodes."""


def _make_single_value_spec(
    metavar: str, read: Callable[[str], object], kind: type, choices: tuple[str, ...] | None = None
) -> PrimitiveConstructorSpec:
    return PrimitiveConstructorSpec(
        1,
        metavar,
        lambda words: read(words[0]),
        lambda x: isinstance(x, kind),
        lambda x: [str(x)],
        choices=choices,
    )


def _parse_json_object(text: str) -> dict[str, object]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object, such as '{\"g\": 9.8}'")
    return value


@_RULES.primitive_rule
def _find_constructor(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if info.type is int:
        return _make_single_value_spec("N", parse_count, int)
    if info.type == Tables | None:
        return _make_single_value_spec("FILE.toml", str, object)
    if info.type == NameOrObject:
        return _make_single_value_spec("NAME", str, object)
    if Schedule in typing.get_args(info.type):
        return _make_single_value_spec("FLOAT", float, object)
    if info.type == dict[str, object] | None:
        return _make_single_value_spec("JSON", _parse_json_object, object)
    if info.type == OptimizerChoice.__value__:
        return _make_single_value_spec(
            "{" + ",".join(_OPTIMIZERS) + "}", str, str, choices=_OPTIMIZERS
        )
    return None


def parse[T](
    target: Callable[..., T], command: str, arguments: Sequence[str], description: str | None = None
) -> T:
    """Call `target` with the arguments. A wrong one exits with status 2."""
    for flag in (x.partition("=")[0] for x in arguments if x.startswith("--")):
        if (hint := get_sb3_hint(flag[2:])) and flag[2:].replace("-", "_") not in vars(target).get(
            "__dataclass_fields__", ()
        ):
            raise UsageError(f"Unknown option {flag}.{hint}")
    markers = (
        tyro.conf.OmitArgPrefixes,
        tyro.conf.SuppressFixed,
        tyro.conf.AvoidSubcommands,
        tyro.conf.DisallowNone,
    )
    return tyro.cli(
        target,
        prog=f"foresail {command}",
        args=arguments,
        registry=_RULES,
        config=markers,
        description=description,
    )


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def format_command(
    command: str,
    run: Path,
    env: str | None = None,
    address: str | None = None,
    options: Mapping[str, object] | None = None,
) -> str:
    """Return a command on a run, with the flags that confirm its code: `env` and `options`."""
    names = {"env": env} | {x: (options or {}).get(x) for x in CODE_OPTIONS}
    confirmation = [
        word
        for option, name in names.items()
        if isinstance(name, str) and names_code(name)
        for word in (format_flag(option), name)
    ]
    cluster = ["--address", address] if address else []
    path = f"./{run}" if str(run).startswith("-") else str(run)
    return escape_control_characters(
        shlex.join(["foresail", command, path, *confirmation, *cluster])
    )


@contextlib.contextmanager
def wrap_api_call(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """Keep what environments print off standard output, and print the call that fixes an error."""
    call = ["foresail", command, *arguments]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except UnconfirmedEnvError as error:
        confirmed = shlex.join([*call, format_flag(error.option), error.env])
        raise UsageError(
            f"This run's {error.role} is code, which is never imported because a run directory "
            f"names it. If you trust it, run:\n  {confirmed}"
        ) from None
    except UnsupportedKeysError as error:
        raise UsageError(
            f"{error} To omit it, run:\n  {shlex.join([*call, '--ignore-keys', *error.keys])}"
        ) from None
