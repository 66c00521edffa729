"""The robust method: damped Newton steps in each model's orthonormal basis, from several starts if need be.

A *point* holds a model's coefficients in that basis, then the working auxiliary parameters. The model axis is first.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.runtime.backend import map_kernel
from jaxsel.runtime.optimize.host import OptimizerOptions, OptimizerResult, minimize
from jaxsel.runtime.optimize.newton import (
    ObjectiveEvaluation,
    expand_lower_bounds,
    invert_with_pivots,
    profile_hessian,
    restrict_hessian,
)
from jaxsel.solvers.basis import OrthonormalBasis
from jaxsel.solvers.fits import Status
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.objective import compute_row_losses, evaluate_in_subspaces, needs_fisher_information
from jaxsel.solvers.newton.reference import ReferenceFit, WeightedRows
from jaxsel.solvers.newton.separation import (
    Directions,
    RecessionDirections,
    compute_finite_covariance,
    find_recession_directions,
    project_on_empty_slots,
)
from jaxsel.solvers.newton.starts import Basis, Start, StartGenerator
from jaxsel.solvers.stragglers import StragglerDispatcher

_NUMPY_BATCH_ENTRIES = 2**15  # rows of a block times models, so that the arrays stay in cache
_KERNEL_LANES = 32
_MIN_KERNEL_MODELS = _KERNEL_LANES // 4  # NumPy evaluates fewer stragglers sooner than the padded kernel

_MAX_ITERATIONS = 200
_LOSS_TOLERANCE_FACTOR = 30  # times the loss's rounding error
_MIN_RESTART_GAIN = 1e-7  # the log-likelihood by which a later start must beat an earlier one
_NONSMOOTH_START_COUNT = 2  # for a fit that ends where the response loss may have many minima
_MAX_REGULAR_VARIANCE = 30  # relative to the reference's; a fit with a larger one is tested for separation

# Newton's method is slow along a bound that the mean can reach, so such fits soon switch to a barrier method.
_MAX_ITERATIONS_BEFORE_BARRIER = 12
_BARRIER_WEIGHTS = 10.0 ** -np.arange(1, 10, 2)
_TOLERANCE_SCALE_PER_BARRIER = 1e3  # times the barrier's weight and the response's mean
_INTERIOR_TEST_ITERATIONS = 2

Points = Float[np.ndarray, "models parameters"]


class HostEvaluation(NamedTuple):
    """An `objective.Evaluation` in each model's basis, with the model axis first."""

    loss: Float[np.ndarray, " models"]
    deviance: Float[np.ndarray, " models"]
    pearson: Float[np.ndarray, " models"]
    gradient: Float[np.ndarray, "models parameters"]
    hessian: Float[np.ndarray, "models size size"]
    auxiliary_hessian: Float[np.ndarray, "models auxiliary parameters"]

    def assemble_hessian(self) -> Float[np.ndarray, "models parameters parameters"]:
        """Return the Hessian of all parameters, as a new array."""
        cross_block = self.auxiliary_hessian[:, :, : self.hessian.shape[1]]
        coefficient_rows = np.concatenate([self.hessian, cross_block.mT], 2)
        return np.concatenate([coefficient_rows, self.auxiliary_hessian], 1)


class Solution(NamedTuple):
    """The fits of a batch, in each model's basis.

    Attributes:
        point: The best point from all starts.
        evaluation: The evaluation there, for the covariance.
        inverse: The coefficients' inverse Hessian, which is 0 in the `undetermined` directions.
        undetermined: The directions that the data do not determine.
        status: How each fit ended.
        separated: Those of the directions along which the mean's predictor diverges.
    """

    point: Points
    evaluation: HostEvaluation
    inverse: Float[np.ndarray, "models size size"]
    undetermined: Directions
    status: Int[np.ndarray, " models"]
    separated: Directions


class _Minima(NamedTuple):
    """Each model's point, its loss, which is infinite without convergence, and its status."""

    point: Points
    loss: Float[np.ndarray, " models"]
    status: Int[np.ndarray, " models"]


@dataclass(frozen=True)
class DampedNewtonSolver:
    """The solver of one batch of models of `rows`, in the coordinates of `reference`.

    Attributes:
        dispatcher: Chooses the backend of each evaluation in `solve`. The default always chooses NumPy.
        is_multimodal: Whether the likelihood may have several maxima, and so needs more starts.
    """

    rows: WeightedRows
    likelihood: Likelihood
    reference: ReferenceFit
    dispatcher: StragglerDispatcher = field(default_factory=lambda: StragglerDispatcher(compiled=False))
    is_multimodal: bool = False

    def solve(self, span: OrthonormalBasis, start: Points | None = None) -> Solution:
        """Fit the models of `span`, from `start` alone if it is given."""
        basis = span.basis.mT
        point, _, status = self._find_best_minima(basis, start)
        evaluation = self._dispatch_evaluation(self.reference, basis, point, for_covariance=True)
        has_failed = status == Status.FAILED
        hessian = self._profile_hessian(evaluation, point) + project_on_empty_slots(basis)
        hessian[has_failed] = np.eye(basis.shape[1])
        with np.errstate(all="ignore"):
            inverse, min_pivot = invert_with_pivots(hessian)

        undetermined = np.zeros(inverse.shape)
        separated = np.zeros(inverse.shape)
        is_irregular = ~((inverse.diagonal(axis1=1, axis2=2) < _MAX_REGULAR_VARIANCE).all(1) & (min_pivot > 0))
        if self._can_diverge and is_irregular.any():
            recession = self._find_recession(basis[is_irregular], point[is_irregular], evaluation.loss[is_irregular])
            inverse[is_irregular], undetermined[is_irregular], status[is_irregular] = compute_finite_covariance(
                hessian[is_irregular], recession, status[is_irregular]
            )
            separated[is_irregular] = recession.mean_directions
        status[has_failed | ~np.isfinite(evaluation.loss) | ~np.isfinite(inverse).all((1, 2))] = Status.FAILED
        return Solution(
            point=point,
            evaluation=evaluation,
            inverse=inverse,
            undetermined=undetermined,
            status=status,
            separated=separated,
        )

    def evaluate(
        self, reference: ReferenceFit, basis: Basis, point: Points, for_covariance: bool, compiled: bool = False
    ) -> HostEvaluation:
        """Return `evaluate_in_subspaces` on the data of `reference`, at each model's `point` in its `basis`."""
        block_length = reference.data.blocks.y.shape[1]
        outputs = map_kernel(
            evaluate_in_subspaces,
            (point, basis),
            (reference.data,),
            lanes=_KERNEL_LANES if compiled else max(_NUMPY_BATCH_ENTRIES // block_length, 1),
            compiled=compiled,
            likelihood=self.likelihood,
            # Where the flag has no effect, one compiled kernel serves both values.
            for_covariance=for_covariance and needs_fisher_information(self.likelihood),
        )
        return HostEvaluation._make(outputs)

    def _dispatch_evaluation(
        self, reference: ReferenceFit, basis: Basis, point: Points, for_covariance: bool
    ) -> HostEvaluation:
        """Return `evaluate` on the backend that the dispatcher chooses."""
        compiled = self.dispatcher.should_use_kernel(len(point), _MIN_KERNEL_MODELS)
        return self.evaluate(reference, basis, point, for_covariance, compiled)

    @cached_property
    def _loss_rounding(self) -> float:
        return self.likelihood.model.estimate_loss_rounding(self.rows.outcome)

    @property
    def _can_diverge(self) -> bool:
        """Whether the loss can approach its infimum as the estimates go to infinity."""
        return self.likelihood.model.link.saturates or self.likelihood.has_secondary_predictors

    @cached_property
    def _has_reachable_bound(self) -> bool:
        """Whether a response lies on a bound of the mean that has a finite predictor."""
        model = self.likelihood.model
        attained_bounds = np.intersect1d(model.mean_bounds, self.rows.outcome.y)
        with np.errstate(all="ignore"):
            return bool(np.isfinite(model.link.apply(attained_bounds)).any())

    def _compute_loss_unit(self, loss: Float[np.ndarray, " models"]) -> Float[np.ndarray, " models"]:
        """Return the change in `loss` for one unit of log-likelihood: any profiled dispersion, or else 1."""
        if not self.likelihood.properties.profiles_dispersion:
            return np.ones(len(loss))
        return 2 * np.maximum(loss, self._loss_rounding) / len(self.rows.x)

    def _compute_shared_loss(self, coef: Float[np.ndarray, " coordinates"]) -> float:
        """Return the loss at the shared coordinates `coef` and the reference's auxiliary parameters."""
        point = np.r_[1, self.reference.auxiliary]
        return self.evaluate(self.reference, coef[None, None], point[None], for_covariance=False).loss[0]

    def _find_best_minima(self, basis: Basis, start: Points | None) -> _Minima:
        """Return the lowest minimum of each model of `basis`, from `start` or else from the generated starts."""
        model_count, size, _ = basis.shape
        generator = StartGenerator(self.rows, self.likelihood, self.reference, self.is_multimodal)
        starts: Iterable[Start] = (
            generator.generate_starts(basis, self._compute_shared_loss) if start is None else [Start(point=start)]
        )
        required_count = generator.count_required_starts()
        best = _Minima(
            point=np.zeros((model_count, size + len(self.reference.auxiliary))),
            loss=np.full(model_count, np.inf),
            status=np.full(model_count, Status.FAILED),
        )
        for attempt, (points, max_loss) in enumerate(starts):
            has_no_minimum = best.status == Status.FAILED
            needs_start = has_no_minimum | (attempt < required_count)
            if attempt < _NONSMOOTH_START_COUNT:
                auxiliary = best.point[:, size:].T
                needs_start |= self.likelihood.count_failing_rules(auxiliary, self.reference.data.response_mean) > 0
            indices = np.flatnonzero(needs_start)
            if not len(indices):
                break
            minima = self._try_start(basis[indices], points[indices], max_loss, has_no_minimum[indices])
            min_gain = _MIN_RESTART_GAIN * self._compute_loss_unit(np.where(minima.loss < np.inf, minima.loss, 0))
            is_better = minima.loss < best.loss[indices] - min_gain
            for best_values, values in zip(best, minima):
                best_values[indices[is_better]] = values[is_better]
        return best

    def _try_start(self, basis: Basis, start: Points, max_loss: float, has_no_minimum: np.ndarray) -> _Minima:
        """Return the minima from `start`. Near a reachable bound, the models in `has_no_minimum` may use a barrier."""
        max_iterations = _MAX_ITERATIONS_BEFORE_BARRIER if self._has_reachable_bound else _MAX_ITERATIONS
        point, loss = self._minimize(basis, start, max_initial_loss=max_loss, max_iterations=max_iterations)
        status = np.full(len(start), Status.OK)
        if self._has_reachable_bound and max_loss == np.inf:
            mask = (loss == np.inf) & has_no_minimum
            if mask.any():
                point[mask], loss[mask], status[mask] = self._follow_barrier_path(basis[mask], start[mask])
        return _Minima(point=point, loss=loss, status=status)

    def _follow_barrier_path(self, basis: Basis, point: Points) -> _Minima:
        """Return the limit of the minima from `point` under ever weaker barriers, which is usually on the boundary."""
        for barrier_weight in _BARRIER_WEIGHTS:
            point, loss = self._minimize(basis, point, barrier_weight=float(barrier_weight))
        interior = self._minimize(basis, point, max_iterations=_INTERIOR_TEST_ITERATIONS)
        is_interior = interior.loss < np.inf
        return _Minima(
            point=np.where(is_interior[:, None], interior.point, point),
            loss=loss,
            status=np.where(is_interior, Status.OK, Status.BOUNDARY),
        )

    def _minimize(
        self,
        basis: Basis,
        start: Points,
        *,
        barrier_weight: float = 0.0,
        max_initial_loss: float = np.inf,
        max_iterations: int = _MAX_ITERATIONS,
    ) -> OptimizerResult:
        """Run the host optimiser from `start`.

        Shrinking the response by `barrier_weight` moves it off its bounds, which acts as a logarithmic barrier.
        """
        size = basis.shape[1]
        empty_slot_curvature = project_on_empty_slots(basis)
        reference = self.reference.shrink_response(barrier_weight) if barrier_weight else self.reference
        # The effect of a barrier is proportional to its weight, so the tolerances must be too.
        tolerance_scale = min(_TOLERANCE_SCALE_PER_BARRIER * barrier_weight * self.rows.response_mean, 1) or 1

        def evaluate_objective(indices: np.ndarray, point: np.ndarray) -> ObjectiveEvaluation:
            evaluation = self._dispatch_evaluation(reference, basis[indices], point, for_covariance=False)
            hessian = evaluation.assemble_hessian()
            hessian[:, :size, :size] += empty_slot_curvature[indices]
            return ObjectiveEvaluation(
                loss=evaluation.loss,
                gradient=evaluation.gradient,
                hessian=hessian,
                unit=tolerance_scale * self._compute_loss_unit(evaluation.loss),
            )

        options = OptimizerOptions(
            max_iterations=max_iterations,
            loss_tolerance=_LOSS_TOLERANCE_FACTOR * self._loss_rounding,
            max_initial_loss=max_initial_loss,
            extrapolate_steps=self._can_diverge,
        )
        return minimize(evaluate_objective, start, options, self.likelihood.lower_bounds)

    def _profile_hessian(self, evaluation: HostEvaluation, point: Points) -> Float[np.ndarray, "models size size"]:
        """Return the coefficients' Hessian at `point`, with the auxiliary parameters off their bounds profiled out."""
        if not (self.likelihood.properties.uses_observed_information and self.likelihood.auxiliary_count):
            return evaluation.hessian
        is_free = point > expand_lower_bounds(point, self.likelihood.lower_bounds)
        return profile_hessian(restrict_hessian(evaluation.assemble_hessian(), is_free), evaluation.hessian.shape[1])

    def _find_recession(self, basis: Basis, point: Points, loss: Float[np.ndarray, " models"]) -> RecessionDirections:
        """Return the recession directions of the fits at `point`, which have this `loss`."""
        size = basis.shape[1]
        block = self.rows.create_block(self.reference.q)
        unit = self._compute_loss_unit(loss)

        @np.errstate(all="ignore")
        def compute_sensitivity(models: slice, predictors: list[np.ndarray]) -> np.ndarray:
            auxiliary = point[models, size:].T
            row_loss = compute_row_losses(self.likelihood, self.reference.data, block, predictors, auxiliary, 2)
            return block.weight * (np.abs(row_loss.derivative(0)) + np.abs(row_loss.derivative(0, 0))) / unit[models]

        return find_recession_directions(
            self.reference,
            block,
            self.likelihood,
            basis,
            point[:, :size],
            compute_sensitivity if self.likelihood.model.link.saturates else None,
        )
