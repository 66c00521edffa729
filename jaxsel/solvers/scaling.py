"""Standardise a design's columns once, and reduce its rows to a triangular factor that every model shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int, Real

# A column's rounding error is the sum of these fractions of its standard deviation and of its root mean square.
_NOISE_PER_DEVIATION = 1e-12
_NOISE_PER_MAGNITUDE = 5e-15  # covers text files with 15 significant digits

# Thresholds on the singular values of the standardised design, for `Scaling.basis`.
_MIN_BASIS_SCALE = 1e-5  # balances rounding in the worst-conditioned covariance against rounding in extrapolations
_MIN_WELL_CONDITIONED_VALUE = 100 * _MIN_BASIS_SCALE
_MAX_ALIASED_VALUE = _NOISE_PER_DEVIATION / 10
_MAX_BASIS_COLUMNS = 400

_QR_BLOCK_ENTRIES = 2**15  # so that a block of rows stays in cache
_MIN_QR_ROWS_PER_COLUMN = 8


@dataclass(frozen=True)
class Scaling:
    """The map from a design's columns x to standardised ones, `(x - centre) / scale`, of unit weighted norm.

    Attributes:
        centre: Each column's weighted mean. It is 0 for an intercept, and throughout a predictor that has none.
        scale: Each centred column's weighted norm.
        is_usable: Whether a column is neither zero, nor constant beside an intercept.
        basis: Averaged covariances are stored in the coordinates `basis @ coef`, in which even those of a nearly
            singular design are well scaled. It is None for a well-conditioned design.
        response_shift: The constant that was subtracted from the response, and must be added to every prediction.
        predictor_of_column: Each column's linear predictor. It is the scalar 0 if there is only the mean's.
    """

    centre: Float[np.ndarray, " columns"]
    scale: Float[np.ndarray, " columns"]
    is_usable: Bool[np.ndarray, " columns"]
    basis: Float[np.ndarray, "columns columns"] | None
    response_shift: float = 0.0
    predictor_of_column: Int[np.ndarray, " columns"] | np.integer = np.int64(0)  # noqa: RUF009

    def standardize(self, x: np.ndarray) -> Float[np.ndarray, "..."]:
        """Return the standardised values of `x`, whose last axis has the design's columns."""
        return (x - self.centre) / self.scale

    def compute_predictors(self, coef: Float[np.ndarray, "*models columns"], x: np.ndarray) -> list[np.ndarray]:
        """Return each linear predictor of `coef` at the standardised rows `x`, with the mean's first."""
        if not self.predictor_of_column.any():
            return [coef @ x.T]
        predictor_count = self.predictor_of_column.max() + 1
        return [(coef * (self.predictor_of_column == predictor)) @ x.T for predictor in range(predictor_count)]

    @property
    def is_mean_column(self) -> Bool[np.ndarray, " columns"] | np.bool:
        return self.predictor_of_column == 0

    @property
    def origin(self) -> Float[np.ndarray, " columns"]:
        """The standardised row whose prediction is the mean's intercept."""
        return self.get_origin(0)

    def get_origin(self, intercept: int | np.integer) -> Float[np.ndarray, " columns"]:
        """Return the standardised row whose prediction is the coefficient of the column `intercept`."""
        is_intercept = np.arange(len(self.scale)) == intercept
        predictor = (self.predictor_of_column * is_intercept).sum()
        return np.where(self.is_usable & (self.predictor_of_column == predictor), self.standardize(is_intercept), 0)


@dataclass(frozen=True)
class ReducedRows:
    """The standardised columns and response, reduced to the factor R of their weighted QR decomposition.

    Attributes:
        triangle: That factor, with the response in its last column.
        noise: The rounding error of each of its columns.
        response_scale: The weighted norm by which the centred response was divided.
        response_varies: Whether that norm exceeds the response's rounding error.
        scaling: The standardisation of the columns.
    """

    triangle: Float[np.ndarray, "reduced_rows variables"]
    noise: Float[np.ndarray, " variables"]
    response_scale: float
    response_varies: bool
    scaling: Scaling


def reduce_rows(
    x: Float[np.ndarray, "rows columns"],
    y: Real[np.ndarray, " rows"],
    weights: Real[np.ndarray, " rows"],
    intercept: bool,
) -> ReducedRows:
    """Standardise and reduce `x` and `y` under `weights`. With `intercept`, column 0 is one and the rest is centred."""
    proportions = weights / weights.sum()
    centre = np.zeros(x.shape[1] + 1)
    if intercept:
        centre[1:-1] = (proportions @ x)[1:]
        centre[-1] = proportions @ y
    triangle = _compute_qr_triangle(x, y, centre, np.sqrt(proportions))

    intercept_count = int(intercept)
    deviation = np.hypot.reduce(triangle[intercept_count:], axis=0, initial=0)
    deviation[:intercept_count] = 1
    magnitude = np.hypot(deviation, centre)
    is_usable = deviation > _NOISE_PER_MAGNITUDE * magnitude
    scale = np.where(is_usable, deviation, np.where(magnitude > 0, magnitude, 1))
    triangle *= is_usable / scale
    return ReducedRows(
        triangle=triangle,
        noise=_NOISE_PER_DEVIATION + _NOISE_PER_MAGNITUDE * magnitude / scale,
        response_scale=scale[-1],
        response_varies=bool(is_usable[-1]),
        scaling=Scaling(
            centre=centre[:-1],
            scale=scale[:-1],
            is_usable=is_usable[:-1],
            basis=_compute_covariance_basis(triangle[:, :-1]),
            response_shift=centre[-1],
        ),
    )


def scale_columns(
    x: Float[np.ndarray, "rows columns"],
    weights: Real[np.ndarray, " rows"],
    predictor_of_column: Int[np.ndarray, " columns"],
    intercepts: Sequence[int],
) -> tuple[Scaling, Float[np.ndarray, " columns"]]:
    """Return the scaling of `x` under `weights`, and the rounding error of each standardised column.

    A predictor's columns are centred if `intercepts` contains one of them.
    """
    row_count, column_count = x.shape
    if not predictor_of_column.any():
        reduced = reduce_rows(x, np.zeros(row_count), weights, intercept=bool(intercepts))
        return reduced.scaling, reduced.noise[:-1]

    centre = np.zeros(column_count)
    scale = np.zeros(column_count)
    noise = np.zeros(column_count)
    is_usable = np.zeros(column_count, bool)
    basis = np.eye(column_count)
    has_basis = False
    for predictor in np.unique(predictor_of_column):
        mask = predictor_of_column == predictor
        reduced = reduce_rows(x[:, mask], np.zeros(row_count), weights, intercept=bool(mask[list(intercepts)].any()))
        centre[mask] = reduced.scaling.centre
        scale[mask] = reduced.scaling.scale
        noise[mask] = reduced.noise[:-1]
        is_usable[mask] = reduced.scaling.is_usable
        if reduced.scaling.basis is not None:
            basis[np.ix_(mask, mask)] = reduced.scaling.basis
            has_basis = True
    scaling = Scaling(
        centre=centre,
        scale=scale,
        is_usable=is_usable,
        basis=basis if has_basis else None,
        predictor_of_column=predictor_of_column,
    )
    return scaling, noise


def _compute_qr_triangle(
    x: Float[np.ndarray, "rows columns"],
    y: Real[np.ndarray, " rows"],
    centre: Float[np.ndarray, " variables"],
    root_weights: Float[np.ndarray, " rows"],
) -> Float[np.ndarray, "reduced_rows variables"]:
    """Return the factor R of `root_weights * ([x, y] - centre)`, by Householder QR over blocks of rows."""
    width = len(centre)
    rows_per_block = max(_QR_BLOCK_ENTRIES // width, _MIN_QR_ROWS_PER_COLUMN * width)
    triangle = np.zeros((0, width))
    for start in range(0, len(x), rows_per_block):
        rows = slice(start, start + rows_per_block)
        stacked = np.empty((len(triangle) + len(y[rows]), width), order="F")
        stacked[: len(triangle)] = triangle
        block = stacked[len(triangle) :]
        np.subtract(x[rows], centre[:-1], out=block[:, :-1])
        block[:, -1] = y[rows] - centre[-1]
        block *= root_weights[rows, None]
        triangle = np.asarray(np.linalg.qr(stacked, mode="r"))
    return triangle


def _compute_covariance_basis(
    triangle: Float[np.ndarray, "reduced_rows columns"],
) -> Float[np.ndarray, "columns columns"] | None:
    """Return `Scaling.basis`: the right singular vectors of `triangle`, scaled by their singular values."""
    row_count, column_count = triangle.shape
    if not 0 < column_count <= _MAX_BASIS_COLUMNS:
        return None
    if row_count >= column_count and np.linalg.svdvals(triangle)[-1] >= _MIN_WELL_CONDITIONED_VALUE:
        return None
    _, singular_values, right_vectors = np.linalg.svd(triangle)
    singular_values = np.pad(singular_values, (0, column_count - len(singular_values)))
    # Exact dependence reduces a model's rank, and inflates no variance.
    singular_values[singular_values < _MAX_ALIASED_VALUE] = 1
    if singular_values.min() < _MIN_WELL_CONDITIONED_VALUE:
        return np.maximum(singular_values, _MIN_BASIS_SCALE)[:, None] * right_vectors
    return None
