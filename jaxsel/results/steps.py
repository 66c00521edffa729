"""The results of stepwise selection and of a test between two models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxsel.analysis.resampling.selectors import StepwiseSelector
from jaxsel.output import text
from jaxsel.results.model import Model, create_selected_model
from jaxsel.results.outputs import StepsOutputs
from jaxsel.results.resampling import PostSelectionMixin
from jaxsel.search.cross_validation.validation import compute_one_se_limit, describe_criterion
from jaxsel.search.stepwise_path import StepwisePath


class Steps(StepsOutputs, PostSelectionMixin, text.Printable):
    """A stepwise search.

    Attributes:
        best: The model at which it stopped.
        path: A row for each model on the way: the `change` that led to it, its `terms`, `df`, `loglik`, and its
            criterion or the change's `statistic` and `p_value`.
    """

    def __init__(self, path: StepwisePath) -> None:
        search = path.search
        self.path = _build_path_table(path)
        self._stepwise = search
        self._direction = path.direction
        self._best_term_mask = path.steps[-1].terms
        self._best = create_selected_model(search.global_problem, np.flatnonzero(self._best_term_mask))
        rule = f"{search.test} tests at {search.alpha:g}" if search.test else search.criterion.name
        self._title = f"Stepwise selection ({path.direction}) by {rule}"

    @property
    def best(self) -> Model:
        return self._best

    def one_standard_error(self) -> Model:
        """Drop further terms from the best model, while its cross-validated error rises by under one standard error."""
        max_score = compute_one_se_limit(self._stepwise.criterion, self.best._fitted)
        term_mask = self._stepwise.simplify(self._best_term_mask, max_score)
        return create_selected_model(self._stepwise.global_problem, np.flatnonzero(term_mask))

    def _create_selector(self) -> StepwiseSelector:
        return StepwiseSelector(self._stepwise, self._direction)

    def _build_text_blocks(self) -> list[text.TextBlock]:
        return [
            self._title,
            *describe_criterion(self._stepwise.criterion),
            self.path.drop(columns="terms"),
            *self.best.summary().blocks,
        ]


def _build_path_table(path: StepwisePath) -> pd.DataFrame:
    """Return a row for each step of `path`."""
    criterion = path.search.criterion
    labels = np.array(path.search.problem.design.formula.labels, object)
    rows = []
    for previous, step in zip([path.steps[0], *path.steps], path.steps):
        changed_terms = np.flatnonzero(previous.terms ^ step.terms)
        row = {
            "change": " ".join(f"{'+' if step.terms[term] else '-'} {labels[term]}" for term in changed_terms),
            "terms": tuple(labels[step.terms]),
            "df": step.fit.df[0],
            "loglik": step.fit.loglik[0],
        }
        row |= step.test if path.search.test else {criterion.name: criterion.sign * step.score}
        rows.append(row)
    table = pd.DataFrame(rows).rename_axis("step")
    if path.cv_standard_errors is not None:
        table["cv_se"] = path.cv_standard_errors
    return table


@dataclass(frozen=True, repr=False)
class NestedTest(text.Printable):
    """A likelihood-ratio or F test. `df` is the number of extra parameters, and `residual_df` an F test's second."""

    test: str
    smaller: str
    larger: str
    statistic: float
    df: int
    residual_df: float | None
    p_value: float
    notes: tuple[str, ...]

    def _build_text_blocks(self) -> list[text.TextBlock]:
        df = f"{self.df} and {self.residual_df:.7g}" if self.test == "F" else self.df
        result = f"{self.test} = {self.statistic:.6g} on {df} df, p = {self.p_value:.4g}"
        return [f"Smaller: {self.smaller}", f"Larger: {self.larger}", result, *self.notes]
