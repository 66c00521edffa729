"""Priors over models, compared with explicitly reweighted results of a uniform prior."""

import math

import numpy as np
import pytest
from helpers import assert_close, by_model, total

import jaxsel

CASES = {
    "blocks with factors": (f"y ~ {total(8)} + f + h + g:x0", {}),
    "constrained": (f"y ~ {total(10)} + f", {"fixed": "x3", "max_terms": 9, "criterion": "BIC"}),
    "mixed-model blocks": (f"y ~ {total(8)} + f + (1 | h)", {}),
    "logistic": (f"I(y > 0) ~ {total(4)} + f", {"family": "binomial"}),
}


@pytest.mark.parametrize(("formula", "options"), CASES.values(), ids=CASES)
def test_a_prior_multiplies_each_models_weight(table, formula, options):
    uniform = jaxsel.dredge(formula, table, **options)
    actual = jaxsel.dredge(formula, table, prior=0.2, **options)
    expected = uniform.table.assign(weight=uniform.table["weight"] * 0.25 ** uniform.table["terms"].map(len))
    expected["weight"] /= expected["weight"].sum()
    assert_close(actual.table.set_index("terms")["weight"], expected.set_index("terms")["weight"], 1e-5)
    assert actual.table["weight"].is_monotonic_decreasing
    for column in ("loglik", uniform.criterion):
        assert_close(by_model(actual, column), by_model(uniform, column), 1e-8)
    assert_close(actual.importance(), expected.explode("terms").groupby("terms")["weight"].sum(), 1e-5)
    expected_means = uniform.coefficients.fillna(0).T @ expected["weight"]
    assert_close(actual.average().coefficients()["estimate"], expected_means, 1e-4, 1e-8)
    assert list(actual.best_by_size()["terms"]) == list(uniform.best_by_size()["terms"])
    assert "and the prior" in repr(actual.subset(top=3))


@pytest.mark.parametrize("keep", [2, 100])
def test_predictions_on_the_response_scale_use_the_prior(table, keep):
    formula, options = CASES["logistic"]
    all_models = jaxsel.dredge(formula, table, prior="size", **options)
    predictions = [model.predict(table[:5])["estimate"] for model in all_models]
    expected = sum(weight * prediction for weight, prediction in zip(all_models.table["weight"], predictions))
    actual = jaxsel.dredge(formula, table, prior="size", keep=keep, **options).average().predict(table[:5])
    assert_close(actual["estimate"], expected, 1e-6)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("size", [1 / 4] * 4),
        ([9, 4, 3, 2, 1], [0.4, 0.3, 0.2, 0.1]),
        (lambda size: size, [0.1, 0.2, 0.3, 0.4]),
        (0.3, [math.comb(3, k) * 0.3**k * 0.7 ** (3 - k) for k in range(4)]),
    ],
)
def test_each_model_size_has_the_specified_prior_probability(cement, prior, expected):
    actual = jaxsel.dredge("y ~ .", cement, fixed="X1", prior=prior).table
    assert_close(np.exp(actual["log_prior"]).groupby(actual["terms"].map(len)).sum(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "sizes"}, "Did you mean 'size'"),
        ({"prior": 1}, "between 0 and 1"),
        ({"prior": [1, 2]}, "from 0 to 4"),
        ({"prior": lambda size: size}, "size 0 has 0"),
        ({"prior": "size", "criterion": "Cp"}, "likelihood's scale"),
    ],
)
def test_an_invalid_prior_raises_an_error_that_explains_it(cement, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.dredge("y ~ .", cement, **options)
