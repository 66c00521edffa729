"""Read a study's inputs: a formula whose response is supplied later, and the true coefficients."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.design.formula.syntax import Call, Node, find_names, parse
from jaxsel.errors import JaxselError, check_number, create_unknown_name_error
from jaxsel.fitting.problem import Problem, build_problem
from jaxsel.fitting.replicates.responses import create_placeholder_response
from jaxsel.fitting.specification import Specification
from jaxsel.models.registry import get_model_class

_MAX_COEFFICIENT = 1e100


def read_response(formula: Any) -> Node | None:
    """Return the left side of `formula`, or None if it has none."""
    if not isinstance(formula, str) or formula.count("~") != 1:
        raise JaxselError("The formula must be text such as 'y ~ a + b' or '~ a + b'.")
    left_side = formula.partition("~")[0].strip()
    return parse(left_side) if left_side else None


def find_response_columns(formula: Any, table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` that only the left side of `formula` reads."""
    response = read_response(formula)
    if response is None:
        return []
    predictor_names: set[str] = set()
    if isinstance(response, Call):
        if response.function == "cbind":
            raise JaxselError("`simulate` draws the response, so it cannot be cbind(). Give the trials as `weights`.")
        predictor_names.update(find_names(parse(formula.partition("~")[2])))
    response_names = dict.fromkeys(find_names(response))
    return [name for name in response_names if name in table.columns and name not in predictor_names]


def build_template_problem(
    formula: str, table: pd.DataFrame, specification: Specification, excluded_columns: list[str]
) -> Problem:
    """Return the problem of `formula` with a placeholder response. `.` does not cover the `excluded_columns`."""
    family = get_model_class(specification.family).bind(specification.link)
    if family.capabilities.has_shared_dispersion and specification.dispersion is None:
        raise JaxselError(f"The {family.name} family needs one data set to take its dispersion from. Use another.")
    left_side, right_side = (side.strip() for side in formula.split("~"))
    response_name = left_side if left_side.isidentifier() else _create_response_name(table)
    placeholder = create_placeholder_response(family.mean_bounds, family.capabilities.is_discrete, len(table))
    table = table.drop(columns=excluded_columns).assign(**{response_name: placeholder})
    return build_problem(f"{response_name} ~ {right_side}", table, specification)


def _create_response_name(table: pd.DataFrame) -> str:
    """Return a name that no column of `table` has."""
    name = "y"
    while name in table.columns:
        name += "_"
    return name


def read_true_coefficients(problem: Problem, coefficients: Any) -> Float[np.ndarray, " columns"]:
    """Return a value for each column of `problem`, from `coefficients` by name, and 0 for those that it omits.

    The parts of an interaction's name may be in any order.
    """
    if not hasattr(coefficients, "items"):
        raise JaxselError("`coefficients` takes the true values by name, such as {'(Intercept)': 1, 'x': 0.5}.")
    names = problem.design.coding.distinct_names
    column_by_parts = {frozenset(name.split(":")): column for column, name in enumerate(names)}
    values = np.zeros(len(names))
    for name, value in coefficients.items():
        parts = frozenset(str(name).split(":"))
        if parts not in column_by_parts:
            raise create_unknown_name_error("coefficient", name, names)
        check_number(name, value, -_MAX_COEFFICIENT, _MAX_COEFFICIENT)
        values[column_by_parts[parts]] = value
    return values
