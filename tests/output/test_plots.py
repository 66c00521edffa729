"""Plots show the numbers of their results."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from matplotlib import pyplot
from output_helpers import SPECIAL_NAMES

import jaxsel


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def get_line_data(ax, label):
    return next(line for line in ax.lines if line.get_label().strip() == label).get_xydata()


def test_the_map_shades_each_models_terms_by_its_weight(selection):
    ax = selection.plot(top=5)
    terms = get_texts(ax.get_xticklabels())
    expected = [[row.weight * (term in row.terms) for term in terms] for row in selection.table[:5].itertuples()]
    assert_close(ax.collections[0].get_array().filled(0), expected)


def test_the_size_plot_has_the_best_of_every_size_and_cps_line(selection):
    best = selection.best_by_size()
    assert_close(get_line_data(selection.plot("size"), "Best of its size"), np.c_[best.index, best["AICc"]])
    assert_close(get_line_data(selection.plot("size", criterion="Cp"), "Best"), [[3, 2.678]], 1e-3)


def test_importance_and_coefficients_are_drawn_on_the_axes_given(selection):
    _, (left, right) = pyplot.subplots(1, 2)
    assert selection.plot("importance", ax=left) is left
    bars = pd.Series([bar.get_width() for bar in left.patches], get_texts(left.get_yticklabels()))
    assert_close(bars, selection.importance())
    assert selection.average().plot("conditional", level=0.9, ax=right) is right
    expected = selection.average().coefficients("conditional", level=0.9)[1:]
    assert_close(np.array(right.collections[0].get_segments())[:, :, 0], expected[["lower", "upper"]].to_numpy())


def test_an_effect_is_the_prediction_in_original_units_with_the_rest_held(air):
    average = jaxsel.dredge("Ozone ~ log(Wind) + Temp + Solar.R + factor(Month)", air, family="poisson").average()
    complete_rows = air.dropna()
    ax = average.plot_effect("Wind", "Month", at={"Temp": 70})
    wind, mean = get_line_data(ax, "7").T
    expected = average.predict({"Wind": wind, "Temp": 70, "Solar.R": complete_rows["Solar.R"].mean(), "Month": 7})
    assert (wind[0], wind[-1]) == (complete_rows["Wind"].min(), complete_rows["Wind"].max())
    assert_close(mean, expected["estimate"].to_numpy())
    band = ax.collections[2].get_paths()[0].vertices[:, 1]
    assert_close([band.min(), band.max()], [expected["lower"].min(), expected["upper"].max()])
    with pytest.raises(jaxsel.JaxselError, match="Did you mean 'Wind'"):
        average.plot_effect("wind")


def test_diagnostics_show_the_models_residuals_and_influence(selection):
    model = selection.best
    residuals, _, _, influence = model.plot().flat
    assert_close(residuals.lines[1].get_xydata(), np.c_[model.predict()["estimate"], model.residuals("studentized")])
    assert_close(influence.lines[1].get_xdata(), model.influence()["leverage"].to_numpy())
    assert get_texts(model.plot("cooks_distance").texts)[0] == str(model.influence()["cooks_distance"].idxmax())


def test_shrinkage_plots_show_the_standardized_slopes_and_the_cv_error(cement):
    shrunk = jaxsel.shrink("y ~ .", cement, penalty="lasso")
    ax = shrunk.plot()
    first_name = get_texts(ax.get_legend().get_texts())[0].strip()
    assert_close(ax.lines[1].get_ydata(), shrunk.path[first_name].to_numpy() * cement[first_name].std(ddof=0))
    assert_close(shrunk.plot("cv").lines[0].get_xydata(), shrunk.path[["strength", "cv_error"]].to_numpy())


def test_dollar_signs_in_names_are_not_read_as_mathematics(special_data):
    selection = jaxsel.dredge("y ~ .", special_data.replace(SPECIAL_NAMES[-1], "_a"))
    average = selection.average()
    for ax in (
        selection.plot(),
        selection.plot("importance"),
        average.plot(),
        average.plot_effect(SPECIAL_NAMES[1], "f"),
    ):
        with pyplot.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg := io.StringIO(), format="svg")
        assert SPECIAL_NAMES[1] in "".join(ElementTree.fromstring(svg.getvalue()).itertext())


def test_the_cv_curve_has_its_standard_errors(air):
    selection = jaxsel.dredge("Ozone ~ Solar.R + Wind + Temp", air, criterion=jaxsel.CV(5))
    best = selection.table.iloc[0]
    limit = get_line_data(selection.plot("size"), "Best + 1 standard error")[:, 1]
    assert_close(limit, [best["CV"] + best["cv_se"]] * 2)


def test_top_limits_the_size_plot(selection):
    ax = selection.plot("size", top=3)
    assert_close(get_line_data(ax, "Models")[:, 1], selection.table["AICc"][:3].to_numpy())
    assert set(get_line_data(ax, "Best of its size")[:, 1]) <= set(selection.table["AICc"][:3])


@pytest.mark.parametrize("column", ["loglik", "weight"])
def test_the_size_plot_marks_the_largest_likelihood_or_weight_as_best(selection, column):
    assert get_line_data(selection.plot("size", criterion=column), "Best")[0, 1] == selection.table[column].max()


@pytest.mark.parametrize("kind", ["models", "importance"])
def test_a_criterion_is_refused_by_plots_that_do_not_use_it(selection, kind):
    with pytest.raises(jaxsel.JaxselError, match="`criterion` applies only"):
        selection.plot(kind, criterion="Cp")
