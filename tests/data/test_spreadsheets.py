"""Spreadsheet cells keep their stored types."""

import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from file_variants import EXPECTED_TABLE, LINES, assert_expected_table

import jaxsel


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def test_a_spreadsheet_gives_the_expected_table_and_several_sheets_need_a_choice(tmp_path):
    file = tmp_path / "data.xlsx"
    with pd.ExcelWriter(file) as workbook:
        EXPECTED_TABLE.head(2).to_excel(workbook, sheet_name="pilot", index=False)
        EXPECTED_TABLE.to_excel(workbook, sheet_name="main", index=False, startrow=2, startcol=1)
    assert_expected_table(jaxsel.read_table(file, sheet="main"))
    with pytest.raises(jaxsel.JaxselError, match=r"pilot, main.*`sheet`"):
        jaxsel.read_table(file)


def test_merged_date_and_error_cells_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    day = datetime.datetime(2020, 5, 1)
    for row in ["Survey"], ["site", "x", "day", "plots", "z"], ["a", 1.234, day, "1,2", 1], [None, 2.345, day, "3", 2]:
        workbook.active.append(row)
    workbook.active.append(["b", 3.456, day, "4", "#DIV/0!"])
    workbook.active.merge_cells("A1:E1")
    workbook.active.merge_cells("A3:A4")
    lookup = workbook.create_sheet("lookup")
    lookup.sheet_state = "hidden"
    lookup["A1"] = lookup["A2"] = "unused"
    file = tmp_path / "data.xlsx"
    workbook.save(file)
    for table in jaxsel.read_table(file), jaxsel.read_table(file, decimal=","):
        expected = {"site": ["a", "a", "b"], "x": [1.234, 2.345, 3.456], "day": [day] * 3}
        assert table[list(expected)].to_dict("list") == expected
    with pytest.raises(jaxsel.JaxselError, match=r"row 3 .* '#DIV/0!'"):
        jaxsel.fit("x ~ z", file)


def test_an_opendocument_sheet_gives_the_expected_table(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row.split(',')))}</table:table-row>" for row in LINES)
    file = tmp_path / "data.ods"
    with zipfile.ZipFile(file, "w") as workbook:
        workbook.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        workbook.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        workbook.writestr("content.xml", f'<table:table table:name="main">{rows}</table:table>')
    assert_expected_table(jaxsel.read_table(file))


def test_a_sheet_above_the_size_limit_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    file = tmp_path / "data.xlsx"
    workbook.save(file)
    with pytest.raises(jaxsel.JaxselError, match="limit"):
        jaxsel.read_table(file)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.1", "1.10", "01", "1"], {}, ["1.1", "1.10", "01", "1"]),
        (["1", "2", "3", "10"], {}, ["1", "2", "3", "10"]),
        ([1.1, "1.10", "01", 1], {}, ["1.1", "1.10", "01", "1"]),
        (["2020-01-01", "2020-01-02"], {}, ["2020-01-01", "2020-01-02"]),
        ([1, "2", 3.5, "-", "NA"], {}, [1, 2, 3.5, np.nan, np.nan]),
        (["1,5", "2,25", 3], {"decimal": ","}, [1.5, 2.25, 3]),
        ([True, False], {}, [True, False]),
        ([datetime.timedelta(hours=36)] * 2, {}, [pd.Timedelta(hours=36)] * 2),
    ],
)
def test_workbook_cells_keep_their_types(cells, options, expected, tmp_path):
    file = write_workbook(tmp_path / "data.xlsx", [["y", "x"], *([0.5, cell] for cell in cells)])
    pd.testing.assert_series_equal(jaxsel.read_table(file, **options)["x"], pd.Series(expected, name="x"))


def test_an_option_for_another_file_type_is_an_error(tmp_path):
    with pytest.raises(jaxsel.JaxselError, match="`sheet` does not apply"):
        jaxsel.read_table(jaxsel.datasets.path("cement"), sheet=1)
    with pytest.raises(jaxsel.JaxselError, match="`sep` does not apply"):
        jaxsel.read_table(write_workbook(tmp_path / "data.xlsx", [["y"], [1]]), sep=";")
