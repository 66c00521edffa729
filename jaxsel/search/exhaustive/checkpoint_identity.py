"""The values that identify a search, and that must match for a checkpoint to resume.

The keys are part of the file format. They also name the difference in the error message.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxsel.fitting.problem import Problem
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.criteria import Criterion, InformationCriterion

_MODEL_KEY = "family or link"
_DATA_KEY = "data set"
_DATA_TOLERANCE = 1e-9  # relative and absolute
_ESTIMATE_TOLERANCE = 1e-6  # likewise, for the other arrays, which may come from iterative fits
_PROJECTION_FREQUENCIES = (2.399963229728653, 0.7548776662466927)  # radians per row


class Identity(NamedTuple):
    """The identity of a search. `quadrature_points` is separate, because a difference in it may allow resuming."""

    entries: dict[str, Any]
    quadrature_points: int  # 1 is the Laplace approximation, or an exact likelihood

    def encode(self) -> dict[str, Any]:
        """Return the stored form, in which a point count above 1 follows the family and the link."""
        if self.quadrature_points == 1:
            return self.entries
        return self.entries | {_MODEL_KEY: [*self.entries[_MODEL_KEY], self.quadrature_points]}

    @staticmethod
    def decode(stored: dict[str, Any]) -> "Identity":
        """Return the identity whose `encode` gave `stored`."""
        family, link, *point_counts = stored[_MODEL_KEY]
        return Identity(
            entries=stored | {_MODEL_KEY: [family, link]},
            quadrature_points=point_counts[0] if point_counts else 1,
        )

    def find_mismatch(self, stored: "Identity") -> str | None:
        """Return the key of the first entry that differs in `stored`, or None if all match."""
        for key, value in self.entries.items():
            tolerance = _DATA_TOLERANCE if key == _DATA_KEY else _ESTIMATE_TOLERANCE
            if not _is_match(stored.entries[key], value, tolerance):
                return key
        return None


def build_identity(
    problem: Problem, criterion: Criterion, constraints: Constraints, log_prior: np.ndarray | None, keep: int
) -> Identity:
    """Return the identity of the search of `problem` under `constraints` for the best `keep` models."""
    design = problem.design
    outcome_columns = np.c_[problem.outcome.y, problem.outcome.weights, design.offset]
    random_columns = [np.c_[block.fitted.codes, block.fitted.z] for block in design.random]
    # Any other criterion may contain a user's function, which can only be identified by its values.
    probe_fits = [] if isinstance(criterion, InformationCriterion) else [problem.empty_fit, problem.global_fit]
    relations = (constraints.requires, constraints.excludes, constraints.is_fixed)
    relation_indices = [np.argwhere(relation).tolist() for relation in relations]
    entries = {
        "formula": [design.formula.format_text(), problem.specification.zero_inflation],
        _MODEL_KEY: [problem.family.name, problem.specification.link],
        "number of rows": len(design.x),
        "set of columns": design.coding.names,
        _DATA_KEY: _compute_fingerprint([design.x, outcome_columns, *random_columns]),
        "dispersion": np.array([problem.dispersion or 0]),
        "criterion": criterion.name,
        "criterion setting": np.array([criterion.score(problem, fits)[0] for fits in probe_fits]),
        "set of constraints": [*relation_indices, constraints.min_terms, constraints.max_terms],
        "prior": np.zeros(0) if log_prior is None else log_prior,
        "`keep`": keep,
    }
    return Identity(entries=entries, quadrature_points=problem.quadrature_points)


def _compute_fingerprint(matrices: list[np.ndarray]) -> np.ndarray:
    """Return the first value, the standard deviation and two projections of each column of `matrices`.

    A hash would depend on the last bit of functions such as `log`, which differs between machines.
    """
    projection = np.cos(np.arange(len(matrices[0])) * np.array(_PROJECTION_FREQUENCIES)[:, None])
    fingerprint = []
    for matrix in matrices:
        for column in matrix.T:
            scale = column.std() or 1
            projected = projection @ ((column - column[0]) / scale)
            fingerprint.append([np.arcsinh(column[0] / scale), np.log(scale), *projected])
    return np.array(fingerprint)


def _is_match(stored: Any, current: Any, tolerance: float) -> bool:
    if not isinstance(current, np.ndarray):
        return bool(stored == current)
    if np.shape(stored) != current.shape:
        return False
    return np.allclose(stored, current, rtol=tolerance, atol=tolerance, equal_nan=True)
