"""The ridge and lasso paths of a linear model, which need no iteration to a tolerance."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.analysis.shrinkage.loss import CoefficientPath, Coefficients, TrainingLoss

# Limits on a singular value, relative to the largest.
_UNPENALISED_RANK_TOLERANCE = 1e-10
_PENALISED_RANK_TOLERANCE = 1e-12

_MIN_DENOMINATOR = 1e-300
_MIN_PIVOT = 1e-9  # below it, a standardised column is spanned by the active ones
_MAX_KNOTS_PER_COLUMN = 50


def compute_ridge_path(
    loss: TrainingLoss, l2: Coefficients, strengths: Float[np.ndarray, " strengths"]
) -> CoefficientPath:
    """Return the minimum of `loss(b) + strength * sum(l2 b²) / 2` at each of `strengths`.

    The unpenalised columns are projected out, and the others are divided by the root of `l2`. If those have the
    singular value decomposition U S V', their coefficients are V S / (S² + strength) U'y.
    """
    path = np.zeros((len(strengths), *l2.shape))
    is_penalised = loss.is_penalised
    unpenalised_x = loss.x[:, ~is_penalised]
    augmented = np.c_[loss.x[:, is_penalised], loss.y - loss.offset]
    for set_index, row_weights in enumerate(loss.row_weights):
        root_weights = np.sqrt(row_weights)[:, None]
        pseudo_inverse = np.linalg.pinv(unpenalised_x * root_weights, _UNPENALISED_RANK_TOLERANCE)
        projection_coef = pseudo_inverse @ (augmented * root_weights)
        residuals = (augmented - unpenalised_x @ projection_coef) * root_weights
        triangle = np.asarray(np.linalg.qr(residuals, mode="r"))

        column_scales = np.sqrt(l2[set_index, is_penalised])
        left, singular_values, right = np.linalg.svd(triangle[:, :-1] / column_scales, full_matrices=False)
        denominators = np.maximum(singular_values**2 + strengths[:, None], _MIN_DENOMINATOR)
        is_determined = singular_values > _PENALISED_RANK_TOLERANCE * singular_values[0]
        regularised_inverse = np.where(is_determined, singular_values / denominators, 0)
        slopes = regularised_inverse * (triangle[:, -1] @ left) @ right / column_scales

        path[:, set_index, is_penalised] = slopes
        path[:, set_index, ~is_penalised] = projection_coef[:, -1] - slopes @ projection_coef[:, :-1].T
    return path


@np.errstate(all="ignore")
def compute_lasso_path(
    grams: Float[np.ndarray, "sets augmented augmented"], l1: Coefficients, strengths: Float[np.ndarray, " strengths"]
) -> CoefficientPath:
    """Return the minimum of the quadratic loss of `grams` plus `strength * sum(l1 |b|)`, at decreasing `strengths`.

    The minimum is piecewise linear in the strength. This follows it from knot to knot: a knot is a strength at which
    a column enters or leaves the model.
    """
    homotopy = _LassoHomotopy(grams, l1)
    set_indices = homotopy.set_indices
    knot = np.full(len(l1), np.inf)
    knots = []
    segments = []
    for _ in range(_MAX_KNOTS_PER_COLUMN * l1.shape[1]):
        base, rate = homotopy.compute_segment()
        candidate_knots = homotopy.compute_candidate_knots(base, rate)
        column = np.where(candidate_knots < np.inf, candidate_knots, 0).argmax(1)
        knot = np.fmin(candidate_knots[set_indices, column], knot)
        knots.append(knot)
        segments.append((base * homotopy.is_active, rate * homotopy.is_active))
        is_unfinished = knot > strengths[-1]
        if not is_unfinished.any():
            break
        homotopy.update_signs(column, base, is_unfinished)
        homotopy.toggle_column(column, is_unfinished)
    segment_indices = np.minimum((np.array(knots) > strengths[:, None, None]).sum(1), len(knots) - 1)
    bases, rates = np.array(segments)[segment_indices, :, set_indices].transpose(2, 0, 1, 3)
    return bases + strengths[:, None, None] * rates


class _LassoHomotopy:
    """Each training set's active columns, their signs, and its Gram matrix with those columns swept."""

    def __init__(self, grams: Float[np.ndarray, "sets augmented augmented"], l1: Coefficients) -> None:
        self.l1 = l1
        self.set_indices = np.arange(len(l1))
        self.is_unpenalised = l1 == 0
        self.swept = grams[:, :-1].copy()
        self.sign = np.zeros_like(l1)
        self.is_active = np.zeros(l1.shape, bool)
        for column in np.flatnonzero(self.is_unpenalised[0]):
            is_independent = self.swept[:, column, column] > _MIN_PIVOT  # a fold may lack a fixed factor's level
            self.toggle_column(np.full(len(l1), column), is_independent)

    def compute_segment(self) -> tuple[Coefficients, Coefficients]:
        """Return `base` and `rate` of the current segment of the path.

        `base + strength * rate` holds each active column's coefficient, and each other column's inner product with
        the residual.
        """
        base = self.swept[:, :, -1].copy()
        rate = (self.swept[:, :, :-1] @ (self.sign * self.l1)[:, :, None])[:, :, 0]
        return base, rate

    def compute_candidate_knots(self, base: Coefficients, rate: Coefficients) -> Coefficients:
        """Return the strength at which each column would enter or leave on the segment `base`, `rate`, or else 0."""
        can_enter = ~self.is_unpenalised & (self.swept.diagonal(axis1=1, axis2=2) > _MIN_PIVOT)
        entry_strength = np.where(can_enter, np.abs(base) / (self.l1 - np.sign(base) * rate), 0)
        exit_strength = np.where(self.sign * base < 0, -base / rate, 0)
        return np.where(self.is_active, exit_strength, entry_strength)

    def update_signs(
        self, column: Int[np.ndarray, " sets"], base: Coefficients, is_updated: Bool[np.ndarray, " sets"]
    ) -> None:
        """In the sets `is_updated`, give `column` the sign of `base` if it is about to enter, and otherwise 0."""
        sets = self.set_indices
        new_sign = np.sign(base[sets, column]) * ~self.is_active[sets, column]
        self.sign[sets[is_updated], column[is_updated]] = new_sign[is_updated]

    def toggle_column(self, column: Int[np.ndarray, " sets"], is_updated: Bool[np.ndarray, " sets"]) -> None:
        """In the sets `is_updated`, sweep `column` into the model, or out of it if it is active."""
        sets = self.set_indices
        pivot_row = self.swept[sets, column]
        pivot = np.where(is_updated, pivot_row[sets, column], 1)
        # With this shift, one outer product also rescales the pivot's row and column, as in `runtime.linalg.sweep`.
        pivot_row[sets, column] -= np.sign(pivot)
        self.swept -= np.einsum("si,sj->sij", pivot_row[:, :-1], pivot_row * (is_updated / pivot)[:, None])
        self.swept[sets, column, column] -= 2 * np.sign(pivot) * is_updated
        self.is_active[sets, column] ^= is_updated
