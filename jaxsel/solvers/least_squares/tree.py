"""Fit every subset of some terms in constant time each: one pass down a tree fits them, and one pass up averages them.

A node holds the Gram matrix of the undecided columns and the response. The node axis is last, so that a level is
one long vector operation. Children without a term precede children with it, so bit j of a leaf's index is term j.
`widths` is always the number of columns of each term.

On an accelerator, `reduce_subtree` unrolls the last levels, which hold most of the nodes. The same functions then
operate on NumPy object arrays whose elements are JAX vectors, so XLA sees only elementwise operations and fuses across
levels. That is why they are annotated with `Shaped` and not `Float`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxsel.runtime.backend import Array, get_namespace
from jaxsel.runtime.devices import is_accelerator
from jaxsel.solvers.subset_reduction import Scoring

ArrayTree = TypeVar("ArrayTree")
Pivot = tuple[Array, Array]  # the later columns' slopes on an eliminated column, and 1 / its squared norm

_MAX_EXPANDED_SUM_LENGTH = 5  # XLA fuses a short explicit sum with adjacent operations, but not a reduction


class MomentSums(NamedTuple):
    """Weighted sums over the leaves below each node, with v = (-coefficients, 1) and s² the residual variance."""

    moments: Shaped[Array, "size size nodes"]  # of v v' + s² inv(X'X); the last entry is the total weight
    variance: Shaped[Array, " nodes"]  # of s²

    def select(self, nodes: slice) -> "MomentSums":
        return MomentSums(moments=self.moments[..., nodes], variance=self.variance[..., nodes])


class LeafGroups(NamedTuple):
    """The leaves of a tree, grouped by their numbers of columns and terms, which determine their penalty."""

    column_counts: Int[np.ndarray, " groups"]
    term_counts: Int[np.ndarray, " groups"]
    group_indices: Int[np.ndarray, " leaves"]


def eliminate_column(gram: Shaped[Array, "size size nodes"]) -> tuple[Shaped[Array, "size-1 size-1 nodes"], Pivot]:
    """Include the first column of `gram`: return the Schur complement `G[1:, 1:] - G[1:, 0] G[0, 1:] / G[0, 0]`."""
    inverse_pivot = 1 / gram[0, 0]
    column = gram[1:, 0]
    slope = column * inverse_pivot
    return gram[1:, 1:] - column[:, None] * slope, (slope, inverse_pivot)


def eliminate_columns(gram: Shaped[Array, "size size nodes"], count: int) -> tuple[Array, list[Pivot]]:
    """Include the first `count` columns of `gram`, and return the Schur complement and the pivots."""
    pivots = []
    for _ in range(count):
        gram, pivot = eliminate_column(gram)
        pivots.append(pivot)
    return gram, pivots


def descend(gram: Shaped[Array, "size size roots"], widths: tuple[int, ...]) -> tuple[Array, list[list[Pivot]]]:
    """Branch on each term of `widths`, and return the last level's Gram matrices and every level's pivots."""
    levels = []
    for width in widths:
        included, pivots = eliminate_columns(gram, width)
        gram = get_namespace(gram).concatenate([gram[width:, width:], included], axis=-1)
        gram, pivots = _add_fusion_barrier((gram, pivots), like=gram)
        levels.append(pivots)
    return gram, levels


def back_substitute_moments(
    sums: MomentSums, pivots: list[Pivot], sibling_moments: Array | None = None
) -> Shaped[Array, "size size nodes"]:
    """Extend `sums.moments` to the columns of `pivots`, and add `sibling_moments`, whose models lack those columns.

    An eliminated column's entry of v is `-slope . (the later entries)`, with the residual variance `s² / pivot`.
    """
    xp = get_namespace(sums.moments)
    moments = sums.moments
    for index, (slope, inverse_pivot) in reversed(list(enumerate(pivots))):
        cross_moments = _dot(moments, slope)
        second_moment = _dot(cross_moments, slope) + sums.variance * inverse_pivot
        if index == 0 and sibling_moments is not None:
            if len(pivots) > 1:
                padding = (len(pivots) - 1, 0)
                sibling_moments = xp.pad(sibling_moments, (padding, padding, (0, 0)))
            moments = moments + sibling_moments
        first_row = xp.concatenate([second_moment[None], -cross_moments])
        moments = xp.concatenate([first_row[None], xp.concatenate([-cross_moments[:, None], moments], axis=1)])
    return moments


def ascend(sums: MomentSums, levels: list[list[Pivot]], root_count: int) -> tuple[MomentSums, list[Array]]:
    """Merge the leaves' `sums` up through `levels`. Also return, for each term and root, the weight with that term."""
    term_weights = []
    for pivots in reversed(levels):
        parent_count = len(sums.variance) // 2
        excluded = sums.select(slice(parent_count))
        included = sums.select(slice(parent_count, None))
        term_weight = included.moments[-1, -1].reshape(-1, root_count).sum(0)
        sums = MomentSums(
            moments=back_substitute_moments(included, pivots, excluded.moments),
            variance=excluded.variance + included.variance,
        )
        sums, term_weight = _add_fusion_barrier((sums, term_weight), like=sums.moments)
        term_weights.append(term_weight)
    return sums, term_weights[::-1]


def reduce_subtree(
    gram: Float[Array, "size size roots"],
    penalty: Float[Array, "groups roots"],
    variance_per_rss: Float[Array, "groups roots"],
    row_count: Float[Array, ""],
    *,
    widths: tuple[int, ...],
    unrolled_columns: int = 0,
) -> tuple[Float[Array, "leaves roots"], Float[Array, " roots"], Array, Array, Float[Array, "terms roots"]]:
    """Return each leaf's score, `row_count * log(rss) + penalty`, and each root's best score, sums and term weights.

    A leaf's weight is `exp((best score - score) / 2)`. Row k of `penalty` and `variance_per_rss` applies to group k
    of `group_leaves(widths)`. The last levels are unrolled, up to a total width of `unrolled_columns`, which must be
    0 for NumPy arrays.
    """
    xp = get_namespace(gram)
    group_indices = group_leaves(widths).group_indices
    root_count = gram.shape[-1]
    dense_depth = sum(sum(widths[level:]) > unrolled_columns for level in range(len(widths)))
    unrolled_widths = widths[dense_depth:]

    leaves, levels = descend(gram, widths[:dense_depth])
    leaves, unrolled_levels = _descend_unrolled(leaves, unrolled_widths) if unrolled_widths else (leaves, [])
    rss = leaves.reshape(len(group_indices), -1)
    score = row_count * xp.log(rss) + penalty[group_indices]
    best_score = score.min(0)

    weight = xp.exp((best_score - score) / 2)
    weighted_variance = weight * rss * variance_per_rss[group_indices]
    sums = MomentSums(moments=weight.reshape(1, 1, -1), variance=weighted_variance.ravel())
    sums, unrolled_weights = _ascend_unrolled(sums, unrolled_levels, root_count) if unrolled_widths else (sums, [])
    sums, term_weights = ascend(sums, levels, root_count)
    return score, best_score, sums.moments, sums.variance, xp.stack(term_weights + unrolled_weights)


def compute_leaf_penalties(
    scoring: Scoring, root_rank: Int[np.ndarray, " subtrees"], widths: tuple[int, ...], upper_depth: int
) -> tuple[Float[np.ndarray, "subtrees groups"], Int[np.ndarray, "subtrees groups"]]:
    """Return the penalty and the rank of each leaf group in each subtree of `widths` below `upper_depth` levels."""
    groups = group_leaves(widths)
    root_term_counts = np.repeat(count_leaf_terms(upper_depth), len(root_rank) >> upper_depth)
    ranks = root_rank[:, None] + groups.column_counts
    return scoring.rank_penalty[ranks] + scoring.prior_penalty[root_term_counts[:, None] + groups.term_counts], ranks


@lru_cache(256)
def count_leaf_columns(widths: tuple[int, ...]) -> np.ndarray:
    """Return the number of columns that each leaf of the tree of `widths` includes."""
    column_counts = np.zeros(1, np.int32)
    for width in widths:
        column_counts = np.r_[column_counts, column_counts + width]
    return column_counts


def count_leaf_terms(depth: int) -> np.ndarray:
    """Return the number of terms that each leaf of a tree of `depth` levels includes."""
    return count_leaf_columns((1,) * depth)


@lru_cache(256)
def group_leaves(widths: tuple[int, ...]) -> LeafGroups:
    """Group the leaves of the tree of `widths`."""
    radix = len(widths) + 1
    leaf_keys = count_leaf_columns(widths) * radix + count_leaf_terms(len(widths))
    keys, group_indices = np.unique(leaf_keys, return_inverse=True)
    column_counts, term_counts = np.divmod(keys, radix)
    return LeafGroups(
        column_counts=column_counts, term_counts=term_counts, group_indices=group_indices.astype(np.int32)
    )


@lru_cache(1024)
def count_entries(widths: tuple[int, ...]) -> int:
    """Return the number of matrix entries that `descend` computes for one root and `widths`."""
    return sum(2**level * (width + 1) * (sum(widths[level + 1 :]) + 1) ** 2 for level, width in enumerate(widths))


def find_upper_depth(widths: tuple[int, ...], max_entries: int) -> int:
    """Return the fewest levels of `widths` below which a subtree has at most `max_entries` entries, or one level."""
    last_level = len(widths) - 1
    return next((level for level in range(last_level) if count_entries(widths[level:]) <= max_entries), last_level)


def _dot(array: Array, slope: Array) -> Array:
    """Return the product of `array`, a vector or symmetric matrix at each node, and the vector `slope` at that node."""
    if len(slope) > _MAX_EXPANDED_SUM_LENGTH:
        return (array * slope).sum(-2)
    return sum((array[j] * slope[j] for j in range(1, len(slope))), array[0] * slope[0])


def _add_fusion_barrier(arrays: ArrayTree, like: Array) -> ArrayTree:
    """Return `arrays`, which XLA must then store on an accelerator and not recompute in the next level's kernels."""
    if isinstance(like, np.ndarray) or not is_accelerator():
        return arrays
    import jax

    return jax.lax.optimization_barrier(arrays)


def _split_vectors(array: Float[Array, "*shape nodes"]) -> np.ndarray:
    """Return an object array whose elements are the vectors along the last axis of `array`."""
    vectors = np.empty(array.shape[:-1], object)
    for index in np.ndindex(vectors.shape):
        vectors[index] = array[index]
    return vectors


def _descend_unrolled(
    gram: Float[Array, "size size nodes"], widths: tuple[int, ...]
) -> tuple[Array, list[list[Pivot]]]:
    """Compute `descend(gram, widths)` with one JAX vector for each matrix entry. The pivots remain object arrays."""
    leaves, levels = descend(_split_vectors(gram[:, :, None]), widths)
    rss = get_namespace(gram).stack(list(leaves.flat))
    return _add_fusion_barrier(rss, like=rss).reshape(1, 1, -1), levels


def _ascend_unrolled(sums: MomentSums, levels: list[list[Pivot]], root_count: int) -> tuple[MomentSums, list[Array]]:
    """Compute `ascend(sums, levels, root_count)` for the `levels` that `_descend_unrolled` returns."""
    xp = get_namespace(sums.moments)
    leaf_count = 1 << len(levels)
    leaf_sums = MomentSums(
        moments=_split_vectors(sums.moments.reshape(1, 1, leaf_count, -1)),
        variance=_split_vectors(sums.variance.reshape(leaf_count, -1)),
    )
    node_sums, term_weights = ascend(leaf_sums, levels, root_count=1)

    size = len(node_sums.moments)
    triangle = [list(node_sums.moments[i, : i + 1, 0]) for i in range(size)]  # the moments are symmetric
    vectors = (triangle, node_sums.variance[0], [weight[0] for weight in term_weights])
    triangle, variance, term_weights = _add_fusion_barrier(vectors, like=sums.moments)
    moments = xp.stack([xp.stack([triangle[max(i, j)][min(i, j)] for j in range(size)]) for i in range(size)])
    root_term_weights = [weight.reshape(-1, root_count).sum(0) for weight in term_weights]
    return MomentSums(moments=moments, variance=variance), root_term_weights
