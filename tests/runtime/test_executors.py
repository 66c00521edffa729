"""Executors give the same result as a local run, and their failures are reported as `JaxselError`."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from chunked_search import FORMULA, assert_same_selection, read_checkpoint_header, use_small_chunks
from helpers import assert_close

import jaxsel
from jaxsel.runtime.parallel import workers
from jaxsel.search.exhaustive.checkpoint import Checkpoint


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    use_small_chunks(monkeypatch)


@pytest.fixture(scope="module")
def dask_client():
    from distributed import Client

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50) as client:
        yield client


def test_dask_gives_the_local_result(dask_client, table):
    executor = dask_client.get_executor()
    selection = jaxsel.dredge(FORMULA, table, keep=50)
    assert_same_selection(jaxsel.dredge(FORMULA, table, keep=50, executor=executor), selection)
    assert_close(selection.bootstrap(40, executor=executor).estimates, selection.bootstrap(40).estimates, 1e-12)

    def generate_predictors(rng):
        return {"a": rng.normal(size=30), "b": rng.normal(size=30)}

    actual = jaxsel.simulate("~ a + b", generate_predictors, {"a": 1}, replicates=50, executor=executor)
    expected = jaxsel.simulate("~ a + b", generate_predictors, {"a": 1}, replicates=50)
    pd.testing.assert_frame_equal(actual.summary, expected.summary, rtol=1e-12)


@pytest.mark.filterwarnings("error")
def test_a_job_above_the_dask_graph_size_threshold_runs_without_a_warning(dask_client):
    import dask

    data = pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 4)), columns=["y", "a", "b", "c"])
    selection = jaxsel.dredge("y ~ .", data)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "200kB"}):
        actual = selection.bootstrap(4, executor=dask_client.get_executor())
    assert_close(actual.estimates, selection.bootstrap(4).estimates)


def test_dask_recovers_from_a_killed_worker(dask_client, table, monkeypatch):
    expected = jaxsel.dredge(FORMULA, table, keep=50)
    worker_pids = list(dask_client.run(os.getpid).values())
    submit = workers.DaskWorkers.submit

    def submit_and_kill_worker(self, chunks, hint):
        future = submit(self, chunks, hint)
        if self.submitted_task_count == 10:
            os.kill(worker_pids.pop(), signal.SIGKILL)
        return future

    monkeypatch.setattr(workers.DaskWorkers, "submit", submit_and_kill_worker)
    assert_same_selection(jaxsel.dredge(FORMULA, table, keep=50, executor=dask_client.get_executor()), expected)
    assert len(worker_pids) == 1


def test_a_lost_dask_scheduler_is_reported_and_the_search_resumes(table, tmp_path, monkeypatch):
    import dask
    from distributed import Client, LocalCluster

    path = tmp_path / "run.npz"
    record = Checkpoint.record

    def record_and_close_scheduler(self, completed_chunk_count, result):
        record(self, completed_chunk_count, result)
        cluster.sync(cluster.scheduler.close)

    cluster_options = {
        "n_workers": 1,
        "threads_per_worker": 1,
        "processes": False,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},  # `dask_client` has port 8787
    }
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        LocalCluster(host="127.0.0.1", protocol="tcp", silence_logs=50, **cluster_options) as cluster,
        Client(cluster.scheduler_address, set_as_default=False) as client,
        monkeypatch.context() as patch,
    ):
        patch.setattr(Checkpoint, "record", record_and_close_scheduler)
        with pytest.raises(jaxsel.JaxselError, match=r"scheduler.*`checkpoint` resumes"):
            jaxsel.dredge(FORMULA, table, executor=client.get_executor(), checkpoint=path)
    header = read_checkpoint_header(path)
    assert 0 < header["done"] < header["chunks"]
    assert_same_selection(jaxsel.dredge(FORMULA, table, checkpoint=path), jaxsel.dredge(FORMULA, table))


class RecordingProcessPool(ProcessPoolExecutor):
    """A pool of two processes that records statistics of the submitted tasks."""

    def __init__(self):
        super().__init__(2, multiprocessing.get_context("spawn"))
        self.futures = []
        self.payload_count = 0
        self.max_pending_count = 0

    def submit(self, function, *arguments):
        if any(isinstance(argument, bytes) for argument in arguments):
            self.payload_count += 1
        self.futures.append(super().submit(function, *arguments))
        pending_count = sum(not future.done() for future in self.futures)
        self.max_pending_count = max(self.max_pending_count, pending_count)
        return self.futures[-1]


def test_a_process_pool_receives_a_bounded_number_of_payloads_and_pending_tasks(table):
    with RecordingProcessPool() as pool:
        selection = jaxsel.dredge(FORMULA, table, keep=50, executor=pool)
    assert len(pool.futures) > 30
    assert pool.payload_count <= 8
    assert pool.max_pending_count <= 6
    expected = jaxsel.dredge(FORMULA, table, keep=50)
    assert_same_selection(pickle.loads(pickle.dumps(selection)), expected)
    assert_close(selection.average().coefficients(adjusted=True), expected.average().coefficients(adjusted=True))


def test_a_value_that_is_not_an_executor_is_rejected(table):
    with pytest.raises(jaxsel.JaxselError, match="must be a concurrent"):
        jaxsel.dredge(FORMULA, table, executor=4)


def test_a_forking_pool_is_rejected_after_jax_is_imported(table):
    import jax  # noqa: F401

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(jaxsel.JaxselError, match="spawn"),
    ):
        jaxsel.dredge(FORMULA, table, executor=pool)


@pytest.mark.parametrize(
    ("finish_task", "message"),
    [
        (Future.cancel, "cancelled the job's tasks"),
        (lambda future: future.set_exception(BrokenExecutor("a worker was killed")), "a worker was killed"),
    ],
)
def test_an_executor_that_drops_its_tasks_is_reported(table, finish_task, message):
    class FailingExecutor(Executor):
        def submit(self, function, *arguments):
            future = Future()
            finish_task(future)
            return future

    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.dredge(FORMULA, table, executor=FailingExecutor())


def test_a_closed_executor_is_reported(table):
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(jaxsel.JaxselError, match="executor is closed"):
        jaxsel.dredge(FORMULA, table, executor=executor)
