"""`foresail eval`."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Annotated

import tyro

from foresail.cli.parsing import EpisodeCall, parse, wrap_api_call
from foresail.core.errors import escape_control_characters
from foresail.evaluation.evaluate import evaluate
from foresail.evaluation.results import Evaluation
from foresail.evaluation.sweep import Sweep, sweep
from foresail.reporting.statistics import describe_difference


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(EpisodeCall):
    """Score a run's policy."""

    episodes: int = 10
    """The number of episodes."""
    env_kwargs: dict[str, object] | None = None
    """Keywords for the environment, over the run's own."""
    max_episode_steps: int | None = None
    """Truncate episodes after this many steps."""
    randomize: Annotated[str | None, tyro.conf.arg(metavar="FILE.toml|none")] = None
    """A TOML file of dynamics to sample in place of the run's own, or none."""
    sample: bool | None = None
    """Whether to sample actions; by default as the run recorded."""
    baseline: Annotated[str | None, tyro.conf.arg(metavar="FILE.py:NAME|RUN")] = None
    """A controller or another run, to compare with on the same episodes."""
    sweep: str | None = None
    """Score against this randomised parameter, inside and beyond its range."""
    depth: int | None = None
    """How far a vpn policy plans."""
    json: bool = False
    """Print one JSON object."""


def main(arguments: list[str]) -> None:
    call = parse(Call, "eval", arguments)
    names = ("episodes", "seed", "env_kwargs", "max_episode_steps", "depth", "sample", "baseline")
    options = {name: getattr(call, name) for name in names}
    options["randomize"] = False if call.randomize == "none" else call.randomize
    result: Evaluation | Sweep
    with wrap_api_call("eval", arguments):
        if call.sweep is None:
            source = call.load_policy() if call.best or call.last else call.run
            result = evaluate(source, call.env, **options)
        else:
            result = sweep(call.load_policy(), call.sweep, call.env, **options)
    print(json.dumps(result.to_json()) if call.json else _describe(result))
    if isinstance(result, Sweep):
        from foresail.reporting.sweeps import save_sweep

        print(f"Wrote {save_sweep(result, call.run)}", file=sys.stderr)


def _describe(result: Evaluation | Sweep) -> str:
    if isinstance(result, Evaluation):
        dynamics = {True: "; dynamics were sampled", False: "; dynamics were not sampled", None: ""}
        actions = "; actions were sampled" * result.sampled
        text = _describe_scores(result) + actions + dynamics[result.randomized]
        return escape_control_characters("\n".join([text, *_describe_comparison(result)]))
    parameter = result.parameter
    lines = [f"{parameter.name} ({parameter.mode}); * lies outside the range of training"]
    for value, point in zip(result.values, result.results, strict=True):
        marker = " " if result.is_in_training_range(value) else "*"
        lines.append(f"{value:>10.4g} {marker}  {_describe_scores(point)}")
    return "\n".join(lines)


def _describe_comparison(result: Evaluation) -> Iterator[str]:
    if (baseline := result.baseline) is not None:
        yield f"Baseline: {_describe_scores(baseline)}"
        yield describe_difference(result.to_json())
    if result.action_change is not None:
        suffix = "" if baseline is None else f" (baseline {baseline.action_change:.3g})"
        yield f"Actions change by {result.action_change:.3g} half-ranges a step{suffix}"
    for key, mean in result.mean_info.items():
        other = baseline and baseline.mean_info.get(key)
        yield f"{key}: {mean:.5g} an episode" + (
            "" if other is None else f" (baseline {other:.5g})"
        )


def _describe_scores(result: Evaluation) -> str:
    success = "" if result.success_rate is None else f", success rate {result.success_rate:.2f}"
    return (
        f"Return {result.mean_return:.5g} ± {result.std_return:.3g} (standard deviation) over "
        f"{result.episodes} episodes, mean length {result.mean_length:.5g}{success}"
    )
