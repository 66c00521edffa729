"""Summarise strategies' results over the replicates: performance measures, with their Monte Carlo errors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Shaped

from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.analysis.simulation.strategy_result import StrategyResult
from jaxsel.fitting.problem import Problem

ReplicateValues = Shaped[np.ndarray, "replicates *quantities"]

_SELECTION_THRESHOLD = 0.5  # an average counts as choosing the terms whose summed weight exceeds it


class PerformanceTables(NamedTuple):
    """The tables that `Simulation` documents."""

    summary: pd.DataFrame
    selection: pd.DataFrame
    coefficients: pd.DataFrame


class _MonteCarloEstimate(NamedTuple):
    """A measure, or an array of them, with its Monte Carlo standard error."""

    value: Any
    mcse: Any


class _Intervals(NamedTuple):
    """Confidence limits, which are NaN for a coefficient that is absent or has no interval."""

    lower: Float[np.ndarray, "replicates columns"]
    upper: Float[np.ndarray, "replicates columns"]

    @property
    def is_tested(self) -> Bool[np.ndarray, "replicates columns"]:
        return ~np.isnan(self.lower)

    @property
    def is_rejected(self) -> Bool[np.ndarray, "replicates columns"]:
        return (self.lower > 0) | (self.upper < 0)


@np.errstate(invalid="ignore")
def tabulate_performance(config: SimulationConfig, results: dict[str, StrategyResult]) -> PerformanceTables:
    """Return the performance of the strategies in `results`, by name, against the truth in `config`."""
    summaries = []
    selections = []
    coefficients = []
    for name, result in results.items():
        intervals = _compute_intervals(result)
        summaries.append(_tabulate_summary(config, name, result, intervals))
        selections.append(_tabulate_selection(config, name, result))
        coefficients.append(_tabulate_coefficients(config, name, result, intervals))
    return PerformanceTables(
        summary=pd.concat(summaries, ignore_index=True),
        selection=pd.concat(selections, ignore_index=True),
        coefficients=pd.concat(coefficients, ignore_index=True),
    )


def tabulate_estimates(problem: Problem, result: StrategyResult, key_name: str, keys: np.ndarray) -> pd.DataFrame:
    """Return a row for each replicate and coefficient of `result`. The column `key_name` has the replicates' `keys`."""
    names = np.array(problem.design.coding.distinct_names, object)
    intervals = _compute_intervals(result)
    return pd.DataFrame(
        {
            key_name: np.repeat(keys, len(names)),
            "coefficient": np.tile(names, len(keys)),
            "estimate": result.estimate.ravel(),
            "se": result.se.ravel(),
            "lower": intervals.lower.ravel(),
            "upper": intervals.upper.ravel(),
        }
    )


def count_separated_replicates(result: StrategyResult) -> int:
    """Return the number of replicates of `result` that have an infinite estimate."""
    return int(np.isinf(result.estimate).any(1).sum())


def describe_separation(problem: Problem, results: dict[str, StrategyResult], replicate_count: int) -> str:
    """Return a note on the replicates in `results` that have infinite estimates, or "" if none has."""
    counts = {name: count_separated_replicates(result) for name, result in results.items()}
    phrases = [f"{count:,} under {name!r}" for name, count in counts.items() if count]
    if not phrases:
        return ""
    cause = "separation or vanishing inflation" if problem.has_secondary_predictors else "separation"
    return (
        f"Some of the {replicate_count:,} data sets have infinite estimates, from {cause}: {', '.join(phrases)}. "
        "Those coefficients have no finite bias, variance or rmse, and their intervals cover every value."
    )


def _tabulate_summary(
    config: SimulationConfig, name: str, result: StrategyResult, intervals: _Intervals
) -> pd.DataFrame:
    """Return the row of `Simulation.summary` for the strategy `name`."""
    is_null_slope = (config.true_coefficients == 0) & (config.problem.design.coding.term_of_column >= 0)
    testable_counts = _is_testable(result)[:, is_null_slope].sum(1)
    tested_counts = intervals.is_tested[:, is_null_slope].sum(1)
    rejection_counts = intervals.is_rejected[:, is_null_slope].sum(1)
    is_true_model = ((result.term_weights > _SELECTION_THRESHOLD) == config.is_true_model_term).all(1)
    measures = {
        "true_model": _estimate_mean(is_true_model.astype(float)),
        "size": _estimate_mean(result.term_weights.sum(1)),
        "type_I_error": _estimate_ratio(rejection_counts, testable_counts),
        "conditional_type_I_error": _estimate_ratio(rejection_counts, tested_counts),
        "familywise_error": _estimate_ratio(rejection_counts > 0, testable_counts > 0),
        "prediction_error": _estimate_mean(result.prediction_error),
    }
    keys = {"strategy": [name], "replicates": len(result.replicate), "separated": count_separated_replicates(result)}
    return _build_table(keys, measures)


def _tabulate_selection(config: SimulationConfig, name: str, result: StrategyResult) -> pd.DataFrame:
    """Return the rows of `Simulation.selection` for the strategy `name`."""
    keys = {"strategy": name, "term": config.problem.design.formula.labels, "active": config.is_active_term}
    return _build_table(keys, {"rate": _estimate_mean(result.term_weights)})


def _tabulate_coefficients(
    config: SimulationConfig, name: str, result: StrategyResult, intervals: _Intervals
) -> pd.DataFrame:
    """Return the rows of `Simulation.coefficients` for the strategy `name`."""
    truth = config.true_coefficients
    assert truth is not None
    errors = result.estimate - truth
    bias = _estimate_mean(errors)
    is_covered = (intervals.lower <= truth) & (truth <= intervals.upper)
    measures = {
        "bias": bias,
        "variance": _estimate_variance(errors, bias.value),
        "rmse": _estimate_root_mean_square(errors),
        "mean_se": _estimate_mean(result.se),
        "coverage": _estimate_ratio(is_covered, intervals.is_tested),
        "rejection": _estimate_ratio(intervals.is_rejected, _is_testable(result)),
        "conditional_rejection": _estimate_ratio(intervals.is_rejected, intervals.is_tested),
    }
    keys = {"strategy": name, "coefficient": config.problem.design.coding.distinct_names, "truth": truth}
    return _build_table(keys, measures)


def _build_table(keys: dict[str, Any], measures: dict[str, _MonteCarloEstimate]) -> pd.DataFrame:
    """Return the columns `keys`, and then each of `measures` followed by its `_mcse` column."""
    columns = dict(keys)
    for name, measure in measures.items():
        columns[name] = measure.value
        columns[f"{name}_mcse"] = measure.mcse
    return pd.DataFrame(columns)


def _compute_intervals(result: StrategyResult) -> _Intervals:
    """Return the Wald intervals of `result`. An infinite estimate's is the whole real line."""
    centre = np.where(np.isinf(result.estimate), 0, result.estimate)
    half_width = result.se * result.critical_value
    return _Intervals(lower=centre - half_width, upper=centre + half_width)


def _is_testable(result: StrategyResult) -> Bool[np.ndarray, "replicates columns"]:
    """Return which coefficients the strategy of `result` would test if it selected them."""
    return ~np.isnan(result.critical_value)


@np.errstate(all="ignore")
def _estimate_ratio(numerators: ReplicateValues, denominators: ReplicateValues) -> _MonteCarloEstimate:
    """Return `sum(numerators) / sum(denominators)` over the replicates whose denominator is positive.

    Its Monte Carlo error is by the delta method.
    """
    is_included = denominators > 0
    numerators = np.where(is_included, numerators, 0)
    replicate_count = is_included.sum(0)
    total = denominators.sum(0)
    ratio = numerators.sum(0) / total
    sum_of_squares = ((numerators - ratio * denominators) ** 2).sum(0)
    mcse = np.sqrt(sum_of_squares * replicate_count / (replicate_count - 1)) / total
    return _MonteCarloEstimate(value=ratio, mcse=mcse)


def _estimate_mean(values: ReplicateValues) -> _MonteCarloEstimate:
    """Return the mean of `values`, without their NaNs but with their infinities."""
    return _estimate_ratio(values, ~np.isnan(values))


def _estimate_variance(values: ReplicateValues, mean: np.ndarray) -> _MonteCarloEstimate:
    """Return the unbiased variance of `values` around their `mean`. It is infinite if any value is."""
    replicate_count = (~np.isnan(values)).sum(0)
    squared_deviations = np.where(np.isinf(values), np.inf, (values - mean) ** 2)
    return _estimate_mean(squared_deviations * replicate_count / np.maximum(replicate_count - 1, 1))


def _estimate_root_mean_square(values: ReplicateValues) -> _MonteCarloEstimate:
    """Return the root mean square of `values`. Its Monte Carlo error is by the delta method."""
    mean_square = _estimate_mean(values**2)
    root = np.sqrt(mean_square.value)
    return _MonteCarloEstimate(value=root, mcse=mean_square.mcse / (2 * np.where(root > 0, root, 1)))
