"""Columns keep their meaning in pandas, polars and Arrow tables."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxsel
from jaxsel.sklearn import DredgeClassifier, DredgeRegressor

X, NOISE = np.random.default_rng(0).normal(size=(2, 60))
Y = X + NOISE
DOSES = ["low", "mid", "high"] * 20
ANSWERS = np.where(Y > 0, "Yes", "no").tolist()
CONVERTERS = {
    "arrow": lambda table: table,
    "polars": pl.from_arrow,
    "arrow-backed pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "dict of arrow columns": lambda table: dict(zip(table.column_names, table.columns)),
}


@pytest.fixture(params=CONVERTERS)
def create_table(request):
    return lambda **columns: CONVERTERS[request.param](pa.table({"y": Y, "x": X, **columns}))


def get_names(formula, table):
    return jaxsel.fit(formula, table).coefficients.index.tolist()[1:]


def fit_slope(formula, table, **options):
    return jaxsel.fit(formula, table, **options).coefficients["estimate"].iloc[1]


def test_identifiers_are_recognised(create_table):
    assert get_names("y ~ .", create_table(id=np.arange(60), name=[f"bird_{i}x" for i in range(60)])) == ["x"]


def test_ordered_dictionaries_and_enums_keep_their_order():
    column = pa.DictionaryArray.from_arrays(np.arange(60) % 3, DOSES[:3], ordered=True)
    table = pa.table({"y": Y, "g": pa.chunked_array([column[:2], column[2:]])})
    enum_table = pl.DataFrame({"y": Y, "g": pl.Series(DOSES, dtype=pl.Enum(DOSES[:3]))})
    for data in table, table.to_pandas(types_mapper=pd.ArrowDtype), enum_table, enum_table.to_arrow():
        assert get_names("y ~ g", data) == ["gmid", "ghigh"]


def test_an_unordered_dictionary_is_a_factor_with_sorted_levels(create_table):
    table = create_table(g=pa.array(DOSES).dictionary_encode(), h=pa.array(["1.5", "0.5"] * 30).dictionary_encode())
    assert get_names("y ~ g + h", table) == ["glow", "gmid", "h1.5"]


@pytest.mark.parametrize(("first", "dtype"), [(2**60, pa.int64()), (2**63, pa.uint64()), (10**25, pa.decimal128(38))])
def test_large_integer_codes_stay_distinct(first, dtype, create_table):
    codes = pa.array([None, *(first + index % 3 for index in range(59))], dtype)
    assert get_names("y ~ factor(g)", create_table(g=codes)) == [f"factor(g){first + 1}", f"factor(g){first + 2}"]


def test_integer_codes_with_missing_values_sort_by_size_in_a_dict():
    table = {"y": Y, "g": [None, 9, 10, 2**60, 2**60 + 1] * 12}
    assert get_names("y ~ factor(g)", table) == [f"factor(g){code}" for code in (10, 2**60, 2**60 + 1)]


def test_nested_and_binary_columns_matter_only_when_used(create_table):
    table = create_table(
        struct=[{"a": 1, "b": 2}] * 60,
        items=[[1, 2], [3]] * 30,
        pairs=pa.array([[1, 2]] * 60, pa.list_(pa.int64(), 2)),
        blob=[b"\xff\x00"] * 60,
        empty=pa.nulls(60),
    )
    assert get_names("y ~ x", table) == ["x"]
    for name in "struct", "items", "pairs":
        with pytest.raises(jaxsel.JaxselError, match=f"'{name}' holds lists or structs"):
            jaxsel.fit(f"y ~ {name}", table)


def test_decimals_dates_and_missing_values_match_pandas(create_table):
    columns = {
        "price": [None, *(Decimal(f"{value:.2f}") for value in X[1:])],
        "day": pd.date_range("2020-01-01", periods=60).date,
        "flag": [True, None, False] * 20,
        "size": pa.array([np.nan, None, *X[2:]], from_pandas=False),
    }
    expected = pd.DataFrame(
        {"y": Y, "price": [np.nan, *X[1:].round(2)], "day": np.arange(60), "flag": [1, np.nan, 0] * 20}
    ).assign(size=[np.nan, np.nan, *X[2:]])
    for name in columns:
        formula = f"y ~ {name}"
        assert fit_slope(formula, create_table(**columns)) == pytest.approx(fit_slope(formula, expected))


def test_estimators_take_text_columns_from_any_library():
    columns = {"x": X, "g": DOSES}
    expected = DredgeRegressor().fit(pd.DataFrame(columns), Y).predict(pd.DataFrame(columns))
    for features in pl.DataFrame(columns), pa.table(columns), CONVERTERS["arrow-backed pandas"](pa.table(columns)):
        np.testing.assert_allclose(DredgeRegressor().fit(features, Y).predict(features), expected)
    classifier = DredgeClassifier().fit(pl.DataFrame(columns), pl.Series(ANSWERS))
    assert (classifier.predict(pl.DataFrame(columns)) == ANSWERS).mean() > 0.6
    assert f"probability of {str(classifier.classes_[1])!r}" in repr(classifier.selection_)


@pytest.mark.parametrize("response", ["answer", "factor(answer)", "coded", "ifelse(y > 0, 'Yes', 'no')"])
def test_the_success_level_ignores_letter_case(response, create_table):
    table = create_table(answer=ANSWERS, coded=pa.array(ANSWERS).dictionary_encode())
    model = jaxsel.fit(f"{response} ~ x", table, family="binomial")
    assert model.coefficients["estimate"]["x"] > 0
    assert "probability of 'Yes'" in repr(model)


@pytest.mark.parametrize("response", ["ordered", "factor(answer, levels = c('Yes', 'no'))", "relevel(answer, 'Yes')"])
def test_a_given_order_decides_the_success_level(response):
    table = {"x": X, "answer": ANSWERS, "ordered": pd.Categorical(ANSWERS, ["Yes", "no"])}
    assert fit_slope(f"{response} ~ x", table, family="binomial") < 0


@pytest.mark.parametrize("name", ["seed_number", "egg_no", "fish_num", "heat_index", "NO", "obs", "case"])
def test_dot_keeps_a_measurement_that_is_named_like_a_serial_number(name):
    values = np.random.default_rng(0).choice(900, 60, replace=False)
    for measurements in values, np.sort(values):
        assert get_names("y ~ .", {"y": Y, "x": X, name: measurements}) == ["x", name]
    for serial_numbers in np.argsort(values) + 1, np.delete(np.arange(62), [3, 40]):
        assert get_names("y ~ .", {"y": Y, "x": X, name: serial_numbers}) == ["x"]
