"""The reduction step of a bootstrap: how often its replicates select each model, and their coefficients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsel.analysis.resampling.bootstrap import SelectedModels
from jaxsel.analysis.resampling.percentiles import summarize_replicates
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.divergence import ReplicateAverages


class ModelFrequency(NamedTuple):
    """The share of the replicates that selected the model with `terms` of the problem at `problem_index`."""

    problem_index: int
    terms: Int[np.ndarray, " terms"]
    frequency: float


@dataclass(frozen=True)
class BootstrapReplicates:
    """The `selections` of the models of `problems` in the replicates that could be fitted, numbered from 0."""

    problems: list[Problem]
    selections: list[SelectedModels]
    replicate_count: int

    @property
    def has_one_link(self) -> bool:
        """Whether the coefficients and linear predictors of all `problems` are on one scale."""
        return len({problem.link.name for problem in self.problems}) == 1

    def check_one_link(self, quantity: str) -> None:
        """Raise JaxselError, which names the requested `quantity`, unless `has_one_link`."""
        if not self.has_one_link:
            raise JaxselError(f"These models' links differ, so only their predicted means are alike, not {quantity}.")

    @cached_property
    def model_frequencies(self) -> list[ModelFrequency]:
        """Each distinct model that some replicate selected."""
        frequencies = []
        for problem_index in range(len(self.problems)):
            selections = [models for models in self.selections if models.problem_index == problem_index]
            if not selections:
                continue
            term_masks = np.concatenate([models.terms for models in selections])
            weights = np.concatenate([models.weight for models in selections])
            distinct_masks, distinct_indices = np.unique(term_masks, axis=0, return_inverse=True)
            shares = np.bincount(distinct_indices.ravel(), weights) / self.replicate_count
            frequencies += [
                ModelFrequency(problem_index=problem_index, terms=np.flatnonzero(mask), frequency=share)
                for mask, share in zip(distinct_masks, shares)
            ]
        return frequencies

    def list_selected_terms(self, problem_index: int) -> list[int]:
        """Return the terms of the problem at `problem_index` that some replicate selected."""
        models = (model for model in self.model_frequencies if model.problem_index == problem_index)
        return sorted({int(term) for model in models for term in model.terms})


def collect_replicates(
    problems: list[Problem], selections: list[SelectedModels], requested_count: int
) -> BootstrapReplicates:
    """Renumber those of `requested_count` replicates that have `selections`. Raises JaxselError unless two do."""
    fitted_indices = np.unique(np.concatenate([np.zeros(0, int), *(models.replicate_indices for models in selections)]))
    if len(fitted_indices) < 2:
        raise JaxselError(f"Only {len(fitted_indices)} of {requested_count:,} replicates could be fitted.")
    renumbered = [
        models._replace(replicate_indices=np.searchsorted(fitted_indices, models.replicate_indices))
        for models in selections
    ]
    return BootstrapReplicates(problems=problems, selections=renumbered, replicate_count=len(fitted_indices))


def _unify_names(name_lists: Sequence[Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Return the distinct names in `name_lists`, and the lists in those spellings. `a:b` and `b:a` are one name."""
    spellings: dict[frozenset[str], str] = {}
    unified = [[spellings.setdefault(frozenset(name.split(":")), name) for name in names] for names in name_lists]
    return list(spellings.values()), unified


def tabulate_frequencies(replicates: BootstrapReplicates, model_names: list[str]) -> tuple[pd.DataFrame, pd.Series]:
    """Return how often `replicates` selected each model and each term, largest first.

    `model_names` is empty, or has the name of each problem of a comparison.
    """
    all_labels, problem_labels = _unify_names([problem.design.formula.labels for problem in replicates.problems])
    models = replicates.model_frequencies
    table = pd.DataFrame(
        {
            "terms": [tuple(problem_labels[model.problem_index][term] for term in model.terms) for model in models],
            "frequency": [model.frequency for model in models],
        }
    )
    if model_names:
        table["model"] = [model_names[model.problem_index] for model in models]
    term_frequency = table.explode("terms").groupby("terms")["frequency"].sum().reindex(all_labels, fill_value=0.0)
    return (
        table.sort_values("frequency", ascending=False, kind="stable", ignore_index=True),
        term_frequency.clip(0, 1).rename_axis(None).sort_values(ascending=False, kind="stable"),
    )


def tabulate_estimates(replicates: BootstrapReplicates) -> pd.DataFrame:
    """Return the coefficients of each of `replicates`, averaged over its models, with 0 for an absent coefficient."""
    replicates.check_one_link("their coefficients")
    all_names, problem_names = _unify_names([problem.design.coding.distinct_names for problem in replicates.problems])
    columns = pd.Index(all_names)
    column_indices = [columns.get_indexer(names) for names in problem_names]
    averages = ReplicateAverages(replicates.replicate_count, len(columns))
    for models in replicates.selections:
        coefficients = np.zeros((len(models.weight), len(columns)))
        coefficients[:, column_indices[models.problem_index]] = models.coefficients
        averages.add(models.replicate_indices, models.weight, coefficients)
    return pd.DataFrame(averages.compute(), columns=columns)


def summarize_estimates(estimates: pd.DataFrame, level: float) -> pd.DataFrame:
    """Return the summary at `level` of each column of `estimates`, with the number of replicates that determine it."""
    summary = summarize_replicates(estimates.to_numpy(), level)
    return pd.DataFrame(summary._asdict(), index=estimates.columns).assign(replicates=estimates.notna().sum())
