"""Choose the points of a curve adaptively, so that straight lines between them follow it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.errors import JaxselError

Grid = Float[np.ndarray, " points"]
ObservedValues = Float[np.ndarray, " observed"]  # sorted and distinct
Curves = Float[np.ndarray, "series groups points"]  # the series are the estimate and its two confidence limits

_UNIFORM_POINT_COUNT = 60
_OBSERVED_POINT_COUNT = 40
_MAX_POINT_COUNT = 4000
_MAX_REFINEMENTS = 6
_SUBDIVISION_COUNT = 8
_INTERPOLATION_TOLERANCE = 1e-3  # as a fraction of a series' range
_NOISE_LEVEL = 1e-5  # the least range of a series, as a fraction of its magnitude


def sample_curves(evaluate: Callable[[Grid], Curves], observed: ObservedValues) -> tuple[Grid, Curves]:
    """Return a grid over the range of the sorted values `observed`, and `evaluate` on that grid.

    Intervals are subdivided where a curve bends or jumps. Next to a pole the values are NaN, which breaks the line.
    """
    quantiles = np.quantile(observed, np.linspace(0, 1, _OBSERVED_POINT_COUNT), method="nearest")
    grid = np.union1d(np.linspace(observed[0], observed[-1], _UNIFORM_POINT_COUNT), quantiles)
    has_gaps = False
    try:
        curves = evaluate(grid)
    except JaxselError:  # a transform can be undefined between observed values, as 1/x is at 0
        has_gaps = True
        grid = np.unique(quantiles)
        curves = evaluate(grid)
    lowest, highest = _compute_limits(curves)
    tolerance = _INTERPOLATION_TOLERANCE * np.maximum(highest - lowest, _NOISE_LEVEL * np.abs(highest))
    is_reference = np.ones(len(grid), bool)
    for _ in range(_MAX_REFINEMENTS):
        is_coarse = _find_coarse_intervals(grid, _mask_poles(curves, is_reference), tolerance)
        new_points = _subdivide_intervals(grid, is_coarse, observed)
        if has_gaps:
            new_points = np.intersect1d(new_points, observed)
        if not len(new_points) or len(grid) + len(new_points) > _MAX_POINT_COUNT:
            break
        try:
            new_curves = evaluate(new_points)
        except JaxselError:
            has_gaps = True
            continue
        grid, order = np.unique(np.r_[grid, new_points], return_index=True)
        curves = np.concatenate([curves, new_curves], axis=2)[:, :, order]
        is_reference = np.r_[is_reference, np.isin(new_points, observed)][order]
    return grid, _mask_poles(curves, is_reference)


def _compute_limits(curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest finite value of each series."""
    finite = np.ma.masked_invalid(curves)
    return finite.min((1, 2), keepdims=True).filled(0), finite.max((1, 2), keepdims=True).filled(0)


def _mask_poles(curves: Curves, is_reference: np.ndarray) -> Curves:
    """Return `curves` with NaN where the estimate lies far outside its range over the reference points."""
    lowest, highest = _compute_limits(curves[:1, :, is_reference])
    margin = np.maximum(highest - lowest, _NOISE_LEVEL * np.abs(highest))
    return np.where((curves[:1] < lowest - margin) | (curves[:1] > highest + margin), np.nan, curves)


@np.errstate(all="ignore")
def _find_coarse_intervals(grid: Grid, curves: Curves, tolerance: np.ndarray) -> Bool[np.ndarray, " points-1"]:
    """Return the intervals whose interpolation error, width² |f''| / 8, exceeds `tolerance` in any curve."""
    widths = np.diff(grid)
    slopes = np.diff(curves) / widths
    curvature = np.abs(2 * np.diff(slopes) / (widths[:-1] + widths[1:]))
    curvature = np.pad(curvature, [(0, 0), (0, 0), (1, 1)])
    errors = np.fmax(curvature[:, :, :-1], curvature[:, :, 1:]) * widths**2 / 8
    return (errors > tolerance).any((0, 1))


def _subdivide_intervals(
    grid: Grid, is_coarse: Bool[np.ndarray, " points-1"], observed: ObservedValues
) -> Float[np.ndarray, " new_points"]:
    """Return new points in the coarse intervals. They include observed values, at which a step often lies."""
    starts = grid[:-1][is_coarse]
    points = np.linspace(starts, grid[1:][is_coarse], _SUBDIVISION_COUNT, endpoint=False).ravel()
    indices = np.searchsorted(observed, points)
    neighbours = observed.take(np.r_[indices - 1, indices], mode="clip")
    return np.setdiff1d(np.r_[points, neighbours], grid)
