"""Score and rank listed models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxsel.design.coding import to_indices
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.search.accumulator import Ranking
from jaxsel.search.criteria import Criterion, read_criterion
from jaxsel.search.exhaustive.job import compute_scores
from jaxsel.search.failed_weight import bound_listed_log_weight, describe_failed_weight
from jaxsel.search.listed.alignment import align_names
from jaxsel.search.ranked import RankedModels
from jaxsel.solvers.fits import Status

_CROSS_FAMILY_MEASURES = ("R2m", "CV", "cv_se")


@dataclass(frozen=True, kw_only=True)
class ListOutcome:
    """Listed `models` by name, best first."""

    models: dict[str, FittedModel]
    largest: FittedModel  # of the original list; it supplies the variance for Cp
    criterion_argument: Any  # what `read_criterion` binds to each model's problem
    ranked: RankedModels
    has_term: Bool[np.ndarray, "models terms"]
    failed_weight_reason: str | None


def rank_listed_models(models: dict[str, FittedModel], criterion_argument: Any, largest: FittedModel) -> ListOutcome:
    """Rank `models` by `criterion_argument`. `largest` is the largest model of the list that they come from."""
    criteria = [read_criterion(criterion_argument, model.problem) for model in models.values()]
    scored = [score_listed_model(criterion, model, largest) for criterion, model in zip(criteria, models.values())]
    scores, statuses = map(np.concatenate, zip(*scored))
    order = np.argsort(scores, kind="stable")
    names = list(models)
    sorted_models = [models[names[index]] for index in order]
    labels, label_indices = align_names(
        [[model.problem.design.formula.labels[term] for term in model.terms] for model in sorted_models]
    )
    has_term = label_indices >= 0
    has_weights = criteria[0].has_model_weights
    ranked = RankedModels(
        criterion=criteria[0],
        labels=labels,
        ranking=Ranking(
            term_indices=to_indices(has_term),
            score=scores[order],
            loglik=np.concatenate([model.fits.loglik for model in sorted_models]),
            df=np.concatenate([model.fits.df for model in sorted_models]),
            status=statuses[order],
        ),
        status_counts=np.bincount(statuses, minlength=len(Status)),
        log_weight=np.logaddexp.reduce(-scores / 2) if has_weights else np.nan,
        row_count=sorted_models[0].problem.row_count,
        dropped_row_count=sorted_models[0].problem.design.dropped_row_count,
    )
    failed_weight_reason = None
    if has_weights:
        failed_log_weight = bound_listed_log_weight(models.values(), criteria)
        failed_weight_reason = describe_failed_weight(failed_log_weight, ranked.log_weight)
    return ListOutcome(
        models={names[index]: model for index, model in zip(order, sorted_models)},
        largest=largest,
        criterion_argument=criterion_argument,
        ranked=ranked,
        has_term=has_term,
        failed_weight_reason=failed_weight_reason,
    )


def score_listed_model(criterion: Criterion, model: FittedModel, largest: FittedModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and status of `model` under `criterion`, on the same scale as those of `largest`."""
    problem = model.problem
    compares_families = criterion.has_model_weights or criterion.name in _CROSS_FAMILY_MEASURES
    if not compares_families and problem.family.model_class != largest.problem.family.model_class:
        raise JaxselError(f"{criterion.name} does not compare models of different families. Use AICc.")
    if criterion.name == "Cp" and problem.profiles_dispersion:
        problem = replace(problem, dispersion=largest.problem.compute_pearson_dispersion(largest.fits))
    return compute_scores(criterion, problem, model.fits)
