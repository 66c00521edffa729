"""The leverage of each row in a mixed model, at fixed variance parameters."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxsel.solvers.random_effects.blocks import RandomEffectsMatrix, append_fixed_columns
from jaxsel.solvers.random_effects.factorization import BlockFactorization
from jaxsel.solvers.random_effects.structure import RandomStructure

_MIN_RELATIVE_EIGENVALUE = 1e-13  # of the coefficients' information; smaller directions count as aliased


def compute_mixed_leverage(
    structure: RandomStructure,
    entries: Float[np.ndarray, "entries 1"],
    x: Float[np.ndarray, "rows size"],
    information: Float[np.ndarray, " rows"],
) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, "rows size"]]:
    """Return the variance of each row's predictor with its random effects, and `x` adjusted for those effects.

    `entries` are those of the covariance factor, and `information` is each row's weight. The adjusted `x` is its
    residual from a penalised regression on the random effects.
    """
    effects = RandomEffectsMatrix(layout=structure.layout, grouping=structure.grouping)
    weighted_x = x * information[:, None]
    cross_products = append_fixed_columns(
        random_blocks=effects.compute_cross_products(information[:, None]),
        cross_blocks=[part[:, :, None] for part in effects.rmatvec(weighted_x)],
        fixed_block=(x.T @ weighted_x)[:, :, None],
    )
    factorization = BlockFactorization(effects, entries, cross_products)
    fixed_information = factorization.schur_complement[:, :, 0]
    fixed_covariance = np.linalg.pinv(fixed_information, _MIN_RELATIVE_EIGENVALUE, hermitian=True)
    spherical_covariance = factorization.compute_sparse_inverse(fixed_covariance[:, :, None])
    covariance = effects.apply_factor_to_both_sides(entries, spherical_covariance)

    # The covariances of the coefficients with each row's random part, and with its whole predictor.
    fixed_index = len(structure.layout.sizes)
    random_covariance = effects.matvec([covariance[effect, fixed_index][:, :, 0] for effect in range(fixed_index)])
    predictor_covariance = x @ fixed_covariance + random_covariance
    random_variance = effects.compute_quadratic_forms(covariance)[:, 0]
    variance = ((predictor_covariance + random_covariance) * x).sum(1) + random_variance
    return variance, predictor_covariance @ fixed_information
