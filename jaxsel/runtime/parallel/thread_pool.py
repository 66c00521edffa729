"""The thread pool that all in-process parallel work uses, and the per-thread and BLAS state that it manages."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from jaxsel.runtime.devices import assign_device

_thread_state = threading.local()
_blas_lock = threading.Lock()
_blas_limit = ExitStack()
_blas_scope_count = 0


def is_worker_thread() -> bool:
    """Return whether the current thread runs a task of a parallel job.

    Nested jobs run serially on such a thread, because the other tasks already occupy the cores.
    """
    return getattr(_thread_state, "is_worker", False)


@contextmanager
def mark_worker_thread() -> Iterator[None]:
    """Make `is_worker_thread` true within the scope, on a thread that belongs to a user's executor."""
    was_worker = is_worker_thread()
    _thread_state.is_worker = True
    try:
        yield
    finally:
        _thread_state.is_worker = was_worker


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last of any overlapping scopes restores it."""
    global _blas_scope_count
    with _blas_lock:
        if _blas_scope_count == 0:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _blas_scope_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_scope_count -= 1
            if _blas_scope_count == 0:
                _blas_limit.close()


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `thread_count` worker threads, which are assigned to the devices round-robin.

    BLAS is limited to one thread while the pool is open. On exit, queued tasks are cancelled and running tasks are
    awaited.
    """
    thread_indices = itertools.count()

    def initialize_thread() -> None:
        _thread_state.is_worker = True
        assign_device(next(thread_indices))

    with limit_blas_threads():
        pool = ThreadPoolExecutor(thread_count, thread_name_prefix="jaxsel", initializer=initialize_thread)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
