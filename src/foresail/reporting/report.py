"""One HTML file that compares runs, and opens offline."""

import base64
import collections
import html
import io
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from foresail.core.errors import UsageError
from foresail.reporting import figures
from foresail.reporting.groups import (
    Group,
    RunSource,
    Task,
    describe_differences,
    display_setting,
    find_differing_settings,
    flatten_settings,
    read_groups,
)
from foresail.reporting.statistics import compute_interquartile_mean, compute_median_interval
from foresail.runs.files import write_text_atomically
from foresail.runs.layout import COMPARISON, MODEL_CHECK
from foresail.runs.migrations import Json

_METRICS_BY_SECTION = {
    "Losses": r"(?!model_).*_loss|entropy|epsilon|temperature|value|bootstrap_value",
    "Use and error of the world model": r"horizon_weight_\d+|model_(usage|horizon)|fresh_.*",
    "Randomisation": r"randomization_reach",
    "Cost": r"(episode|eval)_cost|cost_weight",
    "Episode sums of info": r"(episode|eval)_info/.*",
    "Smoothness and timing": r"eval_action_change|late_steps|skipped_updates",
    "Schedules": r"learning_rate|clip_range|entropy_bonus",
}
_UNPLOTTED_METRICS = (
    r"updates|(episode|eval)_(return|return_std|mode_return|length|success_rate|steps)|success_rate"
    r"|.*_norm(/.*)?|model_.*_loss|kl_divergence|policy_lag|workers_replaced|gamma"
)
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd } h3 { margin-bottom: .3rem }
p { color: #555 } img { max-width: 100% } .table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #eee; text-align: right }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""


def report(
    runs: RunSource | Iterable[RunSource],
    out: str | os.PathLike[str] = "report.html",
) -> Path:
    """Compare runs, or those in or below directories. A .png or .svg has the main figure alone."""
    out = Path(out)
    if out.suffix.lower() not in (".html", ".png", ".svg"):
        raise UsageError(f"out must end in .html, .png or .svg; got {out}.")
    groups, notes = read_groups(
        runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    )
    if not groups:
        raise UsageError("runs must contain at least one intact run directory.")
    by_task: dict[Task, list[Group]] = collections.defaultdict(list)
    for group in groups:
        by_task[group.task].append(group)
    if out.suffix.lower() != ".html":
        figures.save_figure(_make_main_figure(list(by_task.values())), out)
        return out
    write_text_atomically(
        out,
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>foresail report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        "<h1>foresail report</h1><p>Runs that differ only in their seed form a group. Lines and "
        "scores are interquartile means over seeds. A group of six or more has a confidence "
        "interval of its median; a smaller one shows each seed.</p>"
        f"{''.join(_render_element('p', note) for note in notes)}"
        f"{''.join(map(_render_section, by_task.values()))}</html>",
    )
    return out


def _select_score_metric(groups: list[Group]) -> tuple[str, str]:
    if any(group.get_curves("eval_return") for group in groups):
        return "eval_return", "evaluation return"
    return "episode_return", "training return"


def _make_main_figure(tasks: list[list[Group]]) -> Figure:
    rows = []
    for groups in tasks:
        metric, title = _select_score_metric(groups)
        row = [
            figures.make_curve_panel(groups, metric, f"{groups[0].task.name[-26:]}: {title}"),
            figures.make_curve_panel(groups, metric, "by wall time", by_time=True),
        ]
        if any(group.get_curves("eval_success_rate") for group in groups):
            row.append(figures.make_curve_panel(groups, "eval_success_rate", "success rate"))
        rows.append(row)
    return figures.make_figure(rows, [[group.label for group in groups] for groups in tasks])


def _render_section(groups: list[Group]) -> str:
    name, origin = groups[0].task
    parts = [
        _render_element("h2", f"{name} ({Path(origin).name})" if origin else name),
        _render_image(_make_main_figure([groups]), "Learning curves"),
        "<h3>Final scores</h3><p>A finished run's score is that of the policy that it delivers, "
        "on episodes that did not choose it.</p>",
        _render_scores(groups),
    ]
    if names := [x for x in find_differing_settings([g.settings for g in groups]) if x != "agent"]:
        table = [["", *(group.label for group in groups)]]
        table += [[x, *(display_setting(group.settings, x) for group in groups)] for x in names]
        rows = list(zip(*table, strict=True)) if len(groups) > len(names) else table
        parts += ["<h3>Settings that differ</h3>", _render_table(rows)]
    for run in (run for group in groups for run in group.runs if COMPARISON in run.attachments):
        parts.append(_render_comparison(run.path.name, run.attachments[COMPARISON]))
    for group in groups:
        if check := group.runs[0].attachments.get(MODEL_CHECK):
            parts.append(_render_model_check(group.label, check))
    sections = {"Robustness": _make_sweep_panels(groups)}
    metrics = sorted({metric for group in groups for run in group.runs for metric in run.curves})
    for title, pattern in _METRICS_BY_SECTION.items():
        matching = (metric for metric in metrics if re.fullmatch(pattern, metric))
        sections[title] = [figures.make_curve_panel(groups, metric) for metric in matching]
    known = "|".join([_UNPLOTTED_METRICS, *_METRICS_BY_SECTION.values()])
    others = (metric for metric in metrics if not re.fullmatch(known, metric))
    sections["Other metrics"] = [figures.make_curve_panel(groups, x, x) for x in others]
    for title, panels in sections.items():
        if panels:
            figure = figures.make_figure(list(itertools.batched(panels, 3, strict=False)))
            parts += [f"<h3>{title}</h3>", _render_image(figure, title)]
    return "".join(parts)


def _render_comparison(label: str, comparison: Json) -> str:
    name = Path(comparison["name"]).name
    table = [["mean for each episode", "policy", name]]
    table += [[key, *map(_format_number, x)] for key, x in comparison["means"].items()]
    return (
        _render_element("h3", f"{label} against {name}")
        + _render_element("p", f"{comparison['summary']} The plots show the first.")
        + _render_table(table)
        + _render_traces(comparison["traces"], ["policy", name])
    )


def _render_model_check(label: str, check: Json) -> str:
    panel = figures.make_trace_panel("error by horizon", check["errors"], "steps ahead")
    return (
        _render_element("h3", f"The world model of {label}")
        + "<p>On an episode that it has not learnt from, given the real actions. An error is in "
        "standard deviations of the observations, and includes their noise. Below, the prediction "
        "restarts from the real observation after the longest horizon.</p>"
        + _render_image(figures.make_figure([[panel]], [["model", "no change"]]), "Model error")
        + _render_traces(check["traces"], ["real", "predicted"])
    )


def _render_traces(traces: list[dict[str, np.ndarray]], labels: list[str]) -> str:
    panels = [figures.make_trace_panel(key, traces) for key in traces[0] if key != "step"]
    if not (rows := list(itertools.batched(panels, 3, strict=False))):
        return ""
    return _render_image(
        figures.make_figure(rows, [labels, *[[]] * (len(rows) - 1)]), "One episode"
    )


def _make_sweep_panels(groups: list[Group]) -> list[figures.Panel]:
    """Return one panel for each parameter and set of evaluation options."""
    sweeps = collections.defaultdict(list)
    for index, group in enumerate(groups):
        for sweep in (sweep for run in group.runs for sweep in run.sweeps):
            options = tuple(sorted(flatten_settings(sweep["options"]).items()))
            sweeps[(sweep["parameter"], sweep["mode"]), options].append((index, sweep))
    panels = []
    for (parameter, options), comparable in sweeps.items():
        variants = [dict(other) for name, other in sweeps if name == parameter]
        description = " ".join(describe_differences(dict(options), variants))
        panels.append(figures.make_sweep_panel(comparable, description))
    return panels


def _render_scores(groups: list[Group]) -> str:
    metric, title = _select_score_metric(groups)
    rows = [["", title, "over seeds", "seeds", "steps", "seconds"]]
    for group in groups:
        if not (curves := group.get_curves(metric)):
            rows.append([group.label, "none yet", "", str(len(group.runs)), "", ""])
            continue
        steps, scores, seconds = np.transpose([curve[:, -1] for curve in curves])
        if None not in (delivered := [run.delivery.get("eval_return") for run in group.runs]):
            scores = np.array(delivered)
        variation = "; ".join(map(_format_number, scores))
        if interval := compute_median_interval(scores):
            low, high = map(_format_number, interval)
            variation = f"95% interval of the median: {low} to {high}"
        if costs := [
            run.delivery["eval_cost"] for run in group.runs if "eval_cost" in run.delivery
        ]:
            variation += f" (cost {'; '.join(f'{cost:.4g}' for cost in costs)})"
        if misses := sum(run.delivery.get("keeps_cost_limit") == 0 for run in group.runs):
            variation += f" ({misses} above the cost limit)"
        total = int(group.settings["steps"])
        progress = f"{total:,}" if steps.min() >= total else f"{steps.min():,.0f} of {total:,}"
        score, duration = _format_number(compute_interquartile_mean(scores)), np.median(seconds)
        rows.append([group.label, score, variation, str(len(scores)), progress, f"{duration:,.0f}"])
    return _render_table(rows)


def _format_number(value: np.ndarray) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(figures.make_printable(text))}</{tag}>"


def _render_table(rows: Sequence[Sequence[str]]) -> str:
    body = "".join(
        f"<tr>{''.join(_render_element('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(rows)
    )
    return f'<div class="table"><table>{body}</table></div>'


def _render_image(figure: Figure, description: str) -> str:
    figures.render_figure(figure, svg := io.BytesIO(), "svg")
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'
