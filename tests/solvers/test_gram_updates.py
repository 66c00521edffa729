"""The updates and bounds of a Gram solver agree with direct computation."""

import numpy as np
import pytest
from helpers import assert_close

from jaxsel.design.coding import to_indices
from jaxsel.solvers.fits import collect_statistics
from jaxsel.solvers.least_squares.solver import LeastSquaresSolver
from jaxsel.solvers.least_squares.subset_bounds import create_schur_bounds
from jaxsel.solvers.scaling import reduce_rows

ROW_COUNT = 80
COLUMN_COUNT = 16


def create_solver(has_alias=False):
    """Return a solver for random columns after an intercept. With `has_alias`, the last two are equal."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) + rng.normal(size=(ROW_COUNT, 1))
    x[:, 0] = 1
    if has_alias:
        x[:, -1] = x[:, -2]
    weights = np.ones(ROW_COUNT)
    return LeastSquaresSolver(reduce_rows(x, x[:, 1] + rng.normal(size=ROW_COUNT), weights, True), weights)


@pytest.mark.parametrize("switch_probability", [0.05, 0.5])
def test_neighbor_fits_match_refits_for_moves_of_any_width(switch_probability):
    solver = create_solver()
    is_present = np.arange(COLUMN_COUNT) % 2 == 0
    is_switched = np.random.default_rng(1).random((40, COLUMN_COUNT)) < switch_probability
    is_switched[:, 0] = False
    updated = solver.fit_neighbors(is_present, is_switched)
    expected = collect_statistics(solver.fit(to_indices(is_present ^ is_switched), False))
    assert_close(updated.loglik, expected.loglik)
    assert_close(updated.rank, expected.rank)


@pytest.mark.parametrize("present_count", [COLUMN_COUNT - 1, COLUMN_COUNT])
def test_neighbor_fits_are_refused_for_aliased_columns(present_count):
    is_present = np.arange(COLUMN_COUNT) < present_count
    assert create_solver(has_alias=True).fit_neighbors(is_present, np.eye(COLUMN_COUNT, dtype=bool)[1:]) is None


def test_drop_costs_are_a_lower_bound_for_every_set_of_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 9, 7)) + rng.normal(size=(500, 9, 1)) * rng.normal(0, 2, (500, 1, 7))
    covariance = np.linalg.inv(x.mT @ x)
    coef = rng.normal(size=(500, 7))
    coef[::2, 0] = 0
    bounds = create_schur_bounds(np.tile(np.arange(7), (500, 1)), covariance, coef, np.zeros(500), np.full(500, 7))
    costs = bounds.compute_drop_costs()
    for size in range(1, 8):
        exact = (coef[:, None, :size] @ np.linalg.solve(covariance[:, :size, :size], coef[:, :size, None])).ravel()
        assert (costs[:, :size].sum(1) <= exact * (1 + 1e-9)).all()
