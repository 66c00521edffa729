"""Effect plots draw predictions at values that the columns can take, and label them exactly."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from matplotlib.figure import Figure

import jaxsel


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    row_count = 200
    table = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "mass": np.exp(rng.normal(0, 2.5, row_count)),
            "burnt": rng.binomial(1, 0.3, row_count),
            "dose": rng.choice([0, 0.25, 10], row_count),
            "year": rng.integers(2018, 2022, row_count),
            "born": rng.integers(1960, 2021, row_count),
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, row_count), "D"),
            "site": rng.choice(list("abc"), row_count),
        }
    )
    table["y"] = table.x * (1 + table.burnt) + np.log(table.mass) + rng.normal(size=row_count)
    table["alive"] = rng.binomial(1, table.mass / (1 + table.mass))
    return table


@pytest.fixture
def ax():
    return Figure().add_subplot()


def get_legend_labels(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def get_tick_labels(ax):
    ax.figure.draw_without_rendering()
    left, right = ax.get_xlim()
    return [tick.get_text() for tick in ax.get_xticklabels() if left <= tick.get_position()[0] <= right]


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("burnt", ["0", "1"]),
        ("dose", ["0", "0.25", "10"]),
        ("year", ["2018", "2019", "2020", "2021"]),
    ],
)
def test_a_few_valued_by_column_has_a_curve_at_each_observed_value(data, ax, by, expected):
    model = jaxsel.fit(f"y ~ x * sqrt({by})", data)
    assert get_legend_labels(model.plot_effect("x", by, ax=ax)) == expected
    for curve, value in zip(ax.lines, expected):
        x, drawn = curve.get_data()
        assert_close(drawn, model.predict({"x": x, by: float(value)}).estimate.to_numpy())


def test_a_many_valued_by_column_has_distinct_plain_labels(data):
    model = jaxsel.fit("y ~ x + born + latitude + date", data.assign(latitude=52.1 + np.linspace(0, 0.004, 200)))
    labels = {
        by: get_legend_labels(model.plot_effect("x", by, ax=Figure().add_subplot()))
        for by in ("born", "latitude", "date")
    }
    assert labels["latitude"] == ["52.101", "52.102", "52.103"]
    assert [1960 < int(label) < 2020 for label in labels["born"]] == [True] * 3
    assert pd.to_datetime(labels["date"], format="%Y-%m-%d")[1] == data.date.mean().round("D")


def test_a_binary_predictor_is_drawn_only_at_its_two_values(data, ax):
    model = jaxsel.fit("y ~ burnt", data)
    assert get_tick_labels(model.plot_effect("burnt", ax=ax)) == ["0", "1"]
    assert_close(ax.lines[0].get_ydata(), data.groupby("burnt").y.mean().to_numpy())
    assert ax.lines[0].get_linestyle() == "None"


def test_few_valued_columns_are_held_at_an_observed_value(data, ax):
    model = jaxsel.fit("y ~ x * burnt + dose", data)
    x, drawn = model.plot_effect("x", ax=ax).lines[0].get_data()
    assert_close(drawn, model.predict({"x": x, "burnt": 0, "dose": 0.25}).estimate.to_numpy())


def test_an_unpickled_result_keeps_the_values_of_a_binary_column(data, ax):
    model = pickle.loads(pickle.dumps(jaxsel.fit("y ~ x * burnt", data)))
    assert get_legend_labels(model.plot_effect("x", "burnt", ax=ax)) == ["0", "1"]


def test_an_axis_of_years_has_whole_years(data, ax):
    jaxsel.fit("y ~ year", data).plot_effect("year", ax=ax)
    assert get_tick_labels(ax) == ["2018", "2019", "2020", "2021"]


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_a_date_predictor_has_a_date_axis(data, ax, is_unpickled):
    model = jaxsel.fit("y ~ date", data)
    model = pickle.loads(pickle.dumps(model)) if is_unpickled else model
    dates, drawn = model.plot_effect("date", ax=ax).lines[0].get_data()
    assert (dates[0], dates[-1]) == (data.date.min(), data.date.max())
    assert_close(drawn, model.predict({"date": dates}).estimate.to_numpy())
    assert "2021" in get_tick_labels(ax)


def test_dates_are_labelled_and_parsed_in_the_columns_timezone(data, ax):
    local_dates = pd.Timestamp("2020-01-01", tz="Europe/Paris") + pd.to_timedelta(data.burnt, "D")
    model = jaxsel.fit("y ~ x + date", data.assign(date=local_dates))
    assert get_legend_labels(model.plot_effect("x", "date", ax=ax)) == ["2020-01-01", "2020-01-02"]
    x, drawn = model.plot_effect("x", at={"date": "2020-01-01"}, ax=ax).lines[-1].get_data()
    assert_close(drawn, np.interp(x, *ax.lines[0].get_data()))


def test_a_factor_of_many_numbers_is_drawn_at_its_levels(data, ax):
    jaxsel.fit("y ~ factor(born)", data).plot_effect("born", ax=ax)
    assert_close(ax.lines[0].get_ydata(), data.groupby("born").y.mean().to_numpy())


@pytest.mark.parametrize(
    ("by", "setting", "expected"),
    [
        ("mass", 1234.5, ["1234.5"]),
        ("mass", [0.001, 20000], ["0.001", "20000"]),
        ("year", range(2030, 2032), ["2030", "2031"]),
        ("site", "b", ["b"]),
        ("site", ["c", "a"], ["c", "a"]),
        ("date", ["2020-03-01", pd.Timestamp("2021-03-01")], ["2020-03-01", "2021-03-01"]),
    ],
)
def test_at_chooses_the_curves_of_the_by_column(data, ax, by, setting, expected):
    model = jaxsel.fit(f"y ~ x * {by}", data)
    assert get_legend_labels(model.plot_effect("x", by, at={by: setting}, ax=ax)) == expected
    x, drawn = ax.lines[-1].get_data()
    last_value = pd.Series(expected).astype(data[by].dtype).iloc[-1]
    assert_close(drawn, model.predict(pd.DataFrame({"x": x, by: last_value})).estimate.to_numpy())


@pytest.mark.parametrize(("name", "values"), [("x", [-5, 0, 7]), ("x", [2]), ("site", ["c", "a"]), ("burnt", [1])])
def test_at_chooses_the_values_of_the_predictor(data, ax, name, values):
    model = jaxsel.fit(f"y ~ {name}", data)
    drawn = model.plot_effect(name, at={name: values}, ax=ax).lines[0].get_ydata()
    assert_close(drawn, model.predict({name: values}).estimate.to_numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {"mas": 1}}, "Did you mean 'mass'"),
        ({"at": {"mass": [1, 2]}}, "2 values for 'mass'"),
        ({"at": {"mass": None}}, "'mass' one value"),
        ({"at": {"mass": []}}, "'mass' one value"),
        ({"at": {"mass": "heavy"}}, "'mass' finite numbers"),
        ({"at": {"mass": -1}}, r"log\(mass\)"),
        ({"at": {"date": "June"}}, "'date' dates"),
        ({"at": {"site": "z"}}, "level 'z'"),
        ({"at": 0}, "`at` must be a dict"),
        ({"by": "mass", "at": {"mass": range(1, 12)}}, "at most 10"),
        ({"by": "x"}, "another predictor"),
        ({"level": 95}, "level"),
        ({"ax": []}, "`ax` must be"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_an_error(data, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit("y ~ x + log(mass) + site + date", data).plot_effect("x", **options)


@pytest.mark.parametrize(
    ("term", "name"),
    [
        ("log(mass)", "mass"),
        ("sqrt(mass)", "mass"),
        ("I(1 / mass)", "mass"),
        ("poly(log(mass), 3)", "mass"),
        ("pmin(mass, 1)", "mass"),
        ("I(mass > 1)", "mass"),
        ("floor(log10(mass))", "mass"),
        ("I(born > 1990)", "born"),
        ("I(1 / x)", "x"),
    ],
)
def test_the_curve_of_a_transformed_predictor_passes_through_the_fitted_values(data, ax, term, name):
    model = jaxsel.fit(f"alive ~ {term}", data, family="binomial")
    expected = model.predict().estimate.to_numpy()
    drawn = np.interp(data[name], *model.plot_effect(name, ax=ax).lines[0].get_data())
    assert_close(drawn, expected, 0, 0.002 * np.ptp(expected))


def test_a_transform_that_is_undefined_between_observed_values_is_drawn(data, ax):
    outer_rows = data[data.x.abs() > 1]
    model = jaxsel.fit("y ~ sqrt(x^2 - 1)", outer_rows)
    expected = model.predict().estimate.to_numpy()
    drawn = np.interp(outer_rows.x, *model.plot_effect("x", ax=ax).lines[0].get_data())
    assert_close(drawn, expected, 0, 0.002 * np.ptp(expected))
