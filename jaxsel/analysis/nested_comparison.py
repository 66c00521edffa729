"""Likelihood-ratio and F tests between two nested models, asymptotic or by a parametric bootstrap."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from jaxsel.analysis.resampling.driver import check_replicates
from jaxsel.analysis.resampling.parametric_test import simulate_null_statistics
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.comparability import check_nested, is_on_boundary
from jaxsel.fitting.inference.likelihood_ratio import compute_nested_tests
from jaxsel.fitting.inference.wald import collect_f_tests, compute_nested_f_test
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.solvers.fits import collect_statistics

_TIE_TOLERANCE = 1e-6  # on the likelihood-ratio statistic
_BOUNDARY_NOTE = "The smaller model has a variance on its boundary, so this p-value is too large. Give `replicates`."


@dataclass(frozen=True)
class ComparisonResult:
    """A `test` between the models with the formulas `smaller` and `larger`."""

    test: str
    smaller: str
    larger: str
    statistic: float
    df: int  # the number of extra parameters
    residual_df: float | None  # the denominator's, for an F test
    p_value: float
    notes: tuple[str, ...]


def compare_nested_models(
    smaller: FittedModel,
    larger: FittedModel,
    test: str,
    *,
    is_default_test: bool,
    replicates: int | None,
    seed: int,
    resources: Resources,
) -> ComparisonResult:
    """Return `test` of `smaller` against `larger`, by a parametric bootstrap unless `replicates` is None.

    If `is_default_test`, mixed models that differ only in fixed effects take the F test's p-value.
    """
    is_mixed = bool(larger.problem.design.random)
    if is_mixed and test == "F":
        result = _test_fixed_effects(smaller, larger)
    else:
        check_nested(smaller, larger)
        result = _compare_deviances(smaller, larger, test)
    if replicates is not None:
        result = _bootstrap_test(result, smaller, larger, replicates, seed, resources)
    elif result.df > larger.fits.rank[0] - smaller.fits.rank[0]:  # some extra parameters are not coefficients
        result = replace(result, notes=(_BOUNDARY_NOTE,))
    elif is_mixed and is_default_test and not is_on_boundary(smaller, larger):
        f_test = _test_fixed_effects(smaller, larger)
        note = (
            f"The p-value allows for the number of groups: it is that of F = {f_test.statistic:.4g} on {f_test.df} and "
            f"{f_test.residual_df:.4g} df. test='LRT' gives the chi-squared value, {result.p_value:.4g}."
        )
        result = replace(result, p_value=f_test.p_value, residual_df=f_test.residual_df, notes=(note,))
    return result


def _compare_deviances(smaller: FittedModel, larger: FittedModel, test: str) -> ComparisonResult:
    """Return the asymptotic `test` of `smaller` against `larger`."""
    tests = compute_nested_tests(
        larger.problem, collect_statistics([smaller.fits]), collect_statistics([larger.fits]), test
    )
    return ComparisonResult(
        test=test,
        smaller=smaller.formula,
        larger=larger.formula,
        statistic=float(tests.statistic[0]),
        df=int(tests.df[0]),
        residual_df=larger.residual_df if test == "F" else None,
        p_value=float(tests.p_value[0]),
        notes=(),
    )


def _test_fixed_effects(smaller: FittedModel, larger: FittedModel) -> ComparisonResult:
    """Return the F test between two mixed models. It uses only the estimates of `larger`, which may be by REML."""
    ml_smaller, ml_larger = smaller.refit_by_ml(), larger.refit_by_ml()
    check_nested(ml_smaller, ml_larger)
    if is_on_boundary(ml_smaller, ml_larger):
        raise JaxselError(
            f"An F test is for fixed effects, but {smaller.formula} and {larger.formula} also differ in their random "
            "terms, family or zero inflation. Use test='LRT', with `replicates`."
        )

    def compute_likelihood_ratio() -> np.ndarray:
        smaller_statistics = collect_statistics([ml_smaller.fits])
        larger_statistics = collect_statistics([ml_larger.fits])
        return compute_nested_tests(ml_larger.problem, smaller_statistics, larger_statistics, "LRT").statistic

    tests = collect_f_tests([compute_nested_f_test(ml_smaller, larger)], compute_likelihood_ratio)
    return ComparisonResult(
        test="F",
        smaller=smaller.formula,
        larger=larger.formula,
        statistic=float(tests.statistic[0]),
        df=int(tests.df[0]),
        residual_df=float(tests.denominator_df[0]),
        p_value=float(tests.p_value[0]),
        notes=(),
    )


def _bootstrap_test(
    result: ComparisonResult,
    smaller: FittedModel,
    larger: FittedModel,
    replicates: int,
    seed: int,
    resources: Resources,
) -> ComparisonResult:
    """Return `result` with its p-value from `replicates` responses drawn from `smaller`."""
    check_replicates(replicates, seed, 0)
    statistic = float(2 * (larger.fits.loglik - smaller.fits.loglik).clip(0)[0])
    null_statistics = simulate_null_statistics(smaller, larger, replicates, seed, resources)
    exceedance_count = (null_statistics >= statistic - _TIE_TOLERANCE).sum()
    return replace(
        result,
        statistic=statistic,
        p_value=float((1 + exceedance_count) / (1 + len(null_statistics))),
        notes=(f"The p-value is from a parametric bootstrap of {len(null_statistics):,} replicates.",),
    )
