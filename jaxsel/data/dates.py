"""Parse text columns of dates and date-times, without guessing the order of day and month."""

from __future__ import annotations

import datetime
import re

import numpy as np
import pandas as pd

from jaxsel.data.cells import is_placeholder
from jaxsel.errors import format_row_name

_SAMPLE_ROW_COUNT = 200
_AMBIGUOUS_YEARS = range(40, 69)  # two-digit years that POSIX maps to 2040-2068, but that often mean 1940-1968
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number for number, name in enumerate(_MONTH_NAMES.split(), start=1) for spelling in (name, name[:3])
} | {"sept": 9}

# These patterns also run in Arrow's RE2 engine, so they use no lookaround.
_MONTH = rf"(?:{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"\d\d(?:\d\d)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATE = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?",
        r"\d\d?[-/.] ?\d\d?[-/.] ?\d{4}",
        r"\d\d?/\d\d?/\d\d",
        r"\d\d[-.]\d\d[-.]\d\d",  # zero-padded only, as 1.2.10 is more often a code
        rf"\d{{4}}[- ]{_MONTH}[- ]\d\d?",
        rf"{_WEEKDAY}{_DAY}\.?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
        rf"{_WEEKDAY}{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    ]
)
_TIME = r"(?:T|,? +)(\d\d?):(\d\d)(:\d\d(?:[.,]\d+)?)? ?([ap]m)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?"
_DATE_TIME = rf"(?i)(?:{_DATE})(?:{_TIME})?"
_ISO_DATE_TIME = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"
_UTC_OFFSET = r".*:\d\d(?:\.\d+)?(?:Z|[-+]\d\d(?::?\d\d)?)"


class DateError(ValueError):
    """A column holds dates that cannot be parsed. The message continues a sentence that starts with its name."""


def looks_like_date(cell: str) -> bool:
    return re.fullmatch(_DATE_TIME, cell.strip()) is not None


def parse_dates(column: pd.Series) -> pd.Series:
    """Return `column` as datetimes if most of its cells are dates, and otherwise unchanged.

    Raises:
        DateError: Some cells are not valid dates, or the order of day and month is ambiguous.
    """
    if column.dtype.kind != "O" or not _is_mostly_dates(column):
        return column
    codes, distinct = pd.factorize(column)
    cells = pd.Series(distinct).astype(str).str.strip()
    is_iso = cells.str.fullmatch(_ISO_DATE_TIME)
    if is_iso.all():
        timestamps = pd.to_datetime(cells, format="ISO8601", errors="coerce", cache=False)
    else:
        is_date = cells.str.fullmatch(_DATE_TIME)
        timestamps = _parse_spellings(cells[is_date]).reindex(cells.index)
    is_invalid = timestamps.isna().to_numpy(copy=True)
    is_invalid[is_invalid] = [not is_placeholder(cell) for cell in cells[is_invalid]]
    if timestamps.notna().to_numpy()[codes[codes >= 0]].mean() < 0.5 and is_invalid.mean() > 0.5:
        return column  # codes that only have the shape of dates, such as 2020-15-47
    if is_invalid.any():
        row = int(np.argmax(np.append(is_invalid, False)[codes]))
        raise DateError(
            f"is mostly dates, but {format_row_name(row, column.index[row])} holds {column.iloc[row]!r}, "
            "which is not a date "
            "like the others. Correct or empty that cell"
        )
    return pd.Series(timestamps.array.take(codes, allow_fill=True), index=column.index, name=column.name)


def _is_mostly_dates(column: pd.Series) -> bool:
    present_rows = np.flatnonzero(column.notna())
    sample = column.iloc[present_rows[:: len(present_rows) // _SAMPLE_ROW_COUNT + 1]].tolist()
    cells = [cell for cell in sample if isinstance(cell, str) and not is_placeholder(cell)]
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


def _parse_spellings(cells: pd.Series) -> pd.Series:
    """Parse `cells`, which match `_DATE_TIME`, by rewriting each distinct date and time in ISO 8601."""
    dates = cells.str.replace(f"(?i){_TIME}$", "", regex=True)
    times = cells.str.replace(rf"(?i)^.*?({_TIME})?$", r"\1", regex=True)
    iso_times = {time: _format_iso_time(time) for time in times.unique()}
    iso_cells = dates.map(_format_iso_dates(dates.unique().tolist())) + times.map(iso_times)
    has_offset = [re.fullmatch(_UTC_OFFSET, time) is not None for time in iso_times.values()]
    if any(has_offset) and not all(has_offset):
        raise DateError("holds date-times of which only some have a time zone. Give all of them one, or none")
    return pd.to_datetime(iso_cells, format="ISO8601", errors="coerce", utc=any(has_offset))


def _format_iso_time(time: str) -> str:
    match = re.fullmatch(_TIME, time, re.IGNORECASE)
    if match is None:
        return ""
    hour_text, minutes, seconds, meridiem, offset = match.groups("")
    hour = int(hour_text)
    if meridiem:
        hour = hour % 12 + (12 if meridiem.lower() == "pm" else 0)
    return f"T{hour:02}:{minutes}{seconds.replace(',', '.')}{offset.upper().replace('UTC', 'Z')}"


def _format_iso_dates(dates: list[str]) -> dict[str, str]:
    """Map each of `dates` to YYYY-MM-DD, or to "invalid", in the one field order that fits most of them."""
    day_first = {date: _parse_date(date, "dmy") for date in dates}
    month_first = {date: _parse_date(date, "mdy") for date in dates}
    best_order, other_order = sorted([day_first, month_first], key=_count_invalid)
    if _count_invalid(best_order) == 0:
        if _count_invalid(other_order) == 0:
            _check_same_dates(best_order, other_order)
        # Most dates with two-digit years are also valid year first, but that order spreads them over decades.
        year_first = {date: _parse_date(date, "ymd") for date in dates}
        if _count_invalid(year_first) == 0 and _measure_span(year_first) < _measure_span(best_order):
            _check_same_dates(best_order, year_first)
        _check_century(best_order)
    return {date: str(parsed or "invalid") for date, parsed in best_order.items()}


def _parse_date(date: str, order: str) -> datetime.date | None:
    """Parse `date`, or return None if it is invalid. `order` applies if no month name or leading year fixes it."""
    fields = re.findall(r"\d+", date)
    months = [_MONTH_NUMBERS[word] for word in re.findall("[a-z]+", date.lower()) if word in _MONTH_NUMBERS]
    if months:
        fields.insert(1, str(months[0]))
        order = "dmy"
    if len(fields[0]) == 4:
        order = "ymd"
    elif order == "ymd" and len(fields[2]) == 4:
        return None
    year, month, day = (int(fields[order.index(field)]) for field in "ymd")
    if len(fields[order.index("y")]) <= 2:
        year += 2000 if year < _AMBIGUOUS_YEARS.stop else 1900
    try:
        return datetime.date(year, month, day)
    except ValueError:
        return None


def _count_invalid(dates: dict[str, datetime.date | None]) -> int:
    return sum(parsed is None for parsed in dates.values())


def _measure_span(dates: dict[str, datetime.date | None]) -> int:
    ordinals = [parsed.toordinal() for parsed in dates.values() if parsed]
    return max(ordinals) - min(ordinals)


def _check_same_dates(first: dict[str, datetime.date | None], second: dict[str, datetime.date | None]) -> None:
    for date in first:
        if first[date] != second[date]:
            raise DateError(
                f"holds dates whose order of day and month is ambiguous: {date!r} could be {first[date]} or "
                f"{second[date]}. Write them as YYYY-MM-DD or convert them with pandas.to_datetime(format=...)"
            )


def _check_century(dates: dict[str, datetime.date | None]) -> None:
    for date, parsed in dates.items():
        if parsed and parsed.year - 2000 in _AMBIGUOUS_YEARS and str(parsed.year) not in date:
            raise DateError(f"holds dates whose century is ambiguous, such as {date!r}. Write four-digit years")
