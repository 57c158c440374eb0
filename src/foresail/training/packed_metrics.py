"""The metrics of updates: packed into one array on the device, and averaged on the host."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.runtime import FlatPyTree, flatten_to_vectors
from foresail.core.errors import RunError
from foresail.core.timestep import Metrics

PackedMetrics = tuple[FlatPyTree, jax.Array]
"""The names of the metrics, as the structure of an empty tree, and [2, names]: sums and counts."""


def pack_metrics(metrics: Metrics) -> PackedMetrics:
    names = tuple(sorted(metrics))
    values = jnp.array([jnp.mean(metrics[name]) for name in names], jnp.float32)
    is_measured = ~jnp.isnan(values)
    return FlatPyTree([], names), jnp.stack([jnp.where(is_measured, values, 0), is_measured])


def append_checksum(metrics: PackedMetrics, policy: object) -> PackedMetrics:
    """Append a column with the sum of the policy's values, which is finite only if they are."""
    names, values = metrics
    checksum = sum(jnp.sum(vector, dtype=jnp.float32) for vector in flatten_to_vectors(policy))
    return names, jnp.concatenate([values, jnp.full((2, 1), checksum, jnp.float32)], axis=1)


class MetricAverages:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, ...], np.ndarray] = {}

    def add(self, metrics: PackedMetrics, step: int) -> None:
        """Accumulate metrics that have a checksum. Raise `RunError` if a value is not finite."""
        names, values = metrics[0].structure, np.asarray(metrics[1], np.float64)
        if not math.isfinite(values[0].sum()):
            raise make_divergence_error(step)
        self._totals[names] = self._totals.get(names, 0) + values

    def take_means(self) -> dict[str, float]:
        """Return the mean of each metric since the last call."""
        totals, self._totals = self._totals, {}
        return {
            name: float(total / count)
            for names, values in totals.items()
            for name, total, count in zip(names, *values[:, :-1], strict=True)
            if count
        }


def make_divergence_error(step: int) -> RunError:
    return RunError(
        f"Learning diverged at step {step:,}: a loss or a weight is NaN or infinite. The files "
        "of the last checkpoint are unchanged. Try a lower learning_rate."
    )
