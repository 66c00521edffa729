"""Time `read_table` on a million rows, beside `pandas.read_csv`."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsel
from benchmarks.measurement import Answer, Benchmark, Row, Settings, Timer, create_timer, format_duration, time_call

_ROW_COUNT = 1_000_000
_COLUMN_COUNT = 20
_REPEAT_COUNT = 5
_MAX_TIME_RATIO = 2  # to pandas


def _write_csv(directory: str, row_count: int, seed: int, has_text: bool) -> Path:
    """Write a numeric table to `directory`. With `has_text` it also has missing values and two text columns."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, _COLUMN_COUNT))).add_prefix("x")
    if has_text:
        table = table.round(3).mask(rng.random(table.shape) < 0.01)
        sites = rng.choice(["north", "south", "Århus"], row_count)
        identifiers = [f"S{index}" for index in range(row_count)]
        table = table.assign(x0=identifiers, x1=sites, x2=rng.integers(0, 100, row_count))
    path = Path(directory, "table.csv")
    table.to_csv(path, index=False)
    return path


def _measure_reading(seed: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for description, has_text in {"numbers": False, "numbers, gaps and text": True}.items():
            path = _write_csv(directory, _ROW_COUNT, seed, has_text)
            pandas_seconds, expected = time_call(partial(pd.read_csv, path), _REPEAT_COUNT)
            seconds, actual = time_call(partial(jaxsel.read_table, path), _REPEAT_COUNT)
            comparison = f"{seconds / pandas_seconds:.2f} times pandas' {format_duration(pandas_seconds)}"
            yield Row(
                job="read-million-rows",
                measured=f"{description}: {format_duration(seconds)}, {comparison}",
                target=f"{_MAX_TIME_RATIO} times",
                is_target_met=seconds <= _MAX_TIME_RATIO * pandas_seconds,
                is_same_answer=actual.equals(expected),
            )


def _extract_table_answer(table: pd.DataFrame) -> Answer:
    return {"dtypes": table.dtypes.astype(str), "content hash": str(pd.util.hash_pandas_object(table).sum())}


def _prepare_reading(settings: Settings, stack: ExitStack, *, has_text: bool) -> Timer:
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    path = _write_csv(directory, settings.choose_size(_ROW_COUNT, capped=100_000), settings.seed, has_text)
    return create_timer(partial(jaxsel.read_table, path), _extract_table_answer)


_CASES = {
    "read-million-rows-numbers": partial(_prepare_reading, has_text=False),
    "read-million-rows-text": partial(_prepare_reading, has_text=True),
}
BENCHMARKS = [Benchmark(name="read-million-rows", run=_measure_reading, cases=_CASES)]
