"""The plot of the predicted mean against one predictor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from jaxsel.design.design import Design
from jaxsel.design.formula.syntax import format_node
from jaxsel.design.formula.values import Factor
from jaxsel.errors import JaxselError, check_choice
from jaxsel.output.plots.canvas import (
    BLUE,
    OUTSIDE_LEGEND_STYLE,
    SHORT_LABEL_LENGTH,
    SLANTED_LABEL_STYLE,
    format_label,
    format_legend_label,
    prepare_axes,
)
from jaxsel.output.plots.curves import Curves, sample_curves
from jaxsel.output.plots.predictors import MAX_DISCRETE_VALUES, Predictor, describe_predictors
from jaxsel.output.views import PredictionView

_MAX_GROUPS = 10  # the length of matplotlib's colour cycle
_MAX_TICK_LABELS = 50
_THINNED_TICK_LABEL_COUNT = 12  # approximate, for an axis with more than `_MAX_TICK_LABELS` levels
_MAX_HORIZONTAL_CHARACTERS = 30  # of all tick labels together; longer labels are slanted
_GROUP_DODGE_WIDTH = 0.5  # of the distance between two levels


def plot_effect(
    predictions: PredictionView,
    name: str,
    *,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw `predictions` against the column `name`. The other arguments are those of `Model.plot_effect`."""
    predictors = describe_predictors(predictions.problems)
    check_choice("predictor", name, list(predictors))
    if by is not None:
        check_choice("predictor", by, list(predictors))
    if by == name:
        raise JaxselError(f"`by` must be another predictor than {name!r}.")
    settings = _parse_settings(at, predictors, varying=(name, by))
    predictor = predictors[name]
    groups = np.array([None]) if by is None else _choose_groups(predictors[by], settings)
    held_values = {other: settings.get(other, np.array([column.typical])) for other, column in predictors.items()}

    def predict_curves(grid: np.ndarray) -> Curves:
        columns = {other: np.repeat(value[:1], len(groups) * len(grid)) for other, value in held_values.items()}
        columns[name] = np.tile(grid, len(groups))
        if by is not None:
            columns[by] = np.repeat(groups, len(grid))
        newdata = {other: predictors[other].convert_values(values) for other, values in columns.items()}
        predicted = predictions.predict(newdata, level=level)
        return predicted[["estimate", "lower", "upper"]].to_numpy().T.reshape(3, len(groups), len(grid))

    grid, curves, draws_points = _evaluate_effect(predictor, settings.get(name), predict_curves)

    ax = prepare_axes(ax)
    styles = [{"color": BLUE}] if by is None else _create_group_styles(predictors[by], groups)
    if draws_points:
        _draw_points(ax, predictor.format_values(grid), curves, styles)
    else:
        marker = "o" if name in settings and len(grid) <= MAX_DISCRETE_VALUES else None
        _draw_lines(ax, predictor.convert_values(grid), curves, styles, marker)
        _format_numeric_axis(ax, predictor)
    if by is not None:
        # matplotlib's automatic placement does not avoid interval bars.
        placement = OUTSIDE_LEGEND_STYLE if draws_points else {}
        ax.legend(title=format_label(by), frameon=False, **placement)
    ax.set(xlabel=format_label(name), ylabel=_get_response_label(predictions.problems[0].design))
    return ax


def _evaluate_effect(
    predictor: Predictor, requested_values: np.ndarray | None, predict_curves: Callable[[np.ndarray], Curves]
) -> tuple[np.ndarray, Curves, bool]:
    """Return the plotted values of `predictor`, the curves at them, and whether to draw points instead of lines."""
    has_levels = predictor.is_categorical or len(predictor.values) <= 2
    if requested_values is None and not has_levels:
        grid, curves = sample_curves(predict_curves, predictor.values)
        return grid, curves, False
    grid = predictor.values if requested_values is None else requested_values
    if not predictor.is_categorical:
        grid = np.sort(grid)
    draws_points = predictor.is_categorical or len(grid) == 1 or (has_levels and len(grid) == 2)
    return grid, predict_curves(grid), draws_points


def _parse_settings(
    at: Mapping[str, Any] | None, predictors: dict[str, Predictor], varying: tuple[str, str | None]
) -> dict[str, np.ndarray]:
    """Return the values in `at` by column. Only the `varying` columns may have several."""
    if at is None:
        return {}
    if not isinstance(at, Mapping):
        raise JaxselError(f"`at` must be a dict of values by column, such as {{'z': 3}}, not {at!r}.")
    settings = {}
    for name, setting in at.items():
        check_choice("predictor", name, list(predictors))
        settings[name] = predictors[name].parse_values(setting)
        if len(settings[name]) > 1 and name not in varying:
            raise JaxselError(
                f"`at` gives {len(settings[name])} values for {name!r}, which is held constant. "
                f"Give one value, or use by={name!r}."
            )
    return settings


def _choose_groups(predictor: Predictor, settings: dict[str, np.ndarray]) -> np.ndarray:
    groups = settings[predictor.name] if predictor.name in settings else predictor.choose_group_values()
    if len(groups) > _MAX_GROUPS:
        raise JaxselError(
            f"`by` draws at most {_MAX_GROUPS} levels, but {predictor.name!r} has {len(groups)}. "
            f"Choose some with at={{{predictor.name!r}: [...]}}."
        )
    return groups


def _create_group_styles(predictor: Predictor, groups: np.ndarray) -> list[dict[str, Any]]:
    labels = predictor.format_values(groups)
    return [{"color": f"C{index}", "label": format_legend_label(label)} for index, label in enumerate(labels)]


def _draw_lines(ax: Axes, x: np.ndarray, curves: Curves, styles: list[dict[str, Any]], marker: str | None) -> None:
    for (estimate, lower, upper), style in zip(curves.swapaxes(0, 1), styles):
        ax.plot(x, estimate, marker=marker, **style)
        ax.fill_between(x, lower, upper, color=style["color"], alpha=0.2, linewidth=0)


def _draw_points(ax: Axes, labels: list[str], curves: Curves, styles: list[dict[str, Any]]) -> None:
    ticks = np.arange(len(labels))
    for index, ((estimate, lower, upper), style) in enumerate(zip(curves.swapaxes(0, 1), styles)):
        positions = ticks + _GROUP_DODGE_WIDTH * (index - (len(styles) - 1) / 2) / len(styles)
        ax.plot(positions, estimate, "o", **style)
        ax.vlines(positions, lower, upper, color=style["color"])
    step = 1 if len(labels) <= _MAX_TICK_LABELS else len(labels) // _THINNED_TICK_LABEL_COUNT
    labels = [format_label(label, SHORT_LABEL_LENGTH) for label in labels[::step]]
    is_crowded = len(labels) * max(map(len, labels)) > _MAX_HORIZONTAL_CHARACTERS
    ax.set_xticks(ticks[::step], labels, **(SLANTED_LABEL_STYLE if is_crowded else {}))
    ax.set_xlim(-0.5, len(ticks) - 0.5)


def _format_numeric_axis(ax: Axes, predictor: Predictor) -> None:
    if predictor.is_date:
        locator = AutoDateLocator(predictor.timezone, minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, predictor.timezone))
    elif predictor.is_integer and ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _get_response_label(design: Design) -> str:
    name = format_node(design.formula.response)
    if isinstance(design.response, Factor):
        return format_label(f"P({name} = {design.response.levels[-1]})")
    return "Probability of success" if design.response.shape[1:] == (2,) else format_label(name)
