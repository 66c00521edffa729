"""The progress display on stderr."""

from __future__ import annotations

import math
import sys
import time
from typing import Any, Self

from jaxsel.runtime.parallel.thread_pool import is_worker_thread

_DEFAULT_DELAY_SECONDS = 2.0


class ProgressDisplay:
    """A context manager that shows a bar if `total` is known, and otherwise a spinner with a description.

    With `show=True` it appears at the first update. With `show=None` it appears after a delay, and only in a terminal
    or a notebook. It never appears on a worker thread. `label` is the plural name of the bar's items, or the
    spinner's initial description. rich is not imported until the display appears.
    """

    def __init__(self, show: bool | None, label: str, total: float | None = None) -> None:
        self._start_time = time.monotonic() + _get_delay_seconds(show)
        self._label = label
        self._total = total
        self._completed_count = 0
        self._rich_progress: Any = None
        self._task_id: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        if self._rich_progress is not None:
            self._rich_progress.__exit__(*exception_info)

    def advance(self, item_count: int) -> None:
        """Add `item_count` to the number of completed items."""
        self._completed_count += item_count
        self.refresh()

    def set_label(self, label: str) -> None:
        """Replace the displayed text by `label`."""
        self._label = label
        self.refresh()

    def refresh(self) -> None:
        """Show the current state, if the delay has elapsed."""
        if self._rich_progress is None:
            if time.monotonic() < self._start_time:
                return
            self._start()
        self._rich_progress.update(self._task_id, description=self._label, completed=self._completed_count)

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        columns: list[Any]
        if self._total is None:
            description = progress.TextColumn("{task.description}")
            columns = [progress.SpinnerColumn(), description, progress.TimeElapsedColumn()]
        else:
            counts = progress.TextColumn("{task.completed:,.0f} of {task.total:,.0f} {task.description}")
            columns = [progress.BarColumn(), counts, progress.TimeRemainingColumn(), "left"]
        self._rich_progress = progress.Progress(*columns, console=Console(stderr=True))
        self._rich_progress.__enter__()
        self._task_id = self._rich_progress.add_task(self._label, total=self._total, completed=self._completed_count)


def _get_delay_seconds(show: bool | None) -> float:
    """Return the time until the display appears, which is infinite if `show` or the environment disables it."""
    if is_worker_thread():
        return math.inf
    if show is not None:
        return 0.0 if show else math.inf
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    is_notebook = "ipykernel" in sys.modules
    return _DEFAULT_DELAY_SECONDS if is_terminal or is_notebook else math.inf
