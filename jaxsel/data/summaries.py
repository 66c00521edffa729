"""Find the summary rows below a table. A row is one only if its values are a statistic of the rows above."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.cells import is_placeholder, looks_numeric
from jaxsel.data.dates import looks_like_date
from jaxsel.errors import format_list

_MAX_SUMMARY_ROWS = 15
_MIN_OBSERVATIONS = 3
_MAX_DECIMALS = 12
_SAMPLE_ROW_COUNT = 1000
_FLOAT_RTOL = 1e-9  # accumulated floating-point error
_TOTAL_RTOL = 5e-3  # a labelled total of values that were rounded after it was computed
_MAX_COINCIDENCE = 0.1  # the probability that an observation has the values of the labelled rows
_UNLABELLED = "unlabelled sum"

_LABELS = {
    "sum": "totals?|totale|sums?|summe|somme|suma|gesamt",
    "mean": "means?|averages?|avg|mittelwert|moyenne",
    "median": "medians?",
    "sd": r"s\.? ?d|st(an)?d?\.? ?dev(\.[sp])?|std|standard deviations?",
    "se": r"s\.? ?e\.?m?|std?\.? ?err(or)?|standard errors?",
    "variance": "var|variances?",
    "minimum": "min|minimum|minima",
    "maximum": "max|maximum|maxima",
    "count": "n|counts?|number|sample size",
}
_PREFIX = r"\W*((grand|overall|column|sample|arithmetic) )?"
_SUFFIX = r"( (values?|rows?|(of|for|over|all) .*)| ?\(.*\))?\W*"
_LABEL_PATTERNS = {name: re.compile(f"{_PREFIX}({words}){_SUFFIX}", re.IGNORECASE) for name, words in _LABELS.items()}

ColumnConverter = Callable[[pd.Series], pd.Series]


class SummaryRows(NamedTuple):
    row_count: int  # at the end of the table, including any footnotes among them
    notes: list[str]


class _Candidate(NamedTuple):
    """A row whose text cells allow it to be a summary."""

    row_index: int
    statistic: str
    label: str
    texts: dict[int, Any]  # by column position


def find_summary_rows(table: pd.DataFrame, convert_column: ColumnConverter) -> SummaryRows:
    """Find the longest block of summary rows that ends `table`. `convert_column` gives raw cells their types."""
    candidates = _find_candidates(table)
    for start in range(len(candidates)):
        block = candidates[start:]
        if not _repeats_a_level(table, block) and _matches_statistics(table, block, convert_column):
            labels = format_list([row.label for row in block])
            rows = "1 summary row" if len(block) == 1 else f"{len(block)} summary rows"
            return SummaryRows(
                row_count=len(table) - block[0].row_index, notes=[f"Left out {rows} below the table: {labels}."]
            )
    unconfirmed_rows = [
        row for row in candidates if row.statistic in ("sum", "mean") and not _repeats_a_level(table, [row])
    ]
    notes = [
        f"The row labelled {row.label} counts as an observation: its values do not confirm it."
        for row in unconfirmed_rows
    ]
    return SummaryRows(row_count=0, notes=notes)


def _find_candidates(table: pd.DataFrame) -> list[_Candidate]:
    """Return the rows at the end of `table` that have a statistic's label, and at most one that has no text."""
    candidates: list[_Candidate] = []
    tail = table.iloc[_MIN_OBSERVATIONS:].tail(_MAX_SUMMARY_ROWS).to_numpy(object)
    for offset, row in enumerate(tail[::-1], start=1):
        nonempty_cells = {index: cell for index, cell in enumerate(row) if not _is_empty(cell)}
        texts = {index: cell for index, cell in nonempty_cells.items() if not _is_number(cell)}
        if len(nonempty_cells) == len(texts) <= 1:  # a heading or footnote
            continue
        candidate = _classify_row(len(table) - offset, texts)
        if candidate is None or (not texts and any(not other.texts for other in candidates)):
            break
        candidates.insert(0, candidate)
    return candidates


def _classify_row(row_index: int, texts: dict[int, Any]) -> _Candidate | None:
    if not texts:
        return _Candidate(row_index=row_index, statistic=_UNLABELLED, label=f"an {_UNLABELLED}", texts=texts)
    statistics = {index: _match_label(cell) for index, cell in texts.items()}
    label_index = next((index for index, statistic in statistics.items() if statistic), None)
    if label_index is None:
        return None
    statistic = statistics[label_index]
    if statistic in ("minimum", "maximum", "mean", "median"):
        texts = {index: cell for index, cell in texts.items() if not _is_date(cell)}
    # Other text marks an observation, such as one from the state SD. A total may have a remark.
    if statistic != "sum" and not all(statistics[index] for index in texts):
        return None
    return _Candidate(row_index=row_index, statistic=statistic, label=repr(texts[label_index].strip()), texts=texts)


def _match_label(cell: Any) -> str:
    """Return the name of the statistic that `cell` labels, or an empty string."""
    return next((name for name, pattern in _LABEL_PATTERNS.items() if pattern.fullmatch(str(cell).strip())), "")


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return is_placeholder(cell) or cell in ("#DIV/0!", "#VALUE!", "#NUM!")
    return bool(pd.isna(cell))


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(looks_numeric([cell])[0])
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _is_date(cell: Any) -> bool:
    return isinstance(cell, datetime.date) or looks_like_date(str(cell))


def _repeats_a_level(table: pd.DataFrame, block: list[_Candidate]) -> bool:
    """Return whether text in `block` also occurs above it in the same column, which makes it a factor's level."""
    end = block[0].row_index
    return any((table.iloc[:end, index] == text).any() for row in block for index, text in row.texts.items())


def _matches_statistics(table: pd.DataFrame, block: list[_Candidate], convert_column: ColumnConverter) -> bool:
    """Return whether every number in `block` is its row's statistic, and a coincidence is unlikely."""
    coincidence = 1.0
    matched_rows = set()
    unlabelled_evidence = 0
    for _, column in table.items():
        observations = convert_column(column.iloc[: block[0].row_index])
        values = observations.dropna().to_numpy(float) if observations.dtype.kind in "iuf" else np.empty(0)
        for row in block:
            cell = convert_column(column.iloc[[row.row_index]])
            if _is_empty(cell.iloc[0]):
                unlabelled_evidence += row.statistic == _UNLABELLED and not observations.hasnans
                continue
            if cell.dtype.kind not in "iuf" or not len(values):
                continue
            value = float(cell.iloc[0])
            tolerance = _match_statistic(value, row.statistic, values, len(observations))
            if tolerance is None:
                return False
            matched_rows.add(row.row_index)
            if row.statistic != _UNLABELLED:
                coincidence *= _estimate_coincidence(value, tolerance, row.statistic, values)
            elif abs(value) > 2 * np.abs(values).max():  # unlike the last of 1, 2, 3 or of a doubling series
                unlabelled_evidence += 1
    if len(matched_rows) < len(block):
        return False
    if block[0].statistic == _UNLABELLED:
        return unlabelled_evidence >= 2
    return coincidence < _MAX_COINCIDENCE


@np.errstate(all="ignore")
def _match_statistic(value: float, statistic: str, values: np.ndarray, row_count: int) -> float | None:
    """Return the rounding tolerance within which `value` is `statistic` of `values`, or None if it is not."""
    tolerance = 0.5 * 10.0 ** -_count_decimals(np.array([value])) + _FLOAT_RTOL * abs(value)
    # A spreadsheet computes from unrounded values, and then exports them as displayed.
    decimals = _count_decimals(values[:_SAMPLE_ROW_COUNT])
    rounding_error = 10.0**-decimals if decimals else 0.0
    if statistic in ("sum", _UNLABELLED):
        tolerance += rounding_error * np.sqrt(len(values))
    elif statistic in ("mean", "sd"):
        tolerance += rounding_error / np.sqrt(len(values))
    if statistic == "sum":
        tolerance = max(tolerance, _TOTAL_RTOL * abs(value))
    expected = _compute_statistic(statistic, values, row_count)
    return tolerance if (np.abs(np.array(expected) - value) <= tolerance).any() else None


def _compute_statistic(statistic: str, values: np.ndarray, row_count: int) -> list[float]:
    """Return `statistic` of `values` under each of its usual definitions."""
    count = len(values)
    if statistic == "count":
        return [count, row_count]
    if statistic in ("variance", "sd", "se"):
        variances = values.var() * np.array([1, count / max(count - 1, 1)])
        return list({"variance": variances, "sd": np.sqrt(variances), "se": np.sqrt(variances / count)}[statistic])
    functions: dict[str, Any] = {"mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max}
    return [functions.get(statistic, np.sum)(values)]


def _count_decimals(values: np.ndarray) -> int:
    return next((count for count in range(_MAX_DECIMALS) if (values.round(count) == values).all()), _MAX_DECIMALS)


def _estimate_coincidence(value: float, tolerance: float, statistic: str, values: np.ndarray) -> float:
    """Estimate the probability that an observation in the column of `values` is within `tolerance` of `value`."""
    if statistic in ("sum", "count") and abs(value) > np.abs(values).max() + tolerance:
        return 0.0
    if statistic in ("minimum", "maximum", "median") and len(np.unique(values)) <= 2:
        return 1.0  # every value of an indicator is an extreme
    return (np.count_nonzero(np.abs(values - value) <= tolerance) + 0.5) / (len(values) + 1)
