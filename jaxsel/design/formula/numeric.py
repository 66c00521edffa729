"""R's numeric functions, where NumPy has no equivalent or gives other values."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from jaxsel.design.formula.coercion import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    TransformState,
    align_numbers,
    to_flag,
    to_numbers,
    to_scalar,
)
from jaxsel.design.formula.values import Value
from jaxsel.errors import JaxselError

MAX_DEGREE = 50
_MAX_ROUNDING_DIGITS = 300
_SIGNIFICANT_DIGITS = 15  # decimal digits that a float64 always preserves


def compute_log(x: Value, base: Value | None = None) -> np.ndarray:
    """Return the logarithm of `x`. It is exact at the powers of a `base` of 2 or 10."""
    if base is None:
        return np.log(to_numbers(x))
    x, base = align_numbers(x, base)
    return np.select([base == 10, base == 2], [np.log10(x), np.log2(x)], np.log(x) / np.log(base))


def round_decimal(x: Value, digits: Value = ZERO) -> np.ndarray:
    """Return the nearer of the two floats with `digits` decimals that enclose `x`, and on a tie the even one."""
    x, digits = align_numbers(x, digits)
    if (np.abs(digits) > _MAX_ROUNDING_DIGITS).any():
        raise TypeError(f"`digits` must be from -{_MAX_ROUNDING_DIGITS} to {_MAX_ROUNDING_DIGITS}")
    digits = np.floor(digits + 0.5)
    magnitude = np.abs(x)
    multiplier = np.where(digits < 0, 1 / 10 ** np.abs(digits), 10 ** np.abs(digits))
    lower_count = np.floor(magnitude * multiplier)
    lower = lower_count / multiplier
    upper = np.ceil(magnitude * multiplier) / multiplier
    is_tie = magnitude - lower == upper - magnitude
    rounds_down = np.where(is_tie, lower_count % 2 == 0, magnitude - lower < upper - magnitude)
    rounded = np.sign(x) * np.where(rounds_down, lower, upper)
    exceeds_precision = digits + (np.frexp(x)[1] - 0.5) * np.log10(2) > _SIGNIFICANT_DIGITS
    return np.select([digits == 0, exceeds_precision], [np.rint(x), x], rounded)


def compute_logistic_cdf(q: Value, location: Value = ZERO, scale: Value = ONE, lower_tail: Value = TRUE) -> np.ndarray:
    q, location, scale = align_numbers(q, location, scale)
    sign = 1 if to_flag(lower_tail, "lower.tail") else -1
    return np.where(scale > 0, 1 / (1 + np.exp(-sign * (q - location) / scale)), np.nan)


def compute_logistic_quantile(
    p: Value, location: Value = ZERO, scale: Value = ONE, lower_tail: Value = TRUE
) -> np.ndarray:
    p, location, scale = align_numbers(p, location, scale)
    sign = 1 if to_flag(lower_tail, "lower.tail") else -1
    return np.where(scale >= 0, location + sign * scale * np.log(p / (1 - p)), np.nan)


def create_parallel_extreme(extreme: np.ufunc) -> Callable[..., np.ndarray]:
    """Return `pmin` or `pmax`, whose `extreme` is `np.minimum` or `np.maximum`."""

    def compute_extreme(*values: Value, na_rm: Value = FALSE) -> np.ndarray:
        to_flag(na_rm, "na.rm")  # Arguments never hold missing values, so both settings agree.
        if not values:
            raise TypeError("it needs at least one argument")
        result = reduce(extreme, align_numbers(*values))
        if result.ndim == 2 and result.shape[1] > 1 and to_numbers(values[0]).ndim != 2:
            raise TypeError("a matrix must be its first argument")
        return result

    return compute_extreme


def create_extreme(extreme: Callable) -> Callable[..., np.ndarray]:
    """Return `min` or `max` of all arguments together, whose `extreme` is `np.min` or `np.max`."""

    def compute_extreme(*values: Value, na_rm: Value = FALSE, state: TransformState) -> np.ndarray:
        if not values:
            raise TypeError("it needs at least one argument")
        return _summarize(state, na_rm, lambda: extreme([extreme(to_numbers(value)) for value in values]))

    return compute_extreme


def compute_mean(x: Value, trim: Value = ZERO, na_rm: Value = FALSE, *, state: TransformState) -> np.ndarray:
    """Return the mean of `x` without the fraction `trim` of its values at each end."""
    fraction = to_scalar(trim, "trim")
    if np.asarray(trim).dtype == bool:
        raise TypeError("`trim`, its second parameter, must be a number. Name `na.rm` if that was meant")
    if fraction >= 0.5:
        return compute_median(x, na_rm, state=state)
    values = to_numbers(x).ravel()
    trimmed_count = int(len(values) * max(fraction, 0))
    if trimmed_count:
        values = np.sort(values)[trimmed_count:-trimmed_count]
    return _summarize(state, na_rm, values.mean)


def compute_median(x: Value, na_rm: Value = FALSE, *, state: TransformState) -> np.ndarray:
    return _summarize(state, na_rm, lambda: np.median(to_numbers(x)))


def compute_sd(x: Value, na_rm: Value = FALSE, *, state: TransformState) -> np.ndarray:
    values = to_numbers(x)
    return _summarize(state, na_rm, lambda: values.std(ddof=1) if values.size > 1 else np.nan)


def _summarize(state: TransformState, na_rm: Value, compute_statistic: Callable) -> np.ndarray:
    to_flag(na_rm, "na.rm")  # Arguments never hold missing values, so both settings agree.
    if not state:
        state["value"] = np.asarray(compute_statistic())
    return state["value"]


def scale_columns(x: Value, center: Value = TRUE, scale: Value = TRUE, *, state: TransformState) -> np.ndarray:
    """Subtract `center` from each column of `x`, then divide by `scale`, by default the root mean square."""
    x = np.atleast_1d(to_numbers(x))
    if not state:
        state["center"] = _resolve_scale_option(center, "center", estimate=x.mean(axis=0), identity=0)
        variance = ((x - state["center"]) ** 2).sum(axis=0) / max(len(x) - 1, 1)
        state["scale"] = _resolve_scale_option(scale, "scale", estimate=np.sqrt(variance), identity=1)
    return (x - state["center"]) / state["scale"]


def _resolve_scale_option(option: Value, parameter: str, estimate: np.ndarray, identity: float) -> np.ndarray:
    if isinstance(option, np.ndarray) and option.dtype == bool:
        return estimate if to_flag(option, parameter) else np.array(identity)
    values = to_numbers(option)
    if values.size != estimate.size:
        raise TypeError(f"`{parameter}` must be TRUE, FALSE or one number for each of the {estimate.size} column(s)")
    return values.reshape(estimate.shape)


def compute_polynomials(
    x: Value, *extra: Value, degree: Value | None = None, raw: Value = FALSE, state: TransformState
) -> np.ndarray:
    """Return the powers of `x` if `raw`, or else its orthonormal polynomials. As in R, `extra` may hold the degree."""
    x = to_numbers(x)
    degrees = [to_numbers(value) for value in (*extra, degree) if value is not None] or [ONE]
    if x.ndim == 0 or x.size != len(x) or len(degrees) > 1 or degrees[0].size != 1:
        raise TypeError(
            "polynomials in several variables are not supported. It takes one variable and one degree, and `raw` by "
            "name. For a surface, use poly(x, 2) * poly(z, 2)"
        )
    order = degrees[0].item()
    if not 1 <= order <= MAX_DEGREE or order % 1:
        raise TypeError(f"it takes one variable and a whole degree from 1 to {MAX_DEGREE}")
    if to_flag(raw, "raw"):
        return x.reshape(-1, 1) ** np.arange(1, order + 1)
    return _orthonormalize_powers(x.ravel(), int(order), state)


def _orthonormalize_powers(x: np.ndarray, degree: int, state: TransformState) -> np.ndarray:
    """Apply the three-term recurrence, whose constants `state` keeps for new data."""
    if not state and len(np.unique(x)) <= degree:
        raise JaxselError(f"poly() of degree {degree} needs more than {degree} distinct values.")
    x = x - state.setdefault("mean", x.mean() if len(x) else 0)
    columns = [np.zeros_like(x), np.full_like(x, state.setdefault("constant", max(len(x), 1) ** -0.5))]
    norm = 0.0
    for power in range(degree):
        center = state.setdefault(f"centre {power}", x @ columns[-1] ** 2)
        column = (x - center) * columns[-1] - norm * columns[-2]
        norm = state.setdefault(f"norm {power}", np.linalg.norm(column))
        columns.append(column / norm)
    return np.column_stack(columns[2:])
