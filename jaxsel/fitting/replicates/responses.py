"""Draw responses from a fitted model, or from parameters that a user gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.design.design import Design
from jaxsel.errors import JaxselError, check_number, create_unknown_name_error
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.predictors import compute_linear_predictor, scatter_coefficients, split_dispersion
from jaxsel.models.protocol import BoundModel
from jaxsel.models.sampling import compute_valid_components
from jaxsel.solvers.likelihood import Outcome

_WHITENING_TOLERANCE = 1e-10  # singular value, relative to the largest
_SCALE_RANGE = (1e-100, 1e100)  # of a given sigma or dispersion
_GROUP_SD_RANGE = (0.0, 1e100)


class GeneratingParameters(NamedTuple):
    """The parameters of a model to draw responses from.

    Attributes:
        coef: The coefficients of the standardised columns.
        dispersion: One model's, as `ParameterEstimates` holds it.
        covariances: That of each random term's effects.
        residuals: Whitened residuals, to resample in place of draws from the family.
        modes: Each random term's whitened conditional modes, to resample in place of normal draws.
    """

    coef: Float[np.ndarray, " columns"]
    dispersion: Any
    covariances: list[np.ndarray]
    residuals: Float[np.ndarray, " rows"] | None = None
    modes: list[np.ndarray] | None = None


def get_fitted_parameters(model: FittedModel, resample_residuals: bool = False) -> GeneratingParameters:
    """Return the estimates of `model` and, with `resample_residuals`, its residuals and conditional modes."""
    problem = model.problem
    estimates = model.fits.estimates
    factor_entries = estimates.factor_entries
    covariances = []
    if factor_entries is not None:
        covariances = [covariance[0] for covariance in problem.structure.compute_covariances(factor_entries)]
    parameters = GeneratingParameters(
        coef=scatter_coefficients(estimates, problem.column_count)[0],
        dispersion=estimates.dispersion[0],
        covariances=covariances,
    )
    if not resample_residuals:
        return parameters

    if not problem.capabilities.has_normal_errors:
        raise JaxselError(f"{problem.family.name} residuals cannot be exchanged between rows. Use method='parametric'.")
    modes = []
    if factor_entries is not None and estimates.modes is not None:
        term_modes = problem.structure.compute_modes(factor_entries, estimates.modes)
        modes = [_whiten(mode[0, : len(block.groups)]) for mode, block in zip(term_modes, problem.design.random)]
    residuals = problem.compute_pearson_residuals(model.fits)[problem.outcome.weights > 0]
    return parameters._replace(residuals=_whiten(residuals[:, None])[:, 0], modes=modes)


def _whiten(values: Float[np.ndarray, "samples size"]) -> Float[np.ndarray, "samples size"]:
    """Return `values` with zero mean and identity covariance. Residuals and modes understate their variance."""
    left, singular_values, right = np.linalg.svd(values - values.mean(0), full_matrices=False)
    is_nonzero = singular_values > _WHITENING_TOLERANCE * singular_values.max()
    return (left * is_nonzero) @ right * np.sqrt(len(values))


def read_generating_parameters(
    problem: Problem, coefficients: Mapping[str, Any], parameters: Mapping[str, Any]
) -> GeneratingParameters:
    """Validate a user's `coefficients` and `parameters` for `problem`, and convert them to the solver's scale.

    `parameters` holds the family's, named as in `Model.criteria`, and each grouping's standard deviations.
    """
    _check_parameters(problem, parameters)
    covariances = []
    for block in problem.design.random:
        standard_deviations = parameters.get(block.term.group_label, 1.0)
        if np.size(standard_deviations) not in (1, len(block.names)):
            raise JaxselError(f"{block.term.label} needs one standard deviation, or one for each of its effects.")
        covariances.append(np.eye(len(block.names)) * np.square(standard_deviations))
    return GeneratingParameters(
        coef=_standardize_coefficients(problem, coefficients),
        dispersion=_read_dispersion(problem.family, parameters),
        covariances=covariances,
    )


def _standardize_coefficients(problem: Problem, coefficients: Mapping[str, Any]) -> Float[np.ndarray, " columns"]:
    """Return the named `coefficients` as those of the standardised columns. A missing one is 0."""
    coding = problem.design.coding
    scaling = problem.scaling
    raw_coef = np.array([coefficients.get(name, 0) for name in coding.distinct_names], float)
    coef = raw_coef * scaling.scale
    for intercept in coding.intercept_columns:
        is_in_predictor = coding.predictor_of_column == coding.predictor_of_column[intercept]
        coef[intercept] += raw_coef[is_in_predictor] @ scaling.centre[is_in_predictor] - scaling.response_shift
    return coef


def _get_family_parameter_ranges(family: BoundModel) -> dict[str, tuple[float, float]]:
    """Return the valid range of each parameter of `family` that a user may give, by its name."""
    if family.auxiliary:
        return {spec.name: spec.reported_range for spec in family.auxiliary}
    if not family.loss_properties.profiles_dispersion:
        return {}
    return {"sigma" if family.capabilities.has_normal_errors else "dispersion": _SCALE_RANGE}


def _check_parameters(problem: Problem, parameters: Mapping[str, Any]) -> None:
    family_ranges = _get_family_parameter_ranges(problem.family)
    valid_names = [*family_ranges, *(block.term.group_label for block in problem.design.random)]
    for name, value in parameters.items():
        if name not in valid_names:
            raise create_unknown_name_error("parameter", name, valid_names)
        if name in family_ranges and np.ndim(value):
            raise JaxselError(f"The parameter {name!r} must be one number, not {value!r}.")
        minimum, maximum = family_ranges.get(name, _GROUP_SD_RANGE)
        for number in np.ravel(value).tolist():
            check_number(name, number, minimum, maximum)


def _read_dispersion(family: BoundModel, parameters: Mapping[str, Any]) -> Any:
    """Return the entries of `parameters` that belong to `family`, as `ParameterEstimates` holds them."""
    if family.auxiliary:
        # `to_reported` is its own inverse.
        natural = [
            spec.to_reported(np.array(parameters.get(spec.name, spec.default), float)) for spec in family.auxiliary
        ]
        return np.squeeze(natural)
    if family.capabilities.has_normal_errors:
        return parameters.get("sigma", 1.0) ** 2
    return parameters.get("dispersion", 1.0)


def create_placeholder_response(
    mean_bounds: tuple[float, float], is_discrete: bool, row_count: int
) -> Float[np.ndarray, " rows"]:
    """Return `row_count` values that vary and are a valid response for a family with `mean_bounds`."""
    if is_discrete:
        return np.resize([0.0, 1.0], row_count)
    is_proportion = mean_bounds == (0, 1)
    return np.resize([0.3, 0.6] if is_proportion else [1.0, 2.0], row_count)


def sample_responses(
    problem: Problem,
    design: Design,
    template: Outcome,
    parameters: GeneratingParameters,
    rng: np.random.Generator,
    replicate_count: int,
) -> Outcome:
    """Draw `replicate_count` responses from `parameters` at the rows of `design`, each with new random effects.

    The result has the weights and trials of `template`, and a row of `y` for each replicate.
    """
    scaling = problem.scaling
    offset = scaling.response_shift + design.offset
    fixed_eta = compute_linear_predictor(scaling, parameters.coef, scaling.standardize(design.x), offset)
    eta = np.tile(fixed_eta[:, None], (1, replicate_count, 1))
    for term_index, (block, covariance) in enumerate(zip(design.random, parameters.covariances)):
        shape = (replicate_count, len(block.groups))
        if parameters.modes:
            spherical_effects = rng.choice(parameters.modes[term_index], shape)
        else:
            spherical_effects = rng.standard_normal((*shape, len(covariance)))
        effects = spherical_effects @ compute_matrix_root(covariance)
        eta[0] += (effects[:, block.fitted.codes] * block.fitted.z).sum(2)
    return sample_at_predictors(problem, eta, parameters.dispersion, template, rng, parameters.residuals)


def compute_matrix_root(covariance: Float[np.ndarray, "*batch size size"]) -> Float[np.ndarray, "*batch size size"]:
    """Return the symmetric square root of `covariance`, which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return (eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :]) @ eigenvectors.mT


def sample_at_predictors(
    problem: Problem,
    eta: Float[np.ndarray, "predictors replicates rows"],
    dispersion: Any,
    template: Outcome,
    rng: np.random.Generator,
    residuals: Float[np.ndarray, " residuals"] | None = None,
) -> Outcome:
    """Draw a response for each entry of `eta`, with the weights and trials of `template`.

    `dispersion` is one model's, or has an entry for each replicate. With `residuals`, the errors are drawn from those.
    """
    if not problem.has_distribution:
        raise JaxselError("A quasi-likelihood model has no distribution to draw responses from.")
    parameters = split_dispersion(problem.family, dispersion)
    if residuals is None:
        return problem.family.sample_response(rng, list(eta), parameters, template)
    mean, _ = compute_valid_components(problem.family, list(eta))
    weights = np.where(template.weights > 0, template.weights, 1)
    error_sd = np.sqrt(parameters[0] / weights)
    return template._replace(y=mean + rng.choice(residuals, mean.shape) * error_sd)
