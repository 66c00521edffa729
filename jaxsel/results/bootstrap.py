"""The result of a bootstrap."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.analysis.resampling.bootstrap_prediction import tabulate_predictions
from jaxsel.analysis.resampling.bootstrap_summary import (
    BootstrapReplicates,
    summarize_estimates,
    tabulate_estimates,
    tabulate_frequencies,
)
from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.inference.intervals import compute_critical_value
from jaxsel.output import text
from jaxsel.results.outputs import BootstrapOutputs

_PRINTED_MODEL_COUNT = 5


class Bootstrap(BootstrapOutputs, text.Printable):
    """An analysis repeated on replicates of its data.

    Attributes:
        method: `"case"`, `"cluster"`, `"residual"` or `"parametric"`.
        replicates: The number that could be fitted.
        term_frequency: The share of them that chose each term, largest first.
        model_frequency: The `terms` and `frequency` of each model that some replicate chose, and in a comparison its
            name as `model`.
    """

    def __init__(self, replicates: BootstrapReplicates, model_names: list[str], method: str, seed: int) -> None:
        self._replicates = replicates
        self._problems = replicates.problems
        self._seed = seed
        self.method = method
        self.replicates = replicates.replicate_count
        self.model_frequency, self.term_frequency = tabulate_frequencies(replicates, model_names)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """Each replicate's coefficients: 0 if absent, infinite under separation, and NaN if undetermined."""
        return tabulate_estimates(self._replicates)

    @property
    def coefficients(self) -> pd.DataFrame:
        """The replicates' mean as `estimate`, their standard deviation as `se`, and a 95% percentile interval."""
        return self.coefficient_table()

    def coefficient_table(self, *, level: float = 0.95) -> pd.DataFrame:
        """Return `coefficients` at another `level`. `replicates` counts those that determine each coefficient.

        Infinite estimates count in the interval's tails, and make `estimate` and `se` infinite. `estimate` is NaN
        if they have both signs.
        """
        compute_critical_value(level)  # validates `level`
        return summarize_estimates(self.estimates, level)

    def predict(
        self, newdata: Any = None, scale: str = "response", interval: str = "confidence", level: float = 0.95
    ) -> pd.DataFrame:
        """Return the mean of the replicates' predictions at `newdata`, their standard deviation and a percentile band.

        Random effects are 0. `interval="prediction"` draws a new observation, in new groups, from each replicate.
        """
        check_choice("scale", scale, ["response", "link"])
        check_choice("interval", interval, ["confidence", "prediction"])
        compute_critical_value(level)  # validates `level`
        draws_observations = interval == "prediction"
        if scale == "link":
            self._replicates.check_one_link("their linear predictors")
            if draws_observations:
                raise JaxselError("A prediction interval is for a new observation, so it needs scale='response'.")
        return tabulate_predictions(
            self._replicates, newdata, scale=scale, draws_observations=draws_observations, level=level, seed=self._seed
        )

    def _build_text_blocks(self) -> list[text.TextBlock]:
        blocks: list[text.TextBlock] = [f"{self.method.capitalize()} bootstrap, {self.replicates:,} replicates"]
        blocks += text.format_data_notes(*self._problems)
        if len(self.model_frequency) > 1:
            blocks += self._format_frequencies()
        if self._replicates.has_one_link:
            blocks += self._format_coefficients()
        return blocks

    def _format_frequencies(self) -> list[text.TextBlock]:
        models = self.model_frequency.head(_PRINTED_MODEL_COUNT)
        return [
            "How often each term was chosen:",
            self.term_frequency.to_frame(),
            f"The commonest of {len(self.model_frequency):,} models:",
            models.assign(terms=models["terms"].map(text.join_terms)),
        ]

    def _format_coefficients(self) -> list[text.TextBlock]:
        table = self.coefficients
        if (table["replicates"] == self.replicates).all():
            table = table.drop(columns="replicates")
        heading = "Mean coefficients (an absent one counts as 0), with 95% percentile intervals:"
        blocks: list[text.TextBlock] = [heading, table]
        infinite_count = int(np.isinf(self.estimates).any(axis=1).sum())
        if infinite_count:
            blocks.append(
                f"Note: {infinite_count:,} of {self.replicates:,} replicates have an infinite estimate. These "
                "count in the tails of the intervals, and leave no finite mean or standard error."
            )
        return blocks
