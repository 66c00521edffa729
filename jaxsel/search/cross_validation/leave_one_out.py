"""The closed form of a linear model's leave-one-out residuals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.rows import RowIndices
from jaxsel.solvers.fits import FitBatch

_MIN_ONE_MINUS_LEVERAGE = 1e-10  # below it, the other rows do not determine the row's prediction


class DeletedResiduals(NamedTuple):
    """The residuals of a slice of the `models` at a slice of the requested `rows`, each from a fit without its row."""

    models: slice
    rows: slice
    values: Float[np.ndarray, "models rows"]


def iterate_deleted_residuals(problem: Problem, fits: FitBatch, rows: RowIndices | slice) -> Iterator[DeletedResiduals]:
    """Yield `residual / (1 - leverage)` for `fits` at `rows` of `problem`, in blocks. It is NaN at a leverage of 1."""
    x = problem.scaling.standardize(problem.design.x[rows])
    y = problem.outcome.y[rows] - problem.design.offset[rows] - problem.scaling.response_shift
    weights = problem.outcome.weights[rows]
    for models, block_rows, (fitted, variance, _) in fits.estimates.predict_blocks(x):
        one_minus_leverage = 1 - weights[block_rows] * variance / fits.dispersion[models, None]
        divisor = np.where(one_minus_leverage > _MIN_ONE_MINUS_LEVERAGE, one_minus_leverage, np.nan)
        yield DeletedResiduals(models=models, rows=block_rows, values=(y[block_rows] - fitted) / divisor)
