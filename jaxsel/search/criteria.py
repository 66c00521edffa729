"""Criteria that rank models. Each gives a score, and a lower score is better."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float

from jaxsel.errors import JaxselError, create_unknown_name_error
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.user_function import UserFunction
from jaxsel.search.cross_validation.folds import CV, FoldScheme, read_scheme
from jaxsel.search.cross_validation.validation import CrossValidator, CVCriterion, CVStandardError
from jaxsel.search.measures import MEASURES, ONE_DEVIANCE_SCALE
from jaxsel.solvers.fits import FitBatch, FitStatistics

RowCount = int | float | np.number | np.ndarray  # an array broadcasts against `df`, with an entry for each replicate


def _compute_aic_penalty(df: np.ndarray, row_count: RowCount) -> np.ndarray:
    return 2.0 * df


def _compute_aicc_penalty(df: np.ndarray, row_count: RowCount) -> np.ndarray:
    return np.where(row_count > df + 1, 2 * df * row_count / np.maximum(row_count - df - 1, 1), np.inf)


def _compute_bic_penalty(df: np.ndarray, row_count: RowCount) -> np.ndarray:
    return np.log(row_count) * df


PENALTIES: dict[str, Callable[[np.ndarray, RowCount], np.ndarray]] = {
    "AIC": _compute_aic_penalty,
    "AICc": _compute_aicc_penalty,
    "BIC": _compute_bic_penalty,
}
QUASI_CRITERIA = ["QAIC", "QAICc"]
_ALIASES = {"marginalr2": "R2m", "r2marginal": "R2m", "conditionalr2": "R2c", "r2conditional": "R2c"}
_PSEUDO_R2_SUFFIX = re.compile(r"(?<=[ne])s?r2$")  # as in "McFadden's R2" and "Nagelkerke R2"


@runtime_checkable
class Criterion(Protocol):
    """What a search needs to rank models."""

    @property
    def name(self) -> str:
        """The name of its column in a table."""

    @property
    def has_model_weights(self) -> bool:
        """Whether a score is on the scale of -2 loglik, and so gives Akaike weights."""

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that turns the criterion into its score."""

    @property
    def needs_only_statistics(self) -> bool:
        """Whether `score` accepts `FitStatistics`, which have no estimates."""

    def score(self, problem: Problem, fits: Any) -> Float[np.ndarray, " models"]:
        """Return the score of each of `fits` of `problem`. It is not finite where the criterion is undefined."""

    def with_problem(self, problem: Problem) -> "Criterion":
        """Return the same criterion for `problem`, a replicate."""


@dataclass(frozen=True)
class InformationCriterion:
    """The criterion `slope * -2 loglik + penalty(df, n)`.

    Attributes:
        name: A key of `PENALTIES`, or one of `QUASI_CRITERIA`.
        row_count: The number of rows.
        dispersion: As in MuMIn, a value above 1 divides the log-likelihood and counts as a parameter.
    """

    name: str
    row_count: RowCount
    dispersion: float = 1.0

    has_model_weights = True
    sign = 1
    needs_only_statistics = True

    @property
    def slope(self) -> float:
        """The factor of -2 loglik."""
        return 1 / max(self.dispersion, 1)

    def compute_penalty(self, df: np.ndarray) -> np.ndarray:
        """Return the penalty of models with `df` parameters, apart from any shared dispersion."""
        dispersion_df = int(self.dispersion > 1)
        return PENALTIES[self.name.removeprefix("Q")](df + dispersion_df, self.row_count)

    def compute_replicate_penalty(
        self, df: np.ndarray, row_counts: Float[np.ndarray, " replicates"]
    ) -> Float[np.ndarray, "replicates models"]:
        """Return `compute_penalty(df)` in each of the replicates with `row_counts`."""
        penalty = replace(self, row_count=row_counts[:, None]).compute_penalty(df)
        return np.broadcast_to(penalty, (len(row_counts), len(df)))

    def score(self, problem: Problem, fits: FitBatch | FitStatistics) -> Float[np.ndarray, " models"]:
        return self.slope * -2 * fits.loglik + self.compute_penalty(fits.df)

    def with_problem(self, problem: Problem) -> "InformationCriterion":
        return replace(self, row_count=problem.row_count)


@dataclass(frozen=True)
class MeasureCriterion:
    """Ranks by the entry of `MEASURES` with this `name`."""

    name: str

    has_model_weights = False

    @property
    def needs_only_statistics(self) -> bool:
        return MEASURES[self.name].needs_only_statistics

    @property
    def sign(self) -> int:
        return -1 if MEASURES[self.name].larger_is_better else 1

    def score(self, problem: Problem, fits: FitBatch | FitStatistics) -> Float[np.ndarray, " models"]:
        return self.sign * MEASURES[self.name].compute(problem, fits)

    def with_problem(self, problem: Problem) -> "MeasureCriterion":
        return self


@dataclass(frozen=True)
class CustomCriterion:
    """A user's information criterion, `function(loglik, df, n)`."""

    name: str
    function: UserFunction

    has_model_weights = True
    sign = 1
    needs_only_statistics = True

    def score(self, problem: Problem, fits: FitBatch | FitStatistics) -> Float[np.ndarray, " models"]:
        score = np.asarray(self.function(fits.loglik.copy(), fits.df.copy(), problem.row_count), float)
        if score.shape != fits.loglik.shape:
            raise JaxselError(f"{self.name}(loglik, df, n) is given arrays, and must return one number for each model.")
        return score

    def with_problem(self, problem: Problem) -> "CustomCriterion":
        return self


def get_function_name(function: Callable[..., Any], default: str) -> str:
    """Return the name of `function`, or `default` if it has none, as a lambda does."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else default


def _compute_name_key(name: str) -> str:
    """Return `name` in lower case, without punctuation or the "R2" after a pseudo-R²'s author."""
    alphanumeric = re.sub(r"[\W_]", "", name.replace("²", "2").casefold())
    return _PSEUDO_R2_SUFFIX.sub("", alphanumeric)


def normalize_criterion_name(name: Any) -> str:
    """Return the canonical spelling of `name`, a criterion or a measure. Raises JaxselError if it is unknown."""
    valid_names = [*PENALTIES, *QUASI_CRITERIA, *MEASURES]
    name_of_key = {_compute_name_key(valid_name): valid_name for valid_name in valid_names} | _ALIASES
    key = _compute_name_key(str(name))
    if key not in name_of_key:
        raise create_unknown_name_error("criterion", name, valid_names)
    return name_of_key[key]


def expand_cv_name(criterion: Any) -> Any:
    """Return `criterion` with `"CV"` and `"LOO"` expanded, and a user's function or CV loss as a `UserFunction`."""
    if isinstance(criterion, str) and criterion.upper() in ("CV", "LOO"):
        return CV() if criterion.upper() == "CV" else CV("loo")
    if criterion is CV:
        return CV()
    if isinstance(criterion, CV) and callable(criterion.loss):
        return replace(criterion, loss=UserFunction(criterion.loss))
    return UserFunction(criterion) if callable(criterion) else criterion


def is_quasi(criterion: Any) -> bool:
    """Return whether a user's `criterion` names QAIC or QAICc."""
    return isinstance(expand_cv_name(criterion), str) and normalize_criterion_name(criterion) in QUASI_CRITERIA


def read_criterion(criterion: Any, problem: Problem, is_for_ranking: bool = True) -> Criterion:
    """Validate a user's `criterion` for `problem`. Unless `is_for_ranking`, its values are only shown."""
    if isinstance(criterion, CVCriterion):
        return criterion
    if isinstance(criterion, CVStandardError):
        return CVCriterion(CrossValidator(problem, criterion.scheme)).to_standard_error()
    criterion = expand_cv_name(criterion)
    if isinstance(criterion, CV):
        criterion = read_scheme(criterion, [problem])
    if isinstance(criterion, FoldScheme):
        return CVCriterion(CrossValidator(problem, criterion))
    if callable(criterion):
        return CustomCriterion(name=get_function_name(criterion, "criterion"), function=criterion)

    name = normalize_criterion_name(criterion)
    if name not in MEASURES:
        return _create_information_criterion(name, problem)
    requirement = MEASURES[name].requirement
    if is_for_ranking and name == "deviance" and problem.family.auxiliary:
        requirement = ONE_DEVIANCE_SCALE
    if requirement is not None:
        requirement.check(name, problem)
    return MeasureCriterion(name)


def _create_information_criterion(name: str, problem: Problem) -> InformationCriterion:
    """Return the criterion `name`, or its quasi-likelihood form if the models of `problem` share a dispersion."""
    if problem.dispersion is None:
        dispersion = problem.with_dispersion(None).dispersion if name in QUASI_CRITERIA else None
        return InformationCriterion(name=name, row_count=problem.row_count, dispersion=dispersion or 1.0)
    if name == "BIC":
        raise JaxselError("Quasi-likelihood models have no likelihood, and so no BIC. Use QAICc or QAIC.")
    quasi_name = name if name in QUASI_CRITERIA else f"Q{name}"
    return InformationCriterion(name=quasi_name, row_count=problem.row_count, dispersion=problem.dispersion)
