"""Every model class through every feature: the right result, or the error that its capabilities predict.

The classes are those of the registry, their zero-inflated forms, and `LogisticErrors`, which only this module defines.
"""

import json
import pickle
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, assert_kernel_runs, by_model
from scipy import optimize, stats

import jaxsel
from jaxsel.fitting import planner
from jaxsel.models.family import Family
from jaxsel.models.registry import get_model_class, list_model_classes
from jaxsel.runtime.jets import log
from jaxsel.runtime.special import softplus
from jaxsel.solvers.likelihood import AuxiliarySpec, Outcome


class LogisticErrors(Family):
    """A mean plus noise from the logistic distribution. docs/architecture.md shows the same class."""

    name = "logistic_errors"
    link_names = ("identity",)
    convex_link_names = ("identity",)
    auxiliary = (AuxiliarySpec("scale", compute_start=lambda y, mean: np.log(y.std() / 2)),)

    def compute_loss(self, y, eta, scale):
        residual = (y - eta) / scale
        return softplus(residual) + softplus(-residual) + log(scale)

    def compute_variance(self, mean, scale):
        return (np.pi * scale) ** 2 / 3

    def create_distribution(self, mean, size, scale):
        return stats.logistic(mean, scale)


ROW_COUNT = 240
GROUP_COUNT = 12
TRIAL_COUNT = 8
FOLD_COUNT = 3
TRUE_COEFFICIENTS = {"(Intercept)": 1.5, "a": 0.3}
INFLATION_LOGIT = -0.5
AUXILIARY_VALUES = {"precision": 9.0, "dispersion": 1.5, "power": 1.5}  # natural values; the default is DISPERSION
DISPERSION = 0.1


class Case(NamedTuple):
    family: Any
    zero_inflation: str | None = None

    @property
    def model(self):
        model_class = get_model_class(self.family)
        link = "log" if "log" in model_class.link_names and model_class.mean_bounds[0] == 0 else None
        link = None if model_class.mean_bounds[1] == 1 else link
        return model_class.bind(link, ("mean", "zi") if self.zero_inflation else ("mean",))

    @property
    def options(self):
        options = {"family": self.family, "link": self.model.link.name, "zero_inflation": self.zero_inflation}
        return options | ({"weights": "trials"} if self.model.capabilities.has_trials else {})

    @property
    def label(self):
        return self.model.describe().distribution


CASES = [
    *(Case(name) for name in list_model_classes()),
    *(Case(name, "~ 1") for name, model_class in list_model_classes().items() if model_class.allows_zero_inflation),
    Case(LogisticErrors),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)


@cache
def create_table(case, group_sd=0.0, row_count=ROW_COUNT):
    """Return predictors, and a response `y` that the model of `case` draws from TRUE_COEFFICIENTS."""
    rng = np.random.default_rng(11)
    model = case.model
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    table["f"] = rng.choice(["p", "q", "r"], row_count)
    table["group"] = np.arange(row_count) % GROUP_COUNT
    table["fold"] = rng.integers(FOLD_COUNT, size=row_count)
    table["trials"] = TRIAL_COUNT if model.capabilities.has_trials else 1
    group_effects = rng.normal(0, group_sd, GROUP_COUNT)[table["group"]]
    eta = TRUE_COEFFICIENTS["(Intercept)"] + TRUE_COEFFICIENTS["a"] * table["a"].to_numpy() + group_effects
    predictors = [eta, np.full(row_count, INFLATION_LOGIT)][: len(model.predictors)]
    parameters = [AUXILIARY_VALUES.get(spec.name, DISPERSION) for spec in model.auxiliary]
    dispersion = 1.0 if model.capabilities.is_discrete else DISPERSION
    trials = table["trials"].to_numpy(float)
    template = Outcome(y=np.zeros(row_count), weights=trials, trials=trials)
    return table.assign(y=model.sample_response(rng, predictors, parameters or [dispersion], template).y)


@cache
def run_dredge(case):
    return jaxsel.dredge("y ~ a + b + f", create_table(case), **case.options)


def test_every_registered_class_is_compared_with_a_stored_r_result():
    cases = [json.loads(path.read_text()) for path in REFERENCE.glob("cases/*/case.json")]
    assert {case.get("family", "gaussian") for case in cases} == set(list_model_classes())


def test_a_new_family_reaches_the_maximum_of_its_scipy_likelihood():
    table = create_table(Case(LogisticErrors))

    def compute_loss(parameters):
        intercept, slope, log_scale = parameters
        return -stats.logistic.logpdf(table["y"], intercept + slope * table["a"], np.exp(log_scale)).sum()

    expected = optimize.minimize(compute_loss, np.zeros(3), method="trust-constr", jac="3-point", tol=1e-10)
    model = jaxsel.fit("y ~ a", table, family=LogisticErrors)
    assert (model.loglik, model.df) == (pytest.approx(-expected.fun, abs=1e-7), 3)
    assert_close(model.coefficients["estimate"], expected.x[:2], 1e-5)
    assert model.criteria["scale"] == pytest.approx(np.exp(expected.x[2]), rel=1e-5)
    asymptotic_se = np.sqrt(3 * model.criteria["scale"] ** 2 / len(table)) / table["a"].std()
    assert model.coefficients.loc["a", "se"] == pytest.approx(asymptotic_se, rel=0.1)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("random_terms", ["", " + (1 | group)"])
def test_a_new_familys_fits_do_not_depend_on_the_responses_unit(unit, random_terms):
    table = create_table(Case(LogisticErrors), group_sd=0.5)
    formula = f"y ~ a + b{random_terms}"
    expected = jaxsel.fit(formula, table, family=LogisticErrors)
    actual = jaxsel.fit(formula, table.assign(y=table["y"] * unit), family=LogisticErrors)
    assert actual.loglik + len(table) * np.log(unit) == pytest.approx(expected.loglik, abs=1e-5)
    assert_close(actual.coefficients[["estimate", "se"]] / unit, expected.coefficients[["estimate", "se"]], 1e-3)


@every_case
def test_the_parameters_of_sampled_responses_are_recovered(case):
    model = jaxsel.fit("y ~ a", create_table(case, row_count=6000), **case.options)
    expected = TRUE_COEFFICIENTS | ({"zi_(Intercept)": INFLATION_LOGIT} if case.zero_inflation else {})
    z_scores = (model.coefficients["estimate"] - pd.Series(expected)) / model.coefficients["se"]
    assert model.status == "ok"
    assert (z_scores.abs() < 3.5).all()
    for spec in case.model.auxiliary:
        expected_value = spec.to_reported(AUXILIARY_VALUES.get(spec.name, DISPERSION))
        assert model.criteria[spec.name] == pytest.approx(expected_value, rel=0.25)


@every_case
def test_dredge_equals_single_fits_and_no_model_is_below_a_submodel(case):
    selection = run_dredge(case)
    loglik = dict(zip(map(frozenset, selection.table["terms"]), selection.table["loglik"]))
    assert len(loglik) == 8
    for model in selection:
        terms = frozenset(model.terms)
        formula = " + ".join(["y ~ 1", *model.terms])
        assert jaxsel.fit(formula, create_table(case), **case.options).loglik == pytest.approx(loglik[terms], abs=1e-6)
        assert all(loglik[terms] >= loglik[terms - {term}] - 1e-7 for term in terms)
    assert selection.importance().idxmax() == "a"


@every_case
def test_step_compare_and_branch_and_bound_agree_with_dredge(case):
    selection = run_dredge(case)
    table = create_table(case)
    assert jaxsel.step("y ~ a + b + f", table, direction="both", **case.options).best.terms == selection.best.terms
    bounded = jaxsel.dredge("y ~ a + b + f", table, search="bound", **case.options)
    assert bounded.best.terms == selection.best.terms
    formulas = [" + ".join(["y ~ 1", *terms]) for terms in selection.table["terms"]]
    comparison = jaxsel.compare(formulas, table, **case.options)
    assert_close(comparison.table["weight"], selection.table["weight"].to_numpy(), 1e-5, 1e-12)


@every_case
def test_compiled_fits_equal_numpy_fits(case, monkeypatch):
    table = create_table(case).assign(c=lambda rows: rows["a"] * rows["b"], d=lambda rows: rows["b"] ** 2)
    formula = "y ~ a + b + c + d + f + I(a^2)"
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, table, **case.options)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    with assert_kernel_runs():
        actual = jaxsel.dredge(formula, table, **case.options)
    assert_close(by_model(actual), by_model(expected), 0, 1e-6)
    assert_close(actual.average().coefficients(), expected.average().coefficients(), 2e-3, 1e-4)


@every_case
def test_cross_validation_equals_refits_on_the_folds(case):
    table = create_table(case)
    selection = jaxsel.dredge("y ~ a + f", table, criterion=jaxsel.CV("fold", loss="squared"), **case.options)
    for terms, error in zip(selection.table["terms"], selection.table["CV"]):
        formula = " + ".join(["y ~ 1", *terms])
        predictions = [
            jaxsel.fit(formula, table.drop(test_rows.index), **case.options).predict(test_rows)["estimate"]
            for _, test_rows in table.groupby("fold")
        ]
        assert error == pytest.approx(((pd.concat(predictions) - table["y"]) ** 2).mean(), rel=1e-4)
    by_deviance = jaxsel.dredge("y ~ a + b", table, criterion=jaxsel.CV("fold", loss="deviance"), **case.options)
    assert "a" in by_deviance.best.terms
    assert np.isfinite(by_deviance.cross_validate(jaxsel.CV(FOLD_COUNT)).error)


@every_case
@pytest.mark.parametrize("method", ["case", "parametric"])
def test_bootstrap_standard_errors_are_near_the_models(case, method):
    model = jaxsel.fit("y ~ a", create_table(case), **case.options)
    if method == "parametric" and not case.model.capabilities.has_distribution:
        with pytest.raises(jaxsel.JaxselError, match="quasi"):
            model.bootstrap(5, method=method)
        return
    estimates = model.bootstrap(60, method=method).estimates["a"]
    assert estimates.std() == pytest.approx(model.coefficients.loc["a", "se"], rel=0.35)
    assert estimates.mean() == pytest.approx(model.coefficients.loc["a", "estimate"], abs=0.6 * estimates.std())


@every_case
def test_simulated_estimates_are_unbiased(case):
    coefficients = TRUE_COEFFICIENTS | ({"zi_(Intercept)": INFLATION_LOGIT} if case.zero_inflation else {})
    predictors = create_table(case).drop(columns="y")
    options = case.options | {"strategies": ["full", "AICc", "average", "backward"], "replicates": 12}
    if not case.model.capabilities.has_distribution:
        with pytest.raises(jaxsel.JaxselError, match="quasi"):
            jaxsel.simulate("y ~ a + b", predictors, coefficients, **options)
        return
    estimates = jaxsel.simulate("y ~ a + b", predictors, coefficients, **options).estimates
    slopes = estimates[estimates["coefficient"] == "a"].groupby("strategy")["estimate"]
    assert slopes.count().tolist() == [options["replicates"]] * len(options["strategies"])
    assert ((slopes.mean() - TRUE_COEFFICIENTS["a"]).abs() < 3.5 * slopes.sem()).all()


@every_case
def test_a_random_intercept_is_estimated_and_predicted(case):
    table = create_table(case, group_sd=0.5)
    selection = jaxsel.dredge("y ~ a + b + (1 | group)", table, **case.options)
    model = selection.best
    assert "a" in model.terms
    assert model.loglik > jaxsel.fit("y ~ a + b", table, **case.options).loglik + 3
    assert model.variance_components.iloc[0]["sd"] == pytest.approx(0.5, rel=0.5)
    errors = [(model.predict(groups=groups)["estimate"] - table["y"]).pow(2).mean() for groups in (True, False)]
    assert errors[0] < errors[1]
    assert np.isfinite(selection.average().predict(table.head(), groups=True).to_numpy()).all()


@every_case
def test_prediction_intervals_cover_new_observations(case):
    model = jaxsel.fit("y ~ a", create_table(case), **case.options)
    new_rows = create_table(case, row_count=400)
    expected_eta = model.coefficients["estimate"].iloc[:2] @ [np.ones(len(new_rows)), new_rows["a"]]
    assert_close(model.predict(new_rows, scale="link")["estimate"], expected_eta, 1e-8, 1e-10)
    if not case.model.capabilities.has_distribution:
        with pytest.raises(jaxsel.JaxselError):
            model.predict(new_rows, interval="prediction")
        return
    # A new row has one trial, so only the fitted rows have intervals for a proportion.
    rows = None if case.model.capabilities.has_trials else new_rows
    interval = model.predict(rows, interval="prediction", level=0.9)
    coverage = (create_table(case) if rows is None else rows)["y"].between(interval["lower"], interval["upper"]).mean()
    has_ties = case.model.capabilities.has_zeros
    assert 0.84 < coverage <= (1 if has_ties else 0.96)  # 4 standard errors of a rate of 0.9


@every_case
def test_term_tests_and_residuals_follow_the_likelihood(case):
    table = create_table(case)
    model = jaxsel.fit("y ~ a + b", table, **case.options)
    assert model.anova().loc["a", "p_value"] < 1e-3
    assert_close(model.residuals("response"), table["y"] - model.predict()["estimate"], 1e-8, 1e-10)
    assert model.residuals("pearson").pow(2).mean() < 1.5
    assert np.corrcoef(model.residuals("deviance"), model.residuals("response"))[0, 1] > 0.7
    assert np.isfinite(model.influence().select_dtypes(float).to_numpy()).all()


@every_case
def test_shrinkage_runs_from_the_maximum_likelihood_fit_to_no_slopes(case):
    table = create_table(case)
    if case.zero_inflation:
        with pytest.raises(jaxsel.JaxselError, match="inflat"):
            jaxsel.shrink("y ~ a + b", table, **case.options)
        return
    unpenalized, penalized = (
        jaxsel.shrink("y ~ a + b", table, penalty="lasso", strength=strength, **case.options) for strength in (0, 100)
    )
    expected = jaxsel.fit("y ~ a + b", table, **case.options).coefficients["estimate"]
    assert_close(unpenalized.coefficients["estimate"], expected, 1e-4, 1e-6)
    assert not penalized.coefficients.loc[["a", "b"], "estimate"].any()


@every_case
def test_results_are_pickled_exported_and_reported(case, tmp_path):
    selection = run_dredge(case)
    restored = pickle.loads(pickle.dumps(selection))
    assert_close(restored.average().predict(), selection.average().predict())
    selection.export(tmp_path / "table.csv")
    assert_close(pd.read_csv(tmp_path / "table.csv")["loglik"], selection.table["loglik"].to_numpy())
    selection.report(tmp_path / "report.html")
    expected_phrase = "linear model" if case.model.capabilities.is_least_squares else case.label
    for text in ((tmp_path / "report.html").read_text("utf-8"), str(selection.best.summary())):
        assert expected_phrase.replace("_", " ") in text.replace("_", " ").lower()
