"""The unpenalised loss of a global model, on several training sets at once."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.fitting.problem import Problem
from jaxsel.models.protocol import BoundModel
from jaxsel.runtime.jets import create_variables

Coefficients = Float[np.ndarray, "sets columns"]
CoefficientPath = Float[np.ndarray, "strengths sets columns"]

_MAX_GRAM_COLUMNS = 500
_BISECTION_COUNT = 40


class LossEvaluation(NamedTuple):
    """The loss of each training set. `row_curvature` is None if the Hessian is a Gram matrix."""

    loss: Float[np.ndarray, " sets"]
    gradient: Float[np.ndarray, "sets columns"]
    row_curvature: Float[np.ndarray, "sets rows"] | None


class TrainingLoss:
    """The weighted mean half deviance, as a function of the coefficients of the usable standardised columns.

    Training set 0 has all rows. Set k has the rows that fold k - 1 does not hold out.

    Attributes:
        auxiliary: The family's auxiliary parameters, which are held constant.
        columns: The design's columns that the coefficients belong to.
        total_weights: The sum of the prior weights in each training set.
        row_weights: The prior weights in each training set, scaled to a sum of 1.
    """

    def __init__(
        self,
        problem: Problem,
        is_held_out: Bool[np.ndarray, "folds rows"],
        auxiliary: list[np.ndarray],
        is_fixed_term: Bool[np.ndarray, " terms"],
    ) -> None:
        design = problem.design
        scaling = problem.scaling
        self.problem = problem
        self.auxiliary = auxiliary
        self.is_held_out = is_held_out

        self.columns = np.flatnonzero(scaling.is_usable[: design.coding.global_column_count])
        self.term_of_column = design.coding.term_of_column[self.columns]
        self.is_penalised = ~np.r_[is_fixed_term, True][self.term_of_column]  # the intercept's term is -1

        self.x = scaling.standardize(design.x)[:, self.columns]
        self.y = problem.outcome.y
        self.offset = design.offset + scaling.response_shift
        self.weights = problem.outcome.weights

        training_weights = self.weights * np.vstack([np.ones(len(self.y), bool), ~is_held_out])
        self.total_weights = training_weights.sum(1)
        self.row_weights = training_weights / self.total_weights[:, None]

    @property
    def set_count(self) -> int:
        return len(self.row_weights)

    @property
    def intercept_count(self) -> int:
        """The index of the first slope: 1 with an intercept, and 0 without."""
        return int(self.problem.design.coding.has_intercept)

    @property
    def uses_grams(self) -> bool:
        """Whether the loss is quadratic, and has few enough columns to be evaluated from `grams`."""
        return self.problem.is_linear and self.x.shape[1] <= _MAX_GRAM_COLUMNS

    @cached_property
    def grams(self) -> Float[np.ndarray, "sets augmented augmented"]:
        """Each training set's weighted mean products of a linear model's columns and, last, its response."""
        augmented = np.c_[self.x, self.y - self.offset] * np.sqrt(self.weights)[:, None]
        size = augmented.shape[1]
        held_out_grams = [_compute_gram(augmented[is_in_fold]) for is_in_fold in self.is_held_out]
        excluded_grams = np.array([np.zeros((size, size)), *held_out_grams])
        return (_compute_gram(augmented) - excluded_grams) / self.total_weights[:, None, None]

    @cached_property
    def saturated_loss(self) -> Float[np.ndarray, " rows"]:
        """Each row's least loss. It is 0 if the family's loss is a half deviance, and not a log-likelihood."""
        family = self.problem.family
        if family.loss_properties.is_zero_at_response:
            return np.zeros(len(self.y))
        return _minimize_row_losses(family, self.y, self.auxiliary)

    def repeat_full_data(self, set_count: int) -> "TrainingLoss":
        """Return the loss of `set_count` training sets that each have all rows, to fit that many strengths at once."""
        repeated = copy.copy(self)
        repeated.row_weights = self.row_weights[np.zeros(set_count, int)]
        if self.uses_grams:
            repeated.grams = np.broadcast_to(self.grams[0], (set_count, *self.grams.shape[1:]))
        return repeated

    def compute_column_scales(self, is_centred: bool) -> Float[np.ndarray, "sets columns"]:
        """Return each column's standard deviation in each set or, unless `is_centred`, its root mean square."""
        mean_square = self.row_weights @ self.x**2
        if is_centred:
            mean_square -= (self.row_weights @ self.x) ** 2
        return np.sqrt(mean_square.clip(0))

    @np.errstate(all="ignore")
    def evaluate(self, coef: Coefficients) -> LossEvaluation:
        """Return each training set's loss and derivatives, at its row of `coef`."""
        return self._evaluate_grams(coef) if self.uses_grams else self._evaluate_rows(coef)

    def _evaluate_grams(self, coef: Coefficients) -> LossEvaluation:
        """Return v'Gv / 2 and its gradient, where v = (`coef`, -1) and G is the Gram matrix."""
        vectors = np.c_[coef, -np.ones(len(coef))]
        products = (self.grams @ vectors[:, :, None])[:, :, 0]
        return LossEvaluation(loss=(vectors * products).sum(1) / 2, gradient=products[:, :-1], row_curvature=None)

    def _evaluate_rows(self, coef: Coefficients) -> LossEvaluation:
        """Return the loss at `coef` as a sum over rows. Where it may not be convex, the curvature is Fisher's."""
        family = self.problem.family
        (eta,) = create_variables([coef @ self.x.T + self.offset], 2)
        row_loss = family.compute_row_loss(self.y, 1.0, [eta], self.auxiliary)
        if family.loss_properties.is_convex_in_mean and family.loss_properties.is_zero_at_response:
            unit_curvature = row_loss.derivative(0, 0)
        else:
            (unit_curvature,) = family.compute_information(self.problem.outcome.trials, [eta.value], self.auxiliary)
        derivatives = [row_loss.value - self.saturated_loss, row_loss.derivative(0), unit_curvature]
        weighted = [self.row_weights * derivative for derivative in derivatives]
        if not np.isfinite(sum(derivative.sum() for derivative in weighted)):  # a held-out row may have no valid mean
            weighted = [np.where(self.row_weights > 0, derivative, 0) for derivative in weighted]
        half_deviance, row_gradient, row_curvature = weighted
        return LossEvaluation(loss=half_deviance.sum(1), gradient=row_gradient @ self.x, row_curvature=row_curvature)

    def compute_hessian(
        self, evaluation: LossEvaluation, indices: Int[np.ndarray, " size"]
    ) -> Float[np.ndarray, "sets size size"]:
        """Return each training set's Hessian at `evaluation`, in the coefficients with these `indices`."""
        if evaluation.row_curvature is None:
            return self.grams[:, indices][:, :, indices]
        x = self.x[:, indices]
        return np.array(
            [_compute_gram(x * np.sqrt(curvature.clip(0))[:, None]) for curvature in evaluation.row_curvature]
        )

    @np.errstate(all="ignore")
    def compute_deviance(
        self, coef: Float[np.ndarray, "strengths columns"], is_included: Bool[np.ndarray, " rows"]
    ) -> Float[np.ndarray, " strengths"]:
        """Return the deviance of the rows `is_included` at each row of `coef`. An invalid mean makes it infinite."""
        rows = is_included & (self.weights > 0)
        eta = coef @ self.x[rows].T + self.offset[rows]
        row_loss = self.problem.family.compute_row_loss(self.y[rows], 1.0, [eta], self.auxiliary)
        half_deviance = (row_loss - self.saturated_loss[rows]) @ self.weights[rows]
        return 2 * np.nan_to_num(half_deviance, nan=np.inf, posinf=np.inf)


def _compute_gram(x: Float[np.ndarray, "rows size"]) -> Float[np.ndarray, "size size"]:
    return x.T @ x


@np.errstate(all="ignore")
def _minimize_row_losses(
    family: BoundModel, y: Float[np.ndarray, " rows"], auxiliary: list[np.ndarray]
) -> Float[np.ndarray, " rows"]:
    """Return the minimum over the mean of the loss of each response in `y`, by bisection on its derivative's sign."""
    lower = np.zeros(len(y))
    upper = np.ones(len(y))
    min_loss = np.full(len(y), np.inf)
    for _ in range(_BISECTION_COUNT):
        midpoint = (lower + upper) / 2
        predictor = family.link.apply(_map_to_mean_range(midpoint, family.mean_bounds, y))
        row_loss = family.compute_row_loss(y, 1.0, create_variables([predictor], 1), auxiliary)
        _, link_slope = family.link.compute_mean_and_slope(predictor)
        is_above_minimum = row_loss.derivative(0) * link_slope > 0
        lower = np.where(is_above_minimum, lower, midpoint)
        upper = np.where(is_above_minimum, midpoint, upper)
        min_loss = np.fmin(min_loss, row_loss.value)
    return min_loss


def _map_to_mean_range(
    fraction: Float[np.ndarray, " rows"], mean_bounds: tuple, y: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Map `fraction` monotonically from (0, 1) onto `mean_bounds`. An unbounded range takes its scale from `y`."""
    lower, upper = mean_bounds
    scale = np.abs(y).mean()
    if np.isfinite(lower) and np.isfinite(upper):
        return lower + (upper - lower) * fraction
    if np.isfinite(lower):
        return lower + scale * fraction / (1 - fraction)
    if np.isfinite(upper):
        return upper - scale * (1 - fraction) / fraction
    return y + scale * np.tan(np.pi * (fraction - 0.5))
