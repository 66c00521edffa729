"""Encode the groups and columns of random-effects terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxsel.data.rows import CompleteRows
from jaxsel.design.encoder import Encoder
from jaxsel.design.formula.evaluate import TransformStates, evaluate
from jaxsel.design.formula.syntax import Node
from jaxsel.design.formula.terms import RandomTerm
from jaxsel.design.formula.values import to_factor
from jaxsel.errors import JaxselError

_MIN_COLUMN_SCALE = 1e-300  # avoids dividing a column of zeros by zero


class GroupedRows(NamedTuple):
    """This holds each row's group code (-1 for an unseen group) and its random-effects columns `z`."""

    codes: Int[np.ndarray, " rows"]
    z: Float[np.ndarray, "rows effects"]


@dataclass(frozen=True)
class RandomBlock:
    """This holds a random term's encoder, its distinct `groups`, and its encoding of the `fitted` rows."""

    term: RandomTerm
    encoder: Encoder
    groups: pd.MultiIndex  # of the grouping variables' levels
    fitted: GroupedRows

    @property
    def names(self) -> list[str]:
        return self.encoder.coding.names[: self.fitted.z.shape[1]]

    def encode_rows(self, rows: CompleteRows, with_groups: bool) -> GroupedRows:
        """Encode new `rows`. Unless `with_groups`, each row is treated as coming from an unseen group."""
        values = self.encoder.evaluate_variables(self.term.effects.list_variables(), rows)
        z = self.encoder.build_matrix(values, len(rows))[:, : self.fitted.z.shape[1]]
        if not with_groups:
            return GroupedRows(codes=np.full(len(rows), -1), z=z)
        row_groups = _evaluate_groups(self.term.group, rows, self.encoder.transform_states)
        return GroupedRows(codes=self.groups.get_indexer(row_groups), z=z)


def build_random_block(term: RandomTerm, encoder: Encoder, z: np.ndarray, rows: CompleteRows) -> RandomBlock:
    """Group `rows` by the variables of `term`, and check that its columns `z` are estimable."""
    groups = _evaluate_groups(term.group, rows, encoder.transform_states)
    _, first_rows, codes = np.unique(np.column_stack(groups.codes), axis=0, return_index=True, return_inverse=True)
    if len(first_rows) < 2:
        raise JaxselError(f"{term.label} needs several groups, but {term.group_label} has one in the rows used.")
    if not z.shape[1] or not _has_full_column_rank(z):
        raise JaxselError(f"The effects of {term.label} are missing, constant or redundant in the rows used.")
    fitted = GroupedRows(codes=codes.ravel(), z=z)
    return RandomBlock(term=term, encoder=encoder, groups=groups[first_rows], fitted=fitted)


def _has_full_column_rank(z: np.ndarray) -> bool:
    """Return whether the columns of `z` are linearly independent, whatever their units."""
    column_scales = np.maximum(np.abs(z).max(axis=0), _MIN_COLUMN_SCALE)
    return bool(np.linalg.matrix_rank(z / column_scales) == z.shape[1])


def _evaluate_groups(variables: dict[str, Node], rows: CompleteRows, states: TransformStates) -> pd.MultiIndex:
    """Return each row's combination of the levels of `variables`."""
    factors = [to_factor(evaluate(node, rows, states, categorical=True)) for node in variables.values()]
    return pd.MultiIndex([factor.levels for factor in factors], [factor.codes for factor in factors])
