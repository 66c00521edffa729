"""Run an R script that times a peer package and returns its answer."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.measurement import Row

_NOT_INSTALLED_EXIT_STATUS = 3


def run_r_script(table: pd.DataFrame, script: str = "peers.R", **request: Any) -> dict[str, Any] | None:
    """Return the response of `script` to `request` on `table`, or None if R or the package is not installed."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "data.csv")
        request_path = Path(directory, "request.json")
        response_path = Path(directory, "response.json")
        table.to_csv(data_path, index=False)
        request_path.write_text(json.dumps({"data": str(data_path), **request}))
        command = ["Rscript", str(Path(__file__).with_name(script)), request_path, response_path]
        process = subprocess.run(command, check=False)
        if process.returncode == _NOT_INSTALLED_EXIT_STATUS:
            return None
        process.check_returncode()
        return json.loads(response_path.read_text())


def create_missing_peer_row(peer: str, target_speedup: float) -> Row:
    return Row(job="", measured=f"{peer} is not installed", target=f"{target_speedup:,}x")


def create_speedup_row(measured: str, speedup: float, target_speedup: float, is_same_answer: bool | None) -> Row:
    """Return the row that compares `speedup`, the peer's time divided by jaxsel's, with `target_speedup`."""
    return Row(
        job="",
        measured=measured,
        target=f"{target_speedup:,}x",
        is_target_met=speedup >= target_speedup,
        is_same_answer=is_same_answer,
    )
