"""The optimiser on the host: Newton-type iterations on a batch of problems, in NumPy.

`minimize` is the only loop. Its `objective` supplies the curvature: the exact Hessian, or an approximation from
`curvature.py`. Its `options` select damped or full steps. A problem leaves the batch as soon as it ends.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.optimize.newton import (
    Objective,
    ObjectiveEvaluation,
    compute_newton_step,
    expand_lower_bounds,
    take_final_step,
)

_NO_BOUNDS = np.zeros(0)

_MAX_BOUNDED_STEP = 2.0  # in a bounded parameter
_BACKTRACKING_FACTOR = 0.3
_MIN_STEP_LENGTH = 1e-12  # as a fraction of the full step
_RELATIVE_LOSS_TOLERANCE = 1e-13

# On an exponential tail, successive steps are nearly equal and each decrement is 1 / e of the previous one.
_STEP_EXPANSION_FACTOR = 4.0
_MAX_TAIL_STEP_CHANGE = 0.1  # relative to the previous step
_MAX_TAIL_DECREMENT_RATIO = 0.45
_MAX_TAIL_DECREMENT = 0.1  # in units of log-likelihood


class OptimizerOptions(NamedTuple):
    """The limits and tolerances of `minimize`.

    Attributes:
        max_iterations: The largest number of evaluations of one problem.
        step_tolerance: A problem converges when its squared step, divided by the evaluation's `unit`, is below this.
            With damped steps its Newton decrement must be below this too.
        is_damped: Whether to use backtracking, bounds and a saddle-free step. Otherwise every full Newton step is
            taken, at a fraction of the overhead, and the options below are unused. That suits a convex loss whose
            Hessians are all nonsingular.
        decrement_tolerance: A problem also converges when its Newton decrement is below this, whatever its step. This
            ends a diverging estimate, which takes long steps for little gain.
        loss_tolerance: The largest increase in the loss that a step may cause, usually the loss's rounding error.
        max_initial_loss: A problem whose starting loss exceeds this fails at once.
        max_rejections: A problem fails when more of its steps than this have been rejected.
        extrapolate_steps: Whether to lengthen the steps along an exponential tail of the loss.
    """

    max_iterations: int = 200
    step_tolerance: float = 1e-6
    is_damped: bool = True
    decrement_tolerance: float = 1e-10
    loss_tolerance: float = 0.0
    max_initial_loss: float = np.inf
    max_rejections: float = np.inf
    extrapolate_steps: bool = False


class OptimizerResult(NamedTuple):
    """Each problem's final point and its loss. The loss is infinite if the problem did not converge."""

    point: Float[np.ndarray, "problems size"]
    loss: Float[np.ndarray, " problems"]


def minimize(
    objective: Objective,
    start: Float[np.ndarray, "problems size"],
    options: OptimizerOptions,
    lower: Float[np.ndarray, " bounded"] = _NO_BOUNDS,
) -> OptimizerResult:
    """Minimise each problem of `objective` from its row of `start`.

    `objective` receives the ascending indices of the unfinished problems, and their points. `lower` bounds the last
    parameters and needs damped steps. A problem whose loss reaches minus infinity fails.
    """
    if len(lower) and not options.is_damped:
        raise ValueError("lower bounds require options.is_damped=True")
    step_rule = _DampedSteps(start, lower, options) if options.is_damped else _FullSteps(start, options)
    active = np.arange(len(start))
    for _ in range(options.max_iterations):
        if not len(active):
            break
        trial_point = step_rule.propose_points(active)
        is_unfinished = step_rule.update_state(active, trial_point, objective(active, trial_point))
        active = active[is_unfinished]
    return OptimizerResult(point=step_rule.point, loss=np.where(step_rule.has_converged, step_rule.loss, np.inf))


class _FullSteps:
    """Undamped Newton steps. The loss is that of the last evaluation, one negligible step before the final point."""

    def __init__(self, start: Float[np.ndarray, "problems size"], options: OptimizerOptions) -> None:
        self.step_tolerance = options.step_tolerance
        self.point = start.copy()
        self.loss = np.empty(len(start))
        self.has_converged = np.zeros(len(start), bool)

    def propose_points(self, active: Int[np.ndarray, " active"]) -> Float[np.ndarray, "active size"]:
        """Return the points at which to evaluate the `active` problems next."""
        return self.point.take(active, axis=0)

    def update_state(
        self,
        active: Int[np.ndarray, " active"],
        trial_point: Float[np.ndarray, "active size"],
        evaluation: ObjectiveEvaluation,
    ) -> Bool[np.ndarray, " active"]:
        """Step from `trial_point`, and return a mask of the `active` problems that continue."""
        step = np.linalg.solve(evaluation.hessian, evaluation.gradient[:, :, None])[:, :, 0]
        self.point[active] = trial_point - step
        squared_step = (step * step).sum(1) / evaluation.unit
        is_unfinished = squared_step > self.step_tolerance
        if not is_unfinished.all():
            self.loss[active] = evaluation.loss
            # A NaN step or a negative unit ends the problem without convergence.
            self.has_converged[active] = ~is_unfinished & (squared_step >= 0) & np.isfinite(evaluation.loss)
        return is_unfinished


class _DampedSteps:
    """Projected Newton steps with backtracking. `point` and `loss` belong to each problem's last accepted step."""

    def __init__(
        self, start: Float[np.ndarray, "problems size"], lower: Float[np.ndarray, " bounded"], options: OptimizerOptions
    ) -> None:
        problem_count = len(start)
        self.options = options
        self.coefficient_count = start.shape[1] - len(lower)
        self.lower = expand_lower_bounds(start, lower)
        self.point = np.maximum(start, self.lower)
        self.loss = np.full(problem_count, options.max_initial_loss, float)
        self.step = np.zeros_like(start)
        self.step_length = np.zeros(problem_count)  # as a fraction of `step`
        self.previous_decrement = np.full(problem_count, np.inf)
        self.rejection_count = np.zeros(problem_count, int)
        self.has_converged = np.zeros(problem_count, bool)

    def propose_points(self, active: Int[np.ndarray, " active"]) -> Float[np.ndarray, "active size"]:
        """Return the points at which to evaluate the `active` problems next."""
        return np.maximum(self.point[active] + self.step_length[active, None] * self.step[active], self.lower)

    def update_state(
        self,
        active: Int[np.ndarray, " active"],
        trial_point: Float[np.ndarray, "active size"],
        evaluation: ObjectiveEvaluation,
    ) -> Bool[np.ndarray, " active"]:
        """Accept or reject each `trial_point`, and return a mask of the `active` problems that continue."""
        is_accepted = self._is_acceptable(active, evaluation)
        if is_accepted.all():
            self._accept_points(active, trial_point, evaluation)
        else:
            self._shorten_steps(active[~is_accepted], evaluation.loss[~is_accepted])
            self._accept_points(active[is_accepted], trial_point[is_accepted], evaluation.select(is_accepted))
        return (
            ~self.has_converged[active]
            & (self.step_length[active] > _MIN_STEP_LENGTH)
            & (self.rejection_count[active] <= self.options.max_rejections)
        )

    def _is_acceptable(self, indices: np.ndarray, evaluation: ObjectiveEvaluation) -> np.ndarray:
        """Return a mask of the problems in `indices` whose `evaluation` is finite and has no higher loss."""
        loss = evaluation.loss
        is_finite_parameter = np.isfinite(evaluation.gradient) & np.isfinite(evaluation.hessian.diagonal(0, 1, 2))
        max_loss = self.loss[indices] + self.options.loss_tolerance + _RELATIVE_LOSS_TOLERANCE * np.abs(loss)
        return np.isfinite(loss) & is_finite_parameter.all(1) & (loss <= max_loss)

    def _shorten_steps(self, indices: np.ndarray, trial_loss: np.ndarray) -> None:
        """Backtrack the problems in `indices`, and end those whose `trial_loss` is unbounded below."""
        self.step_length[indices] *= np.where(trial_loss == -np.inf, 0, _BACKTRACKING_FACTOR)
        self.rejection_count[indices] += 1

    def _accept_points(self, indices: np.ndarray, point: np.ndarray, evaluation: ObjectiveEvaluation) -> None:
        """Move the problems in `indices` to `point`, compute their next steps and test for convergence."""
        options = self.options
        step, decrement = compute_newton_step(evaluation, point <= self.lower)
        step_length = _MAX_BOUNDED_STEP / np.abs(step[:, self.coefficient_count :]).max(1, initial=_MAX_BOUNDED_STEP)
        if options.extrapolate_steps:
            step_length *= np.where(self._is_on_exponential_tail(indices, step, decrement), _STEP_EXPANSION_FACTOR, 1)
            self.previous_decrement[indices] = decrement
        self.point[indices] = point
        self.loss[indices] = evaluation.loss
        self.step[indices] = step
        self.step_length[indices] = step_length

        is_step_small = np.maximum(decrement, (step**2).sum(1) / evaluation.unit) < options.step_tolerance
        has_converged = is_step_small | (decrement < options.decrement_tolerance)
        if has_converged.any():
            converged = indices[has_converged]
            lower = self.lower[self.coefficient_count :]
            self.point[converged], _ = take_final_step(point[has_converged], step[has_converged], lower)
            self.loss[converged] -= (decrement * evaluation.unit)[has_converged] / 2
            self.has_converged[converged] = True

    def _is_on_exponential_tail(self, indices: np.ndarray, step: np.ndarray, decrement: np.ndarray) -> np.ndarray:
        """Return a mask of the problems in `indices` whose `step` repeats while their `decrement` decays."""
        previous_step = self.step[indices]
        step_change = np.linalg.norm(step - previous_step, axis=1)
        is_repeated = step_change < _MAX_TAIL_STEP_CHANGE * np.linalg.norm(previous_step, axis=1)
        max_decrement = np.minimum(_MAX_TAIL_DECREMENT_RATIO * self.previous_decrement[indices], _MAX_TAIL_DECREMENT)
        return is_repeated & (decrement < max_decrement)
