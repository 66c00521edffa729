"""The records that define a benchmark, and functions that time calls and format the results."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

_TIME_UNITS = [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)]

Answer = Mapping[str, Any]  # named numbers, strings or arrays of them, to compare between checkouts


class Row(NamedTuple):
    """A row of the table of results. A flag is None if there was nothing to compare with."""

    job: str
    measured: str
    target: str = ""
    is_target_met: bool | None = None
    is_same_answer: bool | None = None


class Timing(NamedTuple):
    seconds: float
    result: Any


class Settings(NamedTuple):
    """The options of a comparison of two checkouts."""

    seed: int
    is_capped: bool

    def choose_size(self, full: Any, capped: Any) -> Any:
        return capped if self.is_capped else full


Timer = Callable[[], Timing]  # makes one call, and returns its time and its `Answer`

# Prepares the data for one of a job's jaxsel calls, and registers any cleanup on the stack. It also runs with other
# versions of jaxsel, so it and the top level of its module may use only the public API.
Case = Callable[[Settings, ExitStack], Timer]


class Benchmark(NamedTuple):
    """A job. `run(seed)` measures it against its targets, and `cases` are its calls to time in two checkouts."""

    name: str
    run: Callable[[int], Iterator[Row]]
    cases: Mapping[str, Case]


class CaseUnavailableError(Exception):
    """A case cannot run on this machine."""


def time_call(function: Callable[[], Any], repeat_count: int = 3) -> Timing:
    """Return the median time of `repeat_count` calls of `function`, and the last result."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return Timing(seconds=statistics.median(durations), result=result)


def create_timer(function: Callable[[], Any], extract_answer: Callable[[Any], Answer]) -> Timer:
    """Return a timer of `function`. The time excludes `extract_answer`, which is applied to the result."""

    def time_once() -> Timing:
        seconds, result = time_call(function, 1)
        return Timing(seconds=seconds, result=extract_answer(result))

    return time_once


def format_duration(seconds: float) -> str:
    """Format `seconds` to three significant digits, in the largest unit that does not exceed it."""
    unit, unit_seconds = next((entry for entry in _TIME_UNITS if seconds >= entry[1]), _TIME_UNITS[-1])
    rounded = float(f"{seconds / unit_seconds:.3g}")
    return f"{rounded:,g} {unit}"


def format_warm_and_first(warm_seconds: float, first_seconds: float) -> str:
    return f"{format_duration(warm_seconds)} (first call {format_duration(first_seconds)})"


def format_table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table_header(titles: Sequence[str]) -> str:
    return f"{format_table_row(titles)}\n|{'|'.join('---' for _ in titles)}|"
