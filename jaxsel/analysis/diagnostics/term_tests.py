"""Test a model's terms: `drop1`, `add1`, and analysis of variance or deviance. The names are R's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxsel.design.coding import compute_margins, to_indices
from jaxsel.design.design import Design
from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference import hypotheses
from jaxsel.fitting.inference.comparability import align_rows
from jaxsel.fitting.inference.empty_cells import check_type_3_estimable
from jaxsel.fitting.inference.likelihood_ratio import NestedTests, compute_nested_tests, resolve_test_name
from jaxsel.fitting.inference.wald import (
    FTest,
    FTests,
    collect_f_tests,
    compute_f_test,
    compute_move_tests,
    compute_submodel_test,
)
from jaxsel.fitting.problem import Problem, build_problem
from jaxsel.search.criteria import read_criterion
from jaxsel.solvers.fits import FitStatistics, collect_statistics

TestedTerms = Int[np.ndarray, " tests"]

_ROMAN_NUMERALS = {"I": 1, "II": 2, "III": 3}
_LOGLIK_TOLERANCE = 1e-7  # relative, between two fits of one model to the same data


def drop1(model: FittedModel, test: Any) -> pd.DataFrame:
    """Return the `test` of each term of `model` that no other term of it contains."""
    is_margin = compute_margins(model.problem.design.formula)[model.terms].any(0)
    return _test_single_term_changes(model, model.terms[~is_margin[model.terms]], test, is_adding=False)


def add1(model: FittedModel, scope: Any, data: Any, weights: Any, test: Any) -> pd.DataFrame:
    """Return the `test` of each term of `scope` that `model` lacks, and whose margins it has.

    Without `data`, the terms come from the global formula. With it, `model` is refitted to `data` and `weights`.
    """
    scope_text = scope if scope is None or isinstance(scope, str) else " + ".join(scope)
    if data is not None and scope_text is None:
        raise JaxselError("`data` needs a `scope` with the terms to try, as in model.add1('a + b', data).")
    if weights is not None and data is None:
        raise JaxselError("`weights` needs `scope` and `data`. Without them `add1` uses the model's own weights.")
    if data is not None and scope_text is not None:
        extended_model = _refit_with_scope(model.refit_by_ml(), scope_text, data, weights)
        model = replace(extended_model, has_reml_inference=model.has_reml_inference)
    elif len(model.terms) == len(model.problem.design.formula.terms):
        raise JaxselError("`add1` needs the terms to try and their data, as in model.add1('a + b', data).")

    formula = model.problem.design.formula
    all_terms = np.arange(len(formula.terms))
    is_absent = ~np.isin(all_terms, model.terms)
    is_tested = is_absent & ~(compute_margins(formula) & is_absent).any(1)
    if scope_text and data is None:
        is_tested &= np.isin(all_terms, formula.find_terms(scope_text, "scope"))
    return _test_single_term_changes(model, np.flatnonzero(is_tested), test, is_adding=True)


def anova(model: FittedModel, kind: Any, test: Any, coding: Any) -> pd.DataFrame:
    """Return the `test` of each term of `model`, of the type `kind` (1, 2 or 3). `coding` names type 3's contrasts."""
    anova_type = _ROMAN_NUMERALS.get(str(kind), kind)
    check_choice("type", anova_type, [1, 2, 3])
    anova_type = int(anova_type)
    check_choice("coding", coding, [None, "sum", "treatment"])
    if coding == "sum" and anova_type != 3:
        raise JaxselError(f"coding='sum' is for type=3. Type {anova_type} tests use treatment contrasts.")
    test = resolve_test_name(test, model.problem)
    if anova_type == 3:
        check_type_3_estimable(model)
    if test == "LRT" or not model.problem.design.random:
        return _analyse_deviance(model.refit_by_ml(), anova_type, test, coding)

    def compute_likelihood_ratios() -> np.ndarray:
        return _analyse_deviance(model.refit_by_ml(), anova_type, "LRT", coding)["statistic"].to_numpy()

    inference_model = model.for_inference
    if anova_type == 3 and len(model.terms) > 1:
        wald_tests = _compute_marginal_wald_tests(inference_model, coding)
    else:
        wald_tests = _compute_nested_wald_tests(inference_model, anova_type)
    return _build_table(model, model.terms, collect_f_tests(wald_tests, compute_likelihood_ratios), test)


# Adding or dropping one term.


def _test_single_term_changes(model: FittedModel, terms: TestedTerms, test: Any, is_adding: bool) -> pd.DataFrame:
    """Return the `test`, log-likelihood and AIC of each model that differs from `model` by one of `terms`."""
    ml_model = model.refit_by_ml()
    problem = ml_model.problem
    test = resolve_test_name(test, problem)
    has_term = np.isin(np.arange(problem.term_count), model.terms)
    neighbour_masks = has_term ^ np.eye(problem.term_count, dtype=bool)[terms]
    current = collect_statistics([ml_model.fits])
    neighbours = _fit_models(problem, neighbour_masks)
    smaller, larger = (current, neighbours) if is_adding else (neighbours, current)
    if test == "F" and problem.design.random:
        table = _build_table(model, terms, compute_move_tests(model, neighbour_masks, smaller, larger), test)
    else:
        table = _tabulate_deviances(model, terms, smaller, larger, test, dispersion_fit=None)
    criterion = read_criterion("AIC", problem)
    table["loglik"] = neighbours.loglik
    table[criterion.name] = criterion.score(problem, neighbours)
    return table


def _refit_with_scope(model: FittedModel, scope: str, data: Any, weights: Any) -> FittedModel:
    """Return `model` within a problem on `data` and `weights` that also has the terms of `scope`."""
    formula = model.problem.design.formula
    added_terms = scope.rpartition("~")[2].strip().removeprefix(". +")
    specification = model.problem.specification._replace(weights=weights)
    problem = build_problem(f"{model.formula} + {added_terms}", data, specification)
    fixed_part = " + ".join(formula.labels[term] for term in model.terms) or "1"
    terms = problem.design.formula.find_terms(fixed_part, formula.format_right_side(model.terms))
    refitted = FittedModel(problem, np.sort(terms).astype(int))
    align_rows(model, refitted)
    if not np.isclose(refitted.fits.loglik[0], model.fits.loglik[0], rtol=_LOGLIK_TOLERANCE):
        raise JaxselError(f"These data and `weights` are not those that {model.formula} was fitted to.")
    return refitted


# Analysis of variance or deviance.


def _find_retained_terms(
    model: FittedModel, anova_type: int, contains: Bool[np.ndarray, "terms terms"]
) -> Bool[np.ndarray, "tests terms"]:
    """Return the terms that each term of `model` is adjusted for: the earlier ones (type 1), or all that lack it.

    `contains[i, j]` is whether term i contains term j.
    """
    all_terms = np.arange(model.problem.term_count)
    tested_terms = model.terms[:, None]
    is_retained = all_terms < tested_terms if anova_type == 1 else ~contains.T[model.terms]
    return is_retained & np.isin(all_terms, model.terms) & (all_terms != tested_terms)


def _analyse_deviance(model: FittedModel, anova_type: int, test: str, coding: str | None) -> pd.DataFrame:
    """Return the `test` of each term of `model`, from a pair of fits with and without the term."""
    problem = model.problem
    full_fit = collect_statistics([model.fits])
    if anova_type == 3:
        smaller = _fit_without_each_term(model, coding)
        larger = full_fit
    else:
        is_retained = _find_retained_terms(model, anova_type, compute_margins(problem.design.formula))
        smaller = _fit_models(problem, is_retained)
        larger = _fit_models(problem, is_retained | np.eye(problem.term_count, dtype=bool)[model.terms])
    return _tabulate_deviances(model, model.terms, smaller, larger, test, dispersion_fit=full_fit)


def _fit_without_each_term(model: FittedModel, coding: str | None) -> FitStatistics:
    """Return the fits of `model` without each term's columns. The terms that contain it stay, so `coding` matters."""
    problem = model.problem
    design = _recode_design(problem.design, coding)
    if design is not problem.design:
        problem = problem.with_design(design)
    columns = problem.get_columns(model.terms[None])
    is_dropped = design.coding.term_of_column[columns] == model.terms[:, None]
    padding_last = is_dropped.argsort(axis=1, kind="stable")
    remaining_columns = np.take_along_axis(np.where(is_dropped, -1, columns), padding_last, axis=1)
    return collect_statistics(problem.fit_columns(remaining_columns))


def _compute_marginal_wald_tests(model: FittedModel, coding: str | None) -> Iterator[FTest]:
    """Yield the type 3 F test of each term of the mixed `model`, under the contrasts `coding`."""
    problem = model.problem
    x = hypotheses.standardize_design(problem)[:, model.columns]
    recoded_x = hypotheses.standardize_design(problem, _recode_design(problem.design, coding).x)[:, model.columns]
    triangle = np.asarray(np.linalg.qr(np.hstack([x, recoded_x]), mode="r"))
    reduced_x, reduced_recoded_x = np.hsplit(triangle, 2)
    for term in model.terms:
        yield compute_f_test(model, hypotheses.build_marginal_contrasts(model, reduced_x, reduced_recoded_x, term))


def _compute_nested_wald_tests(model: FittedModel, anova_type: int) -> Iterator[FTest]:
    """Yield the F test of each term of the mixed `model`, adjusted for the terms that `anova_type` retains.

    A linear mixed model's tests all use its own fit. A GLMM's refit the retained terms with the tested one.
    """
    problem = model.problem
    triangle = hypotheses.reduce_design(problem)
    if problem.is_linear_mixed:
        contains = hypotheses.find_containment(problem)
    else:
        contains = compute_margins(problem.design.formula)
    for term, is_retained in zip(model.terms, _find_retained_terms(model, anova_type, contains)):
        retained_terms = np.flatnonzero(is_retained)
        retains_all_others = len(retained_terms) + 1 == len(model.terms)
        if problem.is_linear_mixed and (anova_type == 1 or not retains_all_others):
            contrasts = hypotheses.build_sequential_contrasts(model, triangle[:, model.columns], term, retained_terms)
            yield compute_f_test(model, contrasts)
        else:
            larger_model = model if retains_all_others else replace(model, terms=np.union1d(retained_terms, term))
            yield compute_submodel_test(larger_model, retained_terms, triangle)


def _recode_design(design: Design, coding: str | None) -> Design:
    """Return `design` with contrasts that sum to zero, unless `coding` is "treatment" or contrasts cannot matter."""
    if coding == "treatment" or not design.values:
        return design
    return replace(design, x=design.encoder.build_matrix(design.values, len(design.x), to_zero=True))


# Fits and tables.


def _fit_models(problem: Problem, term_masks: Bool[np.ndarray, "models terms"]) -> FitStatistics:
    return collect_statistics(problem.fit(to_indices(term_masks)))


def _build_table(model: FittedModel, terms: TestedTerms, results: NestedTests | FTests, test: str) -> pd.DataFrame:
    """Return the `results` of `test` as a table, indexed by the labels of `terms`."""
    index = pd.Index([model.problem.design.formula.labels[term] for term in terms], name="term")
    table = pd.DataFrame(results._asdict(), index)
    table.attrs["test"] = test
    return table


def _tabulate_deviances(
    model: FittedModel,
    terms: TestedTerms,
    smaller: FitStatistics,
    larger: FitStatistics,
    test: str,
    dispersion_fit: FitStatistics | None,
) -> pd.DataFrame:
    """Return the `test` of `smaller` against `larger` for each of `terms`, with any change in the deviance.

    An F test takes its dispersion from `dispersion_fit` or, if that is None, from `larger`.
    """
    problem = model.problem
    table = _build_table(model, terms, compute_nested_tests(problem, smaller, larger, test, dispersion_fit), test)
    if not (problem.design.random or problem.family.auxiliary):
        table["sum_sq" if problem.is_linear else "deviance"] = (smaller.deviance - larger.deviance).clip(0)
    return table
