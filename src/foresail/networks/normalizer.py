"""The map from raw observations to network inputs, and its running statistics."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.runtime import select
from foresail.core.leaves import ACHIEVED_GOAL, GOAL, Leaf
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch
from foresail.networks.moments import Moments
from foresail.ops.one_hot import one_hot

Inputs = dict[str, jax.Array]
"""Normalised observations: vectors as [..., width], images as [..., height, width, channels]."""

INPUT_LIMIT = 10.0

_MAX_MAGNITUDE = 1e15  # Its square is finite in float32.
_MAGNITUDES = [*16.0 ** np.arange(1, 6), np.inf]
_BIN_EDGES = np.array([*np.negative(_MAGNITUDES[::-1]), *_MAGNITUDES], np.float32)
_MAX_OUTLIER_FRACTION = 0.05
_MIN_OUTLIER_DISTANCE = 100.0
_MAX_FROZEN_SPREAD = 3.0


@stored_as("moments ranges bins")
class Normalizer(eqx.Module):
    """Standardises continuous values, one-hot encodes categories and scales images.

    Each dictionary has an entry for each standardised leaf, over its elements or its channels.
    """

    moments: dict[str, Moments]
    """The statistics in use, which omit outliers."""
    ranges: dict[str, jax.Array]
    """[2, elements]: the minimum and the maximum so far."""
    bins: dict[str, jax.Array]
    """[3, bins, elements]: the `Moments` of the values in each interval of `_BIN_EDGES`."""
    leaves: tuple[Leaf, ...] = eqx.field(static=True)

    @classmethod
    def start(cls, leaves: tuple[Leaf, ...], standardize: bool = True) -> Self:
        sizes = {
            _get_statistics_key(x, leaves): x.image_shape[2] if x.is_standardized else x.size
            for x in leaves
            if (standardize and x.kind == "continuous") or x.is_standardized
        }
        empty_range = np.array([[_MAX_MAGNITUDE], [-_MAX_MAGNITUDE]], np.float32)
        return cls(
            {key: Moments.start((size,)) for key, size in sizes.items()},
            {key: jnp.broadcast_to(empty_range, (2, size)) for key, size in sizes.items()},
            {key: jnp.zeros((3, len(_BIN_EDGES) - 1, size), "f4") for key, size in sizes.items()},
            leaves,
        )

    def __call__(self, observation: dict[str, jax.Array]) -> Inputs:
        """Normalise the leaves that are present."""
        present = (leaf for leaf in self.leaves if leaf.name in observation)
        return {leaf.name: self._normalize(leaf, observation[leaf.name]) for leaf in present}

    def _normalize(self, leaf: Leaf, raw: jax.Array) -> jax.Array:
        values, key = arrange_elements(leaf, raw), _get_statistics_key(leaf, self.leaves)
        if leaf.kind == "categorical":
            return one_hot(values - leaf.bounds[0].astype(np.int32), leaf.choices)
        if leaf.kind == "image" and not leaf.is_standardized:
            offset, span = min(leaf.low), max(leaf.high) - min(leaf.low)
            return (values.astype(jnp.float32) - offset) * (1 / (span or 1))
        if key not in self.moments:
            return values
        moments, (low, high) = self.moments[key], self.ranges[key]
        standardized = (values - moments.mean) / _compute_scale(moments)
        # Training says nothing about an input that varied by no more than rounding.
        limit = INPUT_LIMIT * (abs(high - low) > 2.4e-7 * abs(high)).astype(jnp.float32)
        return jnp.clip(standardized, -limit, limit)

    def restore(self, leaf: Leaf, values: jax.Array) -> jax.Array:
        """Return a continuous leaf's inputs in the environment's own units and shape."""
        if moments := self.moments.get(_get_statistics_key(leaf, self.leaves)):
            values = values * _compute_scale(moments) + moments.mean
        return values.reshape(*values.shape[:-1], *leaf.shape)

    def compute_novelty(self, inputs: Inputs) -> jax.Array | float:
        """Return the RMS of the standardised vector inputs minus 1, or 0 if there are none."""
        vectors = [
            inputs[leaf.name]
            for leaf in self.leaves
            if leaf.kind == "continuous" and _get_statistics_key(leaf, self.leaves) in self.moments
        ]
        return jnp.sqrt((jnp.concatenate(vectors, -1) ** 2).mean(-1)) - 1 if vectors else 0.0

    def get_range(self, leaf: Leaf) -> jax.Array | None:
        return self.ranges.get(_get_statistics_key(leaf, self.leaves))

    def update_statistics(self, rollout: Batch, is_frozen: jax.Array | bool = False) -> Normalizer:
        """Add the observations in which a rollout took its actions.

        With `is_frozen`, the statistics in use change only to widen for an input whose spread has
        grown severalfold, which would otherwise be clipped.
        """
        moments, ranges, bins = dict(self.moments), dict(self.ranges), dict(self.bins)
        for leaf in self.leaves:
            if (key := _get_statistics_key(leaf, self.leaves)) not in moments:
                continue
            values = arrange_elements(leaf, rollout.timestep.observation[leaf.name][:-1])
            values = jnp.asarray(values, jnp.float32).reshape(-1, values.shape[-1])
            values = jnp.clip(values, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
            weight = jnp.repeat(jnp.ravel(rollout.weight), len(values) // rollout.weight.size)
            low = jnp.where(weight[:, None] > 0, values, _MAX_MAGNITUDE).min(axis=0)
            high = jnp.where(weight[:, None] > 0, values, -_MAX_MAGNITUDE).max(axis=0)
            bins[key] = _add_to_bins(bins[key], values, weight, low, high)
            ranges[key] = jnp.stack(
                [jnp.minimum(low, ranges[key][0]), jnp.maximum(high, ranges[key][1])]
            )
            total = moments[key].total + weight.sum()
            mean, variance = _pool_inliers(*bins[key])
            if is_frozen is not False:
                previous = moments[key]
                widened = jnp.maximum(previous.variance, variance / _MAX_FROZEN_SPREAD**2)
                frozen = (previous.mean, widened)
                mean, variance = select(is_frozen & (previous.total > 0), frozen, (mean, variance))
            moments[key] = Moments(total, mean, jnp.where(total > 0, variance, 1))
        return Normalizer(moments, ranges, bins, self.leaves)


def arrange_elements[T: (jax.Array, np.ndarray)](leaf: Leaf, raw: T) -> T:
    """Return an image as [..., height, width, channels], and any other leaf as [..., size]."""
    batch_shape = raw.shape[: raw.ndim - len(leaf.shape)]
    if leaf.kind != "image":
        return raw.reshape(*batch_shape, leaf.size)
    order = [len(batch_shape) + leaf.axes.index(axis) for axis in "HWFC" if axis in leaf.axes]
    return raw.transpose(*range(len(batch_shape)), *order).reshape(*batch_shape, *leaf.image_shape)


def _compute_scale(moments: Moments) -> jax.Array:
    """Return the standard deviation, plus a floor that suppresses rounding errors."""
    magnitude = jnp.abs(moments.mean)
    floor = jnp.maximum(1e-5 * jnp.minimum(magnitude, 1e3), 1e-7 * magnitude)
    return jnp.sqrt(moments.variance) + floor + 1e-8


def _add_to_bins(
    bins: jax.Array, values: jax.Array, weight: jax.Array, low: jax.Array, high: jax.Array
) -> jax.Array:
    """Add `values` [count, elements], whose minimum and maximum are `low` and `high`."""
    edges = jnp.asarray(_BIN_EDGES[:-1, None]), jnp.asarray(_BIN_EDGES[1:, None])
    largest_bin = bins[0].argmax(axis=0)[None, None]
    _, mean, variance = jnp.take_along_axis(bins, largest_bin, axis=1)[:, 0]

    def add_each_value() -> jax.Array:
        def add_to_bin(moments: Moments, start: jax.Array, end: jax.Array) -> Moments:
            weights = weight[:, None] * ((values >= start) & (values < end))
            return jax.vmap(Moments.update_statistics, (0, 1, 1))(moments, values, weights)

        return jnp.stack(jax.vmap(add_to_bin)(Moments(*bins), *edges))

    def add_together() -> jax.Array:
        # Starting from the mean so far keeps a large offset out of the sums.
        added = Moments.start(low.shape)._replace(mean=mean).update_statistics(values, weight)
        totals = added.total * ((added.mean >= edges[0]) & (added.mean < edges[1]))
        return jnp.stack(Moments(*bins).merge(added._replace(total=totals)))

    # Values too close together for any to be an outlier go into one bin, which is much faster.
    is_compact = high - low <= _MIN_OUTLIER_DISTANCE * jnp.sqrt(jnp.maximum(variance, 1))
    return jax.lax.cond(is_compact.all(), add_together, add_each_value)


def _pool_inliers(
    counts: jax.Array, means: jax.Array, variances: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the mean and variance over the bins [bins, elements] that do not hold outliers.

    A bin holds outliers, such as a sensor's error code, if it is rare and far from the common
    bins, both absolutely and in their standard deviations. Beside a constant, it is the signal.
    """

    def pool(counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        fractions = counts / jnp.maximum(counts.sum(axis=0), 1e-8)
        mean = (fractions * means).sum(axis=0)
        return mean, (fractions * (variances + (means - mean) ** 2)).sum(axis=0)

    is_common = counts >= _MAX_OUTLIER_FRACTION * counts.sum(axis=0)
    mean, variance = pool(counts * is_common)
    is_near = (means - mean) ** 2 <= _MIN_OUTLIER_DISTANCE**2 * jnp.maximum(variance, 1)
    return pool(counts * (is_common | is_near | (variance <= 1e-12 * mean**2)))


def _get_statistics_key(leaf: Leaf, leaves: tuple[Leaf, ...]) -> str:
    """The two goal keys share their statistics, because hindsight swaps one for the other."""
    achieved = ACHIEVED_GOAL + leaf.name.removeprefix(GOAL)
    signature = (achieved, leaf.shape, leaf.kind)
    is_paired = leaf.is_under((GOAL,)) and any(
        (x.name, x.shape, x.kind) == signature for x in leaves
    )
    return achieved if is_paired else leaf.name
