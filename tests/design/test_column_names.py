"""Matrix variables have the column names of R's `model.matrix`."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.data.rows import CompleteRows
from jaxsel.design.formula.column_names import list_column_suffixes
from jaxsel.design.formula.evaluate import evaluate
from jaxsel.design.formula.syntax import parse

TABLE = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (8, 3)), columns=["x", "z", "w"])


def get_suffixes(text):
    node = parse(text)
    rows = CompleteRows(TABLE, list(TABLE))
    states = {}
    return list_column_suffixes(node, evaluate(node, rows, states).shape[1], rows, states)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cbind(x, z)", ["x", "z"]),
        ("cbind(x)", [""]),
        ("cbind(a = x, b = z^2)", ["a", "b"]),
        ("cbind(x, z^2)", ["x", ""]),
        ("cbind(x^2, z^2)", ["1", "2"]),
        ("cbind(w, cbind(x, z))", ["w", "x", "z"]),
        ("cbind(poly(x, 2), z)", ["1", "2", "z"]),
        ("scale(cbind(x, z))", ["x", "z"]),
        ("I(w * log(cbind(x, z)))", ["x", "z"]),
        ("poly(x, 2)", ["1", "2"]),
    ],
)
def test_suffixes_match_r(text, expected):
    assert get_suffixes(text) == expected


def test_repeated_names_are_replaced_by_numbers():
    assert get_suffixes("cbind(x, x^2, x^3)") == ["x", "2", "3"]


def test_coefficients_of_a_bound_matrix_end_in_its_column_names():
    names = jaxsel.fit("w ~ cbind(x, z)", TABLE).coefficients.index
    assert names.tolist() == ["(Intercept)", "cbind(x, z)x", "cbind(x, z)z"]
