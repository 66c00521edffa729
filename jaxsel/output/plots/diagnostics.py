"""Plots of one model's residuals and influential rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from jaxsel.errors import JaxselError, check_choice
from jaxsel.output.plots.canvas import (
    BLUE,
    GREY,
    MAX_VECTOR_POINTS,
    ORANGE,
    FigureSize,
    create_figure,
    format_label,
    prepare_axes,
)
from jaxsel.output.plots.coefficients import plot_coefficients
from jaxsel.output.views import ModelView, ResidualsView

PANEL_SIZE = FigureSize(width=9, height=6.6)

_ANNOTATED_ROW_COUNT = 3
_MAX_ANNOTATION_LENGTH = 16  # characters
_MIN_TREND_BINS = 3
_MAX_TREND_BINS = 20


def plot_model(model: ModelView, kind: str, ax: Axes | None) -> Axes | np.ndarray:
    """Draw this `kind` of plot of `model`. The kind "diagnostics" returns the four axes of a new figure."""
    check_choice("kind of plot", kind, ["diagnostics", *_RESIDUAL_PLOTS, "coefficients"])
    if kind == "coefficients":
        return plot_coefficients(model.compute_coefficients(), ax)
    if kind == "diagnostics" and ax is not None:
        raise JaxselError(f"The diagnostics are four plots. For one `ax`, choose a kind: {', '.join(_RESIDUAL_PLOTS)}.")
    residuals = model.compute_residuals()
    if kind == "diagnostics":
        return draw_diagnostic_panel(residuals, create_figure(PANEL_SIZE))
    ax = prepare_axes(ax)
    _RESIDUAL_PLOTS[kind](residuals, ax)
    return ax


def draw_diagnostic_panel(residuals: ResidualsView, figure: Figure) -> np.ndarray:
    """Draw the first four plots of `residuals` on `figure`, and return their 2 by 2 array of axes."""
    axes_grid = figure.subplots(2, 2)
    for draw, ax in zip(_RESIDUAL_PLOTS.values(), axes_grid.flat):
        draw(residuals, prepare_axes(ax))
    return axes_grid


def _draw_points(ax: Axes, x: pd.Series, y: pd.Series, annotate_by: pd.Series) -> None:
    """Draw `y` against `x`, and annotate the rows that have the largest absolute values of `annotate_by`."""
    is_dense = len(x) > MAX_VECTOR_POINTS
    ax.plot(
        x.to_numpy(),
        y.to_numpy(),
        "o",
        color=BLUE,
        alpha=0.2 if is_dense else 0.6,
        markersize=2 if is_dense else 4,
        rasterized=is_dense,
    )
    annotation_count = min(annotate_by.count(), _ANNOTATED_ROW_COUNT)
    for row in np.argsort(-np.abs(annotate_by.to_numpy()), kind="stable")[:annotation_count]:
        label = format_label(x.index[row], _MAX_ANNOTATION_LENGTH)
        ax.annotate(label, (x.iloc[row], y.iloc[row]), xytext=(4, 2), textcoords="offset points", fontsize="small")


def _draw_trend(ax: Axes, x: pd.Series, y: pd.Series) -> None:
    """Draw a line through the means of `x` and `y` in bins of `x` that have equal row counts."""
    points = pd.DataFrame({"x": x.to_numpy(), "y": y.to_numpy()}).dropna()
    bin_count = min(int(len(points) ** (1 / 3)) + 1, _MAX_TREND_BINS)
    if bin_count >= _MIN_TREND_BINS:
        means = points.groupby(np.ceil(points["x"].rank(pct=True) * bin_count)).mean()
        ax.plot(means["x"], means["y"], color=ORANGE)


def _draw_residuals(residuals: ResidualsView, ax: Axes) -> None:
    rows = residuals.rows
    ax.axhline(0, color=GREY, linewidth=1)
    _draw_points(ax, rows["fitted"], rows["residual"], annotate_by=rows["residual"])
    _draw_trend(ax, rows["fitted"], rows["residual"])
    ax.set(xlabel="Fitted mean", ylabel=residuals.residual_label, title="Residuals")


def _draw_normal_quantiles(residuals: ResidualsView, ax: Axes) -> None:
    observed = residuals.rows["residual"].dropna()
    expected = special.ndtri((observed.rank(method="first") - 0.5) / len(observed))
    ax.axline((0, 0), slope=1, color=GREY, linewidth=1)
    _draw_points(ax, expected, observed, annotate_by=observed)
    ax.set(xlabel="Normal quantile", ylabel=residuals.residual_label, title="Normal Q-Q")


def _draw_scale_location(residuals: ResidualsView, ax: Axes) -> None:
    rows = residuals.rows
    root_residuals = np.sqrt(rows["residual"].abs())
    _draw_points(ax, rows["fitted"], root_residuals, annotate_by=root_residuals)
    _draw_trend(ax, rows["fitted"], root_residuals)
    ax.set(xlabel="Fitted mean", ylabel="\N{SQUARE ROOT}|residual|", title="Spread")


def _draw_influence(residuals: ResidualsView, ax: Axes) -> None:
    rows = residuals.rows
    ax.axhline(0, color=GREY, linewidth=1)
    _draw_points(ax, rows["leverage"], rows["studentized"], annotate_by=rows["cooks_distance"])
    influential = rows[rows["cooks_distance"] > residuals.cooks_limit].nlargest(MAX_VECTOR_POINTS, "cooks_distance")
    ax.plot(influential["leverage"].to_numpy(), influential["studentized"].to_numpy(), "o", color=ORANGE, markersize=4)
    ax.set(
        xlabel="Leverage",
        ylabel="Studentised residual",
        title=f"Influence (orange: Cook's distance over {residuals.cooks_limit:.2g})",
    )


def _draw_cooks_distance(residuals: ResidualsView, ax: Axes) -> None:
    distances = residuals.rows["cooks_distance"]
    positions = pd.Series(range(len(distances)), distances.index)
    ax.axhline(residuals.cooks_limit, color=ORANGE, linestyle=":")
    _draw_points(ax, positions, distances, annotate_by=distances)
    ax.set(
        xlabel="Position among the rows used",
        ylabel="Cook's distance",
        title="Cook's distance (dotted: the usual limit)",
    )


_RESIDUAL_PLOTS: dict[str, Callable[[ResidualsView, Axes], None]] = {
    "residuals": _draw_residuals,
    "qq": _draw_normal_quantiles,
    "scale": _draw_scale_location,
    "influence": _draw_influence,
    "cooks_distance": _draw_cooks_distance,
}
