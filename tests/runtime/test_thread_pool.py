"""The thread pool and the progress display that all searches share."""

import threading
from contextlib import ExitStack

import pytest

from jaxsel.runtime.parallel import thread_pool
from jaxsel.runtime.parallel.progress import ProgressDisplay
from jaxsel.runtime.parallel.thread_pool import is_worker_thread, limit_blas_threads, open_thread_pool

TIMEOUT_SECONDS = 30


def get_thread_counts(controller):
    return {library["num_threads"] for library in controller.info()}


def test_overlapping_scopes_restore_the_blas_thread_count():
    blas = thread_pool._get_threadpool_controller().select(user_api="blas")
    with blas.limit(limits=2), ExitStack() as first_search, ExitStack() as second_search:
        first_search.enter_context(limit_blas_threads())
        second_search.enter_context(limit_blas_threads())
        first_search.close()
        assert get_thread_counts(blas) == {1}
        second_search.close()
        assert get_thread_counts(blas) == {2}


def test_only_the_pool_threads_are_worker_threads():
    with open_thread_pool(2) as pool:
        assert pool.submit(is_worker_thread).result()
        assert not is_worker_thread()


def test_closing_the_pool_cancels_queued_tasks_and_waits_for_running_tasks():
    started = threading.Event()
    cancelled = threading.Event()

    def wait_for_cancellation():
        started.set()
        return cancelled.wait(TIMEOUT_SECONDS)

    with open_thread_pool(1) as pool:
        running_task = pool.submit(wait_for_cancellation)
        queued_task = pool.submit(int)
        queued_task.add_done_callback(lambda _: cancelled.set())
        assert started.wait(TIMEOUT_SECONDS)
    assert queued_task.cancelled()
    assert running_task.result(timeout=0)


def show_progress(show, total):
    with ProgressDisplay(show, "models", total) as display:
        display.advance(1500)


@pytest.mark.parametrize(("total", "expected_text"), [(2000, "1,500 of 2,000 models"), (None, "models 0:00:0")])
def test_progress_shows_counts_if_the_total_is_known_and_otherwise_elapsed_time(total, expected_text, capsys):
    show_progress(True, total)
    assert expected_text in capsys.readouterr().err


def test_progress_is_hidden_if_disabled_or_outside_a_terminal_or_on_a_worker_thread(capsys):
    show_progress(False, 2000)
    show_progress(None, 2000)
    with open_thread_pool(1) as pool:
        pool.submit(show_progress, True, 2000).result()
    assert capsys.readouterr().err == ""
