"""Search the submodels of a global model."""

from __future__ import annotations

import os
import warnings
from concurrent.futures import Executor
from typing import Any

import numpy as np

from jaxsel.api.interop.statsmodels import read_global_model
from jaxsel.errors import JaxselError, JaxselWarning, check_choice, check_count, check_number, warn_of_failures
from jaxsel.fitting.problem import Problem, build_problem
from jaxsel.fitting.quadrature_fallback import run_with_quadrature_fallback
from jaxsel.fitting.specification import Specification
from jaxsel.results.exhaustive_selection import ExhaustiveSelection
from jaxsel.results.extras import ExtraColumns, compute_extra_columns, read_extras
from jaxsel.results.selection import MAX_TABLE_ROWS, Selection
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.candidates.constraints import Names, Relation, read_constraints
from jaxsel.search.criteria import is_quasi, read_criterion
from jaxsel.search.exhaustive.checkpoint import QuadratureCheckpoint
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.outcome import (
    BoundOutcome,
    SampleOutcome,
    SearchOutcome,
    run_branch_and_bound,
    run_exhaustive_search,
    run_sampling_search,
)
from jaxsel.search.prior import Prior, read_prior


def dredge(
    formula: Any,
    data: Any = None,
    *,
    family: Any = "gaussian",
    link: str | None = None,
    weights: Any = None,
    dispersion: float | None = None,
    zero_inflation: str | None = None,
    quadrature_points: int | None = None,
    criterion: Any = "AICc",
    fixed: Names | None = None,
    min_terms: int = 0,
    max_terms: int | None = None,
    max_correlation: float | None = None,
    requires: Relation | None = None,
    excludes: Relation | None = None,
    extra: Any = None,
    keep: int = 10_000,
    search: str = "exhaustive",
    prior: Prior = "uniform",
    time_limit: float | None = None,
    mc_error: float = 0.003,
    seed: int = 0,
    max_hours: float = 2,
    progress: bool | None = None,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Selection:
    """Fit and rank every admissible submodel of a global model.

    Args:
        formula: The global model in R's syntax, such as `"y ~ (a + b)^2 + log(c)"`, or a statsmodels fit.
        data: A pandas, polars or Arrow table, a dict of arrays, or a file's path.
        family: The response's distribution.
        link: The link function; by default the family's, as in R.
        weights: Prior weights: a column's name, or one number for each row.
        dispersion: The c-hat of a quasi-likelihood analysis; by default the global model's.
        zero_inflation: The terms of the probability of an extra zero, such as `"~ 1"` or `"~ x + z"`.
        quadrature_points: For a GLMM with one scalar random term, the nodes of adaptive Gauss-Hermite quadrature. 1 is
            the Laplace approximation. By default that is used, unless it has no maximum for some model: then 25.
        criterion: A name such as `"AICc"`, `"BIC"`, `"QAICc"` or `"Cp"`, a `CV`, or a function of `(loglik, df, n)`.
        fixed: Terms that every model has.
        min_terms: The fewest terms in a model. Fixed terms count; the intercept and offsets do not.
        max_terms: The most terms in a model.
        max_correlation: No model holds two numeric main effects that are more correlated than this.
        requires: Terms that need others, such as `{"I(x^2)": "x"}`.
        excludes: Groups of terms of which a model holds at most one, such as `[("a", "b")]`.
        extra: More columns for the table: criteria, or functions of a `Model`, as a list or a dict by name.
        keep: The number of best models in the table. Weights and averages cover all models regardless, unless
            the search is `"bound"`.
        search: `"exhaustive"` fits every model. `"bound"` proves which `keep` models are the best, and its weights
            cover those only. `"sample"` estimates the weights of all models by Markov chains.
        prior: Over models: `"uniform"`; `"size"`, which makes each number of terms equally likely; each term's
            probability; or the weight of each number of terms, as a list or a function.
        time_limit: Seconds after which `"bound"` or `"sample"` stops with what it has, and says how good that is.
        mc_error: `"sample"` runs until no term's importance has a larger Monte Carlo standard error.
        seed: Of the random numbers of `"sample"`.
        max_hours: A search that is estimated to take longer is refused or, if it is not exhaustive, stopped.
        progress: Whether to show a progress bar. By default long work shows one in a terminal or a notebook.
        executor: Runs the work elsewhere: any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`.
        checkpoint: A file that keeps the progress. The same call resumes from it, or returns its finished result.
    """
    check_count("keep", keep, 1, MAX_TABLE_ROWS)
    check_choice("search", search, ["exhaustive", "bound", "sample"])
    check_number("mc_error", mc_error, 1e-5, 0.5)
    check_count("seed", seed, 0)
    time_limit_seconds = _read_time_limit(time_limit, search)
    if search != "exhaustive" and (executor is not None or checkpoint is not None):
        raise JaxselError(
            f"`executor` and `checkpoint` are for the exhaustive search. Each step of search={search!r} depends on "
            "the last, so it runs in this process; `time_limit` stops it early."
        )
    check_number("max_hours", max_hours, 0, np.inf)
    specification = Specification(
        family=family,
        link=link,
        weights=weights,
        dispersion=dispersion,
        zero_inflation=zero_inflation,
        quadrature_points=quadrature_points,
    )
    problem = build_problem(*read_global_model(formula, data, specification), is_quasi(criterion))
    constraints = read_constraints(problem.design, fixed, min_terms, max_terms, max_correlation, requires, excludes)
    if search == "exhaustive":
        problem = problem.for_exhaustive_search(constraints.is_reachable & ~constraints.is_fixed)
    resources = Resources(progress=progress, executor=executor, checkpoint=checkpoint)

    def run_search(problem: Problem) -> tuple[SearchOutcome, ExtraColumns]:
        extras = read_extras(extra, problem)
        ranking_criterion = read_criterion(criterion, problem)
        arguments: dict[str, Any] = {
            "problem": problem,
            "criterion": ranking_criterion,
            "source": constraints,
            "max_hours": max_hours,
            "resources": resources,
            "log_prior": read_prior(prior, constraints, ranking_criterion),
        }
        outcome: SearchOutcome
        if search == "bound":
            from jaxsel.search.bound.search import BranchAndBoundSearch

            outcome = run_branch_and_bound(BranchAndBoundSearch(**arguments, time_limit=time_limit_seconds), keep)
        elif search == "sample":
            from jaxsel.search.sample.search import SamplingSearch

            sampler = SamplingSearch(**arguments, time_limit=time_limit_seconds, mc_error=mc_error, seed=seed)
            outcome = run_sampling_search(sampler, keep)
        else:
            outcome = run_exhaustive_search(Search(**arguments), keep)
        return outcome, compute_extra_columns(extras, outcome.search, outcome.ranked.ranking.term_indices)

    try:
        outcome, extra_columns = run_with_quadrature_fallback(run_search, problem)
    except QuadratureCheckpoint:
        outcome, extra_columns = run_search(problem.with_quadrature())
    outcome = outcome.with_failed_weight_reason()

    selection: Selection
    if isinstance(outcome, BoundOutcome):
        from jaxsel.results.bounded import Bounded, warn_of_timeout

        selection = Bounded(outcome, extra_columns)
        warn_of_timeout(outcome.full_search, outcome.proof)
    elif isinstance(outcome, SampleOutcome):
        from jaxsel.results.sampled import Sampled

        selection = Sampled(outcome, extra_columns)
        for message in selection._list_warnings():
            warnings.warn(message, JaxselWarning, stacklevel=2)
    else:
        selection = ExhaustiveSelection(outcome, extra_columns)
    warn_of_failures(outcome.failed_count, outcome.fit_count)
    return selection


def _read_time_limit(time_limit: float | None, search: str) -> float:
    """Return `time_limit` in seconds, or infinity for None, if `search` accepts one."""
    if time_limit is None:
        return np.inf
    check_number("time_limit", time_limit, 0, np.inf)
    if search == "exhaustive":
        raise JaxselError("`time_limit` is for search='bound' and 'sample'. An exhaustive search has `max_hours`.")
    return float(time_limit)
