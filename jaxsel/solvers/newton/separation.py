"""The recession directions of a fit, along which its estimates diverge, and the covariance in the other directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.optimize.newton import invert_with_pivots
from jaxsel.solvers.basis import OrthonormalBasis
from jaxsel.solvers.fits import Status
from jaxsel.solvers.likelihood import Likelihood, PredictorSpec
from jaxsel.solvers.newton.objective import RowBlock, create_gram_function
from jaxsel.solvers.newton.reference import ReferenceFit

Directions = Float[np.ndarray, "models size size"]  # orthonormal columns, and columns of zeros

_BATCH_ENTRIES = 2**21  # models times rows times coefficients
_MAX_SATURATED_SENSITIVITY = 1e-6  # the log-likelihood that a row at its limit can still gain or lose
# A secondary predictor is at its limit if its absolute value exceeds the logarithm of both these odds.
_MIN_LIMIT_ODDS = 1e5
_LIMIT_ODDS_PER_ROW = 100
_EXTREME_PREDICTOR = 1e3  # at which an inverse link has either reached its limit or overflowed
_MAX_NULL_EIGENVALUE = 1e-13  # of a Gram matrix whose eigenvalues are at most 1
# A direction is undetermined if its curvature is below either of these.
_MIN_RELATIVE_CURVATURE = 1e-4  # relative to what it would be if the coefficients were uncorrelated
_MIN_CURVATURE = 1e-9
_MIN_NORM = 1e-300  # avoids division by zero for a column of zeros


class RecessionDirections(NamedTuple):
    """The directions that move only rows in which a predictor has reached a limit.

    Attributes:
        mean_directions: Those of the mean's predictor.
        secondary_directions: Those of all later predictors, or None if there are no such predictors.
        reaches_upper_limit: Whether a later predictor is at its upper limit in some row, as when an extra zero is
            certain. That is separation, whereas a lower limit is a boundary.
    """

    mean_directions: Directions
    secondary_directions: Directions | None
    reaches_upper_limit: Bool[np.ndarray, " models"]

    @property
    def has_secondary_directions(self) -> Bool[np.ndarray, " models"]:
        if self.secondary_directions is None:
            return np.zeros_like(self.reaches_upper_limit)
        return np.asarray(self.secondary_directions.any((1, 2)))


def find_recession_directions(
    reference: ReferenceFit,
    block: RowBlock,
    likelihood: Likelihood,
    basis: Float[np.ndarray, "models size coordinates"],
    coef: Float[np.ndarray, "models size"],
    compute_sensitivity: Callable[[slice, list[np.ndarray]], np.ndarray] | None,
) -> RecessionDirections:
    """Return the recession directions of the fits `coef` in `basis`, on the rows of `block`.

    `compute_sensitivity(models, predictors)` returns how much each row's log-likelihood can still change with the
    mean's predictor. If it is None, the mean has no directions. Nor has a predictor whose link does not saturate.
    """
    model_count, size = coef.shape
    row_count = len(block.q)
    mean_directions = np.zeros((model_count, size, size))
    secondary_directions = np.zeros((model_count, size, size))
    reaches_upper_limit = np.zeros(model_count, bool)
    threshold = np.log(max(_MIN_LIMIT_ODDS, _LIMIT_ODDS_PER_ROW * row_count))
    specs = likelihood.model.predictors
    saturating_indices = [index for index in range(1, len(specs)) if specs[index].link.saturates]

    batch_size = max(_BATCH_ENTRIES // (row_count * max(size, 1)), 1)
    for start in range(0, model_count, batch_size):
        models = slice(start, start + batch_size)
        predictors = block.compute_predictors((coef[models, None] @ basis[models])[:, 0].T, likelihood)
        if compute_sensitivity is not None:
            is_at_limit = compute_sensitivity(models, predictors) < _MAX_SATURATED_SENSITIVITY
            mean_directions[models] = _find_null_directions(reference, 0, basis[models], is_at_limit)
        for index in saturating_indices:
            is_at_upper_limit = (predictors[index] > threshold) & _has_upper_limit(specs[index])
            is_at_limit = (predictors[index] < -threshold) | is_at_upper_limit
            directions = _find_null_directions(reference, index, basis[models], is_at_limit)
            if index != saturating_indices[0]:
                directions = _merge_directions(secondary_directions[models], directions)
            secondary_directions[models] = directions
            reaches_upper_limit[models] |= is_at_upper_limit.any(0)
    return RecessionDirections(
        mean_directions=mean_directions,
        secondary_directions=secondary_directions if likelihood.has_secondary_predictors else None,
        reaches_upper_limit=reaches_upper_limit,
    )


@np.errstate(all="ignore")
def _has_upper_limit(spec: PredictorSpec) -> bool:
    """Return whether the saturating link of `spec` has a limit at plus infinity too. The log link has none."""
    return bool(np.isfinite(spec.link.inverse(np.array([_EXTREME_PREDICTOR]))).all())


def _merge_directions(first: Directions, second: Directions) -> Directions:
    """Return one basis for the directions `first` and `second`, which are orthogonal to each other."""
    eigenvalues, eigenvectors = np.linalg.eigh(first @ first.mT + second @ second.mT)
    return eigenvectors * eigenvalues.round()[:, None]  # a projector's eigenvalues are 0 or 1


def _find_null_directions(
    reference: ReferenceFit,
    predictor_index: int,
    basis: Float[np.ndarray, "models size coordinates"],
    is_at_limit: Bool[np.ndarray, "rows models"],
) -> Directions:
    """Return the directions in `basis` that change only the predictor `predictor_index`, and only in `is_at_limit`."""
    coordinates = reference.predictor_slices[predictor_index]
    predictor_basis = basis[:, :, coordinates]
    weights = ~is_at_limit * reference.weights[predictor_index][:, None]
    gram = create_gram_function(predictor_basis)(reference.q[:, coordinates], weights).transpose(2, 0, 1)
    other_predictors_gram = basis @ basis.mT - predictor_basis @ predictor_basis.mT
    eigenvalues, eigenvectors = np.linalg.eigh(gram + other_predictors_gram + project_on_empty_slots(basis))
    return eigenvectors * (eigenvalues < _MAX_NULL_EIGENVALUE)[:, None]


@np.errstate(all="ignore")
def compute_finite_covariance(
    hessian: Float[np.ndarray, "models size size"], recession: RecessionDirections, status: Int[np.ndarray, " models"]
) -> tuple[Float[np.ndarray, "models size size"], Directions, Int[np.ndarray, " models"]]:
    """Return the inverse of `hessian` in its determined directions, the undetermined ones, and the updated `status`."""
    identity = np.eye(hessian.shape[1])
    undetermined = recession.mean_directions
    projector = undetermined @ undetermined.mT
    is_separated = undetermined.any((1, 2))
    if recession.secondary_directions is not None:
        projector = projector + recession.secondary_directions @ recession.secondary_directions.mT
        # Predictors can also offset each other exactly, as inflation and the mean do in identical single trials.
        restricted = np.nan_to_num((identity - projector) @ hessian @ (identity - projector), posinf=0, neginf=0)
        eigenvalues, eigenvectors = np.linalg.eigh(restricted)
        uncorrelated_curvature = np.einsum("mii,mij->mj", hessian, eigenvectors**2)
        min_curvature = np.maximum(_MIN_RELATIVE_CURVATURE * uncorrelated_curvature, _MIN_CURVATURE)
        undetermined = eigenvectors * (eigenvalues < min_curvature)[:, None]
        projector = undetermined @ undetermined.mT

        has_diverged = recession.has_secondary_directions
        status = np.where(undetermined.any((1, 2)), Status.ALIASED, status)
        status = np.where(has_diverged, Status.BOUNDARY, status)
        is_separated = is_separated | (has_diverged & recession.reaches_upper_limit)
    inverse, _ = invert_with_pivots((identity - projector) @ hessian @ (identity - projector) + projector)
    return inverse - projector, undetermined, np.where(is_separated, Status.SEPARATION, status)


def project_on_empty_slots(
    basis: Float[np.ndarray, "models size coordinates"],
) -> Float[np.ndarray, "models size size"]:
    """Return the projector on the zero vectors of `basis`, which are empty slots or aliased columns.

    Adding it to a Hessian gives those coefficients a unit curvature.
    """
    return np.eye(basis.shape[1]) * ~basis.any(2, keepdims=True)


def compute_null_projector(
    span: OrthonormalBasis, undetermined: Directions
) -> Float[np.ndarray, "models size size"] | None:
    """Return `ParameterEstimates.null_projector` for the aliased directions of `span` and the `undetermined` ones."""
    if not undetermined.any():
        return span.null_projector
    directions = span.basis_transform @ undetermined
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), _MIN_NORM)
    projector = directions @ directions.mT
    return projector if span.null_projector is None else projector + span.null_projector
