"""Fit listed candidates so that their likelihoods are comparable."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.design.design import Design, build_design
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.comparability import align_rows
from jaxsel.fitting.problem import Problem, create_problem
from jaxsel.fitting.quadrature_fallback import align_approximations
from jaxsel.fitting.specification import Specification
from jaxsel.models.registry import get_model_class


def fit_candidates(
    candidates: list[tuple[str | None, str | FittedModel]], data: Any, specification: Specification, is_quasi: bool
) -> dict[str, FittedModel]:
    """Return `candidates` by unique name. A formula is fitted to `data`, and the default name is the formula."""
    formulas = [candidate for _, candidate in candidates if isinstance(candidate, str)]
    problems = _create_problems(formulas, data, specification)
    models: dict[str, FittedModel] = {}
    for name, model in candidates:
        if isinstance(model, str):
            model = FittedModel(problems[model], np.arange(problems[model].term_count))
        if name is None:
            name = model.formula
        if name in models:
            name = f"{name} ({len(models) + 1})"
        models[name] = model
        align_rows(next(iter(models.values())), model)
    models = dict(zip(models, align_approximations(list(models.values()))))

    dispersion = specification.dispersion
    if dispersion is None and (is_quasi or any(model.problem.dispersion for model in models.values())):
        largest = find_largest_model(models)
        dispersion = largest.problem.compute_pearson_dispersion(largest.fits)
    if dispersion is None:
        return models
    return {name: FittedModel(model.problem.with_dispersion(dispersion), model.terms) for name, model in models.items()}


def find_largest_model(models: dict[str, FittedModel]) -> FittedModel:
    """Return the one of `models` with the most parameters. The likelihood breaks ties."""
    return max(models.values(), key=lambda model: (model.fits.df[0], model.fits.loglik[0]))


def _create_problems(formulas: list[str], data: Any, specification: Specification) -> dict[str, Problem]:
    """Return the problem of each of `formulas`, on the rows of `data` that are complete for all of them."""
    capabilities = get_model_class(specification.family).bind(specification.link).capabilities
    # A shared dispersion is estimated afterwards, from the largest model.
    specification = specification._replace(dispersion=1.0 if capabilities.has_shared_dispersion else None)

    def build_designs(row_mask: np.ndarray | None) -> dict[str, Design]:
        return {
            formula: build_design(formula, data, specification.weights, row_mask, specification.zero_inflation)
            for formula in formulas
        }

    designs = build_designs(None)
    if any(design.dropped_row_count for design in designs.values()):
        row_indices = np.concatenate([design.row_indices for design in designs.values()])
        designs = build_designs(np.bincount(row_indices, minlength=len(data)) == len(designs))

    # `quadrature_points` applies to the GLMMs, and is an error only if there is none.
    has_random_terms = any(design.random for design in designs.values())
    fixed_specification = specification._replace(quadrature_points=None) if has_random_terms else specification
    return {
        formula: create_problem(design, specification if design.random else fixed_specification)
        for formula, design in designs.items()
    }
