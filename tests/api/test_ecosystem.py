"""Other libraries' tables and models, and scikit-learn's conventions."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from helpers import assert_close
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from statsmodels.base._penalties import L2
from statsmodels.regression.mixed_linear_model import MixedLMParams

import jaxsel
from jaxsel.sklearn import DredgeClassifier, DredgeRegressor

FAMILIES = sm.families


@pytest.fixture
def data(table):
    rng = np.random.default_rng(1)
    table = table.assign(count=rng.negative_binomial(3, 0.4, 150), k=rng.integers(1, 4, 150), **{"a b": table["x3"]})
    table = table.assign(y=table["y"] + table["h"].map(dict(zip("pqrs", [0, 1, -1, 2]))))
    return table.assign(x1=table["x1"].mask(table.index % 13 == 0)).set_axis(table.index // 2)


@pytest.mark.parametrize("convert", [pl.from_pandas, lambda t: pl.from_pandas(t).lazy(), pa.Table.from_pandas])
def test_polars_and_arrow_tables_give_pandas_result(convert, table):
    gap = table.index % 9 == 0
    table = table.assign(
        f=table["f"].mask(gap),
        k=pd.Series(table.index % 5, dtype="Int64").mask(np.roll(gap, 1)),
        flag=(table["x4"] > 0).astype("boolean").mask(np.roll(gap, 2)),
        day=pd.date_range("2020-01-01", periods=150).date,
        h=pd.Categorical(table["h"]),
    )
    expected, actual = (jaxsel.fit("y ~ f + k + flag + day + h", rows) for rows in (table, convert(table)))
    assert actual.n_obs == expected.n_obs == 99
    assert_close(actual.coefficients, expected.coefficients)
    assert_close(actual.predict(convert(table)), expected.predict(table))


@pytest.mark.parametrize(
    "fitted",
    [
        lambda t: smf.ols("np.log(w) ~ (x0 + x1)**2 + C(k) + I(x2**2) + Q('a b')", t).fit(),
        lambda t: smf.ols("y ~ C(f, Treatment(reference='b')) + center(x0)", t[:100]).fit(),
        lambda t: smf.wls("y ~ x1 + f", t, weights=t["w"]).fit(),
        lambda t: smf.glm("count ~ x1 + f", t, family=FAMILIES.Poisson(), exposure=t["w"], offset=t["k"] / 9).fit(),
        lambda t: smf.glm("count ~ x0", t, family=FAMILIES.Poisson(), freq_weights=t["k"].to_numpy()).fit(),
        lambda t: smf.glm("count + k ~ x1", t, family=FAMILIES.Binomial(FAMILIES.links.CLogLog())).fit(),
        lambda t: smf.glm("g ~ x0", t, family=FAMILIES.Binomial()).fit(),
        lambda t: smf.probit("I(1 * (y > 0)) ~ x0 + g", t).fit(disp=0),
        lambda t: smf.negativebinomial("count ~ g", t).fit(disp=0, method="newton", start_params=[1.5, 0, 0.3]),
        lambda t: smf.mixedlm("y ~ x0", t, groups="h").fit(reml=False),
    ],
)
def test_a_statsmodels_fit_is_the_global_model(fitted, data):
    result = fitted(data)
    model = jaxsel.fit(result)
    assert model.loglik == pytest.approx(result.llf, abs=1e-5)
    assert jaxsel.dredge(result).table["loglik"].max() == pytest.approx(result.llf, abs=1e-5)
    assert model.coefficients["estimate"].iloc[0] == pytest.approx(result.params.iloc[0], 1e-3)


def test_a_statsmodels_model_that_would_change_its_meaning_is_refused(data):
    with pytest.raises(jaxsel.JaxselError, match="not the same model"):
        jaxsel.dredge(smf.ols("y ~ I(k ^ 2)", data).fit())
    with pytest.raises(jaxsel.JaxselError, match="no exact counterpart"):
        jaxsel.dredge(smf.rlm("y ~ x0", data).fit())
    with pytest.raises(jaxsel.JaxselError, match="from a formula"):
        jaxsel.dredge(sm.OLS(data["y"], data[["x0"]]).fit())


@pytest.mark.parametrize("scale", ["X2", "dev", 2.5, 0.5])
@pytest.mark.parametrize(
    ("formula", "family"), [("count ~ x1 + f", "Poisson"), ("g ~ x0", "Binomial"), ("count + k ~ x0", "Binomial")]
)
def test_a_glms_scale_carries_over(formula, family, scale, data):
    original = smf.glm(formula, data, family=getattr(FAMILIES, family)())
    result = original.fit(scale=scale, tol=1e-12)
    original.fit()  # resets the model's `scaletype`, which must not be read
    expected = np.sort(result.bse)
    assert_close(np.sort(jaxsel.fit(result).coefficients["se"]), expected, 1e-5)
    selection = jaxsel.dredge(result, min_terms=len(jaxsel.fit(result).terms))
    assert_close(np.sort(selection.best.coefficients["se"]), expected, 1e-5)


@pytest.mark.parametrize("family", [FAMILIES.Gaussian(), FAMILIES.Gamma(FAMILIES.links.Log())], ids=["normal", "gamma"])
def test_a_pearson_scale_carries_over_for_continuous_families(family, data):
    result = smf.glm("w ~ x0", data, family=family, var_weights=data["k"].to_numpy()).fit(scale="X2", tol=1e-12)
    assert_close(jaxsel.fit(result).coefficients["se"], result.bse.to_numpy(), 1e-5)


def create_poisson_glm(data):
    return smf.glm("count ~ x0 + x2", data, family=FAMILIES.Poisson())


def create_mixed_model(data):
    return smf.mixedlm("y ~ w", data.reset_index(drop=True), groups="h")


@pytest.mark.filterwarnings("ignore:::statsmodels", "ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("fit_model", "message"),
    [
        (lambda t: create_poisson_glm(t).fit_constrained("x2 = 0.5"), "constrained"),
        (lambda t: smf.poisson("count ~ x0 + x2", t).fit_constrained("x2 = 0", disp=0), "constrained"),
        (lambda t: create_poisson_glm(t).fit_regularized(alpha=0.1, L1_wt=0), "regularized"),
        (lambda t: smf.ols("y ~ x0", t).fit_regularized(alpha=0.1), "regularized"),
        (lambda t: smf.ols("y ~ x0", t).fit_regularized(alpha=0.1, refit=True), "regularized"),
        (lambda t: smf.poisson("count ~ x0", t).fit_regularized(alpha=1, disp=0), "regularized"),
        (lambda t: create_mixed_model(t).fit(free=MixedLMParams.from_components(np.ones(2), np.eye(1))), "`free`"),
        (lambda t: create_mixed_model(t).fit(fe_pen=L2(np.ones(2))), "`fe_pen`"),
        (lambda t: smf.ols("y ~ x0", t).fit(cov_type="HC3"), "HC3"),
        (lambda t: smf.ols("y ~ x0", t).fit().get_robustcov_results(), "HC1"),
        (lambda t: create_poisson_glm(t).fit(cov_type="cluster", cov_kwds={"groups": t["k"]}), "cluster"),
        (lambda t: smf.ols("y ~ x0", t).fit(use_t=False), "use_t=False"),
        (lambda t: create_poisson_glm(t).fit(use_t=True), "use_t=True"),
        (lambda t: smf.glm("w ~ x0", t, family=FAMILIES.Gamma(FAMILIES.links.Log())).fit(scale="dev"), "`scale`"),
    ],
)
def test_an_unsupported_fit_option_is_refused_by_name(fit_model, message, data):
    result = fit_model(data)
    with pytest.raises(jaxsel.JaxselError, match=f"{message}.* not supported"):
        jaxsel.fit(result)
    assert jaxsel.fit(result.model).n_obs == 150


@pytest.mark.parametrize(
    "family",
    [FAMILIES.Gaussian(), FAMILIES.Gamma(FAMILIES.links.Log()), FAMILIES.InverseGaussian(FAMILIES.links.Log())],
)
def test_a_fixed_scale_is_the_known_dispersion_of_every_model(family, data):
    results = [smf.glm(formula, data, family=family).fit(scale=0.4, tol=1e-12) for formula in ("w ~ x0", "w ~ 1")]
    coefficients = jaxsel.fit(results[0]).coefficients
    assert_close(coefficients["se"], results[0].bse.to_numpy(), 1e-5)
    assert_close(coefficients["p_value"], results[0].pvalues.to_numpy(), 1e-4)
    table = jaxsel.dredge(results[0]).table.sort_values("df", ascending=False)
    assert table["df"].tolist() == [2, 1]
    assert_close(table["loglik"], np.array([family.loglike(data["w"], fit.mu, scale=0.4) for fit in results]), 1e-8)


def test_scale_and_dispersion_cannot_both_be_given(data):
    with pytest.raises(jaxsel.JaxselError, match="Leave out `dispersion`"):
        jaxsel.fit(create_poisson_glm(data).fit(scale=2.0), dispersion=3)


@pytest.mark.parametrize(
    "right_side",
    [
        "C(k, Treatment(reference=2))",  # a level
        "C(k, Treatment(0))",  # an index
        "C(k, Treatment(-1))",
        "C(k - 2, Treatment(-1))",
        "C(f, Treatment(1)) * x0",
        "C(f, contrast=Treatment(reference='b'))",
        "C(code, Treatment(2))",  # an index, since the levels are text
        "C(w > 1, Treatment(True))",
        "C(f, Treatment)",
        "0 + C(k) + g",
        "standardize(x0)",
        "scale(x0) * center(x2)",
        "standardize(x0, ddof=1)",
        "standardize(x0, center=False)",
        "standardize(np.log(w), rescale=False)",
        "standardize(w) + center(x0) + x1",  # x1 has missing values
        "np.round(x0, decimals=1) + np.sin(np.pi * x2) + np.maximum(x3, 0)",
    ],
)
def test_patsy_transforms_keep_their_coefficients(right_side, data):
    result = smf.ols(f"y ~ {right_side}", data.assign(code=data["k"].astype(str))).fit()
    assert_close(np.sort(jaxsel.fit(result).coefficients["estimate"]), np.sort(result.params), 1e-8)


@pytest.mark.parametrize(
    "right_side",
    ["scale(x0)", "standardize(x0)", "scale(w, center=False)", "poly(x0, degree=2)", "C(k, contr.treatment(base=2))"],
)
def test_formulaic_transforms_keep_their_coefficients(right_side, data, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", "formulaic")
    result = smf.ols(f"y ~ {right_side}", data.reset_index(drop=True)).fit()
    assert_close(np.sort(jaxsel.fit(result).coefficients["estimate"]), np.sort(result.params), 1e-8)


@pytest.mark.parametrize(
    ("right_side", "message"),
    [
        *[(f"C(f, {name})", "contrasts of .* not supported") for name in ["Sum", "Poly", "Helmert", "Diff", "Sum(0)"]],
        ("C(k, levels=[3, 2, 1])", "levels.* not supported"),
        ("bs(x0, df=4)", "'bs' is not supported"),
        ("0 + cr(x0, df=4)", "'cr' is not supported"),
        ("I(x0 / np.std(x0))", "'std' is not supported"),
        ("I(x0 - np.mean(x0)) + x1", "not the same model"),  # Python's mean includes the incomplete rows
    ],
)
def test_a_patsy_transform_without_a_counterpart_is_refused(right_side, message, data):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit(smf.ols(f"y ~ {right_side}", data).fit())


@pytest.mark.parametrize("right_side", ["f:g", "f + f:g", "0 + f:g + x0", "x0:f + x0:g", "0 + x0:f + g", "f:g + f:h"])
def test_interactions_without_margins_carry_over(right_side, data):
    result = smf.ols(f"y ~ {right_side}", data).fit()
    assert jaxsel.fit(result).loglik == pytest.approx(result.llf)


@pytest.mark.parametrize("estimator", [DredgeRegressor(), DredgeClassifier()], ids=str)
def test_the_estimators_pass_scikit_learns_checks(estimator):
    assert sum(check["status"] == "passed" for check in check_estimator(estimator, on_skip=None)) > 40


def test_an_estimator_in_a_pipeline_gives_the_averaged_prediction(table):
    x, y = table[["x0", "x1", "x2", "x3"]], table["y"]
    pipeline = make_pipeline(StandardScaler(), DredgeRegressor())
    expected = jaxsel.dredge("y ~ x0 + x1 + x2 + x3", table).average().predict()["estimate"]
    assert_close(pipeline.fit(x, y).predict(x), expected.to_numpy())
    search = GridSearchCV(pipeline, {"dredgeregressor__max_terms": [0, 3]}, cv=3).fit(x, y)
    assert search.best_params_ == {"dredgeregressor__max_terms": 3}


def test_an_estimator_takes_a_formula_and_columns_of_text(table):
    fitted = DredgeClassifier("x0 * f", average=False).fit(table[["x0", "f"]], np.where(table["y"] > 0, "up", "down"))
    expected = jaxsel.dredge("I(y > 0) ~ x0 * f", table, family="binomial").best.predict()["estimate"]
    assert_close(fitted.predict_proba(table[["x0", "f"]])[:, 1], expected.to_numpy())
