"""R's functions that build, compare and convert vectors of any type, factors included."""

from __future__ import annotations

import numpy as np
import pandas as pd

from jaxsel.design.formula.coercion import (
    FALSE,
    TransformState,
    align_operands,
    to_array,
    to_flag,
    to_numbers,
    to_scalar,
)
from jaxsel.design.formula.values import Factor, Value, to_factor
from jaxsel.errors import create_unknown_name_error

MAX_VECTOR_LENGTH = 10_000  # of c() and `:`
_SEQUENCE_TOLERANCE = float(np.finfo(np.float32).eps)  # how far `a:b` may pass b


class ExplicitFactor(Factor):
    """The result of `factor()`, `as.factor()` or `relevel()`. R converts it to level numbers, unlike text."""


def _mark_explicit(factor: Factor) -> ExplicitFactor:
    return ExplicitFactor(**vars(factor))


def _to_common_type(*values: Value) -> list[np.ndarray]:
    """Return `values` as labels if any is text or a factor, and otherwise unchanged."""
    if any(isinstance(value, Factor) for value in values):
        return [to_factor(value).get_labels() for value in values]
    return [to_array(value) for value in values]


def compare_equal(e1: Value, e2: Value) -> np.ndarray:
    left, right = align_operands(*_to_common_type(e1, e2))
    return left == right


def compare_unequal(e1: Value, e2: Value) -> np.ndarray:
    return ~compare_equal(e1, e2)


def match_values(x: Value, table: Value) -> np.ndarray:
    values, candidates = _to_common_type(x, table)
    if values.shape[1:] not in [(), (1,)]:
        raise TypeError("its left side must be one column")
    if values.dtype == object:
        return pd.Series(values).isin(candidates).to_numpy()
    return np.isin(values.ravel(), candidates)


def combine_values(*values: Value) -> Value:
    if not values or sum(to_array(value).size for value in values) > MAX_VECTOR_LENGTH:
        raise TypeError(f"it takes from 1 to {MAX_VECTOR_LENGTH:,} values, such as c(1, 2) or c('a', 'b')")
    if any(isinstance(value, ExplicitFactor) for value in values):
        raise TypeError("combining factors is not supported. List their labels as text")
    combined = np.concatenate([part.ravel(order="F") for part in _to_common_type(*values)])
    return to_factor(combined) if combined.dtype == object else combined


def create_sequence(e1: Value, e2: Value) -> np.ndarray:
    if any(isinstance(end, Factor) or end.size != 1 for end in (e1, e2)):
        raise TypeError("inside a call, `:` is not supported except between two numbers. Write an interaction as a:b")
    start = to_scalar(e1, "from")
    distance = to_scalar(e2, "to") - start
    if not abs(distance) < MAX_VECTOR_LENGTH:
        raise TypeError(f"it has more than {MAX_VECTOR_LENGTH:,} values, which is the limit")
    return start + np.sign(distance) * np.arange(int(abs(distance) + 1 + _SEQUENCE_TOLERANCE))


def bind_columns(*values: Value) -> np.ndarray:
    parts = [np.atleast_1d(to_numbers(value)) for value in values]
    if not parts:
        raise TypeError("it needs at least one argument")
    matrices = [part.reshape(len(part), -1) for part in parts]
    row_count = len(np.broadcast_arrays(*align_operands(*(matrix[:, 0] for matrix in matrices)))[0])
    return np.hstack([np.broadcast_to(matrix, (row_count, matrix.shape[1])) for matrix in matrices])


def select_values(test: Value, yes: Value, no: Value) -> Value:
    """Return `yes` where `test` holds and `no` elsewhere. As in R, the result has the shape of `test`."""
    if isinstance(yes, ExplicitFactor) or isinstance(no, ExplicitFactor):
        raise TypeError("a factor as `yes` or `no` is not supported, as R uses its level numbers. Use factor(ifelse())")
    condition, if_true, if_false = align_operands(to_numbers(test), to_array(yes), to_array(no))
    selected = np.where(condition != 0, if_true, if_false)
    if selected.size != condition.size:
        raise TypeError("a `test` with fewer values than `yes` or `no` is not supported, as R drops the others")
    return to_factor(selected) if selected.dtype == object else selected


def create_factor(
    x: Value, levels: Value | None = None, labels: Value | None = None, ordered: Value = FALSE, *, state: TransformState
) -> Factor:
    if to_flag(ordered, "ordered"):
        raise TypeError("`ordered = TRUE` is not supported. Order `levels` for treatment contrasts, or use poly()")
    factor = to_factor(x)
    if levels is not None:
        level_names = list(to_factor(levels).get_labels())
        if len(set(level_names)) < len(level_names):
            raise TypeError("`levels` has duplicates")
        factor = factor.recode(level_names)
    else:
        factor = factor.drop_unused_levels()
    if labels is None:
        return _mark_explicit(factor)
    factor = factor.recode(state.setdefault("levels", factor.levels))
    names = tuple(to_factor(labels).get_labels())
    if len(names) == 1 and len(factor.levels) > 1:
        names = tuple(f"{names[0]}{index + 1}" for index in range(len(factor.levels)))
    if len(names) != len(factor.levels):
        raise TypeError(f"`labels` has {len(names)} values, but there are {len(factor.levels)} levels")
    return _mark_explicit(Factor(factor.codes, names).recode(list(dict.fromkeys(names))))


def convert_to_factor(x: Value) -> Factor:
    return _mark_explicit(to_factor(x))


def convert_to_numeric(x: Value, *, state: TransformState) -> np.ndarray:
    """Return the level numbers of an explicit factor, and the numbers that a column's labels spell."""
    if isinstance(x, ExplicitFactor):
        codes = x.recode(state.setdefault("levels", x.levels)).codes
        return np.where(codes >= 0, codes + 1.0, np.nan)
    if isinstance(x, Factor):
        return pd.to_numeric(x.get_labels()).astype(float)
    return to_numbers(x).ravel(order="F")


def set_reference_level(x: Value, ref: Value, *, state: TransformState) -> Factor:
    """Move the level `ref` of `x` to the front. Text is a level's label, and a number is its position from 1."""
    factor = to_factor(x)
    levels = state.setdefault("levels", factor.levels)
    if to_array(ref).size != 1 or isinstance(ref, ExplicitFactor):
        raise TypeError("`ref` must be one level's label in quotes, or its position")
    if isinstance(ref, Factor):
        reference = ref.get_labels().item()
        if reference not in levels:
            raise create_unknown_name_error("level", reference, levels, " in relevel()")
    elif not isinstance(x, Factor):
        raise TypeError("`x` must be a factor when `ref` is a position. Use factor(), or put the label in quotes")
    elif ref.item() in range(1, len(levels) + 1):
        reference = levels[int(ref.item()) - 1]
    else:
        raise TypeError(f"a number as `ref` is a position from 1 to {len(levels)}. Put a level's label in quotes")
    # Levels that only new data hold go last, where the encoder reports them.
    return _mark_explicit(factor.recode(list(dict.fromkeys([reference, *levels, *factor.levels]))))
