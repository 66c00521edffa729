"""The sentences that printouts share. Those that depend on the model class take their phrases from its `BoundModel`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pandas as pd

from jaxsel.fitting.problem import Problem
from jaxsel.output.text.blocks import TextBlock
from jaxsel.output.text.formatting import format_count

SELECTION_BIAS_WARNING = (
    "This model was selected on these data. Its p-values and intervals ignore that, and are too optimistic."
)
SELECTED_MODEL_NOTE = (
    f"{SELECTION_BIAS_WARNING} For valid ones use the selection's split(), simultaneous() or bootstrap()."
)
UNDETERMINED_PREFIX = "NaN: "

# Overdispersion is reported if Pearson's dispersion exceeds both of these limits.
_MIN_REPORTED_DISPERSION = 1.5
_MIN_DISPERSION_Z_SCORE = 3  # standard deviations above 1
_DEFAULT_OVERDISPERSION_REMEDY = "criterion='QAICc'"


def describe_model_kind(problem: Problem) -> str:
    """Return a title for the models of `problem`, such as "GLM (poisson, log link)"."""
    is_mixed = bool(problem.design.random)
    if not problem.capabilities.is_least_squares:
        abbreviation = "GLMM" if is_mixed else "GLM"
        return f"{abbreviation} ({problem.family.describe().distribution}, {problem.link.name} link)"
    if is_mixed:
        return f"Linear mixed model, by {'REML' if problem.reml else 'maximum likelihood'}"
    return "Linear model"


def describe_problem(problem: Problem, formula: str, overdispersion: bool = True) -> list[TextBlock]:
    """Return the header of a printout for `problem`: its kind and `formula`, its rows, and any notes.

    If `overdispersion` is true, the notes include the result of checking the global model for overdispersion.
    """
    blocks: list[TextBlock] = [f"{describe_model_kind(problem)}: {formula}", _describe_rows(problem)]
    if problem.dispersion is not None:
        blocks.append(f"Dispersion (c-hat): {problem.dispersion:.4g}")
    blocks += format_data_notes(problem)
    if overdispersion and _is_overdispersed(problem):
        blocks.append(f"Note: {_describe_overdispersion(problem)}")
    binary_note = problem.family.describe().binary_note
    if binary_note and problem.is_binary:
        blocks.append(f"Note: {binary_note}")
    return blocks


def _describe_rows(problem: Problem) -> str:
    design = problem.design
    description = f"Rows: {problem.row_count:,} used"
    if design.dropped_row_count:
        description += f", {design.dropped_row_count:,} dropped for missing values"
    if zero_weight_count := len(design.x) - problem.row_count:
        description += f", {zero_weight_count:,} with weight 0"
    group_counts = {block.term.group_label: len(block.groups) for block in design.random}
    for group_label, group_count in group_counts.items():
        description += f"; {group_count:,} groups of {group_label}"
    return description


def format_data_notes(*problems: Problem) -> list[TextBlock]:
    """Return the notes on how `problems` were read and fitted, such as the success level, without duplicates."""
    notes = [note for problem in problems for note in (*problem.design.notes, problem.outcome.note)]
    notes += [problem.describe_quadrature() for problem in problems]
    return [f"Note: {note}" for note in dict.fromkeys(notes) if note]


def _is_overdispersed(problem: Problem) -> bool:
    """Return whether the global model of `problem` has overdispersion that the analysis does not allow for."""
    if not problem.capabilities.allows_overdispersion or problem.dispersion is not None or problem.is_binary:
        return False
    residual_df = problem.row_count - len(problem.design.coding.names)
    if residual_df < 1:
        return False
    null_sd = math.sqrt(2 / residual_df)  # of a chi-squared variable divided by its degrees of freedom
    return bool(problem.pearson_dispersion > max(_MIN_REPORTED_DISPERSION, 1 + _MIN_DISPERSION_Z_SCORE * null_sd))


def _describe_overdispersion(problem: Problem) -> str:
    remedy = problem.family.describe().overdispersion_remedy or _DEFAULT_OVERDISPERSION_REMEDY
    return (
        f"The data are overdispersed (c-hat = {problem.pearson_dispersion:.3g} with all terms), so standard errors "
        f"are too small and large models are favoured. Consider {remedy}."
    )


def describe_undetermined_coefficients(estimates: pd.Series, problems: Sequence[Problem]) -> list[TextBlock]:
    """Return a sentence on why some `estimates` are NaN, if any are. Their index names coefficients of `problems`."""
    undetermined_names = estimates.index[estimates.isna()]
    if undetermined_names.empty:
        return []
    secondary_scales = dict.fromkeys(
        predictor.scale
        for problem in problems
        for predictor in problem.family.predictors[1:]
        if undetermined_names.str.startswith(f"{predictor.name}_").any()
    )
    causes = "it is aliased, or infinite under separation"
    causes += "".join(f" or where {scale} vanishes" for scale in secondary_scales)
    return [f"{UNDETERMINED_PREFIX}these data do not determine the coefficient ({causes})."]


def describe_best_models(shown_count: int, model_count: int) -> str:
    """Return a noun phrase for the best `shown_count` of `model_count` models."""
    if shown_count < model_count:
        return f"the best {shown_count:,} of {model_count:,} models"
    return f"the {format_count(model_count, 'model')}"


def describe_excluded_weight(table: pd.DataFrame) -> list[str]:
    """Return a sentence on the models that were left out of the averages in `table`, if there are any."""
    weight = table.attrs.get("excluded_weight")
    if not weight:
        return []
    return [f"Models that cannot estimate a quantity are left out of its average. They hold up to {weight:.2g} of it."]
