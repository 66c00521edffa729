"""Mixins that give the results their plots, reports and exports. They import matplotlib and Jinja only when called."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxsel.errors import JaxselError, check_count
from jaxsel.fitting.problem import Problem
from jaxsel.output import markup
from jaxsel.output.export import Tables, get_main_table, write_tables
from jaxsel.output.files import OutputPath
from jaxsel.output.text.tables import flatten_table
from jaxsel.output.views import SearchView
from jaxsel.results import views

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Exportable:
    """A result that has tables."""

    def export(self, path: OutputPath) -> None:
        """Write the main table to a .csv, .tsv, .md or .tex file, or all the tables to a .xlsx or .json file."""
        write_tables(self._build_export_tables(), path)

    def to_markdown(self, rows: int | None = None) -> str:
        """Return the main table, or its first `rows`, as Markdown with rounded numbers."""
        return markup.to_markdown(self._build_main_table(rows))

    def to_latex(self, rows: int | None = None) -> str:
        """Return the main table, or its first `rows`, as a `tabular` that needs no package."""
        return markup.to_latex(self._build_main_table(rows))

    def _build_main_table(self, row_count: int | None) -> pd.DataFrame:
        if row_count is not None:
            check_count("rows", row_count, 1)
        return get_main_table(self._build_export_tables())[:row_count]

    @abstractmethod
    def _build_export_tables(self) -> Tables:
        """Return the tables by name, with the main table first and any meaningful index as a column."""


class EffectPlotMixin:
    """A result that has a `predict` method."""

    def plot_effect(
        self,
        predictor: str,
        by: str | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw the predicted mean against one column, with its confidence band.

        Args:
            by: Another column, with a curve for each of its levels or few values, or for low, mean and high values.
            at: Values by column: one or several for `predictor` and `by`, and one for any other. By default the
                others are held at their mean, at the nearest of their few values, or at their commonest level.
        """
        from jaxsel.output.plots.effects import plot_effect

        return plot_effect(views.create_prediction_view(self), predictor, by=by, at=at, level=level, ax=ax)

    @abstractmethod
    def _get_problems(self) -> list[Problem]:
        """Return the one problem of a model or a search, or that of each listed model."""


class SelectionOutputs(Exportable):
    """The outputs of a `Selection`."""

    def plot(
        self, kind: str = "models", *, top: int | None = None, criterion: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the selection.

        Args:
            kind: `"models"` for the terms of the best models, shaded by weight; `"size"` for the criterion against
                the models' size; or `"importance"`.
            top: The most models, or terms, to show. By default 30, or every model for `"size"`.
            criterion: For `"size"`, one of the table's `extra` columns, such as `"Cp"`, in place of the criterion.
        """
        from jaxsel.output.plots.selections import plot_selection

        return plot_selection(views.create_selection_view(self), kind, top, criterion, ax)

    def report(
        self, path: OutputPath, *, title: str = "Model selection", average: Any = None, bootstrap: Any = None
    ) -> None:
        """Write one self-contained HTML page, with the tables, plots, diagnostics and a methods paragraph.

        Args:
            average: An `Average` to show in place of `average()`, such as a subset's.
            bootstrap: A result of `bootstrap()`, for a section on stability.
        """
        from jaxsel.output.report.page import write_report
        from jaxsel.output.report.sections import build_selection_sections

        if not isinstance(average, AverageOutputs | None):
            raise JaxselError(f"`average` must be a result of average(), not {type(average).__name__}.")
        if not isinstance(bootstrap, BootstrapOutputs | None):
            raise JaxselError(f"`bootstrap` must be a result of bootstrap(), not {type(bootstrap).__name__}.")
        sections = build_selection_sections(
            selection=views.create_selection_view(self),
            average=None if average is None else views.create_average_view(average),
            bootstrap=None if bootstrap is None else views.create_bootstrap_view(bootstrap),
        )
        write_report(path, title, sections)

    @abstractmethod
    def _get_problems(self) -> list[Problem]:
        """Return the one problem of a search, or that of each listed model, best first."""

    @abstractmethod
    def _create_search_view(self) -> SearchView:
        """Return the record of how the models were found."""

    @property
    def _has_weights(self: Any) -> bool:
        """Whether importance and averages exist. A sampled search has them even if its table's weights are all 0."""
        return not (math.isnan(self._log_weight) or self._failed_weight_reason)

    def _build_export_tables(self: Any) -> Tables:
        tables = {"models": self.to_frame()}
        if self._has_weights:
            tables["importance"] = flatten_table(self.importance(), "term")
        return tables


class ModelOutputs(Exportable, EffectPlotMixin):
    """The outputs of a `Model`."""

    def plot(self, kind: str = "diagnostics", *, ax: "Axes | None" = None) -> Any:
        """Draw `"residuals"`, `"qq"`, `"scale"`, `"influence"`, `"cooks_distance"` or `"coefficients"`.

        `"diagnostics"` draws the first four in a new figure, and returns an array of their axes.
        """
        from jaxsel.output.plots.diagnostics import plot_model

        return plot_model(views.create_model_view(self), kind, ax)

    def report(self, path: OutputPath, *, title: str = "Fitted model") -> None:
        """Write one self-contained HTML page, with the estimates, plots, diagnostics and a methods paragraph."""
        from jaxsel.output.report.page import write_report
        from jaxsel.output.report.sections import build_model_sections

        write_report(path, title, build_model_sections(views.create_model_view(self)))

    def _get_problems(self: Any) -> list[Problem]:
        return [self._fitted.problem]

    def _build_export_tables(self: Any) -> Tables:
        tables = {
            "coefficients": flatten_table(self.coefficients, "coefficient"),
            "criteria": flatten_table(self.criteria.rename("value"), "criterion"),
        }
        if self._fitted.problem.design.random:
            tables["variances"] = flatten_table(self.variance_components, "group")
        return tables


class StepsOutputs(Exportable):
    """The outputs of `Steps`."""

    def report(self, path: OutputPath, *, title: str = "Stepwise selection") -> None:
        """Write one self-contained HTML page, with the steps, the last model and a methods paragraph."""
        from jaxsel.output.report.page import write_report
        from jaxsel.output.report.sections import build_stepwise_sections

        write_report(path, title, build_stepwise_sections(views.create_steps_view(self)))

    def _build_export_tables(self: Any) -> Tables:
        return {"steps": flatten_table(self.path, "step"), **self.best._build_export_tables()}


class AverageOutputs(Exportable, EffectPlotMixin):
    """The outputs of an `Average`."""

    def plot(
        self, kind: str = "full", *, level: float = 0.95, standardize: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the averaged coefficients but the intercept, with their intervals. The arguments are `coefficients`'."""
        from jaxsel.output.plots.coefficients import plot_coefficients

        return plot_coefficients(views.create_average_coefficients_view(self, kind, level, standardize), ax)

    def _build_export_tables(self: Any) -> Tables:
        return {
            "full_average": flatten_table(self.coefficients("full"), "coefficient"),
            "conditional_average": flatten_table(self.coefficients("conditional"), "coefficient"),
        }


class ShrunkOutputs(Exportable):
    """The outputs of a `Shrunk` model."""

    def plot(self, kind: str = "path", *, ax: "Axes | None" = None) -> "Axes":
        """Draw the standardised slopes along the `"path"` of strengths, or the `"cv"` curve that chose among them."""
        from jaxsel.output.plots.shrinkage import plot_shrinkage

        return plot_shrinkage(views.create_shrinkage_view(self), kind, ax)

    def _build_export_tables(self: Any) -> Tables:
        return {"coefficients": flatten_table(self.coefficients, "coefficient"), "path": self.path}


class BootstrapOutputs(Exportable, EffectPlotMixin):
    """The outputs of a `Bootstrap`."""

    def plot(self, kind: str = "terms", *, top: int = 30, ax: "Axes | None" = None) -> "Axes":
        """Draw how often each of the `top` `"terms"` or `"models"` was selected."""
        from jaxsel.output.plots.frequencies import plot_selection_frequencies

        return plot_selection_frequencies(views.create_bootstrap_view(self), kind, top, ax)

    def _get_problems(self: Any) -> list[Problem]:
        return self._problems

    def _build_export_tables(self: Any) -> Tables:
        return {
            "term_frequency": flatten_table(self.term_frequency.rename("frequency"), "term"),
            "model_frequency": flatten_table(self.model_frequency),
            "bootstrap_coefficients": flatten_table(self.coefficients, "coefficient"),
        }
