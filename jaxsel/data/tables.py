"""Accept any kind of table as a pandas DataFrame."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.cells import looks_measured, looks_numeric
from jaxsel.data.files import read_table
from jaxsel.errors import JaxselError


def to_data_frame(data: Any) -> pd.DataFrame:
    """Convert `data` (a pandas, polars or Arrow table, a dict of arrays or a path) to a DataFrame with text names."""
    if isinstance(data, str | os.PathLike):
        return read_table(data)
    if isinstance(data, Mapping):
        data = _convert_column_dict(data)
    elif not isinstance(data, pd.DataFrame):
        data = _convert_other_library_table(data)
    data = _convert_arrow_dtypes(data)
    return data if all(isinstance(name, str) for name in data.columns.tolist()) else data.rename(columns=str)


def is_other_library_table(data: Any) -> bool:
    """Return whether `data` is a table of a library other than pandas, such as polars or Arrow."""
    import narwhals

    table = narwhals.from_native(data, pass_through=True)
    return isinstance(table, narwhals.DataFrame | narwhals.LazyFrame) and not isinstance(data, pd.DataFrame)


def _convert_column_dict(columns: Mapping[str, Any]) -> pd.DataFrame:
    index = [0] if all(map(pd.api.types.is_scalar, columns.values())) else None
    converted = {name: _convert_dict_column(column) for name, column in columns.items()}
    try:
        return pd.DataFrame(converted, index=index)
    except ValueError as error:
        raise JaxselError(f"The dict of columns is not a table: {error}.") from error


def _convert_dict_column(column: Any) -> Any:
    if isinstance(column, list | tuple):
        # pandas would make floats of integers with missing values, which merges large codes.
        has_missing_integers = pd.api.types.infer_dtype(column) == "integer" and any(item is None for item in column)
        return np.array(column, dtype=object) if has_missing_integers else column
    if isinstance(column, np.ndarray | pd.Series) or pd.api.types.is_scalar(column):
        return column
    import narwhals

    series = narwhals.from_native(column, series_only=True, pass_through=True)
    return _convert_series(series) if isinstance(series, narwhals.Series) else column


def _convert_other_library_table(data: Any) -> pd.DataFrame:
    import narwhals

    if not is_other_library_table(data):
        raise JaxselError(
            f"The data must be a pandas, polars or Arrow table, a dict of arrays or a path, not {type(data).__name__}."
        )
    table = narwhals.from_native(data)
    if isinstance(table, narwhals.LazyFrame):
        table = table.collect()
    return pd.DataFrame({column.name: _convert_series(column) for column in table.iter_columns()})


def _convert_arrow_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    """Convert the Arrow-backed columns of `table` as those of an Arrow table are converted."""
    indices = [index for index, dtype in enumerate(table.dtypes) if isinstance(dtype, pd.ArrowDtype)]
    if not indices:
        return table
    import narwhals
    import pyarrow

    table = table.copy(deep=False)
    for index in indices:
        chunks = pyarrow.table({"column": table.iloc[:, index].array}).column(0)
        table.isetitem(index, _convert_series(narwhals.from_native(chunks, series_only=True)))
    return table


def _convert_series(series: Any) -> Any:
    """Convert the narwhals Series `series` to a one-dimensional NumPy or pandas array."""
    import narwhals

    dtype = series.dtype
    if dtype.is_nested():
        # No analysis can use nested values, so an empty dict stands in for each and `CompleteRows` rejects it.
        return np.full(len(series), {}, dtype=object)
    if dtype == narwhals.Enum:
        return pd.Categorical(series.to_list(), categories=dtype.categories)
    if dtype == narwhals.Categorical:
        return _convert_dictionary(series)
    if dtype in (narwhals.Int128, narwhals.UInt128):
        return np.array(series.to_list(), dtype=object)
    if dtype.is_integer() and series.null_count():
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    return series.to_numpy()


def _convert_dictionary(series: Any) -> Any:
    """Convert the dictionary-encoded `series`. Its levels keep their order if it is ordered, and otherwise sort."""
    values = np.array(series.to_list(), dtype=object)
    native = series.to_native()
    if series.implementation.is_pyarrow() and native.type.ordered:
        levels = [level for chunk in native.chunks for level in chunk.dictionary.drop_null().to_pylist()]
        return pd.Categorical(values, categories=list(dict.fromkeys(levels)), ordered=True)
    categorical = pd.Categorical(values)
    labels = [str(level) for level in categorical.categories]
    is_text = pd.api.types.infer_dtype(values) == "string" and not any(looks_numeric(labels) | looks_measured(labels))
    return values if is_text else categorical
