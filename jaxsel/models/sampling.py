"""Draw responses from a model's distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsel.errors import JaxselError
from jaxsel.models.protocol import BoundModel
from jaxsel.solvers.likelihood import Outcome

_MIN_MEAN = 1e-100  # SciPy's distributions refuse a mean of exactly 0
_MIN_POSITIVE_DRAW = 1e-300


def compute_valid_components(model: BoundModel, predictors: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's `compute_components`, or raise an error if a mean is outside its range."""
    with np.errstate(all="ignore"):
        mean, zero_probability = model.compute_components(predictors)
    lower, upper = model.mean_bounds
    if not ((mean >= lower) & (mean <= upper) & np.isfinite(mean)).all():
        raise JaxselError(f"The model has means that the {model.name} family cannot have, so nothing can be drawn.")
    return mean, zero_probability


def clip_to_support(model: BoundModel, mean: np.ndarray) -> np.ndarray:
    """Return `mean`, moved off 0 if that is its lower bound."""
    return mean.clip(_MIN_MEAN) if model.mean_bounds[0] == 0 else mean


def sample_from_distribution(
    model: BoundModel,
    rng: np.random.Generator,
    predictors: Sequence[np.ndarray],
    parameters: Sequence[Any],
    template: Outcome,
) -> Outcome:
    """Implement `BoundModel.sample_response` by the model's `create_response_distribution`."""
    capabilities = model.capabilities
    mean, zero_probability = compute_valid_components(model, predictors)
    sizes = np.where(template.weights > 0, template.weights, 1)
    if _has_repeated_rows(model, template, sizes):
        raise JaxselError("Responses cannot be drawn under these weights. Resample the rows instead.")
    trials = sizes if capabilities.has_trials else template.trials
    distribution = model.create_response_distribution(clip_to_support(model, mean), zero_probability, parameters, sizes)
    y = distribution.rvs(mean.shape, random_state=rng) / trials
    if model.mean_bounds[0] == 0 and not capabilities.has_zeros:
        y = y.clip(_MIN_POSITIVE_DRAW, np.nextafter(model.mean_bounds[1], 0))
    return template._replace(y=y, trials=trials)


def _has_repeated_rows(model: BoundModel, template: Outcome, sizes: np.ndarray) -> bool:
    """Return whether some weight in `sizes` repeats its row, so that no single draw can stand for it."""
    if not model.capabilities.has_trials:
        return bool(((sizes != 1) & (sizes != model.get_observation_sizes(template))).any())
    trials_fail_together = len(model.predictors) > 1
    has_several_sets = (template.trials > 1) & (template.trials != sizes)
    return bool((sizes % 1).any() or (trials_fail_together and has_several_sets.any()))
