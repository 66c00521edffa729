"""The mean and variance of a new observation, integrated over the distribution of its linear predictor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.problem import Problem

# Under a link with a pole at 0, the mean of a normal predictor has no moments. The predictor is therefore clipped at
# this fraction of its estimate.
_MIN_PREDICTOR_FRACTION = 0.05
_POLE_LINKS = ("inverse", "1/mu^2")

# The number of nodes is a quadratic in the predictor's standard deviation.
_MIN_NODE_COUNT = 6
_NODES_PER_SD = 5
_NODES_PER_VARIANCE = 4
_MAX_NODE_COUNT = 100
_RELATIVE_SD_FACTOR = 10  # converts sd / |eta| to the sd under a log link that needs as many nodes


class InflationProbability(NamedTuple):
    """The probability of an extra zero, and the covariance of its error with that of the mean's predictor."""

    value: Float[np.ndarray, "models rows"]
    covariance: Float[np.ndarray, "models rows"]


@cache
def get_normal_quadrature(node_count: int) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
    """Return `node_count` Gauss-Hermite nodes and their weights for the standard normal distribution."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()


@np.errstate(all="ignore")
def compute_observation_moments(
    problem: Problem,
    eta: Float[np.ndarray, "models rows"],
    eta_variance: Float[np.ndarray, "models rows"],
    inflation: InflationProbability | None,
    parameters: Sequence[np.ndarray],
    sizes: Float[np.ndarray, " rows"],
) -> tuple[Float[np.ndarray, "models rows"], Float[np.ndarray, "models rows"]]:
    """Return the mean and variance of the average of `sizes` observations whose predictor is N(eta, eta_variance).

    They are E[E(y | η)] and Var[E(y | η)] + E[Var(y | η)], by quadrature over η. `parameters` holds the auxiliary
    parameters or, without any, the dispersion. The error of `inflation` is linearised on the probability scale,
    because a normal logit would make extra zeros common wherever their probability is estimated near 0.
    """
    link = problem.link
    family = problem.family
    if family.capabilities.is_least_squares:
        return eta, eta_variance + parameters[0] / sizes

    eta_sd = np.sqrt(eta_variance.clip(0))
    if inflation is None:
        zero_probability = np.zeros(1)
        zero_probability_slope = np.zeros(1)
    else:
        zero_probability = inflation.value
        zero_probability_slope = np.where(eta_sd > 0, inflation.covariance / eta_sd, 0)  # per sd of the predictor

    min_mean, max_mean = family.mean_bounds
    # Moments about the plug-in mean do not cancel.
    plug_in_mean = (1 - zero_probability) * link.inverse(eta).clip(min_mean, max_mean)
    first_moment = np.zeros(eta.shape)
    second_moment = np.zeros(eta.shape)
    nodes, weights = get_normal_quadrature(_choose_node_count(problem, eta, eta_sd))
    for node, weight in zip(nodes, weights):
        node_eta = eta + node * eta_sd
        if link.name in _POLE_LINKS:
            node_eta = eta * np.maximum(node_eta / eta, _MIN_PREDICTOR_FRACTION)
        node_mean = link.inverse(node_eta).clip(min_mean, max_mean)
        node_zero_probability = (zero_probability + node * zero_probability_slope).clip(0, 1)
        node_variance = family.compute_response_variance(node_mean, node_zero_probability, parameters, sizes)
        deviation = (1 - node_zero_probability) * node_mean - plug_in_mean
        first_moment += weight * deviation
        second_moment += weight * (deviation**2 + node_variance)
    return plug_in_mean + first_moment, second_moment - first_moment**2


def _choose_node_count(
    problem: Problem, eta: Float[np.ndarray, "models rows"], eta_sd: Float[np.ndarray, "models rows"]
) -> int:
    """Return enough nodes for the third moment of a lognormal mean whose predictor has the largest `eta_sd`."""
    equivalent_sd = eta_sd if problem.link.saturates else _RELATIVE_SD_FACTOR * eta_sd / np.abs(eta)
    max_sd = equivalent_sd.max(initial=0, where=np.isfinite(equivalent_sd))
    node_count = _MIN_NODE_COUNT + _NODES_PER_SD * max_sd + _NODES_PER_VARIANCE * max_sd**2
    return int(min(node_count, _MAX_NODE_COUNT))
