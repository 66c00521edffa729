"""Choose a strength on a penalised path, by cross-validation or generalised cross-validation (GCV)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.shrinkage.loss import CoefficientPath, TrainingLoss

_RELATIVE_RIDGE = 1e-12  # keeps a Hessian invertible where columns are redundant
_MIN_RESIDUAL_DF = 1e-6


class StrengthChoice(NamedTuple):
    """The index of the chosen strength, and the scores of all strengths by column name."""

    strength_index: int
    scores: dict[str, Float[np.ndarray, " strengths"]]


def choose_strength(
    strength: float | str,
    loss: TrainingLoss,
    path: CoefficientPath,
    strengths: Float[np.ndarray, " strengths"],
    l2: Float[np.ndarray, " columns"],
    deviance: Float[np.ndarray, " strengths"],
) -> StrengthChoice:
    """Return the entry of the decreasing `strengths` that `strength` asks for: "CV", "1se", "GCV" or a value.

    `l2` and `deviance` are the ridge weights and the deviances of the fits to all rows in `path`.
    """
    if not isinstance(strength, str):
        return StrengthChoice(strength_index=int(np.argmax(strengths == strength)), scores={})
    if strength == "GCV":
        gcv = _compute_gcv(loss, path[:, 0], strengths[:, None] * l2, deviance)
        return StrengthChoice(strength_index=int(np.nanargmin(gcv)), scores={"GCV": gcv})
    error, se = _compute_cv_error(loss, path[:, 1:])
    index = error.argmin()
    if strength == "1se":
        index = np.argmax(error <= error[index] + se[index])
    return StrengthChoice(strength_index=int(index), scores={"cv_error": error, "cv_se": se})


@np.errstate(invalid="ignore")
def _compute_cv_error(
    loss: TrainingLoss, fold_path: Float[np.ndarray, "strengths folds columns"]
) -> tuple[Float[np.ndarray, " strengths"], Float[np.ndarray, " strengths"]]:
    """Return the held-out mean deviance of the fits in `fold_path`, and its standard error over the folds."""
    fold_weights = loss.total_weights[0] - loss.total_weights[1:]
    fold_deviances = [loss.compute_deviance(fold_path[:, fold], rows) for fold, rows in enumerate(loss.is_held_out)]
    fold_errors = np.array(fold_deviances).T / fold_weights
    error = np.average(fold_errors, axis=1, weights=fold_weights)
    variance = np.average((fold_errors - error[:, None]) ** 2, axis=1, weights=fold_weights)
    return error, np.sqrt(variance / (len(fold_weights) - 1))


def _compute_gcv(
    loss: TrainingLoss,
    coef: Float[np.ndarray, "strengths columns"],
    ridge: Float[np.ndarray, "strengths columns"],
    deviance: Float[np.ndarray, " strengths"],
) -> Float[np.ndarray, " strengths"]:
    """Return `deviance / (rows - df)²` for each row of `coef`, where df is the effective degrees of freedom.

    As in `MASS::lm.ridge`, df omits the intercept, unless that would favour a fit that interpolates every row.
    """
    row_count = loss.problem.row_count
    df = np.array([_compute_effective_df(loss, *arguments) for arguments in zip(coef, ridge)])
    omitted_df = loss.intercept_count if coef.shape[1] < row_count else 0
    residual_df = row_count - df + omitted_df
    return np.where(residual_df > _MIN_RESIDUAL_DF, deviance / np.maximum(residual_df, _MIN_RESIDUAL_DF) ** 2, np.inf)


def _compute_effective_df(
    loss: TrainingLoss, coef: Float[np.ndarray, " columns"], ridge: Float[np.ndarray, " columns"]
) -> float:
    """Return trace((H + diag(`ridge`))⁻¹ H), where H is the Hessian of `loss` in the active columns of `coef`."""
    active_columns = np.flatnonzero((coef != 0) | ~loss.is_penalised)
    hessian = loss.compute_hessian(loss.evaluate(coef[None]), active_columns)[0]
    penalised_hessian = hessian + np.diag(ridge[active_columns] + _RELATIVE_RIDGE * hessian.diagonal())
    return np.trace(np.linalg.solve(penalised_hessian, hessian))
