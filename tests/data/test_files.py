"""Every variant of a file gives the same table, or an error that names the cause."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from file_variants import FILE_VARIANTS, assert_expected_table

import jaxsel


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_a_text_file_gives_the_expected_table(variant, tmp_path):
    file = tmp_path / "data.csv"
    file.write_bytes(FILE_VARIANTS[variant])
    assert_expected_table(jaxsel.read_table(file))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("y,x\n", "None of the data's 0 rows"),
        ("y,x\n1,2\n2,3\n4,<0.5\n3,1\n", r"'x' is mostly numbers, but row 3 .* '<0.5'"),
        ("y\tx\n1\t2,500\n2\t3,100\n4\t1,000\n", "decimal"),
        ("y,x\n1,2\n2,3\n,lost\n3,1\n", r"'x' is mostly numbers, but row 3 .* 'lost'"),
        ("y,x,x\n1,2,3\n2,3,4\n4,1,1\n", "more than one column named 'x'"),
        ("y,x\n1,2\n2,3,5\n4,1\n3,3\n", "row 2 has 3 cells"),
        ("y;x\n1;2.500\n2;950\n4;1.000\n", "decimal"),
        ("y,x\n1,ND\n2,ND\n3,0.5\n4,ND\n5,0.7\n6,ND\n7,1.2\n", r"'x' .* row 1 .* 'ND'"),
        ("y,x\n" + "".join(f"{index},{index}.5 kg\n" for index in range(12)), r"'x' .* row 1 .* '0.5 kg'"),
        ("y,x\n1,2,5\n1,3,5\n4,1,5\n", "row 1 has 3 cells"),
        ("y x z\n1 2 3\n2   4\n3 1 5\n4 4 4\n", "row 2 has 2 cells"),
        ('y,x,note\n1,2,wet\n2,3,"\n4,1,"\n3,3,dry\n', 'stray " in row 2'),
        ("y,x\n" + "1,2\n" * 300 + "2,3,5\n", "line 302"),
        ("y,x\n1,2\n".encode("utf-16-le").decode(), "`encoding`"),
        (",".join(f"x{index}" for index in range(20_001)), "20,000 columns"),
        ("y,x\n1,2\n2,Inf\n4,1\n3,3\n", "x is inf in row 2"),
    ],
    ids=lambda value: value[:30],
)
def test_an_ambiguous_or_malformed_file_raises_an_error_with_its_cause(text, message, tmp_path):
    file = tmp_path / "data.csv"
    file.write_text(text)
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit("y ~ x", file)


def test_invalid_cells_in_unused_columns_are_ignored(tmp_path):
    file = tmp_path / "data.csv"
    file.write_text("y,x,z,z\n1,2,,1\n2,3,<5,2\n4,1,3,oops\n3,3,4,4\n")
    assert jaxsel.fit("y ~ x", file).n_obs == 4


def test_a_level_called_total_is_data_unless_its_row_adds_up(tmp_path):
    file = tmp_path / "data.csv"
    file.write_text("y,shade\n1,none\n2,partial\n7,total\n")
    assert len(jaxsel.read_table(file)) == 3


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("y;x\n1;2.500\n2;950\n", {"decimal": ","}, [2500, 950]),
        ("y;x\n1;2.500\n2;950\n", {"decimal": "."}, [2.5, 950]),
        ("y\tx\n1\t2,500\n2\t3,100\n", {"decimal": ","}, [2.5, 3.1]),
        ('a,"b\nc,d\ny,x\n1,2\n', {"skip": 2}, [2]),
        ("y:x\n1:2\n", {"sep": ":"}, [2]),
    ],
)
def test_an_option_resolves_an_ambiguous_file(text, options, expected, tmp_path):
    file = tmp_path / "data.csv"
    file.write_text(text)
    assert jaxsel.read_table(file, **options)["x"].tolist() == expected


def test_nonsyntactic_names_work_in_backticks_and_similar_levels_are_reported(tmp_path):
    file = tmp_path / "data.csv"
    file.write_text("Mass (g),2020,,% sex\n1,2,a,F\n2,3,b,f\n4,1,c,M\n3,3,d,M\n5,2,e,F\n")
    model = jaxsel.fit("`Mass (g)` ~ `2020` + `% sex`", file)
    assert model.terms == ("`2020`", "`% sex`")
    assert "differ only in case or spacing, and are kept apart: 'F', 'f'" in repr(model)


@pytest.mark.parametrize(
    ("name", "values"),
    [("X", range(1, 14)), ("Sample", range(50, 63)), ("plot_id", [1, 2] * 6 + [None]), ("tag", [*"abcdefghijklm"])],
)
def test_dot_excludes_an_identifier(name, values, cement, tmp_path):
    file = tmp_path / "data.csv"
    cement.assign(**{name: values}).to_csv(file, index=False)
    assert jaxsel.fit("y ~ .", file).terms == ("X1", "X2", "X3", "X4")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_types_and_encoding_account_for_the_last_row_of_a_long_file(encoding, tmp_path):
    rows = [f"{index};{index},5;{index % 7:02};name {index};a" for index in range(280_000)]
    text = "\n".join(["y;x;code;name;site", *rows, "1;-;7b;last ;Århus"])
    file = tmp_path / "data.csv"
    file.write_bytes(text.encode(encoding))
    table = jaxsel.read_table(file)
    np.testing.assert_array_equal(table["x"], [*np.arange(280_000) + 0.5, np.nan])
    assert table.iloc[[1, -1], 2:].to_numpy().tolist() == [["01", "name 1", "a"], ["7b", "last", "Århus"]]


@pytest.mark.parametrize("row_count", [6, 60_000])
def test_large_integer_codes_in_a_file_stay_distinct(row_count, tmp_path):
    codes = [2**60 + index % 3 for index in range(row_count)]
    file = tmp_path / "data.csv"
    file.write_text("y,g\n1,NA\n" + "".join(f"1,{code}\n" for code in codes))
    assert jaxsel.read_table(file)["g"].tolist() == [None, *codes]


@pytest.mark.filterwarnings("ignore::pandas.errors.DtypeWarning")
def test_late_text_in_a_long_column_keeps_the_spelling_of_earlier_codes(tmp_path):
    file = tmp_path / "data.csv"
    file.write_text("y,code\n" + "1,01\n" * 300_000 + "1,7b\n")
    assert jaxsel.read_table(file)["code"].unique().tolist() == ["01", "7b"]


@pytest.mark.parametrize("name", ["δ13C", "\u22122", "µg/L", "温度"])
def test_valid_utf8_is_read_as_utf8(name, tmp_path):
    file = tmp_path / "data.csv"
    file.write_bytes(f"y,{name},s\n0,-0.00,a;B\n1,-0.37,a;B\n".encode())
    assert jaxsel.read_table(file, sep=",").columns[1] == name


def test_an_unknown_non_ascii_column_suggests_the_encoding_option(tmp_path):
    file = tmp_path / "data.csv"
    file.write_bytes("y,długość\n1,2\n2,3\n4,1\n3,3\n".encode("cp1250"))
    with pytest.raises(jaxsel.JaxselError, match=r"read as cp1252.*`encoding`"):
        jaxsel.fit("y ~ długość", file)
    with pytest.raises(jaxsel.JaxselError) as error:
        jaxsel.fit("y ~ length", file)
    assert "encoding" not in str(error.value)
    assert jaxsel.fit("y ~ długość", jaxsel.read_table(file, encoding="cp1250")).n_obs == 4


def test_concurrent_reads_preserve_the_warning_filters():
    path = jaxsel.datasets.path("quine")
    jaxsel.read_table(path)
    expected = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(jaxsel.read_table, [path] * 100))
    assert warnings.filters == expected
