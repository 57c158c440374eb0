"""Figures of groups of runs. They need no display, and leave Matplotlib's global state as it is."""

import contextlib
import itertools
import logging
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, MaxNLocator

from foresail.core.errors import escape_control_characters
from foresail.reporting.groups import Group
from foresail.reporting.statistics import (
    compute_interquartile_mean,
    compute_median_interval,
    resample_curves,
)
from foresail.runs.files import write_atomically
from foresail.runs.migrations import Json

_PANEL_WIDTH, _PANEL_HEIGHT = 3.7, 2.7

logger = logging.getLogger("foresail")


class Panel(NamedTuple):
    title: str
    draw: Callable[[Axes], None]


def _get_line_style(index: int) -> dict[str, Any]:
    color = matplotlib.colormaps["tab10"](index % 10)
    return {"color": color, "linestyle": ("-", "--", ":")[index // 10 % 3]}


def make_printable(text: str) -> str:
    """Escape control characters, and the surrogates that stand for a file name's invalid bytes."""
    return escape_control_characters(text).encode(errors="backslashreplace").decode()


def _escape_label(text: str) -> str:
    """Keep Matplotlib from parsing a user's text as mathematics."""
    return make_printable(text).replace("$", r"\$")


def make_curve_panel(
    groups: list[Group], metric: str, title: str = "", *, by_time: bool = False
) -> Panel:
    """Plot each group's interquartile mean, with an interval or else with each seed's curve."""

    def draw(axes: Axes) -> None:
        for index, group in enumerate(groups):
            if not (curves := group.get_curves(metric)):
                continue
            style, (grid, values) = _get_line_style(index), resample_curves(curves)
            if by_time:
                # Seeds run at different speeds, so they are compared at equal steps here too.
                grid = np.median([np.interp(grid, curve[0], curve[2]) for curve in curves], axis=0)
            marker = "o" if len(grid) == 1 else None
            axes.plot(grid, compute_interquartile_mean(values), marker=marker, **style)
            if interval := compute_median_interval(values):
                axes.fill_between(grid, *interval, color=style["color"], alpha=0.15, linewidth=0)
            elif len(curves) > 1:
                axes.plot(grid, values.T, linewidth=0.7, alpha=0.35, marker=marker, **style)
        unit = "updates" if all(x.settings["steps"] == "0" for x in groups) else "steps"
        axes.set(xlabel="seconds" if by_time else unit, xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:g}" if by_time else EngFormatter(sep=""))

    return Panel(title or metric.replace("_", " "), draw)


def make_trace_panel(
    name: str, traces: Sequence[dict[str, np.ndarray]], label: str = "step of the episode"
) -> Panel:
    """Plot one value over an episode, from each trace that has it."""

    def draw(axes: Axes) -> None:
        for index, trace in enumerate(traces):
            if name in trace:
                axes.plot(trace["step"], trace[name], linewidth=1, **_get_line_style(index))
        axes.set_xlabel(label)

    return Panel(name, draw)


def make_sweep_panel(sweeps: Sequence[tuple[int, Json]], description: str = "") -> Panel:
    """Plot sweeps of one parameter, each with its group's index. Grey marks the training ranges."""
    first = sweeps[0][1]
    has_success = all("success_rate" in sweep["points"][0] for _, sweep in sweeps)
    metric = "success_rate" if has_success else "mean_return"
    ranges = {tuple(sweep["range"]) for _, sweep in sweeps if sweep["range"]}

    def draw(axes: Axes) -> None:
        for low, high in ranges:
            axes.axvspan(low, high, color="0.5", alpha=0.16 / len(ranges), linewidth=0)
        for index, sweep in sweeps:
            points = np.transpose([(point["value"], point[metric]) for point in sweep["points"]])
            axes.plot(*points, marker="o", markersize=4, **_get_line_style(index))
        if first["log"]:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        note = "grey: trained" if ranges else "fixed in training"
        axes.set_xlabel(_escape_label(f"{first['parameter']} ({first['mode']}); {note}"))

    return Panel(": ".join(filter(None, [metric.replace("_", " "), description])), draw)


def make_figure(rows: Sequence[Sequence[Panel]], legends: Sequence[Sequence[str]] = ()) -> Figure:
    """Return a grid of panels. Each row may have a legend, with one label for each group."""
    legends = [list(map(_escape_label, labels)) for labels in legends]
    label_width = max(map(_measure_text_width, itertools.chain([""], *legends)))
    column_count = max(map(len, rows))
    row_height = max(_PANEL_HEIGHT, 0.19 * max(map(len, legends), default=0) + 0.9)
    plot_width, height = _PANEL_WIDTH * column_count, row_height * len(rows)
    width = plot_width + (0.7 + 0.07 * label_width if legends else 0.1)
    figure = Figure(figsize=(width, height))
    # The margins are explicit, since an automatic layout would draw every panel twice.
    grid = figure.add_gridspec(
        len(rows),
        column_count,
        left=0.65 / width,
        right=(plot_width - 0.05) / width,
        bottom=0.5 / height,
        top=1 - 0.35 / height,
        wspace=0.24,
        hspace=0.95 / (row_height - 0.95),
    )
    for y, row in enumerate(rows):
        for x, panel in enumerate(row):
            axes = figure.add_subplot(grid[y, x])
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            panel.draw(axes)
            axes.set_title(_escape_label(panel.title), fontsize=10, loc="left", y=1)
            axes.tick_params(labelsize=9)
            axes.xaxis.label.set_fontsize(9)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(color="0.93")
            axes.set_axisbelow(True)
        if legends:
            lines = [Line2D([], [], **_get_line_style(i)) for i in range(len(legends[y]))]
            position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
            axes.legend(lines, legends[y], frameon=False, fontsize=9, **position)
    return figure


def _measure_text_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def save_figure(figure: Figure, path: Path) -> None:
    write_atomically(path, lambda file: render_figure(figure, file, path.suffix[1:].lower()))


def render_figure(figure: Figure, file: Path | BinaryIO, image_format: str) -> None:
    """An SVG keeps text as text, so the viewer's fonts supply any glyph that Matplotlib's lack."""
    if image_format != "svg":
        _add_fallback_fonts(figure)
    metadata = {"Date": None, "Creator": None} if image_format == "svg" else None
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(file, format=image_format, dpi=130, metadata=metadata)


def _add_fallback_fonts(figure: Figure) -> None:
    """Add the installed fonts that have the glyphs of the figure's non-ASCII text."""
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    families = list(matplotlib.rcParams["font.family"])
    missing = {ord(character) for text in texts for character in text.get_text()} - {ord("\n")}
    default_font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing -= default_font.get_charmap().keys()
    for font in font_manager.fontManager.ttflist if missing else ():
        # The font list is cached, and may be stale.
        with contextlib.suppress(OSError, RuntimeError):
            glyphs = missing & font_manager.get_font(font.fname).get_charmap().keys()
            if glyphs and "Last Resort" not in font.name:
                families.append(font.name)
                missing -= glyphs
    for text in texts:
        text.set_fontfamily(families)
    if missing:
        characters = "".join(map(chr, sorted(missing)))
        logger.warning(f"No installed font has {characters}. Install one, or write .svg or .html.")
