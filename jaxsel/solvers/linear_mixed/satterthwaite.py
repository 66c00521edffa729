"""Satterthwaite's degrees of freedom for the variances that a mixed model estimates.

An estimated variance v(theta) has df = 2 v^2 / Var(v), where Var(v) = g' H^-1 g for the gradient g of v and the
information H of the variance parameters theta. Gradients are central differences over a few probe points.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.linalg import make_positive_definite
from jaxsel.solvers.fits import FitBatch
from jaxsel.solvers.linear_mixed.profile import (
    SharedCrossProducts,
    compute_shared_cross_products,
    eliminate_random_effects,
)
from jaxsel.solvers.linear_mixed.solver import LinearMixedSolver
from jaxsel.solvers.random_effects.structure import EffectLayout, RandomStructure

_GRADIENT_STEP = 1e-4  # relative to an effect's standard deviation
_CURVATURE_STEP = 1e-2  # relative to an effect's variance
_BOUNDARY_OFFSET = 1e-2  # relative to the sampling variance of the most informative group
_MIN_INFORMATION = 1e-8  # floor on the eigenvalues of H
_MIN_SINGULAR_VALUE = 1e-9  # relative to the largest, for the weighted design
_MIN_DF = 0.05  # below this the data have no replication for the variance, and df is NaN


class VarianceProbes(NamedTuple):
    """A fit's variances at probe points around its variance parameters. Point 0 is the fit itself.

    For a variance with the values v at these points, `deviation_weights @ v` has the squared norm Var(v), and
    `bias_weights @ v` is the amount by which maximum likelihood underestimates it.
    """

    basis_transform: Float[np.ndarray, "size rank"]  # from the coordinates of `covariances` to standardised columns
    covariances: Float[np.ndarray, "points rank rank"]  # of the coefficients
    entries: Float[np.ndarray, "points entries"]  # of the random effects' covariance factors
    dispersions: Float[np.ndarray, " points"]
    deviation_weights: Float[np.ndarray, "parameters points"]
    bias_weights: Float[np.ndarray, " points"]
    max_df: float

    def compute_variances(self, contrasts: Float[np.ndarray, "rows size"]) -> Float[np.ndarray, "points rows"]:
        """Return the variance of each of the standardised coefficients' `contrasts` at each point."""
        transformed = contrasts @ self.basis_transform
        return np.array([(transformed @ covariance * transformed).sum(1) for covariance in self.covariances])

    @np.errstate(all="ignore")
    def compute_df(self, variances: Float[np.ndarray, "points rows"]) -> Float[np.ndarray, " rows"]:
        """Return the degrees of freedom of a t statistic whose squared denominator is each of `variances`.

        If a variance has Satterthwaite's df and the relative bias b, the statistic is t(df) / sqrt(1 - b). The result
        is the df of the t distribution with the same variance: 1 - 2 / result = (1 - 2 / df) (1 - b).
        """
        relative_change = np.where(variances[0] == 0, 0, variances / variances[0] - 1)
        unbiased_df = 2 / ((self.deviation_weights @ relative_change) ** 2).sum(0)
        bias = (self.bias_weights @ relative_change).clip(0, 1)
        matched_df = 2 / (1 - (1 - 2 / unbiased_df) * (1 - bias))
        df = np.minimum(np.minimum(unbiased_df, matched_df), self.max_df)
        return np.where(df < _MIN_DF, np.nan, df)


def probe_linear_fit(solver: LinearMixedSolver, fits: FitBatch) -> VarianceProbes:
    """Return the probes of the one model in `fits`, which `solver` fitted.

    As in lmerTest, H is the observed information, and there is no bias correction. The residual variance is profiled
    out. Its deviation from the profile is independent of the other parameters, and scales every variance, so the last
    point doubles them all.
    """
    estimates = fits.estimates
    assert estimates.factor_entries is not None and estimates.basis_transform is not None
    structure = solver.structure
    residual_sd = np.sqrt(estimates.covariance_scale[0] * solver.row_count)
    fitted_entries = estimates.factor_entries[0] / residual_sd
    effect_of_entry = np.array([row for row, _ in structure.layout.entries])
    effect_variances = np.bincount(effect_of_entry, fitted_entries**2)[effect_of_entry]
    entry_scales = np.sqrt(effect_variances + 1 / structure.max_group_information)

    offsets = _build_axis_offsets(len(fitted_entries))
    entries = fitted_entries + _GRADIENT_STEP * entry_scales * offsets
    profile = solver.evaluate_profile(estimates.columns[0], entries)
    differences = offsets.T / (2 * _GRADIENT_STEP)
    hessian = differences @ (profile.gradient * entry_scales)
    deviation_weights = _compute_deviation_weights((hessian + hessian.T) / 2, differences)

    point_indices = np.r_[np.arange(len(entries)), 0]
    scales = np.r_[profile.rss / profile.rss[0], 2]
    scale_weights = np.zeros(len(point_indices))
    residual_df = solver.row_count - solver.reml * fits.rank[0]
    scale_weights[[0, -1]] = np.sqrt(2 / residual_df) * np.array([-1, 1])
    return VarianceProbes(
        basis_transform=estimates.basis_transform[0],
        covariances=profile.schur_inverse[point_indices] * (estimates.covariance_scale[0] * scales)[:, None, None],
        entries=entries[point_indices] * residual_sd * np.sqrt(scales)[:, None],
        dispersions=estimates.dispersion[0] * scales,
        deviation_weights=np.vstack([np.pad(deviation_weights, [(0, 0), (0, 1)]), scale_weights]),
        bias_weights=np.zeros(len(point_indices)),
        max_df=np.inf,
    )


def probe_working_model(
    structure: RandomStructure,
    entries: Float[np.ndarray, " entries"],
    x: Float[np.ndarray, "rows size"],
    weights: Float[np.ndarray, " rows"],
    has_dispersion: bool,
    max_df: float,
) -> VarianceProbes:
    """Return the probes of a GLMM's working linear model, with the columns `x` and the factor `entries`.

    Its covariance is V = dispersion / `weights` + Z Sigma Z', where the dispersion is 1 unless `has_dispersion`. V is
    linear in the parameters, so the expected information of REML is minus half the Hessian of log|V| + log|X' V^-1 X|,
    and that of ML is the same without the second term. Unlike the observed information, it counts the uncertainty of a
    variance whose estimate is 0.
    """
    root_weights = np.sqrt(weights)[:, None]
    basis, singular_values, right_vectors = np.linalg.svd(x * root_weights, full_matrices=False)
    is_kept = singular_values > _MIN_SINGULAR_VALUE * singular_values.max(initial=0)
    shared = compute_shared_cross_products(structure, weights[:, None], basis[:, is_kept] * root_weights)

    parameter_count = len(entries) + has_dispersion
    offsets, curvature_weights = _build_hessian_stencil(parameter_count)
    steps = _CURVATURE_STEP * offsets
    probe_entries = _perturb_covariance(structure, entries, steps[:, : len(entries)])
    dispersions = 1 + steps[:, len(entries) :].sum(1)
    precisions, effect_logdets = _evaluate_working_model(shared, structure.layout, probe_entries, dispersions)
    marginal_logdets = effect_logdets + len(x) * np.log(dispersions)
    fixed_logdets = np.linalg.slogdet(precisions).logabsdet

    ml_information = -curvature_weights @ marginal_logdets / (2 * _CURVATURE_STEP**2)
    reml_information = ml_information - curvature_weights @ fixed_logdets / (2 * _CURVATURE_STEP**2)
    axis_count = 2 * parameter_count + 1
    differences = offsets[:axis_count].T / (2 * _CURVATURE_STEP)
    # The ML score has the expectation d log|X' V^-1 X| / 2, which is negative.
    score_deficit = -differences @ fixed_logdets[:axis_count] / 2
    parameter_bias = np.linalg.solve(make_positive_definite(ml_information, _MIN_INFORMATION), score_deficit)
    return VarianceProbes(
        basis_transform=right_vectors[is_kept].T / singular_values[is_kept],
        covariances=np.linalg.pinv(precisions[:axis_count], hermitian=True),
        entries=probe_entries[:axis_count],
        dispersions=dispersions[:axis_count],
        deviation_weights=_compute_deviation_weights(reml_information, differences),
        bias_weights=parameter_bias @ differences,
        max_df=max_df,
    )


def _evaluate_working_model(
    shared: SharedCrossProducts,
    layout: EffectLayout,
    entries: Float[np.ndarray, "points entries"],
    dispersions: Float[np.ndarray, " points"],
) -> tuple[Float[np.ndarray, "points rank rank"], Float[np.ndarray, " points"]]:
    """Return X' V^-1 X and log|I + L'Z'WZL / dispersion| at each point's factor `entries` and `dispersions`."""
    identity = np.eye(shared.basis_blocks[0].shape[1])[:, :, None]
    precisions = []
    logdets = []
    for point_entries, dispersion in zip(entries, dispersions):
        relative_entries = point_entries[:, None] / np.sqrt(dispersion)
        _, factorization = eliminate_random_effects(relative_entries, identity, shared, layout)
        precisions.append(factorization.schur_complement[:, :, 0] / dispersion)
        logdets.append(factorization.logdet[0])
    return np.array(precisions), np.array(logdets)


def _build_axis_offsets(parameter_count: int) -> Float[np.ndarray, "points parameters"]:
    """Return the origin, then a unit step up each axis, then a unit step down each axis."""
    return np.vstack([np.zeros(parameter_count), np.eye(parameter_count), -np.eye(parameter_count)])


def _build_hessian_stencil(parameter_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return offsets, the axis offsets first, and the weights that turn a function's values there into its Hessian."""
    pairs = list(combinations(range(parameter_count), 2))
    axes = np.eye(parameter_count)
    diagonals = [sign * (axes[i] + axes[j]) for i, j in pairs for sign in (1, -1)]
    offsets = np.vstack([_build_axis_offsets(parameter_count), *diagonals])
    weights = np.zeros((parameter_count, parameter_count, len(offsets)))
    for i in range(parameter_count):
        weights[i, i, [0, 1 + i, 1 + parameter_count + i]] = [-2, 1, 1]
    for pair_index, (i, j) in enumerate(pairs):
        start = 1 + 2 * parameter_count + 2 * pair_index
        along_diagonal = np.zeros(len(offsets))
        along_diagonal[[0, start, start + 1]] = [-2, 1, 1]
        weights[i, j] = weights[j, i] = (along_diagonal - weights[i, i] - weights[j, j]) / 2
    return offsets, weights


def _perturb_covariance(
    structure: RandomStructure, entries: Float[np.ndarray, " entries"], steps: Float[np.ndarray, "points entries"]
) -> Float[np.ndarray, "points entries"]:
    """Return the factors of L (I + E) L', where each row of `steps` fills a symmetric E.

    L is the factor with these `entries`, moved off the boundary so that every direction can be perturbed both ways.
    """
    layout = structure.layout
    rows, columns = np.transpose(layout.entries)
    effect_count = len(layout.sizes)
    (fitted_factor,) = structure.build_factors(entries[None])
    boundary_offsets = _BOUNDARY_OFFSET / structure.max_group_information[layout.is_diagonal]
    factor = np.linalg.cholesky(fitted_factor @ fitted_factor.T + np.diag(boundary_offsets))
    perturbations = np.zeros((len(steps), effect_count, effect_count))
    perturbations[:, rows, columns] = perturbations[:, columns, rows] = steps
    return (factor @ np.linalg.cholesky(np.eye(effect_count) + perturbations))[:, rows, columns]


def _compute_deviation_weights(
    information: np.ndarray, differences: np.ndarray
) -> Float[np.ndarray, "parameters points"]:
    """Return weights W with |W v|^2 = g' inv(`information`) g, for the gradient g = `differences` @ v."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(information))
    return (eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_INFORMATION))).T @ differences
