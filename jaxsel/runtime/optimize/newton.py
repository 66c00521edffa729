"""The linear algebra of one Newton step, for a batch of problems with lower bounds.

A problem's parameters are its coefficients, which are unbounded and scaled to a curvature near 1, followed by its
bounded parameters, which are on logarithmic or similar scales.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.linalg import sweep

MAX_UNCHECKED_STEP = 0.02  # the largest change in a bounded parameter that is accepted without evaluating the loss

_MIN_RELATIVE_CURVATURE = 1e-14  # relative to the largest eigenvalue
_MIN_DEFINITE_PIVOT = 100 * _MIN_RELATIVE_CURVATURE  # on a unit diagonal
_MIN_EIGENVALUE_SCALE = 1e-100  # avoids division by zero for a Hessian of zeros
_SADDLE_TOLERANCE = 1e-7  # the smallest negative curvature that marks a saddle, relative to the largest eigenvalue
_MIN_SADDLE_STEP = 0.3  # in standard errors
_MIN_PROFILED_PIVOT = 1e-9  # on a unit diagonal
_PROFILE_RIDGE = 1e-6  # lets a semidefinite profiled Hessian pass the test for definiteness

# The sweep operator is faster than LAPACK only on many small matrices.
_MAX_SWEEP_SIZE = 6
_MIN_SWEEP_BATCH_SIZE = 128


class ObjectiveEvaluation(NamedTuple):
    """The quadratic model of each problem's loss. `unit` is the change in `loss` for one unit of log-likelihood."""

    loss: Float[np.ndarray, " problems"]
    gradient: Float[np.ndarray, "problems size"]
    hessian: Float[np.ndarray, "problems size size"]
    unit: Float[np.ndarray, " problems"]

    def select(self, mask: Bool[np.ndarray, " problems"]) -> "ObjectiveEvaluation":
        """Return the evaluations of the problems in `mask`."""
        return ObjectiveEvaluation(
            loss=self.loss[mask], gradient=self.gradient[mask], hessian=self.hessian[mask], unit=self.unit[mask]
        )


# Evaluates the problems with the given indices, each at its row of the points.
Objective = Callable[[Int[np.ndarray, " problems"], Float[np.ndarray, "problems size"]], ObjectiveEvaluation]


def expand_lower_bounds(
    point: Float[np.ndarray, "problems size"], lower: Float[np.ndarray, " bounded"]
) -> Float[np.ndarray, " size"]:
    """Return a bound for every column of `point`: minus infinity for the coefficients, then `lower`."""
    coefficient_count = point.shape[1] - len(lower)
    return np.concatenate([np.full(coefficient_count, -np.inf), lower])


def take_final_step(
    point: Float[np.ndarray, "problems size"],
    step: Float[np.ndarray, "problems size"],
    lower: Float[np.ndarray, " bounded"],
) -> tuple[Float[np.ndarray, "problems size"], Bool[np.ndarray, " problems"]]:
    """Return `point + step` within the bounds `lower`, and a mask of the steps that were too long to take.

    No evaluation follows this step, so a long one, which could leave a curved valley, keeps its `point`.
    """
    coefficient_count = point.shape[1] - len(lower)
    new_point = np.maximum(point + step, expand_lower_bounds(point, lower))
    is_too_long = np.abs(new_point - point)[:, coefficient_count:].max(1, initial=0) > MAX_UNCHECKED_STEP
    return np.where(is_too_long[:, None], point, new_point), is_too_long


def compute_newton_step(
    evaluation: ObjectiveEvaluation, is_at_bound: Bool[np.ndarray, "problems size"]
) -> tuple[Float[np.ndarray, "problems size"], Float[np.ndarray, " problems"]]:
    """Return the step -inv(H) g of `evaluation`, and the decrement g' inv(H) g in units of log-likelihood.

    The decrement is twice the predicted gain. A parameter in `is_at_bound` is fixed if its gradient points outwards.
    """
    is_free = ~(is_at_bound & (evaluation.gradient >= 0))
    gradient = evaluation.gradient * is_free
    hessian = evaluation.hessian if is_free.all() else restrict_hessian(evaluation.hessian, is_free)
    with np.errstate(all="ignore"):
        inverse, min_pivot = invert_with_pivots(hessian)
        step = -(inverse @ gradient[:, :, None])[:, :, 0]
    decrement = -(step * gradient).sum(1) / evaluation.unit
    is_indefinite = ~(min_pivot > _MIN_DEFINITE_PIVOT)
    if is_indefinite.any():
        step[is_indefinite], decrement[is_indefinite] = _compute_saddle_free_step(
            hessian[is_indefinite], gradient[is_indefinite], evaluation.unit[is_indefinite]
        )
    return step, decrement


def _compute_saddle_free_step(
    hessian: Float[np.ndarray, "problems size size"],
    gradient: Float[np.ndarray, "problems size"],
    unit: Float[np.ndarray, " problems"],
) -> tuple[Float[np.ndarray, "problems size"], Float[np.ndarray, " problems"]]:
    """Return the step and decrement with the eigenvalues of `hessian` replaced by their absolute values.

    The step has a minimum length along negative curvature, so that it leaves a saddle even where `gradient` is zero.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    max_eigenvalue = np.maximum(np.abs(eigenvalues).max(1, keepdims=True), _MIN_EIGENVALUE_SCALE)
    curvature = np.maximum(np.abs(eigenvalues), _MIN_RELATIVE_CURVATURE * max_eigenvalue)
    is_negative = eigenvalues < -_SADDLE_TOLERANCE * max_eigenvalue
    min_slope = np.where(is_negative, _MIN_SADDLE_STEP * np.sqrt(unit[:, None] * curvature), 0)
    slope = (gradient[:, None] @ eigenvectors)[:, 0]
    slope = np.copysign(np.maximum(np.abs(slope), min_slope), slope)
    step = -(eigenvectors @ (slope / curvature)[:, :, None])[:, :, 0]
    decrement = (slope**2 / curvature).sum(1) / unit
    return step, decrement


def restrict_hessian(
    hessian: Float[np.ndarray, "problems size size"], is_free: Bool[np.ndarray, "problems size"]
) -> Float[np.ndarray, "problems size size"]:
    """Return `hessian` with the identity's rows and columns for the parameters outside `is_free`."""
    return np.where(is_free[:, None] & is_free[:, :, None], hessian, np.eye(is_free.shape[1]))


def invert_with_pivots(
    matrices: Float[np.ndarray, "problems size size"],
) -> tuple[Float[np.ndarray, "problems size size"], Float[np.ndarray, " problems"]]:
    """Return the inverses of the symmetric `matrices`, and each one's smallest pivot on a unit diagonal.

    That pivot is positive if the matrix is positive definite.
    """
    size = matrices.shape[1]
    scale = np.abs(matrices.diagonal(axis1=1, axis2=2)) ** -0.5
    outer_scale = scale[:, None] * scale[:, :, None]
    scaled = matrices * outer_scale
    if size > _MAX_SWEEP_SIZE or len(matrices) < _MIN_SWEEP_BATCH_SIZE:
        # NumPy raises for the whole batch if one matrix is not positive definite. The sweep below does not.
        with suppress(np.linalg.LinAlgError):
            root_pivots = np.linalg.cholesky(scaled).diagonal(axis1=1, axis2=2)
            return np.linalg.inv(scaled) * outer_scale, root_pivots.min(1, initial=1) ** 2
    swept, pivots = sweep(np.ascontiguousarray(scaled.transpose(1, 2, 0)), size)
    return -swept.transpose(2, 0, 1) * outer_scale, pivots.min(0, initial=1)


@np.errstate(all="ignore")
def profile_hessian(
    hessian: Float[np.ndarray, "problems full_size full_size"], size: int
) -> Float[np.ndarray, "problems size size"]:
    """Return the Hessian of the first `size` parameters with the others profiled out: A - B' inv(C) B.

    Here `hessian` is [[A, B'], [B, C]]. The result is A where C is singular or the Schur complement is indefinite.
    """
    leading_block = hessian[:, :size, :size]
    cross_block = hessian[:, size:, :size]
    trailing_inverse, trailing_pivot = invert_with_pivots(hessian[:, size:, size:])
    complement = leading_block - cross_block.mT @ trailing_inverse @ cross_block
    _, complement_pivot = invert_with_pivots(complement + _PROFILE_RIDGE * np.eye(size))
    is_valid = (trailing_pivot > _MIN_PROFILED_PIVOT) & (complement_pivot > 0)
    return np.where(is_valid[:, None, None], complement, leading_block)
