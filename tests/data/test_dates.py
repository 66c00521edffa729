"""Dates in files are dates, unless their spelling is ambiguous."""

import datetime

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.cli.preview import describe_data
from jaxsel.design.design import build_design

DATES = pd.date_range("2020-01-01", periods=6, freq="9D").repeat(4)
TABLE = pd.DataFrame({"y": np.random.default_rng(0).normal(size=24) + np.arange(24) // 4, "date": DATES})


def write_dates(directory, cells):
    path = directory / "dates.csv"
    TABLE.head(len(cells)).assign(date=list(cells)).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "spelling",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y", "%d.%m.%y"],
        *["%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%d%b%Y", "%A, %B %d, %Y"],
    ],
)
def test_unambiguous_dates_are_parsed(spelling, tmp_path):
    assert jaxsel.read_table(write_dates(tmp_path, DATES.strftime(spelling)))["date"].tolist() == DATES.tolist()


@pytest.mark.parametrize(
    ("spelling", "time_zone"),
    [
        ("%Y-%m-%d %H:%M:%S", None),
        ("%Y-%m-%dT%H:%M", None),
        ("%d/%m/%Y %H:%M", None),
        ("%m/%d/%Y %I:%M:%S %p", None),
        ("%Y-%m-%dT%H:%M:%SZ", "UTC"),
        ("%Y-%m-%d %H:%M:%S%z", "Europe/Berlin"),
    ],
)
def test_date_times_are_parsed(spelling, time_zone, tmp_path):
    expected = pd.date_range("2020-03-25 00:30", periods=24, freq="12h", tz=time_zone)
    assert jaxsel.read_table(write_dates(tmp_path, expected.strftime(spelling)))["date"].tolist() == expected.tolist()


def test_placeholders_among_dates_are_missing(tmp_path):
    table = jaxsel.read_table(write_dates(tmp_path, ["2020-01-01", "", "-", " 2020-01-05 ", "NA"]))
    assert table["date"].dropna().tolist() == [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-01-05")]


@pytest.mark.parametrize("cells", [["1.2.10", "1.3.11"], ["2020-15-47", "2020-31-47"], ["2020-01", "2020-02"]])
def test_codes_that_resemble_dates_are_levels(cells, tmp_path):
    assert list(jaxsel.fit("y ~ date", write_dates(tmp_path, cells * 3)).coefficients.index)[1] == f"date{cells[1]}"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2020", "03/04/2020", "05/06/2020"], "day and month is ambiguous: '01/02/2020' could be 2020-02-01 or"),
        (["20/01/15", "20/02/03", "20/03/28"], "ambiguous"),
        (["13/01/55", "14/01/55", "15/01/55"], "century"),
        (["13/01/2020", "14/01/2020", "01/15/2020"], "row 3 .* '01/15/2020'"),
        (["2020-02-01", "2020-02-30", "2020-03-01"], "row 2 .* '2020-02-30'"),
        (["2020-02-01", "spring", "2020-03-01"], "row 2 .* 'spring'"),
        (["2020-02-01 10:00Z", "2020-02-02 10:00", "2020-03-01 10:00"], "time zone"),
    ],
)
def test_ambiguous_or_invalid_dates_are_an_error_only_when_used_as_numbers(cells, message, tmp_path):
    path = write_dates(tmp_path, cells * 3)
    for formula in "y ~ date", "y ~ .":
        with pytest.raises(jaxsel.JaxselError, match=message):
            jaxsel.fit(formula, path)
    assert jaxsel.fit("y ~ 1", path).n_obs == 9
    assert len(jaxsel.fit("y ~ factor(date)", path).coefficients) == 3


def test_a_workbook_that_converted_only_some_dates_is_an_error(tmp_path):
    cells = [datetime.datetime(2020, 1, 2), datetime.datetime(2020, 3, 2), "13/02/2020"] * 8
    path = tmp_path / "dates.xlsx"
    TABLE.assign(date=cells).to_excel(path, index=False)
    with pytest.raises(jaxsel.JaxselError, match="day and month may be swapped"):
        jaxsel.fit("y ~ date", path)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_dates_count_days_and_serve_as_levels_and_groups(suffix, tmp_path):
    path = tmp_path / f"dates.{suffix}"
    (TABLE.to_csv if suffix == "csv" else TABLE.to_excel)(path, index=False)
    days = (DATES - pd.Timestamp("1970-01-01")).days
    expected = np.polyfit(days, TABLE["y"], 1)[::-1]
    np.testing.assert_allclose(jaxsel.fit("y ~ date", path).coefficients["estimate"], expected, rtol=1e-8)
    assert jaxsel.fit("y ~ factor(date)", path).coefficients.index[1] == "factor(date)2020-01-10"
    grouped_by_number = jaxsel.fit("y ~ (1 | date)", TABLE.assign(date=days))
    assert jaxsel.fit("y ~ (1 | date)", path).loglik == pytest.approx(grouped_by_number.loglik)


@pytest.mark.parametrize("formula", ["y ~ date", "y ~ factor(date)", "y ~ (1 | date)"])
def test_new_dates_can_be_typed_or_spelled(formula, tmp_path):
    model = jaxsel.fit(formula, write_dates(tmp_path, DATES))
    options = {"groups": True} if "|" in formula else {}
    expected = model.predict(**options)["estimate"].iloc[8]
    for date in DATES[8], datetime.date(2020, 1, 19), "2020-01-19", "19/01/2020":
        assert model.predict({"date": [date]}, **options)["estimate"].iloc[0] == pytest.approx(expected)
    with pytest.raises(jaxsel.JaxselError, match="new data holds dates whose order of day and month is ambiguous"):
        model.predict({"date": ["01/10/2020"]}, **options)


def test_the_preview_shows_a_range_of_dates():
    assert "dates from 2020-01-01 to 2020-02-15" in "\n".join(describe_data([build_design("y ~ date", TABLE)]))


@pytest.mark.parametrize("formula", ["y ~ date", "y ~ factor(date)"])
def test_a_time_zone_changes_no_fitted_value(formula):
    table = TABLE.assign(date=DATES.tz_localize("Europe/Berlin"))
    expected = jaxsel.fit(formula, TABLE).predict()["estimate"]
    np.testing.assert_allclose(jaxsel.fit(formula, table).predict(table)["estimate"], expected)
