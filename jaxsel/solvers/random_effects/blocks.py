"""Block algebra for a mixed model's random-effects matrix Z, covariance factor L and row weights W.

Block (a, b) of a symmetric matrix such as Z'WZ couples the effects a and b. Between two nested effects it has one
entry for each of the finer groups, and the shape (groups, models). Any other block has the shape (groups of a, groups
of b, models). The fixed columns may follow as one more dense effect. The model axis has length 1 in an array that all
models share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace, segment_sum
from jaxsel.solvers.random_effects.structure import EffectLayout, Grouping

Blocks = dict[tuple[int, int], Array]
Vector = list[Array]  # one array of the shape (groups, models) for each effect
Entries = Float[Array, "entries #models"]  # of L


def add_arrays(arrays: list[Array]) -> Array:
    """Return the sum of `arrays`, without the initial addition to 0 of the built-in `sum`."""
    return sum(arrays[1:], arrays[0])


def multiply_batches(
    left: Float[Array, "i j #models"], right: Float[Array, "j k #models"]
) -> Float[Array, "i k #models"]:
    """Return each model's matrix product of `left` and `right`."""
    left = left.transpose(2, 0, 1)
    right = right.transpose(2, 0, 1)
    if isinstance(left, np.ndarray):  # NumPy calls BLAS only on contiguous matrices
        left = np.ascontiguousarray(left)
        right = np.ascontiguousarray(right)
    return (left @ right).transpose(1, 2, 0)


def transpose_block(block: Array) -> Array:
    """Return block (b, a) of a symmetric matrix from its `block` (a, b)."""
    return block if block.ndim == 2 else block.swapaxes(0, 1)


def symmetrize_blocks(upper: Blocks) -> Blocks:
    """Return all the blocks of a symmetric matrix from those of its `upper` triangle."""
    return {(b, a): transpose_block(block) for (a, b), block in upper.items()} | upper


def count_block_rows(blocks: Blocks) -> int:
    """Return the number of effects in `blocks`, counting any fixed columns as one."""
    return max(blocks)[0] + 1


def append_fixed_columns(random_blocks: Blocks, cross_blocks: Sequence[Array], fixed_block: Array) -> Blocks:
    """Return [[Z'WZ, Z'WX], [X'WZ, X'WX]] from `random_blocks`, each effect's `cross_blocks` and `fixed_block`."""
    fixed_index = len(cross_blocks)
    border = {(effect, fixed_index): block for effect, block in enumerate(cross_blocks)}
    return random_blocks | symmetrize_blocks(border) | {(fixed_index, fixed_index): fixed_block}


class RandomEffectsMatrix(NamedTuple):
    """The matrix Z and the pattern of L, as the products that the solvers need."""

    layout: EffectLayout
    grouping: Grouping

    def matvec(self, vector: Vector) -> Float[Array, "rows models"]:
        """Return Z `vector`."""
        codes = self.grouping.codes
        return add_arrays([self._scale_rows(effect, part[codes[effect]]) for effect, part in enumerate(vector)])

    def rmatvec(self, row_values: Float[Array, "rows models"]) -> Vector:
        """Return Z' `row_values`."""
        return [
            segment_sum(self._scale_rows(effect, row_values), self.grouping.codes[effect], size)
            for effect, size in enumerate(self.layout.sizes)
        ]

    def compute_cross_products(self, weight: Float[Array, "rows models"]) -> Blocks:
        """Return Z'WZ, where W is the diagonal matrix of `weight`."""
        upper = {}
        for a, b in self._list_upper_blocks():
            cell_indices, shape = self._index_cells(a, b)
            sums = segment_sum(self._scale_rows(a, self._scale_rows(b, weight)), cell_indices, math.prod(shape))
            upper[a, b] = sums.reshape(*shape, weight.shape[1])
        return symmetrize_blocks(upper)

    def compute_quadratic_forms(self, symmetric: Blocks) -> Float[Array, "rows models"]:
        """Return the diagonal of Z S Z' for the matrix S in `symmetric`."""
        contributions = []
        for a, b in self._list_upper_blocks():
            multiplicity = 1 if a == b else 2
            block = symmetric[a, b] * multiplicity
            cell_indices, _ = self._index_cells(a, b)
            row_values = block.reshape(-1, block.shape[-1])[cell_indices]
            contributions.append(self._scale_rows(a, self._scale_rows(b, row_values)))
        return add_arrays(contributions)

    def apply_factor(self, entries: Entries, vector: Vector, transposed: bool = False) -> Vector:
        """Return L `vector`, or L' `vector` if `transposed`. A part for the fixed columns is unchanged."""
        effect_count = len(self.layout.sizes)
        summands = [[] if index < effect_count else [part] for index, part in enumerate(vector)]
        for (row, column), entry in zip(self.layout.entries, entries):
            target, source = (column, row) if transposed else (row, column)
            summands[target].append(entry * vector[source])
        return [add_arrays(arrays) for arrays in summands]

    def apply_factor_to_both_sides(self, entries: Entries, symmetric: Blocks, transposed: bool = False) -> Blocks:
        """Return L S L' for the matrix S in `symmetric`, or L' S L if `transposed`."""
        right_product = self._apply_factor_to_rows(entries, symmetric, transposed)
        left_product = {(b, a): transpose_block(block) for (a, b), block in right_product.items()}
        return self._apply_factor_to_rows(entries, left_product, transposed)

    def compute_entry_gradient(self, entries: Entries, cross_products: Blocks, cotangent: Blocks) -> Entries:
        """Return the derivative of trace(`cotangent` L' `cross_products` L) / 2 by each of the `entries` of L."""
        product = self._apply_factor_to_rows(entries, cotangent)
        block_columns = range(count_block_rows(cross_products))
        derivatives = [
            add_arrays([_sum_block(cross_products[row, k] * product[column, k]) for k in block_columns])
            for row, column in self.layout.entries
        ]
        return get_namespace(entries).stack(derivatives)

    def sum_to_parents(self, finer: int, coarser: int, values: Array) -> Array:
        """Sum `values` over the groups of the effect `finer` within each group of the effect `coarser`."""
        parents = self.grouping.parents.get((finer, coarser))
        return values if parents is None else segment_sum(values, parents, self.layout.sizes[coarser])

    def gather_from_parents(self, finer: int, coarser: int, values: Array) -> Array:
        """Repeat `values` of the groups of the effect `coarser` for the groups of the effect `finer` within them."""
        parents = self.grouping.parents.get((finer, coarser))
        return values if parents is None else values[parents]

    def _scale_rows(self, effect: int, row_values: Array) -> Array:
        """Multiply `row_values` by the column of `effect`."""
        return row_values if self.layout.is_intercept[effect] else row_values * self.grouping.values[effect]

    def _list_upper_blocks(self) -> list[tuple[int, int]]:
        return [(a, b) for b in range(len(self.layout.sizes)) for a in range(b + 1)]

    def _index_cells(self, a: int, b: int) -> tuple[Array, tuple[int, ...]]:
        """Return each row's flat index in the block (`a`, `b`) of the upper triangle, and that block's shape."""
        sizes = self.layout.sizes
        codes = self.grouping.codes
        if b < self.layout.nested_count:
            return codes[a], (sizes[a],)
        return codes[a] * sizes[b] + codes[b], (sizes[a], sizes[b])

    def _apply_factor_to_rows(self, entries: Entries, blocks: Blocks, transposed: bool = False) -> Blocks:
        """Return B L' for the matrix B in `blocks`, or B L if `transposed`."""
        indices = range(count_block_rows(blocks))
        rows = [self.apply_factor(entries, [blocks[a, b] for b in indices], transposed) for a in indices]
        return {(a, b): block for a, row in enumerate(rows) for b, block in enumerate(row)}


def _sum_block(block: Array) -> Float[Array, " models"]:
    """Return each model's sum of the entries of `block`."""
    return block.reshape(-1, block.shape[-1]).sum(0)
