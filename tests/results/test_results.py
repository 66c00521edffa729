import pickle

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from helpers import assert_close, stored, total

import jaxsel

R = stored("features")


@pytest.fixture
def selection(cement):
    return jaxsel.dredge("y ~ .", cement)


@pytest.mark.parametrize("kind", ["full", "conditional"])
def test_the_adjusted_standard_error_is_mumins(kind, selection):
    average = selection.average()
    actual = average.coefficients(kind)[["estimate", "se"]].assign(
        adjusted=average.coefficients(kind, adjusted=True).se
    )
    assert_close(actual, R["cement"][kind])


def test_adjusted_conditional_intervals_are_mumins_confint(selection):
    actual = selection.average().coefficients("conditional", adjusted=True)
    assert_close(actual[["lower", "upper"]], R["cement"]["confint"])


@pytest.mark.parametrize("by", ["sd", "partial_sd"])
def test_standardised_averages_are_mumins(by, selection):
    assert_close(selection.average().coefficients(standardize=by)[["estimate", "se"]], R["cement"][by])


def test_a_models_partial_sd_coefficients_are_mumins(selection):
    actual = selection.best.coefficient_table(standardize="partial_sd")
    assert_close(actual[["estimate", "se"]], R["cement"]["best_partial_sd"])


def test_the_tree_adjusts_standard_errors_as_single_fits_do(table):
    selection = jaxsel.dredge(f"y ~ {total(8)}", table.head(20))
    assert_close(*(s.average().coefficients(adjusted=True) for s in (selection, selection.subset(weight=1))))


def test_a_weighted_model_with_an_offset_is_lms(air):
    model = jaxsel.fit("Ozone ~ Wind * Temp + offset(Solar.R / 10)", air, weights="Day")
    expected, new, interval_columns = R["weighted"], air.head(3), ["estimate", "lower", "upper"]
    assert_close(
        model.coefficients[["estimate", "se", "statistic", "p_value", *interval_columns[1:]]], expected["coefficients"]
    )
    assert_close(model.criteria, expected["criteria"])
    assert_close(model.predict(new, level=0.9)[interval_columns], list(expected["confidence"].values()))
    assert_close(model.predict(new, interval="prediction")[interval_columns], list(expected["prediction"].values()))
    assert_close(
        model.predict(interval="prediction")[interval_columns].head(3), list(expected["fitted_prediction"].values())
    )


def test_an_averaged_prediction_interval_adds_the_mean_residual_variance(selection):
    variance = selection.table["weight"] @ np.array([model.criteria["sigma"] ** 2 for model in selection])
    mean, single = (selection.average().predict(interval=kind)["se"] for kind in ("confidence", "prediction"))
    assert_close(single**2, mean**2 + variance)


def test_a_subset_renormalises_and_averages_as_mumin_does(selection):
    subset = selection.subset(delta=4)
    assert subset.n_models == 5
    assert subset.table["weight"].sum() == pytest.approx(1)
    assert_close(subset.average().coefficients()[["estimate", "se"]], R["cement"]["within_4"])


def test_a_weight_set_includes_the_model_that_crosses_the_threshold(selection):
    size = selection.subset(weight=0.95).n_models
    assert selection.table["weight"][: size - 1].sum() < 0.95 <= selection.table["weight"][:size].sum()


def test_a_set_of_one_averages_to_its_model_and_needs_only_its_variables(selection):
    average = selection.subset(delta=0).average()
    assert_close(average.coefficients()[["estimate", "se"]], selection.best.coefficients[["estimate", "se"]])
    assert average.predict({"X1": [1], "X2": [30]})["estimate"].notna().all()


@pytest.mark.parametrize("limit", [{"delta": 12}, {"weight": 0.999}, {"top": 40}])
def test_a_subset_that_extends_past_keep_is_complete(limit, table):
    short, long = (jaxsel.dredge(f"y ~ {total(9)}", table, keep=keep).subset(**limit) for keep in (3, 512))
    assert short.n_models > 3
    pd.testing.assert_frame_equal(short.table, long.table)


def test_only_a_selected_models_p_values_are_marked(selection, cement):
    assert "ignore" in repr(selection.best.summary())
    assert selection.best.coefficients.attrs["ignores_selection"]
    assert "ignore" not in repr(jaxsel.fit("y ~ X1", cement).summary())


def test_results_copy_their_data_and_pickle(cement):
    selection = jaxsel.dredge("y ~ scale(X1) + poly(X2, 2)", cement)
    before = selection.average().predict()
    new = cement.copy()
    cement.iloc[:, :] = 0
    for result in (selection.average(), pickle.loads(pickle.dumps(selection)).average()):
        assert_close(result.predict(new), before)
    assert pickle.loads(pickle.dumps(selection.best)).loglik == selection.best.loglik


@pytest.mark.parametrize("convert", [polars.from_pandas, pyarrow.Table.from_pandas, lambda t: t.to_dict("list")])
def test_every_kind_of_table_gives_the_same_result(convert, air):
    air["Month"] = air["Month"].map("month {}".format).where(air["Day"] > 1)
    tables = [jaxsel.dredge("Ozone ~ Wind + Month", data).table for data in (air, convert(air))]
    pd.testing.assert_frame_equal(*tables)


def test_names_from_the_data_stay_text_in_a_notebook(cement):
    selection = jaxsel.dredge("y ~ `<b>x`", cement.rename(columns={"X1": "<b>x"}))
    for result in (selection, selection.average(), selection.best):
        assert "<b>" not in result._repr_html_()
        assert "&lt;b&gt;x" in result._repr_html_()


def test_a_predictor_named_weight_is_exported_beside_the_models_weight(cement, tmp_path):
    selection = jaxsel.dredge("y ~ weight + X2", cement.rename(columns={"X1": "weight"}))
    selection.export(tmp_path / "table.csv")
    saved = pd.read_csv(tmp_path / "table.csv")
    assert_close(saved["weight"], selection.table["weight"])
    assert_close(saved["weight (coefficient)"], selection.coefficients["weight"])


def test_a_failed_export_leaves_the_old_file(selection, tmp_path, monkeypatch):
    def raise_disk_full(self, path, **_):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (target := tmp_path / "table.csv").write_text("old")
    monkeypatch.setattr(pd.DataFrame, "to_csv", raise_disk_full)
    with pytest.raises(jaxsel.JaxselError, match="No space left"):
        selection.export(target)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("table.csv", "old")]
