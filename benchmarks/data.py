"""The simulated table that most jobs use."""

import numpy as np
import pandas as pd

Columns = dict[str, np.ndarray]


def simulate_table(row_count: int, predictor_count: int, seed: int, group_count: int = 40) -> pd.DataFrame:
    """Return `row_count` rows of predictors, grouping factors and responses for every family.

    The predictors x1, x2, ... are an AR(0.5) series, and every third has an effect. f1 to f6 are factors without an
    effect. The responses with the prefix `grouped` also have random effects, among them `group_count` sites.
    """
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((predictor_count, row_count))
    for index in range(1, predictor_count):
        x[index] = 0.5 * x[index - 1] + np.sqrt(0.75) * x[index]
    eta = rng.normal(0, 0.25, len(x[::3])) @ x[::3]

    columns = {f"x{index + 1}": column for index, column in enumerate(x)}
    for index in range(6):
        columns[f"f{index + 1}"] = pd.Categorical.from_codes(rng.integers(4, size=row_count), list("abcd"))
    columns |= _sample_glm_responses(rng, eta)
    columns["elevation"] = 1200 + 300 * x[0]

    groups, effect = _sample_random_effects(rng, group_count, slope_predictor=x[0])
    columns |= groups
    columns["grouped"] = columns["y"] + effect
    columns["grouped_binary"] = rng.binomial(1, 1 / (1 + np.exp(-eta - effect)))
    columns["grouped_count"] = rng.poisson(np.exp((eta + effect) / 2))
    columns["grouped_clumped"] = rng.negative_binomial(2, 2 / (2 + np.exp(1 + eta + effect)))

    for prefix, linear_predictor in {"": eta, "grouped_": eta + effect}.items():
        responses = _sample_extended_responses(rng, linear_predictor, inflation_predictor=x[1])
        columns |= {prefix + name: response for name, response in responses.items()}
    columns["observer"] = rng.integers(15, size=row_count)
    return pd.DataFrame(columns)


def _sample_glm_responses(rng: np.random.Generator, eta: np.ndarray) -> Columns:
    mean = np.exp(2 + eta / 4)  # varies little enough to stay positive under every link
    return {
        "y": eta + rng.standard_normal(len(eta)),
        "noise": rng.standard_normal(len(eta)),
        "binary": rng.binomial(1, 1 / (1 + np.exp(-eta))),
        "count": rng.poisson(np.exp(eta)),
        "clumped": rng.negative_binomial(2, 2 / (2 + np.exp(1 + eta))),
        "many": rng.poisson(mean),
        "amount": rng.gamma(8, mean / 8),
        "wait": rng.wald(mean, 100),
    }


def _sample_random_effects(
    rng: np.random.Generator, group_count: int, slope_predictor: np.ndarray
) -> tuple[Columns, np.ndarray]:
    """Return the grouping factors, and each row's sum of crossed intercepts, a nested intercept and a slope."""
    row_count = len(slope_predictor)
    site = rng.integers(group_count, size=row_count)
    year = rng.integers(12 if group_count < 1000 else 30, size=row_count)
    crew = rng.integers(8, size=row_count)
    plot = rng.integers(4, size=row_count)
    crossed = rng.normal(0, 0.7, group_count)[site] + rng.normal(0, 0.3, 30)[year] + rng.normal(0, 0.3, 8)[crew]
    nested = rng.normal(0, 0.3, (group_count, 4))[site, plot]
    slope = rng.normal(0, 0.3, group_count)[site]
    return {"site": site, "year": year, "crew": crew, "plot": plot}, crossed + (nested + slope * slope_predictor)


def _sample_extended_responses(rng: np.random.Generator, eta: np.ndarray, inflation_predictor: np.ndarray) -> Columns:
    """Return beta proportions, Tweedie amounts with a power of 1.5, and zero-inflated counts."""
    proportion = 1 / (1 + np.exp(-eta / 2))
    mean = np.exp(1 + eta / 2)
    is_observed = rng.random(len(eta)) > 1 / (1 + np.exp(1 - inflation_predictor / 2))
    return {
        "cover": rng.beta(10 * proportion, 10 * (1 - proportion)),
        "biomass": rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean)),
        "sparse_count": is_observed * rng.poisson(mean),
        "sparse_clumped": is_observed * rng.negative_binomial(2, 2 / (2 + mean)),
        "sparse_successes": is_observed * rng.binomial(10, proportion),
    }


def join_terms(term_count: int, prefix: str = "x") -> str:
    """Return "x1 + x2 + ..." with `term_count` terms, whose names start with `prefix`."""
    return " + ".join(f"{prefix}{index + 1}" for index in range(term_count))
