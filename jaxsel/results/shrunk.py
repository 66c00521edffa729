"""A penalised fit."""

from __future__ import annotations

from typing import Any

import pandas as pd

from jaxsel.analysis.shrinkage.penalised_fit import PenalisedFit
from jaxsel.errors import check_choice
from jaxsel.output import text
from jaxsel.results.outputs import ShrunkOutputs


class Shrunk(ShrunkOutputs, text.Printable):
    """A model with shrunken slopes. They are biased on purpose, so they come without standard errors.

    Attributes:
        penalty: Its name.
        strength: The strength that was given or chosen.
        coefficients: `estimate`, in the original units.
        criteria: The row of `path` at that strength, without the coefficients.
        path: A row for each strength tried, falling: its measures of fit, then its coefficients.
    """

    def __init__(self, fit: PenalisedFit) -> None:
        self._fit = fit
        self._problem = fit.problem
        coding = fit.problem.design.coding
        column_names = coding.names[: coding.global_column_count]
        coefficient_path = pd.DataFrame(fit.compute_coefficient_path(), columns=column_names)
        self.penalty = fit.penalty
        self.n_obs = fit.problem.row_count
        self.strength = float(fit.measures["strength"][fit.chosen_index])
        self.coefficients = coefficient_path.iloc[fit.chosen_index].to_frame("estimate")
        self.criteria = fit.measures.iloc[fit.chosen_index].rename(None)
        self.path = pd.concat([fit.measures, text.rename_colliding_columns(coefficient_path, fit.measures)], axis=1)

    def predict(self, newdata: Any = None, scale: str = "response") -> pd.DataFrame:
        """Return the `estimate` on `scale`, on the index of `newdata` (by default, the fitted rows)."""
        check_choice("scale", scale, ["response", "link"])
        return self._fit.predict(newdata, scale)

    def _build_text_blocks(self) -> list[text.TextBlock]:
        formula = self._problem.design.formula.format_text()
        description = text.describe_problem(self._problem, formula, overdispersion=False)
        if fixed_labels := self._fit.list_fixed_labels():
            description.append(f"Not penalised: {', '.join(fixed_labels)}")
        measures = ", ".join(f"{name} = {value:.6g}" for name, value in self.criteria.items())
        return [*description, f"Penalty: {self.penalty}. {measures}", self.coefficients]
