"""The one model that a strategy such as "full", "true" or a formula fits, and the constraints that it violates."""

from __future__ import annotations

from typing import NoReturn

import numpy as np
from jaxtyping import Bool, Int

from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.design.formula.syntax import format_node
from jaxsel.design.formula.terms import read_formula
from jaxsel.errors import JaxselError
from jaxsel.search.candidates.constraints import read_constraints


def is_formula(method: str) -> bool:
    return "~" in method


def list_model_terms(method: str, config: SimulationConfig) -> Int[np.ndarray, " model_terms"]:
    """Return the terms of the model that `method` names: the true one, a formula's, or else the global model."""
    if method == "true":
        return np.flatnonzero(config.is_true_model_term)
    if is_formula(method):
        return _read_submodel_terms(method, config)
    return np.arange(config.problem.term_count)


def _read_submodel_terms(formula: str, config: SimulationConfig) -> Int[np.ndarray, " model_terms"]:
    """Return the terms of `formula`, which may omit the global model's offsets and random terms but not change them."""

    def reject_dot(_: object) -> NoReturn:
        raise JaxselError(f"The strategy {formula!r} must list its terms. For all of them, use 'full'.")

    global_formula = config.problem.design.formula
    submodel = read_formula("y ~" + formula.partition("~")[2], reject_dot)
    offsets = set(map(format_node, submodel.offsets))
    random_terms = {term.label for term in submodel.random}
    drops_intercept = global_formula.intercept and not submodel.intercept
    changes_offsets = offsets and offsets != set(map(format_node, global_formula.offsets))
    changes_random_terms = random_terms and random_terms != {term.label for term in global_formula.random}
    if drops_intercept or changes_offsets or changes_random_terms:
        raise JaxselError(f"The strategy {formula!r} must keep the global model's intercept, offsets and random terms.")
    return np.unique(global_formula.find_terms(" + ".join(submodel.labels) or "1", "strategies")).astype(int)


def find_violated_constraint(terms: Int[np.ndarray, " model_terms"], config: SimulationConfig) -> str | None:
    """Return the name of an argument of `simulate` that excludes the model with these `terms`, if any does."""
    constraints = config.constraints
    has_term = np.isin(np.arange(config.problem.term_count), terms)
    is_violated = {
        "max_terms": has_term.sum() > constraints.max_terms,
        "excludes": constraints.excludes[np.ix_(has_term, has_term)].any(),
        "fixed": (constraints.is_fixed & ~has_term).any(),
        "requires": find_explicit_requirements(config)[np.ix_(has_term, ~has_term)].any(),
    }
    return next((argument for argument in is_violated if is_violated[argument]), None)


def find_explicit_requirements(config: SimulationConfig) -> Bool[np.ndarray, "terms terms"]:
    """Return the pairs of terms that `requires` relates in `config`, without those that marginality does."""
    return config.constraints.requires & ~read_constraints(config.problem.design).requires
