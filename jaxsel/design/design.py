"""Build the global model's design: one set of rows and one matrix that all candidate models share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxsel.data import metadata
from jaxsel.data.rows import CompleteRows, check_columns, is_identifier
from jaxsel.data.tables import to_data_frame
from jaxsel.design.coding import Coding, build_coding
from jaxsel.design.encoder import Encoder
from jaxsel.design.formula.column_names import list_column_suffixes
from jaxsel.design.formula.evaluate import TransformStates, evaluate, find_columns
from jaxsel.design.formula.syntax import Node
from jaxsel.design.formula.terms import Formula, RandomTerm, read_formula
from jaxsel.design.formula.values import Factor, Value, to_factor
from jaxsel.design.inflation import InflatedFormula, build_inflated_coding, expand_inflation
from jaxsel.design.random import GroupedRows, RandomBlock, build_random_block
from jaxsel.design.source import SourceTable
from jaxsel.errors import JaxselError, format_list, format_row_name

MAX_CELLS = 2_000_000_000


class PredictionRows(NamedTuple):
    """Encoded rows to predict at. `x`, `offset` and `random` cover only the entries of `index` that `is_complete`."""

    x: Float[np.ndarray, "rows columns"]
    offset: Float[np.ndarray, " rows"]
    index: pd.Index
    is_complete: Bool[np.ndarray, " input_rows"]
    random: list[GroupedRows]


@dataclass(frozen=True)
class Design:
    """A formula evaluated on the complete rows of a table.

    Attributes:
        encoder: Builds the same columns for new rows.
        x: The columns of every term, in each of its codings.
        response: The response, before the family validates and encodes it.
        weights: The prior weights.
        offset: The sum of the formula's offsets.
        index: The rows' labels in the user's table.
        row_indices: The rows' positions in that table.
        table: That table, for options that name another of its columns.
        source_columns: The names of the columns that the formula reads.
        dropped_row_count: The number of the table's rows that were excluded.
        notes: Remarks on the data, for printouts.
        random: One block for each random term.
        values: The variables' values. They are kept only if a factor is in an interaction, so that contrasts matter.
        date_columns: Those of `source_columns` that hold dates.
    """

    encoder: Encoder
    x: Float[np.ndarray, "rows columns"]
    response: Value
    weights: Float[np.ndarray, " rows"]
    offset: Float[np.ndarray, " rows"]
    index: pd.Index
    row_indices: Int[np.ndarray, " rows"]
    table: SourceTable
    source_columns: frozenset[str]
    dropped_row_count: int
    notes: tuple[str, ...]
    random: tuple[RandomBlock, ...]
    values: dict[str, Value]
    date_columns: frozenset[str] = frozenset()

    @property
    def formula(self) -> Formula:
        return self.encoder.formula

    @property
    def coding(self) -> Coding:
        return self.encoder.coding

    def format_row_name(self, row: int) -> str:
        """Describe the design's `row` by its number and label in the user's table."""
        return format_row_name(int(self.row_indices[row]), self.index[row])

    def encode_rows(
        self, newdata: Any, terms: Sequence[int], slopes: bool = False, groups: bool = False
    ) -> PredictionRows:
        """Return the design's columns for `newdata`, or for the fitted rows if it is None.

        `newdata` needs the variables of `terms` and of the offsets. With `slopes` it also needs those of the random
        slopes, and with `groups` those of the random slopes and the groups.
        """
        blocks = self.random if slopes or groups else ()
        if newdata is None:
            return self._get_fitted_rows(blocks, groups)

        table = to_data_frame(newdata)
        variables = self.formula.list_variables(terms)
        nodes = [
            *(self.formula.variables[name] for name in variables),
            *self.formula.offsets,
            *_list_random_nodes([block.term for block in blocks], groups),
        ]
        columns = find_columns(nodes, self.source_columns)
        check_columns(table, columns, " in the new data")
        rows = CompleteRows(table, columns, date_columns=self.date_columns)
        if len(rows):
            x = self.encoder.build_matrix(self.encoder.evaluate_variables(variables, rows), len(rows))
            offset = self.encoder.evaluate_offset(rows)
            random = [block.encode_rows(rows, groups) for block in blocks]
        else:
            x = self.x[:0]
            offset = self.offset[:0]
            random = [GroupedRows(codes=block.fitted.codes[:0], z=block.fitted.z[:0]) for block in blocks]
        return PredictionRows(x=x, offset=offset, index=table.index, is_complete=rows.is_complete, random=random)

    def _get_fitted_rows(self, blocks: Sequence[RandomBlock], groups: bool) -> PredictionRows:
        """Return the fitted rows with the random `blocks`. Without `groups`, every row is in an unseen group."""
        random = [GroupedRows(codes=np.where(groups, block.fitted.codes, -1), z=block.fitted.z) for block in blocks]
        is_complete = np.ones(len(self.x), bool)
        return PredictionRows(x=self.x, offset=self.offset, index=self.index, is_complete=is_complete, random=random)


def build_design(
    text: str, data: Any, weights: Any = None, within: np.ndarray | None = None, zero_inflation: Any = None
) -> Design:
    """Evaluate the formula `text` on the rows of `data` that have every variable and a weight.

    `weights` and `zero_inflation` are the user's arguments. The mask `within` restricts the rows further.
    """
    table = to_data_frame(data)
    notes: list[str] = list(table.attrs.get(metadata.NOTES, []))
    formula = read_formula(text, lambda excluded_columns: _expand_dot(table, excluded_columns, notes))
    formula = expand_inflation(formula, zero_inflation)
    prior_weights = _read_weights(table, weights)
    is_eligible = ~np.isnan(prior_weights)
    if within is not None:
        is_eligible &= within
    rows = _select_complete_rows(table, formula, is_eligible)

    transform_states: TransformStates = {}
    values = _evaluate_variables(formula, rows, transform_states)
    encoder = _create_encoder(formula, values, rows, transform_states)
    x = encoder.build_matrix(values, len(rows))
    random = tuple(_encode_random_term(term, rows, transform_states) for term in formula.random)
    notes.extend(_describe_similar_levels(encoder, random))
    return Design(
        encoder=encoder,
        x=x,
        response=_evaluate_response(formula, rows, transform_states),
        weights=prior_weights[rows.is_complete],
        offset=encoder.evaluate_offset(rows),
        index=rows.index.copy(deep=True),
        row_indices=rows.row_indices,
        table=SourceTable(table),
        source_columns=frozenset(rows.columns),
        dropped_row_count=len(table) - len(rows),
        notes=tuple(dict.fromkeys(notes)),
        random=random,
        values=_copy_values(values) if _has_factor_in_interaction(encoder) else {},
        date_columns=rows.find_date_columns(),
    )


def _expand_dot(table: pd.DataFrame, excluded_columns: set[str], notes: list[str]) -> list[str]:
    """Return the columns of `table` that `.` stands for, and append any omitted row identifiers to `notes`."""
    columns = [name for name in table.columns if name not in excluded_columns]
    check_columns(table, columns)
    unparsed_dates = table.attrs.get(metadata.DATE_ERRORS, {})
    identifiers = [name for name in columns if name not in unparsed_dates and is_identifier(name, table[name])]
    if identifiers:
        notes.append(f"`.` leaves out {format_list(identifiers)}, which only names the rows.")
    return [name for name in columns if name not in identifiers]


def _read_weights(table: pd.DataFrame, weights: Any) -> Float[np.ndarray, " table_rows"]:
    """Return one weight for each row of `table`, or NaN where it is missing. `weights` may name a column."""
    if weights is None:
        return np.ones(len(table))
    if isinstance(weights, str):
        check_columns(table, [weights], " in `weights`")
        weights = table[weights]
    if np.shape(weights) != (len(table),):
        raise JaxselError(f"`weights` must name a column or hold one number for each of the {len(table)} rows.")
    if isinstance(weights, pd.Series) and weights.index.is_unique and table.index.isin(weights.index).all():
        weights = weights.reindex(table.index)
    cells = pd.Series(np.asarray(weights))
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    is_invalid = cells.notna().to_numpy() & ~((numbers >= 0) & (numbers < np.inf))
    if is_invalid.any():
        row = int(np.argmax(is_invalid))
        row_name = format_row_name(row, table.index[row])
        raise JaxselError(f"`weights` must be finite and not negative, but {row_name} has {cells[row]}.")
    return numbers


def _select_complete_rows(
    table: pd.DataFrame, formula: Formula, is_eligible: Bool[np.ndarray, " table_rows"]
) -> CompleteRows:
    """Return the rows of `table` that are `is_eligible` and have every variable of `formula`. There must be one."""
    nodes = [
        formula.response,
        *(formula.variables[name] for name in formula.list_variables()),
        *formula.offsets,
        *_list_random_nodes(formula.random, groups=True),
    ]
    rows = CompleteRows(table, find_columns(nodes, table.columns), is_eligible)
    check_columns(table, find_columns(formula.variables.values(), table.columns))  # also those that `-` removed
    if not len(rows):
        empty_columns = [name for name in rows.columns if table[name].isna().all()] if len(table) else []
        cause = f" These hold no values: {format_list(empty_columns)}." if empty_columns else ""
        raise JaxselError(f"None of the data's {len(table)} rows has a value for every variable of the formula.{cause}")
    return rows


def _list_random_nodes(terms: Sequence[RandomTerm], groups: bool) -> list[Node]:
    """Return the expressions of the slopes of the random `terms` and, with `groups`, of their grouping variables."""
    nodes = [term.effects.variables[name] for term in terms for name in term.effects.list_variables()]
    if groups:
        nodes.extend(node for term in terms for node in term.group.values())
    return nodes


def _evaluate_response(formula: Formula, rows: CompleteRows, transform_states: TransformStates) -> Value:
    response = evaluate(formula.response, rows, transform_states)
    return response.sort_ignoring_case().drop_unused_levels() if isinstance(response, Factor) else response.copy()


def _evaluate_variables(formula: Formula, rows: CompleteRows, transform_states: TransformStates) -> dict[str, Value]:
    """Return the variables of the terms of `formula` at `rows`. A logical vector becomes a factor."""
    values = {}
    for name in formula.list_variables():
        value = evaluate(formula.variables[name], rows, transform_states)
        if isinstance(value, Factor):
            value = value.drop_unused_levels()
            if len(value.levels) < 2:
                raise JaxselError(f"{name} has only one level, {value.levels[0]!r}, in the rows used. Leave it out.")
        elif value.dtype == bool and value.ndim == 1:
            value = to_factor(value).recode(["FALSE", "TRUE"])
        values[name] = value
    return values


def _create_encoder(
    formula: Formula, values: dict[str, Value], rows: CompleteRows, transform_states: TransformStates
) -> Encoder:
    """Return the encoder of `formula`, whose variables have `values` at `rows`."""
    levels = {}
    suffixes: dict[str, Sequence[str]] = {}
    for name, value in values.items():
        if isinstance(value, Factor):
            levels[name] = value.levels
            suffixes[name] = value.levels
        else:
            column_count = value.size // len(value)
            suffixes[name] = list_column_suffixes(formula.variables[name], column_count, rows, transform_states)
    if isinstance(formula, InflatedFormula):
        coding = build_inflated_coding(formula, suffixes, set(levels))
    else:
        coding = build_coding(formula, suffixes, set(levels))
    if len(rows) * len(coding.names) > MAX_CELLS:
        size = f"{len(rows):,} rows by {len(coding.names):,} columns"
        raise JaxselError(f"{size} is over the limit of {MAX_CELLS:,} cells.")
    return Encoder(formula=formula, coding=coding, levels=levels, transform_states=transform_states)


def _encode_random_term(term: RandomTerm, rows: CompleteRows, transform_states: TransformStates) -> RandomBlock:
    values = _evaluate_variables(term.effects, rows, transform_states)
    encoder = _create_encoder(term.effects, values, rows, transform_states)
    z = encoder.build_matrix(values, len(rows))[:, : encoder.coding.global_column_count]
    return build_random_block(term, encoder, z, rows)


def _has_factor_in_interaction(encoder: Encoder) -> bool:
    return any(len(term) > 1 and encoder.levels.keys() & term for term in encoder.formula.terms)


def _copy_values(values: dict[str, Value]) -> dict[str, Value]:
    """Return `values` with copies of the arrays, which may be views of the user's table."""
    return {name: value if isinstance(value, Factor) else value.copy() for name, value in values.items()}


def _describe_similar_levels(encoder: Encoder, random: Sequence[RandomBlock]) -> list[str]:
    """Return a note for each factor of `encoder` or grouping of `random` whose levels differ only in case or spaces."""
    group_levels = {
        name: tuple(levels) for block in random for name, levels in zip(block.term.group, block.groups.levels)
    }
    notes = []
    for name, levels in (encoder.levels | group_levels).items():
        normalized_levels = ["".join(level.split()).casefold() for level in levels]
        counts = Counter(normalized_levels)
        similar = [repr(level) for level, normalized in zip(levels, normalized_levels) if counts[normalized] > 1]
        if similar:
            notes.append(
                f"Levels of {name} differ only in case or spacing, and are kept apart: {format_list(similar)}."
            )
    return notes
