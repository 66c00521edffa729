"""Validate the options that are used only after a search, so that an error is reported before it starts."""

from itertools import combinations
from pathlib import Path

from jaxsel.cli.options import AveragingGroup, OutputGroup, PredictionGroup
from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.inference.intervals import compute_critical_value
from jaxsel.fitting.prediction.means import SCALES
from jaxsel.output.export import TABLE_SUFFIXES
from jaxsel.output.files import REPORT_SUFFIXES, check_output_path


def check_option_values(prediction: PredictionGroup, averaging: AveragingGroup) -> None:
    """Raise `JaxselError` if a value in `prediction` or `averaging` is invalid or has no effect."""
    if prediction.predict is None and prediction != PredictionGroup():
        raise JaxselError("The options for predictions need --predict, with a file of rows to predict for.")
    check_choice("scale", prediction.scale, SCALES)
    check_choice("interval", prediction.interval, ["confidence", "prediction"])
    check_choice("weighting", averaging.weighting, ["criterion", "stacking", "jackknife", "bootstrap"])
    compute_critical_value(prediction.level)  # it validates the level


def check_paths(
    data_path: Path,
    output_options: OutputGroup,
    averaging: AveragingGroup,
    prediction: PredictionGroup,
    checkpoint_path: Path | None,
) -> None:
    """Raise `JaxselError` if an output path is not writable, or is the same file as an input or another output."""
    output_paths = {
        option: check_output_path(path, suffixes)
        for option, path, suffixes in [
            ("--output", output_options.output, TABLE_SUFFIXES),
            ("--averages", averaging.averages, TABLE_SUFFIXES),
            ("--predictions", prediction.predictions, TABLE_SUFFIXES),
            ("--report", output_options.report, REPORT_SUFFIXES),
        ]
        if path is not None
    }
    if checkpoint_path is not None:
        output_paths["--checkpoint"] = checkpoint_path
    for (option, path), (other_option, other_path) in combinations(output_paths.items(), 2):
        if _is_same_file(path, other_path):
            raise JaxselError(f"{option} would overwrite {other_option} {other_path}.")
    for option, path in output_paths.items():
        for input_path in (data_path, prediction.predict):
            if input_path is not None and _is_same_file(path, input_path):
                raise JaxselError(f"{option} would overwrite the data file {input_path}.")


def _is_same_file(first_path: Path, second_path: Path) -> bool:
    first_path = first_path.expanduser()
    second_path = second_path.expanduser()
    if first_path.exists() and second_path.exists():
        return first_path.samefile(second_path)
    return first_path.resolve() == second_path.resolve()
