"""Format numbers, counts and names as text."""

from __future__ import annotations

_INTEGER_FORMAT_RANGE = (1e4, 1e7)  # four significant digits would need an exponent from the lower limit on


def format_number(value: float) -> str:
    """Return `value` to four significant digits, or as an integer if it has five to seven digits."""
    lower, upper = _INTEGER_FORMAT_RANGE
    return f"{value:.0f}" if lower <= abs(value) < upper else f"{value:.4g}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_terms(terms: tuple[str, ...]) -> str:
    """Return the labels in `terms` as a formula's right side, or "(none)"."""
    return " + ".join(terms) or "(none)"


def replace_unprintable(value: object) -> str:
    """Return `str(value)` with a space for each unprintable character.

    A name from a data file then cannot break a line or move a terminal's cursor.
    """
    return "".join(character if character.isprintable() else " " for character in str(value))
