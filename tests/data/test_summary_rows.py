"""Summary rows below a table are left out, and observations never are."""

import numpy as np
import pandas as pd
import pytest

import jaxsel

X, Y = np.random.default_rng(0).integers(1, 9, (2, 30))
TABLE = pd.DataFrame({"site": [f"s{index}" for index in range(30)], "x": X, "y": Y})
STATISTICS = {
    **dict.fromkeys(["Total", "Grand total:", ""], np.sum),
    **dict.fromkeys(["Mean", "Average (all sites)"], np.mean),
    **dict.fromkeys(["SD", "Std. Dev."], lambda values: np.std(values, ddof=1)),
    **dict.fromkeys(["n", "Count"], len),
    "Min": np.min,
    "Maximum": np.max,
    "Median": np.median,
    "SE": lambda values: np.std(values, ddof=1) / np.sqrt(len(values)),
}


def append_summaries(labels, decimals=2):
    rows = [[label, *(round(STATISTICS[label](values), decimals) for values in (X, Y))] for label in labels]
    return pd.concat([TABLE, pd.DataFrame(rows, columns=TABLE.columns)])


@pytest.mark.parametrize("labels", [*([label] for label in STATISTICS), list(STATISTICS)], ids=str)
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_summary_rows_are_left_out(labels, suffix, tmp_path):
    path = tmp_path / f"table.{suffix}"
    table = append_summaries(labels)
    (table.to_csv if suffix == "csv" else table.to_excel)(path, index=False)
    pd.testing.assert_frame_equal(jaxsel.read_table(path), TABLE, check_dtype=False)


def test_the_printout_names_the_rows_left_out(tmp_path):
    text = append_summaries(["Mean", "SD"], decimals=1).to_csv(index=False, sep=";", decimal=",")
    path = tmp_path / "table.csv"
    path.write_text(text + "Source: field notes;;\n")
    for result in jaxsel.fit("y ~ x", path), jaxsel.dredge("y ~ x", jaxsel.read_table(path)):
        assert "Rows: 30 used\nNote: Left out 2 summary rows below the table: 'Mean', 'SD'." in repr(result)


@pytest.mark.parametrize(
    ("text", "expected_x"),
    [
        ("x,y\n3,5\n4,6\n5,4\n4,7\n16,22\n", [3, 4, 5, 4]),
        ("x,y\n3,5\n4,6\n5,4\n4,7\nTotal,22\n", [3, 4, 5, 4]),
        ("x,y\n3,5\n4,6\n5,4\n4,7\n,22\n", [3, 4, 5, 4]),
        ("g,x\na,1.1\nb,1.1\nc,1.1\nd,1.1\nTotal,4.6\n", [1.1] * 4),  # each 1.14 before it was rounded
    ],
)
def test_a_total_is_found_without_a_label_column_and_despite_rounding(text, expected_x, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text)
    assert jaxsel.read_table(path)["x"].tolist() == expected_x


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1,2\n2,4\n3,6\n",
        "x,y\n1,3\n1,3\n2,6\n4,12\n8,24\n",
        "x,y\n0,1\n1,0\n0,0\n0,0\n1,1\n",
        "x,y\n0,0\n0,0\n0,0\n0,0\n",
        "y\n3\n4\n5\n12\n",
        "g,x,y\na,3,5\nb,4,6\nc,5,4\nd,12,15\n",
        "g,x,y\na,3,5\nb,4,6\nc,5,4\nTotal,12,9\n",
        "shade,x,y\ntotal,3,5\nnone,4,6\nnone,5,4\ntotal,12,15\n",
        "dose,x,y\nlow,1,5\nmax,7,9\nlow,2,4\nmid,3,6\nmid,4,5\nmax,7,9\n",
        "name,x,y,z,w\nAda,1,0,0,0\nBo,0,1,0,0\nCy,0,0,1,0\nDi,0,0,0,1\nMax,1,1,1,1\n",
        "state,code,x,y\nOhio,OH,1,4\nIowa,IA,3,6\nUtah,UT,5,8\nSouth Dakota,SD,2,2\n",
        "grade,y\npoor,1\nfair,2\ngood,6\naverage,3\n",
    ],
)
def test_observations_that_resemble_summaries_are_kept(text, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text)
    assert len(jaxsel.read_table(path)) == text.count("\n") - 1


def test_the_printout_reports_a_total_that_does_not_add_up(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(TABLE.to_csv(index=False) + "Total,100,100\n")
    assert "Rows: 31 used\nNote: The row labelled 'Total' counts as an observation" in repr(jaxsel.fit("y ~ x", path))
