"""The protocols of a solver whose fits all follow from one Gram matrix.

Columns and the response are standardised, and so is every residual sum of squares (`rss`) in this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.solvers.fits import ColumnIndices, FitStatistics, Solver
from jaxsel.solvers.scaling import ReducedRows

# Calls a function on each of some batches of indices, possibly in parallel, and returns when all calls have finished.
BatchMapper = Callable[[Callable[[np.ndarray], None], Iterable[np.ndarray]], Any]


class Proposal(NamedTuple):
    """The fits that result from switching (adding or dropping) some columns of a `FitUpdater`'s models."""

    model_indices: Int[np.ndarray, " proposals"]
    slots: Int[np.ndarray, "proposals steps"]  # positions in the updater's block, in the order of switching
    rss: Float[np.ndarray, " proposals"]  # NaN where the update would be inaccurate
    rank: Int[np.ndarray, " proposals"]


@runtime_checkable
class ColumnScan(Protocol):
    """Switches one column after another in all models. Calls to `propose` and `accept` must alternate."""

    def propose(self) -> tuple[Float[np.ndarray, " models"], Int[np.ndarray, " models"]]:
        """Return each model's rss (NaN if inaccurate) and rank with the next column switched."""

    def accept(self, is_accepted: Bool[np.ndarray, " models"]) -> None:
        """Apply the last proposal to the models where `is_accepted`, and advance to the next column."""


@runtime_checkable
class FitUpdater(Protocol):
    """Updates the fits of a batch of models when columns of a fixed block are added or dropped."""

    rank: Int[np.ndarray, " models"]
    invalid_count: int  # of the models that have accepted an inaccurate proposal, after which their rss is NaN

    @property
    def rss(self) -> Float[np.ndarray, " models"]:
        """Each model's current rss, or NaN if it is inaccurate."""

    def propose(
        self,
        model_indices: Int[np.ndarray, " proposals"],
        is_present: Bool[np.ndarray, "#proposals block"],
        is_switched: Bool[np.ndarray, "proposals block"],
    ) -> Proposal:
        """Return the fits of `model_indices`, whose block columns are `is_present`, after switching `is_switched`."""

    def accept(self, proposal: Proposal, is_accepted: Bool[np.ndarray, " proposals"]) -> None:
        """Apply `proposal` where `is_accepted`."""

    def create_scan(self, slots: Int[np.ndarray, " steps"]) -> ColumnScan:
        """Return a scan over the block's distinct `slots`. It does not modify this updater."""


@runtime_checkable
class SubsetBounds(Protocol):
    """Bounds the rss of all models between a smallest and a largest one, for each of a batch of nodes.

    The free columns are those that only the largest model has. An implementation is a nested named tuple of arrays
    with the node axis first, so that batches can be sliced and concatenated field by field.
    """

    @property
    def column_terms(self) -> Int[np.ndarray, "nodes free"]:
        """The term of each free column."""

    @property
    def smallest_rank(self) -> Int[np.ndarray, " nodes"]: ...

    @property
    def smallest_rss(self) -> Float[np.ndarray, " nodes"]: ...

    @property
    def largest_rss(self) -> Float[np.ndarray, " nodes"]: ...

    def fix_columns(
        self,
        node_indices: Int[np.ndarray, " children"],
        slots: Int[np.ndarray, " children"],
        is_included: Bool[np.ndarray, " children"],
    ) -> "SubsetBounds":
        """Return the bounds of `node_indices` with the free column at `slots` included in all models, or in none.

        `is_included` must be sorted, False first.
        """

    def compute_drop_costs(self) -> Float[np.ndarray, "nodes free"]:
        """Return costs such that dropping any free columns raises `largest_rss` by at least the sum of theirs."""

    def compute_add_gains(self) -> Float[np.ndarray, "nodes free"]:
        """Return how much adding each free column alone lowers `smallest_rss`."""

    def compute_best_pair_gain(self, node_indices: Int[np.ndarray, " selected"]) -> Float[np.ndarray, " selected"]:
        """Return the most that adding two free columns lowers `smallest_rss`, for `node_indices`."""


@runtime_checkable
class GramSolver(Solver, Protocol):
    """What searches and resampling need of `Problem.gram_solver`."""

    gram: Float[np.ndarray, "all_columns all_columns"]  # the response is last
    reduced: ReducedRows  # gram = triangle' triangle
    condition_limit: float  # the largest condition number of a submatrix of `gram` that gives an accurate fit
    total_weight: float  # the sum of the prior weights
    constant: float  # -2 loglik = row_count * log(rss) + constant

    def compute_statistics(self, rss: np.ndarray, rank: np.ndarray) -> FitStatistics:
        """Return the statistics of the models with the given `rss` and `rank`."""

    def compute_rss(self, deviance: np.ndarray) -> np.ndarray:
        """Return the standardised rss that corresponds to `deviance`."""

    def compute_variance_inflation(self, column_count: int) -> Float[np.ndarray, " columns"]:
        """Return the variance inflation factors of the first `column_count` columns. An aliased one's is huge."""

    def fit_neighbors(
        self, is_present: Bool[np.ndarray, " columns"], is_switched: Bool[np.ndarray, "moves columns"]
    ) -> FitStatistics | None:
        """Fit the model with the columns `is_present` after each move in `is_switched`.

        Returns None unless all the updates are as accurate as `fit`.
        """

    def create_updater(
        self, columns: ColumnIndices, block: Int[np.ndarray, " block"], condition_limit: float, map_batches: BatchMapper
    ) -> FitUpdater:
        """Return an updater for the models with `columns`, in which the columns in `block` can be switched.

        It reports NaN for updates whose condition number exceeds `condition_limit`.
        """

    def create_subset_bounds(
        self,
        column_terms: Int[np.ndarray, "nodes free"],
        covariance: Float[np.ndarray, "nodes free free"],
        coef: Float[np.ndarray, "nodes free"],
        deviance: Float[np.ndarray, " nodes"],
        rank: Int[np.ndarray, " nodes"],
    ) -> SubsetBounds:
        """Return bounds from the largest models' fits, with `coef` and unscaled `covariance` of the free columns."""
