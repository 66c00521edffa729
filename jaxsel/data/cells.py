"""Type a file's text cells: missing values, logicals, and numbers in either decimal convention."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

MISSING = frozenset(
    ["", ".", "NA", "na", "N/A", "N/a", "n/a", "N.A.", "n.a.", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN"]
) | {"NULL", "Null", "null", "#NULL!"}
# These can be real levels, so they mean "missing" only among numbers and logicals.
_PLACEHOLDERS = {"na", "n/a", "n.a", "nan", "null", "none", "missing", "..", "-", "--", "?", "\u2013", "\u2014"}
MAX_EXACT_INTEGER = 2**53  # of a float64
_SAMPLE_ROW_COUNT = 1000
_LOGICAL = {"true": True, "false": False}
_OTHER_MARK = {".": ",", ",": "."}
_GROUP_SEPARATORS = " '\u00a0\u202f\u2019"  # thousands separators that are never decimal marks


def _build_number_pattern(decimal: str, separators: str) -> str:
    """Return the pattern of a number with the mark `decimal`, optionally grouped by `separators`."""
    integer_part = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+)"
    return (
        rf"[-+{chr(0x2212)}]?(?:(?:{integer_part}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?|[iI]nf)"
    )


_NUMBER = {
    mark: re.compile(_build_number_pattern(mark, _GROUP_SEPARATORS + other)) for mark, other in _OTHER_MARK.items()
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
_UNGROUPED = re.compile(_build_number_pattern(".", _GROUP_SEPARATORS))
_ANY_NUMBER = f"(?:{_NUMBER['.'].pattern}|{_NUMBER[','].pattern})"
_AMOUNT = re.compile(f"[$\u20ac\u00a3]? ?{_ANY_NUMBER} ?[%\u20ac]?")
_MEASUREMENT = re.compile(
    rf"[<>~\u2264\u2265]?=? ?{_ANY_NUMBER}(?:[-*?]| ?[a-z\u00b0\u00b5][\w/]{{0,5}}| \w{{1,2}})?|\({_ANY_NUMBER}\)"
)


@dataclass(frozen=True)
class NumberFormat:
    """This records how a file writes numbers."""

    mark: str | None  # the decimal mark, or None if it is unknown
    is_explicit: bool  # the user specified `mark`, so no column can override it
    defaults_to_point: bool = True  # 1.000 is one, not a thousand, if `mark` is None


def _match_cells(pattern: re.Pattern[str], cells: Iterable[str]) -> np.ndarray:
    return np.array([pattern.fullmatch(cell.strip()) is not None for cell in cells], bool)


def looks_numeric(cells: Iterable[str]) -> np.ndarray:
    """Return which `cells` are numbers, optionally with a currency or percent sign."""
    return _match_cells(_AMOUNT, cells)


def looks_measured(cells: Iterable[str]) -> np.ndarray:
    """Return which `cells` are numbers, optionally with a unit or qualifier, such as `12 kg` or `<0.5`."""
    return _match_cells(_MEASUREMENT, cells)


def find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that `cells` imply: `1,5` implies the comma, while `1,500` is ambiguous."""
    marks_by_cell = ([mark for mark in _NUMBER if _NUMBER[mark].fullmatch(cell.strip())] for cell in cells)
    return {marks[0] for marks in marks_by_cell if len(marks) == 1}


def normalize_text(cell: str) -> str:
    """Return `cell` trimmed, in Unicode form NFC and without no-break spaces."""
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell.strip().replace("\u00a0", " "))


def is_placeholder(cell: str) -> bool:
    """Return whether `cell` stands for a missing value among numbers, logicals or dates."""
    return cell.strip() in MISSING or cell.strip().lower() in _PLACEHOLDERS


def is_plain_text(column: pd.Series) -> bool:
    """Return whether `column` is long, distinct text that `convert_text_column` would leave unchanged."""
    sample = column.head(_SAMPLE_ROW_COUNT)
    if len(column) <= len(sample) or not sample.is_unique or pd.api.types.infer_dtype(sample) != "string":
        return False
    return not looks_numeric(sample.dropna()).any() and column.str.fullmatch("[!-~]+(?: [!-~]+)*", na=True).all()


def convert_text_column(column: pd.Series, number_format: NumberFormat) -> pd.Series:
    """Convert the text in `column` to logicals, numbers or trimmed text.

    Numbers that are ambiguous under `number_format` stay text, which is an error only if an analysis uses them.
    """
    distinct = column.drop_duplicates().dropna().tolist()
    cells = list(map(normalize_text, map(str, distinct)))
    # Each test scans lazily, so that a long column of text fails it at the first cell.
    iterate_present = partial(_skip_placeholders, cells)
    has_values = any(iterate_present())
    if has_values and all(cell.lower() in _LOGICAL for cell in iterate_present()):
        return _replace_cells(column, distinct, [_LOGICAL.get(cell.lower(), np.nan) for cell in cells])

    may_be_numeric = has_values or MISSING.issuperset(cells)
    mark = _choose_decimal_mark(iterate_present, number_format) if may_be_numeric else None
    if mark:
        return _convert_numbers(column, distinct, cells, mark)
    if cells == distinct and MISSING.isdisjoint(cells):
        return column
    return _replace_cells(column, distinct, [np.nan if cell in MISSING else cell for cell in cells])


def _skip_placeholders(cells: list[str]) -> Iterator[str]:
    return (cell for cell in cells if cell not in MISSING and cell.lower() not in _PLACEHOLDERS)


def _replace_cells(column: pd.Series, distinct: list, replacements: list) -> pd.Series:
    return column.astype(object).map(dict(zip(distinct, replacements)))


def _convert_numbers(column: pd.Series, distinct: list, cells: list[str], mark: str) -> pd.Series:
    """Parse `column`, whose `distinct` values normalise to `cells`. Integers too large for a float stay exact."""
    deletions = dict.fromkeys(_GROUP_SEPARATORS + _OTHER_MARK[mark])
    translation = str.maketrans({**deletions, "\u2212": "-", mark: "."})
    numbers = [float(cell.translate(translation)) if _NUMBER[mark].fullmatch(cell) else np.nan for cell in cells]
    exceeds_precision = any(abs(number) >= MAX_EXACT_INTEGER for number in numbers)
    if not (exceeds_precision and all(map(_INTEGER.fullmatch, _skip_placeholders(cells)))):
        return _replace_cells(column, distinct, numbers)
    integers = [int(cell) if _INTEGER.fullmatch(cell) else None for cell in cells]
    codes = pd.Index(distinct, dtype=object).get_indexer(column)
    return pd.Series(np.array([*integers, None], dtype=object)[codes], column.index, object, column.name)


def _choose_decimal_mark(iterate_cells: Callable[[], Iterator[str]], number_format: NumberFormat) -> str | None:
    """Return the mark under which all cells are numbers, or None if there is none or the choice is ambiguous."""
    candidates = [number_format.mark] if number_format.mark and number_format.is_explicit else [".", ","]
    valid_marks = [mark for mark in candidates if all(map(_NUMBER[mark].fullmatch, iterate_cells()))]
    if len(valid_marks) < 2:
        return next(iter(valid_marks), None)
    if number_format.mark is not None:
        return number_format.mark
    is_unambiguous = all(
        _UNGROUPED.fullmatch(cell) and (number_format.defaults_to_point or "." not in cell) for cell in iterate_cells()
    )
    return "." if is_unambiguous else None
