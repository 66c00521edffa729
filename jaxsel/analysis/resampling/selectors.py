"""The selection step: procedures that choose a model, and that can be run again on a replicate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.resampling.batched_glm import BatchedGlmSearch
from jaxsel.analysis.resampling.batched_linear import BatchedLinearSearch
from jaxsel.analysis.resampling.choices import BatchChoice, Choice
from jaxsel.design.coding import TermIndices
from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.quadrature_fallback import run_with_quadrature_fallback
from jaxsel.fitting.replicates.batches import DEFAULT_MAX_MODEL_COUNT, ReplicateBatch, SharedDesignBatch
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.criteria import Criterion, InformationCriterion, read_criterion
from jaxsel.search.cross_validation.held_out import select_fits
from jaxsel.search.exhaustive.job import compute_scores
from jaxsel.search.exhaustive.plan import Plan, Route, plan_search
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.failed_weight import bound_listed_log_weight, check_failed_weight, describe_failed_weight
from jaxsel.search.stepwise import StepwiseSearch
from jaxsel.solvers.fits import FitBatch

MAX_AVERAGED_MODELS = 2**16
_MAX_LISTED_MODELS = 2**12  # a larger search is planned again for each replicate
_MAX_LISTED_MODELS_WITH_SUBSET_SOLVER = 256  # beyond it, that solver is faster than fitting each model
_MAX_OMITTED_WEIGHT = 1e-6  # of the models that a replicate's average leaves out

# The cost of one replicate, on one core.
_SETUP_SECONDS = 2e-3  # to build its problem
_SETUP_SECONDS_PER_ROW = 1e-6
_UNPLANNED_SEARCH_SECONDS = 1.0  # for branch and bound, or for sampling
_STEP_SECONDS = 1e-3  # for one step of a stepwise search, apart from its fits
_STEPWISE_FITS_PER_SQUARED_TERM = 0.25
_SINGLE_FIT_COST = 10  # relative to a fit in a large batch
_TYPICAL_COLUMN_COUNT = 8


def plan_listing(problem: Problem, source: Constraints | ListedModels) -> Plan:
    """Return a plan of the models in `source`, in which each block is one model."""
    return plan_search(problem, source, np.inf, Route(by_block=False))


def list_models(plan: Plan, start: int = 0, stop: float = np.inf) -> TermIndices:
    """Return the models from `start` up to `stop` of `plan`, which is from `plan_listing`."""
    return plan.get_blocks(0, range(start, int(min(stop, plan.model_count)))).base


class Selector(ABC):
    """A procedure that chooses among the models of some `problems`, all with the same rows."""

    max_model_count: int = (
        DEFAULT_MAX_MODEL_COUNT  # the largest number that it fits to one replicate of a problem at once
    )

    @property
    @abstractmethod
    def problems(self) -> list[Problem]:
        """The original problems."""

    @property
    def batched_search(self) -> BatchedLinearSearch | None:
        """The equivalent search on the Gram matrices of many replicates, if there is one."""
        return None

    @property
    def global_model(self) -> FittedModel:
        """The largest model, from which responses are drawn."""
        problem = self.problems[0]
        return FittedModel(problem, np.arange(problem.term_count))

    @property
    def has_model_weights(self) -> bool:
        """Whether it can average its models."""
        return False

    @property
    def is_single_model(self) -> bool:
        """Whether it only refits one given model."""
        return False

    @abstractmethod
    def list_sources(self) -> list[Constraints | ListedModels]:
        """Return the models that it could choose, for each of `problems`."""

    @abstractmethod
    def estimate_seconds(self, compiled: bool) -> float:
        """Return the approximate time of `choose` on one core, in a `compiled` job or not."""

    def plan_listings(self) -> list[Plan]:
        """Return the `plan_listing` of the candidates of each of `problems`."""
        return [plan_listing(problem, source) for problem, source in zip(self.problems, self.list_sources())]

    def create_replicas(self, batch: ReplicateBatch, index: int) -> list[Problem]:
        """Return each of `problems` on the data of the replicate at `index` of `batch`."""
        return [batch.create_problem(problem, index, self.max_model_count) for problem in self.problems]

    def choose(self, replicas: Sequence[Problem], compiled: bool = False, average: bool = False) -> list[Choice]:
        """Return the best model or, with `average`, all that have weight, when `replicas` replace `problems`.

        Raises JaxselError if no model can be ranked, or if models that cannot be fitted could change the result.
        """
        return run_with_quadrature_fallback(lambda *problems: self._choose(problems, compiled, average), *replicas)

    @abstractmethod
    def _choose(self, replicas: Sequence[Problem], compiled: bool, average: bool) -> list[Choice]: ...

    def choose_in_batch(self, batch: ReplicateBatch, compiled: bool) -> BatchChoice | None:
        """Return the best models of those replicates of `batch` that can be fitted together. Others need `choose`."""
        return self.batched_search.choose_best(batch, compiled) if self.batched_search else None

    def check_average(self) -> None:
        """Raise JaxselError unless `choose` supports `average`."""
        if not self.has_model_weights:
            raise JaxselError("Only a selection by an information criterion has weights to average each replicate by.")


def _compute_weights(score: Float[np.ndarray, " models"], average: bool) -> Float[np.ndarray, " models"]:
    """Return a weight of 1 for the lowest `score` or, with `average`, the Akaike weights that are not negligible."""
    if not score.min() < np.inf:
        raise JaxselError("No model can be ranked.")
    if not average:
        weight = np.zeros(len(score))
        weight[score.argmin()] = 1
        return weight
    weight = np.exp((score.min() - score) / 2)
    weight[weight <= _MAX_OMITTED_WEIGHT * weight.sum() / len(weight)] = 0
    return weight / weight.sum()


def _drop_zero_weights(choices: list[Choice]) -> list[Choice]:
    """Return `choices` with only their models of positive weight."""
    weighted_choices = []
    for choice in choices:
        indices = np.flatnonzero(choice.weight)
        if len(indices):
            weighted_choice = choice._replace(
                term_indices=choice.term_indices[indices],
                fits=select_fits(choice.fits, indices),
                weight=choice.weight[indices],
            )
            weighted_choices.append(weighted_choice)
    return weighted_choices


class SearchSelector(Selector):
    """Repeats `search`, which may be exhaustive, by branch and bound or by sampling."""

    def __init__(self, search: Search) -> None:
        self.search = replace(search, resources=Resources(progress=False), max_hours=np.inf)
        is_exhaustive = type(search) is Search
        self._plan = self.search.create_plan() if is_exhaustive else None
        if self._plan:
            self.max_model_count = int(min(self._plan.model_count, DEFAULT_MAX_MODEL_COUNT))

    @property
    def problems(self) -> list[Problem]:
        return [self.search.problem]

    @property
    def has_model_weights(self) -> bool:
        return self.search.criterion.has_model_weights

    @cached_property
    def batched_search(self) -> BatchedLinearSearch | None:
        if self._plan and BatchedLinearSearch.is_applicable(self.search, self._plan):
            return BatchedLinearSearch(self.search, self._plan)
        return None

    @cached_property
    def _batched_glm(self) -> BatchedGlmSearch | None:
        if self.max_model_count <= _MAX_LISTED_MODELS and BatchedGlmSearch.is_applicable(self.search):
            return BatchedGlmSearch(self.search, self._all_models)
        return None

    @cached_property
    def _all_models(self) -> TermIndices:
        return list_models(plan_listing(self.search.problem, self.search.source))

    def with_problem(self, problem: Problem) -> "SearchSelector":
        """Return the same selector with `problem`, a replicate, as its original."""
        return SearchSelector(self.search.with_problem(problem))

    def list_sources(self) -> list[Constraints | ListedModels]:
        return [self.search.source]

    def estimate_seconds(self, compiled: bool) -> float:
        if not self._plan:
            return _UNPLANNED_SEARCH_SECONDS
        problem = self.search.problem
        search_seconds = self._plan.core_seconds
        if compiled and not self._plan.compiled:
            compiled_fit_seconds = problem.estimate_seconds(_TYPICAL_COLUMN_COUNT, True)
            search_seconds *= compiled_fit_seconds / problem.estimate_seconds(_TYPICAL_COLUMN_COUNT, False)
        return _SETUP_SECONDS + _SETUP_SECONDS_PER_ROW * problem.row_count + search_seconds

    def check_average(self) -> None:
        super().check_average()
        if self.max_model_count > MAX_AVERAGED_MODELS:
            raise JaxselError(
                f"Averaging each replicate needs an exhaustive search of up to {MAX_AVERAGED_MODELS:,} models."
            )

    def choose_in_batch(self, batch: ReplicateBatch, compiled: bool) -> BatchChoice | None:
        if compiled and isinstance(batch, SharedDesignBatch) and self._batched_glm:
            return self._batched_glm.choose_best(batch)
        return super().choose_in_batch(batch, compiled)

    def _choose(self, replicas: Sequence[Problem], compiled: bool, average: bool) -> list[Choice]:
        (problem,) = replicas
        search = self.search.with_problem(problem)
        max_listed_count = _MAX_LISTED_MODELS_WITH_SUBSET_SOLVER if problem.subset_solver else _MAX_LISTED_MODELS
        is_listed = average or self.max_model_count <= max_listed_count
        term_indices = self._all_models if is_listed else search.run(keep=1).ranking.term_indices
        batches = list(problem.fit(term_indices, compiled and is_listed and problem.gram_solver is None))

        score = np.concatenate([_score_with_prior(search, term_indices, fits) for fits in batches])
        if search.criterion.has_model_weights:
            check_failed_weight(problem, search.criterion, search.log_prior, np.logaddexp.reduce(-score / 2))
        batch_starts = np.cumsum([len(fits.model_indices) for fits in batches[:-1]], dtype=int)
        batch_weights = np.split(_compute_weights(score, average), batch_starts)
        choices = [
            Choice(
                problem_index=0,
                problem=problem,
                term_indices=term_indices[fits.model_indices],
                fits=fits,
                weight=weight,
            )
            for fits, weight in zip(batches, batch_weights)
        ]
        return _drop_zero_weights(choices)


def _score_with_prior(search: Search, term_indices: TermIndices, fits: FitBatch) -> Float[np.ndarray, " batch"]:
    """Return the scores of `fits`, which are some of `term_indices`, under the criterion and prior of `search`."""
    score, _ = compute_scores(search.criterion, search.problem, fits)
    if search.log_prior is None:
        return score
    term_counts = (term_indices[fits.model_indices] >= 0).sum(1)
    return score - 2 * search.log_prior[term_counts]


@dataclass(frozen=True)
class StepwiseSelector(Selector):
    """Repeats a stepwise `search` in `direction`."""

    search: StepwiseSearch
    direction: str

    @property
    def problems(self) -> list[Problem]:
        return [self.search.global_problem]

    def list_sources(self) -> list[Constraints | ListedModels]:
        return [self.search.rules]

    def estimate_seconds(self, compiled: bool) -> float:
        problem = self.search.global_problem
        overhead_seconds = _SETUP_SECONDS + _STEP_SECONDS * problem.term_count
        if problem.gram_solver is not None:  # its neighbours are updated, and not fitted
            return overhead_seconds
        fit_count = _STEPWISE_FITS_PER_SQUARED_TERM * problem.term_count**2
        fit_seconds = problem.estimate_seconds(int(problem.term_widths.sum()), self.search.compiled)
        return overhead_seconds + fit_count * fit_seconds

    def _choose(self, replicas: Sequence[Problem], compiled: bool, average: bool) -> list[Choice]:
        (problem,) = replicas
        *_, last_step = self.search.with_problem(problem).iterate_steps(self.direction)
        terms = np.flatnonzero(last_step.terms)
        fits = problem.fit_one(terms)
        return [Choice(problem_index=0, problem=problem, term_indices=terms[None], fits=fits, weight=np.ones(1))]


@dataclass(frozen=True)
class ListSelector(Selector):
    """Ranks `candidates`, each with a separate problem, by a user's `criterion`. A single candidate needs none."""

    candidates: list[FittedModel]
    criterion: Any = None

    max_model_count = 1

    @property
    def problems(self) -> list[Problem]:
        return [model.problem for model in self.candidates]

    @property
    def global_model(self) -> FittedModel:
        return max(self.candidates, key=lambda model: (model.fits.df[0], model.fits.loglik[0]))

    @property
    def has_model_weights(self) -> bool:
        return self._criteria[0].has_model_weights

    @property
    def is_single_model(self) -> bool:
        return len(self.candidates) == 1

    @cached_property
    def batched_search(self) -> BatchedLinearSearch | None:
        if not self.is_single_model:
            return None
        search = Search(problem=self.problems[0], criterion=self._criteria[0], source=self.list_sources()[0])
        return SearchSelector(search).batched_search

    @cached_property
    def _criteria(self) -> list[Criterion]:
        if self.criterion is None:
            return [InformationCriterion(name="AIC", row_count=self.problems[0].row_count)]
        return [read_criterion(self.criterion, problem) for problem in self.problems]

    def list_sources(self) -> list[Constraints | ListedModels]:
        return [ListedModels(model.terms[None]) for model in self.candidates]

    def estimate_seconds(self, compiled: bool) -> float:
        return sum(
            _SETUP_SECONDS + _SINGLE_FIT_COST * problem.estimate_seconds(int(problem.term_widths.sum()), False)
            for problem in self.problems
        )

    def _choose(self, replicas: Sequence[Problem], compiled: bool, average: bool) -> list[Choice]:
        fits = [problem.fit_one(model.terms) for problem, model in zip(replicas, self.candidates)]
        if self._criteria[0].name == "Cp" and replicas[0].profiles_dispersion:
            replicas = _share_largest_dispersion(replicas, fits)
        criteria = [criterion.with_problem(problem) for criterion, problem in zip(self._criteria, replicas)]
        score = np.concatenate(
            [compute_scores(criterion, problem, fit)[0] for criterion, problem, fit in zip(criteria, replicas, fits)]
        )
        if self.has_model_weights and not self.is_single_model:
            self._check_failed_weight(replicas, criteria, np.logaddexp.reduce(-score / 2))
        weights = _compute_weights(score, average)
        choices = [
            Choice(
                problem_index=index,
                problem=replicas[index],
                term_indices=model.terms[None],
                fits=fits[index],
                weight=weights[index : index + 1],
            )
            for index, model in enumerate(self.candidates)
        ]
        return _drop_zero_weights(choices)

    def _check_failed_weight(self, replicas: Sequence[Problem], criteria: list[Criterion], log_weight: float) -> None:
        """Raise JaxselError if candidates that failed on `replicas` could matter beside the others' `log_weight`."""
        if not any(problem.failures for problem in replicas):
            return
        models = [FittedModel(problem, model.terms) for problem, model in zip(replicas, self.candidates)]
        if reason := describe_failed_weight(bound_listed_log_weight(models, criteria), log_weight):
            raise JaxselError(reason)


def _share_largest_dispersion(problems: Sequence[Problem], fits: list[FitBatch]) -> list[Problem]:
    """Return `problems`, all with the Pearson dispersion of the largest of their `fits`, as Cp requires."""
    largest_index = int(np.argmax([fit.df[0] for fit in fits]))
    dispersion = problems[largest_index].compute_pearson_dispersion(fits[largest_index])
    return [replace(problem, dispersion=dispersion) for problem in problems]
