"""Build strategies from the names that users give them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxsel.analysis.resampling.selectors import SearchSelector, StepwiseSelector
from jaxsel.analysis.resampling.simultaneous import compute_pooled_dispersion
from jaxsel.analysis.shrinkage.options import PENALTIES, ShrinkOptions, check_shrinkable
from jaxsel.analysis.simulation.config import SimulationConfig
from jaxsel.analysis.simulation.single_models import (
    find_explicit_requirements,
    find_violated_constraint,
    is_formula,
    list_model_terms,
)
from jaxsel.analysis.simulation.strategies import (
    AveragingStrategy,
    BestModelStrategy,
    QuasiLikelihoodStrategy,
    ShrinkageStrategy,
    SimultaneousStrategy,
    SplittingStrategy,
    Strategy,
)
from jaxsel.errors import JaxselError, check_choice
from jaxsel.fitting.inference.likelihood_ratio import resolve_test_name
from jaxsel.fitting.problem import Problem
from jaxsel.search.candidates.sets import ListedModels
from jaxsel.search.criteria import is_quasi, read_criterion
from jaxsel.search.exhaustive.search import Search
from jaxsel.search.stepwise import StepwiseSearch

DEFAULT_ALPHA = 0.05
DEFAULT_LEVEL = 0.95
_DEFAULT_CRITERION = "AICc"

_SEARCH_STRATEGIES: dict[str, type[Strategy]] = {
    "best": BestModelStrategy,
    "average": AveragingStrategy,
    "split": SplittingStrategy,
    "posi": SimultaneousStrategy,
}
_STEPWISE_DIRECTIONS = ["backward", "forward", "both"]
_REFERENCE_MODELS = ["full", "true"]
_METHODS_WITHOUT_CRITERION = [*_REFERENCE_MODELS, *PENALTIES]
_SPARSE_PENALTIES = ["lasso", "elastic_net"]
_METHOD_ALIASES = {"step": "backward", "stepwise": "backward", "PoSI": "posi"}


class _StrategySpec(NamedTuple):
    """A method's name or a submodel's formula, with its criterion or test. That is None if the method takes none."""

    method: str
    criterion: Any

    @property
    def uses_test(self) -> bool:
        return isinstance(self.criterion, str) and self.criterion.upper() in ("F", "LRT")

    @property
    def is_single_model(self) -> bool:
        return self.method in _REFERENCE_MODELS or is_formula(self.method)


def read_strategies(descriptions: list[Any], config: SimulationConfig, alpha: float = DEFAULT_ALPHA) -> list[Strategy]:
    """Return the strategy for each of the user's `descriptions`. `alpha` is the level of any stepwise tests.

    Strategies with the same criterion share one selector, so that a batch of replicates is searched once for all.
    """
    selector_cache: dict[Any, SearchSelector] = {}
    strategies: list[Strategy] = []
    for spec in map(_parse_strategy, descriptions):
        if not spec.uses_test and is_quasi(spec.criterion):
            strategies.append(_build_quasi_likelihood_strategy(spec, alpha, config))
        else:
            strategies.append(_build_strategy(spec, alpha, config, selector_cache))
    return strategies


def check_arguments_are_used(descriptions: list[Any], config: SimulationConfig, alpha: float) -> None:
    """Raise if no strategy in `descriptions` would apply `alpha`, or the level or the constraints of `config`."""
    specs = [_parse_strategy(description) for description in descriptions]
    if alpha != DEFAULT_ALPHA and not any(spec.uses_test for spec in specs):
        raise JaxselError(
            "`alpha` is for stepwise tests, such as 'backward F', and no strategy has any. "
            "`level` sets the coefficients' tests."
        )
    if config.level != DEFAULT_LEVEL and all(spec.method in PENALTIES for spec in specs):
        raise JaxselError("`level` is for intervals, and penalised fits have none.")
    if all(spec.is_single_model for spec in specs):
        for spec in specs:
            if argument := find_violated_constraint(list_model_terms(spec.method, config), config):
                raise JaxselError(f"The strategy {spec.method!r} is one model, which `{argument}` does not admit.")


def _parse_strategy(description: Any) -> _StrategySpec:
    """Parse `description`: a method and a criterion as two words or a tuple, either one alone, or a formula."""
    if isinstance(description, str):
        if is_formula(description):
            return _StrategySpec(method=description, criterion=None)
        parts: list[Any] = description.split()
    else:
        parts = list(description) if isinstance(description, tuple) else [description]
    if not 1 <= len(parts) <= 2:
        raise JaxselError(
            f"A strategy is a method and perhaps a criterion, such as 'average BIC', not {description!r}."
        )
    first = _METHOD_ALIASES.get(parts[0], parts[0])
    has_criterion = len(parts) == 2
    if not has_criterion and _is_criterion(first):
        return _StrategySpec(method="best", criterion=first)
    check_choice("strategy", first, [*_SEARCH_STRATEGIES, *_STEPWISE_DIRECTIONS, *_METHODS_WITHOUT_CRITERION])
    if first not in _METHODS_WITHOUT_CRITERION:
        return _StrategySpec(method=first, criterion=parts[1] if has_criterion else _DEFAULT_CRITERION)
    if has_criterion:
        raise JaxselError(f"The strategy {first!r} takes no criterion.")
    return _StrategySpec(method=first, criterion=None)


def _is_criterion(word: Any) -> bool:
    """Return whether `word` is meant as a criterion. A method is in lower case, but so are "aic", "bic" and "qaic"."""
    return not isinstance(word, str) or not word.islower() or "ic" in word[:4]


def _build_strategy(
    spec: _StrategySpec, alpha: float, config: SimulationConfig, selector_cache: dict[Any, SearchSelector] | None = None
) -> Strategy:
    """Return the strategy for `spec`. `selector_cache` holds the exhaustive searches so far, by criterion."""
    if spec.method in _SEARCH_STRATEGIES:
        return _build_search_strategy(spec, config, {} if selector_cache is None else selector_cache)
    if spec.method in _STEPWISE_DIRECTIONS:
        return _build_stepwise_strategy(spec, alpha, config)
    if spec.method in PENALTIES:
        return _build_shrinkage_strategy(spec.method, config)
    selector = _create_single_model_selector(config.problem, list_model_terms(spec.method, config))
    return BestModelStrategy(config=config, selector=selector)


def _build_quasi_likelihood_strategy(spec: _StrategySpec, alpha: float, config: SimulationConfig) -> Strategy:
    """Return a strategy that builds `spec` again for each replicate. A prototype validates it and gives its cost."""
    build_strategy = partial(_build_strategy, spec, alpha)
    prototype = build_strategy(replace(config, problem=config.problem.with_dispersion(1.0)))
    return QuasiLikelihoodStrategy(config=config, selector=prototype.selector, build_strategy=build_strategy)


def _build_search_strategy(
    spec: _StrategySpec, config: SimulationConfig, selector_cache: dict[Any, SearchSelector]
) -> Strategy:
    problem = config.problem
    if spec.criterion not in selector_cache:
        search = Search(problem, read_criterion(spec.criterion, problem), config.constraints)
        selector_cache[spec.criterion] = SearchSelector(search)
    selector = selector_cache[spec.criterion]
    if spec.method == "average" and (config.scores_nonlinear_means or not selector.search.criterion.has_model_weights):
        selector.check_average()
    if spec.method == "posi":
        compute_pooled_dispersion([problem])  # raises if the problem has none
    return _SEARCH_STRATEGIES[spec.method](config=config, selector=selector)


def _build_stepwise_strategy(spec: _StrategySpec, alpha: float, config: SimulationConfig) -> Strategy:
    problem = config.problem
    criterion = read_criterion("AIC" if spec.uses_test else spec.criterion, problem)
    test = resolve_test_name(spec.criterion, problem) if spec.uses_test else None
    search = StepwiseSearch(problem, config.constraints, criterion, test, alpha)
    return BestModelStrategy(config=config, selector=StepwiseSelector(search, spec.method))


def _build_shrinkage_strategy(penalty: str, config: SimulationConfig) -> Strategy:
    constraints = config.constraints
    is_sparse = penalty in _SPARSE_PENALTIES
    smallest_model = np.flatnonzero(constraints.is_fixed) if is_sparse else np.arange(config.problem.term_count)
    selector = _create_single_model_selector(config.problem, smallest_model)
    check_shrinkable(config.problem, constraints.is_fixed)
    argument = _find_pairwise_constraint(config) if is_sparse else find_violated_constraint(smallest_model, config)
    if argument:
        raise JaxselError(f"The strategy {penalty!r} cannot honour `{argument}`. Simulate it in a separate call.")
    options = ShrinkOptions(penalty=penalty, is_fixed_term=constraints.is_fixed, max_terms=constraints.max_terms)
    return ShrinkageStrategy(config=config, selector=selector, options=options)


def _find_pairwise_constraint(config: SimulationConfig) -> str | None:
    """Return the name of an argument that relates terms of `config` in a way that a sparse penalty could violate."""
    if config.constraints.excludes.any():
        return "excludes"
    if find_explicit_requirements(config)[:, ~config.constraints.is_fixed].any():
        return "requires"
    return None


def _create_single_model_selector(problem: Problem, terms: np.ndarray) -> SearchSelector:
    """Return a selector whose only candidate has these `terms`, so that its criterion does not matter."""
    return SearchSelector(Search(problem, read_criterion("AIC", problem), ListedModels(terms[None])))
