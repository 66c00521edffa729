"""The weighted moments of many models' coefficients, in a form that merges without cancellation.

Two mixtures with means m₁ and m₂, covariances C₁ and C₂, and fractions a and b of the total weight merge into one with
the mean a m₁ + b m₂ and the covariance a C₁ + b C₂ + a b (m₁ - m₂)(m₁ - m₂)'.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.solvers.fits import ColumnIndices, ParameterEstimates
from jaxsel.solvers.scaling import Scaling

# Raw moments are cheaper than centred ones if the design has more than this many columns for each slot of a model.
_MIN_SPARSE_COLUMNS_PER_SLOT = 4


class Marginals(NamedTuple):
    """The moments of each coefficient, among the models that contain its column.

    Attributes:
        present_weight: The weight of those models.
        absent_weight: The weight of the other models. It is stored because `1 - present` can cancel.
        mean: The weighted mean of their estimates.
        variance: The variance within those models plus the variance between them.
    """

    present_weight: Float[np.ndarray, " columns"]
    absent_weight: Float[np.ndarray, " columns"]
    mean: Float[np.ndarray, " columns"]
    variance: Float[np.ndarray, " columns"]

    def merge(self, other: "Marginals", fraction: float, other_fraction: float) -> "Marginals":
        """Return the marginals of a mixture of `fraction` of these and `other_fraction` of `other`."""
        present = fraction * self.present_weight + other_fraction * other.present_weight
        share = divide_by_weight(fraction * self.present_weight, present)
        other_share = divide_by_weight(other_fraction * other.present_weight, present)
        between_variance = share * other_share * (self.mean - other.mean) ** 2
        return Marginals(
            present_weight=present,
            absent_weight=fraction * self.absent_weight + other_fraction * other.absent_weight,
            mean=share * self.mean + other_share * other.mean,
            variance=share * self.variance + other_share * other.variance + between_variance,
        )


class Moments(NamedTuple):
    """The moments of a mixture of models whose weights sum to 1. A model's absent coefficients count as 0.

    Attributes:
        marginals: The moments of each coefficient by itself.
        mean: The mean of the standardised coefficients, in `Scaling.basis` if there is one.
        cov: Their covariance within plus between the models, in the same coordinates.
        null_projector: The mean projector on undetermined directions, or the scalar 0 if no model has any.
        auxiliary_parameters: The mean of each auxiliary parameter or, without any, of the dispersion.
    """

    marginals: Marginals
    mean: Float[np.ndarray, " columns"]
    cov: Float[np.ndarray, "columns columns"]
    null_projector: Float[np.ndarray, "columns columns"] | float
    auxiliary_parameters: Float[np.ndarray, " auxiliary"]

    @property
    def has_null_projector(self) -> bool:
        """Whether `null_projector` is a matrix."""
        return np.ndim(self.null_projector) > 0

    def merge(self, other: "Moments", fraction: float, other_fraction: float) -> "Moments":
        """Return the moments of a mixture of `fraction` of these and `other_fraction` of `other`."""
        scaled_difference = np.sqrt(fraction * other_fraction) * (self.mean - other.mean)
        return Moments(
            marginals=self.marginals.merge(other.marginals, fraction, other_fraction),
            mean=fraction * self.mean + other_fraction * other.mean,
            cov=fraction * self.cov + other_fraction * other.cov + np.outer(scaled_difference, scaled_difference),
            null_projector=fraction * self.null_projector + other_fraction * other.null_projector,
            auxiliary_parameters=fraction * self.auxiliary_parameters + other_fraction * other.auxiliary_parameters,
        )


def compute_mixture_moments(
    estimates: ParameterEstimates,
    weights: Float[np.ndarray, " models"],
    scaling: Scaling,
    presence: Float[np.ndarray, "models slots"] | None = None,
) -> Moments:
    """Return the moments of the mixture of `estimates` with `weights`, which sum to 1.

    If each entry of `estimates` is itself a mixture, `presence` is the share of its weight that has each column.
    """
    column_count = len(scaling.scale)
    slot_count = estimates.columns.shape[1]
    unscaled_covariance = estimates.compute_unscaled_covariance()
    # Only fits that are far from perfect have no `basis_transform`, so their raw moments do not cancel.
    is_sparse = estimates.basis_transform is None and column_count > _MIN_SPARSE_COLUMNS_PER_SLOT * slot_count
    compute_joint_moments = _compute_sparse_moments if is_sparse else _compute_dense_moments
    mean, cov = compute_joint_moments(estimates, unscaled_covariance, weights, scaling)

    null_projector: np.ndarray | float = 0.0
    if estimates.null_projector is not None:
        null_projector = _sum_matrices(estimates.null_projector, estimates.columns, weights, column_count)
    variance = unscaled_covariance.diagonal(axis1=1, axis2=2) * estimates.covariance_scale[:, None]
    return Moments(
        marginals=_compute_marginals(estimates, variance, weights, presence, column_count, is_sparse),
        mean=mean,
        cov=cov,
        null_projector=null_projector,
        auxiliary_parameters=np.array(estimates.auxiliary_parameters) @ weights,
    )


def _compute_sparse_moments(
    estimates: ParameterEstimates,
    unscaled_covariance: Float[np.ndarray, "models slots slots"],
    weights: Float[np.ndarray, " models"],
    scaling: Scaling,
) -> tuple[Float[np.ndarray, " columns"], Float[np.ndarray, "columns columns"]]:
    """Return the mean m = Σ w β of `estimates` with `weights` w, and the covariance Σ w (C + β β') - m m'."""
    column_count = len(scaling.scale)
    coef = estimates.coef
    mean = _sum_by_column(weights[:, None] * coef, estimates.columns, column_count)
    second_moments = coef[:, None] * coef[:, :, None]
    second_moments += unscaled_covariance * estimates.covariance_scale[:, None, None]
    cov = _sum_matrices(second_moments, estimates.columns, weights, column_count) - np.outer(mean, mean)
    if scaling.basis is None:
        return mean, cov
    return scaling.basis @ mean, scaling.basis @ cov @ scaling.basis.T


def _compute_dense_moments(
    estimates: ParameterEstimates,
    unscaled_covariance: Float[np.ndarray, "models slots slots"],
    weights: Float[np.ndarray, " models"],
    scaling: Scaling,
) -> tuple[Float[np.ndarray, " columns"], Float[np.ndarray, "columns columns"]]:
    """Return the mean m = Σ w β of `estimates` with `weights` w, and the covariance Σ w (β - m)(β - m)' + Σ w C."""
    coef = _scatter_to_columns(estimates.coef, estimates.columns, len(scaling.scale))
    if scaling.basis is not None:
        coef = coef @ scaling.basis.T
    mean = weights @ coef
    deviations = (coef - mean) * np.sqrt(weights)[:, None]
    within_covariance = _compute_within_covariance(estimates, unscaled_covariance, weights, scaling)
    return mean, deviations.T @ deviations + within_covariance


def _compute_within_covariance(
    estimates: ParameterEstimates,
    unscaled_covariance: Float[np.ndarray, "models slots slots"],
    weights: Float[np.ndarray, " models"],
    scaling: Scaling,
) -> Float[np.ndarray, "columns columns"]:
    """Return the sum of the covariances of `estimates` with `weights`, in the basis of `scaling`."""
    basis = scaling.basis
    scaled_weights = weights * estimates.covariance_scale
    if basis is None or estimates.basis_transform is None:
        total = _sum_matrices(unscaled_covariance, estimates.columns, scaled_weights, len(scaling.scale))
        return total if basis is None else basis @ total @ basis.T
    # Composing the two transforms first preserves the small eigenvalues that `unscaled_covariance` has lost.
    transform = basis.T[estimates.columns].mT @ estimates.basis_transform
    return np.tensordot(transform @ estimates.cov * scaled_weights[:, None, None], transform, axes=([0, 2], [0, 2]))


def _compute_marginals(
    estimates: ParameterEstimates,
    variance: Float[np.ndarray, "models slots"],
    weights: Float[np.ndarray, " models"],
    presence: Float[np.ndarray, "models slots"] | None,
    column_count: int,
    is_sparse: bool,
) -> Marginals:
    """Return the marginals of `estimates`, whose coefficients have `variance`. See `compute_mixture_moments`."""
    columns = estimates.columns
    coef = estimates.coef
    slot_weights = np.broadcast_to(weights[:, None], coef.shape)
    if presence is not None:  # condition each mixture's moments on its models that have the column
        coef = divide_by_weight(coef, presence)
        variance = divide_by_weight(variance, presence) - coef**2 * (1 - presence)
        slot_weights = slot_weights * presence

    present = _sum_by_column(slot_weights, columns, column_count)
    if is_sparse:
        absent = 1 - present
    else:
        absent = weights @ (1 - _scatter_to_columns(1.0 if presence is None else presence, columns, column_count))
    mean = divide_by_weight(_sum_by_column(slot_weights * coef, columns, column_count), present)
    squared_errors = variance + (coef - mean[columns]) ** 2
    total_variance = divide_by_weight(_sum_by_column(slot_weights * squared_errors, columns, column_count), present)
    return Marginals(present_weight=present, absent_weight=absent.clip(0), mean=mean, variance=total_variance)


def _sum_by_column(
    values: Float[np.ndarray, "models slots"], columns: ColumnIndices, column_count: int
) -> Float[np.ndarray, " columns"]:
    """Return the sum of the `values` in each of `column_count` columns. `columns` holds each slot's column."""
    bins = columns.ravel() + 1  # bin 0 receives the empty slots
    return np.bincount(bins, weights=values.ravel(), minlength=column_count + 1)[1:].astype(float)


def _scatter_to_columns(
    values: Float[np.ndarray, "models slots"] | float, columns: ColumnIndices, column_count: int
) -> Float[np.ndarray, "models columns"]:
    """Return a row of length `column_count` for each model, with `values` at its `columns` and 0 elsewhere."""
    padded = np.zeros((len(columns), column_count + 1))  # an empty slot indexes the last column
    np.put_along_axis(padded, columns, values, axis=1)
    return padded[:, :-1]


def _sum_matrices(
    matrices: Float[np.ndarray, "models slots slots"],
    columns: ColumnIndices,
    weights: Float[np.ndarray, " models"],
    column_count: int,
) -> Float[np.ndarray, "columns columns"]:
    """Return the sum of `matrices` with `weights`. Each matrix covers only its model's `columns`."""
    if columns.shape[1] == column_count and ((columns == np.arange(column_count)) | (columns < 0)).all():
        return np.tensordot(weights, matrices, axes=1)  # slot k holds column k in every model
    matrices = matrices.transpose(1, 2, 0)  # the least-squares solver stores the model axis last in memory
    slot_columns = np.ascontiguousarray(np.maximum(columns, 0).T)  # an empty slot adds zeros to column 0
    flat_indices = slot_columns[:, None] * column_count + slot_columns
    total = np.bincount(flat_indices.ravel(), weights=(matrices * weights).ravel(), minlength=column_count**2)
    return total.reshape(column_count, column_count).astype(float, copy=False)


def divide_by_weight(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return `values / weight`, or `values` where `weight` is not positive."""
    return values / np.where(weight > 0, weight, 1)
