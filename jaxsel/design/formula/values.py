"""Define the values of a formula's expressions: numbers, logicals, matrices and factors."""

from __future__ import annotations

import datetime
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.design.formula.syntax import format_number_label
from jaxsel.errors import JaxselError

_MAX_CATEGORY_COUNT = 50  # numbers with more values than this are treated as continuous
_MAX_INTEGER_LABEL = 1e18  # larger floats are labelled in scientific notation


@dataclass(frozen=True)
class Factor:
    """This categorical variable's `codes` hold each row's index in `levels`, or -1 if it is missing."""

    codes: np.ndarray
    levels: tuple[str, ...]
    is_sorted_text: bool = False  # the levels are in code point order because the user gave no order

    def get_labels(self) -> np.ndarray:
        """Return each row's level, or None if it is missing."""
        return np.array([*self.levels, None], dtype=object)[self.codes]

    def recode(self, levels: Sequence[str]) -> "Factor":
        """Return the same values coded on `levels`. A value that is not in `levels` becomes missing."""
        level_codes = {level: index for index, level in enumerate(levels)}
        new_codes = np.array(
            [*(level_codes.get(level, -1) for level in self.levels), -1]
        )  # the last maps missing codes
        return Factor(codes=new_codes[self.codes], levels=tuple(levels))

    def sort_ignoring_case(self) -> "Factor":
        """Sort text levels as R's usual locales do, which decides a response's success level. A given order stays."""
        return self.recode(sorted(self.levels, key=_get_collation_key)) if self.is_sorted_text else self

    def drop_unused_levels(self) -> "Factor":
        level_counts = np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]
        return (
            self
            if level_counts.all()
            else self.recode([level for level, count in zip(self.levels, level_counts) if count])
        )


Value = Factor | np.ndarray


def _get_collation_key(level: str) -> tuple[str, str]:
    return unicodedata.normalize("NFD", level).casefold(), level.swapcase()


class Extent(NamedTuple):
    """This holds a column's levels and mode or, if it is `is_continuous`, its minimum and maximum and its mean."""

    values: np.ndarray
    typical: Any
    is_continuous: bool


def compute_extent(column: Value, as_categories: bool) -> Extent:
    """Summarise `column`. With `as_categories`, numbers with few distinct values count as levels."""
    if isinstance(column, Factor):
        counts = np.bincount(column.codes, minlength=len(column.levels))
        levels = np.array(column.levels, object)[counts > 0]
        return Extent(values=levels, typical=column.levels[counts.argmax()], is_continuous=False)
    if as_categories or column.dtype == bool:
        values, counts = np.unique(column, return_counts=True)
        if len(values) <= _MAX_CATEGORY_COUNT:
            return Extent(values=values, typical=values[counts.argmax()], is_continuous=False)
    return Extent(values=np.array([column.min(), column.max()]), typical=column.mean(), is_continuous=True)


def format_level(value: Any) -> str:
    """Return the label of `value` as a factor level."""
    if isinstance(value, bool | np.bool_):
        return str(value).upper()
    if isinstance(value, int | np.integer):
        return str(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float | np.number):
        is_integer = abs(float(value)) < _MAX_INTEGER_LABEL and value == int(value)
        return str(int(value)) if is_integer else format_number_label(float(value))
    return str(value)


def to_factor(values: Value | pd.Series) -> Factor:
    """Convert `values` to a factor. Numbers sort by value and text by code point; a Categorical keeps its order."""
    if isinstance(values, Factor):
        return values
    if np.shape(values)[1:] not in [(), (1,)]:
        raise JaxselError("A variable with several columns, such as poly() or cbind(), cannot be a factor or a group.")
    codes, distinct = pd.factorize(values if isinstance(values, pd.Series) else np.ravel(values))
    labels = [format_level(value) for value in distinct.tolist()]
    is_sorted_text = False
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = [format_level(value) for value in values.dtype.categories]
    elif values.dtype.kind in "biuf" or pd.api.types.infer_dtype(np.asarray(distinct)) == "integer":
        levels = [labels[index] for index in np.argsort(distinct)]
    else:
        levels = sorted(labels)
        is_sorted_text = True
    factor = Factor(codes, tuple(labels)).recode(list(dict.fromkeys(levels)))
    return replace(factor, is_sorted_text=is_sorted_text)
