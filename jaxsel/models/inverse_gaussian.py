"""The inverse Gaussian distribution, whose variance is proportional to its cubed mean."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.design.design import Design
from jaxsel.models.exponential import DispersionFamily
from jaxsel.models.family import POSITIVE_HALF_LINE
from jaxsel.models.responses import read_positive_response
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import get_value, log, where
from jaxsel.solvers.likelihood import Outcome


class InverseGaussian(DispersionFamily):
    name = "inverse_gaussian"
    link_names = ("1/mu^2", "inverse", "log", "identity", "sqrt")
    convex_link_names = ("1/mu^2", "inverse")
    mean_bounds = POSITIVE_HALF_LINE

    def read_response(self, design: Design) -> Outcome:
        return read_positive_response(design)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        mean = self.link.inverse(eta)
        relative_residual = y / mean - 1
        return relative_residual * relative_residual * (0.5 / y) + where(get_value(mean) > 0, 0 * y, np.nan)

    def compute_saturated_loss(self, y: Any, dispersion: Any) -> Any:
        return 0.5 * log(dispersion * (2 * np.pi)) + 1.5 * log(y)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        total_weight = outcome.weights.sum()
        of_dispersion = total_weight * (np.log(4 * np.pi * loss / total_weight) + 1)
        return -(of_dispersion + 3 * outcome.weights @ np.log(outcome.y)) / 2

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        return self.differentiate_log_mean(eta) ** 2 / self.link.inverse(eta)

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (dispersion,) = parameters
        return dispersion * mean**3

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        variance = self.compute_variance(mean, *parameters) / size
        return stats.invgauss(variance / mean**2, scale=mean**3 / variance)


MODEL_CLASSES = (InverseGaussian,)
