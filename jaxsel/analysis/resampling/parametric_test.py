"""Simulate the null distribution of the likelihood-ratio statistic, by drawing responses from the smaller model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.resampling.driver import map_replicates
from jaxsel.analysis.resampling.samplers import BootstrapSampler, create_response_sampler
from jaxsel.analysis.resampling.selectors import ListSelector
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.quadrature_fallback import align_approximations
from jaxsel.fitting.replicates.batches import ReplicateBatch
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.cross_validation.folds import check_same_order


@dataclass(frozen=True)
class _LikelihoodRatioFunction:
    """The `ReplicateFunction` that gives each replicate's statistic, or NaN if a model cannot be fitted to it."""

    smaller: FittedModel
    larger: FittedModel
    sampler: BootstrapSampler
    seed: int

    def __call__(self, indices: range) -> Iterator[list[float]]:
        batch = self.sampler.draw_batch(self.seed, indices)
        for index in range(len(batch)):
            yield [self._compute_statistic(batch, index)]

    def _compute_statistic(self, batch: ReplicateBatch, index: int) -> float:
        try:
            refits = [
                FittedModel(batch.create_problem(model.problem, index), model.terms)
                for model in (self.smaller, self.larger)
            ]
            smaller, larger = align_approximations(refits)
            return 2 * (larger.fits.loglik[0] - smaller.fits.loglik[0])
        except JaxselError:  # the response is constant
            return np.nan


def simulate_null_statistics(
    smaller: FittedModel, larger: FittedModel, replicates: int, seed: int, resources: Resources
) -> Float[np.ndarray, " fitted_replicates"]:
    """Return the statistic of `larger` against `smaller` in those of `replicates` draws that both can be fitted to."""
    check_same_order([smaller.problem, larger.problem])
    sampler = create_response_sampler(smaller, "parametric")
    function = _LikelihoodRatioFunction(smaller=smaller, larger=larger, sampler=sampler, seed=seed)
    seconds_per_replicate = ListSelector([smaller, larger]).estimate_seconds(compiled=False)
    row_count = len(smaller.problem.design.x)
    statistics = np.array(map_replicates(function, replicates, seconds_per_replicate, row_count, resources))
    return statistics[np.isfinite(statistics)]
