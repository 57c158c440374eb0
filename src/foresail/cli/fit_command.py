"""`foresail fit`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from foresail.cli.parsing import parse, wrap_api_call
from foresail.core.errors import escape_control_characters
from foresail.sysid.fit import fit_dynamics


@dataclasses.dataclass(frozen=True)
class Call:
    """Narrow a simulator's randomisation to the ranges that a log of the real system supports."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """The simulator: a Gymnasium id, or path/to/file.py:Name."""
    data: tuple[Path, ...]
    """Logs of the real system."""
    randomize: Path
    """A TOML file of wide ranges."""
    out: Path
    """The TOML file to write. A plot is written beside it."""
    columns: Path | None = None
    """A TOML file that names the logs' columns."""
    controller: Annotated[str | None, tyro.conf.arg(metavar="FILE.py:NAME")] = None
    """The controller that produced the logs, so that simulations run in closed loop."""
    run: Path | None = None
    """The run whose policy produced them."""
    env_kwargs: dict[str, object] | None = None
    """Keywords for the simulator, as a JSON object."""
    seed: int = 0
    """The seed of the simulations."""


def main(arguments: list[str]) -> None:
    call = parse(Call, "fit", arguments)
    with wrap_api_call("fit", arguments):
        fit = fit_dynamics(**vars(call))
    notes = dict.fromkeys(fit.unidentified, "; the log does not identify it, so it keeps its range")
    notes |= dict.fromkeys(fit.at_bound, "; it may lie beyond the given range")
    lines = [
        f"{name}: {low:g} to {high:g}{notes.get(name, '')}"
        for name, (low, high) in fit.ranges.items()
    ]
    if not fit.explains_log:
        lines.append(
            "No setting within these ranges explains the log, so they are unchanged. Widen them, "
            "or add what the simulator lacks, such as noise or a delay."
        )
    print(escape_control_characters("\n".join([*lines, f"Wrote {fit.path} and {fit.plot_path}"])))
