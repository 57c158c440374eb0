"""`fit_dynamics`: from a simulator, a real log and wide ranges to the ranges that it supports."""

import copy
import dataclasses
import functools
import math
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from foresail.backend.runtime import configure_jax, derive_seed, take
from foresail.core.errors import UsageError
from foresail.data.columns import Columns
from foresail.data.dataset import read_logs
from foresail.data.log import make_storage
from foresail.envs.global_random import isolate_global_generators
from foresail.envs.randomization.config import Parameter, Randomization
from foresail.evaluation.controllers import Controllers, make_controller_factory
from foresail.reporting.figures import make_figure, make_trace_panel, save_figure
from foresail.runs.files import write_text_atomically
from foresail.runs.options import RunOptions, Tables
from foresail.runs.run import PolicySource, RunPath, get_policy
from foresail.sysid.inference import GROUP_LENGTH, Round, get_position, narrow_ranges
from foresail.sysid.simulation import ActionReplay, Stream, estimate_action_noise, simulate

_ROUND_COUNT, _ROWS_PER_ROUND, _MIN_TRANSITIONS = 3, 45_000, 20
_MAX_IDENTIFIED_FRACTION = 0.75  # Of the width of the given range.
_DRAWN_VALUES, _DRAWN_STEPS = 6, 100


@dataclasses.dataclass(frozen=True)
class Fit:
    ranges: dict[str, tuple[float, float]]
    """By parameter, as written to `path`."""
    unidentified: tuple[str, ...]
    """The parameters about which the log says too little, and which keep their ranges."""
    at_bound: tuple[str, ...]
    """The parameters whose estimate lies at an end of the given range."""
    explains_log: bool
    """If false, no setting within the given ranges explains the log, and all keep their ranges."""
    path: Path
    plot_path: Path


def fit_dynamics(
    env: object,
    data: RunPath | Iterable[RunPath],
    randomize: Tables,
    out: RunPath,
    *,
    columns: Tables | None = None,
    controller: object = None,
    run: PolicySource | None = None,
    env_kwargs: dict[str, object] | None = None,
    seed: int = 0,
) -> Fit:
    """Write the tables of `randomize` to `out`, with the ranges that the logs in `data` support.

    `controller` or `run` is the policy that produced them, so that simulations run in closed loop.
    With neither, they repeat the logged actions. A plot is written beside `out`.
    """
    configure_jax()
    if (out := Path(out).absolute()).suffix.lower() != ".toml":
        raise UsageError(f"out must end in .toml; got {out}.")
    if isinstance(randomize, str | os.PathLike) and Path(randomize).resolve() == out.resolve():
        raise UsageError(
            f"out would overwrite the wide ranges in {randomize}. Choose another name."
        )
    if controller is not None and run is not None:
        raise UsageError("controller and run cannot both be set.")
    policy = controller if run is None else get_policy(run)
    factory = None if policy is None else make_controller_factory(policy)
    given: dict[str, Any] = {"data": data, "columns": columns, "randomize": randomize}
    options = RunOptions(
        seed=seed, env_kwargs=env_kwargs, action_repeat=getattr(policy, "action_repeat", 1), **given
    )
    wide = Randomization(Randomization.of(randomize).parameters, None)
    with isolate_global_generators(derive_seed(seed, 3)):
        with options.open_env(env, randomization=None) as envs:
            spec = envs.spec
        if spec.images:
            raise UsageError("fit needs an observation of vectors, with no images.")
        log = make_storage(read_logs(options.data, _get_columns(options), spec), spec)
        real = Stream.of(spec, *take((log.rows.timestep, log.rows.action), np.s_[:, 0]))
        if (count := int((~real.is_first).sum())) < _MIN_TRANSITIONS:
            raise UsageError(f"fit needs at least {_MIN_TRANSITIONS} transitions; got {count}.")
        noise = estimate_action_noise(factory, spec, log) if factory else 0.0
        length = min(max(x.stop - x.start - 1 for x in real.list_episodes()), GROUP_LENGTH)
        result, streams = Round(wide, [], True, True), []
        for index in range(_ROUND_COUNT):
            round_seed, config = derive_seed(seed, 9, index), result.randomization
            with options.open_env(
                env, randomization=config, max_episode_steps=length * spec.action_repeat
            ) as envs:
                envs.curriculum.min_steps_per_sample = GROUP_LENGTH * spec.action_repeat
                actor = (
                    Controllers(factory, envs.spec, noise, round_seed)
                    if factory
                    else ActionReplay(real, round_seed)
                )
                streams.append(
                    simulate(envs.make_vector(1, round_seed), actor, _ROWS_PER_ROUND, round_seed)
                )
            result = narrow_ranges(config, wide, streams[-1], real, round_seed)
            if index and not result.can_improve:
                break
    _draw_episodes(real, streams[0], streams[-1], out.with_suffix(".png"))
    return _write_fit(options.randomize, wide, result, out)


def _get_columns(options: RunOptions) -> Columns | None:
    """A fit needs no reward."""
    if not options.columns:
        return None
    return dataclasses.replace(Columns.of(options.columns), reward=None, reward_expression="0")


def _write_fit(tables: Any, wide: Randomization, result: Round, out: Path) -> Fit:
    tables, ranges, unidentified, at_bound = copy.deepcopy(tables), {}, [], []
    for given, fitted, estimate in zip(
        wide.parameters, result.randomization.parameters, result.estimates, strict=True
    ):
        low, high, centre = get_position(given, [fitted.low, fitted.high, estimate])
        is_identified = 0 < (high - low) / 2 <= _MAX_IDENTIFIED_FRACTION
        unidentified += [given.name] * bool(given.low < given.high and not is_identified)
        at_bound += [given.name] * bool(is_identified and abs(centre) > 0.99)
        ranges[given.name] = (
            _round_outward(fitted, given)
            if is_identified and result.explains_log
            else (given.low, given.high)
        )
        functools.reduce(operator.getitem, given.path, tables)[given.mode] = list(
            ranges[given.name]
        )
    write_text_atomically(out, tomli_w.dumps(tables))
    return Fit(
        ranges,
        tuple(unidentified),
        tuple(at_bound),
        result.explains_log,
        out,
        out.with_suffix(".png"),
    )


def _round_outward(fitted: Parameter, given: Parameter) -> tuple[float, float]:
    """Keep two digits of the range's width."""
    digits = 1 - math.floor(math.log10(fitted.high - fitted.low))
    low, high = math.floor(fitted.low * 10**digits), math.ceil(fitted.high * 10**digits)
    return max(low / 10**digits, given.low), min(high / 10**digits, given.high)


def _draw_episodes(real: Stream, before: Stream, after: Stream, path: Path) -> None:
    """Draw the longest real episode, and the simulated ones that start most like it."""
    longest = max(real.list_episodes(), key=lambda x: x.stop - x.start)
    target, scale = real.observation[longest], real.observation.std(axis=0) + 1e-9
    episodes = [target]
    for stream in (before, after):
        candidates = (stream.observation[episode] for episode in stream.list_episodes())
        episodes.append(min(candidates, key=lambda x: np.abs((x[0] - target[0]) / scale).sum()))
    names = [f"observation[{i}]" for i in range(min(target.shape[1], _DRAWN_VALUES))]
    traces = [
        {"step": np.arange(len(x))} | dict(zip(names, x.T, strict=False))
        for x in (episode[:_DRAWN_STEPS] for episode in episodes)
    ]
    panels = [make_trace_panel(name, traces) for name in names]
    rows, labels = (
        [x for x in (panels[:3], panels[3:]) if x],
        ["real", "wide ranges", "narrowed ranges"],
    )
    save_figure(make_figure(rows, [labels, []]), path)
