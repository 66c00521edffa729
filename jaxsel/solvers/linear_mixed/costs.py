"""The cost model of the linear mixed kernel, which sets its batch size and informs the planner."""

from __future__ import annotations

import numpy as np

from jaxsel.runtime.backend import round_up_to_bucket
from jaxsel.solvers.random_effects.structure import EffectLayout

_MAX_CACHED_CELLS = 2**16  # of all the models in one vectorised step
_MAX_LANE_COUNT = 32

# In seconds on one core, for the compiled kernel.
_SECONDS_PER_FIT = 2e-5
_SECONDS_PER_EVALUATION = 5e-6
_SECONDS_PER_CELL = 8e-9
_SECONDS_PER_CELL_AND_DENSE_COLUMN = 1e-10

_NUMPY_SLOWDOWN = 4
_BASE_EVALUATION_COUNT = 3
_EVALUATIONS_PER_VARIANCE_PARAMETER = 2


def _measure_blocks(layout: EffectLayout, size: float) -> tuple[float, float]:
    """Return the number of cells in the borders and the dense part for `size` columns, and the dense part's width."""
    dense_width = layout.crossed_size + size + 1
    return (layout.nested_size + dense_width) * dense_width, dense_width


def count_lanes(layout: EffectLayout, size: int) -> int:
    """Return the number of models with `size` columns and this `layout` that one vectorised step evaluates."""
    cell_count, _ = _measure_blocks(layout, size)
    return int(np.clip(round_up_to_bucket(int(_MAX_CACHED_CELLS // cell_count), 1), 1, _MAX_LANE_COUNT))


def estimate_fit_seconds(layout: EffectLayout, size: float, compiled: bool) -> float:
    """Return the approximate time to fit one model with `size` columns and this `layout`."""
    cell_count, dense_width = _measure_blocks(layout, size)
    seconds_per_cell = _SECONDS_PER_CELL + _SECONDS_PER_CELL_AND_DENSE_COLUMN * dense_width
    evaluation_seconds = _SECONDS_PER_EVALUATION + cell_count * seconds_per_cell
    evaluation_count = _BASE_EVALUATION_COUNT + _EVALUATIONS_PER_VARIANCE_PARAMETER * len(layout.entries)
    return _SECONDS_PER_FIT + evaluation_count * evaluation_seconds * (1 if compiled else _NUMPY_SLOWDOWN)
