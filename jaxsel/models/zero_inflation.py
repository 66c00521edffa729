"""Zero inflation: a count is 0 with a probability whose logit is a second predictor, and otherwise from its family."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.design.design import Design
from jaxsel.models.links import LINKS, Link
from jaxsel.models.protocol import BoundModel, Capabilities, ModelClass, ModelDescription
from jaxsel.models.sampling import sample_from_distribution
from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import create_variables, get_value, where
from jaxsel.runtime.special import softplus
from jaxsel.solvers.likelihood import AuxiliarySpec, LossProperties, Outcome, PredictorSpec

_MIN_INITIAL_PROBABILITY = 0.03

INFLATION = PredictorSpec(
    name="zi",
    description="zero inflation",
    scale="inflation",
    link=LINKS["logit"],
    max_start=3.5,
    alternative_starts=((-0.5, 0.2), (-5.0, 3.0)),  # a group of zeros is due to inflation, or to its own low effect
)
_compute_probability = INFLATION.link.inverse


@dataclass(frozen=True)
class ZeroInflated(BoundModel):
    """The mixture of an extra zero and a draw from `conditional`. All of a binomial row's trials fail together."""

    conditional: BoundModel

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.conditional.name

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self.conditional.link

    @property
    def mean_bounds(self) -> tuple[float, float]:  # type: ignore[override]
        return self.conditional.mean_bounds

    @property
    def auxiliary(self) -> tuple[AuxiliarySpec, ...]:  # type: ignore[override]
        return self.conditional.auxiliary

    @property
    def model_class(self) -> ModelClass:
        return self.conditional.model_class

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]:
        return (*self.conditional.predictors, INFLATION)

    @property
    def capabilities(self) -> Capabilities:
        return self.conditional.capabilities

    @cached_property
    def loss_properties(self) -> LossProperties:
        return self.conditional.loss_properties._replace(is_canonical=False, uses_observed_information=True)

    def read_response(self, design: Design) -> Outcome:
        return self.conditional.read_response(design)

    def get_frequencies(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return self.conditional.get_frequencies(outcome)

    def get_observation_sizes(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return self.conditional.get_observation_sizes(outcome)

    def compute_row_loss(
        self, y: Array, trials: Array, predictors: Sequence[Any], auxiliary: Sequence[Any], zero_threshold: Array = 0
    ) -> Any:
        """The family's loss at a zero is minus its log-probability. Both losses are for one of a row's trials."""
        eta, logit = predictors
        family_loss = self.conditional.compute_row_loss(y, trials, [eta], auxiliary)
        is_zero = y <= zero_threshold
        log_odds = logit + family_loss * trials  # that a zero is an extra one
        is_likely_extra = is_zero & (get_value(log_odds) > 0)
        mixture_loss = softplus(logit) - softplus(where(is_likely_extra, -log_odds, log_odds)) * is_zero
        return mixture_loss * (1 / trials) + where(is_likely_extra, logit * (-1 / trials), family_loss)

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        return self.conditional.compute_response_loss(y, auxiliary)

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        return self.conditional.compute_loglik(loss, outcome)

    def compute_information(self, trials: Array, predictors: Sequence[Array], auxiliary: Sequence[Any]) -> list[Array]:
        """This is the information if extra zeros were marked, less the part that is missing because they are not."""
        eta, logit = predictors
        (family_information,) = self.conditional.compute_information(trials, [eta], auxiliary)
        at_zero = self.conditional.compute_row_loss(
            np.zeros(1), trials, create_variables([eta], max_order=1), auxiliary
        )
        probability = _compute_probability(logit)
        missing = probability * _compute_probability(-logit - at_zero.value * trials)
        on_mean = (1 - probability) * family_information - missing * trials * at_zero.derivative(0) ** 2
        on_logit = (probability * (1 - probability) - missing) / trials
        return [on_mean, on_logit]

    def compute_constant_predictors(self, outcome: Outcome) -> list[float]:
        """Half of the zeros start as extra ones."""
        probability = max((outcome.y == 0).mean() / 2, _MIN_INITIAL_PROBABILITY)
        return [*self.conditional.compute_constant_predictors(outcome), np.log(probability / (1 - probability))]

    def get_start_shrinkage(self) -> float:
        return self.conditional.get_start_shrinkage()

    def estimate_loss_rounding(self, outcome: Outcome) -> float:
        return self.conditional.estimate_loss_rounding(outcome)

    def compute_components(self, predictors: Sequence[Any]) -> tuple[Any, Any]:
        eta, logit = predictors
        return self.link.inverse(eta), _compute_probability(logit)

    def compute_mean(self, predictors: Sequence[Any]) -> Any:
        mean, zero_probability = self.compute_components(predictors)
        return mean * (1 - zero_probability)

    def compute_response_variance(
        self, mean: np.ndarray, zero_probability: Any, parameters: Sequence[Any], size: Any
    ) -> np.ndarray:
        family_variance = self.conditional.compute_response_variance(mean, 0, parameters, size)
        return (1 - zero_probability) * (family_variance + zero_probability * mean**2)

    def create_response_distribution(
        self, mean: np.ndarray, zero_probability: Any, parameters: Sequence[Any], size: Any
    ) -> Any:
        counts = self.conditional.create_response_distribution(mean, 0, parameters, size)
        return _InflatedDistribution(counts=counts, zero_probability=zero_probability)

    def sample_response(
        self, rng: np.random.Generator, predictors: Sequence[np.ndarray], parameters: Sequence[Any], template: Outcome
    ) -> Outcome:
        return sample_from_distribution(self, rng, predictors, parameters, template)

    def get_deviance_key(self) -> Hashable:
        return self.conditional.get_deviance_key()

    def contains_family(self, other: BoundModel) -> bool:
        return self.conditional.contains_family(other)

    def describe(self) -> ModelDescription:
        description = self.conditional.describe()
        # A quasi-likelihood family cannot be inflated, but its criterion still applies.
        remedy = description.overdispersion_remedy.replace(f"family='quasi{self.name}'", "criterion='QAICc'")
        return ModelDescription(
            distribution=f"zero-inflated {description.distribution}",
            overdispersion_remedy=remedy,
            binary_note="With one trial a row, only the shape of the link tells an extra zero from a failure.",
        )


class _InflatedDistribution(NamedTuple):
    counts: Any
    zero_probability: np.ndarray

    def pmf(self, y: Any) -> np.ndarray:
        return self.zero_probability * (y == 0) + (1 - self.zero_probability) * self.counts.pmf(y)

    def cdf(self, y: Any) -> np.ndarray:
        return self.zero_probability * (y >= 0) + (1 - self.zero_probability) * self.counts.cdf(y)

    def rvs(self, size: Any = None, *, random_state: np.random.Generator) -> np.ndarray:
        counts = self.counts.rvs(size=size, random_state=random_state)
        return counts * (random_state.random(counts.shape) >= self.zero_probability)
