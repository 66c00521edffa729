"""Convert the results of the Newton methods to `FitBatch` records, with log-likelihoods and statuses."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.solvers.basis import OrthonormalBasis
from jaxsel.solvers.fits import ColumnIndices, FitBatch, ParameterEstimates, Status
from jaxsel.solvers.likelihood import Likelihood, find_boundary_fits
from jaxsel.solvers.newton.damped_newton import Solution
from jaxsel.solvers.newton.reference import WeightedRows
from jaxsel.solvers.newton.separation import compute_null_projector


class FastFits(NamedTuple):
    """The result of a fast method, with the model axis first. The other fields are valid only where `converged`.

    `point` has a coefficient for each slot and then the working auxiliary parameters. `inverse` is the coefficients'
    inverse Hessian, and `pearson` is Pearson's statistic if the dispersion is profiled.
    """

    converged: Bool[np.ndarray, " models"]
    loss: Float[np.ndarray, " models"]
    deviance: Float[np.ndarray, " models"]
    pearson: Float[np.ndarray, " models"]
    point: Float[np.ndarray, "models parameters"]
    inverse: Float[np.ndarray, "models slots slots"]


class RawFits(NamedTuple):
    """Fits on the scale of the optimiser, on which `coef` is `scale` times the standardised coefficients."""

    columns: ColumnIndices
    rank: Int[np.ndarray, " models"]
    status: Int[np.ndarray, " models"]
    loss: Float[np.ndarray, " models"]
    deviance: Float[np.ndarray, " models"]
    pearson: Float[np.ndarray, " models"]
    coef: Float[np.ndarray, "models slots"]
    auxiliary: Float[np.ndarray, "models auxiliary"]  # on the working scale
    inverse: Float[np.ndarray, "models slots slots"]
    scale: float
    basis_transform: Float[np.ndarray, "models slots slots"] | None = None
    null_projector: Float[np.ndarray, "models slots slots"] | None = None


def select_converged_fits(fits: FastFits, columns: ColumnIndices, scale: float) -> RawFits:
    """Return the converged models of `fits`, whose slots hold `columns` and whose coefficients have this `scale`."""
    if not fits.converged.all():
        columns = columns[fits.converged]
        fits = FastFits._make(field[fits.converged] for field in fits)
    slot_count = columns.shape[1]
    return RawFits(
        columns=columns,
        rank=(columns >= 0).sum(1),
        status=np.full(len(columns), Status.OK),
        loss=fits.loss,
        deviance=fits.deviance,
        pearson=fits.pearson,
        coef=fits.point[:, :slot_count],
        auxiliary=fits.point[:, slot_count:],
        inverse=fits.inverse,
        scale=scale,
    )


def convert_solution(solution: Solution, span: OrthonormalBasis, columns: ColumnIndices, scale: float) -> RawFits:
    """Return the damped Newton `solution`, which is in the bases of `span`, as coefficients of `columns`."""
    slot_count = columns.shape[1]
    is_aliased = (solution.status == Status.OK) & (span.rank < (columns >= 0).sum(1))
    return RawFits(
        columns=columns,
        rank=span.rank,
        status=np.where(is_aliased, Status.ALIASED, solution.status),
        loss=solution.evaluation.loss,
        deviance=solution.evaluation.deviance,
        pearson=solution.evaluation.pearson,
        coef=(span.basis_transform @ solution.point[:, :slot_count, None])[:, :, 0],
        auxiliary=solution.point[:, slot_count:],
        inverse=solution.inverse,
        scale=scale,
        basis_transform=span.basis_transform,
        null_projector=compute_null_projector(span, solution.undetermined),
    )


def build_fits(
    raw: RawFits,
    model_indices: Int[np.ndarray, " models"],
    rows: WeightedRows,
    likelihood: Likelihood,
    saturated_loglik: float | None,
) -> FitBatch:
    """Return the fits `raw` of `likelihood` on `rows`, labelled with `model_indices`.

    `saturated_loglik` is the log-likelihood at a loss of 0. It is None if the dispersion is profiled, because the
    log-likelihood is then not linear in the loss.
    """
    properties = likelihood.properties
    dispersion = np.ones(len(raw.loss))
    if properties.profiles_dispersion:
        raw, dispersion = _profile_dispersion(raw, rows, likelihood)
    status = raw.status
    natural = likelihood.convert_to_natural(raw.auxiliary.T, np.array(rows.response_mean))
    if natural:
        is_on_boundary = find_boundary_fits(likelihood.model.auxiliary, natural) & (status == Status.OK)
        status = np.where(is_on_boundary, Status.BOUNDARY, status)

    nan_if_unranked = np.where(status >= Status.TOO_FEW_ROWS, np.nan, 0)
    nan_if_failed = np.where(status == Status.FAILED, np.nan, 0)
    with np.errstate(all="ignore"):
        loss = raw.loss + nan_if_unranked
        if saturated_loglik is None:
            loglik = likelihood.model.compute_loglik(loss, rows.outcome)
        else:
            loglik = saturated_loglik - loss
    estimates = ParameterEstimates(
        columns=raw.columns,
        coef=raw.coef / raw.scale + nan_if_failed[:, None],
        cov=raw.inverse,
        covariance_scale=(dispersion + nan_if_unranked) / raw.scale**2,
        dispersion=dispersion,
        basis_transform=raw.basis_transform,
        null_projector=raw.null_projector,
    )
    return FitBatch(
        model_indices=model_indices,
        loglik=loglik,
        df=raw.rank + int(properties.profiles_dispersion) + likelihood.auxiliary_count,
        rank=raw.rank,
        status=status,
        deviance=raw.deviance + nan_if_unranked if properties.reports_deviance else -2 * loglik,
        estimates=estimates.with_auxiliary_parameters(natural),
    )


def _profile_dispersion(
    raw: RawFits, rows: WeightedRows, likelihood: Likelihood
) -> tuple[RawFits, Float[np.ndarray, " models"]]:
    """Return `raw` with its perfect and saturated fits marked, and Pearson's estimate of each dispersion."""
    min_loss = likelihood.model.estimate_loss_rounding(rows.outcome)
    residual_df = len(rows.x) - raw.rank
    status = np.where((raw.loss <= min_loss) & (raw.status < Status.FAILED), Status.PERFECT_FIT, raw.status)
    status = np.where(residual_df <= 0, Status.TOO_FEW_ROWS, status)
    dispersion = np.maximum(raw.pearson, 2 * min_loss) / np.maximum(residual_df, 1)
    return raw._replace(status=status, loss=np.maximum(raw.loss, min_loss)), dispersion
