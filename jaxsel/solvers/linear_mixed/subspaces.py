"""Each linear mixed model's columns and response as an orthonormal basis, the coordinates of the profile kernel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.solvers.basis import OrthonormalBasis, orthonormalize_padded
from jaxsel.solvers.fits import ColumnIndices


class AugmentedSubspaces(NamedTuple):
    """The spans of some models' columns, augmented with the response.

    Attributes:
        span: The basis of each model's columns.
        basis: Those vectors, then the unit vector along the least-squares residual, which is 0 for a perfect fit.
        projection: The least-squares coefficients of the response on `span`.
        residual_norm: The norm of the least-squares residual, or its rounding error if that is larger.
    """

    span: OrthonormalBasis
    basis: Float[np.ndarray, "models augmented_size coordinates"]
    projection: Float[np.ndarray, "models size"]
    residual_norm: Float[np.ndarray, "models 1"]


def build_augmented_subspaces(
    triangle: Float[np.ndarray, "coordinates all_columns"], noise: np.ndarray, columns: ColumnIndices
) -> AugmentedSubspaces:
    """Return the subspaces of the `columns` of `triangle`, whose last column is the response.

    `noise` is the rounding error of each column of `triangle`.
    """
    span = orthonormalize_padded(triangle, noise, columns)
    response = triangle[:, -1]
    response_noise = noise[-1]
    projection = span.basis.mT @ response
    residual = response - (span.basis @ projection[:, :, None])[:, :, 0]
    residual_norm = np.linalg.norm(residual, axis=1, keepdims=True)
    residual = np.where(residual_norm > response_noise, residual, 0)
    residual_norm = np.maximum(residual_norm, response_noise)
    basis = np.concatenate([span.basis.mT, (residual / residual_norm)[:, None]], 1)
    return AugmentedSubspaces(span=span, basis=basis, projection=projection, residual_norm=residual_norm)
