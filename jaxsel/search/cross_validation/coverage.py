"""Find the held-out rows whose predictions their training rows do not determine, such as those of a rare level."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import compute_margins, to_indices
from jaxsel.fitting.problem import Problem

_FULL_LEVERAGE = 1 - 1e-9  # a fold with this leverage in some direction is the only one that varies in it
_RANK_TOLERANCE = 1e-10  # eigenvalue of a Gram matrix, relative to the largest
_MIN_LOADING = 1e-6  # of a row in a unit direction


def list_term_columns(problem: Problem, terms: Int[np.ndarray, " terms"]) -> Iterator[np.ndarray]:
    """Yield, for each of `terms`, the usable columns of the smallest model of `problem` that contains it."""
    smallest_models = compute_margins(problem.design.formula) | np.eye(problem.term_count, dtype=bool)
    for columns in problem.get_columns(to_indices(smallest_models[terms])):
        yield columns[columns >= 0]


def find_predictable_rows(
    problem: Problem, terms: Int[np.ndarray, " terms"], labels: Int[np.ndarray, "repeats rows"]
) -> Bool[np.ndarray, "repeats rows"]:
    """Return which rows each of `terms` can predict when their fold in `labels` is held out.

    A row is unpredictable if it has a component in a direction of one term's columns that only its fold spans. Every
    model is then scored without it, so that all are scored on the same rows whatever the baseline level.
    """
    is_used = labels[0] >= 0
    x = problem.scaling.standardize(problem.design.x[is_used])
    used_labels = labels[:, is_used]
    is_unpredictable = np.zeros(used_labels.shape, bool)
    for columns in list_term_columns(problem, terms):
        basis = _compute_orthonormal_basis(x[:, columns])
        leverage = np.einsum("rk,rk->r", basis, basis)
        for repeat, fold_of_row in enumerate(used_labels):
            for fold in np.flatnonzero(np.bincount(fold_of_row, leverage) > _FULL_LEVERAGE):
                is_in_fold = fold_of_row == fold
                loadings, singular_values, _ = np.linalg.svd(basis[is_in_fold], full_matrices=False)
                exclusive_loadings = loadings[:, singular_values > _FULL_LEVERAGE]
                is_unpredictable[repeat, is_in_fold] |= (np.abs(exclusive_loadings) > _MIN_LOADING).any(1)
    is_predictable = labels >= 0
    is_predictable[:, is_used] = ~is_unpredictable
    return is_predictable


def _compute_orthonormal_basis(x: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows rank"]:
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x)
    is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues.max(initial=0)
    return x @ (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]))
