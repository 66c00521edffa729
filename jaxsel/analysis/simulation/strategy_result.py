"""The record in which every strategy reports, and how fitted models are converted to it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.analysis.resampling.choices import Choice
from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.design.coding import TermIndices, to_mask
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.divergence import ReplicateAverages, compute_limit_coefficients, find_divergences
from jaxsel.fitting.single_model import infer_coefficients
from jaxsel.solvers.fits import ParameterEstimates, Status


class StrategyResult(NamedTuple):
    """One strategy's results in some replicates.

    Attributes:
        replicate: The replicates' indices.
        term_weights: 1 for a chosen term and 0 for another. An average has its summed model weights.
        estimate: In the data's units. It is 0 if absent, NaN if undetermined, and may be infinite.
        se: NaN if the estimate is absent, and infinite if that is.
        critical_value: An interval's half-width in standard errors, or NaN if the strategy gives no interval.
        prediction_error: The mean square error of the predicted means, or NaN if the truth is unknown.
    """

    replicate: Int[np.ndarray, " replicates"]
    term_weights: Float[np.ndarray, "replicates terms"]
    estimate: Float[np.ndarray, "replicates columns"]
    se: Float[np.ndarray, "replicates columns"]
    critical_value: Float[np.ndarray, "replicates columns"]
    prediction_error: Float[np.ndarray, " replicates"]


def concatenate_results(results: list[StrategyResult]) -> StrategyResult | None:
    """Return `results` as one, in the order of the replicates, or None if there are none."""
    if not results:
        return None
    order = np.argsort(np.concatenate([result.replicate for result in results]))
    return StrategyResult._make(np.concatenate(field)[order] for field in zip(*results))


def create_single_result(
    replicate: int,
    term_weights: Float[np.ndarray, " terms"],
    estimate: Float[np.ndarray, " columns"],
    se: Float[np.ndarray, " columns"],
    critical_value: Float[np.ndarray, " columns"],
    prediction_error: float = np.nan,
) -> StrategyResult:
    """Return the result of one `replicate`, whose arrays gain a leading axis."""
    return StrategyResult(
        replicate=np.array([replicate]),
        term_weights=term_weights[None],
        estimate=estimate[None],
        se=se[None],
        critical_value=critical_value[None],
        prediction_error=np.array([prediction_error]),
    )


def create_linear_result(
    config: SimulationConfig,
    replicates: Int[np.ndarray, " replicates"],
    term_weights: Float[np.ndarray, "replicates terms"],
    estimates: ParameterEstimates,
    residual_df: np.ndarray,
) -> StrategyResult:
    """Return the result of one linear model, or average, in each of `replicates`.

    `estimates` are in the scaling of the problem of `config`, and have a slot for every column.
    """
    scaling = config.problem.scaling
    intercept_count = int(config.problem.design.coding.has_intercept)
    to_data_units = np.diag(1 / scaling.scale)
    to_data_units[:intercept_count] = scaling.origin
    estimate = estimates.coef @ to_data_units.T
    estimate[:, :intercept_count] += scaling.response_shift

    # A coefficient's variance is the inner product of the covariance with the outer product of its row of the map.
    outer_products = (to_data_units[:, None] * to_data_units[:, :, None]).reshape(len(to_data_units), -1)
    variance = estimates.cov.reshape(len(replicates), -1) @ outer_products.T * estimates.covariance_scale[:, None]
    se = np.where(estimates.columns >= 0, np.sqrt(variance.clip(0)), np.nan)

    if config.scorer is None:
        prediction_error = np.full(len(replicates), np.nan)
    else:
        prediction_error = config.scorer.compute_linear_errors(replicates, estimates.coef)
    return StrategyResult(
        replicate=replicates,
        term_weights=term_weights,
        estimate=estimate,
        se=se,
        critical_value=np.broadcast_to(config.compute_critical_values(residual_df)[:, None], se.shape),
        prediction_error=prediction_error,
    )


def create_model_result(config: SimulationConfig, model: FittedModel, replicate: int) -> StrategyResult:
    """Return the result that reports `model`, fitted to `replicate`, as `fit` would."""
    if model.fits.status[0] >= Status.TOO_FEW_ROWS:
        raise JaxselError("The chosen model cannot be fitted.")
    model = model.for_inference
    problem = model.problem
    term_indices = model.terms[None]
    estimate, se, df = infer_coefficients(model)
    has_column = _get_column_masks(problem, term_indices)[0]
    result = create_single_result(
        replicate=replicate,
        term_weights=to_mask(term_indices, problem.term_count)[0].astype(float),
        estimate=np.where(has_column, estimate, 0),
        se=np.where(has_column, se, np.nan),
        # A NaN critical value would mean that the strategy has no test.
        critical_value=config.compute_critical_values(np.where(np.isnan(df), np.inf, df)),
    )
    choice = Choice(problem_index=0, problem=problem, term_indices=term_indices, fits=model.fits, weight=np.ones(1))
    return add_limits_and_error(config, result, [choice])


def create_constant_response_result(config: SimulationConfig, choice: Choice, replicate: int) -> StrategyResult:
    """Return the result of the limiting fit `choice` to `replicate`, whose response is at one bound in every row."""
    problem = choice.problem
    has_column = _get_column_masks(problem, choice.term_indices)[0]
    result = create_single_result(
        replicate=replicate,
        term_weights=to_mask(choice.term_indices, problem.term_count)[0].astype(float),
        estimate=np.where(has_column, np.nan, 0),
        se=np.full(len(has_column), np.nan),
        critical_value=np.full(len(has_column), config.normal_critical_value),
    )
    return add_limits_and_error(config, result, [choice])


def add_limits_and_error(config: SimulationConfig, result: StrategyResult, choices: list[Choice]) -> StrategyResult:
    """Return one replicate's `result` with the infinite estimates and prediction error of the weighted `choices`."""
    replicate = int(result.replicate[0])
    is_undetermined = np.isnan(result.estimate)
    limit_averages = ReplicateAverages(1, result.estimate.shape[1])
    weighted_means = []
    for choice in choices:
        problem = choice.problem
        divergences = find_divergences(problem, choice.fits)
        if is_undetermined.any():
            has_column = _get_column_masks(problem, choice.term_indices)
            coefficients = np.where(has_column, compute_limit_coefficients(problem, choice.fits, divergences), 0)
            limit_averages.add(np.zeros(len(coefficients), int), choice.weight, coefficients)
        if config.scorer is not None:
            means = config.scorer.predict_means(replicate, problem, choice.fits.estimates, divergences)
            weighted_means.append(choice.weight @ means)
    limits = limit_averages.compute()
    is_infinite = np.isinf(limits) & is_undetermined
    error = np.nan if config.scorer is None else config.scorer.compute_error(replicate, np.sum(weighted_means, axis=0))
    return result._replace(
        estimate=np.where(is_infinite, limits, result.estimate),
        se=np.where(is_infinite, np.inf, result.se),
        prediction_error=np.array([error]),
    )


def _get_column_masks(problem: Problem, term_indices: TermIndices) -> Bool[np.ndarray, "models columns"]:
    """Return which columns of `problem` each model of `term_indices` has, including unusable ones."""
    return to_mask(problem.design.coding.get_columns(term_indices), problem.column_count)
