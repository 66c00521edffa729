"""The error and warning that users see, and the phrases their messages share."""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

_MIN_SUGGESTION_SIMILARITY = 0.5  # difflib's ratio
_MIN_TYPO_SIMILARITY = 0.78  # difflib's ratio: one letter omitted from three, or one wrong in five


class JaxselError(ValueError):
    """The data, the formula or an option is invalid. The message names the cause."""


class JaxselWarning(UserWarning):
    """An analysis finished, but its result has a limitation."""


def create_unknown_name_error(kind: str, name: object, known: Iterable[object], where: str = "") -> JaxselError:
    """Return the error for a `name` that is not in `known`, suggesting the nearest match."""
    names = {str(option).casefold(): str(option) for option in known}
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    hint = (
        f"Did you mean {names[nearest[0]]!r}?" if nearest else f"Known: {format_list(list(names.values())) or 'none'}."
    )
    return JaxselError(f"Unknown {kind} {name!r}{where}. {hint}")


def create_unsupported_error(
    kind: str, name: str, supported: Collection[str], alternatives: Mapping[str, str], default_alternative: str
) -> JaxselError:
    """Return the error for a `name` that is not in `supported`, but may be valid in R.

    `alternatives` maps known R names to the nearest method. Any other name is reported as a typing error only if it
    is nearly a supported name.
    """
    if name in alternatives:
        return JaxselError(f"The {kind} {name!r} is not supported. {alternatives[name]}.")
    spellings = {option.casefold(): option for option in supported}
    transposed = [option for option in spellings if sorted(option) == sorted(name.casefold())]
    nearest = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=_MIN_TYPO_SIMILARITY) or transposed
    if nearest:
        return JaxselError(f"Unknown {kind} {name!r}. Did you mean {spellings[nearest[0]]!r}?")
    return JaxselError(
        f"The {kind} {name!r} is not supported. {default_alternative}. Supported: {', '.join(supported)}."
    )


def check_choice(kind: str, value: object, choices: Sequence[object]) -> None:
    """Raise `JaxselError` unless `value` is one of `choices`."""
    if value not in choices:
        raise create_unknown_name_error(kind, value, choices)


def check_count(option: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    """Raise `JaxselError` unless `value` is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        limits = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        raise JaxselError(f"`{option}` must be a whole number, {limits}, not {value!r}.")


def check_number(option: str, value: Any, minimum: float, maximum: float) -> None:
    """Raise `JaxselError` unless `value` is a real number from `minimum` to `maximum`."""
    if isinstance(value, bool) or not (isinstance(value, Real) and minimum <= float(value) <= maximum):
        limits = f"{minimum:g} or more" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise JaxselError(f"`{option}` must be a number, {limits}, not {value!r}.")


def warn_of_failures(failure_count: int, model_count: int) -> None:
    """Warn if `failure_count` of the `model_count` fits is nonzero."""
    if failure_count:
        warnings.warn(
            f"{failure_count:,} of {model_count:,} models could not be fitted, and have no weight.", JaxselWarning, 3
        )


def format_list(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def format_row_name(row_index: int, label: Any) -> str:
    """Describe a row by its number from 1 and by its pandas index `label`."""
    return f"row {row_index + 1} (index {label})"
