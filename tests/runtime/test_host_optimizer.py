"""The host optimiser, with each source of curvature and each step rule."""

import numpy as np
import pytest

from jaxsel.runtime.optimize.curvature import BfgsCurvature, DifferenceCurvature
from jaxsel.runtime.optimize.host import OptimizerOptions, minimize
from jaxsel.runtime.optimize.newton import ObjectiveEvaluation

# Problem i has the loss sum(exp(x) - MEANS[i] x), with its minimum at x = log(MEANS[i]).
MEANS = np.array([[1.0, 1.0], [0.5, 2.0], [3.0, 0.2]])
START = np.zeros(MEANS.shape)
MIN_LOSS = (MEANS - MEANS * np.log(MEANS)).sum(1)


def compute_gradient(indices, point, is_probe=False):
    return (np.exp(point) - MEANS[indices] * point).sum(1), np.exp(point) - MEANS[indices]


def evaluate_exactly(indices, point):
    loss, gradient = compute_gradient(indices, point)
    hessian = np.exp(point)[:, None] * np.eye(2)
    return ObjectiveEvaluation(loss=loss, gradient=gradient, hessian=hessian, unit=np.ones(len(loss)))


def create_objective(curvature):
    if curvature == "bfgs":
        return BfgsCurvature(compute_gradient, np.tile(np.eye(2), (3, 1, 1)), unit=1.0).evaluate
    if curvature == "differences":
        return DifferenceCurvature(compute_gradient, null_projector=np.zeros((3, 2, 2))).evaluate
    return evaluate_exactly


@pytest.mark.parametrize("is_damped", [True, False])
@pytest.mark.parametrize("curvature", ["exact", "bfgs", "differences"])
def test_every_curvature_and_step_rule_finds_the_minima(curvature, is_damped):
    result = minimize(create_objective(curvature), START, OptimizerOptions(is_damped=is_damped, step_tolerance=1e-12))
    np.testing.assert_allclose(result.point, np.log(MEANS), atol=1e-5)
    np.testing.assert_allclose(result.loss, MIN_LOSS, atol=1e-9)


@pytest.mark.parametrize("is_damped", [True, False])
def test_converged_problems_leave_the_batch_and_unconverged_ones_have_infinite_loss(is_damped):
    evaluated_indices = []

    def record_evaluation(indices, point):
        evaluated_indices.append(indices.tolist())
        return evaluate_exactly(indices, point)

    result = minimize(record_evaluation, START, OptimizerOptions(is_damped=is_damped, max_iterations=2))
    assert evaluated_indices == [[0, 1, 2], [1, 2]]
    assert result.loss.tolist() == [MIN_LOSS[0], np.inf, np.inf]


def test_lower_bound_applies_to_the_last_parameters():
    result = minimize(evaluate_exactly, START, OptimizerOptions(), lower=np.array([-0.25]))
    np.testing.assert_allclose(result.point, np.maximum(np.log(MEANS), [-np.inf, -0.25]), atol=1e-5)


def test_lower_bound_with_full_steps_raises():
    with pytest.raises(ValueError, match="is_damped"):
        minimize(evaluate_exactly, START, OptimizerOptions(is_damped=False), lower=np.zeros(1))


def test_start_above_max_initial_loss_fails():
    start = np.array([[0.0, 0.0], [0.0, 0.0], [5.0, 5.0]])
    result = minimize(evaluate_exactly, start, OptimizerOptions(max_initial_loss=10.0))
    assert np.isfinite(result.loss).tolist() == [True, True, False]


def test_damped_steps_leave_a_saddle_with_zero_gradient():
    def evaluate_double_well(indices, point):
        return ObjectiveEvaluation(
            loss=((point**2 - 1) ** 2).sum(1),
            gradient=4 * point * (point**2 - 1),
            hessian=(12 * point**2 - 4)[:, :, None],
            unit=np.ones(len(indices)),
        )

    result = minimize(evaluate_double_well, np.zeros((1, 1)), OptimizerOptions())
    np.testing.assert_allclose(np.abs(result.point), 1, atol=1e-5)
