"""Fit a penalised model, and choose its strength."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.analysis.shrinkage.fit import fit_penalised
from jaxsel.analysis.shrinkage.options import (
    DEFAULT_L1_RATIOS,
    PENALTIES,
    SECONDARY_PREDICTOR_MESSAGE,
    ShrinkOptions,
    is_cross_validated,
)
from jaxsel.errors import JaxselError, check_choice, check_count, check_number
from jaxsel.fitting.problem import build_problem
from jaxsel.fitting.specification import Specification
from jaxsel.models.registry import get_model_class
from jaxsel.results.shrunk import Shrunk
from jaxsel.search.candidates.constraints import Names, read_constraints
from jaxsel.search.cross_validation.folds import CV

_MAX_STRENGTH = 1e100
_MIN_ADAPTIVE_STRENGTH = 1e-100  # so that the variance, its reciprocal, is finite


def shrink(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    link: str | None = None,
    weights: Any = None,
    zero_inflation: str | None = None,
    penalty: str = "ridge",
    strength: float | str | None = None,
    l1_ratio: float | None = None,
    fixed: Names | None = None,
    standardize: bool = True,
    folds: Any = None,
    seed: int | None = None,
) -> Shrunk:
    """Fit the global model with its slopes shrunk towards 0.

    Args:
        penalty: `"ridge"`, `"lasso"`, `"elastic_net"`, or `"adaptive"` for slopes that are normal random effects.
        strength: A number, on the scale of `MASS::lm.ridge` for the ridge and of glmnet for the lasso and elastic
            net; for `"adaptive"` it is one over the slopes' variance. Or a way to choose it: `"CV"` (the default),
            `"1se"` for the strongest within one standard error of that, or `"GCV"`. `"adaptive"` chooses by
            maximum likelihood.
        l1_ratio: The elastic net's share of lasso, by default 0.5: glmnet's `alpha`.
        fixed: Terms that are not penalised, with their margins.
        standardize: Penalise the slopes of standardised columns, so that the fit does not depend on their units.
        folds: The number of folds (by default 10), a fold label for each row of the data, or a `CV`. The loss is the
            deviance.
        seed: Of the split into folds, by default 0.

    The other arguments are those of `dredge`.
    """
    check_choice("penalty", penalty, PENALTIES)
    _check_l1_ratio(l1_ratio, penalty)
    if not isinstance(standardize, bool | np.bool):
        raise JaxselError(f"`standardize` must be True or False, not {standardize!r}.")
    _check_strength(strength, penalty)
    cv = _read_cv(folds, seed, is_used=is_cross_validated(penalty, strength))
    capabilities = get_model_class(family).bind(link).capabilities
    if zero_inflation is not None:
        raise JaxselError(SECONDARY_PREDICTOR_MESSAGE)
    dispersion = 1.0 if capabilities.has_shared_dispersion else None  # its value does not change the minimum
    specification = Specification(family=family, link=link, weights=weights, dispersion=dispersion)
    problem = build_problem(formula, data, specification)
    options = ShrinkOptions(
        penalty=penalty,
        is_fixed_term=read_constraints(problem.design, fixed).is_fixed,
        strength=strength,
        l1_ratio=l1_ratio,
        standardize=bool(standardize),
        cv=cv,
    )
    return Shrunk(fit_penalised(problem, options))


def _check_l1_ratio(l1_ratio: Any, penalty: str) -> None:
    """Raise unless `l1_ratio` is None, or a fraction that `penalty` can have."""
    if l1_ratio is None:
        return
    check_number("l1_ratio", l1_ratio, 0, 1)
    if penalty != "elastic_net" and l1_ratio != DEFAULT_L1_RATIOS[penalty]:
        raise JaxselError(f"`l1_ratio` is for penalty='elastic_net', not {penalty!r}.")


def _check_strength(strength: Any, penalty: str) -> None:
    """Raise unless `strength` is None, a number in range, or a method that can choose it under `penalty`."""
    is_adaptive = penalty == "adaptive"
    if isinstance(strength, str):
        check_choice("way to choose the strength", strength, ["ML"] if is_adaptive else ["CV", "1se", "GCV"])
    elif strength is not None:
        check_number("strength", strength, _MIN_ADAPTIVE_STRENGTH if is_adaptive else 0, _MAX_STRENGTH)


def _read_cv(folds: Any, seed: Any, is_used: bool) -> CV:
    """Return the `CV` that `folds` and `seed` describe. Unless it `is_used`, they must have their defaults."""
    if seed is not None:
        check_count("seed", seed, 0)
    if not is_used and (folds is not None or seed):
        argument = "seed" if folds is None else "folds"
        raise JaxselError(f"`{argument}` is for a strength that is cross-validated, and this one is not.")
    if folds is None:
        return CV(seed=seed or 0)
    if not isinstance(folds, CV):
        return CV(folds, seed=seed or 0)
    if seed is not None and seed != folds.seed:
        raise JaxselError("`folds` is a CV, which has its own seed. Give `seed` to the CV.")
    return folds
