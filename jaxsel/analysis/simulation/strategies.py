"""Strategies: ways to analyse a data set, each of which returns a `StrategyResult`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Int

from jaxsel.analysis.resampling.batched_linear import BatchedLinearSearch, BatchedSelection
from jaxsel.analysis.resampling.choices import Choice
from jaxsel.analysis.resampling.selectors import MAX_AVERAGED_MODELS, SearchSelector, Selector
from jaxsel.analysis.resampling.simultaneous import compute_pooled_dispersion, compute_posi_width
from jaxsel.analysis.resampling.splitting import fit_after_split
from jaxsel.analysis.shrinkage.fit import fit_penalised
from jaxsel.analysis.shrinkage.options import ShrinkOptions
from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.analysis.simulation.strategy_result import (
    StrategyResult,
    add_limits_and_error,
    create_constant_response_result,
    create_linear_result,
    create_model_result,
    create_single_result,
)
from jaxsel.design.coding import to_indices
from jaxsel.errors import JaxselError
from jaxsel.fitting.averaging.estimates import AveragedEstimates
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.quadrature_fallback import run_with_quadrature_fallback
from jaxsel.fitting.replicates.grams import ReplicateGrams, fit_replicate_models
from jaxsel.fitting.replicates.predictors import compute_mean
from jaxsel.search.averaging.criterion import CriterionAverager
from jaxsel.search.failed_weight import check_failed_weight

ReplicateIndices = Int[np.ndarray, " replicates"]

_INFERENCE_SECONDS = 2e-3  # for the estimates and intervals of one chosen model
_PENALISED_PATH_SECONDS = 0.1
_SELECTION_FRACTION = 0.5  # of the rows or groups, in data splitting
_POSI_SEED = 0


@dataclass(frozen=True)
class Strategy(ABC):
    """Analyses replicates one at a time or, if it has a `batched_search`, many linear ones together."""

    config: SimulationConfig
    selector: Selector

    @property
    def batched_search(self) -> BatchedLinearSearch | None:
        """The search whose results `analyze_batch` takes, or None if the strategy has no batched form."""
        return None

    def estimate_seconds(self, compiled: bool) -> float:
        """Return the approximate time of `analyze_replicate` on one core."""
        return _INFERENCE_SECONDS + self.selector.estimate_seconds(compiled)

    @abstractmethod
    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        """Return the result for `problem`, which holds the data of `replicate`."""

    def analyze_batch(
        self, grams: ReplicateGrams, selection: BatchedSelection, replicates: ReplicateIndices
    ) -> StrategyResult:
        """Return the result for `replicates`, given their `grams` and the `selection` that `batched_search` made."""
        raise NotImplementedError

    def analyze_constant_response(self, choice: Choice, replicate: int) -> StrategyResult:
        """Return the result for `replicate`, whose response is constant and has the limiting fit `choice`."""
        return create_constant_response_result(self.config, choice, replicate)

    def _choose_model(self, problem: Problem, compiled: bool) -> FittedModel:
        """Return the model that the selector chooses on `problem`."""
        (choice,) = self.selector.choose([problem], compiled)
        padded_terms = choice.term_indices[0]
        return FittedModel(choice.problem, padded_terms[padded_terms >= 0])

    @property
    def _search_selector(self) -> SearchSelector:
        assert isinstance(self.selector, SearchSelector)
        return self.selector


class BestModelStrategy(Strategy):
    """Reports its chosen model as if that had been the only candidate."""

    @property
    def batched_search(self) -> BatchedLinearSearch | None:
        return self.selector.batched_search

    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        return create_model_result(self.config, self._choose_model(problem, compiled), replicate)

    def analyze_batch(
        self, grams: ReplicateGrams, selection: BatchedSelection, replicates: ReplicateIndices
    ) -> StrategyResult:
        fits = fit_replicate_models(self.config.problem, grams, to_indices(selection.terms))
        term_weights = selection.terms.astype(float)
        return create_linear_result(self.config, replicates, term_weights, fits.estimates, grams.row_count - fits.rank)


class AveragingStrategy(Strategy):
    """Reports the full average of all the models, with normal intervals."""

    @property
    def batched_search(self) -> BatchedLinearSearch | None:
        return self.selector.batched_search

    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        average_models = partial(self._average_models, replicate=replicate, compiled=compiled)
        return run_with_quadrature_fallback(average_models, problem)

    def analyze_batch(
        self, grams: ReplicateGrams, selection: BatchedSelection, replicates: ReplicateIndices
    ) -> StrategyResult:
        assert selection.averages is not None
        importance, estimates = selection.averages
        return create_linear_result(self.config, replicates, importance, estimates, np.full(len(replicates), np.inf))

    def _average_models(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        """Return the average's result for `problem`, without the fallback to quadrature."""
        search = self._search_selector.search.with_problem(problem)
        accumulator = search.run(1)
        mixture = accumulator.mixture
        if mixture is None:
            raise JaxselError("No model can be ranked.")
        check_failed_weight(problem, search.criterion, search.log_prior, mixture.log_weight)
        averager = CriterionAverager(search, mixture, accumulator.ranking, int(accumulator.status_counts.sum()))
        estimate, se = averager.average_columns(False, AveragingOptions()).estimate
        result = create_single_result(
            replicate=replicate,
            term_weights=mixture.importance,
            estimate=estimate,
            se=se,
            critical_value=np.full(len(estimate), self.config.normal_critical_value),
        )

        average = AveragedEstimates(problem, mixture.moments, mixture.importance)
        if self._needs_each_model(average, has_undetermined_estimate=bool(np.isnan(estimate).any())):
            return add_limits_and_error(self.config, result, self.selector.choose([problem], compiled, average=True))
        scorer = self.config.scorer
        if scorer is None:
            return result
        design = scorer.get_test_design(replicate)
        mean = average.compute_linear_predictor(design.x).value + design.offset
        return result._replace(prediction_error=np.array([scorer.compute_error(replicate, mean)]))

    def _needs_each_model(self, average: AveragedEstimates, has_undetermined_estimate: bool) -> bool:
        """Return whether to refit the models of `average`, whose moments give no limits and no nonlinear means."""
        if self.config.scores_nonlinear_means:
            return True
        problem = average.problem
        may_diverge = has_undetermined_estimate and (problem.link.saturates or problem.has_secondary_predictors)
        may_lack_prediction = self.config.has_truth and bool(average.has_undetermined_directions)
        return (may_diverge or may_lack_prediction) and self.selector.max_model_count <= MAX_AVERAGED_MODELS


class SplittingStrategy(Strategy):
    """Chooses a model on half of the data, and reports its fit to the other half."""

    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        model = fit_after_split(self._search_selector.with_problem(problem), _SELECTION_FRACTION, None, replicate)
        return create_model_result(self.config, model, replicate)


class SimultaneousStrategy(Strategy):
    """Reports the best model with post-selection (PoSI) intervals, which hold for all slopes of all models at once."""

    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        model = self._choose_model(problem, compiled)
        result = create_model_result(self.config, model, replicate)
        pooled_dispersion = compute_pooled_dispersion([problem])[0]
        se = result.se * np.sqrt(pooled_dispersion / model.dispersion)
        critical_value = np.full_like(se, self._compute_critical_value(problem))
        if problem.design.coding.has_intercept:
            se[:, 0] = np.nan
            critical_value[:, 0] = np.nan
        return result._replace(se=se, critical_value=critical_value)

    def _compute_critical_value(self, problem: Problem) -> float:
        """Return the PoSI constant of the design of `problem`."""
        if self.config.test_designs is None:
            return self._shared_critical_value
        return compute_posi_width(self._search_selector.with_problem(problem), self.config.level, _POSI_SEED)

    @cached_property
    def _shared_critical_value(self) -> float:
        """The PoSI constant of a design that all replicates share."""
        return compute_posi_width(self.selector, self.config.level, _POSI_SEED)


@dataclass(frozen=True)
class ShrinkageStrategy(Strategy):
    """Reports a penalised fit, without intervals. Its selector serves only for a constant response."""

    options: ShrinkOptions

    def estimate_seconds(self, compiled: bool) -> float:
        return _PENALISED_PATH_SECONDS

    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        coding = problem.design.coding
        fit = fit_penalised(problem, self.options)
        estimate = np.zeros(problem.column_count)
        estimate[: coding.global_column_count] = fit.compute_coefficient_path()[fit.chosen_index]
        has_nonzero_slope = np.isin(np.arange(problem.term_count), coding.term_of_column[estimate != 0])

        prediction_error = np.nan
        if (scorer := self.config.scorer) is not None:
            design = scorer.get_test_design(replicate)
            mean = compute_mean(problem, (design.x @ estimate + design.offset)[None])
            prediction_error = scorer.compute_error(replicate, mean)
        return create_single_result(
            replicate=replicate,
            term_weights=(has_nonzero_slope | self.options.is_fixed_term).astype(float),
            estimate=estimate,
            se=np.full(len(estimate), np.nan),
            critical_value=np.full(len(estimate), np.nan),
            prediction_error=prediction_error,
        )

    def analyze_constant_response(self, choice: Choice, replicate: int) -> StrategyResult:
        result = super().analyze_constant_response(choice, replicate)
        missing = np.full_like(result.se, np.nan)
        return result._replace(se=missing, critical_value=missing)


@dataclass(frozen=True)
class QuasiLikelihoodStrategy(Strategy):
    """Runs another strategy under QAIC or QAICc, with the dispersion of each replicate's global model."""

    build_strategy: Callable[[SimulationConfig], Strategy]

    def analyze_replicate(self, problem: Problem, replicate: int, compiled: bool) -> StrategyResult:
        quasi_problem = problem.with_dispersion(None)
        strategy = self.build_strategy(replace(self.config, problem=quasi_problem))
        return strategy.analyze_replicate(quasi_problem, replicate, compiled)
