"""Predict from models that were fitted to a fold or a replicate, and evaluate those predictions.

An `eta` holds all the linear predictors along its first axis, in the order of `family.predictors`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.random import RandomBlock
from jaxsel.fitting.averaging.estimates import MAX_UNDETERMINED_SHARE
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.divergence import SATURATED_PREDICTOR, Divergence
from jaxsel.models.protocol import BoundModel
from jaxsel.solvers.fits import ParameterEstimates
from jaxsel.solvers.scaling import Scaling

_MAX_RESPONSE_LOSS_ENTRIES = 2**13  # models times rows; a loss that is a series takes this memory for each term


def scatter_coefficients(estimates: ParameterEstimates, column_count: int) -> Float[np.ndarray, "models columns"]:
    """Return the coefficients of `estimates` in all `column_count` columns, with 0 for an absent column."""
    coef = np.zeros((len(estimates.coef), column_count + 1))  # the extra column receives the empty slots
    np.put_along_axis(coef, estimates.columns, estimates.coef, 1)
    return coef[:, :-1]


def compute_linear_predictor(
    scaling: Scaling,
    coef: Float[np.ndarray, "*models columns"],
    x: Float[np.ndarray, "rows columns"],
    offset: Float[np.ndarray, " rows"],
) -> Float[np.ndarray, "predictors *models rows"]:
    """Return `eta` at the rows `x`, with `offset` in the mean's. `coef` and `x` are both standardised, or both not."""
    eta = np.array(scaling.compute_predictors(coef, x))
    eta[0] += offset
    return eta


def split_dispersion(family: BoundModel, dispersion: Any) -> list[Float[np.ndarray, "models 1"]]:
    """Return each auxiliary parameter of `family` or, without any, the dispersion.

    `dispersion` is one model's or several models', as `ParameterEstimates` holds it.
    """
    parameter_count = len(family.auxiliary) or 1
    return list(np.asarray(dispersion, float).reshape(-1, parameter_count, 1).swapaxes(0, 1))


class ReplicatePredictors(NamedTuple):
    """The linear predictors of models that were fitted to a fold or a replicate.

    Attributes:
        scaling: That of the fitted rows.
        estimates: The models' coefficients and null spaces.
        is_unseen: Marks each model's columns that did not vary in the fitted rows, such as an absent level's.
        has_diverged: Marks the separated models, which predict their limits.
    """

    scaling: Scaling
    estimates: ParameterEstimates
    is_unseen: Bool[np.ndarray, "models columns"]
    has_diverged: Bool[np.ndarray, " models"]

    def evaluate(
        self, x: Float[np.ndarray, "rows columns"], offset: Float[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "predictors models rows"]:
        """Return `eta` at the design rows `x` with `offset`, or NaN where the fitted rows do not determine it."""
        standardized = self.scaling.standardize(x)
        coef = scatter_coefficients(self.estimates, x.shape[1])
        eta = compute_linear_predictor(self.scaling, coef, standardized, self.scaling.response_shift + offset)
        null_projector = self.estimates.null_projector
        if null_projector is None and not self.is_unseen.any():
            return eta

        undetermined_squared_norm = self.is_unseen @ (standardized.T**2)
        if null_projector is not None:
            # Only the mean's columns count. A secondary predictor that has vanished predicts its limit.
            mean_rows = standardized * self.scaling.is_mean_column
            for index in np.flatnonzero(null_projector.any((1, 2)) & ~self.has_diverged):
                slots = mean_rows[:, self.estimates.columns[index]]
                undetermined_squared_norm[index] += (slots @ null_projector[index] * slots).sum(1)
        is_determined = undetermined_squared_norm <= MAX_UNDETERMINED_SHARE * (standardized**2).sum(1)
        return np.where(is_determined, eta, np.nan)

    def compute_limits(
        self,
        x: Float[np.ndarray, "rows columns"],
        offset: Float[np.ndarray, " rows"],
        divergences: dict[int, Divergence],
        scale: str,
    ) -> Float[np.ndarray, "*predictors models rows"]:
        """Return `evaluate(x, offset)`, taken to its limits for the models that have `divergences`.

        With `scale="link"` the result is the mean's predictor alone, and may be infinite. With `"response"` it is an
        argument for `compute_mean`, and holds `SATURATED_PREDICTOR` in place of infinity.
        """
        eta = self.evaluate(x, offset)
        is_link_scale = scale == "link"
        standardized = self.scaling.standardize(x) if divergences else x
        for index, divergence in divergences.items():
            model_rows = standardized * np.isin(np.arange(x.shape[1]), self.estimates.columns[index])
            eta[0, index] = self._compute_mean_limit(index, divergence, model_rows, eta[0, index], is_link_scale)
            for predictor_index in range(1, len(eta)):
                signs = divergence.get_signs(model_rows * (self.scaling.predictor_of_column == predictor_index))
                is_infinite = np.abs(signs) == 1
                eta[predictor_index, index, is_infinite] = signs[is_infinite] * SATURATED_PREDICTOR
        return eta[0] if is_link_scale else eta

    def _compute_mean_limit(
        self,
        index: int,
        divergence: Divergence,
        model_rows: Float[np.ndarray, "rows columns"],
        predictor: Float[np.ndarray, " rows"],
        is_link_scale: bool,
    ) -> Float[np.ndarray, " rows"]:
        """Return the limit along `divergence` of the mean's `predictor` of the model at `index`."""
        mean_rows = model_rows * self.scaling.is_mean_column
        signs = divergence.get_signs(mean_rows)
        is_determined = ~np.isnan(predictor) & ~np.isnan(signs)
        if is_link_scale:
            assert self.estimates.null_projector is not None
            columns = self.estimates.columns[index]
            slots = mean_rows[:, columns] * (columns >= 0)
            undetermined_squared_norm = (slots @ self.estimates.null_projector[index] * slots).sum(1)
            is_finite = undetermined_squared_norm <= MAX_UNDETERMINED_SHARE * (model_rows**2).sum(1)
            is_determined &= is_finite | (signs != 0)
        limit = np.copysign(np.inf if is_link_scale else SATURATED_PREDICTOR, signs)
        return np.where(is_determined, np.where(signs != 0, limit, predictor), np.nan)


def compute_known_effects(
    training: Problem, estimates: ParameterEstimates, blocks: Sequence[RandomBlock], rows: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "models rows"] | float:
    """Return the random effects at `rows` of `blocks`, from `estimates`. A group that `training` lacks has 0."""
    terms = []
    for training_block, block in zip(training.design.random, blocks):
        training_code_of_group = training_block.groups.get_indexer(block.groups)
        terms.append((training_code_of_group[block.fitted.codes[rows]], block.fitted.z[rows]))
    if not any((codes >= 0).any() for codes, _ in terms):
        return 0.0
    return training.structure.evaluate_effects(estimates, terms)[0]


@np.errstate(all="ignore")
def compute_mean(problem: Problem, eta: Float[np.ndarray, " predictors *shape"]) -> Float[np.ndarray, " *shape"]:
    """Return the mean of the response of `problem` at `eta`."""
    return problem.family.compute_mean(list(eta))


def compute_variance(problem: Problem, mean: Float[np.ndarray, " rows"], dispersion: Any) -> np.ndarray:
    """Return the variance of one observation with `mean`, under one model's `dispersion` and without extra zeros."""
    return problem.family.compute_response_variance(mean, 0, list(np.ravel(dispersion)), 1)


@np.errstate(all="ignore")
def compute_deviance(
    problem: Problem,
    rows: Int[np.ndarray, " rows"],
    eta: Float[np.ndarray, "predictors models rows"],
    dispersion: Float[np.ndarray, "models ..."],
) -> Float[np.ndarray, "models rows"]:
    """Return twice the loss of each model at `rows` of `problem`, from its `eta` and `dispersion`.

    Auxiliary parameters differ between models, so the part of the loss that depends only on them is included.
    """
    family = problem.family
    y = problem.outcome.y[rows]
    auxiliary = split_dispersion(family, dispersion) if family.auxiliary else []
    loss = family.compute_row_loss(y, problem.outcome.trials[rows], list(eta), auxiliary)
    if family.auxiliary:
        part_count = math.ceil(len(y) * eta.shape[1] / _MAX_RESPONSE_LOSS_ENTRIES)
        response_losses = [family.compute_response_loss(part, auxiliary) for part in np.array_split(y, part_count)]
        loss = loss + np.hstack(response_losses)
    return 2 * loss
