"""A prior over models that depends only on their number of terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsel.errors import JaxselError, check_choice
from jaxsel.runtime.user_function import UserFunction, convert_to_numpy
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.criteria import Criterion

Prior = str | float | Sequence[float] | Callable[[int], float]


def read_prior(prior: Prior, constraints: Constraints, criterion: Criterion) -> Float[np.ndarray, " sizes"] | None:
    """Validate the user's `prior`, and return the log prior of one model by its number of terms, or None if uniform.

    It is a distribution over the subsets of the terms that are neither fixed nor impossible. The other `constraints`
    then exclude some of those subsets, which leaves the odds between the rest unchanged.
    """
    prior = convert_to_numpy(prior)
    if isinstance(prior, str):
        check_choice("prior", prior, ["uniform", "size"])
        if prior == "uniform":
            return None
    if not criterion.has_model_weights:
        raise JaxselError(
            f"{criterion.name} is not on the likelihood's scale, so it cannot be combined with a `prior`."
        )

    term_count = len(constraints.is_fixed)
    fixed_count = int(constraints.is_fixed.sum())
    free_count = int((constraints.is_possible & ~constraints.is_fixed).sum())
    min_size = max(constraints.min_terms, fixed_count)
    max_size = min(constraints.max_terms, fixed_count + free_count)
    sizes = np.arange(min_size, max_size + 1)
    included_counts = sizes - fixed_count

    log_prior = np.zeros(term_count + 1)
    if isinstance(prior, Real):
        probability = float(prior)
        if not 0 < probability < 1:
            raise JaxselError(f"A number as `prior` is each term's probability, between 0 and 1, not {prior!r}.")
        excluded_counts = free_count - included_counts
        log_prior[sizes] = included_counts * math.log(probability) + excluded_counts * math.log1p(-probability)
    elif len(sizes):
        weights = np.ones(len(sizes)) if isinstance(prior, str) else _read_size_weights(prior, sizes, term_count)
        log_model_counts = [math.log(math.comb(free_count, count)) for count in included_counts.tolist()]
        log_prior[sizes] = np.log(weights / weights.sum()) - log_model_counts
    return log_prior


def compute_prior_penalty(log_prior: np.ndarray | None, term_count: int) -> Float[np.ndarray, " sizes"]:
    """Return the contribution of `log_prior` to the score of a model of each size from 0 to `term_count`."""
    return np.zeros(term_count + 1) if log_prior is None else -2 * log_prior


def _read_size_weights(prior: Any, sizes: np.ndarray, term_count: int) -> np.ndarray:
    """Return the weight that `prior`, a function or a sequence, gives to each of `sizes`."""
    if callable(prior):
        weights = list(map(UserFunction(prior), sizes.tolist()))
    elif isinstance(prior, Sequence | np.ndarray) and sizes[-1] < len(prior) <= term_count + 1:
        weights = [convert_to_numpy(prior[size]) for size in sizes.tolist()]
    else:
        raise JaxselError(
            "`prior` takes 'uniform', 'size', each term's probability, a function of a model's number of terms, "
            f"or a list of one weight for each number from 0 to {sizes[-1]}."
        )
    for size, weight in zip(sizes, weights):
        if not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
            raise JaxselError(
                f"`prior` must give each size a positive weight, but size {size} has {weight!r}. "
                "To rule sizes out, use `min_terms` and `max_terms`."
            )
    return np.array(weights, float)
