"""Lay out the tables of results for printing and for export."""

from __future__ import annotations

import numpy as np
import pandas as pd

from jaxsel.design.coding import TermIndices, to_mask
from jaxsel.fitting.problem import Problem
from jaxsel.output.text.formatting import format_number, join_terms

LOGLIK_DECIMALS = 2  # also of information criteria and their differences
WEIGHT_DECIMALS = 3
_CRITERION_COLUMN_INDEX = 3  # in a selection's table, after `terms`, `df` and `loglik`


def flatten_table(table: pd.DataFrame | pd.Series, index_name: str | None = None) -> pd.DataFrame:
    """Return `table` with its tuples of terms as text and, given `index_name`, its index as leading columns.

    The levels of a MultiIndex keep their names.
    """
    table = pd.DataFrame(table)
    if index_name is not None:
        table = table.reset_index(names=index_name if table.index.nlevels == 1 else None, allow_duplicates=True)
    if "terms" not in table or table["terms"].dtype != object:
        return table
    return table.assign(terms=table["terms"].map(lambda cell: join_terms(cell) if isinstance(cell, tuple) else cell))


def rename_colliding_columns(coefficients: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Rename the columns of `coefficients`, such as `weight`, that share a name with a column of `table`."""
    return coefficients.rename(columns={name: f"{name} (coefficient)" for name in table.columns})


def drop_status_if_ok(table: pd.DataFrame) -> pd.DataFrame:
    """Return a selection's `table`, without its `status` column if every status is "ok"."""
    return table.drop(columns="status") if (table["status"] == "ok").all() else table


def format_model_table(
    problem: Problem, term_indices: TermIndices, table: pd.DataFrame, coefficients: pd.DataFrame
) -> pd.DataFrame:
    """Return the rows of a selection's `table` in MuMIn's layout, with a column for each term of `problem`.

    A cell holds the term's coefficient, or `+` for a factor or a term with several columns. `term_indices` and
    `coefficients` have a row for each row of `table`.
    """
    coding = problem.design.coding
    labels = problem.design.formula.labels

    def format_coefficients(column: int) -> pd.Series:
        return coefficients.iloc[:, column].map(format_number)

    columns = {"(Intercept)": format_coefficients(0)} if coding.has_intercept else {}
    for term, is_present in enumerate(to_mask(term_indices, problem.term_count).T):
        if is_present.any():
            cells = format_coefficients(coding.starts[term]) if _is_single_slope(problem, term) else "+"
            columns[labels[term]] = np.where(is_present, cells, "")
    is_fixed_secondary_column = ~coding.is_mean_column & (coding.term_of_column < 0)
    for column in np.flatnonzero(is_fixed_secondary_column).tolist():
        columns[coding.names[column]] = format_coefficients(column)
    term_table = rename_colliding_columns(pd.DataFrame(columns, table.index), table).replace("nan", "NaN")
    return pd.concat([term_table, format_ranking(table)], axis=1)


def _is_single_slope(problem: Problem, term: int) -> bool:
    """Return whether `term` has one column and no factor."""
    design = problem.design
    has_factor = any(variable in design.encoder.levels for variable in design.formula.terms[term])
    return bool(design.coding.widths[term] == 1) and not has_factor


def format_ranking(table: pd.DataFrame) -> pd.DataFrame:
    """Return a selection's `table` rounded for printing, without `terms` and without uninformative columns."""
    ranking = drop_status_if_ok(table).drop(columns="terms")
    decimal_counts = {"loglik": LOGLIK_DECIMALS}
    if table["weight"].notna().any():  # the criterion is then on the log-likelihood's scale
        criterion = table.columns[_CRITERION_COLUMN_INDEX]
        decimal_counts |= {"delta": LOGLIK_DECIMALS, "weight": WEIGHT_DECIMALS, criterion: LOGLIK_DECIMALS}
    else:
        ranking = ranking.drop(columns="weight")
    for name, decimal_count in decimal_counts.items():
        ranking[name] = [f"{value:.{decimal_count}f}".replace("nan", "NaN") for value in ranking[name]]
    return ranking
