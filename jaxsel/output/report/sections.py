"""The sections of the report on each kind of result.

All functions are generators, so a part is computed while the page renders it, and its error affects one section only.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from matplotlib.figure import Figure

from jaxsel.output.plots.canvas import FigureSize, compute_row_plot_size
from jaxsel.output.plots.coefficients import plot_coefficients
from jaxsel.output.plots.diagnostics import PANEL_SIZE, draw_diagnostic_panel
from jaxsel.output.plots.effects import plot_effect
from jaxsel.output.plots.frequencies import plot_selection_frequencies
from jaxsel.output.plots.predictors import find_predictor_extents
from jaxsel.output.plots.selections import compute_map_size, plot_by_size, plot_importance, plot_model_map
from jaxsel.output.report.methods import describe_model_methods, describe_selection_methods, describe_stepwise_methods
from jaxsel.output.report.page import Part, Plot, Section
from jaxsel.output.text.descriptions import (
    SELECTED_MODEL_NOTE,
    SELECTION_BIAS_WARNING,
    UNDETERMINED_PREFIX,
    describe_best_models,
    describe_excluded_weight,
)
from jaxsel.output.text.tables import drop_status_if_ok, flatten_table
from jaxsel.output.views import AverageView, BootstrapView, ModelView, PredictionView, SelectionView, StepsView

_MAX_MODEL_ROWS = 20
_MAX_BOOTSTRAP_MODEL_ROWS = 10
_MAX_BARS = 30
_MAX_REPEATED_MODELS = 1_000_000  # a larger search is not repeated to find the best model of each size
_TABLE_FOOTNOTE_PREFIXES = ("...", "* ")  # of the paragraphs that refer to a printout's table

_MAX_EFFECT_PLOTS = 6
_MAX_EFFECT_COLUMNS = 3
_EFFECT_SIZE = FigureSize(width=2.9, height=3)
_EFFECT_MARGIN_INCHES = 1


def build_selection_sections(
    selection: SelectionView, average: AverageView | None, bootstrap: BootstrapView | None
) -> Iterator[Section]:
    """Yield the report on `selection` and any `bootstrap`. `average` defaults to that of all models, if it exists."""
    if average is None and selection.has_weights:
        average = selection.create_average()
    best_model = selection.create_best_model()
    yield Section("Summary", _build_summary_parts(selection))
    yield Section("Methods", _join_sentences(describe_selection_methods(selection, best_model, average, bootstrap)))
    yield Section("Models", _build_ranking_parts(selection))
    if selection.has_weights:
        yield Section("Importance", _build_importance_parts(selection))
    if average is not None:
        yield Section("Averages", _build_average_parts(average))
    predictions = best_model.predictions if average is None else average.predictions
    terms = selection.compute_importance().index if selection.has_weights else best_model.terms
    yield Section("Effects", _build_effect_parts(predictions, terms))
    if bootstrap is not None:
        yield Section("Stability", _build_stability_parts(bootstrap))
    yield Section("Best model", _build_estimate_parts(best_model))
    yield Section("Diagnostics", _build_diagnostic_parts(best_model))


def build_model_sections(model: ModelView) -> Iterator[Section]:
    """Yield the report on `model`."""
    yield Section("Methods", _join_sentences(describe_model_methods(model)))
    yield from _build_fit_sections(model)


def build_stepwise_sections(steps: StepsView) -> Iterator[Section]:
    """Yield the report on the stepwise search `steps`."""
    yield Section("Methods", _join_sentences(describe_stepwise_methods(steps)))
    yield Section("Steps", [flatten_table(steps.path, "step")])
    yield from _build_fit_sections(steps.last_model)


def _build_fit_sections(model: ModelView) -> Iterator[Section]:
    yield Section("Estimates", _build_estimate_parts(model))
    yield Section("Effects", _build_effect_parts(model.predictions, model.terms))
    yield Section("Diagnostics", _build_diagnostic_parts(model))


def _join_sentences(sentences: Iterable[str]) -> Iterator[Part]:
    yield " ".join(sentences)


def _build_summary_parts(selection: SelectionView) -> Iterator[Part]:
    """Yield the printout of `selection`, without its table and that table's footnotes."""
    for block in selection.get_text_blocks():
        if isinstance(block, str) and not block.startswith(_TABLE_FOOTNOTE_PREFIXES):
            yield block


def _build_ranking_parts(selection: SelectionView) -> Iterator[Part]:
    table = flatten_table(selection.get_table().head(_MAX_MODEL_ROWS)).dropna(axis=1, how="all")
    table = table[sorted(table.columns, key=lambda column: column != "model")]  # the models' names come first
    yield f"These are {describe_best_models(len(table), selection.model_count)}, best first."
    yield flatten_table(drop_status_if_ok(table), "row")
    yield Plot(
        caption="Each row is a model, and a filled cell is a term that it has.",
        draw=lambda figure: plot_model_map(selection, _MAX_MODEL_ROWS, figure.add_subplot()),
        size=compute_map_size(len(table), selection.term_labels),
    )

    def draw_by_size(figure: Figure) -> None:
        repeats_search = selection.table_row_count < selection.model_count <= _MAX_REPEATED_MODELS
        contenders = selection.compute_best_by_size() if repeats_search else selection.get_table()
        plot_by_size(selection, selection.criterion, contenders, figure.add_subplot())

    plotted_models = describe_best_models(selection.table_row_count, selection.model_count)
    yield Plot(caption=f"{selection.criterion} against the size of {plotted_models}.", draw=draw_by_size)


def _build_importance_parts(selection: SelectionView) -> Iterator[Part]:
    yield (
        "A term's summed weight is the weight of the models that have it. It is not the size of an effect, nor the "
        "probability that there is one: terms that are pure noise often reach 0.3 or more."
    )
    yield Plot(
        caption="Summed weights.",
        draw=lambda figure: plot_importance(selection, _MAX_BARS, figure.add_subplot()),
        size=compute_row_plot_size(min(len(selection.term_labels), _MAX_BARS)),
    )


def _build_average_parts(average: AverageView) -> Iterator[Part]:
    full_averages = average.compute_coefficients(kind="full").table
    yield "Full averages count an absent coefficient as 0. The 95% intervals include the spread between models."
    yield flatten_table(full_averages, "coefficient")
    if full_averages["estimate"].hasnans:
        yield "An empty cell is a coefficient that these data do not determine."
    yield from describe_excluded_weight(full_averages)

    def draw_standardized(figure: Figure) -> None:
        plot_coefficients(average.compute_coefficients(kind="full", standardize="sd"), figure.add_subplot())

    yield Plot(
        caption="Full averages in standard deviations, so that their sizes can be compared.",
        draw=draw_standardized,
        size=compute_row_plot_size(len(full_averages)),
    )
    yield "Conditional averages cover only the models that have the coefficient, and so overstate weak effects."
    yield flatten_table(average.compute_coefficients(kind="conditional").table, "coefficient")


def _build_effect_parts(predictions: PredictionView, terms: Iterable[str]) -> Iterator[Part]:
    """Yield a grid of effect plots, for the first columns that `terms` read."""
    names = list(find_predictor_extents(predictions.problems, list(terms)))[:_MAX_EFFECT_PLOTS]
    if not names:
        yield "The model has no predictor."
        return
    row_count = math.ceil(len(names) / _MAX_EFFECT_COLUMNS)
    column_count = math.ceil(len(names) / row_count)

    def draw_effects(figure: Figure) -> None:
        for position, name in enumerate(names, start=1):
            first_ax = figure.axes[0] if figure.axes else None
            plot_effect(predictions, name, ax=figure.add_subplot(row_count, column_count, position, sharey=first_ax))

    yield Plot(
        caption=(
            "Predicted means with 95% confidence intervals. Other predictors are held at their mean, the nearest of "
            "their few values, or their commonest level, and any random effects at 0. These are associations, and "
            "need not be causes."
        ),
        draw=draw_effects,
        size=FigureSize(
            width=_EFFECT_MARGIN_INCHES + _EFFECT_SIZE.width * column_count, height=_EFFECT_SIZE.height * row_count
        ),
    )


def _build_stability_parts(bootstrap: BootstrapView) -> Iterator[Part]:
    yield Plot(
        caption="How often each term was selected when the whole selection was repeated on resampled data.",
        draw=lambda figure: plot_selection_frequencies(bootstrap, "terms", _MAX_BARS, figure.add_subplot()),
        size=compute_row_plot_size(min(len(bootstrap.term_frequency), _MAX_BARS)),
    )
    yield "The models that were selected most often:"
    yield flatten_table(bootstrap.model_frequency.head(_MAX_BOOTSTRAP_MODEL_ROWS))
    yield "Mean coefficients over the replicates, with an absent one as 0, and 95% percentile intervals:"
    yield flatten_table(bootstrap.compute_coefficients(), "coefficient")


def _build_estimate_parts(model: ModelView) -> Iterator[Part]:
    """Yield the printout of `model`, adapted to a page that has empty cells for NaN and names no Python method."""
    for block in model.get_text_blocks():
        if not isinstance(block, str):
            yield flatten_table(block, "coefficient")
        elif block == SELECTED_MODEL_NOTE:
            yield SELECTION_BIAS_WARNING
        elif block.startswith(UNDETERMINED_PREFIX):
            yield f"An empty cell: {block.removeprefix(UNDETERMINED_PREFIX)}"
        else:
            yield block


def _build_diagnostic_parts(model: ModelView) -> Iterator[Part]:
    residuals = model.compute_residuals()
    yield Plot(
        caption=(
            f"Residuals and influence for {model.formula}. Orange lines follow the mean, and labels name rows by index."
        ),
        draw=lambda figure: draw_diagnostic_panel(residuals, figure),
        size=PANEL_SIZE,
    )
    yield flatten_table(model.compute_diagnostics(), "check")
    if len(model.terms) > 1:
        yield "Variance inflation, which measures how far the other terms can stand in for each one:"
        yield flatten_table(model.compute_vif(), "term")
