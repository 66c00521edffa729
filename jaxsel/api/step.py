"""Stepwise selection."""

from __future__ import annotations

import warnings
from typing import Any

from jaxsel.api.interop.statsmodels import read_global_model
from jaxsel.errors import JaxselError, JaxselWarning, check_choice, check_number
from jaxsel.fitting.inference.likelihood_ratio import resolve_test_name
from jaxsel.fitting.problem import Problem, build_problem
from jaxsel.fitting.quadrature_fallback import run_with_quadrature_fallback
from jaxsel.fitting.specification import Specification
from jaxsel.results.steps import Steps
from jaxsel.search.candidates.constraints import Names, Relation, read_constraints
from jaxsel.search.criteria import is_quasi, read_criterion
from jaxsel.search.stepwise import StepwiseSearch
from jaxsel.search.stepwise_path import StepwisePath, run_stepwise_search

_DEFAULT_ALPHA = 0.05


def step(
    formula: Any,
    data: Any = None,
    *,
    family: Any = "gaussian",
    link: str | None = None,
    weights: Any = None,
    dispersion: float | None = None,
    zero_inflation: str | None = None,
    quadrature_points: int | None = None,
    direction: str = "backward",
    criterion: Any = "AICc",
    alpha: float | None = None,
    fixed: Names | None = None,
    min_terms: int = 0,
    max_terms: int | None = None,
    max_correlation: float | None = None,
    requires: Relation | None = None,
    excludes: Relation | None = None,
) -> Steps:
    """Drop or add one term at a time, until no step improves the model.

    Args:
        direction: `"backward"` and `"both"` start from the global model, and `"forward"` from the fixed terms.
            `"both"` does too if the global model cannot be ranked.
        criterion: As for `dredge`, or `"F"` or `"LRT"` to move by the p-values of `drop1` and `add1`. With few
            groups a mixed model needs `"F"`.
        alpha: For `"F"` and `"LRT"`, the p-value below which a term is added, and above which it is dropped. The
            default is 0.05.

    The other arguments are those of `dredge`.
    """
    check_choice("direction", direction, ["backward", "forward", "both"])
    is_test = isinstance(criterion, str) and criterion.upper() in ("F", "LRT")
    if alpha is not None and not is_test:
        raise JaxselError("`alpha` is for criterion='F' or 'LRT'. Other criteria do not use p-values.")
    alpha = _DEFAULT_ALPHA if alpha is None else alpha
    check_number("alpha", alpha, 0, 1)
    score_criterion = "AIC" if is_test else criterion
    specification = Specification(
        family=family,
        link=link,
        weights=weights,
        dispersion=dispersion,
        zero_inflation=zero_inflation,
        quadrature_points=quadrature_points,
    )
    problem = build_problem(*read_global_model(formula, data, specification), is_quasi(score_criterion))
    constraints = read_constraints(problem.design, fixed, min_terms, max_terms, max_correlation, requires, excludes)
    test = resolve_test_name(str(criterion), problem) if is_test else None

    def run_search(problem: Problem) -> StepwisePath:
        search = StepwiseSearch(problem, constraints, read_criterion(score_criterion, problem), test, alpha)
        return run_stepwise_search(search, direction)

    path = run_with_quadrature_fallback(run_search, problem)
    steps = Steps(path)
    if failed_count := len(path.search.global_problem.failures):
        message = f"{failed_count:,} of the models on the way could not be fitted, and were passed over."
        warnings.warn(message, JaxselWarning, stacklevel=2)
    return steps
