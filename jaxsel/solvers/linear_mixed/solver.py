"""Fit linear mixed models, each with its own variance parameters, by BFGS on the profiled loss of `profile.py`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.backend import map_kernel, round_up_to_bucket
from jaxsel.runtime.linalg import make_positive_definite
from jaxsel.runtime.optimize.quasi_newton import MIN_INITIAL_CURVATURE, BatchedObjective, Minimum
from jaxsel.solvers.basis import OrthonormalBasis
from jaxsel.solvers.fits import ColumnIndices, FitBatch, ParameterEstimates, Status, pad_slots, split_into_batches
from jaxsel.solvers.least_squares.solver import LeastSquaresSolver
from jaxsel.solvers.linear_mixed.costs import count_lanes, estimate_fit_seconds
from jaxsel.solvers.linear_mixed.profile import (
    Profile,
    compute_profile,
    compute_shared_cross_products,
    eliminate_random_effects,
)
from jaxsel.solvers.linear_mixed.subspaces import AugmentedSubspaces, build_augmented_subspaces
from jaxsel.solvers.random_effects.blocks import multiply_batches, transpose_block
from jaxsel.solvers.random_effects.ordering import build_structure
from jaxsel.solvers.random_effects.structure import RandomTermData
from jaxsel.solvers.stragglers import StragglerDispatcher

_MAX_REFERENCE_COLUMNS = 100  # from this size on, the reference model has one column in place of all
_MAX_FULL_WIDTH = 24  # up to this many design columns, one compiled kernel serves models of every size
_MIN_SLOT_COUNT = 8

# In vectorised steps.
_KERNEL_STEP_COUNT = 4
_PREFERRED_BATCH_STEP_COUNT = 8
_MAX_BATCH_STEP_COUNT = 32

_NUMPY_LANE_FACTOR = 4  # NumPy needs longer vectors than the compiled kernel to amortise its overhead
_MAX_STRAGGLER_FRACTION = 1 / 4  # of a vectorised step

# The rounding error of the loss.
_LOSS_TOLERANCE = 1e-8
_LOSS_TOLERANCE_PER_ROW = 1e-12


class _SharedStart(NamedTuple):
    """The reference model's variance parameters and its curvature there, from which every model starts."""

    point: Float[np.ndarray, "1 entries"]
    hessian: Float[np.ndarray, "1 entries entries"]


class LinearMixedSolver:
    """Fits linear mixed models that share their random terms.

    Args:
        least_squares_solver: The solver of the same models without their random effects.
        x: The design matrix.
        y: The response, less any offset.
        weights: The rows' prior weights.
        terms: The random terms.
        global_column_count: The number of leading columns of `x` that form the global model.
        reml: Whether to maximise the restricted likelihood.
    """

    step_batch_size = 0

    def __init__(
        self,
        least_squares_solver: LeastSquaresSolver,
        x: Float[np.ndarray, "rows columns"],
        y: Float[np.ndarray, " rows"],
        weights: Float[np.ndarray, " rows"],
        terms: Sequence[RandomTermData],
        global_column_count: int,
        reml: bool,
    ) -> None:
        self.least_squares_solver = least_squares_solver
        self.scaling = least_squares_solver.scaling
        self.row_count = least_squares_solver.row_count
        self.reml = reml
        self.global_columns = np.flatnonzero(self.scaling.is_usable[:global_column_count])
        relative_weights = weights * (self.row_count / weights.sum())
        self.structure = build_structure(terms, relative_weights)
        root_weights = np.sqrt(relative_weights)[:, None]
        response = (y - self.scaling.response_shift) / least_squares_solver.reduced.response_scale
        augmented_x = np.c_[self.scaling.standardize(x) * self.scaling.is_usable, response]
        q, self.triangle = np.linalg.qr(augmented_x * (root_weights / np.sqrt(self.row_count)))
        self.shared = compute_shared_cross_products(self.structure, root_weights**2, q * root_weights)

    def with_reml(self) -> "LinearMixedSolver":
        """Return a solver of the same models by REML, which shares this one's cross-products and starting point."""
        solver = copy.copy(self)
        solver.reml = True
        return solver

    def estimate_seconds(self, size: float, compiled: bool) -> float:
        """Return the approximate time to fit one model with `size` columns."""
        padded_size = max(size, min(len(self.triangle), _MAX_FULL_WIDTH)) if compiled else size
        return estimate_fit_seconds(self.structure.layout, padded_size, compiled)

    def get_batch_size(self, compiled: bool) -> int:
        """Return the smallest number of models that amortises a call to `fit`."""
        return _PREFERRED_BATCH_STEP_COUNT * count_lanes(self.structure.layout, len(self.triangle))

    def fit(self, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        """Fit the models with these `columns`, one batch at a time."""
        slot_count = self._count_compiled_slots(columns.shape[1]) if compiled else 0
        batch_size = _MAX_BATCH_STEP_COUNT * count_lanes(self.structure.layout, columns.shape[1])
        for indices in split_into_batches(np.arange(len(columns)), batch_size):
            batch_columns = pad_slots(columns[indices], slot_count)
            subspaces = self._build_subspaces(batch_columns)
            dispatcher = StragglerDispatcher(compiled)
            minimum = self._minimize(subspaces, dispatcher)
            yield self._build_fits(indices, batch_columns, subspaces, minimum, dispatcher)

    def optimize_variances(self, columns: ColumnIndices) -> Minimum:
        """Return the working variance parameters of the models with these `columns`, found on NumPy."""
        return self._minimize(self._build_subspaces(columns), StragglerDispatcher(compiled=False))

    def evaluate_profile(self, columns: np.ndarray, entries: Float[np.ndarray, "points entries"]) -> Profile:
        """Return the profile of the model with `columns` at each row of `entries`, along the first axis."""
        subspaces = self._build_subspaces(columns[None])
        indices = np.zeros(len(entries), int)
        rank = subspaces.span.rank[indices]
        dispatcher = StragglerDispatcher(compiled=False)
        return self._run_kernel(entries, subspaces.basis[indices], rank, dispatcher, with_estimates=True)

    def compute_grams(
        self, working: Float[np.ndarray, "nodes entries"]
    ) -> tuple[Float[np.ndarray, "columns columns nodes"], Float[np.ndarray, " nodes"]]:
        """Return the Gram matrix and the log-determinant of the random effects at each row of `working`.

        The Gram matrix is that of all columns and the response, with the random effects eliminated.
        """
        layout = self.structure.layout
        identity = np.eye(len(self.triangle))[:, :, None]
        coordinates = self.triangle.T[:, :, None]
        entries, _ = self.structure.compute_factor_entries(working)
        grams = []
        logdets = []
        for batch_entries in split_into_batches(entries, count_lanes(layout, len(self.triangle))):
            _, factorization = eliminate_random_effects(batch_entries.T, identity, self.shared, layout)
            left_product = multiply_batches(coordinates, factorization.schur_complement)
            grams.append(multiply_batches(left_product, transpose_block(coordinates)))
            logdets.append(factorization.logdet)
        return np.concatenate(grams, -1), np.concatenate(logdets)

    def _count_compiled_slots(self, size: int) -> int:
        """Return the number of slots to which models of up to `size` columns are padded, so that kernels are few."""
        column_count = len(self.scaling.scale)
        if column_count <= _MAX_FULL_WIDTH or self.step_batch_size:
            return column_count
        return round_up_to_bucket(max(size, _MIN_SLOT_COUNT), 2)

    def _build_subspaces(self, columns: ColumnIndices) -> AugmentedSubspaces:
        return build_augmented_subspaces(self.triangle, self.least_squares_solver.reduced.noise, columns)

    def _run_kernel(
        self,
        entries: Float[np.ndarray, "models entries"],
        basis: Float[np.ndarray, "models size coordinates"],
        rank: Int[np.ndarray, " models"],
        dispatcher: StragglerDispatcher,
        with_estimates: bool,
    ) -> Profile:
        """Return the profile of each model's augmented `basis` at its row of `entries`."""
        n = (self.row_count - self.reml * rank).astype(float)
        lane_count = count_lanes(self.structure.layout, basis.shape[1])
        compiled = dispatcher.should_use_kernel(len(basis), int(_MAX_STRAGGLER_FRACTION * lane_count) + 1)
        outputs = map_kernel(
            compute_profile,
            (entries, basis, n),
            (self.shared,),
            lane_count if compiled else _NUMPY_LANE_FACTOR * lane_count,
            1 if self.step_batch_size else _KERNEL_STEP_COUNT,
            compiled=compiled,
            layout=self.structure.layout,
            reml=self.reml,
            with_estimates=with_estimates or compiled,  # so that one compilation serves both uses
        )
        return Profile._make(outputs)

    def _create_objective(self, subspaces: AugmentedSubspaces, dispatcher: StragglerDispatcher) -> BatchedObjective:
        """Return the losses of the models in `subspaces`, as functions of their working variance parameters."""

        def compute_gradient(indices: np.ndarray, working: np.ndarray, is_probe: bool) -> tuple[np.ndarray, np.ndarray]:
            entries, entry_derivatives = self.structure.compute_factor_entries(working)
            rank = subspaces.span.rank[indices]
            profile = self._run_kernel(entries, subspaces.basis[indices], rank, dispatcher, with_estimates=False)
            return profile.loss, profile.gradient * entry_derivatives

        entry_count = self.structure.entry_count
        return BatchedObjective(
            compute_gradient=compute_gradient,
            lower=self.structure.layout.lower,
            null_projector=np.zeros((len(subspaces.basis), entry_count, entry_count)),
            loss_tolerance=_LOSS_TOLERANCE + _LOSS_TOLERANCE_PER_ROW * self.row_count,
        )

    def _create_reference_objective(self) -> BatchedObjective:
        """Return the loss of the reference model: the global model or, if that is too large, its first column."""
        is_small = len(self.global_columns) < min(self.row_count / 2, _MAX_REFERENCE_COLUMNS)
        columns = self.global_columns if is_small else self.global_columns[:1]
        return self._create_objective(self._build_subspaces(columns[None]), StragglerDispatcher(compiled=False))

    @cached_property
    def _shared_start(self) -> _SharedStart:
        objective = self._create_reference_objective()
        initial_point = self.structure.initial_parameters[None]
        minimum = objective.minimize(initial_point, None, verify=False)
        point = self.structure.move_off_boundary(minimum.point if minimum.loss[0] < np.inf else initial_point)
        hessian = objective.evaluate_with_hessian(np.zeros(1, int), point).hessian
        return _SharedStart(point=point, hessian=make_positive_definite(hessian[0], MIN_INITIAL_CURVATURE)[None])

    @cached_property
    def _has_several_minima(self) -> bool:
        """Whether the alternative start lowers the reference model's loss."""
        objective = self._create_reference_objective()
        minimum = objective.minimize(self._shared_start.point, self._shared_start.hessian, verify=False)
        return self._try_alternative_start(objective, minimum, np.zeros(1, int))

    def _minimize(self, subspaces: AugmentedSubspaces, dispatcher: StragglerDispatcher) -> Minimum:
        """Return the working variance parameters that minimise the loss of each model in `subspaces`."""
        structure = self.structure
        objective = self._create_objective(subspaces, dispatcher)
        start = np.repeat(self._shared_start.point, len(subspaces.basis), 0)
        hessian = np.repeat(self._shared_start.hessian, len(subspaces.basis), 0)
        minimum = objective.minimize(start, hessian, verify=False)

        # Where a correlated term's variance nears 0 the loss has saddles, which only its true Hessian shows.
        is_near_boundary = structure.move_off_boundary(minimum.point) != minimum.point
        unverified = np.flatnonzero((is_near_boundary & ~structure.layout.is_alone_in_column).any(1))
        if len(unverified):
            verified = objective.select(unverified).minimize(
                minimum.point[unverified], hessian[unverified], verify=True
            )
            minimum.update_if_lower(unverified, verified)

        # A compiled job is a large one. It tries a second start only if that helps the reference model.
        _, is_singular = structure.snap_to_boundary(minimum.point)
        if is_singular.any() and (not dispatcher.compiled or self._has_several_minima):
            self._try_alternative_start(objective, minimum, np.flatnonzero(is_singular))
        return minimum

    def _try_alternative_start(self, objective: BatchedObjective, minimum: Minimum, indices: np.ndarray) -> bool:
        """Update `minimum` from a second start for the models in `indices`, and return whether any improved."""
        start = self.structure.compute_alternative_start(minimum.point[indices])
        hessian = np.repeat(self._shared_start.hessian, len(indices), 0)
        alternative = objective.select(indices).minimize(start, hessian, verify=False)
        return bool(minimum.update_if_lower(indices, alternative).any())

    def _build_fits(
        self,
        model_indices: np.ndarray,
        columns: ColumnIndices,
        subspaces: AugmentedSubspaces,
        minimum: Minimum,
        dispatcher: StragglerDispatcher,
    ) -> FitBatch:
        """Return the fits of the models with these `columns` and `subspaces` at `minimum`, in the response's units."""
        span, basis, projection, residual_norm = subspaces
        entries, is_singular = self.structure.snap_to_boundary(minimum.point)
        profile = self._run_kernel(entries, basis, span.rank, dispatcher, with_estimates=True)
        conditions = {  # in order of precedence
            Status.TOO_FEW_ROWS: span.rank >= self.row_count,
            Status.FAILED: (minimum.loss == np.inf) | ~np.isfinite(profile.loss),
            Status.PERFECT_FIT: ~basis[:, -1].any(1),
            Status.SINGULAR: is_singular,
            Status.ALIASED: span.rank < (columns >= 0).sum(1),
        }
        status = np.select(list(conditions.values()), list(conditions))

        # A model without a fit gets a scale of NaN, which propagates to all its results.
        response_scale = np.where(
            status >= Status.TOO_FEW_ROWS, np.nan, self.least_squares_solver.reduced.response_scale
        )[:, None]
        n = np.maximum(self.row_count - self.reml * span.rank, 1)
        rss = profile.rss * (residual_norm * response_scale)[:, 0] ** 2
        loglik = -profile.loss - n * np.log(residual_norm[:, 0]) - self.least_squares_solver.constant / 2
        loglik[~np.isfinite(rss)] = np.nan
        if self.reml:
            loglik += self._compute_reml_constant(span, columns)

        basis_coef = projection + residual_norm * profile.coef
        # Random effects are measured in residual standard deviations of a row with the mean weight.
        residual_sd = np.sqrt(rss * self.row_count / n)[:, None]
        estimates = ParameterEstimates(
            columns=columns,
            coef=(span.basis_transform @ basis_coef[:, :, None])[:, :, 0] * response_scale,
            cov=profile.schur_inverse * basis[:, :-1].any(2, keepdims=True),
            covariance_scale=rss / n,
            dispersion=rss / n * self.least_squares_solver.total_weight,
            basis_transform=span.basis_transform,
            null_projector=span.null_projector,
            factor_entries=entries * residual_sd,
            modes=profile.modes * residual_norm * response_scale * np.sqrt(self.row_count) / residual_sd,
        )
        return FitBatch(
            model_indices=model_indices,
            loglik=loglik,
            df=span.rank + 1 + self.structure.entry_count,
            rank=span.rank,
            status=status,
            deviance=-2 * loglik,
            estimates=estimates,
        )

    def _compute_reml_constant(self, span: OrthonormalBasis, columns: ColumnIndices) -> Float[np.ndarray, " models"]:
        """Return what REML adds to the constant of the log-likelihood for the models with `columns` and `span`.

        Its determinant is that of the design's unscaled columns, and its variance has n - rank degrees of freedom.
        """
        n = self.row_count
        residual_df = n - span.rank
        unscaled_transform = span.basis_transform / self.scaling.scale[columns][:, :, None]
        singular_values = np.linalg.svd(unscaled_transform, compute_uv=False)
        is_within_rank = np.arange(columns.shape[1]) < span.rank[:, None]
        logdet = -2 * np.log(np.where(is_within_rank, singular_values, 1)).sum(1)
        constant_per_row = np.log(2 * np.pi * self.least_squares_solver.reduced.response_scale**2) + 1
        return (span.rank * constant_per_row - n * np.log(n) + residual_df * np.log(residual_df.clip(1)) - logdet) / 2
