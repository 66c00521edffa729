"""Ridge, lasso and elastic-net fits: the penalty weights, the grid of strengths, and the path over it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxsel.analysis.shrinkage.linear_paths import compute_lasso_path, compute_ridge_path
from jaxsel.analysis.shrinkage.loss import CoefficientPath, Coefficients, TrainingLoss
from jaxsel.analysis.shrinkage.options import DEFAULT_L1_RATIOS, INVALID_START_MESSAGE, ShrinkOptions
from jaxsel.analysis.shrinkage.penalised_fit import PenalisedFit
from jaxsel.analysis.shrinkage.proximal_newton import compute_newton_path
from jaxsel.analysis.shrinkage.tuning import choose_strength
from jaxsel.errors import JaxselError
from jaxsel.fitting.replicates.predictors import scatter_coefficients
from jaxsel.solvers.fits import FitBatch

_MIN_COLUMN_SCALE = 1e-7  # below it, a standardised column is constant in a training set
_MIN_POSITIVE = 1e-100

_STRENGTH_COUNT = 100
_ENTRY_MARGIN = 1e-9  # relative; keeps every slope at exactly 0 at the first strength

# A design is wide if it has no more rows than penalised columns. The lasso's limits are glmnet's, and are relative to
# the strength at which the first slope enters. The ridge's are relative to the curvature of the loss.
_MIN_LASSO_STRENGTH = 1e-4
_MIN_WIDE_LASSO_STRENGTH = 1e-2
_MAX_RIDGE_STRENGTH = 1e3
_MIN_RIDGE_STRENGTH = 1e-6
_MIN_WIDE_RIDGE_STRENGTH = 1e-3


class PenaltyWeights(NamedTuple):
    """The penalty on the coefficients b is `strength * (sum(l1 |b|) + sum(l2 b²) / 2)`."""

    l1: Coefficients
    l2: Coefficients


def fit_elastic_net(loss: TrainingLoss, unpenalised_fit: FitBatch, options: ShrinkOptions) -> PenalisedFit:
    """Return the path of `loss` under the penalty in `options`, which starts at `unpenalised_fit`."""
    strength = "CV" if options.strength is None else options.strength
    l1_ratio = DEFAULT_L1_RATIOS[options.penalty] if options.l1_ratio is None else options.l1_ratio
    weights = _compute_penalty_weights(loss, options, l1_ratio)

    unpenalised_coef = scatter_coefficients(unpenalised_fit.estimates, loss.problem.column_count)[:, loss.columns]
    start = np.repeat(unpenalised_coef, loss.set_count, axis=0)
    strengths = _create_strength_grid(loss, start, weights)
    if not isinstance(strength, str):
        strengths = np.unique(np.r_[strengths, strength])[::-1]

    path = _compute_path(loss, start, weights, l1_ratio, strengths)
    if options.max_terms is not None:
        is_admissible = _has_at_most_terms(loss, path[:, 0], options.max_terms)
        strengths = strengths[is_admissible]
        path = path[is_admissible]

    deviance = loss.compute_deviance(path[:, 0], np.ones(len(loss.y), bool))
    choice = choose_strength(strength, loss, path, strengths, weights.l2[0], deviance)
    nonzero_count = (path[:, 0, loss.intercept_count :] != 0).sum(1)
    return PenalisedFit(
        problem=loss.problem,
        penalty=options.penalty,
        columns=loss.columns,
        is_penalised=loss.is_penalised,
        standardized_path=path[:, 0],
        measures=pd.DataFrame({"strength": strengths, "nonzero": nonzero_count, "deviance": deviance} | choice.scores),
        chosen_index=choice.strength_index,
    )


def _compute_penalty_weights(loss: TrainingLoss, options: ShrinkOptions, l1_ratio: float) -> PenaltyWeights:
    """Return the weights that put the strength on the scale of `MASS::lm.ridge` for the ridge, or else of glmnet."""
    is_ridge = options.penalty == "ridge"
    if options.standardize:
        column_scales = loss.compute_column_scales(is_centred=bool(loss.intercept_count) or not is_ridge)
        column_scales = np.where(column_scales > _MIN_COLUMN_SCALE, column_scales, 1)
    else:
        column_scales = np.tile(1 / loss.problem.scaling.scale[loss.columns], (loss.set_count, 1))
    penalty_factors = loss.is_penalised.astype(float)
    if not is_ridge:  # glmnet rescales its penalty factors to a mean of 1
        penalty_factors /= penalty_factors[loss.intercept_count :].mean()
    l1 = l1_ratio * penalty_factors * column_scales
    l2 = (1 - l1_ratio) * penalty_factors * column_scales**2
    if is_ridge:
        l2 /= loss.total_weights[0]
    elif loss.problem.is_linear:  # glmnet standardises the response too
        l2 /= _compute_response_scales(loss)[:, None]
    return PenaltyWeights(l1=l1, l2=l2)


def _compute_response_scales(loss: TrainingLoss) -> Float[np.ndarray, " sets"]:
    """Return the response's standard deviation in each set of `loss` or, without an intercept, its root mean square."""
    y = loss.y - loss.offset
    mean_square = loss.row_weights @ y**2
    if loss.intercept_count:
        mean_square -= (loss.row_weights @ y) ** 2
    return np.sqrt(np.maximum(mean_square, _MIN_POSITIVE))


def _create_strength_grid(
    loss: TrainingLoss, start: Coefficients, weights: PenaltyWeights
) -> Float[np.ndarray, " strengths"]:
    """Return decreasing strengths, from one whose fit is `start`, or nearly so, to one with almost no penalty."""
    evaluation = loss.evaluate(start)
    if not np.isfinite(evaluation.loss).all():
        raise JaxselError(INVALID_START_MESSAGE)
    is_penalised = (weights.l1 + weights.l2)[0] > 0
    is_wide = loss.problem.row_count <= is_penalised.sum()
    if weights.l1.any():
        entry_strengths = np.abs(evaluation.gradient[0, is_penalised]) / weights.l1[0, is_penalised]
        max_strength = max(entry_strengths.max(), _MIN_POSITIVE) * (1 + _ENTRY_MARGIN)
        min_ratio = _MIN_WIDE_LASSO_STRENGTH if is_wide else _MIN_LASSO_STRENGTH
        return max_strength * np.geomspace(1, min_ratio, _STRENGTH_COUNT)
    curvature = 1 if evaluation.row_curvature is None else evaluation.row_curvature[0].sum()
    unit_strength = curvature / weights.l2[0, is_penalised].mean()
    min_ratio = _MIN_WIDE_RIDGE_STRENGTH if is_wide else _MIN_RIDGE_STRENGTH
    return unit_strength * np.geomspace(_MAX_RIDGE_STRENGTH, min_ratio, _STRENGTH_COUNT)


def _compute_path(
    loss: TrainingLoss,
    start: Coefficients,
    weights: PenaltyWeights,
    l1_ratio: float,
    strengths: Float[np.ndarray, " strengths"],
) -> CoefficientPath:
    """Return the fit at each of `strengths`, by the fastest algorithm that applies to `loss` and `l1_ratio`."""
    if loss.problem.is_linear and l1_ratio == 0:
        return compute_ridge_path(loss, weights.l2, strengths)
    if loss.uses_grams and l1_ratio == 1:
        return compute_lasso_path(loss.grams, weights.l1, strengths)
    return compute_newton_path(loss, start, weights.l1, weights.l2, strengths)


def _has_at_most_terms(
    loss: TrainingLoss, coef: Float[np.ndarray, "strengths columns"], max_terms: int
) -> Bool[np.ndarray, " strengths"]:
    """Return which rows of `coef` have non-zero slopes in at most `max_terms` terms."""
    term_of_slope = loss.term_of_column[loss.intercept_count :]
    term_counts = [len(np.unique(term_of_slope[slopes != 0])) for slopes in coef[:, loss.intercept_count :]]
    return np.array(term_counts) <= max_terms
