"""An agent's configuration of replay."""

import dataclasses
from typing import Literal

GoalStrategy = Literal["future", "final", "episode"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayPlan:
    size: int
    """Time steps kept, over all environments."""
    batch_size: int
    """Windows in a batch."""
    window: int = 1
    """Transitions in a window."""
    sequences: bool = False
    """Learn from every transition of a window, not only from its first."""
    burn_in: int = 0
    """Leading transitions that only warm up memory, or as many as the episode has."""
    updates_per_step: float = 1.0
    warmup_steps: int = 0
    initial_updates: int = 0
    """Extra updates as soon as the warm-up ends."""
    recency: float = 0.0
    """A time step's sampling probability grows with this power of its position, oldest first."""
    prioritization: float = 0.0
    """The exponent α. Above zero, `update` must return the metric `priority`, one per window."""
    hindsight: GoalStrategy | None = None
    hindsight_share: float = 0.8
    hindsight_focus: float = 0.0
    """How much less often a time step is sampled if the achieved goal does not move after it."""

    def count_due_updates(self, step: int) -> int:
        """Return the total number of updates that are due after `step` steps."""
        if step < self.warmup_steps:
            return 0
        return self.initial_updates + int((step - self.warmup_steps) * self.updates_per_step)
