"""Read delimited text and spreadsheets as people save them."""

from __future__ import annotations

import csv
import os
import re
import threading
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data import cells, layout, metadata
from jaxsel.data.dates import DateError, parse_dates
from jaxsel.data.summaries import ColumnConverter, find_summary_rows
from jaxsel.data.text import TextSource, find_encoding
from jaxsel.errors import JaxselError, check_choice, check_count

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_MAX_SKIPPED_LINES = 10**9
_SAMPLE_COLUMN_COUNT = 100
# pandas rounds correctly by default from 3.1 on.
_EXACT_FLOATS = {"float_precision": "round_trip"} if np.lib.NumpyVersion(pd.__version__) < "3.1.0" else {}
# pandas saves and restores the process's warning filters in many calls, so overlapping reads would corrupt them.
_PARSER_LOCK = threading.Lock()
# `_read_consistent_types` handles this condition. The filter is set once, at import, and only for this module's calls.
warnings.filterwarnings("ignore", category=pd.errors.DtypeWarning, module=re.escape(__name__))


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip: int | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, text or spreadsheet file. Options that are None are detected from the file.

    Args:
        sheet: A spreadsheet's sheet, by name or by position from 0. Needed if several hold data.
        sep: The one character between cells; `" "` means any run of white space.
        decimal: The decimal mark, `"."` or `","`. In a spreadsheet, it makes numbers of text cells that spell them.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        skip: The number of lines above the header.
    """
    path = Path(path).expanduser()
    check_choice("decimal mark", decimal, [None, ".", ","])
    check_count("skip", skip or 0, 0, _MAX_SKIPPED_LINES)
    if sep is not None:
        sep = sep.replace("\\t", "\t")
    if sep is not None and (len(sep) != 1 or not sep.isascii() or sep in '"\r\n'):
        raise JaxselError(f"`sep` must be one ASCII character, and no quote or line end, not {sep!r}.")
    is_spreadsheet = path.suffix.lower() in _SPREADSHEET_SUFFIXES
    if is_spreadsheet and sep is not None:
        raise JaxselError(f"`sep` does not apply to {path}, which is a spreadsheet.")
    if not is_spreadsheet and sheet is not None:
        raise JaxselError(f"`sheet` does not apply to {path}, which is a text file.")
    try:
        if is_spreadsheet:
            with _PARSER_LOCK:
                return _parse_sheet(path, sheet, decimal, skip)
        content = path.resolve() if path.is_file() else path.read_bytes()  # a pipe can be read only once
        source = TextSource(content, encoding or find_encoding(content), skip or 0)
        with _PARSER_LOCK:
            table = _parse_text(source, sep, decimal, detect_header=skip is None)
        table.attrs[metadata.ENCODING] = source.encoding
        return table
    except OSError as error:
        raise JaxselError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, LookupError, csv.Error) as error:
        raise JaxselError(f"Cannot read {path}: {str(error).strip().rstrip('.')}.") from error


def _parse_sheet(path: Path, sheet: str | int | None, decimal: str | None, skip: int | None) -> pd.DataFrame:
    """Parse `sheet` of the spreadsheet at `path`, after `skip` rows."""
    from jaxsel.data import sheets

    rows = sheets.read_sheet(path, sheet)[skip or 0 :]
    sample = [[sheets.format_cell(cell) for cell in row] for row in rows[: layout.SAMPLE_ROW_COUNT]]
    header_row_count, names, _ = layout.split_header(sample, skip is None)
    body = rows[header_row_count:]
    table = pd.DataFrame(body, columns=range(len(names)), dtype=object)
    table = table.mask(table.isin(cells.MISSING))
    is_text_sheet = all(isinstance(cell, str) for row in body for cell in row)
    convert_column = partial(sheets.convert_sheet_column, decimal=decimal, is_text_sheet=is_text_sheet)
    return _build_table(table, names, convert_column, sheets.convert_sheet_dates)


def _parse_text(source: TextSource, sep: str | None, decimal: str | None, detect_header: bool) -> pd.DataFrame:
    """Parse the delimited text in `source`, detecting `sep` and `decimal` from a sample if they are None."""
    with source.open() as file:
        sample = file.read(layout.SAMPLE_CHARACTER_COUNT + 1).removeprefix("\ufeff")
        has_standard_newlines = file.newlines in ("\n", "\r\n")
    if "\0" in sample:
        raise ValueError("it holds NUL bytes. If it is text, such as UTF-16 with no byte-order mark, give `encoding`")
    sep = sep or layout.find_separator(sample)
    header_row_count, names, sample_rows = layout.split_header(layout.parse_sample_rows(sample, sep), detect_header)
    number_format = _detect_number_format(sample_rows, sep, decimal)
    table = _read_body(
        source,
        has_standard_newlines,
        sep=r"\s+" if sep == layout.WHITESPACE else sep,
        names=range(len(names)),
        skiprows=header_row_count,
        decimal=number_format.mark or ".",
        dtype=None if number_format.defaults_to_point else str,
        skipinitialspace=f"{sep} " in sample,  # only where needed, since it slows the parser
    )
    if sep == layout.WHITESPACE and table.iloc[:, -1].hasnans:
        with source.open() as file:
            layout.check_no_gaps(file, header_row_count, len(names))
    untyped = [index for index, column in table.items() if column.dtype.kind == "O" and not cells.is_plain_text(column)]
    layout.check_quotes(table[untyped], sep, len(names))
    untyped_indices = set(untyped)

    def convert_column(column: pd.Series) -> pd.Series:
        return cells.convert_text_column(column, number_format) if column.name in untyped_indices else column

    return _build_table(table, names, convert_column, lambda column, _: parse_dates(column))


def _detect_number_format(sample_rows: layout.TextRows, sep: str, decimal: str | None) -> cells.NumberFormat:
    """Infer the number format from `sample_rows`, unless `decimal` specifies it."""
    sample = [cell.strip() for row in sample_rows for cell in row[:_SAMPLE_COLUMN_COUNT]]
    implied_marks = cells.find_decimal_marks(sample)
    mark = decimal or (next(iter(implied_marks)) if len(implied_marks) == 1 else None)
    # The locales that separate cells with semicolons write a thousand as 1.000.
    is_point_ambiguous = (
        sep == ";" and not (mark or implied_marks) and any(re.fullmatch(r"-?\d+\.\d{3}", cell) for cell in sample)
    )
    return cells.NumberFormat(mark=mark, is_explicit=decimal is not None, defaults_to_point=not is_point_ambiguous)


def _build_table(
    raw_table: pd.DataFrame,
    names: list[str],
    convert_column: ColumnConverter,
    convert_dates: Callable[[pd.Series, pd.Series], pd.Series],
) -> pd.DataFrame:
    """Drop the summary rows of `raw_table`, and type and name its columns.

    `convert_dates` takes the result of `convert_column` and the raw column.
    """
    raw_table = _drop_empty_rows(raw_table)
    raw_table.index = pd.RangeIndex(len(raw_table))
    summary = find_summary_rows(raw_table, convert_column)
    columns = {}
    date_errors = {}
    for index, raw_column in raw_table.iloc[: len(raw_table) - summary.row_count].items():
        columns[index] = convert_column(raw_column)
        try:
            columns[index] = convert_dates(columns[index], raw_column)
        except DateError as error:
            date_errors[_get_column_name(names, index)] = str(error)
    table = _label_axes(pd.DataFrame(columns, copy=False), names)
    table.attrs = {metadata.NOTES: summary.notes, metadata.DATE_ERRORS: date_errors}
    return table


def _read_body(source: TextSource, has_standard_newlines: bool, **options: Any) -> pd.DataFrame:
    """Read the rows of `source` below the header with the pandas `options`, which types plain numbers."""
    options |= {"header": None, "compression": None, **_EXACT_FLOATS}
    options |= {"keep_default_na": False, "na_values": cells.MISSING}
    # pandas reads a path on every core, but an open file on one.
    can_read_path = (
        isinstance(source.content, Path) and source.encoding == "utf_8" and has_standard_newlines and not source.skip
    )

    def read_rows(low_memory: bool = False, **overrides: Any) -> pd.DataFrame:
        with source.open() as file:
            return pd.read_csv(source.content if can_read_path else file, low_memory=low_memory, **options | overrides)

    table = _read_consistent_types(read_rows)
    if not table.index.equals(pd.RangeIndex(len(table))):  # pandas makes an index of surplus cells
        raise ValueError("its first row has more cells than the header. Check `sep` and `skip`")
    inexact_columns = [index for index, column in table.items() if _has_inexact_integers(column)]
    if inexact_columns:
        table = read_rows(dtype=dict.fromkeys(inexact_columns, str))
    return table


def _read_consistent_types(read_rows: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """Read in chunks, which is faster, and again in one piece if pandas typed a column's chunks differently."""
    try:
        table = read_rows(low_memory=True)
    except pd.errors.DtypeWarning:  # the application turns warnings into errors
        return read_rows()
    kinds = [pd.api.types.infer_dtype(column) for _, column in table.items() if column.dtype == object]
    return read_rows() if any(kind.startswith("mixed") for kind in kinds) else table


def _has_inexact_integers(column: pd.Series) -> bool:
    """Return whether `column` holds floats that may be integer codes with more digits than a float keeps."""
    if column.dtype.kind != "f" or column.empty:
        return False
    values = column.to_numpy()
    magnitude = max(np.fmax.reduce(values), -np.fmin.reduce(values))
    return bool(cells.MAX_EXACT_INTEGER <= magnitude < np.inf and not (np.mod(values, 1) > 0).any())


def _get_column_name(names: list[str], index: int) -> str:
    return names[index] or f"unnamed{index + 1}"


def _drop_empty_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.dropna(how="all") if all(column.hasnans for _, column in table.items()) else table


def _label_axes(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Apply `names` to `table`, dropping unnamed empty columns. An unnamed, unique first column becomes the index."""
    table = _drop_empty_rows(table)
    empty_columns = [index for index, name in enumerate(names) if not name and table[index].isna().all()]
    if empty_columns:
        table = table.drop(columns=empty_columns)
    table.index = pd.RangeIndex(len(table))
    if table.shape[1] > 1:
        first_column = table.columns[0]
        if names[first_column] in ("", "Unnamed: 0") and table[first_column].is_unique:
            table.index = pd.Index(table.pop(first_column)).rename(None)
    table.columns = [_get_column_name(names, index) for index in table.columns]
    return table
