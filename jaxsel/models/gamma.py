"""The gamma distribution, whose variance is proportional to its squared mean."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.design.design import Design
from jaxsel.models.exponential import DispersionFamily
from jaxsel.models.family import POSITIVE_HALF_LINE
from jaxsel.models.responses import read_positive_response
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import log
from jaxsel.runtime.special import stirling_error
from jaxsel.solvers.likelihood import Outcome


class Gamma(DispersionFamily):
    name = "gamma"
    link_names = ("inverse", "log", "identity", "sqrt")
    convex_link_names = ("inverse", "log")
    mean_bounds = POSITIVE_HALF_LINE

    def read_response(self, design: Design) -> Outcome:
        return read_positive_response(design)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        return y / self.link.inverse(eta) + self.link.log_mean(eta) - (1 + log(y))

    def compute_saturated_loss(self, y: Any, dispersion: Any) -> Any:
        return 0.5 * log(dispersion * (2 * np.pi)) + stirling_error(dispersion) + log(y)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        """As in R, the dispersion is the mean deviance, and weights are frequencies."""
        total_weight = outcome.weights.sum()
        dispersion = 2 * loss / total_weight
        unit_loss = np.log(2 * np.pi * dispersion) / 2 + stirling_error(dispersion) + 0.5
        return -total_weight * unit_loss - outcome.weights @ np.log(outcome.y)

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        return self.differentiate_log_mean(eta) ** 2

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (dispersion,) = parameters
        return dispersion * mean**2

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        variance = self.compute_variance(mean, *parameters) / size
        return stats.gamma(mean**2 / variance, scale=variance / mean)


MODEL_CLASSES = (Gamma,)
