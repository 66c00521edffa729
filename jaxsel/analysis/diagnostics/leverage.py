"""The diagonal of the hat matrix, and each row's effect on the coefficients."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.fitted import FittedModel
from jaxsel.solvers.random_effects.leverage import compute_mixed_leverage

_MAX_LEVERAGE = 1 - 1e-9  # above it, the model fits the row exactly
_RANK_TOLERANCE = 1e-13  # on an eigenvalue of the information, relative to the largest


class Leverage(NamedTuple):
    """A model's hat values, and what one-step influence measures need.

    Attributes:
        values: Each row's leverage, summed over the linear predictors.
        sensitivities: For each predictor, the change in the standardised coefficients per unit of a row's score on it.
    """

    values: Float[np.ndarray, " rows"]
    sensitivities: list[Float[np.ndarray, "rows size"]]

    @property
    def one_minus_leverage(self) -> Float[np.ndarray, " rows"]:
        """One minus the leverage, or NaN for a row that the model fits whatever its response."""
        return np.where(self.values < _MAX_LEVERAGE, 1 - self.values, np.nan)


@np.errstate(all="ignore")
def compute_leverage(model: FittedModel) -> Leverage:
    """Return the leverage of each row of `model`: its information on a predictor times that predictor's variance."""
    problem = model.problem
    estimates = model.fits.estimates
    information = model.information
    transform = np.eye(len(model.columns)) if estimates.basis_transform is None else estimates.basis_transform[0]
    covariance = estimates.cov[0] * estimates.covariance_scale[0]  # in the coordinates of `transform`

    x = problem.scaling.standardize(problem.design.x)[:, model.columns]
    predictor_of_column = problem.design.coding.predictor_of_column[model.columns]
    predictor_designs = [x * (predictor_of_column == index) @ transform for index in range(len(information))]

    predictor_variances = []
    for design, row_information in zip(predictor_designs, information):
        predictor_covariance = covariance
        if problem.family.loss_properties.uses_observed_information:
            # The model's covariance allows for the other parameters, so its leverages would not sum to the rank.
            predictor_covariance = _invert_information(design.T * row_information @ design)
        predictor_variances.append((design @ predictor_covariance * design).sum(1))

    if problem.design.random:
        assert estimates.factor_entries is not None
        is_used = problem.outcome.weights > 0
        mean_design = predictor_designs[0]
        predictor_variances[0][is_used], mean_design[is_used] = compute_mixed_leverage(
            problem.structure, estimates.factor_entries.T, mean_design[is_used], information[0, is_used]
        )
        if not problem.has_secondary_predictors:  # as in lme4, the variance components are held fixed
            covariance = _invert_information(mean_design.T * information[0] @ x @ transform)

    return Leverage(
        values=(information * predictor_variances).sum(0),
        sensitivities=[design @ covariance @ transform.T for design in predictor_designs],
    )


def _invert_information(information: Float[np.ndarray, "size size"]) -> Float[np.ndarray, "size size"]:
    return np.linalg.pinv(information, _RANK_TOLERANCE, hermitian=True)
