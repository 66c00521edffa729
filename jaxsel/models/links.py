"""Link functions, with the functions of the linear predictor `eta` that the likelihoods need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsel.runtime.jets import create_variables, exp, get_value, log, reciprocal, sqrt, where
from jaxsel.runtime.special import log_normal_cdf, log_one_minus_exp, normal_cdf, softplus

ElementwiseFunction = Callable[[Any], Any]

_MAX_ABS_LOG_HAZARD = 80.0  # exp(±80) is finite and positive even in float32
_MIN_EXACT_LOG_HAZARD = -30  # below this, log(1 - exp(-exp(eta))) equals eta to rounding error


@dataclass(frozen=True, eq=False)
class Link:
    """A link function. Each link has one instance, in `LINKS`. Functions of `eta` take an array or a jet.

    Attributes:
        name: The name in R.
        apply: Maps a NumPy array of means to `eta`.
        inverse: Maps `eta` to the mean.
        log_mean: Maps `eta` to log(mean). It is NaN outside the link's domain.
        log_complement: Maps `eta` to log(1 - mean), if the link can model a probability.
        saturates: Whether the mean approaches a finite limit as `eta` diverges.
        log_likelihood: Maps (y, eta) to y log(mean) + (1 - y) log(1 - mean), if that has a cheaper form.
        latent_variance: The variance of the distribution whose cdf is `inverse`, if there is one.
    """

    name: str
    apply: ElementwiseFunction
    inverse: ElementwiseFunction
    log_mean: ElementwiseFunction
    log_complement: ElementwiseFunction | None = None
    saturates: bool = False
    log_likelihood: Callable[[Any, Any], Any] | None = None
    latent_variance: float | None = None

    @property
    def is_identity(self) -> bool:
        return self.name == "identity"

    @property
    def inverse_range(self) -> tuple[float, float]:
        """The bounds of the values of `inverse`."""
        if self.latent_variance is not None:  # `inverse` is a cdf
            return 0.0, 1.0
        if self.name in ("identity", "inverse"):
            return -np.inf, np.inf
        return 0.0, np.inf

    def compute_mean_and_slope(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the mean at `eta`, and its derivative with respect to `eta`, which is a scalar if constant."""
        (eta_jet,) = create_variables([eta], max_order=1)
        mean = self.inverse(eta_jet)
        return mean.value, mean.derivative(0)

    def __reduce__(self) -> tuple:
        """Pickle the link by name, because it holds lambdas and is compared by identity."""
        return _get_link, (self.name,)


def _get_link(name: str) -> Link:
    return LINKS[name]


def _compute_normal_quantile(probability: Any) -> Any:
    from scipy.special import ndtri

    return ndtri(probability)


def _compute_hazard(eta: Any) -> Any:
    """Return exp(eta), with `eta` clipped so that the result is finite and positive in any precision."""
    value = get_value(eta)
    clipped_below = where(value < -_MAX_ABS_LOG_HAZARD, -_MAX_ABS_LOG_HAZARD, eta)
    return exp(where(value > _MAX_ABS_LOG_HAZARD, _MAX_ABS_LOG_HAZARD, clipped_below))


def _compute_cloglog_log_mean(eta: Any) -> Any:
    """Return log(1 - exp(-exp(eta)))."""
    return where(get_value(eta) < _MIN_EXACT_LOG_HAZARD, eta, log_one_minus_exp(-_compute_hazard(eta)))


_ALL_LINKS = [
    Link(
        name="identity",
        apply=lambda mean: mean,
        inverse=lambda eta: eta,
        log_mean=log,
        log_complement=lambda eta: log(1 - eta),
    ),
    Link(
        name="log",
        apply=np.log,
        inverse=exp,
        log_mean=lambda eta: eta,
        log_complement=log_one_minus_exp,
        saturates=True,
    ),
    Link(
        name="inverse",
        apply=np.reciprocal,
        inverse=reciprocal,
        log_mean=lambda eta: -log(eta),
    ),
    Link(
        name="sqrt",
        apply=np.sqrt,
        inverse=lambda eta: eta * eta,
        log_mean=lambda eta: 2 * log(eta),
    ),
    Link(
        name="1/mu^2",
        apply=lambda mean: mean**-2.0,
        inverse=lambda eta: reciprocal(sqrt(eta)),
        log_mean=lambda eta: -0.5 * log(eta),
    ),
    Link(
        name="logit",
        apply=lambda mean: np.log(mean) - np.log1p(-mean),
        inverse=lambda eta: exp(-softplus(-eta)),
        log_mean=lambda eta: -softplus(-eta),
        log_complement=lambda eta: -softplus(eta),
        saturates=True,
        log_likelihood=lambda y, eta: y * eta - softplus(eta),
        latent_variance=np.pi**2 / 3,
    ),
    Link(
        name="probit",
        apply=_compute_normal_quantile,
        inverse=normal_cdf,
        log_mean=log_normal_cdf,
        log_complement=lambda eta: log_normal_cdf(-eta),
        saturates=True,
        latent_variance=1.0,
    ),
    Link(
        name="cloglog",
        apply=lambda mean: np.log(-np.log1p(-mean)),
        inverse=lambda eta: exp(_compute_cloglog_log_mean(eta)),
        log_mean=_compute_cloglog_log_mean,
        log_complement=lambda eta: -_compute_hazard(eta),
        saturates=True,
        latent_variance=np.pi**2 / 6,
    ),
]
LINKS = {link.name: link for link in _ALL_LINKS}
