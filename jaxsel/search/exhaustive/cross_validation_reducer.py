"""Cross-validate blocks of linear models from the folds' Gram matrices, in constant time per model and fold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.problem import Problem
from jaxsel.search.accumulator import EACH_SIZE, Ranking, select_best_indices
from jaxsel.search.candidates.sets import SubsetBlocks, unpack_subsets
from jaxsel.search.criteria import Criterion
from jaxsel.search.cross_validation.coverage import list_term_columns
from jaxsel.search.cross_validation.validation import CrossValidator, CVCriterion
from jaxsel.search.exhaustive.job import ModelSummary, PruningThresholds, Reduction, SearchSettings, count_statuses
from jaxsel.search.exhaustive.shape_groups import ShapeGroup, group_by_shape
from jaxsel.solvers.fits import Status
from jaxsel.solvers.subset_reduction import MAX_BLOCK_DEPTH, CrossValidatingSubsetSolver, FoldGrams

_MAX_GRAM_ENTRIES = 2**22  # in the Gram matrices of all folds
_MAX_FOLD_COUNT = 2000
_MIN_PIVOT = 1e-10  # of a standardised column; below it, the training rows do not determine the coefficient


def supports_cross_validation_tree(criterion: Criterion) -> bool:
    """Return whether `CrossValidationReducer` can compute `criterion`."""
    if not isinstance(criterion, CVCriterion):
        return False
    validator = criterion.validator
    column_count = len(validator.problem.scaling.scale)
    gram_entry_count = validator.fold_count * len(validator.labels) * column_count**2
    return (
        isinstance(validator.problem.subset_solver, CrossValidatingSubsetSolver)
        and validator.scheme.loss in ("squared", "deviance")
        and gram_entry_count <= _MAX_GRAM_ENTRIES
        and validator.fold_count <= _MAX_FOLD_COUNT
    )


@dataclass(frozen=True)
class CrossValidationReducer:
    """A `BlockReducer` whose remainder is the blocks that are ill-conditioned in some training set."""

    settings: SearchSettings

    @cached_property
    def _solver(self) -> CrossValidatingSubsetSolver:
        solver = self.settings.problem.subset_solver
        assert isinstance(solver, CrossValidatingSubsetSolver)
        return solver

    @cached_property
    def _fold_grams(self) -> FoldGrams:
        assert isinstance(self.settings.criterion, CVCriterion)
        return _compute_fold_grams(self.settings.criterion.validator)

    def get_supported_depths(self) -> range:
        return range(self._solver.min_depth, MAX_BLOCK_DEPTH + 1)

    def reduce(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[Reduction]:
        for group in group_by_shape(self.settings.problem, blocks):
            for index, columns in zip(group.rows, group.columns.T):
                block = blocks.select(slice(index, index + 1))
                sums = self._solver.cross_validate_subsets(
                    self._fold_grams.select_columns(columns), group.widths, self.settings.compiled
                )
                if sums is None:
                    yield Reduction(remainder=block)
                else:
                    yield Reduction(summary=self._summarize(block, group, sums, thresholds))

    def _summarize(
        self,
        block: SubsetBlocks,
        group: ShapeGroup,
        sums: Float[np.ndarray, "subsets 2"],
        thresholds: PruningThresholds,
    ) -> ModelSummary:
        """Summarise `block` from `sums`, which holds each model's CV score and its standardised RSS on all rows."""
        problem = self.settings.problem
        score, rss = sums.T
        subsets = np.flatnonzero(score <= thresholds.cutoff)
        keep = np.bitwise_count(subsets).astype(int) if self.settings.keep == EACH_SIZE else self.settings.keep
        subsets = subsets[select_best_indices(score[subsets], keep)]

        assert problem.gram_solver is not None
        rank = group.base.shape[1] + unpack_subsets(subsets, block.depth) @ np.array(group.widths)
        statistics = problem.gram_solver.compute_statistics(rss[subsets], rank)
        block_status = problem.mark_aliased(block.base, np.full(1, Status.OK))
        ranking = Ranking(
            term_indices=block.get_models(np.zeros_like(subsets), subsets),
            score=score[subsets],
            loglik=statistics.loglik,
            df=statistics.df,
            status=np.repeat(block_status, len(subsets)),
        )
        return ModelSummary(ranking=ranking, components=None, status_counts=count_statuses(block_status) * len(sums))


def _compute_fold_grams(validator: CrossValidator) -> FoldGrams:
    """Return the Gram matrices of the folds of `validator`, followed by one that trains and tests on all rows.

    The first weighted sum is the CV score, and the second is the standardised RSS of the fit to all rows.
    """
    problem = validator.problem
    solver = problem.gram_solver
    assert solver is not None
    scaling = solver.scaling
    response_scale = solver.reduced.response_scale
    weights = problem.outcome.weights
    x = scaling.standardize(problem.design.x) * scaling.is_usable
    y = (problem.outcome.y - problem.design.offset - scaling.response_shift) / response_scale
    weighted_rows = np.c_[x, y] * np.sqrt(weights / weights.sum())[:, None]
    repeat_count = len(validator.labels)

    training_grams = []
    test_grams = []
    sum_weights = []
    for repeat, fold, scored_indices in validator.folds:
        held_out_rows = weighted_rows[validator.labels[repeat] == fold]
        scored_rows = weighted_rows[scored_indices]
        training_gram = solver.gram - held_out_rows.T @ held_out_rows
        if len(held_out_rows) > len(scored_rows):
            _constrain_unidentified_columns(problem, training_gram)
        training_grams.append(training_gram)
        test_grams.append(scored_rows.T @ scored_rows)
        scored_weight = validator.is_scored[repeat] @ weights
        sum_weights.append([response_scale**2 * weights.sum() / scored_weight / repeat_count, 0])
    return FoldGrams(
        training=np.dstack([*training_grams, solver.gram]),
        test=np.dstack([*test_grams, solver.gram]),
        sum_weights=np.array([*sum_weights, [0, 1]]).T,
    )


def _constrain_unidentified_columns(problem: Problem, gram: np.ndarray) -> None:
    """Add a unit ridge to `gram`, in place, for each column that a missing factor level leaves unidentified.

    That holds its coefficient at 0. No scored row's prediction depends on it.
    """
    for columns in list_term_columns(problem, np.arange(problem.term_count)):
        term_gram = gram[np.ix_(columns, columns)]
        for index, column in enumerate(columns):
            if term_gram[index, index] < _MIN_PIVOT:
                term_gram[index, index] = 1
                gram[column, column] += 1
            term_gram -= np.outer(term_gram[index], term_gram[index] / term_gram[index, index])
