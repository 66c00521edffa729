"""A path of penalised fits with one chosen strength, and its coefficients and predictions in the data's units."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxsel.fitting.problem import Problem


class PenalisedFit(NamedTuple):
    """The fits to all rows, in order of decreasing strength.

    Attributes:
        penalty: The penalty's name.
        columns: The design's columns that the coefficients belong to.
        is_penalised: Which of those columns are penalised.
        standardized_path: The coefficients of the standardised columns.
        measures: A row for each strength: the `strength`, and its measures of fit.
        chosen_index: The index of the strength that was given or chosen.
    """

    problem: Problem
    penalty: str
    columns: Int[np.ndarray, " columns"]
    is_penalised: Bool[np.ndarray, " columns"]
    standardized_path: Float[np.ndarray, "strengths columns"]
    measures: pd.DataFrame
    chosen_index: int

    def list_fixed_labels(self) -> list[str]:
        """Return the labels of the terms that are not penalised."""
        design = self.problem.design
        terms = np.unique(design.coding.term_of_column[self.columns[~self.is_penalised]])
        return [design.formula.labels[term] for term in terms if term >= 0]

    def compute_coefficient_path(self) -> Float[np.ndarray, "strengths global_columns"]:
        """Return the coefficients of all the global model's columns, in the data's units. An unusable column has 0."""
        coding = self.problem.design.coding
        scaling = self.problem.scaling
        path = np.zeros((len(self.standardized_path), coding.global_column_count))
        path[:, self.columns] = self.standardized_path / scaling.scale[self.columns]
        if coding.has_intercept:
            path[:, 0] = self.standardized_path @ scaling.origin[self.columns] + scaling.response_shift
        return path

    def predict(self, newdata: Any, scale: str) -> pd.DataFrame:
        """Return the chosen fit's `estimate` on `scale` at each row of `newdata`, or NaN if it has a missing value."""
        problem = self.problem
        scaling = problem.scaling
        rows = problem.design.encode_rows(newdata, range(problem.term_count))
        x = scaling.standardize(rows.x)[:, self.columns]
        eta = x @ self.standardized_path[self.chosen_index] + scaling.response_shift + rows.offset
        estimate = np.full(len(rows.index), np.nan)
        with np.errstate(all="ignore"):
            estimate[rows.is_complete] = problem.family.compute_mean([eta]) if scale == "response" else eta
        return pd.DataFrame({"estimate": estimate}, rows.index.copy())
