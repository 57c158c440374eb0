"""Statistics of the episodes in training rollouts."""

import collections

import numpy as np

from foresail.core.timestep import COST, Batch
from foresail.envs.info_totals import InfoSums, compute_episode_means
from foresail.evaluation.results import name_info_metrics


class EpisodeStatistics:
    def __init__(self, env_count: int, has_cost: bool = False) -> None:
        self.open_episodes = np.zeros((3 + has_cost, env_count))
        """Each open episode's return, length, latest reported success and, with a limit, cost."""
        self._sum_indices = [0, 1] + [3] * has_cost
        self.latest_cost: float | None = None
        """With a limit, the mean cost of the episodes that ended in the latest rollout."""
        self.info_sums: InfoSums = collections.Counter()
        self.uses_mask = self.reports_success = False
        self.recent_return: float | None = None
        self.recent_cost: float | None = None
        self._episode_count, self._totals = 0, np.zeros(3)

    def add(self, rollout: Batch) -> int:
        """Count a rollout's episodes, and return its number of steps."""
        timestep, valid = rollout.timestep, np.asarray(rollout.valid)
        is_first, mask = np.asarray(timestep.first), np.asarray(timestep.action_mask)
        is_last = np.asarray(timestep.terminated) | np.asarray(timestep.truncated)
        ends = is_last[1:] & valid
        self.uses_mask = self.uses_mask or not (mask.all() or mask[~is_last].all())
        state = self.open_episodes = self.open_episodes * ~is_first[0]  # It may be abandoned.
        costs = [np.asarray(timestep.info[COST])[1:]] if len(state) > 3 else []
        increments = np.array([np.asarray(timestep.reward)[1:], valid, *costs], np.float64) * valid
        reported = np.asarray(timestep.success)
        self.reports_success = self.reports_success or not np.isnan(reported).all()
        if self.reports_success:
            successes = _fill_successes(reported, is_first, state[2])
            self._totals[2] += successes[1:][ends].sum()
            state[2] = successes[np.asarray(rollout.length), np.arange(valid.shape[1])]
        indices, self.latest_cost = self._sum_indices, None
        totals = state[indices] + increments.sum(axis=1)
        if ends.any():
            is_closed = np.logical_or.accumulate(ends[::-1])[::-1]
            state[indices] = state[indices] * ~is_closed[0] + (increments * ~is_closed).sum(axis=1)
            closed_sums = (totals - state[indices]).sum(axis=1)
            self._episode_count += int(ends.sum())
            self._totals[:2] += closed_sums[:2]
            self.recent_return = float(self._totals[0] / self._episode_count)
            self.latest_cost = float(closed_sums[2] / ends.sum()) if costs else None
        else:
            state[indices] = totals
        return int(valid.sum())

    def take_metrics(self) -> dict[str, float]:
        """Return the means over the episodes that ended since the last call."""
        count, totals = self._episode_count, self._totals.tolist()
        self._episode_count, self._totals = 0, np.zeros(3)
        names = ["episode_return", "episode_length"] + ["success_rate"] * self.reports_success
        means = {name: total / count for name, total in zip(names, totals, strict=False) if count}
        info_sums, self.info_sums = self.info_sums, collections.Counter()
        self.recent_cost = (info := compute_episode_means(info_sums)).get(COST, self.recent_cost)
        return means | name_info_metrics("episode", info)


def _fill_successes(reported: np.ndarray, is_first: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return [T + 1, N]: whether the episode's latest report so far is a success."""
    values = (reported > 0) & ~is_first
    values[0] = previous > 0
    is_source = ~np.isnan(reported) | is_first
    sources = np.maximum.accumulate(is_source * np.arange(len(values))[:, None])
    return np.take_along_axis(values, sources, axis=0)
