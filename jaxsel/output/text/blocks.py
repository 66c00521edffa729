"""Render a list of paragraphs and tables as plain text or as HTML."""

from __future__ import annotations

import html
import shutil
import textwrap
from abc import ABC, abstractmethod
from typing import TypeAlias

import pandas as pd

from jaxsel.output.text.formatting import format_number, replace_unprintable

TextBlock: TypeAlias = str | pd.DataFrame  # a paragraph or a table

_DEFAULT_TERMINAL_SIZE = (120, 24)  # columns and lines
_MIN_LINE_WIDTH = 60


class Printable(ABC):
    """A result that prints the same blocks in a terminal and in a notebook."""

    @abstractmethod
    def _build_text_blocks(self) -> list[TextBlock]:
        """Return the paragraphs and tables of the printout."""

    def __repr__(self) -> str:
        line_width = max(shutil.get_terminal_size(_DEFAULT_TERMINAL_SIZE).columns, _MIN_LINE_WIDTH)
        printout = "\n".join(_render_text(block, line_width) for block in self._build_text_blocks())
        return "\n".join(map(replace_unprintable, printout.rstrip().split("\n")))

    def _repr_html_(self) -> str:
        return "\n".join(map(_render_html, self._build_text_blocks()))


class Page(Printable):
    """A printout of a fixed list of `blocks`."""

    def __init__(self, blocks: list[TextBlock]) -> None:
        self.blocks = blocks

    def _build_text_blocks(self) -> list[TextBlock]:
        return self.blocks


def _render_text(block: TextBlock, line_width: int) -> str:
    if isinstance(block, str):
        return textwrap.fill(block, line_width, subsequent_indent="  ", break_on_hyphens=False)
    return f"\n{block.to_string(float_format=format_number, line_width=line_width)}\n"


def _render_html(block: TextBlock) -> str:
    if isinstance(block, str):
        return f"<p>{html.escape(block)}</p>"
    return block.to_html(float_format=format_number)
