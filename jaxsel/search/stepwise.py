"""Stepwise selection. Each step fits the neighbours of the current model as one batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.design.coding import to_indices
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.likelihood_ratio import NestedTests, compute_nested_tests
from jaxsel.fitting.inference.wald import FTests, compute_move_tests
from jaxsel.fitting.planner import should_compile
from jaxsel.fitting.problem import Problem
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.criteria import Criterion, InformationCriterion
from jaxsel.search.exhaustive.job import compute_scores
from jaxsel.search.local.moves import TermMasks, find_term_groups
from jaxsel.solvers.fits import FitStatistics, Status, collect_statistics

TermMask = Bool[np.ndarray, " terms"]

_TIE_TOLERANCE = 1e-7  # on the score
_TIE_REFERENCE_SCORE = 100  # below this magnitude of the score, the tolerance shrinks in proportion
_PRUNING_TOLERANCE = 1e-4  # on the score; covers the convergence error of the fits that give the bounds
_STEP_BATCH_SIZE = 8  # models
_EXPECTED_RUN_COUNT = 2  # stepwise searches are often repeated, which amortises their compilation


class StepRecord(NamedTuple):
    """A model on the path. `test` has the statistic and p-value of the move to it, if tests choose the moves."""

    terms: TermMask
    fit: FitStatistics
    score: float
    test: dict[str, Any]


class _ScoredMoves(NamedTuple):
    moves: Bool[np.ndarray, "moves terms"]  # the terms that each move switches
    fits: FitStatistics
    scores: Float[np.ndarray, " moves"]


class _Choice(NamedTuple):
    move_index: int
    is_improvement: bool
    test: dict[str, Any]


class StepwiseSearch:
    """Chooses each move by `criterion`, or by `test` at the level `alpha` if `test` is not None."""

    def __init__(
        self, problem: Problem, rules: Constraints, criterion: Criterion, test: str | None, alpha: float
    ) -> None:
        self.global_problem = problem
        self.rules = rules
        self.criterion = criterion
        self.test = test
        self.alpha = alpha
        self._groups = find_term_groups(rules)
        # For each term, an upper bound on the log-likelihood of any subset of `_bounded_terms` without that term.
        self._drop_loglik_bounds = np.full(problem.term_count, np.inf)
        self._bounded_terms = rules.is_possible

        fit_count = _EXPECTED_RUN_COUNT * problem.term_count**2 / 2
        numpy_seconds = fit_count * problem.estimate_seconds(float(problem.term_widths.sum()), compiled=False)
        self.compiled = problem.gram_solver is None and should_compile(numpy_seconds)
        self.problem = problem.for_stepping(_STEP_BATCH_SIZE)

    def with_problem(self, problem: Problem) -> "StepwiseSearch":
        """Return the same search on `problem`, a replicate."""
        return StepwiseSearch(problem, self.rules, self.criterion.with_problem(problem), self.test, self.alpha)

    def simplify(self, terms: TermMask, limit: float) -> TermMask:
        """Return `terms` after repeatedly dropping the least useful one, while the score stays at most `limit`."""
        current = self._fit_model(terms)
        while True:
            moves, _ = self._list_moves(current.terms, "backward")
            successor = self._take_best_move(current, moves, is_forced=True)
            if successor is None or successor.score > limit:
                return current.terms
            current = successor

    def iterate_steps(self, direction: str) -> Iterator[StepRecord]:
        """Yield the initial model for `direction`, and then the model after each step."""
        current = self._fit_initial_model(direction)
        visited = set()
        while True:
            yield current
            visited.add(current.terms.tobytes())
            moves, is_forced = self._list_moves(current.terms, direction)
            moves = moves[[terms.tobytes() not in visited for terms in moves ^ current.terms]]
            successor = self._take_best_move(current, moves, is_forced)
            if successor is None:
                if is_forced:
                    raise JaxselError("The steps cannot reach a model that meets all the constraints.")
                return
            current = successor

    def _fit_initial_model(self, direction: str) -> StepRecord:
        initial = self._fit_model(self.rules.is_fixed if direction == "forward" else self.rules.is_possible)
        if initial.score == np.inf and direction == "both":
            initial = self._fit_model(self.rules.is_fixed)
        if initial.score == np.inf:
            advice = " Use direction='forward', or fewer terms." if direction == "backward" else ""
            raise JaxselError(f"The first model cannot be ranked: {Status(initial.fit.status[0]).label}.{advice}")
        return initial

    def _list_moves(self, terms: TermMask, direction: str) -> tuple[TermMasks, bool]:
        """Return the moves from `terms`, and whether a move is forced because `terms` violates a constraint."""
        constraints = self.rules
        groups = self._groups
        size = terms.sum()
        group_sizes = groups.sum(1)
        is_first_of_group = groups.argmax(1) == np.arange(len(terms)) if len(terms) else terms
        is_required = (constraints.requires.T & terms & ~groups).any(1)
        is_excluded = (constraints.excludes & terms).any(1)
        lacks_requirement = (constraints.requires & ~terms & ~groups).any(1)

        can_drop = is_first_of_group & terms & ~constraints.is_fixed & ~is_required
        can_drop &= size - group_sizes >= constraints.min_terms
        can_add = is_first_of_group & ~terms & constraints.is_possible & ~is_excluded & ~lacks_requirement
        can_add &= size + group_sizes <= constraints.max_terms
        if (is_excluded & terms).any():
            return groups[can_drop & is_excluded], True
        if size > constraints.max_terms:
            return groups[can_drop], True
        if size < constraints.min_terms:
            return groups[can_add], True
        if direction == "both":
            return groups[can_drop | can_add], False
        return groups[can_add if direction == "forward" else can_drop], False

    def _take_best_move(self, current: StepRecord, moves: TermMasks, is_forced: bool) -> StepRecord | None:
        """Return the model after the best of `moves`, or None if it is no improvement and not `is_forced`."""
        if not len(moves):
            return None
        if self._can_prune_moves:
            scored = self._score_competitive_moves(current, moves, is_forced)
        else:
            scored = self._score_moves(current, moves)
        is_drop = (scored.moves & current.terms).any(1)
        choose_move = self._choose_by_score if self.test is None else self._choose_by_test
        choice = choose_move(current, scored, is_drop)
        index = choice.move_index
        if scored.scores[index] == np.inf or not (choice.is_improvement or is_forced):
            return None
        return StepRecord(
            terms=current.terms ^ scored.moves[index],
            fit=FitStatistics._make(field[[index]] for field in scored.fits),
            score=scored.scores[index],
            test=choice.test,
        )

    def _choose_by_score(self, current: StepRecord, scored: _ScoredMoves, is_drop: np.ndarray) -> _Choice:
        # A tie goes to the smaller model, so that a redundant term is dropped and never added.
        tolerance = _TIE_TOLERANCE * min(abs(current.score) / _TIE_REFERENCE_SCORE, 1)
        costs = scored.scores + np.where(is_drop, -tolerance, tolerance)
        index = int(np.argmin(costs))
        return _Choice(move_index=index, is_improvement=bool(costs[index] <= current.score), test={})

    def _choose_by_test(self, current: StepRecord, scored: _ScoredMoves, is_drop: np.ndarray) -> _Choice:
        tests = self._test_moves(current, scored, is_drop)
        p_values = np.where(tests.df > 0, tests.p_value, 1)
        costs = np.where(is_drop, self.alpha - p_values, p_values - self.alpha)
        costs = np.where(np.isfinite(costs) & (scored.scores < np.inf), costs, np.inf)
        # Justified drops precede additions. The statistic breaks ties between p-values that underflow.
        is_justified_drop = is_drop & (costs < 0)
        index = int(np.lexsort((np.where(is_drop, 1, -1) * tests.statistic, costs, ~is_justified_drop))[0])
        test = {"statistic": tests.statistic[index], "p_value": tests.p_value[index]}
        return _Choice(move_index=index, is_improvement=bool(costs[index] < 0), test=test)

    def _test_moves(self, current: StepRecord, scored: _ScoredMoves, is_drop: np.ndarray) -> NestedTests | FTests:
        assert self.test is not None
        field_pairs = list(zip(scored.fits, current.fit))
        smaller = FitStatistics._make(np.where(is_drop, after, before) for after, before in field_pairs)
        larger = FitStatistics._make(np.where(is_drop, before, after) for after, before in field_pairs)
        if self.test == "F" and self.global_problem.design.random:
            model = FittedModel(self.global_problem, np.flatnonzero(current.terms))
            return compute_move_tests(model, scored.moves ^ current.terms, smaller, larger)
        return compute_nested_tests(self.problem, smaller, larger, self.test)

    def _score_moves(self, current: StepRecord, moves: TermMasks) -> _ScoredMoves:
        """Score all `moves`: by updating the fit of `current` if that is accurate, and otherwise by refitting."""
        fits = self._update_fit(current.terms, moves)
        if fits is None:
            fits, scores = self._fit_models(moves ^ current.terms)
        else:
            scores = compute_scores(self.criterion, self.problem, fits)[0]
        return _ScoredMoves(moves=moves, fits=fits, scores=scores)

    def _update_fit(self, terms: TermMask, moves: TermMasks) -> FitStatistics | None:
        """Return the statistics of the model with `terms` after each of `moves`, or None if they need refitting."""
        solver = self.problem.gram_solver
        coding = self.problem.design.coding
        if solver is None or not self.criterion.needs_only_statistics or coding.switches:
            return None
        # The intercept's term index is -1, which selects the appended entry.
        is_present = np.append(terms, True)[coding.term_of_column]
        is_switched = np.hstack([moves, np.zeros((len(moves), 1), bool)])[:, coding.term_of_column]
        return solver.fit_neighbors(is_present & solver.scaling.is_usable, is_switched & solver.scaling.is_usable)

    @property
    def _can_prune_moves(self) -> bool:
        """Whether `_score_competitive_moves` is valid, and cheaper than `_score_moves`."""
        is_by_information = self.test is None and isinstance(self.criterion, InformationCriterion)
        return is_by_information and self.problem.gram_solver is None and not self.problem.design.coding.switches

    def _score_competitive_moves(self, current: StepRecord, moves: TermMasks, is_forced: bool) -> _ScoredMoves:
        """Score those of `moves` that may be the best, in order of a lower bound on their scores.

        Dropping a term cannot leave a higher likelihood than dropping it from a larger model did, so the fits of
        earlier steps rule out most drops.
        """
        criterion = self.criterion
        assert isinstance(criterion, InformationCriterion)
        if (current.terms & ~self._bounded_terms).any():
            self._drop_loglik_bounds[:] = np.inf
        self._bounded_terms = current.terms
        first_terms = moves.argmax(1)
        is_drop = (moves & current.terms).any(1)
        min_penalties = criterion.compute_penalty(current.fit.df - moves @ self.problem.term_widths)
        drop_bounds = min_penalties - 2 * criterion.slope * self._drop_loglik_bounds[first_terms]
        lower_bounds = np.where(is_drop, drop_bounds, -np.inf)

        remaining = np.argsort(lower_bounds)
        best_score = np.inf if is_forced else current.score
        batches: list[_ScoredMoves] = []
        while len(remaining) and not (batches and lower_bounds[remaining[0]] > best_score + _PRUNING_TOLERANCE):
            unbounded_count = (lower_bounds[remaining] == -np.inf).sum()
            indices, remaining = np.split(remaining, [max(self.problem.get_batch_size(True), unbounded_count)])
            fits, scores = self._fit_models(moves[indices] ^ current.terms)
            gives_bound = is_drop[indices] & (scores < np.inf)
            self._drop_loglik_bounds[first_terms[indices]] = np.where(gives_bound, fits.loglik, np.inf)
            batches.append(_ScoredMoves(moves=moves[indices], fits=fits, scores=scores))
            best_score = min(best_score, scores.min())
        return _ScoredMoves(
            moves=np.concatenate([batch.moves for batch in batches]),
            fits=FitStatistics._make(map(np.concatenate, zip(*(batch.fits for batch in batches)))),
            scores=np.concatenate([batch.scores for batch in batches]),
        )

    def _fit_model(self, terms: TermMask) -> StepRecord:
        fit, scores = self._fit_models(terms[None])
        return StepRecord(terms=terms, fit=fit, score=scores[0], test={})

    def _fit_models(self, models: TermMasks) -> tuple[FitStatistics, np.ndarray]:
        """Return the statistics and the scores of `models`, in order."""
        batches = list(self.problem.fit(to_indices(models), self.compiled))
        scores = np.zeros(len(models))
        status = np.zeros(len(models), int)
        for fits in batches:
            scores[fits.model_indices], status[fits.model_indices] = compute_scores(self.criterion, self.problem, fits)
        return collect_statistics(batches)._replace(status=status), scores
