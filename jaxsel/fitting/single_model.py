"""The coefficients and predictions of one fitted model, computed as those of an average of one model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.fitting.averaging.estimates import AveragedEstimates, Estimate, compute_standardizing_factors
from jaxsel.fitting.averaging.moments import compute_mixture_moments
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.intervals import build_interval_table, compute_critical_value, compute_critical_values
from jaxsel.fitting.prediction.tables import Prediction, PredictRequest, build_prediction_table, compute_prediction
from jaxsel.fitting.reference_df import compute_coefficient_df, compute_prediction_df
from jaxsel.solvers.fits import ParameterEstimates


class CoefficientInference(NamedTuple):
    """A value for each column of a problem. `df` belongs to the t distribution of `estimate / se`."""

    estimate: Float[np.ndarray, " columns"]
    se: Float[np.ndarray, " columns"]
    df: Float[np.ndarray, " columns"]


def compute_model_coefficients(model: FittedModel, options: AveragingOptions, standardize: str | None) -> Estimate:
    """Return the estimate of `model` for every column of its problem, under `options` and `standardize`."""
    average, _ = _create_singleton_average(model, options)
    estimate = average.compute_coefficients()
    if standardize:
        return estimate.scale(compute_standardizing_factors(model.problem, standardize))
    return estimate


def infer_coefficients(model: FittedModel, standardize: str | None = None) -> CoefficientInference:
    """Return the reported estimates of `model`. `df` is NaN for a column that it lacks or cannot estimate."""
    model = model.for_inference
    options = AveragingOptions(partial_sd=standardize == "partial_sd")
    estimate = compute_model_coefficients(model, options, standardize)
    df = np.where(np.isnan(estimate.value), np.nan, compute_coefficient_df(model))
    return CoefficientInference(estimate=estimate.value, se=estimate.se, df=df)


def tabulate_coefficients(model: FittedModel, level: float, standardize: str | None) -> pd.DataFrame:
    """Return the coefficients of `model`, with their tests and their intervals at `level`."""
    design = model.problem.design
    columns = design.coding.get_columns(model.terms[None])[0]
    names = [design.coding.names[column] for column in columns]
    inference = infer_coefficients(model, standardize)
    estimate = Estimate(value=inference.estimate[columns], se=inference.se[columns])
    if not design.random:
        return build_interval_table(estimate, compute_critical_value(level, model.test_df), names, model.test_df)
    df = inference.df[columns]
    return build_interval_table(estimate, compute_critical_values(level, df), names, df).assign(df=df)


def predict_model(model: FittedModel, options: AveragingOptions, request: PredictRequest) -> Prediction:
    """Return the prediction of `model` for `request`, with its estimates transformed by `options`."""
    average, estimates = _create_singleton_average(model, options)
    return compute_prediction(average, lambda function: function(np.ones(1), estimates), model.terms.tolist(), request)


def tabulate_predictions(model: FittedModel, request: PredictRequest) -> pd.DataFrame:
    """Return the reported predictions of `model` for `request`, with intervals from its reference distribution."""
    model = model.for_inference
    prediction = predict_model(model, AveragingOptions(), request)
    critical_values = compute_critical_values(request.level, compute_prediction_df(model, request))
    return build_prediction_table([prediction], request._replace(critical_value=critical_values))


def _create_singleton_average(
    model: FittedModel, options: AveragingOptions
) -> tuple[AveragedEstimates, ParameterEstimates]:
    """Return the average in which `model` has weight 1, and its estimates after `options`."""
    problem = model.problem
    estimates = options.apply(problem, model.fits.estimates, model.fits.rank)
    average = AveragedEstimates(
        problem=problem,
        moments=compute_mixture_moments(estimates, np.ones(1), problem.solver.scaling),
        importance=np.bincount(model.terms, minlength=problem.term_count).astype(float),
    )
    return average, estimates
