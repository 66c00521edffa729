"""The kernel of adaptive Gauss-Hermite quadrature for a GLMM with one scalar random effect, with its exact gradient.

A group's likelihood is the integral of `exp(-h(u)) / sqrt(2 pi)`, with `h(u) = sum(row losses) + u² / 2` and
eta = q c + z sigma u. The rule evaluates h at `center + scale * node`. The gradient allows for how the centre and the
scale move with the parameters, so it is that of the rule itself, however few its nodes.

The centre is the mode and the scale comes from its curvature, as in lme4. Where the rows' losses are not convex, as
under zero inflation, the integrand can be flat at its mode or have two, so there they are its mean and standard
deviation.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.runtime.backend import Array, get_namespace, segment_sum, while_loop
from jaxsel.runtime.jets import Jet, Order
from jaxsel.solvers.laplace.approximation import MIN_CURVATURE, MarginalLoss, is_needed_for_gradient
from jaxsel.solvers.laplace.modes import MixedParameters, find_modes, is_by_mean_predictor, split_point
from jaxsel.solvers.likelihood import Likelihood
from jaxsel.solvers.newton.auxiliary_loss import compute_auxiliary_loss
from jaxsel.solvers.newton.objective import KernelData, compute_row_losses
from jaxsel.solvers.random_effects.blocks import RandomEffectsMatrix
from jaxsel.solvers.random_effects.structure import EffectLayout, Grouping

_MIN_POINTS_FOR_MOMENTS = 7  # fewer nodes cannot estimate a variance reliably
_MAX_MOMENT_ITERATIONS = 40
_MOMENT_TOLERANCE = 1e-6  # of the centre and scale, in units of the scale; the loss is far less sensitive
_MIN_VARIANCE_RATIO = 0.1  # by which one iteration may shrink a rule that is too wide

GroupValues = Float[Array, "groups 1 models"]
NodeValues = Float[Array, "groups nodes models"]


class _Rule(NamedTuple):
    """The affine map from the standard nodes to each group's values of u."""

    center: GroupValues
    scale: GroupValues


class _Integral(NamedTuple):
    """A rule applied to each group's integrand."""

    loss: GroupValues
    probability: NodeValues  # each node's fraction of the integral
    effect: NodeValues  # u at each node
    row_losses: Jet  # at each node


class _AdaptationState(NamedTuple):
    iteration: Any  # an integer, which is traced in a compiled kernel
    has_changed: Any  # a boolean scalar
    rule: _Rule


@cache
def _compute_nodes(point_count: int) -> tuple[Float[np.ndarray, "nodes 1"], Float[np.ndarray, "nodes 1"]]:
    """Return `point_count` nodes, and the logs of their weights for an integrand that includes the normal density."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(point_count)
    return nodes[:, None], (np.log(weights / weights.sum()) + nodes**2 / 2)[:, None]


def _sum_nodes(values: Array) -> Array:
    return values.sum(1, keepdims=True)


class _Integrand:
    """The function h of every group, for a batch of models. Arrays have the axes (rows or groups, nodes, models)."""

    def __init__(
        self,
        parameters: MixedParameters,
        data: KernelData,
        effects: RandomEffectsMatrix,
        likelihood: Likelihood,
        point_count: int,
    ) -> None:
        self.xp = get_namespace(parameters.entries)
        self.parameters = parameters
        self.data = data
        self.likelihood = likelihood
        self.block = data.blocks._replace(y=data.blocks.y[:, None], trials=data.blocks.trials[:, None])
        self.weight = data.blocks.weight[:, None]
        self.group_index = effects.grouping.codes[0]
        self.group_count = effects.layout.sizes[0]
        self.z = effects.grouping.values[0][:, None]
        self.loading = self.z * parameters.entries[0]  # d eta / d u
        self.nodes, self.log_weights = _compute_nodes(point_count)

    def sum_rows(self, values: Float[Array, "rows nodes models"]) -> NodeValues:
        """Return each group's weighted sum of `values`."""
        return segment_sum(self.weight * values, self.group_index, self.group_count)

    def evaluate_rows(self, effect: NodeValues, order: int, is_needed: Callable[[Order], bool] = lambda _: True) -> Jet:
        """Return the rows' losses where u is `effect`, with the derivatives up to `order` that `is_needed` accepts."""
        mean_predictor, *secondary_predictors = (predictor[:, None] for predictor in self.parameters.fixed_predictors)
        predictors = [mean_predictor + self.loading * effect[self.group_index], *secondary_predictors]
        return compute_row_losses(
            self.likelihood, self.data, self.block, predictors, self.parameters.auxiliary, order, is_needed
        )

    def integrate(self, rule: _Rule, order: int) -> _Integral:
        """Apply `rule`, and keep the rows' derivatives up to `order` at its nodes."""
        xp = self.xp
        effect = rule.center + rule.scale * self.nodes
        row_losses = self.evaluate_rows(effect, order)
        log_terms = self.log_weights - self.sum_rows(row_losses.value) - effect**2 / 2
        log_terms = xp.where(xp.isnan(log_terms), -np.inf, log_terms)  # a mean outside its range has density 0
        max_log_term = log_terms.max(1, keepdims=True)
        terms = xp.exp(log_terms - max_log_term)
        total = _sum_nodes(terms)
        loss = -max_log_term - xp.log(total * rule.scale)
        return _Integral(loss=loss, probability=terms / total, effect=effect, row_losses=row_losses)

    def adapt_to_moments(self, initial_rule: _Rule) -> _Rule:
        """Iterate from `initial_rule` to the rule that matches its own estimates of the mean and deviation."""
        xp = self.xp

        def update_rule(state: _AdaptationState) -> _AdaptationState:
            rule = state.rule
            probability = self.integrate(rule, order=0).probability
            mean = _sum_nodes(probability * self.nodes)
            deviation = xp.sqrt(xp.maximum(_sum_nodes(probability * self.nodes**2) - mean**2, _MIN_VARIANCE_RATIO))
            return _AdaptationState(
                iteration=state.iteration + 1,
                has_changed=(xp.maximum(xp.abs(mean), xp.abs(deviation - 1)) > _MOMENT_TOLERANCE).any(),
                rule=_Rule(center=rule.center + rule.scale * mean, scale=rule.scale * deviation),
            )

        def is_unfinished(state: _AdaptationState) -> Array:
            return (state.iteration < _MAX_MOMENT_ITERATIONS) & state.has_changed

        initial_state = _AdaptationState(iteration=0, has_changed=xp.asarray(True), rule=initial_rule)
        return while_loop(is_unfinished, update_rule, initial_state, initial_rule.scale).rule

    def compute_weighted_slope(self, integral: _Integral) -> NodeValues:
        """Return dh / du at each node of `integral`, times that node's probability."""
        slope = self.sum_rows(integral.row_losses.derivative(0) * self.loading) + integral.effect
        return integral.probability * self.xp.where(integral.probability > 0, slope, 0)

    def differentiate_rows(self, integral: _Integral, node_weight: NodeValues) -> list[Array]:
        """Return each row's derivatives in `integral`, summed over the nodes with `node_weight`.

        They are by the predictors, the auxiliary parameters and sigma.
        """
        row_weight = node_weight[self.group_index]
        derivatives = integral.row_losses.gradient()
        derivatives.append(derivatives[0] * self.z * integral.effect[self.group_index])
        return [_sum_nodes(self.xp.where(row_weight != 0, row_weight * derivative, 0)) for derivative in derivatives]


def _integrate_at_moments(integrand: _Integrand, modes: GroupValues) -> tuple[GroupValues, list[Array]]:
    """Return each group's loss and each row's derivatives, for the rule at the mean and deviation of `integrand`.

    The rule satisfies E[node] = 0 and E[node² - 1] = 0. The Lagrange multipliers of these constraints make the loss
    stationary in the centre and the scale, and they only change each node's weight in the gradient.
    """
    row_losses = integrand.evaluate_rows(modes, 2, is_by_mean_predictor)
    curvature = 1 + integrand.sum_rows(row_losses.derivative(0, 0) * integrand.loading**2)
    rule = integrand.adapt_to_moments(_Rule(center=modes, scale=integrand.xp.maximum(curvature, 1) ** -0.5))
    integral = integrand.integrate(rule, order=1)
    weighted_slope = integrand.compute_weighted_slope(integral)
    nodes = integrand.nodes
    mean_constraint = nodes
    variance_constraint = nodes**2 - 1

    # The multipliers solve a 2 x 2 system, of the derivatives of the constraints and the loss by the centre and scale.
    mean_by_center = _sum_nodes(weighted_slope * mean_constraint)
    variance_by_center = _sum_nodes(weighted_slope * variance_constraint)
    mean_by_scale = _sum_nodes(weighted_slope * (nodes * mean_constraint))
    variance_by_scale = _sum_nodes(weighted_slope * (nodes * variance_constraint))
    loss_by_center = _sum_nodes(weighted_slope)
    loss_by_scale = _sum_nodes(weighted_slope * nodes) - 1 / rule.scale
    determinant = mean_by_center * variance_by_scale - variance_by_center * mean_by_scale
    mean_multiplier = (loss_by_center * variance_by_scale - variance_by_center * loss_by_scale) / determinant
    variance_multiplier = (mean_by_center * loss_by_scale - mean_by_scale * loss_by_center) / determinant

    correction = 1 - mean_multiplier * mean_constraint - variance_multiplier * variance_constraint
    return integral.loss, integrand.differentiate_rows(integral, integral.probability * correction)


def _integrate_at_modes(integrand: _Integrand, modes: GroupValues) -> tuple[GroupValues, list[Array]]:
    """Return each group's loss and each row's derivatives, for the rule at `modes` with the scale h''^(-1/2)."""
    loading = integrand.loading
    group_index = integrand.group_index
    row_losses = integrand.evaluate_rows(modes, 3, is_needed_for_gradient)
    curvature = 1 + integrand.sum_rows(row_losses.derivative(0, 0) * loading**2)
    third_derivative = integrand.sum_rows(row_losses.derivative(0, 0, 0) * loading**3)
    rule = _Rule(center=modes, scale=curvature**-0.5)
    integral = integrand.integrate(rule, order=1)
    weighted_slope = integrand.compute_weighted_slope(integral)

    # The loss depends on h'' at the mode through the scale, and on h' there through the mode itself.
    loss_by_curvature = (1 / rule.scale - _sum_nodes(weighted_slope * integrand.nodes)) * rule.scale**3 / 2
    loss_by_slope = -(_sum_nodes(weighted_slope) + loss_by_curvature * third_derivative) / curvature
    curvature_weight = loss_by_curvature[group_index]
    slope_weight = loss_by_slope[group_index]
    corrections = [
        slope_weight * loading * slope_derivative + curvature_weight * loading**2 * curvature_derivative
        for slope_derivative, curvature_derivative in zip(row_losses.gradient(0), row_losses.gradient(0, 0))
    ]
    loading_correction = slope_weight * row_losses.derivative(0)
    loading_correction = loading_correction + 2 * curvature_weight * loading * row_losses.derivative(0, 0)
    corrections.append(integrand.z * (corrections[0] * modes[group_index] + loading_correction))

    derivatives = integrand.differentiate_rows(integral, integral.probability)
    loss = integrand.xp.where(curvature < MIN_CURVATURE, -np.inf, integral.loss)
    return loss, [derivative + correction for derivative, correction in zip(derivatives, corrections)]


def integrate_by_quadrature(
    point: Float[Array, "parameters models"],
    initial_modes: Float[Array, "groups models"],
    data: KernelData,
    grouping: Grouping,
    *,
    likelihood: Likelihood,
    layout: EffectLayout,
    point_count: int,
) -> MarginalLoss:
    """Return the loss, gradient and modes at `point`, like `integrate_by_laplace`, by a rule of `point_count` nodes."""
    xp = get_namespace(point)
    effects = RandomEffectsMatrix(layout=layout, grouping=grouping)
    parameters = split_point(point, data, likelihood)
    (modes,), has_converged = find_modes(parameters, initial_modes, data, effects, likelihood)
    integrand = _Integrand(parameters, data, effects, likelihood, point_count)
    if not likelihood.is_convex and point_count >= _MIN_POINTS_FOR_MOMENTS:
        group_losses, derivatives = _integrate_at_moments(integrand, modes[:, None])
    else:
        group_losses, derivatives = _integrate_at_modes(integrand, modes[:, None])
        group_losses = xp.where(has_converged, group_losses, np.nan)
    loss = group_losses.sum((0, 1))
    gradient = xp.concatenate(data.blocks.sum_gradients([derivative[:, 0] for derivative in derivatives], likelihood))
    if likelihood.auxiliary_count:
        response_loss, response_gradient, _ = compute_auxiliary_loss(
            likelihood, data.response_values, data.response_mean, parameters.auxiliary, 1
        )
        loss = loss + response_loss
        gradient = gradient + xp.pad(response_gradient, [(data.blocks.q.shape[1], 1), (0, 0)])
    return MarginalLoss(loss=loss, gradient=gradient, modes=modes)
