"""The coordinates that all candidates share, in which the loss near a reference fit is a sum of squares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.backend import reshape_to_batches, round_up_to_bucket
from jaxsel.solvers.likelihood import Likelihood, Outcome
from jaxsel.solvers.newton.auxiliary_loss import expand_derivative, tabulate_response
from jaxsel.solvers.newton.objective import KernelData, RowBlock, compute_row_losses

_MIN_BLOCK_ROWS = 64
_MAX_BLOCK_ROWS = 1024
_MAX_BLOCK_PRODUCTS = 2**24  # rows times squared coordinates
_BLOCK_COUNTS_PER_DOUBLING = 8
_MIN_RELATIVE_WEIGHT = 1e-4  # of a row's information, relative to the mean: other models may depend on the row far more
_SPAN_TOLERANCE = 1e-9  # the fraction of a vector's squared norm that may lie outside a subspace that contains it


class WeightedRows(NamedTuple):
    """The rows of positive weight, with `x` standardised."""

    x: Float[np.ndarray, "rows columns"]
    offset: Float[np.ndarray, " rows"]
    outcome: Outcome
    predictor_of_column: Int[np.ndarray, " columns"]

    @property
    def response_mean(self) -> float:
        return float(self.outcome.y @ self.outcome.weights / self.outcome.weights.sum())

    def create_block(self, q: Float[np.ndarray, "rows coordinates"]) -> RowBlock:
        """Return all rows as one block with the matrix `q`."""
        return RowBlock(
            q=q,
            y=self.outcome.y[:, None],
            weight=self.outcome.weights[:, None],
            offset=self.offset[:, None],
            trials=self.outcome.trials[:, None],
        )


class ReferenceFit(NamedTuple):
    """The coordinates around one fit. Standardised coefficients c have the coordinates `triangle @ (scale * c)`.

    Attributes:
        data: The rows, with the matrix q that maps coordinates to predictors.
        triangle: Each predictor's triangular factor, in that predictor's rows and columns.
        scale: The square root of the total information on the mean's predictor.
        weights: Each row's information on each predictor. That predictor's part of q is orthonormal under it.
        minimum: The minimum of the quadratic approximation to the loss.
        auxiliary: The working auxiliary parameters of the fit.
        predictor_slices: Each predictor's coordinates.
        separation_step: A long step in the direction in which the reference model is separated, if it is.
    """

    data: KernelData
    triangle: Float[np.ndarray, "coordinates columns"]
    scale: float
    weights: Float[np.ndarray, "predictors rows"]
    minimum: Float[np.ndarray, " coordinates"]
    auxiliary: Float[np.ndarray, " auxiliary"]
    predictor_slices: list[slice]
    separation_step: Float[np.ndarray, " coordinates"] | None = None

    @property
    def information(self) -> Float[np.ndarray, " rows"]:
        """Each row's information on the mean's predictor."""
        return self.weights[0]

    @property
    def q(self) -> Float[np.ndarray, "rows coordinates"]:
        """The matrix q, without blocks or padding."""
        block_count, block_length, coordinate_count = self.data.blocks.q.shape
        return self.data.blocks.q.reshape(block_count * block_length, coordinate_count)[: len(self.information)]

    def project_predictors(self, predictors: Sequence[np.ndarray]) -> Float[np.ndarray, " coordinates"]:
        """Return the coordinates of the weighted least-squares fit to `predictors`, which exclude the offset."""
        return np.concatenate(
            [
                (weights * predictor) @ self.q[:, coordinates]
                for weights, predictor, coordinates in zip(self.weights, predictors, self.predictor_slices)
            ]
        )

    def compute_normal_equations(
        self, row_weights: Sequence[np.ndarray], predictors: Sequence[np.ndarray]
    ) -> tuple[Float[np.ndarray, "coordinates coordinates"], Float[np.ndarray, " coordinates"]]:
        """Return q' W q and q' W z for the regression of each of `predictors` z on its part of q, by `row_weights`."""
        coordinate_count = len(self.triangle)
        gram = np.zeros((coordinate_count, coordinate_count))
        moment = np.zeros(coordinate_count)
        for weights, predictor, coordinates in zip(row_weights, predictors, self.predictor_slices):
            weighted_q = self.q[:, coordinates].T * weights
            gram[coordinates, coordinates] = weighted_q @ self.q[:, coordinates]
            moment[coordinates] = weighted_q @ predictor
        return gram, moment

    def compute_start(self, basis: Float[np.ndarray, "models size coordinates"]) -> Float[np.ndarray, "models size"]:
        """Return the quadratic approximation's minimum in each `basis`, plus `separation_step` if that lies in it."""
        if self.separation_step is None:
            return basis @ self.minimum
        projected_step = basis @ self.separation_step
        min_squared_norm = (1 - _SPAN_TOLERANCE) * self.separation_step @ self.separation_step
        is_separated = (projected_step**2).sum(1, keepdims=True) > min_squared_norm
        return basis @ self.minimum + projected_step * is_separated

    def clip_secondary_predictors(
        self, coef: Float[np.ndarray, "models coordinates"], likelihood: Likelihood
    ) -> Float[np.ndarray, "models coordinates"]:
        """Return `coef` with each predictor after the mean's clipped to its `max_start`, and projected on q again."""
        coef = coef.copy()
        for index, spec in enumerate(likelihood.model.predictors[1:], start=1):
            coordinates = self.predictor_slices[index]
            predictor = (coef[:, coordinates] @ self.q[:, coordinates].T).clip(-spec.max_start, spec.max_start)
            coef[:, coordinates] = (self.weights[index] * predictor) @ self.q[:, coordinates]
        return coef

    def shrink_response(self, fraction: float) -> "ReferenceFit":
        """Return a copy with the response moved by `fraction` towards its mean, so that every estimate is interior."""
        data = self.data
        zero_threshold = np.array(fraction * data.response_mean)
        blocks = data.blocks._replace(y=data.blocks.y * (1 - fraction) + zero_threshold)
        return self._replace(data=data._replace(blocks=blocks, zero_threshold=zero_threshold))


def clip_predictors(predictors: Sequence[np.ndarray], likelihood: Likelihood) -> list[np.ndarray]:
    """Return `predictors`, each clipped to the `max_start` that `likelihood` declares for it."""
    specs = likelihood.model.predictors
    return [predictor.clip(-spec.max_start, spec.max_start) for predictor, spec in zip(predictors, specs)]


def build_reference(
    rows: WeightedRows,
    likelihood: Likelihood,
    predictors: Sequence[np.ndarray],
    auxiliary: Float[np.ndarray, " auxiliary"],
) -> ReferenceFit:
    """Return the coordinates of `rows` around the fit with these `predictors` and working `auxiliary` parameters."""
    weights = _compute_row_information(rows, likelihood, predictors, auxiliary)
    scale = float(np.sqrt(weights[0].sum()))
    q, triangle = _orthonormalize_columns(rows, weights, scale)
    data = build_kernel_data(q, rows, likelihood, _choose_block_length(q))
    reference = ReferenceFit(
        data=data,
        triangle=triangle,
        scale=scale,
        weights=weights,
        minimum=np.zeros(0),
        auxiliary=auxiliary,
        predictor_slices=likelihood.get_predictor_slices(q.shape[1]),
    )
    # The mean's coordinates take one step of iteratively reweighted least squares.
    with np.errstate(all="ignore"):
        predictor_columns = [predictor[:, None] for predictor in predictors]
        loss = compute_row_losses(likelihood, data, rows.create_block(q), predictor_columns, auxiliary[:, None], 1)
        slope = np.nan_to_num(rows.outcome.weights * loss.derivative(0)[:, 0])
        working_response = predictors[0] - rows.offset - slope / weights[0]
    return reference._replace(minimum=reference.project_predictors([working_response, *predictors[1:]]))


def _compute_row_information(
    rows: WeightedRows, likelihood: Likelihood, predictors: Sequence[np.ndarray], auxiliary: np.ndarray
) -> Float[np.ndarray, "predictors rows"]:
    """Return each row's weighted Fisher information on each of `predictors`, made finite and positive."""
    with np.errstate(all="ignore"):
        natural = likelihood.convert_to_natural(auxiliary[:, None], np.array(rows.response_mean))
        information = likelihood.model.compute_information(rows.outcome.trials, predictors, natural)
        information = [expand_derivative(values, predictors[0]) for values in information]
        weights = np.nan_to_num(rows.outcome.weights * np.array(information), posinf=0)
    mean_weight = weights.mean(1, keepdims=True)
    return np.maximum(weights, np.where(mean_weight > 0, _MIN_RELATIVE_WEIGHT * mean_weight, 1))


def _orthonormalize_columns(
    rows: WeightedRows, weights: Float[np.ndarray, "predictors rows"], scale: float
) -> tuple[Float[np.ndarray, "rows coordinates"], Float[np.ndarray, "coordinates columns"]]:
    """Return q and the triangle of `rows.x / scale`, where each predictor's q is orthonormal under its `weights`."""
    q_parts = []
    triangle_parts = []
    for predictor, root_weights in enumerate(np.sqrt(weights)[:, :, None]):
        mask = rows.predictor_of_column == predictor
        q, triangle = np.linalg.qr(rows.x[:, mask] * root_weights / scale)
        padded_triangle = np.zeros((len(triangle), len(mask)))
        padded_triangle[:, mask] = triangle
        q_parts.append(q / root_weights)
        triangle_parts.append(padded_triangle)
    return np.hstack(q_parts), np.vstack(triangle_parts)


def _choose_block_length(q: Float[np.ndarray, "rows coordinates"]) -> int:
    """Return the number of rows of `q` whose pairwise column products stay in cache."""
    row_count, coordinate_count = q.shape
    cached_row_count = round_up_to_bucket(_MAX_BLOCK_PRODUCTS // max(coordinate_count**2, 1), 1)
    return min(round_up_to_bucket(row_count), int(np.clip(cached_row_count, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS)))


def build_kernel_data(
    q: Float[np.ndarray, "rows coordinates"], rows: WeightedRows, likelihood: Likelihood, block_length: int
) -> KernelData:
    """Return `q` and `rows` in blocks of `block_length` rows."""
    block_count = round_up_to_bucket(-(-len(q) // block_length), _BLOCK_COUNTS_PER_DOUBLING)
    blocks = RowBlock._make(reshape_to_batches(array, block_count, block_length) for array in rows.create_block(q))
    is_data_row = (np.arange(block_count * block_length) < len(q)).reshape(block_count, block_length, 1)
    return KernelData(
        blocks=blocks._replace(weight=blocks.weight * is_data_row),
        response_values=tabulate_response(rows.outcome, likelihood),
        response_mean=np.array(rows.response_mean),
        zero_threshold=np.zeros(()),
    )
