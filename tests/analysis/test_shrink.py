"""Penalised fits match glmnet, lm.ridge and glmmTMB, and meet their optimality conditions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from custom_families import LogLinkPoisson
from helpers import assert_close, stored

import jaxsel
from jaxsel.datasets import load

COURSE_RESULTS = stored("course")["shrink"]
CASES = {
    "lasso": ("y ~ .", "uscrime", {"penalty": "lasso", "strength": 10}),
    "net": ("y ~ .", "uscrime", {"penalty": "elastic_net", "strength": 10, "l1_ratio": 0.3, "weights": "Pop"}),
    "origin": ("y ~ 0 + .", "uscrime", {"penalty": "elastic_net", "strength": 10}),
    "logistic": ("type ~ .", "pima", {"penalty": "lasso", "strength": 0.02, "family": "binomial"}),
    "poisson": ("Days ~ .", "quine", {"penalty": "elastic_net", "strength": 0.5, "family": "poisson"}),
    "ridge": ("y ~ .", "uscrime", {"strength": 3}),
}


@pytest.mark.parametrize("name", CASES)
def test_coefficients_match_glmnet_or_lm_ridge(name):
    formula, data, options = CASES[name]
    assert_close(jaxsel.shrink(formula, load(data), **options).coefficients["estimate"], COURSE_RESULTS[name], 1e-6)


def test_cross_validation_matches_cv_glmnet():
    options = {"penalty": "lasso", "folds": np.arange(1, 48) % 5}
    fit, simpler = (jaxsel.shrink("y ~ .", load("uscrime"), strength=rule, **options) for rule in (None, "1se"))
    assert_close(
        [fit.strength, simpler.strength], [COURSE_RESULTS["cv"]["strength"], COURSE_RESULTS["cv"]["one_se"]], 1e-6
    )
    assert_close(
        fit.path[["cv_error", "cv_se"]].head(40), np.c_[COURSE_RESULTS["cv"]["error"], COURSE_RESULTS["cv"]["se"]], 1e-5
    )


def test_gcv_matches_lm_ridge():
    fit = jaxsel.shrink("y ~ .", load("uscrime"), strength="GCV")
    assert_close(fit.path["GCV"], COURSE_RESULTS["gcv"], 1e-7)
    assert fit.criteria["GCV"] == fit.path["GCV"].min()


def test_an_adaptive_glm_matches_glmmtmb():
    formula = "type ~ npreg + glu + bp + bmi + age"
    fit = jaxsel.shrink(formula, load("pima"), family="binomial", penalty="adaptive", standardize=False)
    assert fit.criteria["loglik"] == pytest.approx(COURSE_RESULTS["adaptive"]["loglik"], abs=1e-6)
    assert_close(fit.coefficients["estimate"], COURSE_RESULTS["adaptive"]["coefficients"], 1e-3)


@pytest.mark.parametrize(
    ("family", "penalty"), [("gaussian", "lasso"), ("gaussian", "elastic_net"), ("binomial", "lasso")]
)
def test_a_whole_path_meets_the_optimality_conditions_with_more_columns_than_rows(family, penalty):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, 60)) + rng.normal(size=(25, 1))
    x[:, 1] = x[:, 0]
    y = x[:, :4].sum(1) + rng.normal(size=25)
    y = 1.0 * (y > 0) if family == "binomial" else y
    fit = jaxsel.shrink("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y), family=family, penalty=penalty, folds=3)
    coef = fit.path.iloc[:, -61:].to_numpy()
    strength = fit.path[["strength"]].to_numpy()
    l1_ratio = 1 if penalty == "lasso" else 0.5
    eta = coef[:, :1] + coef[:, 1:] @ x.T
    slopes = coef[:, 1:] * x.std(0)
    subgradient = (y - (1 / (1 + np.exp(-eta)) if family == "binomial" else eta)) @ x / x.std(0) / 25 / strength
    subgradient -= (1 - l1_ratio) * slopes / y.std()
    assert_close(subgradient[slopes != 0], l1_ratio * np.sign(slopes[slopes != 0]), 1e-5)
    assert np.abs(subgradient).max() <= l1_ratio * (1 + 1e-5)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "negative_binomial", "quasipoisson"])
def test_no_penalty_gives_the_unpenalised_fit(family, air):
    formula = "Ozone ~ Wind + factor(Month) + offset(Day / 1e4)"
    fit = pickle.loads(pickle.dumps(jaxsel.shrink(formula, air, family=family, strength=0)))
    assert_close(fit.predict(air)["estimate"], jaxsel.fit(formula, air, family=family).predict(air)["estimate"], 1e-6)
    assert "ridge" in repr(fit)


OPTION_RESULTS = stored("shrinkage")
OPTION_CASES = {
    "fixed_lasso": ("y ~ .", "uscrime", {"penalty": "lasso", "strength": 10, "fixed": ["So", "Time"]}),
    "fixed_net": ("y ~ .", "uscrime", {"penalty": "elastic_net", "strength": 10, "fixed": ["So", "Time"]}),
    "fixed_logistic": ("type ~ .", "pima", {"penalty": "lasso", "strength": 0.02, "family": "binomial", "fixed": "bp"}),
    "unstandardised": (
        "type ~ .",
        "pima",
        {"penalty": "lasso", "strength": 0.1, "family": "binomial", "standardize": False},
    ),
}


@pytest.mark.parametrize("name", OPTION_CASES)
def test_fixed_terms_and_unstandardised_columns_match_glmnet(name):
    formula, data, options = OPTION_CASES[name]
    assert_close(jaxsel.shrink(formula, load(data), **options).coefficients["estimate"], OPTION_RESULTS[name], 1e-6)


@pytest.mark.parametrize("penalty", ["ridge", "lasso", "adaptive"])
def test_a_very_large_penalty_leaves_the_fit_of_the_fixed_terms(penalty, air):
    air = air.dropna()
    shrunk = jaxsel.shrink(
        "Ozone ~ Wind + factor(Month) + Temp", air, penalty=penalty, strength=1e12, fixed="factor(Month)"
    )
    assert_close(shrunk.predict()["estimate"], jaxsel.fit("Ozone ~ factor(Month)", air).predict()["estimate"], 1e-5)
    assert "Not penalised: factor(Month)" in str(shrunk)


@pytest.mark.parametrize("penalty", ["ridge", "lasso", "elastic_net"])
def test_a_fixed_level_may_be_absent_from_a_fold(penalty, cement):
    table = cement.assign(batch=["a"] * 6 + ["b"] * 6 + ["c"])
    shrunk = jaxsel.shrink("y ~ .", table, penalty=penalty, fixed="batch", folds=4)
    assert np.isfinite(shrunk.path).all(axis=None)


@pytest.mark.parametrize(
    ("family", "response", "fixed"), [("binomial", "type", "bp"), ("beta", "share", None), ("tweedie", "excess", None)]
)
def test_standardised_adaptive_shrinkage_matches_glmmtmb(family, response, fixed):
    pima = load("pima")
    pima = pima.assign(share=pima["bmi"] / 100, excess=(pima["bmi"] - 25).clip(0))
    shrunk = jaxsel.shrink(
        f"{response} ~ npreg + glu + bp + skin", pima, family=family, penalty="adaptive", fixed=fixed
    )
    assert shrunk.criteria["loglik"] == pytest.approx(OPTION_RESULTS[family]["loglik"], abs=1e-5)
    assert shrunk.criteria["variance"] == pytest.approx(OPTION_RESULTS[family]["variance"], rel=1e-3)
    assert_close(shrunk.predict()["estimate"][:5], OPTION_RESULTS[family]["predicted"], 1e-4)


@pytest.mark.parametrize("strength", [None, 2])
def test_adaptive_shrinkage_does_not_depend_on_units_or_origins(strength, cement):
    rescaled = cement.assign(**{cement.columns[1]: 100 * cement.iloc[:, 1] + 1e4})
    original, actual = (
        jaxsel.shrink("y ~ .", table, penalty="adaptive", strength=strength).predict() for table in (cement, rescaled)
    )
    assert_close(actual, original, 1e-6)


@pytest.mark.parametrize(
    ("family", "link"), [("beta", "logit"), ("beta", "identity"), ("tweedie", "log"), ("tweedie", "sqrt")]
)
def test_beta_and_tweedie_paths_end_at_the_unpenalised_fit(family, link):
    quine = load("quine")
    formula = "I((Days + 1) / 90) ~ Eth + Age"
    options = {"family": family, "link": link, "weights": 1.0 + np.arange(len(quine)) % 2}
    shrunk = jaxsel.shrink(formula, quine, penalty="lasso", strength=1e-9, **options)
    assert_close(shrunk.predict()["estimate"], jaxsel.fit(formula, quine, **options).predict()["estimate"], 1e-4)
    assert (shrunk.path["deviance"] > 0).all()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("Days ~ Eth + zi(Sex)", {"family": "poisson"}, r"zi\(\)"),
        ("Days ~ Eth + zi(1)", {"family": "poisson", "penalty": "adaptive"}, r"zi\(\)"),
        ("Days ~ Eth + (1 | Age)", {}, r"random terms, such as \(1 \| Age\)"),
        ("Days ~ Eth", {"fixed": "Eth"}, "not in `fixed`"),
        ("Days ~ Eth", {"penalty": "lasso", "l1_ratio": 0.5}, "`l1_ratio`"),
        ("Days ~ Eth", {"strength": 1, "folds": 5}, "`folds`"),
        ("Days ~ Eth", {"penalty": "adaptive", "seed": 1}, "`seed`"),
        ("Days ~ Eth", {"folds": jaxsel.CV(5), "seed": 1}, "its own seed"),
    ],
)
def test_an_unsupported_argument_is_rejected_by_name(formula, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.shrink(formula, load("quine"), **options)


def test_the_printout_names_the_success_level():
    assert "'Yes'" in str(jaxsel.shrink("type ~ glu", load("pima"), family="binomial", strength=1))


def test_a_custom_family_without_an_identity_link_has_the_path_of_its_built_in_equivalent():
    actual, expected = (
        jaxsel.shrink("Days ~ Eth + Age", load("quine"), family=family, penalty="lasso", strength=0.5).path
        for family in (LogLinkPoisson, "poisson")
    )
    assert_close(actual, expected, 1e-6, 1e-9)
