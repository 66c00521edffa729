"""Seeded random problems, small enough to enumerate, with collinearity, separation and constraints."""

import numpy as np
import pandas as pd

RESPONSES = {
    "linear": ("y", {}),
    "logistic": ("binary", {"family": "binomial"}),
    "poisson": ("count", {"family": "poisson"}),
    "quasi": ("count", {"family": "quasipoisson"}),
    "gamma": ("amount", {"family": "gamma", "link": "log"}),
    "negative_binomial": ("count", {"family": "negative_binomial"}),
    "beta": ("share", {"family": "beta"}),
    "inflated": ("excess", {"family": "poisson", "zero_inflation": "~ x0"}),
    "mixed": ("y", {}),
    "mixed_poisson": ("count", {"family": "poisson"}),
}
_EXTRA_TERMS = [
    *["f", "h", "f * x0", "x1:x2", "twin", "total", "close", "constant"],
    *["x3:x4 + x3:g", "f * g", "poly(x5, 2)"],
]
_FACTOR_LEVELS = {"f": "abc", "g": "uv", "h": "pqrs"}
_MIN_PREDICTOR_COUNT = 6  # the extra terms use x0 to x5
_SITE_COUNT = 7
_NO_INTERCEPT_PROBABILITY = 0.2
_OPTION_PROBABILITY = 0.3


def problem(seed, kind="linear", plain=8, extras=3):
    """Return a formula, a table and options for `dredge`, with `plain` numeric terms and up to `extras` others."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([14, 40, 200] if kind == "linear" else [60, 150]))
    x = rng.normal(size=(row_count, max(plain, _MIN_PREDICTOR_COUNT)))
    x += rng.choice([0, 1, 4]) * rng.normal(size=(row_count, 1))
    table = _generate_predictors(rng, x)
    _add_responses(rng, table, x)

    terms = [f"x{index}" for index in range(plain)]
    terms.extend(rng.choice(_EXTRA_TERMS, rng.integers(extras + 1), replace=False))
    if rng.random() < _NO_INTERCEPT_PROBABILITY:
        terms.insert(0, "0")
    if "mixed" in kind:
        terms.append("(1 | site)")
    response, family_options = RESPONSES[kind]
    return f"{response} ~ {' + '.join(terms)}", table, family_options | _sample_options(rng, kind, row_count)


def _generate_predictors(rng, x):
    """Return the columns of `x` on random scales, with collinear columns, factors and a grouping."""
    row_count = len(x)
    table = pd.DataFrame(x * 10.0 ** rng.integers(-2, 3, x.shape[1])).add_prefix("x")
    table = table.assign(twin=2 * table.x0, total=table.x1 + table.x2, constant=3.0)
    table["site"] = np.arange(row_count) % _SITE_COUNT
    table["close"] = table.x3 + table.x3.std() * 10.0 ** rng.integers(-7, -1) * rng.normal(size=row_count)
    for name, levels in _FACTOR_LEVELS.items():
        table[name] = rng.permutation(np.resize(list(levels), row_count))
    return table


def _add_responses(rng, table, x):
    """Add each response of `RESPONSES` to `table`, from one sparse linear predictor in `x`."""
    row_count, predictor_count = x.shape
    coefficients = rng.normal(size=predictor_count) * (rng.random(predictor_count) < 0.4)
    eta = x @ coefficients + (table.f == "b") * rng.normal()
    eta = rng.choice([0.2, 1]) * eta / eta.std() + rng.normal(0, 0.5, _SITE_COUNT)[table.site]
    table["y"] = eta + rng.normal(size=row_count) * rng.choice([1, 1, 1e-4])
    table["binary"] = rng.random(row_count) < 1 / (1 + np.exp(-eta * rng.choice([1, 20])))  # often separated
    table["count"] = rng.poisson(np.exp(eta / 2 + 1))
    table["amount"] = rng.gamma(4, np.exp(eta / 2))
    table["share"] = table["amount"] / (table["amount"] + 4)
    table["excess"] = table["count"] * (np.arange(row_count) % 4 > 0)


def _sample_options(rng, kind, row_count):
    """Return a random subset of constraints, weights, prior and criterion."""
    candidates = {
        "fixed": "x4",
        "min_terms": 2,
        "max_terms": int(rng.integers(3, 7)),
        "excludes": [("x0", "x1", "x3")],
        "requires": [{"x2": "x1"}, {"x2": "x4", "x4": "x2"}][rng.integers(2)],
        "max_correlation": 0.95,
        "weights": rng.integers(1, 4, row_count),
        "prior": ["size", 0.2][rng.integers(2)],
        "criterion": "AIC" if kind == "quasi" or row_count < 20 else str(rng.choice(["AIC", "BIC"])),
    }
    options = {name: value for name, value in candidates.items() if rng.random() < _OPTION_PROBABILITY}
    if "max_correlation" in options:
        options.pop("requires", None)
    return options


def correlated(rows, terms, seed=0, signal=0.25):
    """Return `rows` observations of `terms` AR(0.8) predictors. Every third has a coefficient with SD `signal`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(terms, rows))
    for index in range(1, terms):
        x[index] = 0.8 * x[index - 1] + 0.6 * x[index]
    y = rng.normal(0, signal, len(x[::3])) @ x[::3] + rng.normal(size=rows)
    return pd.DataFrame(x.T).add_prefix("x").assign(y=y)
