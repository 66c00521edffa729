"""The command as a separate process: its output, exit status, signal handling and imports."""

import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from subprocesses import build_python_command, run_python

import jaxsel

CEMENT_PATH = str(jaxsel.datasets.path("cement"))
SIGINT_EXIT_STATUS = 130


def run_command(*arguments):
    command = [sys.executable, "-m", "jaxsel", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_dredge_prints_and_writes_the_same_table_as_the_library(tmp_path, cement):
    output_path = tmp_path / "table.csv"
    options = ["--criterion", "BIC", "--fixed", "X1", "--excludes", "X2 ~ X4", "--requires", "X3 ~ X4"]
    process = run_command("dredge", CEMENT_PATH, "y ~ .", *options, "--output", output_path)
    expected = jaxsel.dredge("y ~ .", cement, criterion="BIC", fixed="X1", excludes=["X2", "X4"], requires={"X3": "X4"})
    assert "4 models, ranked by BIC" in process.stdout
    assert_close(pd.read_csv(output_path)["BIC"], expected.table["BIC"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv", "y ~ ."], "Cannot read missing.csv"),
        ([CEMENT_PATH, "y ~ x1"], "Did you mean 'X1'"),
        ([CEMENT_PATH, "y ~ .", "--output", "no/such/directory.csv"], "Cannot write"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_exit_status_1(arguments, message):
    process = run_command("dredge", *arguments)
    assert process.returncode == 1
    assert process.stdout == ""
    assert len(process.stderr.splitlines()) == 1
    assert message in process.stderr


def test_output_does_not_overwrite_the_input_file(tmp_path, cement):
    data_path = tmp_path / "data.csv"
    cement.to_csv(data_path, index=False)
    assert "overwrite" in run_command("dredge", data_path, "y ~ .", "--output", data_path).stderr
    pd.testing.assert_frame_equal(jaxsel.read_table(data_path), cement)


def test_sigint_stops_a_long_search_that_shows_its_progress(tmp_path, monkeypatch):
    data_path = tmp_path / "wide.csv"
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 37))).add_prefix("x")
    data.to_csv(data_path, index=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    # The child of a background test runner inherits an ignored SIGINT.
    code = "import signal, jaxsel.cli; signal.signal(signal.SIGINT, signal.default_int_handler); jaxsel.cli.main()"
    command = [*build_python_command(code), "dredge", data_path, "x0 ~ .", "--progress", "--max-hours", "100"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        stderr = b""
        while stderr.count(b" of 68,") < 40:  # redraws of the progress bar, whose total is 2^36
            new_output = process.stderr.read1()
            assert new_output
            stderr += new_output
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == SIGINT_EXIT_STATUS


def test_help_imports_neither_jax_nor_pandas():
    code = """
import sys, jaxsel.cli
jaxsel.cli.app(["--help"], standalone_mode=False)
print({"jax", "pandas"} & set(sys.modules))
"""
    assert run_python(code).endswith("set()\n")


def test_a_small_dredge_imports_no_slow_module(tmp_path):
    code = f"""
import sys, jaxsel.cli
jaxsel.cli.app(["dredge", {CEMENT_PATH!r}, "y ~ .", "-o", {str(tmp_path / "table.csv")!r}], standalone_mode=False)
slow_modules = "jax matplotlib jinja2 scipy.stats scipy.optimize xlsxwriter python_calamine narwhals distributed rich"
print(set(slow_modules.split()) & set(sys.modules))
"""
    assert run_python(code).endswith("set()\n")
