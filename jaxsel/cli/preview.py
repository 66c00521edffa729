"""Describe an analysis before any fitting: its rows, the type of each column, and the number of models."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxsel.design.design import Design
from jaxsel.design.formula.evaluate import get_extents
from jaxsel.design.formula.syntax import find_names
from jaxsel.design.formula.values import Extent, format_level
from jaxsel.errors import format_list
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.diagram import TooManyModels
from jaxsel.search.candidates.sets import AdmissibleModels, BlockShape, count_models

_MAX_LISTED_COLUMNS = 30
_MAX_LISTED_LEVELS = 6
_MAX_EXACT_COUNT = 2**53  # of a float64
_MAX_PRINTED_COUNT = 1e300  # a larger count may have overflowed


def describe_data(designs: list[Design]) -> Iterator[str]:
    """Yield a line on the rows that all `designs` share, and one on each column that they read."""
    yield _describe_rows(designs)
    extents = _collect_extents(designs)
    group_columns = {name for design in designs for block in design.random for name in block.term.group}
    date_columns = {name for design in designs for name in design.date_columns}
    listed_names = list(extents)[:_MAX_LISTED_COLUMNS]
    name_width = max(map(len, listed_names), default=0)
    for name in listed_names:
        description = "groups" if name in group_columns else _describe_column(extents[name], name in date_columns)
        yield f"  {name:{name_width}}  {description}"
    if other_names := list(extents)[_MAX_LISTED_COLUMNS:]:
        factor_names = [name for name in other_names if not extents[name].is_continuous]
        exceptions = f" but for the factors {format_list(factor_names)}" if factor_names else ""
        yield f"  and {len(other_names):,} more, all numbers{exceptions}"


def _describe_rows(designs: list[Design]) -> str:
    total_count = len(designs[0].x) + designs[0].dropped_row_count
    design_count_by_row = np.bincount(np.concatenate([design.row_indices for design in designs]))
    used_count = int((design_count_by_row == len(designs)).sum())
    description = f"Using {used_count:,} of {total_count:,} rows"
    if used_count < total_count:
        description += f"; {total_count - used_count:,} dropped for missing values"
    return description


def _collect_extents(designs: list[Design]) -> dict[str, Extent]:
    """Return the extent of each column of `designs`, with the response's columns first."""
    extents: dict[str, Extent] = {}
    for design in designs:
        extents |= get_extents(design.encoder.transform_states)
    response_names = [name for name in find_names(designs[0].formula.response) if name in extents]
    return {name: extents[name] for name in [*response_names, *extents]}


def _describe_column(extent: Extent, is_date: bool) -> str:
    if extent.is_continuous and is_date:
        first_date, last_date = pd.to_datetime(extent.values, unit="D").round("s")
        return f"dates from {format_level(first_date)} to {format_level(last_date)}, counted in days"
    if extent.is_continuous:
        minimum, maximum = extent.values
        return f"numbers from {minimum:.6g} to {maximum:.6g}"
    if extent.values.dtype == bool:
        return "true or false"
    levels = [format_level(level) for level in extent.values]
    return f"factor with {len(levels):,} levels: {format_list(levels, _MAX_LISTED_LEVELS)}"


def describe_model_count(constraints: Constraints) -> str:
    """Return the number of models that satisfy `constraints`: exact, approximate, or a lower bound."""
    term_count = len(constraints.is_fixed)
    single_model_blocks = BlockShape(depths=(), may_be_free=np.zeros(term_count, bool), priority=np.zeros(term_count))
    try:
        model_count = count_models(AdmissibleModels(constraints, single_model_blocks))
    except TooManyModels as error:
        return f"at least {min(error.count, _MAX_PRINTED_COUNT):.3g}"
    if model_count < _MAX_EXACT_COUNT:
        return f"{model_count:,.0f}"
    return f"about {min(model_count, _MAX_PRINTED_COUNT):.3g}"
