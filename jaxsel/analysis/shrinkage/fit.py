"""Fit a problem's global model under any of the penalties."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool

from jaxsel.analysis.shrinkage.elastic_net import fit_elastic_net
from jaxsel.analysis.shrinkage.loss import TrainingLoss
from jaxsel.analysis.shrinkage.options import ShrinkOptions, check_shrinkable, is_cross_validated
from jaxsel.analysis.shrinkage.penalised_fit import PenalisedFit
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.search.cross_validation.folds import CV, read_scheme
from jaxsel.solvers.fits import FitBatch, Status

_MAX_FOLDS = 1000
_MIN_ROWS_PER_COLUMN = 5  # for the global model to estimate the auxiliary parameters


def fit_penalised(problem: Problem, options: ShrinkOptions) -> PenalisedFit:
    """Return the path of the global model of `problem`, with the penalty and the strength that `options` ask for."""
    check_shrinkable(problem, options.is_fixed_term)
    unpenalised_fit = _fit_unpenalised_terms(problem, options.is_fixed_term)
    if is_cross_validated(options.penalty, options.strength):
        is_held_out = _assign_held_out_rows(problem, options.cv or CV())
    else:
        is_held_out = np.zeros((0, len(problem.design.x)), bool)
    if options.penalty != "adaptive":
        auxiliary = _estimate_auxiliary_parameters(problem, unpenalised_fit)
        loss = TrainingLoss(problem, is_held_out, auxiliary, options.is_fixed_term)
        return fit_elastic_net(loss, unpenalised_fit, options)

    from jaxsel.analysis.shrinkage.adaptive import fit_adaptive  # which imports scipy.optimize

    if problem.dispersion:
        raise JaxselError("Adaptive shrinkage needs a likelihood, and a quasi family has none.")
    strength = None if isinstance(options.strength, str) else options.strength
    loss = TrainingLoss(problem, is_held_out, [], options.is_fixed_term)
    return fit_adaptive(loss, unpenalised_fit, strength, options.standardize)


def _fit_unpenalised_terms(problem: Problem, is_fixed_term: Bool[np.ndarray, " terms"]) -> FitBatch:
    """Return the fit of the terms `is_fixed_term` alone, at which a path starts."""
    if not is_fixed_term.any():
        return problem.empty_fit
    fits = problem.fit_one(np.flatnonzero(is_fixed_term))
    null_projector = fits.estimates.null_projector
    has_undetermined_coefficients = null_projector is not None and null_projector.any()
    if fits.status[0] >= Status.SEPARATION or has_undetermined_coefficients:
        status = Status(fits.status[0]).label
        raise JaxselError(f"The terms in `fixed` are not penalised, so they need a regular fit. Theirs is: {status}.")
    return fits


def _estimate_auxiliary_parameters(problem: Problem, unpenalised_fit: FitBatch) -> list[np.ndarray]:
    """Return the auxiliary parameters that a path holds constant.

    They are the global model's or, if that has too many columns or cannot be fitted, those of `unpenalised_fit`.
    """
    if not problem.family.auxiliary:
        return []
    has_enough_rows = _MIN_ROWS_PER_COLUMN * problem.design.coding.global_column_count < problem.row_count
    is_estimable = has_enough_rows and problem.global_fit.status[0] < Status.FAILED
    fits = problem.global_fit if is_estimable else unpenalised_fit
    auxiliary = fits.estimates.auxiliary_parameters
    properties = problem.family.loss_properties
    if properties.has_log_scale and properties.is_zero_at_response:
        auxiliary[0] = np.ones(1)  # the loss is then the unscaled deviance, as it is with a profiled dispersion
    return auxiliary


def _assign_held_out_rows(problem: Problem, cv: CV) -> Bool[np.ndarray, "folds rows"]:
    """Return which rows of `problem` each fold of `cv` holds out."""
    if cv.repeats > 1 or cv.loss not in (None, "deviance"):
        raise JaxselError("`shrink` cross-validates the deviance on one split, so its CV takes no `repeats` or `loss`.")
    fold_of_row = read_scheme(cv, [problem]).assign_folds(problem)[0]
    fold_count = fold_of_row.max() + 1
    if fold_count > _MAX_FOLDS:
        raise JaxselError(f"`shrink` takes up to {_MAX_FOLDS:,} folds. To leave one row out, use strength='GCV'.")
    return fold_of_row == np.arange(fold_count)[:, None]
