"""Generate a simulation's replicates: new responses on one design, or on designs from a user's generator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsel.data.tables import to_data_frame
from jaxsel.design.design import Design
from jaxsel.design.source import SourceTable
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.batches import GeneratedDesigns, ReplicateBatch, SimulatedResponses, draw_seeded_batch
from jaxsel.fitting.replicates.responses import GeneratingParameters, sample_responses
from jaxsel.fitting.replicates.rows import select_design_rows
from jaxsel.runtime.seeds import create_generator
from jaxsel.solvers.likelihood import Outcome

TableGenerator = Callable[[np.random.Generator], Any]

_POOLED_TABLE_COUNT = 20


def pool_generated_tables(generator: TableGenerator, seed: int) -> tuple[pd.DataFrame, int]:
    """Return several tables from `generator` as one, which fixes the levels and scales, and their mean row count."""
    rng = create_generator(seed, "pooled tables")
    table, _ = _concatenate_tables([generator(rng) for _ in range(_POOLED_TABLE_COUNT)])
    return table, max(len(table) // _POOLED_TABLE_COUNT, 1)


def _concatenate_tables(tables: list[Any]) -> tuple[pd.DataFrame, Int[np.ndarray, " rows"]]:
    """Return `tables` as one data frame, and the index of the table that each row came from."""
    if all(map(_is_mapping_of_arrays, tables)):  # avoids the cost of a data frame for each
        row_counts = [len(next(iter(table.values()), [])) for table in tables]
        combined = to_data_frame({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})
    else:
        frames = [to_data_frame(table) for table in tables]
        row_counts = [len(frame) for frame in frames]
        combined = pd.concat(frames, ignore_index=True)
    return combined, np.repeat(np.arange(len(tables)), row_counts)


def _is_mapping_of_arrays(table: Any) -> bool:
    return isinstance(table, Mapping) and all(isinstance(column, np.ndarray) for column in table.values())


@dataclass(frozen=True)
class Simulator:
    """Draws replicates from `true_parameters`. Each depends only on `seed` and its index.

    Attributes:
        row_count: The typical number of rows in a replicate.
        generator: Returns a new table of predictors, or None to use the design of `problem` in every replicate.
        weight_column: The name of the generated tables' weights, if they have any.
    """

    problem: Problem
    true_parameters: GeneratingParameters
    seed: int
    row_count: int
    generator: TableGenerator | None
    weight_column: str | None

    def draw_batch(self, indices: range) -> ReplicateBatch:
        """Return the replicates with these `indices`."""
        draw = self._draw_responses if self.generator is None else self._draw_data_sets
        return draw_seeded_batch(draw, self.seed, indices, self.row_count)

    def _draw_responses(self, rng: np.random.Generator, replicate_count: int) -> ReplicateBatch:
        """Return `replicate_count` responses on the problem's design."""
        problem = self.problem
        outcome = sample_responses(problem, problem.design, problem.outcome, self.true_parameters, rng, replicate_count)
        return SimulatedResponses(outcome, False)

    def _draw_data_sets(self, rng: np.random.Generator, replicate_count: int) -> ReplicateBatch:
        """Return `replicate_count` generated designs, each with a response."""
        assert self.generator is not None
        table, replicate_of_table_row = _concatenate_tables([self.generator(rng) for _ in range(replicate_count)])
        combined_design = self._encode_table(table)
        replicate_of_row = replicate_of_table_row[combined_design.row_indices]
        boundaries = np.searchsorted(replicate_of_row, np.arange(1, replicate_count))
        row_indices = np.split(np.arange(len(replicate_of_row)), boundaries)
        designs = [select_design_rows(combined_design, rows) for rows in row_indices]
        data = [(design, self._draw_outcome(design, rng)) for design in designs]
        # A replicate's test rows are the next one's rows, which cost nothing more and are independent of it.
        last_test_design = designs[0] if replicate_count > 1 else self._encode_table(to_data_frame(self.generator(rng)))
        return GeneratedDesigns(data=data, test_designs=[*designs[1:], last_test_design])

    def _draw_outcome(self, design: Design, rng: np.random.Generator) -> Outcome:
        """Return one response at the rows of `design`."""
        template = Outcome(y=design.offset, weights=design.weights, trials=np.ones(len(design.x)))
        outcome = sample_responses(self.problem, design, template, self.true_parameters, rng, 1)
        return outcome._replace(y=outcome.y[0])

    def _encode_table(self, table: pd.DataFrame) -> Design:
        """Return the complete rows of `table` in the problem's coding. The offset is a placeholder for the response."""
        template = self.problem.design
        rows = template.encode_rows(table, range(self.problem.term_count), groups=True)
        if any((grouped_rows.codes < 0).any() for grouped_rows in rows.random):
            raise JaxselError("The generator must give its groups the same labels each time, such as 0, 1, 2 ...")
        if self.weight_column is None:
            weights = np.ones(len(rows.x))
        else:
            weights = table[self.weight_column].to_numpy(float)[rows.is_complete]
        random_blocks = [replace(block, fitted=grouped) for block, grouped in zip(template.random, rows.random)]
        return replace(
            template,
            x=rows.x,
            offset=rows.offset,
            response=rows.offset,
            weights=weights,
            index=pd.Index(np.arange(len(rows.x))),
            row_indices=np.flatnonzero(rows.is_complete),
            table=SourceTable(table),
            random=tuple(random_blocks),
            values={},
        )
