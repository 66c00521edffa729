"""Convert estimates for the standardised columns to coefficients and linear predictors in the units of the data.

A quantity is a linear function of the coefficients, represented by a standardised row. Its *undetermined share* is the
fraction of that row's squared norm that lies in directions that the data do not determine.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxsel.fitting.averaging.moments import Moments
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import FitBatch

# A quantity with a larger undetermined share is not estimable.
MAX_UNDETERMINED_SHARE = 1e-12
# Models that cannot estimate a quantity are excluded from its average if they hold less than this share of its weight.
MAX_EXCLUDED_WEIGHT = 1e-3
# Multiplied by MAX_UNDETERMINED_SHARE, this is a weight at which a diverged estimate does not change an average.
_MIN_NULL_TRACE = 1e-6

_MAX_BLOCK_ENTRIES = 2**18  # of the standardised rows that are evaluated at a time
_MIN_BLOCK_ROWS = 64


class Estimate(NamedTuple):
    """The estimates of some quantities, and their standard errors."""

    value: np.ndarray
    se: np.ndarray

    def scale(self, factor: np.ndarray) -> "Estimate":
        """Return the estimate of the quantities multiplied by `factor`."""
        return Estimate(value=self.value * factor, se=self.se * np.abs(factor))


@dataclass(frozen=True)
class AveragedEstimates:
    """The estimates of one model, or of a weighted set of models. A quantity that is not estimable is NaN.

    Attributes:
        problem: The problem to which all the models belong.
        moments: The weighted moments of their standardised coefficients.
        importance: For each term, the total weight of the models that contain it.
    """

    problem: Problem
    moments: Moments
    importance: Float[np.ndarray, " terms"]

    @property
    def has_undetermined_directions(self) -> bool:
        """Whether some quantity may not be estimable in some model."""
        return self.moments.has_null_projector or not self.problem.scaling.is_usable.all()

    def compute_undetermined_share(self, rows: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, " rows"]:
        """Return the undetermined share of each of the standardised `rows`, averaged over the models by weight."""
        undetermined_norm = compute_unusable_squared_norm(self.problem, self.importance[None], rows)[0]
        if self.moments.has_null_projector:
            undetermined_norm += (rows @ self.moments.null_projector * rows).sum(1)
        return undetermined_norm / (rows**2).sum(1).clip(np.finfo(float).tiny)

    def needs_exclusion_pass(
        self, undetermined_share: Float[np.ndarray, " quantities"], present_weight: np.ndarray | float = 1.0
    ) -> Bool[np.ndarray, " quantities"]:
        """Return whether each quantity needs a pass over the models, to exclude those that cannot estimate it.

        It does if such models exist and may hold less than `MAX_EXCLUDED_WEIGHT`. `undetermined_share` is from
        `compute_undetermined_share`, and `present_weight` is the weight of the models that have the quantity.
        """
        if self.problem.capabilities.is_least_squares:
            tolerance = MAX_UNDETERMINED_SHARE
            max_model_share = 1
        else:
            # Estimates can diverge along directions that are not orthogonal, each of which adds up to 1 to a share.
            null_trace = np.trace(np.atleast_2d(self.moments.null_projector))
            tolerance = MAX_UNDETERMINED_SHARE * np.clip(null_trace, _MIN_NULL_TRACE, 1)
            max_model_share = len(self.moments.mean) + 1
        has_undetermined_model = undetermined_share > tolerance * present_weight
        return has_undetermined_model & (undetermined_share < MAX_EXCLUDED_WEIGHT * max_model_share)

    def compute_coefficients(self, is_conditional: bool = False) -> Estimate:
        """Return the average coefficient of every column.

        With `is_conditional`, a slope is averaged over the models that contain it. Otherwise the other models count
        as estimates of 0 without error.
        """
        scaling = self.problem.scaling
        marginals = self.moments.marginals
        undetermined_share = np.diagonal(self.moments.null_projector) if self.moments.has_null_projector else 0
        is_estimable = scaling.is_usable & (undetermined_share <= MAX_UNDETERMINED_SHARE * marginals.present_weight)
        if is_conditional:
            is_estimable &= marginals.present_weight > 0
            mean = marginals.mean
            variance = marginals.variance
        else:
            mean = marginals.present_weight * marginals.mean
            variance = marginals.present_weight * (marginals.variance + marginals.absent_weight * marginals.mean**2)

        standardized = Estimate(value=mean, se=np.sqrt(variance.clip(0)))
        coefficients = standardized.scale(np.where(is_estimable, 1 / scaling.scale, np.nan))
        for column in self.problem.design.coding.intercept_columns:
            intercept = self._evaluate_rows(scaling.get_origin(column)[None])
            coefficients.value[column] = intercept.value[0]
            coefficients.se[column] = intercept.se[0]
        return coefficients

    def compute_linear_predictor(self, x: Float[np.ndarray, "rows columns"]) -> Estimate:
        """Return the mean's linear predictor at the design rows `x`, without any offset."""
        scaling = self.problem.scaling
        rows_per_block = max(_MAX_BLOCK_ENTRIES // (x.shape[1] + 1), _MIN_BLOCK_ROWS)
        blocks = []
        for start in range(0, max(len(x), 1), rows_per_block):  # an empty `x` gives one empty block
            rows = scaling.standardize(x[start : start + rows_per_block])
            blocks.append(self._evaluate_rows(rows * scaling.is_mean_column))
        return Estimate(
            value=np.concatenate([block.value for block in blocks]),
            se=np.concatenate([block.se for block in blocks]),
        )

    def _evaluate_rows(self, rows: Float[np.ndarray, "rows columns"]) -> Estimate:
        """Return the linear predictor at the standardised `rows`."""
        scaling = self.problem.scaling
        is_estimable = self.compute_undetermined_share(rows) <= MAX_UNDETERMINED_SHARE
        coordinates = rows * scaling.is_usable
        if scaling.basis is not None:
            coordinates = np.linalg.solve(scaling.basis.T, coordinates.T).T
        value = coordinates @ self.moments.mean + scaling.response_shift
        variance = (coordinates @ self.moments.cov * coordinates).sum(1)
        return Estimate(value=value, se=np.sqrt(variance.clip(0))).scale(np.where(is_estimable, 1, np.nan))


def compute_unusable_squared_norm(
    problem: Problem, has_term: Shaped[np.ndarray, "models terms"], rows: Float[np.ndarray, "rows columns"]
) -> Float[np.ndarray, "models rows"]:
    """Return the squared norm of the standardised `rows` along each model's unusable columns, such as an empty cell's.

    `has_term` is a mask for single models, and holds the terms' weights for an average.
    """
    is_unusable = ~problem.scaling.is_usable
    has_term_or_intercept = np.c_[has_term, np.ones(len(has_term))]  # an intercept's term index is -1
    has_column = has_term_or_intercept[:, problem.design.coding.term_of_column[is_unusable]]
    return has_column @ (rows[:, is_unusable] ** 2).T


def compute_coefficient_rows(problem: Problem, fits: FitBatch) -> Float[np.ndarray, "models columns"]:
    """Return the coefficients of each model in `fits`, with NaN for a column that it lacks or cannot estimate."""
    scaling = problem.scaling
    columns = fits.estimates.columns
    standardized = fits.estimates.coef
    null_projector = fits.estimates.null_projector

    coefficients = standardized / scaling.scale[columns]
    if null_projector is None:
        undetermined_share = np.zeros_like(standardized)
    else:
        undetermined_share = null_projector.diagonal(axis1=1, axis2=2).copy()
    for intercept_column in problem.design.coding.intercept_columns:
        origin = scaling.get_origin(intercept_column)[columns] * (columns >= 0)
        is_intercept = columns == intercept_column
        coefficients[is_intercept] = (origin * standardized).sum(1) + scaling.response_shift
        if null_projector is not None:
            undetermined_norm = np.einsum("mi,mij,mj->m", origin, null_projector, origin)
            undetermined_share[is_intercept] = undetermined_norm / (origin**2).sum(1)

    coefficients = np.where(undetermined_share <= MAX_UNDETERMINED_SHARE, coefficients, np.nan)
    padded = np.full((len(columns), len(scaling.scale) + 1), np.nan)  # an empty slot indexes the last column
    np.put_along_axis(padded, columns, coefficients, axis=1)
    return padded[:, :-1]


def compute_standardizing_factors(problem: Problem, standardize: str) -> Float[np.ndarray, " columns"]:
    """Return the factors that convert slopes to MuMIn's standardised slopes, for `standardize` "sd" or "partial_sd".

    The partial standard deviation also has a factor that differs between models, which `AveragingOptions` applies.
    """
    is_used = problem.outcome.weights > 0
    x = problem.design.x[is_used]
    if standardize == "sd":
        return x.std(0, ddof=1) / problem.outcome.y[is_used].std(ddof=1)
    return x.std(0)
