"""Validate a design's response against a family's support, and encode it as the likelihood's `Outcome`."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.design.design import Design
from jaxsel.design.formula.syntax import format_node
from jaxsel.design.formula.values import Factor
from jaxsel.errors import JaxselError, format_list
from jaxsel.solvers.likelihood import Outcome

_INTEGER_ABSOLUTE_TOLERANCE = 1e-7
_INTEGER_RELATIVE_TOLERANCE = 1e-14

# A file may hold proportions that were rounded to some number of decimals.
_CANDIDATE_DECIMAL_COUNTS = range(2, 9)
_DEFAULT_DECIMAL_COUNT = 7  # assumed if the proportions have more decimals than any candidate
_DECIMAL_TOLERANCE = 1e-12  # between a rounded proportion and its binary representation
_MAX_ROUNDING_ERROR = 0.51  # in units of the last decimal


def _check_rows(design: Design, is_valid: np.ndarray | np.bool, requirement: str) -> None:
    """Raise an error that states `requirement` for the first used row of `design` that is not `is_valid`."""
    is_violation = ~is_valid & (design.weights > 0)
    if not is_violation.any():
        return
    row = int(np.argmax(is_violation))
    response = design.response
    cells = response.get_labels()[row : row + 1] if isinstance(response, Factor) else np.ravel(response[row])
    values = " and ".join(repr(cell) if isinstance(cell, str) else f"{cell:.15g}" for cell in cells)
    name = format_node(design.formula.response)
    raise JaxselError(f"The response {name} has {values} in {design.format_row_name(row)}, but {requirement}.")


def _is_integer(values: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Return whether each of `values` is an integer, up to rounding error."""
    tolerance = _INTEGER_ABSOLUTE_TOLERANCE + _INTEGER_RELATIVE_TOLERANCE * np.abs(values)
    return np.abs(values - np.round(values)) <= tolerance


# Continuous responses.


def read_real_response(design: Design) -> Outcome:
    """Return the response of `design`, which must be one numeric column."""
    response = design.response
    row_count = len(design.x)
    if isinstance(response, Factor) or response.size != row_count:
        raise JaxselError(
            f"The response {format_node(design.formula.response)} must be one column of numbers. "
            "For two classes, or successes and failures, use family='binomial'."
        )
    return Outcome(y=response.ravel().astype(float), weights=design.weights, trials=np.ones(row_count))


def read_positive_response(design: Design) -> Outcome:
    """Return the response of `design`, which must be greater than 0."""
    outcome = read_real_response(design)
    _check_rows(design, outcome.y > 0, "this family needs values above 0")
    return outcome


def read_nonnegative_response(design: Design) -> Outcome:
    """Return the response of `design`, which must not be negative."""
    outcome = read_real_response(design)
    _check_rows(design, outcome.y >= 0, "this family needs values of 0 or more")
    return outcome


def read_open_proportions(design: Design) -> Outcome:
    """Return the response of `design`, which must lie strictly between 0 and 1."""
    outcome = read_real_response(design)
    y = outcome.y
    _check_rows(design, (y >= 0) & (y <= 1), "a beta response lies between 0 and 1. Divide percentages by 100")
    row_count = int((design.weights > 0).sum())
    transformed_response = f"I(({format_node(design.formula.response)} * {row_count - 1} + 0.5) / {row_count})"
    requirement = (
        "a beta response cannot be exactly 0 or 1. For successes out of trials, use family='binomial'. Otherwise "
        f"move every value inwards, with the response {transformed_response}, or model the ends separately"
    )
    _check_rows(design, (y > 0) & (y < 1), requirement)
    return outcome


# Counts.


def read_quasi_counts(design: Design) -> Outcome:
    """Return the counts of `design`, which must not be negative but may be fractional."""
    outcome = read_real_response(design)
    _check_rows(design, outcome.y >= 0, "a count cannot be negative")
    return outcome


def read_counts(design: Design) -> Outcome:
    """Return the counts of `design`, which must be non-negative integers."""
    outcome = read_quasi_counts(design)
    requirement = "a count must be whole. For a rate, model the count with offset(log(effort))"
    _check_rows(design, _is_integer(outcome.y), requirement)
    return outcome._replace(y=np.round(outcome.y))


# Binomial responses.


def read_proportions(design: Design) -> Outcome:
    """Return the response of `design` as proportions of successes, which may be fractional.

    The response is two classes, cbind(successes, failures), or proportions whose weights are their trials.
    """
    response = design.response
    if isinstance(response, Factor):
        return _read_classes(design, response)
    if response.shape[1:] == (2,):
        return _read_successes_and_failures(design, response)
    return _read_weighted_proportions(design)


def _read_classes(design: Design, response: Factor) -> Outcome:
    """Return the indicator of the later of the two classes in `response`."""
    most_frequent_codes = np.argsort(-np.bincount(response.codes), kind="stable")[:2]
    requirement = f"a binomial response has two classes, not {len(response.levels)}: {format_list(response.levels)}"
    _check_rows(design, np.isin(response.codes, most_frequent_codes), requirement)
    success_code = most_frequent_codes.max()
    return Outcome(
        y=(response.codes == success_code).astype(float),
        weights=design.weights,
        trials=np.ones(len(design.x)),
        note=f"The model is for the probability of {response.levels[success_code]!r}.",
    )


def _read_successes_and_failures(design: Design, response: np.ndarray) -> Outcome:
    """Return the proportions of `response`, whose two columns count successes and failures."""
    requirement = "successes and failures cannot be negative, so successes cannot exceed the trials"
    _check_rows(design, (response >= 0).all(1), requirement)
    trials = response.sum(1)
    return Outcome(y=response[:, 0] / np.where(trials > 0, trials, 1), weights=design.weights * trials, trials=trials)


def _read_weighted_proportions(design: Design) -> Outcome:
    """Return the proportions of `design`, whose weights are their trials."""
    y = read_real_response(design).y
    _check_rows(design, (y >= 0) & (y <= 1), "a binomial response lies from 0 to 1. For counts, write cbind(yes, no)")
    # A row of 0 or 1 with weight n counts as n rows of one trial. Only a secondary predictor, such as that of zero
    # inflation, distinguishes those from one row of n trials.
    is_fractional = (y > 0) & (y < 1)
    has_secondary_predictors = len(design.coding.predictor_names) > 1
    is_weight_trials = is_fractional | (has_secondary_predictors & (design.weights > 0))
    return Outcome(y=y, weights=design.weights, trials=np.where(is_weight_trials, design.weights, 1))


def read_binomial_counts(design: Design) -> Outcome:
    """Return `read_proportions(design)`, whose successes and trials must be integers. Rounding is undone."""
    outcome = read_proportions(design)
    response = design.response
    if not isinstance(response, Factor) and response.shape[1:] == (2,):
        _check_rows(design, _is_integer(response).all(1), "successes and failures must be whole numbers")
        return outcome

    y = outcome.y
    trials = outcome.trials
    exact_y = np.round(y * trials) / np.where(trials > 0, trials, 1)
    is_fractional = y % 1 > 0
    has_enough_trials = trials > np.where(is_fractional, 1, 0)
    is_rounded_ratio = np.abs(exact_y - y) <= _MAX_ROUNDING_ERROR * 0.1 ** _infer_decimal_count(y)
    requirement = "a proportion must be a whole number of successes over its trials. Give the trials as `weights`"
    _check_rows(design, _is_integer(trials) & has_enough_trials & is_rounded_ratio, requirement)
    return outcome._replace(y=exact_y)


def _infer_decimal_count(proportions: Float[np.ndarray, " rows"]) -> int:
    """Return the number of decimals to which `proportions` may have been rounded."""
    for decimal_count in _CANDIDATE_DECIMAL_COUNTS:
        if np.allclose(proportions, proportions.round(decimal_count), rtol=0, atol=_DECIMAL_TOLERANCE):
            return decimal_count
    return _DEFAULT_DECIMAL_COUNT
