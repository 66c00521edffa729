"""Run a job's chunks in parallel and merge their results in order."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from jaxsel.runtime.parallel.job import ChunkedJob, PartialResult, Result
from jaxsel.runtime.parallel.progress import ProgressDisplay
from jaxsel.runtime.parallel.workers import Workers, check_executor, create_workers

_PENDING_TASKS_PER_WORKER = 3
_POLL_INTERVAL_SECONDS = 0.2  # a wait without a timeout cannot be interrupted on Windows


@dataclass(frozen=True)
class Resources:
    """The user's `progress`, `executor` and `checkpoint` arguments. Pickling keeps only `progress`."""

    progress: bool | None = None
    executor: Executor | None = None
    checkpoint: str | os.PathLike[str] | None = None
    is_executor_reused: bool = False  # it was passed to an earlier call, and may have been shut down since

    def __post_init__(self) -> None:
        if self.executor is not None:
            check_executor(self.executor)

    def for_later_passes(self) -> "Resources":
        """Return the resources for jobs that a result starts later: the same executor, and no checkpoint."""
        return Resources(progress=self.progress, executor=self.executor, is_executor_reused=True)

    def drop_closed_executor(self) -> "Resources":
        """Return resources without the executor if it is reused and no longer accepts tasks, and otherwise `self`."""
        if self.is_executor_reused and self.executor:
            try:
                self.executor.submit(int)
            except Exception:  # the error type depends on the executor
                return Resources(progress=self.progress)
        return self

    def __reduce__(self) -> tuple:
        return Resources, (self.progress,)


class CheckpointStore(Protocol):
    """Storage for the merged `result` of a job's first `done` chunks."""

    done: int
    result: Any

    def record(self, completed_chunk_count: int, result: Any, /) -> None:
        """Store the merged `result` of the first `completed_chunk_count` chunks."""


@dataclass
class _Task:
    """A submitted range of chunks. `future` is replaced if the task has to be submitted again."""

    chunks: range
    hint: Any
    future: Future
    is_finished: bool = False


def map_reduce(
    job: ChunkedJob[Result], resources: Resources, checkpoint: CheckpointStore | None = None
) -> Result | None:
    """Run the chunks of `job` on `resources`, resuming from `checkpoint`, and return their merged result.

    Results are merged in chunk order, and tasks are submitted a fixed distance ahead of the merging. The hint that a
    task receives therefore does not depend on timing, and a run is reproducible.
    """
    next_chunk = 0
    partial_result: PartialResult[Result] = PartialResult()
    if checkpoint is not None:
        next_chunk = checkpoint.done
        partial_result = job.accumulate(partial_result, checkpoint.result)

    pending_tasks: deque[_Task] = deque()
    with ExitStack() as stack:
        workers = create_workers(job, resources.executor, stack)
        stack.callback(_cancel_tasks, pending_tasks)
        display = stack.enter_context(ProgressDisplay(resources.progress, job.item_name, job.item_count))
        display.advance(sum(map(job.count_items, range(next_chunk))))

        while pending_tasks or next_chunk < len(job):
            while next_chunk < len(job) and len(pending_tasks) < _get_max_pending_tasks(workers):
                chunks = range(next_chunk, min(next_chunk + workers.chunks_per_task, len(job)))
                future = workers.submit(chunks, partial_result.hint)
                pending_tasks.append(_Task(chunks=chunks, hint=partial_result.hint, future=future))
                next_chunk = chunks.stop

            _wait_for_oldest_task(pending_tasks, workers, display)
            task = pending_tasks.popleft()
            partial_result = job.accumulate(partial_result, task.future.result())
            display.advance(sum(map(job.count_items, task.chunks)))
            if checkpoint is not None:
                checkpoint.record(task.chunks.stop, partial_result.result)
    return partial_result.result


def _get_max_pending_tasks(workers: Workers) -> int:
    return max(_PENDING_TASKS_PER_WORKER * workers.worker_count, 1)


def _cancel_tasks(tasks: deque[_Task]) -> None:
    for task in tasks:
        task.future.cancel()


def _wait_for_oldest_task(tasks: deque[_Task], workers: Workers, display: ProgressDisplay) -> None:
    """Block until `tasks[0]` is finished. Meanwhile resubmit any of `tasks` that `workers` could not run."""
    while True:
        for task in tasks:
            if not task.is_finished and task.future.done():
                replacement = workers.resubmit_if_needed(task.future, task.chunks, task.hint)
                if replacement is None:
                    task.is_finished = True
                else:
                    task.future = replacement
        if tasks[0].is_finished:
            return
        unfinished_futures = [task.future for task in tasks if not task.is_finished]
        wait(unfinished_futures, timeout=_POLL_INTERVAL_SECONDS, return_when=FIRST_COMPLETED)
        display.refresh()
