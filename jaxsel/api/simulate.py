"""Compare ways of choosing a model, on data from a known one."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from jaxsel.analysis.resampling.driver import check_replicates
from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.analysis.simulation.performance import describe_separation
from jaxsel.analysis.simulation.simulator import Simulator, pool_generated_tables
from jaxsel.analysis.simulation.sources import build_template_problem, find_response_columns, read_true_coefficients
from jaxsel.analysis.simulation.strategy_names import (
    DEFAULT_ALPHA,
    DEFAULT_LEVEL,
    check_arguments_are_used,
    read_strategies,
)
from jaxsel.analysis.simulation.strategy_result import StrategyResult
from jaxsel.analysis.simulation.study import StudyResult, run_study
from jaxsel.data.tables import to_data_frame
from jaxsel.errors import JaxselError, JaxselWarning, check_number
from jaxsel.fitting.inference.intervals import compute_critical_value
from jaxsel.fitting.replicates.responses import read_generating_parameters
from jaxsel.fitting.specification import Specification
from jaxsel.results.simulation import Simulation
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.candidates.constraints import Names, Relation, read_constraints


def simulate(
    formula: str,
    data: Any,
    coefficients: Mapping[str, float],
    *,
    family: str = "gaussian",
    link: str | None = None,
    weights: Any = None,
    zero_inflation: str | None = None,
    quadrature_points: int | None = None,
    parameters: Mapping[str, Any] | None = None,
    strategies: Iterable[Any] | Mapping[str, Any] = ("full", "AICc", "average"),
    replicates: int = 1000,
    seed: int = 0,
    level: float = DEFAULT_LEVEL,
    alpha: float = DEFAULT_ALPHA,
    fixed: Names | None = None,
    max_terms: int | None = None,
    requires: Relation | None = None,
    excludes: Relation | None = None,
    max_hours: float = 2,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Simulation:
    """Draw data sets from a true model, analyse each by every strategy, and measure how they did.

    Args:
        formula: The global model. Its response is drawn, so a table need not have it, and a generator must not.
        data: The predictors: a table for all replicates, or a function of a NumPy `Generator` that gives a new one.
        coefficients: The true ones, by R's names. Those left out are 0.
        parameters: The family's `sigma`, `dispersion` or `theta`, and each random term's standard deviations under
            its grouping's name. Each is 1 by default.
        strategies: A list, or a dict by name, of: `"full"`; `"true"`; a submodel's formula; a criterion, for the best
            model by it; `"average"`, `"backward"`, `"forward"`, `"both"`, `"split"` or `"posi"`, each perhaps with a
            criterion, as in `"backward F"` or `("forward", CV(5))`; or one of `shrink`'s penalties.
        level: Of the intervals. A coefficient's test rejects if its interval leaves out 0.
        alpha: Of the steps' F or likelihood-ratio tests.

    The other arguments are those of `dredge`. `fixed`, `max_terms`, `requires` and `excludes` constrain the strategies
    that select or shrink. Beside those, `"full"`, `"true"` and formulas are unconstrained references.
    """
    check_replicates(replicates, seed, max_hours)
    check_number("alpha", alpha, 0, 1)
    compute_critical_value(level)  # validates `level`
    generator = data if callable(data) else None
    if generator is None:
        table = to_data_frame(data)
        row_count = len(table)
    elif isinstance(weights, str | None):
        table, row_count = pool_generated_tables(generator, seed)
    else:
        raise JaxselError("With a generator, `weights` must name one of its columns.")
    response_columns = find_response_columns(formula, table)
    _check_response_columns(response_columns, weights, is_generated=generator is not None)

    specification = Specification(
        family=family, link=link, weights=weights, zero_inflation=zero_inflation, quadrature_points=quadrature_points
    )
    problem = build_template_problem(formula, table, specification, response_columns)
    true_coefficients = read_true_coefficients(problem, coefficients)
    coefficients_by_name = dict(zip(problem.design.coding.distinct_names, true_coefficients))
    simulator = Simulator(
        problem=problem,
        true_parameters=read_generating_parameters(problem, coefficients_by_name, parameters or {}),
        seed=int(seed),
        row_count=row_count,
        generator=generator,
        weight_column=None if generator is None else weights,
    )

    constraints = read_constraints(
        problem.design, fixed=fixed, max_terms=max_terms, requires=requires, excludes=excludes
    )
    config = SimulationConfig(
        problem=problem, constraints=constraints, level=level, true_coefficients=true_coefficients
    )
    descriptions_by_name = _name_strategies(strategies)
    descriptions = list(descriptions_by_name.values())
    strategy_list = read_strategies(descriptions, config, alpha)
    check_arguments_are_used(descriptions, config, alpha)

    resources = Resources(progress=progress, executor=executor)
    study = run_study(strategy_list, simulator.draw_batch, int(replicates), row_count, resources, float(max_hours))
    results = _name_results(list(descriptions_by_name), study)
    if study.first_failure:
        message = f"Some data sets could not be analysed; see `summary`. The first: {study.first_failure}"
        warnings.warn(message, JaxselWarning, stacklevel=2)
    if separation_note := describe_separation(problem, results, int(replicates)):
        warnings.warn(separation_note, JaxselWarning, stacklevel=2)
    return Simulation(config, results, int(replicates), response_columns)


def _check_response_columns(response_columns: list[str], weights: Any, is_generated: bool) -> None:
    """Raise if the data's `response_columns`, which the drawn response replaces, are the `weights` or are generated."""
    if isinstance(weights, str) and weights in response_columns:
        raise JaxselError(f"`weights` names the response {weights}, which `simulate` draws.")
    if is_generated and response_columns:
        raise JaxselError(
            f"The generator returns the response {response_columns[0]}, but `simulate` draws the response from "
            "`coefficients`. Return only the predictors."
        )


def _name_strategies(strategies: Any) -> dict[Any, Any]:
    """Return the descriptions in `strategies` by name. It is a mapping, an iterable or a single description."""
    if isinstance(strategies, Mapping):
        descriptions_by_name = dict(strategies)
    else:
        is_collection = isinstance(strategies, Iterable) and not isinstance(strategies, str)
        descriptions = list(strategies) if is_collection else [strategies]
        descriptions_by_name = {_format_strategy_name(description): description for description in descriptions}
        if len(descriptions_by_name) < len(descriptions):
            raise JaxselError("Two strategies have the same name. Give them as a dict by name.")
    if not descriptions_by_name:
        raise JaxselError("`strategies` is empty.")
    return descriptions_by_name


def _format_strategy_name(description: Any) -> str:
    """Return the default name of the strategy `description`, such as "forward CV" for `("forward", CV(5))`."""
    if isinstance(description, str):
        return description
    if isinstance(description, tuple):
        return " ".join(map(_format_strategy_name, description))
    return getattr(description, "__name__", type(description).__name__)


def _name_results(names: list[str], study: StudyResult) -> dict[str, StrategyResult]:
    """Return the results of `study` by the strategies' `names`, or raise if a strategy has none."""
    results = {}
    for name, result in zip(names, study.results):
        if result is None:
            raise JaxselError(f"The strategy {name!r} could not analyse any data set. {study.first_failure}")
        results[name] = result
    return results
