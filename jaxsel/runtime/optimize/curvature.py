"""Approximate Hessians for a loss that offers only its gradient. Each class's `evaluate` is an `Objective`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.optimize.newton import ObjectiveEvaluation

DIFFERENCE_STEP = 1e-5
_MIN_CURVATURE_RATIO = 0.2  # Powell's damping limits the observed curvature to this fraction of the predicted one

# Returns the losses and gradients of the problems with the given indices, each at its row of the points. The last
# argument is true for finite-difference probes around the previous points, which must not update any warm start.
GradientFunction = Callable[[np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray]]


class DifferenceCurvature:
    """Hessians by forward differences of the gradient.

    `null_projector` projects on the directions that leave a problem's loss unchanged. They get a curvature of 1.
    """

    def __init__(
        self, compute_gradient: GradientFunction, null_projector: Float[np.ndarray, "problems size size"]
    ) -> None:
        self.compute_gradient = compute_gradient
        self.null_projector = null_projector

    def evaluate(
        self, indices: Int[np.ndarray, " problems"], point: Float[np.ndarray, "problems size"]
    ) -> ObjectiveEvaluation:
        """Evaluate the problems in `indices` at `point`, and at one probe for each parameter that affects the loss."""
        null_projector = self.null_projector[indices]
        probe_problem, probe_axis = np.nonzero(null_projector.diagonal(axis1=1, axis2=2) < 1)
        loss, gradient = self.compute_gradient(indices, point, False)
        probe_point = point[probe_problem] + DIFFERENCE_STEP * np.eye(point.shape[1])[probe_axis]
        _, probe_gradient = self.compute_gradient(indices[probe_problem], probe_point, True)
        differences = np.zeros_like(null_projector)
        with np.errstate(all="ignore"):
            differences[probe_problem, probe_axis] = (probe_gradient - gradient[probe_problem]) / DIFFERENCE_STEP
            hessian = (differences + differences.mT) / 2 + null_projector
        return ObjectiveEvaluation(loss=loss, gradient=gradient, hessian=hessian, unit=np.ones(len(loss)))


class BfgsCurvature:
    """Hessians by BFGS updates of the positive definite `initial_hessian`. Every evaluation reports `unit`."""

    def __init__(
        self, compute_gradient: GradientFunction, initial_hessian: Float[np.ndarray, "problems size size"], unit: float
    ) -> None:
        self.compute_gradient = compute_gradient
        self.hessian = initial_hessian.copy()
        self.unit = unit
        self._previous_point = np.full(initial_hessian.shape[:2], np.nan)
        self._previous_gradient = np.full(initial_hessian.shape[:2], np.nan)

    def evaluate(
        self, indices: Int[np.ndarray, " problems"], point: Float[np.ndarray, "problems size"]
    ) -> ObjectiveEvaluation:
        """Evaluate the problems in `indices` at `point`, and update their Hessians from their previous evaluations."""
        loss, gradient = self.compute_gradient(indices, point, False)
        with np.errstate(all="ignore"):
            hessian = _update_hessian(
                self.hessian[indices],
                step=point - self._previous_point[indices],
                gradient_change=gradient - self._previous_gradient[indices],
            )
        self.hessian[indices] = hessian
        self._previous_point[indices] = point
        self._previous_gradient[indices] = gradient
        return ObjectiveEvaluation(loss=loss, gradient=gradient, hessian=hessian, unit=np.full(len(loss), self.unit))


def _update_hessian(
    hessian: Float[np.ndarray, "problems size size"],
    step: Float[np.ndarray, "problems size"],
    gradient_change: Float[np.ndarray, "problems size"],
) -> Float[np.ndarray, "problems size size"]:
    """Return H + y y' / (s' y) - H s s' H / (s' H s), for the `step` s and the damped `gradient_change` y.

    A problem whose update is not finite, as at its first evaluation, keeps its `hessian` H.
    """
    predicted_change = (hessian @ step[:, :, None])[:, :, 0]
    predicted_curvature = (step * predicted_change).sum(1, keepdims=True)
    observed_curvature = (step * gradient_change).sum(1, keepdims=True)
    # Powell's damping keeps the Hessian positive definite where the loss is not convex.
    observed_weight = np.where(
        observed_curvature < _MIN_CURVATURE_RATIO * predicted_curvature,
        (1 - _MIN_CURVATURE_RATIO) * predicted_curvature / (predicted_curvature - observed_curvature),
        1,
    )
    damped_change = observed_weight * gradient_change + (1 - observed_weight) * predicted_change
    added_vector = damped_change / np.sqrt((step * damped_change).sum(1, keepdims=True))
    subtracted_vector = predicted_change / np.sqrt(predicted_curvature)
    vectors = np.stack([added_vector, subtracted_vector], 2)
    vectors = np.where(np.isfinite(vectors).all((1, 2), keepdims=True), vectors, 0)
    return hessian + vectors @ (vectors * [1, -1]).mT
