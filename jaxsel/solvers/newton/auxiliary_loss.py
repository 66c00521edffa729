"""The part of a loss that depends on the auxiliary parameters and the response, but on no predictor.

It is summed over the distinct values of the response, which are usually far fewer than the rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace, reshape_to_batches, round_up_to_bucket, while_loop
from jaxsel.runtime.jets import create_variables
from jaxsel.solvers.likelihood import Likelihood, Outcome

_COSTLY_BLOCK_LENGTH = 32  # values in a block, if the loss is costly
_MIN_SINGLE_BLOCK_LENGTH = 64  # so that responses with few distinct values share a compiled kernel


class ResponseValues(NamedTuple):
    """The response's distinct values and their frequencies, in blocks. Padding has a frequency of 0.

    A costly loss has the nodes and weights of its quadrature rules first, from the coarsest to the finest. Rule k has
    the blocks from `rule_edges[k]` to `rule_edges[k + 1]`, and the distinct values count as the last rule.
    """

    y: Float[Array, "blocks values 1"]
    frequency: Float[Array, "blocks values 1"]
    rule_edges: Float[Array, " edges"]


class AuxiliaryLoss(NamedTuple):
    """The loss and its derivatives by the working auxiliary parameters. At order 1, `hessian` has no rows."""

    loss: Float[Array, " models"]
    gradient: Float[Array, "auxiliary models"]
    hessian: Float[Array, "hessian_rows auxiliary models"]


def expand_derivative(derivative: Array, like: Array) -> Array:
    """Return `derivative` with the shape of `like`. A jet's derivative lacks the axes along which it is constant."""
    if getattr(derivative, "shape", None) == like.shape:
        return derivative
    xp = get_namespace(like)
    return xp.broadcast_to(xp.asarray(derivative, dtype=like.dtype), like.shape)


def tabulate_response(outcome: Outcome, likelihood: Likelihood) -> ResponseValues:
    """Return the values of `outcome` at which `likelihood` evaluates its response loss."""
    model = likelihood.model
    if not model.auxiliary:
        return ResponseValues(y=np.zeros((1, 1, 1)), frequency=np.zeros((1, 1, 1)), rule_edges=np.zeros(2))
    y, value_of_row = np.unique(outcome.y, return_inverse=True)
    frequency = np.bincount(value_of_row, model.get_frequencies(outcome))
    if not likelihood.properties.has_costly_response_loss:
        return _split_into_blocks(y, frequency, round_up_to_bucket(max(len(y), _MIN_SINGLE_BLOCK_LENGTH), 1))

    rules = [
        _split_into_blocks(nodes, weights, _COSTLY_BLOCK_LENGTH)
        for nodes, weights in (*model.list_response_rules(y, frequency), (y, frequency))
    ]
    # The block count depends only on the row count, so that data sets of similar size share a compiled kernel.
    block_count = len(rules) * round_up_to_bucket(-(-len(outcome.weights) // _COSTLY_BLOCK_LENGTH), 1)
    return ResponseValues(
        y=reshape_to_batches(np.concatenate([rule.y for rule in rules]), 1, block_count)[0],
        frequency=reshape_to_batches(np.concatenate([rule.frequency for rule in rules]), 1, block_count)[0],
        rule_edges=np.cumsum([0, *(len(rule.y) for rule in rules)], dtype=float),
    )


def _split_into_blocks(y: np.ndarray, frequency: np.ndarray, block_length: int) -> ResponseValues:
    """Return `y` and `frequency` in blocks of `block_length` values, without rule edges."""
    block_count = -(-len(y) // block_length)
    padded_frequency = np.pad(frequency, (0, -len(y) % block_length))
    return ResponseValues(
        y=reshape_to_batches(y[:, None], block_count, block_length),
        frequency=padded_frequency.reshape(block_count, block_length, 1),
        rule_edges=np.zeros(2),
    )


def compute_auxiliary_loss(
    likelihood: Likelihood,
    values: ResponseValues,
    response_mean: Array,
    auxiliary: Float[Array, "auxiliary models"],
    order: int,
) -> AuxiliaryLoss:
    """Return sum(frequency * response loss) over `values`, with its derivatives by `auxiliary` up to `order` 1 or 2.

    A costly loss uses the coarsest rule that is accurate for every model.
    """
    xp = get_namespace(auxiliary)
    auxiliary_count, model_count = auxiliary.shape
    hessian_row_count = auxiliary_count if order > 1 else 0
    natural = likelihood.convert_to_natural(create_variables([*auxiliary], order), response_mean)

    def evaluate_block(index: Array) -> AuxiliaryLoss:
        loss = likelihood.model.compute_response_loss(values.y[index], natural) * values.frequency[index]
        derivative_rows = [loss.gradient(), *(loss.gradient(variable) for variable in range(hessian_row_count))]
        totals = xp.stack(
            [xp.stack([expand_derivative(entry, loss.value).sum(0) for entry in row]) for row in derivative_rows]
        )
        return AuxiliaryLoss(loss=loss.value.sum(0), gradient=totals[0], hessian=totals[1:])

    def add_block(state: tuple[Array, AuxiliaryLoss]) -> tuple[Array, AuxiliaryLoss]:
        index, totals = state
        return index + 1, AuxiliaryLoss._make(total + term for total, term in zip(totals, evaluate_block(index)))

    if not likelihood.properties.has_costly_response_loss:
        return evaluate_block(0)
    rule = likelihood.count_failing_rules(auxiliary, response_mean).max()
    rule_edges = values.rule_edges.astype(int)
    first_block = rule_edges[rule]
    end_block = rule_edges[rule + 1]
    zeros = AuxiliaryLoss(
        loss=xp.zeros(model_count, auxiliary.dtype),
        gradient=xp.zeros((auxiliary_count, model_count), auxiliary.dtype),
        hessian=xp.zeros((hessian_row_count, auxiliary_count, model_count), auxiliary.dtype),
    )
    _, totals = while_loop(lambda state: state[0] < end_block, add_block, (first_block, zeros), like=auxiliary)
    return totals
