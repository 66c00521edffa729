"""A row-separable loss and its derivatives, for many models at once, on NumPy or JAX.

All models share one orthonormal matrix q, whose columns are the *coordinates*. Each linear predictor has its own slice
of them. A *point* holds coefficients of q, then the working auxiliary parameters. So every model's predictors,
gradient and Hessian come from one matrix product each. The model axis is last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace, sum_blocks
from jaxsel.runtime.jets import Jet, Order, create_variables
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.auxiliary_loss import ResponseValues, compute_auxiliary_loss, expand_derivative

_MAX_PAIRED_COORDINATES = 64  # the pairwise products of more do not stay in cache
_ELEMENTWISE_COST = 60  # of forming one entry of an array, relative to one use of it in a matrix product
_MODEL_GRAM_COST = 4  # of a multiplication in one model's Gram matrix, relative to one in a shared product

# Maps q and each model's row weights W to each model's Gram matrix, in a form that depends on the function.
GramFunction = Callable[[Array, Array], Array]


class RowBlock(NamedTuple):
    """The arrays of some rows, or of all rows in blocks that stay in cache. Padding repeats a row with weight 0."""

    q: Float[Array, "*blocks rows coordinates"]
    y: Float[Array, "*blocks rows 1"]
    weight: Float[Array, "*blocks rows 1"]
    offset: Float[Array, "*blocks rows 1"]
    trials: Float[Array, "*blocks rows 1"]

    def compute_predictors(
        self, coef: Float[Array, "coordinates models"], likelihood: Likelihood
    ) -> list[Float[Array, "rows models"]]:
        """Return each linear predictor of `likelihood` at `coef`. The mean's comes first, and includes the offset."""
        mean_predictor, *secondary_predictors = (
            self.q[:, coordinates] @ coef[coordinates] for coordinates in likelihood.get_predictor_slices(len(coef))
        )
        return [mean_predictor + self.offset, *secondary_predictors]

    def sum_gradients(self, row_derivatives: Sequence[Array], likelihood: Likelihood) -> list[Array]:
        """Return the parts of a gradient, from `row_derivatives` by each predictor and then each auxiliary parameter.

        A predictor's part is q' (weight * derivative), and an auxiliary parameter's is the row weight' derivative.
        """
        slices = likelihood.get_predictor_slices(self.q.shape[1])
        coefficient_parts = [
            self.q[:, coordinates].T @ (self.weight * derivative)
            for coordinates, derivative in zip(slices, row_derivatives)
        ]
        return coefficient_parts + [self.weight.T @ derivative for derivative in row_derivatives[len(slices) :]]


class KernelData(NamedTuple):
    """The arrays that all models share. Responses up to `zero_threshold` were zeros before any shrinkage."""

    blocks: RowBlock
    response_values: ResponseValues
    response_mean: Float[Array, ""]
    zero_threshold: Float[Array, ""]

    def astype(self, dtype: Any) -> "KernelData":
        """Return a copy with every array converted to `dtype`."""
        return KernelData(
            blocks=RowBlock._make(array.astype(dtype) for array in self.blocks),
            response_values=ResponseValues._make(array.astype(dtype) for array in self.response_values),
            response_mean=self.response_mean.astype(dtype),
            zero_threshold=self.zero_threshold.astype(dtype),
        )


class Evaluation(NamedTuple):
    """Each model's loss and derivatives.

    Attributes:
        loss: The row losses plus the auxiliary loss.
        deviance: Twice the row losses.
        pearson: Pearson's statistic, if the dispersion is profiled and the evaluation is for the covariance.
        gradient: By every parameter.
        hessian: The coefficients' block, in the form that the `GramFunction` returns.
        auxiliary_hessian: The rows of the Hessian that belong to the auxiliary parameters.
    """

    loss: Float[Array, " models"]
    deviance: Float[Array, " models"]
    pearson: Float[Array, " models"]
    gradient: Float[Array, "parameters models"]
    hessian: Float[Array, "... models"]
    auxiliary_hessian: Float[Array, "auxiliary parameters models"]


def compute_row_losses(
    likelihood: Likelihood,
    data: KernelData,
    block: RowBlock,
    predictors: Sequence[Array],
    auxiliary: Float[Array, "auxiliary ..."],
    order: int,
    keep: Callable[[Order], bool] | None = None,
) -> Jet:
    """Return the unweighted loss of each row of `block`, as a jet in `predictors` and then the working `auxiliary`.

    It has the derivatives up to `order`, or only those that the predicate `keep` accepts.
    """
    variables = create_variables([*predictors, *auxiliary], order, keep)
    natural = likelihood.convert_to_natural(variables[len(predictors) :], data.response_mean)
    return likelihood.model.compute_row_loss(
        block.y, block.trials, variables[: len(predictors)], natural, data.zero_threshold
    )


def compute_packed_grams(
    q: Float[Array, "rows coordinates"], weight: Float[Array, "rows models"]
) -> Float[Array, "pairs models"]:
    """Return the upper triangle of q' W q for each column W of `weight`, by one product with the pairs of `q`."""
    first, second = np.triu_indices(q.shape[1])
    return (q.T[first] * q.T[second]) @ weight


def get_packed_indices(size: int) -> np.ndarray:
    """Return, for each entry of a symmetric matrix with `size` rows, its index in the packed upper triangle."""
    indices = np.zeros((size, size), int)
    indices[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(indices, indices.T)


def unpack_triangle(triangle: Float[Array, "pairs models"], size: int) -> Float[Array, "size size models"]:
    """Return the symmetric matrices with `size` rows whose packed upper triangles are `triangle`."""
    return triangle[get_packed_indices(size)]


def create_gram_function(basis: Float[Array, "models size coordinates"]) -> GramFunction:
    """Return the function that computes x' W x for each model's columns x = q basis', as (size, size, models).

    It is faster than `compute_packed_grams` for few models, or for models with few of the columns.
    """
    model_count, size, coordinate_count = basis.shape

    def compute_grams(q: Array, weight: Array) -> Array:
        x = (basis.reshape(model_count * size, coordinate_count) @ q.T).reshape(model_count, size, len(q))
        return ((x * weight.T[:, None]) @ x.mT).transpose(1, 2, 0)

    return compute_grams


def needs_fisher_information(likelihood: Likelihood) -> bool:
    """Return whether the covariance under `likelihood` comes from a Fisher information that is not the Hessian."""
    properties = likelihood.properties
    return not (properties.uses_observed_information or properties.is_canonical or likelihood.has_secondary_predictors)


def compute_gradient(
    point: Float[Array, "parameters models"], data: KernelData, likelihood: Likelihood
) -> Float[Array, "parameters models"]:
    """Return the gradient of the loss of `likelihood` on `data`, at `point`."""
    xp = get_namespace(point)
    coordinate_count = data.blocks.q.shape[-1]
    coef = point[:coordinate_count]
    auxiliary = point[coordinate_count:]

    def evaluate_block(block: RowBlock) -> tuple[Array, ...]:
        loss = compute_row_losses(likelihood, data, block, block.compute_predictors(coef, likelihood), auxiliary, 1)
        return (xp.concatenate(block.sum_gradients(_get_row_gradient(loss), likelihood)),)

    (gradient,) = sum_blocks(data.blocks, evaluate_block)
    if not likelihood.auxiliary_count:
        return gradient
    auxiliary_loss = compute_auxiliary_loss(likelihood, data.response_values, data.response_mean, auxiliary, 1)
    return xp.concatenate([gradient[:coordinate_count], gradient[coordinate_count:] + auxiliary_loss.gradient])


def evaluate_loss(
    point: Float[Array, "parameters models"],
    data: KernelData,
    likelihood: Likelihood,
    compute_grams: GramFunction,
    for_covariance: bool,
) -> Evaluation:
    """Return the loss of `likelihood` on `data` at `point`, with its gradient and Hessian.

    With `for_covariance`, the Hessian is the one behind R's standard errors: for most families, Fisher's information.
    """
    xp = get_namespace(point)
    coordinate_count = data.blocks.q.shape[-1]
    uses_fisher = for_covariance and needs_fisher_information(likelihood)

    def evaluate_block(block: RowBlock) -> tuple[Array, ...]:
        return _evaluate_block(block, point, data, likelihood, compute_grams, uses_fisher)

    row_loss, pearson, gradient, hessian, auxiliary_hessian = sum_blocks(data.blocks, evaluate_block)
    loss = row_loss
    if likelihood.auxiliary_count:
        coefficients = slice(None, coordinate_count)
        auxiliary = slice(coordinate_count, None)
        extra = compute_auxiliary_loss(likelihood, data.response_values, data.response_mean, point[auxiliary], 2)
        loss = row_loss + extra.loss
        gradient = xp.concatenate([gradient[coefficients], gradient[auxiliary] + extra.gradient])
        auxiliary_hessian = xp.concatenate(
            [auxiliary_hessian[:, coefficients], auxiliary_hessian[:, auxiliary] + extra.hessian], 1
        )
    return Evaluation(
        loss=loss,
        deviance=2 * row_loss,
        pearson=pearson,
        gradient=gradient,
        hessian=hessian,
        auxiliary_hessian=auxiliary_hessian,
    )


def _evaluate_block(
    block: RowBlock,
    point: Float[Array, "parameters models"],
    data: KernelData,
    likelihood: Likelihood,
    compute_grams: GramFunction,
    uses_fisher: bool,
) -> tuple[Array, ...]:
    """Return the sums over `block` of the loss, Pearson's statistic, the gradient and the two parts of the Hessian."""
    xp = get_namespace(point)
    coef = point[: block.q.shape[1]]
    auxiliary = point[block.q.shape[1] :]
    predictors = block.compute_predictors(coef, likelihood)
    loss = compute_row_losses(likelihood, data, block, predictors, auxiliary, 2)
    total_loss = (block.weight.T @ loss.value)[0]

    pearson = total_loss
    if likelihood.has_secondary_predictors:
        hessian = _compute_joint_hessian(block, loss, likelihood, compute_grams)
    else:
        if uses_fisher:
            natural = likelihood.convert_to_natural(auxiliary, data.response_mean)
            (curvature,) = likelihood.model.compute_information(block.trials, predictors, natural)
            if likelihood.properties.profiles_dispersion:
                pearson = (block.weight.T @ (loss.derivative(0) ** 2 / curvature))[0]
        else:
            curvature = loss.derivative(0, 0)
        hessian = compute_grams(block.q, expand_derivative(block.weight * curvature, loss.value))

    auxiliary_rows = [point[:0]]
    for variable in range(len(predictors), len(predictors) + len(auxiliary)):
        mean_part, *other_parts = block.sum_gradients(_get_row_gradient(loss, variable), likelihood)
        # Under Fisher's information the mean's coefficients are orthogonal to the auxiliary parameters.
        auxiliary_rows += [0 * coef if uses_fisher else mean_part, *other_parts]
    gradient = xp.concatenate(block.sum_gradients(_get_row_gradient(loss), likelihood))
    return total_loss, pearson, gradient, hessian, xp.concatenate(auxiliary_rows).reshape(len(auxiliary), *point.shape)


def _get_row_gradient(loss: Jet, *variables: int) -> list[Array]:
    """Return `loss.gradient(*variables)`, with an entry for every row and model."""
    return [expand_derivative(derivative, loss.value) for derivative in loss.gradient(*variables)]


def _compute_joint_hessian(block: RowBlock, loss: Jet, likelihood: Likelihood, compute_grams: GramFunction) -> Array:
    """Return the Hessian of the coefficients of several predictors, as a sum of Gram matrices.

    Let q_a be q with zeros outside predictor a, w_ab the weighted second derivatives, and G(q, w) = q' diag(w) q. Then

        H = sum over a < b of G(q_a + q_b, w_ab) + sum over a of G(q_a, w_aa - sum over b != a of w_ab)
    """
    coordinates = np.arange(block.q.shape[1])
    masks = [np.isin(coordinates, coordinates[part]) for part in likelihood.get_predictor_slices(len(coordinates))]
    predictors = range(len(masks))

    def compute_term(mask: np.ndarray, curvature: Array) -> Array:
        return compute_grams(block.q * mask, expand_derivative(block.weight * curvature, loss.value))

    terms = [
        compute_term(masks[first] | masks[second], loss.derivative(first, second))
        for first, second in combinations(predictors, 2)
    ]
    for first in predictors:
        cross_curvature = sum(loss.derivative(first, second) for second in predictors if second != first)
        terms.append(compute_term(masks[first], loss.derivative(first, first) - cross_curvature))
    return sum(terms[1:], terms[0])


def evaluate_in_subspaces(
    point: Float[Array, "model_parameters models"],
    basis: Float[Array, "size coordinates models"],
    data: KernelData,
    *,
    likelihood: Likelihood,
    for_covariance: bool,
) -> Evaluation:
    """Return `evaluate_loss` for models whose `point` has `size` coefficients of the vectors in `basis`.

    The derivatives are by those coefficients, and the Hessian has the shape (size, size, models).
    """
    xp = get_namespace(point)
    size, coordinate_count, model_count = basis.shape
    shared_point = xp.concatenate([(basis * point[:size, None]).sum(0), point[size:]])
    stacked_basis = basis.transpose(2, 0, 1)
    if _are_packed_grams_faster(size, coordinate_count, model_count):
        evaluation = evaluate_loss(shared_point, data, likelihood, compute_packed_grams, for_covariance)
        shared_hessian = unpack_triangle(evaluation.hessian, coordinate_count).transpose(2, 0, 1)
        hessian = (stacked_basis @ shared_hessian @ stacked_basis.mT).transpose(1, 2, 0)
    else:
        evaluation = evaluate_loss(shared_point, data, likelihood, create_gram_function(stacked_basis), for_covariance)
        hessian = evaluation.hessian

    def project(vectors: Array) -> Array:
        coefficient_part = (basis * vectors[..., None, :coordinate_count, :]).sum(-2)
        return xp.concatenate([coefficient_part, vectors[..., coordinate_count:, :]], -2)

    return evaluation._replace(
        gradient=project(evaluation.gradient),
        hessian=hessian,
        auxiliary_hessian=project(evaluation.auxiliary_hessian),
    )


def _are_packed_grams_faster(size: int, coordinate_count: int, model_count: int) -> bool:
    """Return whether `compute_packed_grams` beats `create_gram_function` on `model_count` models of this `size`."""
    packed_cost = coordinate_count**2 / 2 * (1 + _ELEMENTWISE_COST / model_count)
    model_cost = size * (coordinate_count + _MODEL_GRAM_COST * size + _ELEMENTWISE_COST)
    return coordinate_count <= _MAX_PAIRED_COORDINATES and packed_cost < model_cost
