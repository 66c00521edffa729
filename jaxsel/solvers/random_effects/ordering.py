"""Build a `RandomStructure`: split random terms into scalar effects, and order them for sparse elimination."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxsel.errors import JaxselError
from jaxsel.runtime.backend import round_up_to_bucket
from jaxsel.solvers.random_effects.structure import EffectLayout, Grouping, RandomStructure, RandomTermData

MAX_CROSSED_EFFECTS = 5_000  # the side of the dense block
MAX_BORDER_CELLS = 100_000_000  # in the block that couples the crossed effects with the finest nested ones


def build_structure(terms: Sequence[RandomTermData], information: Float[np.ndarray, " rows"]) -> RandomStructure:
    """Return the structure of `terms`. `information` is each row's approximate information on its linear predictor."""
    # A grouping factor is identified by the index of the first term that has it.
    factor_of_term = [_find_first_term(terms, term.codes) for term in terms]
    nested_factors, crossed_factors = _order_factors(terms, factor_of_term)
    factor_order = nested_factors + crossed_factors
    term_order = sorted(range(len(terms)), key=lambda index: factor_order.index(factor_of_term[index]))
    term_of_effect = [index for index in term_order for _ in range(terms[index].z.shape[1])]
    factor_of_effect = [factor_of_term[index] for index in term_of_effect]

    effect_indices = [np.flatnonzero(np.array(term_of_effect) == index) for index in range(len(terms))]
    transforms = [_compute_column_transform(term) for term in terms]
    codes = [terms[index].codes for index in term_of_effect]
    values = []
    for index in term_order:
        columns = terms[index].z @ transforms[index]
        values += [columns[:, [column]] for column in range(columns.shape[1])]
    entries = [
        (row, column)
        for row, index in enumerate(term_of_effect)
        for column in effect_indices[index].tolist()
        if column == row or (column < row and terms[index].is_correlated)
    ]

    # Padding lets similar data share a compiled kernel, but would be too expensive in the dense block.
    size_of_factor = {factor: terms[factor].group_count for factor in crossed_factors}
    size_of_factor |= {factor: round_up_to_bucket(terms[factor].group_count) for factor in nested_factors}
    layout = EffectLayout(
        sizes=tuple(size_of_factor[factor] for factor in factor_of_effect),
        factor_indices=tuple(factor_order.index(factor) for factor in factor_of_effect),
        is_intercept=tuple(bool((column == 1).all()) for column in values),
        nested_count=sum(factor in nested_factors for factor in factor_of_effect),
        entries=tuple(entries),
    )
    grouping = Grouping(
        codes=tuple(effect_codes.astype(np.int32) for effect_codes in codes),
        values=tuple(values),
        parents=_build_parent_codes(layout, codes),
    )
    max_group_information = [np.bincount(codes[row], information * values[row][:, 0] ** 2).max() for row, _ in entries]
    return RandomStructure(
        layout=layout,
        grouping=grouping,
        effect_indices=effect_indices,
        transforms=transforms,
        max_group_information=np.array(max_group_information),
    )


def _find_first_term(terms: Sequence[RandomTermData], codes: Int[np.ndarray, " rows"]) -> int:
    """Return the index of the first of `terms` that has these group `codes`."""
    return next(index for index, term in enumerate(terms) if np.array_equal(term.codes, codes))


def _order_factors(terms: Sequence[RandomTermData], factor_of_term: list[int]) -> tuple[list[int], list[int]]:
    """Return the nested grouping factors of `terms` from the finest to the coarsest, and the crossed ones.

    The nested factors include the one with the most modes, because their cost is only linear in that number.
    """
    mode_counts = dict.fromkeys(factor_of_term, 0)
    for term, factor in zip(terms, factor_of_term):
        mode_counts[factor] += terms[factor].group_count * term.z.shape[1]

    nested = [max(mode_counts, key=lambda factor: mode_counts[factor])]
    for factor in sorted(mode_counts, key=lambda factor: terms[factor].group_count, reverse=True):
        if factor in nested:
            continue
        if _is_nested(terms[nested[-1]].codes, terms[factor].codes):
            nested.append(factor)
        elif _is_nested(terms[factor].codes, terms[nested[0]].codes):
            nested.insert(0, factor)
    crossed = [factor for factor in mode_counts if factor not in nested]

    crossed_count = sum(mode_counts[factor] for factor in crossed)
    finest_count = mode_counts[nested[0]]
    if crossed_count > MAX_CROSSED_EFFECTS or crossed_count * finest_count > MAX_BORDER_CELLS:
        raise JaxselError(
            f"{crossed_count:,} random effects are crossed with {finest_count:,} others. The limits are "
            f"{MAX_CROSSED_EFFECTS:,} for the smaller number and {MAX_BORDER_CELLS:,} for the product."
        )
    return nested, crossed


def _is_nested(finer: Int[np.ndarray, " rows"], coarser: Int[np.ndarray, " rows"]) -> bool:
    """Return whether every group of the codes `finer` lies within one group of the codes `coarser`."""
    parent = np.zeros(finer.max() + 1, int)
    parent[finer] = coarser
    return bool((parent[finer] == coarser).all())


def _build_parent_codes(layout: EffectLayout, codes: list[np.ndarray]) -> dict[tuple[int, int], np.ndarray]:
    """Return `Grouping.parents` from each effect's group `codes`."""
    parents = {}
    for coarser in range(layout.nested_count):
        for finer in range(coarser):
            if layout.factor_indices[finer] != layout.factor_indices[coarser]:
                parents[finer, coarser] = np.zeros(layout.sizes[finer], np.int32)
                parents[finer, coarser][codes[finer]] = codes[coarser]
    return parents


def _compute_column_transform(term: RandomTermData) -> Float[np.ndarray, "term_effects term_effects"]:
    """Return the matrix that gives the columns of `term` a mean square of 1.

    An unstructured covariance does not depend on the basis, so a correlated term's columns also become orthogonal.
    """
    if term.z.shape[1] == 1 or not term.is_correlated:
        return np.diag(np.mean(term.z**2, 0) ** -0.5)
    triangle = np.linalg.qr(term.z, mode="r") / np.sqrt(len(term.z))
    transform = np.linalg.inv(triangle * np.sign(np.diagonal(triangle))[:, None])
    transform[0, 0] = np.mean(term.z[:, 0] ** 2) ** -0.5  # without rounding, so that an intercept stays exactly 1
    return transform
