"""The fast method on NumPy: undamped Newton steps, for models too few to repay a compilation or a reference fit.

On a convex loss with well-conditioned columns the steps need no safeguard. A model on which they do not soon converge
is marked, and left to the damped Newton solver.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.jets import create_variables
from jaxsel.runtime.optimize.host import OptimizerOptions, minimize
from jaxsel.runtime.optimize.newton import ObjectiveEvaluation
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.auxiliary_loss import expand_derivative
from jaxsel.solvers.newton.estimates import FastFits
from jaxsel.solvers.newton.objective import get_packed_indices
from jaxsel.solvers.newton.reference import WeightedRows

_OPTIONS = OptimizerOptions(is_damped=False, max_iterations=12, step_tolerance=1e-12)
_MAX_VARIANCE_INFLATION = 1e5  # relative to the variance of an uncorrelated column at the start

# LAPACK refuses a whole batch if one matrix is singular. These ridges prevent that.
_RELATIVE_RIDGE = 1e-14
_ABSOLUTE_RIDGE = 1e-100

# The pairwise products of the columns are shared if there are enough models, and the products fit in memory.
_MIN_PAIRED_MODELS = 7
_MAX_PAIRED_ENTRIES = 2**22


def is_applicable(likelihood: Likelihood) -> bool:
    """Return whether undamped steps in the mean's coefficients alone can fit `likelihood`."""
    return likelihood.is_convex and not (likelihood.auxiliary_count or likelihood.properties.uses_observed_information)


@np.errstate(all="ignore")
def fit_newton(
    has_column: Bool[np.ndarray, "models columns"],
    rows: WeightedRows,
    likelihood: Likelihood,
    start: Float[np.ndarray, " columns"],
) -> FastFits:
    """Fit the models with the masks `has_column`, from the coefficients `start`. Each has a slot for every column."""
    objective = _Objective(has_column, rows, likelihood)
    point, loss = minimize(objective.evaluate, start * has_column, _OPTIONS)
    inverse, pearson = objective.compute_inverse_and_pearson()
    variance_inflation = np.abs(inverse.diagonal(axis1=1, axis2=2)).max(1) * objective.initial_curvature
    return FastFits(
        converged=(loss < np.inf) & (variance_inflation < _MAX_VARIANCE_INFLATION),
        loss=loss,
        deviance=2 * loss,
        pearson=pearson,
        point=point,
        inverse=inverse,
    )


class _Objective:
    """The loss of a batch of models. It retains what the covariance needs from each model's last evaluation.

    Attributes:
        initial_curvature: Each model's total curvature at its first evaluation, which is about the curvature of one
            standardised coefficient.
    """

    def __init__(
        self, has_column: Bool[np.ndarray, "models columns"], rows: WeightedRows, likelihood: Likelihood
    ) -> None:
        model_count, column_count = has_column.shape
        self.initial_curvature = np.zeros(0)
        self._rows = rows
        self._model = likelihood.model
        self._properties = likelihood.properties
        self._has_column = has_column
        self._has_pair = has_column[:, None] & has_column[:, :, None]
        identity = np.eye(column_count)
        self._hessian_factor = self._has_pair * (1 + _RELATIVE_RIDGE * identity)
        self._hessian_offset = identity * (~has_column[:, None] + _ABSOLUTE_RIDGE)  # 1 for an empty slot

        self._column_pairs: np.ndarray | None = None
        if model_count >= _MIN_PAIRED_MODELS and rows.x.size * column_count <= _MAX_PAIRED_ENTRIES:
            first, second = np.triu_indices(column_count)
            self._column_pairs = rows.x.T[first] * rows.x.T[second]
            self._packed_indices = get_packed_indices(column_count)

        self._needs_row_values = self._properties.profiles_dispersion or not self._properties.is_canonical
        retained_row_count = len(rows.x) if self._needs_row_values else 0
        self._last_predictor = np.empty((model_count, retained_row_count))
        self._last_slope = np.empty((model_count, retained_row_count))
        self._last_hessian = np.empty((model_count, column_count, column_count))

    def evaluate(
        self, indices: Int[np.ndarray, " active"], coef: Float[np.ndarray, "active columns"]
    ) -> ObjectiveEvaluation:
        """Return the evaluation at `coef` of the models with these `indices`. The first call must have all models."""
        x = self._rows.x
        outcome = self._rows.outcome
        models = slice(None) if len(indices) == len(self._has_column) else indices  # a slice copies no arrays
        predictor = coef @ x.T + self._rows.offset
        row_loss = self._model.compute_row_loss(outcome.y, outcome.trials, create_variables([predictor], 2), [])
        loss = row_loss.value @ outcome.weights
        slope = row_loss.derivative(0)
        curvature = expand_derivative(row_loss.derivative(0, 0), predictor)
        hessian = self._compute_hessian(models, curvature)

        if not len(self.initial_curvature):
            self.initial_curvature = curvature @ outcome.weights
        if self._properties.is_canonical:
            self._last_hessian[models] = hessian
        if self._needs_row_values:
            self._last_predictor[models] = predictor
        dispersion = 1
        if self._properties.profiles_dispersion:
            self._last_slope[models] = slope
            dispersion = 2 * loss / len(x)
        return ObjectiveEvaluation(
            loss=loss,
            gradient=(slope * outcome.weights) @ x * self._has_column[models],
            hessian=hessian,
            unit=dispersion / self.initial_curvature[models],  # so that steps are measured in standard errors
        )

    def compute_inverse_and_pearson(
        self,
    ) -> tuple[Float[np.ndarray, "models columns columns"], Float[np.ndarray, " models"]]:
        """Return the inverse Fisher information at each last evaluation, and Pearson's statistic if it is needed."""
        outcome = self._rows.outcome
        hessian = self._last_hessian
        pearson = np.zeros(len(hessian))
        if self._needs_row_values:
            (information,) = self._model.compute_information(outcome.trials, [self._last_predictor], [])
            information = expand_derivative(information, self._last_predictor)
            if not self._properties.is_canonical:
                hessian = self._compute_hessian(slice(None), information)
            if self._properties.profiles_dispersion:
                pearson = self._last_slope**2 / information @ outcome.weights
        return np.linalg.inv(hessian) * self._has_pair, pearson

    def _compute_hessian(
        self, models: slice | np.ndarray, curvature: Float[np.ndarray, "active rows"]
    ) -> Float[np.ndarray, "active columns columns"]:
        """Return x' W x for `models`, where W is the weighted `curvature`, with the identity in the empty slots."""
        x = self._rows.x
        row_weights = curvature * self._rows.outcome.weights
        if self._column_pairs is None:
            gram = (x.T * row_weights[:, None]) @ x
        else:
            gram = (row_weights @ self._column_pairs.T)[:, self._packed_indices]
        return gram * self._hessian_factor[models] + self._hessian_offset[models]
