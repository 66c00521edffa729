"""Criteria, weights and averages as plain functions, for models that were fitted elsewhere."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import JaxselError, check_choice, check_count, check_number
from jaxsel.fitting.averaging.estimates import Estimate
from jaxsel.fitting.averaging.external import pool_external_estimates
from jaxsel.fitting.averaging.pooling import record_excluded_weight
from jaxsel.fitting.inference.intervals import build_interval_table, compute_critical_value
from jaxsel.search.criteria import PENALTIES, QUASI_CRITERIA, InformationCriterion, normalize_criterion_name

_DEFAULT_LEVEL = 0.95


def information_criterion(
    loglik: Any, df: Any, n: int, criterion: str = "AICc", dispersion: float | None = None
) -> Any:
    """Return AIC, AICc, BIC or, with a `dispersion`, QAIC or QAICc. It is NaN where it is not defined."""
    name = normalize_criterion_name(criterion)
    check_choice("information criterion", name, [*PENALTIES, *QUASI_CRITERIA])
    check_count("n", n, 1)
    if (name in QUASI_CRITERIA) != (dispersion is not None):
        raise JaxselError("QAIC and QAICc need a `dispersion`, and the other criteria take none.")
    dispersion = 1.0 if dispersion is None else dispersion
    check_number("dispersion", dispersion, 0, np.inf)
    formula = InformationCriterion(name, n, dispersion)
    penalty = formula.compute_penalty(np.asarray(df, float))
    return np.multiply(loglik, -2 * formula.slope) + np.where(penalty < np.inf, penalty, np.nan)


def akaike_weights(criteria: Any) -> Any:
    """Return each model's `exp(-delta / 2)`, as a share of their sum. A model whose criterion is NaN has weight 0."""
    if isinstance(criteria, dict | pd.Series):
        series = pd.Series(criteria)
        return pd.Series(akaike_weights(series.to_numpy(float)), series.index, name="weight")
    values = np.asarray(criteria, float)
    if (values == -np.inf).any():
        raise JaxselError("`criteria` has -inf, which leaves the weights undefined. Is a model a perfect fit?")
    if not np.isfinite(values).any():
        raise JaxselError("No model has a finite criterion, so there are no weights.")
    values = np.where(np.isfinite(values), values, np.inf)
    relative_likelihoods = np.exp((values.min() - values) / 2)
    return relative_likelihoods / relative_likelihoods.sum()


def average_estimates(
    estimates: Any, weights: Any, se: Any = None, kind: str = "full", level: float = _DEFAULT_LEVEL
) -> pd.DataFrame:
    """Average estimates over models, with the unconditional standard error if `se` is given.

    A model cannot estimate a quantity whose estimate is infinite, or whose `se` is infinite or NaN. Such models are
    left out if they hold under 0.001 of its weight, and `attrs["excluded_weight"]` is then the largest such share.

    Args:
        estimates: A row for each model and a column for each quantity, with NaN where a model lacks it.
        weights: One for each model. They are scaled to sum to 1.
        se: The estimates' standard errors, in the same layout.
        kind: `"full"` counts an absent estimate as 0; `"conditional"` averages the models that have it.
        level: The intervals' confidence level. Intervals need `se`.
    """
    check_choice("kind", kind, ["full", "conditional"])
    if se is None and level != _DEFAULT_LEVEL:
        raise JaxselError(f"`level={level}` needs `se`: without standard errors there are no intervals.")
    values = pd.DataFrame(estimates, dtype=float)
    errors = _read_standard_errors(se, values)
    model_weights = _read_model_weights(weights, values)
    has_valid_weights = (np.isfinite(model_weights) & (model_weights >= 0)).all() and model_weights.any()
    if errors.shape != values.shape or model_weights.shape != (len(values),) or not has_valid_weights:
        raise JaxselError(f"There are {len(values)} models. Each needs a weight of 0 or more, and a row of any `se`.")
    model_estimates = Estimate(value=values.to_numpy(), se=errors.to_numpy())
    average = pool_external_estimates(model_estimates, model_weights, kind, has_se=se is not None)
    table = build_interval_table(average.estimate, compute_critical_value(level), values.columns)
    return record_excluded_weight(table, average.excluded_weight)


def _read_standard_errors(se: Any, values: pd.DataFrame) -> pd.DataFrame:
    """Return `se` as a table, aligned with `values` if it has labels. None gives NaN."""
    if se is None:
        return values * np.nan
    errors = pd.DataFrame(se, dtype=float)
    if not isinstance(se, pd.DataFrame | dict):
        return errors
    if not (values.index.isin(errors.index).all() and values.columns.isin(errors.columns).all()):
        raise JaxselError("`se` must have every row label and column label of `estimates`.")
    return errors.reindex_like(values)


def _read_model_weights(weights: Any, values: pd.DataFrame) -> np.ndarray:
    """Return `weights` as an array, in the order of the rows of `values` if it has their labels."""
    if isinstance(weights, pd.Series) and weights.index.is_unique and values.index.isin(weights.index).all():
        weights = weights[values.index]
    return np.asarray(weights, float)
