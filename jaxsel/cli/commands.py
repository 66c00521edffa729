"""The commands. Each validates its options, reads a file, calls one library function and presents the result.

The docstrings of the commands are their help texts.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import jaxsel
from jaxsel.cli.groups import expand_option_groups
from jaxsel.cli.options import (
    AveragingGroup,
    ConstraintGroup,
    InputGroup,
    ModelGroup,
    ModelOption,
    OutputGroup,
    PredictionGroup,
    ResamplingGroup,
    SearchGroup,
    SearchOption,
)
from jaxsel.errors import JaxselError

if TYPE_CHECKING:
    from jaxsel.cli.run import CommandRun

_SCHEDULER_TIMEOUT_SECONDS = 10
_FORMULA_CHARACTERS = frozenset('~`"(')  # after one of these, a colon belongs to the formula

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

FileArgument = Annotated[Path, Argument(metavar="FILE", help="A CSV, TSV, text or spreadsheet file.")]
FormulaArgument = Annotated[str, Argument(metavar="FORMULA", help="In R's syntax: 'y ~ a * b + log(c) + (1 | site)'.")]
ExtraOption = Annotated[list[str] | None, Option(help="Another criterion to show in the table.")]
CriterionOption = Annotated[str, Option(help="AICc, AIC, BIC, QAICc, Cp, adjR2, PRESS, CV ...")]
RemlOption = Annotated[
    bool | None,
    ModelOption(
        help="Fit a linear mixed model wholly by REML, or wholly by ML. Default: estimates by REML, criteria by ML."
    ),
]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(jaxsel.__version__)
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Model selection and multimodel inference."""


def _start_run(*arguments: Any, **keywords: Any) -> "CommandRun":
    from jaxsel.cli.run import CommandRun  # it imports pandas, which --help does not need

    return CommandRun(*arguments, **keywords)


@app.command()
@expand_option_groups
def dredge(
    file: FileArgument,
    formula: FormulaArgument,
    *,
    model: ModelGroup,
    constraints: ConstraintGroup,
    criterion: CriterionOption = "AICc",
    extra: ExtraOption = None,
    search_options: SearchGroup,
    scheduler: Annotated[str | None, SearchOption(help="A Dask scheduler's address.")] = None,
    averaging: AveragingGroup,
    resampling: ResamplingGroup,
    prediction: PredictionGroup,
    output_options: OutputGroup,
    input_options: InputGroup,
) -> None:
    """Fit and rank every submodel of FORMULA, and print the best models, term importance and averages."""
    run = _start_run(file, input_options, resampling, prediction, output_options, averaging, search_options.checkpoint)
    run.print_preview([formula], model, criterion, constraints, is_sampled_search=search_options.search == "sample")
    with _connect_executor(scheduler) as executor:
        selection = jaxsel.dredge(
            formula,
            run.data,
            criterion=resampling.resolve_criterion(criterion),
            extra=extra,
            seed=resampling.seed,
            executor=executor,
            **asdict(model),
            **constraints.to_keywords(),
            **search_options.to_keywords(),
        )
        run.present_selection(
            selection, executor=executor, progress=search_options.progress, max_hours=search_options.max_hours
        )


@contextmanager
def _connect_executor(address: str | None) -> Iterator[Executor | None]:
    """Yield an executor for the Dask scheduler at `address`, or None if there is no address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client

        client = Client(address, timeout=_SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError:
        raise JaxselError("--scheduler needs Dask: install jaxsel's `dask` extra.") from None
    except (OSError, ValueError) as error:
        raise JaxselError(f"Cannot reach the scheduler {address}: {error}") from error
    with client:
        yield client.get_executor()


@app.command()
@expand_option_groups
def compare(
    file: FileArgument,
    formulas: Annotated[list[str], Argument(metavar="FORMULA...", help="Each may have a name: 'wind: y ~ speed'.")],
    *,
    model: ModelGroup,
    criterion: CriterionOption = "AICc",
    extra: ExtraOption = None,
    averaging: AveragingGroup,
    resampling: ResamplingGroup,
    prediction: PredictionGroup,
    output_options: OutputGroup,
    input_options: InputGroup,
) -> None:
    """Rank and average a list of models, all fitted to the same rows."""
    formulas_by_name = dict(map(_split_model_name, formulas))
    if len(formulas_by_name) < len(formulas):
        raise JaxselError("Two of the models have the same name or formula.")
    run = _start_run(file, input_options, resampling, prediction, output_options, averaging)
    run.print_preview(list(formulas_by_name.values()), model, criterion)
    selection = jaxsel.compare(
        formulas_by_name, run.data, criterion=resampling.resolve_criterion(criterion), extra=extra, **asdict(model)
    )
    run.present_selection(selection)


def _split_model_name(argument: str) -> tuple[str, str]:
    """Return the name and the formula in `argument`, such as "wind: y ~ speed". The default name is the formula."""
    name, colon, formula = argument.partition(":")
    if colon and _FORMULA_CHARACTERS.isdisjoint(name):
        return name.strip(), formula
    return argument, argument


@app.command()
@expand_option_groups
def step(
    file: FileArgument,
    formula: FormulaArgument,
    *,
    direction: Annotated[str, Option(help="backward, forward or both.")] = "backward",
    alpha: Annotated[
        float | None, Option(help="With --criterion F or LRT, the p-value at which a term moves. Default: 0.05.")
    ] = None,
    model: ModelGroup,
    constraints: ConstraintGroup,
    criterion: CriterionOption = "AICc",
    resampling: ResamplingGroup,
    prediction: PredictionGroup,
    output_options: OutputGroup,
    input_options: InputGroup,
) -> None:
    """Drop or add one term of FORMULA at a time, and print the steps and the last model."""
    run = _start_run(file, input_options, resampling, prediction, output_options)
    run.print_preview([formula], model, criterion, is_stepwise=True)
    steps = jaxsel.step(
        formula,
        run.data,
        direction=direction,
        criterion=resampling.resolve_criterion(criterion),
        alpha=alpha,
        **asdict(model),
        **constraints.to_keywords(),
    )
    run.present_steps(steps)


@app.command()
@expand_option_groups
def fit(
    file: FileArgument,
    formula: FormulaArgument,
    *,
    model: ModelGroup,
    reml: RemlOption = None,
    resampling: ResamplingGroup,
    prediction: PredictionGroup,
    output_options: OutputGroup,
    input_options: InputGroup,
) -> None:
    """Fit one model, and print its summary."""
    run = _start_run(file, input_options, resampling, prediction, output_options)
    run.print_preview([formula], model)
    run.present_model(jaxsel.fit(formula, run.data, reml=reml, **asdict(model)))


@app.command()
def info() -> None:
    """Show the version, and the cores and devices that searches would use."""
    from jaxsel.runtime.devices import describe_devices

    print(f"jaxsel: {jaxsel.__version__}")
    for name, value in describe_devices().items():
        print(f"{name}: {value}")
