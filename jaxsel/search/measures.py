"""Measures of fit that are not on the likelihood's scale. Each serves as a criterion and as a table's extra column."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.search.cross_validation.leave_one_out import iterate_deleted_residuals
from jaxsel.solvers.fits import FitBatch, FitStatistics, ParameterEstimates, Status

ModelValues = Float[np.ndarray, " models"]


class Requirement(NamedTuple):
    """A condition on the problems for which a measure is defined, with the `reason` to give where it fails."""

    is_met: Callable[[Problem], bool]
    reason: str

    def check(self, name: str, problem: Problem) -> None:
        """Raise JaxselError unless `problem` meets this requirement of the measure `name`."""
        if not self.is_met(problem):
            raise JaxselError(f"{name} is not defined for these models: {self.reason}.")


class Measure(NamedTuple):
    """A measure of fit.

    Attributes:
        compute: Returns its value for each of a problem's fits.
        larger_is_better: Its direction as a criterion.
        requirement: None if it is defined for every problem.
        needs_only_statistics: Whether `compute` accepts `FitStatistics`, which have no estimates.
    """

    compute: Callable[[Problem, Any], np.ndarray]
    larger_is_better: bool
    requirement: Requirement | None = None
    needs_only_statistics: bool = True


def _get_deviance(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    return fits.deviance


def _compute_mean_deviance(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    """Return the deviance of `fits` for each residual degree of freedom, or NaN where there is none."""
    residual_df = problem.row_count - fits.rank
    return fits.deviance / np.where(residual_df > 0, residual_df, np.nan)


def _compute_r2(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    return 1 - fits.deviance / problem.empty_fit.deviance


def _compute_adjusted_r2(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    return 1 - _compute_mean_deviance(problem, fits) / _compute_mean_deviance(problem, problem.empty_fit)


def _compute_sigma(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    return np.sqrt(fits.dispersion if problem.design.random else _compute_mean_deviance(problem, fits))


def _compute_mallows_cp(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    dispersion = problem.dispersion or (problem.pearson_dispersion if problem.profiles_dispersion else 1)
    if not dispersion > 0:
        raise JaxselError("Cp needs the global model's residual variance, but that model leaves no residuals.")
    return fits.deviance / dispersion + 2 * fits.rank - problem.row_count


def _compute_press(problem: Problem, fits: FitBatch) -> ModelValues:
    """Return the weighted sum of the squared leave-one-out residuals of each of `fits`."""
    press = np.zeros(len(fits.model_indices))
    for models, rows, residuals in iterate_deleted_residuals(problem, fits, slice(None)):
        press[models] += residuals**2 @ problem.outcome.weights[rows]
    return press


def _compute_predicted_r2(problem: Problem, fits: FitBatch) -> ModelValues:
    return 1 - _compute_press(problem, fits) / problem.empty_fit.deviance


def _compute_mcfadden_r2(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    return 1 - fits.loglik / problem.empty_fit.loglik


def _compute_nagelkerke_r2(problem: Problem, fits: FitBatch | FitStatistics) -> ModelValues:
    empty_loglik = problem.empty_fit.loglik
    cox_snell_r2 = -np.expm1(2 * (empty_loglik - fits.loglik) / problem.row_count)
    max_cox_snell_r2 = -np.expm1(2 * empty_loglik / problem.row_count)
    return cox_snell_r2 / max_cox_snell_r2


def _compute_fixed_variance(problem: Problem, estimates: ParameterEstimates) -> ModelValues:
    """Return the variance over the rows of the fixed part of the mean's predictor."""
    x = problem.scaling.standardize(problem.design.x[problem.outcome.weights > 0])
    columns = estimates.columns
    column_covariance = np.atleast_2d(np.cov(x, rowvar=False))[columns[:, :, None], columns[:, None]]
    coef = estimates.coef * problem.design.coding.is_mean_column[columns]
    return np.einsum("mi,mij,mj->m", coef, column_covariance, coef)


def _compute_random_variance(problem: Problem, estimates: ParameterEstimates) -> ModelValues:
    """Return the mean over the rows of the random effects' variance, `z' covariance z`."""
    assert estimates.factor_entries is not None
    covariances = problem.structure.compute_covariances(estimates.factor_entries)
    term_variances = []
    for block, covariance in zip(problem.design.random, covariances):
        z = block.fitted.z[problem.outcome.weights > 0]
        term_variances.append(np.tensordot(covariance, z.T @ z / len(z), 2))
    return np.sum(term_variances, axis=0)


def _compute_observation_variance(problem: Problem, estimates: ParameterEstimates) -> Float[np.ndarray, " #models"]:
    """Return one observation's variance on the link scale: that of a latent variable, or by the delta method."""
    link = problem.link
    if link.latent_variance and problem.capabilities.is_discrete:
        mean_trial_count = problem.outcome.trials[problem.outcome.weights > 0].mean()
        return link.latent_variance * estimates.dispersion / mean_trial_count
    mean = np.array([_compute_marginal_mean(problem)])
    _, slope = link.compute_mean_and_slope(link.apply(mean))
    return problem.family.compute_response_variance(mean, 0, estimates.auxiliary_parameters, 1) / slope**2


def _compute_marginal_mean(problem: Problem) -> float:
    """Return the mean response. Under the log link it is the empty model's mean over its log-normal groups."""
    if problem.link.name != "log":
        return float(np.average(problem.outcome.y, weights=problem.outcome.weights))
    empty_estimates = problem.empty_fit.estimates
    intercept = empty_estimates.coef[0, 0] if problem.design.coding.has_intercept else 0.0
    log_mean = intercept + _compute_random_variance(problem, empty_estimates)[0] / 2
    return float(np.exp(log_mean + problem.design.offset[problem.outcome.weights > 0]).mean())


def _compute_nakagawa_r2(problem: Problem, fits: FitBatch, is_conditional: bool) -> ModelValues:
    """Return Nakagawa and Schielzeth's R² of the mean's predictor, with Johnson's treatment of random slopes.

    If `is_conditional`, the random effects count as explained variance.
    """
    fixed_variance = _compute_fixed_variance(problem, fits.estimates)
    predictor_variance = fixed_variance + _compute_random_variance(problem, fits.estimates)
    total_variance = predictor_variance + _compute_observation_variance(problem, fits.estimates)
    explained_variance = predictor_variance if is_conditional else fixed_variance
    return np.where(fits.status == Status.SEPARATION, np.nan, explained_variance / total_variance)


ONE_DEVIANCE_SCALE = Requirement(
    is_met=lambda problem: not (problem.family.auxiliary or problem.design.random),
    reason="their deviances are on different scales. Use a likelihood criterion or, for mixed models, R2m and R2c",
)
_RANDOM_TERM = Requirement(is_met=lambda problem: bool(problem.design.random), reason="it needs a random term. Use R2")
_LINEAR_MODEL = Requirement(
    is_met=lambda problem: problem.is_linear, reason="it needs a linear model without random terms"
)
_NORMAL_ERRORS = Requirement(
    is_met=lambda problem: problem.capabilities.has_normal_errors, reason="it needs a gaussian response"
)
_DISCRETE_RESPONSE = Requirement(
    is_met=lambda problem: problem.capabilities.is_discrete,
    reason="with a continuous response it would depend on the units. Use R2",
)

MEASURES = {
    "deviance": Measure(compute=_get_deviance, larger_is_better=False),
    "R2": Measure(compute=_compute_r2, larger_is_better=True, requirement=ONE_DEVIANCE_SCALE),
    "adjR2": Measure(compute=_compute_adjusted_r2, larger_is_better=True, requirement=ONE_DEVIANCE_SCALE),
    "sigma": Measure(compute=_compute_sigma, larger_is_better=False, requirement=_NORMAL_ERRORS),
    "Cp": Measure(compute=_compute_mallows_cp, larger_is_better=False, requirement=ONE_DEVIANCE_SCALE),
    "PRESS": Measure(
        compute=_compute_press, larger_is_better=False, requirement=_LINEAR_MODEL, needs_only_statistics=False
    ),
    "predR2": Measure(
        compute=_compute_predicted_r2, larger_is_better=True, requirement=_LINEAR_MODEL, needs_only_statistics=False
    ),
    "McFadden": Measure(compute=_compute_mcfadden_r2, larger_is_better=True, requirement=_DISCRETE_RESPONSE),
    "Nagelkerke": Measure(compute=_compute_nagelkerke_r2, larger_is_better=True, requirement=_DISCRETE_RESPONSE),
    "R2m": Measure(
        compute=partial(_compute_nakagawa_r2, is_conditional=False),
        larger_is_better=True,
        requirement=_RANDOM_TERM,
        needs_only_statistics=False,
    ),
    "R2c": Measure(
        compute=partial(_compute_nakagawa_r2, is_conditional=True),
        larger_is_better=True,
        requirement=_RANDOM_TERM,
        needs_only_statistics=False,
    ),
}
