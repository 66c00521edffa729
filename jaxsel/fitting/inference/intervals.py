"""Critical values, and tables of estimates with their intervals and tests."""

from __future__ import annotations

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import JaxselError, check_number
from jaxsel.fitting.averaging.estimates import Estimate

# These are built once, because creating an index is a large part of the cost of a small table.
_INTERVAL_COLUMNS = pd.Index(["estimate", "se", "lower", "upper"])
_TEST_COLUMNS = pd.Index([*_INTERVAL_COLUMNS, "statistic", "p_value"])


def _check_level(level: Any) -> None:
    """Raise unless `level` is a number strictly between 0 and 1."""
    check_number("level", level, 0, 1)
    if level in (0, 1):
        raise JaxselError(f"`level` must lie between 0 and 1, such as 0.95, not {level}.")


def compute_critical_value(level: float, df: int | float = np.inf) -> float:
    """Return the half-width, in standard errors, of a two-sided t interval with confidence `level` and `df`."""
    _check_level(level)
    probability = (1 + level) / 2
    if df == np.inf:
        return NormalDist().inv_cdf(probability)
    from scipy.special import stdtrit

    return float(stdtrit(df, probability))


def compute_critical_values(level: float, df: int | float | np.ndarray) -> float | np.ndarray:
    """Return the critical value at `level` for a scalar `df`, or for each entry of an array."""
    if not isinstance(df, np.ndarray):
        return compute_critical_value(level, df)
    from scipy.special import stdtrit

    _check_level(level)
    return stdtrit(df, (1 + level) / 2)


def _compute_two_sided_p_values(statistic: np.ndarray, df: int | float | np.ndarray) -> np.ndarray:
    """Return P(|T| > |statistic|) for a t distribution with `df`."""
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(statistic))


def build_interval_table(
    estimate: Estimate, critical_value: float | np.ndarray, index: Any, df: int | float | np.ndarray | None = None
) -> pd.DataFrame:
    """Return a table of `estimate` with the row labels `index`, and intervals of ± `critical_value` standard errors.

    With `df`, the table also has the t test of each estimate against 0.
    """
    half_width = critical_value * estimate.se
    columns = [estimate.value, estimate.se, estimate.value - half_width, estimate.value + half_width]
    labels = _INTERVAL_COLUMNS
    if df is not None:
        with np.errstate(all="ignore"):
            statistic = estimate.value / estimate.se
            columns += [statistic, _compute_two_sided_p_values(statistic, df)]
        labels = _TEST_COLUMNS
    return pd.DataFrame(np.array(columns, float).T, index=index, columns=labels.view(), copy=False)
