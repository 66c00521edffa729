"""Weighted averages of quantities over the models that can estimate them."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.fitting.averaging.estimates import MAX_EXCLUDED_WEIGHT, Estimate
from jaxsel.fitting.averaging.moments import divide_by_weight


class PooledEstimate(NamedTuple):
    """An average, and the share of its weight in the models that were excluded because they cannot estimate it."""

    estimate: Estimate
    excluded_weight: np.ndarray

    def select(self, index: np.ndarray | int) -> "PooledEstimate":
        """Return the entries at `index`."""
        estimate = Estimate(value=self.estimate.value[index], se=self.estimate.se[index])
        return PooledEstimate(estimate=estimate, excluded_weight=self.excluded_weight[index])

    def assign(self, index: np.ndarray, other: "PooledEstimate") -> None:
        """Overwrite the entries at `index` with `other`."""
        self.estimate.value[index] = other.estimate.value
        self.estimate.se[index] = other.estimate.se
        self.excluded_weight[index] = other.excluded_weight


@dataclass(frozen=True)
class RunningMoments:
    """The moments of some quantities over a batch of models. Batches merge by `+`.

    Attributes:
        weight: For each quantity, the weight of the models that can estimate it.
        excluded_weight: The weight of the other models.
        mean: The weighted mean of the estimates.
        variance: The variance within the models plus the variance between them.
    """

    weight: Float[np.ndarray, "*batch quantities"]
    excluded_weight: Float[np.ndarray, "*batch quantities"]
    mean: Float[np.ndarray, "*batch quantities"]
    variance: Float[np.ndarray, "*batch quantities"]

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> "RunningMoments":
        """Return the moments of no model, for an array of quantities with `shape`."""
        return cls(
            weight=np.zeros(shape), excluded_weight=np.zeros(shape), mean=np.zeros(shape), variance=np.zeros(shape)
        )

    @classmethod
    @np.errstate(all="ignore")
    def from_models(
        cls, weight: np.ndarray, value: np.ndarray, variance: np.ndarray, is_estimable: np.ndarray
    ) -> "RunningMoments":
        """Return the moments of models with `weight`, whose estimates have `value` and `variance`.

        The arrays broadcast to (..., models, quantities). Entries that are not `is_estimable` may hold any value.
        """
        model_axis = -2
        is_included = is_estimable & (weight > 0)
        included_weight = np.where(is_included, weight, 0)
        total_weight = included_weight.sum(model_axis)
        share = divide_by_weight(included_weight, total_weight[..., None, :])
        mean = (share * value).sum(model_axis, where=is_included)
        weighted_squared_errors = share * (variance + (value - mean[..., None, :]) ** 2)
        return cls(
            weight=total_weight,
            excluded_weight=np.where(is_included, 0, weight).sum(model_axis),
            mean=mean,
            variance=weighted_squared_errors.sum(model_axis, where=is_included),
        )

    @np.errstate(all="ignore")
    def __add__(self, other: "RunningMoments") -> "RunningMoments":
        weight = self.weight + other.weight
        divisor = np.where(weight > 0, weight, 1)
        share = self.weight / divisor
        other_share = other.weight / divisor
        between_variance = share * other_share * (self.mean - other.mean) ** 2
        return RunningMoments(
            weight=weight,
            excluded_weight=self.excluded_weight + other.excluded_weight,
            mean=share * self.mean + other_share * other.mean,
            variance=share * self.variance + other_share * other.variance + between_variance,
        )

    def accumulate(self, quantities: slice, other: "RunningMoments") -> None:
        """Merge `other` into the `quantities` of the last axis, in place."""
        views = {field.name: getattr(self, field.name)[..., quantities] for field in fields(self)}
        merged = RunningMoments(**views) + other
        for name, view in views.items():
            view[...] = getattr(merged, name)

    @np.errstate(all="ignore")
    def compute_average(self) -> PooledEstimate:
        """Return the averages. One is NaN if the excluded models hold `MAX_EXCLUDED_WEIGHT` of its weight or more."""
        excluded_share = self.excluded_weight / (self.weight + self.excluded_weight)
        is_estimable = excluded_share < MAX_EXCLUDED_WEIGHT
        estimate = Estimate(
            value=np.where(is_estimable, self.mean, np.nan),
            se=np.where(is_estimable, np.sqrt(self.variance.clip(0)), np.nan),
        )
        return PooledEstimate(estimate=estimate, excluded_weight=np.where(is_estimable, excluded_share, 0))


@np.errstate(invalid="ignore")
def pool_estimates(
    model_estimates: Estimate, is_present: np.ndarray, log_weight: np.ndarray, kind: str = "full"
) -> PooledEstimate:
    """Return the average of `model_estimates` over their first axis, on which the models have `log_weight`.

    Where a quantity is not `is_present`, the model counts as an estimate of 0 if `kind` is "full", and is otherwise
    omitted. A model cannot estimate a present quantity whose value is not finite.
    """
    log_weights = np.where(is_present | (kind == "full"), log_weight[:, None], -np.inf)
    weight = np.nan_to_num(np.exp(log_weights - log_weights.max(0)))
    value = np.where(is_present, model_estimates.value, 0)
    variance = np.where(is_present, model_estimates.se**2, 0)
    return RunningMoments.from_models(weight, value, variance, is_estimable=np.isfinite(value)).compute_average()


def record_excluded_weight(table: pd.DataFrame, excluded_weight: np.ndarray) -> pd.DataFrame:
    """Return `table` with the largest `excluded_weight` in its `attrs`, if any model was excluded."""
    if excluded_weight.any():
        table.attrs["excluded_weight"] = float(excluded_weight.max())
    return table
