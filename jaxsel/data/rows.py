"""The complete rows of the columns that an analysis uses, strictly typed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from jaxsel.data import metadata
from jaxsel.data.cells import looks_measured, looks_numeric
from jaxsel.data.dates import DateError, looks_like_date, parse_dates
from jaxsel.errors import JaxselError, create_unknown_name_error, format_row_name

_MAX_MEASUREMENT_LEVELS = 8  # distinct values such as "5 mg" that still count as categories
_MAX_INTEGER_LEVELS = 20  # distinct integers stored as text that still count as categories
_MIN_IDENTIFIER_COUNT = 3
_SAMPLE_ROW_COUNT = 1000
_ID_NAME = re.compile(r"(?i)(.*[\W_])?id|id[\W_].*|.*(?-i:[a-z]I[Dd])")
_UNIT = "sample|subject|participant|patient|respondent|individual|plot|site"
_NUMBER = r"(no|nr|num(ber)?|index|code|key)\.?"
_UNIT_NUMBER_NAME = re.compile(rf"(?i){_UNIT}|rownames?|\.\.\.1|#|({_UNIT}|row|record|serial)[\W_]?{_NUMBER}")
# Measurements have these names too, as in `seed_number`, `heat_index` and `NO`.
_POSSIBLE_SERIAL_NAME = re.compile(
    rf"(?i)(.*[\W_])?({_NUMBER}|(obs(ervation)?|row(names?)?|case|record|serial)\.?)|unnamed.*"
)
_MIN_SERIAL_DENSITY = 0.75  # the share of an ascending serial number's range that remains after rows are deleted
DATE_KINDS = ("datetime64", "datetime", "date")


class CompleteRows:
    """This selects the rows of `table` in which none of `columns` is missing and the mask `usable` is true.

    Text in `date_columns` is parsed as dates, so that new data can spell the dates that a model was fitted to.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        columns: Sequence[str],
        usable: np.ndarray | None = None,
        date_columns: Collection[str] = (),
    ) -> None:
        self._date_columns = date_columns
        self._date_errors = table.attrs.get(metadata.DATE_ERRORS, {})
        check_columns(table, columns)
        self._unfiltered_columns = {name: table[name] for name in columns}
        self.columns = self._unfiltered_columns
        self.is_complete = np.ones(len(table), bool) if usable is None else usable.copy()
        for column in self.columns.values():
            self.is_complete &= ~pd.isna(column.array)
        self.row_indices = np.flatnonzero(self.is_complete)
        self.index = table.index
        if not self.is_complete.all():
            self.columns = {name: column[self.is_complete] for name, column in self.columns.items()}
            self.index = table.index[self.is_complete]

    def __len__(self) -> int:
        return len(self.row_indices)

    def format_row_name(self, row: int) -> str:
        return format_row_name(self.row_indices[row], self.index[row])

    def cell(self, name: str, row: int) -> object:
        return self.columns[name].iloc[row]

    def find_date_columns(self) -> frozenset[str]:
        return frozenset(name for name, column in self.columns.items() if _infer_kind(column) in DATE_KINDS)

    def get_column(self, name: str, categorical: bool = False) -> np.ndarray | pd.Series:
        """Return column `name` as numbers, logicals or a Series of categories.

        Dates and durations count days, as in R. If `categorical`, dates, integers and numeric text keep their labels.
        """
        column = self.columns[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column
        if column.dtype == float:
            return column.to_numpy()
        if name in self._date_columns:
            column = _parse_new_dates(name, column, categorical)
        kind = _infer_kind(column)
        if kind in ("mixed", "mixed-integer", "unknown-array") and any(map(pd.api.types.is_list_like, column)):
            raise JaxselError(f"Column {name!r} holds lists or structs. Expand it into columns of single values.")
        if kind == "decimal" and categorical and all(value.is_finite() and value == int(value) for value in column):
            return pd.Series([int(value) for value in column], index=column.index, dtype=object)
        if kind == "boolean":
            return column.to_numpy(bool)
        if kind == "integer" and categorical:  # codes may have more digits than a float keeps
            return column
        if kind in ("integer", "floating", "mixed-integer-float", "decimal", "empty"):
            return column.to_numpy(float)
        if kind in DATE_KINDS and not categorical:
            return count_epoch_days(column)
        if kind in ("timedelta64", "timedelta"):
            return _count_days(column)
        if not categorical:
            # The user may have replaced the column since the file was read.
            if name in self._date_errors and any(looks_like_date(str(cell)) for cell in column):
                reason = self._date_errors[name]
                raise JaxselError(f"Column {name!r} {reason}, or write factor({name}) if it holds categories.")
            _check_not_numeric_text(name, self._unfiltered_columns[name])
        return column


def count_epoch_days(dates: pd.Series) -> np.ndarray:
    """Return the days from 1970-01-01 UTC to each of `dates`. A date without a time zone is in UTC."""
    return _count_days(pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC"))


def _count_days(durations: pd.Series) -> np.ndarray:
    return (pd.to_timedelta(durations) / pd.Timedelta(days=1)).to_numpy(float)


def _infer_kind(column: pd.Series) -> str:
    return pd.api.types.infer_dtype(column, skipna=True)


def _parse_new_dates(name: str, column: pd.Series, categorical: bool) -> pd.Series:
    try:
        parsed = parse_dates(column)
    except DateError as error:
        raise JaxselError(f"Column {name!r} of the new data {error}.") from error
    # A level's label keeps its UTC offset, which parsing would normalise away.
    return column if categorical and isinstance(parsed.dtype, pd.DatetimeTZDtype) else parsed


def _check_not_numeric_text(name: str, column: pd.Series) -> None:
    """Raise `JaxselError` if the text in `column` is mostly numbers.

    `column` includes incomplete rows, since text in those also prevents the parsing of the rest.
    """
    codes, values = pd.factorize(column)
    present_rows = np.flatnonzero(codes >= 0)
    distinct = [str(value) for value in values.tolist()]
    codes = codes[present_rows]
    is_numeric = looks_numeric(distinct)
    # Values that are mostly "not detected", or that all carry a unit, are measurements too.
    is_measurement = len(distinct) > _MAX_MEASUREMENT_LEVELS and looks_measured(distinct).mean() > 0.5
    if not (is_measurement or is_numeric[codes].mean() >= 0.5 or is_numeric.sum() > max(2, len(distinct) / 2)):
        return

    def find_first_failure(is_valid: np.ndarray) -> tuple[str, object]:
        row = present_rows[np.argmin(is_valid[codes])]
        return format_row_name(row, column.index[row]), column.iloc[row]

    factor_advice = f"write factor({name}) if it holds categories."
    if not is_numeric.all():
        row, cell = find_first_failure(is_numeric)
        raise JaxselError(
            f"Column {name!r} is mostly numbers, but {row} holds {cell!r}. "
            f"Correct or empty that cell, or {factor_advice}"
        )
    is_integer = pd.Series(distinct).str.fullmatch(r"-?\d+").to_numpy(bool)
    if len(distinct) > _MAX_INTEGER_LEVELS or not is_integer.all():
        row, cell = find_first_failure(is_integer)
        raise JaxselError(
            f"Column {name!r} holds numbers as text, such as {cell!r} in {row}. "
            f"For a file, give the decimal mark (decimal='.' or ','). Otherwise convert it, or {factor_advice}"
        )


def check_columns(table: pd.DataFrame, columns: Sequence[str], where: str = "") -> None:
    """Raise `JaxselError` unless each of `columns` occurs exactly once in `table`."""
    counts = Counter(table.columns.tolist())
    for name in columns:
        if name not in counts:
            error = create_unknown_name_error("column", name, table.columns, where)
            encoding = table.attrs.get(metadata.ENCODING)
            if encoding and not str(name).isascii():
                raise JaxselError(f"{error} The file was read as {encoding}. If that is wrong, give its `encoding`.")
            raise error
        if counts[name] > 1:
            raise JaxselError(f"The data have more than one column named {name!r}. Rename one of them.")


def is_identifier(name: str, column: pd.Series) -> bool:
    """Return whether `column` only identifies rows: distinct text, an `id`, or a serial number."""
    if column.dtype.kind in "iuf":
        if name == "X":  # what R's read.csv calls the row names
            return np.array_equal(column.to_numpy(float, na_value=np.nan), np.arange(1, len(column) + 1))
        return _is_numeric_identifier(name, column)
    if pd.api.types.infer_dtype(column) == "integer":  # too large for an integer dtype, or with missing values
        return _is_numeric_identifier(name, column)
    if column.dtype.kind != "O" or pd.api.types.infer_dtype(column) not in ("string", "categorical"):
        return False
    values = column.dropna()
    if len(values) < _MIN_IDENTIFIER_COUNT or not values.is_unique:
        return False
    sample = values.head(_SAMPLE_ROW_COUNT).astype(str)
    return bool(_ID_NAME.fullmatch(name)) or (looks_numeric(sample) | looks_measured(sample)).mean() < 0.5


def _is_numeric_identifier(name: str, column: pd.Series) -> bool:
    if not (_ID_NAME.fullmatch(name) or _UNIT_NUMBER_NAME.fullmatch(name) or _POSSIBLE_SERIAL_NAME.fullmatch(name)):
        return False
    values = column.dropna()
    if values.empty or not (values % 1 == 0).all():
        return False
    if _ID_NAME.fullmatch(name):
        return True
    if not values.is_unique:
        return False
    if _UNIT_NUMBER_NAME.fullmatch(name):
        return True
    density = len(values) / (int(values.max()) - int(values.min()) + 1)
    return density == 1 or (density >= _MIN_SERIAL_DENSITY and values.is_monotonic_increasing)
