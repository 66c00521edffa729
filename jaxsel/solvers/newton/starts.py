"""The starting points that the damped Newton solver tries in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.optimize.newton import invert_with_pivots
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.reference import ReferenceFit, WeightedRows
from jaxsel.solvers.newton.separation import project_on_empty_slots

_STANDARD_START_COUNT = 5  # those that `StartGenerator` yields for every likelihood
_SECONDARY_PREDICTOR_START_COUNT = 4  # the first of them, which suffice if the loss is convex in the mean
_REWEIGHTED_START_COUNT = 8
_REWEIGHTING_SEED = 0
_REWEIGHTING_LOG_SD = 3
_STRONG_SHRINKAGE = 0.5
_SECONDARY_SHIFT_PER_SHRINKAGE = -3  # varies the secondary predictors between the starts too
_MAX_FINITE_LOSS = np.finfo(float).max / 2

Basis = Float[np.ndarray, "models size coordinates"]


class Start(NamedTuple):
    """Each model's starting point, and the loss above which that point is not worth following."""

    point: Float[np.ndarray, "models parameters"]
    max_loss: float = np.inf


def compute_initial_auxiliary(rows: WeightedRows, likelihood: Likelihood) -> Float[np.ndarray, " auxiliary"]:
    """Return the working auxiliary parameters that `likelihood` derives from the response of `rows` alone."""
    specs = likelihood.model.auxiliary
    return np.array([spec.compute_start(rows.outcome.y, rows.response_mean) for spec in specs], float)


def compute_constant_predictors(rows: WeightedRows, likelihood: Likelihood) -> list[Float[np.ndarray, " rows"]]:
    """Return a constant value of each predictor of `likelihood`, at which the loss of all `rows` is finite."""
    return [np.full(len(rows.x), value) for value in likelihood.model.compute_constant_predictors(rows.outcome)]


@dataclass(frozen=True)
class StartGenerator:
    """The starts in the coordinates of `reference`. There are more if the likelihood may have several maxima."""

    rows: WeightedRows
    likelihood: Likelihood
    reference: ReferenceFit
    is_multimodal: bool

    def count_required_starts(self) -> int:
        """Return the number of starts that every model tries, even after one has converged."""
        if not self.likelihood.properties.is_convex_in_mean:
            return _STANDARD_START_COUNT + (_REWEIGHTED_START_COUNT if self.is_multimodal else 0)
        if self.likelihood.has_secondary_predictors and self.is_multimodal:
            return _SECONDARY_PREDICTOR_START_COUNT
        return 0

    def generate_starts(self, basis: Basis, compute_loss: Callable[[np.ndarray], float]) -> Iterator[Start]:
        """Yield starts for the models of `basis`, the most promising first.

        `compute_loss` takes shared coordinates, and returns their loss at the reference's auxiliary parameters.
        """
        reference = self.reference
        mean_predictor, *secondary_predictors = compute_constant_predictors(self.rows, self.likelihood)
        constant_coef = reference.project_predictors(
            [mean_predictor - self.rows.offset, *map(np.zeros_like, secondary_predictors)]
        )
        # The quadratic approximation is unreliable for a model in which it does worse than a constant mean.
        max_loss = np.fmin(compute_loss(constant_coef), _MAX_FINITE_LOSS)
        yield Start(point=_append_auxiliary(reference.compute_start(basis), reference.auxiliary), max_loss=max_loss)

        auxiliary = reference.auxiliary
        if not self.likelihood.properties.reports_deviance:
            auxiliary = compute_initial_auxiliary(self.rows, self.likelihood)
        yield Start(point=_append_auxiliary(basis @ constant_coef, auxiliary))
        for coef in self._generate_regression_starts(basis):
            yield Start(point=_append_auxiliary(coef, auxiliary))

    def _generate_regression_starts(self, basis: Basis) -> Iterator[Float[np.ndarray, "models size"]]:
        """Yield the coefficients in `basis` of regressions on various working responses."""
        outcome = self.rows.outcome
        min_shrinkage = self.likelihood.model.get_start_shrinkage()
        yield self._regress_response(basis, min_shrinkage, outcome.weights)
        yield self._regress_response(basis, _STRONG_SHRINKAGE, outcome.weights)
        yield basis @ self.reference.minimum
        if self.is_multimodal and not self.likelihood.properties.is_convex_in_mean:
            # Other maxima fit other rows. A row's factor depends on the rank of its response, and not on the row order.
            _, response_rank = np.unique(outcome.y, return_inverse=True)
            rng = np.random.default_rng(_REWEIGHTING_SEED)
            for factors in rng.lognormal(0, _REWEIGHTING_LOG_SD, (_REWEIGHTED_START_COUNT, len(outcome.y))):
                yield self._regress_response(basis, min_shrinkage, outcome.weights * factors[response_rank])

    @np.errstate(all="ignore")
    def _regress_response(
        self, basis: Basis, shrinkage: float, weights: np.ndarray
    ) -> Float[np.ndarray, "models size"]:
        """Return the regression by `weights` on the link of the response, moved by `shrinkage` towards its mean.

        R's `glm` starts in the same way.
        """
        model = self.likelihood.model
        y = self.rows.outcome.y
        constant_mean_predictor, *constant_predictors = compute_constant_predictors(self.rows, self.likelihood)
        mean_predictor = model.link.apply(y + shrinkage * (self.rows.response_mean - y))
        mean_predictor = np.where(np.isfinite(mean_predictor), mean_predictor, constant_mean_predictor)
        secondary_predictors = [values + _SECONDARY_SHIFT_PER_SHRINKAGE * shrinkage for values in constant_predictors]

        reference = self.reference
        natural = self.likelihood.convert_to_natural(reference.auxiliary[:, None], reference.data.response_mean)
        predictors = [mean_predictor, *secondary_predictors]
        information = model.compute_information(self.rows.outcome.trials, predictors, natural)
        gram, moment = reference.compute_normal_equations(
            [weights * values for values in information], [mean_predictor - self.rows.offset, *secondary_predictors]
        )
        inverse, _ = invert_with_pivots(basis @ gram @ basis.mT + project_on_empty_slots(basis))
        return np.nan_to_num((inverse @ (basis @ moment)[:, :, None])[:, :, 0], posinf=0, neginf=0)


def _append_auxiliary(
    coef: Float[np.ndarray, "models size"], auxiliary: Float[np.ndarray, " auxiliary"]
) -> Float[np.ndarray, "models parameters"]:
    """Return the points that have each row of `coef`, followed by `auxiliary`."""
    return np.c_[coef, np.tile(auxiliary, (len(coef), 1))]
