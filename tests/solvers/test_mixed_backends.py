"""Mixed models have the same fits on the grid, in compiled kernels and on NumPy."""

import numpy as np
import pytest
from grouped_data import add_grouping_factors
from helpers import assert_close, by_model, total

import jaxsel
from jaxsel.fitting import planner
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.backend import kernel_call_counts
from jaxsel.solvers.stragglers import StragglerDispatcher


@pytest.fixture
def grouped_table(table):
    return add_grouping_factors(table)


@pytest.mark.parametrize("use_jax", [False, True])
@pytest.mark.parametrize("random_terms", ["(1 | site)", "(1 | plot) + (1 | region)"])
def test_grid_agrees_with_single_fits(random_terms, use_jax, grouped_table, monkeypatch):
    counts_before = kernel_call_counts.copy()
    with monkeypatch.context() as patch:
        patch.setattr(planner, "COMPILE_ABOVE", -1 if use_jax else np.inf)
        patch.setattr(Problem, "fit", None)  # no model may fall back on a single fit
        on_grid = jaxsel.dredge(f"y ~ {total(7)} + x13 + f + {random_terms}", grouped_table, weights="w")
    assert bool(kernel_call_counts - counts_before) == use_jax
    refitted = on_grid.subset(weight=1)
    assert_close(by_model(on_grid), by_model(refitted), 0, 1e-6)
    assert by_model(on_grid, "status").equals(by_model(refitted, "status"))
    actual = on_grid.average().coefficients("conditional")
    expected = refitted.average().coefficients("conditional")
    assert_close((actual - expected).div(expected.se, axis=0), 0 * expected, 0, 1e-3)


@pytest.mark.parametrize(
    ("formula", "family", "kernel_name"),
    [
        (f"y ~ {total(6)} + (u | site) + (1 | year)", "gaussian", "compute_profile"),
        (f"count ~ {total(5)} + x13 + (1 | site/plot) + (1 | year)", "negative_binomial", "integrate_by_laplace"),
        # Every batch of these two searches is small enough to count as stragglers.
        ("y ~ x0 + (u | site)", "gaussian", "compute_profile"),
        ("count ~ x0 + (1 | site)", "poisson", "integrate_by_laplace"),
    ],
)
def test_compiled_search_runs_its_kernel_and_agrees_with_numpy(
    formula, family, kernel_name, grouped_table, monkeypatch
):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, grouped_table, family=family)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    counts_before = kernel_call_counts.copy()
    actual = jaxsel.dredge(formula, grouped_table, family=family)
    assert kernel_name in kernel_call_counts - counts_before
    assert_close(by_model(actual), by_model(expected), 0, 1e-7)
    assert_close(expected.average().coefficients()["se"], actual.average().coefficients()["se"], 1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"compiled": False}, [False, False, False]),
        ({"compiled": True}, [True, False, True]),
        ({"compiled": True, "has_used_kernel": True}, [False, False, True]),
    ],
)
def test_stragglers_use_numpy_only_after_their_batch_has_used_the_kernel(options, expected):
    dispatcher = StragglerDispatcher(**options)
    assert [dispatcher.should_use_kernel(model_count, min_model_count=8) for model_count in (1, 7, 8)] == expected
