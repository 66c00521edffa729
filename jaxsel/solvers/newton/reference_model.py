"""Fit the model around which the shared coordinates are built."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaxsel.solvers.basis import orthonormalize_padded
from jaxsel.solvers.fits import Status
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.damped_newton import DampedNewtonSolver
from jaxsel.solvers.newton.reference import ReferenceFit, WeightedRows, build_reference, clip_predictors

_RESPONSE_SHRINKAGE = 0.05
# Separated models start this far along the reference model's divergence. Newton's steps go the rest of the way while
# the other estimates converge.
_SEPARATION_STEP_FRACTION = 0.7


def fit_reference(
    rows: WeightedRows,
    likelihood: Likelihood,
    initial: ReferenceFit,
    noise: Float[np.ndarray, " columns"],
    columns: Int[np.ndarray, " size"],
) -> ReferenceFit:
    """Return the coordinates around the fit of the model with these `columns`, whose rounding errors are in `noise`.

    The fit runs in the coordinates `initial`. If it is extreme, the response is shrunk towards its mean. If that fit is
    extreme too, the result is `initial`.
    """
    span = orthonormalize_padded(initial.triangle, noise, columns[None])
    basis = span.basis[0]
    diverging_predictor = None
    for coordinates in (initial, initial.shrink_response(_RESPONSE_SHRINKAGE)):
        solution = DampedNewtonSolver(rows, likelihood, coordinates).solve(span)
        status = solution.status[0]
        coef, fitted_auxiliary = np.split(solution.point[0], [len(columns)])
        if status == Status.SEPARATION and not likelihood.has_secondary_predictors:
            separated = solution.separated[0]
            diverging_predictor = _SEPARATION_STEP_FRACTION * initial.q @ (basis @ (separated @ (coef @ separated)))

        is_only_secondary_extreme = solution.undetermined.any() and not solution.separated.any()
        if status == Status.OK or (is_only_secondary_extreme and status != Status.FAILED):
            block = rows.create_block(initial.q)
            predictors = [values[:, 0] for values in block.compute_predictors(basis @ coef[:, None], likelihood)]
            if is_only_secondary_extreme:
                predictors = clip_predictors(predictors, likelihood)
            auxiliary = likelihood.temper_auxiliary(fitted_auxiliary, initial.auxiliary, rows.response_mean)
            reference = build_reference(rows, likelihood, predictors, auxiliary)
            if diverging_predictor is None:
                return reference
            return reference._replace(separation_step=reference.project_predictors([diverging_predictor]))
    return initial
