"""Replicates whose response is at one bound in every row, such as those that lack a rare event.

No solver accepts them, but their intercept is infinite, so leaving them out would shorten an interval's tail.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from jaxsel.analysis.resampling.choices import Choice
from jaxsel.analysis.resampling.selectors import Selector, list_models, plan_listing
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.divergence import SATURATED_PREDICTOR
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.solvers.fits import FitBatch, ParameterEstimates, Status

_MAX_LISTED_MODELS = 2**16


def choose_for_constant_response(selector: Selector, y: Float[np.ndarray, " rows"]) -> Choice | None:
    """Return the limiting fit to a replicate's response `y`, or None unless an infinite intercept fits `y` exactly.

    All models of `selector` then have the same likelihood, so the one with the fewest terms is chosen.
    """
    if not len(y) or (y != y[0]).any():
        return None
    smallest_models = [
        _find_smallest_model(problem, source) for problem, source in zip(selector.problems, selector.list_sources())
    ]
    problem_index = int(np.argmin([len(terms) for terms in smallest_models]))
    problem = selector.problems[problem_index]
    with np.errstate(all="ignore"):
        intercept = problem.link.apply(y[0])
    if not (problem.design.coding.has_intercept and problem.link.saturates and np.isinf(intercept)):
        return None
    terms = smallest_models[problem_index]
    outcome = problem.outcome._replace(y=np.full_like(problem.outcome.y, y[0]))
    return Choice(
        problem_index=problem_index,
        problem=replace(problem, outcome=outcome),
        term_indices=terms[None],
        fits=_create_limiting_fit(problem, terms, float(np.sign(intercept))),
        weight=np.ones(1),
    )


def _find_smallest_model(problem: Problem, source: Constraints | ListedModels) -> Int[np.ndarray, " terms"]:
    """Return the terms of a model in `source` that has the fewest."""
    if isinstance(source, ListedModels):
        term_indices = source.term_indices
    elif source.min_terms <= source.is_fixed.sum():
        return np.flatnonzero(source.is_fixed)
    else:
        term_indices = list_models(plan_listing(problem, source), stop=_MAX_LISTED_MODELS)
    terms = term_indices[(term_indices >= 0).sum(1).argmin()]
    return terms[terms >= 0]


def _create_limiting_fit(problem: Problem, terms: Int[np.ndarray, " terms"], intercept_sign: float) -> FitBatch:
    """Return a fit of `terms` whose intercept is saturated with `intercept_sign`, and that determines nothing else."""
    columns = problem.get_columns(terms[None])
    identity = np.eye(columns.shape[1])[None]
    estimates = ParameterEstimates(
        columns=columns,
        coef=np.where(columns == 0, intercept_sign * SATURATED_PREDICTOR, 0),
        cov=np.zeros_like(identity),
        covariance_scale=np.ones(1),
        dispersion=problem.empty_fit.dispersion,
        null_projector=identity,
    )
    rank = (columns >= 0).sum(1)
    return FitBatch(
        model_indices=np.arange(1),
        loglik=np.zeros(1),
        df=rank,
        rank=rank,
        status=np.full(1, Status.SEPARATION),
        deviance=np.zeros(1),
        estimates=estimates,
    )
