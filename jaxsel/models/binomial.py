"""The binomial distribution, for a proportion of successes in trials, and its quasi-likelihood."""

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
from jaxsel.models.family import UNIT_INTERVAL
from jaxsel.models.protocol import Capabilities, ModelDescription
from jaxsel.models.responses import read_binomial_counts, read_proportions
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate
from jaxsel.solvers.likelihood import Outcome


class Binomial(ExponentialFamily):
    name = "binomial"
    link_names = ("logit", "probit", "cloglog", "log", "identity")
    convex_link_names = link_names
    canonical_link_name = "logit"
    is_discrete = True
    allows_zero_inflation = True
    mean_bounds = UNIT_INTERVAL

    def declare_capabilities(self) -> Capabilities:
        capabilities = super().declare_capabilities()
        return capabilities._replace(has_trials=True, losses=(*capabilities.losses, "misclassification"))

    def read_response(self, design: Design) -> Outcome:
        return read_binomial_counts(design)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        link = self.link
        saturated = x_log_x(y) + x_log_x(1 - y)
        if link.log_likelihood:
            return saturated - link.log_likelihood(y, eta)
        assert link.log_complement
        return saturated - y * link.log_mean(eta) - (1 - y) * link.log_complement(eta)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        y, weights, trials, _ = outcome
        counts = trials * np.array([np.ones_like(y), y, 1 - y])
        of_trials, of_successes, of_failures = compute_log_factorial_remainder(counts)
        return (weights / trials) @ (of_trials - of_successes - of_failures) - loss

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        assert self.link.log_complement
        return -self.differentiate_log_mean(eta) * differentiate(self.link.log_complement, eta)

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (dispersion,) = parameters
        return dispersion * mean * (1 - mean)

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        return stats.binom(size.round().astype(int), mean)

    def get_deviance_key(self) -> Hashable:
        return "successes"

    def describe(self) -> ModelDescription:
        return ModelDescription(distribution=self.name, overdispersion_remedy="family='quasibinomial'")


class QuasiBinomial(QuasiLikelihoodMixin, Binomial):
    name = "quasibinomial"

    def read_response(self, design: Design) -> Outcome:
        return read_proportions(design)


MODEL_CLASSES = (Binomial, QuasiBinomial)
