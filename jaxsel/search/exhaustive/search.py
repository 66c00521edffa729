"""The exhaustive search, which fits every candidate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from jaxsel.design.coding import TermIndices
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.parallel.job import ChunkedJob, PartialResult
from jaxsel.runtime.parallel.scheduler import Resources, map_reduce
from jaxsel.search.accumulator import EACH_SIZE, SearchAccumulator, create_empty_accumulator
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.criteria import Criterion, InformationCriterion
from jaxsel.search.cross_validation.validation import count_fits_per_model
from jaxsel.search.exhaustive.checkpoint import Checkpoint
from jaxsel.search.exhaustive.checkpoint_identity import Identity, build_identity
from jaxsel.search.exhaustive.cross_validation_reducer import CrossValidationReducer, supports_cross_validation_tree
from jaxsel.search.exhaustive.device_reducer import DeviceReducer, is_ranked_by_loss
from jaxsel.search.exhaustive.job import BlockReducer, PruningThresholds, SearchJob, SearchSettings
from jaxsel.search.exhaustive.plan import ChunkLayout, Plan, Route, plan_search
from jaxsel.search.exhaustive.subset_reducer import SubsetReducer
from jaxsel.solvers.failures import MAX_RECORDED_FAILURES, FailureLog
from jaxsel.solvers.fits import FitBatch

Summand = TypeVar("Summand", list, np.ndarray)
Result = TypeVar("Result")


class _PlannedPass(ChunkedJob[Result]):
    """One pass over the chunks of `plan`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.item_count = plan.model_count

    def __len__(self) -> int:
        return self.plan.chunk_count

    def count_items(self, chunk: int) -> int:
        depth, block_indices = self.plan.get_chunk(chunk)
        return len(block_indices) << depth


class _RankingPass(_PlannedPass[SearchAccumulator]):
    """Ranks and averages the models with `job`. The hint for later chunks is a `PruningThresholds`."""

    def __init__(self, plan: Plan, job: SearchJob) -> None:
        super().__init__(plan)
        self.job = job

    def compute_parts(self, chunk: int, hint: PruningThresholds | None) -> Iterator[SearchAccumulator]:
        depth, block_indices = self.plan.get_chunk(chunk)
        return self.job.reduce_blocks(self.plan.get_blocks(depth, block_indices), hint or PruningThresholds())

    def merge(self, first: SearchAccumulator, second: SearchAccumulator) -> SearchAccumulator:
        return first.merge(second, self.job.settings.keep)

    def accumulate(
        self, partial_result: PartialResult[SearchAccumulator], part: SearchAccumulator | None, /
    ) -> PartialResult[SearchAccumulator]:
        merged = super().accumulate(partial_result, part)
        if merged.result is None or part is None or not len(part.ranking.score):
            return merged
        ranking = merged.result.ranking
        previous = merged.hint or PruningThresholds()
        thresholds = PruningThresholds(
            cutoff=min(ranking.get_cutoff(self.job.settings.keep), previous.cutoff),
            best_score=min(float(ranking.score.min()), previous.best_score),
        )
        return PartialResult(result=merged.result, hint=thresholds)


class _SummingPass(_PlannedPass[Any]):
    """Fits the models individually, and sums `function` over the batches of fits."""

    def __init__(self, plan: Plan, problem: Problem, function: Callable[[FitBatch], Any]) -> None:
        super().__init__(plan)
        self.problem = problem
        self.function = function

    def compute_parts(self, chunk: int, hint: None) -> Iterator[Any]:
        _, model_indices = self.plan.get_chunk(chunk)
        for fits in self.problem.fit(self.plan.get_blocks(0, model_indices).base, self.plan.compiled):
            yield self.function(fits._replace(model_indices=fits.model_indices + model_indices.start))


@dataclass(frozen=True)
class Search:
    """A set of models and a criterion. Results keep it, for the quantities that need another pass."""

    problem: Problem
    criterion: Criterion
    source: Constraints | ListedModels
    max_hours: float = np.inf
    resources: Resources = field(default_factory=Resources)
    log_prior: np.ndarray | None = None  # of one model, by its number of terms

    def with_term(self, term: int) -> Self:
        """Return the search restricted to the models that contain `term`."""
        return replace(self, source=self.source.with_term(term))

    def with_problem(self, problem: Problem) -> Self:
        """Return the same search on `problem`, a replicate, without a time limit or a progress display."""
        criterion = self.criterion.with_problem(problem)
        resources = Resources(progress=False)
        return replace(self, problem=problem, criterion=criterion, max_hours=np.inf, resources=resources)

    @property
    def terms(self) -> np.ndarray:
        """The indices of the terms that occur in some model."""
        if isinstance(self.source, ListedModels):
            return np.setdiff1d(self.source.term_indices, [-1])
        return np.flatnonzero(self.source.is_reachable)

    def create_plan(
        self, averaging: AveragingOptions | None = None, layout: ChunkLayout | None = None, keep: int = EACH_SIZE
    ) -> Plan:
        """Return the plan of `run(keep, averaging)`. A checkpoint's `layout` fixes the chunks."""
        route = Route(
            by_block=self._supports_subset_solver(averaging) or supports_cross_validation_tree(self.criterion),
            repeats=count_fits_per_model(self.criterion),
            by_device=self._supports_device_reduction(averaging, keep),
        )
        return plan_search(self.problem, self.source, self.max_hours, route, self._resources.executor, layout)

    def run(self, keep: int, averaging: AveragingOptions | None = None) -> SearchAccumulator:
        """Fit every model, and return the best `keep` in order, with the average of all under `averaging`."""
        with Checkpoint(self.resources.checkpoint, self.problem, lambda: self._build_identity(keep)) as checkpoint:
            if not checkpoint.is_finished:
                plan = self.create_plan(averaging, checkpoint.layout, keep)
                settings = SearchSettings(
                    problem=self.problem,
                    criterion=self.criterion,
                    keep=keep,
                    averaging=averaging or AveragingOptions(),
                    compiled=plan.compiled,
                    log_prior=self.log_prior,
                )
                job = SearchJob(settings=settings, reducer=self._create_reducer(settings))
                checkpoint.begin(plan.layout, plan.chunk_count)
                map_reduce(_RankingPass(plan, job), self._resources, checkpoint)
        accumulator = checkpoint.result or create_empty_accumulator()
        return accumulator._replace(ranking=accumulator.ranking.select_best(keep).sort())

    def sum_over_models(self, function: Callable[[FitBatch], Summand], repeats: float = 1) -> Summand:
        """Refit every model, and return the sum of `function` over the batches of fits.

        A batch's `model_indices` refer to the whole candidate set. `repeats` is the cost per model, counted in fits.
        """
        route = Route(by_block=False, repeats=repeats)
        plan = plan_search(self.problem, self.source, self.max_hours, route, self._resources.executor)
        total = map_reduce(_SummingPass(plan, self.problem, function), self._resources)
        assert total is not None
        return total

    def complete_failure_log(self, failed_count: int) -> None:
        """Find the `failed_count` failed models again if a checkpoint or another process fitted them."""
        column_count = len(self.problem.design.coding.names)

        def log_failures(fits: FitBatch) -> list[FailureLog]:
            log = FailureLog()
            log.record(fits, column_count)
            return [log] if len(log) else []

        if len(self.problem.failures) < min(failed_count, MAX_RECORDED_FAILURES):
            for log in replace(self, resources=self.resources.for_later_passes()).sum_over_models(log_failures):
                self.problem.failures.update(log)

    def map_models(
        self, term_indices: TermIndices, function: Callable[[FitBatch], np.ndarray], repeats: float = 1
    ) -> np.ndarray:
        """Refit the models in `term_indices`, and return their rows of `function` in the same order."""
        search = replace(self, source=ListedModels(term_indices))
        parts = search.sum_over_models(lambda fits: [(fits.model_indices, function(fits))], repeats)
        model_indices, values = map(np.concatenate, zip(*parts))
        return values[np.argsort(model_indices)]

    def _create_reducer(self, settings: SearchSettings) -> BlockReducer | None:
        if supports_cross_validation_tree(self.criterion):
            return CrossValidationReducer(settings)
        if settings.compiled and self._supports_device_reduction(settings.averaging, settings.keep):
            return DeviceReducer(settings)
        if self.problem.subset_solver is not None:
            return SubsetReducer(settings, self.problem.subset_solver)
        return None

    def _supports_subset_solver(self, averaging: AveragingOptions | None) -> bool:
        """Return whether a subset solver's output suffices for the criterion and for `averaging`."""
        if averaging is not None and averaging.partial_sd:
            return False
        if isinstance(self.criterion, InformationCriterion):
            return True
        is_function_of_rss = self.problem.gram_solver is not None and self.criterion.needs_only_statistics
        return is_function_of_rss and not self.criterion.has_model_weights

    def _supports_device_reduction(self, averaging: AveragingOptions | None, keep: int) -> bool:
        is_default_average = averaging in (None, AveragingOptions())
        return is_ranked_by_loss(self.problem, self.criterion) and is_default_average and keep != EACH_SIZE

    @property
    def _resources(self) -> Resources:
        """The resources for one pass. A list of models is a small job, and runs in this process."""
        if isinstance(self.source, ListedModels):
            return Resources(progress=self.resources.progress)
        return self.resources.drop_closed_executor()

    def _build_identity(self, keep: int) -> Identity:
        assert isinstance(self.source, Constraints)
        return build_identity(self.problem, self.criterion, self.source, self.log_prior, keep)
