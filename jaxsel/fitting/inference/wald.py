"""Wald F tests of a mixed model's fixed effects, with Satterthwaite's denominator degrees of freedom."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.comparability import align_rows
from jaxsel.fitting.inference.hypotheses import (
    Contrasts,
    build_nested_contrasts,
    build_sequential_contrasts,
    compute_qr_triangle,
    reduce_design,
)
from jaxsel.fitting.inference.likelihood_ratio import compute_nested_tests
from jaxsel.solvers.fits import FitStatistics

_MAX_UNDETERMINED_SHARE = 1e-8  # of a contrast's squared norm, in directions that the data do not determine
_EQUAL_DF_TOLERANCE = 1e-4  # relative


class FTest(NamedTuple):
    """One test. If `is_undetermined`, a tested coefficient is infinite, so there is no Wald statistic."""

    df: int
    denominator_df: float = np.nan
    statistic: float = np.nan
    is_undetermined: bool = False


class FTests(NamedTuple):
    """Several tests, with their p-values."""

    df: Int[np.ndarray, " tests"]
    statistic: Float[np.ndarray, " tests"]
    p_value: Float[np.ndarray, " tests"]
    denominator_df: Float[np.ndarray, " tests"]


def compute_f_test(model: FittedModel, contrasts: Contrasts, null_coefficients: np.ndarray | float = 0.0) -> FTest:
    """Return the test that `contrasts` of the standardised coefficients of `model` equal those of `null_coefficients`.

    The contrasts are rotated to be uncorrelated, and F is the mean of their squared t statistics.
    """
    df = len(contrasts)
    if df == 0 or not model.supports_inference:
        return FTest(df=df)
    if _is_undetermined(model, contrasts):
        return FTest(df=df, denominator_df=_compute_separated_df(model, contrasts), is_undetermined=True)

    estimates = model.fits.estimates
    assert estimates.basis_transform is not None
    eigenvalues, eigenvectors = np.linalg.eigh(estimates.cov[0] * estimates.covariance_scale[0])
    covariance_root = estimates.basis_transform[0] @ eigenvectors * np.sqrt(eigenvalues.clip(0))
    rotation, standard_errors, _ = np.linalg.svd(contrasts @ covariance_root, full_matrices=False)
    uncorrelated_contrasts = rotation.T @ contrasts
    t_statistics = uncorrelated_contrasts @ (model.standardized_coefficients - null_coefficients) / standard_errors
    denominator_df = _combine_df(model.compute_contrast_df(uncorrelated_contrasts))
    return FTest(df=df, denominator_df=denominator_df, statistic=float(np.mean(t_statistics**2)))


def _is_undetermined(model: FittedModel, contrasts: Contrasts) -> bool:
    """Return whether `contrasts` have a component in the directions that the fit of `model` does not determine."""
    null_projector = model.fits.estimates.null_projector
    if null_projector is None:
        return False
    unit_contrasts = contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True)
    return bool(np.trace(unit_contrasts @ null_projector[0] @ unit_contrasts.T) > _MAX_UNDETERMINED_SHARE)


def _compute_separated_df(model: FittedModel, contrasts: Contrasts) -> float:
    """Return the denominator df of `contrasts` if every row of `model` had the mean information.

    Separated rows have no working weight, but their groups still count as replicates.
    """
    information = model.information[0]
    probes = model.probe_variances(np.full(len(information), information.mean()))
    return _combine_df(probes.compute_df(probes.compute_variances(contrasts)))


def _combine_df(contrast_df: Float[np.ndarray, " contrasts"]) -> float:
    """Return Fai and Cornelius's denominator df for independent t statistics with `contrast_df`.

    For q statistics it is 2 + q / Σ 1 / (df - 2), at which F has the same mean as their mean square.
    """
    if np.allclose(contrast_df, contrast_df[0], rtol=_EQUAL_DF_TOLERANCE):
        return float(contrast_df.mean())
    if contrast_df.min() <= 2:  # that mean is infinite
        return 2.0
    return float(2 + len(contrast_df) / (1 / (contrast_df - 2)).sum())


def compute_submodel_test(
    larger: FittedModel, smaller_terms: np.ndarray, triangle: Float[np.ndarray, "reduced_rows columns"]
) -> FTest:
    """Return the test of `larger` against its submodel with `smaller_terms`. `triangle` is from `reduce_design`."""
    model = larger.for_inference
    x = triangle[:, model.columns]
    if len(model.terms) == 1:  # lmerTest uses the sequential basis for a model's only term
        contrasts = build_sequential_contrasts(model, x, model.terms[0], smaller_terms)
    else:
        smaller_columns = model.problem.get_columns(smaller_terms[None])[0]
        contrasts = build_nested_contrasts(model, x, triangle[:, smaller_columns])
    return compute_f_test(model, contrasts)


def compute_nested_f_test(smaller: FittedModel, larger: FittedModel) -> FTest:
    """Return the test of the fixed effects that `larger` adds to `smaller`. Their designs and offsets may differ."""
    smaller_rows, larger_rows = align_rows(smaller.refit_by_ml(), larger.refit_by_ml())
    model = larger.for_inference
    null_x = _stack_model_design(smaller, smaller_rows)
    x = _stack_model_design(model, larger_rows)

    # The null coefficients reproduce the difference of the offsets, which only the mean's rows of `x` have.
    offset_difference = smaller.problem.design.offset[smaller_rows] - model.problem.design.offset[larger_rows]
    stacked_offset = np.pad(offset_difference, (0, len(x) - len(offset_difference)))
    null_coefficients = np.linalg.lstsq(x, stacked_offset)[0]

    reduced_x, reduced_null_x = np.hsplit(compute_qr_triangle(np.hstack([x, null_x])), [x.shape[1]])
    intercept_count = int(model.problem.design.coding.has_intercept)
    tests_only_term = len(model.terms) == 1 and len(smaller.terms) == 0 and null_x.shape[1] == intercept_count
    if tests_only_term:  # as in `compute_submodel_test`
        contrasts = build_sequential_contrasts(model, reduced_x, model.terms[0], smaller.terms)
    else:
        contrasts = build_nested_contrasts(model, reduced_x, reduced_null_x)
    return compute_f_test(model, contrasts, null_coefficients)


def _stack_model_design(model: FittedModel, rows: Int[np.ndarray, " rows"]) -> Float[np.ndarray, "stacked_rows slots"]:
    """Return the standardised columns of `model` at `rows`, stacked by linear predictor."""
    problem = model.problem
    standardized = problem.scaling.standardize(problem.design.x[rows])[:, model.columns]
    return np.vstack(problem.design.coding.split_by_predictor(standardized, model.columns))


def collect_f_tests(tests: Iterable[FTest], get_likelihood_ratios: Callable[[], np.ndarray]) -> FTests:
    """Return `tests` as arrays, with p-values.

    An undetermined test's statistic is its entry of `get_likelihood_ratios()` divided by its `df`. That function is
    called only if there is such a test.
    """
    from scipy.special import fdtrc

    tests = list(tests)
    df = np.array([test.df for test in tests], int)
    denominator_df = np.array([test.denominator_df for test in tests], float)
    statistic = np.array([test.statistic for test in tests], float)
    is_undetermined = np.array([test.is_undetermined for test in tests], bool)
    if is_undetermined.any():
        statistic = np.where(is_undetermined, get_likelihood_ratios() / df.clip(1), statistic)
    p_value = fdtrc(df, denominator_df, statistic)
    return FTests(df=df, statistic=statistic, p_value=p_value, denominator_df=denominator_df)


def compute_move_tests(
    model: FittedModel, neighbor_masks: Bool[np.ndarray, "models terms"], smaller: FitStatistics, larger: FitStatistics
) -> FTests:
    """Return the F tests between the mixed `model` and its submodels or supermodels with `neighbor_masks`.

    `smaller` and `larger` are each pair's ML fits.
    """
    triangle = reduce_design(model.problem)
    tests = []
    for mask in neighbor_masks:
        terms = np.flatnonzero(mask)
        if len(terms) < len(model.terms):
            tests.append(compute_submodel_test(model, terms, triangle))
        else:
            tests.append(compute_submodel_test(replace(model, terms=terms), model.terms, triangle))
    return collect_f_tests(tests, lambda: compute_nested_tests(model.problem, smaller, larger, "LRT").statistic)
