"""Saving a sweep in its run directory, where reports find it."""

import itertools
import json
import os
import re
from pathlib import Path

from foresail.evaluation.sweep import Sweep
from foresail.reporting.figures import make_figure, make_sweep_panel, save_figure
from foresail.runs.files import require_no_external_links, write_text_atomically
from foresail.runs.layout import SWEEPS


def save_sweep(sweep: Sweep, run: str | os.PathLike[str]) -> Path:
    """Write `sweep` as JSON and as a plot, and return the plot's path.

    An earlier sweep of the same parameter is kept, unless it is identical.
    """
    require_no_external_links(Path(run))
    data, stem = sweep.to_json(), re.sub(r"[^\w.-]", "_", sweep.parameter.name)
    text = json.dumps(data)
    for number in itertools.count(1):
        path = Path(run, SWEEPS, f"{stem}-{number}.json" if number > 1 else f"{stem}.json")
        if not path.exists() or (path.is_file() and path.read_bytes() == text.encode()):
            break
    write_text_atomically(path, text)
    figure, plot_path = make_figure([[make_sweep_panel([(0, data)])]]), path.with_suffix(".png")
    save_figure(figure, plot_path)
    return plot_path
