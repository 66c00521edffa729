"""What the Newton and Laplace solvers need of a likelihood that is a sum over rows. Model classes implement it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array
from jaxsel.runtime.jets import exp

_TEMPERING_STEPS = 11
_OBSERVED_INFORMATION_COST = 8  # of one row, relative to a row of a Poisson model

QuadratureRule = tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]  # response values and their weights


class Outcome(NamedTuple):
    """The response as a likelihood takes it. A binomial `y` is a proportion, and its `weights` include its `trials`."""

    y: Float[np.ndarray, "*replicates rows"]
    weights: Float[np.ndarray, " rows"]
    trials: Float[np.ndarray, " rows"]
    note: str = ""  # for printouts, such as the success level

    def select(self, rows: np.ndarray) -> "Outcome":
        return Outcome(y=self.y[rows], weights=self.weights[rows], trials=self.trials[rows], note=self.note)


class LinkFunction(Protocol):
    @property
    def apply(self) -> Callable[[Any], Any]:
        """The function from a mean to its linear predictor."""

    @property
    def saturates(self) -> bool:
        """Whether the mean approaches a finite limit as the predictor diverges."""


class PredictorSpec(NamedTuple):
    """One linear predictor. The first is the mean's, and only it has an offset and random effects.

    Attributes:
        name: Labels its selectable terms and its coefficients, as in `zi(x)` and `zi_x`.
        description: What messages call it.
        scale: The prediction scale that shows it through its `link`.
        link: From that scale to the predictor.
        max_start: The largest absolute value at which to start it. Further out, the loss is too flat to leave.
        alternative_starts: Pairs of a constant predictor and a random-effect variance that a mixed model also tries.
    """

    name: str
    description: str
    scale: str
    link: Any
    max_start: float = np.inf
    alternative_starts: tuple[tuple[float, float], ...] = ()


def _exponentiate(working: Any, *_: Any) -> Any:
    return exp(working)


class AuxiliarySpec(NamedTuple):
    """A parameter that every candidate estimates beside its coefficients, such as a dispersion.

    It has three scales. Solvers move on the working scale, the likelihood takes the natural scale, and users see the
    reported scale. By default the working value is the logarithm of the other two, and starts at 0.

    Attributes:
        name: Its name in `Model.criteria` and in `simulate(parameters=...)`.
        to_natural: From the working value, the response's mean and the natural values of the later parameters.
        compute_start: Returns a working value from the response and its mean.
        to_reported: From the natural value. It must be its own inverse.
        lower_bound: On the working scale, for a boundary that a fit can attain.
        is_on_boundary: Of natural values.
        default: The reported value in a simulation that gives none.
        reported_range: The reported values that a user may give.
    """

    name: str
    to_natural: Callable[..., Any] = _exponentiate
    compute_start: Callable[[np.ndarray, float], float] = lambda y, mean: 0.0
    to_reported: Callable[[np.ndarray], np.ndarray] = np.positive
    lower_bound: float = -np.inf
    is_on_boundary: Callable[[np.ndarray], np.ndarray] = lambda natural: natural == 0
    default: float = 1.0
    reported_range: tuple[float, float] = (1e-100, 1e100)


class LossProperties(NamedTuple):
    """The facts about a row's loss by which solvers choose their methods.

    Attributes:
        is_convex_in_mean: Whether the loss is convex in the mean's predictor, apart from any other predictor.
        is_canonical: Whether the observed information equals the expected information.
        is_location: Whether the mean's predictor has the response's units, and may take any real value.
        uses_observed_information: Whether standard errors come from the observed Hessian of all parameters.
        is_zero_at_response: Whether the loss is linear in the response, and 0 where the mean equals it.
        reports_deviance: Whether the deviance is twice the loss. Otherwise it is -2 loglik.
        profiles_dispersion: Whether each model estimates a dispersion from its residuals, after the fit.
        has_log_scale: Whether the first working auxiliary parameter is the log of a factor on the whole loss.
        has_costly_response_loss: Whether `compute_response_loss` should be summed by `list_response_rules`.
    """

    is_convex_in_mean: bool = False
    is_canonical: bool = False
    is_location: bool = False
    uses_observed_information: bool = True
    is_zero_at_response: bool = False
    reports_deviance: bool = False
    profiles_dispersion: bool = False
    has_log_scale: bool = False
    has_costly_response_loss: bool = False


class RowModel(Protocol):
    """A hashable likelihood. Its methods take NumPy arrays, JAX arrays or jets, and use elementwise operations only.

    `predictors` follow the order of the `predictors` attribute, and `auxiliary` holds natural values.
    """

    @property
    def link(self) -> LinkFunction: ...

    @property
    def mean_bounds(self) -> tuple[float, float]: ...

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]: ...

    @property
    def auxiliary(self) -> tuple[AuxiliarySpec, ...]: ...

    @property
    def loss_properties(self) -> LossProperties: ...

    def compute_row_loss(
        self, y: Array, trials: Array, predictors: Sequence[Any], auxiliary: Sequence[Any], zero_threshold: Array = 0
    ) -> Any:
        """Return minus a row's log-likelihood for a weight of 1, without `compute_response_loss` and constants.

        It is NaN where the mean is out of bounds. Responses up to `zero_threshold` count as zeros.
        """

    def compute_response_loss(self, y: Array, auxiliary: Sequence[Any]) -> Any:
        """Return the part of a row's loss that depends on the auxiliary parameters but on no predictor."""

    def get_frequencies(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        """Return how often each row's `compute_response_loss` counts."""

    def list_response_rules(self, y: np.ndarray, frequency: np.ndarray) -> Iterable[QuadratureRule]:
        """Return rules, coarsest first, whose few values give the same total `compute_response_loss` as all of `y`."""

    def count_failing_rules(self, auxiliary: Sequence[Any]) -> Any:
        """Return how many of those rules are too coarse at `auxiliary`. Where any is, maxima may be many."""

    def compute_loglik(self, loss: np.ndarray, outcome: Outcome) -> np.ndarray:
        """Return the log-likelihood, with all its constants, from the minimized total `loss`."""

    def compute_information(self, trials: Array, predictors: Sequence[Array], auxiliary: Sequence[Any]) -> list[Array]:
        """Return Fisher's information on each predictor, for a weight of 1."""

    def compute_constant_predictors(self, outcome: Outcome) -> list[float]:
        """Return a starting value for each predictor, at which every row's loss is finite."""

    def get_start_shrinkage(self) -> float:
        """Return the share by which to draw the response towards its mean, so that its link is finite."""

    def estimate_loss_rounding(self, outcome: Outcome) -> float:
        """Return the rounding error of the total loss."""

    def with_explicit_dispersion(self) -> "RowModel":
        """Return the model with any profiled dispersion as an auxiliary parameter, as a mixed model needs it."""


def convert_to_natural(specs: Sequence[AuxiliarySpec], working: Iterable[Any], response_mean: Array) -> list[Any]:
    """Return the natural values of the auxiliary parameters `specs`, from their `working` values."""
    natural: list[Any] = []
    for spec, value in zip(reversed(specs), reversed(list(working))):
        natural.insert(0, spec.to_natural(value, response_mean, *natural))
    return natural


def find_boundary_fits(specs: Sequence[AuxiliarySpec], natural: Sequence[np.ndarray]) -> np.ndarray:
    """Return which models have an auxiliary parameter at the end of its range."""
    return np.any([spec.is_on_boundary(value) for spec, value in zip(specs, natural)], axis=0)


@dataclass(frozen=True)
class Likelihood:
    """A model with the layout of a solver's coordinates. It is a static argument of compiled kernels.

    Attributes:
        model: The likelihood of a row.
        secondary_widths: The number of coordinates of each predictor after the mean's. They come last, in order.
    """

    model: RowModel
    secondary_widths: tuple[int, ...] = ()

    @property
    def properties(self) -> LossProperties:
        return self.model.loss_properties

    @property
    def has_secondary_predictors(self) -> bool:
        return bool(self.secondary_widths)

    @property
    def is_convex(self) -> bool:
        """Whether each row's loss is convex in all the predictors, so that a GLM's coefficients have one maximum."""
        return self.properties.is_convex_in_mean and not self.has_secondary_predictors

    @property
    def auxiliary_count(self) -> int:
        return len(self.model.auxiliary)

    @property
    def lower_bounds(self) -> Float[np.ndarray, " auxiliary"]:
        """The bounds of the working auxiliary parameters."""
        return np.array([spec.lower_bound for spec in self.model.auxiliary], float)

    @property
    def relative_cost(self) -> float:
        """The approximate work of one row, relative to a row of a Poisson model."""
        factor = _OBSERVED_INFORMATION_COST if self.properties.uses_observed_information else 1
        return (1 + self.auxiliary_count) * factor

    def get_predictor_slices(self, coordinate_count: int) -> list[slice]:
        """Return each predictor's part of `coordinate_count` coordinates."""
        widths = [coordinate_count - sum(self.secondary_widths), *self.secondary_widths]
        return [slice(sum(widths[:index]), sum(widths[: index + 1])) for index in range(len(widths))]

    def convert_to_natural(self, working: Iterable[Any], response_mean: Array) -> list[Any]:
        return convert_to_natural(self.model.auxiliary, working, response_mean)

    def count_failing_rules(self, working: Iterable[Array], response_mean: Array) -> Any:
        """Return the model's `count_failing_rules` at `working` values. It is 0 where the loss is smooth."""
        if not self.properties.has_costly_response_loss:
            return 0
        return self.model.count_failing_rules(self.convert_to_natural(working, response_mean))

    def temper_auxiliary(self, working: np.ndarray, initial: np.ndarray, response_mean: float) -> np.ndarray:
        """Return `working`, drawn towards `initial` until the loss is smooth there, as a start for other models."""
        path = initial[:, None] + (working - initial)[:, None] * np.linspace(1, 0, _TEMPERING_STEPS)
        return path[:, np.argmin(self.count_failing_rules(path, np.array(response_mean)))]
