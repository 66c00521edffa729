"""Dredge many responses on one design."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.analysis.simulation.sources import build_template_problem, read_response
from jaxsel.analysis.simulation.strategy_names import DEFAULT_LEVEL, read_strategies
from jaxsel.analysis.simulation.study import run_study
from jaxsel.data.rows import CompleteRows, check_columns
from jaxsel.data.tables import to_data_frame
from jaxsel.design.formula.syntax import Name, format_node
from jaxsel.errors import JaxselError, JaxselWarning, check_number
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.batches import MeasuredResponses
from jaxsel.fitting.specification import Specification
from jaxsel.results.simulation import Selections
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.candidates.constraints import Names, Relation, read_constraints
from jaxsel.search.criteria import is_quasi, read_criterion


def dredge_each(
    formula: str,
    data: Any,
    responses: Sequence[str],
    *,
    family: Any = "gaussian",
    link: str | None = None,
    weights: Any = None,
    zero_inflation: str | None = None,
    quadrature_points: int | None = None,
    criterion: str | Callable[..., Any] = "AICc",
    fixed: Names | None = None,
    min_terms: int = 0,
    max_terms: int | None = None,
    max_correlation: float | None = None,
    requires: Relation | None = None,
    excludes: Relation | None = None,
    max_hours: float = 2,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Selections:
    """Find the best model, the summed weights and the averaged coefficients of each of many responses.

    Args:
        formula: The global model without a response, such as `"~ a + b"`.
        responses: The names of their columns. Each uses the rows where it has a value.

    The other arguments are those of `dredge`.
    """
    check_number("max_hours", max_hours, 0, np.inf)
    if (response := read_response(formula)) is not None:
        raise JaxselError(
            f"The responses are the columns in `responses`, so the formula cannot have the response "
            f"{format_node(response)}. "
            "Start it with '~'."
        )
    table = to_data_frame(data)
    names = list(dict.fromkeys([responses] if isinstance(responses, str) else responses))
    if not names:
        raise JaxselError("`responses` must name at least one column.")
    check_columns(table, names)
    specification = Specification(
        family=family, link=link, weights=weights, zero_inflation=zero_inflation, quadrature_points=quadrature_points
    )
    problem = build_template_problem(formula, table, specification, names)
    constraints = read_constraints(problem.design, fixed, min_terms, max_terms, max_correlation, requires, excludes)
    y, trials = _read_responses(problem, table, names)
    strategies = read_strategies(
        [("best", criterion), ("average", criterion)], SimulationConfig(problem, constraints, DEFAULT_LEVEL)
    )
    select_batch = partial(_select_responses, MeasuredResponses(y, trials))
    resources = Resources(progress=progress, executor=executor)
    (best, average), failure_reason = run_study(strategies, select_batch, len(names), y.shape[1], resources, max_hours)
    if best is None or average is None:
        raise JaxselError(f"No response could be analysed. {failure_reason}")
    failed_indices = np.setdiff1d(np.arange(len(names)), best.replicate)
    if len(failed_indices):
        placeholder = problem.design.formula.format_text().split()[0]
        cause = failure_reason.replace(f"The response {placeholder} ", "It ")
        summary = f"{len(failed_indices):,} of {len(names):,} responses could not be analysed."
        warnings.warn(f"{summary} {names[failed_indices[0]]}: {cause}", JaxselWarning, stacklevel=2)
    row_counts = pd.Series((np.isfinite(y) & (problem.outcome.weights > 0)).sum(1), pd.Index(names, name="response"))
    ranked_problem = problem.with_dispersion(1.0) if is_quasi(criterion) else problem
    return Selections(problem, row_counts, best, average, read_criterion(criterion, ranked_problem).name)


def _select_responses(responses: MeasuredResponses, indices: range) -> MeasuredResponses:
    return responses.select(slice(indices.start, indices.stop))


def _read_responses(problem: Problem, table: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns `names` of `table` and their trials, validated by the family of `problem`. NaN is missing."""
    design = problem.design
    numeric_names = set(table.select_dtypes(["number", "bool"]).columns)
    for name in names:
        if name not in numeric_names and not isinstance(CompleteRows(table, [name]).get_column(name), np.ndarray):
            raise JaxselError(f"The response {name} must be a column of numbers.")
    y = table[names].to_numpy(float, na_value=np.nan)[design.row_indices].T.copy()
    if np.isinf(y).any():
        index, row = np.argwhere(np.isinf(y))[0]
        raise JaxselError(f"The response {names[index]} is infinite in {design.format_row_name(row)}.")
    trials = np.ones_like(y)
    if problem.capabilities.has_normal_errors:  # every finite response is valid
        return y, trials

    for index, name in enumerate(names):
        is_observed = np.isfinite(y[index])
        # A missing row gets the template's valid response, and weight 0.
        response_design = replace(
            design,
            encoder=replace(design.encoder, formula=replace(design.formula, response=Name(name))),
            response=np.where(is_observed, y[index], problem.outcome.y),
            weights=design.weights * is_observed,
        )
        outcome = problem.family.read_response(response_design)
        y[index] = np.where(is_observed, outcome.y, np.nan)
        trials[index] = outcome.trials
    return y, trials
