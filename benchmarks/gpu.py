"""The target times for an H100. The best model's log-likelihood is checked by a fit on the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import jaxsel
from benchmarks.data import simulate_table
from benchmarks.dredges import create_dredge_timer, run_dredge
from benchmarks.jobs import build_formula
from benchmarks.measurement import (
    Benchmark,
    CaseUnavailableError,
    Row,
    Settings,
    Timer,
    format_duration,
    format_warm_and_first,
    time_call,
)

_LOGLIK_TOLERANCE = 1e-5  # absolute
_CAPPED_TERM_REDUCTION = 4
_NO_GPU_MESSAGE = "there is no GPU"


class GpuJob(NamedTuple):
    name: str
    response: str
    term_count: int
    target_seconds: float
    family: str = "gaussian"
    random_terms: str = ""


_JOBS = [
    GpuJob(name="gpu-linear", response="y", term_count=36, target_seconds=30),
    GpuJob(name="gpu-linear-noise", response="noise", term_count=36, target_seconds=30),
    GpuJob(name="gpu-logistic", response="binary", term_count=24, target_seconds=5, family="binomial"),
    GpuJob(
        name="gpu-mixed",
        response="grouped_binary",
        term_count=20,
        target_seconds=5,
        family="binomial",
        random_terms=" + (1 | site)",
    ),
]


def _has_accelerator() -> bool:
    import jax

    return jax.default_backend() != "cpu"


def _measure_job(job: GpuJob, seed: int) -> Iterator[Row]:
    target = format_duration(job.target_seconds)
    if not _has_accelerator():
        yield Row(job=job.name, measured=_NO_GPU_MESSAGE, target=target)
        return
    formula = build_formula(job.response, job.term_count, job.random_terms)
    first_table = simulate_table(1000, job.term_count, seed + 1)
    table = simulate_table(1000, job.term_count, seed)
    first_seconds = time_call(partial(run_dredge, formula, first_table, family=job.family), 1).seconds
    seconds, selection = time_call(partial(run_dredge, formula, table, family=job.family), 1)
    expected_loglik = jaxsel.fit(selection.best.formula, table, family=job.family).loglik
    yield Row(
        job=job.name,
        measured=f"2^{job.term_count} models in {format_warm_and_first(seconds, first_seconds)}",
        target=target,
        is_target_met=seconds <= job.target_seconds,
        is_same_answer=abs(expected_loglik - selection.table.loglik[0]) < _LOGLIK_TOLERANCE,
    )


def _prepare_job(job: GpuJob, settings: Settings, stack: ExitStack) -> Timer:
    if not _has_accelerator():
        raise CaseUnavailableError(_NO_GPU_MESSAGE)
    term_count = settings.choose_size(job.term_count, capped=job.term_count - _CAPPED_TERM_REDUCTION)
    formula = build_formula(job.response, term_count, job.random_terms)
    return create_dredge_timer(formula, simulate_table(1000, job.term_count, settings.seed), family=job.family)


BENCHMARKS = [
    Benchmark(name=job.name, run=partial(_measure_job, job), cases={job.name: partial(_prepare_job, job)})
    for job in _JOBS
]
