"""Fit GLMMs entirely on an accelerator: BFGS on the Laplace approximation, then one verifying Newton step.

A *scaled point* holds a model's coefficients and working variance parameters, scaled to a curvature near 1. The
likelihood has no auxiliary parameters. The model axis is last.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.backend import Array
from jaxsel.runtime.optimize.curvature import DIFFERENCE_STEP
from jaxsel.runtime.optimize.device import minimize_bfgs, multiply_symmetric
from jaxsel.runtime.optimize.newton import MAX_UNCHECKED_STEP
from jaxsel.solvers.laplace.approximation import MarginalLoss, integrate_by_laplace
from jaxsel.solvers.laplace.batch import BOUNDED_PARAMETER_RIDGE, SharedStart
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.objective import KernelData
from jaxsel.solvers.newton.quasi_newton import (
    MAX_VARIANCE_INFLATION,
    MIN_PIVOT,
    ColumnSlots,
    KernelResult,
    QuadraticApproximation,
)
from jaxsel.solvers.random_effects.structure import EffectLayout, Grouping

# The tolerance on the Newton decrement, in units of log-likelihood.
_DECREMENT_TOLERANCE_PER_ROW = 1e-8
_MAX_DECREMENT_TOLERANCE = 1e-5
_BFGS_TOLERANCE_FACTOR = 4


def fit_bfgs(
    columns: Int[Array, "size models"],
    data: KernelData,
    grouping: Grouping,
    quadratic: QuadraticApproximation,
    initial_modes: Float[Array, " modes"],
    max_group_information: Float[Array, " entries"],
    *,
    likelihood: Likelihood,
    layout: EffectLayout,
) -> KernelResult:
    """Fit the models with these `columns`, from the minimum of `quadratic` and from `initial_modes`.

    Slot j of `columns` holds column j or -1. The result's point holds the coefficients, then the working parameters
    of the diagonal of L, which are exactly 0 on the boundary.
    """
    import jax
    import jax.numpy as jnp

    size, model_count = columns.shape
    entry_count = len(max_group_information)
    to_shared = quadratic.triangle
    slots = ColumnSlots(jnp.concatenate([columns, jnp.zeros((entry_count, model_count), int)]), is_aligned=True)
    lower = np.r_[np.full(size, -np.inf), layout.lower][:, None]

    def evaluate_loss(point: Array, modes: Array) -> MarginalLoss:
        coef, working = jnp.split(to_shared @ point, [len(to_shared) - entry_count])
        entries, entry_derivatives = layout.compute_factor_entries(working.T, max_group_information)
        shared_point = jnp.concatenate([coef, entries.T])
        result = integrate_by_laplace(shared_point, modes, data, grouping, likelihood=likelihood, layout=layout)
        shared_gradient = result.gradient.at[-entry_count:].multiply(entry_derivatives.T)
        return result._replace(gradient=slots.gather(to_shared.T @ shared_gradient))

    def is_bound_active(point: Array, gradient: Array) -> Array:
        return (point <= lower) & (gradient > 0)

    def compute_projected_gradient(point: Array, modes: Array) -> tuple[Array, Array]:
        loss, gradient, modes = evaluate_loss(point, modes)
        # BFGS sees no losses, so the last term marks a non-finite loss with a NaN gradient.
        return jnp.where(is_bound_active(point, gradient), 0, gradient) + 0 * loss, modes

    initial_inverse, initial_pivot = slots.invert(quadratic.gram[:, :, None])
    start = jnp.maximum(multiply_symmetric(initial_inverse, slots.gather(quadratic.moment[:, None])), lower)
    modes = jnp.broadcast_to(initial_modes[:, None], (len(initial_modes), model_count))
    bfgs_tolerance = _BFGS_TOLERANCE_FACTOR * quadratic.absolute_tolerance
    point, _, modes = minimize_bfgs(compute_projected_gradient, start, initial_inverse, lower, bfgs_tolerance, modes)

    # One Newton step, with the Hessian from forward differences of the gradient.
    loss, gradient, modes = evaluate_loss(point, modes)
    probe_offsets = DIFFERENCE_STEP * np.eye(len(point))[:, :, None]
    probe_gradients = jax.lax.map(lambda offset: evaluate_loss(point + offset, modes).gradient, probe_offsets)
    hessian = (probe_gradients - gradient) / DIFFERENCE_STEP
    free_slots = slots._replace(columns=jnp.where(is_bound_active(point, gradient), -1, slots.columns))
    inverse, final_pivot = free_slots.invert((hessian + hessian.swapaxes(0, 1)) / 2)
    step = -multiply_symmetric(inverse, gradient)
    decrement = -(step * gradient).sum(0)
    final_point = point + step
    final_loss = loss - decrement / 2

    variance_inflation = (inverse.diagonal() / jnp.maximum(initial_inverse.diagonal(), 1))[:, :size].max(1)
    has_converged = (
        (decrement <= quadratic.absolute_tolerance)
        & (jnp.minimum(initial_pivot, final_pivot) > MIN_PIVOT)
        & (variance_inflation < MAX_VARIANCE_INFLATION)
        & (final_point >= lower).all(0)
        & (abs(to_shared @ step)[-entry_count:] <= MAX_UNCHECKED_STEP).all(0)
    )
    working = (to_shared @ final_point)[-entry_count:]
    working_diagonal = jnp.where(layout.is_negligible(working.T).T, 0, working)[layout.is_diagonal]
    return KernelResult(
        converged=has_converged,
        loss=final_loss,
        deviance=2 * final_loss,
        pearson=final_loss,  # unused, because no dispersion is profiled
        point=jnp.concatenate([final_point[:size], working_diagonal]),
        inverse=inverse[:size, :size],
    )


def build_quadratic_approximation(
    triangle: Float[np.ndarray, "coordinates columns"], start: SharedStart, row_count: int
) -> QuadraticApproximation:
    """Return the approximation around `start` in scaled points, where `triangle` maps columns to shared coordinates.

    It has no cross terms and no slope in the variance parameters, so every model starts from those of `start`.
    """
    from scipy.linalg import block_diag

    coordinates = slice(None, len(triangle))
    variances = slice(len(triangle), None)
    ridge = BOUNDED_PARAMETER_RIDGE * np.eye(len(start.point) - len(triangle))
    hessian = block_diag(start.hessian[coordinates, coordinates], start.hessian[variances, variances] + ridge)
    to_shared = block_diag(triangle, np.diag(hessian.diagonal()[variances] ** -0.5))
    gradient = start.gradient.copy()
    gradient[variances] = 0
    return QuadraticApproximation(
        triangle=to_shared,
        gram=to_shared.T @ hessian @ to_shared,
        moment=(hessian @ start.point - gradient) @ to_shared,
        loss_at_zero=np.array(0.0),
        absolute_tolerance=np.array(min(_DECREMENT_TOLERANCE_PER_ROW * row_count, _MAX_DECREMENT_TOLERANCE)),
        relative_tolerance=np.array(0.0),
    )
