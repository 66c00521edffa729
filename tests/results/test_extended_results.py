"""What results offer for beta, Tweedie and zero-inflated models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, by_model
from scipy import special, stats

import jaxsel
from jaxsel.fitting import planner

DATA = pd.read_csv(REFERENCE / "extended.csv")
KINDS = {
    "beta": ("cover", {"family": "beta"}),
    "tweedie": ("mass", {"family": "tweedie"}),
    "counts": ("clumped", {"family": "negative_binomial", "zero_inflation": "~ z"}),
    "trials": ("cbind(hits, trials - hits)", {"family": "binomial", "zero_inflation": "~ z"}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
with_and_without_groups = pytest.mark.parametrize("random", ["", " + (1 | g)"])


def fit_kind(kind, right_side, data=DATA, function=jaxsel.fit, **extra_options):
    response, options = KINDS[kind]
    return function(f"{response} ~ {right_side}", data, **options, **extra_options)


@pytest.mark.parametrize(("kind", "random"), [*((kind, "") for kind in KINDS), ("trials", " + (1 | g)")])
def test_term_tests_steps_and_lists_agree_with_the_dredge(kind, random):
    selection, global_model = fit_kind(kind, f"a + b{random}", function=jaxsel.dredge), fit_kind(kind, f"a + b{random}")
    loglik, smaller = by_model(selection), fit_kind(kind, f"a{random}")
    gain = pytest.approx(2 * (loglik["a+b"] - loglik["a"]), abs=1e-5)
    assert global_model.drop1("LRT").loc["b", "statistic"] == gain
    assert global_model.anova(3, test="LRT").loc["b", "statistic"] == gain
    assert smaller.add1("b", DATA, test="LRT").loc["b", "statistic"] == gain
    assert jaxsel.lrt(smaller, global_model).statistic == gain
    assert fit_kind(kind, f"a + b{random}", function=jaxsel.step).best.terms == selection.best.terms
    listed, average = jaxsel.compare(list(selection)).average(), pickle.loads(pickle.dumps(selection.average()))
    assert_close(listed.coefficients(), average.coefficients(), 1e-3, 1e-5)
    assert_close(listed.predict(DATA[:5]), average.predict(DATA[:5]), 1e-4)
    assert KINDS[kind][1]["family"] in repr(selection)
    assert "NaN" not in repr(pickle.loads(pickle.dumps(global_model))).replace("nan", "NaN")


@each_kind
@with_and_without_groups
def test_prediction_intervals_cover_their_share_of_rows(kind, random):
    actual = fit_kind(kind, f"a + f{random}").predict(interval="prediction", level=0.8)
    y = DATA.hits / DATA.trials if kind == "trials" else DATA[KINDS[kind][0]]
    assert ((y > actual.lower) & (y < actual.upper)).mean() < 0.86
    assert ((y >= actual.lower) & (y <= actual.upper)).mean() > 0.75
    assert random or ((y - actual.estimate) / actual.se).std() == pytest.approx(1, abs=0.2)


@each_kind
@with_and_without_groups
def test_dfbeta_approximates_refitting_without_the_row(kind, random):
    model, rows = fit_kind(kind, f"a{random}"), range(5)
    influence = model.influence()
    others = [fit_kind(kind, f"a{random}", DATA.drop(index=row)).coefficients["estimate"] for row in rows]
    change = (model.coefficients["estimate"] - pd.DataFrame(others)).to_numpy()
    actual = influence.filter(like="dfbeta")[:5].to_numpy()
    if random:  # one step holds the groups' variance fixed, so only the pattern is right
        assert np.corrcoef(actual.ravel(), change.ravel())[0, 1] > 0.9
    else:
        assert np.linalg.norm(actual - change) < 0.3 * np.linalg.norm(change)
    assert influence.notna().all().all()
    assert random or influence["leverage"].sum() == pytest.approx(len(model.coefficients))


@each_kind
def test_the_true_family_passes_its_checks(kind):
    model = fit_kind(kind, "a + f + (a | g) + (1 | h)")
    checks = model.diagnostics()
    assert checks["statistic"].notna().all()
    assert checks.filter(regex="Shapiro|Kolmogorov|zeros", axis=0)["p_value"].min() > 0.01
    assert model.residuals("pearson").std() == pytest.approx(1, abs=0.15)
    assert (np.sign(model.residuals()) == np.sign(model.residuals("response"))).all()
    assert 0 < model.criteria["R2m"] < model.criteria["R2c"] < 1
    assert model.vif()["vif"].between(1, 1.2).all()


def test_the_scales_of_an_inflated_prediction_multiply_out():
    model = fit_kind("counts", "a")
    response, link, counts, zero_probability = (
        model.predict(scale=s) for s in ["response", "link", "conditional", "inflation"]
    )
    assert_close(counts["estimate"] * (1 - zero_probability["estimate"]), response["estimate"])
    assert_close(np.exp(link[["estimate", "lower", "upper"]]), counts[["estimate", "lower", "upper"]])
    assert ((zero_probability["lower"] > 0) & (zero_probability["upper"] < 1)).all()
    with pytest.raises(jaxsel.JaxselError, match="'z'"):
        model.predict({"a": [0.0]})


def test_inflated_and_plain_models_are_ranked_and_tested_together():
    plain, constant, sloped = (jaxsel.fit(f"count ~ a{zi}", DATA, family="poisson") for zi in ["", "+zi(1)", "+zi(z)"])
    selection = jaxsel.compare([plain, constant, sloped])
    assert selection.table["df"].tolist() == [4, 3, 2]
    each = [model.predict(scale="inflation")["estimate"] for model in selection]
    assert_close(
        selection.average().predict(scale="inflation")["estimate"], selection.table["weight"].to_numpy() @ each
    )
    assert (jaxsel.lrt(plain, constant).df, jaxsel.lrt(constant, sloped).df) == (1, 1)
    with pytest.raises(jaxsel.JaxselError, match="inflation that the other lacks"):
        jaxsel.lrt(sloped, jaxsel.fit("count ~ a + z + b + zi(1)", DATA, family="poisson"))
    with pytest.raises(jaxsel.JaxselError, match="data with zeros"):
        jaxsel.compare([fit_kind("tweedie", "a"), jaxsel.fit("mass ~ a", DATA)])


@pytest.mark.parametrize("kind", ["beta", "tweedie", "counts"])
def test_cross_validation_scores_each_fold_by_a_fit_to_the_others(kind):
    folds, y, losses = np.arange(len(DATA)) % 3, DATA[KINDS[kind][0]], []
    for fold in range(3):
        model = fit_kind(kind, "a", DATA[folds != fold])
        losses += ((y - model.predict(DATA)["estimate"])[folds == fold] ** 2).tolist()
    selection = fit_kind(kind, "a + b", function=jaxsel.dredge, criterion=jaxsel.CV(folds, loss="squared"))
    assert by_model(selection, "CV")["a"] == pytest.approx(np.mean(losses), rel=1e-5)
    by_deviance = fit_kind(kind, "a + b", function=jaxsel.dredge, criterion=jaxsel.CV(folds))
    assert "a" in by_deviance.best.terms
    assert fit_kind(kind, "a").cross_validate(jaxsel.CV(folds)).error == pytest.approx(by_model(by_deviance, "CV")["a"])


def test_held_out_deviance_is_the_inflated_likelihoods():
    folds, y, total = np.arange(len(DATA)) % 2, DATA["count"], 0
    for fold in range(2):
        model = jaxsel.fit("count ~ a + zi(z)", DATA[folds != fold], family="poisson")
        mean, zero_probability = (model.predict(DATA, scale)["estimate"] for scale in ["conditional", "inflation"])
        probability = zero_probability * (y == 0) + (1 - zero_probability) * stats.poisson.pmf(y, mean)
        total += 2 * (special.xlogy(y, y) - y - special.gammaln(y + 1) - np.log(probability))[folds == fold].sum()
    actual = jaxsel.fit("count ~ a + zi(z)", DATA, family="poisson").cross_validate(jaxsel.CV(folds))
    assert actual.error == pytest.approx(total / len(DATA), rel=1e-5)


def test_held_out_deviance_of_inflated_trials_counts_every_trial():
    folds, hits, trials, total = np.arange(len(DATA)) % 2, DATA["hits"], DATA["trials"], 0
    for fold in range(2):
        model = fit_kind("trials", "a", DATA[folds != fold])
        share, zero_probability = (model.predict(DATA, scale)["estimate"] for scale in ["conditional", "inflation"])
        probability = zero_probability * (hits == 0) + (1 - zero_probability) * stats.binom.pmf(hits, trials, share)
        total += 2 * (stats.binom.logpmf(hits, trials, hits / trials) - np.log(probability))[folds == fold].sum()
    actual = fit_kind("trials", "a").cross_validate(jaxsel.CV(folds))
    assert actual.error == pytest.approx(total / trials.sum(), rel=1e-5)


@each_kind
def test_a_parametric_bootstrap_recovers_the_estimates_and_their_errors(kind, monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    model = fit_kind(kind, "a")
    actual, expected = model.bootstrap(40, method="parametric"), model.coefficients
    assert ((actual.coefficients["estimate"] - expected["estimate"]).abs() < 0.6 * expected["se"]).all()
    normal = (
        expected[:2] if kind == "counts" else expected
    )  # beside a theta, inflation's estimates have long tails at this size
    assert_close(actual.coefficients["se"], normal["se"].to_dict(), 0.35)
    assert_close(actual.predict(DATA[:3])["estimate"], model.predict(DATA[:3])["estimate"], 0.08)
    assert (actual.predict(interval="prediction")["upper"] > actual.predict()["upper"]).mean() > 0.9


def test_a_case_bootstrap_selects_inflation_terms(monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    frequency = jaxsel.dredge("count ~ a + zi(z + b)", DATA, family="poisson").bootstrap(12).term_frequency
    assert frequency["a"] == frequency["zi(z)"] == 1 > frequency["zi(b)"]
