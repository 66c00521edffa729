"""The sampling step of a bootstrap: draw rows, clusters or responses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsel.analysis.resampling.selectors import Selector
from jaxsel.design.design import Design
from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.batches import ReplicateBatch, ResampledRows, SimulatedResponses, draw_seeded_batch
from jaxsel.fitting.replicates.responses import GeneratingParameters, get_fitted_parameters, sample_responses
from jaxsel.fitting.replicates.rows import RowLabels, find_outermost_groups, is_nested
from jaxsel.search.cross_validation.folds import check_same_order, get_most_grouped_problem, read_labels
from jaxsel.solvers.fits import Status

METHODS = ["case", "cluster", "residual", "parametric"]


@dataclass(frozen=True)
class BootstrapSampler(ABC):
    """Draws replicates of `problem` by `method`, which is one of `METHODS`."""

    method: str
    problem: Problem

    def draw_batch(self, seed: int, indices: range) -> ReplicateBatch:
        """Return the replicates at `indices`. Each depends only on `seed` and its index."""
        return draw_seeded_batch(self._draw_replicates, seed, indices, len(self.problem.design.x))

    @abstractmethod
    def _draw_replicates(self, rng: np.random.Generator, replicate_count: int) -> ReplicateBatch: ...


@dataclass(frozen=True)
class CaseSampler(BootstrapSampler):
    """Draws the rows of positive weight with replacement."""

    def _draw_replicates(self, rng: np.random.Generator, replicate_count: int) -> ResampledRows:
        used_rows = np.flatnonzero(self.problem.outcome.weights > 0)
        draws = rng.integers(len(used_rows), size=(replicate_count, len(used_rows)))
        return ResampledRows(rows=list(used_rows[draws]))


@dataclass(frozen=True)
class ClusterSampler(BootstrapSampler):
    """Draws whole `clusters` with replacement."""

    clusters: RowLabels

    def _draw_replicates(self, rng: np.random.Generator, replicate_count: int) -> ResampledRows:
        used_rows = np.flatnonzero(self.problem.outcome.weights > 0)
        rows_by_cluster = used_rows[np.argsort(self.clusters[used_rows], kind="stable")]
        cluster_sizes = np.bincount(self.clusters[used_rows])
        cluster_sizes = cluster_sizes[cluster_sizes > 0]
        cluster_ends = np.cumsum(cluster_sizes)
        cluster_count = len(cluster_sizes)

        rows = []
        draw_labels = []
        for drawn_clusters in rng.integers(cluster_count, size=(replicate_count, cluster_count)):
            drawn_sizes = cluster_sizes[drawn_clusters]
            draw_of_row = np.repeat(np.arange(cluster_count), drawn_sizes)
            # Each draw's rows are consecutive both in the replicate and in `rows_by_cluster`.
            index_shifts = cluster_ends[drawn_clusters] - np.cumsum(drawn_sizes)
            rows.append(rows_by_cluster[np.arange(len(draw_of_row)) + index_shifts[draw_of_row]])
            draw_labels.append(draw_of_row)
        return ResampledRows(rows=rows, draw_labels=draw_labels, clusters=self.clusters)


@dataclass(frozen=True)
class ResponseSampler(BootstrapSampler):
    """Draws responses from `parameters`, at the original rows."""

    parameters: GeneratingParameters

    def _draw_replicates(self, rng: np.random.Generator, replicate_count: int) -> SimulatedResponses:
        problem = self.problem
        outcome = sample_responses(problem, problem.design, problem.outcome, self.parameters, rng, replicate_count)
        return SimulatedResponses(outcome=outcome)


def read_sampler(selector: Selector, method: Any, clusters: Any) -> BootstrapSampler:
    """Validate a user's `method` and `clusters`, and return the sampler for the problems of `selector`."""
    check_choice("method", method, [None, *METHODS])
    check_same_order(selector.problems)
    problem = get_most_grouped_problem(selector.problems)
    if method is None:
        method = _choose_default_method(problem.design) if clusters is None else "cluster"
    if clusters is not None and method != "cluster":
        raise JaxselError(f"`clusters` is for method='cluster', not {method!r}.")
    if method == "case":
        return CaseSampler(method=method, problem=problem)
    if method == "cluster":
        return ClusterSampler(method=method, problem=problem, clusters=_read_clusters(problem.design, clusters))
    return create_response_sampler(selector.global_model, method)


def _choose_default_method(design: Design) -> str:
    """Return the method that respects the groups of `design`. Crossed groups cannot be resampled as clusters."""
    if not design.random:
        return "case"
    outermost_groups = find_outermost_groups(design)
    is_hierarchical = all(is_nested(block.fitted.codes, outermost_groups) for block in design.random)
    return "cluster" if is_hierarchical else "parametric"


def _read_clusters(design: Design, clusters: Any) -> RowLabels:
    """Return the codes of a user's `clusters` or, without any, of the outermost groups of `design`."""
    codes = None
    if clusters is not None:
        codes = read_labels(design, clusters, "clusters")
    elif design.random:
        codes = find_outermost_groups(design)
    if codes is None or codes.max() < 1:
        raise JaxselError("A cluster bootstrap needs `clusters`: a column or array that has at least two values.")
    return codes


def create_response_sampler(model: FittedModel, method: str) -> ResponseSampler:
    """Return the sampler that draws responses from `model`, by the `"parametric"` or the `"residual"` `method`."""
    status = Status(model.fits.status[0])
    if model.residual_df < 1 or status >= Status.PERFECT_FIT:
        reason = status.label if model.residual_df > 0 else "no residuals"
        raise JaxselError(f"Responses cannot be drawn from {model.formula}: {reason}. Resample the rows instead.")
    parameters = get_fitted_parameters(model, resample_residuals=method == "residual")
    return ResponseSampler(method=method, problem=model.problem, parameters=parameters)
