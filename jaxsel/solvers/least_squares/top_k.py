"""Select the best models from the leaves of many subtrees."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.backend import Array, round_up_to_bucket, run_kernel
from jaxsel.solvers.subset_reduction import Scoring, SubsetModels


class TopKBuffer:
    """Holds the `scoring.keep` best leaves of the subtrees that it has been given.

    `leaf_column_counts` is the number of columns that each leaf adds to its subtree's root. Until `get_models`, the
    stored `block_index` is that of the subtree, and `subset_index` is that of the leaf within it.
    """

    def __init__(self, scoring: Scoring, leaf_column_counts: Int[np.ndarray, " leaves"]) -> None:
        self._keep = scoring.keep
        self._cutoff = scoring.cutoff
        self._leaf_column_counts = leaf_column_counts
        no_indices = np.zeros(0, int)
        empty = SubsetModels(
            block_index=no_indices,
            subset_index=no_indices,
            score=np.zeros(0),
            rank=no_indices,
            is_singular=np.zeros(0, bool),
        )
        self._parts = [empty]
        self._model_count = 0

    def add_subtrees(
        self, subtrees: np.ndarray, best_score: np.ndarray, root_rank: np.ndarray, get_leaves: Callable[[int], tuple]
    ) -> None:
        """Add the leaves of the subtrees with the indices `subtrees`.

        `get_leaves(i)` returns the scores and singularity flags of the leaves of `subtrees[i]`. It is called only if
        `best_score[i]` is low enough to be kept.
        """
        for index in np.flatnonzero(best_score < self._cutoff).tolist():
            if best_score[index] >= self._cutoff:  # the cutoff decreases during this loop
                continue
            score, is_singular = get_leaves(index)
            leaves = np.flatnonzero(score < self._cutoff)
            models = SubsetModels(
                block_index=np.full(len(leaves), subtrees[index]),
                subset_index=leaves,
                score=score[leaves],
                rank=root_rank[index] + self._leaf_column_counts[leaves],
                is_singular=is_singular[leaves],
            )
            self._append(models)

    def add_device_subtrees(
        self,
        subtrees: np.ndarray,
        best_score: np.ndarray,
        root_rank: np.ndarray,
        scores: Float[Array, "1 leaves padded_subtrees"],
    ) -> None:
        """Add leaves whose `scores` are on an accelerator. Only the best are copied to the host."""
        if not best_score.min() < self._cutoff:
            return
        count = min(round_up_to_bucket(self._keep, 1), scores.size)
        outputs = run_kernel(select_lowest_scores, (scores,), (np.array(len(subtrees)),), compiled=True, count=count)
        score, flat_indices = (np.asarray(output)[0] for output in outputs)
        is_kept = score < self._cutoff
        leaves, indices = np.divmod(flat_indices[is_kept].astype(int), scores.shape[2])
        models = SubsetModels(
            block_index=subtrees[indices],
            subset_index=leaves,
            score=score[is_kept],
            rank=root_rank[indices] + self._leaf_column_counts[leaves],
            is_singular=np.zeros(len(indices), bool),
        )
        self._append(models)

    def get_models(self, block_count: int, upper_depth: int) -> SubsetModels:
        """Return the best models, given that the subtrees lie below `upper_depth` levels of `block_count` blocks."""
        models = self._select_best()
        upper_subsets, block_indices = np.divmod(models.block_index, block_count)
        subset_indices = (models.subset_index << upper_depth) | upper_subsets
        return models._replace(block_index=block_indices, subset_index=subset_indices)

    def _append(self, models: SubsetModels) -> None:
        self._parts.append(models)
        self._model_count += len(models.score)
        if self._model_count > 2 * self._keep:  # trimming only at twice the size amortises its cost
            best_models = self._select_best()
            self._parts = [best_models]
            self._model_count = self._keep
            self._cutoff = best_models.score.max()

    def _select_best(self) -> SubsetModels:
        models = SubsetModels._make(map(np.concatenate, zip(*self._parts)))
        if self._model_count <= self._keep:
            return models
        return models.select(np.argpartition(models.score, self._keep)[: self._keep])


def select_lowest_scores(
    scores: Float[Array, "leaves roots"], root_count: Int[Array, ""], *, count: int
) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """Return the `count` lowest `scores` of the first `root_count` roots, and their indices in the flattened array.

    The scores are divided into groups. The lowest lie in the `count` groups with the lowest minima, so only those
    are sorted.
    """
    import jax.numpy as jnp

    group_size = 1 << (((scores.size // count).bit_length() - 1) // 2)  # about sqrt(scores.size / count)
    groups = jnp.where(np.arange(scores.shape[1]) < root_count, scores, np.inf).reshape(group_size, -1)
    best_groups = jnp.argsort(groups.min(0))[:count]
    candidate_scores = groups[:, best_groups].ravel()
    flat_indices = (np.arange(group_size)[:, None] * groups.shape[1] + best_groups).ravel()
    order = jnp.argsort(candidate_scores)[:count]
    return candidate_scores[order], flat_indices[order]
