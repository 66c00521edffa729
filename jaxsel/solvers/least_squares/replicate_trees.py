"""The tree of linear models with one more batch axis: the Gram matrices of many replicates, or of every fold."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace, reshape_to_batches, run_kernel
from jaxsel.solvers.least_squares import tree
from jaxsel.solvers.subset_reduction import FoldGrams

_MAX_FINITE_SCORE = 1e300  # replaces an infinite best score, so that the weights are 0 and not NaN
_MAX_SUBTREE_ENTRIES = 2**17  # matrix entries in one subtree, over all folds
_SUBTREES_PER_CALL = 16
_MIN_COMPILED_SUBTREES = 4  # with fewer, NumPy is faster than a compiled call that is padded to `_SUBTREES_PER_CALL`


def find_best_leaves(
    gram: Float[Array, "size size roots"],
    penalty: Float[Array, "ranks roots"],
    row_count: Float[Array, " roots"],
    *,
    base: int,
    widths: tuple[int, ...],
    average: bool,
) -> tuple[Array, ...]:
    """Return the lowest score of each root, `row_count * log(rss) + penalty[free columns]`, and the index of its leaf.

    Every model includes the first `base` columns of `gram`. With `average`, also return each root's moment sums and
    its free terms' weights, where the best model has a weight of 1.
    """
    xp = get_namespace(gram)
    column_counts = tree.count_leaf_columns(widths)
    gram, base_pivots = tree.eliminate_columns(gram, base)
    leaves, levels = tree.descend(gram, widths)
    rss = leaves.reshape(len(column_counts), -1)
    score = xp.log(rss) * row_count + penalty[column_counts]
    best_score = score.min(0)
    if not average:
        return best_score, score.argmin(0)

    weight = xp.exp((xp.minimum(best_score, _MAX_FINITE_SCORE) - score) / 2)
    residual_df = xp.maximum(row_count - base - np.arange(len(penalty))[:, None], 1)
    weighted_variance = weight * rss * (1 / residual_df)[column_counts]
    sums = tree.MomentSums(moments=weight.reshape(1, 1, -1), variance=weighted_variance.ravel())
    sums, term_weights = tree.ascend(sums, levels, len(best_score))
    stacked_weights = xp.stack([best_score, *term_weights])[1:]  # the dropped row allows an empty `widths`
    return best_score, score.argmin(0), tree.back_substitute_moments(sums, base_pivots), stacked_weights


def cross_validate_block(
    grams: FoldGrams, widths: tuple[int, ...], compiled: bool
) -> Float[np.ndarray, "subsets sums"]:
    """Return the weighted sums over the folds of `grams` of the test RSS of each subset of the terms of `widths`."""
    sum_count, fold_count = grams.sum_weights.shape
    base_count = len(grams.training) - sum(widths) - 1
    upper_depth = tree.find_upper_depth(widths, _MAX_SUBTREE_ENTRIES // fold_count)
    subtree_count = 1 << upper_depth
    root_grams = [
        np.moveaxis(gram.reshape(*gram.shape[:2], subtree_count, fold_count), 2, 0)
        for gram in _descend_with_test_grams(grams.training, grams.test, base_count, widths[:upper_depth])
    ]

    compiled = compiled and subtree_count >= _MIN_COMPILED_SUBTREES
    parts = []
    for start in range(0, subtree_count, _SUBTREES_PER_CALL):
        batches = tuple(np.ascontiguousarray(gram[start : start + _SUBTREES_PER_CALL]) for gram in root_grams)
        if compiled:
            batches = tuple(reshape_to_batches(batch, _SUBTREES_PER_CALL, 1)[:, 0] for batch in batches)
        (sums,) = run_kernel(
            compute_held_out_errors, batches, (grams.sum_weights,), compiled=compiled, widths=widths[upper_depth:]
        )
        parts.append(np.asarray(sums))
    return np.concatenate(parts)[:subtree_count].swapaxes(0, 1).reshape(-1, sum_count)


def compute_held_out_errors(
    training_gram: Float[Array, "size size folds"],
    test_gram: Float[Array, "size size folds"],
    sum_weights: Float[Array, "sums folds"],
    *,
    widths: tuple[int, ...],
) -> tuple[Float[Array, "leaves sums"]]:
    """Return `sum_weights @ (v' test_gram v)` for each leaf, where v = (-coefficients, 1) is from `training_gram`."""
    _, test_rss = _descend_with_test_grams(training_gram, test_gram, 0, widths)
    return (test_rss.reshape(-1, sum_weights.shape[1]) @ sum_weights.T,)


def _descend_with_test_grams(
    training_gram: Array, test_gram: Array, base_count: int, widths: tuple[int, ...]
) -> tuple[Array, Array]:
    """Include `base_count` columns and descend on `training_gram`, with the same column operations on `test_gram`."""
    training_gram, base_pivots = tree.eliminate_columns(training_gram, base_count)
    test_gram = _apply_pivots(test_gram, base_pivots)
    training_gram, levels = tree.descend(training_gram, widths)
    for width, pivots in zip(widths, levels):
        children = [test_gram[width:, width:], _apply_pivots(test_gram, pivots)]
        test_gram = get_namespace(test_gram).concatenate(children, axis=-1)
    return training_gram, test_gram


def _apply_pivots(gram: Float[Array, "size size nodes"], pivots: list[tree.Pivot]) -> Array:
    """Update `gram` for each of `pivots`, which subtracts `slope` times the first column from the later columns.

    That is the rank-two update `G[1:, 1:] - slope u' - u slope'`, where `u = G[1:, 0] - slope G[0, 0] / 2`.
    """
    for slope, _ in pivots:
        update = gram[1:, 0] - slope * (gram[0, 0] / 2)
        gram = gram[1:, 1:] - slope[:, None] * update - update[:, None] * slope
    return gram
