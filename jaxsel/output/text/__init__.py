"""Printouts for a terminal and for a notebook. The result classes compose theirs from these names."""

from __future__ import annotations

from jaxsel.output.text.blocks import Page, Printable, TextBlock
from jaxsel.output.text.descriptions import (
    SELECTED_MODEL_NOTE,
    describe_excluded_weight,
    describe_model_kind,
    describe_problem,
    describe_undetermined_coefficients,
    format_data_notes,
)
from jaxsel.output.text.formatting import format_count, format_number, join_terms
from jaxsel.output.text.tables import format_model_table, format_ranking, rename_colliding_columns

__all__ = [
    "SELECTED_MODEL_NOTE",
    "Page",
    "Printable",
    "TextBlock",
    "describe_excluded_weight",
    "describe_model_kind",
    "describe_problem",
    "describe_undetermined_coefficients",
    "format_count",
    "format_data_notes",
    "format_model_table",
    "format_number",
    "format_ranking",
    "join_terms",
    "rename_colliding_columns",
]
