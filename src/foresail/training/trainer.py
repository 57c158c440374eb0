"""The training loop: collect and learn, and between rollouts log, evaluate and checkpoint."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from foresail.agents.components.model_training import ModelState
from foresail.backend.compilation import wait_for_compilation
from foresail.backend.interrupts import defer_interrupts
from foresail.backend.runtime import FlatPyTree, derive_seed
from foresail.core.errors import RunError
from foresail.core.timestep import Batch, make_empty_rollout
from foresail.envs.randomization.ranges import AdaptiveRangeState
from foresail.envs.validation import DurationCheck
from foresail.evaluation.controllers import Controllers
from foresail.evaluation.model_check import check_model
from foresail.runs.array_files import TreeFile
from foresail.runs.directory import RunDirectory
from foresail.runs.layout import MODEL_CHECK, POLICY, Row
from foresail.runs.policy import Policy, PolicyNotes
from foresail.runs.run import Run, read_policy_notes
from foresail.runs.run_config import RunConfig
from foresail.training.callbacks import Callback, CallbackRunner, Context
from foresail.training.components import TrainingComponents
from foresail.training.controller_handover import ControllerHandover
from foresail.training.cost_penalty import CostPenalty
from foresail.training.delivery import BestPolicy, restore_best
from foresail.training.episodes import EpisodeStatistics
from foresail.training.host_driver import HostDriver
from foresail.training.metrics_logger import MetricsLogger
from foresail.training.outcome import RunInterrupted, warn_about_outcome
from foresail.training.packed_metrics import make_divergence_error
from foresail.training.periodic_evaluator import Scores, StepInterval
from foresail.training.progress import Progress
from foresail.training.warm_start import WarmStart

_ROWS_PER_RUN = 200
_MAX_OFFLINE_ROUND = 256
_CONTROLLER_NOISE = 0.1


class Trainer:
    """The constructor allocates everything, and writes nothing."""

    def __init__(
        self,
        run_config: RunConfig,
        components: TrainingComponents,
        checkpoint: TreeFile | None,
        warm_start: WarmStart,
    ) -> None:
        self.run_config, (self.learner, self.driver, self._evaluator) = run_config, components
        notes, spec = checkpoint.notes if checkpoint else {}, run_config.spec
        self.step = int(notes.get("step", 0))
        self._start_time = time.monotonic() - notes.get("seconds", 0)
        self._episodes = episodes = EpisodeStatistics(spec.num_envs, spec.cost_limit is not None)
        self._cost_penalty = None if spec.cost_limit is None else CostPenalty(spec.cost_limit)
        episodes.uses_mask, episodes.reports_success, self._samples = read_policy_notes(notes)
        self._duration_check = DurationCheck(run_config.spec.num_envs)
        # With a world model, steps are too costly to take with an older policy.
        self._overlaps = type(self.driver) is HostDriver and not run_config.has_world_model
        self._is_real_time, self._skipped_updates = run_config.options.control_period is not None, 0
        self._next_rollout: Batch | BaseException | None = None
        self.best: BestPolicy | None = None
        if warm_start.controller and isinstance(self.driver, HostDriver):
            seed = derive_seed(run_config.options.seed, 8, self.step)
            end = run_config.agent.count_controller_steps(spec)
            if self.learner.replay:
                # The next rollout may be collected while the policy still learns from the warm-up.
                end += self.driver.length * spec.num_envs
            controllers = Controllers(
                warm_start.controller, self.driver.spec, _CONTROLLER_NOISE, seed
            )
            self.driver.handover = ControllerHandover(controllers, end, spec.num_envs)
            if "handover" in notes:
                self.driver.handover.restore(notes["handover"])
        # Every function is traced now, so that other cores compile each while the next is traced.
        if checkpoint is None:
            self.learner.prepare_start()
        if (rollout := self.driver.prepare(self.learner.policy)) is not None:
            self.learner.prepare(rollout.at_step(0, 0, self._cost_weight))
        self._evaluator.prepare(self.learner.policy)
        if checkpoint is None:
            self.learner.start(self.driver.example, warm_start)
        else:
            self.learner.restore(checkpoint, self.driver.example, self.driver.continuous)
            self.driver.restore(checkpoint.read(self.driver.saved, "driver"))
            episodes.open_episodes = checkpoint.read(episodes.open_episodes, "episodes")
            self.best = restore_best(run_config, checkpoint, self.learner.policy.tree)
            if self._cost_penalty is not None:
                self._cost_penalty.state = checkpoint.read(
                    self._cost_penalty.state, "cost_penalty"
                ).copy()

    def run(
        self,
        directory: RunDirectory | None,
        callbacks: list[Callback],
        progress: bool,
        rows: Sequence[Row] = (),
    ) -> Run:
        """Train to the run's total. After a signal, save and raise `RunInterrupted`.

        `rows` are the earlier metrics of a run that has no directory.
        """
        self._directory, self._shows_progress, config = directory, progress, self.run_config
        self._context = Context(config, self.step, self._copy_policy, self.driver.call_envs)
        runner = CallbackRunner(callbacks, self._context)
        rows = directory.rewind(self.step, self.learner.updates) if directory else list(rows)
        self._log = log = MetricsLogger(directory, rows, runner, self.best)
        with defer_interrupts() as interrupt:
            if self.step == 0:
                self._save()
            elif directory is not None:  # The file may be from after the checkpoint.
                directory.save_policy(POLICY, self._copy_policy(), step=self.step)
            if config.spec.single_instance or self._is_real_time:
                wait_for_compilation()  # A real system must not wait in mid-episode.
            runner.start()
            self._save_time = time.monotonic()
            if self.step == 0 and config.spec.start != "random":
                self._learn_offline(interrupt)
            try:
                self._run_loop(interrupt)
            finally:
                self.driver.stop()
            # Steps are costly, so these are used too.
            while self._next_rollout is not None or self.driver.has_backlog:
                self._learn_from_rollout(interrupt, continues=False)
            self._flush_log()
            is_complete = self.step >= config.spec.steps and not self._count_offline_updates()
            stop_reason = "steps" if is_complete else log.stop_reason
            checkpoint = self._save(stop_reason, is_final=True)
            last_policy = self._copy_policy()
            delivery = self._deliver(last_policy, stop_reason, interrupt)
        known = {"metrics": log.rows, "state": self.learner.state, "last_policy": last_policy}
        if log.best is not None or directory is None:
            known["best_policy"] = log.best.policy if log.best else last_policy
        if directory is None:
            known["checkpoint"] = checkpoint
        path = directory.path if directory else None
        run = Run(config, path, stop_reason=stop_reason, delivery=delivery, **known)
        has_model = isinstance(getattr(run.state, "model", None), ModelState)
        if (
            has_model
            and delivery
            and (trace := self._evaluator.trace)
            and (check := check_model(run.state, trace))
        ):
            run.attach(MODEL_CHECK, check)
        log.amend_last_row(runner.end(run.policy))
        if interrupt.is_set():
            raise RunInterrupted(run)
        warn_about_outcome(run, self.step, self.learner.updates)
        return run

    def _count_offline_updates(self) -> int:
        """Return the updates on the dataset that are still to be made."""
        is_offline = self.step == 0 and self.run_config.spec.dataset_size
        total = self.run_config.options.offline_updates if is_offline else 0
        return max((total or 0) - self.learner.updates, 0)

    def _learn_offline(self, interrupt: threading.Event) -> None:
        """Learn from any dataset, and evaluate the policy that will start to act."""
        config, learner, log = self.run_config, self.learner, self._log
        total, is_only_phase = config.options.offline_updates or 0, not config.spec.steps
        size = min(max(total // _ROWS_PER_RUN, 32), _MAX_OFFLINE_ROUND)
        rollout = make_empty_rollout(
            self.driver.example, self.driver.length, config.spec, learner.memory_width
        )
        with self._open_progress(self._count_offline_updates() and total, "update") as display:
            while (remaining := self._count_offline_updates()) and not self._is_stopped(interrupt):
                progress = is_only_phase * learner.updates / total
                learner.learn_offline(
                    rollout.at_step(0, progress, self._cost_weight), min(size, remaining)
                )
                with self._save_on_failure():
                    evaluates = remaining <= size and self._evaluator.is_enabled
                    self._add_row(evaluates, False, interrupt)
                    log.flush(wait=True)
                if display is not None:
                    display.show(learner.updates, {"eval": log.latest_return}, remaining <= size)
                self._save_if_due()
        if config.spec.start == "run" and self._evaluator.is_enabled and not log.rows:
            self._add_row(True, False, interrupt)
            self._flush_log()

    def _open_progress(
        self, total: int, unit: str
    ) -> contextlib.AbstractContextManager[Progress | None]:
        return Progress(total, unit) if self._shows_progress and total else contextlib.nullcontext()

    def _is_stopped(self, interrupt: threading.Event) -> bool:
        return bool(self._log.stop_reason) or interrupt.is_set()

    def _save_if_due(self) -> None:
        if time.monotonic() - self._save_time >= self.run_config.options.checkpoint_seconds:
            self._flush_log()
            self._save()
            self._save_time = time.monotonic()

    def _deliver(
        self, last: Policy, stop_reason: str | None, interrupt: threading.Event
    ) -> Row | None:
        """Choose and score the policy to deliver, and record that beside the last policy."""
        if self._log.best is None or interrupt.is_set():
            return None
        delivery = self._evaluator.choose_delivery(last, self.step, self._log.best, interrupt)
        if delivery is not None and self._episodes.reports_success:
            delivery.setdefault("eval_success_rate", 0.0)
        if self._directory is not None:
            notes = {"step": self.step, "stop_reason": stop_reason, "delivery": delivery}
            self._directory.save_policy(POLICY, last, **notes)
        return delivery

    def _run_loop(self, interrupt: threading.Event) -> None:
        evaluator, log, total = self._evaluator, self._log, self.run_config.spec.steps
        log_interval = StepInterval(max(total // _ROWS_PER_RUN, 1), self.step)
        with self._open_progress(total, "step") as display:
            while self.step < total and not self._is_stopped(interrupt):
                self._samples = False
                self._learn_from_rollout(interrupt)
                is_finished = self.step >= total
                evaluates = evaluator.is_due(self.step) or (is_finished and evaluator.is_enabled)
                with self._save_on_failure():
                    is_log_due = evaluates or is_finished or self.step >= log_interval.next
                    if self.step > log.last_step and is_log_due:
                        self._add_row(evaluates, is_finished, interrupt)
                        log_interval.advance(self.step)
                    log.flush(wait=is_finished)
                if display is not None:
                    returns = {"return": self._episodes.recent_return, "eval": log.latest_return}
                    returns["cost"] = self._episodes.recent_cost
                    display.show(self.step, returns, force=evaluates or is_finished)
                if not is_finished:
                    self._save_if_due()

    def _learn_from_rollout(self, interrupt: threading.Event, continues: bool = True) -> None:
        """Where that is faster, the next rollout is collected during the updates."""
        total, evaluator = self.run_config.spec.steps, self._evaluator
        end = total
        if self.learner.replay and not self._is_real_time and self.step < evaluator.interval.next:
            # With replay a rollout can end anywhere, so evaluations fall on round steps.
            end = int(min(total, evaluator.interval.next))

        def should_pause(step: int) -> bool:
            return interrupt.is_set() or evaluator.is_waiting_for_instance(step)

        def collect_rollout(policy: FlatPyTree) -> None:
            try:
                rollout = self.driver.collect(policy, self.step, end - self.step, should_pause)
                if rollout is not None:
                    self._duration_check.add(rollout)
                self._next_rollout = rollout
            except (Exception, KeyboardInterrupt) as error:
                self._next_rollout = error

        if self._next_rollout is None:
            collect_rollout(self.learner.policy)
        rollout, self._next_rollout = self._next_rollout, None
        if isinstance(rollout, BaseException):
            with self._save_on_failure():
                raise rollout
        if rollout is not None:
            step_count = self._episodes.add(rollout)
            self._episodes.info_sums.update(self.driver.take_info_sums())
            self._context.step = self.step = self.step + step_count
            progress, penalty = min((self.step - step_count / 2) / total, 1), self._cost_penalty
            if penalty is not None:
                penalty.update(rollout, self._episodes.latest_cost, progress)
            rollout = rollout.at_step(self.step, progress, self._cost_weight)
            overlaps = (
                self._overlaps and continues and self.step < min(total, evaluator.interval.next)
            )
            if self.driver.has_backlog:
                self._skipped_updates += self.learner.skip_updates(self.step)
            self.learner.learn(rollout, collect_rollout if overlaps else None)

    @contextlib.contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """When user code raises, the learner's state is still valid, so nothing need be lost."""
        try:
            yield
        except Exception, KeyboardInterrupt:
            with contextlib.suppress(RunError):
                self._save()
            raise

    def _flush_log(self) -> None:
        with self._save_on_failure():
            self._log.flush(wait=True)

    def _add_row(self, evaluates: bool, is_final: bool, interrupt: threading.Event) -> None:
        evaluation, episodes = None, self._episodes
        if evaluates:
            self._log.flush(wait=True)
            policy = self.learner.policy
            future = self._evaluator.begin(policy, self.step, interrupt)

            def get_scores(wait: bool) -> Scores | None:
                if (scores := future(wait)) is None or scores.result is None:
                    return scores
                if is_final:
                    scores = self._evaluator.validate_sampling(
                        policy, scores, episodes.recent_return, interrupt
                    )
                    self._samples = "eval_mode_return" in scores.metrics
                if episodes.reports_success:
                    scores.metrics.setdefault("eval_success_rate", 0.0)
                return scores

            evaluation = (self._copy_policy(), get_scores)
            self._evaluator.interval.advance(self.step)
        row: Row = {"step": self.step, "seconds": self._seconds, "updates": self.learner.updates}
        row |= (
            episodes.take_metrics()
            | self.learner.averages.take_means()
            | self.driver.take_metrics()
        )
        if self._is_real_time:
            row["skipped_updates"] = self._skipped_updates
        if self._cost_penalty is not None:
            row["cost_weight"] = float(self._cost_penalty.weight)
        if (randomization := self.run_config.options.randomization) and randomization.adaptation:
            parts = jax.tree.leaves(self.driver.saved, lambda x: isinstance(x, AdaptiveRangeState))
            fractions = [part.fraction for part in parts if isinstance(part, AdaptiveRangeState)]
            row["randomization_reach"] = float(np.mean(fractions))
        self._log.add(row, evaluation)

    @property
    def _cost_weight(self) -> np.float32 | None:
        return None if self._cost_penalty is None else self._cost_penalty.weight

    @property
    def _seconds(self) -> float:
        return round(time.monotonic() - self._start_time, 3)

    def _copy_policy(self) -> Policy:
        copies = jax.tree.map(np.array, self.learner.policy.tree)
        notes = PolicyNotes(self._episodes.uses_mask, self._episodes.reports_success, self._samples)
        return Policy(self.run_config, jax.device_put(copies, jax.local_devices()[0]), notes)

    def _save(self, stop_reason: str | None = None, is_final: bool = False) -> TreeFile | None:
        """Write a checkpoint and return it. With no directory, only the final one is made."""
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(self.learner.state)):
            raise make_divergence_error(self.step)
        if self._directory is None and not is_final:
            return None
        policy, best = self._copy_policy(), self._log.best
        tree = {"driver": self.driver.saved, "episodes": self._episodes.open_episodes}
        tree["cost_penalty"] = self._cost_penalty and self._cost_penalty.state
        notes: Row = {"step": self.step, "seconds": self._seconds, "updates": self.learner.updates}
        if isinstance(self.driver, HostDriver) and self.driver.handover is not None:
            notes["handover"] = self.driver.handover.saved
        if best is not None:
            tree["best"], notes["best"] = (
                best.policy.parameters,
                best.notes | best.policy.notes._asdict(),
            )
        checkpoint = TreeFile.of(self.learner.saved | tree, notes | policy.notes._asdict())
        if self._directory is not None:
            self._directory.save_policy(POLICY, policy, step=self.step, stop_reason=stop_reason)
            self._directory.save_checkpoint(checkpoint)
        return checkpoint
