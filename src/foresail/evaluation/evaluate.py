"""`evaluate`: the score of a trained policy."""

import dataclasses
import logging
import os
from typing import Literal

from foresail.backend.compilation import wait_for_compilation
from foresail.backend.runtime import FlatPyTree
from foresail.core.settings import PositiveInt, validate_value
from foresail.envs.global_random import isolate_global_generators
from foresail.envs.randomization.config import Randomization
from foresail.evaluation.baseline import Baseline, save_comparison
from foresail.evaluation.controllers import Controllers
from foresail.evaluation.evaluator import Evaluator
from foresail.evaluation.input_ranges import InputRangeMonitor
from foresail.evaluation.results import Evaluation
from foresail.evaluation.run_env import get_source_env, is_run_env, open_run_env
from foresail.evaluation.trace import EpisodeTrace
from foresail.runs.options import Seed, Tables
from foresail.runs.run import PolicySource, get_policy

logger = logging.getLogger("foresail")


def evaluate(
    policy: PolicySource,
    env: object = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    env_kwargs: dict[str, object] | None = None,
    max_episode_steps: int | None = None,
    depth: int | None = None,
    randomize: Tables | Randomization | Literal[False] | None = None,
    sample: bool | None = None,
    baseline: object = None,
) -> Evaluation:
    """Score a policy, or the one that a run delivers.

    Args:
        env: by default the run's own environment. Any other runs as it is, without the run's
            `env_kwargs` and randomisation.
        depth: how far a `vpn` policy plans.
        randomize: dynamics to sample in place of the run's, or "none" or False for none.
        sample: whether to sample actions; by default as the run recorded.
        baseline: a controller, a policy or a run, to score on the same episodes. A run keeps its
            latest comparison for its report.
    """
    episodes = validate_value("episodes", episodes, PositiveInt)
    seed = validate_value("seed", seed, Seed)
    limit = validate_value("max_episode_steps", max_episode_steps, PositiveInt | None)
    source, (env, is_own) = policy, get_source_env(policy, env)
    policy, other = (
        get_policy(source).with_sampling(sample),
        None if baseline is None else Baseline(baseline),
    )
    policy = policy if depth is None else policy.with_depth(depth)
    run_config, notes, parameters = (
        policy.run_config,
        policy.notes,
        FlatPyTree.of(policy.parameters),
    )
    if isinstance(randomize, str | os.PathLike | dict):
        randomize = randomize != "none" and Randomization.of(randomize)
    elif randomize is None and (is_own or is_run_env(run_config, env)):
        randomize = run_config.randomization
    monitor = InputRangeMonitor(policy)
    with (
        isolate_global_generators(seed),
        open_run_env(
            run_config, env, env_kwargs, limit, randomize or False, is_own=is_own
        ) as factory,
    ):
        evaluator = Evaluator(run_config, factory, episodes, seed)
        traces = [EpisodeTrace(factory.spec)]
        evaluator.prepare(parameters, notes.samples)
        wait_for_compilation()  # A real system must not wait in mid-episode.
        result = evaluator(
            parameters, monitor.add, sample=notes.samples, trace=traces[0] if other else None
        )
    if other is not None:
        options = dataclasses.replace(
            run_config.options,
            env_kwargs=factory.kwargs,
            max_episode_steps=limit or run_config.options.max_episode_steps,
            action_repeat=other.action_repeat,
        )
        with (
            isolate_global_generators(seed),
            options.open_env(
                factory.env,
                randomization=randomize or None,
                single_instance=factory.is_single_instance,
                rounds_integers=policy.agent.requires_continuous_actions,
            ) as envs,
        ):
            controllers = Controllers(other.factory, envs.spec)
            traces.append(EpisodeTrace(envs.spec))
            scores = Evaluator(run_config, envs, episodes, seed)(controllers, trace=traces[1])
        result = dataclasses.replace(result, baseline=scores)
        series = {"traces": [trace.to_series() for trace in traces], "name": other.name}
        save_comparison(source, result.to_json() | series)
    if violations := monitor.describe_violations():
        listing = "; ".join(list(violations.values())[:3])
        logger.warning(f"{len(violations)} input(s) left the training range: {listing}.")
    return dataclasses.replace(
        result,
        success_rate=result.success_rate or 0.0 if notes.reports_success else result.success_rate,
        randomized=bool(randomize) if randomize or run_config.options.randomize else None,
        inputs_out_of_range=tuple(violations),
    )
