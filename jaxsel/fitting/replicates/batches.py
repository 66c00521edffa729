"""Batches of replicates. A batch gives one replicate as a problem or, for linear models, all as Gram matrices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.design import Design
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.grams import (
    ReplicateGrams,
    compute_design_grams,
    compute_resampled_grams,
    compute_response_grams,
)
from jaxsel.fitting.replicates.rows import RowIndices, RowLabels, select_design_rows
from jaxsel.runtime.seeds import create_generator
from jaxsel.solvers.fits import Status
from jaxsel.solvers.likelihood import Outcome
from jaxsel.solvers.newton.solver import NewtonSolver
from jaxsel.solvers.newton.warm_start import create_warm_started_solver

DEFAULT_MAX_MODEL_COUNT = 2**20  # for a replicate whose number of models is not known in advance
# These two fix which generator draws each replicate, so a change to them changes every seeded result.
_SEED_BLOCK_ENTRIES = 2**14  # replicates times rows
_MAX_SEED_BLOCK_SIZE = 128  # replicates
_MIN_WARM_START_ROWS_PER_COLUMN = 4


class ReplicateBatch(ABC):
    """The data of consecutive replicates. Its methods take the original problem that they are replicates of."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of replicates."""

    @abstractmethod
    def create_problem(self, problem: Problem, index: int, max_model_count: int = DEFAULT_MAX_MODEL_COUNT) -> Problem:
        """Return the replicate of `problem` at `index`, to which at most `max_model_count` models will be fitted."""

    @abstractmethod
    def get_response(self, problem: Problem, index: int) -> Float[np.ndarray, " rows"]:
        """Return the response of the replicate at `index`, at its rows of positive weight."""

    @abstractmethod
    def compute_grams(self, problem: Problem) -> ReplicateGrams:
        """Return the Gram matrix of each replicate of `problem`."""

    @abstractmethod
    def concatenate(self, other: Self) -> Self:
        """Return these replicates, followed by those of `other`."""

    @abstractmethod
    def select(self, replicates: slice) -> Self:
        """Return the batch of `replicates`."""


class SharedDesignBatch(ReplicateBatch):
    """Replicates that are described by a response and a frequency for each row of the original design."""

    @abstractmethod
    def count_frequencies(self, problem: Problem) -> Int[np.ndarray, "replicates rows"]:
        """Return how often each replicate contains each row of `problem`."""

    @abstractmethod
    def get_responses(self, problem: Problem) -> Float[np.ndarray, "replicates rows"]:
        """Return each replicate's response at all rows of `problem`."""


@dataclass(frozen=True)
class ResampledRows(SharedDesignBatch):
    """Replicates whose rows are drawn from the original rows.

    Attributes:
        rows: Each replicate's row indices, which may repeat.
        draw_labels: If whole clusters were drawn, the index of the draw that added each of those rows.
        clusters: The cluster of each original row, in that case.
    """

    rows: list[RowIndices]
    draw_labels: Sequence[RowLabels] = ()
    clusters: RowLabels | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def create_problem(self, problem: Problem, index: int, max_model_count: int = DEFAULT_MAX_MODEL_COUNT) -> Problem:
        rows = self.rows[index]
        draw_labels = self.draw_labels[index] if self.draw_labels else None
        design = select_design_rows(problem.design, rows, self.clusters, draw_labels)
        replicate = problem.with_data(design, problem.outcome.select(rows))
        return _add_warm_start(replicate, problem, rows, max_model_count)

    def get_response(self, problem: Problem, index: int) -> Float[np.ndarray, " rows"]:
        return problem.outcome.y[self.rows[index]]

    def count_frequencies(self, problem: Problem) -> Int[np.ndarray, "replicates rows"]:
        row_count = len(problem.design.x)
        return np.array([np.bincount(rows, minlength=row_count) for rows in self.rows])

    def get_responses(self, problem: Problem) -> Float[np.ndarray, "replicates rows"]:
        y = problem.outcome.y
        return np.broadcast_to(y, (len(self), len(y)))

    def compute_grams(self, problem: Problem) -> ReplicateGrams:
        return compute_resampled_grams(problem, self.count_frequencies(problem))

    def concatenate(self, other: Self) -> Self:
        return replace(self, rows=self.rows + other.rows, draw_labels=[*self.draw_labels, *other.draw_labels])

    def select(self, replicates: slice) -> Self:
        return replace(self, rows=self.rows[replicates], draw_labels=self.draw_labels[replicates])


@dataclass(frozen=True)
class SimulatedResponses(SharedDesignBatch):
    """Replicates with the original design and drawn responses.

    Attributes:
        outcome: Its `y` has a row for each replicate.
        resembles_original: Whether the fit to the original response is a good starting point.
    """

    outcome: Outcome
    resembles_original: bool = True

    def __len__(self) -> int:
        return len(self.outcome.y)

    def create_problem(self, problem: Problem, index: int, max_model_count: int = DEFAULT_MAX_MODEL_COUNT) -> Problem:
        outcome = self.outcome._replace(y=self.outcome.y[index], weights=problem.outcome.weights)
        replicate = problem.with_data(problem.design, outcome)
        if not self.resembles_original:
            return replicate
        return _add_warm_start(replicate, problem, slice(None), max_model_count)

    def get_response(self, problem: Problem, index: int) -> Float[np.ndarray, " rows"]:
        return self.outcome.y[index, problem.outcome.weights > 0]

    def count_frequencies(self, problem: Problem) -> Int[np.ndarray, "replicates rows"]:
        return np.ones(self.outcome.y.shape, int)

    def get_responses(self, problem: Problem) -> Float[np.ndarray, "replicates rows"]:
        return self.outcome.y

    def compute_grams(self, problem: Problem) -> ReplicateGrams:
        return compute_response_grams(problem, self.outcome.y)

    def concatenate(self, other: Self) -> Self:
        return replace(self, outcome=self.outcome._replace(y=np.vstack([self.outcome.y, other.outcome.y])))

    def select(self, replicates: slice) -> Self:
        return replace(self, outcome=self.outcome._replace(y=self.outcome.y[replicates]))


@dataclass(frozen=True)
class MeasuredResponses(ReplicateBatch):
    """Several observed responses on the original design. Each has separate `trials`, and `y` is NaN where missing."""

    y: Float[np.ndarray, "responses rows"]
    trials: Float[np.ndarray, "responses rows"]

    def __len__(self) -> int:
        return len(self.y)

    def create_problem(self, problem: Problem, index: int, max_model_count: int = DEFAULT_MAX_MODEL_COUNT) -> Problem:
        rows = self._find_observed_rows(problem, index)
        if len(rows) < 2:
            raise JaxselError("It has fewer than two values.")
        outcome = Outcome(y=self.y[index], weights=problem.outcome.weights, trials=self.trials[index])
        return problem.with_data(select_design_rows(problem.design, rows), outcome.select(rows))

    def get_response(self, problem: Problem, index: int) -> Float[np.ndarray, " rows"]:
        return self.y[index, self._find_observed_rows(problem, index)]

    def compute_grams(self, problem: Problem) -> ReplicateGrams:
        """Return the Gram matrix of each response. That of a response with missing values contains NaN."""
        return compute_response_grams(problem, self.y)

    def concatenate(self, other: Self) -> Self:
        return replace(self, y=np.vstack([self.y, other.y]), trials=np.vstack([self.trials, other.trials]))

    def select(self, replicates: slice) -> Self:
        return replace(self, y=self.y[replicates], trials=self.trials[replicates])

    def _find_observed_rows(self, problem: Problem, index: int) -> RowIndices:
        return np.flatnonzero(np.isfinite(self.y[index]) & (problem.outcome.weights > 0))


@dataclass(frozen=True)
class GeneratedDesigns(ReplicateBatch):
    """Replicates that each have a new design.

    Attributes:
        data: The design and the outcome of each replicate.
        test_designs: For each replicate, rows that are independent of it.
    """

    data: list[tuple[Design, Outcome]]
    test_designs: list[Design]

    def __len__(self) -> int:
        return len(self.data)

    def create_problem(self, problem: Problem, index: int, max_model_count: int = DEFAULT_MAX_MODEL_COUNT) -> Problem:
        design, outcome = self.data[index]
        return problem.with_data(design, outcome)

    def get_response(self, problem: Problem, index: int) -> Float[np.ndarray, " rows"]:
        _, outcome = self.data[index]
        return outcome.y[outcome.weights > 0]

    def compute_grams(self, problem: Problem) -> ReplicateGrams:
        return compute_design_grams(problem, self.data)

    def concatenate(self, other: Self) -> Self:
        return replace(self, data=self.data + other.data, test_designs=self.test_designs + other.test_designs)

    def select(self, replicates: slice) -> Self:
        return replace(self, data=self.data[replicates], test_designs=self.test_designs[replicates])


def draw_seeded_batch(
    draw: Callable[[np.random.Generator, int], ReplicateBatch], seed: int, indices: range, row_count: int
) -> ReplicateBatch:
    """Return the replicates at `indices`, where `draw(rng, count)` draws replicates of about `row_count` rows.

    Replicates are drawn in fixed blocks with separate generators, so each depends only on `seed` and its index.
    """
    block_size = min(max(_SEED_BLOCK_ENTRIES // row_count, 1), _MAX_SEED_BLOCK_SIZE)
    block_indices = range(indices.start // block_size, (indices.stop - 1) // block_size + 1)
    blocks = [draw(create_generator(seed, "replicates", block_index), block_size) for block_index in block_indices]
    batch = reduce(lambda first, second: first.concatenate(second), blocks)
    start = indices.start - block_indices.start * block_size
    return batch.select(slice(start, start + len(indices)))


def create_replicate_problem(problem: Problem, rows: RowIndices) -> Problem:
    """Return `problem` at `rows`, with a solver that starts from the fit to all rows where that helps."""
    return ResampledRows(rows=[rows]).create_problem(problem, 0)


def has_shared_columns(problem: Problem) -> bool:
    """Return whether every model of `problem` is a subset of one set of usable columns, as batched fits require."""
    return not problem.design.coding.switches and bool(problem.scaling.is_usable.all())


def _add_warm_start(replicate: Problem, original: Problem, rows: RowIndices | slice, max_model_count: int) -> Problem:
    """Return `replicate`, which has `rows` of `original`, set to start from the global fit of `original`.

    Only a GLM does so, and only if that fit is regular and has many more rows than columns.
    """
    if not isinstance(original.solver, NewtonSolver):
        return replicate
    min_row_count = _MIN_WARM_START_ROWS_PER_COLUMN * original.design.coding.global_column_count
    if original.row_count <= min_row_count or original.global_fit.status[0] > Status.BOUNDARY:
        return replicate
    compute_start = partial(_compute_global_predictors, original, rows, replicate.outcome.weights > 0)
    solver = create_warm_started_solver(replicate.solver, original.solver, compute_start, max_model_count)
    return replace(replicate, solver=solver)


def _compute_global_predictors(
    problem: Problem, rows: RowIndices | slice, is_used: Bool[np.ndarray, " selected"]
) -> Float[np.ndarray, "predictors used"]:
    """Return the global model's linear predictors at those `rows` of `problem` where `is_used`."""
    return np.array(problem.compute_predictors(problem.global_fit))[:, rows][:, is_used]
