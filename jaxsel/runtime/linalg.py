"""Batched linear algebra that the solvers share. The model axis is last, so that each step is one vector operation."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, fori_loop, get_namespace
from jaxsel.runtime.devices import is_accelerator

_MAX_SWEEP_SIZE = 48  # LAPACK inverts larger matrices faster
_MAX_PIVOTS_PER_PASS = 5  # on an accelerator, where the cost is the number of passes over the matrices

# The rank-one update `matrix -= outer(row, multipliers)` for one pivot, as (row, multipliers, pivot).
_PivotUpdate = tuple[Array, Array, Array]


def sweep(
    gram: Float[Array, "size size models"], pivots: int
) -> tuple[Float[Array, "size size models"], Float[Array, "size models"]]:
    """Sweep each matrix of `gram` on its first `pivots` rows. Return the swept matrices and the pivot values.

        [[A,  b],       [[-inv(A),   inv(A) b       ],
         [b', c]]  ->    [b' inv(A), c - b' inv(A) b]]

    The diagonal of A must be near 1. A NumPy `gram` is overwritten. The pivot values of unswept rows are 1.
    """
    xp = get_namespace(gram)
    row_index = xp.arange(len(gram))[:, None]
    pivot_values = xp.ones(gram.shape[1:])
    if not pivots:
        return gram, pivot_values

    pass_count = pivots if xp is np or not is_accelerator() else -(-pivots // _MAX_PIVOTS_PER_PASS)
    pivots_per_pass = -(-pivots // pass_count)

    def prepare_updates(matrix: Array, first_pivot: Array) -> list[_PivotUpdate]:
        updates: list[_PivotUpdate] = []
        for offset in range(pivots_per_pass):
            pivot_index = (first_pivot + offset) % pivots
            pivot_row = matrix[pivot_index]
            for earlier_row, earlier_multipliers, _ in updates:
                pivot_row = pivot_row - earlier_row[pivot_index] * earlier_multipliers
            # With 1 subtracted from the pivot, the outer product also updates the pivot's row and column. Only the
            # diagonal entry is then too large, by 2, which is corrected after the last pass.
            row = pivot_row - (row_index == pivot_index)
            pivot = 1.0 * pivot_row[pivot_index]  # a copy, because `matrix` is updated in place
            if offset:  # the last pass may extend beyond `pivots`
                row = xp.where(first_pivot + offset < pivots, row, 0)
                pivot = xp.where(first_pivot + offset < pivots, pivot, 1)
            updates.append((row, row / pivot, pivot))
        return updates

    def apply_pass(pass_index: Array, state: tuple) -> tuple:
        # Updates are prepared one pass ahead. Otherwise XLA repeats the division for every entry of the product.
        matrix, pivot_values, updates = state
        for offset, (row, multipliers, pivot) in enumerate(updates):
            matrix -= row[:, None] * multipliers
            pivot_values = xp.where(row_index == pass_index * pivots_per_pass + offset, pivot, pivot_values)
        return matrix, pivot_values, prepare_updates(matrix, (pass_index + 1) * pivots_per_pass)

    initial_state = (gram, pivot_values, prepare_updates(gram, 0))
    swept, pivot_values, _ = fori_loop(pass_count, apply_pass, initial_state, like=gram)
    diagonal_correction = np.diag(2.0 * (np.arange(len(swept)) < pivots))
    return swept - diagonal_correction[:, :, None], pivot_values


def compute_inverse_and_logdet(
    matrix: Float[Array, "size size models"],
) -> tuple[Float[Array, "size size models"], Float[Array, " models"]]:
    """Return the inverse and the log-determinant of each positive definite matrix of `matrix`."""
    xp = get_namespace(matrix)
    if len(matrix) > _MAX_SWEEP_SIZE:
        stacked = matrix.transpose(2, 0, 1)
        return xp.linalg.inv(stacked).transpose(1, 2, 0), xp.linalg.slogdet(stacked)[1]
    diagonal = matrix.diagonal().T
    scale = 1 / xp.sqrt(diagonal)
    swept, pivot_values = sweep(matrix * scale * scale[:, None], len(matrix))
    return swept * scale * -scale[:, None], xp.log(pivot_values * diagonal).sum(0)


def make_positive_definite(
    hessian: Float[np.ndarray, "*batch size size"], min_eigenvalue: float
) -> Float[np.ndarray, "*batch size size"]:
    """Return `hessian` with each eigenvalue replaced by its absolute value, or by `min_eigenvalue` if that is larger.

    Non-finite entries are treated as 0.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(hessian, posinf=0, neginf=0))
    return eigenvectors * np.maximum(np.abs(eigenvalues), min_eigenvalue)[..., None, :] @ eigenvectors.mT
