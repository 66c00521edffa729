"""Update the fits of linear models when terms are added or dropped."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int

from jaxsel.fitting.problem import Problem
from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.moves import TermMasks, to_packed_indices
from jaxsel.solvers.gram import ColumnScan, Proposal


class TermUpdater:
    """Translates switches of terms into switches of columns, for the `FitUpdater` in `fits`.

    Only the terms marked in `is_in_block` can be switched. Callers create a new updater for each block, so that
    rounding errors do not accumulate. Updates whose condition number exceeds `condition_limit` have a NaN rss.
    """

    def __init__(
        self,
        problem: Problem,
        models: TermMasks,
        is_in_block: Bool[np.ndarray, " terms"],
        condition_limit: float,
        context: SearchContext,
    ) -> None:
        solver = problem.gram_solver
        assert solver is not None
        coding = problem.design.coding
        is_switchable = is_in_block & ~coding.has_variable_coding  # switching those recodes other terms' columns
        block = np.flatnonzero(np.append(is_switchable, False)[coding.term_of_column] & solver.scaling.is_usable)
        self._column_terms = coding.term_of_column[block]
        self._unswitchable_terms = np.flatnonzero(~is_switchable)
        columns = problem.get_columns(to_packed_indices(models))
        self.fits = solver.create_updater(columns, block, condition_limit, context.map)

    def propose(
        self,
        model_indices: Int[np.ndarray, " proposals"],
        models: Bool[np.ndarray, "proposals terms"],
        switches: Bool[np.ndarray, "proposals terms"],
    ) -> Proposal:
        """Return the fits of `model_indices`, whose terms are now `models`, after `switches`."""
        proposal = self.fits.propose(model_indices, models[:, self._column_terms], switches[:, self._column_terms])
        proposal.rss[switches[:, self._unswitchable_terms].any(1)] = np.nan
        return proposal

    def create_scan(self, terms: Int[np.ndarray, " steps"]) -> ColumnScan:
        """Return a scan that switches each of `terms` in turn. Each must have exactly one column."""
        return self.fits.create_scan(np.searchsorted(self._column_terms, terms))
