"""The contribution of the random effects to a row's linear predictor and to its variance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.design.random import GroupedRows
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.jets import create_variables
from jaxsel.solvers.fits import ParameterEstimates
from jaxsel.solvers.random_effects.prediction_error import JointCovariance

_MAX_BATCH_ENTRIES = 2**20  # in the arrays of one call to `compute_group_effects`


class GroupEffects(NamedTuple):
    """The sum of each row's conditional modes, and the variance that the random effects add to each predictor."""

    value: Float[np.ndarray, "models rows"]
    added_variances: list[Float[np.ndarray, "models rows"]]


def choose_batch_size(problem: Problem, slot_count: int, row_count: int) -> int:
    """Return how many models with `slot_count` columns to pass to `compute_group_effects` for `row_count` rows."""
    layout = problem.structure.layout
    crossed_effect_count = sum(layout.sizes[layout.nested_count :])
    design_entry_count = (problem.row_count + row_count) * (slot_count + 1)
    factor_entry_count = sum(layout.sizes) * (crossed_effect_count + slot_count + 1)
    return max(_MAX_BATCH_ENTRIES // (design_entry_count + factor_entry_count), 1)


def compute_group_effects(
    problem: Problem, estimates: ParameterEstimates, terms: Sequence[GroupedRows], designs: Sequence[np.ndarray]
) -> GroupEffects:
    """Return the random effects at the rows of `terms`, for predictors with the standardised rows in `designs`.

    A fitted group adds Var(z'b) + 2 Cov(x'β, z'b), where b is the error of its modes and β that of the coefficients.
    Any other group adds the variance between groups.
    """
    value, between_variance = problem.structure.evaluate_effects(estimates, terms)
    has_fitted_group = any((term.codes >= 0).any() for term in terms)
    if not has_fitted_group:
        return GroupEffects(value=value, added_variances=[between_variance for _ in designs])

    # Under quasi-likelihood the modes are those of the likelihood, and c-hat scales the whole covariance.
    overdispersion = problem.dispersion or 1.0
    joint_covariance = _build_joint_covariance(problem, estimates, overdispersion)
    mode_variance, mode_coefficient_covariance = joint_covariance.evaluate_rows(terms)
    added_variances = []
    for x in designs:
        covariance = np.einsum("mrk,rkm->mr", _transform_rows(estimates, x), mode_coefficient_covariance)
        added_variances.append(between_variance + overdispersion * (mode_variance.T + 2 * covariance))
    return GroupEffects(value=value, added_variances=added_variances)


def _transform_rows(
    estimates: ParameterEstimates, x: Float[np.ndarray, "rows columns"]
) -> Float[np.ndarray, "models rows slots"]:
    """Return the standardised rows `x` in the coordinates of `estimates.cov`."""
    model_x = x.T[estimates.columns].mT * (estimates.columns >= 0)[:, None]
    return model_x if estimates.basis_transform is None else model_x @ estimates.basis_transform


def _build_joint_covariance(problem: Problem, estimates: ParameterEstimates, overdispersion: float) -> JointCovariance:
    """Return the joint covariance of the coefficients and modes of `estimates`, divided by `overdispersion`."""
    assert estimates.factor_entries is not None
    is_used = problem.outcome.weights > 0
    designs = problem.design.coding.split_by_predictor(problem.scaling.standardize(problem.design.x[is_used]))
    curvatures = _compute_curvatures(problem, estimates, designs)
    cross_curvature = _transform_rows(estimates, designs[0]) * curvatures[0][:, :, None]
    for x, curvature in zip(designs[1:], curvatures[1:]):
        cross_curvature += _transform_rows(estimates, x) * curvature[:, :, None]
    coefficient_covariance = estimates.cov * (estimates.covariance_scale / overdispersion)[:, None, None]
    return JointCovariance(  # takes the model axis last
        structure=problem.structure,
        entries=estimates.factor_entries.T,
        curvature=curvatures[0].T,
        cross_curvature=cross_curvature.transpose(1, 2, 0),
        coefficient_covariance=coefficient_covariance.transpose(1, 2, 0),
    )


def _compute_curvatures(
    problem: Problem, estimates: ParameterEstimates, designs: list[np.ndarray]
) -> list[Float[np.ndarray, "models fitted_rows"]]:
    """Return ∂²loss / ∂η₀ ∂ηₖ of each fitted row at `estimates`, where η₀ is the mean's predictor.

    `designs` holds the standardised fitted rows of each predictor ηₖ.
    """
    is_used = problem.outcome.weights > 0
    outcome = problem.outcome.select(is_used)
    predictors = [(estimates.coef[:, None] @ x.T[estimates.columns])[:, 0] for x in designs]
    modes, _ = problem.structure.evaluate_effects(estimates, [random.fitted for random in problem.design.random])
    predictors[0] += (modes + problem.design.offset)[:, is_used] + problem.scaling.response_shift

    parameters = [parameter[:, None] for parameter in estimates.auxiliary_parameters]
    auxiliary = parameters if problem.family.auxiliary else []
    dispersion = parameters[0] if problem.profiles_dispersion else 1.0
    jets = create_variables(predictors, max_order=2)
    loss = problem.family.compute_row_loss(outcome.y, outcome.trials, jets, auxiliary)
    weights = np.broadcast_to(outcome.weights / dispersion, predictors[0].shape)
    return [weights * loss.derivative(0, index) for index in range(len(designs))]
