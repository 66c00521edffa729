"""The cells of the benchmark matrix: each model class by each feature, on a small and a large data set.

`python -m benchmarks.cells CLASS SIZE FEATURE DIRECTORY SEED` prints one cell's first and warm times. The first time
includes importing jaxsel, so this module does not import it at the top level.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class ModelClass(NamedTuple):
    response: str
    family: str
    random_terms: str = ""


class DataSize(NamedTuple):
    row_count: int
    group_count: int
    level_count: int  # of `habitat`
    terms: list[str]


CLASSES = {
    "linear": ModelClass(response="y", family="gaussian"),
    "GLM": ModelClass(response="hit", family="binomial"),
    "LMM": ModelClass(response="grouped", family="gaussian", random_terms=" + (1 | site)"),
    "GLMM": ModelClass(response="count", family="poisson", random_terms=" + (1 | site)"),
}
_MAIN_EFFECTS = ["elevation", "rain", "habitat", "ph", "cover"]
SIZES = {
    "small": DataSize(row_count=200, group_count=20, level_count=3, terms=[*_MAIN_EFFECTS, "rain:habitat"]),
    "large": DataSize(
        row_count=2000,
        group_count=200,
        level_count=8,
        terms=[*_MAIN_EFFECTS, "slope", "depth", "wind", "aspect", "soil", "rain:habitat", "elevation:ph"],
    ),
}
REPLICATE_COUNT = 20
PREDICTION_ROW_COUNT = 100
_BOOTSTRAP_TERM_COUNT = 6
_MAX_WARM_CALLS = 21
_MAX_WARM_SECONDS = 0.5  # in total; no further call starts after this


def simulate_field_data(size_name: str, seed: int) -> pd.DataFrame:
    """Return unscaled and skewed predictors, two factors, and a response for each model class."""
    size = SIZES[size_name]
    rng = np.random.default_rng([seed, 7])
    row_count = size.row_count + seed % 7  # successive data sets have similar but unequal sizes
    z = rng.normal(size=(8, row_count)) + 0.5 * rng.normal(size=row_count)
    habitat = rng.integers(size.level_count, size=row_count)
    site = rng.integers(size.group_count, size=row_count)
    eta = 0.5 * z[0] - 0.3 * z[1] + 0.15 * z[3] + rng.normal(0, 0.3, size.level_count)[habitat]
    site_effect = rng.normal(0, 0.6, size.group_count)[site]
    columns = {
        "elevation": 1400 + 350 * z[0],
        "rain": 600 * np.exp(z[1] / 3),
        "ph": 6.5 + z[2] / 2,
        "cover": 50 + 12 * z[3],
        "slope": 9 + z[4],
        "depth": z[5] / 90,
        "wind": z[6],
        "aspect": z[7],
    }
    return pd.DataFrame(columns).assign(
        habitat=[f"h{level}" for level in habitat],
        soil=rng.choice(["clay", "loam", "sand"], row_count),
        site=[f"s{level}" for level in site],
        y=eta + rng.normal(size=row_count),
        hit=rng.binomial(1, 1 / (1 + np.exp(-eta))),
        grouped=eta + site_effect + rng.normal(size=row_count),
        count=rng.poisson(np.exp(0.5 + eta / 2 + site_effect)),
    )


class Scenario(NamedTuple):
    """A model class on a data set. With a feature, it identifies a cell."""

    class_name: str
    size_name: str

    @property
    def family(self) -> str:
        return CLASSES[self.class_name].family

    @property
    def is_mixed(self) -> bool:
        return bool(CLASSES[self.class_name].random_terms)

    def build_formula(self, term_count: int | None = None) -> str:
        """Return the formula with the first `term_count` terms, or with all."""
        model_class = CLASSES[self.class_name]
        terms = SIZES[self.size_name].terms[:term_count]
        return f"{model_class.response} ~ {' + '.join(terms)}{model_class.random_terms}"

    @property
    def candidates(self) -> list[str]:
        return [self.build_formula(term_count) for term_count in (1, 2, 3, 4, None)]

    @property
    def bootstrap_formula(self) -> str:
        return self.build_formula(_BOOTSTRAP_TERM_COUNT)

    def get_calls(self, directory: Path) -> dict[str, Callable[[pd.DataFrame], Any]]:
        """Return a function of a table for each feature. The report is written to `directory`."""
        import jaxsel

        formula = self.build_formula()
        options = {"family": self.family}

        def run_dredge(table: pd.DataFrame) -> Any:
            selection = jaxsel.dredge(formula, table, **options)
            return selection.table, selection.importance(), selection.average().coefficients()

        def run_prediction(table: pd.DataFrame) -> Any:
            return jaxsel.dredge(formula, table, **options).average().predict(table.head(PREDICTION_ROW_COUNT))

        def run_bootstrap(table: pd.DataFrame) -> Any:
            return jaxsel.dredge(self.bootstrap_formula, table, **options).bootstrap(REPLICATE_COUNT).coefficients

        calls = {
            "dredge": run_dredge,
            "fit": lambda table: jaxsel.fit(formula, table, **options).coefficients,
            "compare": lambda table: jaxsel.compare(self.candidates, table, **options).table,
            "step": lambda table: jaxsel.step(formula, table, criterion="AIC", **options).path,
            "predict": run_prediction,
            "CV": lambda table: jaxsel.fit(formula, table, **options).cross_validate(),
            "bootstrap": run_bootstrap,
            "shrink": lambda table: jaxsel.shrink(formula, table, penalty="lasso", **options).coefficients,
            "report": lambda table: jaxsel.dredge(formula, table, **options).report(directory / "report.html"),
        }
        if self.is_mixed:
            del calls["shrink"]
        return calls

    def write_input_files(self, directory: Path, seed: int) -> None:
        """Write the files that the commands read to `directory`."""
        table = simulate_field_data(self.size_name, seed)
        table.to_csv(directory / "data.csv", index=False)
        table.head(PREDICTION_ROW_COUNT).to_csv(directory / "new.csv", index=False)

    def get_commands(self, directory: Path) -> dict[str, list[str]]:
        """Return the command-line arguments for each feature except `shrink`, which has no command."""
        data_path = str(directory / "data.csv")
        formula = self.build_formula()
        return {
            "dredge": ["dredge", data_path, formula],
            "fit": ["fit", data_path, formula],
            "compare": ["compare", data_path, *self.candidates],
            "step": ["step", data_path, formula, "--criterion", "AIC"],
            "predict": ["dredge", data_path, formula, "--predict", str(directory / "new.csv")],
            "CV": ["fit", data_path, formula, "--cross-validate"],
            "bootstrap": ["dredge", data_path, self.bootstrap_formula, "--bootstrap", str(REPLICATE_COUNT)],
            "report": ["dredge", data_path, formula, "--report", str(directory / "report.html")],
        }


def time_first_and_warm_calls(scenario: Scenario, feature: str, directory: Path, seed: int) -> tuple[float, float]:
    """Return the seconds of the first call of `feature`, and the median of warm calls, each on a new data set."""

    def time_feature(data_seed: int) -> float:
        table = simulate_field_data(scenario.size_name, data_seed)
        start = time.perf_counter()
        scenario.get_calls(directory)[feature](table)
        return time.perf_counter() - start

    first_seconds = time_feature(seed)
    warm_seconds: list[float] = []
    while len(warm_seconds) < _MAX_WARM_CALLS and sum(warm_seconds) < _MAX_WARM_SECONDS:
        warm_seconds.append(time_feature(seed + 1 + len(warm_seconds)))
    return first_seconds, statistics.median(warm_seconds)


def main() -> None:
    class_name, size_name, feature, directory, seed = sys.argv[1:]
    scenario = Scenario(class_name=class_name, size_name=size_name)
    print(*time_first_and_warm_calls(scenario, feature, Path(directory), int(seed)))


if __name__ == "__main__":
    main()
