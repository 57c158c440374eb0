"""The `foresail` command: parse, call the API, print."""

import gc
import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from foresail.core.errors import make_unknown_name_error, run_with_exit_status

COMMANDS = {
    "train": ("AGENT ENV", "train an agent and write a run directory"),
    "resume": ("RUN", "continue a run from its checkpoint"),
    "record": ("ENV", "log a controller's or a run's steps as a table"),
    "fit": ("ENV", "narrow a simulator's ranges to those that a log supports"),
    "eval": ("RUN", "score a run's policy"),
    "report": ("RUN...", "compare runs in one HTML file"),
    "video": ("RUN", "record the policy as MP4 or GIF"),
    "export": ("RUN", "write the policy as an ONNX file"),
    "tune": ("AGENT ENV", "search for better settings"),
    "list": ("", "show the agents and the kinds of environment"),
}


def format_usage() -> str:
    lines = [f"  {f'{name} {takes}':<18}{does}" for name, (takes, does) in COMMANDS.items()]
    return "\n".join(
        [
            "usage: foresail COMMAND [options]\n",
            *lines,
            "\nforesail COMMAND --help lists a command's options, and",
            "foresail train AGENT --help an agent's.\n",
            "Try: foresail train sac Pendulum-v1 --steps 10k",
        ]
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(format_usage(), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if argv is None:
        del sys.argv[1:]  # An environment may parse its process's arguments.
    importer = _import_and_freeze if argv is None else importlib.import_module
    return run_with_exit_status(lambda: _run_command(arguments[0], arguments[1:], importer))


def _import_and_freeze(name: str) -> ModuleType:
    """Hide JAX's many objects from the garbage collector, which saves a quarter of a second.

    It would hide a calling program's objects too, so it is only for the command's own process.
    """
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _run_command(command: str, arguments: list[str], importer: Callable[[str], ModuleType]) -> None:
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("foresail"))
    elif command in COMMANDS:
        importer(f"foresail.cli.{command}_command").main(arguments)
    else:
        raise make_unknown_name_error("command", command, COMMANDS)
