"""The axes, colours, sizes and labels that all plots share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from jaxsel.errors import JaxselError
from jaxsel.output.text.formatting import replace_unprintable


class FigureSize(NamedTuple):
    """The size of a figure in inches."""

    width: float
    height: float


BLUE = "#1f5f9f"
ORANGE = "#d55e00"
GREY = "#8a8a8a"
DEFAULT_SIZE = FigureSize(width=6.4, height=4.2)
MAX_VECTOR_POINTS = 2000  # more points are rasterised, which keeps a vector file small
SLANTED_LABEL_STYLE: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
OUTSIDE_LEGEND_STYLE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
SHORT_LABEL_LENGTH = 24  # characters

_DEFAULT_LABEL_LENGTH = 48  # characters
_MARGIN_INCHES = 1.2
_ROW_INCHES = 0.26
_MAX_HEIGHT_INCHES = 40
_MIN_ROW_COUNT = 3


def create_figure(size: FigureSize) -> Figure:
    """Return a pyplot figure of this `size`."""
    from matplotlib import pyplot  # importing it selects a backend, which a report does not need

    return pyplot.figure(figsize=size, layout="constrained")


def prepare_axes(ax: Any, size: FigureSize = DEFAULT_SIZE) -> Axes:
    """Validate and style the user's `ax`, and return it. If it is None, create axes in a figure of this `size`."""
    if ax is None:
        ax = create_figure(size).add_subplot()
    elif not isinstance(ax, Axes):
        raise JaxselError(f"`ax` must be one matplotlib Axes, not {type(ax).__name__}.")
    for axis in (ax.xaxis, ax.yaxis):
        formatter = axis.get_major_formatter()
        if isinstance(formatter, ScalarFormatter):
            formatter.set_useOffset(False)  # an offset would label 2019 as 1 + 2.018e3
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def compute_row_plot_size(row_count: int) -> FigureSize:
    """Return the size of a figure with `row_count` labelled rows."""
    height = _MARGIN_INCHES + _ROW_INCHES * max(row_count, _MIN_ROW_COUNT)
    return FigureSize(width=DEFAULT_SIZE.width, height=min(height, _MAX_HEIGHT_INCHES))


def format_label(name: object, max_length: int = _DEFAULT_LABEL_LENGTH) -> str:
    """Return `name` truncated to `max_length` characters, and escaped so that matplotlib does not parse mathtext."""
    label = replace_unprintable(name)
    if len(label) > max_length:
        label = label[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"
    return label.replace("$", r"\$")


def format_legend_label(name: object, max_length: int = _DEFAULT_LABEL_LENGTH) -> str:
    """Return the label of `name` after a space, because a legend omits a label that starts with an underscore."""
    return " " + format_label(name, max_length)


def label_rows(ax: Axes, names: Iterable[object]) -> None:
    """Label the y values 0, 1, ... of `ax` with `names`, from the top down."""
    labels = [format_label(name) for name in names]
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
