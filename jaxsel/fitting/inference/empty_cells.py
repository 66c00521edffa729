"""Find the interactions that the data cannot estimate in full, and name the cause."""

from __future__ import annotations

import numpy as np

from jaxsel.design.coding import compute_margins
from jaxsel.design.formula.values import Factor
from jaxsel.errors import JaxselError, format_list
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.hypotheses import orthogonalize, reduce_design

_MAX_NAMED_CELLS = 4


def describe_empty_cells(model: FittedModel, term: int | np.integer) -> str:
    """Return a clause that names the combinations of levels in `term` that have no row in `model`, or "" if none."""
    design = model.problem.design
    variables = {name: design.values.get(name) for name in design.formula.terms[term]}
    factors = {name: value for name, value in variables.items() if isinstance(value, Factor)}
    if not factors:
        return ""
    is_used = model.problem.outcome.weights > 0
    is_empty = np.ones([len(factor.levels) for factor in factors.values()], bool)
    is_empty[tuple(factor.codes[is_used] for factor in factors.values())] = False
    cells = [_format_cell(factors, level_codes) for level_codes in np.argwhere(is_empty)]
    if not cells:
        return ""
    return f"{design.formula.labels[term]} has no rows for {format_list(cells, _MAX_NAMED_CELLS)}"


def _format_cell(factors: dict[str, Factor], level_codes: np.ndarray) -> str:
    """Return the text for the cell in which `factors` have `level_codes`, such as "(f = a, h = u)"."""
    assignments = [f"{name} = {factor.levels[code]}" for (name, factor), code in zip(factors.items(), level_codes)]
    return f"({', '.join(assignments)})"


def check_type_3_estimable(model: FittedModel) -> None:
    """Raise if an interaction of `model` has an empty cell or an aliased column, so that no marginal mean exists."""
    problem = model.problem
    coding = problem.design.coding
    columns = coding.get_columns(model.terms[None])[0]
    has_margin = compute_margins(problem.design.formula)[np.ix_(model.terms, model.terms)].any(1)
    interactions = model.terms[has_margin]
    if len(interactions) == 0 or model.fits.rank[0] == len(columns):
        return

    usable_triangle = reduce_design(problem) * problem.scaling.is_usable
    _, is_independent = orthogonalize(usable_triangle[:, columns])
    aliased_columns = columns[~is_independent]
    for term in interactions:
        aliased_names = [coding.names[column] for column in aliased_columns if coding.term_of_column[column] == term]
        if aliased_names:
            label = problem.design.formula.labels[term]
            cause = describe_empty_cells(model, term) or f"{label} has the aliased columns {format_list(aliased_names)}"
            raise JaxselError(
                f"Type 3 tests are undefined, because {cause}. Use type=2, merge levels, or drop {label}."
            )
