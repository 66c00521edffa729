"""A Newton solver for a fold or a replicate, which starts from the fit to the original data."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxsel.solvers.newton.reference import ReferenceFit, build_reference, clip_predictors
from jaxsel.solvers.newton.solver import NewtonSolver


class WarmStartedSolver(NewtonSolver):
    """A copy of `solver` whose global reference comes from `original`, because fitting one costs hundreds of fits.

    `compute_predictors` returns the original global model's predictors at the replicate's rows of positive weight.
    `max_model_count` is the largest number of models that one call will fit.
    """

    def __init__(
        self,
        solver: NewtonSolver,
        original: NewtonSolver,
        compute_predictors: Callable[[], np.ndarray],
        max_model_count: int,
    ) -> None:
        vars(self).update(vars(solver))
        self._original = original
        self._compute_predictors = compute_predictors
        self._max_model_count = max_model_count

    @cached_property
    def global_reference(self) -> ReferenceFit:
        predictors = clip_predictors(list(self._compute_predictors()), self.likelihood)
        return build_reference(self.rows, self.likelihood, predictors, self._original.global_reference.auxiliary)

    @property
    def _bfgs_steps(self) -> int:
        """No more batches than the smallest power of two that holds all models."""
        batch_count = -(-self._max_model_count // self._bfgs_lanes)
        return min(super()._bfgs_steps, 1 << (batch_count - 1).bit_length())


def create_warm_started_solver(
    solver: Any, original: Any, compute_predictors: Callable[[], np.ndarray], max_model_count: int
) -> Any:
    """Return a `WarmStartedSolver`, or `solver` if it is of another type or its global model has too few rows."""
    if type(solver) is not NewtonSolver or len(solver.global_columns) >= solver.row_count:
        return solver
    return WarmStartedSolver(solver, original, compute_predictors, max_model_count)
