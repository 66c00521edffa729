"""Immutable records of what plots and reports show. The result classes build them.

A part that is expensive, or that may raise `JaxselError`, is a function, so that it is computed only if it is shown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from jaxsel.fitting.problem import Problem
from jaxsel.output.text.blocks import TextBlock
from jaxsel.search.candidates.constraints import Constraints


@dataclass(frozen=True, kw_only=True)
class PredictionView:
    """A result that predicts.

    Attributes:
        problems: The one problem of a model or a search, or that of each listed model.
        predict: The result's `predict`, which takes `newdata` and the keyword `level`.
    """

    problems: Sequence[Problem]
    predict: Callable[..., pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class CoefficientsView:
    """Coefficients with their intervals.

    Attributes:
        table: `estimate`, `lower` and `upper`, by coefficient name.
        label: What the estimates are, such as "Full average".
        level: The confidence level of the intervals.
        intercept_names: The names of the intercepts of all linear predictors.
    """

    table: pd.DataFrame
    label: str
    level: float
    intercept_names: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class ResidualsView:
    """The residuals and influence measures of one model.

    Attributes:
        rows: `fitted`, `residual`, `leverage`, `studentized` and `cooks_distance`, for each row of positive weight.
        residual_label: The name of the kind of `residual`.
        cooks_limit: The Cook's distance above which a row counts as influential.
    """

    rows: pd.DataFrame
    residual_label: str
    cooks_limit: float


@dataclass(frozen=True, kw_only=True)
class ModelView:
    """One fitted model.

    Attributes:
        is_selected: Whether a search chose it on the same data.
        has_reml_refit: Returns whether its estimates and tests come from a refit by REML.
    """

    problem: Problem
    formula: str
    terms: tuple[str, ...]
    is_selected: bool
    predictions: PredictionView
    has_reml_refit: Callable[[], bool]
    get_text_blocks: Callable[[], list[TextBlock]]
    compute_coefficients: Callable[[], CoefficientsView]
    compute_residuals: Callable[[], ResidualsView]
    compute_diagnostics: Callable[[], pd.DataFrame]
    compute_vif: Callable[[], pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class AverageView:
    """A model average.

    Attributes:
        weighting: The name of the criterion or the method that gave the weights.
        compute_coefficients: Takes the keywords `kind`, `level` and `standardize` of `Average.coefficients`.
    """

    model_count: int
    weighting: str
    predictions: PredictionView
    compute_coefficients: Callable[..., CoefficientsView]


@dataclass(frozen=True, kw_only=True)
class SearchView:
    """How the models of a selection were found.

    Attributes:
        method: `"list"` for a comparison of listed models, `"subset"` for the best models of another selection, or
            else the name of the search.
        constraints: Those on the candidates of a search. A list and a subset have none.
        is_proven: Whether branch and bound finished.
        chain_count: The number of Markov chains of a sampled search.
        sweep_count: The number of sweeps of each chain.
        has_converged: Whether the chains passed the convergence checks.
    """

    method: Literal["list", "subset", "exhaustive", "bound", "sample"]
    constraints: Constraints | None = None
    is_proven: bool = False
    chain_count: int = 0
    sweep_count: int = 0
    has_converged: bool = False


@dataclass(frozen=True, kw_only=True)
class SelectionView:
    """A ranked set of models.

    Attributes:
        problems: The one problem of a search, or that of each listed model, best first.
        criterion: The name of the criterion, which is also a column of the table.
        describe_criterion: Returns sentences on the criterion's options, such as the folds of cross-validation.
        model_count: The number of models fitted.
        table_row_count: The number of them in the table.
        has_weights: Whether importance and a criterion-weighted average exist.
    """

    problems: Sequence[Problem]
    search: SearchView
    criterion: str
    model_count: int
    table_row_count: int
    term_labels: Sequence[str]
    has_weights: bool
    describe_criterion: Callable[[], Sequence[str]]
    get_table: Callable[[], pd.DataFrame]
    get_text_blocks: Callable[[], list[TextBlock]]
    compute_importance: Callable[[], pd.Series]
    compute_best_by_size: Callable[[], pd.DataFrame]
    create_best_model: Callable[[], ModelView]
    create_average: Callable[[], AverageView]


@dataclass(frozen=True, kw_only=True)
class StepsView:
    """A stepwise search.

    Attributes:
        title: Such as "Stepwise selection (backward) by AICc".
        path: A row for the initial model and for each step.
    """

    title: str
    path: pd.DataFrame
    last_model: ModelView


@dataclass(frozen=True, kw_only=True)
class BootstrapView:
    """The replicates of a bootstrap. The frequencies are those of `Bootstrap`."""

    method: str
    replicate_count: int
    term_frequency: pd.Series
    model_frequency: pd.DataFrame
    compute_coefficients: Callable[[], pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class ShrinkageView:
    """A penalised fit.

    Attributes:
        strength: The strength that was given or chosen.
        criteria: The measures of fit at `strength`.
        path: A row for each strength: the measures in `criteria`, then the coefficients of the global model.
    """

    problem: Problem
    penalty: str
    strength: float
    criteria: pd.Series
    path: pd.DataFrame
