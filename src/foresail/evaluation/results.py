"""The result of an evaluation, and its comparison with a baseline's on the same episodes."""

import dataclasses
import math

import numpy as np

from foresail.core.timestep import COST


@dataclasses.dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    success_rate: float | None
    """The fraction of episodes that ended in success, if the environment reports it."""
    capped: int
    """The number of episodes that were stopped at the cap."""
    sampled: bool = False
    """Whether actions were sampled."""
    randomized: bool | None = None
    """Whether dynamics were sampled; `None` if neither the run nor the evaluation samples any."""
    inputs_out_of_range: tuple[str, ...] = ()
    """The inputs that went far outside the range that training saw."""
    info: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict, hash=False)
    """For each number in the environment's `info`, its sum over each episode."""
    action_change: float | None = None
    """The mean absolute change of a continuous action in one step, in half-ranges."""
    baseline: Evaluation | None = None
    """The baseline's result on the same episodes."""

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))

    @property
    def mean_info(self) -> dict[str, float]:
        means = {key: sum(sums) / len(sums) for key, sums in self.info.items()}
        return {key: mean for key, mean in means.items() if math.isfinite(mean)}

    @property
    def mean_cost(self) -> float | None:
        return self.mean_info.get(COST)

    @property
    def difference(self) -> float | None:
        """The mean return minus the baseline's."""
        return None if self.baseline is None else self.mean_return - self.baseline.mean_return

    @property
    def difference_interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval of the paired differences. It needs two episodes."""
        if self.baseline is None or self.episodes < 2:
            return None
        from scipy.special import stdtrit

        differences = np.subtract(self.returns, self.baseline.returns)
        radius = stdtrit(self.episodes - 1, 0.975) * compute_standard_error(differences)
        return float(differences.mean() - radius), float(differences.mean() + radius)

    def to_metrics(self) -> dict[str, float]:
        metrics = {
            "eval_return": self.mean_return,
            "eval_return_std": self.std_return,
            "eval_length": self.mean_length,
            "eval_success_rate": self.success_rate,
            "eval_action_change": self.action_change,
        }
        known = {name: value for name, value in metrics.items() if value is not None}
        return known | name_info_metrics("eval", self.mean_info)

    def to_json(self) -> dict[str, object]:
        names = ["episodes", "mean_return", "std_return", "mean_length", "returns"]
        optional = ("success_rate", "randomized", "mean_cost", "action_change")
        names += [x for x in optional if getattr(self, x) is not None]
        names += [
            x for x in ("capped", "sampled", "inputs_out_of_range", "mean_info") if getattr(self, x)
        ]
        values = {name: getattr(self, name) for name in names}
        if self.baseline is not None:
            values |= {name: getattr(self, name) for name in ("difference", "difference_interval")}
            values["baseline"] = self.baseline.to_json()
        return values


def compute_standard_error(values: np.typing.ArrayLike) -> float:
    """Return that of the mean, or 0 for a single value."""
    count = np.size(values)
    return float(np.std(np.asarray(values), ddof=1) / math.sqrt(count)) if count > 1 else 0.0


def name_info_metrics(prefix: str, means: dict[str, float]) -> dict[str, float]:
    return {
        f"{prefix}_{key}" if key == COST else f"{prefix}_info/{key}": x for key, x in means.items()
    }
