"""Infinite estimates in replicates keep their signs, and differ from undetermined ones."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_kernel_runs
from scipy import special

import jaxsel
from jaxsel.analysis.resampling.samplers import read_sampler
from jaxsel.fitting.replicates.divergence import ReplicateAverages

RARE_EVENT = pd.DataFrame({"exposed": np.repeat([1, 0], [25, 175]), "y": np.repeat([1, 0, 1, 0], [1, 24, 20, 155])})


def draw_tables(result, table, replicate_count):
    """Return the rows of `table` in each replicate of `result.bootstrap(replicate_count)`."""
    batch = read_sampler(result._create_selector(), None, None).draw_batch(0, range(replicate_count))
    return [table.iloc[rows] for rows in batch.rows]


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_bootstrap_estimates_equal_the_closed_form_with_its_infinities_and_nans(family):
    table = pd.DataFrame({"f": np.repeat(list("abcd"), [6, 6, 2, 40])})
    table["y"] = np.repeat([1, 0, 1, 0, 1, 0, 1, 0], [1, 5, 1, 5, 1, 1, 20, 20])
    model = jaxsel.fit("y ~ f", table, family=family)
    bootstrap = model.bootstrap(60)
    levels = list("abcd")
    means = np.array([drawn.groupby("f")["y"].mean().reindex(levels) for drawn in draw_tables(model, table, 60)])
    with np.errstate(all="ignore"):
        predictors = special.logit(means) if family == "binomial" else np.log(means)
        expected = np.c_[predictors[:, 0], predictors[:, 1:] - predictors[:, :1]]
    assert np.isneginf(expected).any() and np.isposinf(expected).any() and np.isnan(expected).any()
    assert_close(bootstrap.estimates, expected, 1e-5, 1e-5)
    link = bootstrap.predict({"f": levels}, "link")
    response = bootstrap.predict({"f": levels}, "response")
    assert (link["lower"][:3] == -np.inf).all()
    assert link["estimate"][3] == pytest.approx(predictors[:, 3].mean(), abs=1e-5)
    assert_close(response["estimate"], np.nanmean(means, 0), 1e-5)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_bootstrap_interval_keeps_infinite_estimates_in_its_tail(is_compiled, monkeypatch):
    monkeypatch.setattr("jaxsel.fitting.planner.COMPILE_ABOVE", -1 if is_compiled else np.inf)
    table = RARE_EVENT.assign(y=np.where(RARE_EVENT["y"], "ill", "healthy"))
    selection = jaxsel.dredge("y ~ exposed", table, family="binomial", fixed="exposed")
    with assert_kernel_runs() if is_compiled else nullcontext():
        bootstrap = selection.bootstrap(40)
    lacks_event = [0 not in drawn.index for drawn in draw_tables(selection, table, 40)]
    assert np.isneginf(bootstrap.estimates["exposed"]).tolist() == lacks_event
    slope = bootstrap.coefficients.loc["exposed"]
    assert slope[["estimate", "se", "lower", "replicates"]].tolist() == [-np.inf, np.inf, -np.inf, 40]
    assert np.isfinite(slope["upper"])
    assert np.isfinite(bootstrap.coefficients.loc["(Intercept)"]).all()
    assert f"{sum(lacks_event)} of 40 replicates have an infinite estimate" in str(bootstrap)
    assert "'ill'" in str(bootstrap)


def test_a_replicate_without_any_event_has_an_infinite_intercept():
    table = pd.DataFrame({"x": np.linspace(-1, 1, 31), "y": (np.arange(31) == 15).astype(int)})
    model = jaxsel.fit("y ~ x", table, family="binomial")
    bootstrap = model.bootstrap(20)
    lacks_event = np.array([not drawn["y"].any() for drawn in draw_tables(model, table, 20)])
    assert np.isneginf(bootstrap.estimates["(Intercept)"]).tolist() == lacks_event.tolist()
    assert bootstrap.estimates["x"].isna().tolist() == lacks_event.tolist()
    assert bootstrap.predict({"x": [0]}, interval="prediction")["lower"][0] == 0


def test_an_aliased_coefficient_stays_undetermined_under_separation():
    table = RARE_EVENT.assign(copy=RARE_EVENT["exposed"])
    bootstrap = jaxsel.fit("y ~ exposed + copy", table, family="binomial").bootstrap(20)
    assert bootstrap.estimates[["exposed", "copy"]].isna().all(axis=None)
    lower = bootstrap.predict({"exposed": [1, 1], "copy": [1, 0]}, "link")["lower"]
    assert_close(lower, [-np.inf, np.nan])


def test_averaged_replicates_keep_infinite_estimates():
    selection = jaxsel.dredge("y ~ exposed", RARE_EVENT, family="binomial")
    lacks_event = [0 not in drawn.index for drawn in draw_tables(selection, RARE_EVENT, 20)]
    assert np.isneginf(selection.bootstrap(20, average=True).estimates["exposed"]).tolist() == lacks_event


def test_a_replicate_average_ignores_only_negligible_non_finite_values():
    averages = ReplicateAverages(replicate_count=2, quantity_count=2)
    values = np.array([[2, 2], [np.inf, np.nan]] * 2)
    averages.add(np.array([0, 0, 1, 1]), np.array([0.9999, 0.0001, 0.99, 0.01]), values)
    assert_close(averages.compute(), [[2, 2], [np.inf, np.nan]])


def test_a_glmm_bootstrap_keeps_infinite_estimates():
    table = RARE_EVENT.assign(site=np.arange(200) % 10)
    model = jaxsel.fit("y ~ exposed + (1 | site)", table, family="binomial")
    lacks_event = [0 not in drawn.index for drawn in draw_tables(model, table, 8)]
    assert any(lacks_event)
    assert np.isneginf(model.bootstrap(8).estimates["exposed"]).tolist() == lacks_event


def test_vanishing_inflation_has_an_infinite_intercept():
    table = pd.DataFrame({"y": np.r_[0, np.random.default_rng(0).poisson(9, 40) + 1]})
    model = jaxsel.fit("y ~ 1", table, family="poisson", zero_inflation="~ 1")
    bootstrap = model.bootstrap(12)
    lacks_zero = [drawn["y"].all() for drawn in draw_tables(model, table, 12)]
    assert any(lacks_zero)
    assert np.isneginf(bootstrap.estimates["zi_(Intercept)"]).tolist() == lacks_zero
    assert bootstrap.predict(scale="link")["estimate"][0] == pytest.approx(bootstrap.estimates["(Intercept)"].mean())
    assert np.isfinite(bootstrap.predict(interval="prediction")).all(axis=None)


@pytest.mark.parametrize("strategy", ["full", "average"])
def test_simulate_reports_separated_replicates(strategy):
    table = {"a": np.arange(40) < 8}
    with pytest.warns(jaxsel.JaxselWarning, match="separation"):
        study = jaxsel.simulate("y ~ a", table, {"aTRUE": 2}, family="binomial", strategies=[strategy], replicates=20)
    slopes = study.estimates.query("coefficient == 'aTRUE'")
    is_infinite = np.isposinf(slopes["estimate"])
    assert study.summary["separated"][0] == is_infinite.sum() > 0
    assert slopes["estimate"].notna().all()
    assert np.isfinite(study.summary["prediction_error"][0])
    intercept, slope = (row for _, row in study.coefficients.iterrows())
    assert np.isfinite(intercept["rmse"])
    assert slope[["bias", "variance", "rmse", "mean_se"]].tolist() == [np.inf] * 4
    finite = slopes[~is_infinite]
    assert slope["rejection"] == pytest.approx((finite["lower"] > 0).sum() / 20)
    assert slope["coverage"] == pytest.approx(1 - ((finite["lower"] > 2) | (finite["upper"] < 2)).sum() / 20)
    assert "separation" in str(study)


def test_a_simulated_response_without_any_event_has_an_infinite_intercept():
    table = {"a": np.linspace(-1, 1, 20)}
    with pytest.warns(jaxsel.JaxselWarning, match="separation"):
        study = jaxsel.simulate("y ~ a", table, {"(Intercept)": -3}, family="poisson", replicates=12)
    assert (study.summary["replicates"] == 12).all()
    assert (study.coefficients.query("coefficient == '(Intercept)'")["bias"] == -np.inf).all()


def test_dredge_each_gives_infinite_estimates_their_signs():
    absent = RARE_EVENT["y"] * (1 - RARE_EVENT["exposed"])
    table = RARE_EVENT.assign(absent=absent, present=1 - absent)
    result = jaxsel.dredge_each("~ exposed", table, ["absent", "present"], family="binomial")
    for coefficients in (result.coefficients, result.best_coefficients):
        assert coefficients.query("coefficient == 'exposed'")["estimate"].tolist() == [-np.inf, np.inf]
    assert "2 responses with infinite estimates" in str(result)


def test_separated_models_of_negligible_weight_leave_dredge_each_finite():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(50, 4)).round(2), columns=list("abce"))
    table["site"] = np.repeat([f"s{i}" for i in range(10)], 5)
    table["y"] = rng.binomial(1, special.expit(table["a"]))
    options = {"family": "binomial", "criterion": "BIC"}
    actual = jaxsel.dredge_each("~ .", table, ["y"], **options).coefficients.set_index("coefficient")
    expected = jaxsel.dredge("y ~ .", table, **options).average().coefficients()
    assert np.isfinite(actual["estimate"]["(Intercept)"])
    assert_close(actual[["estimate", "se"]], expected[["estimate", "se"]], 1e-5, 1e-9)
