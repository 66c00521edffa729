"""Stepwise selection and the cross-validated lasso, each timed as one complete call beside R's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxsel
from benchmarks.data import simulate_table
from benchmarks.jobs import build_formula
from benchmarks.measurement import (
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

_NOISE_PATH = Path(__file__).resolve().parents[1] / "tests" / "textbook" / "noise80.csv"
_PEER_LABELS = {"MASS": "stepAIC", "lme4": "a drop1 loop", "glmnet": "cv.glmnet"}
_WARM_REPEAT_COUNT = 5
_LASSO_FORMULA = build_formula("y", 100)
_LASSO_TARGET_SPEEDUP = 2
_CV_ERROR_TOLERANCE = 1e-3  # relative


class StepJob(NamedTuple):
    name: str
    formula: str
    load_table: Callable[[int], pd.DataFrame]  # from the seed
    family: str
    package: str
    target_speedup: int


def _compare_with_peer(
    name: str,
    function: Callable[[], Any],
    package: str,
    response: dict[str, Any] | None,
    target_speedup: int,
    is_same_answer: Callable[[Any, dict[str, Any]], bool],
) -> Iterator[Row]:
    """Time `function`, and compare its time and result with the `response` of the R `package`."""
    first_seconds = time_call(function, 1).seconds
    seconds, result = time_call(function, _WARM_REPEAT_COUNT)
    yield Row(job=name, measured=format_warm_and_first(seconds, first_seconds))
    if response is None:
        yield create_missing_peer_row(_PEER_LABELS[package], target_speedup)
        return
    speedup = response["seconds"] / seconds
    measured = f"{speedup:.1f}x {_PEER_LABELS[package]} ({format_duration(response['seconds'])})"
    yield create_speedup_row(measured, speedup, target_speedup, is_same_answer(result, response))


def _run_step(job: StepJob, table: pd.DataFrame) -> Any:
    return jaxsel.step(job.formula, table, family=job.family, criterion="AIC")


def _measure_step(job: StepJob, seed: int) -> Iterator[Row]:
    table = job.load_table(seed)
    return _compare_with_peer(
        name=job.name,
        function=partial(_run_step, job, table),
        package=job.package,
        response=run_r_script(table, package=job.package, formula=job.formula, options={"family": job.family}),
        target_speedup=job.target_speedup,
        is_same_answer=lambda steps, response: list(steps.best.terms) == response["terms"],
    )


def _prepare_step(job: StepJob, settings: Settings, stack: ExitStack) -> Timer:
    return create_timer(
        partial(_run_step, job, job.load_table(settings.seed)),
        lambda steps: {"terms": list(steps.best.terms), "loglik": steps.path["loglik"]},
    )


def _simulate_lasso_table(seed: int) -> pd.DataFrame:
    return simulate_table(1000, 100, seed).assign(fold=np.arange(1000) % 10 + 1)


def _run_lasso(table: pd.DataFrame) -> Any:
    return jaxsel.shrink(_LASSO_FORMULA, table, penalty="lasso", folds=table["fold"])


def _measure_lasso(seed: int) -> Iterator[Row]:
    def has_same_error(fit: Any, response: dict[str, Any]) -> bool:
        return abs(fit.criteria["cv_error"] / response["error"] - 1) < _CV_ERROR_TOLERANCE

    table = _simulate_lasso_table(seed)
    return _compare_with_peer(
        name="lasso",
        function=partial(_run_lasso, table),
        package="glmnet",
        response=run_r_script(table, package="glmnet", formula=_LASSO_FORMULA, options={}),
        target_speedup=_LASSO_TARGET_SPEEDUP,
        is_same_answer=has_same_error,
    )


def _prepare_lasso(settings: Settings, stack: ExitStack) -> Timer:
    return create_timer(
        partial(_run_lasso, _simulate_lasso_table(settings.seed)),
        lambda fit: {"CV error": fit.criteria["cv_error"], "coefficients": fit.coefficients},
    )


_STEP_JOBS = [
    StepJob(
        name="step-linear",
        formula="y ~ .",
        load_table=lambda seed: pd.read_csv(_NOISE_PATH),
        family="gaussian",
        package="MASS",
        target_speedup=20,
    ),
    StepJob(
        name="step-logistic",
        formula=build_formula("binary", 30),
        load_table=partial(simulate_table, 1000, 30),
        family="binomial",
        package="MASS",
        target_speedup=20,
    ),
    StepJob(
        name="step-glmm",
        formula=build_formula("grouped_binary", 12, " + (1 | site)"),
        load_table=partial(simulate_table, 1000, 12),
        family="binomial",
        package="lme4",
        target_speedup=50,
    ),
]
BENCHMARKS = [
    *(
        Benchmark(name=job.name, run=partial(_measure_step, job), cases={job.name: partial(_prepare_step, job)})
        for job in _STEP_JOBS
    ),
    Benchmark(name="lasso", run=_measure_lasso, cases={"lasso": _prepare_lasso}),
]
