"""Showing a run's progress: a bar on a terminal or in a notebook, otherwise lines."""

import collections
import datetime
import importlib
import sys
import time
from typing import Any, Self

from foresail.backend.notebooks import is_notebook

_BAR_SECONDS, _LINE_SECONDS = 0.2, 5.0


class _NotebookBar:
    """Rich's interface on one HTML output, which needs no widgets and survives in a saved file."""

    def __init__(self, total: int) -> None:
        self._total = total

    def _render(self, completed: int, description: str) -> dict[str, str]:
        bar = f'<progress value="{completed}" max="{self._total}"></progress>'
        return {"text/html": f"{bar} {description}", "text/plain": description}

    def start(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._handle = display(self._render(0, "compiling"), raw=True, display_id=True)

    def update(self, task: int, completed: int, description: str, refresh: bool) -> None:
        self._handle.update(self._render(completed, description), raw=True)

    def stop(self) -> None:
        pass


class Progress:
    def __init__(self, total: int, unit: str = "step") -> None:
        self._total, self._unit = total, unit
        self._bar = (
            _NotebookBar(total)
            if is_notebook()
            else self._open_bar(total)
            if sys.stderr.isatty()
            else None
        )
        # The rate is taken over the last few samples, so that warm-up and compilation drop out.
        self._samples = collections.deque[tuple[float, int]](maxlen=2 if self._bar is None else 25)
        self._display_time = time.monotonic()

    @staticmethod
    def _open_bar(total: int) -> Any:
        from rich import console, progress

        columns = (progress.BarColumn(bar_width=20), progress.TextColumn("{task.description}"))
        bar = progress.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False)
        bar.add_task("compiling", total=total)
        return bar

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._display_time >= (
            _BAR_SECONDS if self._bar else _LINE_SECONDS
        )

    def show(self, step: int, returns: dict[str, float | None], force: bool = False) -> None:
        now = time.monotonic()
        if not (force or self.is_due):
            return
        self._display_time, parts = now, [f"{self._unit} {step:,}/{self._total:,}"]
        self._samples.append((now, step))
        if step > (oldest := self._samples[0])[1] and now > oldest[0]:
            rate = (step - oldest[1]) / (now - oldest[0])
            remaining = datetime.timedelta(seconds=round(max(self._total - step, 0) / rate))
            parts += [f"{rate:,.0f} {self._unit}s/s", f"{remaining} left"]
        parts += [f"{name} {value:.5g}" for name, value in returns.items() if value is not None]
        if self._bar is None:
            print("  ".join(parts), file=sys.stderr, flush=True)
        else:
            self._bar.update(0, completed=step, description="  ".join(parts), refresh=True)
