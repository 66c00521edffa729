"""One table of checks on a model's assumptions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special, stats

from jaxsel.analysis.diagnostics.influence import compute_cooks_limit, compute_influence
from jaxsel.analysis.diagnostics.residuals import compute_residuals
from jaxsel.errors import JaxselError, format_list
from jaxsel.fitting.fitted import FittedModel
from jaxsel.models.sampling import clip_to_support

Residuals = Float[np.ndarray, " rows"]

_SIGNIFICANCE_LEVEL = 0.05
_SEED = 0
_MIN_RESIDUAL_DF = 3
_MAX_SHAPIRO_SAMPLE_SIZE = 5000
_NULL_SAMPLE_COUNT = 2000  # simulated for the Kolmogorov-Smirnov test
_MAX_NULL_SAMPLE_SIZE = 200
_MAX_LISTED_ROWS = 6
_RANK_TOLERANCE = 1e-10  # on a singular value, relative to the largest
_MIN_TAIL_PROBABILITY = 1e-15
_MIN_DENOMINATOR = 1e-300


class Check(NamedTuple):
    """A row of the table, whose columns have these names."""

    check: str
    statistic: float
    p_value: float
    reading: str


def run_diagnostics(model: FittedModel) -> pd.DataFrame:
    """Return the `statistic`, `p_value` and `reading` of each check that applies to `model`."""
    if model.residual_df < _MIN_RESIDUAL_DF or not np.isfinite(model.fits.loglik[0]):
        raise JaxselError("Diagnostics need a fitted model with at least three residual degrees of freedom.")
    problem = model.problem
    is_used = problem.outcome.weights > 0
    scores, is_normal = compute_normal_scores(model)
    residuals = scores[is_used]
    mean_columns = model.columns[problem.design.coding.is_mean_column[model.columns]]
    x = problem.scaling.standardize(problem.design.x)[np.ix_(is_used, mean_columns)]
    weighted_x = x * np.sqrt(problem.outcome.weights[is_used, None]) if problem.is_linear else x
    can_count_zeros = problem.capabilities.has_zeros and not problem.is_binary

    checks = []
    if is_normal:
        checks += _run_normality_tests(residuals)
    checks.append(_run_durbin_watson_test(residuals, _compute_orthonormal_basis(weighted_x)))
    slope_basis = _compute_orthonormal_basis(x - x.mean(0))
    if slope_basis.size:
        checks.append(_run_breusch_pagan_test(residuals, slope_basis))
    if can_count_zeros and problem.capabilities.is_discrete:
        checks.append(_run_overdispersion_test(model))
    if can_count_zeros and problem.has_distribution:
        checks.append(_run_excess_zeros_test(model))
    influence = compute_influence(model)
    checks.append(_run_outlier_test(model, influence))
    checks.append(_find_influential_rows(model, influence))
    return pd.DataFrame(checks).set_index("check")


def compute_normal_scores(model: FittedModel) -> tuple[Residuals, bool]:
    """Return residuals of `model`, and whether they are normal if it is true.

    They are Pearson residuals if the errors are normal or have no distribution, and otherwise Dunn and Smyth's
    randomised quantile residuals.
    """
    problem = model.problem
    capabilities = problem.capabilities
    if capabilities.has_normal_errors or not problem.has_distribution:
        return compute_residuals(model, "pearson"), capabilities.has_normal_errors
    distribution = _create_row_distribution(model)
    y = problem.outcome.y * problem.outcome.trials
    if capabilities.is_discrete:
        upper = distribution.cdf(y.round())
        lower = distribution.cdf(y.round() - 1)
    else:
        upper = distribution.cdf(y)
        lower = np.where(y > 0, upper, 0) if capabilities.has_zeros else upper
    probability = lower + np.random.default_rng(_SEED).random(len(y)) * (upper - lower)
    return special.ndtri(probability.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)), True


def _create_row_distribution(model: FittedModel) -> Any:
    """Return the distribution under `model` of each row's response, or of its number of successes."""
    problem = model.problem
    mean, zero_probability = model.components
    return problem.family.create_response_distribution(
        clip_to_support(problem.family, mean), zero_probability, model.auxiliary_parameters, problem.observation_sizes
    )


def _interpret_test(name: str, statistic: float, p_value: float, finding: str, alternative: str) -> Check:
    """Return a check that reads `finding` if `p_value` is significant, and otherwise denies the `alternative`."""
    reading = finding if p_value < _SIGNIFICANCE_LEVEL else f"No clear sign of {alternative}."
    return Check(check=name, statistic=statistic, p_value=p_value, reading=reading)


def _compute_orthonormal_basis(x: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows rank"]:
    left, singular_values, _ = np.linalg.svd(x, full_matrices=False)
    return left[:, singular_values > _RANK_TOLERANCE * singular_values.max(initial=0)]


def _run_normality_tests(residuals: Residuals) -> list[Check]:
    """Return the Shapiro-Wilk and Kolmogorov-Smirnov tests of `residuals`."""
    rng = np.random.default_rng(_SEED)
    sample = residuals
    if len(residuals) > _MAX_SHAPIRO_SAMPLE_SIZE:
        sample = rng.choice(residuals, _MAX_SHAPIRO_SAMPLE_SIZE, replace=False)
    results = {"Shapiro-Wilk": stats.shapiro(sample), "Kolmogorov-Smirnov": _run_lilliefors_test(residuals, rng)}
    finding = "The residuals do not have the distribution that the model assumes."
    return [
        _interpret_test(name, statistic, p_value, finding, "a wrong distribution")
        for name, (statistic, p_value) in results.items()
    ]


def _run_lilliefors_test(residuals: Residuals, rng: np.random.Generator) -> tuple[float, float]:
    """Return the Kolmogorov-Smirnov distance of `residuals` from normality, and its p-value.

    The mean and variance are estimated, so the null distribution is Lilliefors's. It is simulated from `rng`.
    """
    distance = float(_compute_distance_from_normal(residuals))
    sample_size = min(len(residuals), _MAX_NULL_SAMPLE_SIZE)
    null_distances = _compute_distance_from_normal(rng.normal(size=(_NULL_SAMPLE_COUNT, sample_size)))
    statistic = distance * _compute_stephens_factor(len(residuals))
    exceedance_count = (null_distances * _compute_stephens_factor(sample_size) >= statistic).sum()
    return distance, (exceedance_count + 1) / (_NULL_SAMPLE_COUNT + 1)


def _compute_distance_from_normal(samples: Float[np.ndarray, "*samples size"]) -> Any:
    """Return the largest gap between the normal cdf and the empirical cdf of each of the standardised `samples`."""
    size = samples.shape[-1]
    cdf = special.ndtr(np.sort(stats.zscore(samples, axis=-1, ddof=1)))
    return np.maximum(np.arange(1, size + 1) / size - cdf, cdf - np.arange(size) / size).max(-1)


def _compute_stephens_factor(sample_size: int) -> float:
    """Return Stephens's factor on the distance, which makes its null distribution nearly free of `sample_size`."""
    return np.sqrt(sample_size) - 0.01 + 0.85 / np.sqrt(sample_size)


def _run_durbin_watson_test(residuals: Residuals, basis: Float[np.ndarray, "rows rank"]) -> Check:
    """Return the two-sided test of `residuals`, by a normal distribution with the exact moments for this `basis`.

    The statistic is e'Ae / e'e, where A = D'D and D takes first differences. Its moments follow from the traces of MA
    and (MA)², where M projects on the residuals.
    """
    row_count, rank = basis.shape
    residual_df = row_count - rank
    statistic = (np.diff(residuals) ** 2).sum() / (residuals @ residuals)
    first_differences = np.diff(basis, axis=0)
    second_differences = np.diff(first_differences, axis=0, prepend=0, append=0)
    trace = 2 * (row_count - 1) - (first_differences**2).sum()
    trace_of_square = (
        2 * (3 * row_count - 4)
        - 2 * (second_differences**2).sum()
        + ((first_differences.T @ first_differences) ** 2).sum()
    )
    mean = trace / residual_df
    sd = np.sqrt(2 * (trace_of_square - trace * mean) / (residual_df * (residual_df + 2)))
    p_value = 2 * special.ndtr(-abs(statistic - mean) / sd)
    finding = f"Neighbouring rows' residuals are {'positively' if statistic < mean else 'negatively'} correlated."
    return _interpret_test("Durbin-Watson", statistic, p_value, finding, "correlation in row order")


def _run_breusch_pagan_test(residuals: Residuals, slope_basis: Float[np.ndarray, "rows rank"]) -> Check:
    """Return Koenker's studentised test: n times the R² of the squared `residuals` on the centred `slope_basis`."""
    centred_squares = residuals**2 - (residuals**2).mean()
    statistic = len(residuals) * ((centred_squares @ slope_basis) ** 2).sum() / (centred_squares @ centred_squares)
    p_value = special.chdtrc(slope_basis.shape[1], statistic)
    finding = "The residuals' spread changes with the predictors, so standard errors may be wrong."
    return _interpret_test("Breusch-Pagan", statistic, p_value, finding, "unequal spread")


def _run_overdispersion_test(model: FittedModel) -> Check:
    """Return the chi-squared test of the Pearson statistic of `model`."""
    pearson = (compute_residuals(model, "pearson") ** 2).sum()
    p_value = special.chdtrc(model.residual_df, pearson)
    consequence = (
        "The quasi-likelihood allows for it." if model.problem.dispersion else "Standard errors are too small."
    )
    finding = f"The counts vary more than the family allows. {consequence}"
    return _interpret_test("Overdispersion", pearson / model.residual_df, p_value, finding, "overdispersion")


def _run_excess_zeros_test(model: FittedModel) -> Check:
    """Return the one-sided test of the number of zeros against the number that `model` expects."""
    outcome = model.problem.outcome
    is_used = outcome.weights > 0
    zero_probability = _create_row_distribution(model).pmf(0)[is_used]
    frequency = outcome.weights[is_used] / outcome.trials[is_used]
    observed_count = frequency @ (outcome.y[is_used] == 0)
    expected_count = frequency @ zero_probability
    # The number of zeros is nearly binomial, with this many trials to match its variance.
    trial_count = max(np.ceil(expected_count**2 / max(frequency @ zero_probability**2, _MIN_DENOMINATOR)), 1)
    p_value = stats.binom.sf(observed_count - 1, trial_count, expected_count / trial_count)
    ratio = observed_count / max(expected_count, _MIN_DENOMINATOR)
    finding = f"There are {observed_count:.0f} zeros where the model expects {expected_count:.1f}."
    return _interpret_test("Excess zeros", ratio, p_value, finding, "too many zeros")


def _run_outlier_test(model: FittedModel, influence: pd.DataFrame) -> Check:
    """Return the Bonferroni test of the largest studentised residual in the `influence` table of `model`."""
    largest = influence["studentized"].abs().nlargest(1)
    statistic = float(largest.max())
    p_value = min(2 * model.problem.row_count * special.stdtr(model.test_df - 1, -statistic), 1.0)
    finding = f"Row {format_list([str(label) for label in largest.index])} fits badly."
    return _interpret_test("Outlier", statistic, p_value, finding, "an outlier")


def _find_influential_rows(model: FittedModel, influence: pd.DataFrame) -> Check:
    """Return a check, without a p-value, that lists the rows of `influence` with a large Cook's distance."""
    distance = influence["cooks_distance"].sort_values(ascending=False)
    limit = compute_cooks_limit(model, influence)
    labels = [str(label) for label in distance.index[distance > limit]]
    rows = f"rows {format_list(labels, _MAX_LISTED_ROWS)}" if labels else "no row"
    reading = f"Cook's distance is over {limit:.2g} in {rows}."
    return Check(check="Influential rows", statistic=distance.max(), p_value=np.nan, reading=reading)
