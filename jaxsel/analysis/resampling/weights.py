"""Model weights that need no likelihood: by stacking, and by how often a bootstrap selects each model."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel.analysis.resampling.bootstrap import run_bootstrap
from jaxsel.analysis.resampling.driver import check_replicates
from jaxsel.analysis.resampling.samplers import read_sampler
from jaxsel.analysis.resampling.selectors import Selector, list_models
from jaxsel.analysis.resampling.stacking import compute_held_out_means, optimize_stacking_weights
from jaxsel.errors import JaxselError
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.cross_validation.folds import CV, FoldScheme, read_scheme
from jaxsel.search.cross_validation.validation import CrossValidator

MAX_STACKED_PREDICTIONS = 100_000_000  # models times rows times repeats


class WeightedModels(NamedTuple):
    """The `models` that have positive `weights`. Each is an index into `Selector.problems`, with its terms."""

    models: list[tuple[int, np.ndarray]]
    weights: Float[np.ndarray, " models"]


def compute_stacking_weights(selector: Selector, cv: Any) -> WeightedModels:
    """Return the weights of the models of `selector` with the least loss under `cv`: a `CV`, a `FoldScheme` or None."""
    scheme = _read_stacking_scheme(selector, cv)
    plans = selector.plan_listings()
    model_count = sum(plan.model_count for plan in plans)
    if model_count * len(scheme.units) * scheme.cv.repeats > MAX_STACKED_PREDICTIONS:
        raise JaxselError(
            f"Stacking {model_count:,.0f} models would hold over {MAX_STACKED_PREDICTIONS:,} predictions. "
            "Take a subset(top=...) first."
        )
    candidates = [list_models(plan) for plan in plans]
    means = np.vstack(
        [
            compute_held_out_means(CrossValidator(problem, scheme), term_indices)
            for problem, term_indices in zip(selector.problems, candidates)
        ]
    )
    global_model = selector.global_model
    dispersion = global_model.fits.dispersion[0] if global_model.problem.family.auxiliary else 1
    weights = optimize_stacking_weights(CrossValidator(global_model.problem, scheme), means, dispersion)
    if not weights.any():
        raise JaxselError("No model can predict every held-out row. Use more folds, or fewer terms.")
    models = [
        (problem_index, np.sort(terms[terms >= 0]))
        for problem_index, term_indices in enumerate(candidates)
        for terms in term_indices
    ]
    return WeightedModels(models=[models[index] for index in np.flatnonzero(weights)], weights=weights[weights > 0])


def _read_stacking_scheme(selector: Selector, cv: Any) -> FoldScheme:
    if not isinstance(cv, CV | FoldScheme | None):
        raise JaxselError(f"`cv` takes a CV, such as CV(5), not {cv!r}.")
    scheme = cv if isinstance(cv, FoldScheme) else read_scheme(cv or CV(), selector.problems)
    if scheme.loss not in ("squared", "deviance"):
        raise JaxselError("Stacking needs a smooth loss: give cv=CV(loss='squared') or 'deviance'.")
    return scheme


def compute_bootstrap_weights(
    selector: Selector,
    replicates: int = 1000,
    seed: int = 0,
    method: str | None = None,
    clusters: Any = None,
    max_hours: float = 2,
    progress: bool | None = None,
    executor: Executor | None = None,
    **unsupported: Any,
) -> WeightedModels:
    """Return the share of `replicates` in which `selector` chooses each model. The options are `bootstrap`'s."""
    if unsupported:
        raise JaxselError(f"bootstrap weights take no `{next(iter(unsupported))}`.")
    check_replicates(replicates, seed, max_hours)
    selections = run_bootstrap(
        selector,
        read_sampler(selector, method, clusters),
        replicate_count=replicates,
        seed=seed,
        average=False,
        resources=Resources(progress=progress, executor=executor),
        max_hours=max_hours,
    )
    counts = Counter(
        (models.problem_index, tuple(np.flatnonzero(mask))) for models in selections for mask in models.terms
    )
    if not counts:
        raise JaxselError("No bootstrap replicate could be fitted.")
    return WeightedModels(
        models=[(problem_index, np.array(terms, int)) for problem_index, terms in counts],
        weights=np.array(list(counts.values())) / counts.total(),
    )
