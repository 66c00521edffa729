"""The best models that branch and bound found, and the state of their proof."""

from __future__ import annotations

import warnings
from functools import cached_property

import numpy as np
import pandas as pd

from jaxsel.errors import JaxselError, JaxselWarning
from jaxsel.output import text
from jaxsel.output.views import SearchView
from jaxsel.results.extras import ExtraColumns
from jaxsel.results.partial_selection import PartialSelection
from jaxsel.results.selection import MAX_TABLE_ROWS, Selection
from jaxsel.search.accumulator import EACH_SIZE
from jaxsel.search.bound.search import BranchAndBoundSearch, Proof
from jaxsel.search.outcome import BoundOutcome, has_reached_max_hours, is_complete, run_branch_and_bound

_KEEP_GROWTH_FACTOR = 8  # for a subset that extends past the table
_MIN_EXTENDED_KEEP = 256


class Bounded(PartialSelection):
    """The best `keep` models. Weights, importance and averages cover these models only.

    Attributes:
        proven: Whether the search finished, so that no other model beats any row of the table.
        n_proven: How many of the first rows are known to be the best of all models.
        gap: The most by which any model's criterion could beat the first row's.
        n_nodes: The number of sets of models that were bounded.
    """

    _full_search: BranchAndBoundSearch

    def __init__(self, outcome: BoundOutcome, extras: ExtraColumns) -> None:
        super().__init__(outcome, extras)
        self.proven = is_complete(outcome.proof)
        self.n_proven = outcome.proven_count
        self.gap = outcome.optimality_gap
        self.n_nodes = outcome.proof.node_count
        self._has_all_models = outcome.has_all_models

    def subset(self, *, delta: float | None = None, weight: float | None = None, top: int | None = None) -> Selection:
        """Return the best models. `weight` is a share of the table's.

        A `delta` or `top` that reaches past the table repeats the search.
        """
        subset = super().subset(delta=delta, weight=weight, top=top)
        is_within_table = len(subset) < len(self) or top == len(self) or weight is not None
        if is_within_table or self._has_all_models or not self.proven:
            return subset
        if len(self) >= MAX_TABLE_ROWS:
            raise JaxselError(f"This set has over {MAX_TABLE_ROWS:,} models. Narrow it.")
        keep = max(_KEEP_GROWTH_FACTOR * len(self), _MIN_EXTENDED_KEEP)
        outcome = run_branch_and_bound(self._full_search, min(keep, top or MAX_TABLE_ROWS, MAX_TABLE_ROWS))
        warn_of_timeout(self._full_search, outcome.proof)
        # The extended table is never shown, so only its subset evaluates the extra columns.
        extended = Bounded(outcome, self._extras._replace(values={}))
        return extended.subset(delta=delta, top=top)

    @cached_property
    def _proof_by_size(self) -> Proof:
        proof = self._full_search.prove(EACH_SIZE)
        warn_of_timeout(self._full_search, proof)
        return proof

    def _build_best_by_size(self) -> pd.DataFrame:
        if self._has_all_models:
            return super()._build_best_by_size()
        proof = self._proof_by_size
        ranking = self._rank_models(proof.models)
        table = self._build_table_with_extras(ranking)
        if is_complete(proof):
            return table
        term_counts = (ranking.term_indices >= 0).sum(1)
        gaps = np.maximum(ranking.score - proof.lower_bounds[term_counts], 0)
        return table.assign(proven=gaps == 0, gap=gaps)

    def _create_search_view(self) -> SearchView:
        return SearchView(method="bound", constraints=self._full_search.rules, is_proven=self.proven)

    def _format_title(self) -> str:
        return (
            f"The best {super()._format_title()}"
            if self.proven
            else f"The best found in time: {super()._format_title()}"
        )

    def _list_caveats(self) -> list[str]:
        if self.proven:
            return []
        state = (
            f"The first {text.format_count(self.n_proven, 'row')} of {len(self):,} cannot be beaten; the rest may be."
            if self.n_proven
            else f"A model that was not reached could beat the best by up to {self.gap:.3g} (the optimality gap)."
        )
        return [f"The search was stopped before it finished. {state}"]

    def _list_notes(self) -> list[str]:
        notes = self._list_caveats() or [f"Proven by branch and bound, in {text.format_count(self.n_nodes, 'node')}."]
        if self._mixture is not None and not self._has_all_models:
            notes.append(
                "Weights, importance and averages cover these models only; search='sample' estimates them for all."
            )
        return notes


def warn_of_timeout(search: BranchAndBoundSearch, proof: Proof) -> None:
    """Warn if `search` reached `max_hours` before it completed `proof`."""
    if has_reached_max_hours(search, proof):
        message = "Branch and bound reached `max_hours`, so its models are not proven best."
        warnings.warn(message, JaxselWarning, stacklevel=3)
