"""Coefficients and predictions averaged over a set of models."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.averaging.estimates import MAX_EXCLUDED_WEIGHT
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.averaging.pooling import record_excluded_weight
from jaxsel.fitting.inference.intervals import build_interval_table, compute_critical_value
from jaxsel.fitting.prediction.tables import PredictRequest, build_prediction_table, check_flag
from jaxsel.fitting.problem import Problem
from jaxsel.output import text
from jaxsel.results.outputs import AverageOutputs
from jaxsel.search.averaging.averager import Averager


class Average(AverageOutputs, text.Printable):
    """A set of models, weighted by their criterion. Standard errors include the spread between models.

    Models that cannot estimate a coefficient or prediction are left out of its average if they hold under 0.001 of
    its weight. A table's `attrs["excluded_weight"]` is then the largest such share. At 0.001 or more it is NaN.
    """

    weights: pd.DataFrame | None = None  # the `terms` and `weight` of each model, unless they are its selection's

    def __init__(self, averager: Averager, weighting: str) -> None:
        self.n_models = averager.model_count
        self._averager = averager
        self._weighting = weighting
        self._problems = averager.problems

    def coefficients(
        self, kind: str = "full", *, level: float = 0.95, adjusted: bool = False, standardize: str | None = None
    ) -> pd.DataFrame:
        """Return the averaged coefficients, with `estimate`, `se`, `lower` and `upper`.

        Args:
            kind: `"full"` counts an absent coefficient as 0; `"conditional"` averages the models that have it.
            level: The intervals' confidence level.
            adjusted: Use MuMIn's adjusted standard error, which allows for each model's residual degrees of freedom.
                Mixed models have none, so for them it is an error.
            standardize: `"sd"` or `"partial_sd"`, for slopes in standard deviations.
        """
        check_choice("kind", kind, ["full", "conditional"])
        check_choice("standardisation", standardize, [None, "sd", "partial_sd"])
        critical_value = compute_critical_value(level)
        options = self._create_options(level, adjusted, partial_sd=standardize == "partial_sd")
        names, average = self._averager.average_coefficients(kind == "conditional", options, standardize)
        table = build_interval_table(average.estimate, critical_value, names)
        return record_excluded_weight(table, average.excluded_weight)

    def predict(
        self,
        newdata: Any = None,
        scale: str = "response",
        interval: str = "confidence",
        level: float = 0.95,
        *,
        groups: bool = False,
        adjusted: bool = False,
    ) -> pd.DataFrame:
        """Return the weighted mean of the predictions, on the index of `newdata` (by default, the fitted rows).

        `interval="prediction"` covers a new observation instead of its mean. A row with a missing value gets NaN.
        `groups=True` adds the conditional modes of each row's groups, and their error. A group that was not fitted
        adds 0, and the variance between groups.
        """
        request = PredictRequest(newdata, scale, interval, level, groups, compute_critical_value(level))
        predictions = self._averager.predict(self._create_options(level, adjusted), request)
        return build_prediction_table(predictions, request)

    def _create_options(self, level: float, adjusted: bool, partial_sd: bool = False) -> AveragingOptions:
        check_flag("adjusted", adjusted)
        if adjusted and any(problem.design.random for problem in self._get_problems()):
            raise JaxselError(
                "`adjusted=True` needs each model's residual degrees of freedom, and a mixed model has no single "
                "number of them. Use adjusted=False, or bootstrap() for intervals that allow for few groups."
            )
        return AveragingOptions(adjusted_level=level if adjusted else None, partial_sd=partial_sd)

    def _get_problems(self) -> list[Problem]:
        return self._problems

    @abstractmethod
    def _describe_models(self) -> list[text.TextBlock]:
        """Return the printout's paragraphs on the data and the averaged models."""

    def _build_text_blocks(self) -> list[text.TextBlock]:
        return [
            f"Average of {text.format_count(self.n_models, 'model')}, weighted by {self._weighting}",
            *self._describe_models(),
            *self._build_coefficient_blocks(),
        ]

    def _build_coefficient_blocks(self) -> list[text.TextBlock]:
        if not self._averager.has_common_link:
            return ["The links differ: use predict()."]
        names, (estimate, excluded_weight) = self._averager.average_coefficients(False, AveragingOptions(), None)
        table = build_interval_table(estimate, compute_critical_value(0.95), names)
        heading = "Full averages (an absent coefficient counts as 0), with 95% intervals:"
        blocks: list[text.TextBlock] = [
            heading,
            table,
            *text.describe_undetermined_coefficients(table["estimate"], self._problems),
        ]
        if np.isnan(estimate.value).any():
            blocks.append(f"The models that cannot estimate it hold {MAX_EXCLUDED_WEIGHT} of the weight or more.")
        if excluded_weight.any():
            blocks.append(_describe_excluded_weight(names, excluded_weight))
        return blocks


class SearchAverage(Average):
    """An average of the submodels of one global model. Its printout includes `notes`."""

    def __init__(self, averager: Averager, weighting: str, notes: list[str]) -> None:
        super().__init__(averager, weighting)
        self._notes = notes

    def _describe_models(self) -> list[text.TextBlock]:
        (problem,) = self._problems
        return [*text.describe_problem(problem, problem.design.formula.format_text()), *self._notes]


class ListAverage(Average):
    """An average of listed models."""

    def _describe_models(self) -> list[text.TextBlock]:
        return text.format_data_notes(*self._problems)


def _describe_excluded_weight(names: pd.Index, excluded_weight: np.ndarray) -> str:
    names_by_weight: dict[str, list[str]] = {}
    for name, weight in zip(names, excluded_weight):
        if weight > 0:
            names_by_weight.setdefault(f"{weight:.2g}", []).append(name)
    entries = "; ".join(f"{weight} for {', '.join(group)}" for weight, group in names_by_weight.items())
    return f"Models that cannot estimate a coefficient are left out of its average. Weight left out: {entries}."
