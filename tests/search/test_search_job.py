"""The search job's splitting and fallback, and its use of the planner's decision to compile."""

import numpy as np
import pytest
from helpers import assert_close, total

import jaxsel
from jaxsel.fitting import planner
from jaxsel.runtime.backend import kernel_call_counts
from jaxsel.search.exhaustive import plan
from jaxsel.search.exhaustive.job import Reduction
from jaxsel.search.exhaustive.subset_reducer import SubsetReducer


def assert_same_result(actual, expected, tolerance):
    assert actual.n_models == expected.n_models
    assert actual.table["terms"].tolist() == expected.table["terms"].tolist()
    assert_close(actual.table["weight"], expected.table["weight"], 0, tolerance)
    assert_close(actual.importance(), expected.importance(), 0, tolerance)


@pytest.mark.parametrize(
    ("supported_depths", "expected_depths"),
    [(range(4, 9), [8, 7, 6, 5, 4]), (range(5, 7), [6, 5]), (range(0), [])],
    ids=str,
)
def test_rejected_blocks_are_halved_and_then_fitted_individually(supported_depths, expected_depths, table, monkeypatch):
    formula = f"y ~ {total(8)}"
    expected = jaxsel.dredge(formula, table)
    received_depths = []

    def reject_blocks(self, blocks, thresholds):
        received_depths.append(blocks.depth)
        yield Reduction(remainder=blocks)

    monkeypatch.setattr(SubsetReducer, "get_supported_depths", lambda self: supported_depths)
    monkeypatch.setattr(SubsetReducer, "reduce", reject_blocks)
    assert_same_result(jaxsel.dredge(formula, table), expected, 1e-10)
    assert received_depths == expected_depths


@pytest.mark.parametrize(
    ("formula", "kernel_name"),
    [(f"y ~ {total(6)}", "reduce_subtree"), (f"y ~ {total(8)} + (1 | h)", "reduce_grid_subtree")],
    ids=["tree", "grid"],
)
def test_the_smallest_block_runs_a_kernel_exactly_when_the_planner_compiles(formula, kernel_name, table, monkeypatch):
    counts_before = kernel_call_counts.copy()
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, table)
    assert kernel_name not in kernel_call_counts - counts_before

    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    actual = jaxsel.dredge(formula, table)
    assert kernel_name in kernel_call_counts - counts_before
    assert_same_result(actual, expected, 1e-7)


def test_the_planner_is_asked_once_per_search(table, monkeypatch):
    estimates = []

    def record_estimate(numpy_seconds):
        estimates.append(numpy_seconds)
        return False

    monkeypatch.setattr(plan, "should_compile", record_estimate)
    jaxsel.dredge(f"y ~ {total(10)}", table, max_terms=8)
    assert len(estimates) == 1
