"""Collect what a command prints and writes, so that a later failure does not lose it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from jaxsel.output.export import MULTI_TABLE_SUFFIXES, Tables, write_tables
from jaxsel.output.text import Page, TextBlock
from jaxsel.output.text.formatting import replace_unprintable


class OutputBuffer:
    """The pending printout and files of one command.

    Attributes:
        blocks: The printout.
        tables: The contents of the file at `output_path`, which is the value of --output.
    """

    def __init__(self, output_path: Path | None) -> None:
        self.blocks: list[TextBlock] = []
        self.tables: dict[str, pd.DataFrame] = {}
        self._output_path = output_path
        self._writers: list[tuple[Path, Callable[[Path], None]]] = []

    def add_file(self, path: Path | None, write: Callable[[Path], None]) -> None:
        """Schedule the call `write(path)`, unless `path` is None."""
        if path is not None:
            self._writers.append((path, write))

    def add_main_tables(self, build_tables: Callable[[], Tables]) -> None:
        """Schedule the --output file, if there is one, starting with the result of `build_tables`."""
        if self._output_path is not None:
            self.tables |= build_tables()
            self.add_file(self._output_path, lambda path: write_tables(self.tables, path))

    def add_extra_tables(self, build_tables: Callable[[], Tables], separate_path: Path | None = None) -> None:
        """Add the result of `build_tables` to an --output file that holds several tables, and to `separate_path`."""
        self.add_file(separate_path, lambda path: write_tables(build_tables(), path))
        if self._output_path is not None and self._output_path.suffix.lower() in MULTI_TABLE_SUFFIXES:
            self.tables |= build_tables()

    def flush(self) -> None:
        """Print the blocks, then write the files in order. Each step is attempted even if an earlier one fails."""
        with ExitStack() as stack:
            for path, write in reversed(self._writers):  # the stack calls the last callback first
                stack.callback(_write_file, path, write)
            print(Page(self.blocks), flush=True)


def _write_file(path: Path, write: Callable[[Path], None]) -> None:
    write(path)
    print(f"Wrote {replace_unprintable(path)}", file=sys.stderr)
