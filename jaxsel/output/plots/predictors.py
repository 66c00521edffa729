"""The values that a predictor takes in an effect plot, and their labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.rows import CompleteRows
from jaxsel.design.design import Design
from jaxsel.design.formula.evaluate import find_columns, get_extents
from jaxsel.design.formula.syntax import Name, format_node
from jaxsel.design.formula.values import Extent, format_level
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem

MAX_DISCRETE_VALUES = 10
_EXACT_DIGITS = 7  # a number with at most this many significant digits is labelled in full
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Predictor:
    """One column of the fitted rows. Dates are held as days since 1970, as in the design matrix.

    Attributes:
        values: The levels of a categorical column, or the sorted distinct values of a numeric one.
        typical: The value at which the column is held by default.
        is_discrete: Whether it is categorical, or numeric with a few repeated values.
        timezone: That of a date column, for its labels and for dates in `at` that have no UTC offset.
    """

    name: str
    values: np.ndarray
    typical: Any
    is_categorical: bool
    is_discrete: bool
    is_date: bool = False
    timezone: tzinfo = UTC

    @property
    def is_integer(self) -> bool:
        return not self.is_categorical and bool((self.values % 1 == 0).all())

    def choose_group_values(self) -> np.ndarray:
        """Return the values of a discrete column, or else its mean and the points halfway from there to each end."""
        if self.is_discrete:
            return self.values
        values = (np.array([self.values[0], self.typical, self.values[-1]]) + self.typical) / 2
        rounded = np.unique(values.round())
        return rounded if self.is_integer and len(rounded) == len(values) else values

    def parse_values(self, setting: Any) -> np.ndarray:
        """Return the distinct values in `setting`, which is this column's entry of `at`."""
        values = pd.Series(list(setting) if pd.api.types.is_list_like(setting) else [setting], dtype=object)
        if values.empty or values.isna().any() or not all(map(pd.api.types.is_scalar, values)):
            raise JaxselError(f"`at` must give {self.name!r} one value or a list of values, not {setting!r}.")
        if self.is_categorical:
            return values.drop_duplicates().infer_objects().to_numpy()
        try:
            numbers = np.array([*map(self._parse_date, values)]) if self.is_date else values.to_numpy(float)
        except (TypeError, ValueError):
            numbers = np.array([np.nan])
        if not np.isfinite(numbers).all():
            expected = "dates, such as '2020-06-30'" if self.is_date else "finite numbers"
            raise JaxselError(f"`at` must give {self.name!r} {expected}, not {setting!r}.")
        return pd.unique(numbers)

    def _parse_date(self, value: Any) -> float:
        date = pd.to_datetime(str(value), format="ISO8601")
        return (date.tz_localize(self.timezone) if date.tzinfo is None else date).timestamp() / _SECONDS_PER_DAY

    def convert_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in the column's own type, for `predict` and for matplotlib."""
        if not self.is_date:
            return values
        return np.round(values * _SECONDS_PER_DAY * 1e6).astype("int64").astype("datetime64[us]")

    def format_values(self, values: np.ndarray) -> list[str]:
        """Return a distinct label for each of `values`."""
        if self.is_categorical:
            return [format_level(value) for value in values]
        if self.is_date:
            dates = pd.DatetimeIndex(self.convert_values(values), tz=UTC).round("s")
            return dates.tz_convert(self.timezone).tz_localize(None).astype(str).tolist()
        smallest_gap = np.diff(np.sort(values)).min() if len(values) > 1 else abs(values[0]) or 1
        decimal_count = max(2 - math.floor(math.log10(smallest_gap)), 0)  # three significant digits of that gap
        return [_format_number(value, decimal_count) for value in values]


def _format_number(value: float, decimal_count: int) -> str:
    is_short = float(f"{value:.{_EXACT_DIGITS}g}") == value
    rounded = value if is_short else round(value, decimal_count)
    return f"{rounded + 0.0:.15g}"  # adding 0 removes the sign of -0


def find_predictor_extents(problems: Sequence[Problem], terms: Sequence[str] | None = None) -> dict[str, Extent]:
    """Return the extent of each column that predictions of `problems` need or, in their order, that `terms` read."""
    extents: dict[str, Extent] = {}
    for problem in problems:
        design = problem.design
        formula = design.formula
        if terms is None:
            nodes = [formula.variables[name] for name in formula.list_variables()] + list(formula.offsets)
        else:
            term_indices = [formula.labels.index(term) for term in terms if term in formula.labels]
            nodes = [formula.variables[name] for name in formula.list_variables(term_indices)]
        design_extents = get_extents(design.encoder.transform_states)
        extents |= {name: design_extents[name] for name in find_columns(nodes, design.source_columns)}
    return extents


def describe_predictors(problems: Sequence[Problem]) -> dict[str, Predictor]:
    """Return the `Predictor` of each column that predictions of `problems` need, from the last design that has it."""
    design_by_column = {name: problem.design for problem in problems for name in problem.design.source_columns}
    return {
        name: _describe_predictor(design_by_column[name], name, extent)
        for name, extent in find_predictor_extents(problems).items()
    }


def _describe_predictor(design: Design, name: str, extent: Extent) -> Predictor:
    """Return the `Predictor` for the column `name` of `design`, whose range or levels are `extent`."""
    if not extent.is_continuous:
        return Predictor(name, extent.values, extent.typical, is_categorical=True, is_discrete=True)
    is_date = name in design.date_columns
    cells = _read_cells(design, name)
    if cells is None:
        values = np.linspace(extent.values[0], extent.values[1], MAX_DISCRETE_VALUES + 1)
        return Predictor(name, values, extent.typical, is_categorical=False, is_discrete=False, is_date=is_date)
    column = np.asarray(CompleteRows(pd.DataFrame({name: cells}), [name]).get_column(name), float)
    values, counts = np.unique(column, return_counts=True)
    if _is_read_as_factor(design, name):  # with too many levels for `extent` to list them
        return Predictor(name, values, values[counts.argmax()], is_categorical=True, is_discrete=True)
    is_discrete = len(values) <= max(min(MAX_DISCRETE_VALUES, len(column) // 2), 2)
    typical = values[np.abs(values - extent.typical).argmin()] if is_discrete else extent.typical
    timezone = getattr(cells[0], "tzinfo", None) or UTC
    return Predictor(
        name, values, typical, is_categorical=False, is_discrete=is_discrete, is_date=is_date, timezone=timezone
    )


def _is_read_as_factor(design: Design, name: str) -> bool:
    calls = [f"factor({format_node(Name(name))}{delimiter}" for delimiter in ",)"]
    return any(call in variable for variable in design.encoder.levels for call in calls)


def _read_cells(design: Design, name: str) -> np.ndarray | None:
    """Return the values in the fitted rows of the column `name`, or None if they are unknown."""
    try:
        return design.table.get_column(name, "predictor")[design.row_indices]
    except JaxselError:  # an unpickled result has only its design matrix
        coefficient_names = list(design.coding.names)
        term = format_node(Name(name))
        return design.x[:, coefficient_names.index(term)] if term in coefficient_names else None
