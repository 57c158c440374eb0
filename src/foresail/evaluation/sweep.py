"""A policy's score against one parameter of the dynamics, inside and beyond its training range."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from foresail.core.errors import UsageError
from foresail.envs.randomization.config import Parameter, Randomization
from foresail.evaluation.evaluate import evaluate
from foresail.evaluation.results import Evaluation
from foresail.runs.options import Tables
from foresail.runs.run import PolicySource, Run, get_policy


@dataclasses.dataclass(frozen=True)
class Sweep:
    parameter: Parameter
    values: tuple[float, ...]
    results: tuple[Evaluation, ...]
    training_range: tuple[float, float] | None = None
    """The run's own range, or `None` if training did not vary the parameter in this mode."""
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The environment, the ranges and the keywords of `evaluate`, as JSON values."""

    def is_in_training_range(self, value: float) -> bool:
        if self.training_range is None:
            return False
        return self.training_range[0] - 1e-9 <= value <= self.training_range[1] + 1e-9

    def to_json(self) -> dict[str, object]:
        pairs = zip(self.values, self.results, strict=True)
        return {
            "parameter": self.parameter.name,
            "mode": self.parameter.mode,
            "log": self.parameter.log,
            "range": self.training_range and list(self.training_range),
            "options": dict(self.options),
            "points": [{"value": value, **result.to_json()} for value, result in pairs],
        }


def sweep(
    policy: PolicySource,
    parameter: str,
    env: object = None,
    *,
    values: Sequence[float] | None = None,
    randomize: Tables | Randomization | Literal[False] | None = None,
    **options: Any,
) -> Sweep:
    """Fix `parameter` at each of `values`, and sample the other parameters as in training.

    The default values extend half of the range's width beyond each bound. `randomize` replaces the
    run's own file; with False, the other parameters stay nominal. `options` go to `evaluate`.
    """
    source, policy = policy, get_policy(policy)
    trained = policy.run_config.options.randomization
    config = Randomization.of(randomize) if randomize else trained
    if config is None:
        raise UsageError("This run was not randomised. Name the parameters with randomize.")
    swept = config.find_parameter(parameter)
    if randomize is False:
        config = Randomization((swept,), None)
    points = tuple(map(float, _choose_values(swept) if values is None else values))
    results = tuple(
        evaluate(
            source if isinstance(source, Run) else policy,
            env,
            randomize=config.with_constant(swept, x),
            **options,
        )
        for x in points
    )
    trained_parameters = trained.parameters if trained else ()
    ranges = {(p.path, p.mode): (p.low, p.high) for p in trained_parameters}
    tables = {p.name: {p.mode: [p.low, p.high], "log": p.log} for p in config.parameters}
    recorded = {"env": env, "randomize": tables, **options}
    text = json.dumps(recorded, default=lambda x: getattr(x, "__qualname__", None) or str(x))
    return Sweep(swept, points, results, ranges.get((swept.path, swept.mode)), json.loads(text))


def _choose_values(parameter: Parameter) -> np.ndarray:
    low, high, positions = parameter.low, parameter.high, np.linspace(-0.5, 1.5, 9)
    if parameter.log:
        return np.unique(low * (high / low) ** positions)
    values = low + (high - low) * positions
    if low > 0:
        # A positive quantity, such as a mass, approaches zero but must not cross it.
        values[:2] = np.maximum(values[:2], [low / 4, low / 2])
    return np.unique(values if low < 0 else values.clip(0))
