"""Select on some rows and fit on the others, so that the fit's tests are independent of the selection."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.analysis.resampling.selectors import Selector
from jaxsel.errors import JaxselError, check_count, check_number
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.quadrature_fallback import align_approximations
from jaxsel.fitting.replicates.rows import RowIndices, select_problem_rows
from jaxsel.runtime.seeds import create_generator
from jaxsel.search.cross_validation.folds import CV, read_scheme


def fit_after_split(selector: Selector, fraction: Any, groups: Any, seed: Any) -> FittedModel:
    """Run `selector` on a `fraction` of the rows or `groups`, drawn with `seed`, and fit its choice to the others."""
    check_number("fraction", fraction, 0, 1)
    check_count("seed", seed, 0)
    selection_rows, inference_rows = _split_rows(selector.problems, fraction, groups, seed)
    try:
        (choice,) = selector.choose([select_problem_rows(problem, selection_rows) for problem in selector.problems])
        inference_problem = select_problem_rows(selector.problems[choice.problem_index], inference_rows)
    except JaxselError as error:
        raise JaxselError(f"One part of the split cannot be fitted. {error}") from error
    (terms,) = choice.term_indices
    (model,) = align_approximations([FittedModel(inference_problem, terms[terms >= 0])])
    return model


def _split_rows(problems: list[Problem], fraction: float, groups: Any, seed: int) -> tuple[RowIndices, RowIndices]:
    """Return the rows of positive weight in a random `fraction` of the units of `problems`, and those in the rest."""
    units = read_scheme(CV(groups=groups, loss="squared"), problems).units
    is_used = problems[0].outcome.weights > 0
    shuffled_units = create_generator(seed, "split").permutation(np.unique(units[is_used]))
    unit_count = len(shuffled_units)
    selection_count = round(fraction * unit_count)
    if not 0 < selection_count < unit_count:
        raise JaxselError(f"A `fraction` of {fraction:g} of {unit_count:,} rows or groups leaves one part empty.")
    is_for_selection = np.isin(units, shuffled_units[:selection_count])
    return np.flatnonzero(is_used & is_for_selection), np.flatnonzero(is_used & ~is_for_selection)
