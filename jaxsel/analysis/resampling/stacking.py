"""Find the model weights whose averaged prediction has the least held-out loss. A case is a row in one repeat."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsel.design.coding import TermIndices
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.predictors import compute_mean, compute_variance
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.criteria import InformationCriterion
from jaxsel.search.cross_validation.validation import CrossValidator
from jaxsel.search.exhaustive.search import Search
from jaxsel.solvers.fits import FitBatch

_MAX_ITERATIONS = 200  # of Fisher scoring, and of the active-set method within it
_MIN_VARIANCE = 1e-12
_CONVERGENCE_TOLERANCE = 1e-12  # a step's initial rate of decrease, relative to the Pearson statistic
_FULL_STEP_TOLERANCE = 1e-6  # the slope at the end of a step, relative to its initial rate of decrease
_BISECTION_COUNT = 40
_MAX_ENTERING_COUNT = 32  # models that join the active set at once
_OPTIMALITY_TOLERANCE = 1e-10  # relative to the sum of squares
_MAX_NNLS_ITERATIONS_PER_MODEL = 100


def compute_held_out_means(validator: CrossValidator, term_indices: TermIndices) -> Float[np.ndarray, "models cases"]:
    """Return the held-out means of the models in `term_indices`, or NaN where a case is unscored or unpredictable."""
    problem = validator.problem

    def predict_batch(fits: FitBatch) -> np.ndarray:
        model_count = len(fits.model_indices)
        means = np.full((model_count, *validator.labels.shape), np.nan)
        for repeat, predictions in validator.predict_held_out(fits):
            model_indices = np.arange(model_count)[predictions.models]
            means[model_indices[:, None], repeat, predictions.rows] = compute_mean(problem, predictions.eta)
        return means.reshape(model_count, -1)

    unused_criterion = InformationCriterion(name="AIC", row_count=problem.row_count)
    search = Search(problem=problem, criterion=unused_criterion, source=ListedModels(term_indices))
    return search.map_models(term_indices, predict_batch, validator.fits_per_model)


@dataclass(frozen=True)
class _StackingLoss:
    """The squared error or the deviance of a mean. Its gradient is proportional to `precision * (mean - y)`."""

    problem: Problem
    y: Float[np.ndarray, " cases"]
    weights: Float[np.ndarray, " cases"]
    dispersion: Any
    is_squared: bool

    def compute_precision(self, mean: Float[np.ndarray, " cases"]) -> Float[np.ndarray, " cases"]:
        if self.is_squared:
            return self.weights
        return self.weights / np.maximum(compute_variance(self.problem, mean, self.dispersion), _MIN_VARIANCE)

    def compute_slope(self, mean: Float[np.ndarray, " cases"], direction: Float[np.ndarray, " cases"]) -> float:
        """Return the derivative of the loss at `mean` along `direction`."""
        return float((self.compute_precision(mean) * (mean - self.y)) @ direction)

    def find_step_length(
        self, mean: Float[np.ndarray, " cases"], direction: Float[np.ndarray, " cases"], decrease_rate: float
    ) -> float:
        """Return the step in (0, 1] from `mean` along `direction` of least loss. Its slope at 0 is `-decrease_rate`."""
        if not self.compute_slope(mean + direction, direction) > _FULL_STEP_TOLERANCE * decrease_rate:
            return 1.0
        lower, upper = 0.0, 1.0
        for _ in range(_BISECTION_COUNT):
            midpoint = (lower + upper) / 2
            if self.compute_slope(mean + midpoint * direction, direction) > 0:
                upper = midpoint
            else:
                lower = midpoint
        return upper


def optimize_stacking_weights(
    validator: CrossValidator, means: Float[np.ndarray, "models cases"], dispersion: Any
) -> Float[np.ndarray, " models"]:
    """Return the weights on the simplex that minimise the loss of `validator` at `weights @ means`.

    `dispersion` gives the family's variance function. A model that cannot predict every scored case has weight 0.
    """
    is_scored = np.isfinite(means).any(0)
    is_eligible = np.isfinite(means[:, is_scored]).all(1)
    model_weights = np.zeros(len(means))
    if not is_eligible.any():
        return model_weights
    outcome = validator.problem.outcome
    loss = _StackingLoss(
        problem=validator.problem,
        y=np.tile(outcome.y, validator.repeat_count)[is_scored],
        weights=np.tile(outcome.weights, validator.repeat_count)[is_scored],
        dispersion=dispersion,
        is_squared=validator.scheme.loss == "squared",
    )
    model_weights[is_eligible] = _run_fisher_scoring(loss, means[np.ix_(is_eligible, is_scored)])
    return model_weights


def _run_fisher_scoring(loss: _StackingLoss, means: Float[np.ndarray, "models cases"]) -> Float[np.ndarray, " models"]:
    """Minimise `loss` at `weights @ means` on the simplex. Under squared loss the first step is exact."""
    model_weights = np.full(len(means), 1 / len(means))
    for _ in range(_MAX_ITERATIONS):
        mean = model_weights @ means
        precision = loss.compute_precision(mean)
        target_weights = _solve_simplex_least_squares((means - loss.y) * np.sqrt(precision))
        step = target_weights - model_weights
        direction = step @ means
        decrease_rate = -loss.compute_slope(mean, direction)
        if decrease_rate <= _CONVERGENCE_TOLERANCE * (precision @ (mean - loss.y) ** 2):
            return target_weights
        model_weights += loss.find_step_length(mean, direction, decrease_rate) * step
    return model_weights


def _solve_simplex_least_squares(residuals: Float[np.ndarray, "models cases"]) -> Float[np.ndarray, " models"]:
    """Return the `w` on the simplex that minimises `|w @ residuals|`, by an active-set method.

    On the active models, `w` is proportional to the NNLS solution of `[residuals'; 1'] w = [0; 1]`.
    """
    from scipy.optimize import nnls

    model_count, case_count = residuals.shape
    scale = np.linalg.norm(residuals, axis=1).min() or 1
    right_side = np.r_[np.zeros(case_count), 1.0]
    active = np.argsort((residuals**2).sum(1))[:_MAX_ENTERING_COUNT]
    for _ in range(_MAX_ITERATIONS):
        system = np.vstack([residuals[active].T / scale, np.ones(len(active))])
        solution, _ = nnls(system, right_side, maxiter=_MAX_NNLS_ITERATIONS_PER_MODEL * len(active))
        model_weights = np.zeros(model_count)
        model_weights[active] = solution / solution.sum()

        # A model lowers the sum of squares if its product with the combined residual is below that sum.
        combined_residual = model_weights[active] @ residuals[active]
        products = residuals @ combined_residual
        improving_count = (products < (1 - _OPTIMALITY_TOLERANCE) * (combined_residual @ combined_residual)).sum()
        entering = np.setdiff1d(np.argsort(products)[: min(improving_count, _MAX_ENTERING_COUNT)], active)
        if not len(entering):
            break
        active = np.r_[active[solution > 0], entering]
    return model_weights
