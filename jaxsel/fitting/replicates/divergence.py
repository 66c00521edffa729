"""Distinguish infinite estimates, and their signs, from undetermined ones.

A solver reports one null space for both. Its aliased directions change no fitted row. Its other directions change
only rows whose mean has reached a bound, or whose secondary predictor has saturated, as when an inflation probability
is 0 or 1. Of those, the fit is taken to diverge along the one with the greatest margin, which does not depend on the
solver's iterates.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.fitting.averaging.estimates import MAX_EXCLUDED_WEIGHT, MAX_UNDETERMINED_SHARE, compute_coefficient_rows
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import FitBatch, Status

SATURATED_PREDICTOR = 1e3  # stands for infinity: every saturating link's mean equals its limit there in float64
_MIN_DIVERGED_PREDICTOR = 10.0  # absolute value of a secondary predictor
_MAX_SATURATED_RESIDUAL = 1e-4
_RANK_TOLERANCE = 1e-9  # singular value, relative to the largest
_MIN_COSINE = 1e-6  # between a row and a direction that changes its predictor
_MIN_MARGIN = 1e-9  # in standardised units
_MAX_NNLS_ITERATIONS_PER_ROW = 100


class Divergence(NamedTuple):
    """One model's null space in the standardised columns, split into its two parts."""

    direction: Float[np.ndarray, " columns"]  # of unit length in each predictor that diverges, and otherwise 0
    aliased_basis: Float[np.ndarray, "columns aliased"]

    def get_signs(self, rows: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, " rows"]:
        """Return 1 or -1 where `rows @ coef` is infinite, NaN where it is aliased, and 0 elsewhere."""
        squared_norm = (rows**2).sum(1)
        rate = rows @ self.direction
        signs = np.where(rate**2 > _MIN_COSINE**2 * squared_norm, np.sign(rate), 0)
        is_aliased = ((rows @ self.aliased_basis) ** 2).sum(1) > MAX_UNDETERMINED_SHARE * squared_norm
        return np.where(is_aliased, np.nan, signs)


def find_divergences(problem: Problem, fits: FitBatch) -> dict[int, Divergence]:
    """Return the divergence of each model in `fits` that may have infinite estimates, by its index."""
    null_projector = fits.estimates.null_projector
    if null_projector is None:
        return {}
    may_diverge = fits.status == Status.SEPARATION
    if problem.has_secondary_predictors:
        may_diverge |= (fits.status == Status.BOUNDARY) & null_projector.any((1, 2))
    return {index: _find_divergence(problem, fits, index) for index in np.flatnonzero(may_diverge).tolist()}


def _find_divergence(problem: Problem, fits: FitBatch, index: int) -> Divergence:
    """Return the divergence of the model at `index` of `fits`, found separately in each linear predictor."""
    estimates = fits.estimates
    assert estimates.null_projector is not None
    scaling = problem.scaling
    is_filled = estimates.columns[index] >= 0
    columns = estimates.columns[index, is_filled]
    coef = estimates.coef[index, is_filled]
    null_projector = estimates.null_projector[index][np.ix_(is_filled, is_filled)]
    x = scaling.standardize(problem.design.x[problem.outcome.weights > 0])[:, columns]

    column_count = len(scaling.scale)
    direction = np.zeros(column_count)
    aliased_bases = [np.zeros((column_count, 0))]
    for predictor_index in range(len(problem.family.predictors)):
        is_in_predictor = problem.design.coding.predictor_of_column[columns] == predictor_index
        if not is_in_predictor.any():
            continue
        rows = x * is_in_predictor
        is_undetermined = (rows @ null_projector * rows).sum(1) > MAX_UNDETERMINED_SHARE * (rows**2).sum(1)
        has_diverged, signs = _find_diverged_rows(problem, predictor_index, rows @ coef, is_undetermined)

        rows = rows[:, is_in_predictor]
        embedding = np.eye(column_count)[:, columns[is_in_predictor]]
        free_basis = _compute_null_space(rows[~has_diverged])
        margins = (rows * signs[:, None])[has_diverged] @ free_basis
        direction += embedding @ free_basis @ _maximize_margin(margins)
        aliased_bases.append(embedding @ _compute_null_space(rows))
    return Divergence(direction=direction, aliased_basis=np.hstack(aliased_bases))


def _find_diverged_rows(
    problem: Problem,
    predictor_index: int,
    predictor: Float[np.ndarray, " rows"],
    is_undetermined: Bool[np.ndarray, " rows"],
) -> tuple[Bool[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Return the rows where `predictor`, which has no offset, `is_undetermined` because it diverges, and its signs."""
    if predictor_index > 0:
        return is_undetermined & (np.abs(predictor) > _MIN_DIVERGED_PREDICTOR), np.sign(predictor)
    is_used = problem.outcome.weights > 0
    y = problem.outcome.y[is_used]
    signs = np.where(y == problem.family.mean_bounds[1], 1.0, -1.0)
    if not problem.has_secondary_predictors:
        return is_undetermined, signs
    # A saturated secondary predictor, such as certain inflation, leaves the mean undetermined but not at its bound.
    with np.errstate(all="ignore"):
        mean = problem.link.inverse(predictor + problem.design.offset[is_used])
    return is_undetermined & (np.abs(mean - y) < _MAX_SATURATED_RESIDUAL), signs


def _compute_null_space(rows: Float[np.ndarray, "rows size"]) -> Float[np.ndarray, "size nullity"]:
    from scipy.linalg import null_space

    padded = np.vstack([rows, np.zeros(rows.shape[1])])  # `rows` may be empty
    return null_space(np.linalg.qr(padded, mode="r"), _RANK_TOLERANCE)


def _maximize_margin(rows: Float[np.ndarray, "rows size"]) -> Float[np.ndarray, " size"]:
    """Return the unit vector `u` that maximises `min(rows @ u)`, or 0 if that margin is not positive.

    It points to the point of the rows' convex hull that is nearest to the origin.
    """
    from scipy.optimize import nnls

    if not rows.size:
        return np.zeros(rows.shape[1])
    system = np.vstack([rows.T, np.ones(len(rows))])
    hull_weights, _ = nnls(system, np.eye(len(system))[-1], maxiter=_MAX_NNLS_ITERATIONS_PER_ROW * len(rows))
    nearest_point = hull_weights @ rows / hull_weights.sum()
    margin = np.linalg.norm(nearest_point)
    return nearest_point / margin if margin > _MIN_MARGIN else np.zeros_like(nearest_point)


def compute_limit_coefficients(
    problem: Problem, fits: FitBatch, divergences: dict[int, Divergence]
) -> Float[np.ndarray, "models columns"]:
    """Return the coefficients of `fits`, with a signed infinity in place of NaN where `divergences` give one."""
    coefficients = compute_coefficient_rows(problem, fits)
    if not divergences:
        return coefficients
    functionals = np.eye(coefficients.shape[1])
    for column in problem.design.coding.intercept_columns:
        functionals[column] = problem.scaling.get_origin(column)
    for index, divergence in divergences.items():
        is_in_model = np.isin(np.arange(len(functionals)), fits.estimates.columns[index])
        signs = divergence.get_signs(functionals * is_in_model)
        is_infinite = (np.abs(signs) == 1) & np.isnan(coefficients[index])
        coefficients[index, is_infinite] = signs[is_infinite] * np.inf
    return coefficients


class ReplicateAverages:
    """Accumulates each replicate's weighted average over models whose values may be infinite or NaN."""

    def __init__(self, replicate_count: int, quantity_count: int) -> None:
        self._finite_sum = np.zeros((replicate_count, quantity_count))
        self._non_finite_weights: Float[np.ndarray, "3 replicates quantities"] | None = None  # of NaN, +inf and -inf

    def add(
        self,
        replicate_indices: Int[np.ndarray, " models"],
        weight: Float[np.ndarray, " models"],
        values: Float[np.ndarray, "models quantities"],
    ) -> None:
        """Add the `values` of models that have this `weight` in the replicates at `replicate_indices`."""
        is_finite = np.isfinite(values)
        if not is_finite.all():
            if self._non_finite_weights is None:
                self._non_finite_weights = np.zeros((3, *self._finite_sum.shape))
            masks = np.isnan(values), np.isposinf(values), np.isneginf(values)
            for total, mask in zip(self._non_finite_weights, masks):
                np.add.at(total, replicate_indices, weight[:, None] * mask)
            values = np.where(is_finite, values, 0)
        np.add.at(self._finite_sum, replicate_indices, weight[:, None] * values)

    def compute(self) -> Float[np.ndarray, "replicates quantities"]:
        """Return the averages. Where models diverge both ways, the sign with more weight decides."""
        if self._non_finite_weights is None:
            return self._finite_sum
        undetermined, positive, negative = self._non_finite_weights
        non_finite = undetermined + positive + negative
        is_infinite = (undetermined < MAX_EXCLUDED_WEIGHT) & (positive != negative)
        averages = np.where(is_infinite, np.copysign(np.inf, positive - negative), np.nan)
        return np.divide(self._finite_sum, 1 - non_finite, out=averages, where=non_finite < MAX_EXCLUDED_WEIGHT)
