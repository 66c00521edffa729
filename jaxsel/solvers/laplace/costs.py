"""The cost model of the GLMM kernels, which sets their batch sizes and informs the planner."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxsel.runtime.backend import round_up_to_bucket
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.random_effects.structure import EffectLayout

# In array entries, for all the models of one vectorised step.
_MAX_CACHED_ENTRIES = 2**15
_MAX_DEVICE_ENTRIES = 2**25
_DEVICE_ENTRIES_PER_CELL = 4

_MIN_LANE_COUNT = 4
_MAX_LANE_COUNT = 32
_MAX_VECTORIZED_MODEL_ENTRIES = 1e6  # a larger model is evaluated alone
_KERNEL_STEP_COUNT = 4  # vectorised steps in one call of the compiled kernel, for small models

# In seconds on one core, for the compiled kernel.
_SECONDS_PER_EVALUATION = 2e-6
_SECONDS_PER_ROW = 1.5e-8  # of a Poisson model with one variance
_SECONDS_PER_CELL = 2e-8
_SECONDS_PER_CELL_AND_DENSE_COLUMN = 4e-10

_NUMPY_SLOWDOWN = 5
_OBSERVED_INFORMATION_COST_FACTOR = 0.5  # on `Likelihood.relative_cost`, which describes the GLM kernels
_BASE_EVALUATION_COUNT = 8  # in one fit, besides one for each parameter


@dataclass(frozen=True)
class KernelCosts:
    """The sizes that determine the work of evaluating one model."""

    likelihood: Likelihood
    layout: EffectLayout
    row_count: int
    quadrature_points: int

    @property
    def cell_count(self) -> int:
        """The number of entries in the blocks that involve crossed effects."""
        return (self.layout.nested_size + self.layout.crossed_size) * self.layout.crossed_size

    @property
    def row_node_count(self) -> int:
        """The number of row losses in one evaluation of the quadrature rule."""
        return self.row_count * self.quadrature_points

    @cached_property
    def lane_count(self) -> int:
        """The number of models in one vectorised step of the compiled kernel."""
        is_large = max(self.cell_count, self.row_node_count - self.row_count) > _MAX_VECTORIZED_MODEL_ENTRIES
        cached_count = round_up_to_bucket(_MAX_CACHED_ENTRIES // (self.row_node_count + self.cell_count // 2), 1)
        return int(np.clip(cached_count, 1 if is_large else _MIN_LANE_COUNT, _MAX_LANE_COUNT))

    @property
    def step_count(self) -> int:
        """The number of vectorised steps in one call of the compiled kernel."""
        return _KERNEL_STEP_COUNT if self.lane_count == _MAX_LANE_COUNT else 1

    @cached_property
    def numpy_lane_count(self) -> int:
        """The number of models in one vectorised step on NumPy."""
        return max(_MAX_CACHED_ENTRIES // (self.row_node_count + self.cell_count), 1)

    @property
    def device_lane_count(self) -> int:
        """The largest number of models that an accelerator fits at once."""
        entries_per_model = self.row_count + _DEVICE_ENTRIES_PER_CELL * self.cell_count
        return round_up_to_bucket(_MAX_DEVICE_ENTRIES // entries_per_model, 1)

    def estimate_fit_seconds(self, size: float, compiled: bool) -> float:
        """Return the approximate time to fit one model with `size` columns from the shared start."""
        entry_count = len(self.layout.entries)
        likelihood_cost = self.likelihood.relative_cost
        if self.likelihood.properties.uses_observed_information:
            likelihood_cost *= _OBSERVED_INFORMATION_COST_FACTOR
        row_cost = (1 + self.quadrature_points) / 2 * (entry_count + likelihood_cost - 1)
        seconds_per_cell = _SECONDS_PER_CELL + _SECONDS_PER_CELL_AND_DENSE_COLUMN * self.layout.crossed_size
        evaluation_seconds = (
            _SECONDS_PER_EVALUATION + _SECONDS_PER_ROW * self.row_count * row_cost + self.cell_count * seconds_per_cell
        )
        evaluation_count = _BASE_EVALUATION_COUNT + size + self.likelihood.auxiliary_count + entry_count
        return evaluation_count * evaluation_seconds * (1 if compiled else _NUMPY_SLOWDOWN)
