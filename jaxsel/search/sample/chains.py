"""Independent Markov chains that advance in lockstep. Each visits models in proportion to exp(-score / 2)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.fitter import Fitter
from jaxsel.search.local.moves import Moves, TermMasks
from jaxsel.search.local.term_updater import TermUpdater
from jaxsel.search.local.top_models import compute_model_keys
from jaxsel.search.sample import proposals
from jaxsel.search.sample.proposals import MoveProposal

# A model that cannot be ranked scores this times (terms + 1), so that a chain on one moves towards fewer terms.
UNRANKED_SCORE = 1e15

_MIN_BLOCK_COLUMNS = 48
_MAX_BLOCK_GROWTH = 3  # the largest block, as a multiple of the smallest
_TUNING_SWEEPS = 4  # in which the block size adapts; all are within the warm-up
_TERMS_PER_SWAP = 8  # a block gets one swap proposal for about this many terms
_MULTI_FLIPS_PER_BLOCK = 2
_LAZY_STEP_PROBABILITY = 0.1  # of rejecting a move between tied models, which would otherwise alternate periodically
_MAX_INVALID_CHAINS = 2  # whose updates are inaccurate, before the updater is rebuilt
_MAX_CACHED_SCORES = 2**18
_REDUNDANT_VARIANCE_INFLATION = 1e8

# A chain needs its scores to four decimals only, so it tolerates a larger condition number than a table does.
_MAX_CONDITION = 1e8
_MAX_ERROR_AMPLIFICATION = 1e11  # the condition number times the row count


class Visits(NamedTuple):
    """Models that chains have moved to."""

    models: Bool[np.ndarray, "visits terms"]
    scores: Float[np.ndarray, " visits"]
    chain_indices: Int[np.ndarray, " visits"]


class Chains:
    """One chain for each of `initial_models`. `visits` accumulates their accepted moves until a reader clears it."""

    def __init__(
        self, fitter: Fitter, moves: Moves, initial_models: TermMasks, rng: np.random.Generator, context: SearchContext
    ) -> None:
        problem = fitter.problem
        self.models = initial_models.copy()
        self._problem = problem
        self._fitter = fitter
        self._moves = moves
        self._rng = rng
        self._context = context
        self._score_cache: dict[int | bytes, float] = {}
        self._block_columns = _MIN_BLOCK_COLUMNS
        self._sweep_count = 0
        is_simple = (problem.term_widths == 1) & ~moves.is_dependent & ~problem.design.coding.has_variable_coding
        self._is_scannable = is_simple & (problem.gram_solver is not None)

        self._updater = self._create_updater(moves.movable_terms[:0])
        scores = np.full(len(self.models), np.nan)
        if self._updater is not None:
            scores = fitter.score_rss(self._updater.fits.rss, self._updater.fits.rank, self.models.sum(1))
        self.scores = self._fill_missing_scores(scores, self.models)
        self.visits = [Visits(models=initial_models, scores=self.scores.copy(), chain_indices=np.arange(len(scores)))]

    @np.errstate(all="ignore")  # an inaccurate update yields NaN, and the model is then refitted
    def run_sweep(self) -> Float[np.ndarray, "chains terms"] | None:
        """Propose to switch every term once. Return None on timeout.

        Otherwise return each term's probability given the other terms at that step. Its mean is the term's
        importance, and its variance is far smaller than that of the term's indicator (Rao-Blackwellisation).
        """
        moves = self._moves
        probabilities = self.models.astype(float)
        self._sweep_count += 1
        if self._sweep_count <= _TUNING_SWEEPS:  # each block inverts the models' Gram matrices, so scale it to them
            median_columns = np.median(self.models @ self._problem.term_widths)
            max_columns = _MAX_BLOCK_GROWTH * _MIN_BLOCK_COLUMNS
            self._block_columns = int(np.clip(median_columns, _MIN_BLOCK_COLUMNS, max_columns))

        for block in proposals.sample_blocks(moves, self._block_columns, self._rng):
            terms = moves.movable_terms[block]
            self._updater = self._create_updater(terms)
            self._run_compound_moves(block)
            is_scannable = self._is_scannable[terms]
            steps = itertools.chain(self._flip_terms(terms[~is_scannable]), self._scan_terms(terms[is_scannable]))
            for term, probability in steps:
                if self._context.is_timed_out:
                    return None
                probabilities[:, term] = probability
        return probabilities[:, moves.groups.argmax(1)] if moves.has_dependencies else probabilities

    @cached_property
    def _is_redundant(self) -> Bool[np.ndarray, " terms"]:
        """Which one-column terms of a linear model are almost linear combinations of the other terms."""
        solver = self._problem.gram_solver
        assert solver is not None
        coding = self._problem.design.coding
        variance_inflation = solver.compute_variance_inflation(coding.global_column_count)
        return variance_inflation[coding.starts[: coding.term_count]] > _REDUNDANT_VARIANCE_INFLATION

    def _create_updater(self, terms: np.ndarray) -> TermUpdater | None:
        """Return an updater of the current models in which `terms` can be switched, or None without a Gram solver."""
        solver = self._problem.gram_solver
        if solver is None:
            return None
        condition_limit = min(_MAX_CONDITION, _MAX_ERROR_AMPLIFICATION / solver.row_count)
        is_in_block = self._moves.groups[terms].any(0)
        return TermUpdater(self._problem, self.models, is_in_block, condition_limit, self._context)

    def _run_compound_moves(self, block: np.ndarray) -> None:
        """Run the proposals that switch several terms of `block`, which indexes the movable terms."""
        moves = self._moves
        terms = moves.movable_terms[block]
        swap_weights = proposals.compute_swap_weights(moves, block)
        for _ in range(-(-(len(block) - 1) // _TERMS_PER_SWAP)):
            self._run_step(proposals.propose_swap(moves, self.models, terms, swap_weights, self._rng))
        if moves.has_dependencies:
            for _ in range(_MULTI_FLIPS_PER_BLOCK):
                self._run_step(proposals.propose_multi_flip(moves, self.models, terms, self._rng))
        if moves.groups[terms].sum() > len(terms):
            self._run_step(proposals.propose_uneven_swap(moves, self.models, terms, self._rng))

    def _flip_terms(self, terms: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Propose to switch each of `terms` in turn, and yield it with its conditional probability in each chain."""
        for term in terms.tolist():
            was_present = self.models[:, term].copy()
            switches = np.broadcast_to(self._moves.groups[term], self.models.shape)
            yield term, _compute_inclusion_probability(was_present, self._run_step(MoveProposal(switches=switches)))

    def _scan_terms(self, terms: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Do as `_flip_terms`, faster, for one-column `terms` of a linear model that have no dependencies."""
        if not len(terms):
            return
        if self._updater is not None and self._updater.fits.invalid_count > _MAX_INVALID_CHAINS:
            self._updater = self._create_updater(terms)
        assert self._updater is not None
        terms = terms[np.argsort(self._is_redundant[terms], kind="stable")]  # those invalidate updates, so go last
        scan = self._updater.create_scan(terms)
        constraints = self._moves.constraints
        sizes = self.models.sum(1)
        for term in terms.tolist():
            was_present = self.models[:, term].copy()
            proposed = self.models.copy()
            proposed[:, term] = ~was_present
            proposed_sizes = sizes + np.where(was_present, -1, 1)
            rss, rank = scan.propose()
            scores = self._fitter.score_rss(rss, rank, proposed_sizes)
            is_admissible = (constraints.min_terms <= proposed_sizes) & (proposed_sizes <= constraints.max_terms)
            log_odds, is_accepted = self._accept_or_reject(proposed, scores, is_admissible)
            scan.accept(is_accepted)
            sizes = np.where(is_accepted, proposed_sizes, sizes)
            yield term, _compute_inclusion_probability(was_present, log_odds)

    def _run_step(self, move: MoveProposal) -> Float[np.ndarray, " chains"]:
        """Run one Metropolis-Hastings step with `move` in every chain, and return its log acceptance ratios."""
        proposed = self.models ^ move.switches
        scores = np.full(len(proposed), np.nan)
        is_admissible = self._moves.is_admissible(proposed) & move.switches.any(1)
        indices = np.flatnonzero(is_admissible)
        if self._updater is None or not len(indices):
            return self._accept_or_reject(proposed, scores, is_admissible, move.log_hastings_ratio)[0]
        update = self._updater.propose(indices, self.models[indices], move.switches[indices])
        scores[indices] = self._fitter.score_rss(update.rss, update.rank, proposed[indices].sum(1))
        log_odds, is_accepted = self._accept_or_reject(proposed, scores, is_admissible, move.log_hastings_ratio)
        self._updater.fits.accept(update, is_accepted[indices])
        return log_odds

    def _accept_or_reject(
        self,
        proposed: TermMasks,
        scores: np.ndarray,
        is_admissible: np.ndarray,
        log_hastings_ratio: np.ndarray | float = 0,
    ) -> tuple[Float[np.ndarray, " chains"], Bool[np.ndarray, " chains"]]:
        """Move each chain to `proposed` with probability min(1, r) (1 - lazy * min(r, 1 / r)).

        Returns log r, and which chains moved. Admissible models whose `scores` are NaN are fitted first.
        """
        if not np.isfinite(scores[is_admissible]).all():
            scores[is_admissible] = self._fill_missing_scores(scores[is_admissible], proposed[is_admissible])
        log_odds = np.where(is_admissible, log_hastings_ratio + (self.scores - scores) / 2, -np.inf)
        smaller_odds = np.exp(-np.abs(log_odds))
        probability = np.where(log_odds > 0, 1, smaller_odds) * (1 - _LAZY_STEP_PROBABILITY * smaller_odds)
        is_accepted = self._rng.random(len(scores)) < probability
        indices = np.flatnonzero(is_accepted)
        visits = Visits(models=proposed[indices], scores=scores[indices], chain_indices=indices)
        self.visits.append(visits)
        self.models[indices] = visits.models
        self.scores[indices] = visits.scores
        return log_odds, is_accepted

    def _fill_missing_scores(self, scores: np.ndarray, models: TermMasks) -> np.ndarray:
        """Return finite `scores`: fit the `models` whose scores are NaN, and replace infinite ones."""
        is_missing = np.isnan(scores)
        scores[is_missing] = self._compute_cached_scores(models[is_missing])
        return np.where(scores < np.inf, scores, UNRANKED_SCORE * (1 + models.sum(1)))

    def _compute_cached_scores(self, models: TermMasks) -> np.ndarray:
        if len(self._score_cache) > _MAX_CACHED_SCORES:
            self._score_cache.clear()
        keys = compute_model_keys(models).tolist()
        uncached = {key: index for index, key in enumerate(keys) if key not in self._score_cache}
        if uncached:
            scores = self._fitter.compute_scores(models[list(uncached.values())], self._context)
            self._score_cache.update(zip(uncached, scores.tolist()))
        return np.array([self._score_cache[key] for key in keys])


def _compute_inclusion_probability(
    was_present: Bool[np.ndarray, " chains"], log_odds: Float[np.ndarray, " chains"]
) -> Float[np.ndarray, " chains"]:
    """Return a term's conditional probability, given the `log_odds` of switching it from `was_present`."""
    return 1 / (1 + np.exp(np.where(was_present, log_odds, -log_odds)))
