"""Fit and reduce a block of GLMs or GLMMs in one kernel on an accelerator.

On an accelerator, copying every fit to the host would take longer than the fits. On a CPU the fits dominate, so
this is not used there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.backend import Array, round_up_to_bucket, run_kernel
from jaxsel.runtime.devices import scale_batch_size
from jaxsel.solvers.fits import Status

DEVICE_DEPTHS = (11, 15)  # the block depths that a plan should use


class DeviceScoring(NamedTuple):
    """Defines a model's score, `loss_multiplier * loss + rank_penalty[rank] + prior_penalty[number of free terms]`."""

    loss_multiplier: float
    rank_penalty: np.ndarray
    prior_penalty: np.ndarray  # has one more entry than the block has free terms
    dispersion: float  # the multiplier of each model's covariance
    keep: int


class DeviceSummary(NamedTuple):
    """The best converged models of one block, and the average of all that converged."""

    status: Int[Array, " subsets"]  # FAILED where the kernel did not converge
    subset_index: Int[Array, " kept"]  # in order of score
    score: Float[Array, " kept"]
    loss: Float[Array, " kept"]
    total_weight: Float[Array, ""]  # relative to the weight of the best model
    importance: Float[Array, " depth"]
    coef: Float[Array, " columns"]
    cov: Float[Array, "columns columns"]


class DeviceKernel(NamedTuple):
    """A solver's kernel for a batch of models, with its arguments.

    `fit(columns, *shared, **static)` returns a record with the fields `loss`, `converged`, `point` and `inverse`.
    `point` holds the coefficients, followed by any variance parameters that can be zero.
    """

    fit: Callable[..., Any]
    shared: tuple
    static: dict[str, Any]
    size: float  # the factor by which the kernel's coefficients exceed the standardised ones
    saturated: float  # the log-likelihood at a loss of 0
    other_df: int  # the number of parameters of a model besides its coefficients
    lanes: int  # the maximum number of models in one call, on the reference accelerator

    def get_max_depth(self) -> int:
        """Return the depth of the largest block that fits in the current device's memory."""
        return max(scale_batch_size(self.lanes).bit_length() - 1, 1)

    def reduce_block(
        self, is_base: Bool[np.ndarray, " columns"], term_bits: Int[np.ndarray, " columns"], scoring: DeviceScoring
    ) -> DeviceSummary:
        """Run `reduce_on_device` on one block, and return its result on the host."""
        model_count = 1 << (len(scoring.prior_penalty) - 1)
        block_arrays = (is_base, term_bits, scoring.rank_penalty, scoring.prior_penalty)
        outputs = run_kernel(
            reduce_on_device,
            tuple(array[None] for array in block_arrays),
            (np.array(scoring.loss_multiplier), np.array(scoring.dispersion), *self.shared),
            compiled=True,
            fit=self.fit,
            keep=min(round_up_to_bucket(scoring.keep, 1), model_count),
            **self.static,
        )
        return DeviceSummary._make(np.asarray(output)[0] for output in outputs)


def reduce_on_device(
    is_base: Bool[Array, " columns"],
    term_bits: Int[Array, " columns"],
    rank_penalty: Float[Array, " ranks"],
    prior_penalty: Float[Array, " sizes"],
    loss_multiplier: Float[Array, ""],
    dispersion: Float[Array, ""],
    *shared: Any,
    fit: Callable[..., Any],
    keep: int,
    **static: Any,
) -> DeviceSummary:
    """Fit the models of one block with `fit`, and return the best `keep` and the average of all.

    Subset s has column j if `is_base[j]` or `s & term_bits[j]`. With weights w proportional to exp(-score / 2),
    mean = sum(w coef) and cov = sum(w ((coef - mean)(coef - mean)' + dispersion * inverse Hessian)).
    """
    import jax.numpy as jnp

    depth = len(prior_penalty) - 1
    column_count = len(term_bits)
    subsets = jnp.arange(1 << depth)
    has_column = is_base[:, None] | ((subsets & term_bits[:, None]) > 0)
    has_term = (subsets >> np.arange(depth)[:, None]) & 1
    fits = fit(jnp.where(has_column, np.arange(column_count)[:, None], -1), *shared, **static)

    score = loss_multiplier * fits.loss + rank_penalty[has_column.sum(0)] + prior_penalty[has_term.sum(0)]
    is_ranked = fits.converged & jnp.isfinite(score)
    score = jnp.where(is_ranked, score, np.inf)
    best_subsets = jnp.argsort(score)[:keep]

    relative_weight = jnp.where(is_ranked, jnp.exp((score[best_subsets[0]] - score) / 2), 0)
    total_weight = relative_weight.sum()
    weight = relative_weight / total_weight
    coef = jnp.where(is_ranked, fits.point[:column_count], 0)
    mean = coef @ weight
    deviation = coef - mean[:, None]
    between_cov = (deviation * weight) @ deviation.T
    within_cov = dispersion * (jnp.where(is_ranked, fits.inverse, 0) * weight).sum(2)

    is_singular = (fits.point[column_count:] == 0).any(0)
    status = jnp.select([~is_ranked, is_singular], [Status.FAILED.value, Status.SINGULAR.value])
    return DeviceSummary(
        status=status.astype(np.int8),
        subset_index=best_subsets,
        score=score[best_subsets],
        loss=fits.loss[best_subsets],
        total_weight=total_weight,
        importance=has_term @ weight,
        coef=mean,
        cov=between_cov + within_cov,
    )
