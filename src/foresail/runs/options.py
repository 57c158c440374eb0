"""The settings of a run, as opposed to those of its agent."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

from foresail.core.errors import UsageError
from foresail.core.leaves import ImageLayout
from foresail.core.settings import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    Settings,
    Size,
    read_toml,
)
from foresail.envs.compatibility import copy_containers
from foresail.envs.factory import EnvFactory
from foresail.envs.randomization.config import Randomization
from foresail.envs.registry import make_name_absolute

Tables = dict[str, object] | str | Path
NameOrObject = str | object
CODE_OPTIONS = ("eval_env", "controller")
"""Options whose value can name Python code, which the user has to confirm to continue a run."""
OBJECT_OPTIONS = (*CODE_OPTIONS, "init_from")
Seed = Annotated[int, Range(0, 2**63 - 1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    steps: NonNegativeInt | None = None
    """Actions over all environments, such as 1e6 or 200k. With data, 0 learns offline."""
    seed: Seed = 0
    """The same seed gives the same weights."""
    num_envs: Size | None = None
    """Environments that are stepped side by side."""
    workers: Annotated[int, Range(0, 1024)] = 0
    """Ray processes that step the environments while the learner trains."""
    env_processes: Size | None = None
    """The most local processes that step environments. With 1, all stay in this process."""
    env_kwargs: dict[str, object] | None = None
    """Keywords for the environment, as a JSON object."""
    randomize: Tables | None = None
    """A TOML file of dynamics to sample anew for each episode; in Python also its tables."""
    max_episode_steps: PositiveInt | None = None
    """Truncate episodes after this many steps of the environment."""
    action_repeat: Size = 1
    """Take each action for this many steps of the environment, and sum their rewards."""
    control_period: PositiveFloat | None = None
    """Step a single instance every this many seconds, whatever the learner is doing."""
    ignore_keys: tuple[str, ...] = ()
    """Observation keys to omit, such as text."""
    image_layout: ImageLayout = "auto"
    """Whether an observation with three or four axes is an image, and where its channels are."""
    data: tuple[str, ...] = ()
    """Logs to learn from: CSV and Parquet files, and Minari directories."""
    columns: Tables | None = None
    """A TOML file that names the columns of those tables; in Python also its keys."""
    offline_updates: NonNegativeInt | None = None
    """Updates on the data, or on the controller's steps, before the policy acts."""
    controller: NameOrObject = None
    """FILE.py:NAME of a controller that takes the first steps, and that the policy starts from."""
    init_from: NameOrObject = None
    """An earlier run with the same spaces, whose weights and statistics this one starts from."""
    cost_limit: NonNegativeFloat | None = None
    """Keep an episode's expected sum of info["cost"] under this."""
    eval_env: NameOrObject = None
    """Another environment for all evaluation during the run."""
    eval_env_kwargs: dict[str, object] | None = None
    """Keywords for it. Without eval_env, they apply over env_kwargs."""
    eval_every: NonNegativeInt | None = None
    """Steps between evaluations, or 0 for none. By default a tenth of the run, and none on a
    single instance."""
    eval_episodes: PositiveInt | None = None
    """Episodes in each evaluation; 5 by default."""
    stop_at_return: float | None = None
    """Stop when an evaluation's mean return reaches this."""
    checkpoint_seconds: PositiveFloat = 300.0
    """Seconds between checkpoints."""
    keep_checkpoints: PositiveInt = 2
    """The number of checkpoints to keep."""

    def __post_init__(self) -> None:
        if isinstance(self.randomize, str | os.PathLike):
            Randomization.of(self.randomize)  # Its errors name the file.
            # The run keeps the tables, so that it does not depend on the file.
            object.__setattr__(self, "randomize", read_toml(self.randomize))
        paths = [self.data] if isinstance(self.data, str | os.PathLike) else self.data
        normalized: dict[str, Any] = {
            "env_kwargs": copy_containers(self.env_kwargs),
            "eval_env_kwargs": copy_containers(self.eval_env_kwargs),
        }
        # Paths are absolute, since the environment may change the working directory.
        if isinstance(paths, list | tuple) and all(isinstance(x, str | os.PathLike) for x in paths):
            normalized["data"] = list(map(os.path.abspath, paths))
        if isinstance(self.columns, str | os.PathLike):
            normalized["columns"] = read_toml(self.columns)
        for name in OBJECT_OPTIONS:
            if isinstance(value := getattr(self, name), str | os.PathLike):
                make_absolute = os.path.abspath if name == "init_from" else make_name_absolute
                normalized[name] = make_absolute(os.fspath(value))
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def validate_stop_condition(self) -> None:
        """Call it once `eval_every` is resolved."""
        if self.stop_at_return is not None and not self.eval_every:
            raise UsageError("stop_at_return needs evaluations, but eval_every is 0.")

    @property
    def has_eval_env(self) -> bool:
        return self.eval_env is not None or self.eval_env_kwargs is not None

    def open_env(self, env: object, **keywords: Any) -> EnvFactory:
        """Make `env` as these options describe it. `keywords` go to `EnvFactory`."""
        names = (
            "max_episode_steps",
            "randomization",
            "action_repeat",
            "ignore_keys",
            "image_layout",
            "cost_limit",
        )
        return EnvFactory(env, self.env_kwargs, **{x: getattr(self, x) for x in names} | keywords)

    @property
    def randomization(self) -> Randomization | None:
        return Randomization.of(self.randomize) if self.randomize else None
