"""Berk, Brown, Buja, Zhang and Zhao's PoSI constant, for intervals that cover whichever linear model is selected."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.analysis.resampling.selectors import Selector, list_models
from jaxsel.errors import JaxselError
from jaxsel.fitting.averaging.estimates import Estimate
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.intervals import build_interval_table
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.seeds import create_generator
from jaxsel.search.exhaustive.plan import Plan
from jaxsel.solvers.basis import orthonormalize
from jaxsel.solvers.fits import group_by_size

_DRAW_COUNT = 10_000
_MAX_SIMULATION_COST = 2**23  # models times the squared rank; beyond it the constant is bounded and not simulated
_RANK_TOLERANCE = 1e-11  # for columns of unit norm
_MODEL_BATCH_SIZE = 256
_DIRECTION_BATCH_SIZE = 64
_MIN_DIRECTION_NORM = 1e-300  # an aliased slope's direction is 0
_MIN_COSINE = 1e-9  # keeps the reciprocal of a draw's largest cosine finite
_BRACKET_FACTOR = 1.01  # of Scheffé's constant, which is an upper bound


class _JointSpan(NamedTuple):
    """The span of the weighted, standardised columns of several problems."""

    basis: Float[np.ndarray, "rows dimensions"]  # orthonormal
    coordinates: list[np.ndarray]  # of each problem's columns in that basis
    residual_df: int


def _compute_joint_span(problems: list[Problem]) -> _JointSpan:
    """Return the span of `problems`. Raises JaxselError unless they are linear models of the same data."""
    if not all(problem.is_linear for problem in problems):
        raise JaxselError("Simultaneous intervals need linear models without random terms. Use split() or bootstrap().")
    weights = problems[0].outcome.weights
    offset = problems[0].design.offset
    for problem in problems:
        if not (np.array_equal(problem.outcome.weights, weights) and np.array_equal(problem.design.offset, offset)):
            raise JaxselError("Simultaneous intervals need models with the same rows, weights and offset.")

    root_weights = np.sqrt(weights / weights.sum())[:, None]
    matrices = [
        problem.scaling.standardize(problem.design.x) * problem.scaling.is_usable * root_weights for problem in problems
    ]
    left_vectors, singular_values, _ = np.linalg.svd(np.hstack(matrices), full_matrices=False)
    basis = left_vectors[:, singular_values > _RANK_TOLERANCE]
    residual_df = problems[0].row_count - basis.shape[1]
    if residual_df < 1:
        raise JaxselError("Simultaneous intervals need more rows than columns, to estimate the variance. Use split().")
    return _JointSpan(basis=basis, coordinates=[basis.T @ matrix for matrix in matrices], residual_df=residual_df)


def compute_pooled_dispersion(problems: list[Problem]) -> tuple[float, int]:
    """Return the residual variance of the model with the columns of all `problems`, and its degrees of freedom."""
    span = _compute_joint_span(problems)
    outcome = problems[0].outcome
    y = (outcome.y - problems[0].design.offset) * np.sqrt(outcome.weights)
    residuals = y - span.basis @ (y @ span.basis)
    return float((residuals**2).sum()) / span.residual_df, span.residual_df


def compute_posi_width(selector: Selector, level: float, seed: int) -> float:
    """Return the half-width in standard errors at which all slopes of all models of `selector` are covered at `level`.

    It is simulated with `seed`. For too many models it is the lesser of Scheffé's and Bonferroni's bounds.
    """
    from scipy import optimize, special

    span = _compute_joint_span(selector.problems)
    has_intercept = all(problem.design.coding.has_intercept for problem in selector.problems)
    rank = span.basis.shape[1] - int(has_intercept)  # no slope depends on a shared intercept's direction
    if not rank:
        return np.nan
    scheffe_width = float(np.sqrt(rank * special.fdtri(rank, span.residual_df, level)))
    try:
        plans = selector.plan_listings()
    except JaxselError:  # the models are too many to count
        return scheffe_width
    model_count = sum(plan.model_count for plan in plans)
    if model_count * rank**2 > _MAX_SIMULATION_COST:
        bonferroni_width = -float(special.stdtrit(span.residual_df, (1 - level) / (2 * model_count * rank)))
        return min(scheffe_width, bonferroni_width)

    noise = _draw_noise_directions(span, has_intercept, seed)
    max_cosine = np.full(_DRAW_COUNT, _MIN_COSINE)
    for problem, plan, coordinates in zip(selector.problems, plans, span.coordinates):
        for directions in _iterate_slope_directions(problem, plan, coordinates):
            for start in range(0, len(directions), _DIRECTION_BATCH_SIZE):
                cosines = directions[start : start + _DIRECTION_BATCH_SIZE] @ noise
                max_cosine = np.maximum(max_cosine, np.abs(cosines).max(0))

    def compute_excess_coverage(width: float) -> float:
        # Only the noise's direction is simulated. Its squared length over `rank` times the variance estimate is F.
        return special.fdtr(rank, span.residual_df, (width / max_cosine) ** 2 / rank).mean() - level

    return optimize.brentq(compute_excess_coverage, 0, _BRACKET_FACTOR * scheffe_width)


def _draw_noise_directions(span: _JointSpan, has_intercept: bool, seed: int) -> Float[np.ndarray, "dimensions draws"]:
    """Draw uniform unit vectors in `span`, orthogonal to the intercept if all problems have one."""
    noise = create_generator(seed, "posi").standard_normal((span.basis.shape[1], _DRAW_COUNT))
    if has_intercept:
        intercept = span.coordinates[0][:, 0]
        noise -= np.outer(intercept, intercept @ noise)
    single_precision_noise = noise.astype(np.float32)
    return single_precision_noise / np.linalg.norm(single_precision_noise, axis=0)


def _iterate_slope_directions(
    problem: Problem, plan: Plan, coordinates: Float[np.ndarray, "dimensions columns"]
) -> Iterator[Float[np.ndarray, "_slopes _dimensions"]]:
    """Yield, for each slope of each model in `plan`, the unit vector whose product with the response gives its t."""
    dimension_count, column_count = coordinates.shape
    tolerances = np.full(column_count, _RANK_TOLERANCE)
    first_slope = int(problem.design.coding.has_intercept)
    for start in range(0, int(plan.model_count), _MODEL_BATCH_SIZE):
        term_indices = list_models(plan, start, start + _MODEL_BATCH_SIZE)
        for _, columns in group_by_size(problem.get_columns(term_indices)):
            factors = orthonormalize(coordinates, tolerances, columns)
            pseudo_inverses = factors.basis_transform @ factors.basis.mT
            directions = pseudo_inverses[:, first_slope:].reshape(-1, dimension_count)
            norms = np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), _MIN_DIRECTION_NORM)
            yield (directions / norms).astype(np.float32)


def tabulate_simultaneous_intervals(
    selector: Selector, model: FittedModel, coefficients: pd.DataFrame, level: float, seed: int
) -> pd.DataFrame:
    """Return the PoSI intervals at `level` for the slopes in `coefficients`, the table of a `model` of `selector`.

    The standard errors use the pooled dispersion. `attrs["width"]` is the half-width in those standard errors.
    """
    pooled_dispersion, _ = compute_pooled_dispersion(selector.problems)
    width = compute_posi_width(selector, level, seed)
    slopes = coefficients.iloc[int(model.problem.design.coding.has_intercept) :]
    se = slopes["se"].to_numpy() * np.sqrt(pooled_dispersion / model.dispersion)
    table = build_interval_table(Estimate(value=slopes["estimate"].to_numpy(), se=se), width, slopes.index)
    table.attrs["width"] = width
    return table
