"""Reduce blocks with the problem's subset solver: the tree of linear models, or the grid of linear mixed models."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxsel.search.accumulator import EACH_SIZE, Ranking, select_best_indices
from jaxsel.search.candidates.sets import SubsetBlocks
from jaxsel.search.criteria import InformationCriterion
from jaxsel.search.exhaustive.job import (
    MixtureComponents,
    ModelSummary,
    PruningThresholds,
    Reduction,
    SearchSettings,
    compute_scores,
)
from jaxsel.search.exhaustive.shape_groups import ShapeGroup, group_by_shape
from jaxsel.solvers.fits import Status
from jaxsel.solvers.subset_reduction import MAX_BLOCK_DEPTH, Scoring, SubsetModels, SubsetSolver, SubsetSummary

_NEGLIGIBLE_SCORE_DIFFERENCE = 120.0  # from the best score; the weight is then below 1e-26
_KEEP_ALL = 2**MAX_BLOCK_DEPTH


@dataclass(frozen=True)
class SubsetReducer:
    """A `BlockReducer` that passes each group of equally shaped blocks to `solver`."""

    settings: SearchSettings
    solver: SubsetSolver

    def get_supported_depths(self) -> range:
        return range(self.solver.min_depth, MAX_BLOCK_DEPTH + 1)

    def reduce(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[Reduction]:
        settings = self.settings
        is_reduced = np.zeros(blocks.block_count, bool)
        for group in group_by_shape(settings.problem, blocks, by_term_count=settings.log_prior is not None):
            group_blocks = blocks.select(group.rows)
            scoring = self._create_scoring(group_blocks, group, thresholds)
            is_accurate, subsets = self.solver.reduce_subsets(
                group.base, group.free, group.widths, scoring, settings.compiled
            )
            is_reduced[group.rows] = is_accurate
            if subsets is not None:
                summary = self._summarize(group_blocks.select(is_accurate), group, scoring, subsets, thresholds)
                yield Reduction(summary=summary)
        if not is_reduced.all():
            yield Reduction(remainder=blocks.select(~is_reduced))

    @property
    def _can_solver_select(self) -> bool:
        """Whether the models to keep are those with the solver's lowest scores. Otherwise it must return them all."""
        return isinstance(self.settings.criterion, InformationCriterion) and self.settings.keep != EACH_SIZE

    def _create_scoring(self, blocks: SubsetBlocks, group: ShapeGroup, thresholds: PruningThresholds) -> Scoring:
        settings = self.settings
        row_count = settings.problem.row_count
        criterion = settings.criterion
        if not isinstance(criterion, InformationCriterion):
            criterion = InformationCriterion("AIC", row_count)  # `_select_models` replaces these scores

        ranks = np.arange(group.base.shape[1] + group.free.shape[1] + 1)
        penalty = np.where(ranks < row_count, criterion.compute_penalty(ranks + self.solver.auxiliary_df), np.inf)
        base_term_count = (blocks.base[0] >= 0).sum()
        negligible_score = (
            np.inf if settings.averaging.is_exact else thresholds.best_score + _NEGLIGIBLE_SCORE_DIFFERENCE
        )
        return Scoring(
            rank_penalty=penalty,
            prior_penalty=settings.prior_penalty[base_term_count:],
            variance_inflation=settings.averaging.compute_variance_inflation(row_count - ranks),
            keep=settings.keep if self._can_solver_select else _KEEP_ALL,
            cutoff=thresholds.cutoff if self._can_solver_select else np.inf,
            negligible_score=negligible_score,
        )

    def _summarize(
        self,
        blocks: SubsetBlocks,
        group: ShapeGroup,
        scoring: Scoring,
        subsets: SubsetSummary,
        thresholds: PruningThresholds,
    ) -> ModelSummary:
        """Convert `subsets`, the solver's result for `blocks`, from columns to terms."""
        problem = self.settings.problem
        block_status = problem.mark_aliased(blocks.base, np.where(subsets.is_aliased, Status.ALIASED, Status.OK))
        regular_counts = (1 << blocks.depth) - subsets.singular_counts
        status_counts = np.bincount(block_status, regular_counts, len(Status)).astype(int)
        status_counts[Status.SINGULAR] = subsets.singular_counts.sum()

        models = subsets.best_models
        loglik = scoring.compute_loglik(models)
        if not self._can_solver_select:
            models, loglik = self._select_models(blocks, models, loglik, thresholds)
        ranking = Ranking(
            term_indices=blocks.get_models(models.block_index, models.subset_index),
            score=models.score,
            loglik=loglik,
            df=models.rank + self.solver.auxiliary_df,
            status=np.where(models.is_singular, Status.SINGULAR, block_status[models.block_index]),
        )
        components = self._create_components(blocks, group, subsets)
        return ModelSummary(ranking=ranking, components=components, status_counts=status_counts)

    def _create_components(
        self, blocks: SubsetBlocks, group: ShapeGroup, subsets: SubsetSummary
    ) -> MixtureComponents | None:
        component_count = len(subsets.averaged_blocks)
        if not (self.settings.criterion.has_model_weights and component_count):
            return None
        base_terms = np.ones((component_count, blocks.base.shape[1]))
        base_columns = np.ones((component_count, group.base.shape[1]))
        return MixtureComponents(
            log_weight=subsets.log_weight,
            term_indices=blocks.select(subsets.averaged_blocks).largest_models,
            term_importance=np.c_[base_terms, subsets.importance],
            estimates=subsets.estimates,
            column_importance=np.c_[base_columns, np.repeat(subsets.importance, group.widths, axis=1)],
        )

    def _select_models(
        self, blocks: SubsetBlocks, models: SubsetModels, loglik: np.ndarray, thresholds: PruningThresholds
    ) -> tuple[SubsetModels, np.ndarray]:
        """Return the `models` to keep, with the scores of the search's criterion, and their `loglik`."""
        settings = self.settings
        if not settings.criterion.has_model_weights:
            solver = settings.problem.gram_solver
            assert solver is not None
            rss = np.exp((-2 * loglik - solver.constant) / solver.row_count)
            score, _ = compute_scores(settings.criterion, settings.problem, solver.compute_statistics(rss, models.rank))
            models = models._replace(score=score)

        indices = np.flatnonzero(models.score <= thresholds.cutoff)
        base_term_counts = (blocks.base >= 0).sum(1)[models.block_index[indices]]
        term_counts = base_term_counts + np.bitwise_count(models.subset_index[indices])
        keep = term_counts if settings.keep == EACH_SIZE else settings.keep
        indices = indices[select_best_indices(models.score[indices], keep)]
        return models.select(indices), loglik[indices]
