"""Draw the curves of `steve` with and without its model, on the control suite.

    python benchmarks/suites.py control --final --agent steve --budget 0.25 [--set ...]
    python benchmarks/plot_curves.py WITH_MODEL WITHOUT_MODEL OUT.png

The first two arguments are the suite's directories under runs/suites. The second is from
--set expansion='"none"'.
"""

import sys
from pathlib import Path

import numpy as np
from suites import CONTROL_SCORES

import foresail
from foresail.reporting.figures import make_figure, make_trace_panel, save_figure

ACTION_REPEAT, COLUMN_COUNT = 2, 5


def read_curve(directory):
    """Return [2, evaluations]: the steps and the returns, as means over the seeds."""
    runs = map(foresail.open_run, directory.glob("seed-*"))
    rows = [[x for x in run.metrics if "eval_return" in x] for run in runs]
    points = [[(ACTION_REPEAT * x["step"], x["eval_return"]) for x in run] for run in rows]
    return np.mean(points, axis=0).T


if __name__ == "__main__":
    *directories, out = map(Path, sys.argv[1:])
    curves = {name: [read_curve(x / name) for x in directories] for name in CONTROL_SCORES}
    curves["Mean"] = np.mean(list(curves.values()), axis=0)
    panels = [
        make_trace_panel(name, [{"step": steps, name: returns} for steps, returns in pair], "steps")
        for name, pair in curves.items()
    ]
    rows = [panels[i : i + COLUMN_COUNT] for i in range(0, len(panels), COLUMN_COUNT)]
    save_figure(make_figure(rows, [["steve", "no model"], [], []]), out)
