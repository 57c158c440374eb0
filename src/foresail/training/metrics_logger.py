"""A run's rows of metrics and its best policy."""

import collections

from foresail.runs.directory import RunDirectory
from foresail.runs.layout import BEST_POLICY, Row
from foresail.runs.policy import Policy
from foresail.training.callbacks import CallbackRunner
from foresail.training.delivery import BestPolicy, compute_excess_cost
from foresail.training.periodic_evaluator import EvaluationFuture, Scores


class MetricsLogger:
    """Writes rows in order, so those after an evaluation that is still running have to wait."""

    def __init__(
        self,
        directory: RunDirectory | None,
        rows: list[Row],
        callbacks: CallbackRunner,
        best: BestPolicy | None,
    ) -> None:
        self._directory, self.rows, self._callbacks = directory, rows, callbacks
        self._options = callbacks.context.config.options
        self.last_step = self.rows[-1]["step"] if self.rows else -1
        self.latest_return: float | None = None
        self._has_reached_return = False
        self._pending = collections.deque[tuple[Row, tuple[Policy, EvaluationFuture] | None]]()
        self._set_best(best)

    @property
    def stop_reason(self) -> str | None:
        if self._callbacks.context.is_stop_requested:
            return "callback"
        return "stop_at_return" if self._has_reached_return else None

    def add(self, row: Row, evaluation: tuple[Policy, EvaluationFuture] | None) -> None:
        self._pending.append((row, evaluation))
        self.last_step = row["step"]

    def flush(self, wait: bool) -> None:
        """Write the rows that are complete or, with `wait`, all of them."""
        while self._pending:
            row, evaluation = self._pending[0]
            self._pending[0] = (row, None)  # If its evaluation raises, the row is written without.
            scores = Scores({}, None) if evaluation is None else evaluation[1](wait)
            if scores is None:
                self._pending[0] = (row, evaluation)
                return
            self._pending.popleft()
            row, result = row | scores.metrics, scores.result
            if result is not None and evaluation is not None:
                policy = evaluation[0].with_sampling(result.sampled)
                excess_cost = compute_excess_cost(result, self._options.cost_limit)
                self._rank_policy(BestPolicy(policy, row["step"], result.mean_return, excess_cost))
            try:
                self._callbacks.process_row(row, result)
            finally:
                self.rows.append(row)
                if self._directory is not None:
                    self._directory.append(row)

    def amend_last_row(self, metrics: Row) -> None:
        if metrics and self.rows:
            self.rows[-1] = metrics | self.rows[-1]
            if self._directory is not None:
                self._directory.write_metrics(self.rows)

    def _rank_policy(self, candidate: BestPolicy) -> None:
        self.latest_return, target = candidate.eval_return, self._options.stop_at_return
        if target is not None and candidate.rank >= (0, target):
            self._has_reached_return = True
        if self.best is None or candidate.rank >= self.best.rank:
            self._set_best(candidate)

    def _set_best(self, best: BestPolicy | None) -> None:
        self.best: BestPolicy | None = best
        if self._directory is not None and best is None:
            (self._directory.path / BEST_POLICY).unlink(missing_ok=True)
        elif self._directory is not None and best is not None:
            self._directory.save_policy(BEST_POLICY, best.policy, **best.notes)
