"""Ranked models, however they were found, and the arithmetic on their scores."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxsel.errors import JaxselError
from jaxsel.search.accumulator import Ranking
from jaxsel.search.criteria import Criterion
from jaxsel.solvers.fits import Status


@dataclass(frozen=True, kw_only=True)
class RankedModels:
    """The best models in order, and totals over all models. At least one of them has a finite score."""

    criterion: Criterion
    labels: list[str]  # of the terms that `ranking` indexes
    ranking: Ranking
    status_counts: Int[np.ndarray, " statuses"]
    log_weight: float  # of all models together, or NaN if `criterion` gives no weights
    row_count: int
    dropped_row_count: int

    def __post_init__(self) -> None:
        if not self.model_count:
            raise JaxselError("No model is admissible: `min_terms` cannot be reached within the other constraints.")
        if self.ranking.score[0] == np.inf:
            raise JaxselError(
                f"No model can be ranked by {self.criterion.name} on {self.row_count} rows: {self.describe_statuses()}."
            )

    @property
    def model_count(self) -> int:
        return int(self.status_counts.sum())

    def describe_statuses(self) -> str:
        """Return the number of models with each status other than ok, or "" if there are none."""
        counts = zip(Status, self.status_counts)
        return ", ".join(f"{count:,} {status.label}" for status, count in counts if count and status != Status.OK)


def count_models_within(
    scores: Float[np.ndarray, " models"], weights: Float[np.ndarray, " models"], delta: float, weight: float, top: int
) -> int:
    """Return how many of the sorted `scores` are within all of the limits `delta`, `weight` and `top`: at least 1."""
    preceding_weights = np.r_[0, np.cumsum(weights)[:-1]]
    is_within = (scores <= scores[0] + delta) & ((preceding_weights < weight) | (weight == 1))
    return int(np.clip(is_within.sum(), 1, top))


def find_uninformative_models(term_labels: Iterable[tuple[str, ...]], class_keys: Iterable[Hashable]) -> list[bool]:
    """Return whether each model, in rank order, adds one term to a better model with the same class key."""
    better_models = set()
    is_uninformative = []
    for terms, class_key in zip(map(frozenset, term_labels), class_keys):
        is_uninformative.append(any((class_key, terms - {term}) in better_models for term in terms))
        better_models.add((class_key, terms))
    return is_uninformative
