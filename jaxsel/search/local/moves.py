"""Moves from one admissible model to another. A move is a mask of the terms to switch (add or drop)."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import to_indices
from jaxsel.fitting.problem import Problem
from jaxsel.search.candidates.constraints import Constraints

TermMasks = Bool[np.ndarray, "_models terms"]  # one call may involve several sets of models, so their axis is unbound

_SIMILAR_TERM_COUNT = 3  # swap candidates for each term
_MAX_SIMILARITY_ROWS = 5000
_MIN_COLUMN_NORM = 1e-300
_MIN_ROWS_PER_COLUMN = 4  # in an initial model


def to_packed_indices(models: TermMasks) -> Int[np.ndarray, "_models _slots"]:
    """Return the term indices of `models`, padded with -1 to the size of the largest."""
    return to_indices(models)[:, : models.sum(1).max(initial=0)].astype(np.int16)


def find_term_groups(constraints: Constraints) -> Bool[np.ndarray, "terms terms"]:
    """Return in row t the terms that move with term t, because under `constraints` they require each other."""
    return constraints.requires & constraints.requires.T


class Moves:
    """The moves among the models of `problem` that satisfy `constraints`."""

    def __init__(self, problem: Problem, constraints: Constraints) -> None:
        self.problem = problem
        self.constraints = constraints
        self.groups = find_term_groups(constraints)
        is_first_of_group = ~np.tril(self.groups, -1).any(1)
        self.movable_terms = np.flatnonzero(constraints.is_reachable & ~constraints.is_fixed & is_first_of_group)

        dependencies = (constraints.requires & ~np.eye(len(self.groups), dtype=bool)) | constraints.excludes
        self.is_dependent = dependencies.any(0) | dependencies.any(1)
        self._dependent_terms = np.flatnonzero(self.is_dependent)
        submatrix = np.ix_(self._dependent_terms, self._dependent_terms)
        self._requires = constraints.requires[submatrix].astype(np.float32)  # floats, so that products use BLAS
        self._excludes = constraints.excludes[submatrix].astype(np.float32)

    @property
    def has_dependencies(self) -> bool:
        """Whether any term requires or excludes another."""
        return len(self._dependent_terms) > 0

    def is_admissible(self, models: Bool[np.ndarray, "models terms"]) -> Bool[np.ndarray, " models"]:
        """Return which of `models` satisfy the constraints, assuming that they have the fixed terms."""
        sizes = models.sum(1)
        is_admissible = (self.constraints.min_terms <= sizes) & (sizes <= self.constraints.max_terms)
        if self.has_dependencies:
            is_present = models[:, self._dependent_terms]
            violations = np.where(is_present, is_present @ self._excludes, is_present @ self._requires)
            is_admissible &= ~violations.any(1)
        return is_admissible

    @cached_property
    def term_similarity(self) -> Float[np.ndarray, "movable movable"]:
        """The largest squared correlation between two movable terms' columns, or 1 if they exclude each other."""
        movable_count = len(self.movable_terms)
        if not movable_count:
            return np.zeros((0, 0))
        problem = self.problem
        coding = problem.design.coding
        rows = np.flatnonzero(problem.outcome.weights > 0)
        rows = rows[:: 1 + len(rows) // _MAX_SIMILARITY_ROWS]
        x = problem.scaling.standardize(problem.design.x[rows])[:, : coding.global_column_count]
        x /= np.maximum(np.linalg.norm(x, axis=0), _MIN_COLUMN_NORM)
        starts = coding.starts[: problem.term_count]
        similarity = np.maximum.reduceat(np.maximum.reduceat((x.T @ x) ** 2, starts, 0), starts, 1)
        similarity = np.where(self.constraints.excludes, 1, similarity)
        return similarity[np.ix_(self.movable_terms, self.movable_terms)] * (1 - np.eye(movable_count))

    @cached_property
    def similar_terms(self) -> Int[np.ndarray, "movable similar"]:
        """The terms that are most similar to each movable term, as indices into `movable_terms`."""
        return np.argsort(-self.term_similarity, axis=1, kind="stable")[:, :_SIMILAR_TERM_COUNT]

    @cached_property
    def _swap_pairs(self) -> Int[np.ndarray, "pairs 2"]:
        terms = np.repeat(self.movable_terms, self.similar_terms.shape[1])
        pairs = np.column_stack([terms, self.movable_terms[self.similar_terms.ravel()]])
        return np.unique(np.sort(pairs, axis=1), axis=0)

    def list_moves(self, model: Bool[np.ndarray, " terms"]) -> TermMasks:
        """Return every admissible addition, removal and swap of similar terms from `model`."""
        pairs = self._swap_pairs[model[self._swap_pairs].sum(1) == 1]
        swaps = self.groups[pairs[:, 0]] | self.groups[pairs[:, 1]]
        switches = np.concatenate([self.groups[self.movable_terms], swaps])
        return switches[self.is_admissible(switches ^ model)]

    def sample_initial_models(self, count: int, rng: np.random.Generator) -> TermMasks:
        """Return up to `count` admissible models of random sizes, with far fewer columns than there are rows."""
        constraints = self.constraints
        widths = self.problem.term_widths
        mean_width = max(widths.sum() / max(len(widths), 1), 1)
        max_size = min(constraints.max_terms, int(self.problem.row_count / _MIN_ROWS_PER_COLUMN / mean_width))
        target_sizes = rng.integers(constraints.min_terms, max(max_size, constraints.min_terms) + 1, count)
        models = np.tile(constraints.is_fixed, (count, 1))
        for terms in rng.permuted(np.tile(self.movable_terms, (count, 1)), axis=1).T:
            growing = np.flatnonzero(models.sum(1) < target_sizes)
            if not len(growing):
                break
            extended = models[growing] | constraints.requires[terms[growing]]
            has_conflict = (extended & constraints.excludes[terms[growing]]).any(1)
            is_valid = (extended.sum(1) <= constraints.max_terms) & ~has_conflict
            models[growing[is_valid]] = extended[is_valid]
        return models[self.is_admissible(models)]
