"""The ends of a prediction interval, as quantiles of a new observation's predictive distribution.

That distribution is the family's, mixed over the error of its mean and over a weighted set of components.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.averaging.estimates import Estimate
from jaxsel.fitting.inference.intervals import compute_critical_value
from jaxsel.fitting.prediction.means import get_mean_range
from jaxsel.fitting.prediction.observations import get_normal_quadrature
from jaxsel.fitting.problem import Problem

# The quadrature over the error of a mean. Gauss-Hermite nodes are too far apart once that error exceeds
# `_MAX_HERMITE_RATIO` standard deviations of the family, and a uniform grid replaces them.
_HERMITE_NODE_COUNT = 21
_MAX_HERMITE_RATIO = 1.5
_MAX_GRID_NODE_COUNT = 121
_GRID_NODES_PER_FAMILY_SD = 1.5
_GRID_MARGIN = 2.5  # standard errors beyond the interval's ends

# Bounds on the mean at a node, which keep the family's parameters valid.
_MIN_POSITIVE_MEAN = 1e-100
_MAX_MEAN_RATIO = 1e15  # to the estimate

_BISECTION_STEPS = 44
_MIN_LOG_QUANTILE = -400.0  # a non-negative response's quantile is 0 below this
_MAX_LOG_QUANTILE = 100.0  # and infinite above this

_CDF = Callable[[np.ndarray], np.ndarray]


class PredictiveComponent(NamedTuple):
    """The distribution that the models of one problem predict for each row.

    Attributes:
        problem: Supplies the family and the link.
        mean: The mean without any extra zeros.
        zero_probability: The probability of an extra zero.
        parameters: The auxiliary parameters or, without any, the dispersion.
        sizes: The number of trials, or the weight, of each new observation.
        log_weight: The component's unnormalised log weight.
    """

    problem: Problem
    mean: Estimate
    zero_probability: Float[np.ndarray, " rows"]
    parameters: list[float]
    sizes: Float[np.ndarray, " rows"]
    log_weight: float


class _Brackets(NamedTuple):
    """Bounds on the lower (index 0) and upper (index 1) end of each row's interval."""

    low: Float[np.ndarray, "2 rows"]
    high: Float[np.ndarray, "2 rows"]


def find_nonnegative_quantiles(components: list[PredictiveComponent], level: float) -> Float[np.ndarray, "2 rows"]:
    """Return the ends of the central `level` interval of non-negative `components`, by bisection on the log scale."""
    cdf = _build_mixture_cdf(components, level)
    sizes = components[0].sizes
    lower_limit = np.full(len(sizes), _MIN_LOG_QUANTILE)
    upper_limit = np.full(len(sizes), _MAX_LOG_QUANTILE)
    brackets = _bisect_tails(lambda log_y: cdf(np.exp(log_y)), level, lower_limit, upper_limit)
    ends = np.where(brackets.low > lower_limit, np.exp(brackets.high), 0)
    ends = np.where(brackets.high < upper_limit, ends, np.inf)
    if components[0].problem.capabilities.is_discrete:  # the distribution is that of the count, not of the average
        return np.round(ends) / sizes
    return ends


def find_real_quantiles(
    components: list[PredictiveComponent], level: float, observation: Estimate
) -> Float[np.ndarray, "2 rows"]:
    """Return the ends of the central `level` interval of real-valued `components`.

    The bisection starts from Chebyshev's bounds, given the mean and standard deviation in `observation`.
    """
    radius = observation.se / np.sqrt((1 - level) / 2)
    cdf = _build_mixture_cdf(components, level)
    return _bisect_tails(cdf, level, observation.value - radius, observation.value + radius).high


def _build_mixture_cdf(components: list[PredictiveComponent], level: float) -> _CDF:
    """Return the cdf of the mixture of `components` at each row, accurate for quantiles at `level`."""
    max_log_weight = max(component.log_weight for component in components)
    row_weights = [
        np.exp(component.log_weight - max_log_weight) * np.isfinite(component.mean.value) for component in components
    ]
    total_weight = sum(row_weights)
    quadratures = [_discretize_mean(component, level) for component in components]

    def evaluate_cdf(y: np.ndarray) -> np.ndarray:
        probability = np.zeros(len(y))
        for row_weight, quadrature in zip(row_weights, quadratures):
            component_probability = quadrature.node_weights @ quadrature.distribution.cdf(y)
            probability += np.where(row_weight > 0, row_weight * component_probability, 0)
        return probability / total_weight

    return evaluate_cdf


class _MeanQuadrature(NamedTuple):
    """The family's distribution at each (node, row) of a quadrature over the mean."""

    distribution: Any  # a `Distribution`
    node_weights: Float[np.ndarray, " nodes"]


def _discretize_mean(component: PredictiveComponent, level: float) -> _MeanQuadrature:
    """Return a quadrature over the mean of `component`, which is normal on the link scale, for quantiles at `level`."""
    family = component.problem.family
    mean = component.mean
    family_sd = np.sqrt(family.compute_response_variance(mean.value, 0, component.parameters, component.sizes))
    nodes, node_weights = _choose_quadrature(mean.se / family_sd, level)

    max_mean = _MAX_MEAN_RATIO * np.abs(mean.value)
    min_mean = _MIN_POSITIVE_MEAN if family.mean_bounds[0] == 0 else -max_mean
    node_means = get_mean_range(component.problem, "response").compute_interval_ends(mean, nodes[:, None])
    distribution = family.create_response_distribution(
        node_means.clip(min_mean, max_mean), component.zero_probability, component.parameters, component.sizes
    )
    return _MeanQuadrature(distribution=distribution, node_weights=node_weights)


def _choose_quadrature(
    error_ratio: Float[np.ndarray, " rows"], level: float
) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
    """Return standard normal nodes and weights, for means whose errors are `error_ratio` times the family's sd."""
    max_ratio = error_ratio.max(initial=0, where=np.isfinite(error_ratio))
    if max_ratio <= _MAX_HERMITE_RATIO:
        return get_normal_quadrature(_HERMITE_NODE_COUNT)
    half_width = compute_critical_value(level) + _GRID_MARGIN
    required_node_count = 2 * _GRID_NODES_PER_FAMILY_SD * half_width * max_ratio
    node_count = int(np.clip(required_node_count, _HERMITE_NODE_COUNT, _MAX_GRID_NODE_COUNT))
    nodes = np.linspace(-half_width, half_width, node_count)
    density = np.exp(-(nodes**2) / 2)
    return nodes, density / density.sum()


def _bisect_tails(
    cdf: _CDF, level: float, lower_limit: Float[np.ndarray, " rows"], upper_limit: Float[np.ndarray, " rows"]
) -> _Brackets:
    """Bracket both ends of the central `level` interval of `cdf`, between `lower_limit` and `upper_limit`."""
    lows = []
    highs = []
    for probability in ((1 - level) / 2, (1 + level) / 2):
        low = lower_limit
        high = upper_limit
        for _ in range(_BISECTION_STEPS):
            midpoint = (low + high) / 2
            is_above_quantile = cdf(midpoint) >= probability
            low = np.where(is_above_quantile, low, midpoint)
            high = np.where(is_above_quantile, midpoint, high)
        lows.append(low)
        highs.append(high)
    return _Brackets(low=np.array(lows), high=np.array(highs))
