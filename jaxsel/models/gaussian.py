"""The normal distribution. With the identity link, its models are fitted by least squares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsel.models.exponential import DispersionFamily
from jaxsel.models.protocol import Capabilities
from jaxsel.models.sampling import compute_valid_components
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate, log
from jaxsel.solvers.likelihood import Outcome


class Gaussian(DispersionFamily):
    name = "gaussian"
    link_names = ("identity", "log", "inverse", "sqrt")
    convex_link_names = ("identity",)

    def declare_capabilities(self) -> Capabilities:
        return (
            super()
            .declare_capabilities()
            ._replace(
                has_normal_errors=True,
                is_least_squares=self.link.is_identity,
                has_frequency_weights=False,
                losses=("squared", "deviance", "absolute"),
            )
        )

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        residual = self.link.inverse(eta) - y
        return residual * residual * 0.5

    def compute_saturated_loss(self, y: Any, dispersion: Any) -> Any:
        return 0.5 * log(dispersion * (2 * np.pi))

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        row_count = len(outcome.y)
        return self.compute_weight_constant(outcome) - row_count * (np.log(4 * np.pi * loss / row_count) + 1) / 2

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        return differentiate(self.link.inverse, eta) ** 2

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (dispersion,) = parameters
        return dispersion * np.ones_like(mean)

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        return stats.norm(mean, np.sqrt(self.compute_variance(mean, *parameters) / size))

    def sample_response(
        self, rng: np.random.Generator, predictors: Sequence[np.ndarray], parameters: Sequence[Any], template: Outcome
    ) -> Outcome:
        mean, _ = compute_valid_components(self, predictors)
        weights = np.where(template.weights > 0, template.weights, 1)
        return template._replace(y=mean + rng.standard_normal(mean.shape) * np.sqrt(parameters[0] / weights))


MODEL_CLASSES = (Gaussian,)
