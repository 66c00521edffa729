"""Predict held-out rows from fits to their training rows, and compute the losses of those predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import to_mask
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.predictors import (
    ReplicatePredictors,
    compute_deviance,
    compute_known_effects,
    compute_mean,
)
from jaxsel.fitting.replicates.rows import RowIndices
from jaxsel.runtime.backend import call_in_float64
from jaxsel.search.cross_validation.folds import Loss
from jaxsel.search.cross_validation.leave_one_out import iterate_deleted_residuals
from jaxsel.solvers.fits import ColumnIndices, FitBatch, Status, split_into_batches

_PREDICTION_BATCH_ENTRIES = 2**17  # models times rows, so that a batch stays in the cache
_MIN_PREDICTION_BATCH_SIZE = 8  # models
_CLASS_THRESHOLD = 0.5


class HeldOutPredictions(NamedTuple):
    """The linear predictors of some `models` of a batch at `rows` that they were not fitted to."""

    models: Int[np.ndarray, " models"] | slice
    rows: Int[np.ndarray, " rows"]
    eta: Float[np.ndarray, "predictors models rows"]
    dispersion: Float[np.ndarray, "models ..."]


def select_fits(fits: FitBatch, indices: Int[np.ndarray, " selected"]) -> FitBatch:
    """Return the models at `indices` of `fits`."""
    return FitBatch(
        model_indices=fits.model_indices[indices],
        loglik=fits.loglik[indices],
        df=fits.df[indices],
        rank=fits.rank[indices],
        status=fits.status[indices],
        deviance=fits.deviance[indices],
        estimates=fits.estimates.select(indices),
    )


def predict_by_leverage(problem: Problem, fits: FitBatch, rows: RowIndices) -> Iterator[HeldOutPredictions]:
    """Yield the leave-one-out predictions of the linear models `fits` at `rows` of `problem`, without refitting."""
    for block in iterate_deleted_residuals(problem, fits, rows):
        block_rows = rows[block.rows]
        yield HeldOutPredictions(
            models=block.models,
            rows=block_rows,
            eta=(problem.outcome.y[block_rows] - block.values)[None],
            dispersion=fits.dispersion[block.models],
        )


def predict_by_refitting(
    problem: Problem, training: Problem, columns: ColumnIndices, rows: RowIndices, compiled: bool
) -> Iterator[HeldOutPredictions]:
    """Fit the models with `columns` to `training`, and yield their predictions at `rows` of `problem`."""
    is_present = to_mask(columns, problem.column_count)
    is_usable = np.r_[training.scaling.is_usable, False][columns]  # False for an empty slot
    usable_first = np.argsort(~is_usable, axis=1, kind="stable")
    training_columns = np.take_along_axis(np.where(is_usable, columns, -1), usable_first, 1)
    batch_size = max(_PREDICTION_BATCH_ENTRIES // len(rows), _MIN_PREDICTION_BATCH_SIZE)
    for fitted_problem, fits in _fit_training_rows(training, training_columns, compiled):
        model_count = len(fits.model_indices)
        for indices in split_into_batches(np.arange(model_count), batch_size):
            batch = fits if len(indices) == model_count else select_fits(fits, indices)
            yield predict_rows(problem, fitted_problem, batch, is_present[batch.model_indices], rows)


def _fit_training_rows(training: Problem, columns: ColumnIndices, compiled: bool) -> Iterator[tuple[Problem, FitBatch]]:
    """Yield fits with their problem. Only predictions are compared, so quadrature replaces just the failed fits."""
    for fits in training.fit_columns(columns, compiled):
        has_failed = fits.status == Status.FAILED
        if not (has_failed.any() and training.allows_quadrature_fallback):
            yield training, fits
            continue
        if not has_failed.all():
            yield training, select_fits(fits, np.flatnonzero(~has_failed))
        fallback = training.with_quadrature()
        failed_indices = fits.model_indices[has_failed]
        for refits in fallback.fit_columns(columns[failed_indices]):
            yield fallback, refits._replace(model_indices=failed_indices[refits.model_indices])


def predict_rows(
    problem: Problem,
    training: Problem,
    fits: FitBatch,
    is_present: Bool[np.ndarray, "models columns"],
    rows: RowIndices,
) -> HeldOutPredictions:
    """Predict `rows` of `problem` from `fits` to `training`. `is_present` marks each model's columns in `problem`."""
    design = problem.design
    predictors = ReplicatePredictors(
        scaling=training.scaling,
        estimates=fits.estimates,
        is_unseen=is_present & ~training.scaling.is_usable,
        has_diverged=fits.status == Status.SEPARATION,
    )
    eta = predictors.evaluate(design.x[rows], design.offset[rows])
    eta[0] += compute_known_effects(training, fits.estimates, design.random, rows)
    eta[:, fits.status >= Status.TOO_FEW_ROWS] = np.nan
    return HeldOutPredictions(models=fits.model_indices, rows=rows, eta=eta, dispersion=fits.dispersion)


def compute_losses(problem: Problem, loss: Loss, predictions: HeldOutPredictions) -> Float[np.ndarray, "models rows"]:
    """Return the `loss` of each of `predictions` of the response of `problem`. It is NaN where the prediction is."""
    if loss == "deviance":
        return compute_deviance(problem, predictions.rows, predictions.eta, predictions.dispersion)
    y = problem.outcome.y[predictions.rows]
    mean = compute_mean(problem, predictions.eta)
    if loss == "squared":
        return (y - mean) ** 2
    if loss == "absolute":
        return np.abs(y - mean)
    if callable(loss):
        losses = np.array([_call_user_loss(loss, y, model_mean) for model_mean in mean])
    else:  # the share of misclassified trials; a tie is not an error, as in the example of boot::cv.glm
        losses = y * (mean < _CLASS_THRESHOLD) + (1 - y) * (mean > _CLASS_THRESHOLD)
    return np.where(np.isfinite(mean), losses, np.nan)


def _call_user_loss(
    loss: Callable[..., Any], y: Float[np.ndarray, " rows"], predicted: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    losses = np.asarray(call_in_float64(loss, y.copy(), predicted.copy()), float)
    if losses.shape != y.shape:
        raise JaxselError(
            f"`loss(y, predicted)` must return one value for each row: shape {y.shape}, not {losses.shape}. "
            "Return the rows' losses without averaging them, as in `(y - predicted) ** 2`."
        )
    return losses
