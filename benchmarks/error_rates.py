"""How often a mixed model's default tests reject a true null hypothesis at the 5% level, by seeded simulation."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import jaxsel
from benchmarks.measurement import format_table_header, format_table_row

ALPHA = 0.05


class Scenario(NamedTuple):
    """A simulation in which the fixed effect of `t` is 0. `design` is a key of `FORMULAS`."""

    family: str
    group_count: int
    design: str = "treatment"
    group_sd: float = 1.0
    zero_inflation: str | None = None
    replicate_count: int = 1000


FORMULAS = {
    "treatment": "y ~ t + (1 | g)",  # 10 rows a group, and t is constant within groups
    "unbalanced": "y ~ t + (1 | g)",  # 3 to 25 rows a group
    "covariates": "y ~ t + a + b + (1 | g)",  # two further group-level predictors
    "three levels": "y ~ t + (1 | g)",  # t is a factor
    "slope": "y ~ t + (t | g)",  # t varies within groups, and its slope between them
}
SCENARIOS = [
    Scenario("gaussian", 6),
    Scenario("gaussian", 10),
    Scenario("gaussian", 4),
    Scenario("gaussian", 6, group_sd=0.5),
    Scenario("gaussian", 6, "unbalanced"),
    Scenario("gaussian", 10, "slope"),
    Scenario("poisson", 10),
    Scenario("binomial", 10),
    Scenario("poisson", 10, "covariates", replicate_count=300),
    Scenario("poisson", 10, "three levels", replicate_count=300),
    Scenario("poisson", 10, "slope", replicate_count=300),
    Scenario("binomial", 10, "unbalanced", replicate_count=300),
    Scenario("binomial", 10, "slope", replicate_count=300),
    Scenario("quasipoisson", 10, replicate_count=300),
    Scenario("negative_binomial", 10),
    Scenario("gamma", 10, replicate_count=300),
    Scenario("poisson", 10, zero_inflation="~ 1", replicate_count=200),
]


def sample_data(scenario: Scenario, rng: np.random.Generator) -> pd.DataFrame:
    """Return one data set of `scenario`."""
    group_count = scenario.group_count
    group_sizes = rng.integers(3, 26, group_count) if scenario.design == "unbalanced" else 10
    group = np.repeat(np.arange(group_count), group_sizes)
    data = pd.DataFrame(
        {"g": group, "t": group % 2, "a": rng.normal(size=group_count)[group], "b": rng.normal(size=group_count)[group]}
    )
    predictor = rng.normal(0, scenario.group_sd, group_count)[group]
    if scenario.design == "three levels":
        data["t"] = np.array(["p", "q", "r"])[group % 3]
    elif scenario.design == "slope":
        data["t"] = rng.normal(size=len(group))
        predictor += rng.normal(0, 0.7 * scenario.group_sd, group_count)[group] * data["t"].to_numpy()

    mean = np.exp(1 + predictor)
    if scenario.family == "gaussian":
        response = rng.normal(predictor)
    elif scenario.family == "binomial":
        response = rng.binomial(1, special.expit(predictor))
    elif scenario.family == "gamma":
        response = rng.gamma(3, mean / 3)
    elif scenario.family == "poisson":
        response = rng.poisson(mean)
    else:
        response = rng.poisson(rng.gamma(3, mean / 3))
    if scenario.zero_inflation:
        response *= rng.binomial(1, 0.8, len(group))
    return data.assign(y=response)


def measure_rates(scenario: Scenario, seed: int = 0) -> dict[str, float]:
    """Return the rejection rates of `anova` and of a chi-squared reference, and the fraction of fits with no test."""
    rng = np.random.default_rng(seed)
    p_values = []
    for _ in range(scenario.replicate_count):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jaxsel.JaxselWarning)
            model = jaxsel.fit(
                FORMULAS[scenario.design],
                sample_data(scenario, rng),
                family=scenario.family,
                link="log" if scenario.family == "gamma" else None,
                zero_inflation=scenario.zero_inflation,
            )
        test = model.anova().loc["t"]
        p_values.append([test["p_value"], special.chdtrc(test["df"], test["df"] * test["statistic"])])
    table = pd.DataFrame(p_values, columns=["default", "chi-squared"])
    tested = table.dropna()
    return {**(tested < ALPHA).mean().to_dict(), "untested": 1 - len(tested) / len(table)}


def generate_table() -> Iterator[str]:
    """Yield the lines of a Markdown table with a row for each scenario."""
    titles = ["Family", "Groups", "Design", "Group SD", "Replicates", "Default", "Chi-squared reference", "No test"]
    yield format_table_header(titles)
    for seed, scenario in enumerate(SCENARIOS):
        family = f"zero-inflated {scenario.family}" if scenario.zero_inflation else scenario.family
        rates = [f"{rate:.3f}" for rate in measure_rates(scenario, seed).values()]
        cells = [
            family,
            str(scenario.group_count),
            scenario.design,
            f"{scenario.group_sd:g}",
            str(scenario.replicate_count),
            *rates,
        ]
        yield format_table_row(cells)


def main() -> None:
    for line in generate_table():
        print(line, flush=True)


if __name__ == "__main__":
    main()
