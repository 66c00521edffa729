"""Likelihood-ratio and F tests between nested models. A mixed model's F tests are in `wald.py`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import FitStatistics


class NestedTests(NamedTuple):
    """The tests of some pairs of nested models. `statistic` and `p_value` are NaN where `df` is not positive."""

    df: Int[np.ndarray, " tests"]
    statistic: Float[np.ndarray, " tests"]
    p_value: Float[np.ndarray, " tests"]


def resolve_test_name(test: str | None, problem: Problem) -> str:
    """Return "F" or "LRT" for the argument `test`, which ignores case and may be R's "Chisq".

    The default is "F" if `problem` estimates a dispersion or has random terms, and otherwise "LRT".
    """
    supports_f_test = problem.estimates_dispersion or bool(problem.design.random)
    if test is None:
        return "F" if supports_f_test else "LRT"
    name = str(test).upper()
    if name == "CHISQ":
        name = "LRT"
    check_choice("test", name, ["F", "LRT"])
    if name == "F" and not supports_f_test:
        raise JaxselError("An F test needs a model with an estimated dispersion or a random term. Use 'LRT'.")
    return name


def compute_nested_tests(
    problem: Problem,
    smaller: FitStatistics,
    larger: FitStatistics,
    test: str,
    dispersion_fit: FitStatistics | None = None,
) -> NestedTests:
    """Return the `test`, "F" or "LRT", of each fit in `smaller` against the corresponding fit in `larger`.

    `dispersion_fit` supplies the dispersion and the residual degrees of freedom. It defaults to `larger`.
    """
    from scipy.special import chdtrc, fdtrc

    if dispersion_fit is None:
        dispersion_fit = larger
    if test == "F" or (problem.estimates_dispersion and not problem.is_linear):
        chi_squared = (smaller.deviance - larger.deviance) / dispersion_fit.dispersion
    else:
        chi_squared = 2 * (larger.loglik - smaller.loglik)
        if problem.dispersion is not None:
            chi_squared = chi_squared / problem.dispersion
    df = larger.df - smaller.df
    chi_squared = np.where(df > 0, chi_squared.clip(0), np.nan)

    if test == "F":
        f_statistic = chi_squared / df
        residual_df = problem.row_count - dispersion_fit.rank
        return NestedTests(df=df, statistic=f_statistic, p_value=fdtrc(df, residual_df, f_statistic))
    return NestedTests(df=df, statistic=chi_squared, p_value=chdtrc(df, chi_squared))
