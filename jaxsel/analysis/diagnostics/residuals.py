"""Residuals, by R's definitions."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.diagnostics.leverage import Leverage, compute_leverage
from jaxsel.errors import check_choice
from jaxsel.fitting.fitted import FittedModel
from jaxsel.models.sampling import clip_to_support


@np.errstate(all="ignore")
def compute_residuals(model: FittedModel, kind: Any) -> Float[np.ndarray, " rows"]:
    """Return the residuals of `model` of this `kind`, given any conditional modes."""
    check_choice("kind of residual", kind, ["response", "pearson", "deviance", "studentized"])
    if kind == "response":
        return model.problem.outcome.y - model.mean
    if kind == "pearson":
        return model.problem.compute_pearson_residuals(model.fits)
    if kind == "deviance":
        return _compute_deviance_residuals(model)
    return compute_studentized_residuals(model, compute_leverage(model))


def _compute_deviance_residuals(model: FittedModel) -> Float[np.ndarray, " rows"]:
    """Return the signed square root of each row's contribution to the deviance of `model`."""
    family = model.problem.family
    outcome = model.problem.outcome
    half_deviance = family.compute_row_loss(outcome.y, outcome.trials, model.predictors, model.loss_parameters)
    if not family.loss_properties.is_zero_at_response:
        saturated_predictors = [family.link.apply(clip_to_support(family, outcome.y)), *model.predictors[1:]]
        saturated_loss = family.compute_row_loss(outcome.y, outcome.trials, saturated_predictors, model.loss_parameters)
        half_deviance = np.abs(half_deviance - saturated_loss)
    deviance = 2 * np.where(outcome.weights > 0, outcome.weights * half_deviance, 0).clip(0)
    return np.sign(outcome.y - model.mean) * np.sqrt(deviance)


@np.errstate(all="ignore")
def compute_studentized_residuals(model: FittedModel, leverage: Leverage) -> Float[np.ndarray, " rows"]:
    """Return R's `rstudent` of `model`, given its `leverage` h.

    That is `sqrt((d² + h p² / (1 - h)) / dispersion)` with the sign of d, where d and p are the deviance and Pearson
    residuals. An estimated dispersion leaves out the row itself.
    """
    deviance = _compute_deviance_residuals(model)
    pearson = model.problem.compute_pearson_residuals(model.fits)
    dispersion = model.dispersion
    if model.problem.estimates_dispersion:
        dispersion = (deviance @ deviance - deviance**2 / leverage.one_minus_leverage) / (model.residual_df - 1)
    squared_residuals = deviance**2 + leverage.values * pearson**2 / leverage.one_minus_leverage
    return np.sign(deviance) * np.sqrt(squared_residuals / dispersion)
