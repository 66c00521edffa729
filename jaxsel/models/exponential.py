"""Base classes for the families of R's `glm`, whose loss is half the unit deviance.

Each writes its information in derivatives of `log(mean)`, so that no terms cancel and no power of the mean overflows at
an extreme predictor.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from jaxsel.design.design import Design
from jaxsel.errors import JaxselError
from jaxsel.models.family import MIN_OBSERVATION_SIZE, Family
from jaxsel.models.protocol import BoundModel, Capabilities, ModelClass, ModelDescription
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate, log
from jaxsel.runtime.special import stirling_error
from jaxsel.solvers.likelihood import AuxiliarySpec, LossProperties, Outcome

_DEVIANCE_ROUNDING = 2e-15  # relative to mean² / variance


def x_log_x(x: Any) -> Any:
    """Return `x log(x)`, which is 0 at 0."""
    return x * log(x + (x == 0))


def compute_log_factorial_remainder(x: np.ndarray) -> np.ndarray:
    """Return `log(x!) - (x log(x) - x)`, which has no large terms to cancel."""
    values, index = np.unique(x, return_inverse=True)
    positive = np.where(values > 0, values, 1.0)
    return np.where(values > 0, np.log(2 * np.pi * positive) / 2 + stirling_error(1 / positive), 0)[index]


class ExponentialFamily(Family):
    """A family whose `compute_loss` is half the unit deviance, and whose standard errors use Fisher's information."""

    canonical_link_name: ClassVar[str | None] = None  # only for a family with no dispersion to estimate

    def declare_loss_properties(self) -> LossProperties:
        return (
            super()
            .declare_loss_properties()
            ._replace(
                is_canonical=self.link.name == self.canonical_link_name,
                uses_observed_information=False,
                is_zero_at_response=True,
                reports_deviance=True,
            )
        )

    def differentiate_log_mean(self, eta: Array) -> Array:
        return differentiate(self.link.log_mean, eta)

    def estimate_loss_rounding(self, outcome: Outcome) -> float:
        mean = (outcome.y + np.average(outcome.y, weights=outcome.weights)) / 2
        variance = self.compute_variance(mean, 0.0 if self.auxiliary else 1.0)
        return _DEVIANCE_ROUNDING * float(outcome.weights @ (mean**2 / variance))


class QuasiLikelihoodMixin:
    """Turns a family into its quasi-likelihood, whose models share one dispersion and have no distribution."""

    allows_zero_inflation: ClassVar[bool] = False

    def declare_capabilities(self) -> Capabilities:
        capabilities = super().declare_capabilities()  # type: ignore[misc]
        return capabilities._replace(has_distribution=False, has_shared_dispersion=True)


class DispersionFamily(ExponentialFamily):
    """A continuous family whose deviance is divided by a dispersion, which a GLM estimates after its coefficients."""

    @abstractmethod
    def compute_saturated_loss(self, y: Any, dispersion: Any) -> Any:
        """Return minus the log-density of `y` at a mean of `y`."""

    def declare_loss_properties(self) -> LossProperties:
        return super().declare_loss_properties()._replace(profiles_dispersion=True)

    def get_observation_sizes(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return outcome.weights.clip(MIN_OBSERVATION_SIZE)

    def with_explicit_dispersion(self) -> BoundModel:
        return EstimatedDispersion(self.link, self)

    def compute_weight_constant(self, outcome: Outcome) -> float:
        """Return what weights that divide the variance add to the log-likelihood."""
        return 0 if self.capabilities.has_frequency_weights else np.log(outcome.weights).sum() / 2


@dataclass(frozen=True)
class _ExplicitDispersion(ExponentialFamily):
    """The likelihood of `family` as a function of its dispersion."""

    family: DispersionFamily

    @property
    def mean_bounds(self) -> tuple[float, float]:  # type: ignore[override]
        return self.family.mean_bounds

    def declare_capabilities(self) -> Capabilities:
        return self.family.capabilities

    def declare_loss_properties(self) -> LossProperties:
        return self.family.loss_properties._replace(profiles_dispersion=False)

    def read_response(self, design: Design) -> Outcome:
        return self.family.read_response(design)

    def get_observation_sizes(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return self.family.get_observation_sizes(outcome)

    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        return self.family.compute_loss(y, eta) * (1 / self.get_dispersion(auxiliary))

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        return self.family.compute_mean_information(eta) / self.get_dispersion(auxiliary)

    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        return self.family.compute_variance(mean, self.get_dispersion(parameters))

    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        return self.family.create_distribution(mean, size, self.get_dispersion(parameters))

    @abstractmethod
    def get_dispersion(self, auxiliary: Sequence[Any]) -> Any: ...


@dataclass(frozen=True)
class EstimatedDispersion(_ExplicitDispersion):
    """`family` with its dispersion as an auxiliary parameter, because a mixed model cannot profile it out."""

    auxiliary = (AuxiliarySpec("dispersion"),)

    def get_dispersion(self, auxiliary: Sequence[Any]) -> Any:
        return auxiliary[0]

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        return self.family.compute_saturated_loss(y, *auxiliary)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        return self.family.compute_weight_constant(outcome) - loss


@dataclass(frozen=True)
class _BoundKnownDispersion(_ExplicitDispersion):
    known: "KnownDispersion"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.known.name

    @property
    def model_class(self) -> ModelClass:
        return self.known

    def declare_capabilities(self) -> Capabilities:
        return self.family.capabilities._replace(has_normal_errors=False, is_least_squares=False)

    def get_dispersion(self, auxiliary: Sequence[Any]) -> Any:
        return self.known.dispersion

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        saturated = self.family.compute_saturated_loss(outcome.y, np.full(1, self.known.dispersion))
        return self.family.compute_weight_constant(outcome) - (self.get_frequencies(outcome) * saturated).sum() - loss

    def describe(self) -> ModelDescription:
        return ModelDescription(distribution=self.name)


@dataclass(frozen=True)
class KnownDispersion:
    """The model class of `family` with its dispersion held at a known value, so that its tests are z tests."""

    family: ModelClass
    dispersion: float

    @property
    def name(self) -> str:
        return f"{self.family.name} with dispersion {self.dispersion:.6g}"

    def bind(self, link: str | None, predictor_names: Sequence[str] = ("mean",)) -> BoundModel:
        family = self.family.bind(link, predictor_names)
        if not isinstance(family, DispersionFamily):
            raise JaxselError(f"The {family.name} family has no dispersion that could be held at {self.dispersion:g}.")
        return _BoundKnownDispersion(family.link, family, self)
