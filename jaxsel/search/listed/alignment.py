"""Match the terms and coefficients of models that have different designs."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxsel.fitting.averaging.estimates import Estimate
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.single_model import compute_model_coefficients

_INFLATION_PREFIX = "zi_"


class AlignedCoefficients(NamedTuple):
    """The `estimates` of several models under common `names`. A coefficient that a model lacks is NaN."""

    names: list[str]
    estimates: Estimate
    is_present: Bool[np.ndarray, "models names"]


def align_names(name_lists: list[list[str]]) -> tuple[list[str], Int[np.ndarray, "lists names"]]:
    """Return the union of `name_lists`, as first spelled, and each name's index in each list, or -1."""
    index_maps = [{_get_name_key(name): index for index, name in enumerate(names)} for names in name_lists]
    spellings: dict[frozenset[str], str] = {}
    for names, index_by_key in zip(name_lists, index_maps):
        for key, index in index_by_key.items():
            spellings.setdefault(key, names[index])
    indices = [[index_by_key.get(key, -1) for key in spellings] for index_by_key in index_maps]
    return list(spellings.values()), np.array(indices, int)


def align_coefficients(
    models: list[FittedModel], options: AveragingOptions, standardize: str | None
) -> AlignedCoefficients:
    """Return the coefficients of `models`, under `options` and `standardize`, in one table."""
    model_columns = [model.problem.design.coding.get_columns(model.terms[None])[0] for model in models]
    names, indices = align_names(_name_coefficients(models, model_columns))
    is_present = indices >= 0
    value = np.full(indices.shape, np.nan)
    se = np.full(indices.shape, np.nan)
    for row, model in enumerate(models):
        estimate = compute_model_coefficients(model, options, standardize)
        columns = model_columns[row][indices[row, is_present[row]]]
        value[row, is_present[row]] = estimate.value[columns]
        se[row, is_present[row]] = estimate.se[columns]
    return AlignedCoefficients(names=names, estimates=Estimate(value=value, se=se), is_present=is_present)


def _name_coefficients(models: list[FittedModel], model_columns: list[np.ndarray]) -> list[list[str]]:
    """Return the names of `model_columns`, qualified where one is a contrast in one model and a mean in another."""
    codings = [model.problem.design.coding for model in models]
    # Each column's name, and the factors that keep all their levels in it.
    descriptions = [
        [(coding.names[column], coding.block_of_column[column].all_level_factors) for column in columns]
        for coding, columns in zip(codings, model_columns)
    ]
    variants: defaultdict[frozenset[str], set[frozenset[str]]] = defaultdict(set)
    for description in descriptions:
        for name, full_factors in description:
            variants[_get_name_key(name)].add(full_factors)

    def qualify_name(name: str, full_factors: frozenset[str]) -> str:
        if full_factors and len(variants[_get_name_key(name)]) > 1:
            return f"{name} [all levels of {', '.join(sorted(full_factors))}]"
        return name

    return [[qualify_name(name, factors) for name, factors in description] for description in descriptions]


def _get_name_key(name: str) -> frozenset[str]:
    """Return a key for `name` that ignores the order of its factors, so that `a:b` equals `b:a`."""
    factors = frozenset(name.removeprefix(_INFLATION_PREFIX).split(":"))
    return factors | {_INFLATION_PREFIX} if name.startswith(_INFLATION_PREFIX) else factors
