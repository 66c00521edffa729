"""A mixed model's variance components and conditional modes, as tables."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.design.random import RandomBlock
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import ParameterEstimates


def tabulate_variance_components(problem: Problem, estimates: ParameterEstimates) -> pd.DataFrame:
    """Return the variances, standard deviations and correlations in one fit's `estimates`, by group and effect."""
    factor_entries, _ = _get_random_estimates(problem, estimates)
    rows = []
    for block, (covariance,) in zip(problem.design.random, problem.structure.compute_covariances(factor_entries)):
        rows += _list_effect_rows(block, covariance)
    if problem.capabilities.has_normal_errors:
        variance = estimates.dispersion[0]
        rows.append({"group": "Residual", "effect": "", "variance": variance, "sd": np.sqrt(variance)})
    return pd.DataFrame(rows).set_index(["group", "effect"])


def tabulate_conditional_modes(problem: Problem, estimates: ParameterEstimates) -> dict[str, pd.DataFrame]:
    """Return the conditional modes in one fit's `estimates`: for each grouping, a table of groups by effects."""
    factor_entries, spherical_modes = _get_random_estimates(problem, estimates)
    modes_by_term = problem.structure.compute_modes(factor_entries, spherical_modes)
    tables_by_grouping: dict[str, list[pd.DataFrame]] = {}
    for block, (modes,) in zip(problem.design.random, modes_by_term):
        grouping = block.term.group_label
        index = pd.Index(block.groups.map(":".join), name=grouping)
        tables_by_grouping.setdefault(grouping, []).append(pd.DataFrame(modes[: len(index)], index, block.names))
    return {grouping: pd.concat(tables, axis=1) for grouping, tables in tables_by_grouping.items()}


def _get_random_estimates(problem: Problem, estimates: ParameterEstimates) -> tuple[np.ndarray, np.ndarray]:
    """Return the `factor_entries` and `modes` of `estimates`, or raise if `problem` has no random term."""
    if estimates.factor_entries is None or estimates.modes is None:
        raise JaxselError(f"{problem.design.formula.format_text()} has no random term, such as (1 | group).")
    return estimates.factor_entries, estimates.modes


def _list_effect_rows(block: RandomBlock, covariance: Float[np.ndarray, "effects effects"]) -> list[dict[str, Any]]:
    """Return a table row for each effect of `block`, with its correlations with the earlier ones in `covariance`."""
    sd = np.sqrt(np.diagonal(covariance))
    with np.errstate(invalid="ignore"):
        correlation = covariance / np.outer(sd, sd)
    rows = []
    for index, name in enumerate(block.names):
        row = {"group": block.term.group_label, "effect": name, "variance": sd[index] ** 2, "sd": sd[index]}
        if block.term.is_correlated:
            for earlier_name, value in zip(block.names[:index], correlation[index]):
                row[f"correlation with {earlier_name}"] = value
        rows.append(row)
    return rows
