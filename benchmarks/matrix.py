"""Time every model class by every feature, small and large, beside R: `python -m benchmarks.matrix [CLASS ...]`."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxsel
from benchmarks.cells import CLASSES, REPLICATE_COUNT, SIZES, Scenario, simulate_field_data
from benchmarks.measurement import format_duration, format_table_header, format_table_row, time_call
from benchmarks.peers import run_r_script

_COLUMN_TITLES = ["Class", "Size", "Feature", "First call", "Warm", "Command", "R, warm", "Times R's speed"]


def run_python(*arguments: str, cache_directory: Path | None = None) -> str:
    """Return the stdout of Python with `arguments`. Compiled kernels are kept in `cache_directory` if it is set."""
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    if cache_directory is not None:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return process.stdout.decode()


def time_in_new_process(scenario: Scenario, feature: str, directory: Path, seed: int) -> tuple[float, float]:
    """Return the seconds of the first call and of a warm call of `feature`, in a new Python process."""
    output = run_python("-m", "benchmarks.cells", *scenario, feature, str(directory), str(seed))
    first_seconds, warm_seconds = map(float, output.split())
    return first_seconds, warm_seconds


def time_command(scenario: Scenario, feature: str, directory: Path, repeat_count: int = 1) -> float:
    """Return the seconds of the command's whole process for `feature`, with a warm disk cache."""
    cache_directory = directory / "cache"
    arguments = [*scenario.get_commands(directory)[feature], "--family", scenario.family]

    def run_command() -> None:
        run_python("-m", "jaxsel", *arguments, cache_directory=cache_directory)

    cache_entries = set(cache_directory.glob("*"))
    seconds = time_call(run_command, repeat_count).seconds
    if set(cache_directory.glob("*")) != cache_entries:  # that run compiled kernels
        seconds = time_call(run_command, repeat_count).seconds
    return seconds


def _count_droppable_terms(terms: Sequence[str]) -> int:
    """Return the number of `terms` that are not part of an interaction in `terms`."""
    return sum(not any(term in other.split(":") for other in terms if other != term) for term in terms)


def _time_in_r(scenario: Scenario, seed: int) -> dict[str, Any]:
    """Return R's `seconds` by feature, and the features whose times are `extrapolated` from part of the work."""
    table = simulate_field_data(scenario.size_name, seed)
    formula = scenario.build_formula()

    def count_models(global_formula: str) -> int:
        return jaxsel.dredge(global_formula.removesuffix(CLASSES[scenario.class_name].random_terms), table).n_models

    path = jaxsel.step(formula, table, criterion="AIC", family=scenario.family).path
    response = run_r_script(
        table,
        script="cells.R",
        formula=formula,
        family=scenario.family,
        candidates=scenario.candidates,
        model_count=count_models(formula),
        bootstrap_formula=scenario.bootstrap_formula,
        bootstrap_model_count=count_models(scenario.bootstrap_formula),
        replicate_count=REPLICATE_COUNT,
        step_fit_count=sum(map(_count_droppable_terms, path["terms"])),
    )
    return response or {"seconds": {}, "extrapolated": []}


def _format_r_cells(r_response: dict[str, Any], feature: str, warm_seconds: float) -> list[str]:
    """Return R's time for `feature` and its ratio to `warm_seconds`, or empty cells if R has no time."""
    r_seconds = r_response["seconds"].get(feature)
    if not r_seconds:
        return ["", ""]
    prefix = "≈" if feature in r_response["extrapolated"] else ""
    speedup = r_seconds / warm_seconds
    decimal_count = 1 if speedup < 10 else 0
    return [prefix + format_duration(r_seconds), f"{prefix}{speedup:,.{decimal_count}f}"]


def measure_scenario(scenario: Scenario, seed: int) -> Iterator[list[str]]:
    """Yield the table's row for each feature of `scenario`."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        scenario.write_input_files(directory, seed)
        r_response = _time_in_r(scenario, seed)
        for feature in scenario.get_calls(directory):
            first_seconds, warm_seconds = time_in_new_process(scenario, feature, directory, seed)
            has_command = feature in scenario.get_commands(directory)
            command_cell = format_duration(time_command(scenario, feature, directory)) if has_command else ""
            jaxsel_cells = [format_duration(first_seconds), format_duration(warm_seconds), command_cell]
            yield [*scenario, feature, *jaxsel_cells, *_format_r_cells(r_response, feature, warm_seconds)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.matrix", description=__doc__)
    parser.add_argument("classes", nargs="*", default=list(CLASSES), help=", ".join(CLASSES))
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=list(SIZES))
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulated data")
    arguments = parser.parse_args()
    print(format_table_header(_COLUMN_TITLES))
    for class_name in arguments.classes:
        for size_name in arguments.sizes:
            for row in measure_scenario(Scenario(class_name=class_name, size_name=size_name), arguments.seed):
                print(format_table_row(row), flush=True)


if __name__ == "__main__":
    main()
