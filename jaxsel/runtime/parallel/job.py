"""The interface of a job that is divided into numbered chunks, whose results can be merged."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

Result = TypeVar("Result")


class PartialResult(NamedTuple, Generic[Result]):
    """The merged `result` of some chunks, and a `hint` derived from it for later chunks, such as a pruning bound."""

    result: Result | None = None
    hint: Any = None


class ChunkedJob(ABC, Generic[Result]):
    """A job for `map_reduce`. It must be picklable, so that a cluster's workers can run its chunks."""

    item_name = "models"  # the plural name of an item, for the progress display
    item_count: float  # the number of items in all chunks

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of chunks."""

    @abstractmethod
    def count_items(self, chunk: int) -> int:
        """Return the number of items in the chunk with index `chunk`."""

    @abstractmethod
    def compute_parts(self, chunk: int, hint: Any) -> Iterator[Result]:
        """Yield the result of `chunk` in parts of bounded cost, so that the caller can cancel between them."""

    def merge(self, first: Result, second: Result) -> Result:
        """Return the combination of `first` and `second`, which is the result of later items."""
        return first + second  # type: ignore[operator]

    def accumulate(self, partial_result: PartialResult[Result], part: Result | None, /) -> PartialResult[Result]:
        """Return `partial_result` with `part` merged into it. A subclass may also update the hint."""
        if part is None:
            return partial_result
        if partial_result.result is None:
            return partial_result._replace(result=part)
        return partial_result._replace(result=self.merge(partial_result.result, part))

    def run(self, chunks: range, hint: Any, stop_event: threading.Event | None = None) -> Result | None:
        """Return the merged result of `chunks`, or None if they have no parts or `stop_event` is set."""
        partial_result: PartialResult[Result] = PartialResult(result=None, hint=hint)
        for chunk in chunks:
            for part in self.compute_parts(chunk, partial_result.hint):
                partial_result = self.accumulate(partial_result, part)
                if stop_event is not None and stop_event.is_set():
                    return None
        return partial_result.result
