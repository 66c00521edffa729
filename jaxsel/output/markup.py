"""Render tables as Markdown and LaTeX, with names from the data escaped."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from jaxsel.output.latex import escape_latex
from jaxsel.output.text.formatting import format_number, replace_unprintable
from jaxsel.output.text.tables import LOGLIK_DECIMALS, WEIGHT_DECIMALS

_DECIMALS_BY_COLUMN: dict[object, int] = {
    **dict.fromkeys(["loglik", "delta", "AIC", "AICc", "BIC", "QAIC", "QAICc"], LOGLIK_DECIMALS),
    "weight": WEIGHT_DECIMALS,
}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~^$@]|:(?=//)")  # the colon of a URL would start an automatic link


class FormattedTable(NamedTuple):
    """A table's cells as strings. `is_numeric` has an entry for each column."""

    header: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]


def format_cells(
    table: pd.DataFrame, escape_text: Callable[[str], str] = str, escape_number: Callable[[str], str] = str
) -> FormattedTable:
    """Return `table` with rounded floats passed through `escape_number`, and other values through `escape_text`.

    A missing value gives an empty cell.
    """

    def format_cell(value: Any, column: object) -> str:
        if pd.isna(value):
            return ""
        if isinstance(value, float):
            return escape_number(_format_float(value, column))
        return escape_text(replace_unprintable(value))

    return FormattedTable(
        header=[escape_text(replace_unprintable(column)) for column in table.columns],
        rows=[list(map(format_cell, row, table.columns)) for row in table.itertuples(index=False)],
        is_numeric=[dtype.kind in "iuf" for dtype in table.dtypes],
    )


def _format_float(value: float, column: object) -> str:
    if column in _DECIMALS_BY_COLUMN:
        return f"{value:.{_DECIMALS_BY_COLUMN[column]}f}"
    return format_number(value)


def to_markdown(table: pd.DataFrame) -> str:
    """Return `table` as a Markdown pipe table."""
    cells = format_cells(table, escape_text=_escape_markdown)
    alignments = ["---:" if is_numeric else ":---" for is_numeric in cells.is_numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in [cells.header, alignments, *cells.rows])


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def to_latex(table: pd.DataFrame) -> str:
    """Return `table` as a LaTeX `tabular` that needs no package."""
    cells = format_cells(table, escape_text=escape_latex, escape_number=_typeset_minus_signs)
    alignments = "".join("r" if is_numeric else "l" for is_numeric in cells.is_numeric)
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        _join_latex_row(cells.header),
        r"\hline",
        *map(_join_latex_row, cells.rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _join_latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _typeset_minus_signs(number: str) -> str:
    return number.replace("-", "$-$")
