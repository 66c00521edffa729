"""The kernel of linear mixed models: the profiled loss and its gradient, from cross-products that all models share.

With the coefficients and the residual variance profiled out, the loss is, up to a constant,

    (n log(rss) + log|I + L'Z'WZL| + log|S|) / 2,

where rss is the penalised residual sum of squares and S is the Schur complement on the model's columns. Only REML has
the last term, and its n is the residual degrees of freedom. The model axis is last.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace
from jaxsel.runtime.linalg import compute_inverse_and_logdet
from jaxsel.solvers.random_effects.blocks import Blocks, Entries, RandomEffectsMatrix, append_fixed_columns
from jaxsel.solvers.random_effects.factorization import BlockFactorization
from jaxsel.solvers.random_effects.structure import EffectLayout, Grouping, RandomStructure


class SharedCrossProducts(NamedTuple):
    """The cross-products of Z with itself and with Q, an orthonormal basis of the weighted columns and response."""

    grouping: Grouping  # only its `parents`, so that no array has a row axis
    random_blocks: Blocks  # Z'WZ
    basis_blocks: tuple[Float[Array, "_ coordinates"], ...]  # Z' sqrt(W) Q, for each effect


class Profile(NamedTuple):
    """The profiled loss of some models. The model axis is last in the kernel, and first on the host."""

    loss: Float[Array, " models"]
    gradient: Float[Array, "_ _"]  # by the entries of L
    rss: Float[Array, " models"]
    coef: Float[Array, "_ _"]  # of the model's basis
    schur_inverse: Float[Array, "_ _ _"]  # the covariance of `coef`, over the residual variance
    modes: Float[Array, "_ _"]  # the spherical modes u


def compute_shared_cross_products(
    structure: RandomStructure,
    weights: Float[np.ndarray, "rows 1"],
    weighted_basis: Float[np.ndarray, "rows coordinates"],
) -> SharedCrossProducts:
    """Return the cross-products for the Z of `structure`, the `weights` W and the `weighted_basis` sqrt(W) Q."""
    effects = RandomEffectsMatrix(layout=structure.layout, grouping=structure.grouping)
    return SharedCrossProducts(
        grouping=Grouping(codes=(), values=(), parents=structure.grouping.parents),
        random_blocks=effects.compute_cross_products(weights),
        basis_blocks=tuple(effects.rmatvec(weighted_basis)),
    )


def eliminate_random_effects(
    entries: Entries,
    basis: Float[Array, "size coordinates #models"],
    shared: SharedCrossProducts,
    layout: EffectLayout,
) -> tuple[Blocks, BlockFactorization]:
    """Return the cross-products of Z and the columns `basis`, and their factorisation at the `entries` of L.

    `basis` holds each model's orthonormal columns, as combinations of the columns of Q.
    """
    size, coordinate_count, model_count = basis.shape
    flat_basis = basis.swapaxes(0, 1).reshape(coordinate_count, size * model_count)
    cross_products = append_fixed_columns(
        random_blocks=shared.random_blocks,
        cross_blocks=[(block @ flat_basis).reshape(len(block), size, model_count) for block in shared.basis_blocks],
        fixed_block=get_namespace(basis).eye(size)[:, :, None],
    )
    effects = RandomEffectsMatrix(layout=layout, grouping=shared.grouping)
    return cross_products, BlockFactorization(effects, entries, cross_products)


def compute_profile(
    entries: Float[Array, "entries models"],
    basis: Float[Array, "size coordinates models"],
    n: Float[Array, " models"],
    shared: SharedCrossProducts,
    *,
    layout: EffectLayout,
    reml: bool,
    with_estimates: bool,
) -> Profile:
    """Return the profile at the `entries` of L. The last vector of `basis` is the response's least-squares residual.

    Without `with_estimates`, the coefficients, their covariance and the modes are empty.
    """
    xp = get_namespace(basis)
    cross_products, factorization = eliminate_random_effects(entries, basis, shared, layout)
    gram = factorization.schur_complement
    schur_inverse, schur_logdet = compute_inverse_and_logdet(gram[:-1, :-1])
    coef = (schur_inverse * gram[:-1, -1:]).sum(0)
    rss = gram[-1, -1] - (coef * gram[:-1, -1]).sum(0)

    # With v = (-coef, 1), the derivative of n log(rss) by the Gram matrix is n v v' / rss.
    residual_weights = xp.concatenate([-coef, xp.ones_like(rss)[None]])
    gram_cotangent = residual_weights[:, None] * (residual_weights * (n / rss))
    twice_loss = n * xp.log(rss) + factorization.logdet
    if reml:
        gram_cotangent = gram_cotangent + xp.pad(schur_inverse, [(0, 1), (0, 1), (0, 0)])
        twice_loss = twice_loss + schur_logdet
    cotangent = factorization.compute_sparse_inverse(gram_cotangent)
    gradient = factorization.effects.compute_entry_gradient(entries, cross_products, cotangent)

    if with_estimates:
        fixed_index = len(layout.sizes)
        modes = xp.concatenate([cotangent[effect, fixed_index][:, -1] for effect in range(fixed_index)]) * (-rss / n)
    else:
        coef = modes = coef[:0]
        schur_inverse = schur_inverse[:0]
    return Profile(loss=twice_loss / 2, gradient=gradient, rss=rss, coef=coef, schur_inverse=schur_inverse, modes=modes)
