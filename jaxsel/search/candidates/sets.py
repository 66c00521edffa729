"""Sets of candidate models with random access by index.

Models come in blocks. A block has base terms, which all its models contain, and `depth` free terms, of which each
model contains one subset. A solver that shares work within a block asks for deep ones. One model is a block of depth 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from jaxsel.design.coding import TermIndices
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.diagram import ACCEPT_NODE, REJECT_NODE, Diagram, build_diagram


def unpack_subsets(subset_indices: Int[np.ndarray, " models"], depth: int) -> Int[np.ndarray, "models depth"]:
    """Return the lowest `depth` bits of `subset_indices`. Bit j is 1 if the subset contains free term j."""
    return (subset_indices[:, None] >> np.arange(depth)) & 1


class SubsetBlocks(NamedTuple):
    """The base terms and free terms of some blocks of equal depth."""

    base: TermIndices
    free: Int[np.ndarray, "models depth"]

    @staticmethod
    def from_models(term_indices: TermIndices) -> "SubsetBlocks":
        """Return one block of depth 0 for each model in `term_indices`."""
        return SubsetBlocks(base=term_indices, free=term_indices[:, :0])

    @property
    def block_count(self) -> int:
        return len(self.base)

    @property
    def depth(self) -> int:
        return self.free.shape[1]

    @property
    def largest_models(self) -> TermIndices:
        """The base terms of each block, followed by all its free terms."""
        return np.hstack([self.base, self.free])

    def select(self, rows: np.ndarray | slice) -> "SubsetBlocks":
        """Return the blocks at `rows`."""
        return SubsetBlocks(base=self.base[rows], free=self.free[rows])

    def get_models(
        self, block_indices: Int[np.ndarray, " models"], subset_indices: Int[np.ndarray, " models"]
    ) -> TermIndices:
        """Return the model at each pair of `block_indices` and `subset_indices`."""
        is_included = unpack_subsets(subset_indices, self.depth)
        return np.hstack([self.base[block_indices], np.where(is_included, self.free[block_indices], -1)])

    def list_models(self) -> TermIndices:
        """Return every model of every block."""
        return self.split(self.depth).base if self.depth else self.base

    def split(self, term_count: int) -> "SubsetBlocks":
        """Divide each block into one for each subset of its first `term_count` free terms."""
        subset_indices, block_indices = np.divmod(np.arange(self.block_count << term_count), self.block_count)
        prefixes = SubsetBlocks(base=self.base, free=self.free[:, :term_count])
        return SubsetBlocks(
            base=prefixes.get_models(block_indices, subset_indices), free=self.free[block_indices, term_count:]
        )


class Candidates(Protocol):
    """A set of models that is partitioned into blocks."""

    @property
    def counts(self) -> dict[int, float]:
        """The number of blocks of each depth."""

    def get_blocks(self, depth: int, indices: Int[np.ndarray, " blocks"]) -> SubsetBlocks:
        """Return the blocks at `indices` among those of `depth`."""


def count_models(candidates: Candidates) -> float:
    """Return the number of models in all blocks of `candidates`."""
    return sum(block_count * 2**depth for depth, block_count in candidates.counts.items())


@dataclass(frozen=True)
class ListedModels:
    """An explicit list of models, each a block of depth 0."""

    term_indices: TermIndices

    @property
    def counts(self) -> dict[int, float]:
        return {0: len(self.term_indices)}

    def get_blocks(self, depth: int, indices: Int[np.ndarray, " blocks"]) -> SubsetBlocks:
        return SubsetBlocks.from_models(self.term_indices[indices])

    def with_term(self, term: int) -> "ListedModels":
        """Return the models that contain `term`."""
        return ListedModels(self.term_indices[(self.term_indices == term).any(1)])


class BlockShape(NamedTuple):
    """The blocks that a solver prefers."""

    depths: Sequence[int]  # the allowed depths besides 0
    may_be_free: Bool[np.ndarray, " terms"]
    priority: np.ndarray  # terms with higher values are decided first, and so tend to be base terms


class AdmissibleModels:
    """Every model that satisfies `constraints`, in blocks as deep as those and `shape` allow."""

    def __init__(self, constraints: Constraints, shape: BlockShape) -> None:
        # Terms that constrain others are decided first, which leaves the longest runs of free terms at the end.
        term_order = np.lexsort((-shape.priority, shape.may_be_free, -constraints.influence, ~constraints.is_fixed))
        self._diagram = build_diagram(constraints, term_order)
        self._block_depth = _compute_block_depths(self._diagram, shape.may_be_free)

        max_depth = self._block_depth.max()
        depths = [0, *(depth for depth in shape.depths if depth <= max_depth)]
        is_block_root = np.isin(self._block_depth, depths)
        self._path_counts = {depth: self._count_paths(depth, is_block_root) for depth in depths}
        root = self._diagram.root
        self.counts = {depth: float(counts[root]) for depth, counts in self._path_counts.items() if counts[root]}

        # Table k follows 2^k exclusion edges, so that the next term of a model is found by binary search.
        self._jump_tables = [np.where(is_block_root, REJECT_NODE, self._diagram.exclude_child)]
        while True:
            doubled = self._jump_tables[-1][self._jump_tables[-1]]
            if (doubled == REJECT_NODE).all():
                break
            self._jump_tables.append(doubled)

    def _count_paths(self, depth: int, is_block_root: np.ndarray) -> np.ndarray:
        """Return the number of paths from each node to a block of `depth`, as floats, which are exact up to 2^53."""
        diagram = self._diagram
        counts = (self._block_depth == depth).astype(float)
        with np.errstate(over="ignore"):
            for layer in reversed(diagram.layers):
                child_counts = counts[diagram.exclude_child[layer]] + counts[diagram.include_child[layer]]
                counts[layer] = np.where(is_block_root[layer], counts[layer], child_counts)
        return counts

    def get_blocks(self, depth: int, indices: Int[np.ndarray, " blocks"]) -> SubsetBlocks:
        """Return the blocks at `indices`. At each node, the paths that exclude its term have the lower indices."""
        diagram = self._diagram
        path_counts = self._path_counts[depth]
        node = np.full(len(indices), diagram.root)
        path_index = indices.astype(float)  # among the paths from `node`
        base_terms = []
        while (self._block_depth[node] != depth).any():
            for jump_table in reversed(self._jump_tables):
                target = jump_table.take(node)
                node = np.where(path_counts.take(target) > path_index, target, node)
            is_unfinished = self._block_depth.take(node) != depth
            base_terms.append(np.where(is_unfinished, diagram.term.take(node), -1))
            path_index -= path_counts.take(self._jump_tables[0].take(node))
            node = np.where(is_unfinished, diagram.include_child.take(node), node)

        free_terms = []
        for _ in range(depth):
            free_terms.append(diagram.term[node])
            node = diagram.include_child[node]
        return SubsetBlocks(base=_stack_terms(base_terms, len(indices)), free=_stack_terms(free_terms, len(indices)))


def _compute_block_depths(diagram: Diagram, may_be_free: np.ndarray) -> np.ndarray:
    """Return the number of terms that remain at each node of `diagram` if all of them are free, and otherwise -1."""
    depths = np.full(len(diagram.term), -1, np.int16)
    depths[ACCEPT_NODE] = 0
    for layer in reversed(diagram.layers):
        child_depths = depths[diagram.include_child[layer]]
        is_free = (diagram.include_child[layer] == diagram.exclude_child[layer]) & may_be_free[diagram.term[layer]]
        depths[layer] = np.where(is_free & (child_depths >= 0), child_depths + 1, -1)
    return depths


def _stack_terms(columns: list[np.ndarray], block_count: int) -> np.ndarray:
    return np.array(columns, np.int16).reshape(len(columns), block_count).T
