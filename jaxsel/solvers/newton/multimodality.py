"""Decide whether a non-convex likelihood is far enough from quadratic to have several maxima."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.jets import create_variables
from jaxsel.solvers.fits import ColumnIndices, FitBatch, ParameterEstimates, Status
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.reference import WeightedRows

_MAX_SECONDARY_SE = 0.45  # of a predictor after the mean's, as a root mean square over the rows
_MAX_STATISTICAL_CURVATURE = 0.15
_MAX_LEVERAGE = 0.7


def list_probe_models(
    global_columns: Int[np.ndarray, " slots"], empty_columns: Int[np.ndarray, " empty_slots"], rows: WeightedRows
) -> ColumnIndices:
    """Return the model with `global_columns` and, if it differs, the one whose mean has only `empty_columns`."""
    is_kept = (rows.predictor_of_column[global_columns] > 0) | np.isin(global_columns, empty_columns)
    if is_kept.all():
        return np.array([global_columns], int)
    reduced_columns = np.r_[global_columns[is_kept], np.full((~is_kept).sum(), -1)]
    return np.array([global_columns, reduced_columns], int)


def has_uncertain_secondary_predictor(fits: FitBatch, rows: WeightedRows) -> bool:
    """Return whether a predictor after the mean's is weakly identified on `rows`, in any of `fits`.

    Such a maximum competes with limits of the likelihood, as where inflation is certain in a few rows and absent in
    the others.
    """
    if np.isin(fits.status, [Status.SEPARATION, Status.FAILED]).any() or fits.estimates.null_projector is not None:
        return True
    for predictor in range(1, rows.predictor_of_column.max() + 1):
        _, variance = _predict(fits.estimates, rows.x * (rows.predictor_of_column == predictor))
        if not (variance.mean(1) < _MAX_SECONDARY_SE**2).all():
            return True
    return False


@np.errstate(all="ignore")
def is_strongly_curved(fits: FitBatch, rows: WeightedRows, likelihood: Likelihood) -> bool:
    """Return whether any of `fits`, which have one predictor, has a high statistical curvature or leverage on `rows`.

    Efron's statistical curvature is the sum of the squared differences between each row's observed and expected
    information, in units of its predictor's variance. It falls as 1 / n, and outliers of high leverage raise it.
    A fit that passes through its outliers hides them from that sum, but not from the leverages.
    """
    predictor, variance = _predict(fits.estimates, rows.x)
    predictor += rows.offset
    parameters = [values[:, None] for values in fits.estimates.auxiliary_parameters]
    auxiliary = parameters if likelihood.auxiliary_count else []
    dispersion = 1 if likelihood.auxiliary_count else parameters[0]

    outcome = rows.outcome
    loss = likelihood.model.compute_row_loss(outcome.y, outcome.trials, create_variables([predictor], 2), auxiliary)
    observed = loss.derivative(0, 0)
    (expected,) = likelihood.model.compute_information(outcome.trials, [predictor], auxiliary)
    curvature = ((outcome.weights * (observed - expected) * variance / dispersion) ** 2).sum(1)
    leverage = outcome.weights * expected * variance / dispersion
    return not ((curvature < _MAX_STATISTICAL_CURVATURE).all() and (leverage < _MAX_LEVERAGE).all())


def _predict(
    estimates: ParameterEstimates, x: Float[np.ndarray, "rows columns"]
) -> tuple[Float[np.ndarray, "models rows"], Float[np.ndarray, "models rows"]]:
    """Return the predictor of each of `estimates` at the standardised rows `x`, and its variance."""
    value = np.zeros((len(estimates.coef), len(x)))
    variance = np.zeros_like(value)
    for models, rows, block in estimates.predict_blocks(x):
        value[models, rows] = block.value
        variance[models, rows] = block.variance
    return value, variance
