"""Likelihoods with several maxima: every search gives one value, and no model lies below a submodel."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_kernel_runs, by_model

import jaxsel
from jaxsel.fitting import planner

INFLATED_FORMULA = "y ~ x0 + x1 + x2 + zi(x0 + x1 + x2)"
MAIN_EFFECTS_FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + x5 + x6"


def sample_counts(rng, table):
    return rng.poisson(np.exp(1 + 0.7 * table.x0) * rng.gamma(1, 1, len(table))) * rng.binomial(1, 0.85, len(table))


def sample_lognormal(rng, table):
    return np.exp(0.7 * table.x0 + 1.2 * rng.normal(size=len(table)))


def sample_exponential(rng, table):
    return rng.gamma(1, np.exp(0.7 * table.x0))


def sample_grouped_counts(rng, table):
    mean = np.exp(0.5 + 0.7 * table.x0 + rng.normal(0, 0.5, 10)[table.g])
    return rng.poisson(mean) * rng.binomial(1, 0.92, len(table))


# The seed, row count, sampler, formula and options. In each case,
# fits from a few fixed starts leave several models below a submodel.
CASES = {
    "inflated": (0, 150, sample_counts, INFLATED_FORMULA, {"family": "negative_binomial"}),
    "gaussian, log": (2, 60, sample_lognormal, MAIN_EFFECTS_FORMULA, {"family": "gaussian", "link": "log"}),
    "gamma, identity": (1, 60, sample_exponential, MAIN_EFFECTS_FORMULA, {"family": "gamma", "link": "identity"}),
    "inverse gaussian, log": (
        1,
        60,
        sample_exponential,
        MAIN_EFFECTS_FORMULA,
        {"family": "inverse_gaussian", "link": "log"},
    ),
    "inflated, mixed": (0, 150, sample_grouped_counts, "y ~ x0 + zi(x0 + x2) + (1 | g)", {"family": "poisson"}),
}


def create_case(name):
    seed, row_count, sample_response, formula, options = CASES[name]
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 10)).round(3)).add_prefix("x")
    table["g"] = np.arange(row_count) % 10
    return formula, table.assign(y=sample_response(rng, table)), options


@pytest.mark.parametrize("name", CASES)
def test_nesting_holds_and_single_fits_equal_the_search(name):
    formula, data, options = create_case(name)
    selection = jaxsel.dredge(formula, data, **options)
    loglik = dict(zip(map(frozenset, selection.table.terms), selection.table.loglik))
    assert max(loglik[terms - {term}] - value for terms, value in loglik.items() for term in terms) < 1e-4
    for index in np.linspace(0, len(selection) - 1, 5).astype(int):
        single_fit = jaxsel.fit(selection[index].formula, data, **options)
        assert single_fit.loglik == pytest.approx(selection.table.loglik[index], abs=1e-4)


def test_steps_bounds_and_compiled_kernels_reach_the_maxima_of_the_search(monkeypatch):
    formula, data, options = create_case("gaussian, log")
    expected = by_model(jaxsel.dredge(formula, data, **options))
    bounded = by_model(jaxsel.dredge(formula, data, search="bound", keep=5, **options))
    assert_close(bounded, expected[bounded.index], 0, 1e-4)
    best = jaxsel.step(formula, data, **options).best
    assert best.loglik == pytest.approx(expected["+".join(best.terms)], abs=1e-4)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    with assert_kernel_runs():
        assert_close(by_model(jaxsel.dredge(formula, data, **options)), expected, 0, 1e-4)


@pytest.mark.parametrize("formula", ["y ~ zi(x0)", "y ~ factor(level) + zi(x0)"], ids=["narrow", "wide"])
def test_a_compiled_search_runs_a_kernel_on_a_lattice_of_any_size(formula, monkeypatch):
    _, data, _ = create_case("inflated")
    data = data.assign(level=np.arange(len(data)) % 33, y=data.y + 1)  # without zeros, inflation is unidentified
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, data, family="poisson")
    assert expected._problem.solver.uses_lattice
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    with assert_kernel_runs():
        actual = jaxsel.dredge(formula, data, family="poisson")
    assert_close(by_model(actual), by_model(expected), 0, 1e-6)


def test_a_well_identified_model_fits_no_submodels():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(500, 3))).add_prefix("x")
    data["y"] = rng.poisson(np.exp(1.5 + 0.3 * data.x0)) * rng.binomial(1, 0.7, 500)
    assert not jaxsel.fit(INFLATED_FORMULA, data, family="poisson")._problem.solver.uses_lattice
