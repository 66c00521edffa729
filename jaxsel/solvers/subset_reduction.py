"""The interface of the solvers that fit a whole block of models at once.

A block has base columns, which all its models contain, and free terms, of which each model contains one subset.
Bit j of a subset's index says whether it contains free term j.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.solvers.fits import ParameterEstimates

MAX_BLOCK_DEPTH = 62  # free terms, because subset indices are signed 64-bit integers


class SubsetModels(NamedTuple):
    """Models that are identified by their block and their subset of its free terms."""

    block_index: Int[np.ndarray, " models"]
    subset_index: Int[np.ndarray, " models"]
    score: Float[np.ndarray, " models"]
    rank: Int[np.ndarray, " models"]
    is_singular: Bool[np.ndarray, " models"]

    def select(self, rows: np.ndarray) -> "SubsetModels":
        return SubsetModels._make(field[rows] for field in self)


class Scoring(NamedTuple):
    """Defines a model's score, `-2 loglik + rank_penalty[rank] + prior_penalty[number of free terms]`."""

    rank_penalty: np.ndarray
    prior_penalty: np.ndarray
    variance_inflation: np.ndarray  # the multiplier of a model's covariance, by its rank
    keep: int
    cutoff: float  # only a model with a lower score can be kept
    negligible_score: float  # models that cannot be kept may be skipped if their combined score is higher

    def compute_loglik(self, models: SubsetModels) -> Float[np.ndarray, " models"]:
        """Return the log-likelihoods that give `models` their scores."""
        prior_penalty = self.prior_penalty[np.bitwise_count(models.subset_index)]
        return (self.rank_penalty[models.rank] + prior_penalty - models.score) / 2


class SubsetSummary(NamedTuple):
    """The result for the blocks that a solver accepted. Block indices count only those blocks."""

    is_aliased: Bool[np.ndarray, " blocks"]  # whether the base columns are linearly dependent
    singular_counts: Int[np.ndarray, " blocks"]  # the number of models with a variance of zero
    best_models: SubsetModels
    averaged_blocks: Int[np.ndarray, " averaged"]  # the blocks whose weight is not negligible
    log_weight: Float[np.ndarray, " averaged"]
    importance: Float[np.ndarray, "averaged terms"]  # the fraction of a block's weight that has each free term
    estimates: ParameterEstimates  # the average of each of `averaged_blocks`


class SubsetSolver(Protocol):
    """Fits, ranks and averages all models of a block, sharing work between them."""

    auxiliary_df: int  # the number of parameters of a model besides its coefficients
    min_depth: int  # the models of a shallower block are fitted individually

    def compute_variance_inflation(self) -> Float[np.ndarray, " columns"]:
        """Return each column's variance inflation factor, given the other columns and the response."""

    def get_depths(self, compiled: bool) -> tuple[int, ...]:
        """Return the block depths that a plan should use."""

    def estimate_seconds(self, widths: tuple[int, ...], compiled: bool) -> float:
        """Return the approximate time on one core for a block whose free terms have `widths` columns."""

    def reduce_subsets(
        self, base: np.ndarray, free: np.ndarray, widths: tuple[int, ...], scoring: Scoring, compiled: bool
    ) -> tuple[Bool[np.ndarray, " blocks"], SubsetSummary | None]:
        """Return which blocks it can fit accurately, and their summary, which is None if there are none.

        `base` and `free` have one row of column indices per block, and `widths` divides `free` into terms.
        """


class FoldGrams(NamedTuple):
    """The Gram matrices of each fold's training rows and test rows. The response is the last column."""

    training: Float[np.ndarray, "size size folds"]
    test: Float[np.ndarray, "size size folds"]
    sum_weights: Float[np.ndarray, "sums folds"]  # each row defines one weighted sum over the folds

    def select_columns(self, columns: np.ndarray) -> "FoldGrams":
        """Return the submatrices for `columns`."""
        index = (columns[:, None], columns)
        return FoldGrams(training=self.training[index], test=self.test[index], sum_weights=self.sum_weights)


@runtime_checkable
class CrossValidatingSubsetSolver(SubsetSolver, Protocol):
    """A subset solver that can also cross-validate all models of a block under squared loss."""

    def cross_validate_subsets(
        self, grams: FoldGrams, widths: tuple[int, ...], compiled: bool
    ) -> Float[np.ndarray, "subsets sums"] | None:
        """Return the weighted sums of each model's test RSS, or None if a training matrix is ill-conditioned.

        The columns of `grams` are one block's base, its free terms of `widths`, and the response.
        """
