"""Build the view records that plots and reports take from the result classes.

The results are typed `Any`, because their modules import this one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxsel.analysis.diagnostics.influence import compute_cooks_limit
from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import Problem
from jaxsel.output.views import (
    AverageView,
    BootstrapView,
    CoefficientsView,
    ModelView,
    PredictionView,
    ResidualsView,
    SelectionView,
    ShrinkageView,
    StepsView,
)
from jaxsel.search.cross_validation.validation import describe_criterion

_DEFAULT_LEVEL = 0.95
_MIN_DIAGNOSTIC_RESIDUAL_DF = 2
_EXACT_FIT_STATUSES = ("separation", "perfect fit")


def create_prediction_view(result: Any) -> PredictionView:
    """Return the view of `result`, which is a `Model`, an `Average` or a `Bootstrap`."""
    return PredictionView(problems=result._get_problems(), predict=result.predict)


def create_model_view(model: Any) -> ModelView:
    """Return the view of the `Model` `model`."""
    fitted = model._fitted
    return ModelView(
        problem=fitted.problem,
        formula=model.formula,
        terms=model.terms,
        is_selected=model.selected,
        predictions=create_prediction_view(model),
        has_reml_refit=lambda: fitted.for_inference is not fitted,
        get_text_blocks=model._build_text_blocks,
        compute_coefficients=partial(_create_model_coefficients_view, model),
        compute_residuals=partial(_create_residuals_view, model),
        compute_diagnostics=model.diagnostics,
        compute_vif=model.vif,
    )


def _create_model_coefficients_view(model: Any) -> CoefficientsView:
    return CoefficientsView(
        table=model.coefficient_table(level=_DEFAULT_LEVEL),
        label="Estimate",
        level=_DEFAULT_LEVEL,
        intercept_names=_get_intercept_names(model._get_problems()),
    )


def _create_residuals_view(model: Any) -> ResidualsView:
    """Return the studentised residuals of `model` or, if its errors are not normal, any quantile residuals."""
    from jaxsel.analysis.diagnostics.checks import compute_normal_scores  # it imports scipy.stats, which is slow

    fitted = model._fitted.for_inference
    if fitted.residual_df < _MIN_DIAGNOSTIC_RESIDUAL_DF or not np.isfinite(model.loglik):
        raise JaxselError("Diagnostic plots need a fitted model with at least two residual degrees of freedom.")
    if model.status in _EXACT_FIT_STATUSES:
        raise JaxselError(f"This model fits rows exactly (its status is {model.status!r}), so residuals say nothing.")
    rows = model.influence()[["leverage", "studentized", "cooks_distance"]]
    scores, is_normal = compute_normal_scores(fitted)
    uses_quantile_residuals = is_normal and not fitted.problem.capabilities.has_normal_errors
    residuals = scores if uses_quantile_residuals else rows["studentized"].to_numpy()
    rows = rows.assign(fitted=fitted.mean, residual=residuals)[fitted.problem.outcome.weights > 0]
    return ResidualsView(
        rows=rows,
        residual_label="Quantile residual" if uses_quantile_residuals else "Studentised residual",
        cooks_limit=compute_cooks_limit(fitted, rows),
    )


def create_average_view(average: Any) -> AverageView:
    """Return the view of the `Average` `average`."""
    return AverageView(
        model_count=average.n_models,
        weighting=average._weighting,
        predictions=create_prediction_view(average),
        compute_coefficients=partial(create_average_coefficients_view, average),
    )


def create_average_coefficients_view(
    average: Any, kind: str, level: float = _DEFAULT_LEVEL, standardize: str | None = None
) -> CoefficientsView:
    """Return the view of `average.coefficients` for these `kind`, `level` and `standardize`."""
    table = average.coefficients(kind, level=level, standardize=standardize)
    label = f"{kind.capitalize()} average"
    return CoefficientsView(
        table=table,
        label=f"{label}, standardised" if standardize else label,
        level=level,
        intercept_names=_get_intercept_names(average._get_problems()),
    )


def _get_intercept_names(problems: Sequence[Problem]) -> frozenset[str]:
    codings = [problem.design.coding for problem in problems]
    return frozenset(coding.names[column] for coding in codings for column in coding.intercept_columns)


def create_selection_view(selection: Any) -> SelectionView:
    """Return the view of the `Selection` `selection`."""
    return SelectionView(
        problems=selection._get_problems(),
        search=selection._create_search_view(),
        criterion=selection.criterion,
        model_count=selection.n_models,
        table_row_count=len(selection),
        term_labels=selection._labels,
        has_weights=selection._has_weights,
        describe_criterion=partial(describe_criterion, selection._criterion),
        get_table=lambda: selection.table,
        get_text_blocks=selection._build_text_blocks,
        compute_importance=selection.importance,
        compute_best_by_size=selection.best_by_size,
        create_best_model=lambda: create_model_view(selection.best),
        create_average=lambda: create_average_view(selection.average()),
    )


def create_steps_view(steps: Any) -> StepsView:
    """Return the view of the `Steps` `steps`."""
    return StepsView(title=steps._title, path=steps.path, last_model=create_model_view(steps.best))


def create_bootstrap_view(bootstrap: Any) -> BootstrapView:
    """Return the view of the `Bootstrap` `bootstrap`."""
    return BootstrapView(
        method=bootstrap.method,
        replicate_count=bootstrap.replicates,
        term_frequency=bootstrap.term_frequency,
        model_frequency=bootstrap.model_frequency,
        compute_coefficients=bootstrap.coefficient_table,
    )


def create_shrinkage_view(shrunk: Any) -> ShrinkageView:
    """Return the view of the `Shrunk` `shrunk`."""
    return ShrinkageView(
        problem=shrunk._problem,
        penalty=shrunk.penalty,
        strength=shrunk.strength,
        criteria=shrunk.criteria,
        path=shrunk.path,
    )
