"""One fitted model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.analysis.diagnostics import collinearity, influence, random_effects, residuals, term_tests
from jaxsel.analysis.diagnostics.fit_measures import compute_fit_measures
from jaxsel.errors import check_choice
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.intervals import compute_critical_value
from jaxsel.fitting.prediction.tables import PredictRequest
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.quadrature_fallback import analyze_with_quadrature_fallback
from jaxsel.fitting.single_model import tabulate_coefficients, tabulate_predictions
from jaxsel.output import text
from jaxsel.results.outputs import ModelOutputs
from jaxsel.results.resampling import ResamplingMixin
from jaxsel.solvers.fits import Status

if TYPE_CHECKING:
    from jaxsel.analysis.resampling.selectors import ListSelector


class Model(ModelOutputs, ResamplingMixin, text.Printable):
    """A fitted model, from `fit` or from a row of a `Selection`.

    By default a linear mixed model's estimates, tests, predictions and residuals are by REML, while its `loglik`,
    `status` and `criteria` are by maximum likelihood.

    Attributes:
        terms: R's labels of its terms, without the intercept and offsets.
        formula: The model as a formula that `fit` accepts.
        n_obs: The number of rows used.
        df: The number of estimated parameters.
        loglik: The maximised log-likelihood.
        status: `"ok"`, or what is unusual about the fit.
        selected: Whether it was chosen by a search on the same data, which its p-values ignore.
    """

    def __init__(self, fitted: FittedModel, selected: bool = False) -> None:
        labels = fitted.problem.design.formula.labels
        self.terms = tuple(labels[term] for term in fitted.terms)
        self.formula = fitted.formula
        self.n_obs = fitted.problem.row_count
        self.selected = selected
        self._fitted = fitted
        self._problem = fitted.problem
        self.df = int(fitted.fits.df[0])
        self.loglik = float(fitted.fits.loglik[0])
        self.status = Status(fitted.fits.status[0]).label

    @property
    def coefficients(self) -> pd.DataFrame:
        """`estimate`, `se`, the 95% interval's `lower` and `upper`, `statistic` and `p_value`.

        A mixed model's also have each t distribution's `df`.
        """
        return self.coefficient_table()

    def coefficient_table(self, *, level: float = 0.95, standardize: str | None = None) -> pd.DataFrame:
        """Return `coefficients` at another confidence level, or standardised by `"sd"` or `"partial_sd"`."""
        check_choice("standardisation", standardize, [None, "sd", "partial_sd"])
        return self._mark_selection(tabulate_coefficients(self._fitted, level, standardize))

    @cached_property
    def criteria(self) -> pd.Series:
        """AIC, AICc, BIC, and the measures of fit that this class of model has."""
        return compute_fit_measures(self._fitted)

    @property
    def variance_components(self) -> pd.DataFrame:
        """A mixed model's `variance`, `sd` and correlations, by group and effect."""
        return random_effects.tabulate_variance_components(self._problem, self._fitted.for_inference.fits.estimates)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """A mixed model's conditional modes: for each grouping, a table of its groups by its effects."""
        return random_effects.tabulate_conditional_modes(self._problem, self._fitted.for_inference.fits.estimates)

    def predict(
        self,
        newdata: Any = None,
        scale: str = "response",
        interval: str = "confidence",
        level: float = 0.95,
        *,
        groups: bool = False,
    ) -> pd.DataFrame:
        """Return `estimate`, `se`, `lower` and `upper`, on the index of `newdata` (by default, the fitted rows).

        `interval="prediction"` covers a new observation instead of its mean. A row with a missing value gets NaN.
        `groups=True` adds the conditional modes of each row's groups, and their error. A group that was not fitted
        adds 0, and the variance between groups.
        Under zero inflation, `scale="conditional"` is the mean without the extra zeros, and `"inflation"` their
        probability.
        """
        request = PredictRequest(newdata, scale, interval, level, groups, compute_critical_value(level))
        return tabulate_predictions(self._fitted, request)

    def residuals(self, kind: str = "deviance") -> pd.Series:
        """Return `"response"`, `"pearson"`, `"deviance"` or `"studentized"` residuals, given any conditional modes."""
        values = residuals.compute_residuals(self._fitted.for_inference, kind)
        return pd.Series(values, self._problem.design.index.copy(), name=kind)

    def influence(self) -> pd.DataFrame:
        """Return each row's `leverage`, `studentized` and `cooks_distance`, and a `dfbeta_` for each coefficient."""
        return influence.compute_influence(self._fitted.for_inference)

    def vif(self) -> pd.DataFrame:
        """Return each term's `vif` (the GVIF, for a factor), `df`, and `se_inflation`: `vif ** (1 / (2 df))`."""
        return collinearity.compute_vif(self._fitted.for_inference)

    def diagnostics(self) -> pd.DataFrame:
        """Return checks of the model's assumptions, each with its `statistic`, `p_value` and a plain `reading`."""
        from jaxsel.analysis.diagnostics.checks import run_diagnostics  # which imports scipy.stats

        return run_diagnostics(self._fitted.for_inference)

    def anova(self, type: int | str = 2, *, test: str | None = None, coding: str | None = None) -> pd.DataFrame:
        """Test each term: `df`, `statistic` and `p_value`, and for a mixed model's F tests `denominator_df`.

        Args:
            type: 1 after the terms before it, 2 after all that do not contain it, or 3 after all others.
            test: `"F"` or `"LRT"`. By default F for a mixed model, and where the dispersion is estimated.
            coding: Type 3's contrasts. `"sum"`, its default, does not depend on the order of levels. `"treatment"` is
                R's default, and what types 1 and 2 use.
        """
        return self._mark_selection(self._test_terms(term_tests.anova, type, test, coding))

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each term that can be dropped, and give the `loglik` and AIC without it."""
        return self._mark_selection(self._test_terms(term_tests.drop1, test))

    def add1(
        self, scope: Any = None, data: Any = None, *, weights: Any = None, test: str | None = None
    ) -> pd.DataFrame:
        """Test each term that can be added, and give the `loglik` and AIC with it.

        A selected model tries the rest of its global model. Other terms need a `scope`, such as `"a + b"`, with the
        `data` and any `weights` that the model was fitted to.
        """
        return self._mark_selection(self._test_terms(term_tests.add1, scope, data, weights, test))

    def summary(self) -> text.Page:
        """Return the formula, the coefficients and the criteria, ready to print."""
        coefficients = self.coefficients
        reported_problem = self._fitted.for_inference.problem
        blocks: list[text.TextBlock] = [
            *text.describe_problem(reported_problem, self.formula, not self.selected),
            f"Status: {self.status}. df = {self.df}, loglik = {self.loglik:.6g}",
            *self._describe_inference(),
            coefficients,
        ]
        if self._problem.design.random:
            blocks.append(self.variance_components)
        blocks.append(", ".join(f"{name}\N{NBSP}=\N{NBSP}{value:.6g}" for name, value in self.criteria.items()))
        blocks += text.describe_undetermined_coefficients(coefficients["estimate"], [self._problem])
        if self.selected:
            blocks.append(text.SELECTED_MODEL_NOTE)
        return text.Page(blocks)

    def _describe_inference(self) -> list[str]:
        """Return the printout's sentences on which fit and which reference distribution a mixed model's tables use."""
        if not self._problem.design.random:
            return []
        if not self._problem.is_linear_mixed:
            return ["Tests and intervals use t, with degrees of freedom that follow the number of groups."]
        sentences = ["Tests and intervals use t, with Satterthwaite's degrees of freedom."]
        model = self._fitted.for_inference
        if model is not self._fitted:
            sentences.append("The status, loglik and criteria are by maximum likelihood.")
        if (reml_status := Status(model.fits.status[0]).label) != self.status:
            sentences.append(f"The REML fit's status is {reml_status!r}.")
        return [" ".join(sentences)]

    def _create_selector(self) -> ListSelector:
        from jaxsel.analysis.resampling.selectors import ListSelector

        return ListSelector([self._fitted])

    def _test_terms(self, function: Callable[..., pd.DataFrame], *arguments: Any) -> pd.DataFrame:
        return analyze_with_quadrature_fallback(lambda model: function(model, *arguments), self._fitted)

    def _mark_selection(self, tests: pd.DataFrame) -> pd.DataFrame:
        tests.attrs["ignores_selection"] = self.selected
        return tests

    def _build_text_blocks(self) -> list[text.TextBlock]:
        return self.summary().blocks


def create_selected_model(problem: Problem, term_indices: np.ndarray) -> Model:
    """Return the model of `problem` that a search selected. `term_indices` may be padded with -1."""
    return Model(FittedModel(problem, term_indices[term_indices >= 0]), selected=True)
