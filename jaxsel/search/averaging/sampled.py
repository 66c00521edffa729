"""The average of the models that Markov chains drew, which estimates that of all admissible models."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.design.coding import to_mask
from jaxsel.fitting.averaging.estimates import Estimate, compute_coefficient_rows
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.averaging.pooling import PooledEstimate
from jaxsel.search.averaging.weighted import WeightedAverager
from jaxsel.search.local.moves import to_packed_indices
from jaxsel.search.sample.record import compute_standard_error
from jaxsel.search.sample.search import ChainSample, SamplingSearch
from jaxsel.solvers.fits import FitBatch


class SampledAverager(WeightedAverager):
    """Weights each model in `sample` by its number of draws."""

    def __init__(self, sampler: SamplingSearch, sample: ChainSample) -> None:
        draw_counts = np.bincount(sample.draws.ravel())
        super().__init__(sampler.problem, to_packed_indices(sample.visited), np.log(draw_counts))
        self._draws = sample.draws
        self._reachable_terms = sampler.terms

    def average_coefficients(
        self, is_conditional: bool, options: AveragingOptions, standardize: str | None
    ) -> tuple[pd.Index, PooledEstimate]:
        """Return the averages, including those of admissible terms that were never drawn: 0, or NaN if conditional."""
        drawn_names, drawn_average = super().average_coefficients(is_conditional, options, standardize)
        coding = self.search.problem.design.coding
        names = pd.Index(coding.distinct_names)
        is_drawn = names.isin(drawn_names)
        is_never_drawn = np.isin(coding.term_of_column, np.setdiff1d(self._reachable_terms, self.search.terms))
        is_never_drawn[coding.global_column_count :] = False  # alternative codings of a term

        fill_value = np.nan if is_conditional else 0.0
        estimate = Estimate(value=np.full(len(names), fill_value), se=np.full(len(names), fill_value))
        average = PooledEstimate(estimate=estimate, excluded_weight=np.zeros(len(names)))
        average.assign(is_drawn, drawn_average)
        is_reported = is_drawn | is_never_drawn
        return names[is_reported], average.select(is_reported)

    def compute_monte_carlo_errors(self) -> Float[np.ndarray, " columns"]:
        """Return the Monte Carlo standard error of each column's full average, from its variance between chains."""
        problem = self.search.problem
        draw_count, chain_count = self._draws.shape
        chain_weights = np.zeros((self.model_count, chain_count), np.float32)
        np.add.at(chain_weights, (self._draws, np.arange(chain_count)), 1 / draw_count)
        averages = np.nan_to_num(self.average_columns(False, AveragingOptions()).estimate.value)

        def sum_by_chain(fits: FitBatch) -> np.ndarray:
            # A draw that cannot estimate a coefficient is excluded from its average, so it adds no deviation.
            values = compute_coefficient_rows(problem, fits)
            has_column = to_mask(fits.estimates.columns, len(averages))
            return chain_weights[fits.model_indices].T @ np.where(np.isnan(values), has_column * averages, values)

        return np.asarray(compute_standard_error(self.search.sum_over_models(sum_by_chain)))
