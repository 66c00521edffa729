"""Exported tables escape the names from the data."""

import json
import re

import openpyxl
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from output_helpers import SPECIAL_NAMES, ParsedPage, add_special_names

import jaxsel
from jaxsel.output.latex import escape_latex


@pytest.fixture
def special_data(table):
    return add_special_names(table)


def test_names_are_escaped_in_a_spreadsheet(cement, tmp_path):
    selection = jaxsel.compare({name: f"y ~ X{i % 4 + 1}" for i, name in enumerate(SPECIAL_NAMES)}, cement)
    for suffix in "xlsx", "csv", "json":
        selection.export(tmp_path / f"table.{suffix}")
    cells = [cell for row in openpyxl.load_workbook(tmp_path / "table.xlsx")["models"] for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"}
    assert set(SPECIAL_NAMES) <= {cell.value for cell in cells}
    assert {"'=1+1", SPECIAL_NAMES[-1]} <= set(pd.read_csv(tmp_path / "table.csv")["model"])
    rows = json.loads((tmp_path / "table.json").read_text(), parse_constant=pytest.fail)["models"]
    assert [(row["model"], row["AICc"]) for row in rows] == list(zip(selection.table["model"], selection.table["AICc"]))


def test_names_are_escaped_in_markdown_and_latex(special_data):
    model = jaxsel.fit("y ~ .", special_data)
    page = ParsedPage(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(model.to_markdown()))
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert set(model.coefficients.index) <= set(page.texts)
    latex = model.to_latex(rows=3).splitlines()
    assert latex[0] == r"\begin{tabular}{lrrrrrr}"
    assert latex[6].startswith(r"\textasciigrave{}\$\textbackslash{}frac\$ 5\% a\_b\textbar{}c\textasciigrave{} & ")
    assert latex[7:] == [r"\hline", r"\end{tabular}"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("δ13C", r"\ensuremath{\delta}13C"),
        ("m⁻² CO₂", r"m\textsuperscript{\ensuremath{-}2} CO\textsubscript{2}"),
        ("\u00b5g\u00d7℃±‰", r"\ensuremath{\mu}g\ensuremath{\times}\textdegree{}C\ensuremath{\pm}\textperthousand{}"),
        ("Ríoße\u0301", r"R\'{\i}o\ss{}\'{e}"),
        ("β\u0302 ệ", r"\ensuremath{\hat{\beta}} \d{\^{e}}"),
        ("1½", r"1\,1/2"),
        ("\uff05", r"\%"),
        ("ą", r"\ifdefined\Uchar\symbol{261}\else a\fi{}"),
        ("体", r"\ifdefined\Uchar\symbol{20307}\else [U+4F53]\fi{}"),
    ],
)
def test_latex_spells_non_ascii_names_with_kernel_commands(name, expected, cement):
    assert f" & {expected} \\\\" in jaxsel.compare({name: "y ~ X1"}, cement).to_latex()


def test_latex_is_ascii_with_balanced_braces_for_any_character():
    for code_point in range(0xA1, 0x3000):
        latex = re.sub(r"\\[{}]", "", escape_latex(chr(code_point)))
        assert latex.isascii()
        assert latex.count("{") == latex.count("}")
