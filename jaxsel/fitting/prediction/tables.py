"""Predictions of one model or of a weighted set of models, and their tables with intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.averaging.estimates import AveragedEstimates, Estimate
from jaxsel.fitting.averaging.pooling import PooledEstimate, pool_estimates, record_excluded_weight
from jaxsel.fitting.prediction.means import OBSERVATION, OverModels, average_means, get_mean_range, list_scales
from jaxsel.fitting.prediction.quantiles import PredictiveComponent, find_nonnegative_quantiles, find_real_quantiles
from jaxsel.fitting.problem import Problem


class PredictRequest(NamedTuple):
    """The arguments of a public `predict` method, and the critical value that they imply.

    Attributes:
        newdata: The table of rows to predict at, or None for the fitted rows.
        scale: One of `list_scales(problem)`.
        interval: "confidence" for the mean, or "prediction" for a new observation.
        level: The interval's coverage.
        groups: Whether to add the conditional modes of each row's groups.
        critical_value: The interval's half-width in standard errors: one value, or one for each row.
    """

    newdata: Any
    scale: str
    interval: str
    level: float
    groups: bool
    critical_value: float | np.ndarray

    @property
    def is_for_observation(self) -> bool:
        """Whether the interval is for a new observation."""
        return self.interval == "prediction"


class Prediction(NamedTuple):
    """The predictions of one problem's models. `averages` and `sizes` cover only the rows that are `is_complete`.

    Attributes:
        estimates: The models' averaged estimates.
        averages: The prediction on each required scale. Errors include those of the random effects.
        sizes: The number of trials, or the weight, of each new observation.
        index: The labels of all requested rows.
        is_complete: Whether each of those rows has every variable that the models need.
        log_weight: The unnormalised log weight of these models among those of other problems.
    """

    estimates: AveragedEstimates
    averages: dict[str, PooledEstimate]
    sizes: Float[np.ndarray, " rows"]
    index: pd.Index
    is_complete: Bool[np.ndarray, " input_rows"]
    log_weight: float = 0.0

    @property
    def problem(self) -> Problem:
        return self.estimates.problem

    def select(self, rows: np.ndarray) -> "Prediction":
        """Return the prediction with only `rows` of `averages` and `sizes`."""
        averages = {scale: average.select(rows) for scale, average in self.averages.items()}
        return self._replace(averages=averages, sizes=self.sizes[rows])


def compute_prediction(
    estimates: AveragedEstimates, over_models: OverModels, terms: Sequence[int], request: PredictRequest
) -> Prediction:
    """Return the prediction for `request` of the models behind `estimates`, which use only `terms`.

    `over_models` sums a function over those models, for a scale on which their moments are not sufficient.
    """
    problem = estimates.problem
    _check_request(problem, request)
    rows = problem.design.encode_rows(request.newdata, terms, slopes=request.is_for_observation, groups=request.groups)
    sizes = problem.observation_sizes if request.newdata is None else np.ones(len(rows.x))
    scales = _list_required_scales(problem, request)
    averages = dict(zip(scales, average_means(estimates, over_models, rows, scales, sizes)))
    return Prediction(
        estimates=estimates, averages=averages, sizes=sizes, index=rows.index, is_complete=rows.is_complete
    )


def check_flag(name: str, value: Any) -> None:
    """Raise unless `value`, the argument `name`, is a boolean."""
    if not isinstance(value, bool | np.bool):
        raise JaxselError(f"`{name}` must be True or False, not {value!r}.")


def _check_request(problem: Problem, request: PredictRequest) -> None:
    """Raise unless the models of `problem` support `request`."""
    check_choice("scale", request.scale, list_scales(problem))
    check_choice("interval", request.interval, ["confidence", "prediction"])
    check_flag("groups", request.groups)
    if not request.is_for_observation:
        return
    is_predictor_the_mean = problem.link.is_identity and not problem.has_secondary_predictors
    is_response_scale = request.scale == "response" or (request.scale == "link" and is_predictor_the_mean)
    if not is_response_scale:
        raise JaxselError("A prediction interval is for a new observation, so it needs scale='response'.")
    if not problem.has_distribution:
        raise JaxselError("A quasi-likelihood model has no distribution, and so no prediction interval.")


def _list_required_scales(problem: Problem, request: PredictRequest) -> list[str]:
    """Return the scales on which the table for `request` needs the predictions of `problem`."""
    if not request.is_for_observation:
        return [request.scale]
    if problem.has_secondary_predictors:
        return ["response", OBSERVATION, "conditional"]
    return ["response", OBSERVATION]


@np.errstate(all="ignore")
def build_prediction_table(predictions: list[Prediction], request: PredictRequest) -> pd.DataFrame:
    """Return the weighted average of `predictions`, with the intervals of `request`.

    A row that is incomplete for any of them is NaN.
    """
    if request.groups and not any(prediction.problem.design.random for prediction in predictions):
        raise JaxselError("`groups=True` needs a model with a random term, such as (1 | group).")
    is_complete = np.all([prediction.is_complete for prediction in predictions], axis=0)
    predictions = [prediction.select(is_complete[prediction.is_complete]) for prediction in predictions]
    critical_value = np.asarray(request.critical_value)
    if critical_value.shape == is_complete.shape:
        critical_value = critical_value[is_complete]
    se_multiples = np.array([[-1], [1]]) * critical_value

    if request.is_for_observation:
        average = _pool_predictions(predictions, "response")
        observation = _pool_predictions(predictions, OBSERVATION).estimate
        se = observation.se
        lower, upper = _compute_prediction_interval(
            predictions, average.estimate.value, observation, request.level, se_multiples
        )
    else:
        average = _pool_predictions(predictions, request.scale)
        se = average.estimate.se
        lower, upper = _compute_confidence_interval(predictions, average.estimate, request.scale, se_multiples)

    columns = {"estimate": average.estimate.value, "se": se, "lower": lower, "upper": upper}
    table = pd.DataFrame(columns, index=np.flatnonzero(is_complete))
    table = table.reindex(range(len(is_complete))).set_axis(predictions[0].index.copy())
    return record_excluded_weight(table, average.excluded_weight)


def _pool_predictions(predictions: list[Prediction], scale: str) -> PooledEstimate:
    """Return the weighted average of `predictions` on `scale`."""
    if len(predictions) == 1:
        return predictions[0].averages[scale]
    estimates = [prediction.averages[scale].estimate for prediction in predictions]
    stacked = Estimate(
        value=np.array([estimate.value for estimate in estimates]), se=np.array([estimate.se for estimate in estimates])
    )
    log_weight = np.array([prediction.log_weight for prediction in predictions])
    return pool_estimates(stacked, is_present=np.ones((len(predictions), 1), bool), log_weight=log_weight)


def _compute_confidence_interval(
    predictions: list[Prediction], estimate: Estimate, scale: str, se_multiples: Float[np.ndarray, "2 #rows"]
) -> Float[np.ndarray, "2 rows"]:
    """Return the ends of the interval `se_multiples` standard errors from `estimate`, a mean on `scale`.

    The interval is symmetric under the link of the prediction with the largest weight, so it stays in range.
    """
    if scale == "link":
        return estimate.value + se_multiples * estimate.se
    problem = max(predictions, key=lambda prediction: prediction.log_weight).problem
    ends = get_mean_range(problem, scale).compute_interval_ends(estimate, se_multiples)
    return np.sort(ends, axis=0)


def _compute_prediction_interval(
    predictions: list[Prediction],
    mean: Float[np.ndarray, " rows"],
    observation: Estimate,
    level: float,
    se_multiples: Float[np.ndarray, "2 #rows"],
) -> Float[np.ndarray, "2 rows"]:
    """Return the ends of the `level` interval of a new observation, whose moments are in `observation`.

    With normal errors they are `se_multiples` standard deviations from the predicted `mean`.
    """
    problems = [prediction.problem for prediction in predictions]
    is_nonnegative = all(problem.family.mean_bounds[0] == 0 for problem in problems)
    if not is_nonnegative and all(_has_normal_predictions(problem) for problem in problems):
        return mean + se_multiples * observation.se
    components = [_create_component(prediction) for prediction in predictions]
    if is_nonnegative:
        return np.where(np.isfinite(mean), find_nonnegative_quantiles(components, level), np.nan)
    return find_real_quantiles(components, level, observation)


def _has_normal_predictions(problem: Problem) -> bool:
    """Return whether the error of a new observation of `problem` is normal, or is approximated as normal."""
    return problem.capabilities.has_normal_errors and (problem.link.is_identity or not problem.design.random)


def _create_component(prediction: Prediction) -> PredictiveComponent:
    """Return the predictive distribution of `prediction`. Extra zeros explain any gap between its two means."""
    response = prediction.averages["response"]
    conditional_mean = prediction.averages.get("conditional", response).estimate
    mean = response.estimate.value
    return PredictiveComponent(
        problem=prediction.problem,
        mean=conditional_mean,
        zero_probability=np.where(conditional_mean.value > mean, 1 - mean / conditional_mean.value, 0),
        parameters=list(prediction.estimates.moments.auxiliary_parameters),
        sizes=prediction.sizes,
        log_weight=prediction.log_weight,
    )
