"""A file's text, which is opened as often as it is needed."""

from __future__ import annotations

import io
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BLOCK_BYTES = 1 << 18


class TextSource(NamedTuple):
    """This holds a file's path, or the bytes of a pipe, with the number of lines to `skip`."""

    content: Path | bytes
    encoding: str
    skip: int = 0

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the text with universal newlines, positioned after the skipped lines."""
        encoding = "utf_8_sig" if self.encoding == "utf_8" else self.encoding
        with _open_binary(self.content) as raw, io.TextIOWrapper(raw, encoding) as file:
            deque(islice(file, self.skip), maxlen=0)
            yield file


def _open_binary(source: Path | bytes) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def find_encoding(source: Path | bytes) -> str:
    """Return the first of UTF-8, UTF-16 and Windows-1252 in which `source` is valid."""
    with _open_binary(source) as file:
        # ASCII has no encoding to detect, and loading a large file whole takes as long as parsing it.
        if all(block.isascii() for block in iter(lambda: file.read(_BLOCK_BYTES), b"")):
            return "utf_8"
    from charset_normalizer import from_bytes

    content = source.read_bytes() if isinstance(source, Path) else source
    # A table is not prose, so the library's language statistics get one character and validity alone decides.
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252. Give its `encoding`")
    return match.encoding
