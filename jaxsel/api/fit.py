"""Fit one model, or a list of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxsel.api.interop.statsmodels import read_global_model
from jaxsel.data.tables import to_data_frame
from jaxsel.errors import JaxselError, JaxselWarning, warn_of_failures
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import build_problem
from jaxsel.fitting.quadrature_fallback import align_approximations
from jaxsel.fitting.specification import Specification
from jaxsel.results.extras import compute_list_extra_columns, name_extras
from jaxsel.results.list_selection import ListSelection
from jaxsel.results.model import Model
from jaxsel.results.selection import Selection
from jaxsel.search.criteria import expand_cv_name, is_quasi
from jaxsel.search.cross_validation.folds import CV, read_scheme
from jaxsel.search.cross_validation.validation import CVStandardError
from jaxsel.search.listed.candidates import find_largest_model, fit_candidates
from jaxsel.search.listed.ranking import rank_listed_models
from jaxsel.solvers.fits import Status


def fit(
    formula: Any,
    data: Any = None,
    *,
    family: Any = "gaussian",
    link: str | None = None,
    weights: Any = None,
    dispersion: float | None = None,
    zero_inflation: str | None = None,
    quadrature_points: int | None = None,
    reml: bool | None = None,
) -> Model:
    """Fit one model.

    Args:
        reml: For a linear mixed model. By default its estimates, tests and predictions are by REML, and its `loglik`
            and criteria by maximum likelihood, so that it can be compared with others. `True` uses REML for all of
            them, and `False` maximum likelihood.

    The other arguments are those of `dredge`.
    """
    if not isinstance(reml, bool | np.bool_ | None):
        raise JaxselError(f"`reml` must be True, False or None, not {reml!r}.")
    specification = Specification(
        family=family,
        link=link,
        weights=weights,
        dispersion=dispersion,
        zero_inflation=zero_inflation,
        reml=bool(reml),
        quadrature_points=quadrature_points,
    )
    problem = build_problem(*read_global_model(formula, data, specification))
    if reml is None:
        reml = getattr(formula, "reml", True)  # a statsmodels MixedLM keeps its own choice
    (fitted,) = align_approximations(
        [FittedModel(problem, np.arange(problem.term_count), has_reml_inference=bool(reml))]
    )
    model = Model(fitted)
    if model.status == Status.FAILED.label:
        warnings.warn("The model could not be fitted. Try another link.", JaxselWarning, stacklevel=2)
    return model


def compare(
    models: Iterable[str | Model] | Mapping[str, str | Model],
    data: Any = None,
    *,
    family: Any = None,
    link: str | None = None,
    weights: Any = None,
    dispersion: float | None = None,
    zero_inflation: str | None = None,
    quadrature_points: int | None = None,
    criterion: Any = "AICc",
    extra: Any = None,
) -> Selection:
    """Rank a list of candidates, or a dict of them by name.

    A candidate is a fitted `Model`, or a formula to fit to `data` with `family` (by default gaussian), `link`,
    `weights` and `zero_inflation`. All formulas are fitted to the rows that are complete for all of them. A
    quasi-likelihood comparison shares the dispersion of its largest model. The other arguments are those of `dredge`.
    """
    candidates = _read_candidates(models)
    if any(isinstance(candidate, str) for _, candidate in candidates):
        if data is None:
            raise JaxselError("`compare` needs `data` to fit its formulas to.")
        data = to_data_frame(data)
    else:
        _reject_fit_options(
            data=data,
            family=family,
            link=link,
            weights=weights,
            zero_inflation=zero_inflation,
            quadrature_points=quadrature_points,
        )
    specification = Specification(
        family="gaussian" if family is None else family,
        link=link,
        weights=weights,
        dispersion=dispersion,
        zero_inflation=zero_inflation,
        quadrature_points=quadrature_points,
    )
    fitted_models = fit_candidates(candidates, data, specification, is_quasi(criterion))
    problems = [model.problem for model in fitted_models.values()]
    extras = name_extras(extra, problems[0])
    criterion = expand_cv_name(criterion)
    if isinstance(criterion, CV):
        criterion = read_scheme(criterion, problems)
        extras = {"cv_se": CVStandardError(criterion)} | extras

    outcome = rank_listed_models(fitted_models, criterion, find_largest_model(fitted_models))
    selection = ListSelection(outcome, compute_list_extra_columns(extras, outcome))
    failed_count = sum(int(model.fits.status[0] == Status.FAILED) for model in fitted_models.values())
    warn_of_failures(failed_count, selection.n_models)
    return selection


def _read_candidates(models: Any) -> list[tuple[str | None, str | FittedModel]]:
    """Return the name, or None, and the formula or fit of each of `models`."""
    if isinstance(models, Mapping):
        items = list(models.items())
    elif isinstance(models, str | Model):
        items = [(None, models)]
    else:
        items = [(None, model) for model in models]
    if not items or not all(isinstance(model, str | Model) for _, model in items):
        raise JaxselError("`compare` takes a list, or a dict by name, of formulas or fitted models.")
    return [
        (None if name is None else str(name), model if isinstance(model, str) else model._fitted)
        for name, model in items
    ]


def _reject_fit_options(**options: Any) -> None:
    """Raise JaxselError if any of `options`, which apply only to formulas, is not None."""
    if unused := [f"`{name}`" for name, value in options.items() if value is not None]:
        raise JaxselError(f"Every candidate is already fitted, so `compare` cannot apply {', '.join(unused)}.")
