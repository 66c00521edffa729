"""Fit a list of GLMs to a whole batch of replicates with one compiled kernel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import TermIndices, to_mask
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.batches import SharedDesignBatch, has_shared_columns
from jaxsel.solvers.fits import FitBatch, ParameterEstimates, Status
from jaxsel.solvers.newton.replicates import ReplicateKernel
from jaxsel.solvers.newton.solver import NewtonSolver


class GlmReplicateFits(NamedTuple):
    """Every model in every replicate. `loss` is minus the log-likelihood, without the replicate's constant."""

    is_converged: Bool[np.ndarray, " replicates"]  # whether all the replicate's models are
    row_count: Float[np.ndarray, " replicates"]
    loss: Float[np.ndarray, "replicates models"]
    coef: Float[np.ndarray, "replicates models columns"]


def supports_glm_replicates(problem: Problem) -> bool:
    """Return whether a `GlmReplicateFitter` can fit the models of `problem`."""
    return bool(
        isinstance(problem.solver, NewtonSolver)
        and problem.supports_device_reduction
        and has_shared_columns(problem)
        and problem.global_fit.status[0] == Status.OK
    )


class GlmReplicateFitter:
    """Fits the models in `term_indices` to replicates of `problem` that differ in their responses or frequencies."""

    def __init__(self, problem: Problem, term_indices: TermIndices) -> None:
        assert isinstance(problem.solver, NewtonSolver)
        self._problem = problem
        self._columns = problem.get_columns(term_indices)
        self._kernel = ReplicateKernel(problem.solver, self._columns)
        self.rank: Int[np.ndarray, " models"] = (self._columns >= 0).sum(1)

    def fit(self, batch: SharedDesignBatch) -> GlmReplicateFits:
        """Fit every model to every replicate of `batch`."""
        weights = self._problem.outcome.weights
        is_used = weights > 0
        frequencies = batch.count_frequencies(self._problem)[:, is_used]
        y = batch.get_responses(self._problem)[:, is_used]
        fits = self._kernel.fit(y, frequencies * weights[is_used])
        return GlmReplicateFits(
            is_converged=fits.converged, row_count=frequencies.sum(1, dtype=float), loss=fits.loss, coef=fits.coef
        )

    def select_fits(
        self,
        fits: GlmReplicateFits,
        replicate_indices: Int[np.ndarray, " selected"],
        model_indices: Int[np.ndarray, " selected"],
    ) -> FitBatch:
        """Return the `fits` at each pair of `replicate_indices` and `model_indices`, without covariances."""
        selected_count = len(model_indices)
        column_count = fits.coef.shape[2]
        is_present = to_mask(self._columns[model_indices], column_count)
        estimates = ParameterEstimates(
            columns=np.where(is_present, np.arange(column_count), -1),
            coef=fits.coef[replicate_indices, model_indices],
            cov=np.zeros((selected_count, 0, 0)),
            covariance_scale=np.ones(selected_count),
            dispersion=np.ones(selected_count),
        )
        loss = fits.loss[replicate_indices, model_indices]
        rank = self.rank[model_indices]
        return FitBatch(
            model_indices=np.arange(selected_count),
            loglik=-loss,
            df=rank,
            rank=rank,
            status=np.full(selected_count, Status.OK),
            deviance=2 * loss,
            estimates=estimates,
        )
