"""The sampler's estimates agree with exact weights, within their reported errors."""

import pickle

import numpy as np
import pytest
from awkward import RESPONSES, correlated, problem
from helpers import assert_close, total

import jaxsel
from jaxsel.design.coding import to_indices
from jaxsel.fitting import planner
from jaxsel.search.local import context
from jaxsel.search.local.term_updater import TermUpdater
from jaxsel.search.sample import chains
from jaxsel.solvers.fits import collect_statistics


def assert_within_errors(formula, table, options):
    exhaustive = jaxsel.dredge(formula, table, keep=10**5, **options)
    selection = jaxsel.dredge(formula, table, search="sample", mc_error=0.01, **options)
    diagnostics = selection.convergence()
    assert selection.converged
    assert ((diagnostics["importance"] - exhaustive.importance()).abs() - 4.5 * diagnostics["mc_error"]).max() < 1e-9
    assert set(selection.table["terms"]) <= set(exhaustive.table["terms"])
    assert_close(selection.table["weight"][0], exhaustive.table["weight"][0], 4.5 * selection.weight_error + 1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_linear_importance_is_within_its_errors(seed, monkeypatch):
    monkeypatch.setattr(chains, "_MIN_BLOCK_COLUMNS", [48, 6][seed % 2])
    formula, table, options = problem(seed)
    assert_within_errors(formula, table, options | {"criterion": "AICc"})


@pytest.mark.parametrize("kind", list(RESPONSES)[1:])
def test_importance_in_other_classes_is_within_its_errors(kind, monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    formula, table, options = problem(len(kind), kind, 5, 1)
    assert_within_errors(formula, table, options)


@pytest.mark.parametrize(
    "options",
    [
        {"min_terms": 3, "max_terms": 3},
        {"min_terms": 2, "max_terms": 2, "requires": {"x0": "x1", "x1": "x0"}},
        {"excludes": ["x0", "twin"], "requires": {"x1": "x0", "x2": "twin"}},
    ],
)
def test_chains_mix_where_single_switches_are_disconnected(table, options):
    assert_within_errors(f"y ~ {total(7)} + twin", table.assign(twin=table.x0), options)


def test_updates_of_aliased_models_match_refits(table):
    table = table.assign(twin=table.x0, both=table.x1 + table.x2)
    problem = jaxsel.dredge(f"y ~ {total(6)} + twin + both + f", table, max_terms=1)._problem
    models = np.random.default_rng(0).random((200, 9)) < 0.7
    switches = np.eye(9, dtype=bool)[np.arange(200) % 9]
    with context.SearchContext(np.inf, False) as search_context:
        updater = TermUpdater(problem, models, np.ones(9, bool), 1e8, search_context)
    proposal = updater.propose(np.arange(200), models, switches)
    is_accurate = ~np.isnan(proposal.rss)
    exact = collect_statistics(problem.fit(to_indices(models ^ switches)))
    assert is_accurate[switches[:, 3:6].any(1)].all()
    loglik = problem.gram_solver.compute_statistics(proposal.rss, proposal.rank).loglik
    assert_close(loglik[is_accurate], exact.loglik[is_accurate])
    assert_close(proposal.rank[is_accurate], exact.rank[is_accurate])


def test_importance_is_accurate_with_more_terms_than_rows():
    assert_within_errors("y ~ .", correlated(30, 36, signal=0.3), {"max_terms": 3})


def test_reported_errors_are_calibrated():
    table = correlated(200, 14)
    exact = jaxsel.dredge("y ~ .", table).importance()
    runs = [jaxsel.dredge("y ~ .", table, search="sample", seed=seed, keep=1).convergence() for seed in range(6)]
    assert 0.7 < np.sqrt(np.mean([((run["importance"] - exact) / run["mc_error"]) ** 2 for run in runs])) < 1.3
    assert max(run["mc_error"].max() for run in runs) <= 0.003


def test_averages_and_subsets_estimate_those_of_all_models(table):
    formula = f"y ~ {total(10)} + f"
    exhaustive = jaxsel.dredge(formula, table)
    selection = pickle.loads(pickle.dumps(jaxsel.dredge(formula, table, search="sample", keep=5)))
    average = selection.average()
    exact = exhaustive.average()
    differences = average.coefficients()["estimate"] - exact.coefficients()["estimate"]
    assert (differences.abs() < 4.5 * average.mc_errors()).all()
    assert_close(average.coefficients()["se"], exact.coefficients()["se"], 0.1)
    assert_close(average.predict(table[:9]), exact.predict(table[:9]), 0, 0.02)
    assert_close(selection.subset(delta=4).importance(), exhaustive.subset(delta=4).importance())
    assert_close(len(selection.subset(weight=0.5)), len(exhaustive.subset(weight=0.5)), 0.2)
    assert_close(selection.best_by_size()["AICc"].loc[3:7], exhaustive.best_by_size()["AICc"].loc[3:7])
    assert "estimates for all admissible models" in " ".join(repr(selection).split())
    assert "Others may be as good" in " ".join(repr(selection.subset(top=2)).split())


@pytest.mark.parametrize("search", ["bound", "sample"])
@pytest.mark.parametrize(("formula", "fixed"), [("y ~ 1", None), ("y ~ X1", "X1")])
def test_a_single_candidate_gets_all_the_weight(cement, search, formula, fixed):
    assert_close(jaxsel.dredge(formula, cement, search=search, fixed=fixed).table["weight"], [1])


def test_a_term_that_is_never_drawn_keeps_its_row(table):
    average = jaxsel.dredge(f"y ~ {total(6)}", table, search="sample", prior=1e-9).average()
    assert average.coefficients().loc["x5", "estimate"] == 0
    assert np.isnan(average.coefficients("conditional").loc["x5", "estimate"])


def test_weights_are_zero_when_their_total_cannot_be_estimated():
    selection = jaxsel.dredge("y ~ .", correlated(300, 50, signal=0), search="sample", keep=3, mc_error=0.01)
    assert (selection.table["weight"] == 0).all()
    assert "too thinly" in " ".join(repr(selection).split())
    with pytest.raises(jaxsel.JaxselError, match="too many models"):
        selection.subset(weight=0.95)
    with pytest.raises(jaxsel.JaxselError, match="reaches past"):
        selection.subset(delta=1000)


def test_a_seed_is_reproducible_for_any_thread_count(cement, monkeypatch):
    def sample_importance(seed):
        return list(jaxsel.dredge("y ~ .", cement, search="sample", seed=seed, mc_error=0.01).importance())

    first = sample_importance(1)
    monkeypatch.setattr(context, "count_cores", lambda: 1)
    assert first == sample_importance(1) != sample_importance(2)


def test_chains_that_are_stopped_early_warn(cement, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(context.SearchContext, "is_timed_out", property(lambda _: next(clock) >= 10))
    with pytest.warns(jaxsel.JaxselWarning, match="not converged"):
        selection = jaxsel.dredge("y ~ .", cement, search="sample", time_limit=1)
    assert not selection.converged
    assert "not converged" in repr(selection.average())


def test_chains_in_separate_modes_have_a_large_rhat(monkeypatch):
    """Either pair of terms explains the response, and no single term does."""
    monkeypatch.setattr("jaxsel.search.sample.search._MAX_SWEEPS", 60)
    a, b, y, noise = np.random.default_rng(0).normal(size=(4, 200))
    table = {"a": 30 * a, "b": 30 * a + y, "c": 30 * b, "d": 30 * b + y, "y": y + noise / 10}
    with pytest.warns(jaxsel.JaxselWarning, match="they disagree"):
        assert jaxsel.dredge("y ~ .", table, search="sample", max_terms=2).convergence()["rhat"].max() > 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "Cp"}, "no weights"),
        ({"mc_error": 0}, "mc_error"),
        ({"seed": 1.5}, "seed"),
        ({"time_limit": 0}, "Time ran out"),
        ({"min_terms": 3, "excludes": ["X1", "X2", "X3"]}, "No admissible model"),
    ],
)
def test_invalid_sample_options_raise_a_descriptive_error(cement, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.dredge("y ~ .", cement, search="sample", **options)
