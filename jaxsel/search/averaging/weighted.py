"""The average of one problem's listed models, under weights that do not come from a criterion."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsel.design.coding import TermIndices, to_mask
from jaxsel.fitting.averaging.moments import compute_mixture_moments
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.problem import Problem
from jaxsel.search.accumulator import Mixture
from jaxsel.search.averaging.search_averager import BatchFunction, SearchAverager
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.criteria import InformationCriterion
from jaxsel.search.exhaustive.search import Search
from jaxsel.solvers.fits import FitBatch


class WeightedAverager(SearchAverager):
    """Averages the models in `term_indices` by `log_weights`, which need not be normalised."""

    def __init__(self, problem: Problem, term_indices: TermIndices, log_weights: Float[np.ndarray, " models"]) -> None:
        has_weight = log_weights > -np.inf
        self._term_indices = term_indices[has_weight]
        self._log_weights = log_weights[has_weight] - np.logaddexp.reduce(log_weights)
        unused_criterion = InformationCriterion("AIC", problem.row_count)  # the search only refits
        search = Search(problem=problem, criterion=unused_criterion, source=ListedModels(self._term_indices))
        super().__init__(search, model_count=len(self._term_indices))

    def _compute_mixture(self, options: AveragingOptions, term: int | None) -> Mixture | None:
        problem = self.search.problem

        def mix_batch(fits: FitBatch) -> list[Mixture]:
            has_term = to_mask(self._term_indices[fits.model_indices], problem.term_count)
            is_included = np.ones(len(has_term), bool) if term is None else has_term[:, term]
            if not is_included.any():
                return []
            log_weights = self._log_weights[fits.model_indices[is_included]]
            total_log_weight = np.logaddexp.reduce(log_weights)
            weights = np.exp(log_weights - total_log_weight)
            estimates = options.apply(problem, fits.estimates.select(is_included), fits.rank[is_included])
            mixture = Mixture(
                log_weight=total_log_weight,
                importance=weights @ has_term[is_included],
                moments=compute_mixture_moments(estimates, weights, problem.scaling),
            )
            return [mixture]

        mixtures = self.search.sum_over_models(mix_batch)
        return reduce(Mixture.merge, mixtures) if mixtures else None

    def _sum_over_models(
        self, options: AveragingOptions, function: BatchFunction, tail_weight: float = 0.0, term: int | None = None
    ) -> Any:
        problem = self.search.problem
        has_term = to_mask(self._term_indices, problem.term_count)
        log_weights = self._log_weights if term is None else np.where(has_term[:, term], self._log_weights, -np.inf)
        weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))

        def reduce_batch(fits: FitBatch) -> Any:
            estimates = options.apply(problem, fits.estimates, fits.rank)
            return function(weights[fits.model_indices], estimates, has_term[fits.model_indices])

        return self.search.sum_over_models(reduce_batch)
