"""The Gram matrices of many replicates of a problem that has a `gram_solver`, and the fits that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import TermIndices, to_mask
from jaxsel.design.design import Design
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.linalg import sweep
from jaxsel.solvers.fits import FitBatch, ParameterEstimates, Status
from jaxsel.solvers.likelihood import Outcome

_MAX_PRODUCT_ENTRIES = 2**21  # in the outer products of one slice of rows
_CONSTANT_RESPONSE_TOLERANCE = 1e-12  # standard deviation, relative to the mean


class ReplicateGrams(NamedTuple):
    """The Gram matrix of each replicate, under weights that sum to 1.

    Attributes:
        gram: Of the problem's standardised columns, followed by `(y - offset - response_shift) / response_scale`.
        row_count: The number of rows of positive weight.
        total_weight: The sum of the prior weights.
        response_shift: The centre of the response.
        response_scale: Its standard deviation about that centre.
    """

    gram: Float[np.ndarray, "size size replicates"]
    row_count: Float[np.ndarray, " replicates"]
    total_weight: Float[np.ndarray, " replicates"]
    response_shift: Float[np.ndarray, " replicates"]
    response_scale: Float[np.ndarray, " replicates"]

    def select(self, replicates: np.ndarray | slice) -> "ReplicateGrams":
        """Return the Gram matrices of `replicates`."""
        return ReplicateGrams._make(field[..., replicates] for field in self)


class _StandardizedResponses(NamedTuple):
    values: Float[np.ndarray, "replicates rows"]  # 0 for a constant response
    shift: Float[np.ndarray, " replicates"]
    scale: Float[np.ndarray, " replicates"]


def _standardize_columns(problem: Problem, x: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    scaling = problem.scaling
    return scaling.standardize(x) * scaling.is_usable


def _standardize_responses(
    problem: Problem, y: Float[np.ndarray, "replicates rows"], normalized_weights: Float[np.ndarray, " rows"]
) -> _StandardizedResponses:
    """Scale each row of `y` to unit norm under `normalized_weights`, after centring it if there is an intercept."""
    shift = y @ normalized_weights if problem.design.coding.has_intercept else np.zeros(len(y))
    centred = y - shift[:, None]
    scale = np.sqrt(centred**2 @ normalized_weights)
    divisor = np.where(scale > _CONSTANT_RESPONSE_TOLERANCE * np.abs(shift), scale, np.inf)
    return _StandardizedResponses(values=centred / divisor[:, None], shift=shift, scale=scale)


def compute_resampled_grams(problem: Problem, frequencies: Int[np.ndarray, "replicates rows"]) -> ReplicateGrams:
    """Return the Gram matrices of replicates that repeat the rows of `problem` with these `frequencies`."""
    weights = problem.outcome.weights
    y = problem.outcome.y - problem.design.offset
    response = _standardize_responses(problem, y[None], weights / weights.sum())
    augmented = np.c_[_standardize_columns(problem, problem.design.x), response.values[0]]
    row_count, size = augmented.shape
    replicate_count = len(frequencies)
    replicate_weights = frequencies * weights
    total_weight = replicate_weights.sum(1)

    flat_gram = np.zeros((size * size, replicate_count))
    rows_per_slice = max(_MAX_PRODUCT_ENTRIES // size**2, 1)
    for start in range(0, row_count, rows_per_slice):
        rows = slice(start, start + rows_per_slice)
        outer_products = (augmented[rows, None] * augmented[rows, :, None]).reshape(-1, size * size)
        flat_gram += outer_products.T @ replicate_weights[:, rows].T
    return ReplicateGrams(
        gram=flat_gram.reshape(size, size, -1) / total_weight,
        row_count=frequencies.sum(1).astype(float),
        total_weight=total_weight,
        response_shift=np.repeat(response.shift, replicate_count),
        response_scale=np.repeat(response.scale, replicate_count),
    )


def compute_response_grams(problem: Problem, y: Float[np.ndarray, "replicates rows"]) -> ReplicateGrams:
    """Return the Gram matrices of the design of `problem` with each response in `y`."""
    weights = problem.outcome.weights
    normalized_weights = weights / weights.sum()
    x = _standardize_columns(problem, problem.design.x)
    responses = _standardize_responses(problem, y - problem.design.offset, normalized_weights)
    weighted_columns = x.T * normalized_weights
    cross_products = weighted_columns @ responses.values.T

    size = x.shape[1] + 1
    gram = np.empty((size, size, len(y)))
    gram[:-1, :-1] = (weighted_columns @ x)[:, :, None]
    gram[:-1, -1] = cross_products
    gram[-1, :-1] = cross_products
    gram[-1, -1] = responses.values**2 @ normalized_weights
    return ReplicateGrams(
        gram=gram,
        row_count=np.full(len(y), problem.row_count, float),
        total_weight=np.full(len(y), weights.sum(), float),
        response_shift=responses.shift,
        response_scale=responses.scale,
    )


def compute_design_grams(problem: Problem, data: Sequence[tuple[Design, Outcome]]) -> ReplicateGrams:
    """Return the Gram matrix of each design and outcome in `data`, in the column scaling of `problem`."""
    grams = []
    responses = []
    for design, outcome in data:
        normalized_weights = outcome.weights / outcome.weights.sum()
        response = _standardize_responses(problem, (outcome.y - design.offset)[None], normalized_weights)
        augmented = np.hstack([_standardize_columns(problem, design.x), response.values.T])
        grams.append((augmented.T * normalized_weights) @ augmented)
        responses.append(response)
    return ReplicateGrams(
        gram=np.moveaxis(np.array(grams), 0, -1),
        row_count=np.array([np.count_nonzero(outcome.weights) for _, outcome in data], float),
        total_weight=np.array([outcome.weights.sum() for _, outcome in data], float),
        response_shift=np.concatenate([response.shift for response in responses]),
        response_scale=np.concatenate([response.scale for response in responses]),
    )


def is_well_conditioned(problem: Problem, grams: ReplicateGrams) -> Bool[np.ndarray, " replicates"]:
    """Return which of `grams` are well conditioned as a whole, so that they give an accurate fit for every model."""
    assert problem.gram_solver is not None
    size = len(grams.gram)
    with np.errstate(all="ignore"):
        swept, pivots = sweep(grams.gram.copy(), size)
        is_accurate = (pivots > 0).all(0) & (np.abs(swept.trace()) < problem.gram_solver.condition_limit)
    return is_accurate & (grams.row_count > size + 1)


def fit_replicate_models(problem: Problem, grams: ReplicateGrams, term_indices: TermIndices) -> FitBatch:
    """Fit each model in `term_indices` to the replicate with the same index in `grams`.

    The estimates are in the scaling of `problem`, with a slot for every column. `loglik` omits the constant that
    depends on the prior weights.
    """
    size = len(grams.gram)
    column_count = size - 1
    is_present = to_mask(problem.get_columns(term_indices), size)
    is_present[:, -1] = True  # the response
    is_entry_present = is_present.T & is_present.T[:, None]
    swept, _ = sweep(np.where(is_entry_present, grams.gram, np.eye(size)[:, :, None]), column_count)
    swept = swept * is_entry_present

    rank = is_present.sum(1) - 1
    mean_squared_residual = swept[-1, -1] * grams.response_scale**2
    covariance_scale = mean_squared_residual / (grams.row_count - rank)
    deviance = mean_squared_residual * grams.total_weight
    estimates = ParameterEstimates(
        columns=np.where(is_present[:, :-1], np.arange(column_count), -1),
        coef=rescale_coefficients(problem, grams, swept[-1, :-1].T),
        cov=-swept[:-1, :-1].T,
        covariance_scale=covariance_scale,
        dispersion=covariance_scale * grams.total_weight,
    )
    return FitBatch(
        model_indices=np.arange(len(rank)),
        loglik=-grams.row_count / 2 * (np.log(2 * np.pi * deviance / grams.row_count) + 1),
        df=rank + 1,
        rank=rank,
        status=np.full(len(rank), Status.OK),
        deviance=deviance,
        estimates=estimates,
    )


def rescale_coefficients(
    problem: Problem, grams: ReplicateGrams, coef: Float[np.ndarray, "replicates columns"]
) -> Float[np.ndarray, "replicates columns"]:
    """Convert `coef` from the standardised responses of `grams` to the response scaling of `problem`."""
    rescaled = coef * grams.response_scale[:, None]
    if problem.design.coding.has_intercept:
        rescaled[:, 0] += grams.response_shift - problem.scaling.response_shift
    return rescaled
