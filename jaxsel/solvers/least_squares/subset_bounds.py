"""Bounds on the rss of all linear models between a smallest and a largest one.

If the largest has coefficients b with unscaled covariance V, dropping the columns S raises its rss by
`b[S]' inv(V[S, S]) b[S]`. Adding S to the smallest lowers its rss by the same form in its residual Gram matrix.
Fixing a column takes one Schur complement. Unlike a sweep, that discards the column, so the matrices shrink at each
level of a search tree.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

# Lower limits on the weights of `compute_drop_costs`. Without them its two terms cancel beside a zero coefficient.
_MIN_RELATIVE_WEIGHT = 1e-6
_MIN_WEIGHT = 1e-100


class BorderedMatrix(NamedTuple):
    """The symmetric matrices [[matrix, border], [border', corner]] on the free columns and the response."""

    matrix: Float[np.ndarray, "nodes free free"]
    border: Float[np.ndarray, "nodes free"]
    corner: Float[np.ndarray, " nodes"]

    def remove_slots(self, node_indices: np.ndarray, slots: np.ndarray, eliminated: slice) -> "BorderedMatrix":
        """Return the matrices of `node_indices` without `slots`. Those in `eliminated` become Schur complements."""
        matrix = self.matrix[node_indices, :-1, :-1]
        border = _swap_remove(self.border[node_indices], slots)
        corner = self.corner[node_indices]
        moved = np.flatnonzero(slots < border.shape[1])  # the nodes whose last column moves into the removed slot
        moved_slots = slots[moved]
        last_row = _swap_remove(self.matrix[node_indices[moved], -1], moved_slots)
        matrix[moved, :, moved_slots] = last_row
        matrix[moved, moved_slots] = last_row

        node_indices = node_indices[eliminated]
        slots = slots[eliminated]
        pivot = self.matrix[node_indices, slots, slots]
        pivot_row = _swap_remove(self.matrix[node_indices, slots], slots)
        pivot_border = self.border[node_indices, slots]
        multipliers = pivot_row / pivot[:, None]
        matrix[eliminated] -= np.einsum("ni,nj->nij", multipliers, pivot_row)
        border[eliminated] -= multipliers * pivot_border[:, None]
        corner[eliminated] -= pivot_border**2 / pivot
        return BorderedMatrix(matrix=matrix, border=border, corner=corner)


class SchurBounds(NamedTuple):
    """The implementation of `SubsetBounds`."""

    column_terms: Int[np.ndarray, "nodes free"]
    largest: BorderedMatrix  # V, b and minus the rss
    smallest: BorderedMatrix  # the Gram matrix after projecting out the smallest model's columns
    smallest_rank: Int[np.ndarray, " nodes"]

    @property
    def smallest_rss(self) -> Float[np.ndarray, " nodes"]:
        return self.smallest.corner

    @property
    def largest_rss(self) -> Float[np.ndarray, " nodes"]:
        return -self.largest.corner

    def fix_columns(
        self,
        node_indices: Int[np.ndarray, " children"],
        slots: Int[np.ndarray, " children"],
        is_included: Bool[np.ndarray, " children"],
    ) -> "SchurBounds":
        excluded_count = len(is_included) - is_included.sum()
        return SchurBounds(
            column_terms=_swap_remove(self.column_terms[node_indices], slots),
            largest=self.largest.remove_slots(node_indices, slots, slice(excluded_count)),
            smallest=self.smallest.remove_slots(node_indices, slots, slice(excluded_count, None)),
            smallest_rank=self.smallest_rank[node_indices] + is_included,
        )

    def compute_drop_costs(self) -> Float[np.ndarray, "nodes free"]:
        """Return `b^2 w / (P w)`, whose sum over any set S is a lower bound on the cost of dropping S.

        That cost is the maximum of `2 u'b - u'V u` over the u that are zero outside S. Give u the signs of b. Then
        only the entries P of V that agree with those signs can raise `u'V u`, which for any positive w is at most the
        sum of `u^2 (P w) / w`. That leaves a separate maximum for each column.
        """
        covariance = self.largest.matrix
        coef = self.largest.border
        weights = np.abs(coef) / covariance.diagonal(axis1=1, axis2=2)  # the optimal u for uncorrelated columns
        weights += _MIN_RELATIVE_WEIGHT * weights.max(1, keepdims=True) + _MIN_WEIGHT
        signed_weights = np.copysign(weights, coef)
        absolute_term = (np.abs(covariance) @ weights[:, :, None])[:, :, 0] / weights
        signed_term = (covariance @ signed_weights[:, :, None])[:, :, 0] / signed_weights
        return 2 * coef**2 / (absolute_term + signed_term)  # the two terms sum to 2 (P w) / w

    def compute_add_gains(self) -> Float[np.ndarray, "nodes free"]:
        return self.smallest.border**2 / self.smallest.matrix.diagonal(axis1=1, axis2=2)

    def compute_best_pair_gain(self, node_indices: Int[np.ndarray, " selected"]) -> Float[np.ndarray, " selected"]:
        gram = self.smallest.matrix[node_indices]
        border = self.smallest.border[node_indices]
        squared_norms = gram.diagonal(axis1=1, axis2=2)
        # Entry [i, j] below describes column j after adding column i.
        slopes = gram / squared_norms[:, :, None]
        residual_norms = squared_norms[:, None] - slopes * gram
        diagonal = np.arange(border.shape[1])
        residual_norms[:, diagonal, diagonal] = np.inf
        second_gains = (border[:, None] - slopes * border[:, :, None]) ** 2 / residual_norms
        return (second_gains.max(2) + border**2 / squared_norms).max(1)


def create_schur_bounds(
    column_terms: Int[np.ndarray, "nodes free"],
    covariance: Float[np.ndarray, "nodes free free"],
    coef: Float[np.ndarray, "nodes free"],
    rss: Float[np.ndarray, " nodes"],
    rank: Int[np.ndarray, " nodes"],
) -> SchurBounds:
    """Return the bounds given the largest models' `rss` and `rank`, and `coef` and `covariance` of the free columns."""
    gram = np.linalg.inv(covariance)
    gram = (gram + gram.mT) / 2
    border = (gram @ coef[:, :, None])[:, :, 0]
    return SchurBounds(
        column_terms=column_terms,
        largest=BorderedMatrix(matrix=covariance, border=coef, corner=-rss),
        smallest=BorderedMatrix(matrix=gram, border=border, corner=rss + (border * coef).sum(1)),
        smallest_rank=rank - column_terms.shape[1],
    )


def _swap_remove(values: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Remove one entry of each row of `values`, in place, by moving the row's last entry to its index in `slots`."""
    values[np.arange(len(slots)), slots] = values[:, -1]
    return values[:, :-1]
