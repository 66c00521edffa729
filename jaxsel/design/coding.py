"""The columns of each term, and the columns that a model with some of the terms uses.

A term's coding is the set of its factors that have a column for every level, in place of contrasts. By R's rule it can
depend on which other terms a model has, so the design holds a block of columns for each coding that can occur.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxsel.design.formula.terms import Formula
from jaxsel.errors import JaxselError

MAX_COLUMNS = 2_500
_MAX_CODING_CONDITIONS = 8  # groups of terms whose presence changes the coding of one other term
INTERCEPT_NAME = "(Intercept)"
NO_TERM = -1  # the term index of a column that every model has

TermIndices = Int[np.ndarray, "models _term_slots"]  # each model's terms, padded with -1


def to_mask(indices: Int[np.ndarray, "models slots"], width: int) -> Bool[np.ndarray, "models width"]:
    """Return a mask with `width` columns that is True at each row's `indices`. An index of -1 is padding."""
    mask = np.zeros((len(indices), width + 1), bool)  # the last column receives the padding
    mask[np.arange(len(indices))[:, None], indices] = True
    return mask[:, :-1]


def to_indices(mask: Bool[np.ndarray, "models width"]) -> Int[np.ndarray, "models width"]:
    """Return the indices of each row's True entries in `mask`, in increasing order and padded with -1."""
    order = np.argsort(~mask, axis=1, kind="stable")
    return np.where(np.take_along_axis(mask, order, 1), order, -1)


@dataclass(frozen=True)
class ColumnBlock:
    """The columns of one term in one coding.

    Attributes:
        term: The index of the term, or `NO_TERM`.
        all_level_factors: The factors that have a column for every level. The others omit their first level.
        names: The names of the columns.
        variables: The variables that the term multiplies. An intercept has none.
        predictor: The index of its linear predictor in `Coding.predictor_names`.
    """

    term: int
    all_level_factors: frozenset[str]
    names: tuple[str, ...]
    variables: tuple[str, ...]
    predictor: int = 0


INTERCEPT_BLOCK = ColumnBlock(term=NO_TERM, all_level_factors=frozenset(), names=(INTERCEPT_NAME,), variables=())


@dataclass(frozen=True)
class CodingSwitch:
    """A term whose coding depends on the model.

    Attributes:
        term: The index of the term.
        groups: Lists of other terms. Bit i of a model's state is set if it has any term of `groups[i]`.
        block: The index of the term's block for each state.
    """

    term: int
    groups: list[list[int]]
    block: Int[np.ndarray, " states"]


@dataclass(frozen=True)
class Coding:
    """The layout of a design's columns.

    Attributes:
        has_intercept: Whether column 0 is the mean's intercept. It has no entry in `blocks`.
        term_count: The number of selectable terms.
        blocks: Block i is term i as the global model codes it. The codings that only submodels use follow, and then
            the blocks of secondary predictors that every model has.
        switches: One for each term with several codings.
        predictor_names: The names of the linear predictors, with the mean's first.
    """

    has_intercept: bool
    term_count: int
    blocks: list[ColumnBlock]
    switches: list[CodingSwitch]
    predictor_names: tuple[str, ...] = ("mean",)

    @cached_property
    def widths(self) -> Int[np.ndarray, " blocks"]:
        """Each block's number of columns."""
        return np.array([len(block.names) for block in self.blocks], int)

    @cached_property
    def _block_order(self) -> list[int]:
        """The blocks in column order: each predictor's fixed and selectable blocks, then the submodels' codings."""

        def get_sort_key(index: int) -> tuple[bool, int, bool]:
            block = self.blocks[index]
            is_selectable = block.term != NO_TERM
            is_submodel_coding = is_selectable and index >= self.term_count
            return is_submodel_coding, block.predictor, is_selectable

        return sorted(range(len(self.blocks)), key=get_sort_key)

    @cached_property
    def starts(self) -> Int[np.ndarray, " blocks"]:
        """Each block's first column."""
        ordered_widths = self.widths[self._block_order]
        starts = np.zeros_like(self.widths)
        starts[self._block_order] = self.has_intercept + np.cumsum(ordered_widths) - ordered_widths
        return starts

    @cached_property
    def _block_bounds(self) -> Int[np.ndarray, "2 padded_blocks"]:
        """Each block's start and stop column, followed by those of an empty block, which the padding -1 indexes."""
        return np.array([[*self.starts, 0], [*(self.starts + self.widths), 0]], int)

    @cached_property
    def _fixed_blocks(self) -> list[int]:
        """The indices of the blocks that every model has."""
        return [index for index, block in enumerate(self.blocks) if block.term == NO_TERM]

    @property
    def global_column_count(self) -> int:
        """The global model's number of columns. They come first."""
        return self.has_intercept + int(self.widths[: self.term_count].sum() + self.widths[self._fixed_blocks].sum())

    @cached_property
    def _ordered_blocks(self) -> list[ColumnBlock]:
        """The blocks in column order, including one for the mean's intercept."""
        blocks = [self.blocks[index] for index in self._block_order]
        return [INTERCEPT_BLOCK, *blocks] if self.has_intercept else blocks

    @cached_property
    def block_of_column(self) -> list[ColumnBlock]:
        return [block for block in self._ordered_blocks for _ in block.names]

    @cached_property
    def names(self) -> list[str]:
        """The columns' names. Two codings of a term can share a name."""
        return [name for block in self._ordered_blocks for name in block.names]

    @cached_property
    def distinct_names(self) -> list[str]:
        """The columns' names, with a suffix on the submodels' codings that distinguishes them from the global ones."""
        global_count = self.global_column_count
        suffixed_names = [
            f"{name} [all levels of {', '.join(sorted(block.all_level_factors))}]"
            for name, block in zip(self.names[global_count:], self.block_of_column[global_count:])
        ]
        return self.names[:global_count] + suffixed_names

    @cached_property
    def term_of_column(self) -> Int[np.ndarray, " columns"]:
        """Each column's term, or `NO_TERM`."""
        return np.array([block.term for block in self.block_of_column], int)

    @cached_property
    def predictor_of_column(self) -> Int[np.ndarray, " columns"]:
        """Each column's index in `predictor_names`."""
        return np.array([block.predictor for block in self.block_of_column], int)

    @cached_property
    def is_mean_column(self) -> Bool[np.ndarray, " columns"]:
        return self.predictor_of_column == 0

    @cached_property
    def intercept_columns(self) -> list[int]:
        """The intercept's column, for each predictor that has one."""
        return [column for column, block in enumerate(self.block_of_column) if not block.variables]

    @cached_property
    def has_variable_coding(self) -> Bool[np.ndarray, " terms"]:
        """Whether each term has several codings, or changes another term's coding."""
        terms = [term for switch in self.switches for term in itertools.chain([switch.term], *switch.groups)]
        return np.isin(np.arange(self.term_count), terms)

    def split_by_predictor(self, values: np.ndarray, columns: np.ndarray | None = None) -> list[np.ndarray]:
        """Return `values` for each predictor, with zeros in the other predictors' columns.

        The last axis of `values` has the design's columns, or only `columns`. With one predictor it is not copied.
        """
        if len(self.predictor_names) == 1:
            return [values]
        predictors = self.predictor_of_column if columns is None else self.predictor_of_column[columns]
        return [values * (predictors == index) for index in range(len(self.predictor_names))]

    def get_columns(
        self, term_indices: TermIndices, is_usable: Bool[np.ndarray, " columns"] | None = None
    ) -> Int[np.ndarray, "models slots"]:
        """Return the columns of the models with `term_indices`, padded with -1. Only those `is_usable` are listed."""
        if is_usable is None:
            is_usable = np.ones(len(self.names), bool)
        # Positions count usable columns only, so each block is one range of them.
        usable_before = np.concatenate([[0], is_usable.cumsum()])
        starts, stops = usable_before[self._block_bounds]
        blocks = self._select_blocks(term_indices)
        block_widths = (stops - starts)[blocks]
        positions = _concatenate_ranges(starts[blocks].ravel(), block_widths.ravel())

        model_widths = block_widths.sum(1)
        max_width = model_widths.max(initial=0)
        columns = np.full((len(term_indices), self.has_intercept + max_width), -1)
        columns[:, : self.has_intercept] = 0
        is_filled = np.arange(max_width) < model_widths[:, None]
        columns[:, self.has_intercept :][is_filled] = np.flatnonzero(is_usable)[positions]
        return columns

    def _select_blocks(self, term_indices: TermIndices) -> Int[np.ndarray, "models block_slots"]:
        """Return each model's blocks, padded with -1. If there are fixed blocks, all are sorted into column order."""
        blocks = self._select_term_blocks(term_indices)
        if not self._fixed_blocks:
            return blocks
        fixed_blocks = np.broadcast_to(self._fixed_blocks, (len(term_indices), len(self._fixed_blocks)))
        blocks = np.c_[blocks, fixed_blocks]
        order = np.argsort(np.r_[self.starts, np.inf][blocks], 1)  # the padding sorts last
        return np.take_along_axis(blocks, order, 1)

    def _select_term_blocks(self, term_indices: TermIndices) -> TermIndices:
        """Return `term_indices` with each term replaced by the block that codes it in its model."""
        if not self.switches:
            return term_indices
        has_term = to_mask(term_indices, self.term_count)
        blocks = term_indices
        for switch in self.switches:
            state = sum(has_term[:, group].any(1) << bit for bit, group in enumerate(switch.groups))
            blocks = np.where(term_indices == switch.term, switch.block[state][:, None], blocks)
        return blocks


def _concatenate_ranges(starts: Int[np.ndarray, " ranges"], lengths: Int[np.ndarray, " ranges"]) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for all `starts` and `lengths`."""
    output_starts = np.cumsum(lengths) - lengths
    shifts = np.repeat(starts - output_starts, lengths)
    return shifts + np.arange(len(shifts))


def compute_margins(formula: Formula) -> Bool[np.ndarray, "terms terms"]:
    """Return whether term j of `formula` is a margin of term i, as `a` is of `a:b`, at entry (i, j)."""
    incidence = _compute_incidence(formula).astype(np.float32)
    missing_variable_counts = (1 - incidence) @ incidence.T  # the variables of term j that term i lacks
    return (missing_variable_counts == 0) & ~np.eye(len(incidence), dtype=bool)


def _compute_incidence(formula: Formula) -> Bool[np.ndarray, "terms variables"]:
    """Return whether each term of `formula` has each variable."""
    variable_index = {name: index for index, name in enumerate(formula.variables)}
    incidence = np.zeros((len(formula.terms), len(variable_index)), bool)
    for index, term in enumerate(formula.terms):
        incidence[index, [variable_index[name] for name in term]] = True
    return incidence


class _ContrastCondition(NamedTuple):
    """`factor` has a column for every level in any model that has none of `terms`."""

    factor: str
    terms: list[int]


class _BlockFactory:
    """Creates the blocks of a formula's terms, and limits their total number of columns."""

    def __init__(self, formula: Formula, suffixes: Mapping[str, Sequence[str]], factors: set[str]) -> None:
        self._formula = formula
        self._suffixes = suffixes
        self._factors = factors
        self._column_count = 0

    def create_block(self, term: int, full: frozenset[str]) -> ColumnBlock:
        """Return the block of `term` in which the factors in `full` have a column for every level."""
        variables = self._formula.terms[term]
        suffix_lists = [
            self._suffixes[name][1:] if name in self._factors and name not in full else self._suffixes[name]
            for name in variables
        ]
        self._column_count += math.prod(map(len, suffix_lists))
        if self._column_count > MAX_COLUMNS:
            raise JaxselError(
                f"With {':'.join(variables)} the formula needs {self._column_count:,} columns; "
                f"the limit is {MAX_COLUMNS:,}. Is a column of labels or measurements being used as a factor?"
            )
        # As in R, the first variable's columns vary fastest.
        names = tuple(
            ":".join(name + suffix for name, suffix in zip(variables, reversed(combination)))
            for combination in itertools.product(*reversed(suffix_lists))
        )
        return ColumnBlock(term=term, all_level_factors=full, names=names, variables=variables)


def build_coding(formula: Formula, suffixes: Mapping[str, Sequence[str]], factors: set[str]) -> Coding:
    """Return R's coding of the terms of `formula`, whose categorical variables are `factors`.

    `suffixes` holds what each variable's columns add to its name: for a factor, its levels.
    """
    factory = _BlockFactory(formula, suffixes, factors)
    term_count = len(formula.terms)
    global_blocks: list[ColumnBlock] = []
    submodel_blocks: list[ColumnBlock] = []
    switches = []
    for term, conditions in enumerate(_find_contrast_conditions(formula, factors)):
        groups = [condition.terms for condition in conditions if condition.terms]
        if len(groups) > _MAX_CODING_CONDITIONS:
            raise JaxselError(f"The coding of {formula.labels[term]} depends on too many terms. Add its margins.")
        codings = _list_codings(conditions)
        global_coding = codings[-1]
        global_blocks.append(factory.create_block(term, global_coding))
        block_of_coding = {global_coding: term}
        for coding in codings:
            if coding not in block_of_coding:
                block_of_coding[coding] = term_count + len(submodel_blocks)
                submodel_blocks.append(factory.create_block(term, coding))
        if len(block_of_coding) > 1:
            block_of_state = np.array([block_of_coding[coding] for coding in codings])
            switches.append(CodingSwitch(term=term, groups=groups, block=block_of_state))
    return Coding(
        has_intercept=formula.intercept,
        term_count=term_count,
        blocks=global_blocks + submodel_blocks,
        switches=switches,
    )


def _list_codings(conditions: list[_ContrastCondition]) -> list[frozenset[str]]:
    """Return the factors with all their levels in each state of a `CodingSwitch`. The last is the global model's."""
    always_full = frozenset(condition.factor for condition in conditions if not condition.terms)
    conditional_factors = [condition.factor for condition in conditions if condition.terms]
    return [
        always_full | {factor for bit, factor in enumerate(conditional_factors) if not (state >> bit) & 1}
        for state in range(2 ** len(conditional_factors))
    ]


def _find_contrast_conditions(formula: Formula, factors: set[str]) -> Iterator[list[_ContrastCondition]]:
    """Yield the conditions on the `factors` of each term of `formula`.

    A factor is coded by contrasts if an earlier term has all the other variables of its term. Without an intercept,
    the model's first factor has every level regardless. A condition that a margin meets is omitted, because every
    model with the term has its margins.
    """
    incidence = _compute_incidence(formula)
    is_margin = compute_margins(formula)
    variable_index = {name: index for index, name in enumerate(formula.variables)}
    has_factor = np.asarray(incidence[:, [variable_index[name] for name in factors]].any(1))
    for term, variables in enumerate(formula.terms):
        term_factors = [name for name in variables if name in factors]
        candidates = []  # pairs of a factor and a mask of the earlier terms
        if len(variables) > 1:
            for factor in term_factors:
                other_variables = [variable_index[name] for name in variables if name != factor]
                candidates.append((factor, incidence[:term, other_variables].all(1)))
        if term_factors and not formula.intercept:
            candidates.append((term_factors[0], has_factor[:term]))
        yield [
            _ContrastCondition(factor=factor, terms=np.flatnonzero(meets_condition).tolist())
            for factor, meets_condition in candidates
            if not (meets_condition & is_margin[term, :term]).any()
        ]
