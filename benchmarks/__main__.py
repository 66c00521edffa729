"""Print a Markdown table of the benchmarks. The exit status is 1 if an answer differs from the peer's."""

import argparse
import sys
from pathlib import Path

from benchmarks.measurement import Benchmark, Settings, format_table_header, format_table_row
from benchmarks.registry import BENCHMARKS
from benchmarks.side_by_side import DEFAULT_REPEAT_COUNT, compare_checkouts

_FLAG_LABELS = {True: "yes", False: "NO", None: ""}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="run the jobs whose names have one of these prefixes")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulated data")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="compare with this checkout instead of R")
    parser.add_argument("--quick", action="store_true", help="with --against: cap the size of each job")
    parser.add_argument(
        "--repeats", type=int, help=f"with --against: the number of warm calls (default: {DEFAULT_REPEAT_COUNT})"
    )
    arguments = parser.parse_intermixed_args()
    if arguments.against is None and (arguments.quick or arguments.repeats is not None):
        parser.error("--quick and --repeats require --against")
    if arguments.against is not None and not (arguments.against / "jaxsel" / "__init__.py").is_file():
        parser.error(f"--against {arguments.against} does not contain the jaxsel package")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {arguments.repeats}")
    for prefix in arguments.prefixes:
        if not any(name.startswith(prefix) for name in BENCHMARKS):
            parser.error(f"no job's name starts with {prefix!r}")
    return arguments


def compare_with_peers(benchmarks: list[Benchmark], seed: int) -> bool:
    """Print the rows of `benchmarks`, and return whether every answer agrees with its peer's."""
    print(format_table_header(["Job", "Measured", "Target", "Met", "Same answer"]))
    has_mismatch = False
    for benchmark in benchmarks:
        for row in benchmark.run(seed):
            flags = [_FLAG_LABELS[row.is_target_met], _FLAG_LABELS[row.is_same_answer]]
            print(format_table_row([row.job, row.measured, row.target, *flags]), flush=True)
            if row.is_same_answer is not None and not row.is_same_answer:
                has_mismatch = True
    return not has_mismatch


def main() -> int:
    arguments = parse_arguments()
    benchmarks = [benchmark for name, benchmark in BENCHMARKS.items() if name.startswith(tuple(arguments.prefixes))]
    if arguments.against is None:
        is_success = compare_with_peers(benchmarks, arguments.seed)
    else:
        settings = Settings(seed=arguments.seed, is_capped=arguments.quick)
        repeat_count = arguments.repeats or DEFAULT_REPEAT_COUNT
        is_success = compare_checkouts(benchmarks, arguments.against, settings, repeat_count)
    return 0 if is_success else 1


if __name__ == "__main__":
    sys.exit(main())
