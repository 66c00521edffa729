"""Branch and bound beside lmSubsets and BranchGLM, and the sampler beside BAS's, each on three designs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxsel
from benchmarks.jobs import build_formula
from benchmarks.measurement import (
    Benchmark,
    Row,
    Settings,
    Timer,
    Timing,
    create_timer,
    format_duration,
    format_warm_and_first,
    time_call,
)
from benchmarks.peers import create_missing_peer_row, create_speedup_row, run_r_script

_SCRIPT = "large_searches.R"
_ROW_COUNT = 1000
_PREDICTOR_COUNT = 60
_TERM_COUNT = 30  # of the logistic and the sampled searches
_KEPT_MODEL_COUNT = 100

# lmSubsets can take minutes. It is stopped once the target is met with a margin, and then a smaller search is compared.
_LMSUBSETS_TARGET_SPEEDUP = 2
_LMSUBSETS_MIN_TIMEOUT_SECONDS = 10
_LMSUBSETS_TIMEOUT_RATIO = 2.5  # to jaxsel's time
_FALLBACK_TERM_COUNT = 45
_FALLBACK_TIMEOUT_SECONDS = 600

_BRANCHGLM_TARGET_SPEEDUP = 5
_BAS_TARGET_SPEEDUP = 5
_RSS_TOLERANCE = 1e-9  # relative
_AIC_TOLERANCE = 1e-3  # absolute
_IMPORTANCE_TOLERANCE = 0.01  # absolute


class Design(NamedTuple):
    name: str
    correlation: float  # of neighbouring predictors
    coefficient_sd: float  # of every third predictor; the others have no effect
    capped_term_count: int  # of the search for the best model of each size


_DESIGNS = [
    Design(name="workload", correlation=0.5, coefficient_sd=0.25, capped_term_count=60),
    Design(name="correlated", correlation=0.9, coefficient_sd=0.25, capped_term_count=52),
    Design(name="noise", correlation=0.5, coefficient_sd=0.0, capped_term_count=45),
]


def simulate_design(design: Design, seed: int) -> pd.DataFrame:
    """Return the predictors of `design`, a linear response `y` and a logistic response `binary`."""
    rng = np.random.default_rng(seed)
    indices = np.arange(_PREDICTOR_COUNT)
    correlations = design.correlation ** abs(indices - indices[:, None])
    x = rng.standard_normal((_ROW_COUNT, _PREDICTOR_COUNT)) @ np.linalg.cholesky(correlations).T
    eta = x[:, ::3] @ rng.normal(0, design.coefficient_sd, _PREDICTOR_COUNT // 3)
    table = pd.DataFrame(x, columns=[f"x{index + 1}" for index in indices])
    return table.assign(y=eta + rng.standard_normal(_ROW_COUNT), binary=rng.binomial(1, 1 / (1 + np.exp(-eta))))


def _time_search(name: str, search: Callable[[], Any]) -> tuple[Row, Timing]:
    """Return the row for `search` and its warm timing, which is not repeated if the first call takes a second."""
    first_seconds = time_call(search, 1).seconds
    timing = time_call(search, 3 if first_seconds < 1 else 1)
    return Row(job=name, measured=format_warm_and_first(timing.seconds, first_seconds)), timing


def _create_peer_row(
    peer: str, peer_seconds: float, seconds: float, target_speedup: int, is_same_answer: bool, remark: str
) -> Row:
    speedup = peer_seconds / seconds
    measured = f"{speedup:.1f}x {peer} ({format_duration(peer_seconds)}{remark})"
    return create_speedup_row(measured, speedup, target_speedup, is_same_answer)


def _find_best_rss_by_size(table: pd.DataFrame, term_count: int) -> np.ndarray:
    """Return the smallest residual sum of squares for each size from 1 to `term_count`."""
    selection = jaxsel.dredge(build_formula("y", term_count), table, search="bound", keep=1, progress=False)
    loglik = selection.best_by_size()["loglik"].to_numpy()[1:]
    return _ROW_COUNT * np.exp(-2 * loglik / _ROW_COUNT - 1) / (2 * np.pi)


def _measure_best_by_size(design: Design, seed: int) -> Iterator[Row]:
    table = simulate_design(design, seed)

    def run_lmsubsets(term_count: int, timeout_seconds: float) -> Any:
        formula = build_formula("y", term_count)
        return run_r_script(table, _SCRIPT, package="lmSubsets", formula=formula, timeout=timeout_seconds)

    search = partial(_find_best_rss_by_size, table, _PREDICTOR_COUNT)
    row, (seconds, rss) = _time_search(f"bound-sizes-{design.name}", search)
    yield row
    timeout_seconds = max(_LMSUBSETS_MIN_TIMEOUT_SECONDS, _LMSUBSETS_TIMEOUT_RATIO * seconds)
    response = run_lmsubsets(_PREDICTOR_COUNT, timeout_seconds)
    if response is None:
        yield create_missing_peer_row("lmSubsets", _LMSUBSETS_TARGET_SPEEDUP)
        return
    expected_rss = response["rss"]
    remark = ""
    if not expected_rss:
        rss = _find_best_rss_by_size(table, _FALLBACK_TERM_COUNT)
        expected_rss = run_lmsubsets(_FALLBACK_TERM_COUNT, _FALLBACK_TIMEOUT_SECONDS)["rss"]
        remark = f", then stopped, so the ratio is higher; answers compared on {_FALLBACK_TERM_COUNT} terms"
    is_same_answer = np.allclose(rss, expected_rss, rtol=_RSS_TOLERANCE)
    yield _create_peer_row("lmSubsets", response["seconds"], seconds, _LMSUBSETS_TARGET_SPEEDUP, is_same_answer, remark)


def _prepare_best_by_size(design: Design, settings: Settings, stack: ExitStack) -> Timer:
    term_count = settings.choose_size(_PREDICTOR_COUNT, design.capped_term_count)
    table = simulate_design(design, settings.seed)
    return create_timer(partial(_find_best_rss_by_size, table, term_count), lambda rss: {"RSS": rss})


def _find_best_logistic_models(formula: str, table: pd.DataFrame) -> Any:
    return jaxsel.dredge(
        formula, table, search="bound", family="binomial", criterion="AIC", keep=_KEPT_MODEL_COUNT, progress=False
    )


def _measure_logistic(design: Design, seed: int) -> Iterator[Row]:
    from jaxsel.runtime.devices import count_cores  # not public, so another checkout may not have it

    table = simulate_design(design, seed)
    formula = build_formula("binary", _TERM_COUNT)
    search = partial(_find_best_logistic_models, formula, table)
    row, (seconds, selection) = _time_search(f"bound-logistic-{design.name}", search)
    yield row
    response = run_r_script(
        table, _SCRIPT, package="BranchGLM", formula=formula, keep=_KEPT_MODEL_COUNT, threads=count_cores()
    )
    if response is None:
        yield create_missing_peer_row("BranchGLM", _BRANCHGLM_TARGET_SPEEDUP)
        return
    is_same_answer = np.allclose(selection.table["AIC"], response["aic"], rtol=0, atol=_AIC_TOLERANCE)
    remark = f", {count_cores()} threads"
    yield _create_peer_row("BranchGLM", response["seconds"], seconds, _BRANCHGLM_TARGET_SPEEDUP, is_same_answer, remark)


def _prepare_logistic(design: Design, settings: Settings, stack: ExitStack) -> Timer:
    formula = build_formula("binary", settings.choose_size(_TERM_COUNT, capped=26))
    search = partial(_find_best_logistic_models, formula, simulate_design(design, settings.seed))
    return create_timer(search, lambda selection: {"AIC": selection.table["AIC"]})


def _compute_importance(table: pd.DataFrame, **options: Any) -> np.ndarray:
    """Return the importance of each term, in the formula's order, from a dredge with `options`."""
    selection = jaxsel.dredge(build_formula("y", _TERM_COUNT), table, criterion="AIC", progress=False, **options)
    return selection.importance()[table.columns[:_TERM_COUNT]].to_numpy()


def _sample_importance(table: pd.DataFrame, seed: int) -> np.ndarray:
    return _compute_importance(table, search="sample", keep=_KEPT_MODEL_COUNT, seed=seed)


def _measure_sampler(design: Design, seed: int) -> Iterator[Row]:
    """Compare both samplers with the enumeration of all models."""
    table = simulate_design(design, seed)
    exact_importance = _compute_importance(table, keep=1)
    row, (seconds, importance) = _time_search(f"sample-{design.name}", partial(_sample_importance, table, seed))
    error = float(np.abs(importance - exact_importance).max())
    is_accurate = error <= _IMPORTANCE_TOLERANCE
    yield row._replace(measured=f"{row.measured}, off by {error:.4f}", is_same_answer=is_accurate)
    response = run_r_script(
        table,
        _SCRIPT,
        package="BAS",
        formula=build_formula("y", _TERM_COUNT),
        exact=list(exact_importance),
        tolerance=_IMPORTANCE_TOLERANCE,
        seed=seed,
    )
    if response is None:
        yield create_missing_peer_row("BAS", _BAS_TARGET_SPEEDUP)
        return
    remark = f" for {response['iterations']:,} steps, off by {response['error']:.4f}"
    yield _create_peer_row("BAS", response["seconds"], seconds, _BAS_TARGET_SPEEDUP, is_accurate, remark)


def _prepare_sampler(design: Design, settings: Settings, stack: ExitStack) -> Timer:
    search = partial(_sample_importance, simulate_design(design, settings.seed), settings.seed)
    return create_timer(search, lambda importance: {"importance": importance})


_SEARCHES = [
    ("bound-sizes", _measure_best_by_size, _prepare_best_by_size),
    ("bound-logistic", _measure_logistic, _prepare_logistic),
    ("sample", _measure_sampler, _prepare_sampler),
]
BENCHMARKS = [
    Benchmark(
        name=f"{search_name}-{design.name}",
        run=partial(measure, design),
        cases={f"{search_name}-{design.name}": partial(prepare, design)},
    )
    for search_name, measure, prepare in _SEARCHES
    for design in _DESIGNS
]
