"""Names that contain markup syntax, and a parser for generated HTML."""

from html.parser import HTMLParser

import numpy as np

SPECIAL_NAMES = ["<script>alert(1)</script>", r"$\frac$ 5% a_b|c", "=1+1", "{=2}", "[x](y) *z* \u4f53"]


def add_special_names(table):
    """Return some columns of `table`, with `SPECIAL_NAMES` as column names and as factor levels."""
    names = {f"x{i}": name for i, name in enumerate(SPECIAL_NAMES[:2])}
    return table[["y", "x0", "x1"]].rename(columns=names).assign(f=np.resize(SPECIAL_NAMES, len(table)))


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.links = []
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)
