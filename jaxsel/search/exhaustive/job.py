"""The job of an exhaustive search: reduce blocks of candidate models to accumulators.

A `BlockReducer` fits whole blocks at once, and returns what it cannot fit accurately. `SearchJob` splits those
blocks, fits the smallest ones model by model, and converts every summary to an accumulator.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from jaxsel.design.coding import TermIndices
from jaxsel.fitting.averaging.moments import compute_mixture_moments
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.problem import Problem
from jaxsel.search.accumulator import Mixture, Ranking, SearchAccumulator
from jaxsel.search.candidates.sets import SubsetBlocks
from jaxsel.search.criteria import Criterion
from jaxsel.search.prior import compute_prior_penalty
from jaxsel.solvers.fits import FitBatch, FitStatistics, ParameterEstimates, Status

_MAX_HALVED_BLOCKS = 1024  # in one call of a reducer, which bounds its memory


class PruningThresholds(NamedTuple):
    """The scores from earlier chunks that let a later chunk skip work."""

    cutoff: float = np.inf  # a model with a higher score cannot be kept
    best_score: float = np.inf


@dataclass(frozen=True)
class SearchSettings:
    """The values that are constant during one pass over the candidates."""

    problem: Problem
    criterion: Criterion
    keep: int  # the number of models to keep, or `EACH_SIZE`
    averaging: AveragingOptions
    compiled: bool  # the planner's decision
    log_prior: np.ndarray | None = None  # of one model, by its number of terms

    @property
    def prior_penalty(self) -> Float[np.ndarray, " sizes"]:
        """The prior's contribution to a model's score, by its number of terms."""
        return compute_prior_penalty(self.log_prior, self.problem.term_count)


class MixtureComponents(NamedTuple):
    """Weighted estimates. Each component is one model, or the average of the models of one block."""

    log_weight: Float[np.ndarray, " components"]
    term_indices: TermIndices
    term_importance: Float[np.ndarray, "components slots"]  # within the component, for each entry of `term_indices`
    estimates: ParameterEstimates
    column_importance: Float[np.ndarray, "components columns"] | None = None  # likewise for `estimates.columns`


class ModelSummary(NamedTuple):
    """The result of fitting some models."""

    ranking: Ranking  # the models that may be kept
    components: MixtureComponents | None  # None if no model has weight
    status_counts: Int[np.ndarray, " statuses"]


class Reduction(NamedTuple):
    """One part of a reducer's output. Each model of its input is in exactly one `summary` or `remainder`."""

    summary: ModelSummary | None = None
    remainder: SubsetBlocks | None = None  # blocks to be split or, if their depth is 0, models to be fitted


class BlockReducer(Protocol):
    """Fits and summarises all models of a block at once."""

    def get_supported_depths(self) -> range:
        """Return the block depths that `reduce` accepts on the current device. The range may be empty."""

    def reduce(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[Reduction]:
        """Yield the reduction of `blocks` in parts of bounded cost."""


@dataclass(frozen=True)
class SearchJob:
    """Reduces blocks with `reducer` where that is possible, and otherwise fits their models individually."""

    settings: SearchSettings
    reducer: BlockReducer | None

    def reduce_blocks(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[SearchAccumulator]:
        """Yield the accumulators of `blocks`. Each has a bounded cost, so that the caller can cancel between them."""
        for summary in self._summarize_blocks(blocks, thresholds):
            mixture = None if summary.components is None else self._compute_mixture(summary.components)
            yield SearchAccumulator(ranking=summary.ranking, mixture=mixture, status_counts=summary.status_counts)

    def _summarize_blocks(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[ModelSummary]:
        depths = self.reducer.get_supported_depths() if self.reducer and blocks.depth else range(0)
        if self.reducer is None or not depths or blocks.depth < depths.start:
            yield from self._fit_models(blocks.list_models(), thresholds)
            return
        if blocks.depth > depths[-1]:
            blocks = blocks.split(blocks.depth - depths[-1])
        for reduction in self.reducer.reduce(blocks, thresholds):
            if reduction.summary is not None:
                yield reduction.summary
            if reduction.remainder is not None:
                yield from self._summarize_remainder(reduction.remainder, thresholds)

    def _summarize_remainder(self, blocks: SubsetBlocks, thresholds: PruningThresholds) -> Iterator[ModelSummary]:
        """Halve `blocks`, which the reducer rejected, and try again. Single models are fitted individually."""
        if blocks.depth == 0:
            yield from self._fit_models(blocks.base, thresholds)
            return
        halves = blocks.split(1)
        for start in range(0, halves.block_count, _MAX_HALVED_BLOCKS):
            yield from self._summarize_blocks(halves.select(slice(start, start + _MAX_HALVED_BLOCKS)), thresholds)

    def _fit_models(self, term_indices: TermIndices, thresholds: PruningThresholds) -> Iterator[ModelSummary]:
        for fits in self.settings.problem.fit(term_indices, self.settings.compiled):
            yield self._summarize_fits(term_indices[fits.model_indices], fits, thresholds)

    def _summarize_fits(self, term_indices: TermIndices, fits: FitBatch, thresholds: PruningThresholds) -> ModelSummary:
        settings = self.settings
        score, status = compute_scores(settings.criterion, settings.problem, fits)
        score += settings.prior_penalty[(term_indices >= 0).sum(1)]
        ranking = Ranking(term_indices=term_indices, score=score, loglik=fits.loglik, df=fits.df, status=status)
        return ModelSummary(
            ranking=ranking.select(score <= thresholds.cutoff),
            components=self._create_components(term_indices, fits, score),
            status_counts=count_statuses(status),
        )

    def _create_components(
        self, term_indices: TermIndices, fits: FitBatch, score: np.ndarray
    ) -> MixtureComponents | None:
        """Return one component for each model in `fits` with a finite `score`, or None if no model has weight."""
        is_ranked = score < np.inf
        if not (self.settings.criterion.has_model_weights and is_ranked.any()):
            return None
        estimates = self.settings.averaging.apply(self.settings.problem, fits.estimates, fits.rank)
        if not is_ranked.all():
            term_indices = term_indices[is_ranked]
            score = score[is_ranked]
            estimates = estimates.select(is_ranked)
        return MixtureComponents(
            log_weight=-score / 2,
            term_indices=term_indices,
            term_importance=np.ones(term_indices.shape),
            estimates=estimates,
        )

    def _compute_mixture(self, components: MixtureComponents) -> Mixture:
        problem = self.settings.problem
        max_log_weight = components.log_weight.max()
        weight = np.exp(components.log_weight - max_log_weight)
        total_weight = weight.sum()
        weight /= total_weight

        # The padding index, -1, is counted in bin 0 and dropped.
        term_weights = components.term_importance * weight[:, None]
        importance = np.bincount(components.term_indices.ravel() + 1, term_weights.ravel(), problem.term_count + 1)[1:]
        moments = compute_mixture_moments(components.estimates, weight, problem.scaling, components.column_importance)
        return Mixture(
            log_weight=max_log_weight + np.log(total_weight), importance=importance.astype(float), moments=moments
        )


def compute_scores(
    criterion: Criterion, problem: Problem, fits: FitBatch | FitStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and status of each of `fits` under `criterion`. A model that it cannot rank scores infinity."""
    score = criterion.score(problem, fits)
    is_ranked = (fits.status < Status.TOO_FEW_ROWS) & np.isfinite(score)
    status = np.where(is_ranked, fits.status, np.maximum(fits.status, Status.TOO_FEW_ROWS))
    return np.where(is_ranked, score, np.inf), status


def count_statuses(status: np.ndarray) -> Int[np.ndarray, " statuses"]:
    """Return the number of occurrences of each `Status` in `status`."""
    return np.bincount(status, minlength=len(Status))
