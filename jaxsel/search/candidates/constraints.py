"""The constraints that a model must satisfy, from the formula and the user's options."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxsel.design.coding import compute_margins
from jaxsel.design.design import Design
from jaxsel.design.formula.terms import Formula
from jaxsel.errors import JaxselError, check_count, check_number

Names = str | Iterable[str]
Relation = Mapping[str, Names] | Iterable[Iterable[str]]


@dataclass(frozen=True)
class Constraints:
    """The conditions on a model's terms.

    `requires[i, j]` means that term i needs term j, and is reflexive and transitive. `excludes` is symmetric, and a
    term inherits the exclusions of every term that it requires.
    """

    requires: Bool[np.ndarray, "terms terms"]
    excludes: Bool[np.ndarray, "terms terms"]
    is_fixed: Bool[np.ndarray, " terms"]
    min_terms: int
    max_terms: int

    @property
    def is_possible(self) -> Bool[np.ndarray, " terms"]:
        """Whether each term is compatible with its requirements and with the fixed terms."""
        return ~self.excludes.diagonal() & ~self.excludes[self.is_fixed].any(0)

    @property
    def influence(self) -> np.ndarray:
        """The number of other terms that require or exclude each term."""
        return self.requires.sum(0) - 1 + self.excludes.sum(0)

    @property
    def is_reachable(self) -> Bool[np.ndarray, " terms"]:
        """Whether each term is possible within `max_terms`."""
        return self.is_possible & ((self.requires | self.is_fixed).sum(1) <= self.max_terms)

    def with_term(self, term: int) -> "Constraints":
        """Return the constraints with `term` and its requirements fixed."""
        return replace(self, is_fixed=self.is_fixed | self.requires[term])


def read_constraints(
    design: Design,
    fixed: Names | None = None,
    min_terms: int = 0,
    max_terms: int | None = None,
    max_correlation: float | None = None,
    requires: Relation | None = None,
    excludes: Relation | None = None,
) -> Constraints:
    """Validate the user's options, and return them with the marginality constraints of `design`."""
    formula = design.formula
    term_count = len(formula.terms)
    is_correlated = _find_correlated_pairs(design, max_correlation)
    requirements = _read_requirements(formula, requires)
    exclusions = is_correlated | _read_exclusions(formula, excludes)
    if exclusions.any():
        exclusions = _compose_relations(_compose_relations(requirements, exclusions), requirements.T)
    fixed_terms = [] if fixed is None else _find_terms(formula, fixed, "fixed")

    constraints = Constraints(
        requires=requirements,
        excludes=exclusions,
        is_fixed=np.asarray(requirements[fixed_terms].any(0)),
        min_terms=_read_term_count("min_terms", min_terms, default=0),
        max_terms=min(_read_term_count("max_terms", max_terms, default=term_count), term_count),
    )
    _check_consistency(constraints, formula)
    return constraints


def _check_consistency(constraints: Constraints, formula: Formula) -> None:
    is_fixed = constraints.is_fixed
    conflicts = np.argwhere(constraints.excludes & is_fixed & is_fixed[:, None])
    if len(conflicts):
        names = " and ".join(dict.fromkeys(formula.labels[term] for term in conflicts[0]))
        raise JaxselError(f"No model is admissible: `fixed` asks for {names}, against `excludes` or `max_correlation`.")
    if is_fixed.sum() > constraints.max_terms:
        raise JaxselError(
            f"No model is admissible: {is_fixed.sum()} terms are fixed, but max_terms is {constraints.max_terms}."
        )
    if constraints.min_terms > constraints.max_terms:
        raise JaxselError(
            f"No model is admissible: min_terms is {constraints.min_terms}, "
            f"but a model has at most {constraints.max_terms}."
        )


def _read_requirements(formula: Formula, requires: Any) -> np.ndarray:
    """Return the transitive closure of the option `requires` and the marginality relation of `formula`."""
    relation = compute_margins(formula) | np.eye(len(formula.terms), dtype=bool)
    for dependent_terms, *required_terms in _read_groups(formula, requires, "requires"):
        relation[np.ix_(dependent_terms, list(itertools.chain(*required_terms)))] = True
    if not requires:
        return relation  # marginality is already transitive
    while True:
        extended = _compose_relations(relation, relation)
        if extended.sum() == relation.sum():
            return relation
        relation = extended


def _read_exclusions(formula: Formula, excludes: Any) -> np.ndarray:
    relation = np.zeros((len(formula.terms), len(formula.terms)), bool)
    for group in _read_groups(formula, excludes, "excludes"):
        for first_terms, second_terms in itertools.permutations(group, 2):
            relation[np.ix_(first_terms, second_terms)] = True
    return relation


def _compose_relations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the boolean matrix product of `first` and `second`, computed in float32 so that it uses BLAS."""
    return first.astype(np.float32) @ second.astype(np.float32) > 0


def _read_term_count(option: str, value: Any, default: int) -> int:
    if value is None:
        return default
    check_count(option, value, 0)
    return int(value)


def _find_terms(formula: Formula, names: Any, option: str) -> list[int]:
    """Return the indices of the terms in `names`, which is one name or several. `option` is for error messages."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    return [term for name in names for term in formula.find_terms(name, option)]


def _read_groups(formula: Formula, relation: Any, option: str) -> Iterator[list[list[int]]]:
    """Yield each group in `relation`, the value of `option`, with the term indices of each of its members."""
    is_sequence = isinstance(relation, list | tuple) and len(relation) > 0
    is_single_group = is_sequence and all(isinstance(name, str) for name in relation)
    if is_single_group or not isinstance(relation, Iterable | None):
        relation = [relation]
    groups = relation.items() if isinstance(relation, Mapping) else relation or []
    for group in groups:
        if not isinstance(group, list | tuple | set | frozenset) or len(group) < 2:
            raise JaxselError(f"`{option}` takes a dict such as {{'a': 'b'}}, or a list of pairs such as [('a', 'b')].")
        yield [_find_terms(formula, names, option) for names in group]


def _find_correlated_pairs(design: Design, max_correlation: float | None) -> Bool[np.ndarray, "terms terms"]:
    """Return the pairs of numeric, one-column main effects whose absolute correlation exceeds `max_correlation`."""
    terms = design.formula.terms
    coding = design.coding
    is_correlated = np.zeros((len(terms), len(terms)), bool)
    if max_correlation is None:
        return is_correlated
    check_number("max_correlation", max_correlation, 0, 1)
    numeric_terms = [
        index
        for index, term in enumerate(terms)
        if len(term) == coding.widths[index] == 1 and term[0] not in design.encoder.levels
    ]
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant column has NaN correlations
        correlation = np.corrcoef(design.x[design.weights > 0][:, coding.starts[numeric_terms]], rowvar=False)
    is_correlated[np.ix_(numeric_terms, numeric_terms)] = np.abs(correlation) > max_correlation
    # Terms of different linear predictors, such as the mean and the zero inflation, never exclude each other.
    predictor = coding.predictor_of_column[coding.starts[: len(terms)]]
    is_correlated &= predictor == predictor[:, None]
    np.fill_diagonal(is_correlated, False)
    return is_correlated
