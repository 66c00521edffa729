"""The benchmarks' comparison of two checkouts."""

import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]

# A replacement for the package, whose `step` has the attributes that the job reads but a different result.
DIFFERENT_PACKAGE = """
from types import SimpleNamespace

Selection = object

def step(*arguments, **options):
    return SimpleNamespace(best=SimpleNamespace(terms=["x1"]), path={"loglik": [0.0]})
"""


def compare_with_checkout(checkout, *prefixes):
    command = [sys.executable, "-m", "benchmarks", "--against", checkout, "--quick", "--repeats", "1", *prefixes]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)


def get_row(output, job_name):
    return next(line for line in output.splitlines() if line.startswith(f"| {job_name} |"))


def test_a_checkout_agrees_with_itself():
    process = compare_with_checkout(REPOSITORY, "step-linear")
    assert process.returncode == 0, process.stderr
    assert get_row(process.stdout, "step-linear").endswith("| yes |")


def test_a_different_answer_and_an_exception_in_the_other_checkout_are_reported(tmp_path):
    (tmp_path / "jaxsel").mkdir()
    (tmp_path / "jaxsel" / "__init__.py").write_text(DIFFERENT_PACKAGE)
    process = compare_with_checkout(tmp_path, "step-linear", "lasso")
    assert process.returncode == 1
    assert "NO: terms has" in get_row(process.stdout, "step-linear")
    assert "FAILED: AttributeError" in get_row(process.stdout, "lasso")


def test_a_directory_without_the_package_is_rejected(tmp_path):
    process = compare_with_checkout(tmp_path)
    assert process.returncode == 2
    assert "does not contain the jaxsel package" in process.stderr
