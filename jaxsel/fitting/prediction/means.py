"""The mean that a set of models predicts on each scale, with its standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from jaxsel.design.design import PredictionRows
from jaxsel.fitting.averaging.estimates import (
    MAX_UNDETERMINED_SHARE,
    AveragedEstimates,
    Estimate,
    compute_unusable_squared_norm,
)
from jaxsel.fitting.averaging.pooling import PooledEstimate, RunningMoments
from jaxsel.fitting.prediction.group_effects import choose_batch_size, compute_group_effects
from jaxsel.fitting.prediction.observations import InflationProbability, compute_observation_moments
from jaxsel.fitting.problem import Problem
from jaxsel.models.links import LINKS, Link
from jaxsel.models.zero_inflation import INFLATION
from jaxsel.runtime.jets import Jet, create_variables
from jaxsel.solvers.fits import ParameterEstimates

SCALES = ["response", "link", "conditional", "inflation"]
OBSERVATION = "observation"  # in place of a scale: the mean and standard deviation of a new observation
# Adds up a function of (weights, estimates, term mask) over batches of models. One model needs no term mask.
OverModels = Callable[[Callable[..., Any]], Any]
_PredictorKey = tuple[int, ...]  # the index of one predictor, or the indices of two that are summed

_MEAN_LIMIT_TOLERANCE = 1e-8  # relative to a count of 1, or to a continuous response's mean
_SECONDARY_LIMIT_TOLERANCE = 1e-5  # on the scale of a secondary predictor's inverse link
_MAX_UNDETERMINED_GRADIENT_SHARE = 1e-6  # above MAX_UNDETERMINED_SHARE, because a gradient is itself estimated


class MeanRange(NamedTuple):
    """The range of a mean. A mean within a positive `tolerance` of `lower` or `upper` has reached that bound."""

    link: Link
    lower: float
    upper: float
    tolerance: float

    def is_reached(self, mean: np.ndarray) -> np.ndarray:
        """Return whether each `mean` is at a bound."""
        return ((mean - self.lower < self.tolerance) | (self.upper - mean < self.tolerance)) & (self.tolerance > 0)

    def compute_interval_ends(self, estimate: Estimate, se_multiples: np.ndarray) -> np.ndarray:
        """Return the means `se_multiples` standard errors from `estimate`, measured on the link scale."""
        link = self.link
        eta = link.apply(estimate.value)
        ends = eta + se_multiples * estimate.se / link.compute_mean_and_slope(eta)[1]
        if not link.saturates and not link.is_identity:  # these links have a pole or an extremum at 0
            ends = np.where(ends * eta <= 0, np.copysign(0, eta), ends)
        has_diverged = self.is_reached(estimate.value) & (estimate.se < self.tolerance)
        bounds = np.where(se_multiples < 0, self.lower, self.upper)
        return np.where(has_diverged, bounds, link.inverse(ends)).clip(self.lower, self.upper)


def list_scales(problem: Problem) -> list[str]:
    """Return the prediction scales of `problem`: the common ones, and one for each of its linear predictors."""
    return list(dict.fromkeys([*SCALES, *(spec.scale for spec in problem.family.predictors)]))


def get_mean_range(problem: Problem, scale: str) -> MeanRange:
    """Return the link and the range of the predictions of `problem` on `scale`."""
    if scale == "link":
        return MeanRange(link=LINKS["identity"], lower=-np.inf, upper=np.inf, tolerance=0)
    for spec in (*problem.family.predictors[1:], INFLATION):  # every model has the scale "inflation"
        if spec.scale == scale:
            lower, upper = spec.link.inverse_range
            tolerance = _SECONDARY_LIMIT_TOLERANCE if spec.link.saturates else 0
            return MeanRange(link=spec.link, lower=lower, upper=upper, tolerance=tolerance)
    lower, upper = problem.family.mean_bounds
    tolerance = 0
    if problem.link.saturates and problem.capabilities.has_zeros:
        tolerance = _MEAN_LIMIT_TOLERANCE * (1 if problem.capabilities.is_discrete else problem.outcome.y.mean())
    return MeanRange(link=problem.link, lower=lower, upper=upper, tolerance=tolerance)


class _Means(NamedTuple):
    """Predictions on one scale, as arrays of shape (models, rows)."""

    value: np.ndarray
    variance: np.ndarray
    is_estimable: np.ndarray


class _Predictor(NamedTuple):
    """A linear predictor, as arrays that broadcast to (models, rows)."""

    value: np.ndarray
    variance: np.ndarray
    undetermined_norm: np.ndarray  # the squared norm of each row along the directions that the data do not determine


class _Block(NamedTuple):
    """Each predictor of some `models` at some `rows`, and the sum of each pair, which gives their covariance."""

    models: slice
    rows: slice
    predictors: dict[_PredictorKey, _Predictor]


@np.errstate(all="ignore")
def average_means(
    averaged: AveragedEstimates,
    over_models: OverModels,
    points: PredictionRows,
    scales: Sequence[str],
    sizes: np.ndarray,
) -> list[PooledEstimate]:
    """Return the average at `points` on each of `scales`, from at most one pass over the models.

    A new observation is the average of `sizes` trials. Errors include those of the random effects in `points`.
    """
    problem = averaged.problem
    row_count = len(points.x)
    sizes = np.broadcast_to(sizes, row_count)
    if scales == [INFLATION.scale] and all(spec.scale != INFLATION.scale for spec in problem.family.predictors):
        return [PooledEstimate(Estimate(*np.zeros((2, row_count))), np.zeros(row_count))]
    if points.random or not all(_is_linear_in_coefficients(problem, scale) for scale in scales):
        return _average_by_model(averaged, over_models, points, scales, sizes)
    eta, se = averaged.compute_linear_predictor(points.x)
    averages = []
    for scale in scales:
        scale_se = (
            np.sqrt(se**2 + averaged.moments.auxiliary_parameters[0] / sizes) if scale == OBSERVATION else se.copy()
        )
        averages.append(PooledEstimate(Estimate(eta + points.offset, scale_se), np.zeros(row_count)))
    if averaged.has_undetermined_directions:
        scaling = problem.scaling
        share = averaged.compute_undetermined_share(scaling.standardize(points.x) * scaling.is_mean_column)
        if (rows := averaged.needs_exclusion_pass(share)).any():
            subset = points._replace(x=points.x[rows], offset=points.offset[rows])
            for average, exact in zip(averages, _average_by_model(averaged, over_models, subset, scales, sizes[rows])):
                average.assign(rows, exact)
    return averages


def _is_linear_in_coefficients(problem: Problem, scale: str) -> bool:
    """Return whether the average on `scale` follows from the moments of the mean's coefficients."""
    if scale == OBSERVATION:
        return problem.capabilities.is_least_squares
    return _list_dependencies(problem, scale) == [0] and get_mean_range(problem, scale).link.is_identity


def _list_dependencies(problem: Problem, scale: str) -> list[int]:
    """Return the indices of the linear predictors on which a prediction on `scale` depends."""
    if scale == "link":
        return [0]
    scales = [spec.scale for spec in problem.family.predictors]
    return [scales.index(scale)] if scale in scales else list(range(len(scales)))


def _average_by_model(
    averaged: AveragedEstimates,
    over_models: OverModels,
    points: PredictionRows,
    scales: Sequence[str],
    sizes: np.ndarray,
) -> list[PooledEstimate]:
    """Evaluate every model, because a link does not commute with the average, and random effects differ by model."""
    problem = averaged.problem
    parts = problem.design.coding.split_by_predictor(problem.scaling.standardize(points.x))
    squared_norms = [(part**2).sum(1) for part in parts]
    designs: dict[_PredictorKey, np.ndarray] = {(index,): part for index, part in enumerate(parts)}
    designs |= {(j, k): parts[j] + parts[k] for j, k in combinations(range(len(parts)), 2)}
    row_count = len(points.x)

    def avoids_unusable_columns(scale: str, has_term: np.ndarray, rows: slice) -> np.ndarray:
        indices = _list_dependencies(problem, scale)
        unusable_norm = sum(compute_unusable_squared_norm(problem, has_term, parts[k][rows]) for k in indices)
        return np.asarray(unusable_norm <= MAX_UNDETERMINED_SHARE * sum(squared_norms[k][rows] for k in indices))

    @np.errstate(all="ignore")
    def reduce_batch(
        weight: np.ndarray, estimates: ParameterEstimates, has_term: np.ndarray | None = None
    ) -> RunningMoments:
        has_term = averaged.importance[None] if has_term is None else has_term
        moments = RunningMoments.create_empty((len(scales), row_count))
        for block in _evaluate_predictors(problem, estimates, points, designs):
            models, rows = block.models, block.rows
            parameters = [parameter[models, None] for parameter in estimates.auxiliary_parameters]
            block_norms = [norm[rows] for norm in squared_norms]
            means = [_compute_means(problem, block, scale, block_norms, parameters, sizes[rows]) for scale in scales]
            value, variance, is_estimable = map(np.array, zip(*means))
            is_estimable &= np.isfinite(value)
            if not problem.scaling.is_usable.all():
                for index, scale in enumerate(scales):
                    is_estimable[index] &= avoids_unusable_columns(scale, has_term[models], rows)
            moments.accumulate(rows, RunningMoments.from_models(weight[models, None], value, variance, is_estimable))
        return moments

    average = over_models(reduce_batch).compute_average()
    return [average.select(index) for index in range(len(scales))]


def _evaluate_predictors(
    problem: Problem, estimates: ParameterEstimates, points: PredictionRows, designs: dict[_PredictorKey, np.ndarray]
) -> Iterator[_Block]:
    """Yield the predictors with the standardised rows in `designs`, with the offset and the random effects."""
    model_count, slot_count = estimates.coef.shape
    offset = points.offset + problem.scaling.response_shift
    terms = points.random if len(offset) else []
    batch_size = choose_batch_size(problem, slot_count, len(offset)) if terms else max(model_count, 1)
    mean_keys = [key for key in designs if 0 in key]  # only the mean's predictor has an offset and random effects
    for start in range(0, model_count, batch_size):
        batch = estimates.select(slice(start, start + batch_size))
        effects = compute_group_effects(problem, batch, terms, [designs[key] for key in mean_keys]) if terms else None
        for blocks in zip(*map(batch.predict_blocks, designs.values())):
            models, rows, _ = blocks[0]
            predictors = {key: _Predictor._make(fields) for key, (_, _, fields) in zip(designs, blocks)}
            for index, key in enumerate(mean_keys):
                value = predictors[key].value + offset[rows]
                variance = predictors[key].variance
                if effects is not None:
                    value = value + effects.value[models, rows]
                    variance = variance + effects.added_variances[index][models, rows]
                predictors[key] = predictors[key]._replace(value=value, variance=variance)
            stop = start + min(models.stop, len(batch.coef))
            yield _Block(models=slice(start + models.start, stop), rows=rows, predictors=predictors)


def _compute_means(
    problem: Problem,
    block: _Block,
    scale: str,
    squared_norms: list[np.ndarray],
    parameters: list[np.ndarray],
    sizes: np.ndarray,
) -> _Means:
    """Return the means of `block` on `scale`. `squared_norms` holds those of each predictor's standardised rows."""
    if scale == OBSERVATION:
        eta, eta_variance, _ = block.predictors[(0,)]
        inflation = _compute_inflation(problem, block)
        mean, variance = compute_observation_moments(problem, eta, eta_variance, inflation, parameters, sizes)
        is_estimable = _compute_means(problem, block, "response", squared_norms, parameters, sizes).is_estimable
        return _Means(value=mean, variance=variance, is_estimable=is_estimable)
    indices = _list_dependencies(problem, scale)
    if len(indices) > 1:
        return _combine_predictors(problem, block, squared_norms)

    (index,) = indices
    predictor = block.predictors[(index,)]
    mean_range = get_mean_range(problem, scale)
    mean, slope = mean_range.link.compute_mean_and_slope(predictor.value)
    is_determined = predictor.undetermined_norm <= MAX_UNDETERMINED_SHARE * squared_norms[index]
    is_estimable = is_determined | mean_range.is_reached(mean)  # a diverging predictor's mean has a limit
    return _Means(value=mean, variance=slope**2 * predictor.variance, is_estimable=is_estimable)


def _combine_predictors(problem: Problem, block: _Block, squared_norms: list[np.ndarray]) -> _Means:
    """Return the response's mean from all predictors of `block`, with its variance by the delta method.

    With the gradient g, Var(Σ gₖηₖ) = Σₖ gₖ (gₖ - Σ_{j≠k} gⱼ) Var(ηₖ) + Σ_{j<k} gⱼ gₖ Var(ηⱼ + ηₖ).
    """
    values = [block.predictors[(index,)].value for index in range(len(squared_norms))]
    mean = problem.family.compute_mean(create_variables(values, max_order=1))
    gradient = mean.gradient()
    factors: dict[_PredictorKey, Any] = {
        (k,): slope * (slope - sum(gradient[:k] + gradient[k + 1 :])) for k, slope in enumerate(gradient)
    }
    factors |= {(j, k): gradient[j] * gradient[k] for j, k in combinations(range(len(gradient)), 2)}
    variance: Any = sum(factor * block.predictors[key].variance for key, factor in factors.items())
    undetermined_norm = sum(factor * block.predictors[key].undetermined_norm for key, factor in factors.items())
    total_norm = sum(slope**2 * norm for slope, norm in zip(gradient, squared_norms))
    is_estimable = np.broadcast_to(undetermined_norm <= _MAX_UNDETERMINED_GRADIENT_SHARE * total_norm, mean.value.shape)
    if not is_estimable.all():
        conditional_mean, zero_probability = problem.family.compute_components(values)
        is_at_limit = get_mean_range(problem, "response").is_reached(conditional_mean)
        is_estimable = is_estimable | is_at_limit | (1 - zero_probability < _SECONDARY_LIMIT_TOLERANCE)
    return _Means(value=mean.value, variance=variance, is_estimable=is_estimable)


def _compute_inflation(problem: Problem, block: _Block) -> InflationProbability | None:
    """Return the probability of an extra zero in `block`, or None if the model has none."""
    if not problem.has_secondary_predictors:
        return None
    eta = block.predictors[(0,)]
    secondary = [block.predictors[(index,)] for index in range(1, len(problem.family.predictors))]
    jets = create_variables([predictor.value for predictor in secondary], max_order=1)
    _, probability = problem.family.compute_components([eta.value, *jets])
    if not isinstance(probability, Jet):
        return None
    covariance: Any = sum(
        slope * (block.predictors[0, index].variance - predictor.variance - eta.variance) / 2
        for index, (slope, predictor) in enumerate(zip(probability.gradient(), secondary), start=1)
    )
    return InflationProbability(value=probability.value, covariance=covariance)
