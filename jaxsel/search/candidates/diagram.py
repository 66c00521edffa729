"""A zero-suppressed decision diagram whose paths are the admissible models.

Each node decides one term. Partial models with the same remaining choices share a node, so the diagram stays small
while the number of models grows exponentially. A term that cannot be included has no node.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxsel.search.candidates.constraints import Constraints

REJECT_NODE = 0  # the end of a path that is not a model
ACCEPT_NODE = 1  # the end of a path that is a model
MAX_REPORTED_COUNT = 1e300  # larger counts are clipped, so that they remain finite as floats

_TERMINAL_COUNT = 2
_ROOT_EDGE = 0  # node i has the exclusion edge 2i and the inclusion edge 2i + 1, so this index is otherwise unused
_WORD_BITS = 64
_MAX_NODE_WORDS = 20_000_000  # the number of nodes times the words in one bit set
_MAX_FEASIBLE_MODEL_COUNT = 1e12
_MAX_NODES_IF_INFEASIBLE = 100_000  # a larger search will be refused, so its exact count deserves little time


class Diagram(NamedTuple):
    """The term and the two children of each node."""

    term: Int[np.ndarray, " nodes"]
    exclude_child: Int[np.ndarray, " nodes"]
    include_child: Int[np.ndarray, " nodes"]
    layers: list[slice]  # the nodes of each term; every edge leads to a terminal node or to a later layer
    root: int


class TooManyModels(Exception):
    """The diagram is too large to build. There are at least `count` models."""

    def __init__(self, count: float) -> None:
        self.count = count


class _States(NamedTuple):
    """Partial models, described by their remaining choices. Bit i of a bit set is the i-th term to be decided."""

    allowed: np.ndarray  # bit sets of the terms that may still be included
    required: np.ndarray  # bit sets of the terms that must still be included
    min_terms: np.ndarray  # bounds on the number of further terms
    max_terms: np.ndarray
    edge: np.ndarray  # the edge that leads to this state

    def select(self, rows: np.ndarray) -> "_States":
        return _States._make(field[rows] for field in self)

    def concatenate(self, other: "_States") -> "_States":
        return _States._make(map(np.concatenate, zip(self, other)))

    def find_distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first index of each distinct state, and each state's index among the distinct ones."""
        size_bounds = ((self.min_terms << 32) | self.max_terms).astype(np.uint64)
        words = np.column_stack([self.allowed, self.required, size_bounds])
        keys = words.view(f"V{words.itemsize * words.shape[1]}").ravel()
        _, first_indices, distinct_indices = np.unique(keys, return_index=True, return_inverse=True)
        return first_indices, distinct_indices


class _DiagramBuilder:
    """Builds the diagram one layer at a time, deciding the terms in `term_order`."""

    def __init__(self, constraints: Constraints, term_order: np.ndarray) -> None:
        self._constraints = constraints
        self._term_order = term_order
        requires = constraints.requires[np.ix_(term_order, term_order)]
        self._requires = _pack_bits(requires)
        self._required_by = _pack_bits(requires.T)
        self._excludes = _pack_bits(constraints.excludes[np.ix_(term_order, term_order)])
        self._term_bits = _pack_bits(np.eye(len(term_order), dtype=bool))
        self._edge_targets: list[tuple[np.ndarray, np.ndarray | int]] = []

    def build(self) -> Diagram:
        min_model_count = _compute_count_lower_bound(self._constraints)
        is_feasible = min_model_count <= _MAX_FEASIBLE_MODEL_COUNT
        max_node_count = _MAX_NODE_WORDS // self._requires.shape[1] if is_feasible else _MAX_NODES_IF_INFEASIBLE

        pending = self._remove_terminal_states(self._create_root_state())
        next_positions = _find_first_bit(pending.allowed)
        layers = []
        node_count = _TERMINAL_COUNT
        for position in range(len(self._term_order)):
            is_in_layer = next_positions == position
            states = pending.select(is_in_layer)
            pending = pending.select(~is_in_layer)

            first_indices, distinct_indices = states.find_distinct()
            self._edge_targets.append((states.edge, node_count + distinct_indices))
            layer = slice(node_count, node_count + len(first_indices))
            layers.append(layer)
            node_count = layer.stop
            if node_count > max_node_count:
                raise TooManyModels(max(min_model_count, len(pending.edge) + len(first_indices)))

            children = self._create_children(states.select(first_indices), np.arange(layer.start, layer.stop), position)
            pending = pending.concatenate(children)
            next_positions = np.r_[next_positions[~is_in_layer], _find_first_bit(children.allowed)]
        return self._assemble_diagram(layers, node_count)

    def _create_root_state(self) -> _States:
        constraints = self._constraints
        return _States(
            allowed=_pack_bits(constraints.is_possible[None, self._term_order]),
            required=_pack_bits(constraints.is_fixed[None, self._term_order]),
            min_terms=np.array([constraints.min_terms]),
            max_terms=np.array([constraints.max_terms]),
            edge=np.array([_ROOT_EDGE]),
        )

    def _create_children(self, states: _States, nodes: np.ndarray, position: int) -> _States:
        """Return the non-terminal states that follow from excluding or including the term at `position`."""
        term_bit = self._term_bits[position]
        excluded = states._replace(allowed=states.allowed & ~self._required_by[position], edge=2 * nodes)
        included = _States(
            allowed=states.allowed & ~(self._excludes[position] | term_bit),
            required=(states.required | self._requires[position]) & states.allowed & ~term_bit,
            min_terms=np.maximum(states.min_terms - 1, 0),
            max_terms=states.max_terms - 1,
            edge=2 * nodes + 1,
        )
        return self._remove_terminal_states(excluded.concatenate(included))

    def _remove_terminal_states(self, states: _States) -> _States:
        """Drop the infeasible `states`, record the complete ones, and normalise the rest so that equal ones merge."""
        max_terms = np.minimum(states.max_terms, _count_bits(states.allowed))
        min_terms = np.maximum(states.min_terms, _count_bits(states.required))
        is_feasible = ~(states.required & ~states.allowed).any(1) & (min_terms <= max_terms)
        self._edge_targets.append((states.edge[is_feasible & (max_terms == 0)], ACCEPT_NODE))
        return states._replace(max_terms=max_terms).select(is_feasible & (max_terms > 0))

    def _assemble_diagram(self, layers: list[slice], node_count: int) -> Diagram:
        targets = np.full(2 * node_count, REJECT_NODE, np.int32)
        for edges, nodes in self._edge_targets:
            targets[edges] = nodes
        root = int(targets[_ROOT_EDGE])
        targets[_ROOT_EDGE] = REJECT_NODE
        node_terms = np.repeat(self._term_order, [layer.stop - layer.start for layer in layers])
        return Diagram(
            term=np.r_[np.full(_TERMINAL_COUNT, -1), node_terms].astype(np.int16),
            exclude_child=targets[::2].copy(),
            include_child=targets[1::2].copy(),
            layers=layers,
            root=root,
        )


def build_diagram(constraints: Constraints, term_order: Int[np.ndarray, " terms"]) -> Diagram:
    """Return the diagram of `constraints` that decides the terms in `term_order`, or raise TooManyModels."""
    return _DiagramBuilder(constraints, term_order).build()


def _pack_bits(mask: np.ndarray) -> np.ndarray:
    """Return each row of `mask` as a bit set of 64-bit words."""
    word_count = mask.shape[1] // _WORD_BITS + 1
    padded = np.zeros((len(mask), _WORD_BITS * word_count), bool)
    padded[:, : mask.shape[1]] = mask
    return np.packbits(padded, axis=1, bitorder="little").view("<u8")


def _count_bits(bit_sets: np.ndarray) -> np.ndarray:
    return np.bitwise_count(bit_sets).sum(1, dtype=int)


def _find_first_bit(bit_sets: np.ndarray) -> np.ndarray:
    word_indices = np.argmax(bit_sets != 0, axis=1)
    words = bit_sets[np.arange(len(bit_sets)), word_indices]
    trailing_zero_counts = np.bitwise_count(~words & (words - np.uint64(1)))
    return _WORD_BITS * word_indices + trailing_zero_counts


def _compute_count_lower_bound(constraints: Constraints) -> float:
    """Return a lower bound on the number of models: the subsets of the droppable terms of one large model."""
    is_included = constraints.is_fixed.copy()
    is_possible = constraints.is_possible
    for term in np.argsort(constraints.excludes.sum(0), kind="stable"):
        if is_possible[term] and not (constraints.excludes[term] & is_included).any():
            is_included |= constraints.requires[term]
    is_droppable = is_included & ~constraints.is_fixed & (constraints.requires[is_included].sum(0) == 1)
    free_count = int(is_droppable.sum())
    base_count = int(is_included.sum()) - free_count
    sizes = range(max(constraints.min_terms - base_count, 0), constraints.max_terms - base_count + 1)
    return float(min(sum(math.comb(free_count, size) for size in sizes), MAX_REPORTED_COUNT))
