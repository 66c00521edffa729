"""Build a design's columns from rows, the same way for the fitted data and for new data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxsel.data.rows import CompleteRows
from jaxsel.design.coding import Coding
from jaxsel.design.formula.evaluate import TransformStates, evaluate
from jaxsel.design.formula.syntax import format_node
from jaxsel.design.formula.terms import Formula
from jaxsel.design.formula.values import Factor, Value, to_factor
from jaxsel.errors import JaxselError, create_unknown_name_error


@dataclass(frozen=True)
class Encoder:
    """This holds what encoding new rows needs: the coding, and the fitted levels and transform constants."""

    formula: Formula
    coding: Coding
    levels: dict[str, tuple[str, ...]]
    transform_states: TransformStates

    def build_matrix(
        self, values: Mapping[str, Value], row_count: int, to_zero: bool = False
    ) -> Float[np.ndarray, "rows columns"]:
        """Return the design matrix, with zeros for each term that has a variable missing from `values`.

        With `to_zero`, factors get sum-to-zero contrasts in place of treatment contrasts.
        """
        matrix = np.zeros((row_count, len(self.coding.names)), order="F")
        matrix[:, : self.coding.has_intercept] = 1
        for block, start in zip(self.coding.blocks, self.coding.starts):
            if all(name in values for name in block.variables):
                encodings = [
                    _encode_variable(values[name], name in block.all_level_factors, to_zero) for name in block.variables
                ]
                matrix[:, start : start + len(block.names)] = _multiply_columns(encodings, row_count)
        return matrix

    def evaluate_offset(self, rows: CompleteRows) -> Float[np.ndarray, " rows"]:
        """Return the sum of the formula's offsets for each of `rows`."""
        total = np.zeros(len(rows))
        for node in self.formula.offsets:
            value = evaluate(node, rows, self.transform_states)
            if isinstance(value, Factor) or value.size != len(rows):
                raise JaxselError(f"{format_node(node)} must be one column of numbers.")
            total += value.ravel()
        return total

    def evaluate_variables(self, variables: Sequence[str], rows: CompleteRows) -> dict[str, Value]:
        """Evaluate `variables` on new `rows`, requiring the types and levels that they were fitted with."""
        values = {}
        for name in variables:
            value = evaluate(self.formula.variables[name], rows, self.transform_states, categorical=name in self.levels)
            if name in self.levels:
                value = _recode_to_fitted_levels(to_factor(value), self.levels[name], name, rows)
            elif isinstance(value, Factor):
                raise JaxselError(f"{name} was fitted as numbers, but the new data hold text: {value.levels[0]!r}.")
            values[name] = value
        return values


def _encode_variable(value: Value, has_all_levels: bool, sum_to_zero: bool) -> np.ndarray:
    """Return the columns of `value`. A factor omits its first level unless `has_all_levels`."""
    if not isinstance(value, Factor):
        return value if value.ndim == 2 else value[:, None]
    first_level = 0 if has_all_levels else 1
    indicators = value.codes[:, None] == np.arange(first_level, len(value.levels))
    if sum_to_zero and not has_all_levels:
        return indicators.astype(float) - (value.codes[:, None] == 0)
    return indicators


def _multiply_columns(matrices: list[np.ndarray], row_count: int) -> np.ndarray:
    """Return the row-wise Kronecker product of `matrices`, in which the first one's columns vary fastest."""
    if not matrices:
        return np.ones((row_count, 1))
    product = matrices[0]
    for matrix in matrices[1:]:
        column_count = matrix.shape[1] * product.shape[1]
        product = (matrix[:, :, None] * product[:, None]).reshape(row_count, column_count)
    return product


def _recode_to_fitted_levels(factor: Factor, levels: tuple[str, ...], name: str, rows: CompleteRows) -> Factor:
    """Recode `factor` to `levels`, raising `JaxselError` for a level that was not fitted."""
    recoded = factor.recode(levels)
    if (recoded.codes < 0).any():
        row = int(np.argmin(recoded.codes))
        raise create_unknown_name_error(
            "level", factor.get_labels()[row], levels, f" of {name} in {rows.format_row_name(row)} of the new data"
        )
    return recoded
