"""The Tweedie density and distribution function, as series over the number of gamma variables.

See Dunn and Smyth (2005), Statistics and Computing 15, 267-280.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsel.runtime.backend import Array, get_namespace
from jaxsel.runtime.jets import exp, get_value, log, sum_leading_axis, where
from jaxsel.runtime.special import log_gamma, stirling_error
from jaxsel.solvers.likelihood import QuadratureRule

_TERM_OFFSETS = np.arange(-20, 32)[:, None, None]  # of the series' terms, from its largest
_MIN_TRAPEZOID_SD = 1.25  # of the terms' bell, in terms
_MIN_TRAPEZOID_COUNT = 20  # times (power - 1), so that the bell lies clear of 0
_PANEL_WIDTHS = {1.15: 1.0, 1.07: 0.4}  # in log(y), by the least power at which a rule of that width is accurate
_NODES_PER_PANEL = 10
_CDF_RANGE = 6  # standard deviations of the number of gamma variables
_CDF_EXTRA_TERMS = 5
_CDF_STRIDE = 0.7  # times the standard deviation of the summand's bell


def compute_saturated_loss(y: Array, dispersion: Any, power: Any) -> Any:
    """Return minus the log-density of `y` at a mean of `y`."""
    log_y = log(where(y > 0, y, 1.0))
    shape = (2 - power) / (power - 1)
    log_count = (2 - power) * log_y - log(dispersion * (2 - power))
    count = exp(log_count)
    log_rate = log_count + log(shape)
    center = get_value(count)
    log_count_change = log_count - get_value(log_count)  # 0, with the derivatives of `log_count`
    number, log_probability = _list_poisson_terms(center, get_value(power))
    terms = log_probability + (number - center) * log_count_change + number * (shape * log_rate)
    terms = terms - log_gamma(number * shape)
    largest = get_value(terms).max(0)
    log_series = log(sum_leading_axis(exp(terms - largest))) + largest
    return (log_y + count * shape + (count - center - center * log_count_change) - log_series) * (y > 0)


def _list_poisson_terms(count: Array, power: Array) -> tuple[Array, Array]:
    """Return the numbers that the series needs, and their Poisson log-probabilities at the mean `count`.

    Where the terms form a wide bell, the trapezoid rule on a coarser grid gives their sum.
    """
    xp = get_namespace(count)
    offsets = _TERM_OFFSETS.astype(count.dtype)
    sd = xp.sqrt(count * (power - 1))
    is_wide = (sd > _MIN_TRAPEZOID_SD) & (count > _MIN_TRAPEZOID_COUNT * (power - 1))
    stride = xp.where(is_wide, sd / 2, 1)
    number = xp.where(is_wide, count, xp.maximum(xp.round(count), 1 - offsets[0])) + stride * offsets
    is_positive = number > 0
    number = xp.where(is_positive, number, 1)
    divergence = number * xp.log1p((number - count) / count) - (number - count)
    log_probability = xp.log(stride / xp.sqrt(2 * np.pi * number)) - divergence - stirling_error(1 / number)
    return number, xp.where(is_positive, log_probability, -np.inf)


def count_failing_rules(power: Array) -> Array:
    """Return how many of `list_rules` fail.

    The series is analytic in log(y) within pi (p - 1) / (2 - p) of the real line.
    """
    return sum(1 * (power < min_power) for min_power in _PANEL_WIDTHS)


def list_rules(y: np.ndarray, frequency: np.ndarray) -> Iterator[QuadratureRule]:
    """Yield Gauss rules on panels of log(y), whose few values give the same total `compute_saturated_loss`."""
    log_y = np.log(y[y > 0])
    frequency = frequency[y > 0]
    for width in _PANEL_WIDTHS.values():
        panel = np.floor((log_y - log_y.min()) / width)
        rules = [_build_gauss_rule(log_y[panel == index], frequency[panel == index]) for index in np.unique(panel)]
        nodes, weights = zip(*rules)
        yield np.exp(np.concatenate(nodes)), np.concatenate(weights)


def _build_gauss_rule(x: np.ndarray, weight: np.ndarray) -> QuadratureRule:
    """Return Golub and Welsch's rule: the eigenvalues of multiplication by `x` among polynomials of low degree."""
    if len(np.unique(x)) <= _NODES_PER_PANEL:
        return x, weight
    polynomials = np.polynomial.chebyshev.chebvander(2 * (x - x.min()) / np.ptp(x) - 1, _NODES_PER_PANEL - 1)
    basis = np.linalg.qr(polynomials * np.sqrt(weight)[:, None])[0]
    nodes, vectors = np.linalg.eigh(basis.T * x @ basis)
    return nodes, weight.sum() * vectors[0] ** 2


class CompoundPoissonGamma(NamedTuple):
    """The `Distribution` of the sum of a Poisson number of gamma variables, with the mean number `event_count`."""

    event_count: np.ndarray
    shape: np.ndarray | float
    scale: np.ndarray

    def pmf(self, y: float) -> np.ndarray:
        return np.exp(-self.event_count) * (y == 0)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import gammainc, gammaln

        count, scaled_y = np.broadcast_arrays(self.event_count, np.maximum(y, 0) / self.scale)
        sd = np.sqrt(count)
        stride = np.maximum(np.floor(_CDF_STRIDE * sd / np.sqrt(1 + self.shape)), 1)
        number = np.maximum(np.floor(count - _CDF_RANGE * sd), 1)
        probability = np.exp(-count)
        while (is_active := (number < count + _CDF_RANGE * sd + _CDF_EXTRA_TERMS) & (count < np.inf)).any():
            events = number[is_active]
            rate = count[is_active]
            weight = stride[is_active] * np.exp(events * np.log(rate) - rate - gammaln(events + 1))
            probability[is_active] += weight * gammainc(events * self.shape, scaled_y[is_active])
            number = number + stride
        return probability * (y >= 0)

    def rvs(self, size: Any = None, *, random_state: np.random.Generator) -> np.ndarray:
        return random_state.gamma(random_state.poisson(self.event_count, size) * self.shape, self.scale)
