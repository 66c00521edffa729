"""Group the blocks whose trees have the same shape, so that one kernel call can process them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxsel.fitting.problem import Problem
from jaxsel.search.candidates.sets import SubsetBlocks
from jaxsel.solvers.fits import group_by_size


class ShapeGroup(NamedTuple):
    """Blocks with equal numbers of base columns, and equal numbers of columns in each free term."""

    rows: Int[np.ndarray, " blocks"]  # indices into the grouped `SubsetBlocks`
    base: Int[np.ndarray, "blocks base_columns"]
    free: Int[np.ndarray, "blocks free_columns"]
    widths: tuple[int, ...]  # the number of columns of each free term

    def select(self, blocks: slice) -> "ShapeGroup":
        return ShapeGroup(rows=self.rows[blocks], base=self.base[blocks], free=self.free[blocks], widths=self.widths)

    @property
    def columns(self) -> Int[np.ndarray, "columns blocks"]:
        """The Gram matrix indices of the base columns, the free columns and the response, which is -1."""
        return np.c_[self.base, self.free, np.full(len(self.rows), -1)].T


def group_by_shape(problem: Problem, blocks: SubsetBlocks, by_term_count: bool = False) -> Iterator[ShapeGroup]:
    """Partition `blocks` by shape. With `by_term_count`, a group's bases also have equal numbers of terms."""
    for rows, base_columns in group_by_size(problem.get_columns(blocks.base)):
        term_counts = (blocks.base[rows] >= 0).sum(1) if by_term_count else np.zeros(len(rows), int)
        keys = np.c_[term_counts, problem.term_widths[blocks.free[rows]]]
        distinct_keys, key_indices = np.unique(keys, axis=0, return_inverse=True)
        for key_index, widths in enumerate(distinct_keys[:, 1:]):
            is_member = key_indices.ravel() == key_index
            offsets = problem.design.coding.starts[blocks.free[rows[is_member]]] - (np.cumsum(widths) - widths)
            yield ShapeGroup(
                rows=rows[is_member],
                base=base_columns[is_member],
                free=np.repeat(offsets, widths, axis=1) + np.arange(widths.sum()),
                widths=tuple(widths.tolist()),
            )
