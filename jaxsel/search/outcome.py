"""Run a search of a global model's submodels, and record what a selection needs from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxsel.design.coding import TermIndices
from jaxsel.search.accumulator import Mixture, SearchAccumulator
from jaxsel.search.criteria import Criterion
from jaxsel.search.cross_validation.validation import count_fits_per_model
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.failed_weight import bound_failed_log_weight, describe_failed_weight
from jaxsel.search.ranked import RankedModels
from jaxsel.solvers.fits import FitBatch, Status

if TYPE_CHECKING:
    from jaxsel.search.bound.search import BranchAndBoundSearch, Proof
    from jaxsel.search.local.moves import TermMasks
    from jaxsel.search.local.time_limited import TimeLimitedSearch
    from jaxsel.search.sample.search import ChainSample, SamplingSearch


@dataclass(frozen=True, kw_only=True)
class SearchOutcome:
    """The `ranked` models of `search` and their `mixture`. Scores include any prior."""

    search: Search  # for later passes over the same models
    ranked: RankedModels
    mixture: Mixture | None
    fit_count: int
    failed_count: int
    failed_weight_reason: str | None = None  # why failed models rule out importance and averages

    def with_failed_weight_reason(self) -> Self:
        """Return the outcome with a `failed_weight_reason`, if its failed models could hold material weight."""
        if not self.failed_count or self.mixture is None:
            return self
        bound = bound_failed_log_weight(self.search.problem, self.search.criterion, self.search.log_prior)
        return replace(self, failed_weight_reason=describe_failed_weight(bound, self.ranked.log_weight))


@dataclass(frozen=True, kw_only=True)
class BoundOutcome(SearchOutcome):
    """The best `keep` models of `full_search`. `search` lists only those models."""

    full_search: BranchAndBoundSearch
    proof: Proof
    keep: int

    @property
    def proven_count(self) -> int:
        """The number of leading models that no unvisited model can beat."""
        return int((self.ranked.ranking.score <= self.proof.lower_bounds.min()).sum())

    @property
    def optimality_gap(self) -> float:
        return float(max(self.ranked.ranking.score[0] - self.proof.lower_bounds.min(), 0))

    @property
    def has_all_models(self) -> bool:
        return is_complete(self.proof) and len(self.proof.models) < self.keep


@dataclass(frozen=True, kw_only=True)
class SampleOutcome(SearchOutcome):
    """The best models that the chains of `full_search` visited. `search` lists only those models."""

    full_search: SamplingSearch
    sample: ChainSample


def is_complete(proof: Proof) -> bool:
    """Return whether `proof` covers every model."""
    return bool(proof.lower_bounds.min() == np.inf)


def has_reached_max_hours(search: BranchAndBoundSearch, proof: Proof) -> bool:
    """Return whether `max_hours` of `search`, and not its `time_limit`, left `proof` incomplete."""
    from jaxsel.search.local.time_limited import SECONDS_PER_HOUR

    return not is_complete(proof) and search.time_limit > SECONDS_PER_HOUR * search.max_hours


def run_exhaustive_search(search: Search, keep: int) -> SearchOutcome:
    """Fit every model of `search`, log those that fail, and rank the best `keep`."""
    accumulator = search.run(keep)
    search.complete_failure_log(int(accumulator.status_counts[Status.FAILED]))
    return create_outcome(search, accumulator)


def run_branch_and_bound(search: BranchAndBoundSearch, keep: int) -> BoundOutcome:
    """Find the best `keep` models of `search`, with their proof."""
    proof = search.prove(keep)
    refitted = refit_models(search, proof.models)
    return BoundOutcome(
        search=refitted.search,
        ranked=refitted.ranked,
        mixture=refitted.mixture,
        fit_count=proof.fit_count,
        failed_count=proof.failed_count,
        full_search=search,
        proof=proof,
        keep=keep,
    )


def run_sampling_search(search: SamplingSearch, keep: int) -> SampleOutcome:
    """Run the chains of `search`, and rank the best `keep` models that they visit."""
    sample = search.sample(keep)
    refitted = refit_models(search, sample.best[:keep])
    return SampleOutcome(
        search=refitted.search,
        ranked=refitted.ranked,
        mixture=refitted.mixture,
        fit_count=sample.fit_count,
        failed_count=sample.failed_count,
        full_search=search,
        sample=sample,
    )


def refit_models(search: TimeLimitedSearch, models: TermMasks) -> SearchOutcome:
    """Rank `models` by the criterion of `search`, with the numerical results of an exhaustive search."""
    list_search = search.create_list_search(models)
    return create_outcome(list_search, list_search.run(len(models)))


def create_outcome(search: Search, accumulator: SearchAccumulator) -> SearchOutcome:
    """Return the outcome of `search`, whose first pass gave `accumulator`."""
    problem = search.problem
    ranked = RankedModels(
        criterion=search.criterion,
        labels=problem.design.formula.labels,
        ranking=accumulator.ranking,
        status_counts=accumulator.status_counts,
        log_weight=np.nan if accumulator.mixture is None else accumulator.mixture.log_weight,
        row_count=problem.row_count,
        dropped_row_count=problem.design.dropped_row_count,
    )
    return SearchOutcome(
        search=replace(search, resources=search.resources.for_later_passes()),
        ranked=ranked,
        mixture=accumulator.mixture,
        fit_count=ranked.model_count,
        failed_count=int(accumulator.status_counts[Status.FAILED]),
    )


def evaluate_criteria(
    search: Search, term_indices: TermIndices, criteria: Mapping[str, Criterion]
) -> dict[str, np.ndarray]:
    """Refit the models in `term_indices`, and return their values of `criteria`, with NaN where one is undefined."""
    if not criteria:
        return {}
    problem = search.problem

    def evaluate_batch(fits: FitBatch) -> np.ndarray:
        return np.transpose([criterion.sign * criterion.score(problem, fits) for criterion in criteria.values()])

    values = search.map_models(term_indices, evaluate_batch, sum(map(count_fits_per_model, criteria.values())))
    return dict(zip(criteria, np.where(np.isfinite(values), values, np.nan).T))
