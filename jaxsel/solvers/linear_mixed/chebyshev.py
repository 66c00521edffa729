"""Minimise many interpolants on a tensor grid of Chebyshev nodes in [-1, 1], in one or two dimensions.

The interpolant is the last axis of every array.
"""

from __future__ import annotations

from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace, while_loop

_MAX_NEWTON_ITERATIONS = 20
_INVERSE_MAX_STEP = 3  # a step is at most 1/3 in each coordinate
_CURVATURE_OFFSET = 1e-9  # keeps a flat interpolant's Hessian invertible
_MAX_SQUARED_CORRELATION = 0.999  # of the Hessian; above it, the step ignores the mixed derivative
_DISTANCE_OFFSET = 1e-100  # avoids division by zero at a node


class ChebyshevBasis(NamedTuple):
    """The constants for interpolation at the Chebyshev nodes of the first kind."""

    nodes: Float[np.ndarray, " order"]  # ascending
    barycentric_weights: Float[np.ndarray, " order"]
    differentiation_matrix: Float[np.ndarray, "order order"]
    tail_transform: Float[np.ndarray, "2 order"]  # from the values at the nodes to the last two series coefficients


class InterpolantMinima(NamedTuple):
    """The minimum of each interpolant within the grid."""

    point: Float[Array, "dimensions interpolants"]
    value: Float[Array, " interpolants"]
    error: Float[Array, " interpolants"]  # the larger of the interpolation error and the last predicted decrease
    node_weights: Float[Array, "nodes interpolants"]  # the interpolation weights at `point`


@cache
def get_chebyshev_basis(order: int) -> ChebyshevBasis:
    """Return the basis with `order` nodes."""
    angles = (np.arange(order)[::-1] + 0.5) * np.pi / order
    nodes = np.cos(angles)
    weights = np.sin(angles) * (-1) ** np.arange(order)
    identity = np.eye(order)
    off_diagonal = weights / weights[:, None] / (nodes[:, None] - nodes + identity) * (1 - identity)
    return ChebyshevBasis(
        nodes=nodes,
        barycentric_weights=weights,
        differentiation_matrix=off_diagonal - np.diag(off_diagonal.sum(1)),
        tail_transform=np.cos(np.arange(order - 2, order)[:, None] * angles) * 2 / order,
    )


def minimize_interpolants(
    values: Float[Array, "nodes interpolants"], order: int, dimension_count: int, tolerance: float
) -> InterpolantMinima:
    """Minimise the interpolant of each column of `values`, until Newton's method predicts at most `tolerance` more.

    The rows of `values` are the `order ** dimension_count` nodes of the grid, in row-major order.
    """
    xp = get_namespace(values)
    basis = get_chebyshev_basis(order)
    grid_shape = (order,) * dimension_count
    interpolant_count = values.shape[1]
    min_node_value = values.min(0)
    start = xp.stack([xp.asarray(basis.nodes)[index] for index in xp.unravel_index(values.argmin(0), grid_shape)])
    grid_values = (values - min_node_value).reshape(*grid_shape, -1)

    def should_continue(state: tuple) -> Array:
        iteration, _, decrease = state
        return (iteration < _MAX_NEWTON_ITERATIONS) & (decrease > tolerance).any()

    def take_step(state: tuple) -> tuple:
        iteration, point, _ = state
        step, decrease = _compute_newton_step(grid_values, point)
        return iteration + 1, xp.clip(point + step, -1, 1), decrease

    initial_state = (0, start, xp.ones(interpolant_count))
    _, point, decrease = while_loop(should_continue, take_step, initial_state, like=values)
    axis_weights = [_compute_interpolation_weights(coordinate, order) for coordinate in point]

    # The last coefficients of a Chebyshev series are as large as its error. They are taken along each axis at `point`.
    if dimension_count == 1:
        axis_values = [grid_values]
        node_weights = axis_weights[0]
    else:
        axis_values = [_contract(grid_values.swapaxes(0, 1), axis_weights[1]), _contract(grid_values, axis_weights[0])]
        node_weights = (axis_weights[0][:, None] * axis_weights[1]).reshape(-1, interpolant_count)
    interpolation_error = xp.abs(xp.concatenate([basis.tail_transform @ line for line in axis_values])).max(0)
    return InterpolantMinima(
        point=point,
        value=min_node_value + reduce(_contract, axis_weights, grid_values),
        error=xp.maximum(interpolation_error, decrease),
        node_weights=node_weights,
    )


def _compute_interpolation_weights(x: Float[Array, " interpolants"], order: int) -> Float[Array, "order interpolants"]:
    """Return the Lagrange polynomials at `x`, by the barycentric formula."""
    basis = get_chebyshev_basis(order)
    ratios = basis.barycentric_weights[:, None] / (x - basis.nodes[:, None] + _DISTANCE_OFFSET)
    return ratios * (1 / ratios.sum(0))


def _contract(values: Array, weights: Float[Array, "order interpolants"]) -> Array:
    """Return the sum of `values` over its first axis, with each interpolant's `weights`."""
    inner_axes = (1,) * (values.ndim - 2)
    return (values * weights.reshape(len(weights), *inner_axes, -1)).sum(0)


def _differentiate(values: Array, point: Float[Array, "dimensions interpolants"]) -> tuple[Array, Array, Array]:
    """Return the gradient, the Hessian's diagonal and its mixed derivative at `point`."""
    xp = get_namespace(point)
    order = len(values)
    derivative = get_chebyshev_basis(order).differentiation_matrix.T
    stacked_derivatives = np.vstack([derivative, derivative @ derivative])

    def compute_derivative_weights(coordinate: Array) -> list[Array]:
        """Return the weights that give the derivatives of orders 0, 1 and 2 along one axis."""
        weights = _compute_interpolation_weights(coordinate, order)
        return [weights, *xp.split(stacked_derivatives @ weights, 2)]

    value, slope, curvature = (_contract(values, weights) for weights in compute_derivative_weights(point[0]))
    if len(point) == 1:
        return slope[None], curvature[None], 0 * slope
    value_weights, slope_weights, curvature_weights = compute_derivative_weights(point[1])
    gradient = xp.stack([_contract(slope, value_weights), _contract(value, slope_weights)])
    diagonal = xp.stack([_contract(curvature, value_weights), _contract(value, curvature_weights)])
    return gradient, diagonal, _contract(slope, slope_weights)


def _compute_newton_step(values: Array, point: Float[Array, "dimensions interpolants"]) -> tuple[Array, Array]:
    """Return a bounded, projected Newton step from `point`, and the decrease that the full step predicts."""
    xp = get_namespace(point)
    gradient, diagonal, mixed = _differentiate(values, point)
    is_free = ~((xp.abs(point) >= 1) & (point * gradient < 0))
    gradient = gradient * is_free
    diagonal = xp.abs(diagonal) + _CURVATURE_OFFSET
    is_definite = mixed**2 < _MAX_SQUARED_CORRELATION * diagonal[0] * diagonal[-1]
    mixed = xp.where(is_free.all(0) & is_definite, mixed, 0)
    # This is Cramer's rule. In one dimension `mixed` is 0, and it reduces to -gradient / diagonal.
    step = (mixed * gradient[::-1] - diagonal[::-1] * gradient) / (diagonal[0] * diagonal[-1] - mixed**2)
    bounded_step = step / xp.maximum(_INVERSE_MAX_STEP * xp.abs(step).max(0), 1)
    return bounded_step, -(step * gradient).sum(0) / 2
