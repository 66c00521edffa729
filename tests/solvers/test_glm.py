"""Generalised linear models: agreement with R and between the Newton methods, separation and boundaries."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_kernel_runs, by_model, stored, total
from scipy import optimize, stats

import jaxsel
from jaxsel.fitting import planner
from jaxsel.solvers.newton import costs, plain_newton

R_RESULTS = stored("features")
MODELS = {
    "probit": ("type ~ glu + age", "pima", {"family": "binomial", "link": "probit"}),
    "gamma": ("Ozone ~ Wind + Temp", "airquality", {"family": "gamma"}),
    "quasi": ("Days ~ Eth + Age", "quine", {"family": "quasipoisson"}),
    "negative_binomial": ("Days ~ Eth + Age", "quine", {"family": "negative_binomial"}),
}


@pytest.fixture
def data(table):
    """Return `table` with a count, a binary and a positive response."""
    rng = np.random.default_rng(1)
    mean = np.exp(1 + table.y / 3)
    return table.assign(count=rng.poisson(mean), yes=table.y > 0.3, amount=rng.gamma(5, mean))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_rs_tests_deviance_and_link_predictions(name):
    formula, dataset, options = MODELS[name]
    expected = R_RESULTS["glm"][name]
    model = jaxsel.fit(formula, jaxsel.datasets.load(dataset).dropna(), **options)
    assert_close(model.coefficients[["estimate", "se", "statistic", "p_value"]], expected["coefficients"], 1e-5)
    assert_close(model.predict(scale="link")[["estimate", "se"]].head(3), expected["link"], 1e-6)
    for measure, default in {"deviance": None, "theta": 0, "dispersion": 1}.items():
        assert model.criteria.get(measure, default) == pytest.approx(expected[measure], 1e-6)


def test_pseudo_r2_and_adjusted_errors_are_mumins():
    pima = jaxsel.datasets.load("pima")
    formula = "type ~ glu + age + bp"
    ranked = jaxsel.dredge(formula, pima, family="binomial", criterion="McFadden", extra=["Nagelkerke R2", "deviance"])
    assert ranked.table["McFadden"].is_monotonic_decreasing
    assert ranked.table["weight"].isna().all()
    assert_close(ranked.table.iloc[0], {name: R_RESULTS["logistic"][name] for name in ("McFadden", "Nagelkerke")})
    assert_close(ranked.table["deviance"], -2 * ranked.table["loglik"])
    with pytest.raises(jaxsel.JaxselError, match="no model weights"):
        ranked.average()
    coefficients = jaxsel.dredge(formula, pima, family="binomial").average().coefficients(adjusted=True)
    assert_close(coefficients[["estimate", "se"]], R_RESULTS["logistic"]["adjusted"], 1e-6)


def test_a_given_dispersion_sets_qaic_and_scales_the_errors():
    quine = jaxsel.datasets.load("quine")
    formula = "Days ~ Eth + Sex + Lrn"
    selection = jaxsel.dredge(formula, quine, family="poisson", criterion="QAIC", dispersion=9)
    assert_close(selection.table["QAIC"], R_RESULTS["QAIC"])
    unscaled = jaxsel.fit(selection.best.formula, quine, family="poisson")
    assert_close(selection.best.coefficients["se"], 3 * unscaled.coefficients["se"], 1e-7)
    assert jaxsel.dredge(formula, quine, family="quasipoisson").criterion == "QAICc"


def test_only_overdispersed_counts_get_a_note(data):
    assert "overdispersed" in repr(jaxsel.dredge("Days ~ Eth", jaxsel.datasets.load("quine"), family="poisson"))
    assert "overdispersed" not in repr(jaxsel.dredge("count ~ y", data, family="poisson"))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (f"yes ~ {total(5)} + f * g + I(x0 + x1)", {"family": "binomial", "link": "cloglog"}),
        (f"count ~ {total(7)} + offset(log(w))", {"family": "negative_binomial"}),
        (f"amount ~ 0 + f + g + {total(4)}", {"family": "gamma", "link": "log", "weights": "w"}),
        (f"count ~ ({total(7)})^2", {"family": "poisson", "max_terms": 4}),
    ],
)
def test_compiled_kernels_agree_with_numpy(formula, options, data, monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, data, **options)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    monkeypatch.setattr(costs, "_MIN_COMPILED_STRAGGLER_ROWS", 0)
    with assert_kernel_runs():
        actual = jaxsel.dredge(formula, data, **options)
    assert_close(by_model(actual), by_model(expected), 0, 1e-7)
    assert by_model(actual, "status").equals(by_model(expected, "status"))
    for get_table in (lambda average: average.coefficients("conditional"), lambda average: average.predict()):
        expected_table = get_table(expected.average())
        errors = get_table(actual.average()) - expected_table
        assert_close(errors.div(expected_table.se, axis=0), 0 * expected_table, 0, 2e-4)


def test_many_rows_are_summed_in_blocks(data, compiled):
    with assert_kernel_runs():
        repeated = jaxsel.dredge("count ~ x0 + x1 + f", pd.concat([data] * 15), family="poisson")
    weighted = jaxsel.dredge("count ~ x0 + x1 + f", data, family="poisson", weights=np.full(150, 15))
    assert_close(by_model(repeated), by_model(weighted), 1e-10)


def test_units_and_row_order_do_not_matter(data):
    transformed_data = data.assign(x0=data.x0 * 1e8 + 1e9, x1=data.x1 * 1e-8).sample(frac=1, random_state=0)
    expected = jaxsel.dredge("yes ~ x0 * x1 + f", data, family="binomial")
    actual = jaxsel.dredge("yes ~ x0 * x1 + f", transformed_data, family="binomial")
    assert_close(by_model(actual), by_model(expected))
    assert_close(actual.average().predict(), expected.average().predict(), 1e-6)


@pytest.mark.parametrize("keep", [2, 100])
def test_an_averaged_prediction_is_the_weighted_mean_of_the_models_predictions(keep, data):
    models = jaxsel.dredge("yes ~ x0 + x3 + f + g", data, family="binomial")
    average = jaxsel.dredge("yes ~ x0 + x3 + f + g", data, family="binomial", keep=keep).average()
    new_data = data.assign(x0=4 * data.x0).head(9)
    weight = models.table["weight"].to_numpy()
    for scale in ("link", "response"):
        value, se = np.array([model.predict(new_data, scale).iloc[:, :2] for model in models]).transpose(2, 0, 1)
        prediction = average.predict(new_data, scale)
        mean = weight @ value
        variance = weight @ (se**2 + (value - mean) ** 2)
        assert_close(prediction[["estimate", "se"]], np.c_[mean, np.sqrt(variance)], 1e-7)
    assert prediction.estimate.between(prediction.lower, prediction.upper, inclusive="neither").all()
    assert ((prediction.lower > 0) & (prediction.upper < 1)).all()


def test_a_prediction_interval_approaches_the_familys_quantiles_in_a_large_sample():
    y = np.random.default_rng(0).gamma(4, 2, 20_000)
    prediction = jaxsel.fit("y ~ 1", {"y": y}, family="gamma").predict({"x": [0]}, interval="prediction")
    assert_close(
        prediction[["lower", "upper"]].iloc[0],
        stats.gamma(y.mean() ** 2 / y.var(), scale=y.var() / y.mean()).interval(0.95),
        2e-3,
    )
    prediction = jaxsel.fit("round(y) ~ 1", {"y": y}, family="poisson").predict({"x": [0]}, interval="prediction")
    assert tuple(prediction[["lower", "upper"]].iloc[0]) == stats.poisson(y.round().mean()).interval(0.95)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_quasi_separation_affects_only_the_diverging_coefficient(link, data):
    data = data.assign(yes=data.yes | (data.f == "c"))
    model = jaxsel.fit("yes ~ x0 + f", data, family="binomial", link=link)
    other_levels = jaxsel.fit("yes ~ x0 + f", data[data.f != "c"], family="binomial", link=link)
    assert (model.status, model.loglik) == ("separation", pytest.approx(other_levels.loglik, abs=1e-8))
    assert_close(model.coefficients.drop("fc"), other_levels.coefficients, 1e-5)
    assert model.coefficients.loc["fc"].isna().all()
    assert_close(model.predict()[data.f == "c"].iloc[0], [1, 0, 0, 1], floor=1e-8)
    average = jaxsel.dredge("yes ~ x0 + f", data, family="binomial", link=link).average()
    assert average.coefficients()["estimate"].isna().tolist() == [False, False, False, True]


@pytest.mark.parametrize("use_jax", [False, True])
def test_separated_levels_contribute_nothing_to_the_loglik(use_jax, data, monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1 if use_jax else np.inf)
    data = data.assign(count=data["count"] * (data.h != "q") * (data.f != "a"))
    logliks = by_model(jaxsel.dredge("count ~ x0 + x1 + f + h", data, family="poisson"))
    for terms, rows in {"f+h+x0": "h != 'q' and f != 'a'", "h+x1": "h != 'q'", "f": "f != 'a'"}.items():
        other_levels = jaxsel.fit(f"count ~ {terms}", data.query(rows), family="poisson")
        assert logliks[terms] == pytest.approx(other_levels.loglik, abs=1e-7)


@pytest.mark.parametrize(("response", "family"), [("yes", "binomial"), ("count", "poisson"), ("amount", "gamma")])
def test_plain_newton_steps_agree_with_damped_steps(response, family, data, monkeypatch):
    formula = f"{response} ~ {total(3)} + f"
    plain = jaxsel.dredge(formula, data, family=family)
    monkeypatch.setattr(plain_newton, "is_applicable", lambda _: False)
    damped = jaxsel.dredge(formula, data, family=family)
    assert_close(by_model(plain), by_model(damped))
    assert_close(plain.average().coefficients(), damped.average().coefficients(), 1e-5, 1e-9)


def test_complete_separation_reaches_the_supremum_and_leaves_the_other_models_unchanged(data):
    selection = jaxsel.dredge("yes ~ y + x0", data, family="binomial")
    assert (selection.best.status, selection.best.loglik) == ("separation", pytest.approx(0, abs=1e-8))
    assert selection.best.coefficients["estimate"].isna().all()
    assert_close(selection.average().predict()["estimate"], data.yes, floor=1e-8)
    assert by_model(selection)["x0"] == pytest.approx(jaxsel.fit("yes ~ x0", data, family="binomial").loglik)


def test_an_outlying_predictor_is_not_mistaken_for_separation(data):
    data.loc[data.yes.idxmax(), "x0"] = 1e5 * data.x0.std()
    assert jaxsel.fit("yes ~ x0", data, family="binomial").status == "ok"


def test_a_maximum_on_the_bound_is_reached():
    x = np.arange(8.0)
    y = np.array([0, 0, 0, 1, 3, 4, 9, 12])
    model = jaxsel.fit("y ~ x", {"x": x, "y": y}, family="poisson", link="identity")
    optimum = optimize.minimize_scalar(lambda slope: -stats.poisson.logpmf(y, slope * x).sum(), bounds=(0.1, 5))
    assert (model.status, model.loglik) == ("boundary", pytest.approx(-optimum.fun, abs=1e-6))


def test_failed_fits_keep_their_rows_and_are_counted_in_one_warning(data):
    with pytest.warns(jaxsel.JaxselWarning, match="2 of 4 models") as caught:
        selection = jaxsel.dredge("amount ~ 0 + w + y", data, family="gamma")
    assert len(caught) == 1
    assert selection.table["status"].tolist() == ["ok", "ok", "failed", "failed"]
    assert selection.table["weight"].head(2).sum() == pytest.approx(1)
    assert "failed" in repr(selection) + repr(selection[3])


def test_a_glm_selection_pickles(data):
    selection = jaxsel.dredge("count ~ x0 + f", data, family="negative_binomial", extra="deviance")
    assert_close(pickle.loads(pickle.dumps(selection)).average().predict(), selection.average().predict())
