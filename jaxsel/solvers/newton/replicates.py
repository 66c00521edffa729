"""The BFGS kernel with one more batch axis: replicates that differ only in their responses and row weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxsel.design.coding import to_mask
from jaxsel.runtime.backend import Array, reshape_to_batches, run_kernel
from jaxsel.solvers.fits import ColumnIndices
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.objective import KernelData, compute_packed_grams, evaluate_loss, unpack_triangle
from jaxsel.solvers.newton.quasi_newton import KernelResult, QuadraticApproximation, fit_bfgs
from jaxsel.solvers.newton.solver import NewtonSolver

_MAX_LANES = 64  # models that are fitted at a time
_REPLICATES_PER_CALL = 4


class ReplicateFits(NamedTuple):
    """The losses and standardised coefficients. A replicate has `converged` if all its models have."""

    converged: Bool[np.ndarray, " replicates"]
    loss: Float[np.ndarray, "replicates models"]
    coef: Float[np.ndarray, "replicates models columns"]


def fit_replicate(
    y: Real[Array, "blocks rows 1"],
    weight: Real[Array, "blocks rows 1"],
    columns: Int[Array, "steps slots lanes"],
    data: KernelData,
    original: QuadraticApproximation,
    centre: Float[Array, " coordinates"],
    *,
    likelihood: Likelihood,
) -> tuple[Bool[Array, ""], Float[Array, "steps lanes"], Float[Array, "steps slots lanes"]]:
    """Fit the aligned `columns` to `data` with this `y` and `weight`. Return (all converged, losses, scaled points).

    The models start from the replicate's quadratic approximation at `centre`, the fit to the original data.
    """
    import jax

    data = data._replace(blocks=data.blocks._replace(y=y, weight=weight))
    evaluation = evaluate_loss(centre[:, None], data, likelihood, compute_packed_grams, for_covariance=True)
    hessian = unpack_triangle(evaluation.hessian, len(centre))[:, :, 0]
    gradient = evaluation.gradient[:, 0]
    quadratic = original._replace(
        gram=original.triangle.T @ hessian @ original.triangle,
        moment=(hessian @ centre - gradient) @ original.triangle,
    )

    def fit_batch(batch_columns: Array) -> KernelResult:
        return fit_bfgs(batch_columns, data, quadratic, likelihood=likelihood, is_aligned=True, skips_hessian=False)

    fits = jax.lax.map(fit_batch, columns)
    return fits.converged.all(), fits.loss, fits.point


class ReplicateKernel:
    """Fits the models with these `columns` to replicates of the data of `solver`, which has coefficients only."""

    def __init__(self, solver: NewtonSolver, columns: ColumnIndices) -> None:
        self._likelihood = solver.likelihood
        self._reference = solver.global_reference
        self._quadratic = solver.get_quadratic(is_dense=True)
        self._model_count = len(columns)
        aligned_columns = np.where(to_mask(columns, solver.column_count), np.arange(solver.column_count), -1)
        lanes = min(_MAX_LANES, 1 << (self._model_count - 1).bit_length())
        steps = -(-self._model_count // lanes)
        self._columns = np.ascontiguousarray(reshape_to_batches(aligned_columns, steps, lanes).mT)

    def fit(
        self, y: Real[np.ndarray, "replicates rows"], weights: Real[np.ndarray, "replicates rows"]
    ) -> ReplicateFits:
        """Fit every model to each replicate's `y` and `weights`, which cover the solver's rows of positive weight."""
        data = self._reference.data
        replicate_count, row_count = y.shape
        replicate_padding = (0, -replicate_count % _REPLICATES_PER_CALL)
        row_padding = (0, data.blocks.y.size - row_count)
        y = np.pad(y, [replicate_padding, row_padding], "edge")
        weights = np.pad(weights, [replicate_padding, (0, 0)], "edge")
        weights = np.pad(weights, [(0, 0), row_padding])

        shared = (self._columns, data, self._quadratic, self._reference.minimum)
        batch_shape = (-1, _REPLICATES_PER_CALL, *data.blocks.y.shape)
        call_outputs = []
        for batches in zip(y.reshape(batch_shape), weights.reshape(batch_shape)):
            outputs = run_kernel(fit_replicate, batches, shared, compiled=True, likelihood=self._likelihood)
            call_outputs.append([np.asarray(output) for output in outputs])
        converged, loss, point = (np.concatenate(field)[:replicate_count] for field in zip(*call_outputs))
        scaled_coef = point.swapaxes(2, 3).reshape(replicate_count, -1, point.shape[2])
        return ReplicateFits(
            converged=converged,
            loss=loss.reshape(replicate_count, -1)[:, : self._model_count],
            coef=scaled_coef[:, : self._model_count] / self._reference.scale,
        )
