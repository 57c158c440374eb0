"""How a run appears in a notebook."""

import base64
import html
import io
from collections.abc import Sequence

from matplotlib.figure import Figure

from foresail.runs.layout import Row

_LABELS = {"episode_return": "training", "eval_return": "evaluation"}


def render_learning_curve(title: str, rows: Sequence[Row]) -> str:
    """Return HTML with `title` and the returns against the steps."""
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="steps", ylabel="return")
    for metric, label in _LABELS.items():
        if points := [(row["step"], row[metric]) for row in rows if metric in row]:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
            axes.legend(frameon=False)
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<p>{html.escape(title)}</p><img alt="Learning curve" src="{source}">'
