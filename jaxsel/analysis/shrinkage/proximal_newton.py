"""The elastic-net path of any family, by proximal Newton steps in all training sets at once.

Each fit minimises `loss(b) + sum(l1 |b|) + sum(l2 b²) / 2`, where l1 and l2 are the penalty weights times the strength.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.shrinkage.loss import CoefficientPath, Coefficients, TrainingLoss
from jaxsel.errors import JaxselError
from jaxsel.solvers.fits import split_into_batches

_MAX_ITERATIONS = 200
_MAX_STEP_HALVINGS = 60
_MAX_HESSIAN_USES = 3  # steps
_MAX_SIGN_UPDATES_PER_COLUMN = 20
_MAX_BATCH_CELLS = 2**15  # strengths times (rows + Hessian entries), to stay in the CPU cache

# Limits on the Newton decrement, relative to the loss at the start of the path.
_COARSE_TOLERANCE = 3e-5
_FINE_TOLERANCE = 1e-16

_ABSOLUTE_TOLERANCE = 1e-14  # the rounding error of the loss and of its gradient
_OBJECTIVE_TOLERANCE = 1e-9  # the relative increase that a step may cause
_OPTIMALITY_TOLERANCE = 1e-6  # the relative excess of a zero coefficient's gradient over its l1 weight
_SUBPROBLEM_TOLERANCE = 1e-9  # the same, in the quadratic subproblem

# A ridge that keeps a Hessian invertible where columns are redundant.
_RELATIVE_RIDGE = 1e-11
_MIN_RIDGE = 1e-100


def compute_newton_path(
    loss: TrainingLoss,
    start: Coefficients,
    l1: Coefficients,
    l2: Coefficients,
    strengths: Float[np.ndarray, " strengths"],
) -> CoefficientPath:
    """Return the minimum of the penalised `loss` at each of the decreasing `strengths`, beginning at `start`.

    The folds serve only to choose a strength, so only the fits to all rows are refined to full precision.
    """
    strength_column = strengths[:, None]
    solver = _ProximalNewtonSolver(loss, start)
    initial_loss = solver.evaluation.loss + _ABSOLUTE_TOLERANCE
    tolerance = _COARSE_TOLERANCE * initial_loss
    path = np.array([solver.minimize(strength * l1, strength * l2, tolerance) for strength in strength_column])

    active_count = int(path[:, 0].any(0).sum())
    batch_size = max(_MAX_BATCH_CELLS // (len(loss.y) + active_count**2), 1)
    for batch in split_into_batches(np.arange(len(path)), batch_size):
        solver = _ProximalNewtonSolver(loss.repeat_full_data(len(batch)), path[batch, 0])
        path[batch, 0] = solver.minimize(
            strength_column[batch] * l1[0], strength_column[batch] * l2[0], _FINE_TOLERANCE * initial_loss[0]
        )
    return path


class _ProximalNewtonSolver:
    """Steps in a working set of columns: those that are non-zero, or would lower the objective by becoming so.

    Each call of `minimize` starts from the coefficients, gradient and Hessian that the previous call ended with.
    """

    def __init__(self, loss: TrainingLoss, start: Coefficients) -> None:
        self.loss = loss
        self.coef = start
        self.evaluation = loss.evaluate(start)
        self.is_working = np.zeros(start.shape[1], bool)
        self.hessian = np.zeros(0)
        self.hessian_use_count = _MAX_HESSIAN_USES

    def minimize(self, l1: Coefficients, l2: Coefficients, tolerance: np.ndarray | float) -> Coefficients:
        """Return the minimum under the weights `l1` and `l2`, to a Newton decrement of at most `tolerance`."""
        for _ in range(_MAX_ITERATIONS):
            self._update_working_set(l1)
            step, decrement = self._compute_step(l1, l2)
            self._take_step(step, l1, l2)
            threshold = l1 * (1 + _OPTIMALITY_TOLERANCE) + _ABSOLUTE_TOLERANCE
            is_entering = (self.coef == 0) & (np.abs(self.evaluation.gradient) > threshold)
            if (decrement <= tolerance).all() and not is_entering.any():
                return self.coef
        raise JaxselError("The penalised fit did not converge. Use a larger `strength`, or another link.")

    def _update_working_set(self, l1: Coefficients) -> None:
        """Recompute the working set and its Hessian, if that is stale or lacks a column whose gradient exceeds `l1`."""
        is_required = ((self.coef != 0) | (np.abs(self.evaluation.gradient) > l1)).any(0)
        if self.hessian_use_count >= _MAX_HESSIAN_USES or (is_required & ~self.is_working).any():
            self.is_working = is_required
            self.hessian = self.loss.compute_hessian(self.evaluation, np.flatnonzero(is_required))
            self.hessian_use_count = 0
        self.hessian_use_count += 1

    def _compute_step(self, l1: Coefficients, l2: Coefficients) -> tuple[Coefficients, Float[np.ndarray, " sets"]]:
        """Return the step s to the minimum of the quadratic model under `l1` and `l2`, and its decrement s'Hs."""
        is_working = self.is_working
        ridge = l2[:, is_working] + _RELATIVE_RIDGE * self.hessian.diagonal(axis1=1, axis2=2) + _MIN_RIDGE
        hessian = self.hessian + np.eye(ridge.shape[1]) * ridge[:, None]
        gradient = (self.evaluation.gradient + l2 * self.coef)[:, is_working]
        start = self.coef[:, is_working]
        working_step = _minimize_quadratic_model(hessian, gradient, start, l1[:, is_working]) - start
        step = np.zeros_like(self.coef)
        step[:, is_working] = working_step
        decrement = (working_step[:, None] @ hessian @ working_step[:, :, None])[:, 0, 0]
        return step, decrement

    def _take_step(self, step: Coefficients, l1: Coefficients, l2: Coefficients) -> None:
        """Move by `step`, which is halved in place for each training set until its objective does not increase."""
        start = self.coef
        objective = self._compute_objective(l1, l2)
        max_objective = objective + _OBJECTIVE_TOLERANCE * np.abs(objective) + _ABSOLUTE_TOLERANCE
        for _ in range(_MAX_STEP_HALVINGS):
            self.coef = start + step
            self.evaluation = self.loss.evaluate(self.coef)
            is_accepted = self._compute_objective(l1, l2) <= max_objective
            if is_accepted.all():
                return
            step[~is_accepted] /= 2

    def _compute_objective(self, l1: Coefficients, l2: Coefficients) -> Float[np.ndarray, " sets"]:
        return self.evaluation.loss + (l1 * np.abs(self.coef) + l2 * self.coef**2 / 2).sum(1)


def _minimize_quadratic_model(
    hessian: Float[np.ndarray, "sets columns columns"], gradient: Coefficients, start: Coefficients, l1: Coefficients
) -> Coefficients:
    """Return the b that minimises `gradient' d + d' hessian d / 2 + sum(l1 |b|)`, where d = b - `start`.

    This is an active-set method. Each step solves for the current signs, and ends where a sign would change.
    """
    coef = start
    model_gradient = gradient
    is_unpenalised = l1 == 0
    sign = np.where((coef == 0) & (np.abs(gradient) > l1), -np.sign(gradient), np.sign(coef))
    for _ in range(_MAX_SIGN_UPDATES_PER_COLUMN * start.shape[1] + 1):
        is_active = (sign != 0) | is_unpenalised
        system = np.where(is_active[:, None] & is_active[:, :, None], hessian, np.eye(is_active.shape[1]))
        active_gradient = (model_gradient + l1 * sign) * is_active
        step = -np.linalg.solve(system, active_gradient[:, :, None])[:, :, 0]

        is_crossing = ~is_unpenalised & (sign * (coef + step) < 0)
        length_to_zero = np.where(is_crossing, -coef / np.where(is_crossing, step, 1), 1)
        step_length = length_to_zero.min(1, keepdims=True, initial=1)
        is_leaving = is_crossing & (length_to_zero == step_length)
        coef = np.where(is_leaving, 0, coef + step_length * step)
        sign = np.where(is_leaving, 0, sign)

        model_gradient = gradient + (hessian @ (coef - start)[:, :, None])[:, :, 0]
        is_full_step = ~is_crossing.any(1, keepdims=True)
        is_entering = is_full_step & ~is_active & (np.abs(model_gradient) > l1 * (1 + _SUBPROBLEM_TOLERANCE))
        if is_full_step.all() and not is_entering.any():
            break
        sign = np.where(is_entering, -np.sign(model_gradient), sign)
    return coef
