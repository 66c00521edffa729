"""The selection of a search, which keeps only its best rows and its moments."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.design.coding import to_indices
from jaxsel.fitting.averaging.estimates import compute_coefficient_rows
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.problem import Problem
from jaxsel.output import text
from jaxsel.output.views import SearchView
from jaxsel.results.average import Average, SearchAverage
from jaxsel.results.extras import ExtraColumns, compute_extra_columns
from jaxsel.results.model import Model, create_selected_model
from jaxsel.results.selection import Selection
from jaxsel.search.accumulator import EACH_SIZE, Ranking
from jaxsel.search.averaging.criterion import CriterionAverager
from jaxsel.search.averaging.weighted import WeightedAverager
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.outcome import SearchOutcome, create_outcome

if TYPE_CHECKING:
    from jaxsel.analysis.resampling.selectors import SearchSelector

_PRINTED_ROW_COUNT = 10


class ExhaustiveSelection(Selection):
    """The `outcome` of a search. Its scores include any prior, and the table shows the two separately."""

    def __init__(self, outcome: SearchOutcome, extras: ExtraColumns, inherited_caveats: tuple[str, ...] = ()) -> None:
        super().__init__(outcome.ranked, outcome.failed_weight_reason)
        self._search = outcome.search
        self._problem = outcome.search.problem
        self._mixture = outcome.mixture
        self._status_summary = outcome.ranked.describe_statuses()
        self._extras = extras
        self._inherited_caveats = inherited_caveats  # of the selection that this one is a subset of

    def _get_problems(self) -> list[Problem]:
        return [self._problem]

    def _create_search_view(self) -> SearchView:
        if isinstance(self._search.source, Constraints):
            return SearchView(method="exhaustive", constraints=self._search.source)
        return SearchView(method="subset")

    def _get_model(self, row: int) -> Model:
        return create_selected_model(self._problem, self._ranking.term_indices[row])

    def _build_table(self, ranking: Ranking, /, **extra_columns: Any) -> pd.DataFrame:
        if self._search.log_prior is None:
            return super()._build_table(ranking, **extra_columns)
        log_prior = self._search.log_prior[(ranking.term_indices >= 0).sum(1)]
        table = super()._build_table(ranking, log_prior=log_prior, **extra_columns)
        table[self.criterion] += 2 * log_prior
        return table

    def _build_table_with_extras(self, ranking: Ranking) -> pd.DataFrame:
        """Return the rows of `table` for the models in `ranking`, refitting them for the extra columns."""
        extras = compute_extra_columns(self._extras.definitions, self._search, ranking.term_indices)
        return self._build_table(ranking, **extras.values)

    def _build_head(self, row_count: int) -> pd.DataFrame:
        extra_columns = {name: column[:row_count].copy() for name, column in self._extras.values.items()}
        return self._build_table(self._ranking.select(slice(row_count)), **extra_columns)

    def _build_coefficient_table(self, row_count: int) -> pd.DataFrame:
        term_indices = self._ranking.term_indices[:row_count]
        values = self._search.map_models(term_indices, partial(compute_coefficient_rows, self._problem))
        return pd.DataFrame(values, columns=self._problem.design.coding.distinct_names)

    def _get_importance(self) -> np.ndarray:
        assert self._mixture
        return self._mixture.importance

    def _average_by_criterion(self) -> Average:
        assert self._mixture
        averager = CriterionAverager(self._search, self._mixture, self._ranking, self.n_models)
        notes = [] if self._search.log_prior is None else ["The weights include the prior over models."]
        return SearchAverage(averager, self.criterion, notes)

    def _get_repeated_search(self) -> Search:
        """Return the search that a replicate repeats."""
        return self._search

    def _create_selector(self) -> SearchSelector:
        from jaxsel.analysis.resampling.selectors import SearchSelector

        return SearchSelector(self._get_repeated_search())

    def _average_with_weights(
        self, models: list[tuple[int, np.ndarray]], weights: np.ndarray, weighting: str
    ) -> Average:
        has_term = np.array([np.isin(np.arange(self._problem.term_count), terms) for _, terms in models])
        averager = WeightedAverager(self._problem, to_indices(has_term), np.log(weights))
        return SearchAverage(averager, weighting, notes=[])

    def _find_smallest_model_within(self, limit: float) -> Model:
        ranking = self._search.run(EACH_SIZE).ranking
        smallest = min(ranking.term_indices[ranking.score <= limit], key=lambda terms: (terms >= 0).sum())
        return create_selected_model(self._problem, smallest)

    def _extend_ranking(self, keep: int) -> Ranking:
        return self._search.run(keep).ranking

    def _restrict_to(self, ranking: Ranking) -> Selection:
        search = replace(self._search, source=ListedModels(ranking.term_indices))
        outcome = create_outcome(search, search.run(len(ranking.score)))
        extras = compute_extra_columns(self._extras.definitions, outcome.search, outcome.ranked.ranking.term_indices)
        return ExhaustiveSelection(outcome, extras, inherited_caveats=(*self._inherited_caveats, *self._list_caveats()))

    def _list_caveats(self) -> list[str]:
        """Return the sentences on the search's limitations that also apply to a subset."""
        return []

    def _format_title(self) -> str:
        title = super()._format_title()
        return title if self._search.log_prior is None else f"{title} and the prior"

    def _build_best_by_size(self) -> pd.DataFrame:
        if len(self) == self.n_models:
            return super()._build_best_by_size()
        return self._build_table_with_extras(self._search.run(EACH_SIZE, AveragingOptions(is_exact=True)).ranking)

    def _build_text_blocks(self) -> list[text.TextBlock]:
        table = text.format_model_table(
            self._problem,
            self._ranking.term_indices[:_PRINTED_ROW_COUNT],
            self._build_head(_PRINTED_ROW_COUNT),
            self._build_coefficient_table(_PRINTED_ROW_COUNT),
        )
        description = text.describe_problem(self._problem, self._problem.design.formula.format_text())
        blocks: list[text.TextBlock] = [self._format_title(), *description, table]
        if omitted_count := self.n_models - len(table):
            blocks.append(f"... and {omitted_count:,} more.")
        if self._status_summary:
            blocks.append(f"Statuses other than ok: {self._status_summary}.")
        if self._failed_weight_reason:
            blocks.append(self._failed_weight_reason)
        return [*blocks, *self._inherited_caveats]
