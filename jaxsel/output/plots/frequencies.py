"""Bar charts of proportions: term importance and bootstrap selection frequencies."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes

from jaxsel.errors import check_choice, check_count
from jaxsel.output.plots.canvas import BLUE, compute_row_plot_size, label_rows, prepare_axes
from jaxsel.output.text.tables import flatten_table
from jaxsel.output.views import BootstrapView


def plot_proportions(proportions: pd.Series, axis_label: str, ax: Axes | None) -> Axes:
    """Draw a horizontal bar for each of `proportions`, labelled by their index."""
    ax = prepare_axes(ax, compute_row_plot_size(len(proportions)))
    bars = ax.barh(range(len(proportions)), proportions.to_numpy(), color=BLUE, height=0.7)
    ax.bar_label(bars, fmt="%.2f", padding=3)
    label_rows(ax, proportions.index)
    ax.set(xlim=(0, 1.1), xlabel=axis_label)  # the label of a full bar lies beyond 1
    ax.spines["bottom"].set_bounds(0, 1)
    return ax


def plot_selection_frequencies(bootstrap: BootstrapView, kind: str, top: int, ax: Axes | None) -> Axes:
    """Draw the `top` selection frequencies of `bootstrap`. `kind` is "terms" or "models"."""
    check_choice("kind of plot", kind, ["terms", "models"])
    check_count("top", top, 1)
    if kind == "terms":
        frequencies = bootstrap.term_frequency
    else:
        models = flatten_table(bootstrap.model_frequency)
        frequencies = models["frequency"].set_axis(models.get("model", models["terms"]))
    return plot_proportions(frequencies.nlargest(top), "Share of replicates that selected it", ax)
