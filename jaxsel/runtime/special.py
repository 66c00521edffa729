"""Special functions of arrays and jets, in forms that stay accurate in the tails.

Each `primitive` is written as a generator of the function's value and its successive derivatives.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import get_value, log, primitive, reciprocal, where

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

# log(1 + x) = r (2 + 2 r²/3 + 2 r⁴/5 + ...) with r = x / (2 + x). These terms reach float64 precision for x <= 1.
_LOG1P_COEFFICIENTS = [2 / power for power in range(1, 35, 2)]

# Φ(x) / φ(x) = -(1 - 1/x² + 3/x⁴ - 15/x⁶ + ...) / x as x tends to -∞.
_MILLS_RATIO_COEFFICIENTS = [float(math.prod(range(1, 2 * index, 2))) for index in range(10)]
_MILLS_RATIO_THRESHOLD = -12  # the series is used below this x

# The radius within which `log1p_ratio` uses its Maclaurin series, and the number of terms.
_LOG1P_RATIO_SERIES_FLOAT64 = (0.01, 8)
_LOG1P_RATIO_SERIES_FLOAT32 = (0.1, 7)

# log Γ(x) = (x - 1/2) log x - x + log(2π) / 2 + 1/(12 x) - 1/(360 x³) + ...
_STIRLING_COEFFICIENTS = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]
# A smaller x is shifted by this n, which must be even, with Γ(x + n) = Γ(x) x (x + 1) ... (x + n - 1).
_STIRLING_SHIFT = 10


def _evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate the polynomial with `coefficients`, in order of increasing degree, at `x` by Horner's method."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _compute_log1p_on_unit_interval(xp: Any, x: Array) -> Array:
    """Return log(1 + x) for `x` in [0, 1]. XLA vectorises this series, but not its float64 logarithm."""
    if xp is np:
        return np.log1p(x)
    ratio = x / (2 + x)
    return ratio * _evaluate_polynomial(ratio * ratio, _LOG1P_COEFFICIENTS)


@primitive
def softplus(xp: Any, x: Array) -> Iterator[Array]:
    """Compute log(1 + e^x), with up to three derivatives."""
    odds = xp.exp(-xp.abs(x))  # of the less probable outcome of a logistic model
    yield xp.maximum(x, 0) + _compute_log1p_on_unit_interval(xp, odds)
    larger_probability = 1 / (1 + odds)
    probability = xp.where(x > 0, larger_probability, odds * larger_probability)
    yield probability
    variance = odds * larger_probability * larger_probability
    yield variance
    yield variance * (1 - 2 * probability)


@primitive
def log_one_minus_exp(xp: Any, x: Array) -> Iterator[Array]:
    """Compute log(1 - e^x) for negative `x`, with up to three derivatives."""
    complement = -xp.expm1(x)
    yield xp.log(complement)
    odds = xp.exp(x) / complement
    yield -odds
    yield -odds * (1 + odds)
    yield -odds * (1 + odds) * (1 + 2 * odds)


def _compute_normal_upper_tail(xp: Any, x: Array) -> Array:
    if xp is np:
        from scipy.special import erfc
    else:
        from jax.scipy.special import erfc  # type: ignore[no-redef]
    return erfc(x * math.sqrt(0.5)) / 2


@primitive
def normal_cdf(xp: Any, x: Array) -> Iterator[Array]:
    """Compute the standard normal distribution function Φ(x), with up to three derivatives."""
    yield _compute_normal_upper_tail(xp, -x)
    density = xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    yield density
    yield -x * density
    yield (x * x - 1) * density


@primitive
def log_normal_cdf(xp: Any, x: Array) -> Iterator[Array]:
    """Compute log Φ(x), with up to three derivatives."""
    is_in_tail = x < _MILLS_RATIO_THRESHOLD
    log_density = -x * x / 2 - _HALF_LOG_TWO_PI
    # Φ(x) underflows in the lower tail, so there `scaled_cdf` is Φ(x) / φ(x).
    series = _evaluate_polynomial(-1 / (x * x), _MILLS_RATIO_COEFFICIENTS)
    scaled_cdf = xp.where(is_in_tail, -series / x, _compute_normal_upper_tail(xp, -x))
    yield xp.log(scaled_cdf) + xp.where(is_in_tail, log_density, 0)
    hazard = xp.where(is_in_tail, 1, xp.exp(log_density)) / scaled_cdf
    yield hazard
    second_derivative = -hazard * (x + hazard)
    yield second_derivative
    yield -second_derivative * (x + 2 * hazard) - hazard


@primitive
def log1p_ratio(xp: Any, x: Array) -> Iterator[Array]:
    """Compute f(x) = log(1 + x) / x, which is 1 at 0, with any number of derivatives.

    Away from 0, differentiating x f(x) = g(x) = log(1 + x) gives f⁽ᵏ⁾ = (g⁽ᵏ⁾ - k f⁽ᵏ⁻¹⁾) / x.
    """
    radius, term_count = _LOG1P_RATIO_SERIES_FLOAT64 if x.dtype == np.float64 else _LOG1P_RATIO_SERIES_FLOAT32
    is_near_zero = xp.abs(x) < radius
    inverse = 1 / x
    shifted_inverse = 1 / (1 + x)
    log_derivative = xp.log1p(x)
    derivative = 0
    for order in itertools.count():
        derivative = (log_derivative - order * derivative) * inverse
        powers = range(order, order + term_count)
        coefficients = [(-1) ** power * math.perm(power, order) / (power + 1) for power in powers]
        yield xp.where(is_near_zero, _evaluate_polynomial(x, coefficients), derivative)
        log_derivative = shifted_inverse if order == 0 else -order * log_derivative * shifted_inverse


def _differentiate_stirling_series(inverse: Array, order: int) -> Array:
    """Return the derivative of this `order` of 1/(12 x) - 1/(360 x³) + ... with respect to x = 1 / `inverse`."""
    coefficients = [
        coefficient * (-1) ** order * math.perm(2 * index + order, order)
        for index, coefficient in enumerate(_STIRLING_COEFFICIENTS)
    ]
    return inverse ** (order + 1) * _evaluate_polynomial(inverse * inverse, coefficients)


@primitive
def log_gamma(xp: Any, x: Array) -> Iterator[Array]:
    """Compute log Γ(x) for positive `x` by Stirling's series, with up to three derivatives."""
    is_small = x < _STIRLING_SHIFT
    small_x = xp.where(is_small, x, 1)
    shifted_x = xp.where(is_small, x + _STIRLING_SHIFT, x)
    # The factors of x (x + 1) ... (x + n - 1) are paired as (x + j) (x + n - 1 - j). All pairs have the same slope.
    last_offset = _STIRLING_SHIFT - 1
    pairs = [
        small_x * (small_x + last_offset) + offset * (last_offset - offset) for offset in range(_STIRLING_SHIFT // 2)
    ]
    pair_slope = 2 * small_x + last_offset
    inverse = 1 / shifted_x
    log_shifted_x = xp.log(shifted_x)

    log_rising_factorial = xp.log(xp.where(is_small, math.prod(pairs), 1))
    yield (
        (shifted_x - 0.5) * log_shifted_x
        - shifted_x
        + _HALF_LOG_TWO_PI
        + _differentiate_stirling_series(inverse, 0)
        - log_rising_factorial
    )

    reciprocals = [1 / pair for pair in pairs]
    reciprocal_sum = sum(reciprocals)
    yield (
        log_shifted_x
        - inverse / 2
        + _differentiate_stirling_series(inverse, 1)
        - is_small * pair_slope * reciprocal_sum
    )

    square_sum = sum(value * value for value in reciprocals)
    yield (
        inverse
        + inverse**2 / 2
        + _differentiate_stirling_series(inverse, 2)
        - is_small * (2 * reciprocal_sum - pair_slope**2 * square_sum)
    )

    cube_sum = sum(value * value * value for value in reciprocals)
    yield (
        _differentiate_stirling_series(inverse, 3)
        - inverse**2 * (1 + inverse)
        - is_small * pair_slope * (2 * pair_slope**2 * cube_sum - 6 * square_sum)
    )


def stirling_error(inverse: Any) -> Any:
    """Return log Γ(x) - ((x - 1/2) log x - x + log(2π) / 2) at x = 1 / `inverse`. It is smooth at `inverse` = 0."""
    is_large = get_value(inverse) < 1 / _STIRLING_SHIFT
    x = reciprocal(where(is_large, 1.0, inverse))
    rising_factorial = x + 1
    for offset in range(2, _STIRLING_SHIFT):
        rising_factorial = rising_factorial * (x + offset)
    shift_correction = (
        (x + (_STIRLING_SHIFT - 0.5)) * log(x + _STIRLING_SHIFT)
        - (x + 0.5) * log(x)
        - log(rising_factorial)
        - _STIRLING_SHIFT
    )
    shifted_inverse = where(is_large, inverse, reciprocal(x + _STIRLING_SHIFT))
    series = shifted_inverse * _evaluate_polynomial(shifted_inverse * shifted_inverse, _STIRLING_COEFFICIENTS)
    return series + where(is_large, 0.0, shift_correction)
