"""Detecting inputs outside the range that training saw, where a policy is untested."""

import numpy as np

from foresail.core.timestep import TimeStep
from foresail.networks.normalizer import Normalizer
from foresail.runs.policy import Policy

_MARGIN = 0.5  # A fraction of the range's width. Fresh episodes often exceed the range slightly.


class InputRangeMonitor:
    def __init__(self, policy: Policy) -> None:
        normalizer = getattr(policy.parameters, "normalizer", None)
        leaves = [leaf for leaf in policy.inputs if leaf.kind == "continuous"]
        self._training_ranges = {
            leaf.name: np.asarray(bounds)
            for leaf in (leaves if isinstance(normalizer, Normalizer) else ())
            if normalizer and (bounds := normalizer.get_range(leaf)) is not None
        }
        self._ranges = {name: bounds.copy() for name, bounds in self._training_ranges.items()}

    def add(self, timestep: TimeStep) -> None:
        # The policy never acts on an episode's last observation.
        is_used = ~timestep.last
        for name, (low, high) in self._ranges.items() if is_used.any() else ():
            values = timestep.observation[name][is_used].reshape(-1, len(low))
            np.minimum(low, values.min(axis=0), out=low)
            np.maximum(high, values.max(axis=0), out=high)

    def describe_violations(self) -> dict[str, str]:
        """Return a description of each element that left its range, by name."""
        descriptions = {}
        for name, (low, high) in self._training_ranges.items():
            lowest, highest = self._ranges[name]
            excess = np.maximum(low - lowest, highest - high)
            is_outside = (low <= high) & (excess > _MARGIN * (high - low) + 1e-6 * abs(high))
            for i in np.flatnonzero(is_outside):
                extreme = lowest[i] if low[i] - lowest[i] == excess[i] else highest[i]
                descriptions[f"{name}[{i}]"] = (
                    f"{name}[{i}] reached {extreme:.6g} (training: {low[i]:.6g} to {high[i]:.6g})"
                )
        return descriptions
