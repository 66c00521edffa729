"""The plot of a model's or an average's coefficients."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from jaxsel.output.plots.canvas import BLUE, GREY, compute_row_plot_size, label_rows, prepare_axes
from jaxsel.output.views import CoefficientsView


def plot_coefficients(coefficients: CoefficientsView, ax: Axes | None) -> Axes:
    """Draw `coefficients` with their intervals. The intercepts are drawn only if there is no other coefficient."""
    table = coefficients.table
    is_intercept = table.index.isin(coefficients.intercept_names)
    if not is_intercept.all():
        table = table[~is_intercept]
    ax = prepare_axes(ax, compute_row_plot_size(len(table)))
    positions = np.arange(len(table))
    ax.axvline(0, color=GREY, linewidth=1)
    ax.plot(table["estimate"].to_numpy(), positions, "o", color=BLUE)
    ax.hlines(positions, table["lower"].to_numpy(), table["upper"].to_numpy(), color=BLUE)
    labels = [f"{name} (not determined)" if np.isnan(value) else name for name, value in table["estimate"].items()]
    label_rows(ax, labels)
    ax.set_xlabel(f"{coefficients.label}, with {100 * coefficients.level:g}% interval")
    return ax
