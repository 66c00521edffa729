"""Minimise the marginal losses of one batch of GLMMs, from one start or several."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.optimize.newton import invert_with_pivots
from jaxsel.runtime.optimize.quasi_newton import BatchedObjective, Minimum
from jaxsel.solvers.basis import OrthonormalBasis
from jaxsel.solvers.laplace.marginal import MarginalLikelihood
from jaxsel.solvers.newton.separation import RecessionDirections, find_recession_directions, project_on_empty_slots
from jaxsel.solvers.newton.starts import compute_constant_predictors
from jaxsel.solvers.stragglers import StragglerDispatcher

# Where a mode vanishes the approximation jumps. Steps along that edge never converge, and most of them are rejected.
_MAX_NONCONVEX_REJECTIONS = 10
_MAX_WARM_START_LOSS_EXCESS = 1.0  # over the lowest loss so far, for a point whose modes start the next evaluation
BOUNDED_PARAMETER_RIDGE = 0.1  # added to the shared start's curvature in the bounded parameters


class SharedStart(NamedTuple):
    """The reference model's fit in the shared coordinates, from which the other models start."""

    point: Float[np.ndarray, " parameters"]
    gradient: Float[np.ndarray, " parameters"]
    hessian: Float[np.ndarray, "parameters parameters"]
    modes: Float[np.ndarray, " modes"]
    has_several_minima: bool
    has_converged: bool


class ModelSubspaces(NamedTuple):
    """Each model's coefficients in the shared coordinates, as `(anchor + coefficients) @ basis`.

    Attributes:
        span: The orthonormal basis of each model's columns.
        basis: Its vectors, one in each row.
        anchor: A point far along the separated directions, at which they stay fixed.
        separated: Orthonormal columns for the directions along which the mean's predictor diverges, and zero columns.
    """

    span: OrthonormalBasis
    basis: Float[np.ndarray, "models size coordinates"]
    anchor: Float[np.ndarray, "models size"]
    separated: Float[np.ndarray, "models size size"]

    def compute_coefficients(self, point: Float[np.ndarray, "models parameters"]) -> Float[np.ndarray, "models size"]:
        """Return the coefficients of `basis` at `point`, including the anchor."""
        size = self.anchor.shape[1]
        projector = np.eye(size) - self.separated @ self.separated.mT
        return self.anchor + (projector @ point[:, :size, None])[:, :, 0]


class BatchOptimizer:
    """The best minima so far of the models in `subspaces`. Each method that tries a start updates them.

    `compiled` is the planner's decision, and `is_stepping` is that of `MarginalLikelihood.evaluate`.

    Attributes:
        minimum: Each model's minimum, with the coefficients of its own basis. Initially every loss is infinite.
        modes: Each model's spherical modes at that minimum.
    """

    def __init__(
        self, marginal: MarginalLikelihood, subspaces: ModelSubspaces, compiled: bool, is_stepping: bool = False
    ) -> None:
        self.marginal = marginal
        self.subspaces = subspaces
        self.model_count, self.size, self.coordinate_count = subspaces.basis.shape
        self._dispatcher = StragglerDispatcher(compiled)
        self._is_stepping = is_stepping
        parameter_count = self.size + len(marginal.lower)
        self.modes = np.zeros((self.model_count, sum(marginal.structure.layout.sizes)))
        self.minimum = Minimum(
            point=np.zeros((self.model_count, parameter_count)),
            loss=np.full(self.model_count, np.inf),
            hessian=np.zeros((self.model_count, parameter_count, parameter_count)),
        )

    def create_objective(self, modes: Float[np.ndarray, "models modes"]) -> BatchedObjective:
        """Return the models' losses. Evaluations start from `modes`, and overwrite them at each acceptable point."""
        marginal = self.marginal
        subspaces = self.subspaces
        size = self.size
        coordinate_count = self.coordinate_count
        separated_projector = subspaces.separated @ subspaces.separated.mT
        free_basis = subspaces.basis - separated_projector @ subspaces.basis
        anchor = (subspaces.anchor[:, None] @ subspaces.basis)[:, 0]
        min_loss = np.full(self.model_count, np.inf)

        def compute_gradient(indices: np.ndarray, point: np.ndarray, is_probe: bool) -> tuple[np.ndarray, np.ndarray]:
            basis = free_basis[indices]
            shared_point = np.hstack([anchor[indices] + (point[:, None, :size] @ basis)[:, 0], point[:, size:]])
            result = marginal.evaluate(shared_point, modes[indices], self._dispatcher, self._is_stepping)
            if not is_probe:
                max_loss = min_loss[indices] + _MAX_WARM_START_LOSS_EXCESS
                is_acceptable = np.isfinite(result.loss) & (result.loss < max_loss)
                modes[indices[is_acceptable]] = result.modes[is_acceptable]
                min_loss[indices[is_acceptable]] = np.minimum(min_loss[indices], result.loss)[is_acceptable]
            coefficient_gradient = (basis @ result.gradient[:, :coordinate_count, None])[:, :, 0]
            return result.loss, np.hstack([coefficient_gradient, result.gradient[:, coordinate_count:]])

        null_projector = np.zeros(self.minimum.hessian.shape)
        null_projector[:, :size, :size] = project_on_empty_slots(subspaces.basis) + separated_projector
        return BatchedObjective(
            compute_gradient=compute_gradient,
            lower=marginal.lower,
            null_projector=null_projector,
            loss_tolerance=marginal.loss_tolerance,
            may_drift=marginal.likelihood.properties.uses_observed_information,
            max_rejections=np.inf if marginal.likelihood.is_convex else _MAX_NONCONVEX_REJECTIONS,
        )

    def minimize_from(
        self, start: Float[np.ndarray, "models parameters"], modes: Float[np.ndarray, "models modes"]
    ) -> None:
        """Minimise each model from its row of `start` and of `modes`, which is overwritten."""
        self.modes = modes
        self.minimum = self.create_objective(modes).minimize_from_cold_start(start)

    def minimize_from_shared_start(self, shared: SharedStart) -> None:
        """Minimise each model from the minimum of the quadratic approximation in `shared`, at its variances."""
        size = self.size
        coordinates = slice(None, self.coordinate_count)
        bounded = slice(self.coordinate_count, None)
        identity = np.eye(len(self.marginal.lower))
        self.modes = np.tile(shared.modes, (self.model_count, 1))
        objective = self.create_objective(self.modes)

        # The linear map from the shared parameters to each model's own.
        basis = self.subspaces.basis
        projection = np.zeros((self.model_count, size + len(identity), len(shared.point)))
        projection[:, :size, coordinates] = basis - objective.null_projector[:, :size, :size] @ basis
        projection[:, size:, bounded] = identity
        hessian = projection @ shared.hessian @ projection.mT + objective.null_projector
        hessian[:, size:, size:] += BOUNDED_PARAMETER_RIDGE * identity

        moment = shared.hessian[coordinates, coordinates] @ shared.point[coordinates] - shared.gradient[coordinates]
        inverse, _ = invert_with_pivots(hessian[:, :size, :size])
        coef = (inverse @ (projection[:, :size, coordinates] @ moment)[:, :, None])[:, :, 0]
        self.minimum = objective.minimize(_append_bounded(coef, shared.point[bounded]), hessian, verify=True)

    def minimize_from_cold_starts(self) -> bool:
        """Try every start that depends on no other model, and return whether a later one improved on a first one."""
        self.restart_failed_models()
        has_improved = self.restart_boundary_models()
        has_improved |= self.try_alternative_predictors(np.arange(self.model_count))
        return has_improved

    def restart_failed_models(self) -> None:
        """Minimise the models that have no minimum yet: from their GLM fits, or else from constant predictors."""
        marginal = self.marginal
        structure = marginal.structure
        for compute_coefficients, variance_parameters in (
            (self._fit_glm_coefficients, structure.initial_parameters),
            (self._compute_constant_coefficients, np.zeros(structure.entry_count)),
        ):
            failed = np.flatnonzero(self.minimum.loss == np.inf)
            if not len(failed):
                return
            bounded = np.r_[marginal.initial_auxiliary, structure.move_off_boundary(variance_parameters)]
            start = _append_bounded(compute_coefficients(failed) / marginal.coefficient_scale, bounded)
            self.modes[failed] = 0
            objective = self.create_objective(self.modes).select(failed)
            self.minimum.update_if_lower(failed, objective.minimize_from_cold_start(start))

    def restart_boundary_models(self) -> bool:
        """Restart the models that ended on a boundary from far inside it, and return whether any improved."""
        marginal = self.marginal
        entry_count = marginal.structure.entry_count
        point = self.minimum.point
        _, is_singular = marginal.structure.snap_to_boundary(point[:, -entry_count:])
        is_at_bound = (point[:, self.size :] == marginal.lower).any(1)
        indices = np.flatnonzero((is_singular | is_at_bound) & (self.minimum.loss < np.inf))
        if not len(indices):
            return False
        coef, auxiliary, variance_parameters = np.split(point[indices], [self.size, -entry_count], axis=1)
        start_parts = [
            self._clip_secondary_predictors(indices, coef),
            np.maximum(auxiliary, marginal.initial_auxiliary),
            marginal.structure.compute_alternative_start(variance_parameters),
        ]
        return self._try_start(indices, np.hstack(start_parts))

    def try_alternative_predictors(self, indices: Int[np.ndarray, " restarted"]) -> bool:
        """Try each predictor's `alternative_starts` for the models in `indices`, and return whether any improved."""
        if not len(indices):
            return False
        marginal = self.marginal
        reference = marginal.reference
        has_improved = False
        for spec, coordinates in zip(marginal.likelihood.model.predictors, reference.predictor_slices):
            for constant, variance in spec.alternative_starts:
                predictors = [np.full(marginal.row_count, constant)] * len(reference.predictor_slices)
                coef = reference.minimum.copy()
                coef[coordinates] = reference.project_predictors(predictors)[coordinates]
                bounded = np.r_[marginal.initial_auxiliary, marginal.structure.compute_uncorrelated_start(variance)]
                has_improved |= self._try_start(indices, _append_bounded(self.subspaces.basis[indices] @ coef, bounded))
        return has_improved

    def find_recession_directions(self) -> RecessionDirections:
        """Return the directions along which each model's coefficients diverge at its minimum."""
        marginal = self.marginal
        if not marginal.likelihood.has_secondary_predictors:
            return RecessionDirections(self.subspaces.separated, None, np.zeros(self.model_count, bool))
        coef = np.nan_to_num(self.minimum.point[:, : self.size])
        block = marginal.glm_solver.rows.create_block(marginal.reference.q)
        directions = find_recession_directions(
            marginal.reference, block, marginal.likelihood, self.subspaces.basis, coef, None
        )
        return directions._replace(mean_directions=self.subspaces.separated)

    def _try_start(self, indices: np.ndarray, start: np.ndarray) -> bool:
        """Minimise the models in `indices` from `start`, keep the lower minima, and return whether there were any."""
        modes = np.zeros_like(self.modes)
        minimum = self.create_objective(modes).select(indices).minimize_from_cold_start(start)
        improved = indices[self.minimum.update_if_lower(indices, minimum)]
        self.modes[improved] = modes[improved]
        return len(improved) > 0

    def _fit_glm_coefficients(self, indices: np.ndarray) -> np.ndarray:
        """Return the coefficients of the models in `indices` without their random effects."""
        solution = self.marginal.create_damped_glm_solver().solve(self.subspaces.span.select(indices))
        return self._clip_secondary_predictors(indices, solution.point[:, : self.size])

    def _compute_constant_coefficients(self, indices: np.ndarray) -> np.ndarray:
        """Return the coefficients of the models in `indices` that come nearest to constant predictors."""
        glm_solver = self.marginal.glm_solver
        mean_predictor, *secondary_predictors = compute_constant_predictors(glm_solver.rows, glm_solver.likelihood)
        predictors = [mean_predictor - glm_solver.rows.offset, *secondary_predictors]
        return self.subspaces.basis[indices] @ self.marginal.reference.project_predictors(predictors)

    def _clip_secondary_predictors(self, indices: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Return the `coef` of the models in `indices` with each secondary predictor within its starting range.

        A predictor that diverges in one fit, such as the GLM's, need not diverge in another.
        """
        likelihood = self.marginal.likelihood
        if not likelihood.has_secondary_predictors:
            return coef
        basis = self.subspaces.basis[indices]
        clipped = self.marginal.reference.clip_secondary_predictors((coef[:, None] @ basis)[:, 0], likelihood)
        return (basis @ clipped[:, :, None])[:, :, 0]


def _append_bounded(
    coef: Float[np.ndarray, "models size"], bounded: Float[np.ndarray, " bounded"]
) -> Float[np.ndarray, "models parameters"]:
    """Return the points with each model's `coef` and the same `bounded` parameters."""
    return np.hstack([coef, np.tile(bounded, (len(coef), 1))])
