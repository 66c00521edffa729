"""The marginal loss of a GLMM, in coordinates that all its candidate models share.

A *point* holds the coefficients, then the working auxiliary parameters, then the working variance parameters. The last
two together are the *bounded* parameters. The coefficients are those of the reference fit's orthonormal columns, scaled
to a standard error near 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import map_kernel, reshape_to_batches, round_up_to_bucket
from jaxsel.solvers.laplace.approximation import MarginalLoss, integrate_by_laplace
from jaxsel.solvers.laplace.costs import KernelCosts
from jaxsel.solvers.laplace.quadrature import integrate_by_quadrature
from jaxsel.solvers.newton.damped_newton import DampedNewtonSolver
from jaxsel.solvers.newton.objective import RowBlock
from jaxsel.solvers.newton.reference import build_kernel_data
from jaxsel.solvers.newton.solver import NewtonSolver
from jaxsel.solvers.random_effects.ordering import build_structure
from jaxsel.solvers.random_effects.structure import RandomTermData
from jaxsel.solvers.stragglers import StragglerDispatcher

_MAX_REFERENCE_COLUMNS = 100  # from this size on, the reference model is the empty one
_MIN_DISPERSION = 1e-12
_MAX_STRAGGLER_FRACTION = 1 / 8  # of the models in one call of the compiled kernel

# The rounding error of the loss.
_LOSS_TOLERANCE = 1e-7
_LOSS_TOLERANCE_PER_ROW = 1e-11
_GLM_ROUNDING_FACTOR = 30


class MarginalLikelihood:
    """The likelihood of `glm_solver` with the random `terms`, integrated by a rule of `quadrature_points` nodes.

    A rule of one node is the Laplace approximation.

    Attributes:
        has_global_reference: Whether `reference` is the GLM fit of the global model, or else of the empty one.
        initial_auxiliary: The working auxiliary parameters of `reference`.
        coefficient_scale: The approximate standard error of a coefficient of `reference`.
        lower: The lower bounds of the bounded parameters.
    """

    def __init__(self, glm_solver: NewtonSolver, terms: Sequence[RandomTermData], quadrature_points: int) -> None:
        self.glm_solver = glm_solver
        self.quadrature_points = quadrature_points
        self.row_count = glm_solver.row_count
        self.likelihood = replace(glm_solver.likelihood, model=glm_solver.likelihood.model.with_explicit_dispersion())
        self.has_global_reference = len(glm_solver.global_columns) < min(self.row_count / 2, _MAX_REFERENCE_COLUMNS)
        self.reference = glm_solver.global_reference if self.has_global_reference else glm_solver.empty_reference

        self.initial_auxiliary = self.reference.auxiliary
        information = self.reference.information
        if glm_solver.likelihood.properties.profiles_dispersion:
            dispersion = self._estimate_reference_dispersion()
            self.initial_auxiliary = np.log(dispersion)
            information = information / dispersion
        self.coefficient_scale = float(np.sqrt(self.reference.information.sum() / information.sum()))
        self.structure = build_structure(terms, information)
        self.lower = np.r_[self.likelihood.lower_bounds, self.structure.layout.lower]
        self.costs = KernelCosts(
            likelihood=self.likelihood,
            layout=self.structure.layout,
            row_count=self.row_count,
            quadrature_points=quadrature_points,
        )

        # The kernels take all rows in one block. Padding repeats the last row with a weight of 0.
        padded_count = round_up_to_bucket(self.row_count)
        scaled_q = self.reference.q * self.coefficient_scale
        data = build_kernel_data(scaled_q, glm_solver.rows, self.likelihood, padded_count)
        self.data = data._replace(blocks=RowBlock._make(field[0] for field in data.blocks))
        grouping = self.structure.grouping
        self.grouping = grouping._replace(
            codes=tuple(reshape_to_batches(codes, 1, padded_count)[0] for codes in grouping.codes),
            values=tuple(reshape_to_batches(values, 1, padded_count)[0] for values in grouping.values),
        )

    @cached_property
    def loss_tolerance(self) -> float:
        """The rounding error of the marginal loss."""
        glm_rounding = self.glm_solver.likelihood.model.estimate_loss_rounding(self.glm_solver.rows.outcome)
        scaled_rounding = _GLM_ROUNDING_FACTOR * glm_rounding / self.coefficient_scale**2
        return _LOSS_TOLERANCE + _LOSS_TOLERANCE_PER_ROW * self.row_count + scaled_rounding

    def create_damped_glm_solver(self) -> DampedNewtonSolver:
        """Return the damped Newton solver of the models without random effects, in the coordinates of `reference`."""
        return DampedNewtonSolver(self.glm_solver.rows, self.glm_solver.likelihood, self.reference)

    def evaluate(
        self,
        point: Float[np.ndarray, "models parameters"],
        initial_modes: Float[np.ndarray, "models modes"],
        dispatcher: StragglerDispatcher,
        is_stepping: bool = False,
    ) -> MarginalLoss:
        """Return the loss, gradient and modes at each row of `point`, searching from `initial_modes`.

        With `is_stepping`, batches are small, and a call of the compiled kernel takes one vectorised step.
        """
        entry_count = self.structure.entry_count
        entries, entry_derivatives = self.structure.compute_factor_entries(point[:, -entry_count:])
        kernel: Any = integrate_by_laplace
        static_arguments: dict[str, Any] = {"likelihood": self.likelihood, "layout": self.structure.layout}
        if self.quadrature_points > 1:
            kernel = integrate_by_quadrature
            static_arguments["point_count"] = self.quadrature_points
        lane_count = self.costs.lane_count
        step_count = 1 if is_stepping else self.costs.step_count
        compiled = dispatcher.should_use_kernel(len(point), _MAX_STRAGGLER_FRACTION * lane_count * step_count)
        loss, gradient, modes = map_kernel(
            kernel,
            (np.hstack([point[:, :-entry_count], entries]), initial_modes),
            (self.data, self.grouping),
            lane_count if compiled else self.costs.numpy_lane_count,
            step_count,
            compiled=compiled,
            **static_arguments,
        )
        gradient = np.hstack([gradient[:, :-entry_count], gradient[:, -entry_count:] * entry_derivatives])
        return MarginalLoss(loss=loss, gradient=gradient, modes=modes)

    def _estimate_reference_dispersion(self) -> Float[np.ndarray, " 1"]:
        """Return the mean deviance of the reference fit, or 1 if that is undefined."""
        basis = self.reference.minimum[None, None]
        evaluation = self.create_damped_glm_solver().evaluate(self.reference, basis, np.ones((1, 1)), True)
        return np.nan_to_num(evaluation.deviance, nan=self.row_count) / self.row_count + _MIN_DISPERSION
