"""The Tweedie distribution with a power p between 1 and 2: the sum of a Poisson number of gamma variables.

With mean mu and dispersion phi, the number has the mean mu^(2 - p) / (phi (2 - p)), and each variable has the shape
(2 - p) / (p - 1).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxsel.design.design import Design
from jaxsel.models import tweedie_series
from jaxsel.models.family import POSITIVE_HALF_LINE, Family
from jaxsel.models.protocol import Capabilities
from jaxsel.models.responses import read_nonnegative_response
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate, exp, log, sin, where
from jaxsel.solvers.likelihood import AuxiliarySpec, LossProperties, Outcome, QuadratureRule

# Towards a power of 1 the density becomes a row of spikes, and for rounded data the likelihood has no bound.
MIN_POWER = 1.01
MAX_POWER = 2 - 1e-6
_POWER_BOUNDARY_TOLERANCE = 1e-4
_POWER_FREQUENCY = 0.15  # so low that no single step can pass over the maximum to the spikes
_MAX_INITIAL_SQUARED_CV = 2
_MAX_EVENT_COUNT = 1e12


def _compute_power(working: Any, *_: Any) -> Any:
    """The sine folds the real line onto the range, so that a maximum at either end is an interior one."""
    return sin(working * _POWER_FREQUENCY) * ((MAX_POWER - MIN_POWER) / 2) + (MAX_POWER + MIN_POWER) / 2


def _is_power_on_boundary(power: np.ndarray) -> np.ndarray:
    return (power < MIN_POWER + _POWER_BOUNDARY_TOLERANCE) | (power > MAX_POWER - _POWER_BOUNDARY_TOLERANCE)


# The working dispersion is the log of the squared coefficient of variation, which has no units.
_DISPERSION = AuxiliarySpec(
    name="dispersion",
    to_natural=lambda working, mean, power: exp(working + (2 - power) * log(mean)),
    compute_start=lambda y, mean: np.log(min(y.var() / mean**2, _MAX_INITIAL_SQUARED_CV)),
)
_POWER = AuxiliarySpec(
    name="power",
    to_natural=_compute_power,
    compute_start=lambda y, mean: 1.0,
    is_on_boundary=_is_power_on_boundary,
    default=1.5,
    reported_range=(MIN_POWER, MAX_POWER),
)


class Tweedie(Family):
    name = "tweedie"
    link_names = ("log", "identity", "sqrt", "inverse")
    convex_link_names = ("log",)
    mean_bounds = POSITIVE_HALF_LINE
    auxiliary = (_DISPERSION, _POWER)

    def declare_capabilities(self) -> Capabilities:
        return super().declare_capabilities()._replace(has_zeros=True)

    def declare_loss_properties(self) -> LossProperties:
        properties = super().declare_loss_properties()
        return properties._replace(is_zero_at_response=True, has_log_scale=True, has_costly_response_loss=True)

    def read_response(self, design: Design) -> Outcome:
        return read_nonnegative_response(design)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        dispersion, power = auxiliary
        log_mean = self.link.log_mean(eta)
        above_one = power - 1
        below_two = 2 - power
        of_mean = exp(below_two * log_mean) * (1 / (below_two * dispersion))
        cross_term = exp(-above_one * log_mean) * y * (1 / (above_one * dispersion))
        of_response = exp(below_two * log(where(y > 0, y, 1.0))) * (y > 0)
        return of_mean + cross_term - of_response / (below_two * above_one * dispersion)

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        return tweedie_series.compute_saturated_loss(y, *auxiliary)

    def list_response_rules(self, y: np.ndarray, frequency: np.ndarray) -> Iterable[QuadratureRule]:
        return tweedie_series.list_rules(y, frequency)

    def count_failing_rules(self, auxiliary: Sequence[Any]) -> Any:
        return tweedie_series.count_failing_rules(power=auxiliary[1])

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        dispersion, power = auxiliary
        log_mean = self.link.log_mean
        return differentiate(log_mean, eta) ** 2 * exp((2 - power) * log_mean(eta)) / dispersion

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        dispersion, power = parameters
        return dispersion * mean**power

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        _, power = parameters
        scale = self.compute_variance(mean, *parameters) / size / mean * (power - 1)
        shape = (2 - power) / (power - 1)
        event_count = np.minimum(mean / (scale * shape), _MAX_EVENT_COUNT)
        return tweedie_series.CompoundPoissonGamma(event_count=event_count, shape=shape, scale=scale)


MODEL_CLASSES = (Tweedie,)
