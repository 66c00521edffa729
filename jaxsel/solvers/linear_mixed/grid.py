"""Reduce blocks of linear mixed models with one or two variance parameters.

At fixed variances every candidate is a linear model on one Gram matrix, so the tree fits them all. It is traversed at
each node of a Chebyshev grid of variances, and each model then minimises its own interpolant. The averages come from
the tree's upward pass, with each model's weight distributed over the nodes by its interpolation weights.
"""

from __future__ import annotations

import math
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.runtime.backend import Array, get_namespace, map_kernel
from jaxsel.solvers.fits import ParameterEstimates
from jaxsel.solvers.least_squares import tree
from jaxsel.solvers.least_squares.top_k import TopKBuffer
from jaxsel.solvers.linear_mixed.chebyshev import get_chebyshev_basis, minimize_interpolants
from jaxsel.solvers.linear_mixed.solver import LinearMixedSolver
from jaxsel.solvers.subset_reduction import Scoring, SubsetSummary

# The allowed numbers of nodes per axis, by the number of variances. There are few, so that few kernels are compiled.
_GRID_ORDERS = {1: (24, 48), 2: (16, 24, 32)}
_BLOCK_DEPTHS = (8, 10, 12, 14)
_COLUMN_COUNT_LIMIT = 200  # exclusive, for the global model
_MAX_SUBTREE_ENTRIES = 2**18  # matrix entries in one subtree, over all grid nodes
_SUBTREES_PER_CALL = 16
_PILOT_MODEL_COUNT = 24  # the models whose variances position the grid
_GRID_MARGIN = 0.4  # around those variances, on the solver's working scale
_TARGET_COEFFICIENT_DECAY = 1e8  # per row, from the first Chebyshev coefficient of the loss to the last
_SCORE_TOLERANCE = 2e-7  # in -2 loglik
_SECONDS_PER_BLOCK = 1e-3
_NUMPY_SECONDS_PER_ENTRY = 1.6e-8
_COMPILED_SECONDS_PER_ENTRY = 4e-9


class VarianceGrid(NamedTuple):
    """The marginal Gram matrix and log-determinant at each node of the grid."""

    gram: Float[np.ndarray, "size size nodes"]
    logdet: Float[np.ndarray, " nodes"]
    starts_at_zero: Bool[np.ndarray, " variances"]  # whether the grid's lower edge is a variance of zero
    order: int  # the number of nodes per axis


class SubtreeResult(NamedTuple):
    """The output of `reduce_grid_subtree`, with weights relative to `best_score`.

    The subtree axis is last in the kernel, where its length is 1, and first in the result of `map_kernel`.
    """

    score: Array  # by leaf
    is_singular: Array  # by leaf
    best_score: Array
    is_accurate: Array
    moments: Array  # by column, column and grid node
    variance: Array  # by grid node
    term_weights: Array  # by term


def reduce_grid_subtree(
    gram: Float[Array, "size size nodes 1"],
    penalty: Float[Array, "groups 1"],
    variance_per_rss: Float[Array, "groups 1"],
    row_count: Float[Array, ""],
    logdet: Float[Array, " nodes"],
    starts_at_zero: Bool[Array, " variances"],
    *,
    widths: tuple[int, ...],
    order: int,
) -> SubtreeResult:
    """Fit one subtree. A leaf's score is the minimum over the variances of `row_count * log(rss) + logdet + penalty`.

    Row k of `penalty` and `variance_per_rss` applies to group k of `tree.group_leaves(widths)`.
    """
    xp = get_namespace(gram)
    group_indices = tree.group_leaves(widths).group_indices
    leaves, levels = tree.descend(gram[..., 0], widths)
    rss = leaves.reshape(len(group_indices), -1)
    minima = minimize_interpolants((row_count * xp.log(rss) + logdet).T, order, len(starts_at_zero), _SCORE_TOLERANCE)
    score = minima.value + penalty[group_indices, 0]
    is_inside_grid = (minima.point < 1) & ((minima.point > -1) | starts_at_zero[:, None])

    best_score = score.min()
    weight = (minima.node_weights * xp.exp((best_score - score) / 2)).T
    weighted_variance = weight * rss * variance_per_rss[group_indices]
    sums = tree.MomentSums(moments=weight.reshape(1, 1, -1), variance=weighted_variance.ravel())
    sums, term_weights = tree.ascend(sums, levels, len(logdet))
    return SubtreeResult(
        score=score[..., None],
        is_singular=(minima.point == -1).any(0)[..., None],
        best_score=best_score[..., None],
        is_accurate=(is_inside_grid.all(0) & (minima.error <= _SCORE_TOLERANCE)).all()[..., None],
        moments=sums.moments[..., None],
        variance=sums.variance[..., None],
        term_weights=xp.stack(term_weights).sum(1)[..., None],
    )


class GridSubsetSolver:
    """The `SubsetSolver` for the models of `solver`."""

    min_depth = min(_BLOCK_DEPTHS)

    def __init__(self, solver: LinearMixedSolver) -> None:
        self.solver = solver
        self.variance_count = len(solver.structure.max_group_information)
        self.auxiliary_df = self.variance_count + 1  # with the residual variance

    @staticmethod
    def is_applicable(solver: LinearMixedSolver) -> bool:
        """Return whether the random effects of `solver` are one or two variances without correlations."""
        is_variance = solver.structure.layout.is_alone_in_column
        has_supported_structure = bool(is_variance.all()) and len(is_variance) in _GRID_ORDERS
        return has_supported_structure and len(solver.global_columns) < _COLUMN_COUNT_LIMIT

    def compute_variance_inflation(self) -> Float[np.ndarray, " columns"]:
        fixed_solver = self.solver.least_squares_solver
        return fixed_solver.compute_variance_inflation(len(fixed_solver.gram))[:-1]

    def get_depths(self, compiled: bool) -> tuple[int, ...]:
        return _BLOCK_DEPTHS

    def estimate_seconds(self, widths: tuple[int, ...], compiled: bool) -> float:
        seconds_per_entry = _COMPILED_SECONDS_PER_ENTRY if compiled else _NUMPY_SECONDS_PER_ENTRY
        return _SECONDS_PER_BLOCK + tree.count_entries(widths) * len(self.grid.logdet) * seconds_per_entry

    @cached_property
    def grid(self) -> VarianceGrid:
        """The grid of the lowest order that covers the pilot models' variances, as wide as its accuracy allows."""
        points = self._fit_pilot_models()
        lower = np.maximum(points.min(0) - _GRID_MARGIN, 0)
        upper = points.max(0) + _GRID_MARGIN
        for order in _GRID_ORDERS[self.variance_count]:
            # The loss is analytic within pi of the real axis, so its Chebyshev coefficients decay at a known rate.
            half_width = math.pi / math.sinh(math.log(_TARGET_COEFFICIENT_DECAY * self.solver.row_count) / order)
            if 2 * half_width >= (upper - lower).max():
                break
        lower = np.maximum((lower + upper) / 2 - half_width, 0)
        nodes = np.array(list(product(get_chebyshev_basis(order).nodes, repeat=self.variance_count)))
        gram, logdet = self.solver.compute_grams(lower + half_width * (1 + nodes))
        return VarianceGrid(gram=gram, logdet=logdet, starts_at_zero=lower == 0, order=order)

    def _fit_pilot_models(self) -> Float[np.ndarray, "models variances"]:
        """Return the working variance parameters of random models, from the smallest size to the largest."""
        columns = self.solver.global_columns
        probabilities = np.linspace(0, 1, _PILOT_MODEL_COUNT)[:, None]
        is_included = np.random.default_rng(0).random((_PILOT_MODEL_COUNT, len(columns))) <= probabilities
        is_included[:, :1] = True
        minima = self.solver.optimize_variances(-np.sort(-np.where(is_included, columns, -1)))  # the padding sorts last
        is_converged = minima.loss < np.inf
        return minima.point[is_converged] if is_converged.any() else np.zeros((1, self.variance_count))

    def reduce_subsets(
        self, base: np.ndarray, free: np.ndarray, widths: tuple[int, ...], scoring: Scoring, compiled: bool
    ) -> tuple[Bool[np.ndarray, " blocks"], SubsetSummary | None]:
        columns = np.c_[base, free]
        gram_indices = np.c_[columns, np.full(len(columns), -1)].T
        gram = self.grid.gram[gram_indices[:, None], gram_indices]
        # The Gram matrix decreases as the variances grow, so the last node is the worst conditioned.
        is_accepted = np.linalg.eigvalsh(gram[..., -1].T)[:, 0] > 1 / self.solver.least_squares_solver.condition_limit
        is_accepted &= scoring.rank_penalty[columns.shape[1]] < np.inf
        while is_accepted.any():
            is_accurate, summary = self._reduce_blocks(
                columns[is_accepted], gram[:, :, is_accepted], widths, scoring, compiled
            )
            if summary is not None:
                return is_accepted, summary
            is_accepted[is_accepted] = is_accurate
        return is_accepted, None

    def _reduce_blocks(
        self,
        columns: np.ndarray,
        gram: Float[np.ndarray, "size size blocks nodes"],
        widths: tuple[int, ...],
        scoring: Scoring,
        compiled: bool,
    ) -> tuple[Bool[np.ndarray, " blocks"], SubsetSummary | None]:
        """Return whether the interpolation is accurate for each block and, if it is for all, their summary."""
        block_count, node_count = gram.shape[2:]
        base_count = columns.shape[1] - sum(widths)
        upper_depth = tree.find_upper_depth(widths, _MAX_SUBTREE_ENTRIES // node_count)
        lower_widths = widths[upper_depth:]
        gram, base_pivots = tree.eliminate_columns(gram.reshape(*gram.shape[:2], -1), base_count)
        gram, levels = tree.descend(gram, widths[:upper_depth])
        root_rank = np.repeat(tree.count_leaf_columns(widths[:upper_depth]) + base_count, block_count)
        subtrees = self._reduce_subtrees(gram, root_rank, lower_widths, upper_depth, scoring, compiled)
        is_accurate = subtrees.is_accurate.reshape(-1, block_count).all(0)
        if not is_accurate.all():
            return is_accurate, None

        top_models = TopKBuffer(scoring, tree.count_leaf_columns(lower_widths))
        top_models.add_subtrees(
            np.arange(len(root_rank)),
            subtrees.best_score,
            root_rank,
            lambda index: (subtrees.score[index], subtrees.is_singular[index]),
        )

        # Express each subtree's weights relative to the best model of its block.
        subtree_scores = subtrees.best_score.reshape(-1, block_count)
        best_score = subtree_scores.min(0)
        rescale = np.exp((best_score - subtree_scores) / 2).reshape(-1, 1)
        sums = tree.MomentSums(
            moments=(subtrees.moments.transpose(1, 2, 0, 3) * rescale).reshape(len(gram), len(gram), -1),
            variance=(subtrees.variance * rescale).ravel(),
        )
        sums, upper_node_weights = tree.ascend(sums, levels, block_count * node_count)
        upper_term_weights = [weights.reshape(block_count, node_count).sum(1) for weights in upper_node_weights]
        lower_term_weights = (subtrees.term_weights * rescale).reshape(-1, block_count, len(lower_widths)).sum(0).T

        node_moments = tree.back_substitute_moments(sums, base_pivots)
        moments = node_moments.reshape(*node_moments.shape[:2], block_count, node_count).sum(-1)
        weight = moments[-1, -1]
        variance = sums.variance.reshape(block_count, node_count).sum(1) / weight
        return is_accurate, SubsetSummary(
            is_aliased=np.zeros(block_count, bool),
            singular_counts=subtrees.is_singular.sum(1).reshape(-1, block_count).sum(0),
            best_models=top_models.get_models(block_count, upper_depth),
            averaged_blocks=np.arange(block_count),
            log_weight=np.log(weight) - best_score / 2,
            importance=(np.vstack([*upper_term_weights, lower_term_weights]) / weight).T,
            estimates=self._compute_estimates(columns, (moments / weight).T, variance),
        )

    def _reduce_subtrees(
        self,
        gram: np.ndarray,
        root_rank: np.ndarray,
        widths: tuple[int, ...],
        upper_depth: int,
        scoring: Scoring,
        compiled: bool,
    ) -> SubtreeResult:
        """Run the kernel on the subtrees below `upper_depth` levels. The last axis of `gram` is (subtree, node)."""
        grid = self.grid
        fixed_solver = self.solver.least_squares_solver
        penalty, ranks = tree.compute_leaf_penalties(scoring, root_rank, widths, upper_depth)
        per_subtree = (
            np.moveaxis(gram.reshape(*gram.shape[:2], len(root_rank), -1), 2, 0),
            penalty + fixed_solver.constant,
            scoring.variance_inflation[ranks] / fixed_solver.row_count,
        )
        shared = (np.array(float(fixed_solver.row_count)), grid.logdet, grid.starts_at_zero)
        outputs = map_kernel(
            reduce_grid_subtree,
            per_subtree,
            shared,
            1,
            _SUBTREES_PER_CALL,
            compiled=compiled,
            widths=widths,
            order=grid.order,
        )
        return SubtreeResult._make(outputs)

    def _compute_estimates(self, columns: np.ndarray, moments: np.ndarray, variance: np.ndarray) -> ParameterEstimates:
        """Return each block's averaged estimates from its normalised `moments` and residual `variance`."""
        fixed_solver = self.solver.least_squares_solver
        response_scale = fixed_solver.reduced.response_scale
        coef = -moments[:, :-1, -1]
        return ParameterEstimates(
            columns=columns,
            coef=coef * response_scale,
            cov=moments[:, :-1, :-1] - coef[:, None] * coef[:, :, None],
            covariance_scale=np.full(len(columns), response_scale**2),
            dispersion=variance * response_scale**2 * fixed_solver.total_weight,
        )
