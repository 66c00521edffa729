"""A fitted statsmodels formula model as the global model. It is known by its attributes, so nothing is imported."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from jaxsel.api.interop.fit_options import check_fit_options, check_reference_distribution, read_scale
from jaxsel.api.interop.patsy import Translator
from jaxsel.design.design import Design, build_design
from jaxsel.design.formula.syntax import Name, format_node
from jaxsel.errors import JaxselError
from jaxsel.fitting.specification import Specification
from jaxsel.models.exponential import KnownDispersion
from jaxsel.models.registry import get_model_class

_MODELS = {
    **dict.fromkeys(["OLS", "WLS", "MixedLM"], ("gaussian", None)),
    "Logit": ("binomial", "logit"),
    "Probit": ("binomial", "probit"),
    "Poisson": ("poisson", None),
    "NegativeBinomial": ("negative_binomial", None),
}
_FAMILIES = {
    "Binomial": "binomial",
    "Gamma": "gamma",
    "Gaussian": "gaussian",
    "InverseGaussian": "inverse_gaussian",
    "Poisson": "poisson",
}
_LINKS = {"inversepower": "inverse", "inversesquared": "1/mu^2"}
_MAX_REPEATED_ROWS = 10**8
_COLUMN_TOLERANCE = 1e-6  # relative to a column's largest magnitude


def read_global_model(formula: Any, data: Any, specification: Specification) -> tuple[str, Any, Specification]:
    """Return the formula, data and specification of `formula` if it is a statsmodels model or fit, else as given."""
    if not any(base.__module__.startswith("statsmodels.") for base in type(formula).__mro__):
        return formula, data, specification
    result = formula
    model = getattr(result, "model", result)
    if not isinstance(getattr(model, "formula", None), str):
        raise JaxselError("The statsmodels model must come from a formula, as with statsmodels.formula.api.")
    has_options = any(option is not None for option in (data, specification.weights, specification.link))
    if has_options or specification.family != Specification().family:
        raise JaxselError("A statsmodels model brings its own `data`, `family`, `link` and `weights`. Leave them out.")
    family, link = _read_family(model)
    specification = specification._replace(family=family, link=link)
    if result is not model:
        specification = _apply_fit_options(result, specification)

    table = pd.DataFrame(model.data.frame)
    is_fitted = ~np.isin(np.arange(len(table)), getattr(model.data, "missing_row_idx", []))
    weights_attribute = "weights" if type(model).__name__ == "WLS" else "var_weights"
    weights = _expand_to_all_rows(is_fitted, getattr(model, weights_attribute, 1.0))
    try:
        text = Translator(table, is_fitted, _uses_patsy(model)).translate_formula(model.formula, model.endog_names)
        design = build_design(text, table, weights)
    except JaxselError as error:
        raise JaxselError(f"Cannot carry over statsmodels' formula {model.formula}. {error}") from error
    _check_same_model(model, design, specification)
    text, table = _add_offsets(model, text, table, is_fitted)
    if type(model).__name__ == "MixedLM":
        text, table = _add_random_term(model, text, table, is_fitted)
    row_indices = np.repeat(np.arange(len(table)), _read_frequencies(model, is_fitted))
    return text, table.iloc[row_indices], specification._replace(weights=weights[row_indices])


def _apply_fit_options(result: Any, specification: Specification) -> Specification:
    """Return `specification` with the `scale` of the fit `result`. Raise for options that cannot carry over."""
    check_fit_options(result)
    family = get_model_class(specification.family).bind(specification.link)
    scale = read_scale(result, family)
    if scale is None:
        check_reference_distribution(result, uses_t=family.loss_properties.profiles_dispersion)
        return specification
    if specification.dispersion is not None:
        raise JaxselError(f"The statsmodels fit has scale={scale:g}. Leave out `dispersion`.")
    check_reference_distribution(result, uses_t=family.capabilities.allows_overdispersion)
    if family.capabilities.allows_overdispersion:
        return specification._replace(family=f"quasi{family.name}", dispersion=scale)
    return specification._replace(family=KnownDispersion(family.model_class, scale))


def _uses_patsy(model: Any) -> bool:
    """Return whether patsy built the columns of `model`. Since statsmodels 0.15, formulaic can."""
    return not type(getattr(model.data, "model_spec", None)).__module__.startswith("formulaic")


def _read_family(model: Any) -> tuple[str, str | None]:
    """Return jaxsel's names for the family and link of `model`."""
    class_name = type(model).__name__
    if class_name in _MODELS and getattr(model, "loglike_method", "nb2") == "nb2":
        return _MODELS[class_name]
    family_name = type(model.family).__name__ if class_name == "GLM" else None
    if family_name not in _FAMILIES:
        description = f"GLM with the {family_name} family" if family_name else class_name
        raise JaxselError(
            f"statsmodels' {description} is not supported: jaxsel has no exact counterpart. "
            "Give a formula, data and `family`."
        )
    link = type(model.family.link).__name__.lower().replace("_", "")
    return _FAMILIES[family_name], _LINKS.get(link, link)


def _expand_to_all_rows(is_fitted: np.ndarray, values: Any) -> np.ndarray:
    """Return `values` in the rows where `is_fitted`, and NaN in the others."""
    expanded = np.full(len(is_fitted), np.nan)
    expanded[is_fitted] = values
    return expanded


def _read_frequencies(model: Any, is_fitted: np.ndarray) -> np.ndarray:
    """Return how often `model` counts each row of its table."""
    counts = np.nan_to_num(_expand_to_all_rows(is_fitted, getattr(model, "freq_weights", 1.0)), nan=1)
    if (counts % 1).any() or counts.sum() > max(len(is_fitted), _MAX_REPEATED_ROWS):
        raise JaxselError(f"`freq_weights` must be whole numbers that add up to at most {_MAX_REPEATED_ROWS:,}.")
    return counts.astype(int)


def _add_column(table: pd.DataFrame, name: str, values: Any) -> tuple[str, pd.DataFrame]:
    """Return an unused column name that starts with `name`, and `table` with `values` under it."""
    while name in table:
        name += "_"
    return name, table.assign(**{name: values})


def _add_offsets(model: Any, text: str, table: pd.DataFrame, is_fitted: np.ndarray) -> tuple[str, pd.DataFrame]:
    """Return the formula `text` and `table` with the offset and exposure of `model`, which is already a logarithm."""
    for attribute, column in {"offset": "offset", "exposure": "log_exposure"}.items():
        if (values := getattr(model, attribute, None)) is not None:
            name, table = _add_column(table, column, _expand_to_all_rows(is_fitted, values))
            text += f" + offset({name})"
    return text, table


def _add_random_term(model: Any, text: str, table: pd.DataFrame, is_fitted: np.ndarray) -> tuple[str, pd.DataFrame]:
    """Return the formula `text` and `table` with the random effects and groups of the MixedLM `model`."""

    def find_column(values: np.ndarray) -> str | None:
        names = (name for name, column in table.items() if np.array_equal(column.to_numpy()[is_fitted], values))
        return next(names, None)

    effects = [] if model.k_vc else ["1" if (z == 1).all() else find_column(z) for z in model.exog_re.T]
    if not effects or None in effects:
        raise JaxselError(
            "Only MixedLM's intercepts and plain slopes carry over. Give a formula with (x | group) terms."
        )
    if (group := find_column(model.groups)) is None:
        labels = np.full(len(is_fitted), None)
        labels[is_fitted] = model.groups
        group, table = _add_column(table, "group", labels)
    intercept = "1" if "1" in effects else "0"
    slopes = [format_node(Name(name)) for name in effects if name and name != "1"]
    return f"{text} + ({' + '.join([intercept, *slopes])} | {format_node(Name(group))})", table


def _check_same_model(model: Any, design: Design, specification: Specification) -> None:
    """Raise unless `design` has the response and columns of `model`. Python and R read some formulas differently."""
    x = design.x[:, : design.coding.global_column_count]
    y = get_model_class(specification.family).bind(specification.link).read_response(design).y
    has_same_response = y.shape == model.endog.shape and np.allclose(y, model.endog, atol=0)
    has_same_span = has_same_response and _is_in_span(model.exog, x) and _is_in_span(x, model.exog)
    if not (has_same_span and _has_same_columns(model, design)):
        raise JaxselError(
            f"statsmodels' {model.formula} is not the same model as R's {design.formula.format_text()} on its data. "
            "Give a formula in R's syntax, and the data."
        )


def _is_in_span(columns: np.ndarray, basis: np.ndarray) -> bool:
    """Return whether each of `columns` is a linear combination of the columns of `basis`."""
    basis = basis / np.maximum(np.abs(basis).max(0), np.finfo(float).tiny)
    residuals = basis @ np.linalg.lstsq(basis, columns)[0] - columns
    return bool((np.abs(residuals) <= _COLUMN_TOLERANCE * np.abs(columns).max(0)).all())


def _has_same_columns(model: Any, design: Design) -> bool:
    """Return whether each column of `design` is one of `model`, so that the coefficients keep their meaning.

    A term that lacks a margin, and so keeps every level of a factor, is exempt: the libraries code it differently.
    """
    for column, block in zip(design.x.T[: design.coding.global_column_count], design.coding.block_of_column):
        tolerance = _COLUMN_TOLERANCE * np.abs(column).max()
        peak = np.abs(column).argmax()
        candidates = model.exog[:, np.abs(model.exog[peak] - column[peak]) <= tolerance]
        if not block.all_level_factors and not (np.abs(candidates - column[:, None]) <= tolerance).all(axis=0).any():
            return False
    return True
