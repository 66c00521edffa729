"""The mergeable result of a chunk of models, whose size does not grow with the number of models."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.design.coding import TermIndices
from jaxsel.fitting.averaging.moments import Moments
from jaxsel.solvers.fits import Status

EACH_SIZE = 0  # the value of `keep` that selects the best model with each number of terms


class Ranking(NamedTuple):
    """Models and their scores. A model that cannot be ranked scores infinity."""

    term_indices: TermIndices
    score: Float[np.ndarray, " models"]
    loglik: Float[np.ndarray, " models"]
    df: Int[np.ndarray, " models"]
    status: Int[np.ndarray, " models"]

    def select(self, rows: np.ndarray | slice) -> "Ranking":
        """Return the models at `rows`."""
        return Ranking._make(field[rows] for field in self)

    def concatenate(self, other: "Ranking") -> "Ranking":
        """Return these models followed by those of `other`."""
        if not len(other.score):
            return self
        first_count, first_width = self.term_indices.shape
        second_count, second_width = other.term_indices.shape
        term_indices = np.full((first_count + second_count, max(first_width, second_width)), -1, np.int16)
        term_indices[:first_count, :first_width] = self.term_indices
        term_indices[first_count:, :second_width] = other.term_indices
        return Ranking(
            term_indices=term_indices,
            score=np.concatenate([self.score, other.score]),
            loglik=np.concatenate([self.loglik, other.loglik]),
            df=np.concatenate([self.df, other.df]),
            status=np.concatenate([self.status, other.status]),
        )

    def select_best(self, keep: int) -> "Ranking":
        """Return the best `keep` models, unsorted, or the best of each size if `keep` is `EACH_SIZE`."""
        count_or_sizes = (self.term_indices >= 0).sum(1) if keep == EACH_SIZE else keep
        return self.select(select_best_indices(self.score, count_or_sizes))

    def get_cutoff(self, keep: int) -> float:
        """Return the highest score among the best `keep` models, or infinity if there are fewer."""
        if not 0 < keep <= len(self.score):
            return np.inf
        return float(np.partition(self.score, keep - 1)[keep - 1])

    def sort(self) -> "Ranking":
        """Return the models by score and then by size, each with its terms in the formula's order."""
        term_indices = np.sort(self.term_indices.astype(np.uint16), axis=1).astype(np.int16)  # -1 sorts last
        term_counts = (term_indices >= 0).sum(1)
        term_indices = term_indices[:, : term_counts.max(initial=0)]
        order = np.lexsort((*term_indices.T[::-1], term_counts, self.score))
        return self._replace(term_indices=term_indices).select(order)


def select_best_indices(score: np.ndarray, keep: int | np.ndarray) -> np.ndarray:
    """Return the indices of the `keep` lowest values of `score`, unsorted.

    If `keep` is an array of each model's size, return the index of the lowest score of each size.
    """
    if not isinstance(keep, np.ndarray):
        return np.argpartition(score, keep)[:keep] if len(score) > keep else np.arange(len(score))
    sizes = keep
    min_score_by_size = np.full(sizes.max(initial=0) + 1, np.inf)
    np.minimum.at(min_score_by_size, sizes, score)
    tied_indices = np.flatnonzero(score == min_score_by_size[sizes])
    _, first_of_each_size = np.unique(sizes[tied_indices], return_index=True)
    return tied_indices[first_of_each_size]


class Mixture(NamedTuple):
    """The average of models that are weighted by `exp(-score / 2)`."""

    log_weight: float  # of all its models together
    importance: Float[np.ndarray, " terms"]
    moments: Moments

    def merge(self, other: "Mixture") -> "Mixture":
        """Return the average of these models and those of `other`."""
        # The fractions come from the difference of the logs, so that they sum to 1 however large those are.
        log_ratio = other.log_weight - self.log_weight
        fraction, other_fraction = np.exp(-np.logaddexp(0, [log_ratio, -log_ratio]))
        return Mixture(
            log_weight=float(np.logaddexp(self.log_weight, other.log_weight)),
            importance=fraction * self.importance + other_fraction * other.importance,
            moments=self.moments.merge(other.moments, fraction, other_fraction),
        )


class SearchAccumulator(NamedTuple):
    """The best models so far, and the average and status counts of all."""

    ranking: Ranking
    mixture: Mixture | None  # None until some model has weight
    status_counts: Int[np.ndarray, " statuses"]  # the number of models with each `Status`

    def merge(self, other: "SearchAccumulator", keep: int) -> "SearchAccumulator":
        """Return the accumulator of both sets of models, whose ranking includes the best `keep`."""
        if self.mixture is not None and other.mixture is not None:
            mixture: Mixture | None = self.mixture.merge(other.mixture)
        else:
            mixture = self.mixture or other.mixture
        ranking = self.ranking.concatenate(other.ranking)
        if len(ranking.score) > 2 * keep:  # trimming only at twice the size amortises its cost over the new rows
            ranking = ranking.select_best(keep)
        status_counts = self.status_counts + other.status_counts
        return SearchAccumulator(ranking=ranking, mixture=mixture, status_counts=status_counts)


def create_empty_accumulator() -> SearchAccumulator:
    """Return the accumulator of no models."""
    ranking = Ranking(
        term_indices=np.zeros((0, 0), np.int16),
        score=np.zeros(0),
        loglik=np.zeros(0),
        df=np.zeros(0, int),
        status=np.zeros(0, int),
    )
    return SearchAccumulator(ranking=ranking, mixture=None, status_counts=np.zeros(len(Status), int))
