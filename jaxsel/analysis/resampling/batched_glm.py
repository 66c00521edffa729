"""Select among GLMs in a whole batch of replicates at once."""

from __future__ import annotations

import numpy as np

from jaxsel.analysis.resampling.choices import BatchChoice, create_batch_choice
from jaxsel.design.coding import TermIndices
from jaxsel.fitting.replicates.batches import SharedDesignBatch
from jaxsel.fitting.replicates.glm import GlmReplicateFitter, supports_glm_replicates
from jaxsel.search.criteria import InformationCriterion
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.prior import compute_prior_penalty


class BatchedGlmSearch:
    """Runs `search`, whose models are `term_indices`, on many replicates with one compiled kernel."""

    def __init__(self, search: Search, term_indices: TermIndices) -> None:
        assert isinstance(search.criterion, InformationCriterion)
        self._problem = search.problem
        self._criterion = search.criterion
        self._term_indices = term_indices
        term_counts = (term_indices >= 0).sum(1)
        self._prior_penalty = compute_prior_penalty(search.log_prior, search.problem.term_count)[term_counts]
        self._fitter = GlmReplicateFitter(search.problem, term_indices)

    @staticmethod
    def is_applicable(search: Search) -> bool:
        """Return whether the kernel can fit the models of `search`, and their loss and rank give its criterion."""
        return isinstance(search.criterion, InformationCriterion) and supports_glm_replicates(search.problem)

    def choose_best(self, batch: SharedDesignBatch) -> BatchChoice | None:
        """Return the best model of each replicate of `batch` in which all models converge, or None if there is none."""
        fits = self._fitter.fit(batch)
        penalty = self._criterion.compute_replicate_penalty(self._fitter.rank, fits.row_count)
        score = 2 * self._criterion.slope * fits.loss + penalty + self._prior_penalty
        replicate_indices = np.flatnonzero(fits.is_converged & (score.min(1) < np.inf))
        if not len(replicate_indices):
            return None
        best_indices = score[replicate_indices].argmin(1)
        best_fits = self._fitter.select_fits(fits, replicate_indices, best_indices)
        return create_batch_choice(self._problem, replicate_indices, self._term_indices[best_indices], best_fits)
