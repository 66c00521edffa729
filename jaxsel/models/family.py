"""Base classes for a response distribution with one linear predictor, for its mean."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from jaxsel.design.design import Design
from jaxsel.errors import JaxselError
from jaxsel.models.links import LINKS, Link
from jaxsel.models.names import resolve_link_name
from jaxsel.models.protocol import BoundModel, Capabilities, ModelClass, ModelDescription
from jaxsel.models.responses import read_real_response
from jaxsel.models.sampling import sample_from_distribution
from jaxsel.models.zero_inflation import ZeroInflated
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import differentiate
from jaxsel.solvers.likelihood import LossProperties, Outcome, PredictorSpec

REAL_LINE = (-np.inf, np.inf)
POSITIVE_HALF_LINE = (0, np.inf)
UNIT_INTERVAL = (0, 1)

_DISCRETE_START_SHRINKAGE = 0.1
_LOSS_ROUNDING = 1e-12  # for each unit of weight
MIN_OBSERVATION_SIZE = 1e-100  # of a row with weight 0, so that its variance is defined


@dataclass(frozen=True)
class Family(BoundModel):
    """A distribution whose subclass is a `ModelClass`, and whose instance, with a link, is a `BoundModel`.

    A subclass sets `name`, `link_names` and any other class attribute that differs. It defines `compute_loss`,
    `compute_variance` and `create_distribution`. The defaults are safe for any smooth likelihood.
    """

    link: Link

    link_names: ClassVar[tuple[str, ...]]  # with the default first
    convex_link_names: ClassVar[tuple[str, ...]] = ()  # those under which the loss is convex in the predictor
    is_discrete: ClassVar[bool] = False
    allows_zero_inflation: ClassVar[bool] = False
    mean_bounds = REAL_LINE

    @classmethod
    def bind(cls, link: str | None, predictor_names: Sequence[str] = ("mean",)) -> BoundModel:
        link = resolve_link_name(cls.link_names[0] if link is None else link, LINKS)
        if link not in cls.link_names:
            links = ", ".join(cls.link_names)
            raise JaxselError(f"The {link} link is not supported for the {cls.name} family. Its links: {links}.")
        family = cls(LINKS[link])
        if len(predictor_names) == 1:
            return family
        if not cls.allows_zero_inflation:
            raise JaxselError(
                f"Zero inflation is for the families poisson, negative_binomial, binomial; not for {cls.name}. "
                "For a continuous response with zeros, use family='tweedie'."
            )
        return ZeroInflated(family)

    @abstractmethod
    def compute_loss(self, y: Any, eta: Any, *auxiliary: Any) -> Any:
        """Return minus the log-density of `y` at the predictor `eta`, using the functions of `jaxsel.runtime.jets`.

        Terms without `eta` may be left to `compute_response_loss` and `compute_loglik`, which run less often.
        """

    @abstractmethod
    def compute_variance(self, mean: Any, *parameters: Any) -> Any:
        """Return one observation's variance. `parameters` are the auxiliary ones or, without any, the dispersion."""

    @abstractmethod
    def create_distribution(self, mean: np.ndarray, size: Any, *parameters: Any) -> Any:
        """Return the `Distribution` of the average of `size` observations or, if discrete, of their count."""

    def compute_mean_information(self, eta: Array, *auxiliary: Any) -> Array:
        """Return Fisher's information on `eta`. The default, slope² / variance, is exact in an exponential family."""
        slope = differentiate(self.link.inverse, eta)
        return slope / self.compute_variance(self.link.inverse(eta), *(auxiliary or [1.0])) * slope

    @property
    def model_class(self) -> ModelClass:
        return type(self)  # type: ignore[return-value]

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]:
        return (PredictorSpec(name="mean", description="the mean", scale="conditional", link=self.link),)

    @cached_property
    def capabilities(self) -> Capabilities:
        return self.declare_capabilities()

    def declare_capabilities(self) -> Capabilities:
        return Capabilities(
            is_discrete=self.is_discrete,
            has_zeros=self.is_discrete,
            has_trials=False,
            has_distribution=True,
            has_normal_errors=False,
            is_least_squares=False,
            has_frequency_weights=True,
            has_shared_dispersion=False,
            allows_overdispersion=self.is_discrete and not self.auxiliary,
            losses=("deviance", "squared", "absolute"),
        )

    @cached_property
    def loss_properties(self) -> LossProperties:
        return self.declare_loss_properties()

    def declare_loss_properties(self) -> LossProperties:
        return LossProperties(
            is_convex_in_mean=self.link.name in self.convex_link_names,
            is_location=self.link.name == "identity" and self.mean_bounds == REAL_LINE,
        )

    def read_response(self, design: Design) -> Outcome:
        return read_real_response(design)

    def get_frequencies(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return outcome.weights if self.capabilities.has_frequency_weights else 1.0 * (outcome.weights > 0)

    def get_observation_sizes(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return outcome.trials.clip(MIN_OBSERVATION_SIZE)

    def compute_row_loss(
        self, y: Array, trials: Array, predictors: Sequence[Any], auxiliary: Sequence[Any], zero_threshold: Array = 0
    ) -> Any:
        return self.compute_loss(y, predictors[0], *auxiliary)

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        return 0 * y + sum(0 * parameter for parameter in auxiliary)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        return -loss

    def compute_information(self, trials: Array, predictors: Sequence[Array], auxiliary: Sequence[Any]) -> list[Array]:
        return [self.compute_mean_information(predictors[0], *auxiliary)]

    @np.errstate(all="ignore")
    def compute_constant_predictors(self, outcome: Outcome) -> list[float]:
        means = np.array([np.average(outcome.y, weights=outcome.weights), np.abs(outcome.y).mean()])
        predictors = self.link.apply(means)
        return [predictors[np.isfinite(predictors)][0]]

    def get_start_shrinkage(self) -> float:
        return _DISCRETE_START_SHRINKAGE if self.is_discrete else 0

    def estimate_loss_rounding(self, outcome: Outcome) -> float:
        return _LOSS_ROUNDING * float(outcome.weights.sum())

    def compute_response_variance(
        self, mean: np.ndarray, zero_probability: Any, parameters: Sequence[Any], size: Any
    ) -> np.ndarray:
        return self.compute_variance(mean, *parameters) / size

    def create_response_distribution(
        self, mean: np.ndarray, zero_probability: Any, parameters: Sequence[Any], size: Any
    ) -> Any:
        return self.create_distribution(mean, size, *parameters)

    def sample_response(
        self, rng: np.random.Generator, predictors: Sequence[np.ndarray], parameters: Sequence[Any], template: Outcome
    ) -> Outcome:
        return sample_from_distribution(self, rng, predictors, parameters, template)

    def get_deviance_key(self) -> Hashable:
        return self.name

    def contains_family(self, other: BoundModel) -> bool:
        return other.model_class == self.model_class

    def describe(self) -> ModelDescription:
        return ModelDescription(distribution=self.name)
