"""The average of a search's models under the weights `exp(-score / 2)` of its criterion."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from jaxsel.design.coding import to_mask
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.search.accumulator import Mixture, Ranking
from jaxsel.search.averaging.search_averager import (
    DEFAULT_TAIL_WEIGHT,
    MIN_TAIL_WEIGHT,
    BatchFunction,
    SearchAverager,
)
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.exhaustive.job import compute_scores
from jaxsel.search.exhaustive.plan import Route, plan_search
from jaxsel.search.exhaustive.search import Search
from jaxsel.solvers.fits import FitBatch


class CriterionAverager(SearchAverager):
    """Averages the `model_count` models of `search`, given the `mixture` and `ranking` from its first pass."""

    def __init__(self, search: Search, mixture: Mixture, ranking: Ranking, model_count: int) -> None:
        super().__init__(search, model_count)
        self._log_weight = mixture.log_weight
        self._ranking = ranking
        self._mixture_cache[AveragingOptions(), None] = mixture

    def _compute_mixture(self, options: AveragingOptions, term: int | None) -> Mixture | None:
        search = self.search if term is None else self.search.with_term(term)
        return search.run(1, options).mixture

    def _sum_over_models(
        self,
        options: AveragingOptions,
        function: BatchFunction,
        tail_weight: float = DEFAULT_TAIL_WEIGHT,
        term: int | None = None,
    ) -> Any:
        if term is None:
            search = self._restrict_search(tail_weight)
            total_log_weight = self._log_weight
        else:
            search = self.search.with_term(term)
            mixture = self._get_mixture(options, term)
            assert mixture is not None
            total_log_weight = mixture.log_weight
        problem = search.problem
        candidates = plan_search(problem, search.source, search.max_hours, Route(by_block=False)).candidates
        min_weight = tail_weight / self.model_count

        def reduce_batch(fits: FitBatch) -> Any:
            has_term = to_mask(candidates.get_blocks(0, fits.model_indices).base, problem.term_count)
            scores, _ = compute_scores(search.criterion, problem, fits)
            log_weights = -scores / 2 - total_log_weight
            if search.log_prior is not None:
                log_weights += search.log_prior[has_term.sum(1)]
            weights = np.exp(log_weights)
            is_included = weights > min_weight
            estimates = options.apply(problem, fits.estimates.select(is_included), fits.rank[is_included])
            return function(weights[is_included], estimates, has_term[is_included])

        return search.sum_over_models(reduce_batch)

    def _restrict_search(self, tail_weight: float) -> Search:
        """Return the search of the fewest ranked models that omit at most `tail_weight`, or else of all models."""
        remaining_weights = 1 - np.cumsum(np.exp(-self._ranking.score / 2 - self._log_weight))
        model_counts = np.arange(1, len(remaining_weights) + 1)
        is_sufficient = model_counts == self.model_count
        if tail_weight >= MIN_TAIL_WEIGHT:
            is_sufficient |= remaining_weights <= tail_weight
        if not is_sufficient.any():
            return self.search
        model_count = model_counts[is_sufficient.argmax()]
        return replace(self.search, source=ListedModels(self._ranking.term_indices[:model_count]))
