"""Variance inflation factors (VIF)."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxsel.errors import JaxselError, format_list
from jaxsel.fitting.averaging.estimates import MAX_UNDETERMINED_SHARE
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.empty_cells import describe_empty_cells


def compute_vif(model: FittedModel) -> pd.DataFrame:
    """Return Fox and Monette's generalised VIF of each term of `model`, among the slopes of the term's predictor."""
    _check_determined(model)
    design = model.problem.design
    covariance = model.fits.estimates.compute_unscaled_covariance()[0]
    term_of_column = design.coding.term_of_column[model.columns]
    predictor_of_column = design.coding.predictor_of_column[model.columns]
    is_slope = ~np.isin(model.columns, design.coding.intercept_columns)

    log_factors = []
    for term in model.terms:
        is_in_term = term_of_column == term
        is_in_predictor = np.isin(predictor_of_column, predictor_of_column[is_in_term])
        log_factors.append(_compute_log_vif(covariance, is_in_term, is_slope & is_in_predictor))
    vif = np.exp(log_factors)
    df = (term_of_column == model.terms[:, None]).sum(1)
    index = pd.Index([design.formula.labels[term] for term in model.terms], name="term")
    return pd.DataFrame({"vif": vif, "df": df, "se_inflation": vif ** (0.5 / df.clip(1))}, index)


def _compute_log_vif(
    covariance: Float[np.ndarray, "size size"],
    is_in_term: Bool[np.ndarray, " size"],
    is_slope: Bool[np.ndarray, " size"],
) -> float:
    """Return `log(det C_term * det C_others / det C_slopes)`, where each C is a diagonal block of `covariance`."""

    def compute_log_determinant(mask: np.ndarray) -> float:
        return np.linalg.slogdet(covariance[np.ix_(mask, mask)]).logabsdet

    return (
        compute_log_determinant(is_in_term)
        + compute_log_determinant(is_slope & ~is_in_term)
        - compute_log_determinant(is_slope)
    )


def _check_determined(model: FittedModel) -> None:
    """Raise, naming the terms, if a predictor of `model` that has terms has an aliased or infinite coefficient."""
    design = model.problem.design
    is_undetermined = ~model.problem.scaling.is_usable
    null_projector = model.fits.estimates.null_projector
    if null_projector is not None:
        is_undetermined[model.columns] = null_projector[0].diagonal() > MAX_UNDETERMINED_SHARE

    columns = design.coding.get_columns(model.terms[None])[0]
    term_of_column = design.coding.term_of_column[columns]
    predictor_of_column = design.coding.predictor_of_column[columns]
    is_slope = term_of_column >= 0
    is_affected = is_undetermined[columns] & np.isin(predictor_of_column, predictor_of_column[is_slope])
    if not is_affected.any():
        return
    terms = np.unique(term_of_column[is_affected & is_slope])
    if len(terms):
        names = [design.formula.labels[term] for term in terms]
    else:
        names = [design.coding.names[column] for column in columns[is_affected]]
    causes = "".join(f" {cause}." for term in terms if (cause := describe_empty_cells(model, term)))
    raise JaxselError(
        f"Some coefficients of {format_list(names)} are aliased or infinite, so their VIF is infinite.{causes}"
    )
