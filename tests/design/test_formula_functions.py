"""Formula functions have R's values or raise an error. reference/functions.R defines the grid."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import stored

import jaxsel
from jaxsel.data.rows import CompleteRows
from jaxsel.design.design import build_design
from jaxsel.design.formula.evaluate import evaluate, find_columns
from jaxsel.design.formula.functions import FUNCTIONS
from jaxsel.design.formula.syntax import Call, format_node, parse, walk
from jaxsel.design.formula.terms import read_formula
from jaxsel.design.formula.values import Factor

REFERENCE = stored("functions")
TABLE = pd.DataFrame(REFERENCE["data"])
# The causes for which jaxsel may refuse an expression that has a value in R.
REFUSAL_CAUSES = re.compile(
    "not supported|needs numbers|too many arguments|must be TRUE or FALSE|whole degree|is a position from"
    "|is undefined|cannot be a factor|not among its levels"
)
EXPECTED_REFUSAL_COUNT = 88
ACCEPTED_BEYOND_R = {"relevel(k, '2')"}  # relevel() converts a column to a factor
NUMERIC_INSTEAD_OF_LOGICAL = {"cbind(flag)", "pmin(flag)", "pmax(flag)", "scale(flag, F, F)"}


def evaluate_expression(text, table=TABLE, states=None):
    (node,) = read_formula(f"y ~ I({text})", dot=list).variables.values()
    return evaluate(node, CompleteRows(table, find_columns([node], table.columns)), {} if states is None else states)


@pytest.fixture(scope="module")
def outcomes():
    """Map each expression of the grid to its value or its error."""
    results = {}
    for text in REFERENCE["values"]:
        try:
            results[text] = evaluate_expression(text)
        except jaxsel.JaxselError as error:
            results[text] = error
    return results


@pytest.fixture(scope="module")
def values(outcomes):
    return {text: value for text, value in outcomes.items() if not isinstance(value, jaxsel.JaxselError)}


@pytest.fixture
def data():
    return TABLE.assign(y=np.arange(8.0) ** 2)


def test_accepted_expressions_have_rs_values(values):
    for text in values.keys() - ACCEPTED_BEYOND_R:
        actual = values[text]
        expected = REFERENCE["values"][text]
        assert expected is not None, text
        if isinstance(actual, Factor):
            actual = actual.drop_unused_levels()
            assert {"levels": list(actual.levels), "codes": actual.codes.tolist()} == expected, text
            continue
        np.testing.assert_allclose(actual.ravel(order="F").astype(float), expected, 1e-10, 1e-12, err_msg=text)
        assert (actual.dtype == bool) == isinstance(expected[0], bool) or text in NUMERIC_INSTEAD_OF_LOGICAL, text


def test_refusals_of_valid_r_name_their_cause(outcomes, values):
    refused = [text for text in outcomes if text not in values and REFERENCE["values"][text] is not None]
    assert [text for text in refused if not REFUSAL_CAUSES.search(str(outcomes[text]))] == []
    assert len(refused) == EXPECTED_REFUSAL_COUNT


def test_the_grid_covers_every_function(values):
    assert {node.function for text in values for node in walk(parse(text)) if isinstance(node, Call)} == set(FUNCTIONS)


def test_a_single_new_row_gets_its_fitted_value(values):
    for text in values:
        if text.endswith("%in% z"):  # The set is a column, so it changes with the data, as in R.
            continue
        states = {}
        fitted = evaluate_expression(text, TABLE, states)
        predicted = evaluate_expression(text, TABLE[3:4], states)
        if isinstance(fitted, Factor):
            assert predicted.get_labels() == fitted.get_labels()[3], text
        else:
            np.testing.assert_allclose(predicted.astype(float), fitted[3:4], 1e-10, 1e-12, err_msg=text)


def test_terms_expand_as_in_r():
    for right_side, expected in REFERENCE["terms"].items():
        formula = read_formula(f"y ~ {right_side}", dot=list)
        assert {"intercept": formula.intercept, "labels": formula.labels} == expected, right_side


@pytest.mark.parametrize("text", [r'a == "say \"no\""', r'a == "C:\\data\n"', "`TRUE` + 1"])
def test_labels_parse_back_to_the_same_expression(text):
    assert format_node(parse(text)) == text


def test_membership_ignores_unused_categories():
    table = TABLE.assign(other=pd.Categorical(["lo"] * 8, ["lo", "hi"]))
    assert evaluate_expression("a %in% other", table).tolist() == (TABLE["a"] == "lo").tolist()


def test_large_integer_codes_compare_exactly():
    table = pd.DataFrame({"g": [2**60, 2**60 + 1], "h": [2**60 + 1] * 2})
    assert evaluate_expression("g == h", table).tolist() == [False, True]
    assert evaluate_expression(f"g == '{2**60}'", table).tolist() == [True, False]


def test_dates_count_days_unless_compared_with_text():
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=2)})
    assert evaluate_expression("as.numeric(day)", table).tolist() == [18262, 18263]
    for text in ["day == 18263", "day == '2020-01-02'", "day %in% c('2020-01-02', '2021-01-01')", "day != min(day)"]:
        assert evaluate_expression(text, table).tolist() == [False, True], text
    with pytest.raises(jaxsel.JaxselError, match="'2020/1/2' is not supported"):
        evaluate_expression("day == '2020/1/2'", table)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("day > '2020-02-01'", [False, False, True]),
        ("day >= '2020-02-01'", [False, True, True]),
        ("day <= '2020/2/1'", [True, True, False]),
        ("'2020-02-01' > day", [True, False, False]),
        ("time < '2020-02-01 06:30'", [True, False, False]),
        ("time <= '2020-02-01 06:30:00'", [True, True, False]),
    ],
)
def test_dates_are_ordered_against_text_as_in_r(text, expected):
    days = pd.date_range("2020-01-31", periods=3)
    table = pd.DataFrame({"day": days.date, "time": days + pd.Timedelta(minutes=390)})
    assert evaluate_expression(text, table).tolist() == expected


@pytest.mark.parametrize(
    ("literal", "message"), [("01/02/2020", "is not supported"), ("2020-02-30", "not a valid date")]
)
def test_ordering_dates_against_other_text_is_an_error(literal, message):
    table = pd.DataFrame({"day": pd.date_range("2020-01-31", periods=3)})
    with pytest.raises(jaxsel.JaxselError, match=message):
        evaluate_expression(f"day > '{literal}'", table)


def test_a_date_comparison_applies_to_new_dates_as_text(data):
    table = data.assign(day=pd.date_range("2020-01-29", periods=8))
    model = jaxsel.fit('y ~ I(day > "2020-02-01")', table)
    predicted = model.predict({"day": ["2020-02-01", "2020-02-02"]})["estimate"]
    np.testing.assert_allclose(predicted, [table["y"][:4].mean(), table["y"][4:].mean()])


def test_levels_sort_by_code_point():
    assert evaluate_expression("factor(a)").levels == ("Mid", "hi", "it's", "lo")


def test_summaries_use_the_complete_rows(data):
    design = build_design("y ~ 0 + scale(x) + I(x - median(x))", data.assign(y=data["y"].mask(data["x"] > 5)))
    x = data["x"][data["x"] <= 5]
    np.testing.assert_allclose(design.x, np.column_stack([(x - x.mean()) / x.std(), x - x.median()]))


@pytest.mark.parametrize(
    ("formula", "alternative"),
    [
        *[(f"y ~ {name}(x, k = 3)", "poly(x, 3)") for name in ["s", "lo", "rcs", "ns", "bs", "splines::ns", "cs"]],
        *[(f"y ~ {name}(x, z)", "poly(x, 2) * poly(z, 2)") for name in ["te", "ti", "t2"]],
        ("Surv(x, flag) ~ z", "offset(log(time))"),
        ("y ~ strata(a)", "(1 | g)"),
        ("y ~ x + Error(a/k)", "(1 | a/b)"),
        ("y ~ ar1(0 + factor(k) | a)", "(x | g)"),
        ("y ~ us(x | a)", "(x | g)"),
        ("y ~ x + (s(z) | a)", "poly"),
        ("y ~ x + zi(s(z))", "poly"),
        ("y ~ x - s(z)", "poly"),
        ("y ~ C(a, contr.sum)", "relevel"),
        ("y ~ logit(p)", "qlogis"),
        ("y ~ signif(x, 2)", "round"),
        ("y ~ qnorm(p)", "as a column"),
        ("y ~ base::log(x)", "Write log()"),
        ("y ~ data$x", "column alone"),
        ("y ~ x[1]", "in the data"),
        ("y ~ I(x %*% z)", "%in%"),
        ("y ~ I(flag && flag)", "row by row"),
        ("y ~ ifelse(z > 0, z, NA)", "missing values"),
        ("y ~ x - offset(z)", "Negate"),
    ],
)
def test_an_unsupported_function_names_the_nearest_method(formula, alternative, data):
    with pytest.raises(jaxsel.JaxselError, match=f"not supported.*{re.escape(alternative)}") as error:
        jaxsel.fit(formula, data)
    assert "Did you mean" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "alternative"),
    [
        ({"family": "compois"}, "quasipoisson"),
        ({"family": "nbinom1"}, "quasipoisson"),
        ({"family": "truncated_poisson"}, "zero_inflation"),
        ({"family": "betabinomial"}, "quasibinomial"),
        ({"family": "betar"}, "'beta'"),
        ({"family": "tw()"}, "'tweedie'"),
        ({"family": "quasi"}, "quasipoisson"),
        ({"family": "negative.binomial(2)"}, "no arguments"),
        ({"family": "binomial(link = 'probit')"}, "link='probit'"),
        ({"family": "vonmises"}, "gamma, gaussian"),
        ({"family": "binomial", "link": "cauchit"}, "'probit'"),
        ({"family": "binomial", "link": "loglog"}, "exchanged"),
        ({"family": "poisson", "link": "power(0.5)"}, "'sqrt'"),
        ({"family": "poisson", "link": "inverse"}, "log, identity"),
    ],
    ids=str,
)
def test_an_unsupported_family_or_link_names_the_nearest_method(options, alternative, data):
    with pytest.raises(jaxsel.JaxselError, match=f"not supported.*{re.escape(alternative)}") as error:
        jaxsel.fit("y ~ x", data, **options)
    assert "Did you mean" not in str(error.value)


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("y ~ sqr(x)", {}, "sqrt"),
        ("y ~ lgo(x)", {}, "log"),
        ("y ~ Factor(k)", {}, "factor"),
        ("y ~ x", {"family": "Poisson"}, "poisson"),
        ("y ~ x", {"family": "binomial", "link": "probti"}, "probit"),
    ],
)
def test_a_typing_error_gets_a_suggestion(formula, options, expected, data):
    with pytest.raises(jaxsel.JaxselError, match=f"Did you mean '{expected}'"):
        jaxsel.fit(formula, data, **options)
