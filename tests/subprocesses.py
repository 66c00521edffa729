"""Run test code in a fresh interpreter, where imports and process-wide settings can be observed."""

import subprocess
import sys
from pathlib import Path

_TESTS_DIRECTORY = Path(__file__).parent


def build_python_command(code):
    """Return the command line that runs `code`, with the tests' support modules importable."""
    return [sys.executable, "-c", f"import sys; sys.path.append({str(_TESTS_DIRECTORY)!r})\n{code}"]


def run_python(code, **options):
    """Run `code` with the `options` of `subprocess.run`, assert that it succeeds, and return its stdout."""
    process = subprocess.run(build_python_command(code), capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout
