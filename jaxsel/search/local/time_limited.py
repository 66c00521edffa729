"""The base class of the searches that do not fit every model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.moves import TermMasks, to_packed_indices

SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class TimeLimitedSearch(Search):
    """A search that stops after `time_limit` seconds or `max_hours`, whichever comes first."""

    time_limit: float = np.inf

    @property
    def rules(self) -> Constraints:
        assert isinstance(self.source, Constraints)
        return self.source

    def create_context(self) -> SearchContext:
        """Return a context whose timeout starts now."""
        return SearchContext(min(self.time_limit, SECONDS_PER_HOUR * self.max_hours), self.resources.progress)

    def create_list_search(self, models: TermMasks) -> Search:
        """Return the exhaustive search of `models`, without a time limit."""
        return Search(
            problem=self.problem,
            criterion=self.criterion,
            source=ListedModels(to_packed_indices(models)),
            resources=self.resources,
            log_prior=self.log_prior,
        )
