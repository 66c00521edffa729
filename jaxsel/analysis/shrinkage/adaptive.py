"""Adaptive shrinkage: the slopes are normal random effects with one variance, and the strength is its reciprocal.

The slopes are integrated out by the Laplace approximation, which is exact for linear models.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import optimize

from jaxsel.analysis.shrinkage.loss import TrainingLoss
from jaxsel.analysis.shrinkage.options import INVALID_START_MESSAGE
from jaxsel.analysis.shrinkage.penalised_fit import PenalisedFit
from jaxsel.errors import JaxselError
from jaxsel.fitting.replicates.predictors import scatter_coefficients
from jaxsel.models.protocol import BoundModel
from jaxsel.runtime.jets import create_variables
from jaxsel.runtime.optimize.host import OptimizerOptions, minimize
from jaxsel.runtime.optimize.newton import ObjectiveEvaluation
from jaxsel.solvers.fits import FitBatch
from jaxsel.solvers.likelihood import Likelihood

Parameters = Float[np.ndarray, " parameters"]

_INVALID_LOSS = 1e100  # finite, as L-BFGS-B requires
_MAX_AUXILIARY_DECREASE = 40  # from its start, on its working scale

_MODE_OPTIONS = OptimizerOptions(loss_tolerance=1e-9)
_MODE_LOSS_UNIT = 1e-3  # tightens the optimiser's tolerances, because the marginal loss is differenced numerically
_GRADIENT_TOLERANCE = 1e-6
_FIXED_VARIANCE_TOLERANCE = 1e-11  # on the relative decrease in the loss
_FREE_VARIANCE_TOLERANCE = 1e-14

# The grid of variances, in units of a slope's sampling variance.
_VARIANCE_COUNT = 13
_MIN_RELATIVE_VARIANCE = 0.01  # for the best determined direction, so that every slope is nearly 0
_MAX_RELATIVE_VARIANCE = 1e4  # for the column of smallest scale, so that even its slope is nearly unpenalised


class _MarginalFit(NamedTuple):
    """The maximum of the marginal likelihood at one variance. `coef` belongs to the standardised columns."""

    parameters: Parameters
    variance: float
    loglik: float
    coef: Float[np.ndarray, " columns"]

    @property
    def is_valid(self) -> bool:
        return self.loglik > -_INVALID_LOSS / 2


class _MarginalLikelihood:
    """The likelihood with the penalised slopes integrated out.

    Its parameters are the unpenalised coefficients, in units of `coef_unit` so that their curvature is near 1, and
    then the auxiliary parameters on their working scales.

    The prior is on the slopes of the columns `standardised * column_scales + column_centres`. Their singular value
    decomposition is `z @ rotation`, so there are at most as many random effects as rows.
    """

    def __init__(self, loss: TrainingLoss, unpenalised_fit: FitBatch, standardize: bool) -> None:
        problem = loss.problem
        scaling = problem.scaling
        is_used = loss.weights > 0
        self.likelihood = Likelihood(problem.family.with_explicit_dispersion())
        self.outcome = problem.outcome.select(is_used)
        self.offset = loss.offset[is_used]
        self.response_mean = np.average(self.outcome.y, weights=self.outcome.weights)
        self.is_penalised = loss.is_penalised
        self.has_intercept = problem.design.coding.has_intercept
        self.unpenalised_x = loss.x[np.ix_(is_used, ~self.is_penalised)]
        self.unpenalised_count = self.unpenalised_x.shape[1]

        penalised_columns = loss.columns[self.is_penalised]
        self.column_scales = np.ones(len(penalised_columns)) if standardize else scaling.scale[penalised_columns]
        self.column_centres = np.zeros(len(penalised_columns)) if standardize else scaling.centre[penalised_columns]
        penalised_x = loss.x[np.ix_(is_used, self.is_penalised)] * self.column_scales + self.column_centres
        left, singular_values, self.rotation = np.linalg.svd(penalised_x, full_matrices=False)
        self.z = left * singular_values

        design_coef = scatter_coefficients(unpenalised_fit.estimates, problem.column_count)[0]
        unpenalised_coef = design_coef[loss.columns[~self.is_penalised]]
        working_auxiliary = self._compute_auxiliary_start(problem.family, unpenalised_fit)
        self.coef_unit = self._compute_coef_unit(unpenalised_coef, working_auxiliary)
        self.start = np.r_[unpenalised_coef / self.coef_unit, working_auxiliary]

    def _compute_auxiliary_start(self, family: BoundModel, unpenalised_fit: FitBatch) -> np.ndarray:
        """Return working values of the auxiliary parameters of `family`, or of its profiled dispersion."""
        if family.loss_properties.uses_observed_information:
            return np.array([spec.compute_start(self.outcome.y, self.response_mean) for spec in family.auxiliary])
        dispersion = float(unpenalised_fit.dispersion[0])
        # An exponential family's auxiliary parameter works on the log of the variance-to-mean ratio.
        working = np.log1p(dispersion * self.response_mean) if family.auxiliary else np.log(dispersion)
        return np.full(self.likelihood.auxiliary_count, working)

    @np.errstate(all="ignore")
    def _compute_coef_unit(self, unpenalised_coef: np.ndarray, working_auxiliary: np.ndarray) -> float:
        """Return one over the root of a row's mean information, at `unpenalised_coef` and `working_auxiliary`."""
        auxiliary = self.likelihood.convert_to_natural(working_auxiliary[:, None], self.response_mean)
        eta = self.unpenalised_x @ unpenalised_coef + self.offset
        (information,) = self.likelihood.model.compute_information(self.outcome.trials, [eta], auxiliary)
        coef_unit = np.mean(information * self.outcome.weights) ** -0.5
        if not 0 < coef_unit < np.inf:
            raise JaxselError(INVALID_START_MESSAGE)
        return coef_unit

    def create_variance_grid(self) -> Float[np.ndarray, " variances"]:
        """Return increasing variances, from nearly complete shrinkage to almost none."""
        max_norm = np.linalg.norm(self.z, axis=0).max()
        min_norm = self.column_scales.min() * np.sqrt(len(self.z))
        grid = np.geomspace(_MIN_RELATIVE_VARIANCE / max_norm**2, _MAX_RELATIVE_VARIANCE / min_norm**2, _VARIANCE_COUNT)
        return grid * self.coef_unit**2

    @np.errstate(all="ignore")
    def compute_loss(self, parameters: Parameters, variance: float) -> tuple[float, Float[np.ndarray, " effects"]]:
        """Return the marginal loss at `parameters` and `variance`, and the conditional modes of the effects of `z`.

        With standard normal effects u, the loss is `min(row losses + u'u / 2) + log det(H) / 2`, where H is the
        Hessian in u at that minimum.
        """
        model = self.likelihood.model
        outcome = self.outcome
        z = self.z * np.sqrt(variance)
        coef, working_auxiliary = np.split(parameters, [self.unpenalised_count])
        auxiliary = self.likelihood.convert_to_natural(working_auxiliary[:, None], self.response_mean)
        offset = self.unpenalised_x @ coef * self.coef_unit + self.offset

        def evaluate_effects(_: np.ndarray, effects: np.ndarray) -> ObjectiveEvaluation:
            (eta,) = create_variables([z @ effects[0] + offset], 2)
            row_loss = model.compute_row_loss(outcome.y, outcome.trials, [eta], auxiliary) * outcome.weights
            hessian = z.T * row_loss.derivative(0, 0) @ z + np.eye(effects.shape[1])
            return ObjectiveEvaluation(
                loss=row_loss.value.sum() + (effects**2).sum(1) / 2,
                gradient=row_loss.derivative(0) @ z + effects,
                hessian=hessian[None],
                unit=np.full(1, _MODE_LOSS_UNIT),
            )

        mode = minimize(evaluate_effects, np.zeros((1, z.shape[1])), _MODE_OPTIONS)
        _, log_determinant = np.linalg.slogdet(evaluate_effects(np.arange(1), mode.point).hessian[0])
        loss = mode.loss[0] + log_determinant / 2
        if model.auxiliary:
            loss += (model.get_frequencies(outcome) * model.compute_response_loss(outcome.y, auxiliary)).sum()
        finite_loss = float(np.nan_to_num(loss, nan=_INVALID_LOSS, posinf=_INVALID_LOSS))
        return finite_loss, mode.point[0] * np.sqrt(variance)

    def fit_at_variance(self, start: Parameters, variance: float) -> _MarginalFit:
        """Return the maximum over the parameters, from `start`, with `variance` held constant."""
        if not len(start):
            return self._create_fit(start, variance)
        result = optimize.minimize(
            lambda parameters: self.compute_loss(parameters, variance)[0],
            start,
            method="L-BFGS-B",
            jac="3-point",
            bounds=self._list_bounds(),
            options={"ftol": _FIXED_VARIANCE_TOLERANCE, "gtol": _GRADIENT_TOLERANCE},
        )
        return self._create_fit(result.x, variance)

    def fit_with_free_variance(self, start: _MarginalFit) -> _MarginalFit:
        """Return the maximum over the parameters and the variance, from the fit `start`."""

        def unpack_point(point: np.ndarray) -> tuple[np.ndarray, float]:
            """Return the parameters and the variance. `point` ends in a factor on the initial standard deviation."""
            return point[:-1], start.variance * point[-1] ** 2

        result = optimize.minimize(
            lambda point: self.compute_loss(*unpack_point(point))[0],
            np.r_[start.parameters, 1],
            method="L-BFGS-B",
            jac="3-point",
            bounds=[*self._list_bounds(), (0, None)],
            options={"ftol": _FREE_VARIANCE_TOLERANCE, "gtol": _GRADIENT_TOLERANCE},
        )
        return self._create_fit(*unpack_point(result.x))

    def _list_bounds(self) -> list[tuple[float | None, None]]:
        """Return each parameter's lower and upper bound, in SciPy's format."""
        auxiliary_start = self.start[self.unpenalised_count :]
        auxiliary_bounds = np.maximum(self.likelihood.lower_bounds, auxiliary_start - _MAX_AUXILIARY_DECREASE)
        return [(bound, None) for bound in [None] * self.unpenalised_count + list(auxiliary_bounds)]

    def _create_fit(self, parameters: Parameters, variance: float) -> _MarginalFit:
        """Return the fit at `parameters` and `variance`, whose penalised slopes are their conditional modes."""
        loss, modes = self.compute_loss(parameters, variance)
        slopes = modes @ self.rotation
        coef = np.zeros(len(self.is_penalised))
        coef[self.is_penalised] = slopes * self.column_scales
        coef[~self.is_penalised] = parameters[: self.unpenalised_count] * self.coef_unit
        if self.has_intercept:
            coef[0] += slopes @ self.column_centres
        loglik = float(self.likelihood.model.compute_loglik(np.array(loss), self.outcome))
        return _MarginalFit(parameters=parameters, variance=variance, loglik=loglik, coef=coef)


def fit_adaptive(
    loss: TrainingLoss, unpenalised_fit: FitBatch, strength: float | None, standardize: bool
) -> PenalisedFit:
    """Return fits on a grid of variances and at `strength` or, if that is None, at the maximum-likelihood strength."""
    marginal = _MarginalLikelihood(loss, unpenalised_fit, standardize)
    grid_fits: list[_MarginalFit] = []
    for variance in marginal.create_variance_grid():
        start = grid_fits[-1].parameters if grid_fits else marginal.start
        grid_fits.append(marginal.fit_at_variance(start, variance))

    if strength is None:
        chosen_fit = marginal.fit_with_free_variance(max(grid_fits, key=lambda fit: fit.loglik))
    else:
        nearest_fit = min(grid_fits, key=lambda fit: abs(np.log(fit.variance * strength)))
        chosen_fit = marginal.fit_at_variance(nearest_fit.parameters, 1 / strength)
    if not chosen_fit.is_valid:
        raise JaxselError("The adaptive fit did not converge. Use a larger `strength`, or another link.")

    fits = sorted([chosen_fit, *(fit for fit in grid_fits if fit.is_valid)], key=lambda fit: fit.variance)
    return PenalisedFit(
        problem=loss.problem,
        penalty="adaptive",
        columns=loss.columns,
        is_penalised=loss.is_penalised,
        standardized_path=np.array([fit.coef for fit in fits]),
        measures=_tabulate_measures(marginal, fits, is_variance_estimated=strength is None),
        chosen_index=next(index for index, fit in enumerate(fits) if fit is chosen_fit),
    )


def _tabulate_measures(
    marginal: _MarginalLikelihood, fits: list[_MarginalFit], is_variance_estimated: bool
) -> pd.DataFrame:
    """Return the strength, variance, log-likelihood, AIC and auxiliary parameters of each of `fits`."""
    table = pd.DataFrame({"variance": [fit.variance for fit in fits], "loglik": [fit.loglik for fit in fits]})
    table.insert(0, "strength", 1 / table["variance"])
    parameter_count = len(marginal.start) + int(is_variance_estimated)
    table["AIC"] = 2 * (parameter_count - table["loglik"])
    working_auxiliary = np.array([fit.parameters[marginal.unpenalised_count :] for fit in fits]).T
    auxiliary = marginal.likelihood.convert_to_natural(working_auxiliary, marginal.response_mean)
    for spec, natural in zip(marginal.likelihood.model.auxiliary, auxiliary):
        with np.errstate(divide="ignore"):
            table[spec.name] = spec.to_reported(natural)
    return table
