"""Which columns of a table hold the observation, the action and the reward."""

import dataclasses
import os
from pathlib import Path
from typing import Self

from foresail.core.errors import UsageError
from foresail.core.settings import Settings, read_toml


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns(Settings):
    """The keys of a columns file. Lists are in the order of the flattened space."""

    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    reward: str | None = None
    reward_expression: str | None = None
    """SQL over the columns."""
    time: str | None = None
    episode: str | None = None
    terminated: str | None = None
    """True in the row of an episode's last observation, if that state is terminal."""
    cost: str | None = None
    duration: str | None = None
    action_mask: tuple[str, ...] = ()
    action_bounds: tuple[tuple[float, float], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.observation and self.action):
            raise UsageError("observation and action must each name at least one column.")
        if self.reward and self.reward_expression:
            raise UsageError("reward and reward_expression cannot both be set.")
        if any(low >= high for low, high in self.action_bounds):
            raise UsageError(f"action_bounds must be [low, high]; got {list(self.action_bounds)}.")

    @classmethod
    def of(cls, columns: str | Path | dict[str, object]) -> Self:
        """Read a TOML file, or take its keys."""
        values = read_toml(columns) if isinstance(columns, str | os.PathLike) else columns
        try:
            return cls(**values)
        except UsageError as error:
            raise UsageError(f"{'columns' if values is columns else columns}: {error}") from None

    @classmethod
    def of_recording(cls, names: list[str]) -> Self:
        """Return the columns of a table that `record` wrote, given its header."""
        lists = {
            key: tuple(f"{key}_{i}" for i in range(len(names)) if f"{key}_{i}" in names)
            for key in ("observation", "action", "action_mask")
        }
        optional = {
            key: key for key in ("episode", "terminated", "cost", "duration") if key in names
        }
        return cls(reward="reward", **lists, **optional)  # type: ignore[arg-type]
