"""Find a GLMM's conditional modes: the u that minimises `sum(row losses) + |u|² / 2`, where eta = q c + Z L u."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.runtime.backend import Array, get_namespace, while_loop
from jaxsel.runtime.jets import Order
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.objective import KernelData, compute_row_losses
from jaxsel.solvers.random_effects.blocks import Blocks, RandomEffectsMatrix, Vector, add_arrays
from jaxsel.solvers.random_effects.factorization import BlockFactorization

_MAX_ITERATIONS = 60

# A step's length is its largest change in a predictor. That is absolute if the link saturates, in standard deviations
# of the response if the predictor is a location, and otherwise relative.
_STEP_TOLERANCE = 2e-5  # the error after such a step is about its square
_MAX_UNDAMPED_STEP_LENGTH = 0.5
_MAX_NEWTON_STEP_LENGTH = 1.0  # on a non-convex loss, a longer step is replaced by a convexified one
_MIN_CONVEXIFIED_STEP_LENGTH = 0.2  # after a shorter convexified step, Newton steps resume

_MAX_DOMAIN_ITERATIONS = 6
_DOMAIN_MARGIN = 0.05  # the target of a predictor that is not positive, as a fraction of the mean absolute predictor
_DOMAIN_PENALTY = 1e6  # the weight of that target, relative to the prior on u


class MixedParameters(NamedTuple):
    """The parts of a point, for a batch of models. The model axis is last."""

    fixed_predictors: list[Float[Array, "rows models"]]  # the mean's without its random effects, then any other
    auxiliary: Float[Array, "auxiliary models"]  # on the working scale
    entries: Float[Array, "entries models"]  # of the covariance factor L

    def compute_predictors(self, effects: RandomEffectsMatrix, modes: Vector) -> list[Float[Array, "rows models"]]:
        """Return every predictor, with Z L `modes` added to the mean's."""
        mean_predictor, *secondary_predictors = self.fixed_predictors
        return [mean_predictor + effects.matvec(effects.apply_factor(self.entries, modes)), *secondary_predictors]


class _NewtonState(NamedTuple):
    iteration: Any  # an integer, which is traced in a compiled kernel
    step_length: Float[Array, " models"]
    modes: Vector
    should_convexify: Bool[Array, " models"]  # whether the next step leaves out the rows of negative curvature


class _DomainState(NamedTuple):
    iteration: Any
    modes: Vector
    predictor: Float[Array, "rows models"]


def may_be_indefinite(likelihood: Likelihood) -> bool:
    """Return whether a row's loss under `likelihood` may have negative curvature in the mean's predictor."""
    return likelihood.properties.uses_observed_information or not likelihood.is_convex


def is_by_mean_predictor(order: Order) -> bool:
    """Return whether the derivative of this `order` involves no variable but the mean's predictor."""
    return not any(order[1:])


def split_point(point: Float[Array, "parameters models"], data: KernelData, likelihood: Likelihood) -> MixedParameters:
    """Split `point`, and convert its coefficients to the predictors of the rows of `data`."""
    coefficient_count = data.blocks.q.shape[1]
    entries_start = coefficient_count + likelihood.auxiliary_count
    return MixedParameters(
        fixed_predictors=data.blocks.compute_predictors(point[:coefficient_count], likelihood),
        auxiliary=point[coefficient_count:entries_start],
        entries=point[entries_start:],
    )


def factorize_hessian(
    effects: RandomEffectsMatrix, parameters: MixedParameters, curvature: Float[Array, " rows #models"]
) -> tuple[Blocks, BlockFactorization]:
    """Return Z'WZ and the factorisation of I + L'Z'WZL, where W holds the rows' `curvature`."""
    curvature = get_namespace(parameters.entries).broadcast_to(curvature, parameters.fixed_predictors[0].shape)
    cross_products = effects.compute_cross_products(curvature)
    return cross_products, BlockFactorization(effects, parameters.entries, cross_products)


def find_modes(
    parameters: MixedParameters,
    initial_modes: Float[Array, "modes models"],
    data: KernelData,
    effects: RandomEffectsMatrix,
    likelihood: Likelihood,
) -> tuple[Vector, Bool[Array, " models"]]:
    """Return the modes that damped Newton steps reach from `initial_modes`, and a mask of the converged models."""
    xp = get_namespace(initial_modes)

    def take_step(state: _NewtonState) -> _NewtonState:
        return _take_newton_step(state, parameters, data, effects, likelihood)

    def is_unfinished(state: _NewtonState) -> Array:
        return (state.iteration < _MAX_ITERATIONS) & (state.step_length > _STEP_TOLERANCE).any()

    model_count = initial_modes.shape[1]
    modes = xp.split(initial_modes, np.cumsum(effects.layout.sizes)[:-1])
    if not likelihood.model.link.saturates and likelihood.model.mean_bounds[0] == 0:
        modes = _move_into_domain(parameters, modes, effects)
    initial_state = _NewtonState(
        iteration=0,
        step_length=xp.full(model_count, np.inf),
        modes=modes,
        should_convexify=xp.zeros(model_count, bool),
    )
    final_state = while_loop(is_unfinished, take_step, initial_state, initial_modes)
    return final_state.modes, final_state.step_length <= _STEP_TOLERANCE


def _take_newton_step(
    state: _NewtonState,
    parameters: MixedParameters,
    data: KernelData,
    effects: RandomEffectsMatrix,
    likelihood: Likelihood,
) -> _NewtonState:
    """Return `state` after one damped step along -inv(I + L'Z'WZL) (L'Z' slope + u)."""
    entries = parameters.entries
    xp = get_namespace(entries)
    block = data.blocks
    is_convexified = state.should_convexify
    predictors = parameters.compute_predictors(effects, state.modes)
    rows = compute_row_losses(likelihood, data, block, predictors, parameters.auxiliary, 2, is_by_mean_predictor)
    loss_gradient = effects.apply_factor(entries, effects.rmatvec(block.weight * rows.derivative(0)), transposed=True)
    curvature = block.weight * rows.derivative(0, 0)
    if may_be_indefinite(likelihood):
        curvature = xp.where(is_convexified & (curvature < 0), 0, curvature)
    _, factorization = factorize_hessian(effects, parameters, curvature)
    step = factorization.solve([gradient + modes for gradient, modes in zip(loss_gradient, state.modes)])

    # These losses are self-concordant, so a step with this damping always decreases them.
    effect_step = effects.apply_factor(entries, step)
    if likelihood.model.link.saturates:
        length = _bound_predictor_change(effects, effect_step)
        damping = xp.log1p(length) / length
    elif likelihood.properties.is_location:
        natural = likelihood.convert_to_natural(parameters.auxiliary, data.response_mean)
        information = likelihood.model.compute_information(block.trials, predictors, natural)[0]
        length = (abs(effects.matvec(effect_step)) * information**0.5).max(0)
        damping = xp.log1p(length) / length
    else:
        length = abs(effects.matvec(effect_step) / predictors[0]).max(0)
        damping = 1 / (1 + length)
    damping = xp.where(length < _MAX_UNDAMPED_STEP_LENGTH, 1, damping)

    should_convexify = is_convexified
    if may_be_indefinite(likelihood):
        is_rejected = ~is_convexified & ~((length < _MAX_NEWTON_STEP_LENGTH) & (factorization.min_curvature > 0))
        step = [xp.where(is_rejected, 0, part) for part in step]
        damping = xp.where(is_rejected, 0, damping)
        must_continue = is_rejected | (is_convexified & (length > 0))
        should_convexify = is_rejected | (is_convexified & (length > _MIN_CONVEXIFIED_STEP_LENGTH))
        length = xp.where(xp.isnan(rows.value).any(0), np.nan, xp.where(must_continue, np.inf, length))
    return _NewtonState(
        iteration=state.iteration + 1,
        step_length=length,
        modes=[part - damping * change for part, change in zip(state.modes, step)],
        should_convexify=should_convexify,
    )


def _bound_predictor_change(effects: RandomEffectsMatrix, step: Vector) -> Float[Array, " models"]:
    """Return an upper bound on the largest absolute entry of Z `step`."""
    return add_arrays([abs(part).max(0) * abs(values).max() for part, values in zip(step, effects.grouping.values)])


def _move_into_domain(parameters: MixedParameters, modes: Vector, effects: RandomEffectsMatrix) -> Vector:
    """Change `modes` so that every predictor is positive, as the identity, inverse and square-root links require.

    Modes from the previous point may violate that at a valid new point. Each iteration raises the violating rows by the
    smallest change in u.
    """
    entries = parameters.entries
    xp = get_namespace(entries)

    def create_state(iteration: Any, modes: Vector) -> _DomainState:
        predictor = parameters.compute_predictors(effects, modes)[0]
        return _DomainState(iteration=iteration, modes=modes, predictor=predictor)

    def take_step(state: _DomainState) -> _DomainState:
        mean_size = xp.abs(state.predictor).mean(0)
        weight = (state.predictor <= 0) * (_DOMAIN_PENALTY / mean_size**2)
        violation = weight * (_DOMAIN_MARGIN * mean_size - state.predictor)
        _, factorization = factorize_hessian(effects, parameters, weight)
        step = factorization.solve(effects.apply_factor(entries, effects.rmatvec(violation), transposed=True))
        return create_state(state.iteration + 1, [part + change for part, change in zip(state.modes, step)])

    def is_unfinished(state: _DomainState) -> Array:
        return (state.iteration < _MAX_DOMAIN_ITERATIONS) & (state.predictor <= 0).any()

    return while_loop(is_unfinished, take_step, create_state(0, modes), entries).modes
