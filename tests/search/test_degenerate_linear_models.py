"""Linear models with too few rows, aliased columns, perfect fits, missing values or no selectable terms."""

import pytest
from helpers import assert_close, by_model, total

import jaxsel


def test_a_model_with_too_few_rows_for_aicc_is_listed_without_weight(cement):
    table = jaxsel.dredge("y ~ .", cement.head(6)).table
    oversized = table[table["df"] >= 5]
    assert len(table) == 16
    assert set(oversized["status"]) == {"too few rows"}
    assert oversized["AICc"].isna().all()
    assert oversized["weight"].sum() == 0
    assert table["weight"].sum() == pytest.approx(1)


def test_only_aliased_coefficients_are_nan(cement):
    model = jaxsel.fit("y ~ X1 + X2 + doubled", cement.assign(doubled=2 * cement.X2))
    full_rank_model = jaxsel.fit("y ~ X1 + X2", cement)
    assert (model.status, model.df) == ("aliased", 4)
    assert model.coefficients["estimate"].isna().tolist() == [False, False, True, True]
    assert_close(model.coefficients.iloc[:2], full_rank_model.coefficients.iloc[:2])
    assert_close(model.predict(), full_rank_model.predict())
    assert model.predict({"X1": [5], "X2": [50], "doubled": [0]})["estimate"].isna().all()


def test_a_constant_column_is_aliased_with_the_intercept(cement):
    model = jaxsel.fit("y ~ X1 + constant", cement.assign(constant=0.1))
    assert (model.status, model.df) == ("aliased", 3)
    assert_close(model.predict(), jaxsel.fit("y ~ X1", cement).predict())


def test_the_smallest_perfect_fit_ranks_first(table):
    selection = jaxsel.dredge(f"y ~ {total(8)}", table.assign(y=3 * table.x1 - table.x4))
    assert (selection.best.terms, selection.best.status) == (("x1", "x4"), "perfect fit")


def test_all_models_use_the_rows_that_are_complete_in_the_formulas_variables(air):
    selection = jaxsel.dredge("Wind ~ Solar.R + Temp", air)
    assert (selection.n_obs, selection.n_dropped) == (146, 7)
    assert {model.n_obs for model in selection} == {146}
    assert "7 dropped" in repr(selection)


def test_every_model_keeps_the_offset(air):
    assert_close(
        by_model(jaxsel.dredge("Ozone ~ Wind + Day + offset(Temp)", air)),
        by_model(jaxsel.dredge("I(Ozone - Temp) ~ Wind + Day", air)),
    )


def test_the_empty_formula_has_one_model(cement):
    selection = jaxsel.dredge("y ~ 1", cement)
    assert selection.table["terms"].tolist() == [()]
    assert selection.average().coefficients()["estimate"].item() == pytest.approx(cement.y.mean())
    assert "1 model," in repr(selection)
