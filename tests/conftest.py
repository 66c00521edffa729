import numpy as np
import pandas as pd
import pytest
from shape_checks import call_counts, install_shape_checks

import jaxsel
from jaxsel.fitting import planner

install_shape_checks(jaxsel)


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="send every search through JAX, and so to any GPU")


@pytest.fixture(autouse=True)
def all_compiled(request):
    if request.config.getoption("--compiled"):
        request.getfixturevalue("compiled")


@pytest.fixture(autouse=True)
def reset_shape_checks():
    call_counts.clear()


@pytest.fixture
def compiled(monkeypatch):
    """Send even a small search through JAX."""
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def cement():
    return jaxsel.datasets.load("cement")


@pytest.fixture
def air():
    return jaxsel.datasets.load("airquality")


@pytest.fixture
def table():
    """Correlated, unscaled predictors x0 to x13, factors f, g and h, weights w and a response y."""
    rng = np.random.default_rng(7)
    n = 150
    x = (rng.normal(size=(n, 14)) + rng.normal(size=(n, 1))) * 10.0 ** rng.integers(-2, 3, 14) + rng.normal(size=14)
    frame = pd.DataFrame(x).add_prefix("x")
    for name, levels in {"f": "abc", "g": "uv", "h": "pqrs"}.items():
        frame[name] = rng.choice(list(levels), n)
    signal = ((x - x.mean(0)) / x.std(0))[:, :3] @ [0.5, -0.3, 0.2] + 0.4 * (frame["f"] == "b")
    return frame.assign(w=rng.uniform(0.5, 2, n), y=signal + rng.normal(size=n))
