"""Cross-validate one model, or a whole selection by repeating it within each training fold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.resampling.choices import Choice
from jaxsel.analysis.resampling.driver import map_replicates
from jaxsel.analysis.resampling.selectors import Selector
from jaxsel.design.coding import to_mask
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.replicates.batches import ResampledRows
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.cross_validation.folds import FoldScheme
from jaxsel.search.cross_validation.held_out import HeldOutPredictions, compute_losses, predict_rows
from jaxsel.search.cross_validation.validation import CrossValidator, ErrorAccumulator, Fold, create_fold_error


class ErrorEstimate(NamedTuple):
    """A mean held-out loss, that `error` with Burman's adjustment, its standard error, and notes on the folds."""

    error: float
    adjusted: float
    se: float
    notes: list[str]


class _FoldLosses(NamedTuple):
    """The losses of the model that one fold's training rows select."""

    held_out: Float[np.ndarray, " rows"]  # at each of the fold's scored rows
    overall_mean: float  # over all scored rows, including the training rows


@dataclass(frozen=True)
class _FoldFunction:
    """The `ReplicateFunction` whose replicates are the training sets of `validator.folds`."""

    selector: Selector
    validator: CrossValidator

    def __call__(self, indices: range) -> Iterator[list[_FoldLosses]]:
        for fold in self.validator.folds[indices.start : indices.stop]:
            batch = ResampledRows(rows=[self.validator.get_training_rows(fold)])
            try:
                (choice,) = self.selector.choose(self.selector.create_replicas(batch, 0))
            except JaxselError as error:
                raise create_fold_error(fold, error) from error
            yield [self._compute_fold_losses(fold, choice)]

    def _compute_fold_losses(self, fold: Fold, choice: Choice) -> _FoldLosses:
        problem = self.selector.problems[choice.problem_index]
        scored_rows = np.flatnonzero(self.validator.is_scored[fold.repeat])
        is_present = to_mask(problem.get_columns(choice.term_indices), problem.column_count)
        predictions = predict_rows(problem, choice.problem, choice.fits, is_present, scored_rows)
        (losses,) = compute_losses(problem, self.validator.scheme.loss, predictions)
        return _FoldLosses(
            held_out=losses[np.searchsorted(scored_rows, fold.rows)],
            overall_mean=np.average(losses, weights=self.validator.problem.outcome.weights[scored_rows]),
        )


def cross_validate(selector: Selector, model: FittedModel, scheme: FoldScheme, resources: Resources) -> ErrorEstimate:
    """Return the prediction error of `selector` on the folds of `scheme`. `model` is its choice from all rows.

    Burman's adjustment corrects the error for fitting to fewer rows than there are. It adds the mean loss of `model`
    on all rows, and subtracts that of the folds' models.
    """
    problem = model.problem
    reference_models = [(problem, model.terms)] if selector.is_single_model else None
    validator = CrossValidator(problem, scheme, reference_models)
    weights = problem.outcome.weights
    used_rows = np.flatnonzero(weights > 0)
    fitted_values = HeldOutPredictions(
        models=slice(1),
        rows=used_rows,
        eta=np.array(model.predictors)[:, None, used_rows],
        dispersion=model.fits.dispersion,
    )
    (apparent_losses,) = compute_losses(problem, scheme.loss, fitted_values)
    has_closed_form = selector.is_single_model and validator.has_closed_form and scheme.loss == "squared"
    if has_closed_form and validator.is_scored[0, used_rows].all():
        return _compute_leave_one_out_error(validator, model, apparent_losses)

    apparent_error = np.mean(
        [np.average(apparent_losses, weights=(weights * is_scored)[used_rows]) for is_scored in validator.is_scored]
    )
    function = _FoldFunction(selector=selector, validator=validator)
    seconds_per_fold = selector.estimate_seconds(compiled=False)
    fold_losses = map_replicates(function, len(validator.folds), seconds_per_fold, len(weights), resources)
    return _reduce_folds(validator, fold_losses, float(apparent_error))


def _compute_leave_one_out_error(
    validator: CrossValidator, model: FittedModel, squared_residuals: Float[np.ndarray, " rows"]
) -> ErrorEstimate:
    """Return the leave-one-out squared error of the linear `model`, from its `squared_residuals` and leverages."""
    problem = validator.problem
    (error,), (se,) = validator.compute_errors(model.fits)
    deleted_losses = np.concatenate(
        [
            compute_losses(problem, "squared", predictions)[0]
            for _, predictions in validator.predict_held_out(model.fits)
        ]
    )
    # Leaving a row out adds w h e² / (1 - h)² to the sum of squares over all rows, where h is its leverage.
    increases = deleted_losses - np.sqrt(deleted_losses * squared_residuals)
    weights = problem.outcome.weights
    adjustment = (weights[weights > 0] ** 2 / weights.sum() ** 2) @ increases
    return ErrorEstimate(
        error=float(error), adjusted=float(error - adjustment), se=float(se), notes=validator.describe()
    )


def _reduce_folds(validator: CrossValidator, fold_losses: list[_FoldLosses], apparent_error: float) -> ErrorEstimate:
    """Return the estimate from `fold_losses`. `apparent_error` is the mean loss of the model fitted to all rows."""
    weights = validator.problem.outcome.weights
    accumulator = ErrorAccumulator(validator, model_count=1)
    overall_error = 0.0
    for fold, losses in zip(validator.folds, fold_losses):
        accumulator.add(slice(1), fold.repeat, fold.rows, losses.held_out[None])
        scored_weight = weights @ validator.is_scored[fold.repeat]
        overall_error += losses.overall_mean * weights[fold.rows].sum() / scored_weight / validator.repeat_count
    (error,), (se,) = accumulator.compute_errors()
    if np.isnan(error):
        raise JaxselError("Some fold's training rows do not determine its predictions. Use more folds, or fewer terms.")
    adjusted = error + apparent_error - overall_error
    return ErrorEstimate(error=float(error), adjusted=float(adjusted), se=float(se), notes=validator.describe())
