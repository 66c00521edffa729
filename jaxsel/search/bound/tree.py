"""Traverse the search tree in batches of nodes of one level: breadth first, and depth first when a level is full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.search.bound.fit_bounds import FitBounds, LoglikUpperBound
from jaxsel.search.bound.nodes import Nodes, branch_nodes, concatenate_rows, create_root, select_rows
from jaxsel.search.bound.scorer import Scorer
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.fitter import Fitter
from jaxsel.search.local.top_models import TopModels

_TASKS_PER_STEP = 4  # that expand one level in parallel
_MAX_TASK_ENTRIES = 2**18  # matrix entries
_MAX_FRONTIER_ENTRIES = 2**26  # of one kind of matrix, summed over one step at every level
_MIN_FITS_PER_TASK = 64


class _Level(NamedTuple):
    """Nodes of one level have arrays of the same shapes. A child's level compares less than its parent's."""

    needs_fits: bool  # whether `FitBounds` bounds its nodes, rather than `GramBounds`
    free_count: int  # of terms if `needs_fits`, and otherwise of columns


class Tree:
    """The unexpanded nodes of the models that satisfy `constraints`. Leaves are added to `top_models`."""

    def __init__(self, fitter: Fitter, constraints: Constraints, top_models: TopModels) -> None:
        self.node_count = 1  # that have been bounded
        self.frontier: dict[_Level, list[Nodes]] = defaultdict(list)
        self._fitter = fitter
        self._constraints = constraints
        self._top_models = top_models
        self._scorer = Scorer(fitter, constraints, top_models)
        self._fit_bounds = FitBounds(fitter, self._scorer)
        root = create_root(constraints)
        self._depth = int(root.is_free[0] @ np.maximum(self._fit_bounds.min_widths, 1)) + 1
        self._add_nodes(map(self._scorer.prune_nodes, self._fit_bounds.bound_root(root)))

    def should_stop(self, context: SearchContext) -> bool:
        """Return whether `context` has timed out. The search continues regardless until it has one model."""
        return context.is_timed_out and len(self._top_models.scores) > 0

    def expand_levels(self, context: SearchContext) -> None:
        """Expand some nodes of each level down to the leaves, from the deepest full level or else from the top."""
        full_levels = [
            level
            for level, batches in self.frontier.items()
            if _count_nodes(batches) >= _TASKS_PER_STEP * self._get_task_size(level)
        ]
        level: _Level | None = min(full_levels) if full_levels else max(self.frontier)
        while level is not None and not self.should_stop(context):
            for child_count, children in context.map(self._expand_nodes, self._pop_tasks(level)):
                self.node_count += child_count
                self._add_nodes(children)
            waiting_count = sum(map(_count_nodes, self.frontier.values()))
            context.update_progress(f"{self.node_count:,} nodes bounded, {waiting_count:,} waiting")
            level = max((other for other in self.frontier if other < level), default=None)

    def compute_lower_bounds(self) -> Float[np.ndarray, " sizes"]:
        """Return for each model size the lowest bound in the frontier, or infinity if none is below the cutoff."""
        lower_bounds = np.full(len(self._top_models.cutoffs), np.inf)
        for batches in self.frontier.values():
            for nodes in batches:
                rows, added_count = np.nonzero(self._scorer.can_improve(nodes.lower_bounds, nodes.included_count))
                sizes = nodes.included_count[rows] + added_count
                np.minimum.at(lower_bounds, sizes, nodes.lower_bounds[rows, added_count])
        return lower_bounds

    def _get_task_size(self, level: _Level) -> int:
        """Return the most nodes of `level` that one task expands."""
        if level.needs_fits:
            return self._fitter.batch_size  # only the child that excludes the branch term needs a fit
        entries_per_task = min(_MAX_TASK_ENTRIES, _MAX_FRONTIER_ENTRIES // (_TASKS_PER_STEP * self._depth))
        return max(entries_per_task // (level.free_count**2 + self._depth), 1)

    def _pop_tasks(self, level: _Level) -> list[list[Nodes]]:
        """Remove the newest nodes of `level` from the frontier, and return them as the inputs of one step's tasks."""
        batches = self.frontier[level]
        task_size = self._get_task_size(level)
        if level.needs_fits:  # fits are expensive enough to split even a small level between threads
            task_size = min(task_size, max(-(-_count_nodes(batches) // 2), _MIN_FITS_PER_TASK))
        tasks: list[list[Nodes]] = []
        while batches and len(tasks) < _TASKS_PER_STEP:
            tasks.append(_pop_nodes(batches, task_size))
        if not batches:
            del self.frontier[level]
        return tasks

    def _expand_nodes(self, batches: list[Nodes]) -> tuple[int, list[Nodes]]:
        """Return the number of children of `batches`, and those children that survive pruning."""
        parents = self._scorer.prune_nodes(concatenate_rows(batches))  # the cutoffs may have fallen since insertion
        parent_indices, children = branch_nodes(self._constraints, parents)
        bounds = self._fit_bounds if _get_level(parents).needs_fits else self._fit_bounds.gram_bounds
        assert bounds is not None
        bounded = bounds.bound_children(parents, parent_indices, children)
        return len(parent_indices), [self._scorer.prune_nodes(nodes) for nodes in bounded]

    def _add_nodes(self, batches: Iterable[Nodes]) -> None:
        for nodes in batches:
            level = _get_level(nodes)
            if not level.free_count:
                self._top_models.add(nodes.assignment.is_included, nodes.lower_bounds[:, 0])
            elif nodes.node_count:
                self.frontier[level].append(nodes)


def _get_level(nodes: Nodes) -> _Level:
    return _Level(needs_fits=isinstance(nodes.state, LoglikUpperBound), free_count=nodes.lower_bounds.shape[1] - 1)


def _count_nodes(batches: list[Nodes]) -> int:
    return sum(nodes.node_count for nodes in batches)


def _pop_nodes(batches: list[Nodes], max_count: int) -> list[Nodes]:
    """Remove and return up to `max_count` nodes from the end of `batches`, splitting a batch if necessary."""
    popped = []
    capacity = max_count
    while batches and capacity:
        nodes = batches.pop()
        if nodes.node_count > capacity:
            batches.append(select_rows(nodes, slice(capacity, None)))
            nodes = select_rows(nodes, slice(capacity))
        popped.append(nodes)
        capacity -= nodes.node_count
    return popped
