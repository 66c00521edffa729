"""The process that runs benchmark cases for `side_by_side`: `python -m benchmarks.worker CHECKOUT`.

Requests on stdin and responses on stdout are JSON objects, one per line. The process exits when stdin is closed.
"""

import gc
import json
import os
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import jaxsel
from benchmarks.measurement import CaseUnavailableError, Settings, Timer
from benchmarks.registry import BENCHMARKS


class CaseRunner:
    """Holds the case that is prepared. Its public methods are the actions of the requests."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._timer: Timer | None = None

    def prepare(self, benchmark: str, case: str, settings: dict[str, Any]) -> dict[str, Any]:
        self._timer = BENCHMARKS[benchmark].cases[case](Settings(**settings), self._stack)
        return {}

    def time(self) -> dict[str, Any]:
        seconds, answer = self._timer()
        return {"seconds": seconds, "answer": {name: np.ravel(values).tolist() for name, values in answer.items()}}

    def clean_up(self) -> dict[str, Any]:
        self._timer = None
        self._stack.close()
        gc.collect()
        return {}


def handle_request(runner: CaseRunner, action: str, **arguments: Any) -> dict[str, Any]:
    """Return the response of `runner` to `action`, or a description of the exception that it raised."""
    try:
        return getattr(runner, action)(**arguments)
    except CaseUnavailableError as error:
        return {"unavailable": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"error": type(error).__name__}


def main() -> None:
    expected_directory = Path(sys.argv[1], "jaxsel").resolve()
    actual_directory = Path(jaxsel.__file__).resolve().parent
    if actual_directory != expected_directory:
        sys.exit(f"jaxsel was imported from {actual_directory}, not from {expected_directory}.")

    runner = CaseRunner()
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as responses:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a case's output must not be read as a response
        for line in sys.stdin:
            print(json.dumps(handle_request(runner, **json.loads(line))), file=responses, flush=True)
    runner.clean_up()


if __name__ == "__main__":
    main()
