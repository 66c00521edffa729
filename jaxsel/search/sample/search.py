"""Run the chains until the importance of every term reaches the requested precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxsel.errors import JaxselError
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.search.accumulator import SearchAccumulator
from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.fitter import MAX_COUNTED_TERMS, Fitter
from jaxsel.search.local.moves import Moves, TermMasks
from jaxsel.search.local.time_limited import TimeLimitedSearch
from jaxsel.search.local.top_models import TopModels, compute_model_keys
from jaxsel.search.sample.chains import Chains
from jaxsel.search.sample.record import MIN_SWEEPS, ChainRecord, Importance

MIN_REMEMBERED_MODELS = 10_000  # at least this many of the best models are stored, for subsets
_MAX_SWEEPS = 1000  # for chains whose R-hat is still above its limit
_CHAIN_COUNT = 64
_GRAM_CHAIN_COUNT = 128  # with a Gram solver, whose steps cost little more for twice as many chains
_MAX_INITIALIZATION_RETRIES = 20
_EXPLORED_MODEL_COUNT = 8  # in the final local search


class ChainSample(NamedTuple):
    importance: Importance
    converged: bool
    sweeps: int
    visited: TermMasks  # the distinct models among the draws
    draws: Int[np.ndarray, "draws chains"]  # indices into `visited`
    best: TermMasks  # of all models that the chains or the local search reached, best first
    best_by_size: TermMasks
    log_weight: float  # of all admissible models
    weight_error: float  # relative, and common to all models
    fit_count: int
    failed_count: int


@dataclass(frozen=True)
class SamplingSearch(TimeLimitedSearch):
    """Samples models until the Monte Carlo error of every term's importance is at most `mc_error`."""

    mc_error: float = 0.003
    seed: int = 0

    @property
    def can_saturate(self) -> bool:
        """Whether models with almost no residual degrees of freedom are admissible, and would get most weight."""
        problem = self.problem
        widths = np.sort(problem.term_widths[self.rules.is_reachable])[::-1]
        max_columns = widths[: self.rules.max_terms].sum() + 1
        is_unbounded = problem.profiles_dispersion and self.criterion.name in ("AIC", "BIC")
        return is_unbounded and bool(max_columns >= problem.row_count)

    def run(self, keep: int, view: AveragingOptions | None = None) -> SearchAccumulator:
        return self.create_list_search(self.sample(keep).best[:keep]).run(keep, view)

    def sample(self, keep: int) -> ChainSample:
        """Run the chains, and return their draws and estimates, with at least the best `keep` models."""
        if not self.criterion.has_model_weights:
            raise JaxselError(
                f"{self.criterion.name} is not on the likelihood's scale, so it gives no weights for search='sample' "
                "to follow. Use AICc, AIC or BIC."
            )
        keep = max(keep, MIN_REMEMBERED_MODELS)
        rng = np.random.default_rng(self.seed)
        moves = Moves(self.problem, self.rules)
        movable_count = len(moves.movable_terms)
        chain_count = _CHAIN_COUNT if self.problem.gram_solver is None else _GRAM_CHAIN_COUNT
        model_count = 2.0 ** min(movable_count, MAX_COUNTED_TERMS)
        fitter = Fitter(self, expected_fit_count=min(model_count, chain_count * movable_count * MIN_SWEEPS))
        record = ChainRecord(keep, self.problem.term_count)
        best = TopModels(keep, self.problem.term_count)

        with self.create_context() as context:
            chains = Chains(fitter, moves, _sample_initial_models(moves, chain_count, rng), rng, context)
            importance, is_converged = self._run_until_converged(chains, record, context)
            record.collect_visits(chains)
            log_weight, weight_error = record.estimate_log_weight()
            for top_models in record.best_by_parity:
                best.add(top_models.models, top_models.scores)
            # With many terms, the chains seldom visit the very best model.
            best.run_local_search(moves, fitter, context, _EXPLORED_MODEL_COUNT)
        best.flush()
        if not len(best.scores):
            raise JaxselError(f"No model that the chains visited can be ranked by {self.criterion.name}.")
        record.best_by_size.add(best.models, best.scores)
        record.best_by_size.flush()

        visited, draws = _index_distinct_models(record.draws)
        return ChainSample(
            importance=importance,
            converged=is_converged,
            sweeps=record.sweep_count,
            visited=visited,
            draws=draws,
            best=best.models,
            best_by_size=record.best_by_size.models,
            log_weight=float(np.maximum(log_weight, np.logaddexp.reduce(-best.scores / 2))),
            weight_error=weight_error,
            fit_count=fitter.fit_count,
            failed_count=fitter.failed_count,
        )

    def _run_until_converged(
        self, chains: Chains, record: ChainRecord, context: SearchContext
    ) -> tuple[Importance, bool]:
        """Return the importance and whether `chains` converged, which is False after a timeout or _MAX_SWEEPS."""
        is_movable = self.rules.is_reachable & ~self.rules.is_fixed
        while True:
            record.run_round(chains)
            sweep_count = record.sweep_count
            if not sweep_count:
                raise JaxselError("Time ran out before the chains had tried every term once. Raise `time_limit`.")
            importance = record.estimate_importance(is_movable)
            error = importance.error.max(initial=0)
            context.update_progress(
                f"{sweep_count:,} sweeps; Monte Carlo error {error:.2g}, aiming for {self.mc_error:g}"
            )
            is_converged = sweep_count >= MIN_SWEEPS and importance.is_mixed and bool(error <= self.mc_error)
            if is_converged or context.is_timed_out or (sweep_count >= _MAX_SWEEPS and not importance.agrees):
                return importance, is_converged


def _sample_initial_models(moves: Moves, count: int, rng: np.random.Generator) -> TermMasks:
    """Return `count` overdispersed models, so that agreement between their chains is evidence of convergence."""
    models = moves.sample_initial_models(count, rng)
    for _ in range(_MAX_INITIALIZATION_RETRIES):
        if len(models) >= count:
            break
        models = np.concatenate([models, moves.sample_initial_models(count, rng)])
    if not len(models):
        raise JaxselError("No admissible model was found: `min_terms` seems out of reach of the other constraints.")
    return models[np.arange(count) % len(models)]


def _index_distinct_models(draws: np.ndarray) -> tuple[TermMasks, Int[np.ndarray, "draws chains"]]:
    """Return the distinct models among `draws` (draws, chains, terms), and each draw's index into them."""
    draw_count, chain_count, term_count = draws.shape
    models = draws.reshape(draw_count * chain_count, term_count)
    _, first_occurrences, indices = np.unique(compute_model_keys(models), return_index=True, return_inverse=True)
    return models[first_occurrences], indices.reshape(draw_count, chain_count)
