"""Searching for better settings, and confirming the winner on seeds that the search never used."""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from foresail.agents import Agent
from foresail.api.run_setup import EVALUATION_EPISODES, as_agent, plan_run
from foresail.api.seeds import finish, get_objects, make_env_descriptor, write_seeds
from foresail.api.train import prepare_run
from foresail.backend.process_pool import ProcessPool, make_exit_error
from foresail.core.errors import RunError, UsageError
from foresail.core.extras import import_extra
from foresail.core.settings import Settings, Size, validate_value
from foresail.runs.directory import RunDirectory
from foresail.runs.files import require_no_external_links, write_text_atomically
from foresail.runs.layout import read_metrics
from foresail.runs.options import RunOptions
from foresail.runs.run import RunPath
from foresail.runs.run_config import RunConfig
from foresail.tuning.ranges import get_search_ranges

if TYPE_CHECKING:
    from foresail.tuning.search import Search

_CALL_FILE, _CONFIG_FILE = "tune.json", "best.toml"


@dataclasses.dataclass(frozen=True)
class Tuned:
    agent: Agent
    """The winner."""
    config: Path
    """Its settings, as a file for `--config`."""
    returns: tuple[float, ...]
    """Its final evaluation on each fresh seed."""
    baseline_returns: tuple[float, ...]
    """The same for the settings that the search started from."""
    runs: tuple[Path, Path]
    """The directories of those two groups of seeds."""


def tune(
    agent: Agent | str,
    env: object,
    steps: int | float | str | None = None,
    *,
    out: RunPath,
    trials: int = 20,
    seeds: int = 3,
    fixed: Iterable[str] = (),
    progress: bool = False,
    **options: Any,
) -> Tuned:
    """Search an agent's settings, with one trial on each core. Repeating the call continues it.

    Args:
        out: the directory for the trials, `best.toml` and the confirmation runs.
        trials: the total number of trials. The first has the agent's own settings.
        seeds: the number of fresh seeds on which the winner and the first trial are compared.
        fixed: settings not to search, besides those that differ from the agent's defaults.
        **options: as for `train`.
    """
    trials, seeds = validate_value("trials", trials, Size), validate_value("seeds", seeds, Size)
    import_extra("optuna", "tune")
    from foresail.tuning.search import Search

    # Paths are resolved first, since the environment may change the working directory.
    agent, out, given = as_agent(agent), Path(out).absolute(), RunOptions(**options)
    # A trial's score is its evaluation, which `train` omits by default on a single instance.
    options |= {
        "randomize": given.randomize,
        "eval_episodes": given.eval_episodes or EVALUATION_EPISODES,
    }
    with (
        ProcessPool(max(trials, 2 * seeds), Search.__module__) as pool,
        prepare_run(agent, env, steps, out, options) as (run_config, factory, warm_start),
    ):
        if not run_config.options.eval_every or run_config.options.stop_at_return is not None:
            raise UsageError(
                "tune compares complete runs: it needs eval_every > 0, and no stop_at_return."
            )
        # A discrete steve resolves to a dqn, some of whose settings it does not take.
        foreign = run_config.agent.values().keys() - agent.values().keys()
        excluded = {*fixed, *_get_overrides(agent), *foreign}
        ranges = {k: x for k, x in get_search_ranges(run_config.agent).items() if k not in excluded}
        if not ranges:
            raise UsageError(f"tune has no setting of {agent.name} left to search.")
        total_steps = run_config.spec.steps
        given = dataclasses.replace(given, steps=total_steps)
        trial_options = RunOptions(steps=total_steps, **options)
        descriptor = make_env_descriptor(run_config, factory, None)
        search = Search(out, agent, ranges, trial_options, descriptor)
        with RunDirectory(out, 1):
            _claim_directory(out, run_config, list(ranges))
            _require_own_config(search, given)
            number, settings = _run_trials(search, pool, trials, run_config.agent, progress)
            _require_own_config(search, given)
            write_text_atomically(out / _CONFIG_FILE, _format_config(agent, settings, given))
            winner = dataclasses.replace(agent, **settings)
            compared = (out / f"trial-{number}", out / "trial-0")
            winner_config = plan_run(winner, trial_options, factory, warm_start=warm_start)
            configs = dict(zip(compared, (winner_config, run_config), strict=True))
            groups = {path: write_seeds(config, path, seeds) for path, config in configs.items()}
            directories = [directory for group in groups.values() for directory in group]
            keywords = get_objects(run_config)
            finish(pool, directories, descriptor, keywords, total_steps if progress else None)
    returns, baseline_returns = (
        tuple(read_metrics(directory)[-1]["eval_return"] for directory in groups[path])
        for path in compared
    )
    return Tuned(winner, out / _CONFIG_FILE, returns, baseline_returns, compared)


def _get_overrides(settings: Settings) -> dict[str, object]:
    """Return the values that differ from those of the preset, or from the defaults."""
    preset = {"preset": name} if (name := getattr(settings, "preset", None)) else {}
    defaults = type(settings)(**preset).values()
    return preset | {
        k: x for k, x in settings.values().items() if x is not defaults[k] and x != defaults[k]
    }


def _claim_directory(out: Path, run_config: RunConfig, searched: list[str]) -> None:
    """Record the call, since trials are comparable only if they come from the same one."""
    call = run_config.to_json() | {"searched": searched, "versions": None}
    text = json.dumps(call, indent=1, default=lambda value: type(value).__qualname__)
    if not (path := out / _CALL_FILE).exists():
        if used := [*out.glob(_CONFIG_FILE), *out.glob("trials.jsonl"), *out.glob("trial-*")]:
            raise UsageError(f"{used[0]} is not from this search. Choose another directory.")
        write_text_atomically(path, text)
    elif path.read_bytes().splitlines() != text.encode().splitlines():
        raise UsageError(f"{out} holds a search with other settings. Choose another directory.")
    else:
        require_no_external_links(out)


def _require_own_config(search: Search, options: RunOptions) -> None:
    """Raise `UsageError` if `best.toml` exists, and is not that of one of the search's trials."""
    path, trials = search.directory / _CONFIG_FILE, search.list_finished_trials()
    texts = (
        _format_config(search.agent, search.decode_settings(trial), options) for trial in trials
    )
    if path.exists() and path.read_text("utf-8", "replace") not in texts:
        raise UsageError(f"{path} was edited, and tune would overwrite it. Move or rename it.")


def _run_trials(
    search: Search, pool: ProcessPool, trial_count: int, initial: Agent, progress: bool
) -> tuple[int, dict[str, Any]]:
    """Run trials until `trial_count` have finished. Return the best one's number and settings."""
    search.enqueue_trials(initial.values())
    study, printed = search.load_study(), set[int]()

    def print_finished_trials() -> None:
        for trial in study.get_trials(deepcopy=False) if progress else ():
            if trial.state.is_finished() and trial.number not in printed:
                printed.add(trial.number)
                outcome = trial.user_attrs.get("error", "stopped")
                outcome = f"{trial.value:.5g}" if trial.state.name == "COMPLETE" else outcome
                settings = search.decode_settings(trial)
                print(f"trial {trial.number}: {outcome}  {settings}", file=sys.stderr)

    start, remaining = len(study.trials), trial_count - len(search.list_finished_trials())
    calls = [functools.partial(search.run_trial, start + index) for index in range(remaining)]
    statuses = pool.run(calls, print_finished_trials)
    print_finished_trials()
    if any(statuses):
        raise make_exit_error(statuses, "A trial failed, as shown above.")
    if not any(trial.state.name == "COMPLETE" for trial in study.trials):
        error = search.list_finished_trials()[0].user_attrs.get("error")
        raise RunError(f"No trial completed: {error}")
    return study.best_trial.number, search.decode_settings(study.best_trial)


def _format_config(agent: Agent, searched: dict[str, Any], options: RunOptions) -> str:
    winner = dataclasses.replace(agent, **searched)
    values = _get_overrides(winner) | searched | _get_overrides(options)
    values.pop("seed", None)
    lines = []
    # In TOML, tables must follow all other keys.
    for name, value in sorted(values.items(), key=lambda item: isinstance(item[1], dict)):
        try:
            lines.append(tomli_w.dumps({name: value}))
        except TypeError:
            lines.append(f"# {name}: a Python object, to pass again\n")
    return "".join(lines)
