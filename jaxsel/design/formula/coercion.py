"""Convert and check the arguments of formula functions. A `TypeError` gives the cause of a refusal."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.design.formula.values import Factor, Value

TransformState = dict[str, Any]  # what one call, such as scale(x), computed from the fitted rows

TRUE = np.array(True)
FALSE = np.array(False)
ZERO = np.array(0.0)
ONE = np.array(1.0)


def to_numbers(value: Value) -> np.ndarray:
    if isinstance(value, Factor):
        raise TypeError(f"it needs numbers, but got text such as {next(iter(value.levels), '')!r}")
    return np.asarray(value, dtype=float)


def to_array(value: Value) -> np.ndarray:
    """Return the labels of a factor, or else `value` itself."""
    return value.get_labels() if isinstance(value, Factor) else value


def to_scalar(value: Value, parameter: str) -> float:
    if isinstance(value, Factor) or value.size != 1:
        raise TypeError(f"`{parameter}` must be one number")
    return float(value.item())


def to_flag(value: Value, parameter: str) -> bool:
    if isinstance(value, Factor) or value.size != 1 or value.item() not in (0, 1):
        raise TypeError(f"`{parameter}` must be TRUE or FALSE")
    return bool(value.item())


def align_operands(*operands: np.ndarray) -> list[np.ndarray]:
    """Reshape `operands` so that a vector applies to each column of a matrix. Only single values are recycled."""
    lengths = sorted({len(operand) for operand in operands if operand.ndim} - {1})
    if len(lengths) > 1:
        raise TypeError(f"recycling {lengths[0]} values over {lengths[-1]} is not supported. For membership, use %in%")
    widths = sorted({operand.shape[1] for operand in operands if operand.ndim == 2})
    if len(widths) > 1:
        raise TypeError(f"its matrices have {widths[0]} and {widths[-1]} columns")
    return [operand[:, None] if widths and operand.ndim == 1 else operand for operand in operands]


def align_numbers(*operands: Value) -> list[np.ndarray]:
    return align_operands(*map(to_numbers, operands))
