"""The steps that the commands share: read the files, preview the analysis, and present its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

import jaxsel
from jaxsel.cli.buffer import OutputBuffer
from jaxsel.cli.options import (
    DEFAULT_MAX_HOURS,
    AveragingGroup,
    ConstraintGroup,
    InputGroup,
    ModelGroup,
    OutputGroup,
    PredictionGroup,
    ResamplingGroup,
)
from jaxsel.cli.preview import describe_data, describe_model_count
from jaxsel.cli.validation import check_option_values, check_paths
from jaxsel.design.design import Design, build_design
from jaxsel.models.protocol import BoundModel
from jaxsel.models.registry import get_model_class
from jaxsel.output.text import describe_excluded_weight
from jaxsel.output.text.formatting import replace_unprintable
from jaxsel.output.text.tables import flatten_table
from jaxsel.results.average import Average
from jaxsel.results.bootstrap import Bootstrap
from jaxsel.results.model import Model
from jaxsel.results.selection import Selection
from jaxsel.results.steps import Steps
from jaxsel.search.candidates.constraints import read_constraints
from jaxsel.search.criteria import normalize_criterion_name

_MAX_PRINTED_PREDICTIONS = 20  # if a file holds all of them
_STEPWISE_TESTS = ("F", "LRT")


class CommandRun:
    """One run of a command. The constructor validates the options and reads the files.

    Attributes:
        data: The table at `data_path`.
    """

    def __init__(
        self,
        data_path: Path,
        input_options: InputGroup,
        resampling: ResamplingGroup,
        prediction: PredictionGroup,
        output_options: OutputGroup,
        averaging: AveragingGroup | None = None,
        checkpoint_path: Path | None = None,
    ) -> None:
        self._resampling = resampling
        self._prediction = prediction
        self._averaging = averaging or AveragingGroup()
        self._report_path = output_options.report
        self._buffer = OutputBuffer(output_options.output)
        check_option_values(prediction, self._averaging)
        check_paths(data_path, output_options, self._averaging, prediction, checkpoint_path)
        jaxsel.enable_disk_cache()
        self.data = jaxsel.read_table(data_path, **asdict(input_options))
        self._new_data: pd.DataFrame | None = None
        if prediction.predict is not None:
            self._new_data = jaxsel.read_table(
                prediction.predict,
                sheet=prediction.predict_sheet,
                decimal=input_options.decimal,
                encoding=input_options.encoding,
            )

    def print_preview(
        self,
        formulas: list[str],
        model: ModelGroup,
        criterion: str = "AIC",
        constraints: ConstraintGroup | None = None,
        *,
        is_stepwise: bool = False,
        is_sampled_search: bool = False,
    ) -> None:
        """Validate `formulas`, `model` and `criterion`, then print the rows, the columns and the number of models."""
        family = get_model_class(model.family).bind(model.link)
        self._resampling.check_all_used(criterion, self._averaging.weighting, is_sampled_search)
        is_test = is_stepwise and criterion.upper() in _STEPWISE_TESTS
        if not is_test and criterion.upper() != "CV":
            normalize_criterion_name(criterion)  # it validates the name
        designs = [build_design(formula, self.data, model.weights, None, model.zero_inflation) for formula in formulas]
        for design in designs:
            self._check_design(design, family)
        if is_stepwise:
            size_line = f"Terms to choose among: {designs[0].coding.term_count}"
        elif constraints is None:
            size_line = f"Candidate models: {len(formulas)}"
        else:
            model_count = describe_model_count(read_constraints(designs[0], **constraints.to_keywords()))
            size_line = f"Candidate models: {model_count}"
        print(*map(replace_unprintable, describe_data(designs)), size_line, "", sep="\n", flush=True)

    def _check_design(self, design: Design, family: BoundModel) -> None:
        """Raise `JaxselError` unless `family` accepts the response of `design`, and `design` can encode --predict."""
        family.read_response(design)
        if self._new_data is not None:
            design.encode_rows(self._new_data, range(design.coding.term_count), groups=self._prediction.groups)

    def present_selection(self, selection: Selection, **resources: Any) -> None:
        """Print and write `selection` and the analyses that follow it. `resources` are keywords of the resampling."""
        with self._present(selection):
            if selection._has_weights:
                self._buffer.blocks += ["Summed weights:", selection.importance().to_frame()]
            average = self._add_average(selection)
            bootstrap = None
            # The report is written even if a later step fails, and includes `bootstrap` if that has been assigned.
            self._buffer.add_file(
                self._report_path, lambda path: selection.report(path, average=average, bootstrap=bootstrap)
            )
            if average is None:
                self._add_predictions(selection.best, "the best model")
            else:
                self._add_predictions(average, "the average")
            bootstrap = self._add_resampling(selection, **resources)

    def present_model(self, model: Model) -> None:
        """Print and write `model` and the analyses that follow it."""
        with self._present(model):
            self._buffer.add_file(self._report_path, model.report)
            self._add_predictions(model, "the model")
            self._add_resampling(model)

    def present_steps(self, steps: Steps) -> None:
        """Print and write `steps` and the analyses that follow them."""
        with self._present(steps):
            self._buffer.add_file(self._report_path, steps.report)
            self._add_predictions(steps.best, "the last model")
            self._add_resampling(steps)

    @contextmanager
    def _present(self, result: Selection | Model | Steps) -> Iterator[None]:
        """Print and write `result` and whatever the block adds to the buffer, even if the block fails."""
        self._buffer.blocks += result._build_text_blocks()
        self._buffer.add_main_tables(result._build_export_tables)
        try:
            yield
        finally:
            self._buffer.flush()

    def _add_average(self, selection: Selection) -> Average | None:
        """Buffer and return the average of `selection`, or None if it has no weights and no option asks for one."""
        options = self._averaging
        if not selection._has_weights and options == AveragingGroup():
            return None
        if any(limit is not None for limit in (options.delta, options.weight_set, options.top)):
            selection = selection.subset(delta=options.delta, weight=options.weight_set, top=options.top)
        if options.weighting == "stacking":
            average = selection.average("stacking", cv=self._resampling.create_cv())
        elif options.weighting == "bootstrap":
            average = selection.average("bootstrap", **self._resampling.to_bootstrap_keywords())
        else:
            average = selection.average(options.weighting)
        title = average._build_text_blocks()[0]
        self._buffer.blocks += [f"{title}.", *average._build_coefficient_blocks()]
        self._buffer.add_extra_tables(average._build_export_tables, options.averages)
        return average

    def _add_predictions(self, result: Model | Average, result_name: str) -> None:
        """Buffer the predictions of `result` for the rows of --predict, if there are any."""
        if self._new_data is None:
            return
        options = self._prediction
        predictions = result.predict(
            self._new_data, scale=options.scale, interval=options.interval, level=options.level, groups=options.groups
        )
        inputs = self._new_data.rename(columns={name: f"{name} (given)" for name in predictions.columns})
        table = pd.concat([inputs, predictions], axis=1)
        if not isinstance(table.index, pd.RangeIndex):
            table = flatten_table(table, "row")
        self._buffer.add_extra_tables(lambda: {"predictions": table}, options.predictions)

        is_written = options.predictions is not None or "predictions" in self._buffer.tables
        printed_rows = predictions.head(_MAX_PRINTED_PREDICTIONS) if is_written else predictions
        heading = f"Predictions of {result_name}, with {100 * options.level:g}% {options.interval} intervals:"
        self._buffer.blocks += [heading, printed_rows, *describe_excluded_weight(predictions)]
        if omitted_count := len(predictions) - len(printed_rows):
            self._buffer.blocks.append(f"... and {omitted_count:,} more.")

    def _add_resampling(
        self, result: Selection | Model | Steps, max_hours: float = DEFAULT_MAX_HOURS, **resources: Any
    ) -> Bootstrap | None:
        """Buffer the cross-validation and the bootstrap of `result` that the options request. Return the bootstrap."""
        options = self._resampling
        if options.cross_validate:
            validation = result.cross_validate(options.create_cv(), **resources)
            self._buffer.blocks += ["", "Cross-validation:", *validation._build_text_blocks()]
            errors = {"error": validation.error, "adjusted": validation.adjusted, "se": validation.se}
            self._buffer.add_extra_tables(lambda: {"cross_validation": pd.DataFrame([errors])})
        if not options.bootstrap:
            return None
        bootstrap = result.bootstrap(**options.to_bootstrap_keywords(), max_hours=max_hours, **resources)
        self._buffer.blocks += ["", *bootstrap._build_text_blocks()]
        self._buffer.add_extra_tables(bootstrap._build_export_tables)
        return bootstrap
