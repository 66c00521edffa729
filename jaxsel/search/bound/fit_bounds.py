"""Bounds for any model class: no model of a node has a higher likelihood than its largest, which is fitted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import to_indices
from jaxsel.fitting.problem import Problem
from jaxsel.search.bound.gram_bounds import GramBounds
from jaxsel.search.bound.nodes import Assignment, Nodes, count_min_columns, select_rows, sum_by_term
from jaxsel.search.bound.scorer import Scorer
from jaxsel.search.local.fitter import Fitter
from jaxsel.solvers.fits import ColumnIndices, FitBatch, FitStatistics, Status, group_by_size

UNBOUNDED_LOGLIK = 1e100  # the upper bound of a node none of whose ancestors has a likelihood
_MAX_GRAM_COLUMNS = 256  # free columns; `GramBounds` holds two matrices of this order for each node
_DIVERGENT_WALD = 1e3  # stands for the Wald statistic of a coefficient that diverges under separation

# Thresholds on the diagonal of a fit's null-space projector.
_DIVERGENCE_TOLERANCE = 1e-8
_ALIAS_TOLERANCE = 1e-16


class LoglikUpperBound(NamedTuple):
    """The fit of each node's largest model. If that has no likelihood, the nearest ancestor's likelihood is kept."""

    loglik: Float[np.ndarray, " nodes"]
    deviance: Float[np.ndarray, " nodes"]
    rank: Int[np.ndarray, " nodes"]
    aliased_count: Int[np.ndarray, " nodes"]  # no model of the node has more aliased columns
    auxiliary_df: Int[np.ndarray, " nodes"]  # the parameters other than coefficients
    status: Int[np.ndarray, " nodes"]
    wald: Float[np.ndarray, "nodes terms"]  # approximates the rise in -2 loglik from dropping each term
    branch_first: Bool[np.ndarray, "nodes terms"]  # the terms that prevent tighter bounds while they are free


class FitBounds:
    """Bounds nodes whose `state` is a `LoglikUpperBound`. It passes well-conditioned linear ones to `gram_bounds`."""

    def __init__(self, fitter: Fitter, scorer: Scorer) -> None:
        problem = fitter.problem
        self.gram_bounds = None if problem.gram_solver is None else GramBounds(problem.gram_solver, scorer)
        self.min_widths = _compute_min_widths(problem)
        self._fitter = fitter
        self._scorer = scorer
        self._problem = problem
        self._coding = problem.design.coding
        self._term_of_column = np.append(self._coding.term_of_column, -1)  # also maps an empty slot to -1
        self._intercept_count = int((problem.scaling.is_usable & (self._coding.term_of_column < 0)).sum())

    def bound_root(self, root: Assignment) -> Iterator[Nodes]:
        """Yield the node for `root`, after fitting its largest model."""
        term_count = self._problem.term_count
        unbounded = LoglikUpperBound(
            loglik=np.full(1, UNBOUNDED_LOGLIK),
            deviance=np.zeros(1),
            rank=np.zeros(1, int),
            aliased_count=np.full(1, len(self._coding.names)),
            auxiliary_df=np.zeros(1, int),
            status=np.zeros(1, int),
            wald=np.zeros((1, term_count)),
            branch_first=np.zeros((1, term_count), bool),
        )
        return self._bound_nodes(root, unbounded, np.arange(1))

    def bound_children(self, parents: Nodes, parent_indices: np.ndarray, children: Assignment) -> Iterator[Nodes]:
        """Yield the nodes for `children`. Those whose largest model is their parent's reuse its fit."""
        parent_assignment = select_rows(parents.assignment, parent_indices)
        bounds = select_rows(parents.state, parent_indices)
        has_new_largest = (parent_assignment.largest_models != children.largest_models).any(1)
        had_priority_term = (bounds.branch_first & parent_assignment.is_free).any(1)
        return self._bound_nodes(children, bounds, np.flatnonzero(has_new_largest | had_priority_term))

    def _bound_nodes(self, assignment: Assignment, bounds: LoglikUpperBound, stale_rows: np.ndarray) -> Iterator[Nodes]:
        """Refit the `stale_rows` of `bounds` in place, and yield the nodes for `assignment` in batches of one level."""
        is_remaining = np.ones(len(assignment.is_free), bool)
        batches = self._fitter.fit(self._get_columns(select_rows(assignment, stale_rows))) if len(stale_rows) else []
        for fits in batches:
            rows = stale_rows[fits.model_indices]
            self._store_fits(fits, bounds, rows)
            if self.gram_bounds is not None:
                fitted = select_rows(assignment, rows)
                can_convert = ~(bounds.branch_first[rows] & fitted.is_free).any(1) & fitted.is_free.any(1)
                can_convert &= fitted.is_free @ self.min_widths <= _MAX_GRAM_COLUMNS
                is_remaining[rows[can_convert]] = False
                yield from self._convert_to_gram_nodes(fits, fitted, np.flatnonzero(can_convert))

        free_counts = assignment.is_free.sum(1)
        for free_count in np.unique(free_counts[is_remaining]).tolist():
            is_selected = is_remaining & (free_counts == free_count)
            yield self._create_nodes(select_rows(assignment, is_selected), select_rows(bounds, is_selected), free_count)

    def _get_columns(self, assignment: Assignment) -> ColumnIndices:
        """Return the columns of the largest models, with every coding of their terms while a coding is undecided."""
        largest = assignment.largest_models
        columns = self._problem.get_columns(to_indices(largest))
        is_undecided = (assignment.is_free & self._coding.has_variable_coding).any(1)
        if not is_undecided.any():
            return columns
        has_column = np.zeros((len(columns), len(self._coding.names) + 1), bool)
        np.put_along_axis(has_column, columns, True, 1)
        all_codings = np.column_stack([largest, np.ones(len(largest), bool)])[:, self._coding.term_of_column]
        all_codings &= is_undecided[:, None] & self._problem.scaling.is_usable
        columns = to_indices(has_column[:, :-1] | all_codings)
        return columns[:, : (columns >= 0).sum(1).max()]

    @np.errstate(all="ignore")
    def _store_fits(self, fits: FitBatch, bounds: LoglikUpperBound, rows: np.ndarray) -> None:
        """Write `fits` into the given `rows` of `bounds`."""
        estimates = fits.estimates
        has_loglik = (fits.status < Status.TOO_FEW_ROWS) & np.isfinite(fits.loglik)
        bounds.loglik[rows[has_loglik]] = fits.loglik[has_loglik]
        bounds.deviance[rows[has_loglik]] = fits.deviance[has_loglik]
        bounds.rank[rows] = fits.rank
        bounds.aliased_count[rows] = (estimates.columns >= 0).sum(1) - fits.rank
        bounds.auxiliary_df[rows] = fits.df - fits.rank
        bounds.status[rows] = fits.status

        variance = estimates.compute_unscaled_covariance().diagonal(axis1=1, axis2=2)
        if estimates.null_projector is None:
            null_fraction = np.zeros_like(variance)
        else:
            null_fraction = estimates.null_projector.diagonal(axis1=1, axis2=2)
        wald = np.nan_to_num(estimates.coef**2 / variance / estimates.covariance_scale[:, None], posinf=0).clip(0)
        is_divergent = (fits.status == Status.SEPARATION)[:, None] & (null_fraction > _DIVERGENCE_TOLERANCE)
        wald = np.where(is_divergent, _DIVERGENT_WALD * null_fraction, wald)
        bounds.wald[rows[has_loglik]] = self._sum_by_term(wald, estimates.columns)[has_loglik]

        bounds.branch_first[rows] = self._coding.has_variable_coding
        if self.gram_bounds is not None:
            bounds.branch_first[rows] |= self._find_ill_conditioned_terms(fits, variance, null_fraction)

    def _find_ill_conditioned_terms(
        self, fits: FitBatch, variance: np.ndarray, null_fraction: np.ndarray
    ) -> Bool[np.ndarray, "nodes terms"]:
        """Return the terms of `fits` that `GramBounds` cannot drop accurately.

        An update loses as many digits as a variance shrinks, or as the rss is small beside a coefficient.
        """
        assert self.gram_bounds is not None
        solver = self.gram_bounds.solver
        coef = fits.estimates.coef / solver.reduced.response_scale
        amplification = variance + coef**2 / solver.compute_rss(fits.deviance)[:, None]
        is_inaccurate = (null_fraction > _ALIAS_TOLERANCE) | ~(amplification < solver.condition_limit)
        is_inaccurate |= (fits.status >= Status.PERFECT_FIT)[:, None]
        return (self._sum_by_term(is_inaccurate, fits.estimates.columns) > 0) | (self.min_widths == 0)

    def _sum_by_term(self, values: np.ndarray, columns: ColumnIndices) -> np.ndarray:
        return sum_by_term(values, self._term_of_column[columns], self._problem.term_count)

    def _convert_to_gram_nodes(self, fits: FitBatch, assignment: Assignment, rows: np.ndarray) -> Iterator[Nodes]:
        """Yield the given `rows` of `assignment` as nodes of `gram_bounds`, grouped by their number of free columns."""
        assert self.gram_bounds is not None
        estimates = fits.estimates.select(rows)
        covariance = estimates.compute_unscaled_covariance()
        terms = self._term_of_column[estimates.columns]
        is_free_column = np.take_along_axis(assignment.is_free[rows], terms, 1) & (terms >= 0)
        for group, slots in group_by_size(to_indices(is_free_column)):
            state = self.gram_bounds.solver.create_subset_bounds(
                column_terms=terms[group[:, None], slots],
                covariance=covariance[group[:, None, None], slots[:, :, None], slots[:, None]],
                coef=estimates.coef[group[:, None], slots],
                deviance=fits.deviance[rows[group]],
                rank=fits.rank[rows[group]],
            )
            yield self.gram_bounds.bound_nodes(select_rows(assignment, rows[group]), state, -np.inf)

    def _create_nodes(self, assignment: Assignment, bounds: LoglikUpperBound, free_count: int) -> Nodes:
        """Return the nodes for `assignment` and `bounds`, all of which have `free_count` free terms."""
        included_count = assignment.is_included.sum(1)
        if free_count:
            included_rank = self._intercept_count + assignment.is_included @ self.min_widths - bounds.aliased_count
            added_rank = count_min_columns(self.min_widths, assignment.is_free, free_count)
            min_rank = np.maximum(included_rank[:, None] + added_rank, 0)
        else:
            min_rank = bounds.rank[:, None]
        best_fits = FitStatistics(
            loglik=bounds.loglik[:, None],
            df=min_rank + bounds.auxiliary_df[:, None],
            rank=min_rank,
            status=bounds.status[:, None],
            deviance=bounds.deviance[:, None],
            dispersion=bounds.deviance[:, None],  # a placeholder of the right shape
        )
        free_counts = np.full(len(included_count), free_count)
        lower_bounds = self._scorer.compute_lower_bounds(best_fits, included_count, free_counts)

        if free_count:
            has_priority = assignment.is_free & bounds.branch_first
            is_eligible = np.where(has_priority.any(1, keepdims=True), has_priority, assignment.is_free)
            branch_term = np.where(is_eligible, bounds.wald, -1).argmax(1)
        else:
            lower_bounds[bounds.status >= Status.TOO_FEW_ROWS] = np.inf
            branch_term = np.full(len(included_count), -1)
        return Nodes(
            assignment=assignment,
            included_count=included_count,
            lower_bounds=lower_bounds,
            branch_term=branch_term,
            state=bounds,
        )


def _compute_min_widths(problem: Problem) -> Int[np.ndarray, " terms"]:
    """Return the number of usable columns in the narrowest coding of each term of `problem`."""
    coding = problem.design.coding
    usable_before = np.concatenate([[0], np.cumsum(problem.scaling.is_usable)])
    block_widths = usable_before[coding.starts + coding.widths] - usable_before[coding.starts]
    block_terms = np.array([block.term for block in coding.blocks], int)
    widths = problem.term_widths.copy()
    np.minimum.at(widths, block_terms[block_terms >= 0], block_widths[block_terms >= 0])
    return widths
