"""Cross-validate batches of models, and rank them by the result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.planner import should_compile
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.batches import create_replicate_problem
from jaxsel.fitting.replicates.rows import RowIndices
from jaxsel.search.cross_validation.coverage import find_predictable_rows
from jaxsel.search.cross_validation.folds import FoldScheme
from jaxsel.search.cross_validation.held_out import (
    HeldOutPredictions,
    compute_losses,
    predict_by_leverage,
    predict_by_refitting,
)
from jaxsel.solvers.fits import FitBatch

_MAX_CACHED_DESIGN_ENTRIES = 2**24  # in the folds' designs; further folds are built again for each batch
_BATCHES_PER_COMPILATION = 2.5  # the number of batches of models that are assumed to share a compiled kernel
_CLOSED_FORM_BASE_COST = 2  # fits
_CLOSED_FORM_ROWS_PER_FIT = 200  # the deleted residuals that cost as much as one fit
_STANDARD_ERROR_NAME = "cv_se"


class Fold(NamedTuple):
    """The fold with this `label` in the split at index `repeat`, and those of its `rows` that are scored."""

    repeat: int
    label: int
    rows: RowIndices


class CVErrors(NamedTuple):
    """Each model's mean held-out loss, and the standard error of that mean."""

    error: Float[np.ndarray, " models"]
    se: Float[np.ndarray, " models"]


class CrossValidator:
    """Cross-validates models of `problem` on the folds of `scheme`.

    A row is scored only if all of `reference_models` can predict it. Each is a problem with some of its terms. By
    default they are the global models of all the problems that are compared.

    Attributes:
        labels: The fold of each row in each repeat, or -1 for a row of zero weight.
        is_scored: Whether each row is scored in each repeat.
        fold_count: The number of folds in one repeat.
        is_leave_one_out: Whether each fold is one row.
    """

    def __init__(
        self, problem: Problem, scheme: FoldScheme, reference_models: list[tuple[Problem, np.ndarray]] | None = None
    ) -> None:
        self.problem = problem
        self.scheme = scheme
        self.labels = scheme.assign_folds(problem)
        if reference_models is None:
            compared_problems = scheme.compared_problems or [problem]
            reference_models = [(compared, np.arange(compared.term_count)) for compared in compared_problems]
        is_predictable = [find_predictable_rows(compared, terms, self.labels) for compared, terms in reference_models]
        self.is_scored = np.all(is_predictable, axis=0)
        if not self.is_scored.any(1).all():
            raise JaxselError("No held-out row can be predicted: each fold has levels that the other folds lack.")
        self.fold_count = int(self.labels.max()) + 1
        self.is_leave_one_out = self.fold_count == problem.row_count
        self._training_problems: dict[tuple[int, int], Problem] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training_problems": {}}

    @property
    def repeat_count(self) -> int:
        return len(self.labels)

    @property
    def has_closed_form(self) -> bool:
        """Whether the held-out predictions follow from the fit to all rows."""
        return self.is_leave_one_out and self.problem.is_linear

    @property
    def fits_per_model(self) -> float:
        """The cost of fitting and cross-validating one model, counted in fits."""
        if self.has_closed_form:
            return _CLOSED_FORM_BASE_COST + self.problem.row_count / _CLOSED_FORM_ROWS_PER_FIT
        return 1 + self.fold_count * self.repeat_count

    @cached_property
    def folds(self) -> list[Fold]:
        """The folds of all repeats that have a scored row."""
        folds = []
        for repeat, (labels, is_scored) in enumerate(zip(self.labels, self.is_scored)):
            sorted_rows = np.flatnonzero(is_scored)[np.argsort(labels[is_scored], kind="stable")]
            fold_starts = np.flatnonzero(np.diff(labels[sorted_rows])) + 1
            for rows in np.split(sorted_rows, fold_starts):
                folds.append(Fold(repeat=repeat, label=int(labels[rows[0]]), rows=rows))
        return folds

    def describe(self) -> list[str]:
        """Return a line on the folds and the loss, and a note if some rows are not scored."""
        scheme = self.scheme
        splitting = "leave-one-out" if self.is_leave_one_out else f"{self.fold_count} folds"
        has_groups = len(np.unique(scheme.units)) < len(scheme.units) and not scheme.cv.is_given
        if has_groups and not self.is_leave_one_out:
            splitting += " of whole groups"
        if scheme.cv.blocked:
            splitting += ", blocked"
        if self.repeat_count > 1:
            splitting += f", {self.repeat_count} repeats"
        loss_name = scheme.loss if isinstance(scheme.loss, str) else getattr(scheme.loss, "__name__", "custom")
        lines = [f"Cross-validation: {splitting}; {loss_name} loss"]

        unscored_count = int(((self.labels >= 0) & ~self.is_scored).any(0).sum())
        if unscored_count:
            subject = f"{unscored_count:,} held-out {'rows have' if unscored_count > 1 else 'row has'}"
            lines.append(f"Note: {subject} a level that the training rows lack, and no model is scored there.")
        return lines

    def get_training_rows(self, fold: Fold) -> RowIndices:
        """Return the rows of positive weight outside `fold`."""
        labels = self.labels[fold.repeat]
        return np.flatnonzero((labels != fold.label) & (labels >= 0))

    def predict_held_out(self, fits: FitBatch) -> Iterator[tuple[int, HeldOutPredictions]]:
        """Yield the predictions of the models of `fits` at every scored row, each with the index of its repeat."""
        if self.has_closed_form:
            for predictions in predict_by_leverage(self.problem, fits, np.flatnonzero(self.is_scored[0])):
                yield 0, predictions
            return
        columns = fits.estimates.columns
        batch_seconds = len(columns) * self.fits_per_model * self.problem.estimate_seconds(columns.shape[1], False)
        compiled = self.problem.gram_solver is None and should_compile(_BATCHES_PER_COMPILATION * batch_seconds)
        for fold in self.folds:
            training = self._get_training_problem(fold)
            for predictions in predict_by_refitting(self.problem, training, columns, fold.rows, compiled):
                yield fold.repeat, predictions

    def compute_errors(self, fits: FitBatch) -> CVErrors:
        """Return the mean held-out loss of each model of `fits`, and its standard error."""
        accumulator = ErrorAccumulator(self, len(fits.model_indices))
        for repeat, predictions in self.predict_held_out(fits):
            losses = compute_losses(self.problem, self.scheme.loss, predictions)
            accumulator.add(predictions.models, repeat, predictions.rows, losses)
        return accumulator.compute_errors()

    def _get_training_problem(self, fold: Fold) -> Problem:
        key = (fold.repeat, fold.label)
        if key in self._training_problems:
            return self._training_problems[key]
        try:
            training = create_replicate_problem(self.problem, self.get_training_rows(fold))
        except JaxselError as error:
            raise create_fold_error(fold, error) from error
        if (len(self._training_problems) + 1) * self.problem.design.x.size <= _MAX_CACHED_DESIGN_ENTRIES:
            self._training_problems[key] = training
        return training


def create_fold_error(fold: Fold, cause: JaxselError) -> JaxselError:
    """Return the error for the training rows of `fold`, which cannot be fitted because of `cause`."""
    return JaxselError(f"Without fold {fold.label + 1} nothing can be fitted. {cause}")


class ErrorAccumulator:
    """Sums the held-out losses of `model_count` models over the folds of `validator`.

    The standard error is that of the mean over one repeat's folds, each weighted by its size.
    """

    def __init__(self, validator: CrossValidator, model_count: int) -> None:
        self._validator = validator
        self._sums = np.zeros((model_count, validator.repeat_count))  # of each fold's weight times its mean loss
        self._square_sums = np.zeros_like(self._sums)  # of its weight times its squared mean loss

    def add(
        self,
        models: Int[np.ndarray, " models"] | slice,
        repeat: int,
        rows: Int[np.ndarray, " rows"],
        losses: Float[np.ndarray, "models rows"],
    ) -> None:
        """Add the `losses` of `models` in `repeat` at `rows`, which are one fold, or several folds of one row each."""
        weights = self._validator.problem.outcome.weights[rows]
        total_loss = losses @ weights
        self._sums[models, repeat] += total_loss
        if self._validator.is_leave_one_out:
            self._square_sums[models, repeat] += losses**2 @ weights
        else:
            self._square_sums[models, repeat] += total_loss**2 / weights.sum()

    @np.errstate(invalid="ignore")
    def compute_errors(self) -> CVErrors:
        """Return the errors, averaged over the repeats."""
        validator = self._validator
        total_weights = validator.is_scored @ validator.problem.outcome.weights
        fold_counts = np.array(
            [len(np.unique(labels[is_scored])) for labels, is_scored in zip(validator.labels, validator.is_scored)]
        )
        error = self._sums / total_weights
        fold_variance = (self._square_sums / total_weights - error**2).clip(0)
        error_variance = fold_variance / np.where(fold_counts > 1, fold_counts - 1, np.nan)
        return CVErrors(error=error.mean(1), se=np.sqrt(error_variance.mean(1)))


@dataclass(frozen=True, eq=False)
class CVCriterion:
    """The `Criterion` that is the mean held-out loss or, under the name `cv_se`, its standard error."""

    validator: CrossValidator
    name: str = "CV"

    has_model_weights = False
    sign = 1
    needs_only_statistics = False

    def score(self, problem: Problem, fits: FitBatch) -> Float[np.ndarray, " models"]:
        errors = self.validator.compute_errors(fits)
        return errors.se if self.name == _STANDARD_ERROR_NAME else errors.error

    def with_problem(self, problem: Problem) -> "CVCriterion":
        scheme = self.validator.scheme.with_problem(self.validator.problem.design, problem)
        return replace(self, validator=CrossValidator(problem, scheme))

    def to_standard_error(self) -> "CVCriterion":
        """Return the criterion whose score is this one's standard error."""
        return replace(self, name=_STANDARD_ERROR_NAME)


class CVStandardError(NamedTuple):
    """An argument of `read_criterion` that requests the standard error of the cross-validation on `scheme`."""

    scheme: FoldScheme


def count_fits_per_model(criterion: Any) -> float:
    """Return the cost of scoring one model by `criterion`, counted in fits."""
    return criterion.validator.fits_per_model if isinstance(criterion, CVCriterion) else 1


def describe_criterion(criterion: Any) -> list[str]:
    """Return the lines that a printout needs about `criterion`, besides its name."""
    return criterion.validator.describe() if isinstance(criterion, CVCriterion) else []


def compute_one_se_limit(criterion: Any, best: FittedModel) -> float:
    """Return the error of `best` under `criterion`, plus one standard error."""
    if not isinstance(criterion, CVCriterion):
        raise JaxselError(f"{criterion.name} has no standard error. Select by criterion=CV().")
    errors = criterion.validator.compute_errors(best.fits)
    return float(errors.error[0] + errors.se[0])
