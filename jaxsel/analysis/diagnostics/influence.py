"""Each row's influence on a fit, by R's definitions."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.analysis.diagnostics.leverage import Leverage, compute_leverage
from jaxsel.analysis.diagnostics.residuals import compute_residuals, compute_studentized_residuals
from jaxsel.fitting.fitted import FittedModel
from jaxsel.runtime.jets import create_variables
from jaxsel.solvers.likelihood import find_boundary_fits

_UNDETERMINED_TOLERANCE = 1e-12  # on the diagonal of the null-space projector
_COOKS_LIMIT_FACTOR = 4  # divided by the number of rows


@np.errstate(all="ignore")
def compute_influence(model: FittedModel) -> pd.DataFrame:
    """Return each row's leverage, studentised residual, Cook's distance and DFBETA in `model`.

    Outside linear models, Cook's distance and DFBETA are one-step approximations to refitting without the row.
    """
    design = model.problem.design
    leverage = compute_leverage(model)
    deleted_residuals = compute_residuals(model, "pearson") / leverage.one_minus_leverage
    table = {
        "leverage": leverage.values,
        "studentized": compute_studentized_residuals(model, leverage),
        "cooks_distance": deleted_residuals**2 * leverage.values / (model.dispersion * max(model.fits.rank[0], 1)),
    }
    for column, dfbeta in zip(model.columns, _compute_dfbeta(model, leverage).T):
        table[f"dfbeta_{design.coding.names[column]}"] = dfbeta
    return pd.DataFrame(table, design.index.copy())


def compute_cooks_limit(model: FittedModel, table: pd.DataFrame) -> float:
    """Return the Cook's distance above which a row of `model` is influential, given its influence `table`.

    It is the usual 4/n. Random effects add leverage, which raises every distance, and so they raise the limit too.
    """
    limit = _COOKS_LIMIT_FACTOR / model.problem.row_count
    if not model.problem.design.random:
        return limit
    leverage_per_coefficient = table["leverage"].sum() / max(model.fits.rank[0], 1)
    return limit * max(leverage_per_coefficient, 1)


def _compute_dfbeta(model: FittedModel, leverage: Leverage) -> Float[np.ndarray, "rows size"]:
    """Return what each row adds to each coefficient of `model`, in the data's units. An undetermined one has NaN."""
    problem = model.problem
    columns = model.columns
    if problem.family.loss_properties.uses_observed_information:
        changes = _compute_changes_from_scores(model, leverage)
    else:
        changes = _compute_changes_from_deviance(model, leverage)
    dfbeta = changes / problem.scaling.scale[columns]
    for intercept in problem.design.coding.intercept_columns:
        dfbeta[:, columns == intercept] = changes @ problem.scaling.get_origin(intercept)[columns, None]
    null_projector = model.fits.estimates.null_projector
    if null_projector is not None:
        dfbeta[:, null_projector[0].diagonal() > _UNDETERMINED_TOLERANCE] = np.nan
    return dfbeta


def _compute_changes_from_deviance(model: FittedModel, leverage: Leverage) -> Float[np.ndarray, "rows size"]:
    """Return what each row adds to the standardised coefficients of `model`, by its deviance residual as R does."""
    _, link_slope = model.problem.link.compute_mean_and_slope(model.predictors[0])
    root_information = np.sqrt(model.information[0] / model.dispersion)
    score = np.sign(link_slope) * root_information * compute_residuals(model, "deviance")
    return leverage.sensitivities[0] * (score / leverage.one_minus_leverage)[:, None]


def _compute_changes_from_scores(model: FittedModel, leverage: Leverage) -> Float[np.ndarray, "rows size"]:
    """Return what each row adds to the standardised coefficients of `model`, by its scores on all the parameters."""
    family = model.problem.family
    outcome = model.problem.outcome
    predictor_count = len(model.predictors)
    variables = create_variables([*(predictor[:, None] for predictor in model.predictors), *model.loss_parameters], 2)
    predictors = variables[:predictor_count]
    auxiliary = variables[predictor_count:]
    row_loss = family.compute_row_loss(outcome.y[:, None], outcome.trials[:, None], predictors, auxiliary)
    if family.auxiliary:
        row_loss = row_loss + family.compute_response_loss(outcome.y[:, None], auxiliary)

    def compute_row_gradients(*variable_indices: int) -> np.ndarray:
        """Return each row's gradient of its weighted loss, after differentiating that in `variable_indices`."""
        return np.nan_to_num(outcome.weights[:, None] * np.hstack(row_loss.gradient(*variable_indices)))

    scores = -compute_row_gradients()
    changes = np.einsum("pri,rp->ri", leverage.sensitivities, scores[:, :predictor_count])
    if auxiliary and not find_boundary_fits(family.auxiliary, model.loss_parameters)[0]:
        # A row also moves the auxiliary parameters, and they move the coefficients.
        row_hessians = np.array([compute_row_gradients(index) for index in range(predictor_count, len(variables))])
        coupling = np.einsum("pri,arp->ai", leverage.sensitivities, row_hessians[:, :, :predictor_count])
        auxiliary_hessian = row_hessians[:, :, predictor_count:].sum(1)
        changes -= scores[:, predictor_count:] @ np.linalg.solve(auxiliary_hessian, coupling)
    return changes / leverage.one_minus_leverage[:, None]
