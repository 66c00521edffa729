"""The groups of options that commands share. Most fields are the library's keywords of the same name."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jaxsel
from jaxsel.errors import JaxselError

DEFAULT_MAX_HOURS = 2

# An option constructor for each panel of the help page.
ModelOption = partial(Option, rich_help_panel="Model")
CandidateOption = partial(Option, rich_help_panel="Candidates")
ResamplingOption = partial(Option, rich_help_panel="Resampling")
SearchOption = partial(Option, rich_help_panel="Search")
AveragingOption = partial(Option, rich_help_panel="Averaging")
PredictionOption = partial(Option, rich_help_panel="Prediction")
OutputOption = partial(Option, rich_help_panel="Output")
InputOption = partial(Option, rich_help_panel="Reading the file")


@dataclass(frozen=True)
class InputGroup:
    """The keywords of `read_table`."""

    sheet: Annotated[str | None, InputOption(help="The spreadsheet's sheet, by name.")] = None
    sep: Annotated[str | None, InputOption(help="The character between cells.")] = None
    decimal: Annotated[str | None, InputOption(help="The decimal mark: '.' or ','.")] = None
    encoding: Annotated[str | None, InputOption(help="The text's encoding.")] = None
    skip: Annotated[int | None, InputOption(help="The number of lines above the header.")] = None


@dataclass(frozen=True)
class ModelGroup:
    """The keywords that specify the model class."""

    family: Annotated[str, ModelOption(help="gaussian, binomial, poisson, negative_binomial, gamma, beta ...")] = (
        "gaussian"
    )
    link: Annotated[str | None, ModelOption(help="Default: the family's, as in R.")] = None
    weights: Annotated[str | None, ModelOption(help="The column of prior weights.")] = None
    dispersion: Annotated[float | None, ModelOption(help="The c-hat of a quasi-likelihood analysis.")] = None
    zero_inflation: Annotated[str | None, ModelOption(help="The terms of the chance of an extra zero: '~ 1'.")] = None
    quadrature_points: Annotated[int | None, ModelOption(help="The nodes of adaptive quadrature, for a GLMM.")] = None


@dataclass(frozen=True)
class ConstraintGroup:
    """The constraints on the candidate models."""

    fixed: Annotated[list[str] | None, CandidateOption(help="Terms in every model: 'a + b'.")] = None
    min_terms: Annotated[int, CandidateOption(help="The fewest terms in a model.")] = 0
    max_terms: Annotated[int | None, CandidateOption(help="The most terms in a model.")] = None
    max_correlation: Annotated[
        float | None, CandidateOption(help="Keep apart predictors more correlated than this.")
    ] = None
    requires: Annotated[list[str] | None, CandidateOption(help="'I(x^2) ~ x': the left terms need the right ones.")] = (
        None
    )
    excludes: Annotated[
        list[str] | None, CandidateOption(help="'a ~ b': the left terms never meet the right ones.")
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the constraints as keywords of `dredge` and `step`."""
        return asdict(self) | {
            "requires": _parse_term_pairs(self.requires, "--requires"),
            "excludes": _parse_term_pairs(self.excludes, "--excludes"),
        }


def _parse_term_pairs(values: list[str] | None, option: str) -> list[list[str]]:
    """Return the two sides of each of the `values` of `option`."""
    pairs = [value.split("~") for value in values or []]
    if any(len(pair) != 2 for pair in pairs):
        raise JaxselError(f"{option} takes terms on both sides of one '~', such as 'a ~ b'.")
    return pairs


@dataclass(frozen=True)
class ResamplingGroup:
    """The options of the bootstrap and of cross-validation."""

    bootstrap: Annotated[int | None, ResamplingOption(help="Repeat the analysis on this many replicates.", min=2)] = (
        None
    )
    bootstrap_method: Annotated[str | None, ResamplingOption(help="case, cluster, residual or parametric.")] = None
    clusters: Annotated[str | None, ResamplingOption(help="The column whose groups the bootstrap draws whole.")] = None
    cross_validate: Annotated[bool, ResamplingOption("--cross-validate", help="Estimate the prediction error.")] = False
    folds: Annotated[str, ResamplingOption(help="Their number, 'loo', or the column that holds each row's fold.")] = (
        "10"
    )
    fold_groups: Annotated[str | None, ResamplingOption(help="The column whose groups are held out whole.")] = None
    repeats: Annotated[int, ResamplingOption(help="The number of random splits into folds.")] = 1
    loss: Annotated[str | None, ResamplingOption(help="squared, absolute, deviance or misclassification.")] = None
    stratify: Annotated[
        str | None, ResamplingOption(help="The column whose levels are spread evenly over the folds.")
    ] = None
    blocked: Annotated[bool, ResamplingOption("--blocked", help="Make each fold a run of neighbouring rows.")] = False
    seed: Annotated[int, ResamplingOption(help="Of folds, bootstraps and sampled searches.")] = 0

    def create_cv(self) -> Any:
        """Return the `CV` that these options specify."""
        return jaxsel.CV(
            folds=int(self.folds) if self.folds.isdecimal() else self.folds,
            groups=self.fold_groups,
            repeats=self.repeats,
            loss=self.loss,
            seed=self.seed,
            stratify=self.stratify,
            blocked=self.blocked,
        )

    def to_bootstrap_keywords(self) -> dict[str, Any]:
        """Return the keywords of `bootstrap`. Without --bootstrap, `replicates` keeps the library's default."""
        keywords: dict[str, Any] = {"replicates": self.bootstrap} if self.bootstrap else {}
        return keywords | {"method": self.bootstrap_method, "clusters": self.clusters, "seed": self.seed}

    def resolve_criterion(self, name: str) -> Any:
        """Return the library's `criterion` for the value `name` of --criterion."""
        return self.create_cv() if name.upper() == "CV" else name

    def check_all_used(self, criterion: str, weighting: str, is_sampled_search: bool) -> None:
        """Raise `JaxselError` if an option has no effect on an analysis with this `criterion` and `weighting`."""
        uses_folds = criterion.upper() == "CV" or self.cross_validate or weighting == "stacking"
        uses_bootstrap = bool(self.bootstrap) or weighting == "bootstrap"
        has_fold_options = asdict(self.create_cv()) != asdict(jaxsel.CV(seed=self.seed))
        if has_fold_options and not uses_folds:
            raise JaxselError("The options for folds need --criterion CV, --cross-validate or --weighting stacking.")
        if (self.bootstrap_method or self.clusters) and not uses_bootstrap:
            raise JaxselError("--bootstrap-method and --clusters need --bootstrap, with a number of replicates.")
        if self.seed and not (uses_folds or uses_bootstrap or is_sampled_search):
            raise JaxselError("--seed needs a bootstrap, cross-validation or --search sample. Nothing else is random.")


@dataclass(frozen=True)
class SearchGroup:
    """The keywords of `dredge` that control its search."""

    keep: Annotated[int, SearchOption(help="The number of best models in the written table.")] = 10_000
    search: Annotated[str, SearchOption(help="exhaustive, bound (the best models only) or sample.")] = "exhaustive"
    prior: Annotated[str, SearchOption(help="uniform, size, or each term's probability.")] = "uniform"
    time_limit: Annotated[float | None, SearchOption(help="Seconds after which bound or sample stops.")] = None
    mc_error: Annotated[float, SearchOption(help="The Monte Carlo error at which sample stops.")] = 0.003
    max_hours: Annotated[float, SearchOption(help="Refuse a search that would take longer.")] = DEFAULT_MAX_HOURS
    progress: Annotated[bool | None, SearchOption(help="Show a progress bar. Default: on long work in a terminal.")] = (
        None
    )
    checkpoint: Annotated[Path | None, SearchOption(help="Keep progress here. The same command resumes from it.")] = (
        None
    )

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords of `dredge`, with a numeric `prior` as a float."""
        try:
            return asdict(self) | {"prior": float(self.prior)}
        except ValueError:
            return asdict(self)


@dataclass(frozen=True)
class AveragingGroup:
    """Which models to average, how to weight them, and where to write the averages."""

    delta: Annotated[float | None, AveragingOption(help="Average only the models within this of the best.")] = None
    weight_set: Annotated[
        float | None, AveragingOption(help="Average only the best models that sum to this weight.")
    ] = None
    top: Annotated[int | None, AveragingOption(help="Average only this many of the best models.")] = None
    weighting: Annotated[str, AveragingOption(help="criterion, stacking, jackknife or bootstrap.")] = "criterion"
    averages: Annotated[Path | None, AveragingOption(help="Write the averaged coefficients to this file.")] = None


@dataclass(frozen=True)
class PredictionGroup:
    """The rows to predict for, the keywords of `predict`, and where to write the predictions."""

    predict: Annotated[Path | None, PredictionOption(help="Predict for the rows of this second file.")] = None
    predictions: Annotated[Path | None, PredictionOption(help="Write those rows, with their predictions, here.")] = None
    predict_sheet: Annotated[str | None, PredictionOption(help="The second file's sheet, by name.")] = None
    scale: Annotated[
        str, PredictionOption(help="response or link; under zero inflation also conditional or inflation.")
    ] = "response"
    interval: Annotated[str, PredictionOption(help="confidence (for the mean) or prediction (for a new row).")] = (
        "confidence"
    )
    level: Annotated[float, PredictionOption(help="Of the predictions' intervals.")] = 0.95
    groups: Annotated[bool, PredictionOption("--groups", help="Add the random effects of each row's groups.")] = False


@dataclass(frozen=True)
class OutputGroup:
    """The paths of the tables and of the report."""

    output: Annotated[
        Path | None,
        OutputOption(
            "--output", "-o", help="Write the main table to .csv, .tsv, .md or .tex, or all to .xlsx or .json."
        ),
    ] = None
    report: Annotated[Path | None, OutputOption(help="Write a report, with plots, to this .html file.")] = None
