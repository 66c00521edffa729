"""Fit generalised linear mixed models, by quasi-Newton steps on the Laplace approximation or on quadrature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from jaxsel.runtime.linalg import make_positive_definite
from jaxsel.solvers.basis import orthonormalize_padded
from jaxsel.solvers.device_reduction import DeviceKernel
from jaxsel.solvers.fits import ColumnIndices, FitBatch, Status, pad_slots, split_into_batches
from jaxsel.solvers.laplace import device_kernel
from jaxsel.solvers.laplace.batch import BatchOptimizer, ModelSubspaces, SharedStart
from jaxsel.solvers.laplace.estimates import build_fits
from jaxsel.solvers.laplace.marginal import MarginalLikelihood
from jaxsel.solvers.nesting import Points, SubmodelLattice, embed_points, project_points
from jaxsel.solvers.newton.multimodality import has_uncertain_secondary_predictor, list_probe_models
from jaxsel.solvers.newton.solver import NewtonSolver
from jaxsel.solvers.random_effects.structure import RandomTermData

_BATCH_STEP_COUNT = 16  # vectorised steps in one batch of models
_RESTART_COST = 10  # of a fit from several cold starts, relative to one from the shared start
_RELATIVE_SUBMODEL_COST = 8  # of a submodel in the lattice, relative to a GLM's
_ANCHOR_FACTOR = 1.5  # the distance along a separated direction, relative to the GLM fit's
_MIN_SHARED_CURVATURE = 1e-4  # the floor on the eigenvalues of the shared start's Hessian


class LaplaceSolver:
    """Fits GLMMs that share their random `terms`, by a rule of `quadrature_points` nodes.

    `glm_solver` is the solver of the same models without their random effects.
    """

    step_batch_size = 0
    lattice: SubmodelLattice | None = None  # set by the problem where the likelihood is not convex

    def __init__(self, glm_solver: NewtonSolver, terms: Sequence[RandomTermData], quadrature_points: int = 1) -> None:
        self.glm_solver = glm_solver
        self.quadrature_points = quadrature_points
        self.scaling = glm_solver.scaling
        self.row_count = glm_solver.row_count
        self.marginal = MarginalLikelihood(glm_solver, terms, quadrature_points)
        self.likelihood = self.marginal.likelihood
        self.structure = self.marginal.structure

    def estimate_seconds(self, size: float, compiled: bool) -> float:
        """Return the approximate time to fit one model with `size` columns."""
        return self.marginal.costs.estimate_fit_seconds(size, compiled) * (_RESTART_COST if self.uses_lattice else 1)

    def get_batch_size(self, compiled: bool) -> int:
        """Return the smallest number of models that amortises a call to `fit`."""
        return self.restart_batch_size if compiled else self.marginal.costs.lane_count

    @property
    def restart_batch_size(self) -> int:
        """The largest number of models that are minimised together."""
        return _BATCH_STEP_COUNT * self.marginal.costs.lane_count

    @property
    def max_submodels(self) -> int:
        """The largest number of submodels that the lattice fits for one model."""
        return self.glm_solver.max_submodels // _RELATIVE_SUBMODEL_COST

    @property
    def uses_lattice(self) -> bool:
        """Whether each model is compared with its submodels, to escape local maxima."""
        return self.lattice is not None and self.may_have_several_maxima

    @property
    def has_reference_fit(self) -> bool:
        """Whether the model from which the others start, usually the global model, has a maximum."""
        return self._shared_start.has_converged

    @property
    def supports_device_kernel(self) -> bool:
        """Whether the device kernel supports this likelihood."""
        return (
            self.glm_solver.supports_device_kernel
            and self.marginal.has_global_reference
            and self.quadrature_points == 1
        )

    @cached_property
    def may_have_several_maxima(self) -> bool:
        """Whether the reference model or a few probe models suggest that the likelihood has local maxima."""
        glm_solver = self.glm_solver
        if not self.likelihood.has_secondary_predictors:
            return glm_solver.may_have_several_maxima or self._shared_start.has_several_minima
        if not self.marginal.has_global_reference:
            return True
        if self._shared_start.has_several_minima or not self.has_reference_fit:
            return True
        columns = list_probe_models(glm_solver.global_columns, glm_solver.empty_columns, glm_solver.rows)
        batch = self._minimize(columns, compiled=False, try_all_starts=False)
        return has_uncertain_secondary_predictor(build_fits(batch, np.arange(len(columns)), columns), glm_solver.rows)

    def fit(self, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        """Fit the models with these `columns`, one batch at a time."""
        if self.lattice and self.uses_lattice:
            yield from self.lattice.fit(self, columns, compiled)
            return
        for indices in split_into_batches(np.arange(len(columns)), self.restart_batch_size):
            batch_columns = pad_slots(columns[indices], 0)
            # A compiled job is a large one. It tries other starts only if they helped the reference model.
            try_all_starts = not compiled or self._shared_start.has_several_minima
            yield build_fits(self._minimize(batch_columns, compiled, try_all_starts), indices, batch_columns)

    def fit_from(self, columns: ColumnIndices, starts: Points | None, compiled: bool) -> tuple[FitBatch, Points]:
        """Fit each model from its row of `starts`, which ends with the modes, or else from its cold starts."""
        batch = self._create_batch(columns, compiled)
        span = batch.subspaces.span
        if starts is None:
            batch.minimize_from_cold_starts()
        else:
            start, modes = np.split(project_points(span, starts), [batch.size + len(self.marginal.lower)], axis=1)
            batch.minimize_from(start, modes)
        point = batch.minimum.point
        final_points = np.hstack([batch.subspaces.compute_coefficients(point), point[:, batch.size :], batch.modes])
        return build_fits(batch, np.arange(len(columns)), columns), embed_points(span, final_points)

    def create_device_kernel(self) -> DeviceKernel | None:
        """Return the kernel with which an accelerator fits all subsets, unless a model may need several starts."""
        marginal = self.marginal
        start = self._shared_start
        if self._may_be_separated or start.has_several_minima:
            return None
        quadratic = device_kernel.build_quadratic_approximation(marginal.reference.triangle, start, self.row_count)
        return DeviceKernel(
            fit=device_kernel.fit_bfgs,
            shared=(marginal.data, marginal.grouping, quadratic, start.modes, self.structure.max_group_information),
            static={"likelihood": self.likelihood, "layout": self.structure.layout},
            size=marginal.reference.scale / marginal.coefficient_scale,
            saturated=self.glm_solver.saturated_loglik,
            other_df=len(marginal.lower),
            lanes=marginal.costs.device_lane_count,
        )

    def _minimize(self, columns: ColumnIndices, compiled: bool, try_all_starts: bool) -> BatchOptimizer:
        """Return the minimised batch of `columns`. Without `try_all_starts`, only failed models are restarted."""
        batch = self._create_batch(columns, compiled)
        batch.minimize_from_shared_start(self._shared_start)
        batch.restart_failed_models()
        if try_all_starts:
            batch.restart_boundary_models()
        batch.try_alternative_predictors(np.flatnonzero((batch.minimum.loss == np.inf) | try_all_starts))
        return batch

    def _create_batch(self, columns: ColumnIndices, compiled: bool) -> BatchOptimizer:
        """Return an optimiser of the models with these `columns`.

        The directions along which a mean diverges do not depend on its random effects, so the GLM fits find them.
        """
        marginal = self.marginal
        span = orthonormalize_padded(marginal.reference.triangle, self.glm_solver.noise, columns)
        separated = np.zeros_like(span.basis_transform)
        anchor = np.zeros(columns.shape)
        if self._may_be_separated:
            solution = marginal.create_damped_glm_solver().solve(span)
            separated = solution.separated
            separated_coef = (separated @ separated.mT @ solution.point[:, : columns.shape[1], None])[:, :, 0]
            anchor = _ANCHOR_FACTOR * separated_coef / marginal.coefficient_scale
        subspaces = ModelSubspaces(span=span, basis=span.basis.mT, anchor=anchor, separated=separated)
        return BatchOptimizer(marginal, subspaces, compiled, is_stepping=self.step_batch_size > 0)

    @cached_property
    def _may_be_separated(self) -> bool:
        """Whether any candidate may be separated. None is if the global GLM is not."""
        if not self.marginal.has_global_reference:
            return True
        global_fit = next(self.glm_solver.fit(self.glm_solver.global_columns[None], False))
        return bool(global_fit.status[0] >= Status.SEPARATION)

    @cached_property
    def _shared_start(self) -> SharedStart:
        """The reference model's fit, with the quadratic approximation there in all the shared coordinates."""
        marginal = self.marginal
        columns = self.glm_solver.global_columns if marginal.has_global_reference else self.glm_solver.empty_columns
        batch = self._create_batch(columns[None], compiled=False)
        has_several_minima = batch.minimize_from_cold_starts()
        point, modes = self._choose_shared_point(batch)

        coordinate_count = batch.coordinate_count
        whole_space = ModelSubspaces(
            span=batch.subspaces.span,
            basis=np.eye(coordinate_count)[None],
            anchor=np.zeros((1, coordinate_count)),
            separated=np.zeros((1, coordinate_count, coordinate_count)),
        )
        objective = BatchOptimizer(marginal, whole_space, compiled=False).create_objective(modes)
        evaluation = objective.evaluate_with_hessian(np.zeros(1, int), point[None])
        return SharedStart(
            point=point,
            gradient=np.nan_to_num(evaluation.gradient[0]),
            hessian=make_positive_definite(evaluation.hessian[0], _MIN_SHARED_CURVATURE),
            modes=modes[0],
            has_several_minima=has_several_minima,
            has_converged=bool(batch.minimum.loss[0] < np.inf),
        )

    def _choose_shared_point(self, batch: BatchOptimizer) -> tuple[np.ndarray, np.ndarray]:
        """Return a point and modes near the minimum of the one model in `batch`, but away from every boundary."""
        marginal = self.marginal
        if batch.minimum.loss[0] == np.inf or batch.subspaces.separated.any():
            coef = marginal.reference.minimum / marginal.coefficient_scale
            auxiliary = marginal.initial_auxiliary
            variance_parameters = self.structure.initial_parameters
            modes = np.zeros_like(batch.modes)
        else:
            boundaries = [batch.size, -self.structure.entry_count]
            basis_coef, auxiliary, variance_parameters = np.split(batch.minimum.point[0], boundaries)
            coef = basis_coef @ batch.subspaces.basis[0]
            if batch.find_recession_directions().has_secondary_directions[0]:
                coef = marginal.reference.clip_secondary_predictors(coef[None], self.likelihood)[0]
            modes = batch.modes
        auxiliary = self.likelihood.temper_auxiliary(
            auxiliary, marginal.initial_auxiliary, self.glm_solver.rows.response_mean
        )
        return np.r_[coef, auxiliary, self.structure.move_off_boundary(variance_parameters)], modes
