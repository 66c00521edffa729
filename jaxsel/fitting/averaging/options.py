"""Transformations of each model's estimates before they are averaged."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxsel.design.coding import Coding
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import ParameterEstimates

_MIN_STANDARD_ERROR = np.finfo(float).tiny ** 0.5  # so that a product of two does not underflow


class AveragingOptions(NamedTuple):
    """How models enter an average.

    Attributes:
        adjusted_level: If set, each model's standard errors are inflated until its normal intervals at this
            confidence level equal its t intervals.
        partial_sd: Whether each slope is divided by the square root of its variance inflation factor, as
            standardising by the partial standard deviation requires.
        is_exact: Whether models of negligible weight are included too.
    """

    adjusted_level: float | None = None
    partial_sd: bool = False
    is_exact: bool = False

    def compute_variance_inflation(self, residual_df: Real[np.ndarray, " models"]) -> Float[np.ndarray, " models"]:
        """Return the factor (t quantile / normal quantile)² on the covariance of models with `residual_df`."""
        if self.adjusted_level is None:
            return np.ones(len(residual_df))
        from scipy.special import ndtri, stdtrit

        probability = (1 + self.adjusted_level) / 2
        distinct_df, distinct_index = np.unique(np.maximum(residual_df, 1), return_inverse=True)
        quantile_ratios = stdtrit(distinct_df, probability) / ndtri(probability)
        return quantile_ratios[distinct_index] ** 2

    def apply(
        self, problem: Problem, estimates: ParameterEstimates, rank: Real[np.ndarray, " models"]
    ) -> ParameterEstimates:
        """Return `estimates` transformed by these options. They belong to models of `problem` with `rank`."""
        if self.partial_sd:
            estimates = _divide_by_root_vif(estimates, problem.design.coding)
        if self.adjusted_level is not None:
            inflation = self.compute_variance_inflation(problem.row_count - rank)
            estimates = estimates._replace(covariance_scale=estimates.covariance_scale * inflation)
        return estimates


def _divide_by_root_vif(estimates: ParameterEstimates, coding: Coding) -> ParameterEstimates:
    """Return `estimates` with each slope divided by the square root of its variance inflation factor (VIF).

    The VIFs are the diagonal of the inverse correlation matrix of the slopes of one linear predictor.
    """
    predictor_of_slot = coding.predictor_of_column[estimates.columns]
    is_slope = ~np.isin(estimates.columns, coding.intercept_columns)
    is_slope_pair = is_slope[:, None] & is_slope[:, :, None]
    has_same_predictor = predictor_of_slot[:, None] == predictor_of_slot[:, :, None]
    slope_covariance = np.nan_to_num(estimates.compute_unscaled_covariance()) * (is_slope_pair & has_same_predictor)

    se = np.sqrt(slope_covariance.diagonal(axis1=1, axis2=2)).clip(_MIN_STANDARD_ERROR)
    correlation = slope_covariance / se[:, None] / se[:, :, None]
    vif = np.linalg.pinv(correlation, hermitian=True).diagonal(axis1=1, axis2=2)
    factor = np.maximum(vif, 1) ** -0.5
    transform = np.eye(factor.shape[1]) if estimates.basis_transform is None else estimates.basis_transform
    return estimates._replace(coef=estimates.coef * factor, basis_transform=factor[:, :, None] * transform)
