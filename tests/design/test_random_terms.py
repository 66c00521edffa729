"""Random terms in a formula: how a search treats them, and the errors for invalid ones."""

import pytest
from grouped_data import add_grouping_factors
from helpers import assert_close

import jaxsel


def test_random_terms_are_in_every_model_and_excluded_from_the_dot():
    sleepstudy = jaxsel.datasets.load("sleepstudy")
    selection = jaxsel.dredge("Reaction ~ . + (1 | Subject)", sleepstudy, extra=["marginal R2", "R2c"])
    expected_formulas = ["Reaction ~ Days + (1 | Subject)", "Reaction ~ 1 + (1 | Subject)"]
    assert [model.formula for model in selection] == expected_formulas
    assert_close(selection.table.loc[0, ["R2m", "R2c"]], selection.best.criteria[["R2m", "R2c"]])
    assert "18 groups of Subject" in repr(selection)
    assert "Residual" in repr(selection.best)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x0 + 1 | site", {}, "own parentheses"),
        ("y ~ x0:(1 | site)", {}, "Both sides"),
        ("y ~ (1 | Site)", {}, "Did you mean 'site'"),
        ("y ~ (1 | x1)", {}, "one row"),
        ("y ~ (1 | I(0 * site))", {}, "several groups"),
        ("y ~ (0 | site)", {}, "missing, constant or redundant"),
        ("y ~ x0", {"reml": True}, "linear mixed"),
    ],
)
def test_invalid_random_term_raises(formula, options, message, table):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit(formula, add_grouping_factors(table), **options)
