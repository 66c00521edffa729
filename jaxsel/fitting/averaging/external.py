"""Averages of estimates from models that were fitted outside the package."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.averaging.estimates import Estimate
from jaxsel.fitting.averaging.pooling import PooledEstimate, pool_estimates


def pool_external_estimates(
    estimates: Estimate, weights: Float[np.ndarray, " models"], kind: str, has_se: bool
) -> PooledEstimate:
    """Average `estimates` over their first axis by `weights`. A NaN value means that the model lacks the quantity.

    If `has_se`, models without a finite standard error are excluded if their weight is negligible. Otherwise the
    value still averages all models.
    """
    is_present = ~np.isnan(estimates.value)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights)
    average = pool_estimates(estimates, is_present, log_weights, kind)
    if has_se:
        masked = estimates._replace(value=np.where(np.isfinite(estimates.se), estimates.value, np.nan))
        restricted = pool_estimates(masked, is_present, log_weights, kind)
        is_finite = np.isfinite(restricted.estimate.value)
        average.assign(is_finite, restricted.select(is_finite))
    return average
