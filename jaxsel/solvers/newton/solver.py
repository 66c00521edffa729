"""The `Solver` of row-separable likelihoods: a fast method where it converges, and damped Newton steps elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import Coding, to_mask
from jaxsel.runtime.backend import map_kernel, round_up_to_bucket
from jaxsel.solvers.basis import orthonormalize_padded
from jaxsel.solvers.device_reduction import DEVICE_DEPTHS, DeviceKernel
from jaxsel.solvers.fits import ColumnIndices, FitBatch, pad_slots, split_into_batches
from jaxsel.solvers.likelihood import Likelihood, Outcome, RowModel
from jaxsel.solvers.nesting import Points, SubmodelLattice, embed_points, project_points
from jaxsel.solvers.newton import plain_newton
from jaxsel.solvers.newton.costs import MAX_DENSE_COLUMNS, MIN_BFGS_BATCH_SIZE, NewtonCosts
from jaxsel.solvers.newton.damped_newton import DampedNewtonSolver
from jaxsel.solvers.newton.estimates import FastFits, RawFits, build_fits, convert_solution, select_converged_fits
from jaxsel.solvers.newton.multimodality import has_uncertain_secondary_predictor, is_strongly_curved, list_probe_models
from jaxsel.solvers.newton.quasi_newton import QuadraticApproximation, build_quadratic_approximation, fit_bfgs
from jaxsel.solvers.newton.reference import ReferenceFit, WeightedRows, build_reference
from jaxsel.solvers.newton.reference_model import fit_reference
from jaxsel.solvers.newton.starts import compute_constant_predictors, compute_initial_auxiliary
from jaxsel.solvers.scaling import scale_columns
from jaxsel.solvers.stragglers import StragglerDispatcher

_MAX_PLAIN_NEWTON_NOISE = 1e-5  # plain steps cannot distinguish a noisier column from its rounding error
# Compiled models are padded to at least this many slots, so that small ones share a kernel.
_MIN_BFGS_SLOTS = 4
_MIN_LATTICE_SLOTS = 16


class NewtonSolver:
    """Fits `model` to `outcome` on subsets of the columns of `x`, which `coding` assigns to linear predictors.

    Attributes:
        rows: The rows of positive weight.
        noise: The rounding error of each standardised column.
        global_columns: The usable columns of the global model.
        empty_columns: The columns of the model without terms.
        lattice: Keeps each model at least as good as its submodels. The problem sets it for a non-convex likelihood.
    """

    step_batch_size = 0
    lattice: SubmodelLattice | None = None

    def __init__(
        self,
        x: Float[np.ndarray, "rows columns"],
        offset: Float[np.ndarray, " rows"],
        outcome: Outcome,
        model: RowModel,
        coding: Coding,
    ) -> None:
        has_weight = outcome.weights > 0
        predictor_of_column = coding.predictor_of_column
        self.row_count = int(has_weight.sum())
        self.column_count = x.shape[1]
        self.scaling, self.noise = scale_columns(x, outcome.weights, predictor_of_column, coding.intercept_columns)
        predictor_widths = np.bincount(predictor_of_column, minlength=len(model.predictors)).clip(max=self.row_count)
        self.likelihood = Likelihood(model=model, secondary_widths=tuple(predictor_widths[1:].tolist()))
        self.rows = WeightedRows(
            x=self.scaling.standardize(x[has_weight]) * self.scaling.is_usable,
            offset=offset[has_weight],
            outcome=outcome.select(has_weight),
            predictor_of_column=predictor_of_column,
        )
        self.global_columns = np.flatnonzero(self.scaling.is_usable[: coding.global_column_count])
        self.empty_columns = coding.get_columns(np.zeros((1, 0), int), self.scaling.is_usable)[0]
        self._costs = NewtonCosts(row_count=self.row_count, column_count=self.column_count, likelihood=self.likelihood)
        self._quadratics: dict[bool, QuadraticApproximation] = {}

    def estimate_seconds(self, size: float, compiled: bool) -> float:
        return self._costs.estimate_seconds(size, compiled, has_several_starts=self.uses_lattice)

    def get_batch_size(self, compiled: bool) -> int:
        return self._bfgs_lanes * self._bfgs_steps if compiled else self._costs.numpy_call_size

    def fit(self, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        """Fit the models with these `columns`, and yield batches of bounded size in any order."""
        if self.lattice is not None and self.uses_lattice:
            yield from self.lattice.fit(self, columns, compiled)
            return
        model_count, size = columns.shape
        is_pending = np.ones(model_count, bool)
        if columns.size and (compiled or self._can_use_plain_newton(columns)):
            if compiled:
                fit_batch = self._fit_bfgs
                batch_size = max(self.get_batch_size(compiled=True), MIN_BFGS_BATCH_SIZE)
            else:
                fit_batch = self._fit_plain_newton
                batch_size = self._costs.get_plain_batch_size(size)
            for indices in split_into_batches(np.arange(model_count), batch_size):
                raw_fits, has_converged = fit_batch(columns[indices])
                is_pending[indices] = ~has_converged
                if has_converged.any():
                    yield self._build_fits(raw_fits, indices[has_converged])
        yield from self._fit_pending(columns, np.flatnonzero(is_pending), compiled)

    @cached_property
    def saturated_loglik(self) -> float:
        """The log-likelihood at a loss of 0, for a likelihood that does not profile its dispersion."""
        return float(self.likelihood.model.compute_loglik(np.zeros(()), self.rows.outcome))

    def _build_fits(self, raw_fits: RawFits, model_indices: Int[np.ndarray, " models"]) -> FitBatch:
        saturated_loglik = None if self.likelihood.properties.profiles_dispersion else self.saturated_loglik
        return build_fits(raw_fits, model_indices, self.rows, self.likelihood, saturated_loglik)

    # Reference fits.

    @cached_property
    def _constant_reference(self) -> ReferenceFit:
        """The coordinates around constant predictors, which depend on no fit."""
        predictors = compute_constant_predictors(self.rows, self.likelihood)
        auxiliary = compute_initial_auxiliary(self.rows, self.likelihood)
        return build_reference(self.rows, self.likelihood, predictors, auxiliary)

    @cached_property
    def empty_reference(self) -> ReferenceFit:
        """The coordinates around the fit of the model without terms."""
        return fit_reference(self.rows, self.likelihood, self._constant_reference, self.noise, self.empty_columns)

    @cached_property
    def global_reference(self) -> ReferenceFit:
        """The coordinates around the global model's fit, or `empty_reference` if that model has too few rows."""
        if len(self.global_columns) >= self.row_count:
            return self.empty_reference
        return fit_reference(self.rows, self.likelihood, self._constant_reference, self.noise, self.global_columns)

    def _get_reference(self, is_dense: bool) -> ReferenceFit:
        return self.global_reference if is_dense else self.empty_reference

    def get_quadratic(self, is_dense: bool) -> QuadraticApproximation:
        """Return the quadratic approximation at the global reference if `is_dense`, or else at the empty one."""
        if is_dense not in self._quadratics:
            solver = DampedNewtonSolver(self.rows, self.likelihood, self._get_reference(is_dense))
            self._quadratics[is_dense] = build_quadratic_approximation(solver)
        return self._quadratics[is_dense]

    # The fast methods. Each returns the fits that converged, and a mask of those models.

    def _can_use_plain_newton(self, columns: ColumnIndices) -> bool:
        """Return whether plain steps suit `columns`. They give each model a slot for every column that any has."""
        has_few_empty_slots = self._costs.is_dense(columns.shape[1]) or len(columns) == 1
        return (
            has_few_empty_slots
            and plain_newton.is_applicable(self.likelihood)
            and bool(self.noise.max() < _MAX_PLAIN_NEWTON_NOISE)
        )

    def _fit_plain_newton(self, columns: ColumnIndices) -> tuple[RawFits, Bool[np.ndarray, " models"]]:
        has_column = to_mask(columns, self.column_count)
        used_columns = np.flatnonzero(has_column.any(0))
        has_column = has_column[:, used_columns]
        start = np.zeros(len(used_columns))
        if len(self.empty_columns):  # column 0 is the intercept
            constant_predictor = compute_constant_predictors(self.rows, self.likelihood)[0]
            start[used_columns == 0] = (constant_predictor - self.rows.offset).mean()
        rows = self.rows._replace(x=self.rows.x[:, used_columns])
        fits = plain_newton.fit_newton(has_column, rows, self.likelihood, start)
        return select_converged_fits(fits, np.where(has_column, used_columns, -1), scale=1.0), fits.converged

    @property
    def _bfgs_lanes(self) -> int:
        """The number of models that the BFGS kernel fits at a time."""
        return self.step_batch_size or self._costs.bfgs_lanes

    @property
    def _bfgs_steps(self) -> int:
        """The number of such batches to which one execution is padded."""
        return 1 if self.step_batch_size else self._costs.bfgs_steps

    def _fit_bfgs(self, columns: ColumnIndices) -> tuple[RawFits, Bool[np.ndarray, " models"]]:
        size = columns.shape[1]
        is_dense = self._costs.is_dense(size)
        if is_dense:
            columns = np.where(to_mask(columns, self.column_count), np.arange(self.column_count), -1)
        elif self.step_batch_size:  # one kernel serves all sizes that a local search passes through
            columns = pad_slots(columns, self._costs.max_sparse_size)
        else:
            columns = pad_slots(columns, round_up_to_bucket(max(size, _MIN_BFGS_SLOTS), 2))
        reference = self._get_reference(is_dense)
        outputs = map_kernel(
            fit_bfgs,
            (columns,),
            (reference.data, self.get_quadratic(is_dense)),
            lanes=self._bfgs_lanes,
            steps=self._bfgs_steps,
            compiled=True,
            likelihood=self.likelihood,
            is_aligned=is_dense,
            skips_hessian=self.step_batch_size > 0 and not self.likelihood.properties.uses_observed_information,
        )
        fits = FastFits._make(outputs)
        return select_converged_fits(fits, columns, reference.scale), fits.converged

    # Damped Newton steps.

    def _fit_pending(
        self, columns: ColumnIndices, pending_indices: Int[np.ndarray, " pending"], compiled: bool
    ) -> Iterator[FitBatch]:
        """Yield the damped Newton fits of the `pending_indices` of `columns`, which no fast method has fitted.

        If `compiled`, these are the stragglers of the BFGS kernel.
        """
        size = columns.shape[1]
        is_dense = self._costs.is_dense(size)
        uses_kernel = StragglerDispatcher(compiled, has_used_kernel=True).should_use_kernel(
            len(pending_indices), self._costs.get_min_compiled_stragglers(size)
        )
        slot_count = 0
        if uses_kernel:
            slot_count = self.column_count if is_dense else round_up_to_bucket(size, 1)
        batch_size = self._costs.get_damped_batch_size(size * self.column_count + 1)
        for indices in split_into_batches(pending_indices, batch_size):
            dispatcher = StragglerDispatcher(uses_kernel, has_used_kernel=True)
            solver = DampedNewtonSolver(self.rows, self.likelihood, self._get_reference(is_dense), dispatcher)
            fits, _ = self._fit_damped_newton(solver, pad_slots(columns[indices], slot_count))
            yield fits._replace(model_indices=indices)

    def _fit_damped_newton(
        self, solver: DampedNewtonSolver, columns: ColumnIndices, starts: Points | None = None
    ) -> tuple[FitBatch, Points]:
        """Return the fits of `columns` by `solver`, from any `starts`, and their points in its shared coordinates."""
        span = orthonormalize_padded(solver.reference.triangle, self.noise, columns)
        solution = solver.solve(span, None if starts is None else project_points(span, starts))
        raw_fits = convert_solution(solution, span, columns, solver.reference.scale)
        return self._build_fits(raw_fits, np.arange(len(columns))), embed_points(span, solution.point)

    # Likelihoods with several maxima: the `RestartableSolver` protocol.

    @property
    def uses_lattice(self) -> bool:
        return self.lattice is not None and self.may_have_several_maxima

    @cached_property
    def may_have_several_maxima(self) -> bool:
        """Whether the fit of the global model, or of its reduction to a constant mean, suggests several maxima."""
        if self.likelihood.is_convex or not len(self.global_columns):
            return False
        if len(self.global_columns) >= self.row_count:
            return True
        has_secondary_predictors = self.likelihood.has_secondary_predictors
        solver = DampedNewtonSolver(
            self.rows, self.likelihood, self._constant_reference, is_multimodal=has_secondary_predictors
        )
        fits, _ = self._fit_damped_newton(solver, list_probe_models(self.global_columns, self.empty_columns, self.rows))
        if has_secondary_predictors:
            return has_uncertain_secondary_predictor(fits, self.rows)
        return is_strongly_curved(fits, self.rows, self.likelihood)

    @property
    def restart_batch_size(self) -> int:
        return self._costs.get_damped_batch_size(self.column_count**2)

    @property
    def max_submodels(self) -> int:
        """The largest number of submodels that are fitted for the sake of one model."""
        return self._costs.max_submodels

    def fit_from(self, columns: ColumnIndices, starts: Points | None, compiled: bool) -> tuple[FitBatch, Points]:
        """Fit each model from its row of `starts` or, if that is None, from starts that no other model affects."""
        if not compiled:
            slot_count = 0
        elif self.column_count <= MAX_DENSE_COLUMNS:
            slot_count = self.column_count
        else:
            slot_count = min(round_up_to_bucket(max(columns.shape[1], _MIN_LATTICE_SLOTS), 2), self.column_count)
        solver = DampedNewtonSolver(
            self.rows, self.likelihood, self._constant_reference, StragglerDispatcher(compiled), is_multimodal=True
        )
        return self._fit_damped_newton(solver, pad_slots(columns, slot_count), starts)

    # Reduction on an accelerator.

    @property
    def supports_device_kernel(self) -> bool:
        """Whether the loss alone ranks the models, and each can have a slot for every column."""
        likelihood = self.likelihood
        has_other_parameters = (
            likelihood.auxiliary_count > 0
            or likelihood.has_secondary_predictors
            or likelihood.properties.profiles_dispersion
        )
        return not has_other_parameters and self.column_count <= MAX_DENSE_COLUMNS

    def create_device_kernel(self) -> DeviceKernel | None:
        """Return the kernel with which an accelerator fits and reduces whole blocks of subsets."""
        return DeviceKernel(
            fit=fit_bfgs,
            shared=(self.global_reference.data, self.get_quadratic(is_dense=True)),
            static={"likelihood": self.likelihood, "is_aligned": True, "skips_hessian": False},
            size=self.global_reference.scale,
            saturated=self.saturated_loglik,
            other_df=0,
            lanes=1 << max(DEVICE_DEPTHS),
        )
