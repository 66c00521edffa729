"""The selection of listed models, which may differ in family, link and random terms."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.analysis.resampling.selectors import ListSelector
from jaxsel.errors import create_unknown_name_error
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.problem import Problem
from jaxsel.output import text
from jaxsel.output.views import SearchView
from jaxsel.results.average import Average, ListAverage
from jaxsel.results.extras import ExtraColumns, compute_list_extra_columns
from jaxsel.results.model import Model
from jaxsel.results.selection import Selection
from jaxsel.search.accumulator import Ranking
from jaxsel.search.averaging.listed import ListAverager
from jaxsel.search.listed.alignment import align_coefficients
from jaxsel.search.listed.ranking import ListOutcome, rank_listed_models

_MAX_PRINTED_NAME_LENGTH = 36  # characters; longer names would push the numbers off the screen


class ListSelection(Selection):
    """The `outcome` of ranking a list of models."""

    def __init__(self, outcome: ListOutcome, extras: ExtraColumns) -> None:
        super().__init__(outcome.ranked, outcome.failed_weight_reason)
        self._outcome = outcome
        self._model_names = list(outcome.models)
        self._models = list(outcome.models.values())
        self._extras = extras

    def __getitem__(self, row: Any) -> Model:
        """Return the model in this row of `table`, or the one with this name."""
        if isinstance(row, str):
            if row not in self._model_names:
                raise create_unknown_name_error("model", row, self._model_names)
            row = self._model_names.index(row)
        return super().__getitem__(row)

    def _get_problems(self) -> list[Problem]:
        return [model.problem for model in self._models]

    def _create_search_view(self) -> SearchView:
        return SearchView(method="list")

    def _get_model(self, row: int) -> Model:
        return Model(self._models[row], selected=True)

    def _build_head(self, row_count: int) -> pd.DataFrame:
        table = self._build_table(self._ranking, **self._extras.values, model=self._model_names)
        return table if row_count >= len(table) else table.head(row_count)

    def _get_class_key(self, row: int) -> Hashable:
        problem = self._models[row].problem
        return problem.family.name, problem.link.name, problem.design.formula.format_right_side([])

    def _build_coefficient_table(self, row_count: int) -> pd.DataFrame:
        aligned = align_coefficients(self._models, AveragingOptions(), None)
        return pd.DataFrame(aligned.estimates.value, columns=aligned.names).head(row_count)

    def _get_importance(self) -> np.ndarray:
        return self._compute_weights(self._ranking) @ self._outcome.has_term

    def _average_by_criterion(self) -> Average:
        finite_scores = self._ranking.score[self._ranking.score < np.inf]
        return ListAverage(ListAverager(self._models[: len(finite_scores)], -finite_scores / 2), self.criterion)

    def _create_selector(self) -> ListSelector:
        return ListSelector(self._models, self._outcome.criterion_argument)

    def _get_model_names(self) -> list[str]:
        return self._model_names

    def _average_with_weights(
        self, models: list[tuple[int, np.ndarray]], weights: np.ndarray, weighting: str
    ) -> Average:
        return ListAverage(ListAverager([self._models[index] for index, _ in models], np.log(weights)), weighting)

    def _restrict_to(self, ranking: Ranking) -> Selection:
        models = dict(zip(self._model_names[: len(ranking.score)], self._models))
        outcome = rank_listed_models(models, self._outcome.criterion_argument, self._outcome.largest)
        return ListSelection(outcome, compute_list_extra_columns(self._extras.definitions, outcome))

    def _build_text_blocks(self) -> list[text.TextBlock]:
        table = text.format_ranking(self._build_head(len(self)).drop(columns="model"))
        footnotes = []
        if max(map(len, self._model_names)) > _MAX_PRINTED_NAME_LENGTH:
            footnotes += [f"{row}: {name}" for row, name in enumerate(self._model_names)]
        else:
            table = table.set_axis(self._model_names)
        if dispersion := self._outcome.largest.problem.dispersion:
            footnotes.append(f"Dispersion (c-hat): {dispersion:.4g}")
        kinds = [text.describe_model_kind(problem) for problem in self._get_problems()]
        if len(set(kinds)) > 1:
            table.insert(0, "kind", kinds)
        if not np.isnan(self._compute_weights(self._ranking)).all():
            evidence = self.evidence()
            table["cumulative"] = [f"{weight:.3f}" for weight in evidence["cumulative_weight"]]
            table["ratio"] = evidence["evidence_ratio"].to_numpy()
            if evidence["uninformative"].any():
                table[""] = np.where(evidence["uninformative"], "*", "")
                footnotes.append("* This model adds one term to a better model, so that term is uninformative.")
        if self._failed_weight_reason:
            footnotes.append(self._failed_weight_reason)

        row_summary = f"Rows: {self.n_obs:,} used"
        if self.n_dropped:
            row_summary += f", {self.n_dropped:,} dropped for missing values"
        return [self._format_title(), row_summary, *text.format_data_notes(*self._get_problems()), table, *footnotes]
