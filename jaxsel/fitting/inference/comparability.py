"""Check whether two fitted models can be ranked together, and whether one is nested in the other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem

_EQUALITY_TOLERANCE = 1e-12  # relative, between two copies of a response or a column
_SPAN_TOLERANCE = 1e-5  # on the residual norm of a unit column
_RANK_TOLERANCE = 1e-13  # on singular values, relative to the largest
_MIN_COLUMN_NORM = 1e-300  # so that a column of zeros can be normalised


class _AlignedModel(NamedTuple):
    """A model, with the indices of its used rows in the order in which they match those of another model."""

    model: FittedModel
    rows: Int[np.ndarray, " rows"]

    @property
    def problem(self) -> Problem:
        return self.model.problem

    @property
    def y(self) -> Float[np.ndarray, " rows"]:
        return self.problem.outcome.y[self.rows]

    @property
    def weights(self) -> Float[np.ndarray, " rows"]:
        return self.problem.outcome.weights[self.rows]

    @property
    def offset(self) -> Float[np.ndarray, " rows"]:
        return self.problem.design.offset[self.rows]

    def select_columns(self, predictor_index: int = 0) -> Float[np.ndarray, "rows columns"]:
        """Return the model's design matrix for the linear predictor at `predictor_index`, by default the mean's."""
        design = self.problem.design
        columns = self.problem.get_columns(self.model.terms[None])[0]
        return design.x[np.ix_(self.rows, columns[design.coding.predictor_of_column[columns] == predictor_index])]


# Comparable likelihoods.


def align_rows(first: FittedModel, second: FittedModel) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """Return the matching row indices of `first` and `second`. Raise if their likelihoods are not comparable."""
    has_same_family = first.problem.family.model_class == second.problem.family.model_class
    uses_reml = first.problem.reml or second.problem.reml
    if has_same_family and not uses_reml and _has_identical_rows(first.problem, second.problem):
        rows = np.flatnonzero(first.problem.outcome.weights > 0)
        return rows, rows

    first_rows, second_rows = _match_rows(first, second)
    first_aligned = _AlignedModel(model=first, rows=first_rows)
    second_aligned = _AlignedModel(model=second, rows=second_rows)
    _check_responses(first_aligned, second_aligned)
    _check_weights(first_aligned, second_aligned)
    if uses_reml:
        _check_reml(first_aligned, second_aligned)
    return first_rows, second_rows


def _format_pair(first: FittedModel, second: FittedModel) -> str:
    return f"{first.formula} and {second.formula}"


def _has_identical_rows(first: Problem, second: Problem) -> bool:
    """Return whether `first` and `second` have the same row labels, responses and weights, in the same order."""
    return (
        first.design.index.equals(second.design.index)
        and np.array_equal(first.outcome.y, second.outcome.y)
        and np.array_equal(first.outcome.weights, second.outcome.weights)
    )


def _match_rows(first: FittedModel, second: FittedModel) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """Return the used rows of `first` and `second`, matched by label or else, if the responses agree, by position."""
    first_rows = np.flatnonzero(first.problem.outcome.weights > 0)
    second_rows = np.flatnonzero(second.problem.outcome.weights > 0)
    first_labels = first.problem.design.index[first_rows]
    second_labels = second.problem.design.index[second_rows]
    if first_labels.equals(second_labels):
        return first_rows, second_rows
    if len(first_rows) == len(second_rows):
        if second_labels.is_unique and second_labels.isin(first_labels).all():
            return first_rows, second_rows[second_labels.get_indexer(first_labels)]
        if np.array_equal(first.problem.outcome.y[first_rows], second.problem.outcome.y[second_rows]):
            return first_rows, second_rows
    raise JaxselError(
        f"{_format_pair(first, second)} were fitted to different rows ({len(first_rows):,} and {len(second_rows):,}). "
        "Fit both to the rows that are complete for all, or give `compare` their formulas."
    )


def _check_responses(first: _AlignedModel, second: _AlignedModel) -> None:
    """Raise unless `first` and `second` have the same response, and likelihoods on the same measure."""
    if not np.allclose(first.y, second.y, rtol=_EQUALITY_TOLERANCE, atol=0):
        formulas = _format_pair(first.model, second.model)
        raise JaxselError(f"{formulas} have different responses, so their likelihoods cannot be compared.")
    families = f"A {first.problem.family.name} and a {second.problem.family.name} model"
    if first.problem.capabilities.is_discrete != second.problem.capabilities.is_discrete:
        raise JaxselError(
            f"{families} cannot be compared: one likelihood is a probability of discrete values, and the other a "
            "density of continuous ones."
        )
    if first.problem.capabilities.has_zeros != second.problem.capabilities.has_zeros and (first.y == 0).any():
        raise JaxselError(
            f"{families} cannot be compared on data with zeros: one likelihood has their probability, and the other "
            "a density."
        )


def _check_weights(first: _AlignedModel, second: _AlignedModel) -> None:
    """Raise if frequency weights make `first` and `second` models of different data."""
    first_has_frequencies = first.problem.capabilities.has_frequency_weights
    second_has_frequencies = second.problem.capabilities.has_frequency_weights
    if (first_has_frequencies or second_has_frequencies) and not np.allclose(first.weights, second.weights):
        formulas = _format_pair(first.model, second.model)
        raise JaxselError(f"{formulas} have different weights or trials, so they are models of different data.")
    if first_has_frequencies != second_has_frequencies and (first.weights != 1).any():
        raise JaxselError(
            f"Weights mean different things to a {first.problem.family.name} and a {second.problem.family.name} model."
        )


def _check_reml(first: _AlignedModel, second: _AlignedModel) -> None:
    """Raise unless `first` and `second` are both REML fits, with the same fixed effects."""
    if (
        first.problem.reml
        and second.problem.reml
        and _has_same_columns(first.select_columns(), second.select_columns())
    ):
        return
    formulas = _format_pair(first.model, second.model)
    raise JaxselError(f"{formulas}: a REML fit compares only with one of the same fixed effects. Use reml=False.")


def _has_same_columns(first_x: np.ndarray, second_x: np.ndarray) -> bool:
    """Return whether `first_x` and `second_x` are equal up to the order of their columns."""
    if first_x.shape != second_x.shape:
        return False
    first_sorted = first_x[:, np.lexsort(first_x)]
    second_sorted = second_x[:, np.lexsort(second_x)]
    return np.allclose(first_sorted, second_sorted, rtol=_EQUALITY_TOLERANCE, atol=0)


# Nesting.


def check_nested(smaller: FittedModel, larger: FittedModel) -> None:
    """Raise unless `smaller` is nested in `larger`. Column spaces decide, so `y ~ x` is nested in `y ~ poly(x, 2)`."""
    smaller_rows, larger_rows = align_rows(smaller, larger)
    reason = _find_nesting_violation(
        _AlignedModel(model=smaller, rows=smaller_rows), _AlignedModel(model=larger, rows=larger_rows)
    )
    if reason is not None:
        raise JaxselError(f"{smaller.formula} is not nested in {larger.formula}: {reason}. Use `compare`.")


def is_on_boundary(smaller: FittedModel, larger: FittedModel) -> bool:
    """Return whether `smaller` fixes a parameter of `larger` at a bound, such as a variance or zero inflation."""
    return _count_bounded_components(larger) > _count_bounded_components(smaller)


def _count_bounded_components(model: FittedModel) -> int:
    """Return the number of parameters of `model` that are not coefficients, plus its number of linear predictors."""
    return int(model.fits.df[0] - model.fits.rank[0]) + len(model.problem.family.predictors)


def _find_nesting_violation(smaller: _AlignedModel, larger: _AlignedModel) -> str | None:
    """Return the first reason why `smaller` is not nested in `larger`, or None if it is nested."""
    if not larger.problem.family.contains_family(smaller.problem.family):
        return "their families differ"
    if smaller.problem.link is not larger.problem.link:
        return "their links differ"
    if not np.allclose(smaller.weights, larger.weights):
        return "their weights differ"
    if smaller.model.fits.df[0] >= larger.model.fits.df[0]:
        return "it does not have fewer parameters, and the smaller comes first"
    if not _contains_mean_predictor(larger, smaller):
        return "it has effects that the other lacks"
    return _find_missing_predictor(smaller, larger) or _find_missing_random_term(smaller, larger)


def _contains_mean_predictor(larger: _AlignedModel, smaller: _AlignedModel) -> bool:
    """Return whether the mean's columns in `larger` span those in `smaller` and the difference of their offsets."""
    larger_x = larger.select_columns()
    smaller_x = np.c_[smaller.select_columns(), smaller.offset - larger.offset]
    if larger.problem.design.coding.has_intercept:
        larger_x = larger_x - larger_x.mean(0)
        smaller_x = smaller_x - smaller_x.mean(0)
    return _spans_columns(larger_x, smaller_x)


def _find_missing_predictor(smaller: _AlignedModel, larger: _AlignedModel) -> str | None:
    """Return a reason that names a secondary predictor of `smaller` that `larger` does not span, if there is one."""
    larger_names = larger.problem.design.coding.predictor_names
    for index, spec in enumerate(smaller.problem.family.predictors[1:], start=1):
        is_contained = spec.name in larger_names and _spans_columns(
            larger.select_columns(larger_names.index(spec.name)), smaller.select_columns(index)
        )
        if not is_contained:
            return f"it has {spec.description} that the other lacks"
    return None


def _find_missing_random_term(smaller: _AlignedModel, larger: _AlignedModel) -> str | None:
    """Return a reason that names a random term of `smaller` that `larger` does not contain, if there is one.

    Each block of correlated effects must lie in the span of one such block of `larger` with the same grouping.
    """
    for random in smaller.problem.design.random:
        codes = random.fitted.codes[smaller.rows]
        larger_blocks = []
        for candidate in larger.problem.design.random:
            code_pairs = np.unique(np.c_[codes, candidate.fitted.codes[larger.rows]], axis=0)
            has_same_grouping = len(code_pairs) == len(candidate.groups) == len(random.groups)
            if has_same_grouping:
                larger_blocks += _split_covariance_blocks(candidate.fitted.z[larger.rows], candidate.term.is_correlated)
        for block in _split_covariance_blocks(random.fitted.z[smaller.rows], random.term.is_correlated):
            if not any(_spans_columns(larger_block, block) for larger_block in larger_blocks):
                return f"the other lacks {random.term.label}"
    return None


def _split_covariance_blocks(z: Float[np.ndarray, "rows effects"], is_correlated: bool) -> list[np.ndarray]:
    """Return the columns of `z` for each diagonal block of a random term's covariance."""
    return [z] if is_correlated else [z[:, [effect]] for effect in range(z.shape[1])]


def _spans_columns(
    larger_x: Float[np.ndarray, "rows larger_columns"], smaller_x: Float[np.ndarray, "rows smaller_columns"]
) -> bool:
    """Return whether every column of `smaller_x` is a linear combination of the columns of `larger_x`."""
    basis = _normalize_columns(larger_x)
    targets = _normalize_columns(smaller_x)
    residuals = targets - basis @ np.linalg.lstsq(basis, targets, rcond=_RANK_TOLERANCE)[0]
    return bool((np.linalg.norm(residuals, axis=0) < _SPAN_TOLERANCE).all())


def _normalize_columns(x: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    return x / np.maximum(np.linalg.norm(x, axis=0), _MIN_COLUMN_NORM)
