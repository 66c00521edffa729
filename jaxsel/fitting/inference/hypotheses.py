"""Linear hypotheses about a model's terms, as contrasts of its standardised coefficients.

A test's statistic depends only on the row space of its contrast matrix, but Satterthwaite's denominator degrees of
freedom also depend on the basis. The bases here give lmerTest's values.

Only inner products of columns matter, so a design argument may be the triangular factor from `reduce_design`.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import compute_margins
from jaxsel.design.formula.syntax import Call
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem

Contrasts = Float[np.ndarray, "contrasts slots"]

_ALIASING_TOLERANCE = 1e-9  # on the relative norm of a column's residual
_MATRIX_FUNCTIONS = ("poly", "scale", "ns", "bs")  # R stores their values as matrices
_INTERCEPT_TERM = -1  # in `Coding.term_of_column`


def standardize_design(
    problem: Problem, x: Float[np.ndarray, "rows columns"] | None = None
) -> Float[np.ndarray, "stacked_rows columns"]:
    """Return the used rows of `x`, by default the design of `problem`, standardised and stacked by linear predictor."""
    standardized = problem.scaling.standardize(problem.design.x if x is None else x)
    return np.vstack(problem.design.coding.split_by_predictor(standardized[problem.outcome.weights > 0]))


def reduce_design(problem: Problem) -> Float[np.ndarray, "reduced_rows columns"]:
    """Return a triangular matrix whose columns have the inner products of the standardised design of `problem`."""
    return compute_qr_triangle(standardize_design(problem))


def compute_qr_triangle(matrix: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "reduced_rows columns"]:
    """Return the factor R of the QR decomposition of `matrix`."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def orthogonalize(
    matrix: Float[np.ndarray, "rows columns"],
) -> tuple[Float[np.ndarray, "rows columns"], Bool[np.ndarray, " columns"]]:
    """Return the Gram-Schmidt basis of `matrix`, and whether each column is independent of the earlier ones.

    The basis has zeros for a dependent column.
    """
    basis = np.zeros(matrix.shape, order="F")
    for index, column in enumerate(matrix.T):
        earlier_basis = basis[:, :index]
        residual = column - earlier_basis @ (column @ earlier_basis)
        residual -= earlier_basis @ (residual @ earlier_basis)  # a second projection removes the rounding error
        residual_norm = np.linalg.norm(residual)
        if residual_norm > _ALIASING_TOLERANCE * np.linalg.norm(column):
            basis[:, index] = residual / residual_norm
    return basis, np.asarray(basis.any(0))


def _find_added_directions(
    null_x: Float[np.ndarray, "rows null_columns"], tested_x: Float[np.ndarray, "rows tested_columns"]
) -> tuple[Float[np.ndarray, "rows directions"], Int[np.ndarray, " directions"]]:
    """Return an orthonormal basis of what `tested_x` adds to the span of `null_x`, and the columns that add it."""
    null_column_count = null_x.shape[1]
    basis, is_independent = orthogonalize(np.hstack([null_x, tested_x]))
    added_indices = np.flatnonzero(is_independent[null_column_count:])
    return basis[:, null_column_count + added_indices], added_indices


def _unstandardize_contrasts(model: FittedModel, contrasts: Contrasts) -> Contrasts:
    """Return `contrasts` as functions of the slopes of `model` in the units of the data."""
    return contrasts * model.problem.scaling.scale[model.columns]


def build_nested_contrasts(
    model: FittedModel, x: Float[np.ndarray, "rows slots"], null_x: Float[np.ndarray, "rows null_columns"]
) -> Contrasts:
    """Return the contrasts that are zero if the predictor of `model` lies in the span of `null_x`.

    `x` has the model's standardised columns. The contrasts are orthonormal in the units of the design's non-aliased
    columns.
    """
    directions, _ = _find_added_directions(null_x, x)
    contrasts = directions.T @ x
    _, is_independent = orthogonalize(x)
    triangle = compute_qr_triangle(_unstandardize_contrasts(model, contrasts)[:, is_independent].T)
    return np.linalg.solve(triangle.T, contrasts)


def build_sequential_contrasts(
    model: FittedModel, x: Float[np.ndarray, "rows slots"], term: int | np.integer, earlier_terms: np.ndarray
) -> Contrasts:
    """Return the contrasts of `term` after `earlier_terms`: rows of the unit triangular factor of X'X.

    `x` has the standardised columns of `model`.
    """
    term_of_slot = model.problem.design.coding.term_of_column[model.columns]
    tested_slots = np.flatnonzero(term_of_slot == term)
    is_earlier = np.isin(term_of_slot, [_INTERCEPT_TERM, *earlier_terms])
    directions, added_indices = _find_added_directions(x[:, is_earlier], x[:, tested_slots])
    contrasts = directions.T @ x
    pivots = _unstandardize_contrasts(model, contrasts)[:, tested_slots[added_indices]].diagonal()
    return contrasts / pivots[:, None]


def build_marginal_contrasts(
    model: FittedModel,
    x: Float[np.ndarray, "rows slots"],
    recoded_x: Float[np.ndarray, "rows slots"],
    term: int | np.integer,
) -> Contrasts:
    """Return the type 3 contrasts of `term`, which are zero if its coefficients in the coding `recoded_x` are.

    `x` has the standardised columns of `model`.
    """
    is_tested = model.problem.design.coding.term_of_column[model.columns] == term
    directions, added_indices = _find_added_directions(recoded_x[:, ~is_tested], recoded_x[:, is_tested])
    contrasts = directions.T @ x
    pivot_slots = np.flatnonzero(is_tested)[added_indices]
    return np.linalg.solve(_unstandardize_contrasts(model, contrasts)[:, pivot_slots], contrasts)


def find_containment(problem: Problem) -> Bool[np.ndarray, "terms terms"]:
    """Return whether term i of `problem` contains term j: it adds variables, but no covariate.

    This is the definition of SAS and lmerTest. In lmerTest a variable that R stores as a matrix is not a covariate.
    """
    formula = problem.design.formula
    covariates = set()
    for name, node in formula.variables.items():
        is_factor = name in problem.design.encoder.levels
        is_matrix = isinstance(node, Call) and node.function in _MATRIX_FUNCTIONS
        if not is_factor and not is_matrix:
            covariates.add(name)
    covariate_counts = np.array([len(covariates.intersection(term)) for term in formula.terms])
    return compute_margins(formula) & (covariate_counts[:, None] == covariate_counts)
