"""Repeat a selection on bootstrap replicates, and record the models that each replicate selects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.analysis.resampling.choices import Choice
from jaxsel.analysis.resampling.constant_response import choose_for_constant_response
from jaxsel.analysis.resampling.driver import map_replicates
from jaxsel.analysis.resampling.samplers import BootstrapSampler
from jaxsel.analysis.resampling.selectors import Selector
from jaxsel.design.coding import to_mask
from jaxsel.errors import JaxselError
from jaxsel.fitting.planner import should_compile
from jaxsel.fitting.replicates.batches import ReplicateBatch
from jaxsel.fitting.replicates.divergence import Divergence, compute_limit_coefficients, find_divergences
from jaxsel.fitting.replicates.predictors import ReplicatePredictors
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.solvers.fits import Status

# The cost of one row of a replicate that is analysed by its Gram matrix, on one core.
_DRAW_SECONDS_PER_ROW = 2e-8
_GRAM_SECONDS_PER_ENTRY = 1e-10


class SelectedModels(NamedTuple):
    """Models of one problem that some replicates selected, with only what a bootstrap's summaries need.

    Attributes:
        problem_index: The index of that problem in `Selector.problems`.
        replicate_indices: The replicate of each model.
        weight: Its share in that replicate.
        terms: Marks its terms.
        coefficients: 0 where absent, NaN where undetermined, and infinite where they diverge.
        predictors: Its linear predictors.
        covariances: That of each random term's effects, with the model axis first.
        divergences: Those of the models with infinite estimates, by their index.
    """

    problem_index: int
    replicate_indices: Int[np.ndarray, " models"]
    weight: Float[np.ndarray, " models"]
    terms: Bool[np.ndarray, "models terms"]
    coefficients: Float[np.ndarray, "models columns"]
    predictors: ReplicatePredictors
    covariances: list[np.ndarray]
    divergences: dict[int, Divergence]


def record_selected_models(choice: Choice, replicate_indices: Int[np.ndarray, " models"]) -> SelectedModels:
    """Return the record of `choice`, whose models belong to the replicates at `replicate_indices`."""
    problem = choice.problem
    estimates = choice.fits.estimates
    is_present = to_mask(problem.design.coding.get_columns(choice.term_indices), problem.column_count)
    divergences = find_divergences(problem, choice.fits)
    # A view of the covariances would keep them in memory.
    point_estimates = estimates._replace(cov=estimates.cov[:, :0, :0].copy(), basis_transform=None, modes=None)
    predictors = ReplicatePredictors(
        scaling=problem.scaling,
        estimates=point_estimates,
        is_unseen=is_present & ~problem.scaling.is_usable,
        has_diverged=choice.fits.status == Status.SEPARATION,
    )
    covariances = []
    if estimates.factor_entries is not None:
        covariances = problem.structure.compute_covariances(estimates.factor_entries)
    return SelectedModels(
        problem_index=choice.problem_index,
        replicate_indices=replicate_indices,
        weight=choice.weight,
        terms=to_mask(choice.term_indices, problem.term_count),
        coefficients=np.where(is_present, compute_limit_coefficients(problem, choice.fits, divergences), 0),
        predictors=predictors,
        covariances=covariances,
        divergences=divergences,
    )


@dataclass(frozen=True)
class _BootstrapFunction:
    """The `ReplicateFunction` of a bootstrap. A replicate that cannot be fitted has no record."""

    selector: Selector
    sampler: BootstrapSampler
    seed: int
    compiled: bool
    average: bool

    def __call__(self, indices: range) -> Iterator[list[SelectedModels]]:
        batch = self.sampler.draw_batch(self.seed, indices)
        for batch_indices, choice in self._iterate_choices(batch):
            yield [record_selected_models(choice, batch_indices + indices.start)] if choice else []

    def _iterate_choices(self, batch: ReplicateBatch) -> Iterator[tuple[np.ndarray, Choice | None]]:
        """Yield choices with each model's index in `batch`, and None for a replicate that cannot be fitted."""
        is_pending = np.ones(len(batch), bool)
        batch_choice = None if self.average else self.selector.choose_in_batch(batch, self.compiled)
        if batch_choice:
            is_pending[batch_choice.replicate_indices] = False
            yield batch_choice.replicate_indices, batch_choice.choice
        for index in np.flatnonzero(is_pending).tolist():
            try:
                choices = self.selector.choose(self.selector.create_replicas(batch, index), self.compiled, self.average)
            except JaxselError:
                y = batch.get_response(self.sampler.problem, index)
                yield np.full(1, index), choose_for_constant_response(self.selector, y)
                continue
            for choice in choices:
                yield np.full(len(choice.weight), index), choice


def run_bootstrap(
    selector: Selector,
    sampler: BootstrapSampler,
    *,
    replicate_count: int,
    seed: int,
    average: bool,
    resources: Resources,
    max_hours: float,
) -> list[SelectedModels]:
    """Return the best model or, with `average`, the weighted models of `selector` in each replicate of `sampler`."""
    row_count = len(sampler.problem.design.x)
    batched = None if average else selector.batched_search
    if batched:
        compiled = should_compile(replicate_count * batched.seconds_per_replicate)
        seconds_per_row = _DRAW_SECONDS_PER_ROW + _GRAM_SECONDS_PER_ENTRY * batched.problem.column_count**2
        seconds_per_replicate = batched.seconds_per_replicate + row_count * seconds_per_row
    else:
        compiled = should_compile(replicate_count * selector.estimate_seconds(compiled=False))
        seconds_per_replicate = selector.estimate_seconds(compiled)
    function = _BootstrapFunction(selector=selector, sampler=sampler, seed=seed, compiled=compiled, average=average)
    return map_replicates(function, replicate_count, seconds_per_replicate, row_count, resources, max_hours)
