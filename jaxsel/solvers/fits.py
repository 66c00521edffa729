"""The `Solver` protocol, and the records that every solver takes and returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, Int

from jaxsel.solvers.scaling import Scaling

_PREDICTION_BLOCK_ENTRIES = 2**16  # of the largest array of one block, so that it stays in cache

ColumnIndices = Int[np.ndarray, "models slots"]  # each model's design columns; an empty slot holds -1


def group_by_size(columns: ColumnIndices) -> Iterator[tuple[Int[np.ndarray, " group"], Int[np.ndarray, "group size"]]]:
    """Yield the indices and the unpadded `columns` of the models of each size. Empty slots must come last."""
    sizes = (columns >= 0).sum(1)
    for size in np.flatnonzero(np.bincount(sizes)):
        model_indices = np.flatnonzero(sizes == size)
        yield model_indices, columns[model_indices, :size]


def pad_slots(columns: ColumnIndices, slots: int) -> Int[np.ndarray, "models padded_slots"]:
    """Return `columns` with `slots` slots, or with as many as the largest model needs if that is more."""
    max_size = (columns >= 0).sum(1).max()
    padding = np.full((len(columns), max(slots - max_size, 0)), -1, columns.dtype)
    return np.hstack([columns[:, :max_size], padding])


def split_into_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Return consecutive slices of `rows`, each of length `size` except the last."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class Status(IntEnum):
    """How a fit ended. From TOO_FEW_ROWS on, a model has no criterion and no weight."""

    OK = 0
    ALIASED = 1
    BOUNDARY = 2
    SINGULAR = 3
    SEPARATION = 4
    PERFECT_FIT = 5
    TOO_FEW_ROWS = 6
    FAILED = 7

    @property
    def label(self) -> str:
        """The name in tables, such as "perfect fit"."""
        return self.name.lower().replace("_", " ")


class PredictionBlock(NamedTuple):
    """The linear predictors of some models at some rows.

    Attributes:
        value: The predictor, without any offset.
        variance: Its sampling variance.
        squared_null_norm: The squared norm of the row's projection on the model's undetermined directions. It is a
            single 0 if no model has any.
    """

    value: Float[np.ndarray, "models rows"]
    variance: Float[np.ndarray, "models rows"]
    squared_null_norm: Float[np.ndarray, "..."]


class ParameterEstimates(NamedTuple):
    """Each model's estimates, for the standardised columns.

    The coefficients' covariance is `covariance_scale * basis_transform @ cov @ basis_transform.T`.

    Attributes:
        columns: The design column of each slot.
        coef: The coefficients, which are 0 in an empty slot.
        cov: The covariance, before `covariance_scale` and `basis_transform`.
        covariance_scale: A factor on each model's covariance.
        dispersion: The dispersion, or the natural auxiliary parameters. It has a second axis if there are several.
        basis_transform: None stands for the identity. An ill-conditioned fit needs this factored form, because the
            product would lose its small eigenvalues.
        null_projector: The projector on the directions that the data do not determine, or None if there are none.
        factor_entries: The entries of a mixed model's covariance factors.
        modes: A mixed model's conditional modes, before multiplication by those factors.
    """

    columns: ColumnIndices
    coef: Float[np.ndarray, "models slots"]
    cov: Float[np.ndarray, "models slots slots"]
    covariance_scale: Float[np.ndarray, " models"]
    dispersion: Float[np.ndarray, "models ..."]
    basis_transform: Float[np.ndarray, "models slots slots"] | None = None
    null_projector: Float[np.ndarray, "models slots slots"] | None = None
    factor_entries: Float[np.ndarray, "models entries"] | None = None
    modes: Float[np.ndarray, "models effects"] | None = None

    @property
    def auxiliary_parameters(self) -> list[Float[np.ndarray, " models"]]:
        """The arguments of a variance function after the mean: each auxiliary parameter, or else the dispersion."""
        return list(np.atleast_2d(self.dispersion.T))

    def with_auxiliary_parameters(self, natural: list[np.ndarray]) -> "ParameterEstimates":
        """Return a copy whose `dispersion` holds the auxiliary parameters `natural`, if there are any."""
        if not natural:
            return self
        return self._replace(dispersion=np.transpose(natural) if len(natural) > 1 else natural[0])

    def select(self, rows: np.ndarray | slice) -> "ParameterEstimates":
        """Return the estimates of the models that `rows` indexes."""
        return ParameterEstimates._make(None if field is None else field[rows] for field in self)

    def compute_unscaled_covariance(self) -> Float[np.ndarray, "models slots slots"]:
        """Return the coefficients' covariance without `covariance_scale`."""
        if self.basis_transform is None:
            return self.cov
        return self.basis_transform @ self.cov @ self.basis_transform.mT

    def predict_blocks(self, x: Float[np.ndarray, "rows columns"]) -> Iterator[tuple[slice, slice, PredictionBlock]]:
        """Yield every model's predictions at the standardised rows `x`, as (model slice, row slice, block)."""
        slot_count = max(self.columns.shape[1], 1)
        rows_per_block = max(min(len(x), _PREDICTION_BLOCK_ENTRIES // slot_count), 1)
        models_per_block = max(_PREDICTION_BLOCK_ENTRIES // (slot_count * rows_per_block), 1)
        for first_row in range(0, len(x), rows_per_block):
            rows = slice(first_row, first_row + rows_per_block)
            transposed_x = np.ascontiguousarray(x[rows].T)
            for first_model in range(0, len(self.coef), models_per_block):
                models = slice(first_model, first_model + models_per_block)
                yield models, rows, self._predict_block(models, transposed_x[self.columns[models]])

    def _predict_block(self, models: slice, x: Float[np.ndarray, "models slots rows"]) -> PredictionBlock:
        """Return the predictions of `models`, where `x` has each one's columns."""
        transformed_x = x if self.basis_transform is None else self.basis_transform[models].mT @ x
        if self.null_projector is None:
            squared_null_norm = np.zeros(1)
        else:
            squared_null_norm = _compute_quadratic_forms(self.null_projector[models], x)
        return PredictionBlock(
            value=(self.coef[models, None] @ x)[:, 0],
            variance=self.covariance_scale[models, None] * _compute_quadratic_forms(self.cov[models], transformed_x),
            squared_null_norm=squared_null_norm,
        )


def _compute_quadratic_forms(
    matrices: Float[np.ndarray, "models slots slots"], x: Float[np.ndarray, "models slots rows"]
) -> Float[np.ndarray, "models rows"]:
    """Return v' M v for each model's matrix M in `matrices` and each of its columns v in `x`."""
    return np.einsum("mkr,mkr->mr", np.ascontiguousarray(matrices) @ x, x)


class FitBatch(NamedTuple):
    """The fits of some of the models that a solver was asked for. `model_indices` locates them in that request."""

    model_indices: Int[np.ndarray, " models"]
    loglik: Float[np.ndarray, " models"]
    df: Int[np.ndarray, " models"]
    rank: Int[np.ndarray, " models"]
    status: Int[np.ndarray, " models"]
    deviance: Float[np.ndarray, " models"]
    estimates: ParameterEstimates

    @property
    def dispersion(self) -> Float[np.ndarray, "models ..."]:
        return self.estimates.dispersion


class FitStatistics(NamedTuple):
    """The fits of models in their requested order, without estimates. `dispersion` is the first auxiliary parameter."""

    loglik: Float[np.ndarray, " models"]
    df: Int[np.ndarray, " models"]
    rank: Int[np.ndarray, " models"]
    status: Int[np.ndarray, " models"]
    deviance: Float[np.ndarray, " models"]
    dispersion: Float[np.ndarray, " models"]


def collect_statistics(batches: Iterable[FitBatch]) -> FitStatistics:
    """Return the statistics of all `batches`, ordered by `model_indices`. Their estimates are not retained."""
    model_indices = []
    statistics = []
    for fits in batches:
        model_indices.append(fits.model_indices)
        statistics.append(
            FitStatistics(
                loglik=fits.loglik,
                df=fits.df,
                rank=fits.rank,
                status=fits.status,
                deviance=fits.deviance,
                dispersion=fits.estimates.auxiliary_parameters[0],
            )
        )
    if not statistics:
        return FitStatistics._make(np.zeros(0, int) for _ in FitStatistics._fields)
    order = np.argsort(np.concatenate(model_indices))
    return FitStatistics._make(np.concatenate(field)[order] for field in zip(*statistics))


@runtime_checkable
class Solver(Protocol):
    """Fits batches of models that differ only in their design columns.

    Attributes:
        row_count: The number of rows of positive weight.
        step_batch_size: The typical number of models in a compiled call of a local search, or 0 outside one. If it is
            positive, only the statistics of compiled fits need be exact, and not their covariances.
        scaling: The standardisation of the columns to which the estimates refer.
    """

    row_count: int
    step_batch_size: int
    scaling: Scaling

    def fit(self, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        """Fit the models with these `columns`, and yield batches of bounded size in any order."""

    def estimate_seconds(self, size: float, compiled: bool) -> float:
        """Return the approximate time to fit one model of `size` columns on one core."""

    def get_batch_size(self, compiled: bool) -> int:
        """Return the smallest number of models for which a call to `fit` is efficient."""
