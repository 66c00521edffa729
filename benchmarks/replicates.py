"""The bootstrap, simulation and cross-validation, timed per fitted model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

import jaxsel
from benchmarks.data import simulate_table
from benchmarks.dredges import create_dredge_timer, run_dredge
from benchmarks.jobs import TableSize, build_formula
from benchmarks.measurement import (
    Answer,
    Benchmark,
    Row,
    Settings,
    Timer,
    create_timer,
    format_duration,
    format_warm_and_first,
    time_call,
)
from benchmarks.peers import create_missing_peer_row, create_speedup_row, run_r_script
from benchmarks.scale import MAX_MEMORY_GB, measure_in_new_process

_CV_TERM_COUNT = 22
_CV_RESPONSES = ("y", "noise")
_CV_REPEAT_COUNT = 5
_MAX_CV_COST = 25  # in dredges without cross-validation


class ReplicateJob(NamedTuple):
    """A call of `function(formula, table, replicate_count, **options)`, which fits all subsets in each replicate."""

    name: str
    function: Callable[..., Any]
    extract_answer: Callable[[Any], Answer]
    response: str
    row_count: int
    term_count: int
    replicate_count: int
    target_speedup: int
    options: dict[str, str]

    @property
    def formula(self) -> str:
        return build_formula(self.response, self.term_count)

    def run(self, formula: str, table: pd.DataFrame) -> Any:
        return self.function(formula, table, self.replicate_count, **self.options)


def _run_bootstrap(formula: str, table: pd.DataFrame, replicate_count: int, **options: Any) -> Any:
    bootstrap = jaxsel.dredge(formula, table, **options).bootstrap(replicate_count, progress=False)
    _ = bootstrap.term_frequency, bootstrap.coefficients
    return bootstrap


def _extract_bootstrap_answer(bootstrap: Any) -> Answer:
    return {"term frequency": bootstrap.term_frequency.sort_index(), "coefficients": bootstrap.coefficients}


def _run_simulation(formula: str, table: pd.DataFrame, replicate_count: int) -> Any:
    return jaxsel.simulate(formula, table, {"x1": 0.5, "x4": 0.25}, replicates=replicate_count, progress=False)


def _extract_simulation_answer(simulation: Any) -> Answer:
    return {"summary": simulation.summary.select_dtypes("number")}


def _measure_replicates(job: ReplicateJob, seed: int) -> Iterator[Row]:
    """Compare `job` with MuMIn, whose time for a loop over replicates is its time for one dredge per replicate."""
    table = simulate_table(job.row_count, job.term_count, seed)
    size = TableSize(row_count=job.row_count, predictor_count=job.term_count)
    usage = measure_in_new_process(job.run, job.formula, size, seed)
    job.run(job.formula, table)  # compiles the kernels
    seconds = time_call(partial(job.run, job.formula, table)).seconds

    model_count = 2**job.term_count
    seconds_per_model = seconds / (job.replicate_count * model_count)
    times = f"{format_warm_and_first(seconds, usage.seconds)}, {format_duration(seconds_per_model)} each"
    yield Row(
        job=job.name,
        measured=f"{job.replicate_count:,} x {model_count:,} models in {times}, in {usage.peak_gb:.2f} GB",
        target=f"{MAX_MEMORY_GB} GB",
        is_target_met=usage.peak_gb < MAX_MEMORY_GB,
    )

    response = run_r_script(table, package="MuMIn", formula=job.formula, options=job.options)
    if response is None:
        yield create_missing_peer_row("MuMIn", job.target_speedup)
        return
    peer_seconds_per_model = response["seconds"] / response["models"]
    speedup = peer_seconds_per_model / seconds_per_model
    measured = f"{speedup:,.0f}x MuMIn ({format_duration(peer_seconds_per_model)} each)"
    yield create_speedup_row(measured, speedup, job.target_speedup, is_same_answer=None)


def _prepare_replicates(job: ReplicateJob, settings: Settings, stack: ExitStack) -> Timer:
    table = simulate_table(job.row_count, job.term_count, settings.seed)
    return create_timer(partial(job.run, job.formula, table), job.extract_answer)


def _run_cv_dredge(formula: str, table: pd.DataFrame) -> pd.DataFrame:
    return jaxsel.dredge(formula, table, criterion=jaxsel.CV()).table


def _measure_cross_validation(seed: int) -> Iterator[Row]:
    table = simulate_table(1000, _CV_TERM_COUNT, seed)
    for response in _CV_RESPONSES:
        formula = build_formula(response, _CV_TERM_COUNT)
        plain_seconds = time_call(partial(run_dredge, formula, table), _CV_REPEAT_COUNT).seconds
        cv_seconds = time_call(partial(_run_cv_dredge, formula, table), _CV_REPEAT_COUNT).seconds
        times = f"{format_duration(cv_seconds)}, {format_duration(plain_seconds)}"
        yield Row(
            job=f"cv-linear-22-{response}",
            measured=f"{cv_seconds / plain_seconds:.1f} plain dredges of 2^{_CV_TERM_COUNT} models ({times})",
            target=f"at most {_MAX_CV_COST}",
            is_target_met=cv_seconds <= _MAX_CV_COST * plain_seconds,
        )


def _prepare_cv_dredge(response: str, settings: Settings, stack: ExitStack) -> Timer:
    formula = build_formula(response, settings.choose_size(_CV_TERM_COUNT, capped=21))
    table = simulate_table(1000, _CV_TERM_COUNT, settings.seed)
    return create_timer(
        partial(_run_cv_dredge, formula, table), lambda models: {"best models": models.head().select_dtypes("number")}
    )


def _prepare_plain_dredge(response: str, settings: Settings, stack: ExitStack) -> Timer:
    table = simulate_table(1000, _CV_TERM_COUNT, settings.seed)
    return create_dredge_timer(build_formula(response, _CV_TERM_COUNT), table)


_JOBS = [
    ReplicateJob(
        name="bootstrap-linear",
        function=_run_bootstrap,
        extract_answer=_extract_bootstrap_answer,
        response="y",
        row_count=1000,
        term_count=12,
        replicate_count=1000,
        target_speedup=10_000,
        options={},
    ),
    ReplicateJob(
        name="bootstrap-logistic",
        function=_run_bootstrap,
        extract_answer=_extract_bootstrap_answer,
        response="binary",
        row_count=1000,
        term_count=8,
        replicate_count=200,
        target_speedup=200,
        options={"family": "binomial"},
    ),
    ReplicateJob(
        name="simulate-linear",
        function=_run_simulation,
        extract_answer=_extract_simulation_answer,
        response="y",
        row_count=100,
        term_count=10,
        replicate_count=10_000,
        target_speedup=20_000,
        options={},
    ),
]
_CV_CASES = {
    f"cv-linear-22-{response}{suffix}": partial(prepare, response)
    for response in _CV_RESPONSES
    for suffix, prepare in {"-plain": _prepare_plain_dredge, "": _prepare_cv_dredge}.items()
}
BENCHMARKS = [
    *(
        Benchmark(
            name=job.name, run=partial(_measure_replicates, job), cases={job.name: partial(_prepare_replicates, job)}
        )
        for job in _JOBS
    ),
    Benchmark(name="cv-linear-22", run=_measure_cross_validation, cases=_CV_CASES),
]
