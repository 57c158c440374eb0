"""One round of inference: from simulations within some ranges to narrower ranges.

The estimator's error is measured, not derived: it also estimates held-out simulations, whose true
parameters are known and which are no longer than the real log.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from foresail.backend.runtime import make_key_data, take, wrap_key_data
from foresail.core.errors import RunError
from foresail.envs.randomization.config import Parameter, Randomization
from foresail.sysid.likelihood import Transitions, estimate_parameters, train_network
from foresail.sysid.simulation import Stream

GROUP_LENGTH = 200
"""The transitions with one sample of the parameters from which an error is measured."""

_HELD_OUT_GROUPS, _MIN_GROUPS = 50, 20
_ERROR_QUANTILE, _MARGIN = 0.96, 1.5
_MIN_RADIUS = 0.03  # Of half of the given range.
_SLOW_PROGRESS = 0.8
_MAX_REAL_TRANSITIONS, _MAX_LAGS = 10_000, 12


class Round(NamedTuple):
    randomization: Randomization
    estimates: list[float]
    explains_log: bool
    can_improve: bool


def get_position(parameter: Parameter, value: np.typing.ArrayLike) -> np.ndarray:
    """Map the parameter's range to −1 to 1, on the scale on which it is sampled."""
    transform: Callable = np.log if parameter.log else np.asarray
    low, high = transform([parameter.low, parameter.high])
    return (2 * transform(np.asarray(value)) - low - high) / ((high - low) or np.inf)


def _get_value(parameter: Parameter, position: float) -> float:
    fraction, low, high = (min(max(position, -1), 1) + 1) / 2, parameter.low, parameter.high
    return float(low * (high / low) ** fraction if parameter.log else low + (high - low) * fraction)


def narrow_ranges(
    config: Randomization, wide: Randomization, simulated: Stream, real: Stream, seed: int
) -> Round:
    parameters, key = config.parameters, wrap_key_data(make_key_data(seed))
    delays = [math.ceil(x.high) for x in parameters if x.counts_steps]
    has_sensor_delay = any(x.path[-1] == "delay" and x.counts_steps for x in parameters)
    lags = min(sum(delays) + 1, _MAX_LAGS)
    data, log = (
        Transitions.of(x, lags, lags if has_sensor_delay else 1) for x in (simulated, real)
    )
    positions = np.stack(
        [get_position(*x) for x in zip(parameters, data.values.T, strict=True)], axis=1
    ).astype("f4")
    log = take(log.standardize(data), np.s_[:: math.ceil(len(log.inputs) / _MAX_REAL_TRANSITIONS)])
    log = log._replace(values=np.zeros((len(log.inputs), len(parameters)), np.float32))
    data = data.standardize(data)._replace(values=positions)
    starts = np.flatnonzero(np.r_[True, (positions[1:] != positions[:-1]).any(axis=1)])
    if (held_out_count := min(_HELD_OUT_GROUPS, len(starts) // 3)) < _MIN_GROUPS:
        raise RunError(
            f"The simulations had only {len(starts)} different samples of the parameters."
        )
    starts = starts[-held_out_count - 1 :]  # The last group is incomplete.
    # One shape for every round, so that training compiles once.
    network = train_network(
        take(data, np.arange(len(simulated.action)) % starts[0]), starts[0], key
    )
    offsets, errors, losses = np.arange(min(GROUP_LENGTH, len(log.inputs))), [], []
    for start, end in itertools.pairwise(starts):
        group, weight = take(data, np.minimum(start + offsets, end - 1)), start + offsets < end
        theta, loss = jax.device_get(estimate_parameters(network, group, weight.astype("f4"), key))
        errors.append(abs(theta - positions[start]))
        losses.append(loss)
    theta, loss = jax.device_get(
        estimate_parameters(network, log, np.ones(len(log.inputs), "f4"), key)
    )
    radii = _MARGIN * np.quantile(errors, _ERROR_QUANTILE, axis=0)
    # Below this, errors of the simulator's structure exceed those that are measured here.
    fractions = [
        np.ptp(get_position(x, [y.low, y.high])) / 2
        for x, y in zip(wide.parameters, parameters, strict=True)
    ]
    min_radii = _MIN_RADIUS / np.maximum(fractions, 1e-9)
    is_final, radii = radii <= min_radii, np.maximum(radii, min_radii)
    can_improve = bool(not is_final.all() and (radii < _SLOW_PROGRESS).any())
    narrowed = tuple(
        dataclasses.replace(
            x, low=_get_value(x, centre - radius), high=_get_value(x, centre + radius)
        )
        for x, centre, radius in zip(parameters, theta, radii, strict=True)
    )
    explains_log = loss <= max(losses) + 2 * np.std(losses) + 0.25
    return Round(
        Randomization(narrowed, None),
        [_get_value(*x) for x in zip(parameters, theta, strict=True)],
        bool(explains_log),
        can_improve,
    )
