"""The penalties, the options of a penalised fit, and the problems that can be penalised."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.search.cross_validation.folds import CV

DEFAULT_L1_RATIOS = {"ridge": 0.0, "lasso": 1.0, "elastic_net": 0.5, "adaptive": 0.0}
PENALTIES = list(DEFAULT_L1_RATIOS)

SECONDARY_PREDICTOR_MESSAGE = (
    "Shrinkage penalises one linear predictor, so it takes neither `zero_inflation` nor zi() terms."
)
INVALID_START_MESSAGE = "With every slope at 0 this link gives no valid mean, so the path has no start."


class ShrinkOptions(NamedTuple):
    """The validated arguments of `shrink`.

    Attributes:
        penalty: One of `PENALTIES`.
        is_fixed_term: Which terms are not penalised.
        strength: A number, the name of a method that chooses it, or None for the penalty's default method.
        l1_ratio: The lasso's fraction of the penalty, or None for the penalty's default.
        standardize: Whether the penalty is on the slopes of standardised columns.
        cv: The folds of a cross-validated strength, or None for the default ones.
        max_terms: If not None, the strength is chosen among those whose fit has at most this many terms.
    """

    penalty: str
    is_fixed_term: Bool[np.ndarray, " terms"]
    strength: float | str | None = None
    l1_ratio: float | None = None
    standardize: bool = True
    cv: CV | None = None
    max_terms: int | None = None


def is_cross_validated(penalty: str, strength: float | str | None) -> bool:
    """Return whether `strength` asks for cross-validation under `penalty`."""
    return penalty != "adaptive" and strength in (None, "CV", "1se")


def check_shrinkable(problem: Problem, is_fixed_term: Bool[np.ndarray, " terms"]) -> None:
    """Raise unless `problem` has one predictor, no random term, and a usable column outside `is_fixed_term`."""
    if problem.has_secondary_predictors:
        raise JaxselError(SECONDARY_PREDICTOR_MESSAGE)
    if problem.design.random:
        label = problem.design.random[0].term.label
        raise JaxselError(f"Shrinkage does not support random terms, such as {label}.")
    if not problem.term_widths[~is_fixed_term].any():
        raise JaxselError("Shrinkage needs a slope to shrink: a term that varies and is not in `fixed`.")
