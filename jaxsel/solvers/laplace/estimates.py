"""Convert the minima of a batch of GLMMs to their statuses, estimates and covariances."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from jaxsel.runtime.optimize.newton import expand_lower_bounds, profile_hessian, restrict_hessian
from jaxsel.solvers.fits import ColumnIndices, FitBatch, ParameterEstimates, Status
from jaxsel.solvers.laplace.batch import BatchOptimizer
from jaxsel.solvers.likelihood import find_boundary_fits
from jaxsel.solvers.newton.separation import compute_finite_covariance, compute_null_projector


def build_fits(batch: BatchOptimizer, model_indices: Int[np.ndarray, " models"], columns: ColumnIndices) -> FitBatch:
    """Return the fits at the minima of `batch`, whose models have these `model_indices` and `columns`."""
    marginal = batch.marginal
    likelihood = marginal.likelihood
    minimum = batch.minimum
    span = batch.subspaces.span
    entry_count = marginal.structure.entry_count
    entries, is_singular = marginal.structure.snap_to_boundary(minimum.point[:, -entry_count:])
    auxiliary = likelihood.convert_to_natural(
        minimum.point[:, batch.size : -entry_count].T, marginal.data.response_mean
    )

    # Standard errors allow for the uncertainty of the other parameters, except those on a boundary.
    is_free = minimum.point > expand_lower_bounds(minimum.point, marginal.lower)
    is_free[:, -entry_count:] &= entries != 0
    hessian = profile_hessian(restrict_hessian(minimum.hessian, is_free), batch.size)
    covariance, undetermined_directions, coefficient_status = compute_finite_covariance(
        hessian, batch.find_recession_directions(), np.zeros(batch.model_count, int)
    )

    has_failed = minimum.loss == np.inf
    is_on_boundary = ~is_free[:, batch.size :].all(1) | find_boundary_fits(likelihood.model.auxiliary, auxiliary)
    is_aliased = (span.rank < (columns >= 0).sum(1)) | (coefficient_status == Status.ALIASED)
    status = np.select(
        [has_failed, coefficient_status >= Status.BOUNDARY, is_singular, is_on_boundary, is_aliased],
        [Status.FAILED, coefficient_status, Status.SINGULAR, Status.BOUNDARY, Status.ALIASED],
    )

    scale = np.where(has_failed, np.nan, marginal.coefficient_scale / marginal.reference.scale)
    basis_coef = batch.subspaces.compute_coefficients(minimum.point)
    estimates = ParameterEstimates(
        columns=columns,
        coef=(span.basis_transform @ basis_coef[:, :, None])[:, :, 0] * scale[:, None],
        cov=covariance,
        covariance_scale=scale**2,
        dispersion=np.ones(batch.model_count),
        basis_transform=span.basis_transform,
        null_projector=compute_null_projector(span, undetermined_directions),
        factor_entries=entries,
        modes=batch.modes,
    )
    loss = np.where(has_failed, np.nan, minimum.loss)
    loglik = likelihood.model.compute_loglik(loss, marginal.glm_solver.rows.outcome)
    return FitBatch(
        model_indices=model_indices,
        loglik=loglik,
        df=span.rank + len(marginal.lower),
        rank=span.rank,
        status=status,
        deviance=-2 * loglik,
        estimates=estimates.with_auxiliary_parameters(auxiliary),
    )
