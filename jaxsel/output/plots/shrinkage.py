"""Plots of a penalised fit along its path of strengths."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from jaxsel.errors import JaxselError, check_choice
from jaxsel.output.plots.canvas import (
    BLUE,
    GREY,
    ORANGE,
    OUTSIDE_LEGEND_STYLE,
    SHORT_LABEL_LENGTH,
    FigureSize,
    format_legend_label,
    prepare_axes,
)
from jaxsel.output.views import ShrinkageView

_PATH_SIZE = FigureSize(width=7.4, height=4.4)
_MAX_LABELLED_SLOPES = 10  # the length of matplotlib's colour cycle
_CRITERION_LABELS = {
    "cv_error": "Cross-validated deviance \N{PLUS-MINUS SIGN} 1 standard error",
    "GCV": "GCV",
    "AIC": "AIC",
}


def plot_shrinkage(shrinkage: ShrinkageView, kind: str, ax: Axes | None) -> Axes:
    """Draw the slopes of `shrinkage` against the strength if `kind` is "path", or its criterion if it is "cv"."""
    check_choice("kind of plot", kind, ["path", "cv"])
    ax = _plot_slopes(shrinkage, ax) if kind == "path" else _plot_criterion(shrinkage, ax)
    if 0 < shrinkage.strength < np.inf:
        ax.axvline(shrinkage.strength, color="black", linestyle=":", linewidth=1)
    ax.set(xscale="log", xlabel=f"Strength of the {shrinkage.penalty.replace('_', ' ')} penalty (dotted: chosen)")
    return ax


def _plot_slopes(shrinkage: ShrinkageView, ax: Axes | None) -> Axes:
    design = shrinkage.problem.design
    slope_columns = slice(int(design.coding.has_intercept), design.coding.global_column_count)
    names = design.coding.names[slope_columns]
    coefficients = shrinkage.path.iloc[:, len(shrinkage.criteria) :].to_numpy()
    slopes = coefficients[:, slope_columns] * design.x[:, slope_columns].std(axis=0)
    strengths = shrinkage.path["strength"].to_numpy()
    largest_first = np.argsort(-np.abs(slopes).max(axis=0), kind="stable")
    labelled_columns = largest_first[:_MAX_LABELLED_SLOPES]

    ax = prepare_axes(ax, _PATH_SIZE)
    ax.axhline(0, color=GREY, linewidth=1)
    for column in largest_first[_MAX_LABELLED_SLOPES:]:
        ax.plot(strengths, slopes[:, column], color=GREY, linewidth=0.7, alpha=0.6)
    lines = [ax.plot(strengths, slopes[:, column])[0] for column in labelled_columns]
    labels = [format_legend_label(names[column], SHORT_LABEL_LENGTH) for column in labelled_columns]
    ax.legend(lines, labels, frameon=False, **OUTSIDE_LEGEND_STYLE)
    ax.set_ylabel("Slope per standard deviation")
    return ax


def _plot_criterion(shrinkage: ShrinkageView, ax: Axes | None) -> Axes:
    criterion = next((name for name in _CRITERION_LABELS if name in shrinkage.criteria), None)
    if criterion is None:
        raise JaxselError("The strength was given, so no curve chose it. Leave out `strength` to cross-validate.")
    path = shrinkage.path
    ax = prepare_axes(ax)
    ax.plot(path["strength"], path[criterion], color=BLUE)
    ax.plot(shrinkage.strength, shrinkage.criteria[criterion], "o", color=ORANGE)
    if criterion == "cv_error":
        lower = path[criterion] - path["cv_se"]
        upper = path[criterion] + path["cv_se"]
        ax.fill_between(path["strength"], lower, upper, color=BLUE, alpha=0.2, linewidth=0)
    ax.set_ylabel(_CRITERION_LABELS[criterion])
    return ax
