"""One table, and its encodings as delimited text in many conventions."""

import pandas as pd

CLEAN_TEXT = "site,Länge,count,note\nnorth,1.5,3,none\nsouth,-2.25,NA,F\nnorth,1250.5,7,None\nEast,0.125,12,x y\n"
EXPECTED_TABLE = pd.DataFrame(
    {
        "site": ["north", "south", "north", "East"],
        "Länge": [1.5, -2.25, 1250.5, 0.125],
        "count": [3, None, 7, 12],
        "note": ["none", "F", "None", "x y"],
    }
)
DECIMAL_COMMA_TEXT = CLEAN_TEXT.replace(",", ";").replace(".", ",")
LINES = CLEAN_TEXT.splitlines()
FILE_VARIANTS = {
    "clean": CLEAN_TEXT.encode(),
    "byte-order mark": CLEAN_TEXT.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN_TEXT.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN_TEXT.encode("cp1252"),
    "big-endian utf-16": ("\ufeff" + CLEAN_TEXT).encode("utf-16-be"),
    "typographic minus": CLEAN_TEXT.replace("-", "\u2212").encode(),
    "tabs": CLEAN_TEXT.replace(",", "\t").encode(),
    "bars": CLEAN_TEXT.replace(",", "|").encode(),
    "excel's sep line": f"sep=;\n{DECIMAL_COMMA_TEXT}".encode(),
    "comments": f"# Logger 7, north ridge\n# Exported 2020\n{CLEAN_TEXT}".encode(),
    "mixed line ends": CLEAN_TEXT.replace("\n", "\r\n", 1).replace("F\n", "F\r").encode(),
    "space before a quote": CLEAN_TEXT.replace(",x y", ', "x y"').encode(),
    "line break in a header": CLEAN_TEXT.replace("count", '"count\n"').encode(),
    "pandas row numbers": EXPECTED_TABLE.to_csv().encode(),
    "crlf": CLEAN_TEXT.replace("\n", "\r\n").encode(),
    "bare cr": CLEAN_TEXT.replace("\n", "\r").encode(),
    "no last line end": CLEAN_TEXT.rstrip().encode(),
    "decimal commas": DECIMAL_COMMA_TEXT.encode(),
    "grouped thousands": CLEAN_TEXT.replace("1250.5", '"1,250.5"').encode(),
    "european thousands": DECIMAL_COMMA_TEXT.replace("1250,5", "1.250,5").encode(),
    "title": f"Field season 2020\n\n{CLEAN_TEXT}".encode(),
    "padded title": f"Field season,,,\n,,,\n{CLEAN_TEXT}".encode(),
    "blank rows": CLEAN_TEXT.replace("\nsouth", "\n\n,,,\nsouth").encode() + b",,,\n\n",
    "row of totals": f"{CLEAN_TEXT}Total,1249.875,22,\n".encode(),
    "no-break spaces": CLEAN_TEXT.replace(" ", "\u00a0").encode(),
    "decomposed accents": CLEAN_TEXT.replace("ä", "a\u0308").encode(),
    "padded cells": CLEAN_TEXT.replace(",", " , ").encode(),
    "trailing separators": CLEAN_TEXT.replace("\n", ",\n").encode(),
    "all quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES).encode(),
    "write.csv row names": "\n".join(f'"{index or ""}",{line}' for index, line in enumerate(LINES)).encode(),
    "write.table row names": "\n".join(
        f"{index or ''} {line.replace('x y', chr(34) + 'x y' + chr(34))}".strip().replace(",", " ")
        for index, line in enumerate(LINES)
    ).encode(),
    **{
        f"missing as {mark!r}": CLEAN_TEXT.replace("NA", mark).encode()
        for mark in ["", "n/a", "#N/A", ".", "-", "na", "NaN"]
    },
}


def assert_expected_table(table):
    pd.testing.assert_frame_equal(table.reset_index(drop=True), EXPECTED_TABLE, check_dtype=False)
