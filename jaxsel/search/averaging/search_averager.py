"""The average of one problem's models, from the moments of their mixture."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxsel.fitting.averaging.estimates import (
    MAX_EXCLUDED_WEIGHT,
    MAX_UNDETERMINED_SHARE,
    AveragedEstimates,
    Estimate,
    compute_standardizing_factors,
)
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.averaging.pooling import PooledEstimate, RunningMoments
from jaxsel.fitting.prediction.tables import Prediction, PredictRequest, compute_prediction
from jaxsel.fitting.problem import Problem
from jaxsel.search.accumulator import Mixture
from jaxsel.search.averaging.averager import Averager
from jaxsel.search.exhaustive.search import Search
from jaxsel.solvers.fits import ParameterEstimates

DEFAULT_TAIL_WEIGHT = 5e-10  # a prediction on the response scale omits at most twice this weight
MIN_TAIL_WEIGHT = 1e-14  # the smallest remaining weight that a cumulative sum resolves

# Below these weights, a term's conditional average may depend on models that the search skipped, or on models whose
# weight underflowed.
_PRUNED_TERM_WEIGHT = 1e-16
_UNDERFLOW_TERM_WEIGHT = 1e-280
_EXCLUDED_WEIGHT_TOLERANCE = 1e-2  # the relative error of a reported excluded weight

# A function of a batch of models: their weights, their estimates, and the mask of each model's terms.
BatchFunction = Callable[[np.ndarray, ParameterEstimates, np.ndarray], Any]


class SearchAverager(Averager):
    """Averages the models of `search`. Subclasses define the weights.

    A `term` argument restricts a method to the models that contain that term. None means all models.
    """

    def __init__(self, search: Search, model_count: int) -> None:
        self.search = search
        self.model_count = model_count
        self._mixture_cache: dict[tuple[AveragingOptions, int | None], Mixture | None] = {}
        self._column_cache: dict[tuple[bool, AveragingOptions, int | None], PooledEstimate] = {}

    @property
    def problems(self) -> list[Problem]:
        return [self.search.problem]

    def average_coefficients(
        self, is_conditional: bool, options: AveragingOptions, standardize: str | None
    ) -> tuple[pd.Index, PooledEstimate]:
        problem = self.search.problem
        coding = problem.design.coding
        is_candidate = np.isin(coding.term_of_column, [-1, *self.search.terms])
        if is_conditional:
            pruned_terms = self._find_terms_below(_PRUNED_TERM_WEIGHT, is_candidate, options)
            if len(pruned_terms) and problem.subset_solver:
                options = options._replace(is_exact=True)

        # Indexing with an array copies the cached average, which `assign` would otherwise modify.
        average = self.average_columns(is_conditional, options).select(np.arange(len(is_candidate)))
        if is_conditional:
            for term in self._find_terms_below(_UNDERFLOW_TERM_WEIGHT, is_candidate, options):
                if self._get_mixture(options, term) is not None:
                    is_in_term = coding.term_of_column == term
                    average.assign(is_in_term, self.average_columns(True, options, term).select(is_in_term))
        if standardize:
            factors = compute_standardizing_factors(problem, standardize)
            average = average._replace(estimate=average.estimate.scale(factors))

        # Of a term with several codings, only the codings that some model uses are reported.
        has_variable_coding = np.isin(coding.term_of_column, [switch.term for switch in coding.switches])
        is_used = self._get_column_weights(options) > 0
        is_reported = is_candidate & (~has_variable_coding | is_used | ~problem.scaling.is_usable)
        return pd.Index(coding.distinct_names)[is_reported], average.select(is_reported)

    def average_columns(
        self, is_conditional: bool, options: AveragingOptions, term: int | None = None
    ) -> PooledEstimate:
        """Return the average of every column of the design under `options`. The caller must not modify it."""
        key = (is_conditional, options, term)
        if key not in self._column_cache:
            estimates = self._get_averaged_estimates(options, term)
            estimate = estimates.compute_coefficients(is_conditional)
            average = PooledEstimate(estimate=estimate, excluded_weight=np.zeros(len(estimate.value)))
            if estimates.has_undetermined_directions:
                if not is_conditional:
                    _zero_unusable_columns(average, estimates)
                self._exclude_undetermined_models(average, is_conditional, options, term)
            self._column_cache[key] = average
        return self._column_cache[key]

    def predict(self, options: AveragingOptions, request: PredictRequest) -> list[Prediction]:
        estimates = self._get_averaged_estimates(options)
        sum_over_models = partial(self._sum_over_models, options)
        return [compute_prediction(estimates, sum_over_models, self.search.terms.tolist(), request)]

    @abstractmethod
    def _sum_over_models(
        self,
        options: AveragingOptions,
        function: BatchFunction,
        tail_weight: float = DEFAULT_TAIL_WEIGHT,
        term: int | None = None,
    ) -> Any:
        """Refit the models, and return the sum of `function` over their batches, omitting up to `2 * tail_weight`."""

    @abstractmethod
    def _compute_mixture(self, options: AveragingOptions, term: int | None) -> Mixture | None:
        """Refit the models, and return their mixture under `options`, or None if none of them has weight."""

    def _get_mixture(self, options: AveragingOptions, term: int | None = None) -> Mixture | None:
        if (options, term) not in self._mixture_cache:
            self._mixture_cache[options, term] = self._compute_mixture(options, term)
        return self._mixture_cache[options, term]

    def _get_averaged_estimates(self, options: AveragingOptions, term: int | None = None) -> AveragedEstimates:
        mixture = self._get_mixture(options, term)
        assert mixture is not None
        return AveragedEstimates(problem=self.search.problem, moments=mixture.moments, importance=mixture.importance)

    def _get_column_weights(self, options: AveragingOptions) -> Float[np.ndarray, " columns"]:
        """Return the total weight of the models that have each column."""
        return self._get_averaged_estimates(options).moments.marginals.present_weight

    def _find_terms_below(
        self, weight: float, is_candidate: Bool[np.ndarray, " columns"], options: AveragingOptions
    ) -> list[int]:
        """Return the terms with a usable column in `is_candidate` whose models hold less than `weight`."""
        problem = self.search.problem
        is_below = is_candidate & problem.scaling.is_usable & (self._get_column_weights(options) < weight)
        return np.unique(problem.design.coding.term_of_column[is_below]).tolist()

    def _exclude_undetermined_models(
        self, average: PooledEstimate, is_conditional: bool, options: AveragingOptions, term: int | None
    ) -> None:
        """Overwrite the entries of `average` that only models of negligible weight cannot estimate."""
        estimates = self._get_averaged_estimates(options, term)
        column_weights = estimates.moments.marginals.present_weight
        shares = _compute_undetermined_shares(estimates)
        if is_conditional:
            needs_pass = estimates.needs_exclusion_pass(shares / np.where(column_weights > 0, column_weights, 1))
        else:
            needs_pass = estimates.needs_exclusion_pass(shares, column_weights)
        columns = np.flatnonzero(needs_pass)
        if not len(columns):
            return

        resolved_weight = max(_EXCLUDED_WEIGHT_TOLERANCE * shares[columns].min(), MIN_TAIL_WEIGHT)
        tail_weight = min(DEFAULT_TAIL_WEIGHT, resolved_weight)
        if is_conditional:
            tail_weight = min(tail_weight, DEFAULT_TAIL_WEIGHT * column_weights[columns].min())
        reduce_batch = partial(_reduce_coefficients, estimates.problem, columns, is_conditional)
        average.assign(columns, self._sum_over_models(options, reduce_batch, tail_weight, term).compute_average())


def _zero_unusable_columns(average: PooledEstimate, estimates: AveragedEstimates) -> None:
    """Set the full `average` of an unusable column to 0 if the models with its term can be excluded."""
    problem = estimates.problem
    # The intercept's term index is -1, which selects the appended weight.
    term_weights = np.append(estimates.importance, 1)[problem.design.coding.term_of_column]
    is_zero = ~problem.scaling.is_usable & (term_weights < MAX_EXCLUDED_WEIGHT)
    zero = Estimate(value=np.zeros(1), se=np.zeros(1))
    average.assign(is_zero, PooledEstimate(estimate=zero, excluded_weight=term_weights[is_zero]))


def _compute_undetermined_shares(estimates: AveragedEstimates) -> Float[np.ndarray, " columns"]:
    """Return the weighted mean share of each coefficient that lies in undetermined directions."""
    problem = estimates.problem
    scaling = problem.scaling
    shares = np.zeros(len(scaling.scale)) + np.diagonal(np.atleast_2d(estimates.moments.null_projector))
    for column in problem.design.coding.intercept_columns:
        shares[column] = estimates.compute_undetermined_share(scaling.get_origin(column)[None])[0]
    return shares


def _reduce_coefficients(
    problem: Problem,
    columns: Int[np.ndarray, " selected"],
    is_conditional: bool,
    weights: Float[np.ndarray, " models"],
    estimates: ParameterEstimates,
    _has_term: np.ndarray,
) -> RunningMoments:
    """Return the moments of the coefficients of `columns`, in the units of the data, over one batch of models."""
    scaling = problem.scaling
    is_intercept = np.isin(columns, problem.design.coding.intercept_columns)
    contrasts = (columns[:, None] == np.arange(len(scaling.scale))) / scaling.scale
    for index in np.flatnonzero(is_intercept):
        contrasts[index] = scaling.get_origin(columns[index])
    shifts = np.where(is_intercept, scaling.response_shift, 0)
    max_undetermined_lengths = MAX_UNDETERMINED_SHARE * (contrasts**2).sum(1)

    moments = RunningMoments.create_empty(columns.shape)
    for models, rows, (value, variance, undetermined_length) in estimates.predict_blocks(contrasts):
        block_weights = weights[models, None]
        if is_conditional:
            has_column = (estimates.columns[models, :, None] == columns[rows]).any(1)
            block_weights = block_weights * has_column
        is_estimable = np.isfinite(value) & (undetermined_length <= max_undetermined_lengths[rows])
        block_moments = RunningMoments.from_models(block_weights, value + shifts[rows], variance, is_estimable)
        moments.accumulate(rows, block_moments)
    return moments
