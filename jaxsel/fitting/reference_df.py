"""The degrees of freedom of the t distributions to which one model's coefficients and predictions are referred."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.prediction.tables import PredictRequest
from jaxsel.solvers.fits import Status


def compute_coefficient_df(model: FittedModel) -> Float[np.ndarray, " columns"]:
    """Return the degrees of freedom for each column of the problem of `model`, or NaN where `model` lacks it."""
    scaling = model.problem.solver.scaling
    contrasts = np.eye(len(model.columns))
    for intercept_column in model.problem.design.coding.intercept_columns:
        contrasts[model.columns == intercept_column] = scaling.get_origin(intercept_column)[model.columns]
    df = np.full(len(scaling.scale), np.nan)
    df[model.columns] = model.compute_contrast_df(contrasts)
    return df


def compute_prediction_df(model: FittedModel, request: PredictRequest) -> int | float | Float[np.ndarray, " rows"]:
    """Return the degrees of freedom of the predictions of `model`: a scalar, or one per row for a mixed model."""
    if not model.problem.design.random or model.fits.status[0] >= Status.PERFECT_FIT:
        return model.test_df
    if request.scale not in ("response", "link", model.problem.family.predictors[0].scale):
        # Random effects enter only the mean's predictor.
        return model.residual_df
    return _compute_mixed_prediction_df(model, request)


def _compute_mixed_prediction_df(model: FittedModel, request: PredictRequest) -> Float[np.ndarray, " rows"]:
    """Return Satterthwaite's degrees of freedom for each row of `request.newdata`, or NaN for an incomplete row.

    A row whose groups all have conditional modes gets the residual degrees of freedom.
    """
    problem = model.problem
    is_observation = request.interval == "prediction"
    rows = problem.design.encode_rows(
        request.newdata, model.terms.tolist(), slopes=is_observation, groups=request.groups
    )
    probes = model.variance_probes
    x = problem.solver.scaling.standardize(rows.x) * problem.design.coding.is_mean_column
    variances = probes.compute_variances(x[:, model.columns])
    if is_observation:
        covariances = problem.structure.compute_covariances(probes.entries)
        for (group_codes, z), covariance in zip(rows.random, covariances):
            is_new_group = group_codes < 0
            variances += (z @ covariance * z).sum(2) * is_new_group
        if problem.is_linear_mixed:
            observation_sizes = problem.observation_sizes if request.newdata is None else 1
            variances += probes.dispersions[:, None] / observation_sizes

    complete_row_df = probes.compute_df(variances)
    if request.groups:
        has_all_modes = np.all([group_codes >= 0 for group_codes, _ in rows.random], axis=0)
        complete_row_df[has_all_modes] = model.residual_df
    df = np.full(len(rows.is_complete), np.nan)
    df[rows.is_complete] = complete_row_df
    return df
