"""The optimiser inside compiled kernels: BFGS on a batch of problems, as one JAX loop.

All problems iterate in lockstep, and the problem axis is last. The loop uses gradients only, because losses are the
expensive part of a likelihood. It does not verify convergence: the caller follows it with a Newton step that does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.runtime.backend import Array

_MAX_ITERATIONS = 14
_BACKTRACKING_FACTOR = 0.3  # on the inverse Hessian, after a step to a non-finite gradient
_UPDATE_MARGIN = 100  # the inverse Hessian is updated until the decrement is this factor below the tolerance

# Maps the points and a cache to the projected gradients and the new cache.
GradientFunction = Callable[[Array, Array], tuple[Array, Array]]


class BfgsResult(NamedTuple):
    """Each problem's final point, its approximate inverse Hessian and the cache of its last accepted evaluation."""

    point: Float[Array, "size problems"]
    inverse_hessian: Float[Array, "size size problems"]
    cache: Float[Array, "cache_size problems"]


class _State(NamedTuple):
    iteration: Array
    point: Float[Array, "size problems"]
    gradient: Float[Array, "size problems"]
    negative_step: Float[Array, "size problems"]
    inverse_hessian: Float[Array, "size size problems"]
    cache: Float[Array, "cache_size problems"]


def multiply_symmetric(
    matrix: Float[Array, "size size problems"], vector: Float[Array, "size problems"]
) -> Float[Array, "size problems"]:
    """Return each problem's product of its symmetric `matrix` and its `vector`."""
    return (matrix * vector[:, None]).sum(0)


def minimize_bfgs(
    compute_gradient: GradientFunction,
    start: Float[Array, "size problems"],
    inverse_hessian: Float[Array, "size size problems"],
    lower: Float[np.ndarray, "size 1"],
    tolerance: Float[Array, "..."],
    cache: Float[Array, "cache_size problems"],
) -> BfgsResult:
    """Minimise each problem from `start` and `inverse_hessian`, until every Newton decrement is within `tolerance`.

    `compute_gradient(point, cache)` must return 0 for a parameter that is held at its bound in `lower`, and a
    non-finite gradient where the loss is undefined. `cache` passes warm starts, such as conditional modes, from one
    evaluation to the next.
    """
    import jax
    import jax.numpy as jnp

    def exceeds_tolerance(gradient: Array, negative_step: Array) -> Array:
        return (gradient * negative_step).sum(0) > tolerance

    def compute_negative_step(inverse: Array, gradient: Array, point: Array) -> Array:
        negative_step = multiply_symmetric(inverse, gradient)
        if not np.isfinite(lower).any():
            return negative_step
        return jnp.where((point <= lower) & (gradient == 0), 0, negative_step)

    def should_continue(state: _State) -> Array:
        return (state.iteration < _MAX_ITERATIONS) & exceeds_tolerance(state.gradient, state.negative_step).any()

    def take_step(state: _State) -> _State:
        trial_point = jnp.maximum(state.point - state.negative_step, lower)
        step = trial_point - state.point
        trial_gradient, trial_cache = compute_gradient(trial_point, state.cache)
        is_finite = jnp.isfinite(trial_gradient).all(0)
        is_informative = exceeds_tolerance(state.gradient, _UPDATE_MARGIN * state.negative_step)
        inverse = _update_inverse_hessian(state, step, trial_gradient - state.gradient, is_finite, is_informative)

        # By the trapezoidal rule, the loss falls if the directional derivatives at the two ends have a negative sum.
        is_accepted = is_finite & ((step * trial_gradient).sum(0) < -(step * state.gradient).sum(0))
        point = jnp.where(is_accepted, trial_point, state.point)
        gradient = jnp.where(is_accepted, trial_gradient, state.gradient)
        return _State(
            iteration=state.iteration + 1,
            point=point,
            gradient=gradient,
            negative_step=compute_negative_step(inverse, gradient, point),
            inverse_hessian=inverse,
            cache=jnp.where(is_accepted, trial_cache, state.cache),
        )

    initial_gradient, cache = compute_gradient(start, cache)
    initial_state = _State(
        iteration=0,
        point=start,
        gradient=initial_gradient,
        negative_step=compute_negative_step(inverse_hessian, initial_gradient, start),
        inverse_hessian=inverse_hessian,
        cache=cache,
    )
    final = jax.lax.while_loop(should_continue, take_step, initial_state)
    return BfgsResult(
        point=jnp.maximum(final.point - final.negative_step, lower),
        inverse_hessian=final.inverse_hessian,
        cache=final.cache,
    )


def _update_inverse_hessian(
    state: _State,
    step: Float[Array, "size problems"],
    gradient_change: Float[Array, "size problems"],
    is_finite: Bool[Array, " problems"],
    is_informative: Bool[Array, " problems"],
) -> Float[Array, "size size problems"]:
    """Return the BFGS update of the inverse Hessian H of `state`, for a `step` s and a `gradient_change` y.

        H <- c H + u s' + s u',  where u = (s (1 + c y'Hy / s'y) / 2 - c H y) / s'y

    The first iteration corrects the overall scale with c = s'y / y'Hy, and later ones have c = 1. H is shrunk outside
    `is_finite`, and is unchanged outside `is_informative` or where s'y is not positive.
    """
    import jax.numpy as jnp

    predicted_step = multiply_symmetric(state.inverse_hessian, gradient_change)
    curvature = (step * gradient_change).sum(0)
    predicted_curvature = (gradient_change * predicted_step).sum(0)
    is_updated = is_finite & (curvature > 0) & is_informative
    scale = jnp.where(is_updated & (state.iteration == 0), curvature / predicted_curvature, 1)
    scale = jnp.where(is_finite, scale, _BACKTRACKING_FACTOR)
    update = (step * (1 + scale * predicted_curvature / curvature) / 2 - scale * predicted_step) / curvature
    update = jnp.where(is_updated, update, 0)
    return scale * state.inverse_hessian + update[:, None] * step + step[:, None] * update
