"""`foresail report`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from foresail.reporting.report import report


@dataclasses.dataclass(frozen=True)
class Call:
    """Compare runs in one HTML file. The runs may still be training."""

    runs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="RUN...")]
    """Run directories, or directories that hold them."""
    out: Path = Path("report.html")
    """The file to write; .png or .svg gives the main figure alone."""


def main(arguments: list[str]) -> None:
    call = tyro.cli(Call, prog="foresail report", args=arguments)
    print(f"Wrote {report(call.runs, call.out)}")
