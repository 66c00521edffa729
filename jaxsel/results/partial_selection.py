"""Selections that hold only some of the admissible models, and say so."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from jaxsel.output import text
from jaxsel.results.average import Average
from jaxsel.results.exhaustive_selection import ExhaustiveSelection
from jaxsel.results.extras import ExtraColumns
from jaxsel.search.accumulator import Ranking
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.local.moves import TermMasks
from jaxsel.search.local.time_limited import TimeLimitedSearch
from jaxsel.search.outcome import BoundOutcome, SampleOutcome


class PartialSelection(ExhaustiveSelection):
    """The table's models are fitted again as a list, so their numbers are those of an exhaustive search."""

    def __init__(self, outcome: BoundOutcome | SampleOutcome, extras: ExtraColumns) -> None:
        super().__init__(outcome, extras)
        self._full_search: TimeLimitedSearch = outcome.full_search

    @abstractmethod
    def _list_notes(self) -> list[str]:
        """Return the printout's sentences on which models the results cover."""

    def average(self, weights: str = "criterion", **options: Any) -> Average:
        """Average the models. Stacking and jackknife weights are shared among the table's models."""
        if weights in ("stacking", "jackknife"):
            return self._restrict_to(self._ranking).average(weights, **options)
        return super().average(weights, **options)

    def _get_repeated_search(self) -> Search:
        return self._full_search

    def _rank_models(self, models: TermMasks) -> Ranking:
        return self._full_search.create_list_search(models).run(len(models)).ranking

    def _build_text_blocks(self) -> list[text.TextBlock]:
        return [*super()._build_text_blocks(), *self._list_notes()]
