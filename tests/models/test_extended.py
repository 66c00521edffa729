"""Beta, Tweedie and zero-inflated models: agreement with glmmTMB, boundaries, separation and invariances."""

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, assert_kernel_runs, by_model, stored
from scipy import integrate, special, stats

import jaxsel
from jaxsel.fitting import planner
from jaxsel.models import tweedie_series
from jaxsel.models.tweedie import Tweedie

TWEEDIE = Tweedie.bind("log")
R_RESULTS = stored("extended")
DATA = pd.read_csv(REFERENCE / "extended.csv")
MODEL_CASES = {
    "beta": ("cover", {"family": "beta"}),
    "tweedie": ("mass", {"family": "tweedie"}),
    "inflated": ("clumped", {"family": "negative_binomial", "zero_inflation": "~ z"}),
}
INFLATED_POISSON = {"family": "poisson", "zero_inflation": "~ 1"}


@pytest.mark.parametrize("name", [name for name in R_RESULTS["models"] if "vanishing" not in name])
def test_a_model_has_glmmtmbs_estimates_and_predictions(name):
    expected = R_RESULTS["models"][name]
    model = jaxsel.fit(data=DATA, **expected["options"])
    assert (model.df, model.loglik) == (expected["df"], pytest.approx(expected["loglik"], abs=1e-5))
    assert list(model.coefficients.index) == list(expected["coefficients"])
    assert_close(model.coefficients[["estimate", "se"]], expected["coefficients"], 1e-3, 1e-4)
    for parameter, value in expected.get("auxiliary", {}).items():
        assert model.criteria[parameter] == pytest.approx(value, rel=1e-4)
    assert_close(model.predict(groups="|" in model.formula)["estimate"][:4], np.array(expected["fitted"]), 1e-4)
    for scale, rows in expected["predictions"].items():
        prediction = model.predict(DATA[:4], scale)
        expected_estimate, expected_se = np.array(rows, float).T[:2]
        assert_close(prediction["estimate"], expected_estimate, 1e-4, 1e-5)
        assert_close(prediction["se"], expected_se, 1e-3)


def test_inflation_terms_in_the_formula_are_selected_as_mumin_selects_them():
    selection = jaxsel.dredge("count ~ a + b + zi(z + b)", DATA, family="poisson")
    expected = R_RESULTS["selected"]
    assert_close(selection.table["AICc"], np.array(expected["AICc"]), 0, 1e-4)
    assert_close(selection.importance(), expected["importance"], 0, 1e-5)
    assert_close(selection.average().coefficients()[["estimate", "se"]], expected["average"], 2e-3, 1e-5)


def test_terms_of_the_option_are_in_every_model_and_a_formula_refits_its_model():
    selection = jaxsel.dredge("count ~ a + zi(b * z)", DATA, family="poisson", zero_inflation="~ z", fixed="a")
    assert sorted(selection.table["terms"]) == [("a",), ("a", "zi(b)"), ("a", "zi(b)", "zi(z):zi(b)")]
    assert selection.coefficients["zi_z"].notna().all()
    for model, (_, row) in zip(selection, selection.coefficients.iterrows()):
        refit = jaxsel.fit(model.formula, DATA, family="poisson")
        assert refit.loglik == pytest.approx(model.loglik)
        assert_close(row.dropna(), refit.coefficients["estimate"], 1e-5)
    dot_model = jaxsel.fit("count ~ a + f", DATA, family="poisson", zero_inflation="~ .")
    assert dot_model.formula == "count ~ a + f + zi(a + f)"
    assert jaxsel.fit("count ~ a", DATA, family="poisson", zero_inflation="~ 0").df == 2


def test_a_missing_inflation_variable_drops_its_row_from_every_model():
    data = DATA.assign(z=DATA.z.mask(DATA.index < 5))
    assert jaxsel.dredge("count ~ a", data, family="poisson", zero_inflation="~ z").n_obs == len(DATA) - 5
    assert jaxsel.compare(["count ~ a", "count ~ a + zi(z)"], data, family="poisson").n_obs == len(DATA) - 5


@pytest.mark.parametrize("name", ["vanishing", "vanishing, mixed"])
def test_inflation_that_goes_to_zero_is_a_boundary_with_the_uninflated_estimates(name):
    options = R_RESULTS["models"][name]["options"]
    model = jaxsel.fit(data=DATA, **options)
    uninflated = jaxsel.fit(options["formula"], DATA, family="poisson")
    assert (model.status, model.df) == ("boundary", uninflated.df + 1)
    assert model.loglik == pytest.approx(R_RESULTS["models"][name]["loglik"], abs=1e-5)
    assert model.coefficients.loc["zi_(Intercept)"].isna().all()
    assert_close(model.coefficients[:2].loc[:, :"p_value"], uninflated.coefficients.loc[:, :"p_value"], 1e-3, 1e-6)
    assert_close(model.predict(), uninflated.predict(), 1e-4)
    assert model.predict(scale="inflation")["estimate"].max() < 1e-6


def test_inflation_can_vanish_or_be_certain_in_one_level():
    data = DATA.assign(
        y=np.where(DATA.f == "p", DATA["count"] + 1, DATA["count"]), zeroed=DATA["count"] * (DATA.f != "r")
    )
    model = jaxsel.fit("y ~ a", data, family="poisson", zero_inflation="~ 0 + f")
    assert model.status == "boundary"
    assert model.coefficients["estimate"].isna().tolist() == [False, False, True, False, False]
    model = jaxsel.fit("zeroed ~ a", data, family="poisson", zero_inflation="~ f")
    assert model.status == "separation"
    assert model.predict()["estimate"][data.f == "r"].max() < 1e-6
    assert model.loglik == pytest.approx(jaxsel.fit(model.formula, data[data.f != "r"], family="poisson").loglik)


@pytest.mark.parametrize("options", [{"family": "tweedie"}, INFLATED_POISSON])
@pytest.mark.parametrize("random", ["", " + (1 | g)"])
def test_a_level_of_zeros_is_separation(options, random):
    data = DATA.assign(y=(DATA["mass"] if "tweedie" in options.values() else DATA["count"]) * (DATA.f != "r"))
    model = jaxsel.fit(f"y ~ a + f{random}", data, **options)
    other_levels = jaxsel.fit(f"y ~ a + f{random}", data[data.f != "r"], **options)
    assert (model.status, model.loglik) == ("separation", pytest.approx(other_levels.loglik, abs=1e-5))
    assert np.isnan(model.coefficients.loc["fr", "estimate"])
    assert_close(model.coefficients.loc[other_levels.coefficients.index, "se"], other_levels.coefficients["se"], 1e-3)
    assert model.predict()["estimate"][data.f == "r"].max() < 1e-7


def test_single_trials_with_equal_probabilities_leave_inflation_undetermined():
    data = DATA.assign(y=DATA.hits > 2)
    model = jaxsel.fit("y ~ 1", data, family="binomial", zero_inflation="~ 1")
    assert model.status == "aliased"
    assert model.coefficients["estimate"].isna().all()
    assert_close(model.predict()["estimate"][:1], np.array([data.y.mean()]), 1e-4)


def test_a_tweedie_power_at_two_is_a_boundary_with_the_gamma_likelihood():
    data = DATA.assign(y=np.exp(DATA.a + DATA.b))
    model = jaxsel.fit("y ~ a", data, family="tweedie")
    shape = 1 / model.criteria["dispersion"]
    assert (model.status, model.criteria["power"]) == ("boundary", pytest.approx(2, abs=1e-4))
    gamma_loglik = stats.gamma.logpdf(data.y, shape, scale=model.predict()["estimate"] / shape).sum()
    assert model.loglik == pytest.approx(gamma_loglik, abs=2e-3)


@pytest.mark.parametrize("power", [1.02, 1.2, 1.5, 1.9, 1.999])
@pytest.mark.parametrize("dispersion", [0.003, 0.1, 0.6, 8])
def test_the_tweedie_series_equals_the_sum_of_all_its_terms(power, dispersion):
    y = np.geomspace(0.01, 30, 25)
    event_counts = np.arange(1, 400_000 if power > 1.99 else 20_000)[:, None]
    mixture = TWEEDIE.create_distribution(y, 1, dispersion, power)
    terms = stats.poisson.logpmf(event_counts, mixture.event_count)
    terms += stats.gamma.logpdf(y, event_counts * mixture.shape, scale=mixture.scale)
    loss = tweedie_series.compute_saturated_loss(y[:, None], np.array([dispersion]), np.array([power]))[:, 0]
    assert_close(loss, -special.logsumexp(terms, 0), 0, 2e-8)


@pytest.mark.parametrize("power", [1.07, 1.15, 1.5, 1.95])
def test_the_tweedie_quadrature_and_cdf_agree_with_the_density(power):
    y = np.unique(np.random.default_rng(0).gamma(1, 1, 3000))
    auxiliary = (np.array([0.7]), np.array([power]))
    rules = list(tweedie_series.list_rules(y, np.ones(len(y))))
    nodes, weights = rules[tweedie_series.count_failing_rules(auxiliary[1])[0]]
    row_losses = tweedie_series.compute_saturated_loss(y[:, None], *auxiliary)[:, 0]
    node_losses = tweedie_series.compute_saturated_loss(nodes[:, None], *auxiliary)[:, 0]
    assert len(nodes) < 250
    assert weights @ node_losses == pytest.approx(row_losses.sum(), abs=1e-6)
    grid = np.linspace(0.5, 3, 2001)[:, None]
    density = np.exp(
        -TWEEDIE.compute_loss(grid, np.zeros(1), *auxiliary) - tweedie_series.compute_saturated_loss(grid, *auxiliary)
    )
    lower_cdf, upper_cdf = TWEEDIE.create_distribution(np.ones(2), 1, 0.7, power).cdf(np.array([0.5, 3]))
    assert upper_cdf - lower_cdf == pytest.approx(integrate.simpson(density[:, 0], x=grid[:, 0]), abs=1e-6)


@pytest.mark.parametrize("case", MODEL_CASES)
@pytest.mark.parametrize("random", ["", " + (1 | g)"])
def test_units_and_the_order_of_rows_and_terms_change_nothing(case, random):
    response, options = MODEL_CASES[case]
    unit = 1e-9 if case == "tweedie" else 1
    transformed_data = DATA.assign(a=1e6 + 1e3 * DATA.a, z=DATA.z * 1e-5 - 2, **{response: DATA[response] * unit})[::-1]
    expected = jaxsel.dredge(f"{response} ~ a + f{random}", DATA, **options)
    actual = jaxsel.dredge(f"{response} ~ f + a{random}", transformed_data, **options)
    assert_close(by_model(actual) + np.log(unit) * (DATA[response] > 0).sum(), by_model(expected), 0, 1e-5)
    assert_close(actual.average().predict() / unit, expected.average().predict(), 1e-3)


@pytest.mark.parametrize(("case", "random"), [("tweedie", ""), ("inflated", ""), ("inflated", " + (1 | g)")])
def test_compiled_kernels_agree_with_numpy(case, random, monkeypatch):
    response, options = MODEL_CASES[case]
    formula = f"{response} ~ a + b + f + {'zi(b)' if case == 'inflated' else 'z'}{random}"
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, DATA, **options)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    with assert_kernel_runs():
        compiled = jaxsel.dredge(formula, DATA, **options)
    assert_close(by_model(compiled), by_model(expected), 0, 1e-6)
    assert_close(compiled.average().coefficients(), expected.average().coefficients(), 2e-3, 1e-4)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("I(pmin(mass, 1)) ~ a", {"family": "beta"}, r"in row \d+.* exactly 0 or 1.*binomial.* \* 239 \+ 0.5\) / 240"),
        ("I(100 * cover) ~ a", {"family": "beta"}, "Divide percentages"),
        ("b ~ a", {"family": "tweedie"}, "0 or more"),
        ("I(0 * b + 2) ~ a", {"family": "tweedie"}, "constant"),
        ("mass ~ a", {"family": "gamma", "zero_inflation": "~ 1"}, "poisson.* not for gamma.*tweedie"),
        ("count ~ a + zi(1)", {"family": "quasipoisson"}, "not for quasipoisson"),
        ("count ~ a", INFLATED_POISSON | {"zero_inflation": "count ~ z"}, "no response"),
        ("count ~ a", INFLATED_POISSON | {"zero_inflation": True}, "no response"),
        ("count ~ a", INFLATED_POISSON | {"zero_inflation": "~ efort"}, "effort"),
        ("count ~ a", INFLATED_POISSON | {"zero_inflation": "~ (1 | g)"}, "cannot have random terms"),
        ("count ~ a:zi(z)", INFLATED_POISSON, "inside one zi"),
        ("count ~ a + zi(0 + f + factor(h))", {"family": "poisson"}, "would differ between models"),
    ],
)
def test_bad_input_is_an_error_that_names_its_cause(formula, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit(formula, DATA, **options)
