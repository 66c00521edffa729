"""Find the best models, and prove that no others are better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.design.coding import to_mask
from jaxsel.errors import JaxselError
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.problem import Problem
from jaxsel.search.accumulator import EACH_SIZE, SearchAccumulator
from jaxsel.search.bound.fit_bounds import UNBOUNDED_LOGLIK
from jaxsel.search.bound.tree import Tree
from jaxsel.search.criteria import Criterion, CustomCriterion, InformationCriterion, MeasureCriterion
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.local.fitter import MAX_COUNTED_TERMS, Fitter
from jaxsel.search.local.moves import Moves, TermMasks
from jaxsel.search.local.time_limited import SECONDS_PER_HOUR, TimeLimitedSearch
from jaxsel.search.local.top_models import TopModels
from jaxsel.solvers.fits import FitStatistics, Status

_RANDOM_START_COUNT = 4
_MAX_EXCESS_COLUMNS = 8  # over the row count; each doubles the nodes whose largest model fits perfectly
_NODE_GROWTH_PER_TERM = 1.4  # a typical factor, for the decision to compile
_UNBOUNDED_SCORE = -UNBOUNDED_LOGLIK / 1e10  # any lower bound below this derives from UNBOUNDED_LOGLIK
_LOGLIK_GRID_SIZE = 9  # points at which a custom criterion is checked for monotonicity

# The local search explores the neighbours of a few of the best models, plus a fraction of `keep`.
_MIN_EXPLORED_MODELS = 4
_MAX_EXPLORED_MODELS = 1000
_KEPT_PER_EXPLORED_MODEL = 8


class Proof(NamedTuple):
    """The best `models` found. No better model that the search missed scores below `lower_bounds` for its size."""

    models: TermMasks
    lower_bounds: Float[np.ndarray, " sizes"]  # infinite where no model was missed
    node_count: int
    fit_count: int
    failed_count: int


@dataclass(frozen=True)
class BranchAndBoundSearch(TimeLimitedSearch):
    def run(self, keep: int, view: AveragingOptions | None = None) -> SearchAccumulator:
        return self.create_list_search(self.prove(keep).models).run(keep, view)

    def prove(self, keep: int) -> Proof:
        """Return the best `keep` models, or the best of each size if `keep` is EACH_SIZE, with their proof."""
        _check_monotone_criterion(self.criterion, self.problem)
        column_count = self.problem.term_widths[self.rules.is_reachable].sum()
        has_bounds = bool(column_count <= self.problem.row_count + _MAX_EXCESS_COLUMNS)
        proof = None if has_bounds else self._prove_by_enumeration(keep)
        if proof is None:
            proof = self._search_tree(keep, has_bounds)
        if not len(proof.models):
            raise JaxselError(f"No model that meets the constraints can be ranked by {self.criterion.name}.")
        return proof

    def _search_tree(self, keep: int, has_bounds: bool) -> Proof:
        """Alternate local search with branch and bound. Without `has_bounds`, run only the local search."""
        moves = Moves(self.problem, self.rules)
        top_models = TopModels(keep, self.problem.term_count)
        fitter = Fitter(self, _estimate_fit_count(len(moves.movable_terms), keep))
        size_count = self.problem.term_count + 1
        if keep == EACH_SIZE:
            explored_count = size_count
        else:
            explored_count = min(_MIN_EXPLORED_MODELS + keep // _KEPT_PER_EXPLORED_MODEL, _MAX_EXPLORED_MODELS)

        lower_bounds = np.full(size_count, -np.inf)
        node_count = 0
        with self.create_context() as context:
            initial_models = _choose_initial_models(moves)
            top_models.add(initial_models, fitter.compute_scores(initial_models, context))
            top_models.run_local_search(moves, fitter, context, explored_count)
            if has_bounds:
                tree = Tree(fitter, self.rules, top_models)
                while tree.frontier and not tree.should_stop(context):
                    tree.expand_levels(context)
                    if tree.frontier:
                        top_models.run_local_search(moves, fitter, context, explored_count)
                lower_bounds = tree.compute_lower_bounds()
                node_count = tree.node_count
        top_models.flush()
        return Proof(
            models=top_models.models,
            lower_bounds=np.where(lower_bounds < _UNBOUNDED_SCORE, -np.inf, lower_bounds),
            node_count=node_count,
            fit_count=fitter.fit_count,
            failed_count=fitter.failed_count,
        )

    def _prove_by_enumeration(self, keep: int) -> Proof | None:
        """Fit every model. Return None if `time_limit` is too short for that."""
        exhaustive = Search(
            problem=self.problem,
            criterion=self.criterion,
            source=self.rules,
            max_hours=min(self.max_hours, self.time_limit / SECONDS_PER_HOUR),
            resources=self.resources,
            log_prior=self.log_prior,
        )
        try:
            exhaustive.create_plan()
        except JaxselError:
            if self.time_limit < np.inf:
                return None
            raise JaxselError(
                "There are far more columns than rows, so large models fit perfectly and bound nothing, and the models "
                "are too many to enumerate. Lower `max_terms`, give a `time_limit` to get good models without a "
                "proof, or use search='sample'."
            ) from None
        ranking, _, status_counts = exhaustive.run(keep, AveragingOptions(is_exact=keep == EACH_SIZE))
        model_count = int(status_counts.sum())
        return Proof(
            models=to_mask(ranking.term_indices[ranking.score < np.inf], self.problem.term_count),
            lower_bounds=np.full(self.problem.term_count + 1, np.inf),
            node_count=model_count,
            fit_count=model_count,
            failed_count=int(status_counts[Status.FAILED]),
        )


def _estimate_fit_count(movable_count: int, keep: int) -> float:
    """Return a rough number of fits for finding the best `keep` subsets of `movable_count` terms."""
    term_count = min(movable_count, MAX_COUNTED_TERMS)
    result_count = term_count if keep == EACH_SIZE else keep
    return min(2.0**term_count, _NODE_GROWTH_PER_TERM**term_count + term_count * result_count)


def _choose_initial_models(moves: Moves) -> TermMasks:
    """Return the smallest and the largest model if `moves` admits them, and otherwise some random models."""
    extremes = np.array([moves.constraints.is_fixed, moves.constraints.is_reachable])
    models = extremes[moves.is_admissible(extremes)]
    return models if len(models) else moves.sample_initial_models(_RANDOM_START_COUNT, np.random.default_rng(0))


def _check_monotone_criterion(criterion: Criterion, problem: Problem) -> None:
    """Raise JaxselError unless the score of `criterion` never improves with a lower likelihood or more parameters."""
    if isinstance(criterion, CustomCriterion):
        is_monotone = _is_monotone_on_grid(criterion, problem)
    elif isinstance(criterion, MeasureCriterion):
        is_monotone = criterion.needs_only_statistics and not (problem.design.random and criterion.name == "sigma")
    else:
        is_monotone = isinstance(criterion, InformationCriterion)
    if not is_monotone:
        raise JaxselError(
            f"search='bound' cannot rank by {criterion.name}: it needs a criterion that only improves with a higher "
            "likelihood and with fewer parameters, so that a large model limits its submodels. Use AICc, AIC, BIC or "
            "Cp."
        )


def _is_monotone_on_grid(criterion: CustomCriterion, problem: Problem) -> bool:
    """Return whether `criterion` is monotone on a grid of the log-likelihoods and df that `problem` may have."""
    row_count = problem.row_count
    min_df = problem.empty_fit.df[0]
    max_df = np.clip(min_df + problem.term_widths.sum(), min_df, row_count - 2)
    loglik_values = problem.empty_fit.loglik[0] + np.linspace(0, row_count, _LOGLIK_GRID_SIZE)
    loglik, df = np.meshgrid(loglik_values, np.arange(min_df, max_df + 1))
    unused = np.zeros(df.size, int)  # a custom criterion reads only loglik and df
    fits = FitStatistics(
        loglik=loglik.ravel(), df=df.ravel(), rank=unused, status=unused, deviance=unused, dispersion=unused
    )
    with np.errstate(all="ignore"):
        scores = criterion.score(problem, fits).reshape(df.shape)
        return not ((np.diff(scores, axis=0) < 0).any() or (np.diff(scores, axis=1) > 0).any())
