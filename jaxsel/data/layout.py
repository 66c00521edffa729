"""Find the table inside a file: its separator and its header row."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from jaxsel.data.cells import find_decimal_marks, normalize_text

MAX_COLUMNS = 20_000
WHITESPACE = " "
SAMPLE_ROW_COUNT = 200
SAMPLE_CHARACTER_COUNT = 1_000_000
_WHITESPACE_SCORE_FACTOR = 0.5  # spaces also occur inside cells
_SEPARATORS = ["\t", ";", ",", "|", WHITESPACE]  # rarest inside a cell first, which breaks ties

TextRows = Sequence[Sequence[str]]


def _split_lines(lines: Iterable[str], sep: str) -> Iterator[list[str]]:
    source = (line.strip().replace("\t", " ") + "\n" for line in lines) if sep == WHITESPACE else lines
    return csv.reader(source, delimiter=sep, skipinitialspace=True)


def parse_sample_rows(text: str, sep: str) -> list[list[str]]:
    """Split the first rows of `text` at `sep`. Blank lines are kept, so that indices match the file's."""
    rows = list(islice(_split_lines(io.StringIO(text), sep), SAMPLE_ROW_COUNT))
    is_truncated = len(text) > SAMPLE_CHARACTER_COUNT and 1 < len(rows) < SAMPLE_ROW_COUNT
    return rows[:-1] if is_truncated else rows


def _count_nonempty(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_modal_width(rows: TextRows) -> int:
    widths = Counter(len(row) for row in rows if _count_nonempty(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_separator(text: str) -> str:
    """Return the separator that splits most rows of `text` into the same number of cells."""
    scores = {sep: _score_separator(text, sep) for sep in _SEPARATORS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else "\t"


def _score_separator(text: str, sep: str) -> float:
    """Return the fraction of the data rows of `text` that `sep` splits to the modal width, to one decimal."""
    try:
        rows = [row for row in parse_sample_rows(text, sep) if _count_nonempty(row)]
    except csv.Error:  # with the wrong separator, a long line exceeds the field size limit
        return 0.0
    width = _find_modal_width(rows)
    if width < 2:
        return 0.0
    header_index = _find_header(rows)
    if header_index > 0 and all(map(_is_number, rows[header_index])):
        return 0.0  # a single column with decimal commas, whose name was taken for a title
    body = rows[header_index + 1 :]
    fraction = sum(len(row) == width for row in body) / len(body) if body else 1
    return round(fraction, 1) * (_WHITESPACE_SCORE_FACTOR if sep == WHITESPACE else 1)


def _is_number(cell: str) -> bool:
    return cell.strip().lstrip("-").isdigit() or bool(find_decimal_marks([cell]))


def _find_header(rows: TextRows) -> int:
    """Return the index of the header in `rows`. Titles, notes and comments above it fill fewer cells."""
    width = _find_modal_width(rows)
    column_count = len({index for row in rows if len(row) == width for index, cell in enumerate(row) if cell.strip()})
    candidates = [index for index, row in enumerate(rows) if _is_header_candidate(row, width, column_count)]
    if not candidates:
        return 0

    def count_names(index: int) -> int:
        row = rows[index]
        has_row_names = not row[0].strip() and len(row) == column_count
        return min(_count_nonempty(row), column_count) + int(has_row_names)

    # Of the candidates above the first row with numbers, the header has most names. The earliest wins a tie.
    text_row_count = next((rank for rank, index in enumerate(candidates) if any(map(_is_number, rows[index]))), 1)
    return max(candidates[: max(text_row_count, 1)], key=count_names)


def _is_header_candidate(row: Sequence[str], width: int, column_count: int) -> bool:
    """Return whether `row` names most of the `column_count` nonempty columns and is not a comment."""
    names_majority = 2 * _count_nonempty(row) > column_count
    is_single_name = column_count == 2 and len(row) == 2 and not row[0] and bool(row[1])  # after the row names
    return (names_majority or is_single_name) and not (row[0].startswith("#") and len(row) != width)


def split_header(rows: TextRows, detect_header: bool) -> tuple[int, list[str], TextRows]:
    """Return the number of `rows` up to and including the header, the column names, and the rows below."""
    if not any(map(_count_nonempty, rows)):
        raise ValueError(
            "it is empty"
            if len(rows) < SAMPLE_ROW_COUNT
            else f"its first {SAMPLE_ROW_COUNT} lines are empty. Give `skip`"
        )
    if max(map(len, rows)) > MAX_COLUMNS:
        raise ValueError(f"it has more than {MAX_COLUMNS:,} columns, which is the limit")
    header_index = _find_header(rows) if detect_header else 0
    header_index = next(index for index in range(header_index, len(rows)) if _count_nonempty(rows[index]))
    body = rows[header_index + 1 :]
    names = [normalize_text(" ".join(name.split())) for name in rows[header_index]]
    return header_index + 1, _pad_names(names, body), body


def _pad_names(names: list[str], body: TextRows) -> list[str]:
    """Extend `names` to the width of `body`. R's `write.table` omits the name above its distinct row names."""
    nonempty_rows = [row for row in body if any(row)]
    has_extra_cell = (
        nonempty_rows
        and all(len(row) == len(names) + 1 for row in nonempty_rows)
        and any(row[-1].strip() for row in nonempty_rows)
    )
    if has_extra_cell and len({row[0] for row in nonempty_rows}) == len(nonempty_rows):
        return ["", *names]
    for row_number, row in enumerate(nonempty_rows, start=1):
        if any(cell.strip() for cell in row[len(names) :]):
            raise _create_width_error(row_number, row, len(names), "Check `sep` and `skip`")
    return names + [""] * (max(map(len, body), default=0) - len(names))


def _create_width_error(row_number: int, row: Sequence[str], width: int, advice: str) -> ValueError:
    return ValueError(f"row {row_number} has {len(row)} cells, but the header has {width}. {advice}")


def check_no_gaps(lines: Iterable[str], skip: int, width: int) -> None:
    """Raise `ValueError` if a row of `lines` has fewer than `width` cells, which would shift its columns."""
    for row_number, row in enumerate(filter(None, islice(_split_lines(lines, WHITESPACE), skip, None)), start=1):
        if len(row) < width:
            raise _create_width_error(row_number, row, width, "Write NA in empty cells, or give `sep`")


def check_quotes(table: pd.DataFrame, sep: str, width: int) -> None:
    """Raise `ValueError` if an unpaired quote, such as a ditto mark, merged rows of `table` into one cell."""
    for _, column in table.items():
        for cell in [cell for cell in column.unique().tolist() if isinstance(cell, str) and "\n" in cell]:
            if cell.count(sep) == cell.count("\n") * max(width - 1, 1) and sep != WHITESPACE:
                row = int(np.argmax(column == cell)) + 1
                raise ValueError(f'a stray " in row {row} takes in the rows after it: {cell[:40]!r}. Remove it')
