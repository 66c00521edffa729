"""The negative binomial distribution, with the variance `mean + mean² / theta`.

The likelihood takes `alpha = 1 / theta`, so that the Poisson limit is the ordinary point `alpha = 0`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsel.models.exponential import x_log_x
from jaxsel.models.poisson import CountFamily, Poisson
from jaxsel.models.protocol import BoundModel
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import exp, log
from jaxsel.runtime.special import log1p_ratio, stirling_error
from jaxsel.solvers.likelihood import AuxiliarySpec

_MIN_EXCESS_VARIANCE = 1e-9  # relative to the mean; SciPy needs a finite theta

# The working value is log(1 + alpha * mean), in which the loss is nearly quadratic whatever the size of the counts.
_THETA = AuxiliarySpec(
    name="theta",
    to_natural=lambda working, mean: (exp(working) - 1) / mean,
    compute_start=lambda y, mean: np.log(max(y.var() / mean, 1)) / 2,
    to_reported=np.reciprocal,
    lower_bound=0,
)


class NegativeBinomial(CountFamily):
    name = "negative_binomial"
    convex_link_names = ("log",)
    auxiliary = (_THETA,)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        (alpha,) = auxiliary
        excess = self.link.inverse(eta) - y
        return x_log_x(y) - y * self.link.log_mean(eta) + excess * log1p_ratio(excess * (alpha / (alpha * y + 1)))

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        (alpha,) = auxiliary
        return 0.5 * log(alpha * y + 1) - stirling_error(alpha / (alpha * y + 1)) + stirling_error(alpha)

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        (alpha,) = auxiliary
        return self.differentiate_log_mean(eta) ** 2 / (1 / self.link.inverse(eta) + alpha)

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        (alpha,) = parameters
        return mean + alpha * mean**2

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        from scipy import stats

        excess_variance = self.compute_variance(mean, *parameters) / size - mean
        theta = mean**2 / np.maximum(excess_variance, _MIN_EXCESS_VARIANCE * mean)
        return stats.nbinom(theta, theta / (theta + mean))

    def contains_family(self, other: BoundModel) -> bool:
        return other.model_class in (NegativeBinomial, Poisson)


MODEL_CLASSES = (NegativeBinomial,)
