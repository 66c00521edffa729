"""The plans for an accelerator give the CPU's results, and every kernel lowers for CUDA. No GPU is needed."""

import ast
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, total

import jaxsel
from jaxsel.fitting import planner
from jaxsel.runtime import backend, devices
from jaxsel.search.exhaustive import plan
from jaxsel.solvers.least_squares import subsets, tree
from jaxsel.solvers.newton import costs, solver


@pytest.fixture(autouse=True)
def all_compiled():
    """Override the fixture behind `--compiled`, so that the expected values come from NumPy even on a GPU machine."""


@pytest.fixture
def data(table):
    """Return `table` with two grouping factors and a response for each family."""
    rng = np.random.default_rng(3)
    row_count = len(table)
    site = rng.integers(12, size=row_count)
    y = table["y"] + rng.normal(0, 0.6, 12)[site]
    return table.assign(
        site=site,
        grouped=y,
        hit=(y + rng.normal(size=row_count) > 0).astype(int),
        count=rng.poisson(np.exp(y / 2)),
        year=rng.integers(5, size=row_count),
        rare=(table["x0"] > table["x0"].quantile(0.9)).astype(int),
    )


@pytest.fixture
def simulate_accelerator(monkeypatch):
    """Return a function that enables the accelerator's plans, at sizes that a CPU can run.

    That function returns a set, which collects the name of each kernel that is then lowered for CUDA.
    """
    compile_kernel = backend._compile
    lowered_kernels = set()

    def export_and_compile(kernel, batches, shared, static):
        import jax

        jax.export.export(backend.jit_kernel(kernel, static), platforms=["cuda"])(batches, shared)
        inner_kernel = static.get("inner", kernel)
        lowered_kernels.add(f"{inner_kernel.__module__}.{inner_kernel.__name__}".removeprefix("jaxsel.solvers."))
        return compile_kernel(kernel, batches, shared, static)

    def enable_accelerator():
        small_tiling = subsets._ACCELERATOR_TILING._replace(max_subtree_entries=2**10, batch_entries=2**14)
        monkeypatch.setattr(backend, "_compile", export_and_compile)
        monkeypatch.setattr(backend, "_executables", {})
        monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
        monkeypatch.setattr(devices, "_has_local_accelerator", lambda: True)
        monkeypatch.setattr(subsets, "_ACCELERATOR_TILING", small_tiling)
        monkeypatch.setattr(costs, "_MIN_COMPILED_STRAGGLER_ROWS", 0)
        for module in (plan, solver):
            monkeypatch.setattr(module, "DEVICE_DEPTHS", (3, 6))
        return lowered_kernels

    return enable_accelerator


# The formula, the options and the kernels that must be lowered.
SEARCH_CASES = {
    "linear": (
        f"y ~ {total(11)} + f",
        {},
        ["least_squares.tree.reduce_subtree", "least_squares.top_k.select_lowest_scores"],
    ),
    "listed": (
        f"y ~ {total(10)}",
        {"criterion": lambda loglik, df, n: df - loglik},
        ["least_squares.solver.sweep_models"],
    ),
    "logistic": (
        f"hit ~ {total(6)} + f + x0:g + g",
        {"family": "binomial", "prior": "size"},
        ["device_reduction.reduce_on_device"],
    ),
    "quasi": (f"count ~ {total(5)} + f + h", {"family": "quasipoisson"}, ["device_reduction.reduce_on_device"]),
    "separated": (
        f"rare ~ {total(7)}",
        {"family": "binomial"},
        ["device_reduction.reduce_on_device", "newton.objective.evaluate_in_subspaces"],
    ),
    "auxiliary": (f"count ~ {total(5)}", {"family": "negative_binomial"}, ["newton.quasi_newton.fit_bfgs"]),
    "grid": (f"grouped ~ {total(9)} + (1 | site)", {}, ["linear_mixed.grid.reduce_grid_subtree"]),
    "crossed": (f"grouped ~ {total(6)} + (x0 | site) + (1 | year)", {}, ["linear_mixed.profile.compute_profile"]),
    "glmm": (f"hit ~ {total(5)} + f + (1 | site)", {"family": "binomial"}, ["device_reduction.reduce_on_device"]),
    "singular": (
        f"count ~ {total(5)} + (1 | site) + (1 | year)",
        {"family": "poisson"},
        ["device_reduction.reduce_on_device"],
    ),
    "glmm-auxiliary": (
        f"count ~ {total(5)} + (1 | site)",
        {"family": "negative_binomial"},
        ["laplace.approximation.integrate_by_laplace"],
    ),
    "quadrature": (
        f"count ~ {total(5)} + (1 | site)",
        {"family": "poisson", "quadrature_points": 5},
        ["laplace.quadrature.integrate_by_quadrature"],
    ),
}


@pytest.mark.parametrize("case", SEARCH_CASES)
def test_a_search_on_an_accelerator_equals_the_cpu_result(case, data, simulate_accelerator):
    formula, options, expected_kernels = SEARCH_CASES[case]
    expected = jaxsel.dredge(formula, data, keep=20, **options)
    lowered_kernels = simulate_accelerator()
    actual = jaxsel.dredge(formula, data, keep=20, **options)

    assert lowered_kernels >= set(expected_kernels)
    assert actual.table[["terms", "df", "status"]].equals(expected.table[["terms", "df", "status"]])
    assert_close(actual.table[["loglik", "weight"]], expected.table[["loglik", "weight"]], 0, 1e-5)
    assert_close(actual.importance(), expected.importance(), 0, 1e-5)
    if case == "separated":  # its estimates diverge
        return
    for kind in ("full", "conditional"):
        actual_average = actual.average().coefficients(kind)[["estimate", "se"]]
        expected_average = expected.average().coefficients(kind)[["estimate", "se"]]
        standard_errors = expected_average[["se"]].to_numpy()
        assert_close(actual_average / standard_errors, expected_average / standard_errors, 0, 1e-3)


@pytest.mark.parametrize("widths", [(1, 1, 1, 1, 1, 1), (3, 1, 2, 1), (2, 1), (1, 6)], ids=str)
def test_unrolled_tree_levels_match_numpy(widths):
    rng = np.random.default_rng(5)
    root_count = 3
    columns = rng.normal(size=(root_count, 40, sum(widths) + 1))
    gram = (columns.mT @ columns).transpose(1, 2, 0)
    penalty, variance_per_rss = rng.uniform(1, 2, (2, len(tree.group_leaves(widths).column_counts), root_count))
    batches = (gram[None], penalty[None], variance_per_rss[None])
    shared = (np.array(40.0),)

    expected = backend.run_kernel(tree.reduce_subtree, batches, shared, compiled=False, widths=widths)
    with devices.override_platform(accelerator=True):
        actual = backend.run_kernel(
            tree.reduce_subtree, batches, shared, compiled=True, widths=widths, unrolled_columns=5
        )

    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, rtol=1e-10, atol=1e-13)


RESAMPLING_CASES = {
    "least_squares.replicate_trees.find_best_leaves": lambda data: (
        jaxsel.dredge(f"y ~ {total(9)}", data).bootstrap(20).estimates
    ),
    "newton.replicates.fit_replicate": lambda data: (
        jaxsel.dredge(f"hit ~ {total(4)}", data, family="binomial").bootstrap(8).estimates
    ),
    "least_squares.replicate_trees.compute_held_out_errors": lambda data: jaxsel.dredge(
        f"y ~ {total(14)}", data, criterion=jaxsel.CV(), keep=10
    ).table[["loglik", "df"]],
}


@pytest.mark.parametrize("kernel", RESAMPLING_CASES)
def test_resampling_on_an_accelerator_equals_the_cpu_result(kernel, data, simulate_accelerator):
    resample = RESAMPLING_CASES[kernel]
    expected = resample(data)
    lowered_kernels = simulate_accelerator()
    assert_close(resample(data), expected, 1e-4, 1e-9)
    assert kernel in lowered_kernels


def resolve_variable(name, module):
    """Return the expressions that the syntax tree `module` assigns to the variable `name`, or else `name` itself."""
    values = {
        ast.unparse(node.value)
        for node in ast.walk(module)
        if (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name)
        or (isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.target) == name)
    }
    return values or {name}


def find_dispatched_kernels():
    """Return the names of the functions that the package passes to `run_kernel` or `map_kernel`."""
    paths = set(Path(jaxsel.__file__).parent.rglob("*.py")) - {Path(backend.__file__)}
    return {
        kernel.split(".")[-1]
        for module in (ast.parse(path.read_text()) for path in paths)
        for node in ast.walk(module)
        if isinstance(node, ast.Call)
        and any(keyword.arg == "compiled" for keyword in node.keywords)
        and ast.unparse(node.func) in ("run_kernel", "map_kernel")
        for kernel in resolve_variable(ast.unparse(node.args[0]), module)
    }


def test_the_cases_cover_every_kernel_in_the_package():
    search_kernels = [kernel for _, _, kernels in SEARCH_CASES.values() for kernel in kernels]
    tested_kernels = {kernel.split(".")[-1] for kernel in [*search_kernels, *RESAMPLING_CASES]}
    assert find_dispatched_kernels() == tested_kernels
