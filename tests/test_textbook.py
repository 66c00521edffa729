"""Values printed in teaching texts on model selection, to the digits given there."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from helpers import REFERENCE

import jaxsel


def load_table(name):
    return jaxsel.read_table(Path(__file__).parent / "textbook" / f"{name}.csv")


def parse_printed_values(text):
    return [
        pytest.approx(float(word), abs=0.51 * 10.0 ** Decimal(word).as_tuple().exponent, rel=0) for word in text.split()
    ]


@pytest.fixture
def duncan():
    return load_table("duncan").set_index("occupation")


def test_the_f_test_and_aic_of_ozone_models(air):
    wind, temp, both = (jaxsel.fit(f"Ozone ~ {terms}", air) for terms in ("Wind", "Temp", "Wind + Temp"))
    test = jaxsel.lrt(wind, both, test="F")
    assert [(model.residuals() ** 2).sum() for model in (wind, both)] == parse_printed_values("79859 53973")
    assert [test.statistic, test.p_value] == parse_printed_values("54.196 3.149e-11")
    assert [temp.criteria["AIC"], both.criteria["AIC"]] == parse_printed_values("1067.706 1049.741")


def test_ridge_on_ozone(air):
    ridge = jaxsel.shrink("Ozone ~ Wind + Temp + Solar.R", air, strength=2)
    assert list(ridge.coefficients["estimate"]) == parse_printed_values(
        "-62.73376169 -3.30622990 1.62842247 0.05961015"
    )


def test_slopes_as_random_effects_of_a_fixed_variance(air):
    fit = jaxsel.shrink("Ozone ~ Wind + Temp + Solar.R", air, penalty="adaptive", strength=1, standardize=False)
    assert [fit.criteria["loglik"], fit.coefficients["estimate"].iloc[0]] == parse_printed_values("-508.2 -80.27")
    # The text's optimiser stopped at about six digits.
    assert list(fit.coefficients["estimate"])[1:] == pytest.approx([-2.426747, 1.736524, 0.06169567], 1e-5)


def test_adaptive_shrinkage_with_more_slopes_than_rows():
    fit = jaxsel.shrink("Y ~ 0 + .", load_table("wide"), penalty="adaptive", standardize=False)
    assert list(fit.criteria[["loglik", "AIC", "variance", "dispersion"]]) == parse_printed_values(
        "-51.8 107.5 0.2910 0.6375"
    )


def test_criteria_and_likelihood_ratio_of_duncans_models(duncan):
    selection = jaxsel.compare(["prestige ~ income + education", "prestige ~ income"], duncan, extra=["AIC", "BIC"])
    actual = selection.table[["loglik", "AIC", "AICc", "BIC"]].to_numpy().ravel()
    assert list(actual) == parse_printed_values(
        "-178.9822 365.9645 366.9645 373.1911 -191.3776 388.7552 389.3406 394.1752"
    )
    test = jaxsel.lrt(selection[1], selection[0])
    assert [test.statistic, test.df, test.p_value] == parse_printed_values("24.79077 1 6.390288e-07")


def test_duncans_influential_occupations(duncan):
    actual = jaxsel.fit("income ~ education", duncan).influence()
    assert list(actual["studentized"][["conductor", "RR.engineer"]]) == parse_printed_values("2.919721 3.646444")
    assert list(actual["cooks_distance"][["minister", "conductor", "RR.engineer"]]) == parse_printed_values(
        "0.1415350 0.1162735 0.2025096"
    )


def test_three_types_of_anova_and_the_gvif(duncan):
    model = jaxsel.fit("prestige ~ type * income + education", duncan)
    actual = [model.anova(kind, coding="treatment").loc["type", "statistic"] for kind in (1, 2, 3)]
    assert actual == parse_printed_values("186.9937 20.9583 5.2807")
    assert list(jaxsel.fit("prestige ~ type + income + education", duncan).vif()["vif"]) == parse_printed_values(
        "5.098592 2.209178 5.297584"
    )


def test_backward_selection_keeps_noise():
    best = jaxsel.step("y ~ .", load_table("noise80"), criterion="AIC").best
    actual = [len(best.terms), best.coefficients.loc["x", "estimate"], *best.criteria[["sigma", "R2"]]]
    assert actual == parse_printed_values("53 0.23719 0.2132 0.7594")
    assert (best.coefficients["p_value"].drop(["(Intercept)", "x"]) < 0.05).sum() == 22


def test_backward_selection_biases_a_collinear_slope():
    best = jaxsel.step("y ~ x1 + x2", load_table("collinear"), criterion="AIC").best
    assert (best.terms, [best.coefficients.loc["x1", "estimate"]]) == (("x1",), parse_printed_values("1.88350"))


def test_a_precision_variable_narrows_the_interval():
    actual = [
        jaxsel.fit(formula, load_table("precision")).coefficients.loc["X", "se"] for formula in ("Y ~ X", "Y ~ X + P")
    ]
    assert actual == parse_printed_values("0.9639 0.15197")


def test_overfitting_and_underfitting():
    over, under = (jaxsel.fit(formula, load_table("yield")) for formula in ("Y1 ~ tempA + tempB", "Y2 ~ tempA"))
    actual = [value for model in (over, under) for value in model.coefficients.loc["tempA", ["estimate", "se"]]]
    assert actual == parse_printed_values("9.7613 0.3383 9.5802 0.4177")
    assert list(under.criteria[["PRESS", "predR2"]]) == parse_printed_values("238.0337 0.9602513")


def test_averaging_by_hand():
    estimates, weights = {"intercept": [1, 2, 1.5, 1.2], "slope": [np.nan, 3, 2, 4]}, [0.6, 0.1, 0.15, 0.15]
    actual = [jaxsel.average_estimates(estimates, weights, kind=kind)["estimate"] for kind in ("full", "conditional")]
    assert [*actual[0], *actual[1]] == pytest.approx([1.205, 1.2, 1.205, 3])


def test_a_mixed_model_is_reduced_then_ranked_and_averaged():
    file, random = REFERENCE / "cases" / "lmm-two-way-nlschools" / "data.csv", "(1 | class)"
    steps = jaxsel.step(f"lang ~ (IQ + GS + SES + factor(COMB))^2 + {random}", file, criterion="LRT")
    assert (steps.path["p_value"][1:] > 0.05).all()
    assert (steps.best.drop1()["p_value"] < 0.05).all()
    formulas = [f"lang ~ {' + '.join(terms)} + {random}" for terms in steps.path["terms"]]
    plausible = jaxsel.compare(formulas, file, criterion="BIC").subset(weight=0.95)
    assert plausible.best.formula == steps.best.formula
    predictions = np.array([jaxsel.fit(model.formula, file, reml=False).predict()["estimate"] for model in plausible])
    np.testing.assert_allclose(plausible.average().predict()["estimate"], plausible.table["weight"] @ predictions)
