"""Errors of predictions with conditional modes, and of new observations."""

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, stored
from scipy import linalg, special, stats

import jaxsel
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.prediction import group_effects
from jaxsel.fitting.prediction.tables import PredictRequest, build_prediction_table
from jaxsel.fitting.single_model import predict_model

INVERSE_LINKS = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "sqrt": np.square,
    "inverse": np.reciprocal,
    "1/mu^2": lambda eta: eta**-0.5,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
}


@pytest.fixture(scope="module")
def grouped_data():
    """Return data with plots nested in sites, sites nested in regions, and raters crossed with all three."""
    rng = np.random.default_rng(5)
    plot = np.repeat(np.arange(48), 5)
    data = pd.DataFrame({"plot": plot, "site": plot // 3, "region": plot // 9, "rater": rng.integers(7, size=240)})
    data[["x", "z"]] = rng.normal(size=(240, 2))
    eta = 1 + data.x * (0.3 + 0.4 * rng.normal(size=16)[data.site])
    for name in ["plot", "site", "region", "rater"]:
        eta += 0.5 * rng.normal(size=48)[data[name]]
    weights = rng.uniform(0.5, 2, 240) * (np.arange(240) % 37 > 0)
    return data.assign(w=weights, y=10 * eta + 3 * rng.normal(size=240), count=rng.poisson(np.exp(eta)))


def build_dense_design(model, table, fitted_table):
    """Return [X, Z] of `model` at `table`, and the covariance of Z's effects.

    Z has columns for each group in `fitted_table`, and for the unseen group -1.
    """
    x = np.c_[np.ones(len(table)), table.x]
    z_blocks = []
    covariances = []
    for group, components in model.variance_components.query("group != 'Residual'").groupby("group"):
        covariance = np.diag(components["variance"])
        if len(components) == 2 and "correlation with (Intercept)" in components:
            covariance[0, 1] = covariance[1, 0] = components.iloc[1, -1] * components["sd"].prod()
        for level in [*fitted_table[group].unique(), -1]:
            z_blocks.append(x[:, : len(components)] * (table[group] == level).to_numpy()[:, None])
            covariances.append(covariance)
    return np.hstack([x, *z_blocks]), linalg.block_diag(*covariances)


def recover_coefficient_covariance(model):
    """Return the covariance of the intercept and slope of `model`, from its predictor's variance at three points."""
    at_zero, at_one, at_minus_one = model.predict({"x": [0, 1, -1]}, "link")["se"] ** 2
    covariance = (at_one - at_minus_one) / 4
    slope_variance = (at_one + at_minus_one) / 2 - at_zero
    return np.array([[at_zero, covariance], [covariance, slope_variance]])


@pytest.mark.parametrize(
    "random_terms",
    [
        "(1 | plot)",
        "(x | site)",
        "(x || site)",
        "(1 | plot) + (1 | rater)",
        "(1 | plot) + (x | site) + (1 | region) + (1 | rater)",
    ],
)
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_se_with_groups_equals_the_dense_matrix_formula(response, family, random_terms, grouped_data):
    model = jaxsel.fit(f"{response} ~ x + {random_terms}", grouped_data, family=family, weights="w")
    rng = np.random.default_rng(0)
    # Permuting each column separately also moves nested groups to other parents.
    new_data = pd.DataFrame({name: rng.permutation(grouped_data[name])[:60] for name in grouped_data})
    new_data.loc[:5, "plot"] = -1
    new_data.loc[4:9, "site"] = -1
    new_data.loc[9:12, "rater"] = -1
    design, prior_covariance = build_dense_design(model, grouped_data, grouped_data)
    if family == "gaussian":
        curvature = grouped_data.w.to_numpy() / model.variance_components["variance"].iloc[-1]
    else:
        curvature = (grouped_data.w * model.predict(groups=True)["estimate"]).to_numpy()
    x, z = np.hsplit(design, [2])
    identity = np.eye(len(prior_covariance))
    mode_covariance = np.linalg.solve(identity + prior_covariance @ (z.T * curvature) @ z, prior_covariance)
    coefficient_covariance = recover_coefficient_covariance(model)
    for newdata, table in [(None, grouped_data), (new_data, new_data)]:
        new_x, new_z = np.hsplit(build_dense_design(model, table, grouped_data)[0], [2])
        adjusted_x = new_x - new_z @ mode_covariance @ (z.T * curvature) @ x
        mode_variance = (new_z @ mode_covariance * new_z).sum(1)
        coefficient_variance = (adjusted_x @ coefficient_covariance * adjusted_x).sum(1)
        expected_se = np.sqrt(mode_variance + coefficient_variance)
        assert_close(model.predict(newdata, "link", groups=True)["se"], expected_se, 1e-6)


@pytest.mark.parametrize("name", ["poisson", "inflated", "beta"])
def test_se_with_groups_is_close_to_glmmtmb(name):
    """glmmTMB also propagates the error of the variance parameters, which adds up to 10% here."""
    reference = stored("group_predictions")[name]
    data = pd.read_csv(REFERENCE / "extended.csv")
    inflation = None if reference["zi"] == "~ 0" else reference["zi"]
    model = jaxsel.fit(reference["formula"], data, family=reference["family"], zero_inflation=inflation)
    for scale in ["link", "response"]:
        ratio = model.predict(data[:30], scale, groups=True)["se"] / reference[scale]
        assert ratio.median() == pytest.approx(1, abs=0.01)
        assert ratio.between(0.9, 1.001).all()


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "inflated"])
def test_intervals_cover_group_means(family):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(200), 5)
    coverages = []
    for _ in range(4):
        eta = 1 + rng.normal(size=200)
        if family == "gaussian":
            y = rng.normal(eta[group])
        elif family == "binomial":
            y = rng.binomial(6, special.expit(eta[group])) / 6
        else:
            y = rng.poisson(np.exp(eta[group])) * rng.binomial(1, 0.9 if family == "inflated" else 1, 1000)
        options = {"family": "poisson", "zero_inflation": "~ 1"} if family == "inflated" else {"family": family}
        weights = np.full(1000, 6 if family == "binomial" else 1)
        model = jaxsel.fit("y ~ 1 + (1 | g)", {"g": group, "y": y}, weights=weights, **options)
        predicted = model.predict({"g": np.arange(200)}, "link", groups=True)
        coverages.append(((predicted.lower < eta) & (eta < predicted.upper)).mean())
    assert np.mean(coverages) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("interval", ["confidence", "prediction"])
@pytest.mark.parametrize(("formula", "family"), [("y ~ x + z", "gaussian"), ("count ~ x + zi(z)", "poisson")])
def test_search_and_list_averages_agree_with_groups_at_any_batch_size(
    formula, family, interval, grouped_data, monkeypatch
):
    selection = jaxsel.dredge(f"{formula} + (1 | plot) + (1 | rater)", grouped_data, family=family)
    new_data = grouped_data[::20].assign(rater=[-1, *range(7), *range(4)])
    options = {"interval": interval, "groups": True}
    expected = jaxsel.compare(list(selection)).average().predict(new_data, **options)[["estimate", "se"]]
    assert_close(selection.average().predict(new_data, **options)[["estimate", "se"]], expected, 1e-3)
    monkeypatch.setattr(group_effects, "_MAX_BATCH_ENTRIES", 1)
    assert_close(selection.average().predict(new_data, **options)[["estimate", "se"]], expected, 1e-3)


def test_an_average_with_groups_pools_the_variances_of_its_models(grouped_data):
    selection = jaxsel.dredge("count ~ x + z + (1 | plot)", grouped_data, family="poisson")
    value, se = np.array([model.predict(groups=True).iloc[:, :2] for model in selection]).transpose(2, 0, 1)
    weight = selection.table["weight"].to_numpy()
    expected = np.sqrt(weight @ (se**2 + (value - weight @ value) ** 2))
    assert_close(selection.average().predict(groups=True)["se"], expected, 1e-4)


def draw_response(rng, family, mean, parameters):
    """Return a draw from `family` for each `mean`, with the auxiliary `parameters` by name."""
    if family == "gaussian":
        return rng.normal(mean, parameters["sigma"])
    if family == "binomial":
        return rng.binomial(1, mean.clip(0, 1))
    if family == "poisson":
        return rng.poisson(mean.clip(0))
    if family == "negative_binomial":
        return rng.poisson(rng.gamma(parameters["theta"], mean / parameters["theta"]))
    if family == "gamma":
        return rng.gamma(1 / parameters["dispersion"], mean * parameters["dispersion"])
    if family == "inverse_gaussian":
        return rng.wald(mean, 1 / parameters["dispersion"])
    if family == "beta":
        return rng.beta(mean * parameters["precision"], (1 - mean) * parameters["precision"])
    power = parameters["power"]  # a Tweedie response is a Poisson sum of gamma variables
    dispersion = parameters["dispersion"]
    event_count = rng.poisson(mean ** (2 - power) / (dispersion * (2 - power)))
    return rng.gamma(event_count * (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1))


@pytest.mark.parametrize(
    ("family", "link", "intercept", "group_sd", "inflation"),
    [
        ("gaussian", "log", 1, 0.6, 0),
        ("gaussian", "inverse", 0.3, 0.04, 0),
        ("binomial", "logit", -2, 1.5, 0),
        ("binomial", "probit", -1, 1, 0),
        ("binomial", "cloglog", -2, 1, 0),
        ("poisson", "log", 1.5, 0.6, 0),
        ("poisson", "log", 2, 0.6, 0.3),
        ("poisson", "sqrt", 4, 0.8, 0),
        ("poisson", "identity", 30, 5, 0),
        ("negative_binomial", "log", 2, 0.6, 0.2),
        ("gamma", "log", 1, 0.6, 0),
        ("gamma", "inverse", 1, 0.13, 0),
        ("inverse_gaussian", "1/mu^2", 1, 0.14, 0),
        ("beta", "logit", -1, 1, 0),
        ("tweedie", "log", 1, 0.6, 0),
    ],
)
def test_prediction_se_and_interval_match_draws_from_the_fitted_model(family, link, intercept, group_sd, inflation):
    rng = np.random.default_rng(1)
    group = np.repeat(np.arange(30), 10)
    parameters = {"sigma": 0.3, "theta": 5, "dispersion": 0.03, "precision": 20, "power": 1.5}
    mean = INVERSE_LINKS[link](rng.normal(intercept, group_sd, 30)[group])
    y = draw_response(rng, family, mean, parameters | ({"dispersion": 1} if family == "tweedie" else {}))
    data = {"g": group, "y": y * (rng.random(300) >= inflation)}
    model = jaxsel.fit("y ~ 1 + (1 | g)", data, family=family, link=link, zero_inflation="~ 1" if inflation else None)
    new_data = {"g": [3]}
    draw_count = 200_000
    for groups in [False, True]:
        predictor = model.predict(new_data, "link", groups=groups).iloc[0]
        variance = predictor["se"] ** 2 + (0 if groups else model.variance_components["variance"].iloc[0])
        mean = INVERSE_LINKS[link](rng.normal(predictor["estimate"], np.sqrt(variance), draw_count))
        draws = draw_response(rng, family, mean, model.criteria)
        draws = draws * (rng.random(draw_count) >= model.predict(new_data, "inflation")["estimate"].iloc[0])
        predicted = model.predict(new_data, interval="prediction", level=0.9, groups=groups).iloc[0]
        assert predicted["se"] == pytest.approx(draws.std(), rel=0.015)
        # A discrete response has mass at the ends, so each tail of 0.05 lies between a strict and a weak inequality.
        assert (draws < predicted["lower"]).mean() < 0.056
        assert (draws > predicted["upper"]).mean() < 0.056
        assert (draws <= predicted["lower"]).mean() > 0.044
        assert (draws >= predicted["upper"]).mean() > 0.044


def test_prediction_se_of_a_glm_integrates_over_the_estimate():
    model = jaxsel.fit("y ~ 1", {"y": [0, 1, 0, 2]}, family="poisson")
    estimate, se = model.coefficients.iloc[0, :2]
    mean_distribution = stats.lognorm(se, scale=np.exp(estimate))
    assert_close(
        model.predict({"x": [0]}, interval="prediction")["se"],
        np.sqrt(mean_distribution.mean() + mean_distribution.var()),
        1e-6,
    )


def test_prediction_se_of_an_average_is_that_of_the_mixture(grouped_data):
    selection = jaxsel.dredge("count ~ x + z + (1 | plot)", grouped_data, family="poisson")
    new_data = {"x": [1.5], "z": [2.0]}
    moments = []
    for model in selection:
        eta, se = model.predict(new_data, "link").iloc[0, :2]
        mean_distribution = stats.lognorm(np.hypot(se, model.variance_components["sd"].iloc[0]), scale=np.exp(eta))
        moments.append([mean_distribution.mean(), mean_distribution.mean() + mean_distribution.moment(2)])
    first_moment, second_moment = selection.table["weight"].to_numpy() @ moments
    for average in [selection.average(), jaxsel.compare(list(selection)).average()]:
        assert_close(
            average.predict(new_data, interval="prediction")["se"], np.sqrt(second_moment - first_moment**2), 1e-4
        )


def test_prediction_interval_of_large_counts_follows_the_variance_between_groups():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(40), 3)
    data = {"g": group, "y": rng.poisson(np.exp(8 + rng.normal(size=40)[group]))}
    model = jaxsel.fit("y ~ 1 + (1 | g)", data, family="poisson")
    eta, se = model.coefficients.iloc[0, :2]
    mean_distribution = stats.lognorm(np.hypot(se, model.variance_components["sd"].iloc[0]), scale=np.exp(eta))
    predicted = model.predict({"g": [0]}, interval="prediction", level=0.9)
    assert_close(mean_distribution.cdf(predicted[["lower", "upper"]].iloc[0]), [0.05, 0.95], 0, 0.005)


def test_interval_width_can_differ_by_row(grouped_data):
    model = jaxsel.fit("y ~ x", grouped_data)
    request = PredictRequest(
        newdata={"x": [0, np.nan, 1]},
        scale="response",
        interval="confidence",
        level=0.95,
        groups=False,
        critical_value=np.array([1.0, 2.0, 3.0]),
    )
    table = build_prediction_table([predict_model(model._fitted, AveragingOptions(), request)], request)
    assert_close((table["upper"] - table["estimate"]) / table["se"], [1, np.nan, 3])


def test_rows_with_missing_values_get_nan_with_groups(grouped_data):
    model = jaxsel.fit("count ~ x + (1 | plot)", grouped_data, family="poisson")
    assert model.predict({"x": [np.nan], "plot": [1]}, interval="prediction", groups=True).isna().all(axis=None)


def test_groups_without_a_random_term_is_an_error(grouped_data):
    for result in [jaxsel.fit("y ~ x", grouped_data), jaxsel.dredge("y ~ x", grouped_data).average()]:
        with pytest.raises(jaxsel.JaxselError, match="random term"):
            result.predict(groups=True)
    average = jaxsel.compare(["y ~ x", "y ~ x + (1 | plot)"], grouped_data).average()
    assert average.predict(groups=True).notna().all(axis=None)
    with pytest.raises(jaxsel.JaxselError, match="`groups` must be True or False"):
        average.predict(groups="plot")


def test_adjusted_errors_of_mixed_models_are_unsupported(grouped_data):
    selection = jaxsel.dredge("y ~ x + (1 | plot)", grouped_data)
    for average in [selection.average(), jaxsel.compare(list(selection)).average()]:
        for method in [average.coefficients, average.predict]:
            with pytest.raises(jaxsel.JaxselError, match="degrees of freedom"):
                method(adjusted=True)
