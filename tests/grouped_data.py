"""A table with nested and crossed grouping factors, for the tests of mixed models."""

import numpy as np


def add_grouping_factors(table):
    """Return the fixture `table` with plots within sites within regions, crossed with years.

    `x13` becomes a property of the site, and `u` has a random slope by site. The responses are `y`, `yes` and `count`.
    """
    rng = np.random.default_rng(3)
    row_count = len(table)
    plot = rng.integers(36, size=row_count)
    year = rng.integers(5, size=row_count)
    table = table.assign(plot=plot, site=plot // 3, region=plot // 9, year=year, u=rng.normal(size=row_count))
    table["x13"] = rng.normal(size=12)[table.site]
    intercepts = table.x13 + rng.normal(0, 0.5, 36)[plot] + rng.normal(0, 0.6, 5)[year]
    table["y"] += intercepts + rng.normal(0, 0.6, 12)[table.site] * table.u
    return table.assign(yes=table.y > 0, count=rng.poisson(np.exp(table.y / 2)))
