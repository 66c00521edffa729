"""Bound the weight that models which could not be fitted might have had.

No model is likelier than a model that contains it, so each failed model is scored with the least log-likelihood among
its fitted supermodels.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import to_indices
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.comparability import check_nested
from jaxsel.fitting.problem import Problem
from jaxsel.search.criteria import Criterion
from jaxsel.search.prior import compute_prior_penalty
from jaxsel.solvers.failures import MAX_RECORDED_FAILURES
from jaxsel.solvers.fits import FitStatistics, Status, collect_statistics, pad_slots

MAX_FAILED_WEIGHT = 1e-3  # share of the total weight
_MAX_SUPERMODELS = 4096  # with one more term; beyond it the global model bounds all


def bound_failed_log_weight(problem: Problem, criterion: Criterion, log_prior: np.ndarray | None) -> float:
    """Return an upper bound on the log of the total of `exp(-score / 2)` over `problem.failures`."""
    if not len(problem.failures):
        return -np.inf
    if len(problem.failures) >= MAX_RECORDED_FAILURES:
        return np.inf
    column_masks = problem.failures.masks
    term_columns = problem.design.coding.term_of_column == np.arange(problem.term_count)[:, None]
    loglik_bounds = _bound_logliks(problem, column_masks, term_columns)
    term_counts = (column_masks @ term_columns.T).sum(1)
    score = _score_loglik_bounds(problem, criterion, loglik_bounds, problem.failures.df)
    score += compute_prior_penalty(log_prior, problem.term_count)[term_counts]
    return float(np.logaddexp.reduce(-score / 2))


def bound_listed_log_weight(models: Collection[FittedModel], criteria: Sequence[Criterion]) -> float:
    """Return the bound of `bound_failed_log_weight` for those of `models` that failed, each under its `criteria`.

    A failed model's supermodels are the other `models` that contain it.
    """
    log_weight = -np.inf
    for model, criterion in zip(models, criteria):
        if model.fits.status[0] == Status.FAILED:
            logliks = [other.fits.loglik[0] for other in models if _is_nested(model, other)]
            bound = np.fmin.reduce(np.array(logliks), initial=np.nan, keepdims=True)
            score = _score_loglik_bounds(model.problem, criterion, bound, model.fits.df)
            log_weight = np.logaddexp(log_weight, -score[0] / 2)
    return float(log_weight)


def _is_nested(smaller: FittedModel, larger: FittedModel) -> bool:
    try:
        check_nested(smaller, larger)
    except JaxselError:
        return False
    return True


@np.errstate(all="ignore")
def _score_loglik_bounds(
    problem: Problem, criterion: Criterion, loglik: Float[np.ndarray, " models"], df: Int[np.ndarray, " models"]
) -> Float[np.ndarray, " models"]:
    """Return the least score of models with at most this `loglik`. It is minus infinity where `loglik` is NaN."""
    unused = np.zeros(len(df))
    bounds = FitStatistics(
        loglik=loglik, df=df, rank=df, status=np.full(len(df), Status.OK), deviance=unused, dispersion=unused
    )
    return np.where(np.isnan(loglik), -np.inf, criterion.score(problem, bounds))


def describe_failed_weight(failed_log_weight: float, fitted_log_weight: float) -> str | None:
    """Return why weights are unreliable, or None if `failed_log_weight` is negligible beside `fitted_log_weight`."""
    failed_share = np.exp(-np.logaddexp(0, fitted_log_weight - failed_log_weight))
    if not failed_share > MAX_FAILED_WEIGHT:
        return None
    return (
        f"Models that could not be fitted may hold up to {failed_share:.1%} of the weight, so importance and averages "
        "are not available. Leave those models out of the candidates, simplify the random terms, or use another link."
    )


def check_failed_weight(
    problem: Problem, criterion: Criterion, log_prior: np.ndarray | None, log_weight: float
) -> None:
    """Raise an error if `problem.failures` could matter beside fitted models with this total `log_weight`."""
    failed_log_weight = bound_failed_log_weight(problem, criterion, log_prior)
    if reason := describe_failed_weight(failed_log_weight, log_weight):
        raise JaxselError(reason)


def _bound_logliks(
    problem: Problem, column_masks: Bool[np.ndarray, "models columns"], term_columns: Bool[np.ndarray, "terms columns"]
) -> Float[np.ndarray, " models"]:
    """Return the least supermodel log-likelihood of each of `column_masks`, or NaN if no supermodel can be fitted."""
    model_count, column_count = column_masks.shape
    added_columns = np.ones((1, column_count), bool)  # gives the global model
    if model_count * len(term_columns) <= _MAX_SUPERMODELS:
        added_columns = np.vstack([added_columns, term_columns])
    supermodels = (column_masks[:, None] | added_columns).reshape(-1, column_count) & problem.scaling.is_usable
    distinct_supermodels, distinct_indices = np.unique(supermodels, axis=0, return_inverse=True)
    # `problem.fit_columns` would add a failed supermodel, which may not be a candidate, to `problem.failures`.
    batches = problem.solver.fit(pad_slots(to_indices(distinct_supermodels), 0), False)
    loglik = collect_statistics(batches).loglik
    return np.fmin.reduce(loglik[distinct_indices].reshape(model_count, -1), axis=1)
