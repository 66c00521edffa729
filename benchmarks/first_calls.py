"""The latency of a small analysis in a new process: six terms on 200 rows, from `dredge` to averaged predictions."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.cells import Scenario, simulate_field_data
from benchmarks.matrix import run_python, time_command, time_in_new_process
from benchmarks.measurement import Benchmark, Row, Settings, Timer, Timing, create_timer, format_duration

_FEATURE = "predict"
_IMPORT_CODE = "import time; start = time.perf_counter(); import jax, pandas; print(time.perf_counter() - start)"
_IMPORT_REPEAT_COUNT = 5
_COMMAND_REPEAT_COUNT = 3
_MAX_COMMAND_IMPORTS = 2


class Target(NamedTuple):
    max_first_call_imports: float  # in multiples of the time to import JAX and pandas
    max_warm_seconds: float


_TARGETS = {
    "linear": Target(max_first_call_imports=1, max_warm_seconds=0.05),
    "GLM": Target(max_first_call_imports=1.5, max_warm_seconds=0.05),
    "LMM": Target(max_first_call_imports=2, max_warm_seconds=0.2),
    "GLMM": Target(max_first_call_imports=3, max_warm_seconds=0.2),
}


def _create_input_directory(scenario: Scenario, seed: int, stack: ExitStack) -> Path:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    scenario.write_input_files(directory, seed)
    return directory


def _measure_first_calls(seed: int) -> Iterator[Row]:
    import_seconds = statistics.median(float(run_python("-c", _IMPORT_CODE)) for _ in range(_IMPORT_REPEAT_COUNT))
    yield Row(job="first-call", measured=f"importing JAX and pandas takes {format_duration(import_seconds)}")

    def create_row(job: str, description: str, seconds: float, max_imports: float) -> Row:
        return Row(
            job=job,
            measured=f"{description} {seconds / import_seconds:.2f} imports ({format_duration(seconds)})",
            target=str(max_imports),
            is_target_met=seconds <= max_imports * import_seconds,
        )

    for class_name, target in _TARGETS.items():
        scenario = Scenario(class_name=class_name, size_name="small")
        with ExitStack() as stack:
            directory = _create_input_directory(scenario, seed, stack)
            first_seconds, warm_seconds = time_in_new_process(scenario, _FEATURE, directory, seed)
            command_seconds = time_command(scenario, _FEATURE, directory, _COMMAND_REPEAT_COUNT)
        yield create_row(class_name, "first call", first_seconds, target.max_first_call_imports)
        yield Row(
            job="",
            measured=f"the next data set {format_duration(warm_seconds)}",
            target=format_duration(target.max_warm_seconds),
            is_target_met=warm_seconds < target.max_warm_seconds,
        )
        yield create_row("", "the whole command", command_seconds, _MAX_COMMAND_IMPORTS)


def _prepare_new_process(scenario: Scenario, settings: Settings, stack: ExitStack) -> Timer:
    directory = _create_input_directory(scenario, settings.seed, stack)
    return lambda: Timing(seconds=time_in_new_process(scenario, _FEATURE, directory, settings.seed)[0], result={})


def _prepare_next_data_set(scenario: Scenario, settings: Settings, stack: ExitStack) -> Timer:
    predict = scenario.get_calls(_create_input_directory(scenario, settings.seed, stack))[_FEATURE]
    seeds = itertools.count(settings.seed)

    def time_on_new_data() -> Timing:
        table = simulate_field_data(scenario.size_name, next(seeds))
        return create_timer(partial(predict, table), lambda predictions: {"predictions": predictions})()

    return time_on_new_data


def _prepare_command(scenario: Scenario, settings: Settings, stack: ExitStack) -> Timer:
    directory = _create_input_directory(scenario, settings.seed, stack)
    return lambda: Timing(seconds=time_command(scenario, _FEATURE, directory), result={})


_PREPARE_BY_SUFFIX = {"": _prepare_new_process, "-next": _prepare_next_data_set, "-command": _prepare_command}
_CASES = {
    f"first-call-{class_name}{suffix}": partial(prepare, Scenario(class_name=class_name, size_name="small"))
    for class_name in _TARGETS
    for suffix, prepare in _PREPARE_BY_SUFFIX.items()
}
BENCHMARKS = [Benchmark(name="first-call", run=_measure_first_calls, cases=_CASES)]
