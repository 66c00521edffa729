"""Mixed-model fits equal stored R results and dense likelihoods, also at a boundary and under separation."""

import numpy as np
import pandas as pd
import pytest
from grouped_data import add_grouping_factors
from helpers import assert_close, by_model, stored, total
from scipy import linalg, optimize, special, stats

import jaxsel

R_RESULTS = stored("features")
LME4_MODELS = {  # the formula, the dataset and the options
    "reml": ("Reaction ~ Days + (Days | Subject)", "sleepstudy", {"reml": True}),
    "weighted": ("Reaction ~ Days + (Days || Subject) + offset(3 * w)", "sleepstudy", {"reml": True, "weights": "w"}),
    "binomial": ("cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)", "cbpp", {"family": "binomial"}),
    "poisson": ("incidence ~ log(size) + (1 | herd) + (1 | period)", "cbpp", {"family": "poisson"}),
}
RANDOM_TERMS = {  # each term's grouping factor and slopes
    "(1 | region/site/plot)": [("region", []), ("site", []), ("plot", [])],
    "(u | site) + (1 | plot) + (1 | year)": [("site", ["u"]), ("plot", []), ("year", [])],
    "(1 | plot) + (u | year) + (1 | g)": [("plot", []), ("year", ["u"]), ("g", [])],
}


@pytest.fixture
def sleepstudy():
    return jaxsel.datasets.load("sleepstudy")


@pytest.fixture
def grouped_table(table):
    return add_grouping_factors(table)


def build_dense_effects_matrix(data, terms, factor_entries):
    """Return Z L as a dense matrix, for the random `terms` of `data` and the `factor_entries` of L."""
    remaining_entries = list(factor_entries)
    blocks = []
    for group, slopes in terms:
        z = np.c_[np.ones(len(data)), data[slopes]]
        factor = np.zeros((z.shape[1], z.shape[1]))
        for row, column in zip(*np.tril_indices(len(factor))):
            factor[row, column] = remaining_entries.pop()
        indicators = pd.get_dummies(data[group]).to_numpy()
        blocks += [indicators * column[:, None] for column in (z @ factor).T]
    return np.hstack(blocks)


@pytest.mark.parametrize("name", LME4_MODELS)
def test_components_modes_and_fitted_values_equal_lme4(name):
    formula, dataset, options = LME4_MODELS[name]
    expected = R_RESULTS["mixed"][name]
    data = jaxsel.datasets.load(dataset)
    model = jaxsel.fit(formula, data.assign(w=1 + (data.index + 1) % 3), **options)
    assert model.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    assert_close(model.coefficients[["estimate", "se"]], expected["coefficients"], 1e-3)
    components = model.variance_components
    correlations = components.iloc[:, 2:].stack().dropna()
    assert_close(sorted([*components["sd"], *correlations]), sorted(expected["components"]), 1e-3)
    assert_close(next(iter(model.random_effects.values())).squeeze(), expected["modes"], 1e-3, 1e-4)
    assert_close(model.predict(groups=True)["estimate"].head(12), expected["fitted"], 1e-4)
    assert_close(model.criteria, expected["R2"], 1e-4)


def test_gamma_glmm_has_the_full_likelihood(sleepstudy):
    expected = R_RESULTS["gamma"]
    model = jaxsel.fit("Reaction ~ Days + (1 | Subject)", sleepstudy, family="gamma", link="log")
    assert model.df == 4
    assert model.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    assert model.criteria["dispersion"] == pytest.approx(expected["dispersion"], 1e-4)
    assert_close(model.coefficients[["estimate", "se"]], expected["coefficients"], 1e-3)


@pytest.mark.parametrize("family", ["gamma", "inverse_gaussian"])
def test_glmm_with_the_default_link_ranks_above_its_glm(family, sleepstudy):
    glmm = jaxsel.fit("Reaction ~ Days + (1 | Subject)", sleepstudy, family=family)
    glm = jaxsel.fit("Reaction ~ Days", sleepstudy, family=family)
    assert glmm.status == "ok"
    assert glmm.loglik > glm.loglik + 30


@pytest.mark.parametrize("random_terms", RANDOM_TERMS)
def test_linear_mixed_model_maximizes_the_dense_likelihood(random_terms, grouped_table):
    model = jaxsel.fit(f"y ~ u + x13 + {random_terms}", grouped_table)
    row_count = len(grouped_table)
    x_and_y = np.c_[np.ones(row_count), grouped_table[["u", "x13", "y"]]]

    def compute_loss(factor_entries):
        z = build_dense_effects_matrix(grouped_table, RANDOM_TERMS[random_terms], factor_entries)
        cholesky_factor = np.linalg.cholesky(np.eye(row_count) + z @ z.T)
        whitened = linalg.solve_triangular(cholesky_factor, x_and_y, lower=True)
        rss = np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[1][0]
        return row_count / 2 * (np.log(2 * np.pi * rss / row_count) + 1) + np.log(cholesky_factor.diagonal()).sum()

    entry_count = model.df - 4  # less three coefficients and the residual variance
    assert model.loglik == pytest.approx(-optimize.minimize(compute_loss, np.full(entry_count, 0.5)).fun, abs=1e-6)


@pytest.mark.parametrize("random_terms", RANDOM_TERMS)
def test_glmm_maximizes_the_dense_laplace_approximation(random_terms, grouped_table):
    model = jaxsel.fit(f"yes ~ u + {random_terms}", grouped_table, family="binomial")
    x = np.c_[np.ones(len(grouped_table)), grouped_table.u]
    y = grouped_table.yes.to_numpy()

    def compute_loss(parameters):
        coef, factor_entries = np.split(parameters, [2])
        z = build_dense_effects_matrix(grouped_table, RANDOM_TERMS[random_terms], factor_entries)
        modes = np.zeros(z.shape[1])
        for _ in range(10):
            probability = special.expit(x @ coef + z @ modes)
            hessian = np.eye(len(modes)) + z.T * (probability * (1 - probability)) @ z
            modes += np.linalg.solve(hessian, z.T @ (y - probability) - modes)
        return (modes @ modes + np.linalg.slogdet(hessian)[1]) / 2 - stats.bernoulli.logpmf(y, probability).sum()

    assert model.loglik == pytest.approx(-optimize.minimize(compute_loss, np.full(model.df, 0.5)).fun, abs=1e-6)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_variance_on_the_boundary_is_exactly_zero(response, family, grouped_table):
    duplicated = pd.concat([grouped_table.assign(copy=0), grouped_table.assign(copy=1)])
    mixed_model = jaxsel.fit(f"{response} ~ x0 + (1 | copy)", duplicated, family=family)
    fixed_model = jaxsel.fit(f"{response} ~ x0", duplicated, family=family)
    assert mixed_model.status == "singular"
    assert mixed_model.df == fixed_model.df + 1
    assert mixed_model.variance_components["sd"].iloc[0] == 0
    assert mixed_model.loglik == pytest.approx(fixed_model.loglik, abs=1e-8)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("yes", "binomial")])
def test_fits_are_invariant_to_units_group_labels_and_row_order(response, family, grouped_table):
    formula = f"{response} ~ u + x13 + (u | site)"
    shuffled = grouped_table.sample(frac=1, random_state=0)
    transformed = shuffled.assign(u=2000 + 50 * shuffled.u, site="s" + shuffled.site.astype(str))
    expected = jaxsel.dredge(formula, grouped_table, family=family)
    actual = jaxsel.dredge(formula, transformed, family=family)
    assert_close(by_model(actual), by_model(expected), 0, 1e-6)
    assert_close(actual.average().predict(groups=True), expected.average().predict(groups=True), 0, 1e-3)


def test_separation_in_a_glmm_affects_only_the_separated_coefficient(grouped_table):
    formula = "yes ~ u + f + (1 | site)"
    data = grouped_table.assign(yes=grouped_table.yes | (grouped_table.f == "c"))
    model = jaxsel.fit(formula, data, family="binomial")
    expected = jaxsel.fit(formula, data[data.f != "c"], family="binomial")
    assert model.status == "separation"
    assert model.loglik == pytest.approx(expected.loglik, abs=1e-6)
    assert_close(model.coefficients.drop("fc")[["estimate", "se"]], expected.coefficients[["estimate", "se"]], 1e-3)
    assert model.coefficients.loc["fc"].isna().all()


@pytest.mark.parametrize("seed", [2, 6, 20, 65])
def test_correlating_a_slope_of_zero_variance_never_lowers_the_likelihood(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(400, 7)) + rng.normal(size=(400, 1))).add_prefix("x")
    data = data.assign(site=rng.integers(30, size=400), y=rng.normal(size=400) + data @ rng.normal(0, 0.1, 7))
    correlated = jaxsel.dredge(f"y ~ {total(7)} + (x0 | site)", data)
    uncorrelated = jaxsel.dredge(f"y ~ {total(7)} + (x0 || site)", data)
    assert (by_model(correlated) - by_model(uncorrelated)).min() > -1e-6
    assert "failed" not in correlated.table["status"].tolist()
