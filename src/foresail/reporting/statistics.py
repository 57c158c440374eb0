"""Summaries over seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean of the middle half along axis 0 (Agarwal et al. 2021, arXiv 2108.13264)."""
    trimmed = len(scores) // 4
    return np.sort(scores, axis=0)[trimmed : len(scores) - trimmed].mean(axis=0)


def compute_median_interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a 95% confidence interval of the median along axis 0, or None below six seeds.

    The number of scores below the median is Binomial(n, 1/2) for any distribution, so two order
    statistics give the interval. Bootstrap and Student intervals are too narrow where some seeds
    fail to learn.
    """
    count, rank, tail = len(scores), 0, 0
    while 40 * (tail := tail + math.comb(count, rank)) <= 2**count:
        rank += 1
    ordered = np.sort(scores, axis=0)
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def describe_scores(scores: Sequence[float]) -> str:
    """Return the interquartile mean, with an interval or, if there is none, every score."""
    text = f"interquartile mean {compute_interquartile_mean(np.array(scores)):.5g}"
    if interval := compute_median_interval(np.array(scores)):
        return f"{text}, 95% interval of the median {interval[0]:.5g} to {interval[1]:.5g}"
    return f"{text} (each seed: {', '.join(f'{score:.5g}' for score in scores)})"


def describe_difference(comparison: Mapping[str, Any]) -> str:
    """Return a sentence on the JSON of an evaluation against a baseline."""
    text = f"Difference {comparison['difference']:+.5g}"
    if not (interval := comparison["difference_interval"]):
        return f"{text}; one episode gives no interval"
    low, high = interval
    verdict = "better" if low > 0 else "worse" if high < 0 else "not distinguishable"
    return f"{text}, 95% interval {low:+.5g} to {high:+.5g}: the policy is {verdict}"


def resample_curves(
    curves: list[np.ndarray], max_points: int = 400
) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid and values [curve, grid] for curves [2, n], over the span that all cover."""
    smoothed = []
    for curve in curves:
        # Averaging keeps a long curve's rare events, which interpolation would skip.
        chunks = np.array_split(curve[1], min(max_points, curve.shape[1]))
        ends = np.cumsum([len(chunk) for chunk in chunks]) - 1
        smoothed.append((curve[0, ends], [chunk.mean() for chunk in chunks]))
    end = min(steps[-1] for steps, _ in smoothed)
    start = min(max(steps[0] for steps, _ in smoothed), end)
    densest = max((steps for steps, _ in smoothed), key=lambda steps: (steps <= end).sum())
    grid = np.unique(densest.clip(start, end))
    return grid, np.stack([np.interp(grid, *curve) for curve in smoothed])
