"""Batches of search-tree nodes. A node is the set of admissible models with its included terms and any free terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.search.candidates.constraints import Constraints

Record = TypeVar("Record")


class Assignment(NamedTuple):
    """The branching decisions of each node. A term that is neither included nor free is excluded."""

    is_included: Bool[np.ndarray, "nodes terms"]
    is_free: Bool[np.ndarray, "nodes terms"]

    @property
    def largest_models(self) -> Bool[np.ndarray, "nodes terms"]:
        return self.is_included | self.is_free


class Nodes(NamedTuple):
    assignment: Assignment
    included_count: Int[np.ndarray, " nodes"]
    lower_bounds: Float[np.ndarray, "nodes added"]  # column j bounds the scores of the models that add j free terms
    branch_term: Int[np.ndarray, " nodes"]  # -1 if no term is free
    state: Any  # the record from which the bounding method derives the children's bounds

    @property
    def node_count(self) -> int:
        return len(self.included_count)


def select_rows(record: Record, rows: np.ndarray | slice) -> Record:
    """Return `record`, a nested named tuple of arrays, with only the given `rows` of each array."""
    fields: Any = record
    return fields._make([select_rows(field, rows) if isinstance(field, tuple) else field[rows] for field in fields])


def concatenate_rows(records: Sequence[Record]) -> Record:
    """Concatenate `records`, nested named tuples of arrays, field by field."""
    first: Any = records[0]
    if len(records) == 1:
        return first
    return first._make(
        concatenate_rows(parts) if isinstance(parts[0], tuple) else np.concatenate(parts)
        for parts in zip(*records)  # type: ignore[call-overload]
    )


def create_root(constraints: Constraints) -> Assignment:
    """Return the assignment of the node that has every model that satisfies `constraints`."""
    is_free = constraints.is_reachable & ~constraints.is_fixed
    return Assignment(is_included=constraints.is_fixed[None], is_free=is_free[None])


def branch_nodes(constraints: Constraints, nodes: Nodes) -> tuple[Int[np.ndarray, " children"], Assignment]:
    """Return the parent indices and the assignments of the children of `nodes` that can satisfy `constraints`.

    The children that exclude their parent's branch term come first, then those that include it.
    """
    parents = nodes.assignment
    terms = nodes.branch_term
    is_required = constraints.requires[terms]
    is_free_if_excluded = parents.is_free & ~constraints.requires.T[terms]
    is_free_if_included = parents.is_free & ~(is_required | constraints.excludes[terms])
    children = Assignment(
        is_included=np.concatenate([parents.is_included, parents.is_included | is_required]),
        is_free=np.concatenate([is_free_if_excluded, is_free_if_included]),
    )
    parent_indices = np.tile(np.arange(len(terms)), 2)
    if not constraints.min_terms and constraints.max_terms == len(constraints.is_fixed):
        return parent_indices, children

    sizes = children.is_included.sum(1)
    children.is_free[sizes >= constraints.max_terms] = False
    is_feasible = (sizes <= constraints.max_terms) & (sizes + children.is_free.sum(1) >= constraints.min_terms)
    return parent_indices[is_feasible], select_rows(children, is_feasible)


def sum_by_term(values: np.ndarray, terms: Int[np.ndarray, "nodes slots"], term_count: int) -> np.ndarray:
    """Return the (nodes, term_count) sums of `values` by their entries in `terms`, ignoring the term -1."""
    node_count = len(terms)
    bins = np.arange(node_count)[:, None] * (term_count + 1) + terms + 1
    return np.bincount(bins.ravel(), values.ravel(), node_count * (term_count + 1)).reshape(node_count, -1)[:, 1:]


def sum_smallest(values: np.ndarray, is_eligible: np.ndarray | None, max_count: int) -> np.ndarray:
    """Return in column j, for j up to `max_count`, the sum of each row's j smallest eligible `values`.

    A row with fewer than j eligible values gets the sum of all of them. If `is_eligible` is None, all are eligible.
    """
    if is_eligible is None:
        smallest = np.sort(values, axis=1)[:, :max_count]
    else:
        smallest = np.nan_to_num(np.sort(np.where(is_eligible, values, np.inf), axis=1)[:, :max_count], posinf=0)
    sums = np.zeros((len(smallest), max_count + 1))
    np.cumsum(smallest, 1, out=sums[:, 1 : smallest.shape[1] + 1])
    return sums


def count_min_columns(widths: np.ndarray, is_free: np.ndarray, max_count: int) -> Int[np.ndarray, "#nodes added"]:
    """Return in column j, for j up to `max_count`, the fewest columns in j free terms, given each term's `widths`."""
    if (widths == 1).all():
        return np.arange(max_count + 1)[None]
    return sum_smallest(widths, is_free, max_count).astype(int)
