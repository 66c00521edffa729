"""Time the benchmarks' jaxsel calls in this checkout and in another, and compare their answers.

Each checkout has one worker process, which runs this checkout's `benchmarks` with that checkout's `jaxsel`. The two
take turns call by call, so that a drift in the machine's speed affects both. As in a comparison with R, a first call
compiles only the kernels that no earlier job did.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measurement import (
    Answer,
    Benchmark,
    CaseUnavailableError,
    Settings,
    format_duration,
    format_table_header,
    format_table_row,
)

DEFAULT_REPEAT_COUNT = 3
_MIN_WARM_SECONDS = 0.5  # in total for each checkout; a short case gets more repeats, to reduce the noise
_MAX_WARM_SECONDS = 60.0  # in total for each checkout; a long case gets fewer repeats
_ANSWER_TOLERANCE = 1e-5  # relative, or absolute for values below 1
_MAX_TIME_RATIO = 1.1  # the summary lists the cases above this
_BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
_COLUMN_TITLES = ["Job", "This", "Other", "Ratio", "First call, this", "First call, other", "Ratio", "Same answer"]


class CaseFailedError(Exception):
    """A case raised an exception in a worker process."""


class Worker:
    """A client of the `benchmarks.worker` process for one `checkout`."""

    def __init__(self, checkout: Path, process: subprocess.Popen) -> None:
        self._checkout = checkout
        self._process = process

    def send_request(self, action: str, **arguments: Any) -> dict[str, Any]:
        """Run `action` with `arguments` in the worker process, and return its response."""
        print(json.dumps({"action": action, **arguments}), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"The worker for {self._checkout} exited with status {self._process.wait()}.")
        response = json.loads(line)
        if "unavailable" in response:
            raise CaseUnavailableError(response["unavailable"])
        if "error" in response:
            raise CaseFailedError(f"{response['error']} in {self._checkout}")
        return response


@contextmanager
def start_worker(checkout: Path) -> Iterator[Worker]:
    """Yield a worker that imports `jaxsel` from `checkout`, as do any processes that it starts."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "jaxsel").symlink_to(checkout / "jaxsel", target_is_directory=True)
        Path(directory, "benchmarks").symlink_to(_BENCHMARKS_DIRECTORY, target_is_directory=True)
        # The two workers share any GPU, so neither may reserve most of its memory.
        environment = os.environ | {"PYTHONPATH": directory, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [sys.executable, "-m", "benchmarks.worker", str(checkout)]
        with subprocess.Popen(
            command, cwd=directory, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            yield Worker(checkout, process)


@dataclass
class CaseResult:
    """The times of one case in one checkout, and its first answer."""

    first_seconds: float
    answer: Answer
    warm_seconds: list[float] = field(default_factory=list)


def measure_case(
    workers: list[Worker], benchmark_name: str, case_name: str, settings: Settings, repeat_count: int
) -> list[CaseResult]:
    """Time the first call and at least `repeat_count` warm calls of a case, alternating between `workers`."""
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.send_request, "clean_up")
            worker.send_request("prepare", benchmark=benchmark_name, case=case_name, settings=settings._asdict())
        responses = [worker.send_request("time") for worker in workers]
        results = [CaseResult(first_seconds=response["seconds"], answer=response["answer"]) for response in responses]
        while needs_another_repeat(results, repeat_count):
            for worker, result in zip(workers, results):
                result.warm_seconds.append(worker.send_request("time")["seconds"])
    return results


def needs_another_repeat(results: list[CaseResult], repeat_count: int) -> bool:
    total_seconds = max(sum(result.warm_seconds) for result in results)
    if len(results[0].warm_seconds) < repeat_count:
        return total_seconds < _MAX_WARM_SECONDS
    return total_seconds < _MIN_WARM_SECONDS


def describe_difference(actual: Answer, expected: Answer) -> str | None:
    """Describe the first entry of `actual` that differs from that of `expected`, or return None if all agree."""
    for name in expected:
        actual_values = np.asarray(actual[name])
        expected_values = np.asarray(expected[name])
        if actual_values.shape != expected_values.shape:
            return f"{name} has {actual_values.size} values, not {expected_values.size}"
        if actual_values.dtype.kind != "f" or expected_values.dtype.kind != "f":
            if actual_values.tolist() != expected_values.tolist():
                return f"{name} differs"
            continue
        is_equal = (actual_values == expected_values) | (np.isnan(actual_values) & np.isnan(expected_values))
        with np.errstate(invalid="ignore"):  # a NaN or infinity on one side gives an error that fails the test below
            errors = np.abs(actual_values - expected_values) / np.maximum(np.abs(expected_values), 1)
        max_error = np.where(is_equal, 0, errors).max(initial=0)
        if not max_error <= _ANSWER_TOLERANCE:
            return f"{name} differs by {max_error:.1e}"
    return None


def format_times(this_seconds: float, other_seconds: float) -> list[str]:
    return [format_duration(this_seconds), format_duration(other_seconds), f"{this_seconds / other_seconds:.2f}"]


def print_message_row(case_name: str, message: str) -> None:
    empty_cells = ["" for _ in _COLUMN_TITLES[2:]]
    print(format_table_row([case_name, *empty_cells, message]), flush=True)


def print_summary(ratios: dict[str, float]) -> None:
    """Print the geometric mean of the warm time `ratios`, and the cases that are slower in this checkout."""
    slower_cases = [f"{name} ({ratio:.2f})" for name, ratio in ratios.items() if ratio > _MAX_TIME_RATIO]
    mean_ratio = statistics.geometric_mean(ratios.values()) if ratios else math.nan
    print(f"\nGeometric mean of the warm ratios: {mean_ratio:.3f}")
    print(f"Warm ratios above {_MAX_TIME_RATIO}: {', '.join(slower_cases) or 'none'}")


def compare_checkouts(benchmarks: list[Benchmark], other_checkout: Path, settings: Settings, repeat_count: int) -> bool:
    """Print the best warm time and the first time of each case of `benchmarks`, here and in `other_checkout`.

    A ratio is this checkout's time divided by the other's. Return whether no case failed and all answers agree.
    """
    print(format_table_header(_COLUMN_TITLES), flush=True)
    cases = [(benchmark.name, case_name) for benchmark in benchmarks for case_name in benchmark.cases]
    ratios = {}
    is_success = True
    with ExitStack() as stack:
        checkouts = [_BENCHMARKS_DIRECTORY.parent, other_checkout.resolve()]
        workers = [stack.enter_context(start_worker(checkout)) for checkout in checkouts]
        for benchmark_name, case_name in cases:
            try:
                this, other = measure_case(workers, benchmark_name, case_name, settings, repeat_count)
            except CaseUnavailableError as error:
                print_message_row(case_name, f"skipped: {error}")
                continue
            except CaseFailedError as error:
                print_message_row(case_name, f"FAILED: {error}")
                is_success = False
                continue

            difference = describe_difference(this.answer, other.answer)
            if difference is None:
                verdict = "yes" if this.answer else ""
            else:
                verdict = f"NO: {difference}"
                is_success = False
            ratios[case_name] = min(this.warm_seconds) / min(other.warm_seconds)
            warm_cells = format_times(min(this.warm_seconds), min(other.warm_seconds))
            first_cells = format_times(this.first_seconds, other.first_seconds)
            print(format_table_row([case_name, *warm_cells, *first_cells, verdict]), flush=True)
    print_summary(ratios)
    return is_success
