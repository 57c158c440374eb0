"""Callbacks, and the context through which they see and steer a run."""

import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from foresail.core.errors import UsageError
from foresail.core.sb3_names import HintsSb3Names
from foresail.envs.vector import EnvCall
from foresail.evaluation.results import Evaluation
from foresail.runs.layout import Row
from foresail.runs.policy import Policy
from foresail.runs.run_config import RunConfig

_RESERVED_METRICS = ("step", "seconds", "updates", "episode_return", "eval_return")


class Context(HintsSb3Names):
    """A run in progress."""

    def __init__(
        self,
        config: RunConfig,
        step: int,
        copy_policy: Callable[[], Policy],
        call_envs: Callable[[EnvCall], list[object]],
    ) -> None:
        self.config = config
        """The resolved settings: `config.agent`, `config.options` and `config.spec`."""
        self.step = step
        self.is_stop_requested = False
        self._copy_policy, self._call_envs = copy_policy, call_envs
        self._metrics: Row = {}

    @property
    def policy(self) -> Policy:
        """A copy of the current policy, which training does not change."""
        return self._copy_policy()

    def stop_training(self) -> None:
        self.is_stop_requested = True

    def log_metric(self, name: str, value: float) -> None:
        """Add a number to the current row of metrics, or to the next if there is none."""
        number = value.item() if getattr(value, "size", 0) == 1 else value  # type: ignore[attr-defined]
        if not (isinstance(name, str) and isinstance(number, numbers.Real)):
            raise UsageError(f"log_metric takes a name and a number; got {name!r} and {value!r}.")
        if name in _RESERVED_METRICS:
            raise UsageError(f"{name!r} is one of foresail's own metrics. Choose another name.")
        if math.isfinite(number):  # As in foresail's own metrics, NaN means not measured.
            self._metrics[name] = float(number)

    def call_envs(self, name: str, /, *arguments: object, **keywords: object) -> list[object]:
        """Call a method of each training environment, and return the results."""
        return self._call_envs(EnvCall(name, arguments, keywords))


class Callback:
    """Override any of these methods. Their results are ignored."""

    def on_start(self, context: Context) -> None:
        """Called before the first step, also after a resume."""

    def on_metrics(self, context: Context, metrics: Row) -> None:
        """Called with each row of metrics."""

    def on_evaluation(self, context: Context, result: Evaluation) -> None:
        """Called with each periodic evaluation, before `on_metrics`."""

    def on_end(self, context: Context) -> None:
        """Called when the run ends or is interrupted. `context.policy` is the delivered one."""


type RowFunction = Callable[[Row], object]
"""Receives each row of metrics, and stops the run by returning True."""
type Callbacks = Callback | RowFunction | Sequence[Callback | RowFunction] | None


class FunctionCallback(Callback):
    def __init__(self, function: RowFunction) -> None:
        self._function = function

    def on_metrics(self, context: Context, metrics: Row) -> None:
        if (result := self._function(metrics)) is True or result is np.True_:
            context.stop_training()


def list_callbacks(callbacks: Callbacks) -> list[Callback]:
    entries = (
        callbacks if isinstance(callbacks, Sequence) else [callbacks] * (callbacks is not None)
    )
    for entry in entries:
        if isinstance(entry, type) or not (isinstance(entry, Callback) or callable(entry)):
            raise UsageError(
                f"callback takes instances of foresail.Callback and functions; got {entry!r}."
            )
    return [x if isinstance(x, Callback) else FunctionCallback(x) for x in entries]  # type: ignore[arg-type]


class CallbackRunner:
    """Calls each callback in turn, and adds what they logged to the rows."""

    def __init__(self, callbacks: list[Callback], context: Context) -> None:
        self._callbacks, self.context = callbacks, context

    def start(self) -> None:
        for callback in self._callbacks:
            callback.on_start(self.context)

    def process_row(self, row: Row, result: Evaluation | None) -> None:
        own = row.copy()
        for callback in self._callbacks if result is not None else ():
            callback.on_evaluation(self.context, result)  # type: ignore[arg-type]
        for callback in self._callbacks:
            callback.on_metrics(self.context, row | self.context._metrics)
        row |= self._take_metrics(own)

    def end(self, delivered: Policy) -> Row:
        """Return the metrics that `on_end` logged."""
        self.context._copy_policy = lambda: delivered
        for callback in self._callbacks:
            callback.on_end(self.context)
        return self._take_metrics({})

    def _take_metrics(self, own: Row) -> Row:
        metrics, self.context._metrics = self.context._metrics, {}
        if clashes := sorted(metrics.keys() & own.keys()):
            raise UsageError(
                f"{clashes[0]!r} is one of foresail's own metrics. Choose another name."
            )
        return metrics
