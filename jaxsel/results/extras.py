"""The `extra` columns of a selection's table."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsel.design.coding import TermIndices
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.results.model import Model, create_selected_model
from jaxsel.search.criteria import Criterion, expand_cv_name, get_function_name, read_criterion
from jaxsel.search.cross_validation.validation import CVCriterion
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.listed.ranking import ListOutcome, score_listed_model
from jaxsel.search.outcome import evaluate_criteria

Extras = dict[str, Criterion | Callable[[Model], float]]
_RESERVED_COLUMNS = ["terms", "df", "loglik", "delta", "weight", "status"]


class ExtraColumns(NamedTuple):
    """The `definitions` of the extra columns by name, and their `values` for the rows of a table."""

    definitions: dict[str, Any]
    values: dict[str, Any]


def name_extras(extra: Any, problem: Problem) -> dict[str, Any]:
    """Return the items of `extra` by column name, in a form that pickles."""
    if extra is None:
        return {}
    if isinstance(extra, Mapping):
        return {name: expand_cv_name(item) for name, item in extra.items()}
    items = extra if isinstance(extra, Iterable) and not isinstance(extra, str) else [extra]
    items_by_name = {}
    for number, item in enumerate(map(expand_cv_name, items), start=1):
        if callable(item):
            items_by_name[get_function_name(item, f"extra{number}")] = item
        else:
            items_by_name[read_criterion(item, problem, is_for_ranking=False).name] = item
    return items_by_name


def read_extras(extra: Any, problem: Problem) -> Extras:
    """Bind `extra` to `problem`: criteria, measures, a `CV`, and functions of `(loglik, df, n)` or of a `Model`."""
    items_by_name = name_extras(extra, problem)
    for name in items_by_name:
        if name in _RESERVED_COLUMNS:
            raise JaxselError(f"The table already has a column {name!r}. Give that `extra` another name.")
    return {
        name: item if _is_model_function(item) else read_criterion(item, problem, is_for_ranking=False)
        for name, item in items_by_name.items()
    }


def compute_extra_columns(extras: Extras, search: Search, term_indices: TermIndices) -> ExtraColumns:
    """Evaluate `extras` for the models of `search` in `term_indices`. A CV criterion adds `cv_se`."""
    if isinstance(search.criterion, CVCriterion):
        extras = {"cv_se": search.criterion.to_standard_error()} | extras
    criteria = {name: item for name, item in extras.items() if not callable(item)}
    values = evaluate_criteria(search, term_indices, criteria)
    for name, item in extras.items():
        if callable(item):
            values[name] = np.array([item(create_selected_model(search.problem, terms)) for terms in term_indices])
    return ExtraColumns(definitions=extras, values={name: values[name] for name in extras})


def compute_list_extra_columns(definitions: dict[str, Any], outcome: ListOutcome) -> ExtraColumns:
    """Evaluate `definitions`, from `name_extras`, for each model of `outcome` on its own problem."""
    values: dict[str, list[Any]] = {name: [] for name in definitions}
    for model in outcome.models.values():
        for name, item in read_extras(definitions, model.problem).items():
            if callable(item):
                value = item(Model(model))
            else:
                scores, _ = score_listed_model(item, model, outcome.largest)
                value = item.sign * scores[0]
            values[name].append(np.nan if value in (np.inf, -np.inf) else value)
    return ExtraColumns(definitions=definitions, values=values)


def _is_model_function(item: Any) -> bool:
    """Return whether `item` is a function with exactly one required parameter."""
    if not callable(item):
        return False
    parameters = inspect.signature(item).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 1
