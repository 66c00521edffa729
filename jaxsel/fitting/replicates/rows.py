"""Restrict a design or a problem to some of its rows, which may repeat."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxsel.design.design import Design
from jaxsel.design.formula.values import Factor, Value
from jaxsel.design.random import GroupedRows, RandomBlock
from jaxsel.fitting.problem import Problem

RowIndices = Int[np.ndarray, " _selected"]  # of rows in a design
RowLabels = Int[np.ndarray, " _rows"]  # a non-negative code for each row, such as its group


def select_design_rows(
    design: Design, rows: RowIndices, clusters: RowLabels | None = None, draw_labels: RowLabels | None = None
) -> Design:
    """Return `design` at `rows`.

    Args:
        clusters: The cluster of each row of `design`, if whole clusters were drawn.
        draw_labels: For each of `rows`, the index of the draw that added it. Groups that are nested in `clusters`
            become new groups in each draw.
    """
    return replace(
        design,
        x=design.x[rows],
        weights=design.weights[rows],
        offset=design.offset[rows],
        index=design.index[rows],
        row_indices=design.row_indices[rows],
        response=_select_value_rows(design.response, rows),
        values={name: _select_value_rows(value, rows) for name, value in design.values.items()},
        random=tuple(_select_block_rows(block, rows, clusters, draw_labels) for block in design.random),
    )


def _select_value_rows(value: Value, rows: RowIndices) -> Value:
    if isinstance(value, Factor):
        return Factor(value.codes[rows], value.levels)
    return value[rows]


def _select_block_rows(
    block: RandomBlock, rows: RowIndices, clusters: RowLabels | None, draw_labels: RowLabels | None
) -> RandomBlock:
    """Return `block` at `rows`, with the groups that remain numbered from 0."""
    original_codes = block.fitted.codes[rows]
    group_keys = original_codes
    if clusters is not None and draw_labels is not None and is_nested(block.fitted.codes, clusters):
        group_keys = original_codes * (draw_labels.max() + 1) + draw_labels
    _, first_rows, codes = np.unique(group_keys, return_index=True, return_inverse=True)
    return replace(
        block,
        groups=block.groups[original_codes[first_rows]],
        fitted=GroupedRows(codes=codes, z=block.fitted.z[rows]),
    )


def select_problem_rows(problem: Problem, rows: RowIndices) -> Problem:
    """Return `problem` at `rows`, with a solver that does not depend on the fit to all rows."""
    return problem.with_data(select_design_rows(problem.design, rows), problem.outcome.select(rows))


def is_nested(finer: RowLabels, coarser: RowLabels) -> bool:
    """Return whether each group of `finer` lies within one group of `coarser`."""
    pair_keys = finer * (coarser.max() + 1) + coarser
    return len(np.unique(pair_keys)) == len(np.unique(finer))


def find_outermost_groups(design: Design) -> RowLabels:
    """Return the coarsest grouping of `design` in which the grouping with the most groups is nested."""
    groupings = sorted((block.fitted.codes for block in design.random), key=np.max)
    finest = groupings[-1]
    return next(grouping for grouping in groupings if is_nested(finest, grouping))
