"""One fit's linear predictors and Pearson residuals at the fitted rows, and the dispersion that they estimate."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxsel.design.design import Design
from jaxsel.errors import JaxselError, check_number
from jaxsel.models.protocol import BoundModel
from jaxsel.solvers.fits import ParameterEstimates
from jaxsel.solvers.likelihood import Outcome
from jaxsel.solvers.random_effects.structure import RandomStructure
from jaxsel.solvers.scaling import Scaling

_DISPERSION_RANGE = (1e-100, 1e100)  # of the `dispersion` argument
_MIN_ESTIMATED_DISPERSION = 1e-9  # below this, the residuals are rounding errors


def compute_fitted_predictors(
    design: Design, scaling: Scaling, structure: RandomStructure | None, estimates: ParameterEstimates
) -> list[Float[np.ndarray, " rows"]]:
    """Return each linear predictor of the one model in `estimates`, at the rows of `design`.

    The mean's predictor includes the offset and, if there is a random `structure`, the conditional modes.
    """
    columns = estimates.columns[0]
    x = scaling.standardize(design.x)[:, columns]
    predictors = [x @ coef for coef in design.coding.split_by_predictor(estimates.coef[0], columns)]
    predictors[0] = predictors[0] + scaling.response_shift + design.offset
    if structure is not None:
        modes, _ = structure.evaluate_effects(estimates, [block.fitted for block in design.random])
        predictors[0] += modes[0]
    return predictors


@np.errstate(all="ignore")
def compute_pearson_residuals(
    family: BoundModel,
    outcome: Outcome,
    predictors: Sequence[Float[np.ndarray, " rows"]],
    estimates: ParameterEstimates,
) -> Float[np.ndarray, " rows"]:
    """Return (y - mean) / sd at `predictors`, for a dispersion of 1 and the auxiliary parameters in `estimates`."""
    parameters = [values[0] for values in estimates.auxiliary_parameters] if family.auxiliary else [1]
    conditional_mean, zero_probability = family.compute_components(predictors)
    error = outcome.y - (1 - zero_probability) * conditional_mean
    variance = family.compute_response_variance(conditional_mean, zero_probability, parameters, outcome.trials)
    residuals = error * np.sqrt(outcome.weights / outcome.trials / variance)
    return np.where((error == 0) | (outcome.weights == 0), 0, residuals)


def check_overdispersion_allowed(family: BoundModel, dispersion: float | None) -> None:
    """Raise `JaxselError` unless the models of `family` can share `dispersion`, or an estimate if it is None."""
    if not family.capabilities.allows_overdispersion:
        raise JaxselError(
            "QAIC, QAICc and `dispersion` are for binomial and Poisson models. "
            f"Each {family.name} model estimates its own dispersion: use AIC or AICc."
        )
    if dispersion is not None:
        check_number("dispersion", dispersion, *_DISPERSION_RANGE)


def check_estimated_dispersion(dispersion: float) -> None:
    """Raise `JaxselError` if the global model's Pearson `dispersion` is NaN or indistinguishable from 0."""
    if not dispersion > _MIN_ESTIMATED_DISPERSION:
        raise JaxselError("The global model leaves no residuals to estimate the dispersion from. Give `dispersion`.")


def scale_dispersion(estimates: ParameterEstimates, factor: float) -> ParameterEstimates:
    """Return `estimates` with their dispersion and covariance multiplied by `factor`."""
    return estimates._replace(
        covariance_scale=estimates.covariance_scale * factor, dispersion=estimates.dispersion * factor
    )
