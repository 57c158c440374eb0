"""`record_dataset`: a controller's or a run's steps, as the table that `data` reads."""

from pathlib import Path

import numpy as np
import polars as pl

from foresail.backend.runtime import derive_seed
from foresail.core.errors import UsageError
from foresail.core.settings import NonNegativeFloat, PositiveInt, validate_value
from foresail.core.timestep import COST, TimeStep
from foresail.envs.global_random import isolate_global_generators
from foresail.envs.validation import require_valid_timestep
from foresail.envs.vector import Vector
from foresail.evaluation.controllers import Controllers, make_controller_factory
from foresail.runs.files import write_atomically
from foresail.runs.options import RunOptions
from foresail.runs.run import PolicySource, RunPath, get_policy

_MAX_COLUMN_COUNT = 10_000


def record_dataset(
    env: object,
    steps: int | float | str,
    out: RunPath,
    *,
    controller: object = None,
    run: PolicySource | None = None,
    action_noise: float = 0.0,
    seed: int = 0,
    env_kwargs: dict[str, object] | None = None,
    max_episode_steps: int | None = None,
    action_repeat: int | None = None,
    ignore_keys: tuple[str, ...] = (),
) -> Path:
    """Run `controller` or the policy of `run` on one instance of `env`, and write a table.

    If the recording is interrupted or fails, the steps so far are written.

    Args:
        out: a new .csv or .parquet file.
        controller: a class, made anew for each episode, or a function; or its `FILE.py:NAME`.
        action_noise: a standard deviation in half-ranges of the action; for discrete actions, the
            probability of a random one.
        action_repeat: by default the run's own, or 1.
    """
    out, steps = Path(out).absolute(), validate_value("steps", steps, PositiveInt)
    action_noise = validate_value("action_noise", action_noise, NonNegativeFloat)
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise UsageError(f"out must end in .csv or .parquet; got {out}.")
    if out.exists():
        raise UsageError(f"{out} exists, and a recording would overwrite it. Choose another name.")
    if (controller is None) == (run is None):
        raise UsageError("A recording needs either controller or run.")
    policy = None if run is None else get_policy(run)
    factory = make_controller_factory(policy or controller)
    options = RunOptions(
        seed=seed,
        env_kwargs=env_kwargs,
        max_episode_steps=max_episode_steps,
        action_repeat=action_repeat or (policy.action_repeat if policy else 1),
        ignore_keys=ignore_keys or (policy.run_config.options.ignore_keys if policy else ()),
    )
    write_atomically(out, Path.touch)  # A path that cannot be written fails before the first step.
    out.unlink()
    with (
        isolate_global_generators(derive_seed(seed, 3)),
        options.open_env(env, single_instance=True) as envs,
    ):
        if envs.fixed_count not in (None, 1):
            raise UsageError("A recording needs a single environment, not a VectorEnv.")
        if (size := sum(x.size for x in envs.spec.observations)) > _MAX_COLUMN_COUNT:
            raise UsageError(
                f"A table holds {_MAX_COLUMN_COUNT:,} observation values; got {size:,}."
            )
        recorder = _Recorder(envs.make_vector(1, derive_seed(seed, 7)))
        controllers = Controllers(factory, envs.spec, action_noise, derive_seed(seed, 8))
        try:
            recorder.record(controllers, steps, derive_seed(seed, 7))
        finally:
            if len(table := recorder.make_table()) > 1:
                is_csv = out.suffix.lower() == ".csv"
                write_atomically(out, table.write_csv if is_csv else table.write_parquet)
    return out


class _Recorder:
    def __init__(self, vector: Vector) -> None:
        self._vector, self._spec = vector, vector.spec
        self._rows: list[np.ndarray] = []
        sizes = {"observation": sum(leaf.size for leaf in self._spec.observations)}
        sizes |= {"action_mask": self._spec.actions.mask_size, "action": self._spec.actions.size}
        self._names = ["episode", "terminated"]
        self._names += [f"{key}_{i}" for key, size in sizes.items() for i in range(size)]
        self._names += ["reward", "duration", COST]

    def record(self, controllers: Controllers, steps: int, seed: int) -> None:
        vector, episode, step, cost = self._vector, -1, 0, 0.0
        timestep = vector.reset(seed)
        while True:
            require_valid_timestep(self._spec, timestep, step)
            episode += int(timestep.first[0])
            row = self._add_row(episode, timestep)
            if step == steps:
                return
            action, was_last = controllers.act(timestep), timestep.last[0]
            previous_cost = 0.0 if timestep.first[0] else cost
            timestep = vector.step(action)
            cost = vector.info_totals.open_sums.get(COST, [0.0])[0]
            if not was_last:
                taken = [x.ravel() for x in self._spec.actions.arrays(action)]
                outcome = np.concatenate(
                    [*taken, timestep.reward, timestep.duration, [cost - previous_cost]]
                )
                row[-len(outcome) :], step = outcome, step + 1

    def _add_row(self, episode: int, timestep: TimeStep) -> np.ndarray:
        values = [x.ravel() for x in timestep.observation.values()]
        known = np.concatenate([[episode], timestep.terminated, *values, timestep.action_mask[0]])
        self._rows.append(np.full(len(self._names), np.nan))
        self._rows[-1][: len(known)] = known
        return self._rows[-1]

    def make_table(self) -> pl.DataFrame:
        """An episode's last row has no action. Columns that say nothing are omitted."""
        rows = np.reshape(self._rows, (-1, len(self._names)))
        table = pl.from_numpy(rows, self._names, orient="row").fill_nan(None)
        masks = pl.selectors.starts_with("action_mask_")
        defaults = [
            (masks, 1),
            (pl.selectors.by_name("duration"), 1),
            (pl.selectors.by_name(COST), 0),
        ]
        for selector, default in defaults:
            if all((column == default).all() for column in table.select(selector)):
                table = table.drop(selector)
        ended = pl.col("reward").is_null()
        table = table.cast(pl.Float32).with_columns(
            table["episode"].cast(pl.Int64),
            pl.col("terminated") > 0,
            truncated=ended & (pl.col("terminated") == 0),
        )
        flags = pl.selectors.by_name("terminated", "truncated")
        return table.select(~flags, flags)
