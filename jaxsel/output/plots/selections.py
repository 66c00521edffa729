"""Plots of a set of models: their terms, their criterion by size, and the importance of each term."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import AsinhLocator, MaxNLocator

from jaxsel.errors import JaxselError, check_choice, check_count
from jaxsel.output.plots.canvas import (
    BLUE,
    DEFAULT_SIZE,
    GREY,
    MAX_VECTOR_POINTS,
    ORANGE,
    SLANTED_LABEL_STYLE,
    FigureSize,
    compute_row_plot_size,
    format_label,
    label_rows,
    prepare_axes,
)
from jaxsel.output.plots.frequencies import plot_proportions
from jaxsel.output.text.descriptions import describe_best_models
from jaxsel.output.views import SelectionView
from jaxsel.search.measures import MEASURES

_DEFAULT_TOP = 30
_MAX_MAP_TERMS = 50
# It starts from light blue, so that a term of a model with weight 0 differs from an absent term.
_WEIGHT_COLORMAP = LinearSegmentedColormap.from_list("weight", ["#c9dcef", "#0b3564"])

_MAP_HORIZONTAL_MARGIN_INCHES = 2.5
_MAP_VERTICAL_MARGIN_INCHES = 0.7
_MAP_COLUMN_INCHES = 0.24
_MAP_HEIGHT_RATIO = 0.8  # to the height of other plots with as many rows
_SLANTED_CHARACTER_INCHES = 0.055


def plot_selection(
    selection: SelectionView, kind: str, top: int | None, criterion: str | None, ax: Axes | None
) -> Axes:
    """Draw this `kind` of plot of `selection`. `top` and `criterion` are those of `Selection.plot`."""
    check_choice("kind of plot", kind, ["models", "size", "importance"])
    if top is not None:
        check_count("top", top, 1)
    if criterion is not None and kind != "size":
        raise JaxselError(f"`criterion` applies only to plot('size'), not to plot({kind!r}).")
    if kind == "importance":
        return plot_importance(selection, top or _DEFAULT_TOP, ax)
    if kind == "models":
        return plot_model_map(selection, top or _DEFAULT_TOP, ax)
    table = selection.get_table()
    column = selection.criterion if criterion is None else criterion
    check_choice("column of the table", column, list(table.select_dtypes("number")))
    covers_all_models = column == selection.criterion and top is None
    contenders = selection.compute_best_by_size() if covers_all_models else table[:top]
    return plot_by_size(selection, column, contenders, ax, top)


def plot_importance(selection: SelectionView, top: int, ax: Axes | None) -> Axes:
    """Draw the summed weights of the `top` terms of `selection`."""
    return plot_proportions(selection.compute_importance().head(top), "Summed weight", ax)


def compute_map_size(model_count: int, terms: Sequence[str]) -> FigureSize:
    """Return the size of a model map with `model_count` rows and a column for each of `terms`."""
    max_label_length = max((len(format_label(term)) for term in terms), default=0)
    width = _MAP_HORIZONTAL_MARGIN_INCHES + _MAP_COLUMN_INCHES * min(len(terms), _MAX_MAP_TERMS)
    row_height = compute_row_plot_size(model_count).height * _MAP_HEIGHT_RATIO
    height = row_height + _MAP_VERTICAL_MARGIN_INCHES + _SLANTED_CHARACTER_INCHES * max_label_length
    return FigureSize(width=max(DEFAULT_SIZE.width, width), height=height)


def plot_model_map(selection: SelectionView, top: int, ax: Axes | None) -> Axes:
    """Draw a row for each of the `top` models of `selection`, with its terms shaded by its weight or its `delta`."""
    table = selection.get_table().head(top)
    has_model_weights = bool(table["weight"].notna().any())
    terms = _choose_map_terms(selection, table, has_model_weights)
    if has_model_weights:
        shades = table["weight"].fillna(0).to_numpy()
        colormap = _WEIGHT_COLORMAP
        colorbar_label = "Model weight"
    else:
        shades = table["delta"].fillna(table["delta"].max()).to_numpy()
        colormap = _WEIGHT_COLORMAP.reversed()
        colorbar_label = f"{format_label(selection.criterion)}: distance from the best"
    has_term = np.array([[term in model_terms for term in terms] for model_terms in table["terms"]], bool)

    ax = prepare_axes(ax, compute_map_size(len(table), terms))
    mesh = ax.pcolormesh(
        np.arange(len(terms) + 1) - 0.5,
        np.arange(len(table) + 1) - 0.5,
        np.where(has_term, shades[:, None], np.nan),
        cmap=colormap,
        vmin=0,
        vmax=shades.max() or 1,
        edgecolors="white",
        linewidth=1,
    )
    ax.figure.colorbar(mesh, ax=ax, label=colorbar_label, aspect=30)
    ax.set_xticks(range(len(terms)), map(format_label, terms), **SLANTED_LABEL_STYLE)
    label_rows(ax, table.get("model", table.index))
    ax.set_ylabel("" if "model" in table else "Row of the table")
    ax.set_title(f"Terms of {describe_best_models(len(table), selection.model_count)}")
    return ax


def _choose_map_terms(selection: SelectionView, table: pd.DataFrame, has_model_weights: bool) -> list[str]:
    """Return the terms by falling importance or frequency. If there are too many, keep those that `table` uses."""
    if has_model_weights:
        terms = list(selection.compute_importance().index)
    else:
        terms = list(selection.get_table()["terms"].explode().value_counts().index)
    if len(terms) <= _MAX_MAP_TERMS:
        return terms
    used_terms = set().union(*table["terms"])
    return [term for term in terms if term in used_terms][:_MAX_MAP_TERMS]


def plot_by_size(
    selection: SelectionView, column: str, contenders: pd.DataFrame, ax: Axes | None, top: int | None = None
) -> Axes:
    """Draw `column` against size for the `top` models, and a line through the best of the `contenders` of each size."""
    ax = prepare_axes(ax)
    table = selection.get_table()[:top]

    def compute_sizes(models: pd.DataFrame) -> pd.Series:
        if column == "Cp":  # its p counts the coefficients, and not the dispersion
            return models["df"] - int(selection.problems[0].profiles_dispersion)
        return models["terms"].map(len)

    ranked = contenders.dropna(subset=column).reset_index(drop=True)
    ranked = ranked.sort_values(column, ascending=not _is_larger_better(column))
    best_by_size = ranked.assign(size=compute_sizes(ranked)).drop_duplicates("size")
    best = best_by_size.head(1)
    best_by_size = best_by_size.sort_values("size")

    is_dense = len(table) > MAX_VECTOR_POINTS
    ax.plot(compute_sizes(table), table[column], ".", color=GREY, alpha=0.5, rasterized=is_dense, label="Models")
    ax.plot(best_by_size["size"], best_by_size[column], "o-", color=BLUE, label="Best of its size")
    ax.plot(best["size"], best[column], "o", color=ORANGE, markersize=9, label="Best")
    if column == "CV" and "cv_se" in best_by_size:
        _draw_cv_standard_errors(ax, best_by_size, best)
    if column == "Cp":
        _draw_cp_reference(ax, best_by_size["size"])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Number of coefficients, p" if column == "Cp" else "Number of terms", ylabel=format_label(column))
    ax.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1, fontsize="small")
    return ax


def _is_larger_better(column: str) -> bool:
    return column in ("loglik", "weight") or (column in MEASURES and MEASURES[column].larger_is_better)


def _draw_cv_standard_errors(ax: Axes, best_by_size: pd.DataFrame, best: pd.DataFrame) -> None:
    ax.errorbar(best_by_size["size"], best_by_size["CV"], best_by_size["cv_se"], fmt="none", color=BLUE, capsize=3)
    ax.axhline((best["CV"] + best["cv_se"]).max(), color=ORANGE, linestyle=":", label="Best + 1 standard error")


def _draw_cp_reference(ax: Axes, sizes: pd.Series) -> None:
    """Draw the line Cp = p over `sizes`, on a y scale that is linear near it and logarithmic far above it."""
    ax.plot(sizes, sizes, "--", color="black", linewidth=1, label="Cp = p")
    linear_width = max(sizes.max(), 1)
    ax.set_yscale("asinh", linear_width=linear_width)
    ax.yaxis.set_major_locator(AsinhLocator(linear_width, base=10, subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:.10g}")
