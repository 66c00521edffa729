"""Minimise losses that offer a gradient but no Hessian, by up to three stages of the host optimiser.

BFGS starts from an approximate Hessian. Newton's method, on differences of the gradient, takes over the problems on
which BFGS fails. A last Newton step can verify each minimum, and gives its true Hessian.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.linalg import make_positive_definite
from jaxsel.runtime.optimize import host
from jaxsel.runtime.optimize.curvature import BfgsCurvature, DifferenceCurvature, GradientFunction
from jaxsel.runtime.optimize.newton import (
    ObjectiveEvaluation,
    compute_newton_step,
    expand_lower_bounds,
    take_final_step,
)

MIN_INITIAL_CURVATURE = 0.1  # the floor on the eigenvalues of a Hessian from which BFGS starts

_MAX_BFGS_ITERATIONS = 15
_MAX_DRIFTING_BFGS_ITERATIONS = 75
_VERIFIED_BFGS_TOLERANCE_FACTOR = 1e3  # the verifying step gains several digits, so BFGS can stop early
_MIN_IMPROVEMENT = 1e-6  # in the loss, for one minimum to replace another

# A verified minimum has a Newton decrement below the first, or below the second if its step is too long to take.
_MAX_VERIFIED_DECREMENT = 1e-4
_MAX_LONG_STEP_DECREMENT = 1e-6
_MAX_DRIFTING_STEP = 0.1  # in any parameter; a longer step of a drifting problem counts as too long


class _NewtonStage(NamedTuple):
    max_loss_increase: float  # in one step, beyond the rounding error
    max_iterations: int


# The first stage may cut across a curved valley, as near a singular covariance. The second is monotone.
_NEWTON_STAGES = (
    _NewtonStage(max_loss_increase=0.02, max_iterations=40),
    _NewtonStage(max_loss_increase=0.0, max_iterations=100),
)


class Minimum(NamedTuple):
    """Each problem's minimum. `loss` is infinite where none was found."""

    point: Float[np.ndarray, "problems size"]
    loss: Float[np.ndarray, " problems"]
    hessian: Float[np.ndarray, "problems size size"]

    def update_if_lower(self, indices: Int[np.ndarray, " problems"], other: "Minimum") -> Bool[np.ndarray, " problems"]:
        """Overwrite the minima in `indices` with those of `other` that are lower, and return a mask of those."""
        is_lower = other.loss < self.loss[indices] - _MIN_IMPROVEMENT
        for field, other_field in zip(self, other):
            field[indices[is_lower]] = other_field[is_lower]
        return is_lower


class BatchedObjective(NamedTuple):
    """A batch of losses with gradients.

    Attributes:
        compute_gradient: Returns the losses and gradients of some of the problems.
        lower: The lower bounds of the last parameters, which are not coefficients.
        null_projector: Each problem's projector on the directions that leave its loss unchanged.
        loss_tolerance: The rounding error of a loss.
        may_drift: Whether a parameter may move far along an exponential tail, which takes many short steps.
        max_rejections: The largest number of rejected steps in one stage of Newton's method.
    """

    compute_gradient: GradientFunction
    lower: Float[np.ndarray, " bounded"]
    null_projector: Float[np.ndarray, "problems size size"]
    loss_tolerance: float
    may_drift: bool = False
    max_rejections: float = np.inf

    def select(self, indices: Int[np.ndarray, " problems"]) -> "BatchedObjective":
        """Return the objective of the problems in `indices`."""

        def compute_gradient(subset: np.ndarray, point: np.ndarray, is_probe: bool) -> tuple[np.ndarray, np.ndarray]:
            return self.compute_gradient(indices[subset], point, is_probe)

        return self._replace(compute_gradient=compute_gradient, null_projector=self.null_projector[indices])

    def evaluate_with_hessian(
        self, indices: Int[np.ndarray, " problems"], point: Float[np.ndarray, "problems size"]
    ) -> ObjectiveEvaluation:
        """Evaluate the problems in `indices` at `point`, with Hessians from differences of the gradient."""
        return DifferenceCurvature(self.compute_gradient, self.null_projector).evaluate(indices, point)

    def minimize_from_cold_start(self, start: Float[np.ndarray, "problems size"]) -> Minimum:
        """Return the verified minima from `start`, where no approximate Hessian is known."""
        if not self.may_drift:
            return self.minimize(start, None, verify=True)
        hessian = self.evaluate_with_hessian(np.arange(len(start)), start).hessian
        return self.minimize(start, make_positive_definite(hessian, MIN_INITIAL_CURVATURE), verify=True)

    @np.errstate(all="ignore")  # a step that overflows is rejected for its non-finite values
    def minimize(
        self,
        start: Float[np.ndarray, "problems size"],
        initial_hessian: Float[np.ndarray, "problems size size"] | None,
        verify: bool,
    ) -> Minimum:
        """Return the minima from `start`, by BFGS if there is a positive definite `initial_hessian`.

        The result has the true Hessians only with `verify`. A minimum that fails verification is resumed once.
        """
        if initial_hessian is None:
            hessian = np.zeros_like(self.null_projector)
            minimum = Minimum(point=start.copy(), loss=np.full(len(start), np.inf), hessian=hessian)
        else:
            minimum = self._run_bfgs(start, initial_hessian, verify)
        pending = np.arange(len(start))
        for is_last_attempt in (False, True):
            self._run_newton(minimum, pending)
            converged = pending[minimum.loss[pending] < np.inf]
            if not verify or not len(converged):
                break
            pending = self._verify_minima(minimum, converged, is_last_attempt)
            if not len(pending):
                break
        return minimum

    def _run_bfgs(self, start: np.ndarray, initial_hessian: np.ndarray, will_verify: bool) -> Minimum:
        """Return the minima that BFGS reaches from `start`, with its approximate Hessians."""
        unit = _VERIFIED_BFGS_TOLERANCE_FACTOR if will_verify else 1.0
        curvature = BfgsCurvature(self.compute_gradient, initial_hessian, unit)
        options = host.OptimizerOptions(
            max_iterations=_MAX_DRIFTING_BFGS_ITERATIONS if self.may_drift else _MAX_BFGS_ITERATIONS,
            loss_tolerance=self.loss_tolerance,
        )
        result = host.minimize(curvature.evaluate, start, options, self.lower)
        return Minimum(point=result.point, loss=result.loss, hessian=curvature.hessian)

    def _run_newton(self, minimum: Minimum, indices: np.ndarray) -> None:
        """Update `minimum` by Newton's method for the problems in `indices` that have not converged."""
        for stage in _NEWTON_STAGES:
            unconverged = indices[minimum.loss[indices] == np.inf]
            if not len(unconverged):
                return
            options = host.OptimizerOptions(
                max_iterations=stage.max_iterations,
                loss_tolerance=self.loss_tolerance + stage.max_loss_increase,
                max_rejections=self.max_rejections,
                extrapolate_steps=self.may_drift,
            )
            objective = self.select(unconverged).evaluate_with_hessian
            result = host.minimize(objective, minimum.point[unconverged], options, self.lower)
            minimum.point[unconverged] = result.point
            minimum.loss[unconverged] = result.loss

    def _verify_minima(self, minimum: Minimum, indices: np.ndarray, is_last_attempt: bool) -> np.ndarray:
        """Update `minimum` by one Newton step for the problems in `indices`, and return those that must be resumed."""
        evaluation = self.evaluate_with_hessian(indices, minimum.point[indices])
        is_finite = np.isfinite(evaluation.hessian).all((1, 2)) & np.isfinite(evaluation.loss)
        minimum.loss[indices[~is_finite]] = np.inf
        indices = indices[is_finite]
        evaluation = evaluation.select(is_finite)

        point = minimum.point[indices]
        step, decrement = compute_newton_step(evaluation, point <= expand_lower_bounds(point, self.lower))
        new_point, is_too_long = take_final_step(point, step, self.lower)
        if self.may_drift:
            is_too_long |= np.abs(step).max(1) > _MAX_DRIFTING_STEP
        is_strict = is_too_long & (not is_last_attempt)
        is_verified = decrement < np.where(is_strict, _MAX_LONG_STEP_DECREMENT, _MAX_VERIFIED_DECREMENT)
        minimum.hessian[indices] = evaluation.hessian
        minimum.loss[indices] = np.where(is_verified, evaluation.loss - decrement / 2, np.inf)
        minimum.point[indices[is_verified]] = new_point[is_verified]
        return indices[~is_verified]
