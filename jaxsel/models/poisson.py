"""The Poisson distribution, for counts, and its quasi-likelihood."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxsel.design.design import Design
from jaxsel.models.exponential import (
    ExponentialFamily,
    QuasiLikelihoodMixin,
    compute_log_factorial_remainder,
    x_log_x,
)
from jaxsel.models.family import POSITIVE_HALF_LINE
from jaxsel.models.protocol import ModelDescription
from jaxsel.models.responses import read_counts, read_quasi_counts
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate
from jaxsel.solvers.likelihood import Outcome


class CountFamily(ExponentialFamily):
    """A distribution of counts whose loss is measured from that of the saturated Poisson model."""

    link_names = ("log", "identity", "sqrt")
    is_discrete = True
    allows_zero_inflation = True
    mean_bounds = POSITIVE_HALF_LINE

    def read_response(self, design: Design) -> Outcome:
        return read_counts(design)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        return -outcome.weights @ compute_log_factorial_remainder(outcome.y) - loss

    def get_deviance_key(self) -> Hashable:
        return "counts"


class Poisson(CountFamily):
    name = "poisson"
    convex_link_names = CountFamily.link_names
    canonical_link_name = "log"

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        return x_log_x(y) - y - y * self.link.log_mean(eta) + self.link.inverse(eta)

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        return self.differentiate_log_mean(eta) * differentiate(self.link.inverse, eta)

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (dispersion,) = parameters
        return dispersion * mean

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        return stats.poisson(mean)

    def describe(self) -> ModelDescription:
        remedy = "family='quasipoisson' or family='negative_binomial'"
        return ModelDescription(distribution=self.name, overdispersion_remedy=remedy)


class QuasiPoisson(QuasiLikelihoodMixin, Poisson):
    name = "quasipoisson"

    def read_response(self, design: Design) -> Outcome:
        return read_quasi_counts(design)


MODEL_CLASSES = (Poisson, QuasiPoisson)
