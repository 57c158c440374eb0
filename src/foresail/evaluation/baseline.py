"""Running a baseline on a policy's episodes, and keeping the comparison for a report."""

import json
import logging
import os
from pathlib import Path

from foresail.core.errors import RunError, UsageError, escape_control_characters
from foresail.evaluation.controllers import ControllerFactory, make_controller_factory
from foresail.runs.files import write_text_atomically
from foresail.runs.layout import COMPARISON
from foresail.runs.migrations import Json
from foresail.runs.policy import Policy
from foresail.runs.run import PolicySource, Run, get_policy

logger = logging.getLogger("foresail")


class Baseline:
    def __init__(self, source: object) -> None:
        """`source` is a controller, a policy, a run, or the name of a controller or a run."""
        is_path = isinstance(source, str | os.PathLike)
        self.name = str(source) if is_path else getattr(source, "__name__", type(source).__name__)
        if is_path and ":" not in self.name and not Path(self.name).is_dir():
            raise UsageError(
                f"baseline must be a run directory or FILE.py:NAME; got {self.name!r}."
            )
        if isinstance(source, Policy | Run) or (is_path and Path(self.name).is_dir()):
            source = get_policy(source)  # type: ignore[arg-type]
        self.action_repeat = source.action_repeat if isinstance(source, Policy) else 1
        self.factory: ControllerFactory = make_controller_factory(source)


def save_comparison(source: PolicySource, comparison: Json) -> None:
    """Keep it with the run, if there is one. A directory that is read-only is no error."""
    try:
        if isinstance(source, Run):
            source.attach(COMPARISON, comparison)
        elif not isinstance(source, Policy):
            write_text_atomically(Path(source, COMPARISON), json.dumps(comparison))
    except RunError as error:
        logger.warning(escape_control_characters(f"{error}. A report will not show the baseline."))
