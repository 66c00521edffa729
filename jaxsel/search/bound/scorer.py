"""Convert bounds on fits into bounds on scores, and prune the nodes that cannot improve on the best models."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.search.bound.nodes import Nodes, select_rows
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.local.fitter import Fitter
from jaxsel.search.local.top_models import TopModels
from jaxsel.solvers.fits import FitStatistics

# A bound this close to the cutoff counts as a tie. Ties are pruned, because they can be too many to visit.
_ABSOLUTE_TIE_TOLERANCE = 1e-7  # only for criteria on the scale of -2 loglik
_RELATIVE_TIE_TOLERANCE = 1e-12


class Scorer:
    """Scores bounds by the criterion and prior of `fitter`, and compares them with the cutoffs of `top_models`."""

    def __init__(self, fitter: Fitter, constraints: Constraints, top_models: TopModels) -> None:
        self.problem = fitter.problem
        self._criterion = fitter.criterion
        self._top_models = top_models
        self._absolute_tolerance = _ABSOLUTE_TIE_TOLERANCE if fitter.criterion.has_model_weights else 0.0
        sizes = np.arange(len(fitter.prior_penalty))
        is_admissible = (constraints.min_terms <= sizes) & (sizes <= constraints.max_terms)
        self._size_penalty = np.where(is_admissible, fitter.prior_penalty, np.inf)

    @np.errstate(all="ignore")
    def compute_lower_bounds(
        self, best_fits: FitStatistics, included_count: Int[np.ndarray, " nodes"], free_count: Int[np.ndarray, " nodes"]
    ) -> Float[np.ndarray, "nodes added"]:
        """Return the scores of `best_fits`, whose fields broadcast to (nodes, number of free terms added).

        A score is infinite where no admissible model adds that many terms, or where none can be ranked.
        """
        shape = best_fits.rank.shape
        flat_fits = FitStatistics._make(
            (field if field.shape == shape else np.broadcast_to(field, shape)).ravel() for field in best_fits
        )
        added_count = np.arange(shape[1])
        scores = self._criterion.score(self.problem, flat_fits).reshape(shape)
        scores = scores + self._size_penalty.take(included_count[:, None] + added_count, mode="clip")
        return np.where((added_count <= free_count[:, None]) & (scores < np.inf), scores, np.inf)

    def can_improve(
        self, lower_bounds: Float[np.ndarray, "nodes added"], included_count: Int[np.ndarray, " nodes"]
    ) -> Bool[np.ndarray, "nodes added"]:
        """Return which `lower_bounds` are below the cutoff for their model size by more than the tie tolerance."""
        cutoffs = self._top_models.cutoffs
        tolerance = self._absolute_tolerance + _RELATIVE_TIE_TOLERANCE * np.abs(np.where(cutoffs < np.inf, cutoffs, 0))
        sizes = included_count[:, None] + np.arange(lower_bounds.shape[1])
        return lower_bounds < (cutoffs - tolerance).take(sizes, mode="clip")

    def prune_nodes(self, nodes: Nodes) -> Nodes:
        """Return those of `nodes` that may contain one of the best models."""
        kept = np.flatnonzero(self.can_improve(nodes.lower_bounds, nodes.included_count).any(1))
        return nodes if len(kept) == nodes.node_count else select_rows(nodes, kept)
