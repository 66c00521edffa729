"""Branch and bound returns the same best models as the exhaustive search."""

import pickle

import numpy as np
import pytest
from awkward import RESPONSES, correlated, problem
from helpers import assert_close, total

import jaxsel
from jaxsel.fitting import planner
from jaxsel.runtime.backend import kernel_call_counts
from jaxsel.search.bound import tree
from jaxsel.search.local import context
from jaxsel.search.local.top_models import TopModels


@pytest.fixture
def bounds_only(monkeypatch):
    """Disable local search, which would find a small problem's best models and so hide a wrong bound."""
    monkeypatch.setattr(TopModels, "run_local_search", lambda *_: None)
    monkeypatch.setattr(tree, "_TASKS_PER_STEP", 1)
    monkeypatch.setattr(tree.Tree, "_get_task_size", lambda *_: 8)


def assert_same_best(formula, table, options, keep, tolerance):
    exhaustive = jaxsel.dredge(formula, table, keep=10**5, **options)
    selection = jaxsel.dredge(formula, table, search="bound", keep=keep, **options)
    assert selection.proven
    assert_close(selection.table["delta"], exhaustive.table["delta"].dropna()[:keep], 0, tolerance)
    assert selection.table["terms"].is_unique
    assert set(selection.table["terms"]) <= set(exhaustive.table["terms"])
    assert_close(selection.table[exhaustive.criterion][0], exhaustive.table[exhaustive.criterion][0], 0, tolerance)
    assert_close(
        selection.best_by_size()[exhaustive.criterion],
        exhaustive.best_by_size()[exhaustive.criterion].dropna(),
        0,
        tolerance,
    )


@pytest.mark.parametrize("seed", range(40))
def test_best_linear_models_match_the_exhaustive_search(seed, request):
    if seed % 4:
        request.getfixturevalue("bounds_only")
    formula, table, options = problem(seed)
    assert_same_best(formula, table, options, keep=[1, 7, 50][seed % 3], tolerance=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", list(RESPONSES)[1:])
def test_best_models_of_other_classes_match_the_exhaustive_search(kind, seed, bounds_only, monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    formula, table, options = problem(seed + len(kind), kind, 5, 1)
    assert_same_best(formula, table, options, keep=4, tolerance=1e-4)


def test_bounds_from_compiled_fits_match_the_exhaustive_search(compiled):
    calls_before = kernel_call_counts.copy()
    assert_same_best(f"I(y > 0) ~ {total(9)}", correlated(200, 9), {"family": "binomial"}, keep=20, tolerance=1e-5)
    assert kernel_call_counts - calls_before


@pytest.mark.parametrize("criterion", ["Cp", "adjR2", "BIC", lambda loglik, df, n: -2 * loglik + 3 * df])
def test_any_monotone_criterion_can_be_bounded(criterion, bounds_only):
    assert_same_best("y ~ .", correlated(60, 13), {"criterion": criterion}, keep=10, tolerance=1e-8)


def test_bounds_hold_for_exactly_zero_coefficients(bounds_only):
    x = 2.0 * (np.arange(256)[:, None] >> np.arange(8) & 1) - 1
    table = {f"x{j}": x[:, j] for j in range(8)} | {"y": x[:, 0] + x[:, 1] + x[:, 2] / 4 + x.prod(1)}
    assert_same_best("y ~ .", table, {}, keep=10, tolerance=1e-6)


def test_sixty_terms_need_few_nodes_for_any_thread_count(monkeypatch):
    table = correlated(1000, 60)
    selection = jaxsel.dredge("y ~ .", table, search="bound", keep=20, criterion="BIC")
    assert selection.proven
    assert selection.n_nodes < 100_000
    assert selection.table["BIC"][0] <= jaxsel.step("y ~ .", table, criterion="BIC").best.criteria["BIC"] + 1e-8
    monkeypatch.setattr(context, "count_cores", lambda: 1)
    single_threaded = jaxsel.dredge("y ~ .", table, search="bound", keep=20, criterion="BIC")
    assert (single_threaded.n_nodes, list(single_threaded.table["terms"])) == (
        selection.n_nodes,
        list(selection.table["terms"]),
    )


def test_ties_under_separation_are_not_all_visited():
    table = correlated(60, 20).assign(y=lambda frame: frame.x3 > 0)
    selection = jaxsel.dredge("y ~ .", table, family="binomial", search="bound", keep=1)
    assert (selection.best.terms, selection.best.status) == (("x3",), "separation")
    assert selection.n_nodes < 1000


@pytest.mark.parametrize("timeout_check_count", [0, 5, 20])
def test_the_gap_of_a_stopped_search_covers_the_best_model(timeout_check_count, bounds_only, monkeypatch):
    table = correlated(100, 16)
    clock = iter(range(10**6))
    exhaustive = jaxsel.dredge("y ~ .", table, keep=1)
    monkeypatch.setattr(context.SearchContext, "is_timed_out", property(lambda _: next(clock) >= timeout_check_count))
    selection = jaxsel.dredge("y ~ .", table, search="bound", keep=5, time_limit=1)
    assert not selection.proven
    assert 0 <= selection.table["AICc"][0] - exhaustive.table["AICc"][0] + 1e-9 <= selection.gap + 2e-9
    assert "stopped before it finished" in repr(selection.subset(top=1))
    best_by_size = selection.best_by_size()
    assert (
        best_by_size["AICc"] - best_by_size["gap"] <= exhaustive.best_by_size()["AICc"][best_by_size.index] + 1e-9
    ).all()


def test_more_columns_than_rows_are_enumerated_or_left_unproven():
    table = correlated(20, 70)
    assert_same_best("y ~ .", table, {"max_terms": 2}, keep=5, tolerance=1e-8)
    with pytest.raises(jaxsel.JaxselError, match="bound nothing"):
        jaxsel.dredge("y ~ .", table, search="bound")
    selection = jaxsel.dredge("y ~ .", table, search="bound", keep=1, time_limit=60)
    assert (selection.proven, selection.gap) == (False, np.inf)


@pytest.mark.parametrize(("search", "expected_text"), [("bound", "nodes bounded"), ("sample", "Monte Carlo error")])
def test_progress_is_written_to_stderr_on_request(search, expected_text, capsys):
    jaxsel.dredge("y ~ .", correlated(100, 8), search=search, keep=1, progress=True, mc_error=0.02)
    assert expected_text in capsys.readouterr().err


def test_a_bootstrap_searches_all_models_in_each_replicate():
    table = correlated(60, 9)
    selection = jaxsel.dredge("y ~ .", table, search="bound", keep=1).bootstrap(8)
    assert_close(selection.term_frequency, jaxsel.dredge("y ~ .", table).bootstrap(8).term_frequency)


def test_reaching_max_hours_is_a_warning():
    with pytest.warns(jaxsel.JaxselWarning, match="not proven"):
        jaxsel.dredge("y ~ .", correlated(100, 30), search="bound", max_hours=0)


def test_weights_and_averages_cover_only_the_kept_models(table):
    formula = f"y ~ {total(8)} + f"
    exhaustive = jaxsel.dredge(formula, table, extra="R2")
    selection = pickle.loads(pickle.dumps(jaxsel.dredge(formula, table, search="bound", keep=5, extra="R2")))
    expected = exhaustive.subset(top=5)
    assert "cover these models only" in " ".join(repr(selection).split())
    assert_close(selection.table[["weight", "R2"]], expected.table[["weight", "R2"]])
    assert_close(selection.importance(), expected.importance())
    assert_close(selection.average().predict(table[:3]), expected.average().predict(table[:3]))
    for limit in ({"delta": 8}, {"top": 12}, {"top": 1000}):  # these extend beyond `keep`
        assert_close(
            selection.subset(**limit).table[["weight", "R2"]], exhaustive.subset(**limit).table[["weight", "R2"]]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "bounds"}, "Did you mean 'bound'"),
        ({"search": "bound", "criterion": "PRESS"}, "cannot rank by PRESS"),
        ({"search": "bound", "criterion": lambda loglik, df, n: loglik}, "higher likelihood"),
        ({"search": "bound", "time_limit": -1}, "time_limit"),
        ({"search": "bound", "min_terms": 3, "excludes": ["X1", "X2", "X3"]}, "No model"),
        ({"time_limit": 5}, "max_hours"),
        ({"search": "bound", "checkpoint": "unused"}, "for the exhaustive search"),
    ],
)
def test_invalid_bound_options_raise_a_descriptive_error(cement, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.dredge("y ~ .", cement, **options)
