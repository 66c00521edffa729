"""Select among linear models in a whole batch of replicates at once, from the replicates' Gram matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.analysis.resampling.choices import BatchChoice, create_batch_choice
from jaxsel.design.coding import to_indices, to_mask
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.batches import ReplicateBatch, has_shared_columns
from jaxsel.fitting.replicates.grams import (
    ReplicateGrams,
    fit_replicate_models,
    is_well_conditioned,
    rescale_coefficients,
)
from jaxsel.fitting.replicates.subset_trees import MAX_TREE_DEPTH, SubsetTree, TreeSummaries
from jaxsel.search.candidates.sets import AdmissibleModels, ListedModels, SubsetBlocks
from jaxsel.search.criteria import InformationCriterion
from jaxsel.search.exhaustive.plan import Plan
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.exhaustive.shape_groups import ShapeGroup, group_by_shape
from jaxsel.solvers.fits import ParameterEstimates

_MAX_MODEL_COUNT = 2**18  # beyond it, one replicate is a full batch by itself
_INITIAL_BEST_SCORE = 1e300  # finite, so that the difference of two best scores is never NaN


class BatchedAverages(NamedTuple):
    """Each replicate's summed weight of each term, and its averaged coefficients with their covariance."""

    importance: Float[np.ndarray, "replicates terms"]
    estimates: ParameterEstimates


class BatchedSelection(NamedTuple):
    """The `terms` of each replicate's best model and, if they were requested, its `averages` over all models."""

    terms: Bool[np.ndarray, "replicates terms"]
    averages: BatchedAverages | None


class _TreeGroup(NamedTuple):
    """The `group` of those `blocks` that have the shape of `tree`."""

    blocks: SubsetBlocks
    group: ShapeGroup
    tree: SubsetTree


class _SelectionAccumulator:
    """Merges trees into each replicate's best model and, with `average`, sums in which that model has weight 1."""

    def __init__(self, problem: Problem, grams: ReplicateGrams, average: bool) -> None:
        self._problem = problem
        self._grams = grams
        self._average = average
        replicate_count = len(grams.row_count)
        moment_size = len(grams.gram) if average else 0
        self._best_score = np.full(replicate_count, _INITIAL_BEST_SCORE)
        self._best_terms = np.zeros((replicate_count, problem.term_count), bool)
        self._moments = np.zeros((replicate_count, moment_size, moment_size))
        self._term_weights = np.zeros((replicate_count, problem.term_count + 1))  # the last receives the padding

    def add(self, blocks: SubsetBlocks, group: ShapeGroup, summaries: TreeSummaries) -> None:
        """Merge the `summaries` of the `group` of `blocks`."""
        previous_best_score = self._best_score
        group_best_score = summaries.best_score.min(0)
        self._best_score = np.minimum(group_best_score, previous_best_score)
        is_improved = group_best_score < previous_best_score
        best_blocks = summaries.best_score.argmin(0)[is_improved]
        best_models = blocks.get_models(group.rows[best_blocks], summaries.best_subset[best_blocks, is_improved])
        self._best_terms[is_improved] = to_mask(best_models, self._problem.term_count)
        if self._average:
            rescaling = np.exp((self._best_score - previous_best_score) / 2)
            self._moments *= rescaling[:, None, None]
            self._term_weights *= rescaling[:, None]
            self._add_sums(blocks, group, summaries)

    def _add_sums(self, blocks: SubsetBlocks, group: ShapeGroup, summaries: TreeSummaries) -> None:
        assert summaries.moments is not None and summaries.term_weights is not None
        best_model_weights = np.exp((self._best_score - summaries.best_score) / 2)
        for index, (block_index, columns) in enumerate(zip(group.rows, group.columns.T)):
            scale = best_model_weights[index][:, None]
            moments = summaries.moments[index] * scale[:, None]
            self._moments[:, columns[:, None], columns] += moments
            self._term_weights[:, blocks.base[block_index]] += moments[:, -1, -1:]  # the block's total weight
            self._term_weights[:, blocks.free[block_index]] += summaries.term_weights[index] * scale

    def compute_selection(self) -> BatchedSelection:
        """Return the result of all the trees that were added."""
        return BatchedSelection(terms=self._best_terms, averages=self._compute_averages() if self._average else None)

    def _compute_averages(self) -> BatchedAverages:
        total_weight = self._moments[:, -1, -1]
        coef = -self._moments[:, -1, :-1] / total_weight[:, None]
        second_moments = self._moments[:, :-1, :-1] / total_weight[:, None, None]
        replicate_count, column_count = coef.shape
        estimates = ParameterEstimates(
            columns=np.tile(np.arange(column_count), (replicate_count, 1)),
            coef=rescale_coefficients(self._problem, self._grams, coef),
            cov=second_moments - coef[:, None] * coef[:, :, None],
            covariance_scale=self._grams.response_scale**2,
            dispersion=np.full(replicate_count, np.nan),
        )
        return BatchedAverages(importance=self._term_weights[:, :-1] / total_weight[:, None], estimates=estimates)


class BatchedLinearSearch:
    """Runs the exhaustive `search`, which has this `plan`, on the Gram matrices of many replicates together.

    Attributes:
        problem: The original problem.
        seconds_per_replicate: The approximate time for one replicate's trees, on one core.
    """

    def __init__(self, search: Search, plan: Plan) -> None:
        assert isinstance(search.criterion, InformationCriterion)
        self.problem = search.problem
        self._criterion = search.criterion
        self._tree_groups = list(_iterate_tree_groups(search, plan))
        self.seconds_per_replicate = sum(
            len(group.rows) * tree.estimate_seconds() for _, group, tree in self._tree_groups
        )

    @staticmethod
    def is_applicable(search: Search, plan: Plan) -> bool:
        """Return whether the scores of `search` follow from one Gram matrix, and `plan` is small enough to batch."""
        return (
            search.problem.gram_solver is not None
            and has_shared_columns(search.problem)
            and isinstance(search.criterion, InformationCriterion)
            and search.log_prior is None
            and plan.model_count <= _MAX_MODEL_COUNT
        )

    def choose_best(self, batch: ReplicateBatch, compiled: bool) -> BatchChoice | None:
        """Return the best model of each well-conditioned replicate of `batch`, or None if there is none."""
        grams = batch.compute_grams(self.problem)
        replicate_indices = np.flatnonzero(is_well_conditioned(self.problem, grams))
        if not len(replicate_indices):
            return None
        grams = grams.select(replicate_indices)
        term_indices = to_indices(self.run(grams, compiled, average=False).terms)
        fits = fit_replicate_models(self.problem, grams, term_indices)
        return create_batch_choice(self.problem, replicate_indices, term_indices, fits)

    def run(self, grams: ReplicateGrams, compiled: bool, average: bool) -> BatchedSelection:
        """Return the best model for each of `grams`, which must be well conditioned, and with `average` the average."""
        ranks = np.arange(len(grams.gram))
        df = ranks + 1  # with the residual variance
        has_residuals = ranks < grams.row_count[:, None]
        rank_penalty = np.where(has_residuals, self._criterion.compute_replicate_penalty(df, grams.row_count), np.inf)

        accumulator = _SelectionAccumulator(self.problem, grams, average)
        for blocks, group, tree in self._tree_groups:
            blocks_per_step = max(tree.count_trees_per_step(compiled) // len(grams.row_count), 1)
            for start in range(0, len(group.rows), blocks_per_step):
                subgroup = group.select(slice(start, start + blocks_per_step))
                summaries = tree.summarize(grams, subgroup.columns, rank_penalty, compiled, average)
                accumulator.add(blocks, subgroup, summaries)
        return accumulator.compute_selection()


def _iterate_tree_groups(search: Search, plan: Plan) -> Iterator[_TreeGroup]:
    """Yield all models of `search`, in groups of blocks that are shallow enough for a batch of replicates."""
    shape = plan.layout.shape._replace(depths=range(1, MAX_TREE_DEPTH + 1))
    candidates = search.source if isinstance(search.source, ListedModels) else AdmissibleModels(search.source, shape)
    for depth, block_count in candidates.counts.items():
        blocks = candidates.get_blocks(depth, np.arange(block_count, dtype=int))
        for group in group_by_shape(search.problem, blocks):
            tree = SubsetTree(base_column_count=group.base.shape[1], widths=group.widths)
            yield _TreeGroup(blocks=blocks, group=group, tree=tree)
