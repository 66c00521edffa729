"""Run a job's chunks on the calling thread, on the thread pool, or on a user's executor."""

from __future__ import annotations

import pickle
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxsel.errors import JaxselError
from jaxsel.runtime import devices
from jaxsel.runtime.parallel.job import ChunkedJob
from jaxsel.runtime.parallel.thread_pool import (
    is_worker_thread,
    limit_blas_threads,
    mark_worker_thread,
    open_thread_pool,
)

_MAX_CHUNKS_PER_TASK = 8  # amortises an executor's round trip, which takes milliseconds
_MIN_TASKS_PER_WORKER = 16  # for load balancing; chunks are grouped only while this many tasks remain
_MAX_CACHED_JOBS = 4  # in each worker process
_CAPACITY_REFRESH_TASKS_PER_WORKER = 4  # submissions between queries of a Dask cluster's size
_MIN_UPLOAD_BYTES = 2**16  # of one segment of a serialised job
_RESUME_HINT = "Run the call again on a working executor; a search with a `checkpoint` resumes where it stopped."

_job_cache: dict[str, ChunkedJob] = {}  # ordered from the least to the most recently used
_job_cache_lock = threading.Lock()


class Workers(ABC):
    """Runs the tasks of one job. A task is a range of consecutive chunks."""

    @property
    @abstractmethod
    def worker_count(self) -> int:
        """The number of tasks that can run concurrently with the calling thread."""

    @property
    def chunks_per_task(self) -> int:
        return 1

    @abstractmethod
    def submit(self, chunks: range, hint: Any) -> Future:
        """Return a future for the job's `run(chunks, hint)`."""

    def resubmit_if_needed(self, future: Future, chunks: range, hint: Any) -> Future | None:
        """Return a replacement for the completed `future` if its `chunks` were not run, and otherwise None."""
        return None


def _run_chunks(job: ChunkedJob, chunks: range, hint: Any, stop_event: threading.Event | None = None) -> Any:
    return devices.retry_on_out_of_memory(lambda: job.run(chunks, hint, stop_event))


class InlineWorkers(Workers):
    """Runs each task synchronously on the calling thread."""

    def __init__(self, job: ChunkedJob) -> None:
        self._job = job

    @property
    def worker_count(self) -> int:
        return 0

    def submit(self, chunks: range, hint: Any) -> Future:
        future: Future = Future()
        future.set_result(_run_chunks(self._job, chunks, hint))
        return future


class ThreadWorkers(Workers):
    """Runs tasks on the thread pool. When `stack` closes, running tasks stop after their current part."""

    def __init__(self, job: ChunkedJob, stack: ExitStack) -> None:
        self._job = job
        self._stop_event = threading.Event()
        self._pool = stack.enter_context(open_thread_pool(self.worker_count))
        stack.callback(self._stop_event.set)

    @property
    def worker_count(self) -> int:
        return devices.count_threads()

    def submit(self, chunks: range, hint: Any) -> Future:
        return self._pool.submit(_run_chunks, self._job, chunks, hint, self._stop_event)


class _CacheMiss:
    """A task's result if it had no payload and its job is not in the worker's cache."""


def _run_cached_job(job_key: str, payload: bytes | None, chunks: range, hint: Any) -> Any:
    """Run `chunks` on an executor's worker. The job is the cache entry `job_key`, or else is loaded from `payload`."""
    with _job_cache_lock:
        job = _job_cache.pop(job_key, None)
        if job is None:
            if payload is None:
                return _CacheMiss()
            job = pickle.loads(payload)
        _job_cache[job_key] = job
        while len(_job_cache) > _MAX_CACHED_JOBS:
            del _job_cache[next(iter(_job_cache))]
    with limit_blas_threads(), mark_worker_thread():
        return _run_chunks(job, chunks, hint)


class ExecutorWorkers(Workers):
    """Runs tasks on any `executor`.

    The first tasks carry the serialised job as their payload. Later tasks carry only its cache key, and are
    resubmitted with the payload after a cache miss.
    """

    def __init__(self, job: ChunkedJob, executor: Executor, stack: ExitStack) -> None:
        self.submitted_task_count = 0
        self._executor = executor
        self._capacity = get_executor_capacity(executor)
        self._chunk_count = len(job)
        self._job_key = secrets.token_hex(16)
        self._payload: Any = _serialize_job(job)
        # The executor may be a thread pool, which shares this process's BLAS and job cache.
        stack.enter_context(limit_blas_threads())
        stack.callback(_job_cache.pop, self._job_key, None)

    @property
    def worker_count(self) -> int:
        return self._capacity

    @property
    def chunks_per_task(self) -> int:
        balanced_size = self._chunk_count // (_MIN_TASKS_PER_WORKER * self._capacity)
        return min(max(balanced_size, 1), _MAX_CHUNKS_PER_TASK)

    def submit(self, chunks: range, hint: Any) -> Future:
        self.submitted_task_count += 1
        payload = self._payload if self.submitted_task_count <= self._capacity else None
        return self._submit_task(payload, chunks, hint)

    def resubmit_if_needed(self, future: Future, chunks: range, hint: Any) -> Future | None:
        if future.cancelled():
            raise JaxselError(f"{self._describe_cancellation()} {_RESUME_HINT}")
        error = future.exception()
        if error is None and isinstance(future.result(), _CacheMiss):
            return self._submit_task(self._payload, chunks, hint)
        if error is not None and self._is_executor_failure(error):
            raise _create_executor_error(error) from error
        return None

    def _submit_task(self, payload: Any, chunks: range, hint: Any) -> Future:
        with _translate_executor_errors():
            return self._executor.submit(_run_cached_job, self._job_key, payload, chunks, hint)

    def _describe_cancellation(self) -> str:
        return "The executor cancelled the job's tasks, as it does when it is shut down."

    def _is_executor_failure(self, error: BaseException) -> bool:
        """Return whether a task's `error` comes from the executor, and not from the job's code."""
        return isinstance(error, BrokenExecutor)


class DaskWorkers(ExecutorWorkers):
    """Runs tasks on Dask. The payload is a Dask future, which is transferred to each worker once."""

    def __init__(self, job: ChunkedJob, executor: Any, stack: ExitStack) -> None:
        super().__init__(job, executor, stack)
        with _translate_executor_errors():
            self._payload = _upload_to_dask(executor._client, self._payload)
        stack.callback(self._payload.release)

    def submit(self, chunks: range, hint: Any) -> Future:
        self.submitted_task_count += 1
        # A cluster gains workers while the job runs, as a batch system starts them.
        if self.submitted_task_count % (_CAPACITY_REFRESH_TASKS_PER_WORKER * self._capacity) == 0:
            self._capacity = get_executor_capacity(self._executor)
        return self._submit_task(self._payload, chunks, hint)

    def _describe_cancellation(self) -> str:
        return "Dask cancelled the job's tasks: the connection to its scheduler was lost, or its client was closed."

    def _is_executor_failure(self, error: BaseException) -> bool:
        return _is_dask_object(error)  # such as KilledWorker


def _upload_to_dask(client: Any, payload: bytes) -> Any:
    """Return a future of `client` whose value is `payload`.

    Dask can recompute a task's result after losing every copy, but cannot recover scattered data. It warns about a
    large task, so a large `payload` is submitted in segments below the warning threshold and joined on a worker.
    """
    import dask

    warning_threshold = dask.utils.parse_bytes(dask.config.get("distributed.admin.large-graph-warning-threshold"))
    segment_size = max(warning_threshold // 2, _MIN_UPLOAD_BYTES)
    segments = [
        client.submit(bytes, payload[start : start + segment_size], pure=False)
        for start in range(0, len(payload), segment_size)
    ]
    return segments[0] if len(segments) == 1 else client.submit(b"".join, segments, pure=False)


def _create_executor_error(error: BaseException) -> JaxselError:
    cause = f"{type(error).__name__}: {error}".rstrip(":. ")
    return JaxselError(f"The executor is closed, or has lost its scheduler or workers ({cause}). {_RESUME_HINT}")


@contextmanager
def _translate_executor_errors() -> Iterator[None]:
    """Raise a `JaxselError` if a request to the executor fails. The original error type depends on the executor."""
    try:
        yield
    except Exception as error:
        raise _create_executor_error(error) from error


def _is_dask_object(value: Any) -> bool:
    return type(value).__module__.startswith("distributed.")


def _serialize_job(job: ChunkedJob) -> bytes:
    import cloudpickle  # unlike pickle, it serialises a user's lambda

    try:
        return cloudpickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise JaxselError(f"The job cannot be sent to the executor's workers: {error}.") from error


def get_executor_capacity(executor: Any) -> int:
    """Return the number of tasks that `executor` runs concurrently, or the local core count if that is unknown."""
    if _is_dask_object(executor):
        with _translate_executor_errors():
            return max(sum(executor._client.nthreads().values()), 1)
    return getattr(executor, "_max_workers", None) or devices.count_cores()


def check_executor(executor: Any) -> None:
    """Raise a `JaxselError` if `executor` is not an `Executor`, or would deadlock by forking after JAX's import."""
    if not isinstance(executor, Executor):
        raise JaxselError("`executor` must be a concurrent.futures.Executor, such as Dask's client.get_executor().")
    process_context = getattr(executor, "_mp_context", None)
    uses_fork = process_context is not None and process_context.get_start_method() == "fork"
    has_started = bool(getattr(executor, "_processes", None))
    if uses_fork and not has_started and "jax" in sys.modules:
        raise JaxselError(
            "`executor` would fork a process that has loaded JAX, and hang. "
            "Create it with mp_context=multiprocessing.get_context('spawn')."
        )


def create_workers(job: ChunkedJob, executor: Executor | None, stack: ExitStack) -> Workers:
    """Return the workers for `job`, on `executor` if there is one. Closing `stack` releases their resources."""
    if executor is None:
        is_serial = len(job) < 2 or is_worker_thread()
        return InlineWorkers(job) if is_serial else ThreadWorkers(job, stack)
    if _is_dask_object(executor):
        return DaskWorkers(job, executor, stack)
    return ExecutorWorkers(job, executor, stack)
