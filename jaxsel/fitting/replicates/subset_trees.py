"""Score all subsets of some terms in many replicates at once, by the tree of sweeps on their Gram matrices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.fitting.replicates.grams import ReplicateGrams
from jaxsel.runtime.backend import map_kernel
from jaxsel.solvers.least_squares import tree
from jaxsel.solvers.least_squares.replicate_trees import find_best_leaves

MAX_TREE_DEPTH = 12  # free terms
_MIN_COMPILED_DEPTH = 8  # a shallower tree does not repay its compilation
_NUMPY_STEP_ENTRIES = 2**19  # matrix entries in one vectorised step
_COMPILED_STEP_ENTRIES = 2**16
_ROOT_MATRIX_COUNT = 4  # the arrays of the size of the root's Gram matrix that a tree needs
_MIN_TREES_PER_STEP = 8
_STEPS_PER_CALL = 16
_SECONDS_PER_OPERATION = 4e-9


class TreeSummaries(NamedTuple):
    """The result of one tree for each block and replicate. In the sums, a tree's best model has a weight of 1.

    Attributes:
        best_score: The lowest score of a subset.
        best_subset: That subset, as a bit mask of the free terms.
        moments: The weighted sum of `v v'` plus the coefficients' covariance, where `v = (-coef, 1)`.
        term_weights: The total weight of the subsets that contain each free term.
    """

    best_score: Float[np.ndarray, "blocks replicates"]
    best_subset: Int[np.ndarray, "blocks replicates"]
    moments: Float[np.ndarray, "blocks replicates size size"] | None = None
    term_weights: Float[np.ndarray, "blocks replicates free_terms"] | None = None


class SubsetTree(NamedTuple):
    """The shape of a tree: the columns that every model has, and the number of columns of each free term."""

    base_column_count: int
    widths: tuple[int, ...]

    @property
    def size(self) -> int:
        """The order of the root's Gram matrix, which includes the response."""
        return self.base_column_count + sum(self.widths) + 1

    def estimate_seconds(self) -> float:
        """Return the approximate time for one block in one replicate, on one core."""
        operation_count = tree.count_entries(self.widths) + 2 ** len(self.widths) + self.size**3 / 3
        return operation_count * _SECONDS_PER_OPERATION

    def count_trees_per_step(self, compiled: bool) -> int:
        """Return how many pairs of a block and a replicate fit in one vectorised step, in a `compiled` job or not."""
        step_entries = _COMPILED_STEP_ENTRIES if self._uses_kernel(compiled) else _NUMPY_STEP_ENTRIES
        tree_entries = tree.count_entries(self.widths) + _ROOT_MATRIX_COUNT * self.size**2
        return max(step_entries // tree_entries, _MIN_TREES_PER_STEP)

    def summarize(
        self,
        grams: ReplicateGrams,
        columns: Int[np.ndarray, "size blocks"],
        rank_penalty: Float[np.ndarray, "replicates ranks"],
        compiled: bool,
        average: bool,
    ) -> TreeSummaries:
        """Score the subsets of each block of `columns` in each of `grams` by `n * log(rss) + rank_penalty[rank]`.

        `columns` holds the base columns, the free columns and the response. Only with `average` are there sums.
        """
        block_count = columns.shape[1]
        replicate_count = len(grams.row_count)
        root_grams = grams.gram[columns[:, None], columns].reshape(self.size, self.size, -1)
        per_tree = (
            np.moveaxis(root_grams, 2, 0),
            np.tile(rank_penalty[:, self.base_column_count : self.size], (block_count, 1)),
            np.tile(grams.row_count, block_count),
        )
        lane_count = 1 << (self.count_trees_per_step(compiled).bit_length() - 1)
        outputs = map_kernel(
            find_best_leaves,
            per_tree,
            (),
            lane_count,
            _STEPS_PER_CALL,
            compiled=self._uses_kernel(compiled),
            base=self.base_column_count,
            widths=self.widths,
            average=average,
        )
        best_score, best_subset, *sums = (
            output.reshape(block_count, replicate_count, *output.shape[1:]) for output in outputs
        )
        moments, term_weights = sums if average else (None, None)
        return TreeSummaries(best_score=best_score, best_subset=best_subset, moments=moments, term_weights=term_weights)

    def _uses_kernel(self, compiled: bool) -> bool:
        return compiled and len(self.widths) >= _MIN_COMPILED_DEPTH
