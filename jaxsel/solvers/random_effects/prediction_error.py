"""The joint covariance of a mixed model's coefficients and conditional modes, at fixed variance parameters.

With A = I + L'Z'WZL and B = L'Z'WX, the errors of the spherical modes are u = -inv(A) B c + e, where c is the error
of the coefficients and e is independent of it, with covariance inv(A). The model axis is last.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxsel.solvers.fits import split_into_batches
from jaxsel.solvers.random_effects.blocks import RandomEffectsMatrix, append_fixed_columns
from jaxsel.solvers.random_effects.factorization import BlockFactorization
from jaxsel.solvers.random_effects.structure import RandomStructure

_MAX_GATHERED_ENTRIES = 2**20  # in one temporary array
GroupCodes = Int[np.ndarray, " rows"]


class JointCovariance:
    """The covariance of (u, c), stored on the sparsity pattern of A, so that its size is linear in the groups.

    Args:
        structure: The random part of the models.
        entries: The entries of L.
        curvature: The diagonal of W.
        cross_curvature: WX, the second derivative of each row's loss by its predictor and a coefficient.
        coefficient_covariance: The covariance of c.
    """

    def __init__(
        self,
        structure: RandomStructure,
        entries: Float[np.ndarray, "entries models"],
        curvature: Float[np.ndarray, " fitted_rows #models"],
        cross_curvature: Float[np.ndarray, "fitted_rows size models"],
        coefficient_covariance: Float[np.ndarray, "size size models"],
    ) -> None:
        row_count, size, model_count = cross_curvature.shape
        self._structure = structure
        self._entries = entries
        self._effects = RandomEffectsMatrix(layout=structure.layout, grouping=structure.grouping)
        self._fixed_index = len(structure.layout.sizes)
        group_sums = self._effects.rmatvec(cross_curvature.reshape(row_count, size * model_count))
        cross_products = append_fixed_columns(
            random_blocks=self._effects.compute_cross_products(curvature),
            cross_blocks=[part.reshape(len(part), size, model_count) for part in group_sums],
            # X'WX does not enter the recursion, because the coefficients' covariance is an argument.
            fixed_block=np.zeros((size, size, model_count)),
        )
        self._factorization = BlockFactorization(self._effects, entries, cross_products)
        self._blocks = self._factorization.compute_sparse_inverse(coefficient_covariance)

    def evaluate_rows(
        self, terms: Sequence[tuple[GroupCodes, Float[np.ndarray, "rows _"]]]
    ) -> tuple[Float[np.ndarray, "rows models"], Float[np.ndarray, "rows size models"]]:
        """Return the error variance of each row's sum of modes, and its covariance with the coefficients.

        `terms` holds each random term's group codes and columns. A code of -1 contributes nothing.
        """
        structure = self._structure
        codes: dict[int, np.ndarray] = {}
        columns: dict[int, np.ndarray] = {}
        for (group_codes, z), indices, transform in zip(terms, structure.effect_indices, structure.transforms):
            transformed = z @ transform * (group_codes >= 0)[:, None]
            for column, effect in enumerate(indices):
                codes[effect] = np.maximum(group_codes, 0)
                columns[effect] = transformed[:, [column]]
        ordered_columns = [columns[effect] for effect in range(self._fixed_index)]
        loadings = self._effects.apply_factor(self._entries, ordered_columns, transposed=True)
        variance = np.zeros(loadings[0].shape)
        covariance = np.zeros((len(variance), *self._blocks[0, self._fixed_index].shape[1:]))
        for b, loading in enumerate(loadings):
            covariance += loading[:, None] * self._blocks[b, self._fixed_index][codes[b]]
            for a in range(b + 1):
                multiplicity = 1 if a == b else 2
                variance += multiplicity * loadings[a] * loading * self._compute_covariance(a, codes[a], b, codes[b])
        return variance, covariance

    def _compute_covariance(
        self, a: int, codes_a: GroupCodes, b: int, codes_b: GroupCodes
    ) -> Float[np.ndarray, "rows models"]:
        """Return the covariance of the modes of effect `a` in groups `codes_a` and effect `b` in groups `codes_b`."""
        if a > b:
            return self._compute_covariance(b, codes_b, a, codes_a)
        if b >= self._structure.layout.nested_count:
            return self._blocks[a, b][codes_a, codes_b]
        covariance = self._blocks[a, b][codes_a]
        # A new row can pair a nested group with another parent, which is outside the stored pattern.
        off_pattern_rows = np.flatnonzero(self._get_parent_codes(a, b, codes_a) != codes_b)
        entries_per_row = max(self._factorization.border_multipliers[a][0].size, 1)
        for rows in split_into_batches(off_pattern_rows, max(_MAX_GATHERED_ENTRIES // entries_per_row, 1)):
            covariance[rows] = self._compute_off_pattern_covariance(a, codes_a[rows], b, codes_b[rows])
        return covariance

    def _compute_off_pattern_covariance(
        self, a: int, codes_a: GroupCodes, b: int, codes_b: GroupCodes
    ) -> Float[np.ndarray, "rows models"]:
        """Return `_compute_covariance` for nested effects `a` <= `b` by one step of Takahashi's recursion."""
        nested_count = self._structure.layout.nested_count
        dense_effects = range(nested_count, self._fixed_index + 1)
        border = np.concatenate([self._blocks[b, effect][codes_b] for effect in dense_effects], axis=1)
        total = (self._factorization.border_multipliers[a][codes_a] * border).sum(1)
        for coarser in range(a + 1, nested_count):
            parent_codes = self._get_parent_codes(a, coarser, codes_a)
            multiplier = self._factorization.nested_multipliers[a, coarser][codes_a]
            total += multiplier * self._compute_covariance(coarser, parent_codes, b, codes_b)
        return -total

    def _get_parent_codes(self, finer: int, coarser: int, codes: GroupCodes) -> GroupCodes:
        """Return the groups of the effect `coarser` that contain the groups `codes` of the effect `finer`."""
        parents = self._structure.grouping.parents.get((finer, coarser))
        return codes if parents is None else parents[codes]
