"""The block LDL' factorisation of I + L'Z'WZL, with its solves and its sparse inverse.

The nested effects are eliminated first, from the finest to the coarsest. That causes no fill-in, so its cost is linear
in their groups. The crossed effects and any fixed columns form the *dense part*, and a nested effect's *border* is its
block with the dense part.
"""

from __future__ import annotations

from itertools import accumulate, pairwise, product

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace
from jaxsel.runtime.linalg import compute_inverse_and_logdet
from jaxsel.solvers.random_effects.blocks import (
    Blocks,
    Entries,
    RandomEffectsMatrix,
    Vector,
    add_arrays,
    count_block_rows,
    multiply_batches,
    symmetrize_blocks,
    transpose_block,
)

_MAX_UNROLLED_WIDTH = 40  # of a sum over a middle axis in a compiled kernel


class BlockFactorization:
    """The matrix I + L' C L with its random effects eliminated, for the `entries` of L and the `cross_products` C.

    If C includes fixed columns, L leaves them unchanged and the identity does not cover them.

    Attributes:
        logdet: The log-determinant of the random effects' part.
        schur_complement: The Schur complement on the fixed columns.
        pivots: Each nested effect's diagonal block, when it is eliminated.
        nested_multipliers: For nested effects k < j, their block divided by the pivot of k.
        border_multipliers: Each nested effect's border divided by its pivot.
    """

    def __init__(self, effects: RandomEffectsMatrix, entries: Entries, cross_products: Blocks) -> None:
        self.effects = effects
        self.pivots: Vector = []
        self.nested_multipliers: Blocks = {}
        self.border_multipliers: list[Array] = []
        scaled = effects.apply_factor_to_both_sides(entries, cross_products, transposed=True)
        dense_effects = range(effects.layout.nested_count, count_block_rows(scaled))
        offsets = [0, *accumulate(len(scaled[effect, effect]) for effect in dense_effects)]
        self._dense_slices = {effect: slice(*bounds) for effect, bounds in zip(dense_effects, pairwise(offsets))}
        dense = self._eliminate_nested_effects(scaled, dense_size=offsets[-1])

        crossed_size = effects.layout.crossed_size
        crossed = slice(None, crossed_size)
        fixed = slice(crossed_size, None)
        self._crossed_inverse, crossed_logdet = compute_inverse_and_logdet(
            dense[crossed, crossed] + np.eye(crossed_size)[:, :, None]
        )
        self.logdet = crossed_logdet + add_arrays([get_namespace(pivot).log(pivot).sum(0) for pivot in self.pivots])
        self._fixed_multipliers = multiply_batches(self._crossed_inverse, dense[crossed, fixed])
        self.schur_complement = dense[fixed, fixed] - multiply_batches(dense[fixed, crossed], self._fixed_multipliers)

    def _eliminate_nested_effects(self, scaled: Blocks, dense_size: int) -> Float[Array, "dense dense models"]:
        """Record the nested effects' pivots and multipliers, and return what remains of the dense part of `scaled`."""
        effects = self.effects
        nested_count = effects.layout.nested_count
        xp = get_namespace(scaled[0, 0])
        model_count = scaled[0, 0].shape[-1]

        def join_dense_columns(effect: int) -> Array:
            if not self._dense_slices:
                return xp.zeros((effects.layout.sizes[effect], 0, model_count))
            blocks = [scaled[effect, other] for other in self._dense_slices]
            return xp.concatenate([xp.broadcast_to(block, (*block.shape[:2], model_count)) for block in blocks], 1)

        nested = {(a, b): scaled[a, b] for b in range(nested_count) for a in range(b + 1)}
        borders = [join_dense_columns(effect) for effect in range(nested_count)]
        dense = xp.concatenate([xp.zeros((0, dense_size, model_count)), *map(join_dense_columns, self._dense_slices)])
        for k in range(nested_count):
            pivot = 1 + nested[k, k]
            self.pivots.append(pivot)
            self.border_multipliers.append(borders[k] * (1 / pivot)[:, None])
            for j in range(k + 1, nested_count):
                multiplier = nested[k, j] / pivot
                self.nested_multipliers[k, j] = multiplier
                borders[j] = borders[j] - effects.sum_to_parents(k, j, multiplier[:, None] * borders[k])
                for i in range(j, nested_count):
                    nested[j, i] = nested[j, i] - effects.sum_to_parents(k, j, multiplier * nested[k, i])
            dense = dense - multiply_batches(transpose_block(self.border_multipliers[k]), borders[k])
        return dense

    @property
    def min_curvature(self) -> Float[Array, " models"]:
        """The smallest curvature along one effect of one group. It is at least 1 if no row's weight is negative."""
        crossed_curvatures = 1 / self._crossed_inverse.diagonal().T
        return get_namespace(self.logdet).concatenate([*self.pivots, crossed_curvatures]).min(0)

    def solve(self, right_side: Vector) -> Vector:
        """Return the inverse of the matrix times `right_side`. The matrix must have no fixed columns."""
        effects = self.effects
        nested_count = effects.layout.nested_count
        nested = list(right_side[:nested_count])
        dense = get_namespace(right_side[0]).concatenate([right_side[0][:0], *right_side[nested_count:]])
        for k in range(nested_count):
            dense = dense - (self.border_multipliers[k] * nested[k][:, None]).sum(0)
            for j in range(k + 1, nested_count):
                nested[j] = nested[j] - effects.sum_to_parents(k, j, self.nested_multipliers[k, j] * nested[k])
        dense = (self._crossed_inverse * dense[:, None]).sum(0)
        for k in reversed(range(nested_count)):
            coarser_terms = [
                self.nested_multipliers[k, j] * effects.gather_from_parents(k, j, nested[j])
                for j in range(k + 1, nested_count)
            ]
            dense_term = _sum_middle_axis(self.border_multipliers[k] * dense)
            nested[k] = nested[k] / self.pivots[k] - add_arrays([dense_term, *coarser_terms])
        return nested + [dense[rows] for rows in self._dense_slices.values()]

    def compute_sparse_inverse(self, fixed_moment: Float[Array, "fixed fixed models"]) -> Blocks:
        """Return the inverse's entries on the matrix's pattern, if `fixed_moment` is the Schur complement's inverse.

        This is Takahashi's recursion. Each effect is a linear function of the later ones plus independent noise, so it
        gives the effects' second moments for any second moment `fixed_moment` of the fixed columns' coefficients.
        """
        dense = self._compute_dense_inverse(fixed_moment)
        nested, borders = self._compute_nested_inverse(dense)
        dense_slices = self._dense_slices.items()
        border_blocks = {(k, b): borders[k][:, columns] for k in sorted(borders) for b, columns in dense_slices}
        dense_blocks = {
            (a, b): dense[rows, columns] for (a, rows), (b, columns) in product(dense_slices, repeat=2) if a <= b
        }
        return symmetrize_blocks(nested | border_blocks | dense_blocks)

    def _compute_dense_inverse(self, fixed_moment: Array) -> Float[Array, "dense dense models"]:
        """Return the dense part of the inverse, whose block for the fixed columns is `fixed_moment`."""
        xp = get_namespace(fixed_moment)
        cross_block = -multiply_batches(self._fixed_multipliers, fixed_moment)
        crossed_block = self._crossed_inverse - multiply_batches(cross_block, transpose_block(self._fixed_multipliers))
        crossed_rows = xp.concatenate([crossed_block, cross_block], 1)
        fixed_rows = xp.concatenate([transpose_block(cross_block), fixed_moment], 1)
        return xp.concatenate([crossed_rows, fixed_rows])

    def _compute_nested_inverse(self, dense: Array) -> tuple[Blocks, dict[int, Array]]:
        """Return the inverse's upper blocks among the nested effects, and their borders, from its `dense` part."""
        gather = self.effects.gather_from_parents
        nested_count = self.effects.layout.nested_count
        nested: Blocks = {}
        borders: dict[int, Array] = {}
        for k in reversed(range(nested_count)):
            border_multiplier = self.border_multipliers[k]
            multipliers = {j: self.nested_multipliers[k, j] for j in range(k + 1, nested_count)}
            parent_borders = {j: gather(k, j, borders[j]) for j in multipliers}
            dense_term = multiply_batches(border_multiplier, dense)
            borders[k] = -add_arrays([dense_term, *(multipliers[j][:, None] * parent_borders[j] for j in multipliers)])
            for j in multipliers:
                terms = [multipliers[i] * gather(k, min(i, j), nested[min(i, j), max(i, j)]) for i in multipliers]
                nested[k, j] = -add_arrays([_sum_middle_axis(border_multiplier * parent_borders[j]), *terms])
            terms = [multipliers[i] * nested[k, i] for i in multipliers]
            nested[k, k] = -add_arrays([_sum_middle_axis(border_multiplier * borders[k]), *terms]) + 1 / self.pivots[k]
        return nested, borders


def _sum_middle_axis(block: Float[Array, "groups width models"]) -> Float[Array, "groups models"]:
    """Return `block.sum(1)`. XLA is slow to reduce a middle axis, but fuses an unrolled sum."""
    width = block.shape[1]
    if isinstance(block, np.ndarray) or not 0 < width <= _MAX_UNROLLED_WIDTH:
        return block.sum(1)
    return add_arrays([block[:, column] for column in range(width)])
