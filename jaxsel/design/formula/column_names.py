"""Name the columns of a numeric variable as R's `model.matrix` does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from jaxsel.data.rows import CompleteRows
from jaxsel.design.formula.evaluate import TransformStates, count_columns
from jaxsel.design.formula.syntax import Call, Name, Node, walk


def list_column_suffixes(node: Node, column_count: int, rows: CompleteRows, states: TransformStates) -> list[str]:
    """Return what each of the `column_count` columns of the variable `node` appends to its label.

    `cbind` names a column by its keyword or its column name, and elementwise functions keep the names. Other matrices
    are numbered. Unlike in R, repeated names are replaced by numbers, since coefficients are indexed by name.
    """
    if column_count == 1:
        return [""]
    numbers = _number_columns(column_count)
    if not any(isinstance(part, Call) and part.function == "cbind" for part in walk(node)):
        return numbers
    names = _find_column_names(node, column_count, lambda part: count_columns(part, rows, states))
    counts = Counter(names)
    suffixes = [name if counts[name] == 1 else number for name, number in zip(names, numbers)]
    return suffixes if len(set(suffixes)) == column_count else numbers


def _number_columns(column_count: int) -> list[str]:
    return [str(index + 1) for index in range(column_count)]


def _find_column_names(node: Node, column_count: int, get_width: Callable[[Node], int]) -> list[str]:
    """Return R's `colnames` of the matrix `node`, with an empty string for each unnamed column."""
    if isinstance(node, Call):
        if node.function == "poly":
            return _number_columns(column_count)
        if node.function == "cbind":
            return _name_bound_columns(node, get_width)
        for argument in node.arguments:
            if isinstance(argument, Call) and get_width(argument) == column_count:
                return _find_column_names(argument, column_count, get_width)
    return [""] * column_count


def _name_bound_columns(call: Call, get_width: Callable[[Node], int]) -> list[str]:
    names = []
    for keyword, argument in zip(call.keywords, call.arguments):
        if isinstance(argument, Name):
            names.append(keyword or argument.name)
            continue
        width = get_width(argument)
        if keyword and width == 1:
            names.append(keyword)
        else:
            names.extend(_find_column_names(argument, width, get_width))
    return names
