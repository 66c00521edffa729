"""Run a stepwise search, and record its path."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxsel.search.cross_validation.validation import CVCriterion
from jaxsel.search.stepwise import StepRecord, StepwiseSearch


class StepwisePath(NamedTuple):
    """The models that `search` visited in `direction`. The last of `steps` is the selected one."""

    search: StepwiseSearch
    direction: str
    steps: list[StepRecord]
    cv_standard_errors: list[float] | None  # one for each step, under a CV criterion


def run_stepwise_search(search: StepwiseSearch, direction: str) -> StepwisePath:
    """Run `search` in `direction` until no step improves the model."""
    steps = list(search.iterate_steps(direction))
    cv_standard_errors = None
    if isinstance(search.criterion, CVCriterion):
        cv_standard_errors = []
        for step in steps:
            fits = search.global_problem.fit_one(np.flatnonzero(step.terms))
            cv_standard_errors.append(search.criterion.validator.compute_errors(fits)[1][0])
    return StepwisePath(search=search, direction=direction, steps=steps, cv_standard_errors=cv_standard_errors)
