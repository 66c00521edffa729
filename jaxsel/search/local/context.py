"""The deadline, thread pool and progress display of a search whose length is not known in advance."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from jaxsel.runtime.devices import count_cores
from jaxsel.runtime.parallel.progress import ProgressDisplay
from jaxsel.runtime.parallel.thread_pool import is_worker_thread, open_thread_pool


class SearchContext(ExitStack):
    """A context manager for a search that times out after `seconds`. `progress` is the user's argument."""

    def __init__(self, seconds: float, progress: bool | None) -> None:
        super().__init__()
        self._deadline = time.monotonic() + seconds
        thread_count = 1 if is_worker_thread() else count_cores()
        self._pool = self.enter_context(open_thread_pool(thread_count)) if thread_count > 1 else None
        self._display = self.enter_context(ProgressDisplay(progress, "Searching"))

    @property
    def is_timed_out(self) -> bool:
        return time.monotonic() >= self._deadline

    def map(self, function: Callable[[Any], Any], parts: Iterable[Any]) -> list[Any]:
        """Return `function` of each of `parts`, in order.

        The caller partitions the work, so that results do not depend on the number of threads.
        """
        parts = list(parts)
        self._display.refresh()  # the display must appear after its delay even if the text never changes
        if self._pool is None or len(parts) < 2:
            return [function(part) for part in parts]
        return list(self._pool.map(function, parts))

    def update_progress(self, text: str) -> None:
        """Show `text` in the progress display."""
        self._display.set_label(text)
