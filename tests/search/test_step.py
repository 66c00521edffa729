"""Stepwise selection matches R's stepAIC, and respects constraints and tests."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, stored, total

import jaxsel
from jaxsel.datasets import load
from jaxsel.runtime import backend
from jaxsel.solvers.least_squares.solver import LeastSquaresSolver

STEPAIC_CASES = {
    "backward": ("y ~ .", "uscrime", {"criterion": "AIC"}),
    "both": ("type ~ .^2", "pima", {"criterion": "BIC", "family": "binomial"}),
    "forward": ("Days ~ (Eth + Sex + Age + Lrn)^2", "quine", {"criterion": "AIC"}),
}


@pytest.mark.parametrize("direction", STEPAIC_CASES)
def test_the_path_matches_stepaic(direction):
    formula, dataset_name, options = STEPAIC_CASES[direction]
    steps = jaxsel.step(formula, load(dataset_name), direction=direction, **options)
    assert steps.path["change"].tolist() == stored("course")["steps"][direction]
    assert steps.best.terms == steps.path["terms"].iloc[-1]
    assert "ignore" in repr(steps)


@pytest.mark.parametrize("direction", ["backward", "forward", "both"])
@pytest.mark.parametrize("criterion", ["AIC", "adjR2", "F"])
def test_sweep_updates_give_the_same_path_as_refits(direction, criterion, table, monkeypatch):
    def compute_path():
        formula = f"y ~ {total(9)} + f * g + h * x0"
        options = {"weights": "w", "alpha": 0.3 if criterion == "F" else None}
        return jaxsel.step(formula, table, direction=direction, criterion=criterion, **options).path

    updated_path = compute_path()
    monkeypatch.setattr(LeastSquaresSolver, "fit_neighbors", lambda *_: None)
    pd.testing.assert_frame_equal(updated_path, compute_path())


def test_f_steps_stop_where_drop1_and_add1_agree(table):
    steps = jaxsel.step(f"y ~ {total(10)} + f", table, criterion="F", direction="both", alpha=0.1)
    assert steps.best.drop1()["p_value"].max() < 0.1 < steps.best.add1()["p_value"].min()
    assert_close(steps.path["p_value"][1], jaxsel.fit(f"y ~ {total(10)} + f", table).drop1()["p_value"].max())


@pytest.mark.parametrize("direction", ["backward", "forward", "both"])
def test_steps_end_on_an_admissible_model(direction, table):
    options = {"fixed": "x7", "excludes": [("x0", "x1")], "requires": {"x0": "x8"}, "min_terms": 4, "max_terms": 5}
    best = jaxsel.step(f"y ~ {total(9)} + f * g", table, direction=direction, **options).best
    assert best.terms in set(jaxsel.dredge(f"y ~ {total(9)} + f * g", table, **options).table["terms"])


def test_a_redundant_term_is_dropped(cement):
    assert len(jaxsel.step("y ~ X1 + X2 + twin", cement.assign(twin=2 * cement.X2), criterion="AIC").best.terms) == 2


def test_forward_selection_works_with_more_terms_than_rows():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 200))).add_prefix("x")
    wide["x0"] = 3 * wide.x5 - 2 * wide.x77 + 0.3 * wide.x0
    assert jaxsel.step("x0 ~ .", wide, direction="forward", max_terms=2).best.terms == ("x5", "x77")
    assert jaxsel.step("x0 ~ .", wide, direction="forward", criterion="AIC").path["df"].max() <= 30
    with pytest.raises(jaxsel.JaxselError, match="forward"):
        jaxsel.step("x0 ~ .", wide)


def test_a_run_compiles_one_kernel_for_all_its_model_sizes(table, compiled, monkeypatch):
    monkeypatch.setattr(backend, "_executables", {})
    steps = jaxsel.step(f"I(y > 0) ~ {total(14)}", table, family="binomial")
    assert len(steps.path) > 6
    assert len(backend._executables) == 1
