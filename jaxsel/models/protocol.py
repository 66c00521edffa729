"""The model-class protocol.

A `ModelClass` reads what the user asked for. The `BoundModel` that it returns holds the mathematics of one analysis.
Searches, resampling and results ask a bound model for its `capabilities`, and never for its name or type.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float

from jaxsel.design.design import Design
from jaxsel.models.links import Link
from jaxsel.runtime.backend import Array
from jaxsel.solvers.likelihood import AuxiliarySpec, LossProperties, Outcome, PredictorSpec, QuadratureRule


class Capabilities(NamedTuple):
    """What a model's response is like, and so which analyses it supports.

    Attributes:
        is_discrete: Whether the likelihood is a probability of whole numbers, and not a density.
        has_zeros: Whether the response is exactly 0 with positive probability.
        has_trials: Whether the response is a proportion of successes in trials.
        has_distribution: Whether responses can be drawn. A quasi-likelihood has only a variance function.
        has_normal_errors: Whether the response is its mean plus normal noise of estimated variance.
        is_least_squares: Whether that mean is also linear in the coefficients.
        has_frequency_weights: Whether a weight repeats its row. Otherwise it divides the row's variance.
        has_shared_dispersion: Whether all models of an analysis use the global model's Pearson dispersion.
        allows_overdispersion: Whether QAIC, QAICc and a given `dispersion` apply.
        losses: The named cross-validation losses, with the default first.
    """

    is_discrete: bool
    has_zeros: bool
    has_trials: bool
    has_distribution: bool
    has_normal_errors: bool
    is_least_squares: bool
    has_frequency_weights: bool
    has_shared_dispersion: bool
    allows_overdispersion: bool
    losses: tuple[str, ...]


class ModelDescription(NamedTuple):
    """Phrases for printouts and reports.

    Attributes:
        distribution: Such as "zero-inflated negative_binomial".
        overdispersion_remedy: The arguments to suggest for overdispersed data, or "" if the model allows for them.
        binary_note: What to say if every row is a single trial, or "".
    """

    distribution: str
    overdispersion_remedy: str = ""
    binary_note: str = ""


class Distribution(Protocol):
    """The part of a frozen SciPy distribution that jaxsel uses. One with zeros also has `pmf`."""

    def cdf(self, y: Any) -> np.ndarray: ...

    def rvs(self, size: Any = None, *, random_state: np.random.Generator) -> np.ndarray: ...


@runtime_checkable
class ModelClass(Protocol):
    """What `family=` accepts, by itself or by its name. A subclass of `Family` is one."""

    @property
    def name(self) -> str: ...

    def bind(self, link: str | None, predictor_names: Sequence[str] = ("mean",)) -> "BoundModel":
        """Return the model with this `link`, or the default, and these predictors. Raise if it cannot have them."""


class BoundModel(ABC):
    """An immutable, hashable and picklable model. It implements the solvers' `RowModel`, which documents its losses.

    A model never sees terms, candidate masks, batches, devices or column scaling.
    """

    name: str  # of its model class
    link: Link  # of the mean
    mean_bounds: tuple[float, float]
    auxiliary: tuple[AuxiliarySpec, ...] = ()

    @property
    @abstractmethod
    def model_class(self) -> ModelClass:
        """The class that binds this model, given its link's name and its predictors' names."""

    @property
    @abstractmethod
    def predictors(self) -> tuple[PredictorSpec, ...]: ...

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @property
    @abstractmethod
    def loss_properties(self) -> LossProperties: ...

    # The response.

    @abstractmethod
    def read_response(self, design: Design) -> Outcome:
        """Validate and encode the response of `design`."""

    @abstractmethod
    def get_frequencies(self, outcome: Outcome) -> Float[np.ndarray, " rows"]: ...

    @abstractmethod
    def get_observation_sizes(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        """Return the number of observations of which each row's response is the average."""

    # Fitting.

    @abstractmethod
    def compute_row_loss(
        self, y: Array, trials: Array, predictors: Sequence[Any], auxiliary: Sequence[Any], zero_threshold: Array = 0
    ) -> Any: ...

    @abstractmethod
    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any: ...

    def list_response_rules(self, y: np.ndarray, frequency: np.ndarray) -> Iterable[QuadratureRule]:
        return []

    def count_failing_rules(self, auxiliary: Sequence[Any]) -> Any:
        return 0

    @abstractmethod
    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray: ...

    @abstractmethod
    def compute_information(
        self, trials: Array, predictors: Sequence[Array], auxiliary: Sequence[Any]
    ) -> list[Array]: ...

    @abstractmethod
    def compute_constant_predictors(self, outcome: Outcome) -> list[float]: ...

    @abstractmethod
    def get_start_shrinkage(self) -> float: ...

    @abstractmethod
    def estimate_loss_rounding(self, outcome: Outcome) -> float: ...

    def with_explicit_dispersion(self) -> "BoundModel":
        return self

    # Prediction and simulation. `parameters` holds the auxiliary parameters or, without any, the dispersion.

    def compute_components(self, predictors: Sequence[Any]) -> tuple[Any, Any]:
        """Return the mean without any extra zeros, and the probability of an extra zero."""
        mean = self.link.inverse(predictors[0])
        return mean, np.zeros_like(mean)

    def compute_mean(self, predictors: Sequence[Any]) -> Any:
        """Return the mean of the response. `predictors` may be jets."""
        return self.link.inverse(predictors[0])

    @abstractmethod
    def compute_response_variance(
        self, mean: np.ndarray, zero_probability: Any, parameters: Sequence[Any], size: Any
    ) -> np.ndarray:
        """Return the variance of the average of `size` observations with these components."""

    @abstractmethod
    def create_response_distribution(
        self, mean: np.ndarray, zero_probability: Any, parameters: Sequence[Any], size: Any
    ) -> Any:
        """Return the `Distribution` of that average or, for a discrete model, of the count."""

    @abstractmethod
    def sample_response(
        self, rng: np.random.Generator, predictors: Sequence[np.ndarray], parameters: Sequence[Any], template: Outcome
    ) -> Outcome:
        """Draw a response for each entry of `predictors`, with the weights and trials of `template`."""

    # Comparison and description.

    @abstractmethod
    def get_deviance_key(self) -> Hashable:
        """Return a key that is equal for models whose held-out deviances are on one scale."""

    @abstractmethod
    def contains_family(self, other: "BoundModel") -> bool:
        """Return whether the family of `other` is this one's, or a limit of it."""

    @abstractmethod
    def describe(self) -> ModelDescription: ...
