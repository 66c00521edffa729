"""Apply strategies to indexed replicates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxsel.analysis.resampling.batched_linear import BatchedLinearSearch
from jaxsel.analysis.resampling.constant_response import choose_for_constant_response
from jaxsel.analysis.resampling.driver import map_replicates
from jaxsel.analysis.simulation.strategies import AveragingStrategy, ReplicateIndices, Strategy
from jaxsel.analysis.simulation.strategy_result import StrategyResult, concatenate_results
from jaxsel.errors import JaxselError
from jaxsel.fitting.planner import should_compile
from jaxsel.fitting.replicates.batches import GeneratedDesigns, ReplicateBatch
from jaxsel.fitting.replicates.grams import ReplicateGrams, is_well_conditioned
from jaxsel.runtime.parallel.scheduler import Resources

BatchSource = Callable[[range], ReplicateBatch]

# The cost of generating one replicate.
_SECONDS_PER_REPLICATE = 1e-5
_SECONDS_PER_ROW = 2e-8

_AVERAGING_COST_FACTOR = 3  # of a batched search that also averages, relative to one that finds the best model


class StudyResult(NamedTuple):
    """The outcome of a study.

    Attributes:
        results: For each strategy, its result in the replicates that it could analyse, or None if there were none.
        first_failure: The error message of the first analysis that failed, or "".
    """

    results: list[StrategyResult | None]
    first_failure: str


class _Analysis(NamedTuple):
    """One strategy's result in some replicates or, if that is None, the reason why it failed in one."""

    strategy_index: int
    result: StrategyResult | None
    failure: str = ""


def run_study(
    strategies: list[Strategy],
    draw_batch: BatchSource,
    replicate_count: int,
    row_count: int,
    resources: Resources,
    max_hours: float,
) -> StudyResult:
    """Apply `strategies` to `replicate_count` replicates of about `row_count` rows, from `draw_batch`."""
    batched_seconds = sum(
        search.seconds_per_replicate * (_AVERAGING_COST_FACTOR if needs_average else 1)
        for search, needs_average in _collect_batched_searches(strategies).items()
    )
    unbatched = [strategy for strategy in strategies if strategy.batched_search is None]
    uncompiled_seconds = batched_seconds + sum(strategy.selector.estimate_seconds(False) for strategy in unbatched)
    compiled = bool(should_compile(replicate_count * uncompiled_seconds))
    generation_seconds = _SECONDS_PER_REPLICATE + _SECONDS_PER_ROW * row_count
    seconds = generation_seconds + batched_seconds + sum(strategy.estimate_seconds(compiled) for strategy in unbatched)

    task = _StudyTask(strategies=strategies, draw_batch=draw_batch, compiled=compiled)
    analyses = map_replicates(task, replicate_count, seconds, row_count, resources, max_hours)
    results_by_strategy: list[list[StrategyResult]] = [[] for _ in strategies]
    for analysis in analyses:
        if analysis.result is not None:
            results_by_strategy[analysis.strategy_index].append(analysis.result)
    return StudyResult(
        results=[concatenate_results(results) for results in results_by_strategy],
        first_failure=next((analysis.failure for analysis in analyses if analysis.result is None), ""),
    )


def _collect_batched_searches(strategies: list[Strategy]) -> dict[BatchedLinearSearch, bool]:
    """Return each distinct batched search of `strategies`, and whether any of them needs its averages."""
    needs_average: dict[BatchedLinearSearch, bool] = {}
    for strategy in strategies:
        if (search := strategy.batched_search) is not None:
            needs_average[search] = needs_average.get(search, False) or isinstance(strategy, AveragingStrategy)
    return needs_average


@dataclass(frozen=True)
class _StudyTask:
    """The picklable work of one chunk: draw its replicates, and apply every strategy to them."""

    strategies: list[Strategy]
    draw_batch: BatchSource
    compiled: bool

    def __call__(self, indices: range) -> Iterator[list[_Analysis]]:
        """Yield the analyses of the replicates with these `indices`: first the batched ones, then the others."""
        batch = self.draw_batch(indices)
        strategies = self._bind_test_designs(batch, indices)
        problem = strategies[0].config.problem
        all_strategies = dict(enumerate(strategies))
        unbatched_strategies = {
            index: strategy for index, strategy in all_strategies.items() if strategy.batched_search is None
        }

        is_batched = np.zeros(len(indices), bool)
        if len(unbatched_strategies) < len(strategies):
            grams = batch.compute_grams(problem)
            is_batched = is_well_conditioned(problem, grams)
            if is_batched.any():
                replicates = np.flatnonzero(is_batched) + indices.start
                yield self._analyze_grams(strategies, grams.select(is_batched), replicates)

        positions = range(len(indices)) if unbatched_strategies else np.flatnonzero(~is_batched).tolist()
        for position in positions:
            remaining_strategies = unbatched_strategies if is_batched[position] else all_strategies
            yield from self._analyze_replicate(remaining_strategies, batch, position, indices[position])

    def _bind_test_designs(self, batch: ReplicateBatch, indices: range) -> list[Strategy]:
        """Return the strategies, set to score their predictions at the test rows of `batch` if it has any."""
        if not isinstance(batch, GeneratedDesigns):
            return self.strategies
        config = replace(self.strategies[0].config, test_designs=dict(zip(indices, batch.test_designs)))
        return [replace(strategy, config=config) for strategy in self.strategies]

    def _analyze_grams(
        self, strategies: list[Strategy], grams: ReplicateGrams, replicates: ReplicateIndices
    ) -> list[_Analysis]:
        """Return the analysis of all `replicates`, from their `grams`, by each of `strategies` that is batched."""
        selections = {
            search: search.run(grams, self.compiled, needs_average)
            for search, needs_average in _collect_batched_searches(strategies).items()
        }
        return [
            _Analysis(strategy_index=index, result=strategy.analyze_batch(grams, selections[search], replicates))
            for index, strategy in enumerate(strategies)
            if (search := strategy.batched_search) is not None
        ]

    def _analyze_replicate(
        self, strategies: dict[int, Strategy], batch: ReplicateBatch, position: int, replicate: int
    ) -> Iterator[list[_Analysis]]:
        """Yield the analysis of `replicate`, which is at `position` in `batch`, by each of the indexed `strategies`."""
        max_model_count = max(strategy.selector.max_model_count for strategy in self.strategies)
        problem = None
        for index, strategy in strategies.items():
            try:
                if problem is None:
                    problem = batch.create_problem(strategy.config.problem, position, max_model_count)
                result = strategy.analyze_replicate(problem, replicate, self.compiled)
            except JaxselError as error:
                limiting_result = _analyze_constant_response(strategy, batch, position, replicate)
                failure = str(error) if limiting_result is None else ""
                yield [_Analysis(strategy_index=index, result=limiting_result, failure=failure)]
            else:
                yield [_Analysis(strategy_index=index, result=result)]


def _analyze_constant_response(
    strategy: Strategy, batch: ReplicateBatch, position: int, replicate: int
) -> StrategyResult | None:
    """Return the limiting result of `strategy` if the simulated response at `position` in `batch` is at one bound."""
    config = strategy.config
    if not config.has_truth:
        return None
    choice = choose_for_constant_response(strategy.selector, batch.get_response(config.problem, position))
    return None if choice is None else strategy.analyze_constant_response(choice, replicate)
