"""A mixed model's tests and intervals: lmerTest's for linear models, and t and F references for GLMMs."""

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, stored
from scipy import special, stats

import jaxsel
from jaxsel.solvers.linear_mixed.solver import LinearMixedSolver

LMERTEST_RESULTS = stored("mixed_inference")
DATA = pd.read_csv(REFERENCE / "mixed_inference.csv")
F_COLUMNS = ["df", "statistic", "p_value", "denominator_df"]
TOLERANCE = 5e-4


def make_grouped_data(seed, group_count, group_size=10):
    """Return balanced data and the generator that drew them.

    The columns are the group `g`, a group-level treatment `t`, a row-level `x` and a normal group `effect`.
    """
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(group_count), group_size)
    data = pd.DataFrame({"g": group, "t": group % 2, "x": rng.normal(size=len(group))})
    return data.assign(effect=rng.normal(size=group_count)[group]), rng


@pytest.mark.parametrize("name", LMERTEST_RESULTS)
def test_linear_mixed_inference_matches_lmertest(name):
    expected = LMERTEST_RESULTS[name]
    model = jaxsel.fit(data=DATA, **expected["arguments"])
    coefficients = model.coefficients.dropna()  # lmerTest also reports coefficients that depend on a dropped column
    inestimable_count = 2 if name == "empty_cell" else 0
    assert len(coefficients) == len(expected["coefficients"]) - inestimable_count
    expected_coefficients = {term: expected["coefficients"][term] for term in coefficients.index}
    assert_close(coefficients[["estimate", "se", "df", "p_value"]], expected_coefficients, TOLERANCE, 1e-9)
    for anova_type, expected_table in expected["anova"].items():
        assert_close(model.anova(int(anova_type))[F_COLUMNS], expected_table, TOLERANCE, 1e-9)
    assert_close(model.drop1()[F_COLUMNS], expected["drop1"], TOLERANCE, 1e-9)
    offset = DATA["w"][:3] / 2 if name == "weighted" else 0
    assert_close(model.predict(DATA[:3])[["lower", "upper"]].sub(offset, axis=0), expected["means"], TOLERANCE, 1e-5)


@pytest.mark.parametrize("group_count", [4, 6, 10])
def test_group_level_test_equals_the_t_test_of_group_means(group_count):
    data, rng = make_grouped_data(1, group_count)
    data["y"] = 2 * data.effect + rng.normal(size=len(data))
    means = data.groupby("g").y.mean()
    expected = stats.ttest_ind(means[1::2], means[::2])
    model = jaxsel.fit("y ~ t + (1 | g)", data)
    assert model.anova().p_value["t"] == pytest.approx(expected.pvalue, rel=1e-3)
    assert_close(model.coefficients.loc["t", ["lower", "upper"]], expected.confidence_interval(), 1e-3)


def test_default_fit_ranks_by_ml_and_reports_by_reml():
    formula = "y ~ altitude + x + (1 | site)"
    default = jaxsel.fit(formula, DATA, reml=None)
    ml = jaxsel.fit(formula, DATA, reml=False)
    reml = jaxsel.fit(formula, DATA, reml=True)
    assert default.loglik == ml.loglik != reml.loglik
    assert default.criteria.equals(ml.criteria)
    assert ml.variance_components["sd"].iloc[0] < 0.9 * reml.variance_components["sd"].iloc[0]
    for get_table in (
        lambda model: model.coefficients,
        lambda model: model.variance_components,
        lambda model: model.random_effects["site"],
        lambda model: model.predict(groups=True),
        lambda model: model.residuals(),
        lambda model: model.influence(),
    ):
        assert_close(get_table(default), get_table(reml), TOLERANCE, 1e-6)
    assert "by REML" in repr(default)
    assert "criteria are by maximum likelihood" in " ".join(repr(default).split())
    assert "REML" not in repr(ml)
    assert "REML" not in repr(jaxsel.compare([ml]).best)


def test_models_from_searches_report_by_reml():
    formula = "y ~ altitude + x + f + (1 | site)"
    selection = jaxsel.dredge(formula, DATA, fixed=["altitude", "x", "f"])
    steps = jaxsel.step(formula, DATA, fixed=["altitude", "x", "f"])
    for model in (selection.best, steps.best, jaxsel.compare([formula], DATA).best):
        assert_close(model.anova()[F_COLUMNS], LMERTEST_RESULTS["intercept"]["anova"]["2"], TOLERANCE)
    held_out_model = selection.split()
    expected = jaxsel.fit(formula, DATA.loc[held_out_model.residuals().index], reml=True)
    assert_close(held_out_model.coefficients, expected.coefficients, 1e-3)


def test_fitting_and_ranking_do_not_refit_by_reml(monkeypatch):
    monkeypatch.delattr(LinearMixedSolver, "with_reml")
    model = jaxsel.fit("y ~ x + f + (1 | site)", DATA)
    selection = jaxsel.dredge("y ~ x + f + (1 | site)", DATA)
    assert selection.best.criteria["AIC"] == pytest.approx(model.criteria["AIC"])
    assert selection.average().coefficients()["se"].notna().all()


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("I(y > 1)", "binomial")])
def test_anova_add1_drop1_lrt_and_step_give_the_same_f_test(response, family):
    smaller = jaxsel.fit(f"{response} ~ x + (1 | site)", DATA, family=family)
    larger = jaxsel.fit(f"{response} ~ x + habitat + (1 | site)", DATA, family=family)
    expected = larger.drop1().loc["habitat", F_COLUMNS]
    assert expected["denominator_df"] < 8
    for table in (larger.anova(), larger.anova(3), smaller.add1("habitat", DATA)):
        assert_close(table.loc["habitat", F_COLUMNS], expected, TOLERANCE)
    test = jaxsel.lrt(smaller, larger, "F")
    assert_close([test.df, test.statistic, test.p_value, test.residual_df], expected.to_numpy(), TOLERANCE)
    for direction, alpha in (("backward", 1e-9), ("forward", 1)):
        steps = jaxsel.step(
            larger.formula, DATA, family=family, criterion="F", direction=direction, alpha=alpha, fixed="x"
        )
        assert steps.path["p_value"][1] == pytest.approx(expected["p_value"], rel=TOLERANCE)

    likelihood_ratio = 2 * (larger.loglik - smaller.loglik)
    default = jaxsel.lrt(smaller, larger)
    assert (default.statistic, default.p_value) == pytest.approx((likelihood_ratio, test.p_value))
    chi_squared_p = stats.chi2.sf(likelihood_ratio, 2)
    assert jaxsel.lrt(smaller, larger, "LRT").p_value == pytest.approx(chi_squared_p)
    assert larger.anova(test="LRT").p_value["habitat"] == pytest.approx(chi_squared_p, rel=1e-5)


def test_f_test_of_an_offset_tests_a_slope_of_one():
    smaller = jaxsel.fit("y ~ offset(x) + (1 | site)", DATA, reml=True)
    larger = jaxsel.fit("y ~ x + (1 | site)", DATA, reml=True)
    slope = larger.coefficients.loc["x"]
    assert jaxsel.lrt(smaller, larger, "F").statistic == pytest.approx(((slope.estimate - 1) / slope.se) ** 2)


def test_f_test_of_an_intercept_is_its_t_test():
    smaller = jaxsel.fit("y ~ 0 + x + (1 | site)", DATA)
    larger = jaxsel.fit("y ~ 1 + x + (1 | site)", DATA)
    assert jaxsel.lrt(smaller, larger, "F").p_value == pytest.approx(larger.coefficients.p_value["(Intercept)"])


def test_f_test_of_a_random_term_is_an_error():
    with pytest.raises(jaxsel.JaxselError, match="random terms"):
        jaxsel.lrt(jaxsel.fit("y ~ 1", DATA), jaxsel.fit("y ~ x + (1 | site)", DATA), "F")


def test_prediction_interval_has_the_df_of_its_mean_squares():
    data, rng = make_grouped_data(2, 6)
    data["y"] = data.effect + rng.normal(size=60)
    between_mean_square = 10 * data.groupby("g").y.mean().var()
    within_mean_square = data.groupby("g").y.var().mean()
    variance_terms = np.array([between_mean_square * (1 / 10 + 1 / 60), within_mean_square * 0.9])
    satterthwaite_df = variance_terms.sum() ** 2 / (variance_terms**2 / [5, 54]).sum()
    expected_half_width = stats.t.isf(0.025, satterthwaite_df) * np.sqrt(variance_terms.sum())
    predicted = jaxsel.fit("y ~ 1 + (1 | g)", data).predict(data[:1], interval="prediction").iloc[0]
    assert predicted.upper - predicted.estimate == pytest.approx(expected_half_width, rel=1e-4)


def test_term_without_replication_has_no_test():
    model = jaxsel.fit("y ~ factor(site) + x + (1 | site)", DATA)
    assert model.anova()["p_value"].isna().tolist() == [True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"family": "poisson"},
        {"family": "quasipoisson"},
        {"family": "negative_binomial"},
        {"family": "poisson", "zero_inflation": "~ 1"},
        {"family": "gamma", "link": "log"},
        {"family": "tweedie"},
    ],
)
def test_glmm_df_follow_the_number_of_groups(options):
    """For a contrast between G balanced groups, with p group-level coefficients, df = 2 G / (p + 2)."""
    data, rng = make_grouped_data(3, 10)
    data["y"] = rng.poisson(rng.gamma(10, np.exp(4 + data.effect) / 10))
    model = jaxsel.fit("y ~ t + x + (1 | g)", data, **options)
    table = model.coefficients
    assert table.df["t"] == pytest.approx(5, rel=0.02)
    assert table.df["x"] > 25
    assert_close(table.p_value.dropna(), (2 * stats.t.sf(abs(table.statistic), table.df))[table.p_value.notna()])
    assert_close(model.anova().p_value, table.p_value[["t", "x"]], 1e-6)
    predicted = model.predict({"t": [0], "x": [0]}, scale="link")
    assert_close(predicted[["lower", "upper"]].iloc[0], table.loc["(Intercept)", ["lower", "upper"]], 1e-6)


def test_glmm_df_follow_the_groups_of_a_random_slope():
    data, rng = make_grouped_data(4, 10, 30)
    data["y"] = rng.poisson(np.exp(3 + data.effect + rng.normal(0, 0.5, 10)[data.g] * data.x))
    assert jaxsel.fit("y ~ x + (x | g)", data, family="poisson").coefficients.df["x"] == pytest.approx(20 / 3, rel=0.05)


def test_glmm_df_follow_the_groups_of_a_singular_fit():
    data = make_grouped_data(5, 10)[0].assign(y=np.tile(np.arange(10), 10))
    model = jaxsel.fit("y ~ t + (1 | g)", data, family="poisson")
    assert model.status == "singular"
    assert model.coefficients.df["t"] == pytest.approx(5, rel=1e-3)


def test_separated_glmm_term_is_tested_by_its_likelihood_ratio():
    data, rng = make_grouped_data(6, 10)
    data["y"] = rng.binomial(1, special.expit(data.effect)) * data.t
    model = jaxsel.fit("y ~ t + x + (1 | g)", data, family="binomial")
    test = model.anova().loc["t"]
    assert test.statistic == pytest.approx(model.anova(test="LRT").statistic["t"])
    assert test.denominator_df == pytest.approx(5, rel=0.02)


def test_quasi_glmm_likelihood_ratio_is_scaled_by_the_dispersion():
    poisson = jaxsel.fit("w ~ x + (1 | site)", DATA, family="poisson")
    quasi = jaxsel.fit("w ~ x + (1 | site)", DATA, family="poisson", dispersion=4)
    assert quasi.drop1("LRT").statistic["x"] == pytest.approx(poisson.drop1("LRT").statistic["x"] / 4)


@pytest.mark.parametrize(("family", "group_count"), [("gaussian", 6), ("poisson", 10)])
def test_null_p_values_follow_the_exact_test_of_group_means(family, group_count):
    """Pairing with an exact test shows the error rate with few replicates. benchmarks/error_rates.py runs many."""
    p_values = []
    for seed in range(40):
        data, rng = make_grouped_data(seed, group_count)
        data["y"] = rng.normal(data.effect) if family == "gaussian" else rng.poisson(np.exp(3 + data.effect))
        means = data.groupby("g").y.mean()
        means = means if family == "gaussian" else np.log(means)
        exact_p_value = stats.ttest_ind(means[::2], means[1::2]).pvalue
        model = jaxsel.fit("y ~ t + (1 | g)", data, family=family)
        p_values.append([model.coefficients.p_value["t"], exact_p_value])
    actual, expected = np.transpose(p_values)
    assert (actual < 0.05).sum() == (expected < 0.05).sum() > 0
    is_small = expected < 0.1
    assert_close(actual[is_small], expected[is_small], 0, 0.01)


def test_report_names_the_estimator_and_the_df_method(tmp_path):
    jaxsel.fit("y ~ x + (1 | site)", DATA).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "refit by restricted maximum likelihood" in page
    assert "Satterthwaite" in page
