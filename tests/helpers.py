import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsel.runtime.backend import kernel_call_counts

REFERENCE = Path(__file__).parent / "reference"


def stored(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


def total(count, start=0):
    return " + ".join(f"x{j}" for j in range(start, count))


def by_model(selection, column="loglik"):
    """A column of the table, indexed so that neither row order nor term order matters."""
    keys = ["+".join(sorted(":".join(sorted(term.split(":"))) for term in terms)) for terms in selection.table["terms"]]
    return pd.Series(selection.table[column].to_numpy(), keys).sort_index()


def assert_close(actual, expected, tolerance=1e-9, floor=0.0):
    """`expected` may be a dict of rows, as the R scripts store them."""
    if isinstance(expected, dict):
        actual, expected = actual.loc[list(expected)], list(expected.values())
    elif isinstance(expected, pd.Series | pd.DataFrame):
        assert len(actual) == len(expected)
        actual = actual.loc[expected.index]
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), tolerance, floor)


@contextmanager
def assert_kernel_runs():
    """Fail unless the block executes a compiled kernel."""
    initial_count = kernel_call_counts.total()
    yield
    assert kernel_call_counts.total() > initial_count, "No compiled kernel was executed."
