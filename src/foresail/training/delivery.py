"""Choosing the policy that a run delivers, and scoring it on episodes that did not choose it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax

from foresail.core.errors import UsageError
from foresail.core.timestep import COST
from foresail.evaluation.results import Evaluation, compute_standard_error
from foresail.runs.array_files import IN_MEMORY, TreeFile
from foresail.runs.layout import BEST_POLICY, Row
from foresail.runs.policy import Policy
from foresail.runs.run import read_policy_notes
from foresail.runs.run_config import RunConfig

_SELECTION_SEED, _SCORING_SEED = 5, 6
_SELECTION_EPISODE_FACTOR = 3

type Evaluate = Callable[[Policy, int, int], Evaluation]
"""Maps a policy, a number of episodes and the index of an unused seed to an evaluation."""


class BestPolicy(NamedTuple):
    """The policy with the highest periodic evaluation."""

    policy: Policy
    step: int
    eval_return: float
    excess_cost: float = 0.0

    @property
    def rank(self) -> tuple[float, float]:
        """Keeping the cost limit comes before the return."""
        return -self.excess_cost, self.eval_return

    @property
    def notes(self) -> Row:
        return {"step": self.step, "eval_return": self.eval_return, "excess_cost": self.excess_cost}


def restore_best(
    run_config: RunConfig, checkpoint: TreeFile, template: object
) -> BestPolicy | None:
    """Use the best policy's file, unless it is corrupt or newer than the checkpoint."""
    candidates = [(checkpoint, "best", checkpoint.notes.get("best"))]
    if checkpoint.path != IN_MEMORY:
        with contextlib.suppress(UsageError):
            file = TreeFile.open(checkpoint.path.parents[1] / BEST_POLICY)
            candidates.insert(0, (file, "policy", file.notes))
    for file, prefix, notes in candidates:
        if notes and notes["step"] <= checkpoint.notes["step"]:
            parameters = jax.device_put(file.read(template, prefix))
            policy = Policy(run_config, parameters, read_policy_notes(notes))
            return BestPolicy(
                policy, notes["step"], notes["eval_return"], notes.get("excess_cost", 0)
            )
    return None


def compute_excess_cost(result: Evaluation, cost_limit: float | None) -> float:
    """Return how far the mean cost, plus its standard error, lies above the limit."""
    if cost_limit is None or result.mean_cost is None:
        return 0.0
    return max(result.mean_cost + compute_standard_error(result.info[COST]) - cost_limit, 0.0)


def choose_delivery(
    last: Policy,
    step: int,
    best: BestPolicy,
    episodes: int,
    evaluate: Evaluate,
    cost_limit: float | None = None,
) -> Row:
    """Return the record of the choice between the `last` policy, from `step`, and `best`.

    The highest of several noisy evaluations is biased upwards, so the two run again on new seeds.
    """
    name, policy = "last", last
    if best.step != step:
        count = _SELECTION_EPISODE_FACTOR * episodes
        results = [evaluate(x, count, _SELECTION_SEED) for x in (last, best.policy)]
        ranks = [(-compute_excess_cost(x, cost_limit), x.mean_return) for x in results]
        if ranks[1] > ranks[0]:
            name, policy, step = "best", best.policy, best.step
    score = evaluate(policy, episodes, _SCORING_SEED)
    record = {"policy": name, "step": step, "episodes": episodes} | score.to_metrics()
    if cost_limit is not None:
        record["keeps_cost_limit"] = (score.mean_cost or 0) <= cost_limit
    return record
