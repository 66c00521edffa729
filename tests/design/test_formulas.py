"""Formulas give R's terms, coefficients and predictions, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, stored

import jaxsel


@pytest.fixture(scope="module")
def data():
    return jaxsel.read_table(REFERENCE / "formulas.csv")


@pytest.mark.parametrize("reference", stored("formulas"), ids=lambda reference: reference["formula"])
def test_labels_coefficients_and_predictions_match_r(reference, data):
    model = jaxsel.fit(reference["formula"], data)
    assert list(model.terms) == reference["terms"]
    assert list(model.coefficients.index) == list(reference["coefficients"])
    assert_close(model.coefficients["estimate"], reference["coefficients"], 1e-8)
    assert_close(model.predict(data.head(3))["estimate"], reference["predicted"])


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("y ~ Solar.r", "Did you mean 'Solar.R'"),
        ("y ~ lg(x)", "Did you mean 'log'"),
        ("y ~ log(z)", r"log\(z\) is NaN in row \d+ .* z = -"),
        ("y ~ I(1/(k - 1))", r"is inf in row \d+ .* k = 1"),
        ("y ~ x +", "found the end"),
        ("y ~ (x + z", r"expected an operator or '\)'"),
        ("y ~ odd name", "backticks"),
        ("x + z", "needs a response"),
        ("y ~ y + x", "also a term"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ log(a)", "needs numbers"),
        ("a ~ x", "one column of numbers"),
        ("y ~ poly(k, 5)", "distinct values"),
        ("y ~ eval('1')", "'eval' is not supported"),
        ("y ~ x.__class__", "Unknown column"),
        ("y ~ " + "(" * 100 + "x" + ")" * 100, "nested"),
        ("y ~ (" + "+".join(f"I(x^{i})" for i in range(60)) + ")^9", "more than 2,000 terms"),
    ],
    ids=lambda value: value[:30],
)
def test_an_invalid_formula_raises_an_error_that_names_its_cause(formula, expected_message, data):
    with pytest.raises(jaxsel.JaxselError, match=expected_message):
        jaxsel.fit(formula, data)


def test_a_categorical_keeps_its_order_and_drops_unused_levels(data):
    ordered_data = data.assign(a=pd.Categorical(data["a"], ["unused", "lo", "Mid", "hi"]))
    assert list(jaxsel.fit("y ~ a", ordered_data).coefficients.index) == ["(Intercept)", "aMid", "ahi"]


def test_dot_excludes_identifier_columns(cement):
    selection = jaxsel.dredge("y ~ .", cement.assign(id=range(13), batch=list("abcdefghijklm")))
    assert selection.n_models == 16
    assert "leaves out id, batch" in repr(selection)


def test_an_unseen_level_is_an_error(data):
    with pytest.raises(jaxsel.JaxselError, match=r"'mid' of a in row 1 .* 'Mid'"):
        jaxsel.fit("y ~ a", data).predict({"a": ["mid"]})


def test_new_data_keep_their_index_and_their_incomplete_rows(data):
    new_data = pd.DataFrame({"x": [1, np.nan, 3]}, index=["p", "q", "p"])
    predicted = jaxsel.fit("y ~ poly(x, 2)", data).predict(new_data)
    assert list(predicted.index) == ["p", "q", "p"]
    assert predicted["estimate"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    "formula", ["y ~ 0 + a + b + x", "y ~ a:x + b:x + z", "y ~ 0 + x + a * b", "y ~ a + a:b + b:c"]
)
def test_each_candidate_matches_a_direct_fit_of_its_formula(formula, data):
    selection = jaxsel.dredge(formula, data)
    for row, model in zip(selection.table.itertuples(), selection):
        refitted = jaxsel.fit(model.formula, data)
        assert row.df == refitted.df
        assert row.loglik == pytest.approx(refitted.loglik, abs=1e-9)
        assert_close(model.predict()["estimate"], refitted.predict()["estimate"], floor=1e-9)
