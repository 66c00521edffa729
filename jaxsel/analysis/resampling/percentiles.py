"""Summarise the values of replicates, which may be infinite or undetermined."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_MIN_DETERMINED_SHARE = 0.5  # of the replicates; a quantity that fewer determine has a summary of NaN


class ReplicateSummary(NamedTuple):
    """Each quantity's mean, standard deviation and percentile interval over the replicates."""

    estimate: Float[np.ndarray, " quantities"]
    se: Float[np.ndarray, " quantities"]
    lower: Float[np.ndarray, " quantities"]
    upper: Float[np.ndarray, " quantities"]


@np.errstate(invalid="ignore")
def compute_replicate_mean(values: Float[np.ndarray, "replicates quantities"]) -> Float[np.ndarray, " quantities"]:
    """Return the mean of each column of `values`, without its NaNs and with its infinities."""
    determined_count = (~np.isnan(values)).sum(0)
    is_determined = determined_count >= _MIN_DETERMINED_SHARE * len(values)
    return np.nansum(values, 0) / np.where(is_determined, determined_count, np.nan)


@np.errstate(invalid="ignore")
def summarize_replicates(values: Float[np.ndarray, "replicates quantities"], level: float) -> ReplicateSummary:
    """Summarise each column of `values`, without its NaNs and with its infinities, with an interval at `level`."""
    mean = compute_replicate_mean(values)
    determined_count = (~np.isnan(values)).sum(0)
    is_determined = determined_count >= _MIN_DETERMINED_SHARE * len(values)
    se = np.sqrt(np.nansum((values - mean) ** 2, 0) / np.maximum(determined_count - 1, 1))
    se[np.isinf(values).any(0)] = np.inf
    sorted_values = np.sort(values, 0)  # with NaN last
    lower = _compute_quantile(sorted_values, determined_count, (1 - level) / 2)
    upper = _compute_quantile(sorted_values, determined_count, (1 + level) / 2)
    return ReplicateSummary(
        estimate=mean,
        se=np.where(is_determined, se, np.nan),
        lower=np.where(is_determined, lower, np.nan),
        upper=np.where(is_determined, upper, np.nan),
    )


def _compute_quantile(
    sorted_values: Float[np.ndarray, "replicates quantities"],
    determined_count: Int[np.ndarray, " quantities"],
    probability: float,
) -> Float[np.ndarray, " quantities"]:
    """Return the linearly interpolated quantile at `probability` of the first `determined_count` `sorted_values`.

    Beside an infinite value it is infinite. Between both infinities it is that of the tail in which `probability` is.
    """
    position = probability * np.maximum(determined_count - 1, 0)
    quantities = np.arange(len(position))
    below = sorted_values[np.floor(position).astype(int), quantities]
    above = sorted_values[np.ceil(position).astype(int), quantities]
    interpolated = below + (above - below) * (position % 1)
    outer, inner = (above, below) if probability > 0.5 else (below, above)
    return np.where(np.isinf(outer), outer, np.where(np.isinf(inner), inner, interpolated))
