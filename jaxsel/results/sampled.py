"""Weights and averages over all models, as Markov chains estimate them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from jaxsel.errors import JaxselError
from jaxsel.output import text
from jaxsel.output.views import SearchView
from jaxsel.results.average import Average, SearchAverage
from jaxsel.results.extras import ExtraColumns
from jaxsel.results.partial_selection import PartialSelection
from jaxsel.results.selection import Selection
from jaxsel.search.accumulator import Ranking
from jaxsel.search.averaging.sampled import SampledAverager
from jaxsel.search.outcome import SampleOutcome
from jaxsel.search.sample.record import MIN_SWEEPS
from jaxsel.search.sample.search import MIN_REMEMBERED_MODELS, SamplingSearch

_WEIGHT_TOLERANCE = 1e-3  # the weight that a subset may lack


class Sampled(PartialSelection):
    """The table has the best models that the chains met. Weights, importance and averages are estimates for all.

    Attributes:
        converged: Whether the chains agree, have stopped drifting, and reached `mc_error`.
        n_chains: The number of independent chains.
        n_sweeps: The turns that each chain gave each term, warm-up included.
        weight_error: The relative Monte Carlo error that the table's weights share. Their ratios are exact.
    """

    _full_search: SamplingSearch

    def __init__(self, outcome: SampleOutcome, extras: ExtraColumns) -> None:
        super().__init__(outcome, extras)
        sample = outcome.sample
        self._sample = sample
        self.n_models = len(sample.best)
        self.converged = sample.converged
        self.weight_error = sample.weight_error
        self.n_chains = sample.draws.shape[1]
        self.n_sweeps = sample.sweeps

    def convergence(self) -> pd.DataFrame:
        """Return each term's `importance`, its Monte Carlo standard error `mc_error`, `rhat` and `drift`.

        `rhat` compares the chains' halves with each other, and should be at most 1.05. `drift` is the change from the
        first half of the run to the second, in standard errors, and should be within 4 of zero.
        """
        table = pd.DataFrame(dict(zip(["importance", "mc_error", "rhat", "drift"], self._sample.importance)))
        return table.set_axis(self._labels).loc[self.importance().index]

    def subset(self, *, delta: float | None = None, weight: float | None = None, top: int | None = None) -> Selection:
        """Return the best models that the chains met. A set that reaches past the stored models is an error."""
        if weight is not None and self._sample.log_weight == np.inf:
            raise JaxselError("The weight is spread over too many models to list a share of it. Use `top` or `delta`.")
        subset = super().subset(delta=delta, weight=weight, top=top)
        if len(subset) < self.n_models or len(subset) == top:
            return subset
        stored_weight = float(self._compute_weights(self._extend_ranking(self.n_models)).sum())
        required_weight = 1 if weight is None else weight
        has_all_visited_models = weight is None and self.n_models < MIN_REMEMBERED_MODELS
        if stored_weight >= required_weight - _WEIGHT_TOLERANCE or has_all_visited_models:
            return subset
        weight_clause = f", which hold about {stored_weight:.1%} of the weight" if stored_weight > 0 else ""
        raise JaxselError(
            f"This set reaches past the best {self.n_models:,} models that the chains met{weight_clause}. "
            "Narrow it, or use the whole selection."
        )

    def _compute_weights(self, ranking: Ranking) -> np.ndarray:
        return np.exp(-ranking.score / 2 - self._sample.log_weight)

    def _get_importance(self) -> np.ndarray:
        return self._sample.importance.mean

    def _average_by_criterion(self) -> Average:
        averager = SampledAverager(self._full_search, self._sample)
        return SampledAverage(averager, self._sample.draws.size, self._list_warnings())

    def _extend_ranking(self, keep: int) -> Ranking:
        return self._rank_models(self._sample.best[:keep])

    def _build_best_by_size(self) -> pd.DataFrame:
        return self._build_table_with_extras(self._rank_models(self._sample.best_by_size)).assign(proven=False)

    def _create_search_view(self) -> SearchView:
        return SearchView(
            method="sample",
            constraints=self._full_search.rules,
            chain_count=self.n_chains,
            sweep_count=self.n_sweeps,
            has_converged=self.converged,
        )

    def _format_title(self) -> str:
        return f"The best that the chains met: {super()._format_title()}"

    def _list_caveats(self) -> list[str]:
        return ["These are the best models that Markov chains met. Others may be as good; search='bound' can tell."]

    def _list_warnings(self) -> list[str]:
        """Return the sentences on why the estimates may be unreliable."""
        messages = []
        if self._full_search.can_saturate:
            messages.append(
                f"A model may have as many columns as there are rows, and {self.criterion} gives most weight to such "
                "near-perfect fits, whether or not the chains reach them. Set `max_terms`, or use AICc."
            )
        if not self.converged:
            messages.append(
                f"The chains have not converged after {self.n_sweeps:,} sweeps: {self._describe_nonconvergence()}. "
                "Give them more time, or favour smaller models with `prior` or `max_terms`."
            )
        return messages

    def _describe_nonconvergence(self) -> str:
        importance = self._sample.importance
        if not importance.agrees:
            worst_term = int(importance.rhat.argmax())
            return f"they disagree about {self._labels[worst_term]} (R-hat {importance.rhat[worst_term]:.2f})"
        if not importance.is_mixed or self.n_sweeps < MIN_SWEEPS:
            return "they may still be moving away from their starts"
        return f"the Monte Carlo error is still {importance.error.max():.2g}"

    def _list_notes(self) -> list[str]:
        max_error = self._sample.importance.error.max(initial=0)
        if table_weight := self._compute_weights(self._ranking).sum():
            coverage = f"The table's {text.format_count(len(self), 'row')} hold about {table_weight:.1%} of the weight."
        else:
            coverage = "The weight is spread too thinly to estimate any one model's, so the table shows 0."
        convergence_clause = ", which converged" if self.converged else ""
        return [
            f"Weights, importance and averages are estimates for all admissible models, from {self.n_chains} chains of "
            f"{self.n_sweeps:,} sweeps{convergence_clause}. Importance has Monte Carlo errors of up "
            f"to {max_error:.2g}. {coverage}",
            *self._list_warnings(),
        ]


class SampledAverage(SearchAverage):
    """Each model that was drawn, weighted by how often."""

    _averager: SampledAverager

    def __init__(self, averager: SampledAverager, draw_count: int, warnings: list[str]) -> None:
        note = "It estimates the average of all admissible models; `mc_errors()` says how closely."
        super().__init__(averager, f"their share of {draw_count:,} draws", [note, *warnings])

    def mc_errors(self) -> pd.Series:
        """Return the Monte Carlo standard error of each full average in `coefficients()`."""
        (problem,) = self._problems
        errors = pd.Series(self._averager.compute_monte_carlo_errors(), problem.design.coding.distinct_names)
        estimates = self.coefficients()["estimate"]
        return errors.loc[estimates.index].where(estimates.notna()).rename("mc_error")
