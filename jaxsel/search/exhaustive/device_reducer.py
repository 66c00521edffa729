"""Reduce blocks of GLMs and GLMMs on an accelerator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxsel.design.coding import to_mask
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.devices import is_accelerator
from jaxsel.search.accumulator import Ranking
from jaxsel.search.candidates.sets import SubsetBlocks, unpack_subsets
from jaxsel.search.criteria import Criterion, InformationCriterion
from jaxsel.search.exhaustive.job import (
    MixtureComponents,
    ModelSummary,
    PruningThresholds,
    Reduction,
    SearchSettings,
    count_statuses,
)
from jaxsel.solvers.device_reduction import DeviceKernel, DeviceScoring, DeviceSummary
from jaxsel.solvers.fits import ParameterEstimates, Status


def is_ranked_by_loss(problem: Problem, criterion: Criterion) -> bool:
    """Return whether a kernel can compute `criterion` for the models of `problem` from their loss and rank alone."""
    return problem.supports_device_reduction and isinstance(criterion, InformationCriterion)


@dataclass(frozen=True)
class DeviceReducer:
    """A `BlockReducer` that runs one kernel per block. Its remainder is the models that did not converge there."""

    settings: SearchSettings

    @cached_property
    def _kernel(self) -> DeviceKernel | None:
        return self.settings.problem.create_device_kernel()

    def get_supported_depths(self) -> range:
        # The plan may come from a checkpoint that was started on an accelerator.
        if not is_accelerator() or self._kernel is None:
            return range(0)
        return range(1, self._kernel.get_max_depth() + 1)

    def reduce(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[Reduction]:
        kernel = self._kernel
        assert kernel is not None
        for index in range(blocks.block_count):
            block = blocks.select(slice(index, index + 1))
            result = self._run_kernel(kernel, block)
            if result.score[0] < np.inf:
                yield Reduction(summary=self._summarize(kernel, block, result, thresholds))
            failed_subsets = np.flatnonzero(result.status == Status.FAILED)
            if len(failed_subsets):
                failed_models = block.get_models(np.zeros_like(failed_subsets), failed_subsets)
                yield Reduction(remainder=SubsetBlocks.from_models(failed_models))

    def _run_kernel(self, kernel: DeviceKernel, block: SubsetBlocks) -> DeviceSummary:
        problem = self.settings.problem
        criterion = self.settings.criterion
        assert isinstance(criterion, InformationCriterion)
        column_count = len(problem.scaling.is_usable)

        term_bits = 1 << np.arange(block.depth)
        single_term_models = block.get_models(np.zeros(block.depth, int), term_bits)
        is_base = to_mask(problem.get_columns(block.base), column_count)[0]
        is_term_column = to_mask(problem.get_columns(single_term_models), column_count) & ~is_base

        df = np.arange(column_count + 1) + kernel.other_df
        base_term_count = (block.base >= 0).sum()
        scoring = DeviceScoring(
            loss_multiplier=2.0 * criterion.slope,
            rank_penalty=criterion.compute_penalty(df) - 2 * criterion.slope * kernel.saturated,
            prior_penalty=self.settings.prior_penalty[base_term_count:][: block.depth + 1],
            dispersion=problem.dispersion or 1.0,
            keep=self.settings.keep,
        )
        return kernel.reduce_block(is_base, term_bits @ is_term_column, scoring)

    def _summarize(
        self, kernel: DeviceKernel, block: SubsetBlocks, result: DeviceSummary, thresholds: PruningThresholds
    ) -> ModelSummary:
        problem = self.settings.problem
        status = problem.mark_aliased(block.base, result.status)
        is_kept = (result.score < np.inf) & (result.score <= thresholds.cutoff)
        subsets = result.subset_index[is_kept]
        free_column_counts = unpack_subsets(subsets, block.depth) @ problem.term_widths[block.free[0]]
        ranking = Ranking(
            term_indices=block.get_models(np.zeros_like(subsets), subsets),
            score=result.score[is_kept],
            loglik=kernel.saturated - result.loss[is_kept],
            df=free_column_counts + (problem.get_columns(block.base) >= 0).sum() + kernel.other_df,
            status=status[subsets].astype(int),
        )
        return ModelSummary(
            ranking=ranking,
            components=self._create_component(kernel, block, result),
            status_counts=count_statuses(status[status != Status.FAILED]),
        )

    def _create_component(self, kernel: DeviceKernel, block: SubsetBlocks, result: DeviceSummary) -> MixtureComponents:
        """Return the average in `result` as a single mixture component."""
        problem = self.settings.problem
        column_count = len(result.coef)
        column_importance = to_mask(problem.get_columns(block.base), column_count).astype(float)
        for term, importance in zip(block.free[0], result.importance):
            term_columns = problem.design.coding.starts[term] + np.arange(problem.term_widths[term])
            column_importance[:, term_columns] = importance

        term_indices = block.largest_models
        is_present = to_mask(problem.get_columns(term_indices), column_count)
        estimates = ParameterEstimates(
            columns=np.where(is_present, np.arange(column_count), -1),
            coef=result.coef[None] / kernel.size,
            cov=result.cov[None],
            covariance_scale=np.full(1, 1 / kernel.size**2),
            dispersion=np.full(1, problem.dispersion or 1.0),
        )
        return MixtureComponents(
            log_weight=np.full(1, np.log(result.total_weight) - result.score[0] / 2),
            term_indices=term_indices,
            term_importance=np.c_[np.ones(block.base.shape), result.importance[None]],
            estimates=estimates,
            column_importance=column_importance,
        )
