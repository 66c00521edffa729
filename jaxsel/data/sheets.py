"""Read a spreadsheet's cells with the types that it stores."""

from __future__ import annotations

import datetime
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from jaxsel.data import cells
from jaxsel.data.dates import DateError, parse_dates
from jaxsel.errors import create_unknown_name_error


def read_sheet(path: Path, sheet: str | int | None) -> list[list[Any]]:
    """Return the rows of `sheet`. Text is trimmed, and an empty cell is an empty string."""
    supports_merges = path.suffix.lower() != ".ods"  # calamine cannot list that format's merged cells
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        worksheet = workbook.get_sheet_by_name(_select_sheet(workbook, sheet), load_merged_cells=supports_merges)
        rows: list[list[Any]] = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
        merged_ranges = worksheet.merged_cell_ranges if supports_merges else None
    except CalamineError as error:
        raise ValueError(f"it is not a readable spreadsheet ({error})") from error
    for (first_row, column), (last_row, _) in (
        merged_ranges or []
    ):  # a label that is merged down its group belongs to each row
        for row in rows[first_row + 1 : last_row + 1]:
            row[column : column + 1] = rows[first_row][column : column + 1]
    return [[_normalize_cell(cell) for cell in row] for row in rows]


def _normalize_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return cells.normalize_text(cell)
    if isinstance(cell, CellError):
        return cell.value
    return str(cell) if isinstance(cell, datetime.time) else cell


def _select_sheet(workbook: CalamineWorkbook, sheet: str | int | None) -> str:
    """Return the name of `sheet` or, if it is None, of the only visible sheet of `workbook` that has data."""
    names = workbook.sheet_names
    if sheet is not None:
        name = names[sheet] if isinstance(sheet, int) and 0 <= sheet < len(names) else sheet
        if name not in names:
            raise create_unknown_name_error("sheet", sheet, names)
        return str(name)
    candidates = [entry.name for entry in workbook.sheets_metadata if entry.visible == SheetVisibleEnum.Visible]
    if len(candidates) != 1:
        candidates = [
            name for name in candidates if workbook.get_sheet_by_name(name, load_merged_cells=False).height > 1
        ]
    if len(candidates) > 1:
        raise ValueError(f"several sheets hold data ({', '.join(candidates)}). Choose one with `sheet`")
    return (candidates or names)[0]


def format_cell(cell: Any) -> str:
    """Return `cell` as a spreadsheet displays it in the general format."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, bool):
        return str(cell).upper()
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)


def convert_sheet_column(column: pd.Series, decimal: str | None, is_text_sheet: bool) -> pd.Series:
    """Give `column` the type of its cells. If their types differ, it becomes text.

    Text that spells numbers stays text, with two exceptions. All of it is parsed if `decimal` is given. It is parsed
    among number cells, or in a sheet with no typed cell (`is_text_sheet`), if no spelling such as `01` is lost.
    """
    is_text = np.array([isinstance(cell, str) for cell in column], bool)
    texts = column[is_text]
    is_missing = column.isna().to_numpy(copy=True)
    has_typed_cells = bool((~is_text & ~is_missing).any())
    number_format = cells.NumberFormat(mark=decimal, is_explicit=True)
    numbers = None if decimal is None else cells.convert_text_column(texts, number_format)
    if numbers is not None and numbers.dtype.kind == "f":
        column = column.mask(is_text, numbers.astype(object))
    elif has_typed_cells or is_text_sheet:
        parsed = {text: _parse_exact_number(text) for text in texts.unique()}
        if None not in parsed.values() and (has_typed_cells or not all(map(cells.is_placeholder, parsed))):
            column = column.mask(is_text, texts.map(parsed).astype(object))
    kind = pd.api.types.infer_dtype(column.dropna())
    if kind in ("integer", "floating", "mixed-integer-float", "empty"):
        return _downcast_integers(column.astype(float))
    if kind in ("date", "datetime"):
        return pd.to_datetime(column)
    if kind == "timedelta":
        return pd.to_timedelta(column)
    if kind == "boolean":
        return column.infer_objects()
    return column.map(format_cell, na_action="ignore")


def convert_sheet_dates(column: pd.Series, raw_column: pd.Series) -> pd.Series:
    """Parse the text among the date cells of `raw_column`. `column` is its result from `convert_sheet_column`."""
    is_date = np.array([isinstance(cell, datetime.date) for cell in raw_column], bool)
    if column.dtype.kind != "O" or not is_date.any():
        return column
    texts = column[~is_date].dropna()
    # A spreadsheet that rejected 13/02/2020 as a date has swapped day and month in 01/02/2020.
    if texts.str.match(r"\d\d?[-/.]\d\d?[-/.]\d").any():
        raise DateError("mixes date cells with dates as text, so day and month may be swapped. Re-enter the dates")
    return parse_dates(column)


def _parse_exact_number(text: str) -> float | None:
    """Return the number whose shortest spelling is `text`, NaN for a placeholder, or None."""
    if cells.is_placeholder(text):
        return np.nan
    try:
        number = float(text)
    except ValueError:
        return None
    return number if format_cell(number) == text else None


def _downcast_integers(column: pd.Series) -> pd.Series:
    """Return the float column `column` as int64 if that changes no value."""
    values = column.to_numpy()
    is_exact = (values == np.rint(values)).all() and (np.abs(values) < cells.MAX_EXACT_INTEGER).all()
    return column.astype(np.int64) if is_exact else column
