"""Tests of terms, residuals, influence measures and assumption checks match R's."""

import numpy as np
import pandas as pd
import pytest
from custom_families import UnitVarianceNormal
from helpers import assert_close, stored

import jaxsel
from jaxsel.datasets import load

R_RESULTS = stored("course")
TEST_COLUMNS = ["df", "statistic", "p_value"]


@pytest.fixture(scope="module")
def models():
    air = load("airquality").dropna()
    herd_formula = "cbind(incidence, size - incidence) ~ factor(period) + log(size) + (1 | herd)"
    return {
        "weighted": jaxsel.fit("Ozone ~ Wind + Temp", air, weights="Day"),
        "counts": jaxsel.fit("Days ~ Eth * Age + Sex", load("quine"), family="poisson"),
        "gamma": jaxsel.fit("Ozone ~ Wind * Temp + Day", air, family="gamma"),
        "linear": jaxsel.fit("Reaction ~ Days + I(Days^2) + (Days | Subject)", load("sleepstudy"), reml=True),
        "herds": jaxsel.fit(herd_formula, load("cbpp"), family="binomial"),
    }


def test_analyses_of_deviance_match_r(models):
    assert_close(models["counts"].anova(1)[TEST_COLUMNS], R_RESULTS["anova"]["poisson_1"], 1e-6)
    assert_close(models["counts"].anova()[TEST_COLUMNS], R_RESULTS["anova"]["poisson_2"], 1e-6)
    assert_close(models["gamma"].anova()[TEST_COLUMNS], R_RESULTS["anova"]["gamma"], 1e-6)
    assert_close(models["counts"].drop1()[[*TEST_COLUMNS, "AIC"]], R_RESULTS["anova"]["drop1"], 1e-6)
    assert list(models["counts"].drop1().index) == ["Sex", "Eth:Age"]


def test_type_3_does_not_depend_on_the_order_of_levels_by_default():
    quine = load("quine")
    for data in (quine, quine.assign(Age=pd.Categorical(quine.Age, ["F2", "F0", "F3", "F1"]))):
        assert_close(jaxsel.fit("Days ~ Eth * Age + Sex", data).anova(3)[TEST_COLUMNS], R_RESULTS["anova"]["sum"])


def test_add1_respects_margins_with_a_scope_or_within_a_selection(air):
    air = air.dropna()
    expected = R_RESULTS["anova"]["add1"]
    from_scope = jaxsel.fit("Ozone ~ Wind + Temp", air).add1("~ . + Day + Wind:Temp + Day:Wind", air)
    selection = jaxsel.dredge("Ozone ~ Wind * Temp + Day * Wind", air, fixed=["Wind", "Temp"], max_terms=2)
    for table in (from_scope, selection.best.add1()):
        assert len(table) == 2
        assert_close(table[TEST_COLUMNS], expected)


def test_add1_rejects_a_term_that_would_lose_rows(air):
    with pytest.raises(jaxsel.JaxselError, match="different rows"):
        jaxsel.fit("Ozone ~ Wind", air).add1(["Solar.R"], air)


@pytest.mark.parametrize("name", ["linear", "herds"])
def test_a_mixed_models_drop1_matches_lme4(name, models):
    assert_close(models[name].drop1("LRT")[["df", "statistic", "AIC"]], R_RESULTS["mixed"][name]["drop1"], 0, 1e-5)


def test_a_mixed_models_leverage_includes_its_random_effects(models):
    assert_close(models["linear"].influence()["leverage"].head(12), R_RESULTS["mixed"]["linear"]["leverage"], 1e-4)
    # lme4's values for a GLMM exceed 1, so this one is checked against the hat matrix itself.
    herds = load("cbpp")
    model = models["herds"]
    mean = model.predict(groups=True)["estimate"]
    x = np.c_[pd.get_dummies(herds.period), np.log(herds["size"]), pd.get_dummies(herds.herd)].astype(float)
    x *= np.sqrt(herds["size"] * mean * (1 - mean)).to_numpy()[:, None]
    prior = np.diag(np.r_[np.zeros(5), np.full(15, 1 / model.variance_components["variance"].iloc[0])])
    assert_close(model.influence()["leverage"], np.diag(x @ np.linalg.solve(x.T @ x + prior, x.T)), 1e-5)


def test_dfbeta_has_the_sign_of_a_refit_under_a_decreasing_link(models, air):
    without = jaxsel.fit("Ozone ~ Wind * Temp + Day", air.dropna().iloc[1:], family="gamma")
    change = models["gamma"].coefficients["estimate"] - without.coefficients["estimate"]
    assert_close(np.sign(models["gamma"].influence().iloc[0, 3:].to_numpy()), np.sign(change).to_numpy())


@pytest.mark.parametrize("name", ["weighted", "counts", "gamma"])
def test_residuals_and_influence_match_r(name, models):
    model = models[name]
    expected = R_RESULTS["influence"][name]
    actual = model.influence().head(4)
    assert_close(actual.iloc[:, :3], expected["table"], 1e-6)
    assert_close(actual.iloc[:, 3:] * (-1 if name == "gamma" else 1), expected["dfbeta"], 1e-6, 1e-12)  # see above
    assert_close(
        np.transpose([model.residuals(kind)[:4] for kind in ("response", "pearson", "deviance")]),
        expected["residuals"],
        1e-6,
    )


def test_diagnostics_match_r(air):
    table = jaxsel.fit("Ozone ~ Wind + Temp", air.dropna()).diagnostics()
    assert_close(table[["statistic", "p_value"]], R_RESULTS["diagnostics"], 1e-5)
    assert table.loc["Kolmogorov-Smirnov", "statistic"] == pytest.approx(R_RESULTS["ks"])
    assert "116" in table.loc["Outlier", "reading"]


def test_count_diagnostics_reject_only_a_misspecified_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    y = rng.poisson(np.exp(1 + x / 2))
    well_specified, inflated = (
        jaxsel.fit("y ~ x", {"x": x, "y": counts}, family="poisson").diagnostics()["p_value"]
        for counts in (y, y * (rng.random(500) < 0.7))
    )
    assert well_specified.min() > 0.01
    assert (inflated[["Overdispersion", "Excess zeros", "Kolmogorov-Smirnov"]] < 0.01).all()


@pytest.mark.parametrize("name", ["weighted", "counts", "gamma", "linear", "herds"])
def test_every_class_of_model_has_diagnostics_and_vifs(name, models):
    assert models[name].diagnostics()["statistic"].notna().all()
    assert (models[name].vif()["vif"] >= 1).all()
    assert models[name].anova(3)["p_value"].between(0, 1).all()


@pytest.mark.parametrize(
    ("smaller", "larger", "message"),
    [
        ("Ozone ~ Wind", "Ozone ~ Temp + Day", "effects that the other lacks"),
        ("Ozone ~ Wind + Temp", "Ozone ~ Wind", "smaller comes first"),
        ("Ozone ~ Wind", "Ozone ~ Wind + Solar.R", "different rows"),
        ("log(Ozone) ~ Wind", "Ozone ~ Wind + Temp", "different responses"),
        ("Ozone ~ offset(Temp)", "Ozone ~ Wind", "effects that the other lacks"),
        ("Ozone ~ (1 | Month)", "Ozone ~ Wind + (1 | Day)", r"lacks \(1 \| Month\)"),
    ],
)
def test_lrt_rejects_models_that_are_not_nested(smaller, larger, message, air):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.lrt(jaxsel.fit(smaller, air), jaxsel.fit(larger, air))


@pytest.mark.parametrize(
    ("smaller", "larger", "df"),
    [("Wind", "poly(Wind, 3)", 2), ("offset(Temp)", "Temp", 1), ("Wind + (1 | Month)", "Wind + (Wind | Month)", 2)],
)
def test_lrt_detects_nesting_between_differently_named_terms(smaller, larger, df, air):
    small, large = (jaxsel.fit(f"Ozone ~ {terms}", air) for terms in (smaller, larger))
    test = jaxsel.lrt(small, large)
    assert (test.df, test.statistic) == (df, pytest.approx(2 * (large.loglik - small.loglik)))
    assert ("boundary" in repr(test)) == ("|" in larger)


@pytest.fixture(scope="module")
def empty_cell():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"habitat": np.tile(["bog", "fen", "heath"], 40), "road": np.repeat(["no", "yes"], 60)})
    data["y"] = rng.poisson(np.where(data.habitat == "heath", 40, 8))
    data["site"] = rng.integers(8, size=120)
    data["is_kept"] = 1 * ((data.habitat != "heath") | (data.road != "no"))
    return data


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("terms", ["habitat * road", "habitat * road + (1 | site)", "habitat / road"])
def test_type_3_tests_and_vif_with_an_empty_cell_are_rejected_by_name(terms, family, empty_cell):
    without_rows = jaxsel.fit(f"y ~ {terms}", empty_cell.query("is_kept == 1"), family=family)
    without_weight = jaxsel.fit(f"y ~ {terms}", empty_cell, family=family, weights="is_kept")
    for model in (without_rows, without_weight):
        message = r"habitat:road has no rows for \(habitat = heath, road = no\)"
        with pytest.raises(jaxsel.JaxselError, match=message):
            model.anova(type=3)
        with pytest.raises(jaxsel.JaxselError, match=message):
            model.vif()
        assert model.anova(type=2).p_value["habitat"] < 1e-6


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("zi(habitat * road)", "heath"),
        ("habitat * I(1 * (road == 'no'))", "aliased columns habitatheath:I"),
    ],
)
def test_type_3_tests_of_other_incomplete_interactions_are_rejected(terms, message, empty_cell):
    data = empty_cell.query("is_kept == 1").assign(y=lambda table: table.y * (table.index % 5 > 0))
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit(f"y ~ {terms}", data, family="poisson").anova(type=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda small, large, data: large.anova(2, coding="sum"), "type=3"),
        (lambda small, large, data: small.add1(data=data), "`scope`"),
        (lambda small, large, data: small.add1("Temp", weights="Day"), "`weights`"),
        (lambda small, large, data: jaxsel.lrt(small, large, seed=0), "`seed`"),
        (lambda small, large, data: jaxsel.lrt(small, large, progress=False), "`progress`"),
        (lambda small, large, data: jaxsel.step(large.formula, data, alpha=0.05), "`alpha`"),
        (lambda small, large, data: jaxsel.compare([small, large], family="gaussian"), "`family`"),
        (lambda small, large, data: jaxsel.compare({"a": small}, data, weights="Day"), "`data`, `weights`"),
        (lambda small, large, data: jaxsel.fit(large.formula, data, reml="no"), "`reml`"),
    ],
)
def test_an_argument_that_would_be_ignored_is_an_error(call, message, air):
    small, large = (jaxsel.fit(f"Ozone ~ {terms}", air) for terms in ("Wind", "Wind + Temp"))
    with pytest.raises(jaxsel.JaxselError, match=message):
        call(small, large, air)


@pytest.mark.parametrize("attribute", ["variance_components", "random_effects"])
def test_random_effect_tables_require_a_random_term(attribute, models):
    with pytest.raises(jaxsel.JaxselError, match="has no random term"):
        getattr(models["weighted"], attribute)


def test_quantile_residuals_are_normal_for_a_custom_family_with_negative_responses():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    data = {"x": x, "y": 3 * x + rng.normal(size=300)}
    actual, expected = (
        jaxsel.fit("y ~ x", data, family=family).diagnostics().loc["Shapiro-Wilk", "statistic"]
        for family in (UnitVarianceNormal, "gaussian")
    )
    assert actual == pytest.approx(expected)
