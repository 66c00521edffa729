"""Assign rows to the folds of a cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsel.design.design import Design
from jaxsel.errors import JaxselError, check_choice, check_count
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.rows import RowLabels, find_outermost_groups, is_nested, select_problem_rows
from jaxsel.runtime.seeds import create_generator

LOSSES = ["squared", "absolute", "deviance", "misclassification"]
MAX_REPEAT_COUNT = 1_000
DEFAULT_FOLD_COUNT = 10

Loss = str | Callable[..., Any]  # one of `LOSSES`, or a user's function


@dataclass(frozen=True, eq=False)
class CV:
    """Cross-validation: a criterion for `dredge`, `compare` and `step`, and the argument of `cross_validate`.

    Args:
        folds: Their number, `"loo"` to leave out one row or group at a time, or each row's fold as an array or a
            column's name. The default of 10 becomes `"loo"` if there are fewer rows or groups.
        groups: Rows that stay together, as an array or a column's name. By default a mixed model's groups do;
            `False` deals out its rows singly.
        repeats: The number of random splits to average.
        loss: `"squared"`, `"absolute"`, `"deviance"`, `"misclassification"`, or a function of `(y, predicted)` that
            gives each row's loss. By default squared for a Gaussian response, and otherwise the deviance.
        seed: Of the random splits.
        stratify: Spread the response (`True`), or the levels of an array or column, evenly over the folds. By
            default a binary response is.
        blocked: Make each fold a run of neighbouring rows, as for a time series.
    """

    folds: Any = DEFAULT_FOLD_COUNT
    groups: Any = None
    repeats: int = 1
    loss: str | Callable[..., Any] | None = None
    seed: int = 0
    stratify: Any = None
    blocked: bool = False

    def __post_init__(self) -> None:
        check_count("repeats", self.repeats, 1, MAX_REPEAT_COUNT)
        check_count("seed", self.seed, 0)
        if not callable(self.loss):
            check_choice("loss", self.loss, [None, *LOSSES])
        if _has_fold_count(self):
            check_count("folds", self.folds, 2)
        is_deterministic = self.blocked or not _has_fold_count(self)
        if is_deterministic and (self.repeats > 1 or _is_enabled(self.stratify)):
            raise JaxselError("These folds are not random, so they cannot be repeated or stratified.")
        if not isinstance(self.blocked, bool | np.bool):
            raise JaxselError(f"`blocked` must be True or False, not {self.blocked!r}.")
        if self.blocked and self.is_given:
            raise JaxselError("Give either each row's fold or `blocked`, not both.")

    @property
    def is_given(self) -> bool:
        """Whether `folds` says which fold each row is in."""
        if isinstance(self.folds, str):
            return self.folds.lower() != "loo"
        return bool(np.ndim(self.folds))


def _has_fold_count(cv: CV) -> bool:
    """Return whether `cv.folds` is a number, and neither `"loo"` nor labels."""
    return not (isinstance(cv.folds, str) or np.ndim(cv.folds))


def _is_enabled(option: Any) -> bool:
    """Return whether `option`, which may be an array, is neither None nor False."""
    return option is not None and option is not False


def read_labels(design: Design, labels: Any, option_name: str) -> RowLabels:
    """Return `labels` as a code for each row of `design`, numbered in order of appearance.

    `labels` is a column's name, or an array for all the table's rows or for those in use. Errors cite `option_name`.
    """
    if isinstance(labels, pd.Series) and labels.index.is_unique and design.index.isin(labels.index).all():
        labels = labels[design.index]
    if isinstance(labels, str):
        values = design.table.get_column(labels, option_name)[design.row_indices]
    else:
        values = np.asarray(labels)
    row_count = len(design.x)
    if design.dropped_row_count and values.shape == (row_count + design.dropped_row_count,):
        values = values[design.row_indices]
    if values.shape != (row_count,):
        raise JaxselError(f"`{option_name}` must name a column, or hold one label for each row of the data.")
    codes, _ = pd.factorize(values)
    if (codes < 0).any():
        raise JaxselError(f"`{option_name}` is missing in {design.format_row_name(int(np.argmin(codes)))}.")
    return codes


@dataclass(frozen=True, eq=False)
class FoldScheme:
    """A `CV` whose labels have been read for the rows of a design.

    Attributes:
        cv: The user's options.
        units: The unit of each row. A fold holds whole units.
        strata: The stratum of each row, if `cv.stratify` gives labels.
        loss: `cv.loss`, or the default for these models.
        compared_problems: All the problems that are ranked on these folds, if there are several.
    """

    cv: CV
    units: RowLabels
    strata: RowLabels | None
    loss: Loss
    compared_problems: Sequence[Problem] = ()

    def with_problem(self, original: Design, replicate: Problem) -> "FoldScheme":
        """Return this scheme, which was read for `original`, for the rows of `replicate`.

        The copies of a row that a bootstrap draws stay one unit, or a fold would be tested on its training rows.
        """
        if replicate.design.table is not original.table:
            return read_scheme(self.cv, [replicate])
        rows = np.searchsorted(original.row_indices, replicate.design.row_indices)
        return replace(
            self,
            units=self.units[rows],
            strata=None if self.strata is None else self.strata[rows],
            compared_problems=[select_problem_rows(problem, rows) for problem in self.compared_problems],
        )

    def assign_folds(self, problem: Problem) -> Int[np.ndarray, "repeats rows"]:
        """Return the fold of each row of `problem` in each repeat, or -1 for a row of zero weight."""
        is_used = problem.outcome.weights > 0
        _, first_rows, unit_of_row = np.unique(self.units[is_used], return_index=True, return_inverse=True)
        unit_count = len(first_rows)
        if unit_count < 2:
            raise JaxselError("Cross-validation needs at least two folds, and so at least two groups.")
        fold_count = int(min(self.cv.folds, unit_count)) if _has_fold_count(self.cv) else unit_count

        if self.cv.blocked or fold_count == unit_count:
            unit_folds = [np.arange(unit_count) * fold_count // unit_count]
        else:
            strata = self._compute_unit_strata(problem, first_rows, unit_of_row, fold_count)
            rng = create_generator(self.cv.seed, "folds")
            # Units are shuffled within their strata, and then assigned to the folds in rotation.
            orders = [np.lexsort((rng.random(unit_count), strata)) for _ in range(self.cv.repeats)]
            unit_folds = [order.argsort() % fold_count for order in orders]
        labels = np.full((len(unit_folds), len(is_used)), -1)
        labels[:, is_used] = np.array(unit_folds)[:, unit_of_row]
        return labels

    def _compute_unit_strata(
        self,
        problem: Problem,
        first_rows: Int[np.ndarray, " units"],
        unit_of_row: Int[np.ndarray, " used_rows"],
        fold_count: int,
    ) -> Int[np.ndarray, " units"]:
        """Return each unit's stratum. Strata of the response hold `fold_count` units of adjacent rank, or its ties."""
        is_used = problem.outcome.weights > 0
        if self.strata is not None:
            return self.strata[is_used][first_rows]
        has_single_row_units = len(first_rows) == len(unit_of_row)
        is_stratified_by_default = self.cv.stratify is None and problem.is_binary and has_single_row_units
        if not (self.cv.stratify is True or is_stratified_by_default):
            return np.zeros(len(first_rows), int)
        unit_means = np.bincount(unit_of_row, problem.outcome.y[is_used]) / np.bincount(unit_of_row)
        return np.searchsorted(np.sort(unit_means), unit_means) // fold_count


def read_scheme(cv: CV, problems: Sequence[Problem]) -> FoldScheme:
    """Validate `cv`, and return one scheme for all `problems`, which must have the same rows."""
    check_same_order(problems)
    problem = get_most_grouped_problem(problems)
    units = _read_units(cv, problem.design)
    has_stratum_labels = _is_enabled(cv.stratify) and cv.stratify is not True
    strata = read_labels(problem.design, cv.stratify, "stratify") if has_stratum_labels else None
    _check_units(cv, units, strata)
    return FoldScheme(
        cv=cv,
        units=units,
        strata=strata,
        loss=_read_loss(cv, problems),
        compared_problems=problems if len(problems) > 1 else (),
    )


def get_most_grouped_problem(problems: Sequence[Problem]) -> Problem:
    """Return the first of `problems` with the most random terms. Its groups are the default resampling units."""
    return max(problems, key=lambda problem: len(problem.design.random))


def _read_units(cv: CV, design: Design) -> RowLabels:
    if cv.is_given:
        if _is_enabled(cv.groups):
            raise JaxselError("Give either each row's fold or `groups`, not both.")
        return read_labels(design, cv.folds, "folds")
    if _is_enabled(cv.groups):
        return read_labels(design, cv.groups, "groups")
    if design.random and cv.groups is None:
        return find_outermost_groups(design)
    return np.arange(len(design.x))


def _check_units(cv: CV, units: RowLabels, strata: RowLabels | None) -> None:
    """Raise JaxselError for a number of folds, or `strata`, that a split of whole `units` cannot honour."""
    unit_count = len(np.unique(units))
    if _has_fold_count(cv) and cv.folds != DEFAULT_FOLD_COUNT and cv.folds > unit_count > 1:
        raise JaxselError(
            f"`folds` is {cv.folds:,}, but there are only {unit_count:,} rows or groups. Use fewer folds, or 'loo'."
        )
    if strata is not None and not is_nested(units, strata):
        raise JaxselError("`stratify` varies within a group, and a group stays in one fold. Use a group-level column.")


def _read_loss(cv: CV, problems: Sequence[Problem]) -> Loss:
    """Return `cv.loss` or, without one, the default loss of `problems` if they agree, and otherwise the deviance."""
    default_losses = {problem.capabilities.losses[0] for problem in problems}
    loss = cv.loss or (default_losses.pop() if len(default_losses) == 1 else "deviance")
    if loss == "deviance" and len({problem.family.get_deviance_key() for problem in problems}) > 1:
        raise JaxselError("These families' deviances are on different scales. Use CV(loss='squared') or 'absolute'.")
    if loss == "misclassification" and loss not in get_most_grouped_problem(problems).capabilities.losses:
        raise JaxselError("The misclassification loss needs a binomial response.")
    return loss


def check_same_order(problems: Sequence[Problem]) -> None:
    """Raise JaxselError unless all `problems` have the same responses in the same order."""
    if not all(np.array_equal(problem.outcome.y, problems[0].outcome.y) for problem in problems):
        raise JaxselError("These models hold their rows in different orders, so they cannot be resampled together.")
