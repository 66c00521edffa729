"""Fit and score the models that a search generates while it runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.design.coding import to_indices
from jaxsel.fitting.planner import should_compile
from jaxsel.search.criteria import InformationCriterion
from jaxsel.search.exhaustive.job import compute_scores
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.moves import TermMasks
from jaxsel.search.local.term_updater import TermUpdater
from jaxsel.search.prior import compute_prior_penalty
from jaxsel.solvers.fits import ColumnIndices, FitBatch, Status, split_into_batches

MAX_COUNTED_TERMS = 100  # caps the exponent in estimates of a number of models, so that they do not overflow
_SECONDS_PER_TASK = 0.03
_SMALL_BATCH_SIZE = 16  # models
_MAX_TYPICAL_SIZE = 100  # columns of the model from which costs are estimated


class Fitter:
    """Fits models for `search`. `expected_fit_count` is an estimate of their number, for the decision to compile."""

    def __init__(self, search: Search, expected_fit_count: float) -> None:
        problem = search.problem
        solver = problem.solver
        self.problem = problem
        self.criterion = search.criterion
        self.prior_penalty = compute_prior_penalty(search.log_prior, problem.term_count)  # by number of terms
        self.fit_count = 0
        self.failed_count = 0
        self._count_lock = threading.Lock()
        self._small_batch_problem = problem.for_stepping(_SMALL_BATCH_SIZE)

        typical_size = min(problem.term_widths.sum() / 2, solver.row_count, _MAX_TYPICAL_SIZE) + 1
        numpy_seconds = expected_fit_count * solver.estimate_seconds(typical_size, False)
        # A Gram solver has a kernel for each model size, and these searches visit too many sizes.
        self.compiled = problem.gram_solver is None and should_compile(numpy_seconds)
        self._solver_batch_size = solver.get_batch_size(self.compiled)
        models_per_task = int(_SECONDS_PER_TASK / solver.estimate_seconds(typical_size, self.compiled))
        self.batch_size = max(models_per_task // self._solver_batch_size, 1) * self._solver_batch_size

    def fit(self, columns: ColumnIndices) -> Iterator[FitBatch]:
        """Fit the models with `columns`. Their covariances may be approximate."""
        # A compiled call takes as long for one model as for a full batch.
        problem = self.problem if 2 * len(columns) > self._solver_batch_size else self._small_batch_problem
        for fits in problem.fit_columns(columns, self.compiled):
            with self._count_lock:
                self.fit_count += len(fits.model_indices)
                self.failed_count += int((fits.status == Status.FAILED).sum())
            yield fits

    def compute_scores(self, models: TermMasks, context: SearchContext) -> Float[np.ndarray, " models"]:
        """Return the scores of `models`, including the prior. A model that cannot be ranked scores infinity."""
        scores = self.prior_penalty[models.sum(1)]

        def score_batch(indices: np.ndarray) -> None:
            for fits in self.fit(self.problem.get_columns(to_indices(models[indices]))):
                scores[indices[fits.model_indices]] += compute_scores(self.criterion, self.problem, fits)[0]

        context.map(score_batch, split_into_batches(np.arange(len(models)), self.batch_size))
        return scores

    def score_rss(self, rss: np.ndarray, rank: np.ndarray, term_counts: np.ndarray) -> np.ndarray:
        """Return the scores, including the prior, of linear models with a standardised `rss`. NaN propagates."""
        if isinstance(self.criterion, InformationCriterion):  # the sampler's inner loop
            scores = self.problem.row_count * np.log(rss) + self._unit_rss_scores.take(rank, mode="clip")
        else:
            scores = np.where(np.isnan(rss), np.nan, self._apply_criterion(rss, rank))
        return scores + self.prior_penalty[term_counts]

    def score_neighbors(
        self, models: TermMasks, list_moves: Callable[[np.ndarray], TermMasks], context: SearchContext
    ) -> tuple[Bool[np.ndarray, "neighbors terms"], Float[np.ndarray, " neighbors"]]:
        """Return the neighbours that `list_moves` gives for each of `models`, and their scores."""
        moves_by_model = [list_moves(model) for model in models]
        origins = np.repeat(np.arange(len(models)), [len(moves) for moves in moves_by_model])
        switches = np.concatenate(moves_by_model)
        neighbors = models[origins] ^ switches
        scores = np.full(len(neighbors), np.nan)
        solver = self.problem.gram_solver
        if len(neighbors) and solver is not None:
            updater = TermUpdater(self.problem, models, np.asarray(switches.any(0)), solver.condition_limit, context)
            proposal = updater.propose(origins, models[origins], switches)
            scores = self.score_rss(proposal.rss, proposal.rank, neighbors.sum(1))
        needs_fit = np.isnan(scores)
        scores[needs_fit] = self.compute_scores(neighbors[needs_fit], context)
        return neighbors, scores

    @cached_property
    def _unit_rss_scores(self) -> np.ndarray:
        """The criterion at an rss of 1, for each rank."""
        rank = np.arange(len(self.problem.design.coding.names) + 1)
        return self._apply_criterion(np.ones(len(rank)), rank)

    def _apply_criterion(self, rss: np.ndarray, rank: np.ndarray) -> np.ndarray:
        solver = self.problem.gram_solver
        assert solver is not None
        return compute_scores(self.criterion, self.problem, solver.compute_statistics(rss, rank))[0]
