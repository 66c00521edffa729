"""The kernel of the Laplace approximation to a generalised linear mixed model's loss, with its gradient.

With eta = q c + Z L u, the loss is

    sum(row losses) + |u|² / 2 + log|I + L'Z'WZL| / 2,

at the u that minimises the first two terms. W holds the rows' observed curvature, as in glmmTMB. Only the mean's
predictor has random effects, so a secondary predictor affects the modes as an auxiliary parameter does. The model axis
is last.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace
from jaxsel.runtime.jets import Order
from jaxsel.solvers.laplace.modes import factorize_hessian, find_modes, may_be_indefinite, split_point
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.auxiliary_loss import compute_auxiliary_loss
from jaxsel.solvers.newton.objective import KernelData, compute_row_losses
from jaxsel.solvers.random_effects.blocks import RandomEffectsMatrix, Vector, add_arrays
from jaxsel.solvers.random_effects.structure import EffectLayout, Grouping

# Relative to the prior's curvature. Below this a mode is about to vanish, and the approximation has no lower bound.
MIN_CURVATURE = 0.03


class MarginalLoss(NamedTuple):
    """The marginal loss of some models. The model axis is last in the kernels, and first on the host."""

    loss: Float[Array, " models"]  # NaN if the modes did not converge, and minus infinity if one is about to vanish
    gradient: Float[Array, "_ _"]
    modes: Float[Array, "_ _"]  # the spherical modes u


def is_needed_for_gradient(order: Order) -> bool:
    """Return whether the derivative of this `order` is at most linear in all variables but the mean's predictor."""
    return sum(order[1:]) < 2


def integrate_by_laplace(
    point: Float[Array, "parameters models"],
    initial_modes: Float[Array, "modes models"],
    data: KernelData,
    grouping: Grouping,
    *,
    likelihood: Likelihood,
    layout: EffectLayout,
) -> MarginalLoss:
    """Return the loss and its gradient at `point`, and the modes that Newton's method finds from `initial_modes`.

    `point` holds the coefficients, the working auxiliary parameters and the entries of L. `data` has one row block.
    """
    xp = get_namespace(point)
    effects = RandomEffectsMatrix(layout=layout, grouping=grouping)
    block = data.blocks
    parameters = split_point(point, data, likelihood)
    entries = parameters.entries
    modes, has_converged = find_modes(parameters, initial_modes, data, effects, likelihood)
    predictors = parameters.compute_predictors(effects, modes)
    rows = compute_row_losses(likelihood, data, block, predictors, parameters.auxiliary, 3, is_needed_for_gradient)
    slope = block.weight * rows.derivative(0)
    curvature = block.weight * rows.derivative(0, 0)
    cross_products, factorization = factorize_hessian(effects, parameters, curvature)
    squared_norm = add_arrays([(part * part).sum(0) for part in modes])
    loss = (block.weight.T @ rows.value)[0] + (squared_norm + factorization.logdet) / 2

    # The determinant's term depends on each row's curvature, and so on its predictor.
    covariance = factorization.compute_sparse_inverse(xp.zeros((0, 0, point.shape[1])))
    predictor_variance = effects.compute_quadratic_forms(effects.apply_factor_to_both_sides(entries, covariance))
    half_leverage = predictor_variance * (block.weight / 2)
    logdet_slope = rows.derivative(0, 0, 0) * half_leverage
    # It also moves with the modes. One adjoint solve carries that back to the parameters.
    adjoint = factorization.solve(effects.apply_factor(entries, effects.rmatvec(logdet_slope), transposed=True))
    row_adjoint = effects.matvec(effects.apply_factor(entries, adjoint))

    # The total derivatives by each row's predictors, and then by the auxiliary parameters.
    row_gradients = [slope + logdet_slope - curvature * row_adjoint]
    for variable in range(1, len(predictors) + likelihood.auxiliary_count):
        loss_gradient = block.weight * (rows.derivative(variable) - rows.derivative(0, variable) * row_adjoint)
        row_gradients.append(loss_gradient + rows.derivative(0, 0, variable) * half_leverage)

    predictor_slices = likelihood.get_predictor_slices(block.q.shape[1])
    gradient = [block.q[:, columns].T @ row_gradient for columns, row_gradient in zip(predictor_slices, row_gradients)]
    if likelihood.auxiliary_count:
        response_loss, response_gradient, _ = compute_auxiliary_loss(
            likelihood, data.response_values, data.response_mean, parameters.auxiliary, 1
        )
        loss = loss + response_loss
        row_sums = [row_gradient.sum(0) for row_gradient in row_gradients[len(predictors) :]]
        gradient.append(response_gradient + xp.stack(row_sums))
    implicit_gradient = _compute_implicit_entry_gradient(effects, modes, adjoint, slope, row_gradients[0])
    gradient.append(implicit_gradient + effects.compute_entry_gradient(entries, cross_products, covariance))

    if may_be_indefinite(likelihood):
        loss = xp.where(factorization.min_curvature < MIN_CURVATURE, -np.inf, loss)
    return MarginalLoss(
        loss=xp.where(has_converged, loss, np.nan), gradient=xp.concatenate(gradient), modes=xp.concatenate(modes)
    )


def _compute_implicit_entry_gradient(
    effects: RandomEffectsMatrix,
    modes: Vector,
    adjoint: Vector,
    slope: Float[Array, "rows models"],
    total_slope: Float[Array, "rows models"],
) -> Float[Array, "entries models"]:
    """Return the part of the gradient by the entries of L that acts through the predictors and the `modes`.

    For the entry (a, b) it is (Z' `total_slope`)[a] . `modes`[b] - (Z' `slope`)[a] . `adjoint`[b].
    """
    group_total_slope = effects.rmatvec(total_slope)
    group_slope = effects.rmatvec(slope)
    derivatives = [
        (group_total_slope[a] * modes[b] - group_slope[a] * adjoint[b]).sum(0) for a, b in effects.layout.entries
    ]
    return get_namespace(total_slope).stack(derivatives)
