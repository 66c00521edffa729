"""The beta distribution, by its mean and its precision, which is the sum of its two shape parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsel.design.design import Design
from jaxsel.models.family import UNIT_INTERVAL, Family
from jaxsel.models.responses import read_open_proportions
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate, exp, get_value, log, where
from jaxsel.runtime.special import log_gamma
from jaxsel.solvers.likelihood import AuxiliarySpec, LossProperties, Outcome

_MIN_INITIAL_PRECISION = 0.1


def _estimate_log_precision(y: np.ndarray, mean: float) -> float:
    return np.log(max(mean * (1 - mean) / y.var() - 1, _MIN_INITIAL_PRECISION))


class Beta(Family):
    name = "beta"
    link_names = ("logit", "probit", "cloglog", "log", "identity")
    convex_link_names = ("logit", "probit", "cloglog")
    mean_bounds = UNIT_INTERVAL
    auxiliary = (AuxiliarySpec(name="precision", compute_start=_estimate_log_precision),)

    def declare_loss_properties(self) -> LossProperties:
        return super().declare_loss_properties()._replace(has_log_scale=True)

    def read_response(self, design: Design) -> Outcome:
        return read_open_proportions(design)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        (precision,) = auxiliary
        mean = self.link.inverse(eta)
        a = mean * precision
        b = (1 - mean) * precision
        outside_range = where((get_value(a) > 0) & (get_value(b) > 0), 0 * y, np.nan)
        return log_gamma(a) + log_gamma(b) - a * log(y) - b * log(1 - y) - log_gamma(precision) + outside_range

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        return log(y - y * y) + 0 * auxiliary[0]

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        """Each shape parameter a adds `(d log a / d eta)²` times `a² trigamma(a) = 1 + a² trigamma(a + 1)`."""
        assert self.link.log_complement
        (precision,) = auxiliary
        information = 0
        for log_share in (self.link.log_mean, self.link.log_complement):
            shape = precision * exp(log_share(eta))
            trigamma = differentiate(log_gamma, shape + 1, order=2)
            information += differentiate(log_share, eta) ** 2 * (1 + shape**2 * trigamma)
        return information

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (precision,) = parameters
        return mean * (1 - mean) / (1 + precision)

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        precision = (1 + parameters[0]) * size - 1
        return stats.beta(mean * precision, (1 - mean) * precision)


MODEL_CLASSES = (Beta,)
