"""Least squares for listed models: on the Gram matrix where that is accurate, and by QR where it is not."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.backend import Array, reshape_to_batches, run_kernel
from jaxsel.runtime.linalg import sweep
from jaxsel.solvers.basis import orthonormalize
from jaxsel.solvers.fits import (
    ColumnIndices,
    FitBatch,
    FitStatistics,
    ParameterEstimates,
    Status,
    group_by_size,
    split_into_batches,
)
from jaxsel.solvers.gram import BatchMapper, FitUpdater, SubsetBounds
from jaxsel.solvers.least_squares.neighbors import SweepUpdater, compute_neighbor_fits
from jaxsel.solvers.least_squares.subset_bounds import create_schur_bounds
from jaxsel.solvers.scaling import ReducedRows

_CACHE_ENTRIES = 2**15  # matrix entries in one vectorised step
_MAX_BATCH_ENTRIES = 2**19  # matrix entries in one batch of sweeps
_MAX_QR_BATCH_ENTRIES = 2**17
_MIN_MODELS_PER_STEP = 8
_STEPS_PER_CALL = 4  # vectorised steps in one compiled call
_MIN_COMPILED_SIZE = 8  # columns; below this, gathering and unpacking take longer than the sweep
_COMPILED_SIZE_MULTIPLE = 4  # compiled models are padded to a multiple of this many columns

# A Gram matrix multiplies rounding errors by its condition number, and the log-likelihood multiplies them by the
# row count. The first constant limits the product of the two, and the others clip the resulting condition limit.
_MAX_ERROR_AMPLIFICATION = 1e7
_MIN_CONDITION_LIMIT = 1e4
_MAX_CONDITION_LIMIT = 1e6
_MAX_NOISE_RATIO = 1e-2  # the columns' squared rounding error, relative to their residual variance
_ALIAS_RIDGE = 1e-12  # added to the unit diagonal of a Gram matrix that may be singular

# The time to fit one model of `size` columns: a constant, a quadratic term and a cubic term, in seconds.
_SECONDS_PER_MODEL = 1e-6
_SECONDS_PER_ENTRY = 2e-8
_NUMPY_SECONDS_PER_UPDATE = 1.5e-9
_COMPILED_SECONDS_PER_UPDATE = 5e-10

_SweptGrams = Float[np.ndarray, "order order models"]  # the response is the last row and column


def sweep_models(
    columns: Int[Array, "order models"], gram: Float[Array, "all_columns all_columns"]
) -> tuple[Float[Array, "order order models"]]:
    """Gather each model's `columns` of `gram`, and sweep on all but the last, which is the response.

    [[X'X, X'y], [y'X, y'y]]  ->  [[-inv(X'X), coef], [coef', rss]]
    """
    model_grams = gram.ravel()[columns[:, None] * len(gram) + columns]
    return sweep(model_grams, len(columns) - 1)[:1]


class LeastSquaresSolver:
    """Fits linear models to the `reduced` rows of a design with prior `weights`. It implements `GramSolver`."""

    step_batch_size = 0

    def __init__(self, reduced: ReducedRows, weights: Float[np.ndarray, " rows"]) -> None:
        self.reduced = reduced
        self.scaling = reduced.scaling
        self.gram = reduced.triangle.T @ reduced.triangle
        self.row_count = int((weights > 0).sum())
        self.total_weight = weights.sum()

        log_rss_unit = np.log(self.total_weight) + 2 * np.log(reduced.response_scale)
        constant_per_row = np.log(2 * np.pi / self.row_count) + log_rss_unit + 1
        self.constant = self.row_count * constant_per_row - np.log(weights[weights > 0]).sum()
        self.condition_limit = float(
            np.clip(_MAX_ERROR_AMPLIFICATION / self.row_count, _MIN_CONDITION_LIMIT, _MAX_CONDITION_LIMIT)
        )

    def estimate_seconds(self, size: float, compiled: bool) -> float:
        seconds_per_update = _COMPILED_SECONDS_PER_UPDATE if compiled else _NUMPY_SECONDS_PER_UPDATE
        return _SECONDS_PER_MODEL + _SECONDS_PER_ENTRY * size**2 + seconds_per_update * size**3

    def get_batch_size(self, compiled: bool) -> int:
        return 1

    def fit(self, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        entry_count = columns.size * columns.shape[1]
        if entry_count <= _CACHE_ENTRIES and not compiled:  # padding costs less than grouping by size
            yield from self._fit_group(columns, compiled)
            return
        for group_indices, group_columns in group_by_size(columns):
            for fits in self._fit_group(group_columns, compiled):
                yield fits._replace(model_indices=group_indices[fits.model_indices])

    def compute_statistics(self, rss: np.ndarray, rank: np.ndarray) -> FitStatistics:
        # Below the response's rounding error all fits are equally perfect, so that the smallest model ranks first.
        min_rss = self.reduced.noise[-1] ** 2
        status = np.where(rss <= min_rss, Status.PERFECT_FIT, Status.OK)
        status = np.where(rank >= self.row_count, Status.TOO_FEW_ROWS, status)
        rss = np.where(rank < self.row_count, np.maximum(rss, min_rss), np.nan)
        deviance = rss * self.reduced.response_scale**2 * self.total_weight
        return FitStatistics(
            loglik=-(self.row_count * np.log(rss) + self.constant) / 2,
            df=rank + 1,
            rank=rank,
            status=status,
            deviance=deviance,
            dispersion=deviance / np.maximum(self.row_count - rank, 1),
        )

    def compute_rss(self, deviance: np.ndarray) -> np.ndarray:
        return deviance / (self.reduced.response_scale**2 * self.total_weight)

    def compute_variance_inflation(self, column_count: int) -> Float[np.ndarray, " columns"]:
        gram = self.gram[:column_count, :column_count]
        return np.linalg.inv(gram + _ALIAS_RIDGE * np.eye(column_count)).diagonal()

    def fit_neighbors(
        self, is_present: Bool[np.ndarray, " columns"], is_switched: Bool[np.ndarray, "moves columns"]
    ) -> FitStatistics | None:
        fits = compute_neighbor_fits(self.gram, is_present, is_switched, self.condition_limit)
        if fits is None:
            return None
        rss, rank = fits
        return self.compute_statistics(rss, rank)

    def create_updater(
        self, columns: ColumnIndices, block: Int[np.ndarray, " block"], condition_limit: float, map_batches: BatchMapper
    ) -> FitUpdater:
        max_noise = self.reduced.noise[np.append(self.scaling.is_usable, True)].max()
        condition_limit = min(condition_limit, _MAX_NOISE_RATIO / max_noise**2)
        return SweepUpdater.from_models(self.gram, self.reduced, columns, block, condition_limit, map_batches)

    def create_subset_bounds(
        self,
        column_terms: Int[np.ndarray, "nodes free"],
        covariance: Float[np.ndarray, "nodes free free"],
        coef: Float[np.ndarray, "nodes free"],
        deviance: Float[np.ndarray, " nodes"],
        rank: Int[np.ndarray, " nodes"],
    ) -> SubsetBounds:
        standardized_coef = coef / self.reduced.response_scale
        return create_schur_bounds(column_terms, covariance, standardized_coef, self.compute_rss(deviance), rank)

    def _fit_group(self, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        """Sweep the models with `columns` at one padded size, and refit the ill-conditioned ones by QR."""
        size = columns.shape[1]
        batch_size = max(_MAX_BATCH_ENTRIES // (size + 1) ** 2, 1)
        qr_batch_size = max(_MAX_QR_BATCH_ENTRIES // ((size + 1) * len(self.gram)), 1)
        for indices in split_into_batches(np.arange(len(columns)), batch_size):
            swept = self._sweep_models(columns[indices], compiled and size >= _MIN_COMPILED_SIZE)
            is_accurate = self._check_accuracy(swept, columns[indices])
            if is_accurate.any():
                accurate_indices = indices[is_accurate]
                accurate_swept = swept if is_accurate.all() else swept[:, :, is_accurate]
                yield self._unpack_sweeps(accurate_indices, columns[accurate_indices], accurate_swept)
            for qr_indices in split_into_batches(indices[~is_accurate], qr_batch_size):
                for group_indices, group_columns in group_by_size(columns[qr_indices]):
                    yield self._fit_qr(qr_indices[group_indices], group_columns)

    def _sweep_models(self, columns: ColumnIndices, compiled: bool) -> _SweptGrams:
        """Return the swept Gram matrix of each model with `columns`."""
        model_count, size = columns.shape
        padding = -size % _COMPILED_SIZE_MULTIPLE if compiled else 0
        padded_columns, gram = self._pad_with_unit_columns(columns, padding, compiled)
        entries_per_model = padded_columns.shape[1] ** 2
        if not compiled and model_count * entries_per_model <= _CACHE_ENTRIES:
            with np.errstate(all="ignore"):
                return sweep_models(padded_columns.T, gram)[0]

        models_per_step = max(_CACHE_ENTRIES // entries_per_model, _MIN_MODELS_PER_STEP)
        if not compiled:
            models_per_step = min(models_per_step, model_count)
        step_count = -(-model_count // models_per_step)
        if compiled:
            step_count += -step_count % _STEPS_PER_CALL
        steps = np.ascontiguousarray(reshape_to_batches(padded_columns, step_count, models_per_step).mT)
        calls = np.split(steps, step_count // _STEPS_PER_CALL) if compiled else [steps]
        results = [np.asarray(run_kernel(sweep_models, (call,), (gram,), compiled=compiled)[0]) for call in calls]
        unpadded = [step[padding:, padding:] for result in results for step in result]
        return np.concatenate(unpadded, axis=2)[:, :, :model_count]

    def _pad_with_unit_columns(
        self, columns: ColumnIndices, padding: int, compiled: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `columns` with `padding` slots before them and the response after, and the Gram matrix they index.

        Each empty slot gets a unit column that is orthogonal to all others. If `compiled`, the order of the Gram
        matrix is a power of two, so that few shapes are compiled.
        """
        model_count, size = columns.shape
        order = len(self.gram)
        response_column = np.full((model_count, 1), order - 1)
        padded_columns = np.hstack([np.full((model_count, padding), -1), columns, response_column])
        is_empty = padded_columns < 0
        if not (compiled or is_empty.any()):
            return padded_columns, self.gram
        gram = np.eye(1 << (order + 2).bit_length() if compiled else order + size)
        gram[:order, :order] = self.gram
        return np.where(is_empty, order + np.arange(padded_columns.shape[1]), padded_columns), gram

    def _check_accuracy(self, swept: _SweptGrams, columns: ColumnIndices) -> Bool[np.ndarray, " models"]:
        """Return which of the `swept` matrices give accurate fits.

        The trace of the inverse of a Gram matrix, response included, bounds its condition number.
        """
        variance_inflation = np.abs(swept.diagonal()[:, :-1])
        coef = swept[-1, :-1].T
        rss = swept[-1, -1]
        squared_noise = self.reduced.noise**2
        with np.errstate(all="ignore"):
            inverse_trace = variance_inflation.sum(1) + (1 + (coef**2).sum(1)) / rss
            noise_ratio = (squared_noise[columns] * variance_inflation).sum(1) + squared_noise[-1] / rss
        return (rss > 0) & (inverse_trace < self.condition_limit) & (noise_ratio < _MAX_NOISE_RATIO)

    def _unpack_sweeps(self, model_indices: np.ndarray, columns: ColumnIndices, swept: _SweptGrams) -> FitBatch:
        is_present = columns >= 0
        inverse = -swept[:-1, :-1].transpose(2, 0, 1)
        if not is_present.all():
            inverse = inverse * is_present[:, None]
        return self._create_fits(
            model_indices, columns, coef=swept[-1, :-1].T, rss=swept[-1, -1], rank=is_present.sum(1), cov=inverse
        )

    def _fit_qr(self, model_indices: np.ndarray, columns: ColumnIndices) -> FitBatch:
        basis = orthonormalize(self.reduced.triangle, self.reduced.noise, columns)
        coef, residuals = basis.regress(self.reduced.triangle[:, -1:])
        fits = self._create_fits(
            model_indices,
            columns,
            coef=coef[:, :, 0],
            rss=(residuals**2).sum((1, 2)),
            rank=basis.rank,
            cov=np.broadcast_to(np.eye(columns.shape[1]), basis.basis_transform.shape),
        )
        estimates = fits.estimates._replace(basis_transform=basis.basis_transform, null_projector=basis.null_projector)
        return fits._replace(estimates=estimates)

    def _create_fits(
        self,
        model_indices: np.ndarray,
        columns: ColumnIndices,
        *,
        coef: np.ndarray,
        rss: np.ndarray,
        rank: np.ndarray,
        cov: np.ndarray,
    ) -> FitBatch:
        """Return the fits in the response's units, from `coef` and `rss` of the standardised response."""
        statistics = self.compute_statistics(rss, rank)
        is_aliased = (statistics.status == Status.OK) & (rank < (columns >= 0).sum(1))
        return FitBatch(
            model_indices=model_indices,
            loglik=statistics.loglik,
            df=statistics.df,
            rank=rank,
            status=np.where(is_aliased, Status.ALIASED, statistics.status),
            deviance=statistics.deviance,
            estimates=ParameterEstimates(
                columns=columns,
                coef=coef * self.reduced.response_scale,
                cov=cov,
                covariance_scale=statistics.dispersion / self.total_weight,
                dispersion=statistics.dispersion,
            ),
        )
