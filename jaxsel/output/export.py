"""Write a result's tables to a file, in the format that its suffix names."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from jaxsel.errors import JaxselError
from jaxsel.output.files import OutputPath, check_output_path, write_atomically
from jaxsel.output.markup import to_latex, to_markdown

Tables: TypeAlias = Mapping[str, pd.DataFrame]  # by name, with the main table first; indexes are not written

MULTI_TABLE_SUFFIXES = (".xlsx", ".json")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_SHEET_ROWS = 1_048_575  # Excel's limit, without the header


def write_tables(tables: Tables, path: OutputPath) -> None:
    """Write all `tables` if `path` has one of `MULTI_TABLE_SUFFIXES`, and otherwise the main table."""
    path = check_output_path(path, TABLE_SUFFIXES)
    write = _WRITERS[path.suffix.lower()]
    with write_atomically(path) as temporary_path:
        write(tables, temporary_path)


def get_main_table(tables: Tables) -> pd.DataFrame:
    """Return the first of `tables`."""
    return next(iter(tables.values()))


def _write_delimited(tables: Tables, path: Path, separator: str) -> None:
    table = get_main_table(tables).rename(columns=_escape_formula)
    text_columns = [index for index, dtype in enumerate(table.dtypes) if dtype.kind == "O"]
    for index in text_columns:
        table.isetitem(index, table.iloc[:, index].map(_escape_formula))
    text_cells = [*table.columns, *table.iloc[:, text_columns].to_numpy().flat]
    is_ascii = all(str(cell).isascii() for cell in text_cells)
    # Excel decodes a file as UTF-8 only if it has a byte-order mark.
    table.to_csv(path, sep=separator, index=False, encoding="ascii" if is_ascii else "utf-8-sig")


def _escape_formula(cell: Any) -> Any:
    """Return `cell`, with a leading apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def _iterate_serializable_rows(table: pd.DataFrame) -> Iterator[list[Any]]:
    """Yield the rows of `table`, with None for a missing value and a string for an infinite one."""
    infinities = (math.inf, -math.inf)
    for row in table.itertuples(index=False):
        yield [None if pd.isna(cell) else str(cell) if cell in infinities else cell for cell in row]


def _write_workbook(tables: Tables, path: Path) -> None:
    from xlsxwriter import Workbook

    row_count = max(map(len, tables.values()))
    if row_count > _MAX_SHEET_ROWS:
        raise JaxselError(f"A sheet holds at most {_MAX_SHEET_ROWS:,} rows, not {row_count:,}. Write a .csv file.")
    buffer = io.BytesIO()
    with Workbook(buffer, {"in_memory": True}) as workbook:
        header_format = workbook.add_format({"bold": True})
        for name, table in tables.items():
            sheet = workbook.add_worksheet(name)
            sheet.add_write_handler(str, type(sheet).write_string)  # a string is never a formula or a link
            sheet.write_row(0, 0, [str(column) for column in table.columns], header_format)
            for row_index, row in enumerate(_iterate_serializable_rows(table), start=1):
                sheet.write_row(row_index, 0, row)
            sheet.freeze_panes(1, 0)
            sheet.autofit()
    path.write_bytes(buffer.getvalue())


def _write_json(tables: Tables, path: Path) -> None:
    records = {
        name: [dict(zip(table.columns, row)) for row in _iterate_serializable_rows(table)]
        for name, table in tables.items()
    }
    path.write_text(json.dumps(records, indent=1, allow_nan=False, default=str) + "\n", "utf-8")


def _write_markup(tables: Tables, path: Path, render: Callable[[pd.DataFrame], str]) -> None:
    path.write_text(render(get_main_table(tables)), "utf-8")


_WRITERS: dict[str, Callable[[Tables, Path], None]] = {
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    ".xlsx": _write_workbook,
    ".json": _write_json,
    ".md": partial(_write_markup, render=to_markdown),
    ".tex": partial(_write_markup, render=to_latex),
}
TABLE_SUFFIXES = tuple(_WRITERS)
