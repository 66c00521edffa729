"""Peak memory and time with many models or many rows."""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.data import simulate_table
from benchmarks.dredges import create_dredge_timer, run_dredge
from benchmarks.jobs import LONG_JOBS, TableSize, build_formula
from benchmarks.measurement import Benchmark, Row, Settings, Timer, format_duration, time_call

MAX_MEMORY_GB = 2
_MAX_LONG_MIXED_MEMORY_GB = 4
_LOGLIK_TOLERANCE = 1e-5  # absolute

_BILLION_TERM_COUNT = 30
_MILLION_ROW_COUNT = 1_000_000
_MILLION_ROW_TERM_COUNT = 20
_LONG_GLM_ROW_COUNT = 200_000
_LONG_GLM_TERM_COUNT = 10


class ProcessUsage(NamedTuple):
    seconds: float  # including compilation
    peak_gb: float


def _measure_usage(function: Callable[..., Any], formula: str, size: TableSize, seed: int) -> ProcessUsage:
    table = simulate_table(size.row_count, size.predictor_count, seed, size.group_count)
    seconds = time_call(partial(function, formula, table), 1).seconds
    # getrusage would also count the parent's memory.
    peak_kb = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return ProcessUsage(seconds=seconds, peak_gb=int(peak_kb[1]) / 1e6 if peak_kb else np.nan)


def measure_in_new_process(function: Callable[..., Any], formula: str, size: TableSize, seed: int) -> ProcessUsage:
    """Run `function(formula, table)` on a simulated table of this `size`, in a new process. It requires Linux."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_usage, function, formula, size, seed).result()


def _create_memory_row(name: str, description: str, usage: ProcessUsage, max_gb: int) -> Row:
    return Row(
        job=name,
        measured=f"{description} {format_duration(usage.seconds)} and {usage.peak_gb:.2f} GB",
        target=f"{max_gb} GB",
        is_target_met=usage.peak_gb < max_gb,
    )


def _measure_billion_models(seed: int) -> Iterator[Row]:
    size = TableSize(predictor_count=_BILLION_TERM_COUNT)
    usage = measure_in_new_process(run_dredge, build_formula("noise", _BILLION_TERM_COUNT), size, seed)
    yield _create_memory_row("linear-billion", f"2^{_BILLION_TERM_COUNT} models in", usage, MAX_MEMORY_GB)


def _prepare_billion_models(settings: Settings, stack: ExitStack) -> Timer:
    formula = build_formula("noise", settings.choose_size(_BILLION_TERM_COUNT, capped=25))
    return create_dredge_timer(formula, simulate_table(1000, _BILLION_TERM_COUNT, settings.seed))


def _measure_million_rows(seed: int) -> Iterator[Row]:
    """Compare a dredge on a million rows with three least-squares fits on them plus a dredge on 1,000 rows."""
    term_count = _MILLION_ROW_TERM_COUNT
    formula = build_formula("y", term_count)
    short_table = simulate_table(1000, term_count, seed)
    long_table = simulate_table(_MILLION_ROW_COUNT, term_count, seed)
    design = np.c_[np.ones(len(long_table)), long_table.iloc[:, :term_count]]
    fit_seconds, (_, rss, *_) = time_call(lambda: np.linalg.lstsq(design, long_table["y"].to_numpy()))
    short_seconds = time_call(partial(run_dredge, formula, short_table)).seconds
    long_seconds = time_call(partial(run_dredge, formula, long_table)).seconds

    loglik = run_dredge(formula, long_table, min_terms=term_count).table.loglik[0]
    expected_loglik = -len(design) / 2 * (np.log(2 * np.pi * rss[0] / len(design)) + 1)
    max_seconds = 3 * fit_seconds + short_seconds
    breakdown = f"3 x {format_duration(fit_seconds)} + {format_duration(short_seconds)}"
    yield Row(
        job="linear-million-rows",
        measured=f"{term_count} terms in {format_duration(long_seconds)}",
        target=f"{format_duration(max_seconds)} ({breakdown})",
        is_target_met=long_seconds <= max_seconds,
        is_same_answer=abs(loglik - expected_loglik) < _LOGLIK_TOLERANCE,
    )


def _prepare_million_rows(settings: Settings, stack: ExitStack) -> Timer:
    row_count = settings.choose_size(_MILLION_ROW_COUNT, capped=250_000)
    table = simulate_table(row_count, _MILLION_ROW_TERM_COUNT, settings.seed)
    return create_dredge_timer(build_formula("y", _MILLION_ROW_TERM_COUNT), table)


def _measure_long_glm(seed: int) -> Iterator[Row]:
    """Check the peak memory of a logistic dredge on many rows, and that its time is linear in the row count."""
    formula = build_formula("binary", _LONG_GLM_TERM_COUNT)
    run_logistic_dredge = partial(run_dredge, family="binomial")
    size = TableSize(row_count=_LONG_GLM_ROW_COUNT, predictor_count=_LONG_GLM_TERM_COUNT)
    usage = measure_in_new_process(run_logistic_dredge, formula, size, seed)
    yield _create_memory_row("glm-long", f"{size.row_count:,} rows in", usage, MAX_MEMORY_GB)

    def time_dredge(row_count: int) -> float:
        table = simulate_table(row_count, size.predictor_count, seed)
        return time_call(partial(run_logistic_dredge, formula, table)).seconds

    short_row_count = size.row_count // 4
    short_seconds = time_dredge(short_row_count)
    long_seconds = time_dredge(size.row_count)
    times = f"{format_duration(long_seconds)}, {format_duration(short_seconds)}"
    yield Row(
        job="",
        measured=f"{long_seconds / short_seconds:.1f} times the time on {short_row_count:,} rows ({times})",
        target="linear: 4, within a quarter",
        is_target_met=long_seconds < 5 * short_seconds,
    )


def _prepare_long_glm(settings: Settings, stack: ExitStack) -> Timer:
    row_count = settings.choose_size(_LONG_GLM_ROW_COUNT, capped=25_000)
    table = simulate_table(row_count, _LONG_GLM_TERM_COUNT, settings.seed)
    return create_dredge_timer(build_formula("binary", _LONG_GLM_TERM_COUNT), table, family="binomial")


def _measure_long_mixed_memory(seed: int) -> Iterator[Row]:
    for job in LONG_JOBS:
        usage = measure_in_new_process(partial(run_dredge, **job.options), job.formula, job.table_size, seed)
        yield _create_memory_row(job.name, "a fresh process takes", usage, _MAX_LONG_MIXED_MEMORY_GB)


BENCHMARKS = [
    Benchmark(name="linear-billion", run=_measure_billion_models, cases={"linear-billion": _prepare_billion_models}),
    Benchmark(
        name="linear-million-rows", run=_measure_million_rows, cases={"linear-million-rows": _prepare_million_rows}
    ),
    Benchmark(name="glm-long", run=_measure_long_glm, cases={"glm-long": _prepare_long_glm}),
    Benchmark(name="long-memory", run=_measure_long_mixed_memory, cases={}),  # `dredges` has the cases of these calls
]
