"""The results of a simulation study, and of one analysis of many responses."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd

from jaxsel.analysis.simulation import performance
from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.analysis.simulation.strategy_result import StrategyResult
from jaxsel.fitting.problem import Problem
from jaxsel.output import text

_MAX_PRINTED_RESPONSES = 10


class Simulation(text.Printable):
    """How strategies did on simulated data sets. Each `_mcse` column is the Monte Carlo error of the one before it.

    Attributes:
        replicates: The number of data sets.
        summary: For each strategy: the `replicates` that it could analyse, and the number that were `separated` and
            so have an infinite estimate; how often it chose the `true_model`; its mean `size` in terms;
            `type_I_error`, how often a zero slope is both selected and rejected; `conditional_type_I_error`, how often
            a selected one is rejected; `familywise_error`, how often any is; and `prediction_error`, the mean square
            error of its means.
        selection: For each strategy and term: whether it is `active`, and the `rate` at which it was chosen.
        coefficients: For each strategy and coefficient, over all replicates and with an absent one as 0: its `truth`,
            `bias`, `variance`, `rmse` and `rejection` rate. Over the replicates that give it an interval: its
            `mean_se`, that interval's `coverage`, and its `conditional_rejection` rate.
    """

    def __init__(
        self,
        config: SimulationConfig,
        results: dict[str, StrategyResult],
        replicate_count: int,
        unused_columns: list[str],
    ) -> None:
        self._problem = config.problem
        self._results = results
        self._unused_columns = unused_columns
        tables = performance.tabulate_performance(config, results)
        self.replicates = replicate_count
        self.summary = tables.summary
        self.selection = tables.selection
        self.coefficients = tables.coefficients

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """A row for each strategy, replicate and coefficient: `estimate`, `se`, `lower` and `upper`."""
        tables = {
            name: performance.tabulate_estimates(self._problem, result, "replicate", result.replicate)
            for name, result in self._results.items()
        }
        return pd.concat(tables, names=["strategy", None]).reset_index(level=0).reset_index(drop=True)

    def _build_text_blocks(self) -> list[text.TextBlock]:
        formula = self._problem.design.formula
        separation_note = performance.describe_separation(self._problem, self._results, self.replicates)
        summary = self.summary.set_index("strategy").rename_axis(None)
        summary = summary.loc[:, ~summary.columns.str.endswith("_mcse")]
        rates = self.selection.pivot(index="term", columns="strategy", values="rate")
        rates = rates.reindex(index=formula.labels, columns=summary.index).rename_axis(index=None, columns=None)
        blocks = [
            f"Simulation of {self.replicates:,} data sets. "
            f"{text.describe_model_kind(self._problem)}: {formula.format_text()}",
            *(f"Note: The response was drawn. The data's column {name} was not used." for name in self._unused_columns),
            summary if separation_note else summary.drop(columns="separated"),
            "How often each term was chosen (for an average, its mean summed weight):",
            rates,
        ]
        if separation_note:
            blocks.append(f"Note: {separation_note}")
        return [*blocks, "Monte Carlo errors, bias and coverage are in summary, selection and coefficients."]


class Selections(text.Printable):
    """One analysis of each of many responses.

    Attributes:
        table: By response: its best model's `terms`, and its number of rows `n_obs`. One that could not be analysed
            has None for its terms.
        importance: The summed weights, with a row for each response and a column for each term.
        coefficients: By `response` and `coefficient`: the full average's `estimate`, `se`, `lower`, `upper`.
        best_coefficients: The same for each best model. Its intervals ignore the selection.

    Under separation an `estimate` is infinite, with its sign. An undetermined one is NaN.
    """

    def __init__(
        self, problem: Problem, n_obs: pd.Series, best: StrategyResult, average: StrategyResult, criterion: str
    ) -> None:
        self._problem = problem
        self._separated_count = performance.count_separated_replicates(average)
        self.criterion = criterion
        responses = n_obs.index
        labels = np.array(problem.design.formula.labels, object)

        best_terms: list[tuple[str, ...] | None] = [None] * len(responses)
        for index, term_weights in zip(best.replicate, best.term_weights):
            best_terms[index] = tuple(labels[term_weights > 0])
        self.table = pd.DataFrame({"terms": pd.Series(best_terms, responses, object), "n_obs": n_obs})
        importance = pd.DataFrame(average.term_weights.clip(0, 1), responses[average.replicate], labels)
        self.importance = importance.reindex(responses)

        names = responses.to_numpy()
        self.coefficients = performance.tabulate_estimates(problem, average, "response", names[average.replicate])
        self.best_coefficients = performance.tabulate_estimates(problem, best, "response", names[best.replicate])

    def _build_text_blocks(self) -> list[text.TextBlock]:
        problem = self._problem
        best_terms = self.table["terms"].head(_MAX_PRINTED_RESPONSES)
        best_models = best_terms.map(lambda terms: "(not fitted)" if terms is None else text.join_terms(terms))
        blocks = [
            f"{text.format_count(len(self.table), 'response')}, each with its models ranked by {self.criterion}",
            f"{text.describe_model_kind(problem)}: ~ {problem.design.formula.format_right_side()}",
            "Each response's best model, and the summed weights:",
            pd.concat([best_models, self.importance.head(_MAX_PRINTED_RESPONSES).round(3)], axis=1),
        ]
        if omitted_count := len(self.table) - len(best_terms):
            blocks.append(f"... and {omitted_count:,} more.")
        if self._separated_count:
            responses = text.format_count(self._separated_count, "response")
            blocks.append(f"Note: {responses} with infinite estimates, from separation.")
        return blocks
