"""Support for tests of an exhaustive search that is divided into many chunks."""

import json

import numpy as np
from helpers import assert_close, total

from jaxsel.search.exhaustive import plan
from jaxsel.solvers.least_squares.subsets import LeastSquaresSubsetSolver

FORMULA = f"y ~ {total(13)} + f + x0:x1"


def use_small_chunks(monkeypatch, depth=8):
    """Make linear searches use short chunks, whose blocks have 2^`depth` models."""
    monkeypatch.setattr(plan, "_CHUNK_SECONDS", 1e-4)
    monkeypatch.setattr(LeastSquaresSubsetSolver, "get_depths", lambda *_: (depth,))


def assert_same_selection(actual, expected, tolerance=1e-12):
    """Assert that `actual` has the models of `expected`, and its weights and averages within `tolerance`."""
    assert actual.n_models == expected.n_models
    assert actual.table["terms"].tolist() == expected.table["terms"].tolist()
    assert_close(actual.table["weight"], expected.table["weight"], 0, tolerance)
    assert_close(actual.importance(), expected.importance(), 0, tolerance)
    assert_close(actual.average().coefficients(), expected.average().coefficients(), 1e3 * tolerance, tolerance)


def read_checkpoint_header(path):
    with np.load(path) as archive:
        return json.loads(archive["header"].tobytes())
