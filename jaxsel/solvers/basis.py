"""Orthonormal bases for the columns of many models, with their ranks and null spaces.

The columns are those of the design's triangular QR factor, so a basis vector has one coordinate for each row of it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.solvers.fits import ColumnIndices, group_by_size


class OrthonormalBasis(NamedTuple):
    """A basis for each model's columns A, with `A @ basis_transform = basis`.

    The first `rank` vectors of `basis` are orthonormal, and the others are zero. `null_projector` projects
    coefficients on the null space of A, and may be None if every model has full rank.
    """

    basis: Float[np.ndarray, "models coordinates size"]
    basis_transform: Float[np.ndarray, "models size size"]
    null_projector: Float[np.ndarray, "models size size"] | None
    rank: Int[np.ndarray, " models"]

    def select(self, indices: np.ndarray) -> "OrthonormalBasis":
        """Return the bases of the models in `indices`, which may also be a mask."""
        return OrthonormalBasis(
            basis=self.basis[indices],
            basis_transform=self.basis_transform[indices],
            null_projector=None if self.null_projector is None else self.null_projector[indices],
            rank=self.rank[indices],
        )

    def regress(self, targets: Float[np.ndarray, "... coordinates targets"]) -> tuple[np.ndarray, np.ndarray]:
        """Return each model's least-squares coefficients and residuals for each column of `targets`."""
        projection = self.basis.mT @ targets
        return self.basis_transform @ projection, targets - self.basis @ projection


def orthonormalize(
    triangle: Float[np.ndarray, "coordinates all_columns"], noise: np.ndarray, columns: Int[np.ndarray, "models size"]
) -> OrthonormalBasis:
    """Return a basis for each model's `columns` of `triangle`.

    `noise` is each column's rounding error. A combination of columns that is no larger than that counts as zero.
    """
    model_count, size = columns.shape
    column_noise = noise[columns]
    zero_rows = np.zeros((max(size - len(triangle), 0), triangle.shape[1]))
    # In units of the rounding error, the threshold for a singular value is 1.
    matrix = np.vstack([triangle, zero_rows]).T[columns].mT / column_noise[:, None]
    basis, upper = np.linalg.qr(matrix)
    may_be_deficient = (np.abs(upper.diagonal(axis1=1, axis2=2)) < 1).any(1)
    upper[may_be_deficient] = np.eye(size)
    transform = np.linalg.inv(upper)
    may_be_deficient |= (transform**2).sum((1, 2)) > 1
    rank = np.full(model_count, size)
    null_projector = None
    if may_be_deficient.any():
        by_svd = _orthonormalize_by_svd(matrix[may_be_deficient], column_noise[may_be_deficient])
        basis[may_be_deficient] = by_svd.basis
        transform[may_be_deficient] = by_svd.basis_transform
        rank[may_be_deficient] = by_svd.rank
        null_projector = np.zeros_like(transform)
        null_projector[may_be_deficient] = by_svd.null_projector
    return OrthonormalBasis(
        basis=basis[:, : len(triangle)],
        basis_transform=transform / column_noise[:, :, None],
        null_projector=null_projector,
        rank=rank,
    )


def _orthonormalize_by_svd(
    matrix: Float[np.ndarray, "models coordinates size"], column_noise: Float[np.ndarray, "models size"]
) -> OrthonormalBasis:
    """Return a basis for `matrix`, whose columns were divided by `column_noise`, and the undivided ones' null space.

    Singular values, unlike the pivots of a QR factorisation, do not depend on the order of the columns.
    """
    left_vectors, singular_values, right_vectors = np.linalg.svd(matrix, full_matrices=False)
    is_kept = (singular_values > 1)[:, None]
    # In reverse order the null vectors come first, so that their QR factorisation spans them alone.
    reversed_vectors = (right_vectors.mT / column_noise[:, :, None])[:, :, ::-1]
    null_basis = np.linalg.qr(reversed_vectors)[0] * ~is_kept[:, :, ::-1]
    return OrthonormalBasis(
        basis=left_vectors * is_kept,
        basis_transform=right_vectors.mT * is_kept / np.maximum(singular_values, 1)[:, None],
        null_projector=null_basis @ null_basis.mT,
        rank=is_kept.sum((1, 2)),
    )


def orthonormalize_padded(
    triangle: Float[np.ndarray, "coordinates all_columns"], noise: np.ndarray, columns: ColumnIndices
) -> OrthonormalBasis:
    """Apply `orthonormalize` to models of different sizes. The results are zero for the empty slots of `columns`."""
    model_count, slot_count = columns.shape
    basis = np.zeros((model_count, len(triangle), slot_count))
    transform = np.zeros((model_count, slot_count, slot_count))
    null_projector = np.zeros((model_count, slot_count, slot_count))
    rank = np.zeros(model_count, int)
    for indices, group_columns in group_by_size(columns):
        size = group_columns.shape[1]
        group = orthonormalize(triangle, noise, group_columns)
        basis[indices, :, :size] = group.basis
        transform[indices, :size, :size] = group.basis_transform
        rank[indices] = group.rank
        if group.null_projector is not None:
            null_projector[indices, :size, :size] = group.null_projector
    return OrthonormalBasis(
        basis=basis,
        basis_transform=transform,
        null_projector=null_projector if null_projector.any() else None,
        rank=rank,
    )
