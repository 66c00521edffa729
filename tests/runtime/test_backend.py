"""Kernel dispatch, and its isolation from the user's JAX settings."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close
from subprocesses import run_python

import jaxsel
from jaxsel.fitting import planner
from jaxsel.runtime import backend
from jaxsel.runtime.backend import kernel_call_counts, map_kernel, run_kernel


def double_values(values):
    return (2 * values,)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_map_kernel_returns_one_result_per_model_and_counts_only_compiled_calls(is_compiled):
    values = np.arange(14.0).reshape(7, 2)
    counts_before = kernel_call_counts.copy()
    (doubled,) = map_kernel(double_values, (values,), (), 1, 2, compiled=is_compiled)
    np.testing.assert_array_equal(doubled, 2 * values)
    assert kernel_call_counts - counts_before == ({"double_values": 4} if is_compiled else {})


def test_kernel_calls_are_counted_on_every_thread():
    counts_before = kernel_call_counts.copy()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_kernel(double_values, (np.ones((1, 2)),), compiled=True), range(20)))
    assert kernel_call_counts - counts_before == {"double_values": 20}


def test_a_compiled_search_changes_no_jax_setting():
    code = """
import os, jax
settings_before = dict(jax.config.values), dict(os.environ)
import jaxsel, jaxsel.fitting.planner
from jaxsel.runtime.backend import kernel_call_counts
jaxsel.fitting.planner.COMPILE_ABOVE = -1
jaxsel.dredge("y ~ M + So + Ed + Po1 + LF + NW", jaxsel.datasets.load("uscrime"))
assert kernel_call_counts
print(settings_before == (dict(jax.config.values), dict(os.environ)), jax.numpy.ones(1).dtype)
"""
    assert run_python(code) == "True float32\n"


@pytest.fixture
def strict_jax_settings():
    import jax

    settings = {
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
        "jax_debug_nans": True,
        "jax_debug_infs": True,
        "jax_disable_jit": True,
        "jax_enable_x64": True,
        "jax_transfer_guard_host_to_device": "disallow_explicit",
        "jax_transfer_guard_device_to_host": "disallow_explicit",
    }
    previous_settings = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in previous_settings.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("I(y > 0)", "binomial")])
def test_a_compiled_search_works_under_strict_jax_settings(response, family, table, strict_jax_settings, monkeypatch):
    formula = f"{response} ~ x0 + x1 + x2 + x3 + x4 + f"
    expected = jaxsel.dredge(formula, table, family=family).table.loglik
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    monkeypatch.setattr(backend, "_executables", {})  # so that tracing also happens under these settings
    counts_before = kernel_call_counts.copy()
    assert_close(jaxsel.dredge(formula, table, family=family).table.loglik, expected)
    assert backend._executables
    assert kernel_call_counts - counts_before
