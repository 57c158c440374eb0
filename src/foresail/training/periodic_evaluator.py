"""Evaluation during a run: when it is due, and what it adds to the metrics."""

import contextlib
import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from foresail.backend.compilation import wait_for_compilation
from foresail.backend.runtime import FlatPyTree, derive_seed
from foresail.envs.factory import EnvFactory
from foresail.envs.vector import EnvList, Vector
from foresail.evaluation.evaluator import Evaluator
from foresail.evaluation.results import Evaluation, compute_standard_error
from foresail.evaluation.trace import EpisodeTrace
from foresail.runs.layout import Row
from foresail.runs.policy import Policy
from foresail.runs.run_config import RunConfig
from foresail.training import delivery
from foresail.training.delivery import BestPolicy


class Scores(NamedTuple):
    """Both are empty if the run was interrupted first."""

    metrics: Row
    result: Evaluation | None


EvaluationFuture = Callable[[bool], Scores | None]
"""Returns an evaluation's scores, or `None` if it is running and the argument `wait` is false."""

_VALIDATION_EPISODES = 20
_CRITICAL_T = 2.539  # Student's t with 19 degrees of freedom, one-sided at 1%.


class _Interrupted(Exception):
    """Aborts an evaluation when the run is asked to stop."""


class StepInterval:
    """Multiples of `period` steps. With a period of zero, nothing is ever due."""

    def __init__(self, period: int, step: int) -> None:
        self.period = period
        self.advance(step)

    def advance(self, step: int) -> None:
        self.next = (step // self.period + 1) * self.period if self.period else math.inf


class PeriodicEvaluator:
    """Evaluates in this process, between two rollouts."""

    def __init__(
        self,
        run_config: RunConfig,
        factory: EnvFactory,
        training_envs: Vector | None,
        step: int,
        seed: int,
    ) -> None:
        self._run_config, self._factory, self._seed = run_config, factory, seed
        self._shared = training_envs if factory.is_single_instance else None
        self.interval = StepInterval(run_config.options.eval_every or 0, step)
        self.trace: EpisodeTrace | None = None
        """The first episode of the evaluation that scored the delivered policy."""
        self.is_enabled = self.interval.period > 0
        if self.is_enabled and self._shared is None and training_envs and factory.fixed_count:
            _ = self._evaluator  # A user's vector may fork workers, which is unsafe once JAX runs.

    @cached_property
    def _evaluator(self) -> Evaluator:
        episodes = self._run_config.options.eval_episodes or 1
        return Evaluator(self._run_config, self._factory, episodes, self._seed)

    def prepare(self, policy: FlatPyTree) -> None:
        """Make the environments and start compiling."""
        if self.is_enabled:
            self._evaluator.prepare(policy)

    def is_due(self, step: int) -> bool:
        """A shared environment is free only between episodes, and a shared vector never is."""
        shared = self._shared
        is_free = shared is None or (isinstance(shared, EnvList) and shared.between_episodes)
        return is_free and step >= self.interval.next

    def is_waiting_for_instance(self, step: int) -> bool:
        """Whether a rollout should end now, because the only instance has just become free."""
        return self._shared is not None and self.is_due(step)

    def begin(self, policy: FlatPyTree, step: int, interrupt: threading.Event) -> EvaluationFuture:
        scores = Scores({}, None)
        with contextlib.suppress(_Interrupted):
            result = self._evaluator(policy, _abort_on(interrupt))
            scores = Scores(result.to_metrics() | self._count_shared_steps(result), result)
        if isinstance(self._shared, EnvList):
            # Evaluation seeded the instance, and training must not repeat its episodes.
            self._shared.reseed(derive_seed(self._seed, step, 0))
        return lambda wait: scores

    def validate_sampling(
        self,
        policy: FlatPyTree,
        scores: Scores,
        training_return: float | None,
        interrupt: threading.Event,
    ) -> Scores:
        """Return `scores`, or those of sampled actions if they are significantly better.

        If training, which samples, scored clearly above the mode, both run on the same fresh seeds,
        and a paired t-test decides. Sampled scores have the extra key `eval_mode_return`.
        """
        (metrics, result), run_config = scores, self._run_config
        mode_return = metrics["eval_return"]
        error = metrics["eval_return_std"] / math.sqrt(run_config.options.eval_episodes or 1)
        threshold = mode_return + max(2 * error, 0.05 * abs(mode_return))
        can_sample = run_config.agent.get_noise_size(run_config.spec) > 0
        if not can_sample or training_return is None or training_return <= threshold:
            return scores
        seed = derive_seed(run_config.options.seed, 4)
        self._evaluator.prepare(policy, sample=True)
        wait_for_compilation()
        try:
            mode, sampled = (
                self._evaluator(
                    policy, _abort_on(interrupt), sample=x, episodes=_VALIDATION_EPISODES, seed=seed
                )
                for x in (False, True)
            )
        except _Interrupted:
            return scores
        gains = np.subtract(sampled.returns, mode.returns)
        if gains.mean() > _CRITICAL_T * compute_standard_error(gains):
            metrics, result = metrics | sampled.to_metrics(), sampled
            metrics["eval_mode_return"] = mode.mean_return
        steps = self._count_shared_steps(mode, sampled)
        return Scores(metrics | {name: x + metrics[name] for name, x in steps.items()}, result)

    def choose_delivery(
        self, last: Policy, step: int, best: BestPolicy, interrupt: threading.Event
    ) -> Row | None:
        """Return `delivery.choose_delivery`, or `None` if the run is interrupted first."""
        options, results = self._run_config.options, []

        def evaluate(policy: Policy, episodes: int, purpose: int) -> Evaluation:
            # Arrays that are committed to a device would compile the policy a second time.
            uncommitted = jax.device_put(jax.device_get(policy.parameters))
            parameters, sample = FlatPyTree.of(uncommitted), policy.notes.samples
            seed, check = derive_seed(options.seed, purpose), _abort_on(interrupt)
            self.trace = trace = EpisodeTrace(self._factory.spec)
            result = self._evaluator(
                parameters, check, sample=sample, episodes=episodes, seed=seed, trace=trace
            )
            results.append(result)
            return result

        with contextlib.suppress(_Interrupted):
            record = delivery.choose_delivery(
                last, step, best, options.eval_episodes or 1, evaluate, options.cost_limit
            )
            return record | self._count_shared_steps(*results)
        return None

    def _count_shared_steps(self, *results: Evaluation) -> Row:
        step_count = sum(sum(result.lengths) for result in results)
        return {} if self._shared is None else {"eval_steps": step_count}


def _abort_on(interrupt: threading.Event) -> Callable[[object], None]:
    def check_interrupt(timestep: object) -> None:
        if interrupt.is_set():
            raise _Interrupted

    return check_interrupt
