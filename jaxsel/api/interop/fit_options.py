"""Carry over the options of a statsmodels `fit()` call, or refuse them by name.

Options are read from the results object. Its model holds only those of the latest call.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.errors import JaxselError
from jaxsel.models.protocol import BoundModel

_SCALE_TOLERANCE = 1e-6  # relative
_PASS_THE_MODEL = "To fit the model without it, pass `result.model` in place of `result`."


def check_fit_options(result: Any) -> None:
    """Raise `JaxselError` if the results object `result` is not a plain maximum likelihood or REML fit."""
    attributes = vars(getattr(result, "_results", result))
    is_mixed = "cov_re" in attributes
    covariance_type = attributes.get("cov_type", "nonrobust")
    unsupported = {
        "a constrained fit (`fit_constrained`)": "constraints" in attributes,
        "a regularized fit (`fit_regularized`; jaxsel.shrink fits regularised paths)": (
            type(result).__name__.startswith(("Regularized", "L1"))
            or attributes.get("regularized", False)
            or (is_mixed and "reml" not in attributes)
        ),
        "a fit with parameters constrained by `free`": attributes.get("freepat") is not None,
        "a fit regularized by `cov_pen`": attributes.get("cov_pen") is not None,
        "a fit regularized by `fe_pen`": is_mixed and result.model.fe_pen is not None,
        f"a fit with cov_type={covariance_type!r}": covariance_type != "nonrobust",
    }
    for description, is_present in unsupported.items():
        if is_present:
            raise JaxselError(f"From statsmodels, {description} is not supported. {_PASS_THE_MODEL}")


def read_scale(result: Any, family: BoundModel) -> float | None:
    """Return the `scale` of a GLM's `result`, or None if it is the one that jaxsel uses by default for `family`."""
    if type(result.model).__name__ != "GLM":
        return None
    scale = float(result.scale)
    if family.capabilities.allows_overdispersion:
        return None if scale == 1 else scale
    if np.isclose(scale, result.pearson_chi2 / result.df_resid, rtol=_SCALE_TOLERANCE, atol=0):
        return None
    if np.isclose(scale, result.deviance / result.df_resid, rtol=_SCALE_TOLERANCE, atol=0):
        raise JaxselError(
            f"From statsmodels, a deviance `scale` ({scale:g}) is not supported for the {family.name} family, "
            f"whose models each use their Pearson estimate. {_PASS_THE_MODEL}"
        )
    return scale


def check_reference_distribution(result: Any, uses_t: bool) -> None:
    """Raise `JaxselError` if `use_t` is neither statsmodels' default nor what jaxsel does, which is `uses_t`."""
    default = type(result.model).__name__ in ("OLS", "WLS")
    if bool(result.use_t) not in (default, uses_t):
        raise JaxselError(f"From statsmodels, use_t={result.use_t} is not supported for this model. {_PASS_THE_MODEL}")
