"""The fast method when compiled: one kernel from a model's columns to its covariance.

It starts at the minimum of a reference fit's quadratic approximation, takes BFGS steps with float32 gradients, and
ends with a Newton step whose loss and gradient are float64. A model that fails the checks on that step is marked, and
left to the damped Newton solver.

A *scaled point* has a coefficient for each slot and then the working auxiliary parameters, all scaled to a curvature
near 1. The model axis is last.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.backend import Array
from jaxsel.runtime.linalg import make_positive_definite, sweep
from jaxsel.runtime.optimize.device import minimize_bfgs, multiply_symmetric
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.damped_newton import DampedNewtonSolver
from jaxsel.solvers.newton.objective import (
    Evaluation,
    GramFunction,
    KernelData,
    compute_gradient,
    compute_packed_grams,
    create_gram_function,
    evaluate_loss,
    unpack_triangle,
)

MIN_PIVOT = 1e-8  # of a Gram matrix with a unit diagonal
MAX_VARIANCE_INFLATION = 100  # relative to the reference's: beyond it float32 products fail, or estimates diverge

# The tolerance on the Newton decrement, in units of log-likelihood. The covariance is computed one step before the
# end, and this keeps its relative error near 3e-5.
_DECREMENT_TOLERANCE_PER_ROW = 1e-9
_MAX_DECREMENT_TOLERANCE = 1e-5
_BFGS_TOLERANCE_FACTOR = 4

_FAILING_RULE_LIMIT = 2  # with this many quadrature rules too coarse, the response loss may have many minima
_WEIGHT_PER_AUXILIARY_CURVATURE = 20  # the total weight divided by this is the smallest curvature used for scaling
_MIN_REFERENCE_EIGENVALUE = 0.05


class QuadraticApproximation(NamedTuple):
    """The loss near the reference fit, `loss_at_zero - moment' p + p' gram p / 2`, at a scaled point p of all columns.

    `triangle` maps that point to the shared coordinates of `objective`.
    """

    triangle: Float[Array, "shared_parameters parameters"]
    gram: Float[Array, "parameters parameters"]
    moment: Float[Array, " parameters"]
    loss_at_zero: Float[Array, ""]
    absolute_tolerance: Float[Array, ""]
    relative_tolerance: Float[Array, ""]

    def compute_tolerance(self, loss: Array) -> Array:
        """Return the tolerance on the Newton decrement of a model with this `loss`."""
        return self.absolute_tolerance + self.relative_tolerance * loss


class KernelResult(NamedTuple):
    """The fields of `estimates.FastFits`, with the model axis last."""

    converged: Bool[Array, " models"]
    loss: Float[Array, " models"]
    deviance: Float[Array, " models"]
    pearson: Float[Array, " models"]
    point: Float[Array, "parameters models"]
    inverse: Float[Array, "slots slots models"]


class ColumnSlots(NamedTuple):
    """The column of each of a model's parameters, or -1. If `is_aligned`, slot j holds column j or -1."""

    columns: Int[Array, "slots models"]
    is_aligned: bool

    def gather(self, dense: Float[Array, "columns _"]) -> Float[Array, "slots models"]:
        """Return the entries of `dense` for each model's slots, with 0 in an empty slot."""
        import jax.numpy as jnp

        dense = jnp.broadcast_to(dense, (len(dense), self.columns.shape[1]))
        values = dense if self.is_aligned else jnp.take_along_axis(dense, self.columns, 0)
        return jnp.where(self.columns >= 0, values, 0)

    def scatter(self, values: Float[Array, "slots models"], column_count: int) -> Float[Array, "columns models"]:
        """Return the slots' `values` as vectors of all `column_count` columns."""
        if self.is_aligned:
            return values
        is_slot_of_column = self.columns[:, None] == np.arange(column_count)[:, None]
        return (values[:, None] * is_slot_of_column).sum(0)

    def invert(
        self, matrix: Float[Array, "slots slots #models"]
    ) -> tuple[Float[Array, "slots slots models"], Float[Array, " models"]]:
        """Return the inverse of `matrix` on each model's filled slots, with 0 elsewhere, and its smallest pivot."""
        import jax.numpy as jnp

        slot_count = len(self.columns)
        is_filled_pair = (self.columns >= 0) & (self.columns >= 0)[:, None]
        swept, pivots = sweep(jnp.where(is_filled_pair, matrix, np.eye(slot_count)[:, :, None]), slot_count)
        return jnp.where(is_filled_pair, -swept, 0), pivots.min(0)


class _ScaledModels:
    """A batch of models during tracing, with the maps between their scaled points and the shared coordinates."""

    def __init__(
        self,
        columns: Int[Array, "slots models"],
        data: KernelData,
        quadratic: QuadraticApproximation,
        likelihood: Likelihood,
        is_aligned: bool,
    ) -> None:
        import jax.numpy as jnp

        self.columns = columns
        self.quadratic = quadratic
        self.likelihood = likelihood
        self.single_precision_data = data.astype(np.float32)
        self.slot_count, model_count = columns.shape
        self.auxiliary_count = likelihood.auxiliary_count
        self.coordinate_count = len(quadratic.triangle) - self.auxiliary_count
        self.parameter_count = len(quadratic.gram)
        column_count = self.parameter_count - self.auxiliary_count
        self.coefficient_triangle = quadratic.triangle[: self.coordinate_count, :column_count]

        auxiliary_columns = np.arange(column_count, self.parameter_count)[:, None]
        auxiliary_slots = jnp.broadcast_to(auxiliary_columns, (self.auxiliary_count, model_count))
        self.slots = ColumnSlots(columns=jnp.concatenate([columns, auxiliary_slots]), is_aligned=is_aligned)
        # Each bound is 0 or minus infinity, so scaling does not move it.
        self.lower = np.r_[np.full(self.slot_count, -np.inf), likelihood.lower_bounds][:, None]

    def convert_to_shared(self, point: Array) -> Array:
        """Return the scaled `point` in the shared coordinates."""
        return self.quadratic.triangle @ self.slots.scatter(point, self.parameter_count)

    def project_gradient(self, shared_gradient: Array, point: Array) -> Array:
        """Return `shared_gradient` as a gradient by the scaled `point`, with 0 for a parameter held at its bound."""
        import jax.numpy as jnp

        gradient = self.slots.gather(self.quadratic.triangle.T @ shared_gradient)
        return jnp.where((point <= self.lower) & (gradient > 0), 0, gradient) if self.auxiliary_count else gradient

    def approximate_gradient(self, point: Array) -> Array:
        """Return the projected gradient at the scaled `point`, computed in float32."""
        shared_point = self.convert_to_shared(point).astype(np.float32)
        shared_gradient = compute_gradient(shared_point, self.single_precision_data, self.likelihood)
        return self.project_gradient(shared_gradient.astype(float), point)

    def invert_reference_hessian(self) -> tuple[Array, Array]:
        """Return each model's inverse of its part of the quadratic approximation's Hessian, and its smallest pivot."""
        gram = self.quadratic.gram
        columns = self.slots.columns
        return self.slots.invert(gram[:, :, None] if self.slots.is_aligned else gram[columns[:, None], columns])

    def run_bfgs(self, inverse: Array) -> tuple[Array, Array]:
        """Return BFGS's final point and inverse Hessian, from the quadratic approximation and its `inverse` Hessian."""
        import jax.numpy as jnp

        quadratic = self.quadratic
        start = multiply_symmetric(inverse, self.slots.gather(quadratic.moment[:, None]))
        start_loss = quadratic.loss_at_zero - (quadratic.moment @ self.slots.scatter(start, self.parameter_count)) / 2
        start = jnp.maximum(start, self.lower)
        if self.likelihood.properties.has_log_scale:
            start, inverse = self._correct_log_scale(start, inverse)
        result = minimize_bfgs(
            lambda point, cache: (self.approximate_gradient(point), cache),
            start,
            inverse,
            self.lower,
            tolerance=_BFGS_TOLERANCE_FACTOR * quadratic.compute_tolerance(start_loss),
            cache=start[:0],
        )
        return result.point, result.inverse_hessian

    def _correct_log_scale(self, start: Array, inverse: Array) -> tuple[Array, Array]:
        """Return `start` and its `inverse` Hessian, corrected for the variation that a model leaves unexplained.

        The first auxiliary parameter is the logarithm of a factor on the whole loss. The loss is exponential in it,
        and the coefficients' curvature is divided by that factor.
        """
        import jax.numpy as jnp

        slope = self.approximate_gradient(start)[self.slot_count]
        working_scale = self.quadratic.triangle[-self.auxiliary_count, -self.auxiliary_count]
        factor = 1 + jnp.abs(slope) * working_scale
        parameter_index = np.arange(len(start))[:, None]
        start = start - (parameter_index == self.slot_count) * jnp.sign(slope) * jnp.log(factor) / working_scale
        scale = jnp.where(parameter_index < self.slot_count, jnp.sqrt(factor), 1)
        return start, inverse * scale * scale[:, None]

    def choose_gram_function(self) -> GramFunction:
        """Return the function whose Gram matrices `assemble_hessian` expects."""
        if self.slots.is_aligned:
            return _approximate_packed_grams
        return create_gram_function(self.coefficient_triangle.T[self.columns.T])

    def assemble_hessian(self, evaluation: Evaluation) -> tuple[Array, Array]:
        """Return the Hessian of `evaluation` by the scaled point, divided by its mean curvature, and that divisor."""
        import jax.numpy as jnp

        is_aligned = self.slots.is_aligned
        hessian = unpack_triangle(evaluation.hessian, self.coordinate_count) if is_aligned else evaluation.hessian
        mean_curvature = hessian.trace() / len(hessian)
        hessian = hessian / mean_curvature
        if is_aligned:
            half_transformed = jnp.tensordot(self.coefficient_triangle.T, hessian, 1)
            hessian = jnp.tensordot(self.coefficient_triangle.T, half_transformed.swapaxes(0, 1), 1)
        if self.auxiliary_count:
            triangle = self.quadratic.triangle
            working_scale = triangle[-self.auxiliary_count :, -self.auxiliary_count :].diagonal()[:, None, None]
            auxiliary_rows = jnp.stack([self.slots.gather(triangle.T @ row) for row in evaluation.auxiliary_hessian])
            auxiliary_rows = auxiliary_rows * working_scale / mean_curvature
            cross_block = auxiliary_rows[:, : self.slot_count].swapaxes(0, 1)
            hessian = jnp.concatenate([jnp.concatenate([hessian, cross_block], 1), auxiliary_rows])
        return hessian, mean_curvature


def fit_bfgs(
    columns: Int[Array, "slots models"],
    data: KernelData,
    quadratic: QuadraticApproximation,
    *,
    likelihood: Likelihood,
    is_aligned: bool,
    skips_hessian: bool,
) -> KernelResult:
    """Fit the models with these `columns` to `data`, from the minimum of `quadratic`.

    `is_aligned` is as in `ColumnSlots`. With `skips_hessian`, BFGS's approximation replaces the Hessian in the final
    step and in the covariance. The result's point has scaled coefficients, and unscaled working auxiliary parameters.
    """
    import jax.numpy as jnp

    models = _ScaledModels(columns, data, quadratic, likelihood, is_aligned)
    slot_count, model_count = columns.shape
    initial_inverse, initial_pivot = models.invert_reference_hessian()
    point, inverse = models.run_bfgs(initial_inverse)

    compute_grams = _skip_grams if skips_hessian else models.choose_gram_function()
    evaluation = evaluate_loss(models.convert_to_shared(point), data, likelihood, compute_grams, for_covariance=True)
    gradient = models.project_gradient(evaluation.gradient, point)
    if skips_hessian:
        final_pivot = initial_pivot
        mean_curvature = jnp.ones(model_count)
    else:
        hessian, mean_curvature = models.assemble_hessian(evaluation)
        is_bound_active = (point <= models.lower) & (gradient == 0)
        free_slots = models.slots._replace(columns=jnp.where(is_bound_active, -1, models.slots.columns))
        inverse, final_pivot = free_slots.invert(hessian)
    variance_inflation = (inverse.diagonal() / jnp.maximum(initial_inverse.diagonal(), 1))[:, :slot_count].max(1)
    inverse = inverse / mean_curvature
    step = -multiply_symmetric(inverse, gradient)
    decrement = -(step * gradient).sum(0)
    point = jnp.maximum(point + step, models.lower)
    auxiliary = models.convert_to_shared(point)[models.coordinate_count :]

    # A fall in the overall curvature is a sign of divergence, unless a scale parameter explains it.
    curvature_ratio = 1 if likelihood.properties.has_log_scale else jnp.minimum(mean_curvature, 1)
    has_converged = (
        (decrement <= quadratic.compute_tolerance(evaluation.loss))
        & (jnp.minimum(initial_pivot, final_pivot) > MIN_PIVOT)
        & (variance_inflation < MAX_VARIANCE_INFLATION * curvature_ratio)
        & jnp.isfinite(evaluation.loss)
        & (likelihood.count_failing_rules(auxiliary, data.response_mean) < _FAILING_RULE_LIMIT)
    )
    return KernelResult(
        converged=has_converged,
        loss=evaluation.loss - decrement / 2,
        deviance=evaluation.deviance - decrement,
        pearson=evaluation.pearson,
        point=jnp.concatenate([point[:slot_count], auxiliary]),
        inverse=inverse[:slot_count, :slot_count],
    )


def _skip_grams(q: Array, weight: Array) -> Array:
    """Return an empty array in place of the Gram matrices of `q` and `weight`."""
    return weight[:0]


def _approximate_packed_grams(q: Array, weight: Array) -> Array:
    """Return `compute_packed_grams` of `q` and `weight`, computed in float32."""
    return compute_packed_grams(q.astype(np.float32), weight.astype(np.float32)).astype(float)


def build_quadratic_approximation(solver: DampedNewtonSolver) -> QuadraticApproximation:
    """Return the quadratic approximation at the reference fit of `solver`."""
    reference = solver.reference
    properties = solver.likelihood.properties
    coordinate_count, column_count = reference.triangle.shape
    auxiliary_count = len(reference.auxiliary)
    centre = np.r_[reference.minimum, reference.auxiliary]
    evaluation = solver.evaluate(reference, np.eye(coordinate_count)[None], centre[None], for_covariance=True)

    # The coordinates already have a curvature near 1. `scale` gives the auxiliary parameters the same.
    auxiliary_curvature = evaluation.auxiliary_hessian[0, :, coordinate_count:].diagonal()
    min_curvature = solver.rows.outcome.weights.sum() / _WEIGHT_PER_AUXILIARY_CURVATURE
    scale = np.r_[np.ones(coordinate_count), np.fmax(auxiliary_curvature, min_curvature) ** -0.5]
    scaled_centre = centre / scale
    if properties.uses_observed_information:  # the predictors and the auxiliary parameters are not orthogonal
        scaled_hessian = evaluation.assemble_hessian()[0] * scale * scale[:, None]
        hessian = make_positive_definite(scaled_hessian, _MIN_REFERENCE_EIGENVALUE)
        gradient = np.nan_to_num(evaluation.gradient[0])
    else:
        hessian = np.eye(len(centre))
        gradient = np.zeros(len(centre))

    triangle = np.zeros((coordinate_count + auxiliary_count, column_count + auxiliary_count))
    triangle[:coordinate_count, :column_count] = reference.triangle
    triangle[coordinate_count:, column_count:] = np.eye(auxiliary_count)

    # With a profiled dispersion, one unit of log-likelihood is 2 * loss / row_count.
    row_count = len(solver.rows.x)
    tolerance = min(_DECREMENT_TOLERANCE_PER_ROW * row_count, _MAX_DECREMENT_TOLERANCE)
    return QuadraticApproximation(
        triangle=triangle * scale[:, None],
        gram=triangle.T @ hessian @ triangle,
        moment=(hessian @ scaled_centre - gradient * scale) @ triangle,
        loss_at_zero=np.array(np.nan_to_num(evaluation.loss[0]) + scaled_centre @ hessian @ scaled_centre / 2),
        absolute_tolerance=np.array(0.0 if properties.profiles_dispersion else tolerance),
        relative_tolerance=np.array(2 * tolerance / row_count if properties.profiles_dispersion else 0.0),
    )
