"""The speedup of two single-core Dask workers over one. It requires Linux."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.data import simulate_table
from benchmarks.dredges import create_dredge_timer, run_dredge
from benchmarks.jobs import build_formula
from benchmarks.measurement import Benchmark, Row, Settings, Timer, Timing, format_duration, time_call

_NAME = "cluster-two-workers"
_TERM_COUNT = 32
_TARGET_SPEEDUP = 1.7
_IMPORTANCE_TOLERANCE = 1e-12  # absolute


def _pin_process_to_core(core: int) -> None:
    for thread_directory in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread_directory.name), {core})


@contextmanager
def _start_cluster(worker_count: int) -> Iterator[Executor]:
    """Yield the executor of a local Dask cluster with `worker_count` workers, each pinned to a different core."""
    from distributed import Client

    with Client(n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        for address, core in zip(client.nthreads(), sorted(os.sched_getaffinity(0))):
            client.run(_pin_process_to_core, core, workers=[address])
        yield client.get_executor()


def _measure_speedup(seed: int) -> Iterator[Row]:
    table = simulate_table(1000, _TERM_COUNT, seed)

    def time_dredge(worker_count: int) -> Timing:
        with _start_cluster(worker_count) as executor:
            return time_call(partial(run_dredge, build_formula("noise", _TERM_COUNT), table, executor=executor), 1)

    serial = time_dredge(1)
    parallel = time_dredge(2)
    speedup = serial.seconds / parallel.seconds
    times = f"{format_duration(parallel.seconds)}, {format_duration(serial.seconds)}"
    max_difference = (serial.result.importance() - parallel.result.importance()).abs().max()
    yield Row(
        job=_NAME,
        measured=f"{speedup:.2f} times one worker, on 2^{_TERM_COUNT} linear models ({times})",
        target=str(_TARGET_SPEEDUP),
        is_target_met=speedup >= _TARGET_SPEEDUP,
        is_same_answer=max_difference < _IMPORTANCE_TOLERANCE,
    )


def _prepare_two_workers(settings: Settings, stack: ExitStack) -> Timer:
    formula = build_formula("noise", settings.choose_size(_TERM_COUNT, capped=24))
    table = simulate_table(1000, _TERM_COUNT, settings.seed)
    return create_dredge_timer(formula, table, executor=stack.enter_context(_start_cluster(2)))


BENCHMARKS = [Benchmark(name=_NAME, run=_measure_speedup, cases={_NAME: _prepare_two_workers})]
