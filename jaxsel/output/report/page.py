"""Render a report's sections as one HTML page, with its figures embedded."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from jaxsel.errors import JaxselError
from jaxsel.output.files import REPORT_SUFFIXES, OutputPath, check_output_path, write_atomically
from jaxsel.output.markup import format_cells
from jaxsel.output.plots.canvas import DEFAULT_SIZE, FigureSize
from jaxsel.output.text.formatting import replace_unprintable
from jaxsel.version import __version__

# Text is not converted to paths, so the browser's fonts render it in any script. The salt makes ids reproducible.
_SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "jaxsel", "text.usetex": False}
_MISSING_GLYPH_WARNINGS = "Glyph .* missing|Matplotlib currently does not support"
_RASTER_DPI = 150


class Plot(NamedTuple):
    """A figure of a report. `draw` receives an empty figure of this `size`."""

    caption: str
    draw: Callable[[Figure], object]
    size: FigureSize = DEFAULT_SIZE


Part: TypeAlias = str | pd.DataFrame | Plot  # a paragraph, a table or a figure


class Section(NamedTuple):
    """A section of a report. If iterating over `parts` raises `JaxselError`, its message replaces the other parts."""

    heading: str
    parts: Iterable[Part]


def write_report(path: OutputPath, title: str, sections: Iterable[Section]) -> None:
    """Write `sections` under `title` to `path`, which is validated before any section is computed."""
    path = check_output_path(path, REPORT_SUFFIXES)
    rendered_sections = [(section.heading, list(_render_parts(section.parts))) for section in sections]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxsel.output.report", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        title=replace_unprintable(title), sections=rendered_sections, version=__version__
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def _render_parts(parts: Iterable[Part]) -> Iterator[dict[str, Any]]:
    """Yield the template's variables for each of `parts`."""
    try:
        for part in parts:
            if isinstance(part, Plot):
                yield _render_plot(part)
            elif isinstance(part, str):
                yield {"text": replace_unprintable(part)}
            else:
                yield format_cells(part)._asdict()
    except JaxselError as error:
        yield {"reason": replace_unprintable(error)}


def _render_plot(plot: Plot) -> dict[str, Any]:
    """Return the template's variables for `plot`: a base64 SVG image, or the reason why it cannot be drawn."""
    with matplotlib.rc_context(_SVG_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH_WARNINGS)
        layout_engine = ConstrainedLayoutEngine()
        figure = Figure(plot.size, layout=layout_engine)
        try:
            plot.draw(figure)
        except JaxselError as error:
            return {"reason": replace_unprintable(error)}
        layout_engine.execute(figure)
        figure.set_layout_engine(None)  # with an engine, `savefig` draws the figure twice
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", dpi=_RASTER_DPI, metadata={"Date": None})
    return {"image": base64.b64encode(svg.getvalue()).decode(), "caption": replace_unprintable(plot.caption)}
