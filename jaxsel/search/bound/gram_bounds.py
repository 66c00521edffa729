"""Bound the scores of linear models without fitting, from the `SubsetBounds` of a Gram solver."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from jaxsel.search.bound.nodes import Assignment, Nodes, count_min_columns, select_rows, sum_by_term, sum_smallest
from jaxsel.search.bound.scorer import Scorer
from jaxsel.solvers.gram import GramSolver, SubsetBounds

_MIN_COLUMNS_FOR_PAIRS = 4  # with fewer free columns, branching costs less than finding the best pair


class GramBounds:
    """Bounds nodes whose `state` is a `SubsetBounds` of `solver`."""

    def __init__(self, solver: GramSolver, scorer: Scorer) -> None:
        self.solver = solver
        self._scorer = scorer
        self._widths = scorer.problem.term_widths
        self._has_unit_widths = bool((self._widths == 1).all())

    def bound_children(self, parents: Nodes, parent_indices: np.ndarray, children: Assignment) -> Iterator[Nodes]:
        """Yield the nodes for `children`, by fixing one at a time the columns that are free only in their parents."""
        state: SubsetBounds = parents.state
        rows = parent_indices  # of `state`, for each unfinished child
        while len(rows):
            child_indices = np.arange(len(rows))
            flat_terms = child_indices[:, None] * len(self._widths) + state.column_terms[rows]
            is_decided = ~children.is_free.take(flat_terms)
            slots = is_decided.argmax(1)
            is_finished = is_decided.sum(1) == 1
            is_included = children.is_included.take(flat_terms[child_indices, slots])
            if (is_included[:-1] > is_included[1:]).any():
                order = np.argsort(is_included, kind="stable")
                rows = rows[order]
                parent_indices = parent_indices[order]
                slots = slots[order]
                is_finished = is_finished[order]
                is_included = is_included[order]
                children = select_rows(children, order)

            state = state.fix_columns(rows, slots, is_included)
            if is_finished.any():
                finished = slice(None) if is_finished.all() else is_finished
                assignment = select_rows(children, finished)
                inherited = _inherit_bounds(parents, parent_indices[finished], assignment, state.column_terms.shape[1])
                yield self.bound_nodes(assignment, select_rows(state, finished), inherited)
            rows = np.flatnonzero(~is_finished)
            parent_indices = parent_indices[rows]
            children = select_rows(children, rows)

    def bound_nodes(self, assignment: Assignment, state: SubsetBounds, inherited_bounds: np.ndarray | float) -> Nodes:
        """Return the nodes for `assignment` and `state`, with lower bounds of at least `inherited_bounds`."""
        column_count = state.column_terms.shape[1]
        included_count = assignment.is_included.sum(1)
        free_count = assignment.is_free.sum(1)
        min_rank = state.smallest_rank[:, None] + count_min_columns(self._widths, assignment.is_free, column_count)

        def score_rss(rss: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
            best_fits = self.solver.compute_statistics(rss, min_rank[rows, : rss.shape[1]])
            return self._scorer.compute_lower_bounds(best_fits, included_count[rows], free_count[rows])

        if not column_count:
            return Nodes(
                assignment=assignment,
                included_count=included_count,
                lower_bounds=score_rss(state.largest_rss[:, None]),
                branch_term=free_count - 1,
                state=state,
            )

        drop_costs = state.compute_drop_costs()
        add_gains = state.compute_add_gains()
        min_rss = self._sum_drop_costs(drop_costs, state.column_terms, assignment.is_free) + state.largest_rss[:, None]
        # The models that add no term, one column or two columns are few enough to evaluate exactly.
        has_unit_widths = free_count == column_count
        min_rss[:, 0] = state.smallest_rss
        min_rss[has_unit_widths, 1] = (state.smallest_rss - add_gains.max(1))[has_unit_widths]
        lower_bounds = np.maximum(score_rss(min_rss), inherited_bounds)
        if column_count >= _MIN_COLUMNS_FOR_PAIRS:
            can_improve = self._scorer.can_improve(lower_bounds, included_count)
            rows = np.flatnonzero(has_unit_widths & can_improve[:, 2] & ~can_improve[:, 3:].any(1))
            if len(rows):
                min_rss[rows, 2] = state.smallest_rss[rows] - state.compute_best_pair_gain(rows)
                lower_bounds[rows, 2] = score_rss(min_rss[rows, :3], rows)[:, 2]

        # A term that matters in both the largest and the smallest model raises the bounds of both children.
        priorities = drop_costs * np.sqrt(add_gains)
        return Nodes(
            assignment=assignment,
            included_count=included_count,
            lower_bounds=lower_bounds,
            branch_term=self._choose_branch_terms(priorities, state.column_terms, assignment.is_free),
            state=state,
        )

    def _sum_drop_costs(self, costs: np.ndarray, column_terms: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Return in column j the smallest total of `costs` for dropping all but j of the free terms."""
        column_count = costs.shape[1]
        if self._has_unit_widths:
            return sum_smallest(costs, None, column_count)[:, ::-1]
        drop_counts = np.maximum(is_free.sum(1)[:, None] - np.arange(column_count + 1), 0)
        term_costs = sum_by_term(costs, column_terms, len(self._widths))
        return np.take_along_axis(sum_smallest(term_costs, is_free, column_count), drop_counts, 1)

    def _choose_branch_terms(
        self, priorities: Float[np.ndarray, "nodes free"], column_terms: np.ndarray, is_free: np.ndarray
    ) -> Int[np.ndarray, " nodes"]:
        """Return each node's free term with the largest sum of its columns' `priorities`."""
        if self._has_unit_widths:
            return column_terms[np.arange(len(column_terms)), priorities.argmax(1)]
        return np.where(is_free, sum_by_term(priorities, column_terms, len(self._widths)), -1).argmax(1)


def _inherit_bounds(parents: Nodes, parent_indices: np.ndarray, children: Assignment, max_added: int) -> np.ndarray:
    """Return the lower bounds of `parents` for the models of `children` that add up to `max_added` free terms."""
    newly_included_count = children.is_included.sum(1) - parents.included_count[parent_indices]
    offsets = parent_indices * parents.lower_bounds.shape[1] + newly_included_count
    return parents.lower_bounds.take(offsets[:, None] + np.arange(max_added + 1), mode="clip")
