"""The information criteria and measures of fit of one model."""

from __future__ import annotations

import numpy as np
import pandas as pd

from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.search.criteria import PENALTIES, QUASI_CRITERIA, read_criterion


def compute_fit_measures(model: FittedModel) -> pd.Series:
    """Return the criteria, measures of fit and auxiliary parameters of `model`, with NaN where one is undefined."""
    problem = model.problem
    estimates = model.fits.estimates
    criteria = [read_criterion(name, problem, is_for_ranking=False) for name in _list_measure_names(problem)]
    values = {criterion.name: criterion.sign * criterion.score(problem, model.fits)[0] for criterion in criteria}
    measures = pd.Series(values).replace(np.inf, np.nan)
    for spec, natural_value in zip(problem.family.auxiliary, estimates.auxiliary_parameters):
        with np.errstate(divide="ignore"):
            measures[spec.name] = spec.to_reported(natural_value)[0]
    if "sigma" not in measures and (problem.profiles_dispersion or problem.dispersion):
        measures["dispersion"] = estimates.dispersion[0]
    return measures


def _list_measure_names(problem: Problem) -> list[str]:
    """Return the names of the criteria and measures that apply to the models of `problem`."""
    names = list(PENALTIES if problem.dispersion is None else QUASI_CRITERIA)
    if problem.design.random:
        names += ["R2m", "R2c"]
        if problem.capabilities.has_normal_errors:
            names.append("sigma")
    elif problem.is_linear:
        names += ["R2", "adjR2", "sigma", "PRESS", "predR2"]
    else:
        names.append("deviance")
        if problem.capabilities.is_discrete:
            names += ["McFadden", "Nagelkerke"]
    return names
