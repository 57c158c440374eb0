"""Keeping a cost limit: agents learn from r − λ·cost, and λ follows the episodes' costs.

It is reward-constrained policy optimisation (Tessler et al. 2019), which needs no cost critic.
"""

import numpy as np

from foresail.core.timestep import COST, Batch

_TARGET_FRACTION = 0.8  # Of the limit, so that most checkpoints keep it.
_GAIN = 20.0  # The change of log λ over a whole run, for a relative error of 1.
_MAX_ERROR, _MAX_CHANGE = 4.0, 1.0
_LOG_BOUNDS = np.log([0.01, 1000])


class CostPenalty:
    """λ is a multiplier times RMS(reward) / (a typical non-zero cost), so it needs no units."""

    def __init__(self, limit: float) -> None:
        self._target = _TARGET_FRACTION * limit
        self.weight = np.float32(0)
        self.state = np.zeros(6)
        """The log of the multiplier, the progress at its last change, and Σ of 1, r², c and c²."""

    def update(self, rollout: Batch, episode_cost: float | None, progress: float) -> None:
        """Set `weight`, λ. `episode_cost` is the mean over the episodes that ended in `rollout`."""
        valid = np.asarray(rollout.valid)
        timestep = rollout.timestep
        rewards, costs = (
            np.asarray(x, float)[1:][valid] for x in (timestep.reward, timestep.info[COST])
        )
        self.state[2:] += len(rewards), rewards @ rewards, abs(costs).sum(), costs @ costs
        log_multiplier, previous_progress, count, reward_squares, cost_sum, cost_squares = (
            self.state
        )
        if not cost_sum:
            self.state[1] = progress
            return
        typical_cost = cost_squares / cost_sum
        if episode_cost is not None:
            error = (episode_cost - self._target) / (self._target or typical_cost)
            change = _GAIN * max(progress - previous_progress, 0) * min(error, _MAX_ERROR)
            log_multiplier += np.clip(change, -_MAX_CHANGE, _MAX_CHANGE)
            self.state[:2] = np.clip(log_multiplier, *_LOG_BOUNDS), progress
        reward_rms = np.sqrt(reward_squares / count) or 1.0
        self.weight = np.float32(np.exp(self.state[0]) * reward_rms / typical_cost)
